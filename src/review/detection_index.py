"""An in-memory index of a scan's detections and their verdicts, with the page's filters and charts."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..common.logging import progress
from ..common.species import Species
from ..models.ranges import ALL_YEAR
from ..scan.detections import FileDetections, Findings
from ..scan.judging import Judge, Outcome, Outcomes, ScoreOf, Spot, anchor_rule, rules_in_force, span_of
from ..scan.outputs.species import without_gaps
from ..scan.records import ScannedFile
from ..scan.settings import ScanSettings
from ..scan.store import ScanStore
from ..scan.verdicts import NeverHere

SCORE_STEPS = 10_000
# Where a row stands before its verdict. BELOW is under the threshold, and is a row only because it was judged.
DETECTED, UNLIKELY, BELOW = range(3)
UNHEARD, RIGHT, WRONG, UNSURE, DISPUTED = range(5)
STATES = {"right": RIGHT, "wrong": WRONG, "unsure": UNSURE, "disputed": DISPUTED}
COLUMN_TYPES = {
    "file": "u4", "window": "u4", "species": "u2", "score": "u2", "cell": "u4", "luck": "u2", "standing": "u1",
}  # fmt: skip
JOIN_EVERY_FILES = 1000
Columns = dict[str, np.ndarray]

BANDS = 10  # of scores
ROW_BITS = 30
Heard = Literal["", "unheard", "right", "wrong", "unsure", "disputed", "unlikely", "never"]
Order = Literal["best", "worst", "time", "spread"]


class Cell(NamedTuple):
    """An hour at a site. Without a clock time, `day` and `hour` are -1."""

    site: int
    day: int  # an ordinal
    hour: int


class DetectionIndex:
    """Rows are single windows. The model's own come first, by file, and those that verdicts add follow.

    It takes 19 bytes a detection. Each method that needs the store is given one, since a store serves one thread.
    """

    def __init__(self, store: ScanStore, *, min_score: float | None = None) -> None:
        self.stored_settings = store.read_settings()
        self._findings = Findings(store, _by_window(self.stored_settings, min_score), judged=False, ranged=True)
        self.model = self._findings.model
        self.judge = Judge(self.model)
        self.thresholds = self._findings.thresholds
        self.common_threshold = self._findings.common_threshold
        self.wanted = self._findings.wanted
        self.found: list[FileDetections] = []  # without their detections
        self.sites: dict[str, int] = {}
        self.cells: dict[Cell, int] = {}
        self._seconds = defaultdict[int, float](float)
        self._cell_table = np.zeros((4, 0))
        self.rules: dict[str, list[int]] = {}  # the columns of the species that are ruled out at each site
        self.revision = -1
        self.copies = defaultdict[str, list[int]](list)  # the files that hold each recording
        self._firsts = [0]
        self.columns = self._read()
        self.columns["verdict"] = np.zeros(len(self), "u1")
        self.ruled_out = np.zeros(len(self), bool)
        self.outcomes: dict[str, Outcomes] = {}  # by recording
        self._verdicts_read = 0
        self._rules_read: list[NeverHere] = []
        self._added = defaultdict[int, dict[Spot, int]](dict)  # by file
        self.follow(store)

    def __len__(self) -> int:
        return len(self.columns["file"])

    @property
    def n_verdicts(self) -> int:
        return sum(len(self.judge.latest(content)) for content in self.outcomes)

    @property
    def species(self) -> list[Species]:
        """The species of every column, with their common names in the scan's language."""
        return [*self._findings.species, *self.judge.species[len(self.model.species) :]]

    @cached_property
    def time_ranks(self) -> np.ndarray:
        """Each file's place in the order of the sites' clocks. Those without a clock time come last."""
        began = [found.began.replace(tzinfo=None) if found.began else datetime.max for found in self.found]
        return np.argsort(np.argsort(np.array(began, "datetime64[us]"), kind="stable"))

    def cell_table(self) -> np.ndarray:
        """The site, day, hour and seconds recorded of every cell, as four rows."""
        if self._cell_table.shape[1] != len(self.cells):
            rows = [(*cell, self._seconds[number]) for cell, number in self.cells.items()]
            self._cell_table = np.array(rows, float).T
        return self._cell_table

    def file_of(self, content: str) -> ScannedFile:
        """Return the first file that holds a recording."""
        return self.found[self.copies[content][0]].file

    def outcome(self, file: ScannedFile, spot: Spot) -> Outcome | None:
        return self.outcomes.get(file.content, {}).get(spot)

    def column_of(self, species: Species) -> int:
        return self.judge.columns([species])[0]

    def names(self, column: int) -> tuple[str, str, str]:
        """Return a column's code, scientific name and common name, as the page shows them."""
        species = (self._findings.species if column < len(self.model.species) else self.judge.species)[column]
        return species.code, species.scientific_name, species.common_name

    def score_of(self, store: ScanStore, file: ScannedFile) -> ScoreOf:
        self._findings.store = store
        return self._findings.score_of(file)

    def likely_species(self) -> np.ndarray:
        """Flag the model's species that the range model expects at any of the sites, or all if it has no say."""
        findings = self._findings
        positions = {found.site: found.place.position for found in self.found if found.place.position}
        if not (positions and (ranges := findings.range_filter)):
            return np.ones(len(findings.species), bool)
        return np.any([ranges.likely(position, ALL_YEAR) for position in positions.values()], axis=0)

    def anchor_rule(self, rule: NeverHere) -> NeverHere:
        return anchor_rule(rule, self._findings.files, self._findings.site_of)

    def follow(self, store: ScanStore) -> None:
        """Take in the verdicts and rules that were stored since the last call."""
        revision = store.verdicts.revision()
        if revision == self.revision:
            return
        verdicts = store.verdicts.history(skip=self._verdicts_read)
        self._verdicts_read += len(verdicts)
        self._mark(store, self.judge.add(verdicts) & self.copies.keys())
        if (history := store.verdicts.rule_history()) != self._rules_read:
            self.rules = rules_in_force(history, self.judge, self._findings.files, self._findings.site_of)
            self._rules_read = history
        self._apply_rules()
        self.revision = revision

    def _read(self) -> Columns:
        findings = self._findings
        joined = [self._rows(0, np.zeros(0), 0, 0, 0, DETECTED)]
        recent = []
        for number, file in enumerate(progress(findings.files, what="Reading detections", unit="file")):
            found = findings.found(file)
            rows = np.concatenate([found.detections, found.unlikely])
            standing = np.repeat([DETECTED, UNLIKELY], [len(found.detections), len(found.unlikely)])
            order = np.argsort(rows["start_s"], kind="stable")
            rows = rows[order]
            self.found.append(replace(found, detections=rows[:0].copy(), unlikely=rows[:0].copy()))
            if found.file.seconds:
                self.copies[file.content].append(number)
            cells = self._count_cells(replace(found, detections=rows))
            windows = self._windows(rows["start_s"])
            recent.append(self._rows(number, windows, rows["species"], rows["score"], cells, standing[order]))
            self._firsts.append(self._firsts[-1] + len(rows))
            if len(recent) == JOIN_EVERY_FILES:
                joined.append(_joined(recent))
                recent = []
        return _joined([*joined, *recent])

    def _rows(
        self,
        number: int,
        windows: np.ndarray,
        species: ArrayLike,
        scores: ArrayLike,
        cells: ArrayLike,
        standing: ArrayLike,
    ) -> Columns:
        """Luck depends on the recording and the window alone, so samples last."""
        seed = zlib.crc32(self.found[number].file.content.encode()) if len(windows) else 0
        mixed = (windows.astype(np.uint64) + np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
        luck = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(48)
        values = (number, windows, species, np.rint(np.asarray(scores) * SCORE_STEPS), cells, luck, standing)
        pairs = zip(COLUMN_TYPES.items(), values, strict=True)
        return {name: np.full(len(windows), value, kind) for (name, kind), value in pairs}

    def _windows(self, start_s: np.ndarray) -> np.ndarray:
        return np.rint(start_s / self.model.step_s).astype(np.int64)

    def _cell(self, site: str, time: datetime | None) -> int:
        number = self.sites.setdefault(site, len(self.sites))
        cell = Cell(number, time.toordinal(), time.hour) if time else Cell(number, -1, -1)
        return self.cells.setdefault(cell, len(self.cells))

    def _count_cells(self, found: FileDetections) -> np.ndarray:
        """Adds the file's time to its cells, and returns the cell of each detection."""
        file = found.file
        if not file.seconds:
            return np.zeros(0, int)
        cells = []
        for time, seconds, species in found.hours() if found.began else [(None, file.seconds, found.detections)]:
            cell = self._cell(found.site, time)
            self._seconds[cell] += seconds * found.live_share
            cells.append(np.full(len(species), cell))
        return np.concatenate(cells)

    def _mark(self, store: ScanStore, contents: Collection[str]) -> None:
        states: dict[int, int] = {}
        added: list[Columns] = []
        for content in sorted(contents):
            file = self.file_of(content)
            score_of = self.score_of(store, file)
            earlier = self.outcomes.get(content, {})
            outcomes = self.outcomes[content] = self.judge.outcomes(file, score_of)
            for number in self.copies[content]:
                rows = self._rows_of(number)
                states |= {rows[spot]: UNHEARD for spot in earlier if spot in rows}
                for spot, outcome in outcomes.items():
                    if spot not in rows and outcome.is_main:
                        rows[spot] = self._added[number][spot] = len(self) + len(added)
                        added.append(self._row_below(number, spot, score_of(spot)))
                    if spot in rows:
                        states[rows[spot]] = STATES[outcome.word]
        if added:
            self.columns = _joined([self.columns, *added])
        self.columns["verdict"][list(states)] = list(states.values())

    def span(self, file: ScannedFile, window: int) -> tuple[float, float]:
        return span_of(file, self.model, window)

    def _rows_of(self, number: int) -> dict[Spot, int]:
        """Return the row of each spot of a file that has one."""
        first, stop = self._firsts[number : number + 2]
        spots = zip(*(self.columns[name][first:stop].tolist() for name in ("window", "species")), strict=True)
        return dict(zip(spots, range(first, stop), strict=True)) | self._added[number]

    def _row_below(self, number: int, spot: Spot, score: float) -> Columns:
        found = self.found[number]
        cell = self._cell(found.site, found.time_at(spot[0] * self.model.step_s))
        return self._rows(number, np.array([spot[0]]), spot[1], score, cell, BELOW) | {"verdict": np.zeros(1, "u1")}

    def _apply_rules(self) -> None:
        self.ruled_out = np.zeros(len(self), bool)
        if self.rules:
            never = np.zeros((len(self.judge.species), len(self.sites)), bool)
            for site, columns in self.rules.items():
                if not site or site in self.sites:
                    never[columns, self.sites[site] if site else slice(None)] = True
            rows = np.flatnonzero(np.asarray(never.any(axis=1))[self.columns["species"]])
            site_of_cell = self.cell_table()[0].astype(int)
            self.ruled_out[rows] = never[self.columns["species"][rows], site_of_cell[self.columns["cell"][rows]]]


def _by_window(settings: ScanSettings, min_score: float | None) -> ScanSettings:
    selection = replace(settings.selection, merge=False)  # a verdict is about one window
    if min_score:
        selection = replace(selection, min_score=min_score, thresholds={})
    return replace(settings, selection=selection)


def _joined(parts: Sequence[Columns]) -> Columns:
    """A column at a time, and the parts are emptied, so that no detection is held twice."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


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
    def __init__(self, catalogue: DetectionIndex, wanted: Filter) -> None:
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

    def __init__(self, catalogue: DetectionIndex) -> None:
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


def in_tables(catalogue: DetectionIndex) -> np.ndarray:
    verdicts = catalogue.columns["verdict"]
    return (verdicts == RIGHT) | (_detected(catalogue) & (verdicts != WRONG))


def _detected(catalogue: DetectionIndex) -> np.ndarray:
    return (catalogue.columns["standing"] == DETECTED) & ~catalogue.ruled_out


def _heard(catalogue: DetectionIndex, verdict: Heard) -> np.ndarray:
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
