"""A scan's stored scores and verdicts, seen as detections with a site and a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

import numpy as np

from ..common.file_search import printable
from ..common.logging import log
from ..common.sound_types import is_species
from ..common.species import Species, match
from ..common.window_scores import FLOOR
from ..errors import UserError
from ..media.triggered import elapsed_s, file_s, gaps_from_bytes
from ..models.ranges import ALL_YEAR, week_of
from . import detections
from .clock import later
from .judging import Judge
from .positions import Position
from .range_filter import RangeFilter, needs_range_model
from .records import ScannedFile
from .settings import ScanSettings
from .sites import Site, SiteFinder
from .store import DamagedScores, ScanStore

MAX_KEPT_BYTES = 100_000_000
ROUNDING = 10.0**-detections.DECIMALS
NO_DETECTIONS = np.zeros(0, detections.DETECTION)
Span = tuple[datetime, float, np.ndarray]  # a time in it, the seconds of the file in it, and its detections' species


@dataclass(frozen=True, slots=True)
class Found:
    file: ScannedFile
    place: Site
    began: datetime | None
    detections: np.ndarray  # of DETECTION
    unlikely: np.ndarray  # those that the range model has set aside

    @property
    def site(self) -> str:
        return self.place.name

    @property
    def live_share(self) -> float:
        """Of the file, in which the microphone was not dead."""
        return max(1 - self.file.dead_windows / self.file.windows, 0) if self.file.windows else 0

    def time_at(self, second: float) -> datetime | None:
        """The clock time of a second of the file, allowing for what a triggered recorder left out."""
        if self.began is None:
            return None
        return later(
            self.began, float(elapsed_s(gaps_from_bytes(self.file.gaps), second)) if self.file.gaps else second
        )

    def iso_time_at(self, second: float) -> str:
        time = self.time_at(second)
        return time.isoformat(timespec="seconds") if time else ""

    def weeks(self) -> np.ndarray:
        """The range model's week for each detection, or a single one that holds for all."""
        first = self.began
        last = self.time_at(self.file.seconds)
        if first is None or last is None:
            return np.array([ALL_YEAR])
        if (first.year, week_of(first)) == (last.year, week_of(last)):
            return np.array([week_of(first)])
        return np.array([week_of(self.time_at(start_s) or first) for start_s in self.detections["start_s"].tolist()])

    def hours(self) -> Iterator[Span]:
        """The hours of the clock that the file reaches into."""
        return self.spans(_rest_of_hour)

    def spans(self, time_left: Callable[[datetime], timedelta]) -> Iterator[Span]:
        """The file in pieces. `time_left` says, of a time, how soon the next piece begins."""
        gaps = gaps_from_bytes(self.file.gaps) if self.file.gaps else None
        elapsed = 0.0
        start_s = 0.0
        while self.began and start_s < self.file.seconds:
            time = later(self.began, elapsed)
            elapsed += time_left(time).total_seconds()
            end_s = elapsed if gaps is None else float(file_s(gaps, elapsed))
            first, stop = np.searchsorted(self.detections["start_s"], [start_s, end_s])
            if end_s > start_s:
                yield time, min(end_s, self.file.seconds) - start_s, self.detections["species"][first:stop]
            start_s = end_s


def _rest_of_hour(time: datetime) -> timedelta:
    return timedelta(minutes=60 - time.minute, seconds=-time.second, microseconds=-time.microsecond)


class Sites:
    """The site of each file. A row may give a folder as the tables do, or from the one that was scanned."""

    def __init__(self, sites: Sequence[Site], default: tuple[float, float] | None = None) -> None:
        self._default = Position(*default) if default else None
        self._rows = {site.folder: site for site in sites}
        self._finders: dict[Path, SiteFinder] = {}

    @property
    def unused(self) -> set[str]:
        return set(self._rows).intersection(*(finder.unused for finder in self._finders.values()))

    def __call__(self, file: ScannedFile) -> Site:
        root = file.root
        position = Position(*file.position) if file.position else None
        site = self._finder(root.path.parent if root.label else root.path)(file.name, position)
        if root.label and (site.folder not in self._rows or not Path(site.folder).parts):
            inner = self._finder(root.path)(file.name.removeprefix(root.label), position)
            if row := self._rows.get(inner.folder):
                return replace(inner, name=row.name or site.name)
        return site

    def _finder(self, folder: Path) -> SiteFinder:
        if folder not in self._finders:
            self._finders[folder] = SiteFinder(self._rows.values(), printable(folder.as_posix()), self._default)
        return self._finders[folder]


