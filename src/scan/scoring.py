"""Score many files on many threads. Reading and scoring are separate tasks, so one long file fills cores too."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from ..common.window_scores import SPARSE, sparse
from ..errors import first_line
from ..infer import SILENCE, batches, predict
from ..media.audio import SHORTEST_TAIL_S, Decoder, UnreadableAudio, regular_starts
from ..models.predictor import Predictor
from .clock import read_clock
from .store import ScannedFile, probe, stamp

FULL_RATE_HZ = 32_000  # holds all that birds sing, whatever rate a model takes


class _Reading:
    """A file on its way through. At most one thread reads it at a time."""

    def __init__(self, name: str, path: Path, predictor: Predictor, step_s: float) -> None:
        self.name = name
        self.path = path
        self.predictor = predictor
        self.step_s = step_s
        self.stamp = stamp(path)  # before reading, so that a file that is still being copied counts as changed
        self.decoder = Decoder(path, predictor.rate_hz)
        starts = regular_starts(step_s, predictor.rate_hz)
        self._batches = batches(self.decoder, starts, predictor.rate_hz, predictor.window_s)
        self.sounding = False
        self.parts: dict[int, np.ndarray] = {}
        self.windows = 0
        self.tasks = 0
        self.ended = False
        self.failure = ""

    def read(self) -> np.ndarray | None:
        try:
            return next(self._batches, (None, None))[1]
        except UnreadableAudio as error:
            self.failure = str(error)
        except Exception as error:  # one file, however odd, must not end a scan of days
            self.failure = f"it could not be read ({first_line(error)})"
        return None

    def score(self, first_window: int, waveforms: np.ndarray) -> float:
        if not self.sounding and np.ptp(waveforms, axis=1).max() >= SILENCE:
            self.sounding = True
        self.parts[first_window] = sparse(predict(self.predictor, waveforms).probabilities, first_window)
        return len(waveforms) * self.step_s

    def result(self) -> ScannedFile:
        decoder = self.decoder
        window_s = self.predictor.window_s
        seconds = decoder.seconds if self.windows else 0.0
        # With overlap, the last windows may hold nothing that the one before did not.
        fresh_s = seconds - (window_s - self.step_s) - SHORTEST_TAIL_S
        windows = min(self.windows, max(int(fresh_s / self.step_s + 1e-6) + 1, 1))
        scores = np.concatenate([np.zeros(0, SPARSE), *(self.parts[first] for first in sorted(self.parts))])
        problems = [self.failure, decoder.problem]
        if windows and decoder.lowest_rate_hz < min(decoder.rate_hz, FULL_RATE_HZ):
            rate_hz = decoder.lowest_rate_hz
            problems.append(
                f"its rate of {rate_hz:,} Hz holds nothing above {rate_hz // 2:,} Hz, where some birds sing"
            )
        if windows and seconds < window_s - SHORTEST_TAIL_S:
            problems.append(f"it lasts {seconds:.1f} s, less than one window of {window_s:g} s")
        message = "; ".join(filter(None, problems))
        clock = read_clock(self.path, decoder.comment)
        return ScannedFile(
            self.name,
            self.path,
            *self.stamp,
            probe=probe(self.path) if windows else "",
            status="skipped" if not windows else "partial" if message else "ok",
            seconds=seconds,
            message=message or ("" if self.sounding else "it holds only digital silence; was the microphone dead?"),
            clock=clock.isoformat() if clock else "",
            windows=windows,
            scores=scores[scores["window"] < windows],
        )


def score_files(
    files: Mapping[str, Path], predictor: Predictor, step_s: float, threads: int, tell: Callable[[float, float], None]
) -> Iterator[ScannedFile]:
    """Yields files as they finish. `tell` gets the seconds of audio scored so far, and an estimate of all."""
    unopened = (_Reading(name, path, predictor, step_s) for name, path in files.items())
    all_bytes = sum(stamp(path)[0] for path in files.values())
    scored_s = 0.0
    opened_s = 0.0
    opened_bytes = 1
    idle: deque[_Reading] = deque()
    pending: dict[Future[Any], _Reading] = {}

    def submit(reading: _Reading, task: Callable[..., object], *arguments: object) -> None:
        reading.tasks += 1
        pending[pool.submit(task, *arguments)] = reading

    with ThreadPoolExecutor(threads) as pool:
        while True:
            while len(pending) < 2 * threads and (reading := idle.popleft() if idle else next(unopened, None)):
                submit(reading, reading.read)
            if not pending:
                return
            for task in wait(pending, return_when=FIRST_COMPLETED).done:
                reading = pending.pop(task)
                result = task.result()
                reading.tasks -= 1
                if result is None:
                    reading.ended = True
                elif isinstance(result, float):
                    scored_s += result
                    tell(scored_s, max(opened_s * all_bytes / opened_bytes, scored_s))
                else:
                    if not reading.windows and reading.decoder.stated_s:
                        opened_s = opened_s + reading.decoder.stated_s
                        opened_bytes = opened_bytes + reading.stamp[0]
                    submit(reading, reading.score, reading.windows, result)
                    reading.windows += len(result)
                    idle.append(reading)
                if reading.ended and not reading.tasks:
                    yield reading.result()
