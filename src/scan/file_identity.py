"""Tell which stored recording a file holds, reading as little of it as is safe."""

import hashlib
import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .records import FileEntry, ScannedFile, Stamp, StoredRecording

UNHASHED = "unhashed-"  # starts the `content` of a recording from the first scan format, which kept only a probe
PROBE_BYTES = 8192
MIN_NOISE_BYTES = 512  # digital silence and test tones compress to less than this

MAX_HASHED_BYTES = 16 << 20  # a larger file that has moved with its date is known by its probe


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


def is_hashed(content: str) -> bool:
    """Say whether a recording's `content` is a digest of all its bytes. The first scan format had no such digest."""
    return bool(content) and not content.startswith(UNHASHED)


def is_at(file: ScannedFile, path: Path) -> bool:
    """Whether `path` holds this recording. A file is read whole only if its probe falls on silence."""
    with suppress(OSError):
        stamp = stamp_of(path)
        if stamp and stamp.size == file.size and (probe := probe_of(path)).digest == file.probe:
            return probe.telling or not is_hashed(file.content) or content_of(path) == file.content
    return False


class Recogniser:
    def __init__(self, recordings: Mapping[int, StoredRecording], placements: Iterable[FileEntry]) -> None:
        self._sizes = {each.size for each in recordings.values()}
        self._by_content = {each.content: each.id for each in recordings.values()}
        self._alike = defaultdict[tuple[int, str], list[int]](list)
        for stored in recordings.values():
            if is_hashed(stored.content):
                self._alike[stored.size, stored.probe].append(stored.id)
        self._by_stamp: dict[tuple[Stamp, Path | None], int] = {}
        self._stamps = defaultdict[int, list[Stamp]](list)
        self._unhashed = defaultdict[tuple[object, ...], list[FileEntry]](list)
        for each in placements:
            if recording := recordings.get(each.recording or 0):
                self._by_stamp[each.stamp, None] = self._by_stamp[each.stamp, each.path] = recording.id
                self._stamps[recording.id].append(each.stamp)
                if not is_hashed(recording.content):
                    for place in (each.path, each.path.parts[-2:], each.path.name, None):
                        self._unhashed[recording.probe, each.stamp[:2], place].append(each)
                    self._unhashed[recording.probe, recording.size, each.path.name].append(each)

    def __call__(self, path: Path, stamp: Stamp) -> int | None:
        """The recording's id, or None if it is new. Raises OSError."""
        if stamp.is_unique and (stamp, None) in self._by_stamp:
            return self._by_stamp.get((stamp, path)) or self._by_stamp[stamp, None]
        if stamp.size not in self._sizes:
            return None
        probe = probe_of(path)
        alike = self._alike.get((stamp.size, probe.digest), [])
        if probe.telling and len(alike) == 1 and self._is_unchanged(alike[0], stamp):
            return alike[0]
        known = self._by_content.get(content_of(path)) if alike else None
        return known or self._among_unhashed(path, stamp, probe)

    def _is_unchanged(self, recording: int, now: Stamp) -> bool:
        """Whether the stamp bears out what the probe says."""
        for then in self._stamps[recording]:
            if then.modified_ns == now.modified_ns:
                on_the_same_card = not now.is_unique and then.changed_ns == now.changed_ns
                written_to = now.is_unique and then.inode == now.inode
                if on_the_same_card or (now.size > MAX_HASHED_BYTES and not written_to):
                    return True
        return False

    def _among_unhashed(self, path: Path, stamp: Stamp, probe: Probe) -> int | None:
        """The first format kept a probe, a date and a path. A probe of silence is believed only the first time."""
        for place in (path, path.parts[-2:], path.name, None):
            fitting = self._unhashed.get((probe.digest, stamp[:2], place), [])
            if len(fitting) == 1 and (probe.telling or not fitting[0].stamp.inode):
                return fitting[0].recording
        copied = self._unhashed.get((probe.digest, stamp.size, path.name), [])  # without its date
        return copied[0].recording if probe.telling and len(copied) == 1 and copied[0].path != path else None
