"""Which stored recording a file holds, found with as little reading as is safe."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from .identity import Probe, content_of, probe_of
from .records import UNHASHED, Placement, Recording, Stamp

MAX_HASHED_BYTES = 16 << 20  # a larger file that has moved with its date is known by its probe


class Recogniser:
    def __init__(self, recordings: Iterable[Recording], placements: Iterable[Placement]) -> None:
        self._by_content: dict[str, int] = {}
        self._alike = defaultdict[tuple[int, str], set[int]](set)
        self._unhashed = defaultdict[tuple[int, str], set[int]](set)
        for recording in recordings:
            self._by_content[recording.content] = recording.id
            group = self._unhashed if recording.content.startswith(UNHASHED) else self._alike
            group[recording.size, recording.probe].add(recording.id)
        self._sizes = {size for size, _ in (*self._alike, *self._unhashed)}
        self._by_stamp: dict[Stamp, int] = {}
        self._by_path = defaultdict[Path, list[Placement]](list)
        self._of_recording = defaultdict[int, list[Placement]](list)
        for each in placements:
            if each.recording:
                self._by_stamp[each.stamp] = each.recording
                self._by_path[each.path].append(each)
                self._of_recording[each.recording].append(each)

    def __call__(self, path: Path, stamp: Stamp) -> int | None:
        """The recording's id, or None if it is new. Raises OSError."""
        here = self._by_path.get(path, ())
        if stamp.is_unique and stamp in self._by_stamp:
            return next((each.recording for each in here if each.stamp == stamp), self._by_stamp[stamp])
        if stamp.size not in self._sizes:
            return None
        probe = probe_of(path)
        alike = self._alike.get((stamp.size, probe.digest), set())
        if probe.telling and len(alike) == 1 and self._is_unchanged(min(alike), stamp):
            return min(alike)
        known = self._by_content.get(content_of(path)) if alike else None
        return known or self._among_unhashed(path, stamp, probe)

    def _is_unchanged(self, recording: int, now: Stamp) -> bool:
        """Whether the stamp bears out what the probe says."""
        for then in (each.stamp for each in self._of_recording[recording]):
            if then.modified_ns == now.modified_ns:
                on_the_same_card = not now.is_unique and then.changed_ns == now.changed_ns
                written_to = now.is_unique and then.inode == now.inode
                if on_the_same_card or (now.size > MAX_HASHED_BYTES and not written_to):
                    return True
        return False

    def _among_unhashed(self, path: Path, stamp: Stamp, probe: Probe) -> int | None:
        """The first format kept a probe, a date and a path. Those must do, where they leave no doubt."""

        def fits(each: Placement) -> bool:
            return each.stamp.modified_ns == stamp.modified_ns and (probe.telling or not each.stamp.inode)

        unhashed = self._unhashed.get((stamp.size, probe.digest), set())
        if here := [each for each in self._by_path.get(path, ()) if each.recording in unhashed and fits(each)]:
            return here[0].recording
        elsewhere = [each for recording in unhashed for each in self._of_recording[recording] if fits(each)]
        named = [each for each in elsewhere if path.as_posix().endswith(f"/{each.name}")]
        for candidates in (named, [each for each in elsewhere if each.path.name == path.name], elsewhere):
            if len({each.recording for each in candidates}) == 1:
                return candidates[0].recording
        return None
