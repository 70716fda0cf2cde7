"""A scan's stored scores, seen as detections with a site and a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from . import detections
from .clock import later
from .sites import SiteFinder
from .store import ScannedFile, ScanSettings, ScanStore


@dataclass(frozen=True)
class Found:
    file: ScannedFile
    site: str
    began: datetime | None
    detections: np.ndarray  # of DETECTION

    def hours(self) -> Iterator[tuple[datetime, float, np.ndarray]]:
        """For each hour of the clock that the file reaches into: a time in it, the seconds recorded, the species."""
        start_s = 0.0
        while self.began and start_s < self.file.seconds:
            time = later(self.began, start_s)
            gone = timedelta(minutes=time.minute, seconds=time.second, microseconds=time.microsecond)
            end_s = start_s + 3600 - gone.total_seconds()
            first, stop = np.searchsorted(self.detections["start_s"], [start_s, end_s])
            yield time, min(end_s, self.file.seconds) - start_s, self.detections["species"][first:stop]
            start_s = end_s


class Findings:
    """Iterate as often as needed. One file is in memory at a time."""

    def __init__(self, store: ScanStore, settings: ScanSettings) -> None:
        self.store = store
        self.settings = settings
        self.model = settings.model
        self.species = self.model.species
        self.site_of = SiteFinder(settings.sites, settings.root)
        selection = settings.selection
        self.common_threshold = selection.min_score or self.model.threshold
        own = ({} if selection.min_score else self.model.thresholds) | selection.thresholds
        asked = None if selection.species is None else set(selection.species)
        self.wanted = np.array([asked is None or each.code in asked for each in self.species])
        self.thresholds = np.array([own.get(each.code, self.common_threshold) for each in self.species])

    def __iter__(self) -> Iterator[Found]:
        for file in self.store.files():
            rows = self.windows(file)
            site = self.site_of(file.name)
            rows = rows[rows["score"] >= self.thresholds[rows["species"]]]
            began = site.local(datetime.fromisoformat(file.clock)) if file.clock else None
            yield Found(file, site.name, began, detections.merged(rows) if self.settings.selection.merge else rows)

    def windows(self, file: ScannedFile) -> np.ndarray:
        """Every stored score of the wanted species, whatever its threshold."""
        model = self.model
        scores = file.scores[self.wanted[file.scores["species"]]]
        values = detections.smoothed(scores, file.windows, model.smoothing, round(model.window_s / model.step_s))
        return detections.in_seconds(scores, values, model.step_s, model.window_s, file.seconds)
