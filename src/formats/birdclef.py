"""Read and write the tables of BirdCLEF 2023 to 2026."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from pathlib import Path

import numpy as np

from ..common.recordings import NOCALL, ROW_S, Row
from ..common.species import Species
from ..errors import UserError
from ..media.audio import stem_of
from .species_list import COMMON_COLUMNS, SCIENTIFIC_COLUMNS
from .tables import Table, has_columns, parse_number, read_numbers, read_table, write_table

CODE_COLUMN = "primary_label"
SAMPLE = "sample_submission.csv"
TEST_AUDIO = "test_soundscapes"
LABELS = "train_soundscapes_labels.csv"
LABELS_OF_2021 = "train_soundscape_labels.csv"
LABELLED_AUDIO = "train_soundscapes"
LABEL_COLUMNS = ("filename", "start", "end", CODE_COLUMN)
FIRST_CLASS_OF_2023 = "abethr1"
PLACEHOLDER_ROWS = 3  # rows in the sample submission before Kaggle's scoring run


def is_competition(data: Path) -> bool:
    """Return whether a folder has a BirdCLEF sample submission, with a column for each class."""
    return (data / SAMPLE).is_file() and not has_columns(data / SAMPLE, "row_id", "birds")


def read_sample(data: Path) -> tuple[list[str], list[str]]:
    """Return the sample submission's row ids and class codes, in file order."""
    table = read_table(data / SAMPLE, "row_id")
    return table.unique("row_id"), _class_columns(table)


def read_taxonomy(data: Path) -> dict[str, Species]:
    """Read the species by code from BirdCLEF's taxonomy.csv or an eBird taxonomy, whichever the folder has."""
    paths = [*sorted(data.glob("eBird_Taxonomy*.csv")), *data.glob("taxonomy.csv")]
    return {code: species for path in paths for code, species in read_taxonomy_file(path).items()}


def read_taxonomy_file(path: Path) -> dict[str, Species]:
    code = CODE_COLUMN if has_columns(path, CODE_COLUMN) else "species_code"
    table = read_table(path, code)
    names = (table.optional(*SCIENTIFIC_COLUMNS), table.optional(*COMMON_COLUMNS))
    return {row[0]: Species(*row) for row in zip(table.filled(code), *names, strict=True)}


def site_in(name: str) -> str:
    """Return the site in a soundscape's name, such as S22 in BC2026_Train_0039_S22_20211231_201500.ogg, or ""."""
    found = re.search(r"_(S\d+)_\d{8}", name)
    return found[1] if found else ""


def split_labels(cell: str) -> list[str]:
    """Split a cell such as `['a', 'b']`, `a;b` or `a b` into labels, without `nocall`. Quoted ones may have spaces."""
    if cell.startswith("["):
        labels = [part.strip(" '\"") for part in cell.strip("[]").split(",")]
    else:
        labels = re.split(r"[;,\s]+", cell)
    return [label for label in labels if label and label.lower() != NOCALL]


def row_of(stem: str, end_s: float) -> Row:
    """Return the submission row for the window of a file that ends at `end_s`."""
    return Row(f"{stem}_{end_s:.10g}", end_s)


def rows_of_file(stem: str, duration_s: float) -> tuple[Row, ...]:
    """Return a submission row for each 5 s window of a file, and at least one."""
    return tuple(row_of(stem, ROW_S * number) for number in range(1, max(round(duration_s / ROW_S), 1) + 1))


def rows_by_file(row_ids: Iterable[str], table: Path) -> dict[str, list[Row]]:
    """Parse row ids of the form <file name>_<end second>, and group the rows by file name."""
    rows: dict[str, list[Row]] = {}
    for row_id in row_ids:
        stem, _, end = row_id.rpartition("_")
        if not stem or not isfinite(parse_number(end)):
            raise UserError(f"{table}: the row_id '{row_id}' is not <file name>_<end second>.")
        rows.setdefault(stem, []).append(Row(row_id, parse_number(end)))
    return rows


def read_labels(path: Path) -> dict[str, frozenset[str]]:
    """Read BirdCLEF 2026's soundscape labels, keyed by row id. The labels of repeated rows are merged."""
    table = read_table(path, *LABEL_COLUMNS)
    labels: dict[str, frozenset[str]] = {}
    columns = (table.filled("filename"), table.filled("start"), table.filled("end"), table.optional(CODE_COLUMN))
    for row, (filename, start, end, cell) in enumerate(zip(*columns, strict=True)):
        start_s = table.seconds(row, start)
        end_s = table.seconds(row, end)
        if abs(end_s - start_s - ROW_S) > 1e-3:
            raise table.error(row, f"{start} to {end} is not a window of {ROW_S:g} s")
        row_id = row_of(stem_of(filename), end_s).row_id
        labels[row_id] = labels.get(row_id, frozenset()) | frozenset(split_labels(cell))
    return labels


def read_probabilities(path: Path) -> tuple[list[str], list[str], np.ndarray]:
    """Read a table of row_id and a column per class. Return its row ids, classes and values (rows, classes)."""
    row_ids, classes, values = read_numbers(path, "row_id", ignored=["usage"])
    _check_classes(path, classes)
    return row_ids, classes, values


def write_probabilities(
    path: Path, row_ids: Iterable[str], classes: Sequence[str], values: Mapping[str, np.ndarray], *, verbatim: bool
) -> None:
    rows = ([row_id, *(f"{value:.7g}" for value in values[row_id].tolist())] for row_id in row_ids)
    write_table(path, ["row_id", *classes], rows, verbatim=verbatim)


def _class_columns(table: Table) -> list[str]:
    # An untitled column is a pandas index or an empty spreadsheet column. Kaggle adds the Usage column.
    other = (table.title("row_id"), table.title("usage"), "")
    classes = [title for title in table.header if title not in other]
    _check_classes(table.path, classes)
    return classes


def _check_classes(path: Path, classes: Sequence[str]) -> None:
    if not classes or len(set(classes)) < len(classes):
        raise UserError(f"{path} needs row_id and exactly one column for each class.")
