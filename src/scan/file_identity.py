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

UNHASHED = "unhashed-"  # prefix of `content` for recordings from scan format 1, which stored only a probe
PROBE_BYTES = 8192
MIN_NOISE_BYTES = 512  # digital silence and test tones compress to less than this

MAX_HASHED_BYTES = 16 << 20  # a larger file that moved and kept its modification time is matched by its probe alone


class Probe(NamedTuple):
    """A digest of a file's start and middle. It is `distinctive` if the middle holds noise, unique to this file."""

    digest: str
    distinctive: bool


def read_stamp(path: Path) -> Stamp | None:
    """Return a file's size, times and inode, or None for a pipe or a device. Raise OSError if `stat` fails."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, str(status.st_ino))


def read_probe(path: Path) -> Probe:
    """Hash a few kilobytes from the start and middle of a file, as a quick test of its identity."""
    with path.open("rb") as file:
        head = file.read(PROBE_BYTES)
        file.seek(file.seek(0, os.SEEK_END) // 2)
        middle = file.read(PROBE_BYTES)
    return Probe(hashlib.sha256(head + middle).hexdigest()[:20], len(zlib.compress(middle, 1)) >= MIN_NOISE_BYTES)


def hash_file(path: Path) -> str:
    """Return a digest of all the bytes of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def is_hashed(content: str) -> bool:
    """Check whether a recording's `content` is a digest of all its bytes. Scan format 1 stored no such digest."""
    return bool(content) and not content.startswith(UNHASHED)


def holds_recording(file: ScannedFile, path: Path) -> bool:
    """Check whether `path` holds the recording of `file`. Hash the whole file only if its probe falls on silence."""
    with suppress(OSError):
        stamp = read_stamp(path)
        if stamp and stamp.size == file.size and (probe := read_probe(path)).digest == file.probe:
            return probe.distinctive or not is_hashed(file.content) or hash_file(path) == file.content
    return False


class Recogniser:
    """A matcher of files to stored recordings. It tries the stamp, then the probe, then a digest of all bytes."""

    def __init__(self, recordings: Mapping[int, StoredRecording], placements: Iterable[FileEntry]) -> None:
        self._sizes = {stored.size for stored in recordings.values()}
        self._by_content = {stored.content: stored.id for stored in recordings.values()}
        self._by_probe = defaultdict[tuple[int, str], list[int]](list)
        for stored in recordings.values():
            if is_hashed(stored.content):
                self._by_probe[stored.size, stored.probe].append(stored.id)
        self._by_stamp: dict[tuple[Stamp, Path | None], int] = {}
        self._stamps = defaultdict[int, list[Stamp]](list)
        self._unhashed = defaultdict[tuple[object, ...], list[FileEntry]](list)
        for file in placements:
            if recording := recordings.get(file.recording or 0):
                self._by_stamp[file.stamp, None] = self._by_stamp[file.stamp, file.path] = recording.id
                self._stamps[recording.id].append(file.stamp)
                if not is_hashed(recording.content):
                    for place in (file.path, file.path.parts[-2:], file.path.name, None):
                        self._unhashed[recording.probe, file.stamp[:2], place].append(file)
                    self._unhashed[recording.probe, recording.size, file.path.name].append(file)

    def __call__(self, path: Path, stamp: Stamp) -> int | None:
        """Return the id of the recording in `path`, or None if it is new. Raise OSError if it cannot be read."""
        if stamp.is_unique and (stamp, None) in self._by_stamp:
            return self._by_stamp.get((stamp, path)) or self._by_stamp[stamp, None]
        if stamp.size not in self._sizes:
            return None
        probe = read_probe(path)
        same_probe = self._by_probe.get((stamp.size, probe.digest), [])
        if probe.distinctive and len(same_probe) == 1 and self._is_unchanged(same_probe[0], stamp):
            return same_probe[0]
        known = self._by_content.get(hash_file(path)) if same_probe else None
        return known or self._find_unhashed(path, stamp, probe)

    def _is_unchanged(self, recording: int, now: Stamp) -> bool:
        """Check whether the stamp `now` shows an unedited file, so that a matching probe can be trusted."""
        for then in self._stamps[recording]:
            if then.modified_ns == now.modified_ns:
                on_the_same_card = not now.is_unique and then.changed_ns == now.changed_ns
                written_to = now.is_unique and then.inode == now.inode
                if on_the_same_card or (now.size > MAX_HASHED_BYTES and not written_to):
                    return True
        return False

    def _find_unhashed(self, path: Path, stamp: Stamp, probe: Probe) -> int | None:
        """Find the file among the recordings of scan format 1, by probe, size, modification time and path.

        A probe that falls on silence is trusted only the first time that the file is matched.
        """
        for place in (path, path.parts[-2:], path.name, None):
            candidates = self._unhashed.get((probe.digest, stamp[:2], place), [])
            if len(candidates) == 1 and (probe.distinctive or not candidates[0].stamp.inode):
                return candidates[0].recording
        copied = self._unhashed.get((probe.digest, stamp.size, path.name), [])  # copied without its modification time
        return copied[0].recording if probe.distinctive and len(copied) == 1 and copied[0].path != path else None
