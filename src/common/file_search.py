"""Find users' files in folders, and name them as the result tables do."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError, some
from .logging import log

HIDDEN_FOLDERS = (".", "__MACOSX", "$RECYCLE.BIN", "System Volume Information")
RESULT_MARK = ".fieldmark-result"  # the clips and pictures in such a folder are ours, and no input
MAX_FILES = 5_000_000


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Files at any depth, in a fixed order, without hidden files and folders."""
    found = list[Path]()
    visited = set[str]()
    for parent, folders, names in os.walk(folder, onerror=_warn, followlinks=True):
        real = os.path.realpath(parent)
        # The first is a link back to a folder above.
        if real in visited or (visited and RESULT_MARK in names):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(HIDDEN_FOLDERS))
        found += [
            Path(parent, name) for name in sorted(names) if not name.startswith(".") and name.lower().endswith(suffixes)
        ]
        if len(found) > MAX_FILES:
            raise UserError(f"{folder} holds more than {MAX_FILES:,} files, the limit. Take a part at a time.")
    return found


def name_files(sources: Sequence[Path | str], suffixes: tuple[str, ...], what: str) -> tuple[Path, dict[str, Path]]:
    """The common folder of `sources`, and their files by their path from it, in the order of those names."""
    paths = [Path(os.path.normpath(Path(source).expanduser().absolute())) for source in sources]
    if not paths:
        raise UserError(f"Name at least one file or folder of {what}.")
    if missing := [source for source, path in zip(sources, paths, strict=True) if not path.exists()]:
        raise UserError(f"There is no file or folder {some(missing)}.")
    try:
        root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    except ValueError:
        raise UserError("These paths are on different drives. Take one drive at a time.") from None
    files = [file for path in paths for file in (find_files(path, suffixes) if path.is_dir() else [path])]
    named = {printable(file.relative_to(root).as_posix()): file for file in files if not file.name.startswith("._")}
    if not named:
        raise UserError(f"There are no {what} in {some(sources)}. Looked for: {' '.join(suffixes)}")
    return root, dict(sorted(named.items()))


def mark_as_result(folder: Path) -> None:
    """Only a folder of our own: marking one of the user's would hide its files from later commands."""
    if not (folder / RESULT_MARK).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} holds other things. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RESULT_MARK).touch()


def printable(name: str | Path) -> str:
    """Bytes of a name that are not UTF-8 as escapes, so that two such names stay apart in a table."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def _warn(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        log.warning(f"the folder {error.filename} cannot be read ({error.strerror}), and is left out")
