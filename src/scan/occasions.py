"""Group a survey's days into occasions, such as nights or weeks, for occupancy models and for target species."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from itertools import groupby, pairwise

import numpy as np

from ..errors import UserError
from .detections import FileDetections

LONGEST_GAP_DAYS = 90  # a longer gap lies between seasons, or comes from a clock that was never set
NOON = 12
WEEK = "week"


@dataclass(frozen=True)
class Occasions:
    """A division of time into runs of `length` days, or of nights, which last from noon to noon."""

    length: int = 1
    are_nights: bool = False
    are_weeks: bool = False  # from Monday

    @classmethod
    def parse(cls, text: str) -> "Occasions":
        """Parse `day`, `night`, `week`, `5` or `5 nights`. An empty text means days."""
        match = re.fullmatch(r"(\d{1,3})?[\s_-]*(?:(day|night|week)s?)?", text.strip().lower())
        if not match or not int(match[1] or 1):
            raise UserError(f"An occasion is day, night, week, or a number of them such as 3-nights, not '{text}'.")
        return cls(int(match[1] or 1) * (7 if match[2] == WEEK else 1), match[2] == "night", match[2] == WEEK)

    def day_of(self, time: datetime) -> date:
        """Return a time's date, or for nights that of the evening."""
        return time.date() - timedelta(self.are_nights and time.hour < NOON)

    def starts(self, recorded: Iterable[date]) -> dict[date, date]:
        """Map each day of the survey to the first day of its occasion. Each season is counted from its own start."""
        starts: dict[date, date] = {}
        origin = date.min
        for day in fill_day_gaps(recorded):
            if day - timedelta(1) not in starts:
                origin = day - timedelta(day.weekday() * self.are_weeks)
            starts[day] = day - timedelta((day - origin).days % self.length)
        return starts

    def split(self, found: FileDetections, rows: np.ndarray) -> Iterator[tuple[date, np.ndarray]]:
        """Yield each day or night of a file with its part of `rows`, which are sorted by time."""
        first = 0
        for day, hours in groupby(replace(found, detections=rows).hours(), lambda hour: self.day_of(hour[0])):
            stop = first + sum(len(species) for _, _, species in hours)
            yield day, rows[first:stop]
            first = stop


def fill_day_gaps(days: Iterable[date]) -> list[date]:
    """Return the days in order, with the days between them filled in unless the gap is over LONGEST_GAP_DAYS."""
    recorded = sorted(set(days))
    gaps = [(day, (following - day).days) for day, following in pairwise(recorded)]
    between = [day + timedelta(step) for day, gap in gaps if gap <= LONGEST_GAP_DAYS for step in range(1, gap)]
    return sorted(recorded + between)
