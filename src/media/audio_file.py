"""Open and recognise audio files, parse WAV and AIFF chunks, and handle the gaps in AudioMoth's triggered files."""

import errno
import re
import stat
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

import av
import numpy as np

WAV_PACKET_BYTES = 1 << 16
OGG_PAGE_BYTES = 1 << 16  # at most
# Only real audio containers: a playlist renamed to .mp3 would make FFmpeg open other files.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,aac,aiff,asf,matroska,caf,amr,avi,mpegts,mpeg,flv,au,wv,ape,tta,ac3"
AUDIO_SIGNATURE = re.compile(
    rb"fLaC[\0\x80]|OggS\0.{22,40}(?:\x01vorbis|OpusHead|\x7fFLAC)|ID3[\2-\4]\0|\xff[\xf2\xf3\xfa\xfb][\x10-\xef]"
    rb"|caff\0\x01|#!AMR|....ftyp(?:M4[ABV] |mp4|iso|qt  |3gp)|\.snd|wvpk|MAC |TTA1|WAac|RIFF....AVI "
    rb"|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|\xff[\xf1\xf9\xfc\xfd]|NIST_1A|Creative Voice|DSD |\.SoX|tBaK|MPCK",
    re.DOTALL,
)
W4V_FORMAT = b"AW"
HEADERLESS_SUFFIXES = (".sud", ".raw", ".pcm", ".gsm", ".dss", ".ds2")
# av 18 fails on tags that are not UTF-8 unless told otherwise; av 19 refuses the argument.
OPEN_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
# Some options are for WAV alone, and av 19 warns about them for every other file.
warnings.filterwarnings("ignore", "The demuxer did not use these options")

SLACK_BYTES = 4096  # recorders miscount their own header, and taggers append to a file
MAX_CHUNKS = 256
MAX_METADATA_BYTES = 1 << 16
SIZE_UNKNOWN = 0xFFFFFFFF  # the file was written to a pipe, or its size is in RF64's ds64 chunk
METADATA = re.compile(rb"LIST|guan|wamd|bext|iXML|id3 |ID3 |cue ")
APPENDED_TAG = re.compile(rb"ID3[\2-\4]\0|APETAGEX")
WAV_ENCODINGS = {1: "i", 3: "f"}
WAV_EXTENSIBLE = 0xFFFE
WAMD_TIME_EXPANSION = 15
AIFF_ENCODINGS = {b"NONE": ">i", b"twos": ">i", b"sowt": "<i", b"fl32": ">f", b"FL32": ">f", b"fl64": ">f"}

GAP_SAMPLES = 256
GAP_BITS = 32
READ_SAMPLES = 1 << 20
TRIGGERED_NAME = re.compile(r"[0-9A-F]{6}T(?![0-9A-Z])", re.IGNORECASE)
TRIGGERED_COMMENT = re.compile(rb"threshold was|trigger", re.IGNORECASE)


@dataclass(frozen=True)
class Pcm:
    """The format of uncompressed samples. `encoding` is a byte order and a kind in numpy's notation, such as "<i"."""

    rate_hz: int
    channels: int
    sample_bytes: int
    encoding: str

    @property
    def frame_bytes(self) -> int:
        return self.channels * self.sample_bytes


@dataclass(frozen=True)
class Layout:
    """The position and size in bytes of a WAV or AIFF file's samples, with their format and the other chunks.

    `uncounted` is how many more bytes of samples there are than the header states. It is negative if the file was cut.
    """

    start: int
    size: int
    uncounted: int
    pcm: Pcm | None
    metadata: dict[bytes, bytes]


class UnreadableAudio(Exception):
    """The error for a file with no usable sound. The message is the cause, in plain words."""


