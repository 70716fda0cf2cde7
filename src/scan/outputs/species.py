"""The tables of a survey: each site's graded species list, the table for occupancy models, and the effort by hour."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

import numpy as np

from ...common.logging import log
from ...errors import plural
from ...formats.tables import write_table
from ..detections import Findings
from ..grading import iso_time, species_list
from ..occasions import Occasions

COLUMNS = (
    "site", "species_code", "common_name", "scientific_name", "detections", "days", "first", "last", "best_score",
    "confirmed", "best_file", "best_start_s", "hours_recorded", "year", "evidence", "status", "model",
)  # fmt: skip
MAX_SPECIES_UNDETECTED = 500  # a model with more species is global, and its zeros would only bloat the table
HEADER = "site,date,species_code,detected,detections,hours_recorded,common_name,scientific_name,model"


def write_species(findings: Findings, path: Path) -> None:
    """Write `species.csv`, with a row for each species at each site in each year, best evidence first."""

    def rows() -> Iterator[Sequence[object]]:
        graded = species_list(findings)
        for place, records in graded.records.items():
            for column, record in records.items():
                species = findings.species[column]
                yield (
                    place.site, species.code, species.common_name, species.scientific_name, record.detections,
                    record.days.bit_count() or "", iso_time(record.first), iso_time(record.last), record.best_score,
                    record.confirmed, findings.files[record.best_file].name, record.best_start_s,
                    graded.seconds[place] / 3600, place.year or "", *record.grade, model,
                )  # fmt: skip

    model = findings.settings.model_title
    write_table(path, COLUMNS, rows())


def write_effort(findings: Findings, path: Path) -> None:
    """Write the hours of audio that each site recorded in each hour of the clock."""
    seconds = defaultdict[tuple[str, date, int], float](float)
    for result in findings:
        for time, recorded_s, _ in result.hours():
            seconds[result.site, time.date(), time.hour] += recorded_s * result.live_share
    _warn_of_undated(findings, "effort")
    rows = ((*hour, seconds[hour] / 3600) for hour in sorted(seconds))
    write_table(path, ("site", "date", "hour", "hours_recorded"), rows)


def write_occupancy(findings: Findings, path: Path) -> None:
    """Write detections by site, occasion and species. No detection is 0 if one was possible, and NA otherwise."""
    import pandas as pd

    occasions = Occasions.parse(findings.settings.selection.occasion)
    hours_at = defaultdict[str, list[tuple[date, float, np.ndarray]]](list)
    for result in findings:
        for time, recorded_s, species in result.hours():
            hours_at[result.site].append((occasions.day_of(time), recorded_s * result.live_share, species.copy()))
    _warn_of_undated(findings, "occupancy")
    columns = np.flatnonzero(findings.wanted & findings.is_species)
    if findings.settings.selection.species is None:
        seen = np.concatenate([columns[:0], *(species for hours in hours_at.values() for *_, species in hours)])
        always = (columns < len(findings.model.species)) & (len(columns) <= MAX_SPECIES_UNDETECTED)
        columns = columns[always | np.isin(columns, seen)]
    detectable = (findings.thresholds[columns] <= 1) & (columns < len(findings.model.species))
    start_of = occasions.starts(day for hours in hours_at.values() for day, *_ in hours)
    starts = sorted(set(start_of.values()))
    model = findings.settings.model_title

    def rows(site: str) -> Iterator[Sequence[object]]:
        seconds = defaultdict[date, float](float)
        for day, recorded_s, _ in hours_at[site]:
            seconds[start_of[day]] += recorded_s
        ordinals = [np.full(len(species), start_of[day].toordinal()) for day, _, species in hours_at[site]]
        detected = np.concatenate([species for *_, species in hours_at[site]])
        counts = pd.DataFrame({"day": np.concatenate(ordinals), "species": detected}).value_counts()
        counts = counts.unstack(fill_value=0).reindex(map(date.toordinal, starts), columns=columns, fill_value=0)
        for day, numbers in zip(starts, counts.to_numpy(int).tolist(), strict=True):
            hours = seconds[day] / 3600
            for column, number, can_be_detected in zip(columns, numbers, detectable, strict=True):
                species = findings.species[column]
                outcome = (int(number > 0), number) if number or (hours and can_be_detected) else ("NA", "NA")
                yield site, day, species.code, *outcome, hours, species.common_name, species.scientific_name, model

    write_table(path, HEADER.split(","), (row for site in sorted(hours_at) for row in rows(site)))


def _warn_of_undated(findings: Findings, table: str) -> None:
    if undated := sum(bool(file.seconds and not file.clock) for file in findings.files):
        log.warning(f"the {table} table leaves out {plural(undated, 'file')} with no clock time")
