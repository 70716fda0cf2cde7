"""What a scan knows of a recording, and, apart from that, of where it lies."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

UNHASHED = "unhashed-"  # starts the identity of a recording from the first format, which kept only a probe
FAT_TICK_NS = 10_000_000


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
class Recording:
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
class Placement:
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

    @property
    def is_hashed(self) -> bool:
        return not self.content.startswith(UNHASHED)
