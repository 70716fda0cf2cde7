"""The table in which verdicts travel: saved from a report, or typed into a copy of `detections.csv`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from warnings import catch_warnings

from dateutil.parser import parse as parse_time

from ..common.species import Species, folded, from_label, is_unnamed
from ..common.storage import Format, digest
from ..errors import UserError
from ..formats.tables import Table, parse_number, read_chunks
from ..scan.verdicts import NeverHere, Verdict, Word

YES = ("yes", "y", "true", "1")
WORDS: dict[str, Word] = {
    **dict.fromkeys(("right", "correct", *YES), "right"),
    **dict.fromkeys(("wrong", "incorrect", "no", "n", "false", "0"), "wrong"),
    **dict.fromkeys(("unsure", "?"), "unsure"),
    "cleared": "cleared",
}
RULE_WORDS = {"never here": True, "allowed here": False, "rule withdrawn": None}
MISSING = "NA"  # R writes it into every cell that has no verdict
REQUIRED = ("file", "start_s", "end_s", "species_code", "verdict")
COLUMNS = (
    "format_version", "file", "start_s", "end_s", "species_code", "score", "verdict", "common_name", "scientific_name",
    "corrected_code", "corrected_common_name", "corrected_scientific_name", "note", "who", "when", "site", "sought",
    "recording", "step_s",
)  # fmt: skip
OF_DETECTIONS = "sound_type"  # a column by which a copy of detections.csv is known
CONFIRMED = "confirmed"  # marks the rows of that table whose `right` the scan itself wrote
LONG_AGO = datetime(1971, 1, 1)


def _with_optional_columns(table: Table) -> Table:
    """Version 2 only added columns, and each may be missing."""
    return table


VERDICTS_FORMAT = Format("verdicts", (_with_optional_columns,))


@dataclass(frozen=True, slots=True)
class TableRow:
    """A verdict in a table. Its `content` is empty where only the name of its `file` is known.

    `score` and `step_s` are NaN where the table lacks them. `is_detection` marks a row of a copy of `detections.csv`,
    and `was_confirmed` says whether it was right before the copy was made, if the copy tells.
    """

    file: str
    verdict: Verdict
    site: str
    score: float
    step_s: float
    is_detection: bool
    was_confirmed: bool | None


def nameless_listener(path: Path) -> str:
    """Return the name under which a table's rows count if they name no listener."""
    return f"{path.name} ({digest(path.resolve().parent.as_posix())[:4]})"


def read_verdicts(path: Path) -> Iterator[TableRow | NeverHere]:
    """Read the rows that have a verdict. Those that name no listener count as the words of one: the file itself."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    saved = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
    nameless = nameless_listener(path)
    for table in read_chunks(path, *REQUIRED, keep=(*COLUMNS, OF_DETECTIONS, CONFIRMED), only_filled="verdict"):
        versions = (
            int(table.number(row, cell))
            for row, cell in enumerate(table.optional("format_version"))
            if cell not in ("", MISSING)
        )
        table = VERDICTS_FORMAT.migrated(path, max(versions, default=1), table)
        is_copy = table.title(OF_DETECTIONS) is not None
        confirmed = table.optional(CONFIRMED) if table.title(CONFIRMED) else None
        for row, values in enumerate(zip(*map(table.optional, COLUMNS), strict=True)):
            cells = dict(zip(COLUMNS, values, strict=True))
            if cells["verdict"] != MISSING:
                cells |= {name: "" for name, cell in cells.items() if cell == MISSING and name not in REQUIRED}
                cells |= {"who": cells["who"] or nameless, "when": _time(cells["when"], saved)}
                was_confirmed = folded(confirmed[row]) in YES if confirmed else None
                yield _parsed(table, row, cells, saved, is_copy, was_confirmed)


def _parsed(
    table: Table, row: int, cells: dict[str, str], saved: str, is_copy: bool, was_confirmed: bool | None
) -> TableRow | NeverHere:
    word = " ".join(folded(cells["verdict"]).split())
    for name in ("species_code",) if word in RULE_WORDS else REQUIRED:
        if not cells[name]:
            raise table.error(row, f"'{name}' is empty")
    species = _species(cells["species_code"], cells["scientific_name"], cells["common_name"])
    if word in RULE_WORDS:
        anchors = ((cells["recording"],),) if cells["recording"] and cells["site"] else ()
        return NeverHere(species, cells["site"], RULE_WORDS[word], cells["who"], cells["when"], anchors)
    if word not in WORDS:
        raise table.error(row, f"the verdict '{cells['verdict']}' is neither right nor wrong nor unsure")
    start_s = round(table.number(row, cells["start_s"]), 3)
    end_s = round(table.number(row, cells["end_s"]), 3)
    if end_s <= start_s:
        raise table.error(row, f"it ends at {end_s:g} s, which is not after its start")
    corrected = None
    true_names = (cells["corrected_scientific_name"], cells["corrected_common_name"])
    if not is_unnamed(code := cells["corrected_code"] or true_names[0] or true_names[1]):
        if WORDS[word] != "wrong":
            raise table.error(row, f"it is corrected to '{code}', so its verdict must be wrong")
        corrected = _species(code, *true_names)
    said = (WORDS[word], corrected, cells["note"], cells["who"], cells["when"], folded(cells["sought"]) in YES)
    verdict = Verdict(cells["recording"], start_s, end_s, species, *said, saved=saved)
    score, step_s = parse_number(cells["score"]), parse_number(cells["step_s"])
    return TableRow(cells["file"], verdict, cells["site"], score, step_s, is_copy, was_confirmed)


@lru_cache(maxsize=2**14)
def _species(code: str, scientific_name: str, common_name: str) -> Species:
    return Species(code, scientific_name, common_name) if scientific_name or common_name else from_label(code)


@lru_cache(maxsize=2**10)
def _time(cell: str, saved: str) -> str:
    """Return a row's time in UTC. Without one, it is the time at which the table was saved.

    A spreadsheet may have dropped the zone, or swapped day and month. Such a cell counts as the earliest time that it
    can mean, so that it never beats a verdict that really came later.
    """
    if not cell:
        return saved
    try:
        readings = [datetime.fromisoformat(cell)]
    except ValueError:
        readings = [LONG_AGO]
        with suppress(ValueError, OverflowError), catch_warnings(action="ignore"):
            readings = [parse_time(cell, default=LONG_AGO, dayfirst=first) for first in (False, True)]
    with suppress(ValueError, OverflowError, OSError):
        zoned = [time.astimezone(UTC) for time in readings]
        return min(zoned + [time.replace(tzinfo=UTC) for time in readings if not time.tzinfo]).isoformat()
    return LONG_AGO.replace(tzinfo=UTC).isoformat()
