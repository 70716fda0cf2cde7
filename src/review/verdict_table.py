"""The table in which verdicts travel: saved from a report, or typed into a copy of `detections.csv`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from ..common.species import Species, folded, from_label
from ..common.storage import Format
from ..errors import UserError
from ..formats.tables import Table, read_chunks
from ..scan.verdicts import NeverHere, Verdict, Word

YES = ("yes", "y", "true", "1")
WORDS: dict[str, Word] = {
    **dict.fromkeys(("right", "correct", *YES), "right"),
    **dict.fromkeys(("wrong", "incorrect", "no", "n", "false", "0"), "wrong"),
    **dict.fromkeys(("unsure", "?"), "unsure"),
    "cleared": "cleared",
}
RULE_WORDS = {"never here": True, "allowed here": False}
MISSING = "NA"  # R writes it into every cell that has no verdict
REQUIRED = ("file", "start_s", "end_s", "species_code", "verdict")
COLUMNS = (
    "format_version", "file", "start_s", "end_s", "species_code", "score", "verdict", "common_name", "scientific_name",
    "corrected_code", "corrected_common_name", "corrected_scientific_name", "note", "who", "when", "site", "sought",
    "recording",
)  # fmt: skip


def _with_optional_columns(table: Table) -> Table:
    """Version 2 only added columns, and each may be missing."""
    return table


VERDICTS_FORMAT = Format("verdicts", (_with_optional_columns,))


@dataclass(frozen=True, slots=True)
class Given:
    """A verdict from outside a scan. Its `content` is empty where only the name of its `file` is known."""

    file: str
    verdict: Verdict


def read_verdicts(path: Path) -> Iterator[Given | NeverHere]:
    """Rows without a verdict are passed over. One that gives no time counts as made when the file was saved."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    saved = _in_utc(datetime.fromtimestamp(path.stat().st_mtime, UTC))
    for table in read_chunks(path, *REQUIRED, keep=COLUMNS, only_filled="verdict"):
        versions = (int(table.number(row, cell or "1")) for row, cell in enumerate(table.optional("format_version")))
        table = VERDICTS_FORMAT.migrated(path, max(versions, default=1), table)
        for row, cells in enumerate(zip(*map(table.optional, COLUMNS), strict=True)):
            named = dict(zip(COLUMNS, cells, strict=True))
            if named["verdict"] != MISSING:
                yield _parsed(table, row, named, saved)


def _parsed(table: Table, row: int, cells: dict[str, str], saved: str) -> Given | NeverHere:
    cells |= {name: "" for name, cell in cells.items() if cell == MISSING and name not in REQUIRED}
    word = folded(cells["verdict"])
    for name in ("species_code",) if word in RULE_WORDS else REQUIRED:
        if not cells[name]:
            raise table.error(row, f"'{name}' is empty")
    species = _species(cells["species_code"], cells["scientific_name"], cells["common_name"])
    when = _time(cells["when"]) or saved
    if word in RULE_WORDS:
        return NeverHere(species, cells["site"], RULE_WORDS[word], cells["who"], when)
    if word not in WORDS:
        raise table.error(row, f"the verdict '{cells['verdict']}' is neither right nor wrong nor unsure")
    start_s = round(table.number(row, cells["start_s"]), 3)
    end_s = round(table.number(row, cells["end_s"]), 3)
    if end_s <= start_s:
        raise table.error(row, f"it ends at {end_s:g} s, which is not after its start")
    verdict = Verdict(cells["recording"], start_s, end_s, species, WORDS[word], None, cells["note"], cells["who"], when)
    true_names = (cells["corrected_scientific_name"], cells["corrected_common_name"])
    if code := cells["corrected_code"] or true_names[0] or true_names[1]:
        if verdict.verdict != "wrong":
            raise table.error(row, f"it is corrected to '{code}', so its verdict must be wrong")
        verdict = replace(verdict, corrected=_species(code, *true_names))
    return Given(cells["file"], replace(verdict, sought=folded(cells["sought"]) in YES))


@lru_cache(maxsize=2**14)
def _species(code: str, scientific_name: str, common_name: str) -> Species:
    return Species(code, scientific_name, common_name) if scientific_name or common_name else from_label(code)


def _time(cell: str) -> str:
    """Empty for what is no ISO time, as when a spreadsheet has rewritten it in its own style."""
    try:
        return _in_utc(datetime.fromisoformat(cell))
    except (ValueError, OverflowError, OSError):
        return ""


def _in_utc(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="seconds")
