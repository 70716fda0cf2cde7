"""Atomic writes of files and folders, versioned JSON and array formats, and digests.

Each result folder has a list of the files that fieldmark wrote ("our" files), so that users' files are never replaced.
"""

import filecmp
import hashlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np

from ..errors import UserError, first_line, some
from .logging import log

Content = TypeVar("Content")
DRAFT = ".fieldmark-draft-"

FILE_LIST = ".fieldmark-files.json"  # lists the files of a result folder that we wrote, and so may replace

SWAP = ".fieldmark-swap"
JOURNAL = f"{SWAP}/moves.json"
JOURNAL_VERSION = 1
Move = tuple[str, str]  # source and target, relative to the folder


@dataclass(frozen=True)
class Format:
    """A stored format, declared beside its reader. To change it, append a migration, which raises its version.

    The first migration takes the content of version 1 and returns that of version 2, and so on.
    """

    name: str
    migrations: Sequence[Callable[[Any], Any]] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def migrated(self, path: Path, version: object, content: Content) -> Content:
        """Migrate `content`, which was read from `path` in format `version`, to the current version."""
        if not isinstance(version, int) or version < 1:
            raise UserError(f"{path} has no format version, so fieldmark did not write it.")
        if version > self.version:
            raise UserError(
                f"{path} has version {version} of the {self.name} format, from a newer fieldmark. Upgrade to open it."
            )
        for migration in self.migrations[version - 1 :]:
            content = migration(content)
        return content


FILE_LIST_FORMAT = Format("file list")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and move that draft to `path` only if the block succeeds.

    With `durable`, the draft is first flushed to disk, so that a power cut leaves either the old file or the new one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{DRAFT}{uuid4().hex}{path.suffix}")
    try:
        yield draft
        if durable:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path, *, manifest: str = "") -> Iterator[Path]:
    """Yield a draft folder, whose files replace our files in `path` only if the block succeeds.

    Files that we did not write, or that were edited, are kept. `manifest` is the file that marks a result as finished.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    undo_unfinished_swap(path)
    with (
        TemporaryDirectory(prefix=DRAFT, dir=path.parent, ignore_cleanup_errors=True) as scratch,
        _lock_draft(Path(scratch)),
    ):
        (draft := Path(scratch, "result")).mkdir()
        yield draft
        write_file_list(draft, fingerprints_in(draft))
        if path.exists():
            listed = read_file_list(path)
            ours = [name for name in files_in(path) if name == FILE_LIST or _is_unchanged(path, name, listed)]
            swap_in(path, draft, ours, manifest)
        else:
            draft.rename(path)


def read_file_list(folder: Path) -> dict[str, str]:
    """Return the fingerprint of each file that we wrote into `folder`, or {} if it has no readable file list."""
    try:
        return dict(read_json(folder / FILE_LIST, FILE_LIST_FORMAT)["files"])
    except (FileNotFoundError, UserError, KeyError, TypeError, ValueError):
        return {}


def write_file_list(folder: Path, fingerprints: Mapping[str, str]) -> None:
    # Written as ASCII, since a file's name need not be valid Unicode.
    write_text(folder / FILE_LIST, json.dumps({"format_version": FILE_LIST_FORMAT.version, "files": fingerprints}))


def fingerprints_in(folder: Path) -> dict[str, str]:
    """Return the fingerprint of each file in `folder`, at any depth, without hidden ones."""
    return {
        name: fingerprint([folder / name]) for name in files_in(folder) if not name.rpartition("/")[2].startswith(".")
    }


def is_unedited(folder: Path, name: str) -> bool:
    """Return whether we wrote the file `name` into `folder` and nobody has changed it since."""
    return _is_unchanged(folder, name, read_file_list(folder))


def _is_unchanged(folder: Path, name: str, listed: Mapping[str, str]) -> bool:
    return name in listed and (folder / name).is_file() and listed[name] == fingerprint([folder / name])


def clear_drafts(folder: Path) -> None:
    """Remove the drafts that a killed command left in `folder`, except draft folders that are still being written."""
    for draft in list(folder.glob(f"{DRAFT}*")):
        if not draft.is_dir():
            draft.unlink(missing_ok=True)
        elif any((draft / name).is_dir() for name in ("new", "old")):  # the first release moved users' files there
            kept = draft.rename(free_name(folder / "interrupted"))
            log.warning(f"an interrupted command may have left files of yours in {kept}. Check it, then delete it.")
        elif not _is_in_use(draft):
            shutil.rmtree(draft)


def _lock_draft(draft: Path) -> AbstractContextManager[object]:
    """Lock a draft folder to mark it as in use. The lock is also released if the process dies."""
    from filelock import FileLock  # slow to import, and a plain scan writes no folder

    return FileLock(draft / "lock", timeout=0).acquire()


def _is_in_use(draft: Path) -> bool:
    try:
        with _lock_draft(draft):
            return False
    except TimeoutError:
        return True


def check_folder_free(path: Path, manifest: str, *, overwrite: bool) -> None:
    """Check that `path` is a new or empty folder or, with `overwrite`, an earlier result that has its `manifest`."""
    if Path.cwd().is_relative_to(path.resolve()):
        raise UserError(f"{path} contains the current working folder. Choose a new folder for --out.")
    undo_unfinished_swap(path)
    if (path / manifest).is_file():
        if not overwrite:
            raise UserError(f"{path} holds a finished result. Choose another --out, or add --overwrite.")
    elif path.is_file() or any(path.glob("*")):
        raise UserError(f"{path} holds other things. Choose a new folder for --out.")
    check_writable(path.resolve().with_name(uuid4().hex))


def check_writable(path: Path) -> None:
    """Check that the file `path` can be written, so that a command fails before its long work and not after it."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file, such as {path / 'result.csv'}.")
    with replacing(probe := path.with_name(f".{uuid4().hex}")) as draft:
        draft.touch()
    probe.unlink()


