"""Every detection of a scan in columns of numbers, with what listeners said of each, so that a filter takes no time."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..common.logging import progress
from ..common.species import Species
from ..models.ranges import ALL_YEAR
from ..scan import rules
from ..scan.findings import Findings, Found
from ..scan.judging import Judge, Outcome, Outcomes, ScoreOf, Spot, span_of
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


class Cell(NamedTuple):
    """An hour at a site. Without a clock time, `day` and `hour` are -1."""

    site: int
    day: int  # an ordinal
    hour: int


class Catalogue:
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
        self.found: list[Found] = []  # without their detections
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

    def anchored(self, rule: NeverHere) -> NeverHere:
        return rules.anchored(rule, self._findings.files, self._findings.site_of)

    def follow(self, store: ScanStore) -> None:
        """Take in the verdicts and rules that were stored since the last call."""
        revision = store.verdicts.revision()
        if revision == self.revision:
            return
        verdicts = store.verdicts.history(skip=self._verdicts_read)
        self._verdicts_read += len(verdicts)
        self._mark(store, self.judge.add(verdicts) & self.copies.keys())
        if (history := store.verdicts.rule_history()) != self._rules_read:
            self.rules = rules.in_force(history, self.judge, self._findings.files, self._findings.site_of)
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

    def _mark(self, store: ScanStore, contents: Collection[str]) -> None:
        states: dict[int, int] = {}
        added: list[Columns] = []
        for content in sorted(contents):
            file = self.found[self.copies[content][0]].file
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