class ReadFailure(UnreadableAudio):
    """The error for a file that the system failed to read. The file may be intact, so it is worth trying again."""


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    """Open a regular, non-empty file for reading, and turn system errors into UnreadableAudio or ReadFailure."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for a writer
            raise UnreadableAudio("it is a pipe, a device or a folder, not a file")
        if not status.st_size:
            raise UnreadableAudio("the file is empty")
        file = path.open("rb")
    except OSError as error:
        raise ReadFailure(f"it cannot be opened ({error.strerror or error})") from None
    try:
        with file:
            yield file
    except OSError as error:
        if error.errno == errno.EINVAL:  # a seek to an impossible offset
            raise UnreadableAudio("it is too damaged to read") from None
        raise ReadFailure(f"reading it failed ({error.strerror or error})") from None


@contextmanager
def open_container(file: BinaryIO) -> Iterator[av.container.InputContainer]:
    """Open a file from `open_file` as an FFmpeg container."""
    # By default, FFmpeg searches 32 packets for a surround stream in disguise.
    options = {"format_whitelist": CONTAINERS, "max_size": str(WAV_PACKET_BYTES), "max_probe_packets": "1"}
    if (layout := read_layout(file)) and layout.uncounted > 0:
        options["ignore_length"] = "1"
    file.seek(0)
    try:
        # Through a file object, a read error stays a Python OSError, distinct from FFmpeg's errors about damage.
        # It must be a built-in file object: Ctrl-C would be lost inside a `read` that is written in Python.
        container = av.open(file, "r", container_options=options, **OPEN_OPTIONS)
    except av.FFmpegError:
        raise UnreadableAudio("it is not audio, or too damaged to open") from None
    with container:
        yield container


def refuse_proprietary(file: BinaryIO, layout: Layout | None) -> None:
    """Reject Song Meters' W4V and WAC formats, which only their maker's programs read, and say how to convert them."""
    file.seek(0)
    if file.read(4) == b"WAac" or (layout and layout.metadata.get(b"fmt ", b"").startswith(W4V_FORMAT)):
        raise UnreadableAudio("it is in Wildlife Acoustics' W4V or WAC format; convert it to WAV with Kaleidoscope")


def looks_like_audio(path: Path) -> bool:
    """Guess whether a file with an unknown extension is audio, from its first bytes or a headerless format's suffix."""
    try:
        with open_file(path) as file:
            head = file.read(128)
    except UnreadableAudio:
        return False
    return bool(dialect_of(head) or AUDIO_SIGNATURE.match(head)) or path.suffix.lower() in HEADERLESS_SUFFIXES


def stated_seconds(path: Path) -> float:
    """Return the duration that a file states, for estimates only, or 0 if it states none or cannot be opened."""
    try:
        with open_file(path) as file:
            if (layout := read_layout(file)) and layout.pcm:
                return layout.size // layout.pcm.frame_bytes / layout.pcm.rate_hz
            with open_container(file) as container:
                return max(container.duration or 0, 0) / av.time_base
    except UnreadableAudio:
        return 0.0


def ogg_is_cut(file: BinaryIO) -> bool:
    """Return whether an Ogg file is truncated. Ogg states no length, but must end with a whole page marked as last."""
    file.seek(max(file.seek(0, 2) - OGG_PAGE_BYTES, 0))
    _, found, page = file.read().rpartition(b"OggS\0")
    if not found or len(page) < 22:
        return True
    segments = page[21]
    return not page[0] & 4 or len(page) < 22 + segments + sum(page[22 : 22 + segments])


def length_is_a_guess(file: BinaryIO, container_name: str) -> bool:
    """Return whether FFmpeg only estimates this file's duration from its bit rate, because the stream states none."""
    if container_name != "mp3":
        return container_name in ("aac", "avi", "mpegts", "mpeg", "flv")
    file.seek(0)
    head = file.read(1 << 16)
    return b"Xing" not in head and b"Info" not in head


# --- The chunks of WAV, RF64, Wave64 and AIFF files
# Audio libraries trust the sizes in a header, but a recorder whose battery ran out never wrote them.


@dataclass(frozen=True)
class Dialect:
    """The way in which one file format lays out its chunks."""

    first_chunk: int
    name_bytes: int
    size_bytes: int
    order: Literal["little", "big"]
    alignment: int
    counted_header: int = 0  # Wave64's sizes include the chunk's own header

    @property
    def header_bytes(self) -> int:
        return self.name_bytes + self.size_bytes