def digest(*values: object) -> str:
    """Return a short hash of plain values."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def fingerprint(files: Iterable[Path]) -> str:
    """Return a short hash of the files' contents."""
    parts = []
    for path in files:
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(*parts)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, stored_as: Format, values: Mapping[str, Any]) -> None:
    document = {"format_version": stored_as.version, **values}
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False, default=str) + "\n")


def read_json(path: Path, stored_as: Format) -> dict[str, Any]:
    try:
        values = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from None
    return stored_as.migrated(path, values.pop("format_version", None), values)


def write_arrays(path: Path, stored_as: Format, **arrays: Any) -> None:
    with replacing(path) as draft:
        np.savez(draft, format_version=stored_as.version, **arrays)


def read_arrays(path: Path, stored_as: Format) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from None
    return stored_as.migrated(path, np.asarray(arrays.pop("format_version", None)).tolist(), arrays)


# --- Replacing our files in a folder atomically, while keeping the user's files
# The moves are written to a journal first. A journal that remains marks an unfinished swap, which is undone at once
# after an error or Ctrl-C, or by the next command after a kill. Users' files never enter a folder that gets removed.


def files_in(folder: Path) -> list[str]:
    """Return the sorted relative names of the regular files at any depth. Links are the user's, and are skipped."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file() and not path.is_symlink())


def files_named(folder: Path, wanted: Iterable[str | re.Pattern[str]]) -> list[str]:
    """Return the files in `folder` whose relative name equals a wanted string or fully matches a wanted pattern."""
    wanted = set(wanted)
    patterns = [pattern for pattern in wanted if isinstance(pattern, re.Pattern)]
    return [name for name in files_in(folder) if name in wanted or any(pattern.fullmatch(name) for pattern in patterns)]


def free_name(path: Path, word: str = "kept") -> Path:
    """Return the first path of the form `NAME-word-N.EXT` beside `path` that does not exist."""
    candidates = (path.with_stem(f"{path.stem}-{word}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def set_aside(path: Path, why: str) -> None:
    """Rename a file to `NAME-kept-N.EXT`, and log a warning with the reason `why`."""
    kept = path.rename(free_name(path))
    log.warning(f"{path} {why}, so it is kept as {kept.name}")


def remove_files(folder: Path, names: Collection[str]) -> None:
    """Remove the named files from `folder`, and the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    _remove_empty_parents(folder, names)


def swap_in(folder: Path, new: Path, ours: Collection[str], manifest: str = "") -> None:
    """Replace the files `ours` in `folder` with the files in `new`, either all of them or none.

    The old `manifest` is moved out first, and the new one is moved in last. If `new` lies inside `folder`, a failed
    swap leaves `new` intact.
    """
    undo_unfinished_swap(folder)
    try:
        (folder / SWAP).mkdir()
        if not new.is_relative_to(folder):
            new = Path(shutil.move(new, folder / SWAP / "incoming"))
        empty_folders = [Path(root).relative_to(new) for root, folders, files in os.walk(new) if not folders + files]
        leaving, aside, arriving = _plan_moves(folder, new, set(ours), manifest)
        departing = sorted(leaving + aside, key=lambda move: move[0] != manifest)
        _write_journal(folder, departing + arriving)
        for source, target in departing:
            # On a case-insensitive file system, this file may already have been moved under another spelling.
            if os.path.lexists(folder / source):
                _move(folder, source, target)
        for source, target in arriving:
            _move(folder, source, target)
        (folder / JOURNAL).unlink()
    finally:
        undo_unfinished_swap(folder)
    shutil.rmtree(new, ignore_errors=True)
    _remove_empty_parents(folder, [source for source, _ in leaving])
    for name in empty_folders:
        with suppress(FileExistsError, NotADirectoryError):
            (folder / name).mkdir(parents=True)
    if aside:
        kept = some((f"{source} as {target}" for source, target in aside), 4)
        log.warning(f"files that you added or edited were in the way of the new result in {folder}. Kept {kept}")


def undo_unfinished_swap(folder: Path) -> None:
    """Move back the files that an interrupted `swap_in` had moved. This can safely be interrupted and repeated."""
    if (folder / JOURNAL).is_file():
        for source, target in reversed(_read_journal(folder)):
            if os.path.lexists(folder / target) and not os.path.lexists(folder / source):
                _move(folder, target, source)
            _remove_empty_parents(folder, [target])
        (folder / JOURNAL).unlink()
    if (folder / SWAP).is_dir():
        shutil.rmtree(folder / SWAP)


def _plan_moves(folder: Path, new: Path, ours: set[str], manifest: str) -> tuple[list[Move], list[Move], list[Move]]:
    """Return three lists of moves: our old files out, the user's files that are in the way aside, and new files in."""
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
    """Return the name of whatever occupies the path `name` or blocks one of its parent folders, or "" if it is free."""
    for parent in reversed(PurePosixPath(name).parents[:-1]):
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            return str(parent)
    return name if os.path.lexists(folder / name) else ""


def _move(folder: Path, source: str, target: str) -> None:
    (folder / target).parent.mkdir(parents=True, exist_ok=True)
    (folder / source).rename(folder / target)


def _remove_empty_parents(folder: Path, names: Iterable[str]) -> None:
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
        if journal["format_version"] == JOURNAL_VERSION and not any(p.anchor or ".." in p.parts for p in paths):
            return moves
    raise UserError(f"{folder / JOURNAL} is damaged, or from a newer fieldmark. Choose a new folder for the result.")
