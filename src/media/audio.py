"""Find audio files, decode them block by block to mono at one sample rate, and cut the stream into windows."""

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
    # Videos, for their sound track:
    ".mov", ".m4v", ".mkv", ".avi", ".wmv", ".mpg", ".mpeg", ".mts", ".m2ts", ".flv",
    # Wildlife Acoustics' formats, listed only so that the user is told how to convert them:
    ".w4v", ".wac",
)  # fmt: skip
MAX_RATE_HZ = 768_000
BLOCK_S = 5
SHORTEST_TAIL_S = 0.5  # a shorter tail after the last whole window is more often codec padding than a bird
MIN_MOVE_S = 0.1  # a window that lacks less than this is padded, so that its start stays a round number
WARM_UP_S = 1  # the audio that the resampler needs after a seek to give the same output as in a full pass
MP3_DELAY = 1105  # in samples, of LAME and the decoder together
MP3_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0.{113}(?:LAME|Lav[fc])", re.DOTALL)
RawSamples = tuple[np.ndarray, int, int]  # (channels, samples), their rate, and the first one's index in the file

USUAL_PEAK = 100  # float recordings can exceed full scale, but not by 40 dB
MAX_SAMPLE = 1e10  # some programs write floats on the scale of 32-bit integers
MAX_PEAK_OVER_MEDIAN = 1e5
MIN_POWER_OF_MEAN = 0.3  # over the loudest channel's power. Unrelated equal channels give 0.5, and a dead one 0.25
MIN_TREBLE_OF_MEAN = 0.05  # as a share of the treble of the dullest channel
DEAD_TREBLE = 1e-3  # as a share of the treble of the loudest channel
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
    """Return a file name without its folders and its audio extension. Other dots in the name are kept."""
    name = name.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(AUDIO_SUFFIXES) else name


