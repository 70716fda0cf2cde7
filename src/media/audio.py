"""Find users' audio files and decode them, block by block, to mono at one rate."""

import re
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, count, dropwhile
from math import ceil, gcd
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import soxr

from ..common.file_search import find_files
from ..errors import plural
from .audio_file import (
    GAP_SAMPLES,
    WAV_PACKET_BYTES,
    Layout,
    Pcm,
    ReadFailure,
    UnreadableAudio,
    bridged,
    is_triggered,
    length_is_a_guess,
    ogg_is_cut,
    open_container,
    open_file,
    read_layout,
    refuse_proprietary,
)

AUDIO_SUFFIXES = (
    ".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mpga", ".m4a", ".mp4", ".aac", ".aif", ".aiff", ".w64",
    ".wma", ".webm", ".caf", ".amr", ".wave", ".bwf", ".rf64", ".aifc", ".au", ".snd", ".wv", ".ape", ".tta", ".mp2",
    ".ac3", ".spx", ".weba", ".mka", ".m4b", ".3gp", ".3gpp", ".3ga", ".asf",
    # The sound of videos:
    ".mov", ".m4v", ".mkv", ".avi", ".wmv", ".mpg", ".mpeg", ".mts", ".m2ts", ".flv",
    # Wildlife Acoustics' own, which are listed only to say how to convert them:
    ".w4v", ".wac",
)  # fmt: skip
MAX_RATE_HZ = 768_000
BLOCK_S = 5
SHORTEST_TAIL_S = 0.5  # less than this after the last whole window is codec padding more often than a bird
RUN_UP_S = 1  # that the resampler needs after a seek, to give what it would have given
MP3_DELAY = 1105  # in samples, of LAME and the decoder together
MP3_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0.{113}(?:LAME|Lav[fc])", re.DOTALL)
RawSamples = tuple[np.ndarray, int, int]  # (channels, samples), their rate, and how many the file holds before them

USUAL_PEAK = 100  # float recorders pass full scale, but not by 40 dB
MAX_SAMPLE = 1e10  # some programs write floats on the scale of 32-bit integers
MAX_PEAK_OVER_MEDIAN = 1e5
MIN_POWER_OF_MEAN = 0.3  # of the loudest channel's. Unrelated channels of one level give 0.5, a dead one 0.25
MIN_TREBLE_OF_MEAN = 0.05  # of the dullest channel's
DEAD_TREBLE = 1e-3  # of the loudest channel's
TREBLE_STRIDE = 31
MIN_CALL_CONTRAST = 7  # noise reaches about 4
FRAME_S = 1 / 64
FRAMES_PER_CELL = 4
BAND_HZ = 320  # the first band holds hum and most of the wind
FIRST_SONG_BAND = 3
TOP_HZ = 12_000


def find_audio(folder: Path) -> list[Path]:
    return find_files(folder, AUDIO_SUFFIXES)


def stem_of(name: str) -> str:
    """A file name without folders and without an audio extension. Other dots stay."""
    name = name.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(AUDIO_SUFFIXES) else name


