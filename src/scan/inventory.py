"""Decide which files a scan lists, under which names, and which of them still need scoring.

Inside the folders that a command names, files are listed under their current names, and deleted files keep their
results. Files that were scanned in other folders stay listed. So do the files of an earlier memory card: a folder
counts as a new card when it no longer holds any of the recordings that were scanned there.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

from ..common.file_search import Listing, common_folder, name_from, printable, site_folder, site_name
from ..common.logging import log, progress
from ..common.machine import group_by
from ..errors import UserError, plural, some
from ..media.audio import stem_of
from ..media.audio_file import UnreadableAudio, read_gaps, stated_seconds
from .file_identity import Recogniser, read_stamp
from .origin import read_origin
from .records import FileEntry, Root, Stamp, StoredRecording
from .sites import default_site
from .store import ScanStore

WAY_OUT = "To list only what is in the folders that you name, add --only-these."
SAME_LENGTH_S = 0.2  # the length in a compressed file's header includes padding
Folder = tuple[Root, Path]

NO_ROOT = Root(Path())


class FileMatcher:
    """A matcher of the files that a command found (`present`, still without name and root) to the earlier ones."""

    def __init__(
        self,
        sources: Sequence[Path],
        present: Sequence[FileEntry],
        unreachable: set[Path],
        recordings: Mapping[int, StoredRecording],
    ) -> None:
        self._sources = sources
        self._present = present
        self._unreachable = unreachable
        self._recordings = recordings
        self._folders = {path for path in sources if path.is_dir()}
        self._named_files = set(sources) - self._folders
        self._distinct = {key for key, recording in recordings.items() if _is_distinct(recording)}
        self._seen = {file.recording for file in present}
        self._found = self._seen & self._distinct
        self._ancestors = cache(lambda folder: (folder, *folder.parents))

    def listed(self, earlier: Sequence[FileEntry], *, only_these: bool) -> list[FileEntry]:
        """Return the files to list in the tables, each with its name and root, given the `earlier` listing."""
        offline = [file for file in earlier if self._is_in_sources(file) and self._is_unreachable(file)]
        offline_paths = {file.path for file in offline}
        arrived = {(file.path.name, file.recording) for file in self._arrived(earlier) if file.recording in self._found}
        offline = [file for file in offline if (file.path.name, file.recording) not in arrived]
        if offline:
            names = some((file.name for file in offline), 3)
            log.warning(f"{plural(len(offline), 'file')} cannot be reached, and earlier results are kept: {names}")
        present = [file for file in self._present if file.path not in offline_paths]
        if only_these:
            files = [*present, *{file.path: file for file in offline}.values()]
            return _assign_names([(Root(common_folder(self._sources)), files)], [])
        inside = [file for file in earlier if self._is_in_sources(file) and file.path not in offline_paths]
        elsewhere = [file for file in earlier if not self._is_in_sources(file)]
        staying = self._staying_elsewhere(elsewhere, inside)
        if staying:
            log.info(f"{plural(len(staying), 'file')} scanned earlier in other folders will stay listed. {WAY_OUT}")
        kept = offline + staying
        roots = list(dict.fromkeys(file.root for file in (*kept, *inside)))
        if not roots:
            return _assign_names([(Root(common_folder(self._sources)), present)], [])
        drive_of = self._drive_finder(roots, present)
        now = group_by(present, lambda file: drive_of(file.path.parent))
        before = group_by(inside, lambda file: drive_of(file.path.parent))
        groups = []
        unplaced = list[Path]()
        for drive in sorted(now.keys() | before.keys()):
            root, cards = self._root_and_cards(drive, now[drive], before[drive], offline, roots)
            kept += cards
            if cards and not now[drive]:
                log.warning(f"{drive} is empty or gone, and its earlier results are kept. {WAY_OUT}")
            elif root:
                groups.append((root, now[drive]))
            elif now[drive]:
                unplaced.append(drive)
        for drive in unplaced:
            ids = {file.recording for file in now[drive]} & self._distinct
            labels = [file.root.label for file in elsewhere if file.recording in ids and file.root not in roots][:1]
            root = _new_root(drive, now[drive], roots, [*groups, *_group_by_root(kept).items()], labels)
            roots.append(root)
            groups.append((root, now[drive]))
            if root.card > 1:
                under = f", with names and sites under {root.label}" if root.label else ""
                log.warning(
                    f"{drive} holds none of the recordings that were scanned there, so it is taken for another card, "
                    f"and added to the scan{under}. If all are from one site, give --sites a row with the folder *. "
                    f"{WAY_OUT}"
                )
        return _assign_names(groups, kept)

    def _is_in_sources(self, file: FileEntry) -> bool:
        return file.path in self._named_files or not self._folders.isdisjoint(self._ancestors(file.path.parent))

    def _is_unreachable(self, file: FileEntry) -> bool:
        if not self._unreachable or not file.recording:
            return False
        return file.path in self._unreachable or not self._unreachable.isdisjoint(self._ancestors(file.path.parent))

    def _arrived(self, earlier: Sequence[FileEntry]) -> list[FileEntry]:
        """Return the present files whose path and recording are not together in `earlier`."""
        known = {(file.path, file.recording) for file in earlier}
        return [file for file in self._present if (file.path, file.recording) not in known]

    def _staying_elsewhere(self, elsewhere: Sequence[FileEntry], inside: Sequence[FileEntry]) -> list[FileEntry]:
        """Return the files from `elsewhere` that stay listed: all but moved files and folders that were copied here."""
        arrived = self._arrived(inside)
        names = {(file.path.name, file.recording) for file in arrived}
        recordings = {file.recording for file in arrived} & self._distinct
        staying = []
        for files in _group_by_root(elsewhere).values():
            distinct = [file for file in files if file.recording in self._distinct]
            if distinct and all((file.path.name, file.recording) in names for file in distinct):
                continue
            moved = {file.name for file in distinct if file.recording in recordings and not is_there(file)}
            folder_moved = moved and 2 * len(moved) >= len(distinct)
            staying += [file for file in files if file.name not in moved and (not folder_moved or is_there(file))]
        return staying

    def _drive_finder(self, roots: Sequence[Root], present: Sequence[FileEntry]) -> Callable[[Path], Path]:
        """Return a function that maps a folder to its drive: the nearest folder that may be swapped as a whole."""
        drives = self._folders | {path.parent for path in self._named_files} | {root.path for root in roots}
        folders = {file.path.parent for file in present}
        ancestors = {ancestor for folder in folders for ancestor in self._ancestors(folder)}
        inner = (folder for folder in ancestors if not self._folders.isdisjoint(folder.parents))
        drives |= {folder for folder in inner if os.path.ismount(folder) or folder.is_symlink()}
        return cache(lambda folder: next(ancestor for ancestor in self._ancestors(folder) if ancestor in drives))

    def _root_and_cards(
        self,
        drive: Path,
        files: Sequence[FileEntry],
        before: Sequence[FileEntry],
        offline: Sequence[FileEntry],
        roots: Sequence[Root],
    ) -> tuple[Root | None, list[FileEntry]]:
        """Return the earlier root of the files on `drive` (or None), and the files of removed cards, which are kept."""
        ids = {file.recording for file in files} & self._distinct
        still_there = [file for file in before if file.recording in ids]
        still_there += [file for file in offline if drive in self._ancestors(file.path.parent)]
        votes = Counter(file.root for file in still_there)
        root = votes.most_common(1)[0][0] if votes and files else None
        cards = []
        for other in {file.root for file in before} - {root}:
            card = [file for file in before if file.root == other]
            if self._is_card_removed(card, files):
                cards += [file for file in card if file.recording not in self._found]
        if root is None:
            above = [known for known in roots if known.path in self._ancestors(drive)]
            nearest = max((len(known.path.parts) for known in above), default=0)
            occupied = {file.root for file in cards}
            root = next((known for known in above if len(known.path.parts) == nearest and known not in occupied), None)
        return root, cards

    def _is_card_removed(self, card: Sequence[FileEntry], files: Sequence[FileEntry]) -> bool:
        """Check whether a card was removed: most of its recordings are missing, and `files` are in its place."""
        now = {file.path: file for file in files}
        if len(card) == 1 and card[0].path in now and self._is_edited(card[0], now[card[0].path]):
            return False
        scored = [file for file in card if file.recording in self._recordings and self._recording(file).windows]
        scored = [file for file in scored if file.path not in now or not self._has_grown(file, now[file.path])]
        evidence = [file for file in scored if file.recording in self._distinct] or scored
        return 2 * sum(file.recording not in self._seen for file in evidence) > len(evidence)

    def _recording(self, file: FileEntry) -> StoredRecording:
        return self._recordings[file.recording or 0]

    def _has_grown(self, before: FileEntry, now: FileEntry) -> bool:
        """Check whether an incomplete file has grown, as one does that was still being recorded or copied."""
        return self._recording(before).status != "ok" and now.stamp.size > before.stamp.size

    def _is_edited(self, before: FileEntry, now: FileEntry) -> bool:
        """Check whether a card's only file was edited, not swapped: it was named directly, or its duration changed."""
        if now.path in self._named_files or before.recording not in self._recordings:
            return True
        if now.stamp.size == before.stamp.size:
            return False
        return abs(stated_seconds(now.path) - self._recording(before).seconds) > SAME_LENGTH_S


