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
from ..scan.judging import Judge, Outcome, Outcomes, ScoreOf, Spot, anchor_rule, rules_in_force
from ..scan.occasions import fill_day_gaps
from ..scan.records import ScannedFile
from ..scan.store import ScanStore
from ..scan.verdicts import NeverHere
from ..scan.windows import span_of, window_numbers

SCORE_STEPS = 10_000
# A row's `standing` before any verdict. A BELOW window is under the threshold, and has a row only if it was judged.
DETECTED, UNLIKELY, BELOW = range(3)
UNHEARD, RIGHT, WRONG, UNSURE, DISPUTED = range(5)
STATES = {"right": RIGHT, "wrong": WRONG, "unsure": UNSURE, "disputed": DISPUTED}
COLUMN_TYPES = {
    "file": "u4", "window": "u4", "species": "u2", "score": "u2", "cell": "u4", "luck": "u2", "standing": "u1",
}  # fmt: skip
JOIN_EVERY_FILES = 1000
Columns = dict[str, np.ndarray]

BANDS = 10  # equal-width score bands
ROW_BITS = 30  # the low bits of a sort key hold the row number
VerdictFilter = Literal["", "unheard", "right", "wrong", "unsure", "disputed", "unlikely", "never"]
Order = Literal["best", "worst", "time", "spread"]


class Cell(NamedTuple):
    """One clock hour at one site. Without a clock time, `day` and `hour` are -1."""

    site: int
    day: int  # from `date.toordinal`
    hour: int


