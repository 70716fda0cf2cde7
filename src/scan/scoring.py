"""Score many files on many threads. Reading and scoring are separate tasks, so one long file fills cores too."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..common.logging import log
from ..common.machine import usable_cores
from ..common.window_scores import sparse
from ..errors import first_line
from ..infer import batches, predict
from ..media.audio import SHORTEST_TAIL_S, Decoder, regular_starts
from ..media.audio_file import ReadFailure, UnreadableAudio, stated_seconds
from ..media.dead_microphone import dead_message, dead_windows
from ..models.base import Predictor
from ..models.pretrained import BIRDNET_2, BIRDNET_3, PERCH_2, PUBLISHED
from .file_identity import Probe, content_of, is_hashed, probe_of, stamp_of
from .inventory import with_origin
from .records import BLOCK_WINDOWS, Block, Embedded, FileEntry, StoredRecording, joined
from .settings import ScanSettings
from .store import ScanStore

FULL_RATE_HZ = 32_000  # holds all that birds sing, whatever rate a model takes
NOTE_OF_RETRY = "the next scan tries again"

MIN_AUDIO_S = 3600  # less is not worth a trial
LONG_SCAN_S = 120
SAMPLED_FILES = 20
TRIAL_WINDOWS = 8
SLOW_MODELS = (PUBLISHED[BIRDNET_3].title, PUBLISHED[PERCH_2].title)
SLOWNESS = 10  # their multiplications for a second of audio, against those of BirdNET v2.4


@dataclass(frozen=True)
class _Scored:
    """Consecutive windows: their SPARSE scores, which of them are dead, and their embeddings if those are kept."""

    scores: np.ndarray
    dead: np.ndarray
    embedded: Embedded | None

    def split(self, first: int, windows: int) -> tuple["_Scored", "_Scored"]:
        """After so many `windows`, where `first` is the number of the first."""
        at = np.searchsorted(self.scores["window"], first + windows)
        head = _Scored(self.scores[:at], self.dead[:windows], self.embedded and self.embedded[:windows])
        return head, _Scored(self.scores[at:], self.dead[windows:], self.embedded and self.embedded[windows:])


class _Reading:
    """A recording on its way through. At most one thread reads it at a time."""

    def __init__(
        self,
        file: FileEntry,
        recording: StoredRecording,
        done: Sequence[int],
        predictor: Predictor,
        settings: ScanSettings,
    ) -> None:
        """`done` has the number of dead windows in each block that is stored already."""
        self.file = file
        self.recording = recording
        self.predictor = predictor
        self.settings = settings
        self.stored = len(done) * BLOCK_WINDOWS
        self.windows = self.stored
        self.dead = sum(done)
        rate_hz = predictor.rate_hz
        start = next(islice(regular_starts(settings.model.step_s, rate_hz), self.stored, None))
        starts = islice(regular_starts(settings.model.step_s, rate_hz), self.stored, None)
        self.decoder = Decoder(file.path, rate_hz, channel=settings.channel, start=start)
        # Damage before the place of resuming is not seen again.
        self.earlier_problem = recording.message if done and not recording.status else ""
        self._batches = batches(self.decoder, starts, rate_hz, predictor.window_s)
        self.parts: dict[int, _Scored] = {}
        self.tasks = 0
        self.ended = False
        self.failure = ""
        self.retry = False

    def read(self) -> np.ndarray | None:
        try:
            return next(self._batches, (None, None))[1]
        except UnreadableAudio as error:
            self.failure = str(error)
            self.retry = isinstance(error, ReadFailure)
        except Exception as error:  # one file, however odd, must not end a scan of days
            self.failure = f"it could not be read ({first_line(error)})"
            self.retry = True
        return None

    def score(self, first: int, waveforms: np.ndarray) -> _Scored:
        dead = dead_windows(waveforms, self.predictor.rate_hz)
        probabilities = np.zeros((len(dead), 1), np.float32)
        embeddings = np.zeros((len(dead), 0), np.float32)
        if not dead.all():
            prediction = predict(self.predictor, waveforms)
            probabilities = np.where(dead[:, None], 0, prediction.probabilities)
            embeddings = np.where(dead[:, None], 0, prediction.embeddings)
        embedded = Embedded.of(embeddings) if self.settings.embeddings else None
        return _Scored(sparse(probabilities, first, self.settings.model.floor), dead, embedded)

    def blocks(self, until: int | None = None) -> Iterator[Block]:
        """The blocks that are ready: all `until` a window, or else whole ones that are surely not the last."""
        ready = self.stored
        while ready in self.parts:
            ready += len(self.parts[ready].dead)
        end = min(ready, self._sure_windows()) // BLOCK_WINDOWS * BLOCK_WINDOWS if until is None else until
        while self.stored < end:
            first = self.stored
            stop = min(first + BLOCK_WINDOWS, end)
            parts = []
            while self.stored < stop:
                part, rest = self.parts.pop(self.stored).split(self.stored, stop - self.stored)
                parts.append(part)
                self.stored += len(part.dead)
                if len(rest.dead):
                    self.parts[self.stored] = rest
            dead = sum(int(part.dead.sum()) for part in parts)
            self.dead += dead
            embedded = joined([part.embedded for part in parts if part.embedded]) if parts[0].embedded else None
            yield Block(first, stop - first, np.concatenate([part.scores for part in parts]), dead, embedded)

    def _sure_windows(self) -> int:
        """Fewer than the file will turn out to have."""
        model = self.settings.model
        return max(self.windows - 1 - int(model.window_s / model.step_s), 0)

    def last_window(self) -> int:
        """With overlap, the last windows may hold nothing that the one before did not."""
        model = self.settings.model
        fresh_s = self.decoder.seconds - (model.window_s - model.step_s) - SHORTEST_TAIL_S
        return max(min(self.windows, max(int(fresh_s / model.step_s + 1e-6) + 1, 1)), self.stored)

    def outcome(self) -> StoredRecording:
        """Once all blocks are stored."""
        decoder = self.decoder
        model = self.settings.model
        windows = self.stored
        seconds = max(decoder.seconds, (windows - 1) * model.step_s) if windows else 0.0
        if self.failure and windows:  # what was decoded after the last window has no scores
            seconds = min(seconds, (windows - 1) * model.step_s + model.window_s)
        problems = [self.failure, decoder.problem or self.earlier_problem, NOTE_OF_RETRY if self.retry else ""]
        if windows and seconds < model.window_s - SHORTEST_TAIL_S:
            problems.append(f"it lasts {seconds:.1f} s, less than one window of {model.window_s:g} s")
        notes = [dead_message(self.dead, windows)]
        if windows and (rate_hz := decoder.lowest_rate_hz) < min(decoder.rate_hz, FULL_RATE_HZ):
            notes.append(f"its rate of {rate_hz:,} Hz holds nothing above {rate_hz // 2:,} Hz, where some birds sing")
        return replace(
            self.recording,
            status="skipped" if not windows else "partial" if any(problems) else "ok",
            message="; ".join(filter(None, problems + notes)),
            seconds=seconds,
            windows=windows,
            dead_windows=self.dead,
            floor=model.floor,
            embedded=self.settings.embeddings,
            retry=self.retry or not windows,
        )


class ScanScheduler:
    """Only the thread that calls `run` uses the store."""

    def __init__(self, store: ScanStore, settings: ScanSettings, predictor: Predictor, threads: int) -> None:
        self.store = store
        self.settings = settings
        self.predictor = predictor
        self.threads = threads
        self.scored_s = 0.0
        self.unread: list[FileEntry] = []  # files that the system could not read to their end
        self._recordings = {each.id: each for each in store.recordings()}
        self._by_content = {each.content: each.id for each in self._recordings.values()}
        self._unhashed = {
            (each.size, each.probe): each for each in self._recordings.values() if not is_hashed(each.content)
        }
        self._last_id = max(self._recordings, default=0)
        self._begun = set[int]()

    def run(self, files: Sequence[FileEntry], tell: Callable[[float, float], None]) -> None:
        """`tell` gets the seconds of audio scored so far, and an estimate of all."""
        waiting = deque(files)
        all_bytes = sum(file.stamp.size for file in files)
        opened_s = 0.0
        opened_bytes = 1
        idle: deque[_Reading] = deque()
        pending: dict[Future[Any], tuple[_Reading | FileEntry, int]] = {}

        def submit(reading: _Reading, task: Callable[..., object], *arguments: object) -> None:
            reading.tasks += 1
            pending[pool.submit(task, *arguments)] = (reading, reading.windows)

        with ThreadPoolExecutor(self.threads) as pool:
            while pending or idle or waiting:
                while len(pending) < 2 * self.threads and (idle or waiting):
                    if idle:
                        following = idle.popleft()
                        submit(following, following.read)
                    else:
                        file = waiting.popleft()
                        pending[pool.submit(_identified, file)] = (file, 0)
                done = wait(pending, return_when=FIRST_COMPLETED).done
                for task in [task for task in pending if task in done]:
                    reading, first = pending.pop(task)
                    if isinstance(reading, FileEntry):
                        idle.extend(self._begin(reading, task))
                        continue
                    reading.tasks -= 1
                    result = task.result()
                    if result is None:
                        reading.ended = True
                    elif isinstance(result, _Scored):
                        reading.parts[first] = result
                        self._checkpoint(reading)
                        self.scored_s += len(result.dead) * self.settings.model.step_s
                        tell(self.scored_s, max(opened_s * all_bytes / opened_bytes, self.scored_s))
                    else:
                        if not reading.windows and reading.decoder.stated_s:
                            opened_s += reading.decoder.stated_s
                            opened_bytes += reading.file.stamp.size
                        submit(reading, reading.score, reading.windows, result)
                        reading.windows += len(result)
                        idle.append(reading)
                    if reading.ended and not reading.tasks:
                        self._finish(reading)
                self.store.save_if_due()
        self.store.save()

    def _begin(self, file: FileEntry, task: "Future[tuple[FileEntry, str, Probe]]") -> list[_Reading]:
        """Nothing if the file cannot be opened, or is a copy of one that needs no more reading."""
        try:
            file, content, probe = task.result()
        except OSError as error:
            self.unread.append(file)
            if not file.recording or not self._recordings[file.recording].status:
                self.store.put_placement(replace(file, message=f"it cannot be opened ({error.strerror})"))
            return []
        key = file.recording or self._by_content.get(content) or self._add_recording(content, file.stamp.size, probe)
        recording = self._recordings[key]
        is_copy = file.recording is None and not recording.retry
        file = replace(file, recording=key)
        self.store.put_placement(file)
        if is_copy or key in self._begun:
            return []
        self._begun.add(key)
        done = self.store.whole_blocks(key, embedded=self.settings.embeddings)
        if recording.status:
            done = done[: max(recording.windows - 1, 0) // BLOCK_WINDOWS]
        return [_Reading(file, recording, done, self.predictor, self.settings)]

    def _add_recording(self, content: str, size: int, probe: Probe) -> int:
        self._last_id += 1
        self._recordings[self._last_id] = StoredRecording(self._last_id, content, size, probe.digest)
        self._by_content[content] = self._last_id
        self.store.put_recording(self._recordings[self._last_id])
        if probe.telling and (same := self._unhashed.get((size, probe.digest))):  # but for its date
            verdicts = self.store.verdicts
            verdicts.add(replace(each, content=content) for each in verdicts.history(same.content))
        return self._last_id

    def _checkpoint(self, reading: _Reading) -> None:
        for block in reading.blocks():
            self.store.put_block(reading.recording.id, block)
            if reading.decoder.problem and not reading.recording.status:
                self.store.put_recording(replace(reading.recording, message=reading.decoder.problem))

    def _finish(self, reading: _Reading) -> None:
        if reading.retry:
            self.unread.append(reading.file)
            if reading.recording.status and reading.last_window() <= reading.recording.windows:
                return  # an earlier try got as far
        for block in reading.blocks(until=reading.last_window()):
            self.store.put_block(reading.recording.id, block)
        recording = reading.outcome()
        with suppress(OSError):
            if (now := stamp_of(reading.file.path)) and now[:2] != reading.file.stamp[:2]:  # it is still being written
                recording = replace(recording, retry=True)
        self._recordings[recording.id] = recording
        self.store.put_recording(recording)


def _identified(file: FileEntry) -> tuple[FileEntry, str, Probe]:
    return with_origin(file), "" if file.recording else content_of(file.path), probe_of(file.path)


def say_duration(sizes: Sequence[tuple[Path, int]], predictor: Predictor, step_s: float, threads: int) -> None:
    """`sizes` has each file to scan and its bytes. It says nothing of a short scan."""
    audio_s = _audio_seconds(sizes)
    if audio_s < MIN_AUDIO_S:
        return
    threads = min(threads, usable_cores())
    scan_s = audio_s / step_s * _seconds_per_window(predictor) / threads
    if scan_s < LONG_SCAN_S:
        return
    log.info(
        f"About {_duration(audio_s)} of audio: at this computer's pace the model needs about {_duration(scan_s)}. "
        "The scan can be stopped at any time, and the same command resumes it."
    )
    if predictor.name in SLOW_MODELS:
        log.info(
            f"--model {BIRDNET_2} would need about {_duration(scan_s / SLOWNESS)}, in a new --out. "
            "It is less accurate, and for non-commercial use only."
        )


def _audio_seconds(sizes: Sequence[tuple[Path, int]]) -> float:
    """From the headers of a few files, spread over all."""
    sample = [(stated_seconds(path), size) for path, size in sizes[:: len(sizes) // SAMPLED_FILES + 1]]
    sampled_bytes = sum(size for seconds, size in sample if seconds)
    all_bytes = sum(size for _, size in sizes)
    return sum(seconds for seconds, _ in sample) * all_bytes / sampled_bytes if sampled_bytes else 0.0


def _seconds_per_window(predictor: Predictor) -> float:
    samples = round(predictor.window_s * predictor.rate_hz)
    noise = np.random.default_rng(0).random((TRIAL_WINDOWS, samples), np.float32) - 0.5
    predictor.predict(noise[:1])  # the first call pays for starting
    began = time.perf_counter()
    predictor.predict(noise)
    return (time.perf_counter() - began) / TRIAL_WINDOWS


def _duration(seconds: float) -> str:
    for unit, unit_s, most in (("seconds", 1, 100), ("minutes", 60, 100), ("hours", 3600, 72)):
        if seconds < most * unit_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds / 86_400:,.0f} days"