WAV = Dialect(12, 4, 4, "little", 2)
WAVE64 = Dialect(40, 16, 8, "little", 8, 24)
AIFF = Dialect(12, 4, 4, "big", 2)


def dialect_of(head: bytes) -> Dialect | None:
    """Recognise WAV, Wave64 or AIFF from a file's first bytes, and return its chunk dialect, or None."""
    if head[:4] in (b"RIFF", b"RF64", b"BW64") and head[8:12] == b"WAVE":
        return WAV
    if head[:4] == b"riff" and head[24:28] == b"wave":
        return WAVE64
    return AIFF if head[:4] == b"FORM" and head[8:12] in (b"AIFF", b"AIFC") else None


def read_layout(file: BinaryIO) -> Layout | None:
    """Find the samples and metadata of a WAV or AIFF file. Return None for other formats, or without a data chunk."""
    file.seek(0)
    dialect = dialect_of(file.read(WAVE64.first_chunk))
    if dialect is None:
        return None
    file_bytes = file.seek(0, 2)
    metadata: dict[bytes, bytes] = {}
    for name, _, stated in _chunks(file, dialect, dialect.first_chunk):
        if name in (b"data", b"SSND"):
            break
        metadata.setdefault(name, file.read(min(stated, MAX_METADATA_BYTES)))
    else:
        return None
    start = file.tell()
    if name == b"SSND":
        skipped = 8 + int.from_bytes(file.read(4), "big")
        start = min(start + skipped, file_bytes)
        stated = max(stated - skipped, 0)
    if stated == SIZE_UNKNOWN and b"ds64" in metadata:
        stated = int.from_bytes(metadata[b"ds64"][8:16], "little")
    end = start + stated
    if end > file_bytes or not _only_metadata_follows(file, dialect, end, file_bytes):
        end = _start_of_last_metadata(file, dialect, start, file_bytes)
    for name, _, size in _chunks(file, dialect, end):
        metadata.setdefault(name, file.read(min(size, MAX_METADATA_BYTES)))
    uncounted = end - start - stated
    if abs(uncounted) <= SLACK_BYTES or (uncounted < 0 and stated == SIZE_UNKNOWN):
        uncounted = 0
    pcm = _aiff_pcm(metadata.get(b"COMM", b"")) if dialect is AIFF else _wav_pcm(metadata.get(b"fmt ", b""))
    if pcm:
        pcm = replace(pcm, rate_hz=_true_rate_hz(pcm.rate_hz, metadata))
    return Layout(start, end - start, uncounted, pcm, metadata)


def guano_fields(chunk: bytes) -> dict[str, str]:
    """Parse a chunk of GUANO metadata into its fields, with lower-case names."""
    lines = (line.partition(":") for line in chunk.decode("utf-8", "replace").replace("\0", " ").splitlines())
    return {name.strip().lower(): value.strip() for name, _, value in lines}


def wamd_fields(chunk: bytes) -> dict[int, bytes]:
    """Parse a chunk of Wildlife Acoustics' metadata into its raw fields, keyed by their numbers."""
    fields = {}
    offset = 0
    while offset + 6 <= len(chunk):
        field, size = struct.unpack_from("<HI", chunk, offset)
        fields[field] = chunk[offset + 6 : offset + 6 + size]
        offset += 6 + size
    return fields


def _true_rate_hz(rate_hz: int, metadata: dict[bytes, bytes]) -> int:
    """Return the true sample rate of a file whose stated rate a bat detector may have lowered by time expansion."""
    guano = guano_fields(metadata.get(b"guan", b""))
    if guano.get("samplerate") == str(rate_hz):  # the header already has the true rate
        return rate_hz
    factor = int.from_bytes(wamd_fields(metadata.get(b"wamd", b"")).get(WAMD_TIME_EXPANSION, b"")[:2], "little")
    if match := re.fullmatch(r"([0-9]{1,2})(\.0*)?", guano.get("te", "")):
        factor = int(match[1])
    return rate_hz * max(factor, 1)


