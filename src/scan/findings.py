"""A scan's stored scores and verdicts, seen as detections with a site and a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from ..common.file_search import printable
from ..common.species import Species, match
from ..common.window_scores import FLOOR
from ..media.triggered import elapsed_s, file_s, gaps_from_bytes
from . import detections
from .clock import later
from .judging import Judge
from .positions import Position
from .records import ScannedFile
from .settings import ScanSettings
from .sites import Site, SiteFinder
from .store import DamagedScores, ScanStore

MAX_KEPT_BYTES = 100_000_000
ROUNDING = 10.0**-detections.DECIMALS


@dataclass(frozen=True, slots=True)
class Found:
    file: ScannedFile
    place: Site
    began: datetime | None
    detections: np.ndarray  # of DETECTION

    @property
    def site(self) -> str:
        return self.place.name

    def time_at(self, second: float) -> datetime | None:
        """The clock time of a second of the file, allowing for what a triggered recorder left out."""
        if self.began is None:
            return None
        return later(
            self.began, float(elapsed_s(gaps_from_bytes(self.file.gaps), second)) if self.file.gaps else second
        )

    def hours(self) -> Iterator[tuple[datetime, float, np.ndarray]]:
        """For each hour of the clock that the file reaches into: a time in it, the seconds recorded, the species."""
        gaps = gaps_from_bytes(self.file.gaps) if self.file.gaps else None
        elapsed = 0.0
        start_s = 0.0
        while self.began and start_s < self.file.seconds:
            time = later(self.began, elapsed)
            gone = timedelta(minutes=time.minute, seconds=time.second, microseconds=time.microsecond)
            elapsed += 3600 - gone.total_seconds()
            end_s = elapsed if gaps is None else float(file_s(gaps, elapsed))
            first, stop = np.searchsorted(self.detections["start_s"], [start_s, end_s])
            if end_s > start_s:
                yield time, min(end_s, self.file.seconds) - start_s, self.detections["species"][first:stop]
            start_s = end_s


class Sites:
    """The site of each file. A row may give a folder as the tables do, or from the one that was scanned."""

    def __init__(self, sites: Sequence[Site]) -> None:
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
            self._finders[folder] = SiteFinder(self._rows.values(), printable(folder.as_posix()))
        return self._finders[folder]


class Findings:
    """Iterate as often as needed: the first pass is kept, as far as it is small.

    Unless it is `judged`, it takes no notice of verdicts and rules.
    """

    def __init__(self, store: ScanStore, settings: ScanSettings, *, judged: bool = True) -> None:
        self.store = store
        self.settings = settings
        self.model = settings.shown
        self.files = store.files()
        verdicts = store.verdicts.current() if judged else []
        self.judge = Judge(verdicts, store.verdicts.rules() if judged else [], self.model)
        self.species = self.judge.species
        self.site_of = Sites(settings.sites)
        selection = settings.selection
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
                self._kept_bytes += found.detections.nbytes
            yield found

    def found(self, file: ScannedFile) -> Found:
        site = self.site_of(file)
        began = site.local(datetime.fromisoformat(file.clock), file.name) if file.clock else None
        try:
            rows = self._windows(file, self._lowest)
        except DamagedScores as error:
            message = str(error).removeprefix(f"{file.name}: ")
            file = replace(file, status="skipped", message=message, seconds=0.0, windows=0)
            return Found(file, site, began, np.zeros(0, detections.DETECTION))
        if never := self.judge.never_at(site.name):
            rows = rows[~np.isin(rows["species"], never)]
        if self.judge.has_verdicts(file):
            rows = self.judge.judged(file, rows, self.windows(file, 0))
            rows = rows[self.wanted[rows["species"]]]
        return Found(file, site, began, detections.merged(rows) if self.settings.selection.merge else rows)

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
        columns = match([Species(code) for code in codes], self.species) if codes else []
        return {code: column for code, column in zip(codes, columns, strict=True) if column is not None}
