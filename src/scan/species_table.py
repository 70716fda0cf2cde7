"""The species list of a scan: a row for each site and species."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np

from ..formats.tables import write_table
from ..media.triggered import elapsed_s, gaps_from_bytes
from .clock import later
from .findings import Findings, Found

COLUMNS = (
    "site", "species_code", "common_name", "scientific_name", "detections", "days", "first", "last", "best_score",
    "confirmed", "best_file", "best_start_s", "hours_recorded",
)  # fmt: skip
# A timestamp, and the same as a file's start and the seconds since. Making a datetime of each would take too long.
Moment = tuple[float, datetime, float]


@dataclass(slots=True)
class Presence:
    """Of one species at one site."""

    detections: int = 0
    confirmed: int = 0
    days: int = 0  # a bit for each day of the scan, as sets of dates would outgrow everything else
    first: Moment | None = None
    last: Moment | None = None
    best_score: float = -1
    best_file: str = ""
    best_start_s: float = 0


def write_species(findings: Findings, path: Path) -> None:
    seen: dict[str, dict[int, Presence]] = defaultdict(lambda: defaultdict(Presence))
    seconds: dict[str, float] = defaultdict(float)
    day_bits: dict[date, int] = defaultdict(lambda: 1 << len(day_bits))
    for found in findings:
        seconds[found.site] += found.file.seconds * found.live_share
        rows = findings.of_species(found)
        _add_scores(seen[found.site], found, rows)
        _add_times(seen[found.site], found, rows, day_bits)

    def row(site: str, column: int, presence: Presence) -> tuple[object, ...]:
        species = findings.species[column]
        return (
            site, species.code, species.common_name, species.scientific_name, presence.detections,
            presence.days.bit_count() or "", _as_text(presence.first), _as_text(presence.last), presence.best_score,
            presence.confirmed, presence.best_file, presence.best_start_s, seconds[site] / 3600,
        )  # fmt: skip

    commonest = {site: sorted(seen[site].items(), key=lambda pair: (-pair[1].detections, pair[0])) for site in seen}
    write_table(path, COLUMNS, (row(site, *pair) for site in sorted(seen) for pair in commonest[site]))


def _add_scores(seen: dict[int, Presence], found: Found, rows: np.ndarray) -> None:
    for start_s, _, column, score, right in rows.tolist():
        presence = seen[column]
        presence.detections += 1
        if right:
            presence.confirmed += 1
        if score > presence.best_score:
            presence.best_score = score
            presence.best_file = found.file.name
            presence.best_start_s = start_s


def _add_times(seen: dict[int, Presence], found: Found, rows: np.ndarray, day_bits: dict[date, int]) -> None:
    began = found.began
    if began is None or not len(rows):
        return
    origin = began.replace(tzinfo=began.tzinfo or UTC).timestamp()  # a site may have files with a zone and without
    since_s = elapsed_s(gaps_from_bytes(found.file.gaps), rows["start_s"]).tolist()
    within_a_day = later(began, since_s[-1]).date() == began.date()
    first_day = day_bits[began.date()]
    for column, second in zip(rows["species"].tolist(), since_s, strict=True):
        presence = seen[column]
        presence.days |= first_day if within_a_day else day_bits[later(began, second).date()]
        timestamp = origin + second
        if presence.first is None or timestamp < presence.first[0]:
            presence.first = (timestamp, began, second)
        if presence.last is None or timestamp > presence.last[0]:
            presence.last = (timestamp, began, second)


def _as_text(moment: Moment | None) -> str:
    return later(*moment[1:]).isoformat(timespec="seconds") if moment else ""