class Decoder:
    """An iterable over a file's audio as mono float32 blocks. After iteration, `problem` describes any damage.

    `channel` counts from 1. The blocks begin at sample `start` of the whole resampled audio, while `samples` and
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
            blocks = self._read_pcm(file, layout, layout.pcm) if layout and layout.pcm else self._read_with_ffmpeg(file)
            try:
                for block in self._resampled(blocks):
                    skip = max(self.start - self.samples, 0)
                    self.samples += len(block)
                    if skip < len(block):
                        yield block[skip:]
            finally:
                blocks.close()  # FFmpeg must release the file before it is closed
            if not self.samples:
                raise UnreadableAudio("it holds no samples")
            self._damage = self._length_mismatch(file, layout) or self._damage

    def _first_needed(self, block_samples: int, rate_hz: int) -> int:
        """Return the sample to seek to. It starts a block, so that channels are chosen just as in a full pass."""
        return int(max(self.start / self.rate_hz - WARM_UP_S, 0) * rate_hz) // block_samples * block_samples

    def _read_pcm(self, file: BinaryIO, layout: Layout, pcm: Pcm) -> Generator[RawSamples, None, None]:
        """Yield blocks of raw samples from an uncompressed WAV or AIFF file, without FFmpeg."""
        _check_rate(pcm.rate_hz)
        total = layout.size // pcm.frame_bytes
        self.stated_s = total / pcm.rate_hz
        self.format = "aiff" if b"COMM" in layout.metadata else "wav"
        packet = WAV_PACKET_BYTES // pcm.frame_bytes
        length = ceil(BLOCK_S * pcm.rate_hz / packet) * packet
        margin = 2 * GAP_SAMPLES if is_triggered(self.path, layout) else 0
        needed = min(self._first_needed(length, pcm.rate_hz), (total - 1) // length * length)
        # The first block is always read, as it sets the DC offset that is subtracted from every block.
        for first in (0, *range(max(needed, length), total, length)) if total else ():
            before = min(margin, first)
            size = (min(first + length + margin, total) - first + before) * pcm.frame_bytes
            file.seek(layout.start + (first - before) * pcm.frame_bytes)
            raw = file.read(size)
            if len(raw) < size:
                raise ReadFailure("it shrank while it was read")
            samples = _parse_pcm_samples(raw, pcm)
            if margin:
                samples = bridged(samples)[before : before + length]
            yield samples.reshape(-1, pcm.channels).T, pcm.rate_hz, first

    def _read_with_ffmpeg(self, file: BinaryIO) -> Generator[RawSamples, None, None]:
        with open_container(file) as container:
            if not container.streams.audio:
                raise UnreadableAudio("it has no sound track")
            self.stated_s = max(container.duration or 0, 0) / av.time_base
            track = container.streams.audio[0]
            if container.streams.video and track.duration and track.time_base:  # the video may outlast the audio
                self.stated_s = float(track.duration * track.time_base)
            self.format = container.format.name.partition(",")[0]
            blocks = _frames_to_blocks(self._frames(container), 0)
            if (first_block := next(blocks, None)) is None:
                return
            yield first_block
            length = first_block[0].shape[1]
            needed = self._first_needed(length, first_block[1])
            if self.format == "flac" and needed > length and (rest := self._flac_from(needed)):
                blocks = rest
            yield from blocks

    def _flac_from(self, first: int) -> Iterator[RawSamples] | None:
        """Return a FLAC's blocks from sample `first`, or None if no frame starts there, as when frame sizes vary."""
        blocks = self._seek_flac(first)
        first_block = next(blocks, None)
        return None if first_block is None else chain([first_block], blocks)

    def _seek_flac(self, first: int) -> Iterator[RawSamples]:
        with open_file(self.path) as file, open_container(file) as container:
            try:
                container.seek(first, stream=container.streams.audio[0])
            except av.FFmpegError:
                return
            frames = dropwhile(lambda frame: frame.pts is not None and frame.pts < first, self._frames(container))
            if (frame := next(frames, None)) and frame.pts == first:
                yield from _frames_to_blocks(chain([frame], frames), first)

    def _frames(self, container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
        """Decode the first audio track into frames, skipping damaged packets and the mp3 encoder's delay."""
        failed = False
        is_mp3 = self.format == "mp3"
        # FFmpeg removes an mp3 encoder's delay only where a header at the very start states it.
        delay = MP3_DELAY if is_mp3 and not container.streams.audio[0].start_time else 0
        try:
            for packet in container.demux(container.streams.audio[0]):
                if is_mp3 and MP3_HEADER.search(bytes(packet)):  # the header of a second file, appended to the first
                    delay = MP3_DELAY
                    continue
                try:
                    for frame in packet.decode():
                        if delay < frame.samples:
                            yield _drop_first_samples(frame, delay) if delay else frame
                        delay = max(delay - frame.samples, 0)
                except av.FFmpegError:
                    # One bad packet does not count as damage, since a tag between or after mp3 frames looks the same.
                    self._damage = "damaged parts were skipped" if failed else self._damage
                    failed = True
        except av.FFmpegError:
            self._damage = "it is damaged, and was read up to the damage"

    def _mono(self, channels: np.ndarray, rate_hz: int) -> np.ndarray:
        """Convert a raw block to mono floats, from the requested channel if any, and silence its invalid samples."""
        floats = as_floats(channels if self.channel is None else one_channel(channels, self.channel))
        if channels.dtype.kind == "f":
            self._wild_samples += zero_invalid_samples(floats)
        return to_mono(floats, rate_hz)

    def _resampled(self, blocks: Iterable[RawSamples]) -> Iterator[np.ndarray]:
        """Convert raw blocks to mono, remove a large DC offset, and resample them to `rate_hz`."""
        stream = None
        stream_rate_hz = 0
        offset = 0
        expected = 0
        empty = np.zeros(0, np.float32)
        for channels, rate_hz, first in blocks:
            block = self._mono(channels, rate_hz)
            if rate_hz != stream_rate_hz:  # joined files can change rate midway
                if stream:
                    yield stream.resample_chunk(empty, last=True)
                _check_rate(rate_hz)
                stream = soxr.ResampleStream(rate_hz, self.rate_hz, 1) if rate_hz != self.rate_hz else None
                stream_rate_hz = rate_hz
                self.lowest_rate_hz = min(rate_hz, self.lowest_rate_hz)
                # A DC offset would turn into a click where the file starts and ends.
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
            yield stream.resample_chunk(empty, last=True)

    def _length_mismatch(self, file: BinaryIO, layout: Layout | None) -> str:
        """Describe how the decoded length disagrees with the length that the file states, or return "" if it agrees."""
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
    blocks: Iterable[np.ndarray], starts: Iterable[int], length: int, rate_hz: int, *, move_last: bool = False
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (start, samples) for windows of `length` at ascending `starts` in a stream, zero-padded past its end.

    With `move_last`, the first window that passes the end is moved back to end there instead, and is the last.
    """
    source = iter(blocks)
    buffer = np.zeros(0, np.float32)
    buffer_start = blocks.start if isinstance(blocks, Decoder) else 0
    for start in starts:
        while buffer_start + len(buffer) < start + length and (block := next(source, None)) is not None:
            consumed = min(max(start - buffer_start - length * move_last, 0), len(buffer))
            buffer = np.concatenate([buffer[consumed:], block])
            buffer_start = buffer_start + consumed
        window = buffer[start - buffer_start : start - buffer_start + length]
        if start and len(window) < min(length, SHORTEST_TAIL_S * rate_hz):
            return
        if move_last and len(window) < length - MIN_MOVE_S * rate_hz and len(buffer) >= length:
            yield buffer_start + len(buffer) - length, buffer[-length:]
            return
        yield start, padded(window, length)


def regular_starts(period_s: float, rate_hz: int, offsets_s: Iterable[float] = (0,)) -> Iterator[int]:
    """Yield window starts endlessly, in samples: one at each of `offsets_s` in every period."""
    offsets_s = tuple(offsets_s)
    return (round((period * period_s + offset_s) * rate_hz) for period in count() for offset_s in offsets_s)


def padded(samples: np.ndarray, length: int) -> np.ndarray:
    """Pad the samples with zeros at the end, up to `length`."""
    return samples if len(samples) == length else np.pad(samples, (0, length - len(samples)))


def _check_rate(rate_hz: int) -> None:
    if not 1_000 <= rate_hz <= MAX_RATE_HZ:
        raise UnreadableAudio(f"its rate of {rate_hz:,} Hz is outside 1,000 to {MAX_RATE_HZ:,} Hz")


def _parse_pcm_samples(raw: bytes, pcm: Pcm) -> np.ndarray:
    if pcm.sample_bytes != 3:
        return np.frombuffer(raw, f"{pcm.encoding}{pcm.sample_bytes}")
    # numpy has no 24-bit type: read four bytes at every third, and clear the lowest, which belongs to a neighbour.
    widened = b"\0" + raw if pcm.encoding == "<i" else raw + b"\0"
    return np.ndarray(len(raw) // 3, f"{pcm.encoding}4", widened, strides=(3,)) & -256


def _frames_to_blocks(frames: Iterable[av.AudioFrame], first: int) -> Iterator[RawSamples]:
    """Join decoded frames into blocks of raw samples, numbering their samples from `first`."""
    for frame in _join_frames(frames):
        samples = frame.to_ndarray()
        channels = samples if frame.format.is_planar else samples.reshape(-1, frame.layout.nb_channels).T
        yield channels, frame.sample_rate, first
        first += frame.samples


def _join_frames(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Join short frames into frames of about `BLOCK_S`, which is long enough to compare their channels."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # the queue would refuse a gap
        try:
            queue.write(frame)
        except ValueError:  # another rate, layout or sample format
            if rest := queue.read():
                yield rest
            queue = av.AudioFifo()
            queue.write(frame)
        if queue.samples >= BLOCK_S * frame.sample_rate and (block := queue.read()):
            yield block
    if rest := queue.read():
        yield rest


def _drop_first_samples(frame: av.AudioFrame, samples: int) -> av.AudioFrame:
    frame.pts = None
    (queue := av.AudioFifo()).write(frame)
    queue.read(samples)
    return queue.read() or frame


def as_floats(samples: np.ndarray) -> np.ndarray:
    """Convert samples to float32, scaling integers to the range -1 to 1."""
    if samples.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            return samples.astype(np.float32, order="C")
    floats = samples.astype(np.float32, order="C")
    floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats - 1 if samples.dtype.kind == "u" else floats


def zero_invalid_samples(floats: np.ndarray) -> int:
    """Zero in place the samples that are NaN, infinite or so large that they drown their window. Return how many."""
    if floats.min(initial=0) >= -USUAL_PEAK and floats.max(initial=0) <= USUAL_PEAK:
        return 0
    magnitudes = np.abs(floats)
    plausible = magnitudes[(magnitudes > 0) & (magnitudes <= MAX_SAMPLE)]
    typical = float(np.median(plausible)) if len(plausible) else 0.0
    wild = ~(magnitudes <= np.clip(MAX_PEAK_OVER_MEDIAN * typical, USUAL_PEAK, MAX_SAMPLE))
    floats[wild] = 0
    return int(wild.sum())


def one_channel(channels: np.ndarray, channel: int) -> np.ndarray:
    """Select one channel, counting from 1: (channels, samples) to (1, samples)."""
    if not 1 <= channel <= len(channels):
        has = plural(len(channels), "channel")
        raise UnreadableAudio(f"it has {has}, so there is no channel {channel}")
    return channels[channel - 1 : channel]


def to_mono(channels: np.ndarray, rate_hz: int) -> np.ndarray:
    """Convert (channels, samples) to mono: the mean or, if averaging would lose signal, the channel with the birds."""
    if len(channels) == 1 or channels.shape[1] < 2:
        return channels[0]
    mean = channels.sum(axis=0)
    mean /= len(channels)
    powers = np.array([_power(channel) for channel in channels])
    steps = channels[:, 1::TREBLE_STRIDE] - channels[:, :-1:TREBLE_STRIDE]  # hum and wind hardly show in these
    trebles = steps.var(axis=1)
    # One microphone may have reversed polarity, which a hum on both channels would hide.
    cancels = steps.mean(axis=0).var() < MIN_TREBLE_OF_MEAN * trebles.min()
    if _power(mean) >= MIN_POWER_OF_MEAN * powers.max() and not cancels:
        return mean
    loudest = int(channels.var(axis=1).argmax())  # the exact variance, as an inverted pair is nearly a tie
    hisses = trebles[loudest] > powers[loudest]
    if not hisses and np.delete(trebles, loudest).max() <= DEAD_TREBLE * trebles[loudest]:
        return channels[loudest]
    return channels[_channel_with_birds(channels, loudest, rate_hz)]


def _power(samples: np.ndarray) -> float:
    """Return the variance, without copying the samples unless a large DC offset would cost precision."""
    square = float(np.einsum("i,i", samples, samples)) / len(samples)
    offset = float(np.einsum("i->", samples)) / len(samples)
    return square - offset**2 if offset**2 < square / 2 else float(samples.var())


def _channel_with_birds(channels: np.ndarray, loudest: int, rate_hz: int) -> int:
    """Pick the loudest channel, unless another has far clearer calls, or similar calls and more sound above rumble."""
    frame = round(FRAME_S * rate_hz)
    if channels.shape[1] < 4 * FRAMES_PER_CELL * frame or rate_hz < 8_000:
        return loudest
    powers = np.stack([_band_powers(channel, frame, rate_hz) for channel in channels])
    calls = np.array([_call_contrast(bands[:, FIRST_SONG_BAND:]) for bands in powers])
    has_calls = calls[loudest] > MIN_CALL_CONTRAST
    if calls.max() > max(MIN_CALL_CONTRAST, (4 if has_calls else 1.5) * calls[loudest]):
        return int(calls.argmax())
    above_rumble = powers[:, :, 1 if has_calls else FIRST_SONG_BAND :].sum(axis=(1, 2))
    fuller = (above_rumble > 2 * above_rumble[loudest]) & (2 * calls > calls[loudest])
    return int(np.where(fuller, above_rumble, 0).argmax()) if fuller.any() else loudest


def _band_powers(samples: np.ndarray, frame: int, rate_hz: int) -> np.ndarray:
    """Return the power in (time cells, bands).

    For speed, it uses every second frame and, at high sample rates, every second sample.
    """
    cells = len(samples) // (frame * FRAMES_PER_CELL)
    step = 2 if rate_hz >= 44_100 else 1
    frames = samples[: cells * FRAMES_PER_CELL * frame].reshape(cells, FRAMES_PER_CELL, frame)[:, ::2, ::step]
    spectra = np.fft.rfft(frames * np.hanning(frames.shape[2]))
    bins = round(BAND_HZ * FRAME_S)
    bands = min(TOP_HZ, rate_hz // step // 2) // BAND_HZ
    parts = spectra.view(np.float64)[:, :, : 2 * bands * bins].reshape(cells, -1, bands, 2 * bins)
    return np.einsum("cfbp,cfbp->cb", parts, parts)


def _call_contrast(powers: np.ndarray) -> float:
    """Measure how far the strongest brief, narrow-band sound stands out, which ignores hum, gusts and crackle."""
    powers = powers + 1e-7 * powers.max() + 1e-30
    over_median = powers / np.median(powers, axis=0)
    return float((over_median / np.maximum(np.median(over_median, axis=1, keepdims=True), 1)).max())
