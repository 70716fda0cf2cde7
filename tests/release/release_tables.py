"""Compare tables with those that a release wrote, by the released columns alone."""

import csv
import json
from pathlib import Path

import pytest

PROSE = ("message", "note")  # columns whose wording may change


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if Path(path).suffix == ".txt" else ","))


def as_number(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def assert_same_rows(found, expected, tolerance=0):
    assert len(found) == len(expected) > 0
    for row, released_row in zip(found, expected, strict=True):
        columns = [name for name in released_row if name not in PROSE]
        cells = {name: as_number(released_row[name]) for name in columns}
        assert {name: as_number(row[name]) for name in columns} == pytest.approx(cells, abs=tolerance)


def assert_same_table(found, expected, tolerance=0):
    tables = [read_rows(found), read_rows(expected)]
    if Path(found).name == "species.csv":  # its rows are now in order of evidence
        tables = [sorted(rows, key=lambda row: (row.get("site"), row["species_code"])) for rows in tables]
    assert_same_rows(*tables, tolerance)