def with_gone_files(
    listed: Sequence[FileEntry], earlier: Sequence[FileEntry], recordings: Mapping[int, StoredRecording]
) -> list[FileEntry]:
    """Return `listed` plus the `earlier` files whose audio is gone. If their folder has moved, they move with it.

    A file counts as changed, not gone, if a listed file has its name, in any format, and no different start time.
    """
    ids = {file.recording for file in listed}
    lost = [
        file for file in earlier if file.recording and file.recording not in ids and recordings[file.recording].windows
    ]
    if not lost:
        return list(listed)
    moves = _moved_folders(earlier, listed, recordings)
    namesakes = {(file.root, file.path.parent, stem_of(file.path.name)): file for file in listed}
    groups = []
    for file in lost:
        folder = next((folder for folder in file.path.parents if (file.root, folder) in moves), file.path.parent)
        root, target = moves.get((file.root, folder), (file.root, folder))
        path = target / file.path.relative_to(folder)
        namesake = None if file.gone else namesakes.get((root, path.parent, stem_of(path.name)))
        if namesake is None or _has_other_start_time(namesake, file):
            groups.append((root, [replace(file, path=path, gone=True)]))
    return _assign_names(groups, listed)


def list_merged_files(
    merged: Sequence[FileEntry], earlier: Sequence[FileEntry], recordings: Mapping[int, StoredRecording]
) -> list[FileEntry]:
    """List the files of the `merged` shards together with the `earlier` files of the scan they are merged into."""
    ids = {file.recording for file in merged}
    others = [file for file in earlier if file.recording and file.recording not in ids]
    if not merged or not others:
        return [*merged, *others]
    votes = Counter(
        file.root for file in earlier if file.recording in ids and _is_distinct(recordings.get(file.recording or 0))
    )
    path = merged[0].root.path
    if votes:
        root = votes.most_common(1)[0][0]
    else:
        root = _new_root(path, merged, [file.root for file in others], list(_group_by_root(others).items()), [""])
    listed = _assign_names([(root._replace(path=path), merged)], [file for file in others if file.root != root])
    return with_gone_files(listed, earlier, recordings)


