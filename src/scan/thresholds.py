"""The table that gives a species a threshold of its own."""

from collections.abc import Sequence
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, folded, match
from ..common.window_scores import FLOOR
from ..errors import UserError, some
from ..formats.tables import read_table

NEVER = "never"
ABOVE_ANY_SCORE = 2.0


def read_thresholds(path: Path, known: Sequence[Species]) -> dict[str, float]:
    """By the code in `known`. A species with an empty cell keeps the common threshold."""
    table = read_table(path, "species_code", "threshold")
    codes = table.unique("species_code")
    columns = match([Species(code) for code in codes], known)
    if unknown := [code for code, column in zip(codes, columns, strict=True) if column is None]:
        if len(unknown) == len(codes):
            raise UserError(f"The model knows no species of {path}, such as {some(unknown, 3)}.")
        log.warning(f"in {path}, but not in the model: {some(unknown)}")
    thresholds = {}
    for row, (column, cell) in enumerate(zip(columns, table.optional("threshold"), strict=True)):
        if column is None or cell in ("", "NA"):
            continue
        if folded(cell) != NEVER and not FLOOR <= table.number(row, cell) <= 1:
            raise table.error(row, f"a threshold lies between {FLOOR} and 1, or is '{NEVER}', not {cell}")
        thresholds[known[column].code] = ABOVE_ANY_SCORE if folded(cell) == NEVER else table.number(row, cell)
    return thresholds
