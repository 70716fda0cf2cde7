"""Find users' files in folders, name them as the result tables do, and derive site names from folder paths."""

import os
import re
import stat
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from pathlib import Path, PurePath

from ..errors import UserError, plural, some
from .logging import log
from .remote import RemotePath, as_path, as_url
from .species import folded
from .storage import FILE_LIST, read_file_list

HIDDEN_FOLDERS = (".", "__MACOSX", "$RECYCLE.BIN", "System Volume Information")
FIRST_RESULT_MARK = ".fieldmark-result"  # marks the first release's clip and image folders, which have no file list
MAX_NAME_BYTES = 48  # for each part of a name that we make, because Windows limits a path to 260 characters
MAX_FILES = 5_000_000
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
DAY_IN_PATH = re.compile(
    rf"(?<![^\W_])(?:{_YEAR}([-_./]?){_MONTH}\1{_DAY}|{_DAY}([-_.]){_DAY}\2{_YEAR})(?:[-_T ]\d{{6}})?(?![^\W_])"
)
RECORDER_FOLDER = re.compile(r"data2?", re.IGNORECASE)  # where a Song Meter writes


@dataclass
class Listing:
    """The result of a search: matching files, files with other extensions, and unreachable links and folders."""

    files: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    unreachable: set[Path] = field(default_factory=set)


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files with these suffixes at any depth, in a fixed order, skipping hidden files and folders."""
    return list_folder(folder, suffixes).files


def list_folder(folder: Path, suffixes: tuple[str, ...]) -> Listing:
    """Search a folder as `find_files` does, but also report the other files and the unreachable paths."""
    return _walk([folder], suffixes)


def list_sources(sources: Sequence[Path | str], suffixes: tuple[str, ...], what: str) -> tuple[list[Path], Listing]:
    """Return the absolute paths of `sources`, and a listing of the files that they name or contain."""
    paths = [as_path(os.path.normpath(as_path(source).absolute())) for source in sources]
    if not paths:
        raise UserError(f"Name at least one file or folder of {what}.")
    if missing := [printable(source) for source, path in zip(sources, paths, strict=True) if not path.exists()]:
        raise UserError(f"There is no file or folder {some(missing)}.")
    listing = _walk([path for path in paths if path.is_dir()], suffixes)
    named = [path for path in paths if not path.is_dir() and not path.name.startswith("._")]
    if named:
        listing.files = list(dict.fromkeys(listing.files + named))
    if not listing.files:
        others = f" To use files with other extensions, name them: {some(listing.others, 3)}" if listing.others else ""
        raise UserError(
            f"There are no {what} in {some(map(printable, sources))}. Looked for: {' '.join(suffixes)}{others}"
        )
    return paths, listing


def common_folder(paths: Sequence[Path]) -> Path:
    try:
        return as_path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    except ValueError:
        raise UserError("These paths are on different drives. Process one drive at a time.") from None


def name_files(sources: Sequence[Path | str], suffixes: tuple[str, ...], what: str) -> tuple[Path, dict[str, Path]]:
    """Return the common folder of `sources`, and their files, keyed and sorted by their path relative to it."""
    paths, listing = list_sources(sources, suffixes, what)
    root = common_folder(paths)
    warn_of_skipped_files(listing)
    return root, dict(sorted((name_from(root, file), file) for file in listing.files))


def warn_of_skipped_files(listing: Listing) -> None:
    """Log a warning that counts the skipped files by extension."""
    others = sorted(set(listing.others) - set(listing.files))
    if counts := Counter(printable(file.suffix.lower()) or "none" for file in others):
        kinds = some(f"{suffix} ({count:,})" for suffix, count in counts.most_common())
        files = plural(len(others), "file is passed over for its", "files are passed over for their")
        log.warning(f"{files} extension: {kinds}")


def name_from(folder: Path, file: Path) -> str:
    """Return a file's path relative to `folder`, as printable text with forward slashes."""
    return printable("/".join(file.parts[len(folder.parts) :]))


@lru_cache(maxsize=4096)
def site_folder(folder: PurePath) -> str:
    """Return a folder's path without dates and the recorder's own folder, which name no site. It may be empty."""
    marked = DAY_IN_PATH.sub("\0", folder.as_posix()).split("/")
    parts = (re.sub(r"[-_. ]*\0[-_. ]*", "\0", part).strip("\0").replace("\0", "_") for part in marked)
    return "/".join(part for part in parts if part not in ("", ".") and not RECORDER_FOLDER.fullmatch(part))


