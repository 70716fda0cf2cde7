"""The tables by species: each site's species list, and the table for occupancy models."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...common.logging import log
from ...errors import plural
from ...formats.tables import write_table
from ...media.audio_file import elapsed_s, gaps_from_bytes
from ..detections import FileDetections, Findings
from ..origin import later

COLUMNS = (
    "site", "species_code", "common_name", "scientific_name", "detections", "days", "first", "last", "best_score",
    "confirmed", "best_file", "best_start_s", "hours_recorded",
)  # fmt: skip
# (timestamp, the file's start, seconds since that start). Making a datetime for every detection would be too slow.
Moment = tuple[float, datetime, float]

LONGEST_GAP_DAYS = 90  # a longer gap lies between seasons, or comes from a clock that was never set
MAX_SPECIES_UNDETECTED = 500  # a model with more species is global, and its zeros would only bloat the table
HEADER = "site,date,species_code,detected,detections,hours_recorded,common_name,scientific_name"


@dataclass(slots=True)
class Presence:
    """A summary of one species' detections at one site."""

    detections: int = 0
    confirmed: int = 0
    days: int = 0  # a bit for each day of the scan, because sets of dates would take too much memory
    first: Moment | None = None
    last: Moment | None = None
    best_score: float = -1
    best_file: str = ""
    best_start_s: float = 0


def write_species(findings: Findings, path: Path) -> None:
    """Write `species.csv`, with a row for each species at each site, commonest species first."""
    seen: dict[str, dict[int, Presence]] = defaultdict(lambda: defaultdict(Presence))
    seconds: dict[str, float] = defaultdict(float)
    day_bits: dict[date, int] = defaultdict(lambda: 1 << len(day_bits))
    for result in findings:
        seconds[result.site] += result.file.seconds * result.live_share
        rows = findings.of_species(result)
        _add_scores(seen[result.site], result, rows)
        _add_times(seen[result.site], result, rows, day_bits)

    def row(site: str, column: int, presence: Presence) -> tuple[object, ...]:
        species = findings.species[column]
        return (
            site, species.code, species.common_name, species.scientific_name, presence.detections,
            presence.days.bit_count() or "", _iso_time(presence.first), _iso_time(presence.last), presence.best_score,
            presence.confirmed, presence.best_file, presence.best_start_s, seconds[site] / 3600,
        )  # fmt: skip

    commonest = {site: sorted(seen[site].items(), key=lambda pair: (-pair[1].detections, pair[0])) for site in seen}
    write_table(path, COLUMNS, (row(site, *pair) for site in sorted(seen) for pair in commonest[site]))


def _add_scores(seen: dict[int, Presence], result: FileDetections, rows: np.ndarray) -> None:
    """Add a file's detections to each species' counts, and keep track of its best score."""
    for start_s, _, column, score, right in rows.tolist():
        presence = seen[column]
        presence.detections += 1
        if right:
            presence.confirmed += 1
        if score > presence.best_score:
            presence.best_score = score
            presence.best_file = result.file.name
            presence.best_start_s = start_s


def _add_times(seen: dict[int, Presence], result: FileDetections, rows: np.ndarray, day_bits: dict[date, int]) -> None:
    """Add a file's detections to each species' days, and update its first and last detection times."""
    began = result.began
    if began is None or not len(rows):
        return
    origin = began.replace(tzinfo=began.tzinfo or UTC).timestamp()  # a site may have files with a zone and without
    since_s = elapsed_s(gaps_from_bytes(result.file.gaps), rows["start_s"]).tolist()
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


def _iso_time(moment: Moment | None) -> str:
    return later(*moment[1:]).isoformat(timespec="seconds") if moment else ""


def write_occupancy(findings: Findings, path: Path) -> None:
    """Write detections by site, day and species. No detection is 0 if one was possible, and NA otherwise."""
    import pandas as pd

    seconds = defaultdict[str, dict[date, float]](lambda: defaultdict(float))
    detected = defaultdict[str, list[tuple[date, np.ndarray]]](list)
    undated = 0
    for result in findings:
        file = result.file
        if result.began is None and file.seconds:
            undated += 1
        for time, recorded_s, species in result.hours():
            seconds[result.site][time.date()] += recorded_s * result.live_share
            detected[result.site].append((time.date(), species.copy()))
    if undated:
        log.warning(f"the occupancy table leaves out {plural(undated, 'file')} with no clock time")
    columns = np.flatnonzero(findings.wanted & findings.is_species)
    if findings.settings.selection.species is None:
        seen = np.concatenate([columns[:0], *(in_hour for hours in detected.values() for _, in_hour in hours)])
        always = (columns < len(findings.model.species)) & (len(columns) <= MAX_SPECIES_UNDETECTED)
        columns = columns[always | np.isin(columns, seen)]
    detectable = (findings.thresholds[columns] <= 1) & (columns < len(findings.model.species))
    days = fill_day_gaps(day for of_site in seconds.values() for day in of_site)

    def rows(site: str) -> Iterator[Sequence[object]]:
        ordinals = np.concatenate([np.full(len(species), day.toordinal()) for day, species in detected[site]])
        pairs = pd.DataFrame({"day": ordinals, "species": np.concatenate([species for _, species in detected[site]])})
        counts = pairs.value_counts().unstack(fill_value=0)
        counts = counts.reindex(index=[day.toordinal() for day in days], columns=columns, fill_value=0)
        for day, numbers in zip(days, counts.to_numpy(int).tolist(), strict=True):
            hours = seconds[site].get(day, 0) / 3600
            for column, number, can_be_detected in zip(columns, numbers, detectable, strict=True):
                species = findings.species[column]
                outcome = (int(number > 0), number) if number or (hours and can_be_detected) else ("NA", "NA")
                yield site, day, species.code, *outcome, hours, species.common_name, species.scientific_name

    write_table(path, HEADER.split(","), (row for site in sorted(seconds) for row in rows(site)))


def fill_day_gaps(days: Iterable[date]) -> list[date]:
    """Return the days in order, with the days between them filled in unless the gap is over LONGEST_GAP_DAYS."""
    recorded = sorted(set(days))
    gaps = [(day, (following - day).days) for day, following in pairwise(recorded)]
    between = [day + timedelta(step) for day, gap in gaps if gap <= LONGEST_GAP_DAYS for step in range(1, gap)]
    return sorted(recorded + between)