def _is_distinct(recording: StoredRecording | None) -> bool:
    """Check whether a recording can identify its card. Empty and silent files cannot, as every card has the same."""
    return recording is not None and recording.dead_windows < recording.windows


def _moved_folders(
    earlier: Sequence[FileEntry], listed: Sequence[FileEntry], recordings: Mapping[int, StoredRecording]
) -> dict[Folder, Folder]:
    """Find where each earlier folder is now, by where most of its remaining recordings are."""
    now = {file.recording: file for file in listed}
    unmoved = {(file.path, file.recording): file for file in listed}
    votes = defaultdict[Folder, Counter[Folder]](Counter)
    for old in earlier:
        if (new := unmoved.get((old.path, old.recording)) or now.get(old.recording)) and _is_distinct(
            recordings.get(old.recording or 0)
        ):
            for before, after in zip(old.path.parents, new.path.parents, strict=False):
                votes[old.root, before][new.root, after] += 1
                if before.name != after.name or before == old.root.path or after == new.root.path:
                    break
    moves = {folder: targets.most_common(1)[0][0] for folder, targets in votes.items()}
    taken_over = {target for folder, target in moves.items() if target != folder}
    roots = {file.root for file in listed}
    # A folder that still exists has not moved, even if its files have.
    return {
        folder: target if folder in taken_over or folder[0] not in roots or not folder[1].is_dir() else folder
        for folder, target in moves.items()
    }


