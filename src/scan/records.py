"""The records of a scan: its files, its recordings, and their scores and embeddings as stored bytes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common.window_scores import FLOOR, SPARSE

FAT_TICK_NS = 10_000_000

BLOCK_WINDOWS = 256  # so that a window's place in its block is one byte
STRONG = np.dtype([("window", "u1"), ("species", "<u2"), ("score", "<f4")])
FAINT = np.dtype([("window", "u1"), ("species", "<u2"), ("score", "<f2")])
CHECK_BYTES = 4


class Stamp(NamedTuple):
    """What the file system says of a file."""

    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    inode: str = ""

    @property
    def is_unique(self) -> bool:
        """Not on a memory card: FAT's times are coarse and its inodes made up, so two cards can share a stamp."""
        return self.changed_ns % FAT_TICK_NS != 0 and self.inode != "0"


class Root(NamedTuple):
    """A scanned folder. Its files are named by `label` and their path from it. Cards at one path differ in `card`."""

    path: Path
    label: str = ""
    card: int = 1


@dataclass(frozen=True, slots=True)
class StoredRecording:
    """Audio, known by its `content`. It has no `status` until it has been read to its end once."""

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


@dataclass(frozen=True, slots=True)
class FileEntry:
    """A file. Without a `recording` it waits to be scanned, or `message` says why it cannot be."""

    name: str
    path: Path
    root: Root
    stamp: Stamp
    recording: int | None = None
    message: str = ""
    clock: str = ""  # ISO 8601, or empty
    position: tuple[float, float] | None = None
    gaps: bytes = b""
    listed: bool = True  # in the tables
    gone: bool = False  # deleted or overwritten since it was scanned


@dataclass(frozen=True, slots=True)
class ScannedFile:
    """A placement with its recording, as the tables see it."""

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

    @property
    def dead(self) -> bool:
        return 0 < self.windows <= self.dead_windows


@dataclass(frozen=True)
class Embedded:
    """Embeddings in a byte for each value: `codes` (windows, features) times a window's `scale`, plus its `offset`."""

    codes: np.ndarray
    scale: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Embedded":
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        offset = values.min(axis=1, initial=0)
        scale = (values.max(axis=1, initial=0) - offset) / 255
        codes = (values - offset[:, None]) / np.where(scale > 0, scale, 1)[:, None]
        return cls(codes.round().astype(np.uint8), scale, offset)

    @classmethod
    def from_bytes(cls, data: bytes, windows: int) -> "Embedded":
        """Raises ValueError if the bytes do not fit."""
        scale, offset = np.frombuffer(data, "<f4", 2 * windows).reshape(2, windows)
        return cls(np.frombuffer(data, np.uint8, offset=8 * windows).reshape(windows, -1), scale, offset)

    def to_bytes(self) -> bytes:
        return np.array([self.scale, self.offset], "<f4").tobytes() + self.codes.tobytes()

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Embedded":
        return Embedded(self.codes[rows], self.scale[rows], self.offset[rows])

    def values(self) -> np.ndarray:
        return self.codes * self.scale[:, None] + self.offset[:, None]


@dataclass(frozen=True)
class Block:
    """Consecutive windows from `first`. `scores` are SPARSE, and count windows from the recording's start."""

    first: int
    windows: int
    scores: np.ndarray
    dead_windows: int = 0
    embedded: Embedded | None = None


def joined(parts: Sequence[Embedded]) -> Embedded:
    """A part in which all windows were dead has no features, and gets zeros."""
    features = max(part.codes.shape[1] for part in parts)
    codes = [part.codes if part.codes.size else np.zeros((len(part), features), np.uint8) for part in parts]
    scale = np.concatenate([part.scale for part in parts])
    return Embedded(np.concatenate(codes), scale, np.concatenate([part.offset for part in parts]))


def packed_scores(block: Block) -> tuple[bytes, bytes]:
    """Those from FLOOR up, which most tables need, and apart from them the many fainter ones."""
    scores = np.array(block.scores, SPARSE)
    scores["window"] -= block.first
    strong = scores["score"] >= FLOOR
    return _checked(scores[strong].astype(STRONG).tobytes()), _checked(scores[~strong].astype(FAINT).tobytes())


def unpacked_scores(data: bytes, layout: np.dtype, first: int) -> np.ndarray:
    """Raises ValueError or TypeError if the bytes are damaged."""
    if _checked(data[CHECK_BYTES:]) != data:
        raise ValueError("the checksum differs")
    scores = np.frombuffer(data, layout, offset=CHECK_BYTES).astype(SPARSE)
    scores["window"] += first
    return scores


def in_blocks(scores: np.ndarray, windows: int) -> list[Block]:
    firsts = range(0, windows, BLOCK_WINDOWS)
    parts = np.split(scores, np.searchsorted(scores["window"], firsts[1:]))
    return [Block(first, min(BLOCK_WINDOWS, windows - first), part) for first, part in zip(firsts, parts, strict=False)]


def _checked(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CHECK_BYTES, "little") + data
