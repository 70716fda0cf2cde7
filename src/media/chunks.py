"""The chunks of WAV, RF64, Wave64 and AIFF files, and where their samples really end.

Audio libraries believe the sizes in a header. A recorder whose battery ran out never wrote them.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import BinaryIO, Literal

SLACK_BYTES = 4096  # recorders miscount their own header, and taggers append to a file
MAX_CHUNKS = 256
MAX_METADATA_BYTES = 1 << 16
SIZE_UNKNOWN = 0xFFFFFFFF  # written to a pipe, or stated in RF64's ds64 chunk
METADATA = re.compile(rb"LIST|guan|wamd|bext|iXML|id3 |ID3 |cue ")
APPENDED_TAG = re.compile(rb"ID3[\2-\4]\0|APETAGEX")
WAV_ENCODINGS = {1: "i", 3: "f"}
WAV_EXTENSIBLE = 0xFFFE
WAMD_TIME_EXPANSION = 15
AIFF_ENCODINGS = {b"NONE": ">i", b"twos": ">i", b"sowt": "<i", b"fl32": ">f", b"FL32": ">f", b"fl64": ">f"}


@dataclass(frozen=True)
class Dialect:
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


@dataclass(frozen=True)
class Pcm:
    """Uncompressed samples. `encoding` is a byte order and a kind, as numpy writes them."""

    rate_hz: int
    channels: int
    sample_bytes: int
    encoding: str

    @property
    def frame_bytes(self) -> int:
        return self.channels * self.sample_bytes


@dataclass(frozen=True)
class Layout:
    """`uncounted` is how many more bytes of samples there are than the header says: negative if the file was cut."""

    start: int
    size: int
    uncounted: int
    pcm: Pcm | None
    metadata: dict[bytes, bytes]


def dialect_of(head: bytes) -> Dialect | None:
    if head[:4] in (b"RIFF", b"RF64", b"BW64") and head[8:12] == b"WAVE":
        return WAV
    if head[:4] == b"riff" and head[24:28] == b"wave":
        return WAVE64
    return AIFF if head[:4] == b"FORM" and head[8:12] in (b"AIFF", b"AIFC") else None


def read_layout(file: BinaryIO) -> Layout | None:
    """None for other formats, and where no chunk of samples can be found."""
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
    lines = (line.partition(":") for line in chunk.decode("utf-8", "replace").replace("\0", " ").splitlines())
    return {name.strip().lower(): value.strip() for name, _, value in lines}


def wamd_fields(chunk: bytes) -> dict[int, bytes]:
    fields = {}
    at = 0
    while at + 6 <= len(chunk):
        field, size = struct.unpack_from("<HI", chunk, at)
        fields[field] = chunk[at + 6 : at + 6 + size]
        at += 6 + size
    return fields


def _true_rate_hz(rate_hz: int, metadata: dict[bytes, bytes]) -> int:
    """Undo a bat detector's time expansion, which states a rate some times lower than the one it recorded at."""
    guano = guano_fields(metadata.get(b"guan", b""))
    if guano.get("samplerate") == str(rate_hz):  # it was undone before
        return rate_hz
    factor = int.from_bytes(wamd_fields(metadata.get(b"wamd", b"")).get(WAMD_TIME_EXPANSION, b"")[:2], "little")
    if found := re.fullmatch(r"([0-9]{1,2})(\.0*)?", guano.get("te", "")):
        factor = int(found[1])
    return rate_hz * max(factor, 1)


def _chunks(file: BinaryIO, dialect: Dialect, at: int) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's name, first byte and stated size, with the file at that byte."""
    file_bytes = file.seek(0, 2)
    for _ in range(MAX_CHUNKS):
        if at >= file_bytes:
            return
        file.seek(at)
        if at % 2 and file.read(1) != b"\0":  # some recorders leave out the byte that pads an odd size
            file.seek(at)
        elif at % dialect.alignment:
            file.seek(at + -at % dialect.alignment)
        header = file.read(dialect.header_bytes)
        if len(header) < dialect.header_bytes or not re.fullmatch(rb"[ -~]{4}", header[:4]):
            return
        size = max(int.from_bytes(header[dialect.name_bytes :], dialect.order) - dialect.counted_header, 0)
        at = file.tell() + size
        yield header[:4], at - size, size


def _only_metadata_follows(file: BinaryIO, dialect: Dialect, end: int, file_bytes: int) -> bool:
    file.seek(end)
    if file_bytes - end <= SLACK_BYTES or APPENDED_TAG.search(file.read(9)):
        return True
    return any(
        METADATA.match(name) or (name != b"RIFF" and 0 <= file_bytes - start - size <= SLACK_BYTES)
        for name, start, size in _chunks(file, dialect, end)
    )


def _start_of_last_metadata(file: BinaryIO, dialect: Dialect, start: int, file_bytes: int) -> int:
    """Text that was appended to samples of an unknown length would sound as a click."""
    tail_at = file.seek(max(file_bytes - MAX_METADATA_BYTES, start))
    for found in islice(METADATA.finditer(file.read()), MAX_CHUNKS):
        at = tail_at + found.start()
        if any(0 <= file_bytes - first - size < dialect.alignment for _, first, size in _chunks(file, dialect, at)):
            return at
    return file_bytes


def _wav_pcm(description: bytes) -> Pcm | None:
    if len(description) < 16:
        return None
    tag, channels, rate_hz, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", description)
    if tag == WAV_EXTENSIBLE:
        tag = int.from_bytes(description[24:26], "little")
    if tag not in WAV_ENCODINGS or frame_bytes * 8 != channels * bits:
        return None
    return _pcm(rate_hz, channels, bits, "<u" if bits == 8 else f"<{WAV_ENCODINGS[tag]}")


def _aiff_pcm(description: bytes) -> Pcm | None:
    encoding = AIFF_ENCODINGS.get(description[18:22] or b"NONE")
    if len(description) < 18 or encoding is None:
        return None
    channels, _, bits, exponent, mantissa = struct.unpack_from(">HIHHQ", description)
    rate_hz = mantissa >> max(16383 + 63 - exponent, 0)  # an 80-bit float
    return _pcm(rate_hz, channels, bits, encoding)


def _pcm(rate_hz: int, channels: int, bits: int, encoding: str) -> Pcm | None:
    usual = bits in ((32, 64) if encoding.endswith("f") else (8, 16, 24, 32))
    return Pcm(rate_hz, channels, bits // 8, encoding) if usual and rate_hz and 0 < channels <= 64 else None