def _has_other_start_time(file: FileEntry, earlier: FileEntry) -> bool:
    clock = read_origin(file.path).clock if earlier.clock else None
    return clock is not None and clock.isoformat()[:19] != earlier.clock[:19]


def _new_root(
    drive: Path,
    files: Sequence[FileEntry],
    roots: Sequence[Root],
    others: Sequence[tuple[Root, Sequence[FileEntry]]],
    preferred: Sequence[str],
) -> Root:
    """Return a root for new files, labelled so that no two different folders or sites get the same name."""
    taken = set[tuple[str, object]]().union(*(_places(root, group) for root, group in others))
    names = {name for name, _ in taken}
    drive_name = printable(drive.name) or "drive"
    site = printable(site_name(drive)) or drive_name
    labels = list(preferred)
    if any(root.path.is_relative_to(drive) for root in roots):
        labels.append("")
    card = 1 + max((root.card for root in roots if drive.is_relative_to(root.path)), default=0)
    if card == 1:
        labels += [f"{drive_name}/"] if drive_name == site else [f"{site}/{drive_name}/"]
    labels += [f"{site}-{number}/" for number in range(max(card, 2), card + len(taken) + 2)]
    choices = (Root(drive, label, card) for label in labels)
    return next(root for root in choices if all(pair in taken or pair[0] not in names for pair in _places(root, files)))


def is_there(file: FileEntry) -> bool:
    """Check whether a file is still at its path, unchanged."""
    try:
        stamp = read_stamp(file.path)
    except OSError:
        return False
    return stamp is not None and stamp[:2] == file.stamp[:2] and (not file.stamp.is_unique or stamp == file.stamp)


def _group_by_root(files: Iterable[FileEntry]) -> dict[Root, list[FileEntry]]:
    return group_by(files, lambda file: file.root)


def _name_in_tables(root: Root, path: Path) -> str:
    return root.label + name_from(root.path, path)


def _places(root: Root, files: Iterable[FileEntry]) -> set[tuple[str, object]]:
    """Return a pair of (name in the tables, (folder, card)) for each folder and each site of `files`."""
    places = set[tuple[str, object]]()
    for folder, path in {file.path.parent: file.path for file in files}.items():
        name = _name_in_tables(root, path)
        places.add((name.rpartition("/")[0] + "/", (folder, root.card)))
        places.add((default_site(root, name), (site_folder(folder), root.card)))
    return places


def _assign_names(groups: Iterable[tuple[Root, Iterable[FileEntry]]], kept: Sequence[FileEntry]) -> list[FileEntry]:
    """Give each file a unique name under its group's root. Return them with the `kept` files, sorted by name."""
    listed = {file.name: file for file in kept}
    for root, files in groups:
        for file in files:
            wanted = _name_in_tables(root, file.path)
            choices = (f"{wanted} ({number})" if number > 1 else wanted for number in count(1))
            name = next(choice for choice in choices if choice not in listed)
            listed[name] = replace(file, name=name, root=root)
    return [listed[name] for name in sorted(listed)]