class Findings:
    """Iterate as often as needed: the first pass is kept, as far as it is small.

    Unless it is `judged`, it takes no notice of verdicts and rules, nor of the range model unless it is `ranged`.
    `species` have their common names in the scan's language, and `own_species` as the model has them.
    """

    def __init__(
        self, store: ScanStore, settings: ScanSettings, *, judged: bool = True, ranged: bool | None = None
    ) -> None:
        self.store = store
        self.settings = settings
        self.model = settings.shown
        self.files = store.files()
        verdicts = store.verdicts.current() if judged else []
        self.judge = Judge(verdicts, store.verdicts.rules() if judged else [], self.model)
        selection = settings.selection
        names = selection.common_names
        self.own_species = self.judge.species
        self.species = tuple(
            replace(each, common_name=names[each.code]) if each.code in names else each for each in self.own_species
        )
        self.site_of = Sites(settings.sites, selection.position)
        self.needs_range_model = (judged if ranged is None else ranged) and needs_range_model(settings, self.files)
        self.common_threshold = selection.min_score or self.model.threshold
        own = ({} if selection.min_score else self.model.thresholds) | selection.thresholds
        self.thresholds = np.full(len(self.species), self.common_threshold)
        for code, column in self._columns(list(own)).items():
            self.thresholds[column] = own[code]
        self.wanted = np.full(len(self.species), selection.species is None)
        self.wanted[list(self._columns(selection.species or ()).values())] = True
        self._lowest = np.where(self.wanted, self.thresholds, np.inf)
        self._kept: list[Found] = []
        self._kept_bytes = 0

    def __iter__(self) -> Iterator[Found]:
        for number, file in enumerate(self.files):
            found = self._kept[number] if number < len(self._kept) else self.found(file)
            if number == len(self._kept) and self._kept_bytes < MAX_KEPT_BYTES:
                self._kept.append(found)
                self._kept_bytes += found.detections.nbytes + found.unlikely.nbytes
            yield found

    @cached_property
    def is_species(self) -> np.ndarray:
        """False for the classes that are engines, dogs, people and other sounds."""
        return np.array([is_species(each) for each in self.own_species])

    def name_of(self, column: int) -> str:
        species = self.species[column]
        return species.common_name or species.scientific_name or species.code

    def of_species(self, found: Found) -> np.ndarray:
        """The detections of a file that count as species."""
        return found.detections[self.is_species[found.detections["species"]]]

    @cached_property
    def range_filter(self) -> RangeFilter | None:
        """None if there is no use for one, or with a warning if none can be had."""
        try:
            source = self.settings.model.source
            allowed = self.settings.selection.allowed
            return RangeFilter(self.own_species, source, allowed) if self.needs_range_model else None
        except UserError as error:
            log.warning(f"without a range model, no species is set aside as unlikely. {error}")
            return None

    def found(self, file: ScannedFile) -> Found:
        site = self.site_of(file)
        began = site.local(datetime.fromisoformat(file.clock), file.name) if file.clock else None
        try:
            rows = self._windows(file, self._lowest)
        except DamagedScores as error:
            message = str(error).removeprefix(f"{file.name}: ")
            file = replace(file, status="skipped", message=message, seconds=0.0, windows=0)
            return Found(file, site, began, NO_DETECTIONS, NO_DETECTIONS)
        if never := self.judge.never_at(site.name):
            rows = rows[~np.isin(rows["species"], never)]
        if self.judge.has_verdicts(file):
            rows = self.judge.judged(file, rows, self.windows(file, 0))
            rows = rows[self.wanted[rows["species"]]]
        rows = detections.merged(rows) if self.settings.selection.merge else rows
        return self._in_range(Found(file, site, began, rows, NO_DETECTIONS))

    def _in_range(self, found: Found) -> Found:
        rows = found.detections
        position = found.place.position
        if not len(rows) or position is None or self.range_filter is None:
            return found
        likely = rows["right"].copy()
        weeks = found.weeks()
        for week in set(weeks.tolist()):
            likely |= (weeks == week) & self.range_filter.likely(position, week)[rows["species"]]
        return found if likely.all() else replace(found, detections=rows[likely], unlikely=rows[~likely])

    def windows(self, file: ScannedFile, lowest: float = FLOOR) -> np.ndarray:
        """Every stored score of the wanted species from `lowest` up, whatever its threshold or verdict."""
        return self._windows(file, np.where(self.wanted, lowest, np.inf))

    def _windows(self, file: ScannedFile, lowest: np.ndarray) -> np.ndarray:
        """`lowest` has a value for each species."""
        model = self.model
        layer = self.settings.layer
        scores = self.store.scores(file, lowest.min(), layer)
        high = scores["score"] >= lowest[scores["species"]] - ROUNDING
        if model.smoothing and high.any():  # smoothing lifts no species above its best window
            species = scores["species"][high]
            scores = self.store.scores(file, 0, layer)
            scores = scores[np.isin(scores["species"], species)]
            scores = detections.smoothed(scores, file.windows, model.smoothing, round(model.window_s / model.step_s))
        else:
            scores = scores.compress(high)
        rows = detections.in_seconds(scores, model.step_s, model.window_s, file.seconds)
        return rows.compress(rows["score"] >= lowest[rows["species"]])

    def _columns(self, codes: Sequence[str]) -> dict[str, int]:
        columns = match([Species(code) for code in codes], self.own_species) if codes else []
        return {code: column for code, column in zip(codes, columns, strict=True) if column is not None}
