"""Read and write the tables of Cornell Birdcall Identification (2020)."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..common.recordings import NOCALL, ROW_S, Row
from ..common.species import folded
from ..errors import UserError
from .tables import read_table, write_table

CODE_COLUMN = "ebird_code"
TEST_TABLE = "test.csv"
TEST_AUDIO = "test_audio"
SOLUTION = "solution.csv"
WHOLE_FILE_SITE = "site_3"


def read_test_rows(path: Path) -> tuple[dict[str, list[Row]], list[str]]:
    """Read test.csv. Return the rows of each audio_id, and all row ids in the table's order."""
    table = read_table(path, "site", "row_id", "seconds", "audio_id")
    if not table.rows:
        raise UserError(f"{path} has no rows.")
    row_ids = table.unique("row_id")
    rows: dict[str, list[Row]] = {}
    columns = zip(row_ids, table.optional("site"), table.optional("seconds"), table.filled("audio_id"), strict=True)
    for row, (row_id, site, seconds, audio_id) in enumerate(columns):
        end_s = None
        if not is_whole_file(site):
            if not seconds:
                raise table.error(row, f"'seconds' is empty, which is only allowed for {WHOLE_FILE_SITE}")
            end_s = table.number(row, seconds)
            if end_s < ROW_S:
                raise table.error(row, f"'seconds' is a window's end, so it must be at least {ROW_S:g}, not {seconds}")
        rows.setdefault(audio_id, []).append(Row(row_id, end_s))
    return rows, row_ids


def is_whole_file(site_or_row_id: str) -> bool:
    """Return whether a site or row id belongs to site_3, which has one row for each whole file."""
    return f"{site_or_row_id.lower()}_".startswith(f"{WHOLE_FILE_SITE}_")


def read_birds(path: Path) -> dict[str, frozenset[str]]:
    """Read the species of each row of a submission or solution. A row with only `nocall` gets the empty set."""
    table = read_table(path, "row_id", "birds")
    if not table.rows:
        raise UserError(f"{path} has no rows.")
    birds = {}
    for row, (row_id, cell) in enumerate(zip(table.unique("row_id"), table.optional("birds"), strict=True)):
        words = cell.replace(",", " ").replace(";", " ").split()
        labels = frozenset(NOCALL if folded(word).rstrip(".") == NOCALL else word for word in words)
        if not labels:
            raise table.error(row, f"'birds' is empty; a row without birds says {NOCALL}")
        birds[row_id] = frozenset() if labels == {NOCALL} else labels
    return birds


def as_word(code: str) -> str:
    """Replace spaces, commas and semicolons in a code with underscores, because they separate a row's species."""
    return "_".join(code.replace(",", " ").replace(";", " ").split())


def write_submission(path: Path, row_ids: Iterable[str], birds: Mapping[str, Sequence[str]]) -> None:
    rows = ((row_id, " ".join(map(as_word, birds[row_id])) or NOCALL) for row_id in row_ids)
    write_table(path, ["row_id", "birds"], rows, verbatim=True)
