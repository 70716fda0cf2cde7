"""The folder in which fetched models lie, and what is made from a model once: unpacked and converted copies."""

import atexit
import hashlib
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp

from ..common.logging import log
from ..common.storage import DRAFT, Format, clear_drafts, digest, read_json, write_json
from ..errors import UserError, first_line

CACHE_VARIABLE = "FIELDMARK_CACHE"
CONTENTS = "contents.json"
CONTENTS_FORMAT = Format("cached files")
MAX_UNPACKED_BYTES = 2_000_000_000
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # the last is for a password, or a rare method


def cache_folder() -> Path:
    from platformdirs import user_cache_path  # a scan with an export has no use for it

    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("fieldmark", appauthor=False)


def checksum(path: Path, algorithm: str = "sha256") -> str:
    """A model is checked and then fingerprinted, so the answer is kept for as long as its file is unchanged."""
    status = path.stat()
    return _checksum(path.absolute(), algorithm, status.st_ino, status.st_size, status.st_mtime_ns)


@cache
def _checksum(path: Path, algorithm: str, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def model_fingerprint(network: Path, labels: Path) -> str:
    """Equal to `storage.fingerprint` of the two."""
    return digest(checksum(network), checksum(labels))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One command at a time writes in `folder`. Raises OSError if none may."""
    from filelock import FileLock, Timeout  # slow to import

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info(f"Waiting for another command that writes in {folder}")
        lock.acquire()
    try:
        clear_drafts(folder)
        yield
    finally:
        lock.release()


def made_once(kind: str, name: str, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills. It is made again if a file in it has changed since."""
    folder = cache_folder() / kind / name
    if _is_intact(folder):
        return folder
    try:
        with locked(folder.parent), TemporaryDirectory(prefix=DRAFT, dir=folder.parent) as scratch:
            if not _is_intact(folder):
                (draft := Path(scratch, "new")).mkdir()
                make(draft)
                write_json(draft / CONTENTS, CONTENTS_FORMAT, {"crc32": _crc_of_files(draft)})
                if folder.exists():
                    folder.rename(Path(scratch, "damaged"))
                draft.rename(folder)
    except OSError as error:
        log.warning(
            f"{folder.parent} cannot be written ({error.strerror or first_line(error)}), so the model is {kind} anew "
            f"for each command. Set {CACHE_VARIABLE} to a folder that can."
        )
        folder = Path(mkdtemp(prefix="fieldmark-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        make(folder)
    return folder


def unpacked(archive: Path, patterns: Sequence[str]) -> Path:
    """A folder with the members that match `patterns`, such as `labels/*.txt`, however deep they lay."""

    def unpack(folder: Path) -> None:
        with zipfile.ZipFile(archive) as source:
            members = members_of(source, patterns)
            if sum(member.file_size for member in members.values()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{archive} unpacks to more than {MAX_UNPACKED_BYTES / 1e9:g} GB, the limit.")
            for place, member in members.items():
                (folder / place).parent.mkdir(exist_ok=True)
                with source.open(member) as packed, (folder / place).open("wb") as file:
                    shutil.copyfileobj(packed, file)

    try:
        with zipfile.ZipFile(archive) as source:
            listing = [(place, member.CRC, member.file_size) for place, member in members_of(source, patterns).items()]
        return made_once("unpacked", digest(*listing), unpack)
    except ZIP_ERRORS as error:
        raise UserError(f"{archive} is cut short or damaged ({first_line(error)}). Download it again.") from None


def members_of(archive: zipfile.ZipFile, patterns: Sequence[str]) -> dict[str, zipfile.ZipInfo]:
    """By their place once unpacked, which is made of a pattern's folder and a plain file name."""
    found = {}
    for member in archive.infolist():
        path = PurePosixPath(member.filename.replace("\\", "/"))
        if not member.is_dir() and not path.name.startswith(".") and ":" not in path.name:
            for pattern in filter(path.match, patterns):
                found[str(PurePosixPath(pattern).with_name(path.name))] = member
    return found


def _is_intact(folder: Path) -> bool:
    try:
        return read_json(folder / CONTENTS, CONTENTS_FORMAT).get("crc32") == _crc_of_files(folder)
    except (OSError, UserError):
        return False


def _crc_of_files(folder: Path) -> dict[str, int]:
    found = {}
    for path in folder.rglob("[!.]*"):
        if path.is_file() and path.name != CONTENTS:
            crc = 0
            with path.open("rb") as file:
                while block := file.read(2**20):
                    crc = zlib.crc32(block, crc)
            found[path.relative_to(folder).as_posix()] = crc
    return found
