"""Find users' audio files and decode them, packet by packet, to mono at one rate."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr

from ..common.file_search import find_files

AUDIO_SUFFIXES = (
    ".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mpga", ".m4a", ".mp4", ".aac", ".aif", ".aiff", ".w64",
    ".wma", ".webm", ".caf", ".amr",
)  # fmt: skip
MAX_RATE_HZ = 768_000
BLOCK_S = 5
SHORTEST_TAIL_S = 0.5  # less than this after the last whole window is codec padding more often than a bird
WAV_SLACK_BYTES = 4096  # recorders miscount their own header, and taggers append to a file
WAV_PACKET_BYTES = 1 << 16
MP3_DELAY = 1105  # in samples, of LAME and the decoder together
MP3_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0.{113}(?:LAME|Lav[fc])", re.DOTALL)
OGG_PAGE_BYTES = 1 << 16  # at most
# av 18 fails on tags that are not UTF-8 unless told otherwise; av 19 refuses the argument.
OPEN_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


class UnreadableAudio(Exception):
    """A file with no usable sound. The message is the cause, in plain words."""


def find_audio(folder: Path) -> list[Path]:
    return find_files(folder, AUDIO_SUFFIXES)


def stem_of(name: str) -> str:
    """A file name without folders and without an audio extension. Other dots stay."""
    name = name.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(AUDIO_SUFFIXES) else name


def to_mono(channels: np.ndarray) -> np.ndarray:
    """(channels, samples) to (samples,): the mean, or the loudest channel if others are dead or inverted."""
    if len(channels) == 1 or channels.size == 0:
        return channels[0]
    mean = channels.mean(axis=0)
    powers = channels.var(axis=1)
    return mean if mean.var() >= 0.3 * powers.max() else channels[powers.argmax()]


def uncounted_wav_bytes(path: Path) -> int:
    """How many more bytes a WAV holds than its header says: negative if it was cut, 0 if they agree."""
    with path.open("rb") as file:
        head = file.read(12)
    stated = int.from_bytes(head[4:8], "little")
    if (head[:4], head[8:]) != (b"RIFF", b"WAVE") or stated == 0xFFFFFFFF:  # all ones: written to a pipe
        return 0
    difference = path.stat().st_size - 8 - stated
    return difference if abs(difference) > WAV_SLACK_BYTES else 0


def stated_seconds(path: Path) -> float:
    """The length that a file claims, for estimates only. 0 if it claims none or cannot be opened."""
    try:
        with _opened(path) as container:
            return max(container.duration or 0, 0) / av.time_base
    except UnreadableAudio:
        return 0.0


class Decoder:
    """Iterate to get a file's sound as float32 blocks. Afterwards `problem` says what was wrong, if anything."""

    def __init__(self, path: Path, rate_hz: int) -> None:
        self.path = path
        self.rate_hz = rate_hz
        self.problem = ""
        self.samples = 0
        self.lowest_rate_hz = MAX_RATE_HZ  # of the file itself
        self.stated_s = 0.0
        self.comment = ""
        self.format = ""

    @property
    def seconds(self) -> float:
        return self.samples / self.rate_hz

    def __iter__(self) -> Iterator[np.ndarray]:
        with _opened(self.path) as container:
            if not container.streams.audio:
                raise UnreadableAudio("it has no sound track")
            self.stated_s = max(container.duration or 0, 0) / av.time_base
            track = container.streams.audio[0]
            if container.streams.video and track.duration and track.time_base:  # the picture may outlast the sound
                self.stated_s = float(track.duration * track.time_base)
            self.format = container.format.name.partition(",")[0]
            tags = track.metadata | container.metadata
            self.comment = " ".join(text for name, text in tags.items() if name.lower() in ("comment", "description"))
            for block in self._resampled(_mono_blocks(self._frames(container))):
                self.samples += len(block)
                yield block
            if not self.samples:
                raise UnreadableAudio("it holds no samples")
            self._compare_with_header(container)

    def _frames(self, container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
        failed = False
        is_mp3 = self.format == "mp3"
        # FFmpeg removes an mp3 encoder's delay only where a header at the very start states it.
        delay = MP3_DELAY if is_mp3 and not container.streams.audio[0].start_time else 0
        try:
            for packet in container.demux(container.streams.audio[0]):
                if is_mp3 and MP3_HEADER.search(bytes(packet)):  # of a second file, joined to the first
                    delay = MP3_DELAY
                    continue
                try:
                    for frame in packet.decode():
                        if delay < frame.samples:
                            yield _without_first(frame, delay) if delay else frame
                        delay = max(delay - frame.samples, 0)
                except av.FFmpegError:
                    # One bad packet is what a tag between or after mp3 frames looks like.
                    self.problem = "damaged parts were skipped" if failed else self.problem
                    failed = True
        except av.FFmpegError:
            self.problem = "it is damaged, and was read up to the damage"

    def _resampled(self, blocks: Iterable[tuple[np.ndarray, int]]) -> Iterator[np.ndarray]:
        stream = None
        stream_rate_hz = 0
        offset = 0
        nothing = np.zeros(0, np.float32)
        for block, rate_hz in blocks:
            if rate_hz != stream_rate_hz:  # joined files can change rate midway
                if stream:
                    yield stream.resample_chunk(nothing, last=True)
                if not 1_000 <= rate_hz <= MAX_RATE_HZ:
                    raise UnreadableAudio(f"its rate of {rate_hz:,} Hz is outside 1,000 to {MAX_RATE_HZ:,} Hz")
                stream = soxr.ResampleStream(rate_hz, self.rate_hz, 1) if rate_hz != self.rate_hz else None
                stream_rate_hz = rate_hz
                self.lowest_rate_hz = min(rate_hz, self.lowest_rate_hz)
                # An offset would turn into a click where the file starts and ends.
                offset = block.mean() if abs(block.mean()) > block.std() else 0
            block = block - offset if offset else block
            yield stream.resample_chunk(block) if stream else block
        if stream:
            yield stream.resample_chunk(nothing, last=True)

    def _compare_with_header(self, container: av.container.InputContainer) -> None:
        uncounted = uncounted_wav_bytes(self.path)
        stated_s = self.stated_s
        if uncounted > 0:
            self.problem = "its header says less than the file holds; all of it was read"
        elif uncounted < 0:
            self.problem = f"it was cut short: {self.seconds:.1f} s are there, and its header says more"
        elif container.format.name == "ogg" and _ogg_is_cut(self.path):
            self.problem = f"it was cut short: {self.seconds:.1f} s are there, and its end is missing"
        elif stated_s > self.seconds * 1.02 + 0.5 and not _length_is_a_guess(self.path, container):
            self.problem = f"it was cut short: {self.seconds:.1f} s are there, and it says {stated_s:.1f} s"


def windows(
    blocks: Iterable[np.ndarray], starts: Iterable[int], length: int, rate_hz: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Cut a stream into windows of `length` samples at rising `starts`, zero-padded past its end."""
    source = iter(blocks)
    held = np.zeros(0, np.float32)
    held_from = 0
    for start in starts:
        while held_from + len(held) < start + length and (block := next(source, None)) is not None:
            done = min(start - held_from, len(held))
            held = np.concatenate([held[done:], block])
            held_from = held_from + done
        window = held[start - held_from : start - held_from + length]
        if start and len(window) < min(length, SHORTEST_TAIL_S * rate_hz):
            return
        yield start, padded(window, length)


def regular_starts(period_s: float, rate_hz: int, offsets_s: Iterable[float] = (0,)) -> Iterator[int]:
    """Without end, the samples at each offset into each period."""
    offsets_s = tuple(offsets_s)
    return (round((period * period_s + offset_s) * rate_hz) for period in count() for offset_s in offsets_s)


def padded(samples: np.ndarray, length: int) -> np.ndarray:
    return samples if len(samples) == length else np.pad(samples, (0, length - len(samples)))


@contextmanager
def _opened(path: Path) -> Iterator[av.container.InputContainer]:
    try:
        if not path.stat().st_size:
            raise UnreadableAudio("the file is empty")
        # Only real audio containers: a playlist renamed to .mp3 would make FFmpeg open other files.
        options = {"format_whitelist": "wav,w64,flac,ogg,mp3,mov,aac,aiff,asf,matroska,caf,amr,avi,mpegts,mpeg,flv"}
        # Left alone, FFmpeg searches 32 packets for a surround stream in disguise.
        options |= {"max_size": str(WAV_PACKET_BYTES), "max_probe_packets": "1"}
        if uncounted_wav_bytes(path) > 0:
            options["ignore_length"] = "1"
        container = av.open(str(path.absolute()), container_options=options, **OPEN_OPTIONS)
    except av.FFmpegError:
        raise UnreadableAudio("it is not audio, or too damaged to open") from None
    except OSError as error:
        raise UnreadableAudio(f"it cannot be opened ({error.strerror})") from None
    with container:
        yield container


def _mono_blocks(frames: Iterable[av.AudioFrame]) -> Iterator[tuple[np.ndarray, int]]:
    """Gather frames into blocks long enough to judge their channels, each with its rate."""
    held = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # the queue would refuse a gap
        try:
            held.write(frame)
        except ValueError:  # another rate, layout or sample format
            if rest := held.read():
                yield _mono(rest)
            held = av.AudioFifo()
            held.write(frame)
        if held.samples >= BLOCK_S * frame.sample_rate and (block := held.read()):
            yield _mono(block)
    if rest := held.read():
        yield _mono(rest)


def _without_first(frame: av.AudioFrame, samples: int) -> av.AudioFrame:
    frame.pts = None
    (queue := av.AudioFifo()).write(frame)
    queue.read(samples)
    return queue.read() or frame


def _mono(frame: av.AudioFrame) -> tuple[np.ndarray, int]:
    samples = frame.to_ndarray()
    channels = samples if frame.format.is_planar else samples.reshape(-1, frame.layout.nb_channels).T
    return to_mono(_as_floats(channels)), frame.sample_rate


def _as_floats(samples: np.ndarray) -> np.ndarray:
    floats = samples.astype(np.float32, order="C")
    if samples.dtype.kind == "f":
        return floats if np.isfinite(floats).all() else np.nan_to_num(floats, copy=False, posinf=0, neginf=0)
    floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats - 1 if samples.dtype.kind == "u" else floats


def _ogg_is_cut(path: Path) -> bool:
    """Ogg states no length. A whole file ends with a whole page, and a recorder marks that as the last."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - OGG_PAGE_BYTES, 0))
        _, found, page = file.read().rpartition(b"OggS\0")
    if not found or len(page) < 22:
        return True
    segments = page[21]
    return not page[0] & 4 or len(page) < 22 + segments + sum(page[22 : 22 + segments])


def _length_is_a_guess(path: Path, container: av.container.InputContainer) -> bool:
    """Bare streams state no length, and FFmpeg estimates one from the first frames' bit rate."""
    if container.format.name != "mp3":
        return container.format.name in ("aac", "avi", "mpegts", "mpeg", "flv")
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return b"Xing" not in head and b"Info" not in head
