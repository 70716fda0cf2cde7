"""What the report shows of a scan: counts by species, hour, day and site, and a sample to check by ear."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from ..scan.findings import Findings, Found

BANDS = 10  # of scores, which the sample is spread over
MAX_PROBLEMS = 500
SAMPLE = np.dtype(
    [("group", "i8"), ("luck", "u8"), ("file", "i8"), ("start_s", "f8"), ("end_s", "f8"), ("score", "f8")]
)


@dataclass(frozen=True)
class Sampled:
    file: str
    start_s: float
    end_s: float
    score: float


@dataclass
class Axis:
    """Seconds recorded at each place along it, and each species' detections there."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, place: str, seconds: float, species: np.ndarray) -> None:
        self.seconds[place] += seconds
        for column, number in Counter(species.tolist()).items():
            self.counts[column][place] += number


class Tally:
    """Memory grows with species, days and sites, and not with detections."""

    def __init__(self, findings: Findings, per_species: int) -> None:
        self.per_species = per_species
        self._thresholds = findings.thresholds
        self.axes = {"hour": Axis(), "day": Axis(), "site": Axis()}
        self.statuses = Counter[str]()
        self.zones = Counter[str]()
        self.problems: list[tuple[str, str, str]] = []
        self.best = np.zeros(len(findings.species))
        self._names: list[str] = []
        self._pool = np.zeros(0, SAMPLE)
        self._fresh = list[np.ndarray]()
        self._fresh_rows = 0

    def add(self, found: Found) -> None:
        file = found.file
        rows = found.detections
        self.statuses[file.status] += 1
        if file.status != "ok" and len(self.problems) < MAX_PROBLEMS:
            self.problems.append((file.name, file.status, file.message))
        if not file.seconds:
            return
        self.zones["no clock time" if found.began is None else str(found.began.tzinfo or "an unknown zone")] += 1
        self.axes["site"].add(found.site, file.seconds, rows["species"])
        for time, seconds, species in found.hours():
            self.axes["hour"].add(f"{time.hour:02d}", seconds, species)
            self.axes["day"].add(time.date().isoformat(), seconds, species)
        if len(rows):
            np.maximum.at(self.best, rows["species"], rows["score"])
            self._offer(file.name, rows)

    def sample(self) -> dict[int, list[Sampled]]:
        """By species, highest score first. Bands take turns, so that rare scores are heard as often as common ones."""
        self._thin()
        bands: dict[int, dict[int, list[Sampled]]] = defaultdict(lambda: defaultdict(list))
        for group, _, file, start_s, end_s, score in self._pool.tolist():
            bands[group // BANDS][group % BANDS].append(Sampled(self._names[file], start_s, end_s, score))
        sample = {}
        for column, by_band in bands.items():
            chosen: list[Sampled] = []
            for turn in zip_longest(*reversed(by_band.values())):
                offered = [each for each in turn if each]
                room = min(self.per_species - len(chosen), len(offered))
                chosen += [offered[round(at)] for at in np.linspace(0, len(offered) - 1, room)]
            sample[column] = sorted(chosen, key=lambda each: -each.score)
        return sample

    def _offer(self, name: str, rows: np.ndarray) -> None:
        lowest = self._thresholds[rows["species"]]
        band = ((rows["score"] - lowest) / np.maximum(1 - lowest, 1e-9) * BANDS).astype(int).clip(0, BANDS - 1)
        # Luck depends on the file and the second alone, so a later report mostly asks about the same clips.
        seeds = (rows["start_s"] * 1000).astype(np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
        luck = (seeds ^ seeds >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
        columns = [rows["species"].astype(int) * BANDS + band, luck, np.full(len(rows), len(self._names))]
        self._fresh.append(np.rec.fromarrays([*columns, rows["start_s"], rows["end_s"], rows["score"]], dtype=SAMPLE))
        self._names.append(name)
        self._fresh_rows += len(rows)
        if self._fresh_rows > max(len(self._pool), 50_000):
            self._thin()

    def _thin(self) -> None:
        pool = np.concatenate([self._pool, *self._fresh])
        pool = pool[np.lexsort((pool["luck"], pool["group"]))]
        rank = np.arange(len(pool)) - np.searchsorted(pool["group"], pool["group"])
        self._pool = pool[rank < self.per_species]
        self._fresh = []
        self._fresh_rows = 0
