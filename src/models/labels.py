"""The label files of published models."""

import csv
from collections import Counter
from pathlib import Path

from ..common.species import Species
from ..errors import UserError
from ..formats.table_text import read_lines, require_header
from ..formats.tables import Table

PERCH_HEADER = "inat2024_fsd50k"  # the name of its list of classes


def read_text_labels(path: Path) -> tuple[Species, ...]:
    """BirdNET v2.4's: `Scientific name_Common name` on each line."""
    return tuple(Species(line, *line.split("_", 1)) for line in _filled_lines(path))


def read_perch_labels(path: Path) -> tuple[Species, ...]:
    names = (line.strip('"') for line in _filled_lines(path))
    return tuple(Species(name, name) for name in names if name != PERCH_HEADER)


def read_label_table(path: Path) -> Table:
    """BirdNET+'s, with a row for each output. `read_table` would bring pandas into every scan."""
    lines = read_lines(path)
    skipped, separator = require_header(path, lines, ["scientific_name"])
    try:
        header, *rows = filter(any, csv.reader(lines[skipped:], delimiter=separator))
    except csv.Error as error:
        raise UserError(f"{path} is damaged: {error}.") from None
    if any(len(row) != len(header) for row in rows):
        raise UserError(f"{path} is damaged: not every row has its {len(header)} cells.")
    return Table(path, header, rows, [], separator)


def species_in(table: Table) -> tuple[Species, ...]:
    """A class without an eBird code of its own goes by its scientific name."""
    codes = table.optional("ebird_code")
    uses = Counter(codes)
    names = zip(codes, table.optional("scientific_name"), table.optional("common_name"), strict=True)
    return tuple(
        Species(code if code and uses[code] == 1 else scientific or common, scientific, common)
        for code, scientific, common in names
    )


def _filled_lines(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, read_lines(path))))
