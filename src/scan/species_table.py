"""The species list of a scan: a row for each site and species."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from ..formats.tables import write_table
from .findings import Findings, Found

COLUMNS = (
    "site", "species_code", "common_name", "scientific_name", "detections", "days", "first", "last", "best_score",
    "confirmed", "best_file", "best_start_s", "hours_recorded",
)  # fmt: skip


@dataclass(slots=True)
class Presence:
    """Of one species at one site."""

    detections: int = 0
    confirmed: int = 0
    days: int = 0  # a bit for each day of the scan, as sets of dates would outgrow everything else
    first: datetime | None = None
    last: datetime | None = None
    best_score: float = -1
    best_file: str = ""
    best_start_s: float = 0

    def note_time(self, time: datetime, day_number: int) -> None:
        self.days |= 1 << day_number
        self.first = min(self.first or time, time, key=_comparable)
        self.last = max(self.last or time, time, key=_comparable)


def write_species(findings: Findings, path: Path) -> None:
    seen: dict[tuple[str, int], Presence] = defaultdict(Presence)
    seconds: dict[str, float] = defaultdict(float)
    day_numbers: dict[date, int] = {}
    for found in findings:
        seconds[found.site] += found.file.seconds * found.live_share
        for column, rows in _by_species(findings, found).items():
            presence = seen[found.site, column]
            presence.detections += len(rows)
            presence.confirmed += sum(right for _, _, right in rows)
            start_s, score, _ = max(rows, key=lambda row: row[1])
            if score > presence.best_score:
                presence.best_score = score
                presence.best_file = found.file.name
                presence.best_start_s = start_s
            for time in _telling_times(found, [start_s for start_s, _, _ in rows]):
                presence.note_time(time, day_numbers.setdefault(time.date(), len(day_numbers)))

    def row(site: str, column: int) -> tuple[object, ...]:
        species = findings.species[column]
        presence = seen[site, column]
        times = (time.isoformat(timespec="seconds") if time else "" for time in (presence.first, presence.last))
        return (
            site, species.code, species.common_name, species.scientific_name, presence.detections,
            presence.days.bit_count() or "", *times, presence.best_score, presence.confirmed, presence.best_file,
            presence.best_start_s, seconds[site] / 3600,
        )  # fmt: skip

    order = sorted(seen, key=lambda key: (key[0], -seen[key].detections, key[1]))
    write_table(path, COLUMNS, (row(*key) for key in order))


def _by_species(findings: Findings, found: Found) -> dict[int, list[tuple[float, float, bool]]]:
    groups = defaultdict(list)
    for start_s, _, column, score, right in findings.of_species(found).tolist():
        groups[column].append((start_s, score, right))
    return groups


def _telling_times(found: Found, starts_s: list[float]) -> list[datetime]:
    """The first and the last, and those between if they span several days."""
    ends = list(filter(None, map(found.time_at, sorted({starts_s[0], starts_s[-1]}))))
    if ends and (ends[-1].date() - ends[0].date()).days > 1:
        return list(filter(None, map(found.time_at, starts_s)))
    return ends


def _comparable(time: datetime) -> datetime:
    """One site may have files with a zone and files without."""
    return time if time.tzinfo else time.replace(tzinfo=UTC)
