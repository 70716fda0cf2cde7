"""The tables of Cornell Birdcall Identification (2020)."""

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
    """test.csv as the rows of each audio_id, and the row ids in the table's order."""
    table = read_table(path, "site", "row_id", "seconds", "audio_id")
    if not table.rows:
        raise UserError(f"{path} has no rows.")
    row_ids = table.unique("row_id")
    rows: dict[str, list[Row]] = {}
    columns = zip(row_ids, table.optional("site"), table.optional("seconds"), table.filled("audio_id"), strict=True)
    for at, (row_id, site, seconds, audio_id) in enumerate(columns):
        end_s = None
        if not is_whole_file(site):
            if not seconds:
                raise table.error(at, f"'seconds' is empty, which only {WHOLE_FILE_SITE} may be")
            end_s = table.number(at, seconds)
            if end_s < ROW_S:
                raise table.error(at, f"'seconds' is a window's end, so at least {ROW_S:g}, not {seconds}")
        rows.setdefault(audio_id, []).append(Row(row_id, end_s))
    return rows, row_ids


def is_whole_file(site_or_row_id: str) -> bool:
    return f"{site_or_row_id.lower()}_".startswith(f"{WHOLE_FILE_SITE}_")


def read_birds(path: Path) -> dict[str, frozenset[str]]:
    """A submission or solution as each row's species; `nocall` alone is the empty set."""
    table = read_table(path, "row_id", "birds")
    if not table.rows:
        raise UserError(f"{path} has no rows.")
    birds = {}
    for at, (row_id, cell) in enumerate(zip(table.unique("row_id"), table.optional("birds"), strict=True)):
        words = cell.replace(",", " ").replace(";", " ").split()
        labels = frozenset(NOCALL if folded(word).rstrip(".") == NOCALL else word for word in words)
        if not labels:
            raise table.error(at, f"'birds' is empty; a row without birds says {NOCALL}")
        birds[row_id] = frozenset() if labels == {NOCALL} else labels
    return birds


def as_word(code: str) -> str:
    """Spaces separate a row's species, so a code from a folder name gives up its own."""
    return "_".join(code.replace(",", " ").replace(";", " ").split())


def write_submission(path: Path, row_ids: Iterable[str], birds: Mapping[str, Sequence[str]]) -> None:
    rows = ((row_id, " ".join(map(as_word, birds[row_id])) or NOCALL) for row_id in row_ids)
    write_table(path, ["row_id", "birds"], rows, verbatim=True)
