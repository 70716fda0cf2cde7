"""Decide which files a scan lists, under which names, and which of them still need scoring.

Inside the folders that a command names, files take their current names, and deleted files keep their results.
Files that were scanned elsewhere stay as they are. So does an earlier memory card, which is recognised as a folder
that holds none of its earlier recordings any more.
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
from ..errors import UserError, plural, some
from ..media.audio import stem_of
from ..media.audio_file import UnreadableAudio, read_gaps, stated_seconds
from .file_identity import Recogniser, stamp_of
from .origin import read_origin
from .records import FileEntry, Root, Stamp, StoredRecording
from .sites import default_site
from .store import ScanStore

WAY_OUT = "To list only what is in the folders that you name, add --only-these."
SAME_LENGTH_S = 0.2  # a compressed file states its length with its padding
Folder = tuple[Root, Path]

NO_ROOT = Root(Path())


class Placing:
    """`present` are the files that a command found, still without name and root."""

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
        self._seen = {each.recording for each in present}
        self._found = self._seen & self._distinct
        self._ancestors = cache(lambda folder: (folder, *folder.parents))

    def listed(self, earlier: Sequence[FileEntry], *, only_these: bool) -> list[FileEntry]:
        """The placements for the tables, given the `earlier` ones."""
        away = [each for each in earlier if self._is_named(each) and self._is_unreachable(each)]
        away_paths = {each.path for each in away}
        arrived = {(each.path.name, each.recording) for each in self._arrived(earlier) if each.recording in self._found}
        away = [each for each in away if (each.path.name, each.recording) not in arrived]
        if away:
            names = some((each.name for each in away), 3)
            log.warning(f"{plural(len(away), 'file')} cannot be reached, and earlier results are kept: {names}")
        present = [each for each in self._present if each.path not in away_paths]
        if only_these:
            files = [*present, *{each.path: each for each in away}.values()]
            return _named([(Root(common_folder(self._sources)), files)], [])
        inside = [each for each in earlier if self._is_named(each) and each.path not in away_paths]
        elsewhere = [each for each in earlier if not self._is_named(each)]
        staying = self._staying_elsewhere(elsewhere, inside)
        if staying:
            log.info(f"{plural(len(staying), 'file')} scanned earlier in other folders will stay listed. {WAY_OUT}")
        kept = away + staying
        roots = list(dict.fromkeys(each.root for each in (*kept, *inside)))
        if not roots:
            return _named([(Root(common_folder(self._sources)), present)], [])
        drive_of = self._drives(roots, present)
        now = _grouped(present, drive_of)
        before = _grouped(inside, drive_of)
        groups = []
        unplaced = list[Path]()
        for drive in sorted(now.keys() | before.keys()):
            root, cards = self._root_and_cards(drive, now[drive], before[drive], away, roots)
            kept += cards
            if cards and not now[drive]:
                log.warning(f"{drive} is empty or gone, and its earlier results are kept. {WAY_OUT}")
            elif root:
                groups.append((root, now[drive]))
            elif now[drive]:
                unplaced.append(drive)
        for drive in unplaced:
            here = {each.recording for each in now[drive]} & self._distinct
            labels = [each.root.label for each in elsewhere if each.recording in here and each.root not in roots][:1]
            root = _new_root(drive, now[drive], roots, [*groups, *_by_root(kept).items()], labels)
            roots.append(root)
            groups.append((root, now[drive]))
            if root.card > 1:
                under = f", with names and sites under {root.label}" if root.label else ""
                log.warning(
                    f"{drive} holds none of the recordings that were scanned there, so it is taken for another card, "
                    f"and added to them{under}. If all are from one site, give --sites a row with the folder *. "
                    f"{WAY_OUT}"
                )
        return _named(groups, kept)

    def _is_named(self, file: FileEntry) -> bool:
        return file.path in self._named_files or not self._folders.isdisjoint(self._ancestors(file.path.parent))

    def _is_unreachable(self, file: FileEntry) -> bool:
        if not self._unreachable or not file.recording:
            return False
        return file.path in self._unreachable or not self._unreachable.isdisjoint(self._ancestors(file.path.parent))

    def _arrived(self, earlier: Sequence[FileEntry]) -> list[FileEntry]:
        known = {(each.path, each.recording) for each in earlier}
        return [each for each in self._present if (each.path, each.recording) not in known]

    def _staying_elsewhere(self, elsewhere: Sequence[FileEntry], inside: Sequence[FileEntry]) -> list[FileEntry]:
        """Without the files that have moved into the named folders, and without folders that were copied there."""
        arrived = self._arrived(inside)
        names = {(each.path.name, each.recording) for each in arrived}
        recordings = {each.recording for each in arrived} & self._distinct
        staying = []
        for files in _by_root(elsewhere).values():
            distinct = [each for each in files if each.recording in self._distinct]
            if distinct and all((each.path.name, each.recording) in names for each in distinct):
                continue
            moved = {each.name for each in distinct if each.recording in recordings and not is_there(each)}
            folder_moved = moved and 2 * len(moved) >= len(distinct)
            staying += [each for each in files if each.name not in moved and (not folder_moved or is_there(each))]
        return staying

    def _drives(self, roots: Sequence[Root], present: Sequence[FileEntry]) -> Callable[[Path], Path]:
        """The folders that may each be plugged in or swapped as a whole."""
        drives = self._folders | {path.parent for path in self._named_files} | {root.path for root in roots}
        folders = {each.path.parent for each in present}
        above = {above for folder in folders for above in self._ancestors(folder)}
        inner = (folder for folder in above if not self._folders.isdisjoint(folder.parents))
        drives |= {folder for folder in inner if os.path.ismount(folder) or folder.is_symlink()}
        return cache(lambda folder: next(each for each in self._ancestors(folder) if each in drives))

    def _root_and_cards(
        self,
        drive: Path,
        files: Sequence[FileEntry],
        before: Sequence[FileEntry],
        away: Sequence[FileEntry],
        roots: Sequence[Root],
    ) -> tuple[Root | None, list[FileEntry]]:
        """The earlier root that the files of `drive` belong to, if any, and the files of other cards, which stay."""
        here = {each.recording for each in files} & self._distinct
        still_there = [each for each in before if each.recording in here]
        still_there += [each for each in away if drive in self._ancestors(each.path.parent)]
        votes = Counter(each.root for each in still_there)
        root = votes.most_common(1)[0][0] if votes and files else None
        cards = []
        for other in {each.root for each in before} - {root}:
            card = [each for each in before if each.root == other]
            if self._is_taken_out(card, files):
                cards += [each for each in card if each.recording not in self._found]
        if root is None:
            around = [each for each in roots if each.path in self._ancestors(drive)]
            nearest = max((len(each.path.parts) for each in around), default=0)
            occupied = {each.root for each in cards}
            root = next((each for each in around if len(each.path.parts) == nearest and each not in occupied), None)
        return root, cards

    def _is_taken_out(self, card: Sequence[FileEntry], files: Sequence[FileEntry]) -> bool:
        """Whether most of the card's recordings are nowhere to be found, where `files` now lie in its place."""
        now = {each.path: each for each in files}
        if len(card) == 1 and card[0].path in now and self._is_edited(card[0], now[card[0].path]):
            return False
        heard = [each for each in card if each.recording in self._recordings and self._recording(each).windows]
        heard = [each for each in heard if each.path not in now or not self._has_grown(each, now[each.path])]
        witnesses = [each for each in heard if each.recording in self._distinct] or heard
        return 2 * sum(each.recording not in self._seen for each in witnesses) > len(witnesses)

    def _recording(self, file: FileEntry) -> StoredRecording:
        return self._recordings[file.recording or 0]

    def _has_grown(self, before: FileEntry, now: FileEntry) -> bool:
        """As a file does that was still being recorded or copied."""
        return self._recording(before).status != "ok" and now.stamp.size > before.stamp.size

    def _is_edited(self, before: FileEntry, now: FileEntry) -> bool:
        """A lone file that was named by itself, or has another length, is no card."""
        if now.path in self._named_files or before.recording not in self._recordings:
            return True
        if now.stamp.size == before.stamp.size:
            return False
        return abs(stated_seconds(now.path) - self._recording(before).seconds) > SAME_LENGTH_S


