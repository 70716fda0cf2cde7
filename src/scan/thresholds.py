"""The table that gives a species a threshold of its own."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, described_misses, folded, match_typed
from ..common.window_scores import FAINT_FLOOR
from ..errors import UserError, some
from ..formats.species_list import NAME_COLUMNS, name_column, species_in_table
from ..formats.tables import has_columns, read_table

NEVER = "never"
ABOVE_ANY_SCORE = 2.0
VALUE_COLUMNS = ("threshold", "confidence_threshold", "min_confidence", "min_conf", "min_score", "cutoff", "confidence")
COLUMNS = (
    "species_code", "threshold", "estimated_precision", "right", "wrong", "common_name", "note", "scientific_name",
    "precision_low", "precision_high", "share_lost", "clips_needed",
)  # fmt: skip


def read_thresholds(
    path: Path, known: Sequence[Species], untranslated: Callable[[list[Species]], list[Species]] = list
) -> dict[str, float]:
    """Return each species' threshold by its code in `known`. One with an empty cell keeps the common threshold."""
    key = name_column(path) or "species_code"
    title = next((title for title in VALUE_COLUMNS if has_columns(path, key, title)), VALUE_COLUMNS[0])
    table = read_table(path, key, title)
    table.unique(key)
    table.warn_of_unknown(*dict.fromkeys([*COLUMNS, title, *filter(table.title, NAME_COLUMNS)]))
    listed = untranslated(list(filter(None, species_in_table(table, key))))
    columns = match_typed(listed, known)
    if unknown := [species for species, column in zip(listed, columns, strict=True) if column is None]:
        if len(unknown) == len(listed):
            raise UserError(f"The model knows no species of {path}, such as {some(unknown, 3)}.")
        log.warning(f"in {path}, but not in the model: {described_misses(unknown, known)}")
    thresholds: dict[str, float] = {}
    for row, (column, cell) in enumerate(zip(columns, table.optional(title), strict=True)):
        if column is None or cell in ("", "NA"):
            continue
        threshold = ABOVE_ANY_SCORE
        if folded(cell) != NEVER:
            threshold = table.number(row, cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
            if not FAINT_FLOOR <= threshold <= 1:
                raise table.error(row, f"a threshold lies between {FAINT_FLOOR} and 1, or is '{NEVER}', not {cell}")
        if thresholds.setdefault(known[column].code, threshold) != threshold:
            raise table.error(row, f"an earlier line gives {known[column]} another threshold")
    return thresholds
