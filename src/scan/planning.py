"""From the files that a command found to the scan's new list of files, and those of them that must be read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..common.file_search import Listing
from ..common.logging import log, progress
from ..errors import plural, some
from ..media.audio import UnreadableAudio
from ..media.triggered import read_gaps
from .clock import read_origin
from .identity import stamp_of
from .placing import Placing
from .recognising import Recogniser
from .records import Placement, Recording, Root, Stamp
from .store import ScanStore

NO_ROOT = Root(Path())


def plan(
    store: ScanStore, sources: Sequence[Path], listing: Listing, *, only_these: bool, add_embeddings: bool
) -> list[Placement]:
    """Store which files the tables now list. Returns those that are left to scan. No score is ever removed."""
    recordings = {each.id: each for each in store.recordings()}
    stored = store.placements()
    earlier = [each for each in stored if each.listed]
    present = _recognised(listing.files, recordings, stored)
    unreachable = listing.unreachable | {each.path for each in present if each.message}
    listed = Placing(sources, present, unreachable, recordings).listed(earlier, only_these=only_these)
    in_tables = {each.recording for each in listed}
    unlisted = [each for each in stored if each.recording and each.recording not in in_tables]
    if left_out := [each.name for each in unlisted if each.listed and recordings[each.recording or 0].windows]:
        log.warning(
            f"{plural(len(left_out), 'recording is', 'recordings are')} gone or changed, and now left out of the "
            f"tables: {some(left_out, 3)}. Scores and verdicts are kept, and return with the audio."
        )
    if listed != earlier:
        store.replace_placements(listed + [replace(each, listed=False) for each in unlisted])

    def is_left(file: Placement) -> bool:
        recording = recordings.get(file.recording or 0)
        return recording is None or recording.retry or (add_embeddings and not recording.embedded)

    reachable = {(each.path, each.recording) for each in present if not each.message}
    return [each for each in listed if (each.path, each.recording) in reachable and is_left(each)]


def with_origin(file: Placement) -> Placement:
    """With what its name and header say of when and where it was recorded."""
    origin = read_origin(file.path)
    clock = origin.clock.isoformat() if origin.clock else ""
    try:
        gaps = read_gaps(file.path).tobytes()
    except UnreadableAudio:  # which reading it will report
        gaps = b""
    return replace(file, clock=clock, position=origin.position, gaps=gaps)


def _recognised(
    paths: Sequence[Path], recordings: Mapping[int, Recording], stored: Sequence[Placement]
) -> list[Placement]:
    recognise = Recogniser(recordings, stored)
    # A card's inodes change whenever it is plugged in, so those are left out.
    known = {(each.path, each.recording, each.stamp[:3]): each for each in stored if each.recording}
    present = []
    for path in progress(paths, what="Recognising", unit="file"):
        file = Placement("", path, NO_ROOT, Stamp())
        try:
            if stamp := stamp_of(path):
                recording = recognise(path, stamp)
                file = replace(file, stamp=stamp, recording=recording)
                if same := known.get((path, recording or 0, stamp[:3])):
                    file = replace(same, stamp=stamp, message="", listed=True)
                elif recording:
                    file = with_origin(file)
            else:
                file = replace(file, message="it is a pipe or a device, not a file")
        except OSError as error:
            file = replace(file, recording=None, message=f"it cannot be opened ({error.strerror})")
        present.append(file)
    return present