def _chunks(file: BinaryIO, dialect: Dialect, offset: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's name, first byte and stated size from `offset` on, with the file positioned at that byte."""
    file_bytes = file.seek(0, 2)
    for _ in range(MAX_CHUNKS):
        if offset >= file_bytes:
            return
        file.seek(offset)
        if offset % 2 and file.read(1) != b"\0":  # some recorders leave out the byte that pads an odd size
            file.seek(offset)
        elif offset % dialect.alignment:
            file.seek(offset + -offset % dialect.alignment)
        header = file.read(dialect.header_bytes)
        if len(header) < dialect.header_bytes or not re.fullmatch(rb"[ -~]{4}", header[:4]):
            return
        size = max(int.from_bytes(header[dialect.name_bytes :], dialect.order) - dialect.counted_header, 0)
        offset = file.tell() + size
        yield header[:4], offset - size, size


def _only_metadata_follows(file: BinaryIO, dialect: Dialect, end: int, file_bytes: int) -> bool:
    file.seek(end)
    if file_bytes - end <= SLACK_BYTES or APPENDED_TAG.search(file.read(9)):
        return True
    return any(
        METADATA.match(name) or (name != b"RIFF" and 0 <= file_bytes - start - size <= SLACK_BYTES)
        for name, start, size in _chunks(file, dialect, end)
    )


def _start_of_last_metadata(file: BinaryIO, dialect: Dialect, start: int, file_bytes: int) -> int:
    """Return where trailing metadata starts, or else the file's end. Read as samples, it would sound like a click."""
    tail_start = file.seek(max(file_bytes - MAX_METADATA_BYTES, start))
    for match in islice(METADATA.finditer(file.read()), MAX_CHUNKS):
        offset = tail_start + match.start()
        if any(0 <= file_bytes - first - size < dialect.alignment for _, first, size in _chunks(file, dialect, offset)):
            return offset
    return file_bytes


def _wav_pcm(description: bytes) -> Pcm | None:
    """Parse a WAV's `fmt ` chunk. Return None unless it describes supported, uncompressed samples."""
    if len(description) < 16:
        return None
    tag, channels, rate_hz, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", description)
    if tag == WAV_EXTENSIBLE:
        tag = int.from_bytes(description[24:26], "little")
    if tag not in WAV_ENCODINGS or frame_bytes * 8 != channels * bits:
        return None
    return _pcm(rate_hz, channels, bits, "<u" if bits == 8 else f"<{WAV_ENCODINGS[tag]}")


def _aiff_pcm(description: bytes) -> Pcm | None:
    """Parse an AIFF's `COMM` chunk. Return None unless it describes supported, uncompressed samples."""
    encoding = AIFF_ENCODINGS.get(description[18:22] or b"NONE")
    if len(description) < 18 or encoding is None:
        return None
    channels, _, bits, exponent, mantissa = struct.unpack_from(">HIHHQ", description)
    rate_hz = mantissa >> max(16383 + 63 - exponent, 0)  # an 80-bit float
    return _pcm(rate_hz, channels, bits, encoding)


def _pcm(rate_hz: int, channels: int, bits: int, encoding: str) -> Pcm | None:
    """Return a `Pcm` with these parameters, or None if they are not supported."""
    usual = bits in ((32, 64) if encoding.endswith("f") else (8, 16, 24, 32))
    return Pcm(rate_hz, channels, bits // 8, encoding) if usual and rate_hz and 0 < channels <= 64 else None


# --- AudioMoth's triggered files, in which one block of samples replaces each stretch that was too quiet to keep
# The block's first 32 samples are 1 or -1: the bits, lowest first, of how many blocks it stands for. The rest are 0.
# Gaps are an array (gaps, 2): each gap's position in the file, and the total left out up to its end, in seconds.


def is_triggered(path: Path, layout: Layout) -> bool:
    """Recognise an AudioMoth triggered file by its name or, since files get renamed, by the recorder's comment."""
    if not layout.pcm or (layout.pcm.channels, layout.pcm.sample_bytes, layout.pcm.encoding) != (1, 2, "<i"):
        return False
    named = path.stem.endswith("T") or TRIGGERED_NAME.search(path.stem)
    return bool(named or TRIGGERED_COMMENT.search(layout.metadata.get(b"LIST", b"")))


def read_gaps(path: Path) -> np.ndarray:
    """Return the gaps (gaps, 2) of an AudioMoth triggered file, or none for any other file. May raise ReadFailure."""
    try:
        with open_file(path) as file:
            layout = read_layout(file)
            if layout and layout.pcm and is_triggered(path, layout):
                return _gaps_in_samples(file, layout) / layout.pcm.rate_hz
    except ReadFailure:
        raise
    except UnreadableAudio:
        pass  # the decoder says why
    return gaps_from_bytes(b"")


def gaps_from_bytes(stored: bytes | None) -> np.ndarray:
    return np.frombuffer(stored or b"", np.float64).reshape(-1, 2)


def elapsed_s(gaps: np.ndarray, file_s: Any) -> Any:
    """Convert positions in the file (a number or an array of seconds) to seconds since the recording began."""
    if not len(gaps):
        return file_s
    return file_s + np.append(0, gaps[:, 1])[np.searchsorted(gaps[:, 0], file_s, side="right")]


def file_s(gaps: np.ndarray, since_start_s: Any) -> Any:
    """Convert seconds since the recording began to positions in the file. A time within a gap maps to that gap."""
    if not len(gaps):
        return since_start_s
    passed = np.searchsorted(gaps.sum(axis=1), since_start_s, side="right")
    return np.minimum(since_start_s - np.append(0, gaps[:, 1])[passed], np.append(gaps[:, 0], np.inf)[passed])


def bridged(samples: np.ndarray) -> np.ndarray:
    """Replace each gap block in 16-bit samples with a cross-fade of the sound on both sides, to avoid a click."""
    result = samples.copy()
    fade = np.linspace(0, 1, GAP_SAMPLES)
    for start in _gap_block_starts(samples):
        sides = [samples[max(start - GAP_SAMPLES, 0) : start], samples[start + GAP_SAMPLES : start + 2 * GAP_SAMPLES]]
        if mirrored := [np.resize(side[::-1], GAP_SAMPLES) for side in sides if len(side)]:
            result[start : start + GAP_SAMPLES] = np.rint((1 - fade) * mirrored[0] + fade * mirrored[-1])
    return result


def _gaps_in_samples(file: BinaryIO, layout: Layout) -> np.ndarray:
    """Return a triggered file's gaps (gaps, 2), measured in samples rather than seconds."""
    positions = []
    left_out = []
    total = layout.size // 2
    for first in range(0, total, READ_SAMPLES):
        file.seek(layout.start + 2 * first)
        raw = file.read(2 * min(READ_SAMPLES + GAP_SAMPLES - 1, total - first))
        samples = np.frombuffer(raw, "<i2", len(raw) // 2)
        for start in _gap_block_starts(samples):
            blocks = int((samples[start : start + GAP_BITS] > 0) @ 2 ** np.arange(GAP_BITS, dtype=np.int64))
            positions.append(first + start)
            left_out.append((blocks - 1) * GAP_SAMPLES)
    return np.column_stack([positions, np.cumsum(left_out)]).astype(np.float64)


def _gap_block_starts(samples: np.ndarray) -> np.ndarray:
    if len(samples) < GAP_SAMPLES:
        return np.zeros(0, int)
    blocks = np.lib.stride_tricks.sliding_window_view(samples, GAP_SAMPLES)
    starts = np.flatnonzero((np.abs(blocks[:, GAP_BITS - 1]) == 1) & (blocks[:, GAP_BITS] == 0))
    starts = starts[(np.abs(blocks[starts, :GAP_BITS]) == 1).all(axis=1)]
    return starts[~blocks[starts, GAP_BITS:].any(axis=1) & (blocks[starts, :GAP_BITS] > 0).any(axis=1)]
