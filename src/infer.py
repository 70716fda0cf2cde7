"""Audio in, `Scores` out. Audio is streamed, so memory does not grow with a file's length."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import ceil
from pathlib import Path

import numpy as np

from .audio import Decoder, regular_starts, windows
from .predictor import Prediction, Predictor
from .recordings import ROW_S
from .scores import Scores, no_scores, take_columns
from .species import Species, match

WINDOWS_AT_ONCE = 16
SILENCE = 1e-7  # under one step of 24 bits


def batches(
    blocks: Iterable[np.ndarray], starts: Iterable[int], rate_hz: int, window_s: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A stream as batches of start seconds (windows,) and waveforms (windows, samples)."""
    cut = windows(blocks, starts, round(window_s * rate_hz), rate_hz)
    while batch := list(islice(cut, WINDOWS_AT_ONCE)):
        yield np.array([start for start, _ in batch]) / rate_hz, np.stack([window for _, window in batch])


def predict(predictor: Predictor, waveforms: np.ndarray) -> Prediction:
    """Whatever a network makes of digital silence, no bird is in it."""
    prediction = predictor.predict(waveforms)
    prediction.probabilities[np.ptp(waveforms, axis=1) < SILENCE] = 0
    return prediction


def row_starts(rate_hz: int, window_s: float) -> Iterator[int]:
    """Windows shorter than a row cover it from edge to edge, so that no bird leaks into the next row."""
    offsets_s = np.linspace(0, max(ROW_S - window_s, 0), ceil(ROW_S / window_s))
    return regular_starts(max(ROW_S, window_s), rate_hz, offsets_s.tolist())


@dataclass(frozen=True)
class Heard:
    """Each model's scores for a file's consecutive 5 s windows, and what was wrong with the file."""

    scores: list[Scores]
    duration_s: float = 0.0
    problem: str = ""


@dataclass
class Listener:
    """Several models that score files for one list of species. Those not `wanted` get no vote."""

    predictors: Sequence[Predictor]
    species: tuple[Species, ...]
    wanted: frozenset[Species]
    _columns: list[list[int | None]] = field(init=False)

    def __post_init__(self) -> None:
        self._columns = [
            [at if each in self.wanted else None for each, at in zip(self.species, columns, strict=True)]
            for columns in (match(self.species, predictor.species) for predictor in self.predictors)
        ]

    def nothing(self) -> Heard:
        return Heard([no_scores(self.species)] * len(self.predictors))

    def hear(self, path: Path) -> Heard:
        """Raises UnreadableAudio. Models with no networks left to use get no vote."""
        shapes: dict[tuple[int, float], list[int]] = {}
        for at, predictor in enumerate(self.predictors):
            if predictor.networks:
                shapes.setdefault((predictor.rate_hz, predictor.window_s), []).append(at)
        found: dict[int, Scores] = {}
        for (rate_hz, window_s), members in shapes.items():  # models of one shape share the decoding
            decoder = Decoder(path, rate_hz)
            found |= self._score(decoder, window_s, members)
        rows = max(1, ceil(min(decoder.seconds, max(each.end_s[-1] for each in found.values())) / ROW_S - 1e-6))
        start_s = np.arange(rows) * ROW_S
        absent = np.full((rows, len(self.species)), np.nan, np.float32)
        no_vote = Scores(np.full(rows, path.name), start_s, start_s + ROW_S, self.species, absent)
        scores = [
            found[at].on_windows(start_s, start_s + ROW_S) if at in found else no_vote
            for at in range(len(self.predictors))
        ]
        return Heard(scores, decoder.seconds, decoder.problem)

    def _score(self, decoder: Decoder, window_s: float, members: Sequence[int]) -> dict[int, Scores]:
        starts, values = [], {at: list[np.ndarray]() for at in members}
        for start_s, waveforms in batches(decoder, row_starts(decoder.rate_hz, window_s), decoder.rate_hz, window_s):
            starts.append(start_s)
            for at in members:
                values[at].append(
                    take_columns(predict(self.predictors[at], waveforms).probabilities, self._columns[at])
                )
        start_s = np.concatenate(starts)
        files = np.full(len(start_s), decoder.path.name)
        return {
            at: Scores(files, start_s, start_s + window_s, self.species, np.concatenate(values[at])) for at in members
        }
