"""Score many files on many threads. Decoding and scoring are separate tasks, so one long file can use several cores."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..common.logging import log
from ..common.machine import usable_cores
from ..media.audio import SHORTEST_TAIL_S, Decoder
from ..media.audio_file import stated_seconds
from ..media.dead_microphone import dead_message
from ..models.base import Predictor
from ..models.pretrained import BIRDNET_2, BIRDNET_3, PERCH_2, PUBLISHED
from .file_identity import Probe, is_hashed, read_stamp
from .records import BLOCK_WINDOWS, Block, FileEntry, StoredRecording
from .settings import ScanSettings
from .store import COMMIT_EVERY_S, ScanStore
from .windows import SAME_S, packed_spans
from .workers import Identified, Job, ScoredWindows, Workers

FULL_RATE_HZ = 32_000  # high enough for all bird song, even if a model takes a higher rate
NOTE_OF_RETRY = "the next scan tries again"

MIN_AUDIO_S = 3600  # less audio is not worth timing the model for
LONG_SCAN_S = 120
SAMPLED_FILES = 20
TRIAL_WINDOWS = 8
SLOW_MODELS = (PUBLISHED[BIRDNET_3].title, PUBLISHED[PERCH_2].title)
SLOWNESS = 10  # their multiplications per second of audio, relative to BirdNET v2.4


class _Reader:
    """The state of one recording while it is decoded and scored. At most one thread decodes it at a time."""

    def __init__(
        self, file: FileEntry, recording: StoredRecording, done: Sequence[int], workers: Workers, settings: ScanSettings
    ) -> None:
        """Resume after the stored blocks. `done` has the number of dead windows in each of them."""
        self.file = file
        self.recording = recording
        self.settings = settings
        self.stored = len(done) * BLOCK_WINDOWS
        self.windows = self.stored
        self.dead = sum(done)
        # A recording that is read again keeps its windows, because verdicts refer to them.
        move_last = bool(recording.spans or recording.retry)
        model = settings.model
        self.job = Job(
            file.path, self.stored, move_last, model.step_s, settings.channel, model.floor, settings.embeddings
        )
        self.decoding = workers.new_decoding(self.job)
        self.decoding.earlier_problem = recording.message if done and not recording.status else ""
        self._batches = workers.read(self.job, self.decoding)
        self.parts: dict[int, ScoredWindows] = {}
        self.tasks = 0
        self.ended = False

    @property
    def decoder(self) -> Decoder:
        return self.decoding.decoder

    def read(self) -> Sized | None:
        """Return the next batch of windows, or None at the end."""
        return next(self._batches, None)

    def blocks(self, until: int | None = None) -> Iterator[Block]:
        """Yield the blocks to store: all up to window `until`, or else the full ones that cannot be the last."""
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
            block = ScoredWindows.join(parts)
            dead = int(block.dead.sum())
            self.dead += dead
            yield Block(first, stop - first, block.scores, dead, block.embedded)

    def _sure_windows(self) -> int:
        """Return a number of windows that is certainly below the file's final count."""
        model = self.settings.model
        return max(self.windows - 1 - int(model.window_s / model.step_s), 0)

    def last_window(self) -> int:
        """Return the number of windows to keep. With overlap, final windows that add no new audio are dropped."""
        model = self.settings.model
        fresh_s = self.decoder.seconds - (model.window_s - model.step_s) - SHORTEST_TAIL_S
        return max(min(self.windows, max(int(fresh_s / model.step_s + 1e-6) + 1, 1)), self.stored)

    def outcome(self) -> StoredRecording:
        """Return the recording with its final status, message and duration. Call it once all blocks are stored."""
        decoder = self.decoder
        model = self.settings.model
        windows = self.stored
        seconds = max(decoder.seconds, (windows - 1) * model.step_s) if windows else 0.0
        if self.decoding.failure and windows:  # what was decoded after the last window has no scores
            seconds = min(seconds, (windows - 1) * model.step_s + model.window_s)
        problems = [
            self.decoding.failure,
            decoder.problem or self.decoding.earlier_problem,
            NOTE_OF_RETRY if self.decoding.retry else "",
        ]
        if windows and seconds < model.window_s - SHORTEST_TAIL_S:
            problems.append(f"it lasts {seconds:.1f} s, less than one window of {model.window_s:g} s")
        is_moved = windows == self.windows and 0 < self.decoding.last_start_s < (windows - 1) * model.step_s - SAME_S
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
            retry=self.decoding.retry or not windows,
            spans=packed_spans([self.decoding.last_start_s, seconds]) if is_moved else b"",
        )


