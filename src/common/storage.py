"""Atomic writes, and the versions and migrations of stored formats."""

import hashlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np

from ..errors import UserError, first_line
from .folder_swap import files_in, files_named, free_name, swap_in, undo_unfinished_swap
from .logging import log

Content = TypeVar("Content")
DRAFT = ".fieldmark-draft-"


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
        """`content`, which was read from `path` and has that `version`, in today's."""
        if not isinstance(version, int) or version < 1:
            raise UserError(f"{path} has no format version, so fieldmark did not write it.")
        if version > self.version:
            raise UserError(
                f"{path} has version {version} of the {self.name} format, from a newer fieldmark. Upgrade to open it."
            )
        for migration in self.migrations[version - 1 :]:
            content = migration(content)
        return content


FILE_LIST = ".fieldmark-files.json"
FILE_LIST_FORMAT = Format("file list")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a draft beside `path`, which takes its place only if the block ends well.

    A `durable` one is on the disk before that, so that a power cut leaves the old file or the new.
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
def replacing_folder(
    path: Path, ours: Iterable[str | re.Pattern[str]] | None = None, *, manifest: str = ""
) -> Iterator[Path]:
    """The same for a folder that passed `check_folder_free`. Files that we did not write, or that were edited, stay.

    A result lists its files. For an older one that does not, `ours` gives their relative names, or patterns of them;
    without `ours`, they are those with the name of a new file. `manifest` is the file that marks a result as finished.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    undo_unfinished_swap(path)
    with (
        TemporaryDirectory(prefix=DRAFT, dir=path.parent, ignore_cleanup_errors=True) as scratch,
        _in_use(Path(scratch)),
    ):
        (draft := Path(scratch, "result")).mkdir()
        yield draft
        written = {name: fingerprint([draft / name]) for name in files_in(draft)}
        # As ASCII, since a file's name need not be valid Unicode.
        write_text(draft / FILE_LIST, json.dumps({"format_version": FILE_LIST_FORMAT.version, "files": written}))
        if path.exists():
            swap_in(path, draft, _written_by_us(path, written if ours is None else ours), manifest)
        else:
            draft.rename(path)


def is_as_written(folder: Path, name: str) -> bool:
    """Whether the file `name` came with the result in `folder`, and is unchanged since."""
    return _listed_files(folder).get(name) == fingerprint([folder / name])


def _listed_files(folder: Path) -> dict[str, str]:
    """Each file's fingerprint. Empty where the list is missing or damaged."""
    try:
        return dict(read_json(folder / FILE_LIST, FILE_LIST_FORMAT)["files"])
    except (FileNotFoundError, UserError, KeyError, TypeError, ValueError):
        return {}


def _written_by_us(folder: Path, unlisted: Iterable[str | re.Pattern[str]]) -> list[str]:
    if not (listed := _listed_files(folder)):
        return files_named(folder, [FILE_LIST, *unlisted])
    return [FILE_LIST, *(name for name in files_named(folder, listed) if listed[name] == fingerprint([folder / name]))]


def clear_drafts(folder: Path) -> None:
    """Remove what a killed command left half written. A folder that a running command is writing stays."""
    for draft in list(folder.glob(f"{DRAFT}*")):
        if not draft.is_dir():
            draft.unlink(missing_ok=True)
        elif any((draft / name).is_dir() for name in ("new", "old")):  # the first release moved users' files there
            kept = draft.rename(free_name(folder / "interrupted"))
            log.warning(f"an interrupted command may have left files of yours in {kept}. Look, then delete it.")
        elif not _is_in_use(draft):
            shutil.rmtree(draft)


def _in_use(draft: Path) -> AbstractContextManager[object]:
    """Hold a lock on a draft folder, which ends with the process."""
    from filelock import FileLock  # slow to import, and a plain scan writes no folder

    return FileLock(draft / "lock", timeout=0).acquire()


def _is_in_use(draft: Path) -> bool:
    try:
        with _in_use(draft):
            return False
    except TimeoutError:
        return True


def check_folder_free(path: Path, manifest: str, *, overwrite: bool) -> None:
    """Refuse a folder with anything in it, unless it is an earlier result, known by its `manifest`, to replace."""
    if Path.cwd().is_relative_to(path.resolve()):
        raise UserError(f"{path} holds the working folder. Choose a new folder for --out.")
    undo_unfinished_swap(path)
    if (path / manifest).is_file():
        if not overwrite:
            raise UserError(f"{path} holds a finished result. Choose another --out, or add --overwrite.")
    elif path.is_file() or any(path.glob("*")):
        raise UserError(f"{path} holds other things. Choose a new folder for --out.")
    check_writable(path.resolve().with_name(uuid4().hex))


def check_writable(path: Path) -> None:
    """Fail before long work, rather than after it, if the file `path` cannot be written."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file, such as {path / 'result.csv'}.")
    with replacing(probe := path.with_name(f".{uuid4().hex}")) as draft:
        draft.touch()
    probe.unlink()


def digest(*values: object) -> str:
    """A short name for plain values."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def fingerprint(files: Iterable[Path]) -> str:
    """A short digest of the files' contents."""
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
