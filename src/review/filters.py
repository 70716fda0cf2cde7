"""Which rows of a catalogue a filter lets through, in which order, and how they fall on the charts."""

from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

import numpy as np

from ..scan.occupancy import without_gaps
from .catalogue import BELOW, DETECTED, RIGHT, SCORE_STEPS, STATES, UNHEARD, UNLIKELY, WRONG, Catalogue

BANDS = 10  # of scores
ROW_BITS = 30
Heard = Literal["", "unheard", "right", "wrong", "unsure", "disputed", "unlikely", "never"]
Order = Literal["best", "worst", "time", "spread"]


@dataclass(frozen=True)
class Filter:
    """`species` is a code. Scores run from `min_score` to under `max_score`, and 1 lets every score in."""

    species: str | None = None
    site: str | None = None
    day: date | None = None
    hour: int | None = None
    min_score: float = 0.0
    max_score: float = 1.0
    verdict: Heard = ""
    order: Order = "best"


@dataclass(frozen=True)
class Page:
    """Rows in order, each with the `key` from which a later page can start. `before` are those ahead of this page."""

    rows: list[int]
    keys: list[int]
    total: int
    before: int
    next: int | None


class Filtered:
    def __init__(self, catalogue: Catalogue, wanted: Filter) -> None:
        self._catalogue = catalogue
        self._wanted = wanted
        columns = catalogue.columns
        self._rows = np.flatnonzero(self._of_species() & _heard(catalogue, wanted.verdict))
        self._cells = columns["cell"][self._rows]
        self._scores = columns["score"][self._rows]
        self._in_scores = self._scores >= round(wanted.min_score * SCORE_STEPS)
        if wanted.max_score < 1:
            self._in_scores &= self._scores < round(wanted.max_score * SCORE_STEPS)
        self._axes = Axes(catalogue)
        self._passing = self._axes.passing(wanted)
        self._in_place = np.logical_and.reduce(list(self._passing.values()))[self._cells]

    def page(self, start: int, count: int) -> Page:
        """By key and not by position, so that judging some rows away makes the next page skip none."""
        rows = self._rows[self._in_scores & self._in_place]
        keys = self._ranks(rows) << ROW_BITS | rows
        later = keys[keys >= start] if start else keys
        first = np.sort(np.partition(later, count)[: count + 1] if len(later) > count else later).tolist()
        following = first.pop() if len(first) > count else None
        return Page([key & (2**ROW_BITS - 1) for key in first], first, len(rows), len(rows) - len(later), following)

    def charts(self) -> dict[str, Any]:
        """Each chart heeds every filter but its own. Unless a verdict is chosen, it counts what the tables hold."""
        counted = True if self._wanted.verdict else in_tables(self._catalogue)[self._rows]
        counts = np.bincount(self._cells[self._in_scores & counted], minlength=len(self._catalogue.cells))
        bands = np.bincount(band_of(self._scores[self._in_place & counted]), minlength=BANDS)
        return self._axes.charts(counts, self._passing) | {"score": bands.tolist()}

    def _of_species(self) -> np.ndarray:
        catalogue = self._catalogue
        if self._wanted.species is None:
            return np.ones(len(catalogue), bool)
        codes = [species.code for species in catalogue.judge.species]
        column = codes.index(self._wanted.species) if self._wanted.species in codes else len(codes)
        return catalogue.columns["species"] == column

    def _ranks(self, rows: np.ndarray) -> np.ndarray:
        columns = self._catalogue.columns
        order = self._wanted.order
        if order == "time":
            return self._catalogue.time_ranks[columns["file"][rows]]
        scores = columns["score"][rows]
        if order == "spread":  # each band of scores comes up about as often as any other
            own = self._of_species() & (columns["standing"] != BELOW)
            sizes = np.bincount(band_of(columns["score"][own]), minlength=BANDS)
            return sizes[band_of(scores)] * (columns["luck"][rows].astype(np.int64) + 1) >> 8
        return scores.astype(np.int64) if order == "worst" else SCORE_STEPS - scores.astype(np.int64)


class Axes:
    """The sites, days and hours of a catalogue's cells."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._sites = catalogue.sites
        site, day, hour = catalogue.cell_table()[:3].astype(int)
        self._days = without_gaps(map(date.fromordinal, np.unique(day[day > 0]).tolist()))
        ordinals = [each.toordinal() for each in self._days]
        self._places = {"site": site, "day": np.where(day > 0, np.searchsorted(ordinals, day), -1), "hour": hour}
        self._hours = catalogue.cell_table()[3] / 3600
        self.names: dict[str, list[Any]] = {"site": list(self._sites), "day": self._days, "hour": list(range(24))}

    def passing(self, wanted: Filter) -> dict[str, np.ndarray]:
        """For each axis, the cells that the filter on it lets through."""
        chosen = {"site": wanted.site, "day": wanted.day, "hour": wanted.hour}
        passing = {}
        for axis, places in self._places.items():
            names = self.names[axis]
            if chosen[axis] is None:
                passing[axis] = np.ones(len(places), bool)
            else:
                passing[axis] = places == (names.index(chosen[axis]) if chosen[axis] in names else len(names))
        return passing

    def charts(self, counts: np.ndarray, passing: dict[str, np.ndarray]) -> dict[str, Any]:
        """From the detections in each cell: for each place on each axis, the detections and the hours recorded."""
        charts = {}
        for axis, places in self._places.items():
            cells = np.logical_and.reduce([places >= 0, *(mask for other, mask in passing.items() if other != axis)])
            size = len(self.names[axis])
            charts[axis] = {
                "counts": np.bincount(places[cells], counts[cells], size).astype(int).tolist(),
                "hours": np.bincount(places[cells], self._hours[cells], size).round(9).tolist(),
            }
        return charts


def band_of(scores: np.ndarray) -> np.ndarray:
    return np.minimum(scores // (SCORE_STEPS // BANDS), BANDS - 1)


def in_tables(catalogue: Catalogue) -> np.ndarray:
    verdicts = catalogue.columns["verdict"]
    return (verdicts == RIGHT) | (_detected(catalogue) & (verdicts != WRONG))


def _detected(catalogue: Catalogue) -> np.ndarray:
    return (catalogue.columns["standing"] == DETECTED) & ~catalogue.ruled_out


def _heard(catalogue: Catalogue, verdict: Heard) -> np.ndarray:
    verdicts = catalogue.columns["verdict"]
    standing = catalogue.columns["standing"]
    if verdict in STATES:
        return verdicts == STATES[verdict]
    if verdict == "unlikely":
        return (standing == UNLIKELY) & ~catalogue.ruled_out
    if verdict == "never":
        return catalogue.ruled_out & (standing != BELOW)
    if verdict == "unheard":
        return _detected(catalogue) & (verdicts == UNHEARD)
    return _detected(catalogue) | (verdicts != UNHEARD)