class Decoder:
    """Iterate to get a file's sound as float32 blocks. Afterwards `problem` says what was wrong, if anything.

    `channel` counts from 1. The blocks begin at sample `start` of what an unbroken pass gives, while `samples` and
    `seconds` count from the file's beginning.
    """

    def __init__(self, path: Path, rate_hz: int, *, channel: int | None = None, start: int = 0) -> None:
        self.path = path
        self.rate_hz = rate_hz
        self.channel = channel
        self.start = start
        self.samples = 0
        self.lowest_rate_hz = MAX_RATE_HZ  # of the file itself
        self.stated_s = 0.0
        self.format = ""
        self._damage = ""
        self._wild_samples = 0

    @property
    def seconds(self) -> float:
        return self.samples / self.rate_hz

    @property
    def problem(self) -> str:
        wild = f"samples that are NaN, infinite or far too large ({self._wild_samples:,}) were read as silence"
        return "; ".join(filter(None, [self._damage, wild if self._wild_samples else ""]))

    def __iter__(self) -> Iterator[np.ndarray]:
        with open_file(self.path) as file:
            layout = read_layout(file)
            refuse_proprietary(file, layout)
            blocks = self._read_pcm(file, layout, layout.pcm) if layout and layout.pcm else self._read_coded(file)
            try:
                for block in self._resampled(blocks):
                    early = max(self.start - self.samples, 0)
                    self.samples += len(block)
                    if early < len(block):
                        yield block[early:]
            finally:
                blocks.close()  # FFmpeg lets go of the file before it is closed
            if not self.samples:
                raise UnreadableAudio("it holds no samples")
            self._damage = self._against_header(file, layout) or self._damage

    def _first_needed(self, block_samples: int, rate_hz: int) -> int:
        """Where to seek to. Channels are judged block by block, so it is where a block begins in any pass."""
        return int(max(self.start / self.rate_hz - RUN_UP_S, 0) * rate_hz) // block_samples * block_samples

    def _read_pcm(self, file: BinaryIO, layout: Layout, pcm: Pcm) -> Generator[RawSamples, None, None]:
        _check_rate(pcm.rate_hz)
        total = layout.size // pcm.frame_bytes
        self.stated_s = total / pcm.rate_hz
        self.format = "aiff" if b"COMM" in layout.metadata else "wav"
        packet = WAV_PACKET_BYTES // pcm.frame_bytes
        length = ceil(BLOCK_S * pcm.rate_hz / packet) * packet
        margin = 2 * GAP_SAMPLES if is_triggered(self.path, layout) else 0
        needed = min(self._first_needed(length, pcm.rate_hz), (total - 1) // length * length)
        # The first block is always read, as it sets the offset that is taken from all.
        for first in (0, *range(max(needed, length), total, length)) if total else ():
            before = min(margin, first)
            size = (min(first + length + margin, total) - first + before) * pcm.frame_bytes
            file.seek(layout.start + (first - before) * pcm.frame_bytes)
            raw = file.read(size)
            if len(raw) < size:
                raise ReadFailure("it shrank while it was read")
            samples = _pcm_samples(raw, pcm)
            if margin:
                samples = bridged(samples)[before : before + length]
            yield samples.reshape(-1, pcm.channels).T, pcm.rate_hz, first

    def _read_coded(self, file: BinaryIO) -> Generator[RawSamples, None, None]:
        with open_container(file) as container:
            if not container.streams.audio:
                raise UnreadableAudio("it has no sound track")
            self.stated_s = max(container.duration or 0, 0) / av.time_base
            track = container.streams.audio[0]
            if container.streams.video and track.duration and track.time_base:  # the video may outlast the audio
                self.stated_s = float(track.duration * track.time_base)
            self.format = container.format.name.partition(",")[0]
            blocks = _gathered(self._frames(container), 0)
            if (opening := next(blocks, None)) is None:
                return
            yield opening
            length = opening[0].shape[1]
            needed = self._first_needed(length, opening[1])
            if self.format == "flac" and needed > length and (rest := self._flac_from(needed)):
                blocks = rest
            yield from blocks

    def _flac_from(self, first: int) -> Iterator[RawSamples] | None:
        """None unless a frame begins at that very sample, as it does where all frames have one size."""
        blocks = self._seek_flac(first)
        opening = next(blocks, None)
        return None if opening is None else chain([opening], blocks)

    def _seek_flac(self, first: int) -> Iterator[RawSamples]:
        with open_file(self.path) as file, open_container(file) as container:
            try:
                container.seek(first, stream=container.streams.audio[0])
            except av.FFmpegError:
                return
            frames = dropwhile(lambda frame: frame.pts is not None and frame.pts < first, self._frames(container))
            if (frame := next(frames, None)) and frame.pts == first:
                yield from _gathered(chain([frame], frames), first)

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
                    self._damage = "damaged parts were skipped" if failed else self._damage
                    failed = True
        except av.FFmpegError:
            self._damage = "it is damaged, and was read up to the damage"

    def _mono(self, channels: np.ndarray, rate_hz: int) -> np.ndarray:
        floats = as_floats(channels if self.channel is None else one_channel(channels, self.channel))
        if channels.dtype.kind == "f":
            self._wild_samples += silence_wild_samples(floats)
        return to_mono(floats, rate_hz)

    def _resampled(self, blocks: Iterable[RawSamples]) -> Iterator[np.ndarray]:
        stream = None
        stream_rate_hz = 0
        offset = 0
        expected = 0
        nothing = np.zeros(0, np.float32)
        for channels, rate_hz, first in blocks:
            block = self._mono(channels, rate_hz)
            if rate_hz != stream_rate_hz:  # joined files can change rate midway
                if stream:
                    yield stream.resample_chunk(nothing, last=True)
                _check_rate(rate_hz)
                stream = soxr.ResampleStream(rate_hz, self.rate_hz, 1) if rate_hz != self.rate_hz else None
                stream_rate_hz = rate_hz
                self.lowest_rate_hz = min(rate_hz, self.lowest_rate_hz)
                # An offset would turn into a click where the file starts and ends.
                offset = block.mean() if abs(block.mean()) > block.std() else 0
            block = block - offset if offset else block
            if first != expected:  # after a seek, begin again on a sample that both rates share
                lead = first % (rate_hz // gcd(rate_hz, self.rate_hz))
                block = np.pad(block, (lead, 0))
                self.samples = (first - lead) * self.rate_hz // rate_hz
                if stream:
                    stream.clear()
            expected = first + channels.shape[1]
            yield stream.resample_chunk(block) if stream else block
        if stream:
            yield stream.resample_chunk(nothing, last=True)

    def _against_header(self, file: BinaryIO, layout: Layout | None) -> str:
        cut = f"it was cut short: {self.seconds:.1f} s are there, and"
        uncounted = layout.uncounted if layout else 0
        if uncounted > 0 and self.format != "wav" and layout and not layout.pcm:
            return "its header says less than the file holds, and the rest could not be read"
        if uncounted > 0 or (self.format == "flac" and 0 < self.stated_s < self.seconds - 0.5):
            return "its header says less than the file holds; all of it was read"
        if uncounted < 0:
            return f"{cut} its header says more"
        if self.format == "ogg" and ogg_is_cut(file):
            return f"{cut} its end is missing"
        if self.stated_s > self.seconds * 1.02 + 0.5 and not length_is_a_guess(file, self.format):
            return f"{cut} it says {self.stated_s:.1f} s"
        return ""


def windows(
    blocks: Iterable[np.ndarray], starts: Iterable[int], length: int, rate_hz: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Cut a stream into windows of `length` samples at rising `starts`, zero-padded past its end."""
    source = iter(blocks)
    held = np.zeros(0, np.float32)
    held_from = blocks.start if isinstance(blocks, Decoder) else 0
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


def _check_rate(rate_hz: int) -> None:
    if not 1_000 <= rate_hz <= MAX_RATE_HZ:
        raise UnreadableAudio(f"its rate of {rate_hz:,} Hz is outside 1,000 to {MAX_RATE_HZ:,} Hz")


def _pcm_samples(raw: bytes, pcm: Pcm) -> np.ndarray:
    if pcm.sample_bytes != 3:
        return np.frombuffer(raw, f"{pcm.encoding}{pcm.sample_bytes}")
    # numpy has no 24-bit type: read four bytes at every third, and clear the lowest, which is a neighbour's.
    widened = b"\0" + raw if pcm.encoding == "<i" else raw + b"\0"
    return np.ndarray(len(raw) // 3, f"{pcm.encoding}4", widened, strides=(3,)) & -256


def _gathered(frames: Iterable[av.AudioFrame], first: int) -> Iterator[RawSamples]:
    for frame in _joined(frames):
        samples = frame.to_ndarray()
        channels = samples if frame.format.is_planar else samples.reshape(-1, frame.layout.nb_channels).T
        yield channels, frame.sample_rate, first
        first += frame.samples


def _joined(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Frames long enough to judge their channels."""
    held = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # the queue would refuse a gap
        try:
            held.write(frame)
        except ValueError:  # another rate, layout or sample format
            if rest := held.read():
                yield rest
            held = av.AudioFifo()
            held.write(frame)
        if held.samples >= BLOCK_S * frame.sample_rate and (block := held.read()):
            yield block
    if rest := held.read():
        yield rest


def _without_first(frame: av.AudioFrame, samples: int) -> av.AudioFrame:
    frame.pts = None
    (queue := av.AudioFifo()).write(frame)
    queue.read(samples)
    return queue.read() or frame


def as_floats(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            return samples.astype(np.float32, order="C")
    floats = samples.astype(np.float32, order="C")
    floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats - 1 if samples.dtype.kind == "u" else floats


def silence_wild_samples(floats: np.ndarray) -> int:
    """Set to 0 what is no sound: NaN, infinity, and numbers that would drown their window. Returns how many."""
    if floats.min(initial=0) >= -USUAL_PEAK and floats.max(initial=0) <= USUAL_PEAK:
        return 0
    sizes = np.abs(floats)
    possible = sizes[(sizes > 0) & (sizes <= MAX_SAMPLE)]
    typical = float(np.median(possible)) if len(possible) else 0.0
    wild = ~(sizes <= np.clip(MAX_PEAK_OVER_MEDIAN * typical, USUAL_PEAK, MAX_SAMPLE))
    floats[wild] = 0
    return int(wild.sum())


def one_channel(channels: np.ndarray, channel: int) -> np.ndarray:
    """(channels, samples) to (1, samples). `channel` counts from 1."""
    if not 1 <= channel <= len(channels):
        has = plural(len(channels), "channel")
        raise UnreadableAudio(f"it has {has}, so there is no channel {channel}")
    return channels[channel - 1 : channel]


def to_mono(channels: np.ndarray, rate_hz: int = 32_000) -> np.ndarray:
    """(channels, samples) to (samples,): the mean or, where the channels are unlike, the one with the birds."""
    if len(channels) == 1 or channels.shape[1] < 2:
        return channels[0]
    mean = channels.sum(axis=0)
    mean /= len(channels)
    powers = np.array([_power(channel) for channel in channels])
    steps = channels[:, 1::TREBLE_STRIDE] - channels[:, :-1:TREBLE_STRIDE]  # hum and wind hardly show in these
    trebles = steps.var(axis=1)
    # One microphone may be wired the other way round, under a hum that both share.
    cancels = steps.mean(axis=0).var() < MIN_TREBLE_OF_MEAN * trebles.min()
    if _power(mean) >= MIN_POWER_OF_MEAN * powers.max() and not cancels:
        return mean
    loudest = int(channels.var(axis=1).argmax())  # to the last digit, as an inverted pair is nearly a tie
    hisses = trebles[loudest] > powers[loudest]
    if not hisses and np.delete(trebles, loudest).max() <= DEAD_TREBLE * trebles[loudest]:
        return channels[loudest]
    return channels[_with_the_birds(channels, loudest, rate_hz)]


def _power(samples: np.ndarray) -> float:
    """The variance, without a copy of the samples unless an offset would swallow its digits."""
    square = float(np.einsum("i,i", samples, samples)) / len(samples)
    offset = float(np.einsum("i->", samples)) / len(samples)
    return square - offset**2 if offset**2 < square / 2 else float(samples.var())


def _with_the_birds(channels: np.ndarray, loudest: int, rate_hz: int) -> int:
    """The loudest, unless another has clearly more calls, or more sound above the rumble and no fewer calls."""
    frame = round(FRAME_S * rate_hz)
    if channels.shape[1] < 4 * FRAMES_PER_CELL * frame or rate_hz < 8_000:
        return loudest
    powers = np.stack([_band_powers(channel, frame, rate_hz) for channel in channels])
    calls = np.array([_call_contrast(each[:, FIRST_SONG_BAND:]) for each in powers])
    has_calls = calls[loudest] > MIN_CALL_CONTRAST
    if calls.max() > max(MIN_CALL_CONTRAST, (4 if has_calls else 1.5) * calls[loudest]):
        return int(calls.argmax())
    above_rumble = powers[:, :, 1 if has_calls else FIRST_SONG_BAND :].sum(axis=(1, 2))
    fuller = (above_rumble > 2 * above_rumble[loudest]) & (2 * calls > calls[loudest])
    return int(np.where(fuller, above_rumble, 0).argmax()) if fuller.any() else loudest


def _band_powers(samples: np.ndarray, frame: int, rate_hz: int) -> np.ndarray:
    """(cells of time, bands). From every other frame and, at high rates, every other sample: it runs on each block."""
    cells = len(samples) // (frame * FRAMES_PER_CELL)
    step = 2 if rate_hz >= 44_100 else 1
    frames = samples[: cells * FRAMES_PER_CELL * frame].reshape(cells, FRAMES_PER_CELL, frame)[:, ::2, ::step]
    spectra = np.fft.rfft(frames * np.hanning(frames.shape[2]))
    bins = round(BAND_HZ * FRAME_S)
    bands = min(TOP_HZ, rate_hz // step // 2) // BAND_HZ
    parts = spectra.view(np.float64)[:, :, : 2 * bands * bins].reshape(cells, -1, bands, 2 * bins)
    return np.einsum("cfbp,cfbp->cb", parts, parts)


def _call_contrast(powers: np.ndarray) -> float:
    """How far the strongest brief and narrow sound stands out. Hum is not brief; gusts and crackle are not narrow."""
    powers = powers + 1e-7 * powers.max() + 1e-30
    over_usual = powers / np.median(powers, axis=0)
    return float((over_usual / np.maximum(np.median(over_usual, axis=1, keepdims=True), 1)).max())
