"""The record types of a scan (files, recordings, blocks of scores, embeddings), and their encoding as bytes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common.window_scores import FLOOR, SPARSE

FAT_TICK_NS = 10_000_000

BLOCK_WINDOWS = 256  # so that a window's index in its block fits in one byte
STRONG = np.dtype([("window", "u1"), ("species", "<u2"), ("score", "<f4")])
FAINT = np.dtype([("window", "u1"), ("species", "<u2"), ("score", "<f2")])
CHECKSUM_BYTES = 4


class Stamp(NamedTuple):
    """A file's size, times and inode, as the file system reports them."""

    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    inode: str = ""

    @property
    def is_unique(self) -> bool:
        """Whether the stamp identifies one file. On FAT cards it does not: times are coarse and inodes made up."""
        return self.changed_ns % FAT_TICK_NS != 0 and self.inode != "0"


class Root(NamedTuple):
    """A scanned folder. A file's name is `label` plus its relative path. `card` numbers the cards at one path."""

    path: Path
    label: str = ""
    card: int = 1


@dataclass(frozen=True, slots=True)
class StoredRecording:
    """A piece of audio, identified by the digest `content`. `status` is empty until it has been read to its end."""

    id: int
    content: str
    size: int
    probe: str
    status: str = ""
    message: str = ""
    seconds: float = 0.0
    windows: int = 0
    dead_windows: int = 0
    floor: float = 0.0  # the lowest score that is stored
    embedded: bool = False
    retry: bool = True
    spans: bytes = b""  # of the last windows, where they do not follow the model's step


@dataclass(frozen=True, slots=True)
class FileEntry:
    """A file in a scan. If it has no `recording`, it is waiting to be scanned, or `message` says why it cannot be."""

    name: str
    path: Path
    root: Root
    stamp: Stamp
    recording: int | None = None
    message: str = ""
    clock: str = ""  # ISO 8601, or empty
    position: tuple[float, float] | None = None
    gaps: bytes = b""
    listed: bool = True  # whether it appears in the tables
    gone: bool = False  # deleted or overwritten since it was scanned


@dataclass(frozen=True, slots=True)
class ScannedFile:
    """A FileEntry joined with its StoredRecording, as the tables use it."""

    name: str
    path: Path
    root: Root
    clock: str
    position: tuple[float, float] | None
    gaps: bytes
    recording: int
    content: str
    size: int
    probe: str
    status: str
    message: str
    seconds: float
    windows: int
    dead_windows: int
    floor: float
    embedded: bool
    gone: bool = False
    spans: bytes = b""

    @property
    def dead(self) -> bool:
        """Whether the microphone was dead in every window."""
        return 0 < self.windows <= self.dead_windows


@dataclass(frozen=True)
class QuantisedEmbeddings:
    """Embeddings quantised to 8 bits: `codes` (windows, features) times a window's `scale`, plus its `offset`."""

    codes: np.ndarray
    scale: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "QuantisedEmbeddings":
        """Quantise float embeddings of shape (windows, features)."""
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        offset = values.min(axis=1, initial=0)
        scale = (values.max(axis=1, initial=0) - offset) / 255
        codes = (values - offset[:, None]) / np.where(scale > 0, scale, 1)[:, None]
        return cls(codes.round().astype(np.uint8), scale, offset)

    @classmethod
    def from_bytes(cls, data: bytes, windows: int) -> "QuantisedEmbeddings":
        """Decode the output of `to_bytes`. Raise ValueError if its length does not fit `windows`."""
        scale, offset = np.frombuffer(data, "<f4", 2 * windows).reshape(2, windows)
        return cls(np.frombuffer(data, np.uint8, offset=8 * windows).reshape(windows, -1), scale, offset)

    def to_bytes(self) -> bytes:
        return np.array([self.scale, self.offset], "<f4").tobytes() + self.codes.tobytes()

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "QuantisedEmbeddings":
        return QuantisedEmbeddings(self.codes[rows], self.scale[rows], self.offset[rows])

    def values(self) -> np.ndarray:
        """Return the embeddings as floats of shape (windows, features)."""
        return self.codes * self.scale[:, None] + self.offset[:, None]


@dataclass(frozen=True)
class Block:
    """The results of consecutive windows from `first`. The SPARSE `scores` count windows from the file's start."""

    first: int
    windows: int
    scores: np.ndarray
    dead_windows: int = 0
    embedded: QuantisedEmbeddings | None = None


def joined(parts: Sequence[QuantisedEmbeddings]) -> QuantisedEmbeddings:
    """Concatenate embeddings. A part whose windows were all dead has no features, and is filled with zeros."""
    features = max(part.codes.shape[1] for part in parts)
    codes = [part.codes if part.codes.size else np.zeros((len(part), features), np.uint8) for part in parts]
    scale = np.concatenate([part.scale for part in parts])
    return QuantisedEmbeddings(np.concatenate(codes), scale, np.concatenate([part.offset for part in parts]))


def packed_scores(block: Block) -> tuple[bytes, bytes]:
    """Encode a block's scores in two parts: those from FLOOR up, which most tables need, and the many lower ones."""
    scores = np.array(block.scores, SPARSE)
    scores["window"] -= block.first
    strong = scores["score"] >= FLOOR
    return _with_crc(scores[strong].astype(STRONG).tobytes()), _with_crc(scores[~strong].astype(FAINT).tobytes())


def unpacked_scores(data: bytes, layout: np.dtype, first: int) -> np.ndarray:
    """Decode one part from `packed_scores` to SPARSE scores. Raise ValueError or TypeError if it is damaged."""
    if _with_crc(data[CHECKSUM_BYTES:]) != data:
        raise ValueError("the checksum differs")
    scores = np.frombuffer(data, layout, offset=CHECKSUM_BYTES).astype(SPARSE)
    scores["window"] += first
    return scores


def in_blocks(scores: np.ndarray, windows: int) -> list[Block]:
    """Split a recording's SPARSE scores into blocks of BLOCK_WINDOWS windows."""
    firsts = range(0, windows, BLOCK_WINDOWS)
    parts = np.split(scores, np.searchsorted(scores["window"], firsts[1:]))
    return [Block(first, min(BLOCK_WINDOWS, windows - first), part) for first, part in zip(firsts, parts, strict=False)]


def _with_crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES, "little") + data
