"""Detections beside the time recorded: by site, by day, and by the time of day."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from functools import lru_cache, partial
from typing import Generic, TypeVar

import numpy as np
from astral import Observer
from astral.sun import sunrise

from .findings import Findings, Found
from .positions import Position

BIN = timedelta(minutes=30)
BEFORE_SUNRISE = timedelta(hours=4)  # where the day is cut, so that the dawn chorus stays in one piece
BINS = timedelta(days=1) // BIN
Place = TypeVar("Place")


@dataclass
class Counts(Generic[Place]):
    """The seconds recorded at each place along an axis, and each species' detections there."""

    seconds: dict[Place, float] = field(default_factory=lambda: defaultdict(float))
    detections: dict[Place, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, place: Place, seconds: float, species: np.ndarray) -> None:
        self.seconds[place] += seconds
        self.detections[place].update(species.tolist())


class Activity:
    """`sun` counts bins from BEFORE_SUNRISE, and has only the days on which a sunrise is known."""

    def __init__(self, findings: Findings) -> None:
        self.site = Counts[str]()
        self.day = Counts[date]()
        self.hour = Counts[int]()
        self.sun = Counts[int]()
        for found in findings:
            if found.live_share:
                self._add(found)

    def _add(self, found: Found) -> None:
        live = found.live_share
        self.site.add(found.site, live * found.file.seconds, found.detections["species"])
        for time, seconds, species in found.hours():
            self.day.add(time.date(), live * seconds, species)
            self.hour.add(time.hour, live * seconds, species)
        for number, seconds, species in _sun_bins(found):
            self.sun.add(number, live * seconds, species)


def since_sunrise(time: datetime, position: Position) -> timedelta | None:
    """Negative within BEFORE_SUNRISE of the next one. None where the sun does not rise or set that day."""
    day = time.astimezone(_solar_zone(position.longitude)).date()
    for offset in (1, 0, -1):
        rise = _sunrise(round(position.latitude, 2), round(position.longitude, 2), day + timedelta(offset))
        if rise and rise - BEFORE_SUNRISE <= time:
            return time - rise if time - rise < timedelta(days=1) else None
    return None


def _sun_bins(found: Found) -> Iterator[tuple[int, float, np.ndarray]]:
    position = found.place.position
    if position is None or found.began is None or found.began.tzinfo is None:
        return
    for time, seconds, species in found.spans(partial(_rest_of_bin, position)):
        if (since := since_sunrise(time, position)) is not None:
            yield min((since + BEFORE_SUNRISE) // BIN, BINS - 1), seconds, species


def _rest_of_bin(position: Position, time: datetime) -> timedelta:
    return BIN - (since_sunrise(time, position) or timedelta()) % BIN


@lru_cache(maxsize=4096)
def _sunrise(latitude: float, longitude: float, day: date) -> datetime | None:
    try:
        time = sunrise(Observer(latitude, longitude), day, _solar_zone(longitude))
    except ValueError:  # polar day or night
        return None
    return time.astimezone(UTC).replace(microsecond=0)


def _solar_zone(longitude: float) -> timezone:
    """In it a day has its sunrise between its two midnights, whatever the country's clocks say."""
    return timezone(timedelta(minutes=round(4 * longitude)))
