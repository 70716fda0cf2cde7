"""Every detection of a scan in columns of numbers, with what listeners said of each, so that a filter takes no time."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..common.logging import progress
from ..common.species import Species, match
from ..scan.findings import Findings, Found
from ..scan.judging import confirmed, windows_of
from ..scan.records import ScannedFile
from ..scan.settings import ScanSettings
from ..scan.store import DamagedScores, ScanStore
from ..scan.verdicts import NeverHere, Verdict

SCORE_STEPS = 10_000
# Where a row stands before its verdict. BELOW is under the threshold, and is a row only because it was judged.
DETECTED, UNLIKELY, BELOW = range(3)
UNHEARD, RIGHT, WRONG, UNSURE = range(4)
STATES = {"right": RIGHT, "wrong": WRONG, "unsure": UNSURE}
COLUMN_TYPES = {
    "file": "u4", "window": "u4", "species": "u2", "score": "u2", "cell": "u4", "luck": "u2", "standing": "u1",
}  # fmt: skip
JOIN_EVERY_FILES = 1000
Columns = dict[str, np.ndarray]
Spot = tuple[int, int]  # a window of a recording, and a species' column


class Cell(NamedTuple):
    """An hour at a site. Without a clock time, `day` and `hour` are -1."""

    site: int
    day: int  # an ordinal
    hour: int


@dataclass(frozen=True, slots=True)
class Mark:
    """A verdict as it reaches one window. With `is_correction`, this is the true species that it names."""

    verdict: Verdict
    is_correction: bool = False

    @property
    def word(self) -> str:
        return "right" if self.is_correction else self.verdict.verdict


class Catalogue:
    """Rows are single windows. The model's own come first, by file, and those that verdicts add follow.

    It takes 19 bytes a detection. Each method that needs the store is given one, since a store serves one thread.
    """

    def __init__(self, store: ScanStore, *, min_score: float | None = None) -> None:
        self.stored_settings = store.read_settings()
        self._findings = Findings(store, _by_window(self.stored_settings, min_score), judged=False, ranged=True)
        self.model = self._findings.model
        self.species = list(self._findings.species)
        self.thresholds = self._findings.thresholds
        self.common_threshold = self._findings.common_threshold
        self.wanted = self._findings.wanted
        self.found: list[Found] = []  # without their detections
        self.sites: dict[str, int] = {}
        self.cells: dict[Cell, int] = {}
        self._seconds = defaultdict[int, float](float)
        self._cell_table = np.zeros((4, 0))
        self.rules: list[NeverHere] = []
        self.revision = -1
        self.copies = defaultdict[str, list[int]](list)  # the files that hold each recording
        self._firsts = [0]
        self.columns = self._read()
        self.columns["verdict"] = np.zeros(len(self), "u1")
        self.ruled_out = np.zeros(len(self), bool)
        self._verdicts: dict[str, list[Verdict]] = {}
        self._marks: dict[str, dict[Spot, Mark]] = {}
        self._added: dict[tuple[int, Spot], int] = {}
        self._species_columns: dict[Species, int] = {}
        self.follow(store)

    def __len__(self) -> int:
        return len(self.columns["file"])

    @property
    def n_verdicts(self) -> int:
        return sum(map(len, self._verdicts.values()))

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

    def mark(self, file: ScannedFile, spot: Spot) -> Mark | None:
        return self._marks.get(file.content, {}).get(spot)

    def column_of(self, species: Species) -> int:
        """A species that the model lacks gets a column of its own."""
        self._name([species])
        return self._species_columns[species]

    def own_names(self, column: int) -> Species:
        """As the model or a listener gave them, where `species` has the common name in the scan's language."""
        return (self.model.species if column < len(self.model.species) else self.species)[column]

    def scores_at(self, store: ScanStore, file: ScannedFile, spots: Iterable[Spot]) -> dict[Spot, float]:
        """As stored, or 0."""
        self._findings.store = store
        try:
            rows = self._findings.windows(file, 0)
        except DamagedScores:
            return dict.fromkeys(spots, 0.0)
        keys = self._windows(rows["start_s"]) << 16 | rows["species"]
        return {spot: float(rows["score"][keys == spot[0] << 16 | spot[1]].max(initial=0)) for spot in spots}

    def follow(self, store: ScanStore) -> None:
        """Take in the verdicts and rules that were stored since the last call."""
        revision = store.verdicts.revision()
        if revision == self.revision:
            return
        verdicts = store.verdicts.current()
        self.rules = store.verdicts.rules()
        self._name([species for each in verdicts for species in (each.species, each.corrected)])
        self._name([rule.species for rule in self.rules])
        by_content = defaultdict[str, list[Verdict]](list)
        for each in verdicts:
            if each.content in self.copies:
                by_content[each.content].append(each)
        before = self._verdicts
        changed = [content for content in {*before, *by_content} if before.get(content) != by_content.get(content)]
        self._mark(store, {content: by_content.get(content, []) for content in changed})
        self._verdicts = dict(by_content)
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

    def _count_cells(self, found: Found) -> np.ndarray:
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

    def _name(self, named: Sequence[Species | None]) -> None:
        if not (new := [each for each in dict.fromkeys(named) if each and each not in self._species_columns]):
            return
        own = len(self.model.species)
        for species, column in zip(new, match(new, self.model.species), strict=True):
            if column is None:
                (added,) = match([species], self.species[own:])
                column = len(self.species) if added is None else own + added
            if column == len(self.species):
                self.species.append(species)
            self._species_columns[species] = column

    def _mark(self, store: ScanStore, changed: dict[str, list[Verdict]]) -> None:
        states: dict[int, int] = {}
        added: list[Columns] = []
        for content, verdicts in changed.items():
            earlier = self._marks.get(content, {})
            marks, scores = self._marks_of(store, self.copies[content][0], verdicts)
            self._marks[content] = marks
            for number in self.copies[content]:
                for spot in earlier.keys() | marks.keys():
                    row = self._row(number, spot)
                    if row is None:
                        row = self._added[number, spot] = len(self) + len(added)
                        added.append(self._row_below(number, spot, scores[spot]))
                    states[row] = STATES[marks[spot].word] if spot in marks else UNHEARD
        if added:
            self.columns = _joined([self.columns, *added])
        self.columns["verdict"][list(states)] = list(states.values())

    def _marks_of(
        self, store: ScanStore, number: int, verdicts: Sequence[Verdict]
    ) -> tuple[dict[Spot, Mark], dict[Spot, float]]:
        """As in the tables: a right verdict is on the best of its windows, and others on all whose middle they hold."""
        file = self.found[number].file
        columns = self._species_columns
        reach = [(each, windows_of(each, file, self.model)) for each in verdicts]
        spots = {
            (window, columns[species])
            for each, windows in reach
            for window in windows
            for species in (each.species, each.corrected)
            if species
        }
        scores = self.scores_at(store, file, spots)
        marks = {}
        for each, windows in reach:
            held = [] if each.verdict == "right" else [at for at in windows if self._holds(each, file, at)]
            for spot in ((window, columns[each.species]) for window in held):
                if len(held) == 1 or spot in marks or self._row(number, spot) is not None:
                    marks[spot] = Mark(each)
            if (species := confirmed(each)) and windows:
                _, best = max((scores[window, columns[species]], window) for window in windows)
                marks[best, columns[species]] = Mark(each, is_correction=each.verdict == "wrong")
        return marks, scores

    def span(self, file: ScannedFile, window: int) -> tuple[float, float]:
        start_s = window * self.model.step_s
        return round(start_s, 3), round(min(start_s + self.model.window_s, file.seconds), 3)

    def _holds(self, verdict: Verdict, file: ScannedFile, window: int) -> bool:
        return verdict.start_s < sum(self.span(file, window)) / 2 < verdict.end_s

    def _row(self, number: int, spot: Spot) -> int | None:
        own = slice(self._firsts[number], self._firsts[number + 1])
        (at,) = np.nonzero((self.columns["window"][own] == spot[0]) & (self.columns["species"][own] == spot[1]))
        return own.start + int(at[0]) if len(at) else self._added.get((number, spot))

    def _row_below(self, number: int, spot: Spot, score: float) -> Columns:
        found = self.found[number]
        cell = self._cell(found.site, found.time_at(spot[0] * self.model.step_s))
        return self._rows(number, np.array([spot[0]]), spot[1], score, cell, BELOW) | {"verdict": np.zeros(1, "u1")}

    def _apply_rules(self) -> None:
        self.ruled_out = np.zeros(len(self), bool)
        if self.rules:
            never = np.zeros((len(self.species), len(self.sites)), bool)
            for rule in self.rules:
                if not rule.site or rule.site in self.sites:
                    never[self.column_of(rule.species), self.sites[rule.site] if rule.site else slice(None)] = True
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