class DetectionIndex:
    """A column-oriented table of a scan's detections and verdicts, with a row for each species in each window.

    The model's detections come first, ordered by file, followed by the rows that verdicts add. A row takes 19 bytes.
    Methods that need the store take it as an argument, because a store can be used by only one thread.
    """

    def __init__(self, store: ScanStore, *, min_score: float | None = None) -> None:
        self.stored_settings = store.read_settings()
        self._findings = Findings(store, self.stored_settings.unmerged(min_score), judged=False, ranged=True)
        self.model = self._findings.model
        self.judge = Judge(self.model)
        self.thresholds = self._findings.thresholds
        self.common_threshold = self._findings.common_threshold
        self.wanted = self._findings.wanted
        self.results: list[FileDetections] = []  # one for each file, with empty detection arrays
        self.sites: dict[str, int] = {}
        self.cells: dict[Cell, int] = {}
        self._seconds = defaultdict[int, float](float)
        self._cell_table = np.zeros((4, 0))
        self.rules: dict[str, list[int]] = {}  # the columns of the species that are ruled out at each site
        self.revision = -1
        self.copies = defaultdict[str, list[int]](list)  # the files that hold each recording
        self._first_rows = [0]
        self.columns = self._read_detections()
        self.columns["verdict"] = np.zeros(len(self), "u1")
        self.ruled_out = np.zeros(len(self), bool)
        self.outcomes: dict[str, Outcomes] = {}  # by recording
        self._verdicts_read = 0
        self._rules_read: list[NeverHere] = []
        self._added = defaultdict[int, dict[Spot, int]](dict)  # by file
        self.sync_verdicts(store)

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
        """Each file's rank by local start time. Files without a clock time come last."""
        began = [result.began.replace(tzinfo=None) if result.began else datetime.max for result in self.results]
        return np.argsort(np.argsort(np.array(began, "datetime64[us]"), kind="stable"))

    def cell_table(self) -> np.ndarray:
        """Return each cell's site, day, hour and seconds recorded, as an array of shape (4, cells)."""
        if self._cell_table.shape[1] != len(self.cells):
            rows = [(*cell, self._seconds[number]) for cell, number in self.cells.items()]
            self._cell_table = np.array(rows, float).T
        return self._cell_table

    def file_of(self, content: str) -> ScannedFile:
        """Return the first file that holds the recording with this content digest."""
        return self.results[self.copies[content][0]].file

    def outcome(self, file: ScannedFile, spot: Spot) -> Outcome | None:
        """Return the listeners' combined verdict on a species in a window, or None if it is unjudged."""
        return self.outcomes.get(file.content, {}).get(spot)

    def column_of(self, species: Species) -> int:
        return self.judge.columns([species])[0]

    def names(self, column: int) -> tuple[str, str, str]:
        """Return a column's code, scientific name and common name, as the page shows them."""
        species = (self._findings.species if column < len(self.model.species) else self.judge.species)[column]
        return species.code, species.scientific_name, species.common_name

    def score_of(self, store: ScanStore, file: ScannedFile) -> ScoreOf:
        """Return a function that looks up a file's stored score by (window, column)."""
        self._findings.store = store
        return self._findings.score_of(file)

    def likely_species(self) -> np.ndarray:
        """Return a mask of the species that the range model expects at any site, or of all if it does not apply."""
        findings = self._findings
        positions = {result.site: result.place.position for result in self.results if result.place.position}
        if not (positions and (ranges := findings.range_filter)):
            return np.ones(len(findings.species), bool)
        return np.any([ranges.likely(position, ALL_YEAR) for position in positions.values()], axis=0)

    def range_probability(self, number: int, window: int, column: int) -> float:
        """Return the range model's probability of a species at a window of the file with this number, or NaN."""
        result = self.results[number]
        return self._findings.range_probability(result, self.span(result.file, window)[0], column)

    def anchor_rule(self, rule: NeverHere) -> NeverHere:
        """Tie a 'never here' rule to its site's recordings, so that it survives renaming the site."""
        return anchor_rule(rule, self._findings.all_files, self._findings.site_of)

    def sync_verdicts(self, store: ScanStore) -> None:
        """Apply the verdicts and rules that were stored since the last call."""
        revision = store.verdicts.revision()
        if revision == self.revision:
            return
        verdicts = store.verdicts.history(skip=self._verdicts_read)
        self._verdicts_read += len(verdicts)
        self._update_verdicts(store, self.judge.add(verdicts) & self.copies.keys())
        if (history := store.verdicts.rule_history()) != self._rules_read:
            self.rules = rules_in_force(history, self.judge, self._findings.all_files, self._findings.site_of)
            self._rules_read = history
        self._apply_rules()
        self.revision = revision

    def _read_detections(self) -> Columns:
        findings = self._findings
        joined = [self._new_rows(0, np.zeros(0), 0, 0, 0, DETECTED)]
        recent = []
        for number, file in enumerate(progress(findings.files, what="Reading detections", unit="file")):
            result = findings.found(file)
            rows = np.concatenate([result.detections, result.unlikely])
            standing = np.repeat([DETECTED, UNLIKELY], [len(result.detections), len(result.unlikely)])
            order = np.argsort(rows["start_s"], kind="stable")
            rows = rows[order]
            self.results.append(replace(result, detections=rows[:0].copy(), unlikely=rows[:0].copy()))
            if result.file.seconds:
                self.copies[file.content].append(number)
            cells = self._count_cells(replace(result, detections=rows))
            windows = window_numbers(file, self.model, rows["start_s"], rows["end_s"])
            recent.append(self._new_rows(number, windows, rows["species"], rows["score"], cells, standing[order]))
            self._first_rows.append(self._first_rows[-1] + len(rows))
            if len(recent) == JOIN_EVERY_FILES:
                joined.append(_concatenate(recent))
                recent = []
        return _concatenate([*joined, *recent])

    def _new_rows(
        self,
        number: int,
        windows: np.ndarray,
        species: ArrayLike,
        scores: ArrayLike,
        cells: ArrayLike,
        standing: ArrayLike,
    ) -> Columns:
        """Build the columns for windows of one file. `luck` hashes recording and window, so samples are stable."""
        seed = zlib.crc32(self.results[number].file.content.encode()) if len(windows) else 0
        mixed = (windows.astype(np.uint64) + np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
        luck = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(48)
        values = (number, windows, species, np.rint(np.asarray(scores) * SCORE_STEPS), cells, luck, standing)
        pairs = zip(COLUMN_TYPES.items(), values, strict=True)
        return {name: np.full(len(windows), value, kind) for (name, kind), value in pairs}

    def _cell_number(self, site: str, time: datetime | None) -> int:
        number = self.sites.setdefault(site, len(self.sites))
        cell = Cell(number, time.toordinal(), time.hour) if time else Cell(number, -1, -1)
        return self.cells.setdefault(cell, len(self.cells))

    def _count_cells(self, result: FileDetections) -> np.ndarray:
        """Add the file's recorded seconds to its cells, and return the cell of each detection."""
        file = result.file
        if not file.seconds:
            return np.zeros(0, int)
        cells = []
        for time, seconds, species in result.hours() if result.began else [(None, file.seconds, result.detections)]:
            cell = self._cell_number(result.site, time)
            self._seconds[cell] += seconds * result.live_share
            cells.append(np.full(len(species), cell))
        return np.concatenate(cells)

    def _update_verdicts(self, store: ScanStore, contents: Collection[str]) -> None:
        """Update the verdict column for these recordings, adding rows for judged windows that have none."""
        states: dict[int, int] = {}
        added: list[Columns] = []
        for content in sorted(contents):
            file = self.file_of(content)
            score_of = self.score_of(store, file)
            earlier = self.outcomes.get(content, {})
            outcomes = self.outcomes[content] = self.judge.outcomes(file, score_of)
            for number in self.copies[content]:
                rows = self._rows_by_spot(number)
                states |= {rows[spot]: UNHEARD for spot in earlier if spot in rows}
                for spot, outcome in outcomes.items():
                    if spot not in rows and outcome.is_main:
                        rows[spot] = self._added[number][spot] = len(self) + len(added)
                        added.append(self._row_below(number, spot, score_of(spot)))
                    if spot in rows:
                        states[rows[spot]] = STATES[outcome.word]
        if added:
            self.columns = _concatenate([self.columns, *added])
        self.columns["verdict"][list(states)] = list(states.values())

    def span(self, file: ScannedFile, window: int) -> tuple[float, float]:
        """Return a window's start and end in seconds."""
        return span_of(file, self.model, window)

    def _rows_by_spot(self, number: int) -> dict[Spot, int]:
        """Map each (window, species column) of a file to its row in the index."""
        first, stop = self._first_rows[number : number + 2]
        spots = zip(*(self.columns[name][first:stop].tolist() for name in ("window", "species")), strict=True)
        return dict(zip(spots, range(first, stop), strict=True)) | self._added[number]

    def _row_below(self, number: int, spot: Spot, score: float) -> Columns:
        """Build the row for a judged window that scores below its threshold."""
        result = self.results[number]
        cell = self._cell_number(result.site, result.time_at(self.span(result.file, spot[0])[0]))
        return self._new_rows(number, np.array([spot[0]]), spot[1], score, cell, BELOW) | {"verdict": np.zeros(1, "u1")}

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


def _concatenate(parts: Sequence[Columns]) -> Columns:
    """Concatenate the parts one column at a time, emptying them so that no detection is held twice."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


@dataclass(frozen=True)
class Filter:
    """The page's filters and sort order. `species` is a species code. `max_score` is exclusive unless it is 1."""

    species: str | None = None
    site: str | None = None
    day: date | None = None
    hour: int | None = None
    min_score: float = 0.0
    max_score: float = 1.0
    verdict: VerdictFilter = ""
    order: Order = "best"


@dataclass(frozen=True)
class Page:
    """One page of rows, each with a key from which a page can start. `before` counts the rows on earlier pages."""

    rows: list[int]
    keys: list[int]
    total: int
    before: int
    next: int | None


class Filtered:
    """The rows of an index that pass a filter."""

    def __init__(self, index: DetectionIndex, wanted: Filter) -> None:
        self._index = index
        self._filter = wanted
        columns = index.columns
        self._rows = np.flatnonzero(self._species_mask() & _verdict_mask(index, wanted.verdict))
        self._cells = columns["cell"][self._rows]
        self._scores = columns["score"][self._rows]
        self._in_scores = self._scores >= round(wanted.min_score * SCORE_STEPS)
        if wanted.max_score < 1:
            self._in_scores &= self._scores < round(wanted.max_score * SCORE_STEPS)
        self._axes = Axes(index)
        self._cell_masks = self._axes.cell_masks(wanted)
        self._in_place = np.logical_and.reduce(list(self._cell_masks.values()))[self._cells]

    def page(self, start: int, count: int) -> Page:
        """Return up to `count` rows from the sort key `start`. Unlike an offset, a key survives rows dropping out."""
        rows = self._rows[self._in_scores & self._in_place]
        keys = self._ranks(rows) << ROW_BITS | rows
        later = keys[keys >= start] if start else keys
        first = np.sort(np.partition(later, count)[: count + 1] if len(later) > count else later).tolist()
        following = first.pop() if len(first) > count else None
        return Page([key & (2**ROW_BITS - 1) for key in first], first, len(rows), len(rows) - len(later), following)

    def charts(self) -> dict[str, Any]:
        """Return the counts for each chart, using every filter but its own. By default, count what the tables list."""
        counted = True if self._filter.verdict else in_tables(self._index)[self._rows]
        counts = np.bincount(self._cells[self._in_scores & counted], minlength=len(self._index.cells))
        bands = np.bincount(band_of(self._scores[self._in_place & counted]), minlength=BANDS)
        return self._axes.charts(counts, self._cell_masks) | {"score": bands.tolist()}

    def _species_mask(self) -> np.ndarray:
        index = self._index
        if self._filter.species is None:
            return np.ones(len(index), bool)
        codes = [species.code for species in index.judge.species]
        column = codes.index(self._filter.species) if self._filter.species in codes else len(codes)
        return index.columns["species"] == column

    def _ranks(self, rows: np.ndarray) -> np.ndarray:
        """Return a sort value for each row, which is lowest for the rows that the chosen order puts first."""
        columns = self._index.columns
        order = self._filter.order
        if order == "time":
            return self._index.time_ranks[columns["file"][rows]]
        scores = columns["score"][rows]
        if order == "spread":  # each band of scores comes up about as often as any other
            of_species = self._species_mask() & (columns["standing"] != BELOW)
            sizes = np.bincount(band_of(columns["score"][of_species]), minlength=BANDS)
            return sizes[band_of(scores)] * (columns["luck"][rows].astype(np.int64) + 1) >> 8
        return scores.astype(np.int64) if order == "worst" else SCORE_STEPS - scores.astype(np.int64)


class Axes:
    """The site, day and hour axes of the page's charts, with the position of each cell on them."""

    def __init__(self, index: DetectionIndex) -> None:
        self._sites = index.sites
        site, day, hour = index.cell_table()[:3].astype(int)
        self._days = fill_day_gaps(map(date.fromordinal, np.unique(day[day > 0]).tolist()))
        ordinals = [axis_day.toordinal() for axis_day in self._days]
        self._positions = {"site": site, "day": np.where(day > 0, np.searchsorted(ordinals, day), -1), "hour": hour}
        self._hours = index.cell_table()[3] / 3600
        self.names: dict[str, list[Any]] = {"site": list(self._sites), "day": self._days, "hour": list(range(24))}

    def cell_masks(self, wanted: Filter) -> dict[str, np.ndarray]:
        """Return, for each axis, a mask of the cells that pass the filter on that axis."""
        chosen = {"site": wanted.site, "day": wanted.day, "hour": wanted.hour}
        masks = {}
        for axis, positions in self._positions.items():
            names = self.names[axis]
            if chosen[axis] is None:
                masks[axis] = np.ones(len(positions), bool)
            else:
                masks[axis] = positions == (names.index(chosen[axis]) if chosen[axis] in names else len(names))
        return masks

    def charts(self, counts: np.ndarray, masks: dict[str, np.ndarray]) -> dict[str, Any]:
        """Sum the cells' detection `counts` and hours recorded along each axis, applying the other axes' masks."""
        charts = {}
        for axis, positions in self._positions.items():
            cells = np.logical_and.reduce([positions >= 0, *(mask for other, mask in masks.items() if other != axis)])
            size = len(self.names[axis])
            charts[axis] = {
                "counts": np.bincount(positions[cells], counts[cells], size).astype(int).tolist(),
                "hours": np.bincount(positions[cells], self._hours[cells], size).round(9).tolist(),
            }
        return charts


def band_of(scores: np.ndarray) -> np.ndarray:
    """Return the band, from 0 to `BANDS - 1`, of each of the index's integer scores."""
    return np.minimum(scores // (SCORE_STEPS // BANDS), BANDS - 1)


def in_tables(index: DetectionIndex) -> np.ndarray:
    """Return a mask of the rows that the scan's tables list: confirmed, or detected and not judged wrong."""
    verdicts = index.columns["verdict"]
    return (verdicts == RIGHT) | (_detected_mask(index) & (verdicts != WRONG))


def _detected_mask(index: DetectionIndex) -> np.ndarray:
    return (index.columns["standing"] == DETECTED) & ~index.ruled_out


def _verdict_mask(index: DetectionIndex, verdict: VerdictFilter) -> np.ndarray:
    """Return a mask of the rows that pass the page's verdict filter."""
    verdicts = index.columns["verdict"]
    standing = index.columns["standing"]
    if verdict in STATES:
        return verdicts == STATES[verdict]
    if verdict == "unlikely":
        return (standing == UNLIKELY) & ~index.ruled_out
    if verdict == "never":
        return index.ruled_out & (standing != BELOW)
    if verdict == "unheard":
        return _detected_mask(index) & (verdicts == UNHEARD)
    return _detected_mask(index) | (verdicts != UNHEARD)