def site_name(folder: PurePath) -> str:
    """Return the name of the nearest folder, from `folder` upwards, that is not just a date or a recorder's folder."""
    return site_folder(folder).rpartition("/")[2] or folder.name


def is_result(folder: Path) -> bool:
    """Return whether `folder` is a result folder that fieldmark wrote."""
    return (folder / FILE_LIST).exists() or (folder / FIRST_RESULT_MARK).exists()


def printable(name: str | Path) -> str:
    """Escape the bytes of a name that are not UTF-8, so that two such names stay distinct. Show a URL as typed."""
    return as_url(os.fsencode(name).decode("utf-8", "backslashreplace"))


def portable_name(text: str) -> str:
    """Turn text into a file name that every system accepts and shows."""
    from pathvalidate import sanitize_filename  # slow to import

    name = sanitize_filename(text.encode(errors="replace").decode(), " ", max_len=MAX_NAME_BYTES, fs_encoding="utf-8")
    return " ".join(name.split()).strip(". ") or "_"


def unique_name(name: str, taken: set[str]) -> str:
    """Return a name that is not `taken`, even on a disk that ignores case, by adding a number. Then take it."""
    choices = (name if number == 1 else f"{name} ({number})" for number in count(1))
    choice = next(choice for choice in choices if folded(choice) not in taken)
    taken.add(folded(choice))
    return choice


def _walk(tops: Sequence[Path], suffixes: tuple[str, ...]) -> Listing:
    """List the files under `tops`, visiting each folder once. Links come last, so a folder keeps its real path."""
    listing = Listing()
    visited = set[str]()
    ours = set[Path]()
    for top in tops:
        if isinstance(top, RemotePath):
            _list_remote(top, suffixes, listing)
    folders = deque(sorted((top for top in tops if not isinstance(top, RemotePath)), key=Path.is_symlink))
    while folders:
        folder = folders.popleft()
        if (real := os.path.realpath(folder)) in visited:
            continue
        entries = _entries(folder, listing)
        # Skip the clips and images that fieldmark wrote, unless the user names their folder.
        if folder not in tops and any(entry.name in (FILE_LIST, FIRST_RESULT_MARK) for entry in entries):
            if not (folder / FILE_LIST).exists():
                continue
            ours.update(folder / name for name in read_file_list(folder))
        visited.add(real)
        subfolders: list[Path] = []
        for entry in entries:
            path = folder / entry.name
            if ours and path in ours:
                continue
            kind = _entry_kind(entry)
            if kind == "unreachable":
                listing.unreachable.add(path)
            if kind == "folder":
                if not entry.name.startswith(HIDDEN_FOLDERS):
                    (folders if entry.is_symlink() else subfolders).append(path)
            elif entry.name.startswith("."):
                if kind == "file" and entry.name.lower().endswith(suffixes) and not entry.name.startswith("._"):
                    listing.others.append(path)
            elif not entry.name.lower().endswith(suffixes):
                if kind == "file":
                    listing.others.append(path)
            elif kind == "special":
                log.warning(f"{printable(path)} is a pipe or a device, not a file, and is left out")
            else:
                listing.files.append(path)
        folders.extendleft(reversed(subfolders))
        if len(listing.files) > MAX_FILES:
            raise UserError(f"{some(tops)} holds more than the limit of {MAX_FILES:,} files. Process it in parts.")
    return listing


def _list_remote(top: RemotePath, suffixes: tuple[str, ...], listing: Listing) -> None:
    """Add the files of a folder in a bucket. Those of other kinds are not noted, so that none of them is fetched."""
    known = set(listing.files)
    for file in top.files():
        is_hidden = any(part.startswith(HIDDEN_FOLDERS) for part in file.parts[len(top.parts) :])
        if file.name.lower().endswith(suffixes) and not is_hidden and file not in known:
            listing.files.append(file)


def _entries(folder: Path, listing: Listing) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name. If it cannot be read, record it in `listing` as unreachable."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        listing.unreachable.add(folder)
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            log.warning(f"the folder {error.filename} cannot be read ({error.strerror}), and is left out")
        return []


def _entry_kind(entry: os.DirEntry[str]) -> str:
    try:
        if entry.is_file():
            return "file"
        return "folder" if stat.S_ISDIR(entry.stat().st_mode) else "special"
    except OSError:
        return "unreachable"
