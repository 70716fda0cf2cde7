"""The work of a scan on one file: identifying it, decoding its windows, and scoring them."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import numpy as np

from ..common.remote import RemotePath
from ..common.window_scores import sparse
from ..errors import first_line
from ..infer import batches, predict
from ..media.audio import Decoder, regular_starts, windows
from ..media.audio_file import ReadFailure, UnreadableAudio
from ..media.dead_microphone import dead_windows
from ..models.base import Predictor
from .file_identity import Probe, hash_file, read_probe
from .inventory import with_origin
from .records import FileEntry, QuantisedEmbeddings, joined

FETCHED_AHEAD = 4  # files
MAX_COPY_BYTES = 1 << 30  # a larger remote file is read twice, to hash and to decode it, in place of filling the disk
Identified = tuple[FileEntry, str, Probe]


@dataclass(frozen=True)
class Job:
    """What to score of one file: its windows from number `first` on.

    With `move_last`, the last window is moved back so that it ends where the file ends.
    """

    path: Path
    first: int
    move_last: bool
    step_s: float
    channel: int | None
    floor: float
    embeddings: bool


@dataclass
class Decoding:
    """How the decoding of a file has gone so far. `retry` says that its `failure` may not happen again."""

    decoder: Decoder
    last_start_s: float = 0.0
    earlier_problem: str = ""  # a decoder that starts within the file skips any damage before that
    failure: str = ""
    retry: bool = False


@dataclass(frozen=True)
class ScoredWindows:
    """The results of consecutive windows: SPARSE scores, a flag for each dead window, and embeddings if stored."""

    scores: np.ndarray
    dead: np.ndarray
    embedded: QuantisedEmbeddings | None

    def __len__(self) -> int:
        return len(self.dead)

    @classmethod
    def join(cls, parts: Sequence["ScoredWindows"]) -> "ScoredWindows":
        embedded = joined([part.embedded for part in parts if part.embedded]) if parts[0].embedded else None
        scores = np.concatenate([part.scores for part in parts])
        return cls(scores, np.concatenate([part.dead for part in parts]), embedded)

    def split(self, first: int, windows: int) -> tuple["ScoredWindows", "ScoredWindows"]:
        """Split the results in two after `windows` windows. `first` is the number of the first window."""
        index = np.searchsorted(self.scores["window"], first + windows)
        head = ScoredWindows(self.scores[:index], self.dead[:windows], self.embedded and self.embedded[:windows])
        return head, ScoredWindows(self.scores[index:], self.dead[windows:], self.embedded and self.embedded[windows:])


class Workers:
    """This computer's `threads`, as the scheduler uses them. Remote files are copied into `scratch` ahead of need."""

    def __init__(self, predictor: Predictor, threads: int, scratch: Path | None = None) -> None:
        self.predictor = predictor
        self.threads = threads
        self.ahead = FETCHED_AHEAD if scratch else 0  # how many files may be identified beyond the tasks in hand
        self._scratch = scratch
        self._numbers = count()

    def slots(self) -> int:
        """Return how many tasks to keep in hand."""
        return 2 * self.threads

    def identify(self, file: FileEntry) -> Identified:
        """Return the file with its origin, its content digest (empty if its recording is known), and its probe."""
        if self._scratch and isinstance(file.path, RemotePath) and file.stamp.size <= MAX_COPY_BYTES:
            file.path.download(self._scratch / str(next(self._numbers)))
        return with_origin(file), "" if file.recording else hash_file(file.path), read_probe(file.path)

    def release(self, file: FileEntry) -> None:
        if isinstance(file.path, RemotePath):
            file.path.discard_copy()

    def stop(self) -> None:
        """Make the tasks in hand end soon, as the scan has failed or was interrupted. Local ones are short anyway."""

    def new_decoding(self, job: Job) -> Decoding:
        return Decoding(Decoder(job.path, self.predictor.rate_hz))

    def read(self, job: Job, decoding: Decoding) -> Iterator[Sized]:
        """Yield batches of windows for `score`. They end early after an error, which `decoding` keeps."""
        rate_hz = self.predictor.rate_hz
        length = round(self.predictor.window_s * rate_hz)
        start = next(islice(regular_starts(job.step_s, rate_hz), job.first, None))
        starts = islice(regular_starts(job.step_s, rate_hz), job.first, None)
        decoding.decoder = decoder = Decoder(job.path, rate_hz, channel=job.channel, start=max(start - length, 0))
        try:
            for start_s, waveforms in batches(
                windows(decoder, starts, length, rate_hz, move_last=job.move_last), rate_hz
            ):
                decoding.last_start_s = float(start_s[-1])
                yield waveforms
        except UnreadableAudio as error:
            decoding.failure = str(error)
            decoding.retry = isinstance(error, ReadFailure)
        except Exception as error:  # one file, however odd, must not end a scan of days
            decoding.failure = f"it could not be read ({first_line(error)})"
            decoding.retry = True

    def score(self, job: Job, first: int, batch: Sized) -> ScoredWindows:
        """Run the model on a batch from `read` that starts at window `first`. Dead windows score 0."""
        waveforms = np.asarray(batch)
        dead = dead_windows(waveforms, self.predictor.rate_hz)
        probabilities = np.zeros((len(dead), 1), np.float32)
        embeddings = np.zeros((len(dead), 0), np.float32)
        if not dead.all():
            prediction = predict(self.predictor, waveforms)
            probabilities = np.where(dead[:, None], 0, prediction.probabilities)
            embeddings = np.where(dead[:, None], 0, prediction.embeddings)
        embedded = QuantisedEmbeddings.of(embeddings) if job.embeddings else None
        return ScoredWindows(sparse(probabilities, first, job.floor), dead, embedded)
