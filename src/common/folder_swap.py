"""Exchange our files in a folder for new ones, all or none, and leave the user's files where they are.

The moves are written to a journal first. While it exists the swap is unfinished, and is undone: at once after an
error or Ctrl-C, and by the next command after a kill. Nothing of the user's enters a folder that is later removed.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from ..errors import UserError, some
from .logging import log

SWAP = ".fieldmark-swap"
JOURNAL = f"{SWAP}/moves.json"
JOURNAL_VERSION = 1
Move = tuple[str, str]  # from and to, relative to the folder


def files_in(folder: Path) -> list[str]:
    """The relative names of plain files at any depth. Links are the user's, and are not followed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file() and not path.is_symlink())


def files_named(folder: Path, wanted: Iterable[str | re.Pattern[str]]) -> list[str]:
    """Those of `files_in` that have one of these names, or match one of these patterns in full."""
    wanted = set(wanted)
    patterns = [each for each in wanted if isinstance(each, re.Pattern)]
    return [name for name in files_in(folder) if name in wanted or any(each.fullmatch(name) for each in patterns)]


def free_name(path: Path) -> Path:
    places = (path.with_stem(f"{path.stem}-kept-{number}") for number in count(1))
    return next(place for place in places if not os.path.lexists(place))


def set_aside(path: Path, why: str) -> None:
    kept = path.rename(free_name(path))
    log.warning(f"{path} {why}, so it is kept as {kept.name}")


def remove_files(folder: Path, names: Collection[str]) -> None:
    """And the folders that this empties."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    _remove_emptied(folder, names)


def swap_in(folder: Path, new: Path, ours: Collection[str], manifest: str = "") -> None:
    """Replace the files `ours` of `folder` by those in `new`. The `manifest` leaves first and arrives last.

    If `new` lies inside `folder`, a swap that fails leaves it whole.
    """
    undo_unfinished_swap(folder)
    try:
        (folder / SWAP).mkdir()
        if not new.is_relative_to(folder):
            new = Path(shutil.move(new, folder / SWAP / "incoming"))
        empty_folders = [Path(at).relative_to(new) for at, folders, files in os.walk(new) if not folders + files]
        leaving, aside, arriving = _plan(folder, new, set(ours), manifest)
        departing = sorted(leaving + aside, key=lambda move: move[0] != manifest)
        _write_journal(folder, departing + arriving)
        for source, target in departing:
            # Where names ignore case, what stood in the way may have left under another spelling.
            if os.path.lexists(folder / source):
                _move(folder, source, target)
        for source, target in arriving:
            _move(folder, source, target)
        (folder / JOURNAL).unlink()
    finally:
        undo_unfinished_swap(folder)
    shutil.rmtree(new, ignore_errors=True)
    _remove_emptied(folder, [source for source, _ in leaving])
    for name in empty_folders:
        with suppress(FileExistsError, NotADirectoryError):
            (folder / name).mkdir(parents=True)
    if aside:
        kept = some((f"{source} as {target}" for source, target in aside), 4)
        log.warning(f"edited, or not ours, and in the way of the new result in {folder}. Kept {kept}")


def undo_unfinished_swap(folder: Path) -> None:
    """Put back what an interrupted `swap_in` had moved. This can itself be interrupted and repeated."""
    if (folder / JOURNAL).is_file():
        for source, target in reversed(_read_journal(folder)):
            if os.path.lexists(folder / target) and not os.path.lexists(folder / source):
                _move(folder, target, source)
            _remove_emptied(folder, [target])
        (folder / JOURNAL).unlink()
    if (folder / SWAP).is_dir():
        shutil.rmtree(folder / SWAP)


def _plan(folder: Path, new: Path, ours: set[str], manifest: str) -> tuple[list[Move], list[Move], list[Move]]:
    """The moves of our old files, of the user's that are in the way, and of the new ones."""
    names = sorted(files_in(new), key=lambda name: name == manifest)
    present = set(files_in(folder))
    unchanged = {
        name for name in present.intersection(names) - {manifest} if filecmp.cmp(folder / name, new / name, False)
    }
    names = [name for name in names if name not in unchanged]
    in_the_way = {_obstacle(folder, name) for name in names} - ours
    leaving = [(name, f"{SWAP}/outgoing/{name}") for name in sorted(ours - unchanged)]
    aside = [(name, free_name(folder / name).relative_to(folder).as_posix()) for name in sorted(in_the_way) if name]
    prefix = new.relative_to(folder).as_posix()
    return leaving, aside, [(f"{prefix}/{name}", name) for name in names]


def _obstacle(folder: Path, name: str) -> str:
    """What has the place of the file `name`, or of a folder above it. Empty if nothing has."""
    for parent in reversed(PurePosixPath(name).parents[:-1]):
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            return str(parent)
    return name if os.path.lexists(folder / name) else ""


def _move(folder: Path, source: str, target: str) -> None:
    (folder / target).parent.mkdir(parents=True, exist_ok=True)
    (folder / source).rename(folder / target)


def _remove_emptied(folder: Path, names: Iterable[str]) -> None:
    parents = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # it is not empty
            (folder / parent).rmdir()


def _write_journal(folder: Path, moves: list[Move]) -> None:
    draft = (folder / JOURNAL).with_suffix(".draft")
    with draft.open("w", encoding="ascii") as file:
        json.dump({"format_version": JOURNAL_VERSION, "moves": moves}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(folder / JOURNAL)


def _read_journal(folder: Path) -> list[Move]:
    with suppress(ValueError, TypeError, KeyError):
        journal = json.loads((folder / JOURNAL).read_bytes())
        moves = [(source, target) for source, target in journal["moves"]]
        paths = [Path(name) for move in moves for name in move]
        if journal["format_version"] == JOURNAL_VERSION and not any(at.anchor or ".." in at.parts for at in paths):
            return moves
    raise UserError(f"{folder / JOURNAL} is damaged, or from a newer fieldmark. Choose a new folder for the result.")