def with_gone_files(
    listed: Sequence[FileEntry], earlier: Sequence[FileEntry], recordings: Mapping[int, StoredRecording]
) -> list[FileEntry]:
    """Add the `earlier` files whose audio is gone. They follow their folder, if that has moved.

    A file is not gone but changed if another has its name, in any format, and does not state another time.
    """
    held = {file.recording for file in listed}
    lost = [
        file for file in earlier if file.recording and file.recording not in held and recordings[file.recording].windows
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
        if namesake is None or _is_of_another_time(namesake, file):
            groups.append((root, [replace(file, path=path, gone=True)]))
    return _named(groups, listed)


def beside_earlier(
    merged: Sequence[FileEntry], earlier: Sequence[FileEntry], recordings: Mapping[int, StoredRecording]
) -> list[FileEntry]:
    """List the files of `merged` shards together with the `earlier` ones of the scan that they are merged into."""
    held = {file.recording for file in merged}
    others = [file for file in earlier if file.recording and file.recording not in held]
    if not merged or not others:
        return [*merged, *others]
    known = Counter(
        file.root for file in earlier if file.recording in held and _is_distinct(recordings.get(file.recording or 0))
    )
    path = merged[0].root.path
    if known:
        root = known.most_common(1)[0][0]
    else:
        root = _new_root(path, merged, [file.root for file in others], list(_by_root(others).items()), [""])
    listed = _named([(root._replace(path=path), merged)], [file for file in others if file.root != root])
    return with_gone_files(listed, earlier, recordings)


def _is_distinct(recording: StoredRecording | None) -> bool:
    """Empty and silent files are the same on every card, so they are no sign of which one this is."""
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
    # Where the folder is still there, its files were only put away.
    return {
        folder: target if folder in taken_over or folder[0] not in roots or not folder[1].is_dir() else folder
        for folder, target in moves.items()
    }


def _is_of_another_time(file: FileEntry, earlier: FileEntry) -> bool:
    clock = read_origin(file.path).clock if earlier.clock else None
    return clock is not None and clock.isoformat()[:19] != earlier.clock[:19]


def _new_root(
    drive: Path,
    files: Sequence[FileEntry],
    roots: Sequence[Root],
    others: Sequence[tuple[Root, Sequence[FileEntry]]],
    preferred: Sequence[str],
) -> Root:
    """Choose a label under which the files share no folder with the `others`, and a site only if it is the same."""
    taken = set[tuple[str, object]]().union(*(_places(root, own) for root, own in others))
    names = {name for name, _ in taken}
    own = printable(drive.name) or "drive"
    site = printable(site_name(drive)) or own
    labels = list(preferred)
    if any(root.path.is_relative_to(drive) for root in roots):
        labels.append("")
    card = 1 + max((root.card for root in roots if drive.is_relative_to(root.path)), default=0)
    if card == 1:
        labels += [f"{own}/"] if own == site else [f"{site}/{own}/"]
    labels += [f"{site}-{number}/" for number in range(max(card, 2), card + len(taken) + 2)]
    choices = (Root(drive, label, card) for label in labels)
    return next(root for root in choices if all(each in taken or each[0] not in names for each in _places(root, files)))


def is_there(file: FileEntry) -> bool:
    try:
        stamp = stamp_of(file.path)
    except OSError:
        return False
    return stamp is not None and stamp[:2] == file.stamp[:2] and (not file.stamp.is_unique or stamp == file.stamp)


def _grouped(files: Iterable[FileEntry], drive_of: Callable[[Path], Path]) -> dict[Path, list[FileEntry]]:
    groups = defaultdict(list)
    for each in files:
        groups[drive_of(each.path.parent)].append(each)
    return groups


def _by_root(files: Iterable[FileEntry]) -> dict[Root, list[FileEntry]]:
    groups = defaultdict(list)
    for each in files:
        groups[each.root].append(each)
    return groups


def _name(root: Root, path: Path) -> str:
    return root.label + name_from(root.path, path)


def _places(root: Root, files: Iterable[FileEntry]) -> set[tuple[str, object]]:
    """Pair the name of each folder and site that the files have in the tables with what it stands for."""
    places = set[tuple[str, object]]()
    for folder, path in {file.path.parent: file.path for file in files}.items():
        name = _name(root, path)
        places.add((name.rpartition("/")[0] + "/", (folder, root.card)))
        places.add((default_site(root, name), (site_folder(folder), root.card)))
    return places


def _named(groups: Iterable[tuple[Root, Iterable[FileEntry]]], kept: Sequence[FileEntry]) -> list[FileEntry]:
    listed = {each.name: each for each in kept}
    for root, files in groups:
        for each in files:
            wanted = _name(root, each.path)
            choices = (f"{wanted} ({number})" if number > 1 else wanted for number in count(1))
            name = next(choice for choice in choices if choice not in listed)
            listed[name] = replace(each, name=name, root=root)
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

    def is_left(file: FileEntry) -> bool:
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


def with_origin(file: FileEntry) -> FileEntry:
    """With what its name and header say of when and where it was recorded."""
    origin = read_origin(file.path)
    clock = origin.clock.isoformat() if origin.clock else ""
    try:
        gaps = read_gaps(file.path).tobytes()
    except UnreadableAudio:  # which reading it will report
        gaps = b""
    return replace(file, clock=clock, position=origin.position, gaps=gaps)


def _recognised(
    paths: Sequence[Path], recordings: Mapping[int, StoredRecording], stored: Sequence[FileEntry]
) -> list[FileEntry]:
    recognise = Recogniser(recordings, stored)
    # A card's inodes change whenever it is plugged in, so those are left out.
    known = {(each.path, each.recording, each.stamp[:3]): each for each in stored if each.recording}
    present = []
    for path in progress(paths, what="Recognising", unit="file"):
        file = FileEntry("", path, NO_ROOT, Stamp())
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
