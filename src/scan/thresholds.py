"""The table that gives a species a threshold of its own."""

from collections.abc import Sequence
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, described_misses, folded, from_label, match
from ..common.window_scores import FAINT_FLOOR
from ..errors import UserError, some
from ..formats.tables import read_table

NEVER = "never"
ABOVE_ANY_SCORE = 2.0
COLUMNS = (
    "species_code",
    "threshold",
    "estimated_precision",
    "right",
    "wrong",
    "common_name",
    "note",
    "scientific_name",
)


def read_thresholds(path: Path, known: Sequence[Species]) -> dict[str, float]:
    """By the code in `known`. A species with an empty cell keeps the common threshold."""
    table = read_table(path, "species_code", "threshold")
    codes = table.unique("species_code")
    table.warn_of_unknown(*COLUMNS)
    names = zip(codes, table.optional("scientific_name"), table.optional("common_name"), strict=True)
    listed = [
        Species(code, scientific or from_label(code).scientific_name, common) for code, scientific, common in names
    ]
    columns = match(listed, known)
    if unknown := [species for species, column in zip(listed, columns, strict=True) if column is None]:
        if len(unknown) == len(codes):
            raise UserError(f"The model knows no species of {path}, such as {some(unknown, 3)}.")
        log.warning(f"in {path}, but not in the model: {described_misses(unknown, known)}")
    thresholds = {}
    for row, (column, cell) in enumerate(zip(columns, table.optional("threshold"), strict=True)):
        if column is None or cell in ("", "NA"):
            continue
        if folded(cell) != NEVER and not FAINT_FLOOR <= table.number(row, cell) <= 1:
            raise table.error(row, f"a threshold lies between {FAINT_FLOOR} and 1, or is '{NEVER}', not {cell}")
        thresholds[known[column].code] = ABOVE_ANY_SCORE if folded(cell) == NEVER else table.number(row, cell)
    return thresholds
