"""What tells one recording from another, from the cheapest sign to the surest: stamp, probe and content."""

import hashlib
import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .records import ScannedFile, Stamp

PROBE_BYTES = 8192
MIN_NOISE_BYTES = 512  # digital silence and test tones compress to less than this


class Probe(NamedTuple):
    """A digest of a file's start and middle. It is `telling` if the middle holds noise, which no other file shares."""

    digest: str
    telling: bool


def stamp_of(path: Path) -> Stamp | None:
    """None for a pipe or a device. Raises OSError."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, str(status.st_ino))


def probe_of(path: Path) -> Probe:
    with path.open("rb") as file:
        head = file.read(PROBE_BYTES)
        file.seek(os.fstat(file.fileno()).st_size // 2)
        middle = file.read(PROBE_BYTES)
    return Probe(hashlib.sha256(head + middle).hexdigest()[:20], len(zlib.compress(middle, 1)) >= MIN_NOISE_BYTES)


def content_of(path: Path) -> str:
    """A digest of every byte."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def is_at(file: ScannedFile, path: Path) -> bool:
    """Whether `path` holds this recording. A file is read whole only if its probe falls on silence."""
    with suppress(OSError):
        stamp = stamp_of(path)
        if stamp and stamp.size == file.size and (probe := probe_of(path)).digest == file.probe:
            return probe.telling or not file.is_hashed or content_of(path) == file.content
    return False