def plan(
    store: ScanStore,
    sources: Sequence[Path],
    listing: Listing,
    *,
    only_these: bool,
    add_embeddings: bool,
    of_other_shards: Sequence[Path] | None = None,
) -> list[FileEntry]:
    """Update the stored list of files, and return the files that still need scoring. No score is ever removed."""
    recordings = {recording.id: recording for recording in store.recordings()}
    stored = store.placements()
    earlier = [file for file in stored if file.listed]
    present = _recognise_files(listing.files, recordings, stored)
    unreachable = listing.unreachable | {file.path for file in present if file.message}
    # All shards must name their files alike, so each shard lists them as a fresh scan would.
    afresh = only_these or of_other_shards is not None
    matcher = FileMatcher(sources, present, unreachable, recordings)
    listed = matcher.listed([file for file in earlier if not file.gone], only_these=afresh)
    moved = set[int | None]()
    if of_other_shards and {file.recording for file in earlier} - {file.recording for file in listed}:
        moved = {file.recording for file in _recognise_files(of_other_shards, recordings, stored)}
    if not only_these:
        listed = with_gone_files(listed, [file for file in earlier if file.recording not in moved], recordings)
    in_tables = {file.recording for file in listed}
    unlisted = [file for file in stored if file.recording and file.recording not in in_tables]
    left_out = [file for file in unlisted if file.listed and file.recording not in moved]
    if names := [file.name for file in left_out if recordings[file.recording or 0].windows]:
        log.warning(
            f"{plural(len(names), 'recording is', 'recordings are')} {'gone or ' * only_these}changed, and now "
            f"left out of the tables: {some(names, 3)}. Their scores and verdicts come back if the audio does."
        )
    if listed != earlier:
        store.replace_file_entries(listed + [replace(file, listed=False) for file in unlisted])

    def needs_scoring(file: FileEntry) -> bool:
        recording = recordings.get(file.recording or 0)
        return recording is None or recording.retry or (add_embeddings and not recording.embedded)

    reachable = {(file.path, file.recording) for file in present if not file.message}
    return [file for file in listed if (file.path, file.recording) in reachable and needs_scoring(file)]


def check_same_card(store: ScanStore, files: Sequence[Path]) -> None:
    """Refuse to continue a shard if none of its recordings is among `files`, which are those of all shards."""
    recordings = {recording.id: recording for recording in store.recordings()}
    stored = store.placements()
    scored = {key for key, audio in recordings.items() if audio.status == "ok" and audio.dead_windows < audio.windows}
    earlier = {file.recording for file in stored if file.listed} & scored
    if earlier and earlier.isdisjoint(file.recording for file in _recognise_files(files, recordings, stored)):
        raise UserError(
            f"{store.folder} holds a shard of another card: none of its recordings is here. Give this card's shards "
            "their own --out, and merge both into one scan. To drop the earlier card, add --only-these."
        )


def with_origin(file: FileEntry) -> FileEntry:
    """Return `file` with the start time, coordinates and recording gaps that its name and header give."""
    origin = read_origin(file.path)
    clock = origin.clock.isoformat() if origin.clock else ""
    try:
        gaps = read_gaps(file.path).tobytes()
    except UnreadableAudio:  # reported later, when the audio is decoded
        gaps = b""
    return replace(file, clock=clock, position=origin.position, gaps=gaps)


def _recognise_files(
    paths: Sequence[Path], recordings: Mapping[int, StoredRecording], stored: Sequence[FileEntry]
) -> list[FileEntry]:
    """Return an entry for each path, with the id of its stored recording if any, or a message if it is unreadable."""
    recognise = Recogniser(recordings, stored)
    # The key leaves out the inode, which changes whenever a card is plugged in.
    known = {(entry.path, entry.recording, entry.stamp[:3]): entry for entry in stored if entry.recording}
    present = []
    for path in progress(paths, what="Recognising", unit="file"):
        file = FileEntry("", path, NO_ROOT, Stamp())
        try:
            if stamp := read_stamp(path):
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