class ScanScheduler:
    """A scheduler of the `workers` that decode and score files. Only the thread of `run` uses the store."""

    def __init__(self, store: ScanStore, settings: ScanSettings, workers: Workers) -> None:
        self.store = store
        self.settings = settings
        self.workers = workers
        self.scored_s = 0.0
        self.unread: list[FileEntry] = []  # files that the system could not read to their end
        self._recordings = {stored.id: stored for stored in store.recordings()}
        self._by_content = {stored.content: stored.id for stored in self._recordings.values()}
        self._unhashed = {
            (stored.size, stored.probe): stored for stored in self._recordings.values() if not is_hashed(stored.content)
        }
        self._last_id = max(self._recordings, default=0)
        self._begun = set[int]()

    def run(self, files: Sequence[FileEntry], on_progress: Callable[[float, float], None]) -> None:
        """Score `files` and store the results. `on_progress` gets the seconds scored so far and the estimated total."""
        workers = self.workers
        waiting = deque(files)
        all_bytes = sum(file.stamp.size for file in files)
        opened_s = 0.0
        opened_bytes = 1
        idle: deque[_Reader] = deque()
        # Each task's file or reader, and the first window of the batch that it scores, if it does.
        pending: dict[Future[Any], tuple[_Reader | FileEntry, int | None]] = {}
        fetching = 0

        def submit(reader: _Reader, first: int | None, task: Callable[..., object], *arguments: object) -> None:
            reader.tasks += 1
            pending[pool.submit(task, *arguments)] = (reader, first)

        with ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(workers.threads))
            fetchers = stack.enter_context(ThreadPoolExecutor(workers.ahead)) if workers.ahead else pool
            stack.callback(workers.stop)
            while pending or idle or waiting:
                slots = workers.slots()
                while idle and len(pending) - fetching < slots:
                    following = idle.popleft()
                    submit(following, None, following.read)
                while waiting and len(pending) + len(idle) < slots + workers.ahead:
                    file = waiting.popleft()
                    pending[fetchers.submit(workers.identify, file)] = (file, None)
                    fetching += fetchers is not pool
                done = wait(pending, COMMIT_EVERY_S, FIRST_COMPLETED).done
                for task in [task for task in pending if task in done]:
                    reader, first = pending.pop(task)
                    if isinstance(reader, FileEntry):
                        fetching -= fetchers is not pool
                        if not (begun := self._begin(reader, task)):
                            workers.release(reader)
                        idle.extend(begun)
                        continue
                    reader.tasks -= 1
                    result = task.result()
                    if result is None:
                        reader.ended = True
                    elif first is not None:
                        reader.parts[first] = result
                        self._store_ready_blocks(reader)
                        self.scored_s += len(result) * self.settings.model.step_s
                        on_progress(self.scored_s, max(opened_s * all_bytes / opened_bytes, self.scored_s))
                    else:
                        if not reader.windows and reader.decoder.stated_s:
                            opened_s += reader.decoder.stated_s
                            opened_bytes += reader.file.stamp.size
                        submit(reader, reader.windows, workers.score, reader.job, reader.windows, result)
                        reader.windows += len(result)
                        idle.append(reader)
                    if reader.ended and not reader.tasks:
                        self._finish(reader)
                        workers.release(reader.file)
                self.store.save_if_due()
        self.store.save()

    def _begin(self, file: FileEntry, task: "Future[Identified]") -> list[_Reader]:
        """Store a file's entry and return its reader in a list, which is empty for an unreadable file or a copy."""
        try:
            file, content, probe = task.result()
        except OSError as error:
            self.unread.append(file)
            if not file.recording or not self._recordings[file.recording].status:
                self.store.put_file_entry(replace(file, message=f"it cannot be opened ({error.strerror})"))
            return []
        key = file.recording or self._by_content.get(content) or self._add_recording(content, file.stamp.size, probe)
        recording = self._recordings[key]
        is_copy = file.recording is None and not recording.retry
        file = replace(file, recording=key)
        self.store.put_file_entry(file)
        if is_copy or key in self._begun:
            return []
        self._begun.add(key)
        done = self.store.whole_blocks(key, embedded=self.settings.embeddings)
        if recording.status:
            done = done[: max(recording.windows - 1, 0) // BLOCK_WINDOWS]
        return [_Reader(file, recording, done, self.workers, self.settings)]

    def _add_recording(self, content: str, size: int, probe: Probe) -> int:
        """Store a new recording and return its id. It inherits the verdicts of the same audio in scan format 1."""
        self._last_id += 1
        self._recordings[self._last_id] = StoredRecording(self._last_id, content, size, probe.digest)
        self._by_content[content] = self._last_id
        self.store.put_recording(self._recordings[self._last_id])
        if probe.distinctive and (same := self._unhashed.get((size, probe.digest))):  # only its date differs
            verdicts = self.store.verdicts
            verdicts.add(replace(verdict, content=content) for verdict in verdicts.history(same.content))
        return self._last_id

    def _store_ready_blocks(self, reader: _Reader) -> None:
        for block in reader.blocks():
            self.store.put_block(reader.recording.id, block)
            if reader.decoder.problem and not reader.recording.status:
                self.store.put_recording(replace(reader.recording, message=reader.decoder.problem))

    def _finish(self, reader: _Reader) -> None:
        """Store a recording's last blocks and its final status."""
        if reader.decoding.retry:
            self.unread.append(reader.file)
            if reader.recording.status and reader.last_window() <= reader.recording.windows:
                return  # an earlier attempt got at least as far
        for block in reader.blocks(until=reader.last_window()):
            self.store.put_block(reader.recording.id, block)
        recording = reader.outcome()
        with suppress(OSError):
            if (now := read_stamp(reader.file.path)) and now[:2] != reader.file.stamp[:2]:  # it is still being written
                recording = replace(recording, retry=True)
        self._recordings[recording.id] = recording
        self.store.put_recording(recording)


def log_time_estimate(sizes: Sequence[tuple[Path, int]], predictor: Predictor, step_s: float, threads: int) -> None:
    """Log an estimate of how long the scan will take, unless it is short. `sizes` pairs paths with bytes."""
    audio_s = _audio_seconds(sizes)
    if audio_s < MIN_AUDIO_S:
        return
    threads = min(threads, usable_cores())
    scan_s = audio_s / step_s * _measure_seconds_per_window(predictor) / threads
    if scan_s < LONG_SCAN_S:
        return
    log.info(
        f"About {_format_duration(audio_s)} of audio: the model needs about {_format_duration(scan_s)} "
        "on this computer. The scan can be stopped at any time, and the same command resumes it."
    )
    if predictor.name in SLOW_MODELS:
        log.info(
            f"--model {BIRDNET_2} would need about {_format_duration(scan_s / SLOWNESS)}, in a new --out. "
            "It is less accurate, and for non-commercial use only."
        )


def _audio_seconds(sizes: Sequence[tuple[Path, int]]) -> float:
    """Estimate the total duration of the files from the headers of an evenly spread sample."""
    sample = [(stated_seconds(path), size) for path, size in sizes[:: len(sizes) // SAMPLED_FILES + 1]]
    sampled_bytes = sum(size for seconds, size in sample if seconds)
    all_bytes = sum(size for _, size in sizes)
    return sum(seconds for seconds, _ in sample) * all_bytes / sampled_bytes if sampled_bytes else 0.0


def _measure_seconds_per_window(predictor: Predictor) -> float:
    samples = round(predictor.window_s * predictor.rate_hz)
    noise = np.random.default_rng(0).random((TRIAL_WINDOWS, samples), np.float32) - 0.5
    predictor.predict(noise[:1])  # warm-up
    began = time.perf_counter()
    predictor.predict(noise)
    return (time.perf_counter() - began) / TRIAL_WINDOWS


def _format_duration(seconds: float) -> str:
    for unit, unit_s, most in (("seconds", 1, 100), ("minutes", 60, 100), ("hours", 3600, 72)):
        if seconds < most * unit_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds / 86_400:,.0f} days"
