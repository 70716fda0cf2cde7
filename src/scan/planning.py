"""From the files that a command found to the scan's new list of files, and those of them that must be read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..common.file_search import Listing
from ..common.logging import log, progress
from ..errors import UserError, plural, some
from ..media.audio import UnreadableAudio
from ..media.triggered import read_gaps
from .clock import read_origin
from .identity import stamp_of
from .placing import Placing, with_gone_files
from .recognising import Recogniser
from .records import Placement, Recording, Root, Stamp
from .store import ScanStore

NO_ROOT = Root(Path())


def plan(
    store: ScanStore,
    sources: Sequence[Path],
    listing: Listing,
    *,
    only_these: bool,
    add_embeddings: bool,
    of_other_shards: Sequence[Path] | None = None,
) -> list[Placement]:
    """Store which files the tables now list, and return those that are left to scan. No score is ever removed."""
    recordings = {each.id: each for each in store.recordings()}
    stored = store.placements()
    earlier = [each for each in stored if each.listed]
    present = _recognised(listing.files, recordings, stored)
    unreachable = listing.unreachable | {each.path for each in present if each.message}
    # All shards must name their files alike, so each lists them as a fresh scan would.
    afresh = only_these or of_other_shards is not None
    placing = Placing(sources, present, unreachable, recordings)
    listed = placing.listed([file for file in earlier if not file.gone], only_these=afresh)
    moved = set[int | None]()
    if of_other_shards and {file.recording for file in earlier} - {file.recording for file in listed}:
        moved = {file.recording for file in _recognised(of_other_shards, recordings, stored)}
    if not only_these:
        listed = with_gone_files(listed, [file for file in earlier if file.recording not in moved], recordings)
    in_tables = {each.recording for each in listed}
    unlisted = [each for each in stored if each.recording and each.recording not in in_tables]
    left_out = [each for each in unlisted if each.listed and each.recording not in moved]
    if names := [each.name for each in left_out if recordings[each.recording or 0].windows]:
        log.warning(
            f"{plural(len(names), 'recording is', 'recordings are')} {'gone or ' * only_these}changed, and now "
            f"left out of the tables: {some(names, 3)}. Scores and verdicts return with the audio."
        )
    if listed != earlier:
        store.replace_placements(listed + [replace(each, listed=False) for each in unlisted])

    def is_left(file: Placement) -> bool:
        recording = recordings.get(file.recording or 0)
        return recording is None or recording.retry or (add_embeddings and not recording.embedded)

    reachable = {(each.path, each.recording) for each in present if not each.message}
    return [each for each in listed if (each.path, each.recording) in reachable and is_left(each)]


def check_same_card(store: ScanStore, files: Sequence[Path]) -> None:
    """Refuse to continue a shard if none of its recordings is among `files`, which are those of all shards."""
    recordings = {recording.id: recording for recording in store.recordings()}
    stored = store.placements()
    heard = {key for key, each in recordings.items() if each.status == "ok" and each.dead_windows < each.windows}
    earlier = {file.recording for file in stored if file.listed} & heard
    if earlier and earlier.isdisjoint(file.recording for file in _recognised(files, recordings, stored)):
        raise UserError(
            f"{store.folder} holds a shard of another card: none of its recordings is here. Give this card's shards "
            "their own --out, and merge both into one scan. To drop the earlier card, add --only-these."
        )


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
                    file = replace(same, stamp=stamp, message="", listed=True, gone=False)
                elif recording:
                    file = with_origin(file)
            else:
                file = replace(file, message="it is a pipe or a device, not a file")
        except OSError as error:
            file = replace(file, recording=None, message=f"it cannot be opened ({error.strerror})")
        present.append(file)
    return present
