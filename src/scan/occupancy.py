"""The table that occupancy models take: for each site, day and species, whether it was detected."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..errors import plural
from ..formats.tables import write_table
from .findings import Findings

LONGEST_GAP_DAYS = 90  # a longer one lies between seasons, or comes from a clock that was never set
MAX_SPECIES_UNDETECTED = 500  # a model with more knows the world, and its zeros would only bloat the table
HEADER = "site,date,species_code,detected,detections,hours_recorded,common_name,scientific_name"


def write_occupancy(findings: Findings, path: Path) -> None:
    """A 0 says that the species could have been detected, and was not. Otherwise the cell is NA."""
    import pandas as pd

    seconds = defaultdict[str, dict[date, float]](lambda: defaultdict(float))
    detected = defaultdict[str, list[tuple[date, np.ndarray]]](list)
    undated = 0
    for found in findings:
        file = found.file
        if found.began is None and file.seconds:
            undated += 1
        for time, recorded_s, species in found.hours():
            seconds[found.site][time.date()] += recorded_s * found.live_share
            detected[found.site].append((time.date(), species.copy()))
    if undated:
        log.warning(f"the occupancy table leaves out {plural(undated, 'file')} with no clock time")
    columns = np.flatnonzero(findings.wanted & findings.is_species)
    if findings.settings.selection.species is None:
        heard = np.concatenate([columns[:0], *(each for hours in detected.values() for _, each in hours)])
        always = (columns < len(findings.model.species)) & (len(columns) <= MAX_SPECIES_UNDETECTED)
        columns = columns[always | np.isin(columns, heard)]
    detectable = (findings.thresholds[columns] <= 1) & (columns < len(findings.model.species))
    days = without_gaps(day for of_site in seconds.values() for day in of_site)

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


def without_gaps(days: Iterable[date]) -> list[date]:
    recorded = sorted(set(days))
    gaps = [(day, (following - day).days) for day, following in pairwise(recorded)]
    between = [day + timedelta(step) for day, gap in gaps if gap <= LONGEST_GAP_DAYS for step in range(1, gap)]
    return sorted(recorded + between)
