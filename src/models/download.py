"""Download published models into the cache, and keep unpacked and converted copies there.

A file's checksum is verified whenever it is used, even if the user put the file there.
"""

import atexit
import hashlib
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from urllib.parse import urlsplit

from ..common.logging import log, progress
from ..common.storage import (
    DRAFT,
    clear_drafts,
    digest,
    files_in,
    read_file_list,
    write_file_list,
    write_text,
)
from ..errors import UserError, first_line
from .pretrained import PUBLISHED, Download

CACHE_VARIABLE = "FIELDMARK_CACHE"
MAX_UNPACKED_BYTES = 2_000_000_000
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # RuntimeError: encrypted or unsupported

CHECKSUMS = "SHA256SUMS"  # in `sha256sum` format; a mirror may serve one, and the cache records downloads in one
OFFLINE_VARIABLE = "HF_HUB_OFFLINE"
TIMEOUTS_S = (5, 60)  # to connect, and between two blocks
TRIES = 4
BUSY = (429, 500, 502, 503, 504)
LONGEST_WAIT_S = 600
MAX_SIZE_RATIO = 3  # how many times its published size a download may reach
MIN_SIZE_LIMIT_BYTES = 50_000_000

_warned_folders: set[Path] = set()  # warn only once, although a scan opens the labels several times


def cache_folder() -> Path:
    from platformdirs import user_cache_path  # imported here because a scan with an export does not need it

    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("fieldmark", appauthor=False)


def checksum(path: Path, algorithm: str = "sha256") -> str:
    """Return a file's hex digest. It is cached while the file is unchanged, since a model is hashed more than once."""
    status = path.stat()
    return _checksum(path.absolute(), algorithm, status.st_ino, status.st_size, status.st_mtime_ns)


@cache
def _checksum(path: Path, algorithm: str, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def model_fingerprint(network: Path, labels: Path) -> str:
    """Return the same value as `storage.fingerprint` of the two files, but from cached checksums."""
    return digest(checksum(network), checksum(labels))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for the write lock on `folder`, clear leftover drafts, and hold the lock. Raise OSError if not writable."""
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


def build_in_cache(kind: str, name: str, make: Callable[[Path], None]) -> Path:
    """Return the cache folder `kind/name`, calling `make` to fill it if it is missing or one of its files has changed.

    If the cache cannot be written, warn and fill a temporary folder instead.
    """
    folder = cache_folder() / kind / name
    if _is_intact(folder):
        return folder
    try:
        with locked(folder.parent), TemporaryDirectory(prefix=DRAFT, dir=folder.parent) as scratch:
            if not _is_intact(folder):
                (draft := Path(scratch, "result")).mkdir()
                make(draft)
                write_file_list(draft, _crc_of_files(draft))
                if folder.exists():
                    folder.rename(Path(scratch, "damaged"))
                draft.rename(folder)
    except OSError as error:
        log.warning(
            f"{folder.parent} cannot be written ({error.strerror or first_line(error)}), so the model is {kind} again "
            f"for each command. Set {CACHE_VARIABLE} to a writable folder."
        )
        folder = Path(mkdtemp(prefix="fieldmark-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        make(folder)
    return folder


def unpacked(archive: Path, patterns: Sequence[str]) -> Path:
    """Unpack the zip members that match `patterns` (like `labels/*.txt`, at any depth) and return the cached folder."""

    def unpack(folder: Path) -> None:
        with zipfile.ZipFile(archive) as source:
            members = members_of(source, patterns)
            if sum(member.file_size for member in members.values()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{archive} unpacks to more than {MAX_UNPACKED_BYTES / 1e9:g} GB, which is the limit.")
            for place, member in members.items():
                (folder / place).parent.mkdir(exist_ok=True)
                with source.open(member) as packed, (folder / place).open("wb") as file:
                    shutil.copyfileobj(packed, file)

    try:
        with zipfile.ZipFile(archive) as source:
            listing = [(place, member.CRC, member.file_size) for place, member in members_of(source, patterns).items()]
        return build_in_cache("unpacked", digest(*listing), unpack)
    except ZIP_ERRORS as error:
        raise UserError(f"{archive} is cut short or damaged ({first_line(error)}). Download it again.") from None


def members_of(archive: zipfile.ZipFile, patterns: Sequence[str]) -> dict[str, zipfile.ZipInfo]:
    """Return the members that match `patterns`, keyed by unpacked path: the pattern's folder plus the file name."""
    members = {}
    for member in archive.infolist():
        path = PurePosixPath(member.filename.replace("\\", "/"))
        if not member.is_dir() and not path.name.startswith(".") and ":" not in path.name:
            for pattern in filter(path.match, patterns):
                members[str(PurePosixPath(pattern).with_name(path.name))] = member
    return members


def _is_intact(folder: Path) -> bool:
    """Check that the files in a cache folder still have the CRCs that were recorded when it was filled."""
    with suppress(OSError):
        return bool(listed := read_file_list(folder)) and listed == _crc_of_files(folder)
    return False


def _crc_of_files(folder: Path) -> dict[str, str]:
    """Return the CRC of each file. Every scan starts with this, and a CRC is several times as fast as SHA-256."""
    crcs = {}
    for name in files_in(folder):
        if not Path(name).name.startswith("."):
            crc = 0
            with (folder / name).open("rb") as file:
                while block := file.read(2**20):
                    crc = zlib.crc32(block, crc)
            crcs[name] = f"{crc:08x}"
    return crcs


class _DownloadError(Exception):
    """A failed download. The message gives the cause in words that can be shown to the user."""


def cache_path(download: Download) -> Path:
    """Return the file's path in the cache."""
    return cache_folder() / download.model / download.name


def address_of(download: Download, mirror: str = "") -> str:
    """Return the file's URL at `mirror`, or else at its publisher."""
    return f"{mirror or download.publisher.address}/{download.folder}/{download.name}"


def is_cached(download: Download) -> bool:
    path = cache_path(download)
    return path.is_file() and _is_valid_download(path, download, _recorded_checksums(path.parent).get(download.name))


def megabytes(downloads: Sequence[Download]) -> str:
    """Format the total size of the downloads, such as "182 MB"."""
    return f"{max(sum(download.size_bytes for download in downloads) / 1e6, 1):,.0f} MB"


def fetch(downloads: Sequence[Download], what: str, way_out: str = "") -> list[Path]:
    """Return the cached paths of one model's files, downloading any that are missing.

    Messages call the files `what`, and `way_out` is extra advice to show if a download fails.
    """
    paths = [cache_path(file) for file in downloads]
    folder = paths[0].parent
    if not all(map(is_cached, downloads)):
        try:
            with locked(folder):
                _fetch_missing([file for file in downloads if not is_cached(file)], what, way_out)
        except OSError as error:
            raise UserError(
                f"{what} cannot be stored in {folder}: {error.strerror or first_line(error)}. "
                f"Set {CACHE_VARIABLE} to a writable folder with {megabytes(downloads)} free."
            ) from None
    others = [file.name for file in downloads if not _matches_published(cache_path(file), file)]
    if others and folder not in _warned_folders:
        _warned_folders.add(folder)
        log.warning(
            f"this is not the publisher's {what}: only {folder / CHECKSUMS} verifies {', '.join(others)}. "
            "Delete that folder to fetch the publisher's files."
        )
    return paths


def _fetch_missing(missing: Sequence[Download], what: str, way_out: str) -> None:
    if not missing:
        return
    first = missing[0]
    folder = cache_path(first).parent
    for path in filter(Path.exists, map(cache_path, missing)):
        log.warning(
            f"{path} is cut short, damaged or not the publisher's file, so it is not used. "
            f"To use it anyway, give its path as the model, or list it in {folder / CHECKSUMS}."
        )
    host = urlsplit(address_of(first, _mirror(first))).hostname
    if _may_download(first):
        licence = first.licence or PUBLISHED[first.model].licence
        log.info(f"Fetching {what} ({megabytes(missing)}, {licence}) from {host} into {folder}")
    for index, download in enumerate(missing):
        try:
            _download(download)
        except _DownloadError as cause:
            listing = "".join(f"\n  {address_of(file)}" for file in missing[index:])
            raise UserError(
                f"{what} could not be fetched from {host}: {cause}. Try again, or put these files, as they are, "
                f"in {folder}:{listing}" + (f"\n{way_out}" if way_out else "")
            ) from None


def _download(download: Download) -> None:
    """Download one file from its mirror or publisher into the cache, verify it, and record its checksum."""
    import requests  # slow to import, and seldom needed

    if not _may_download(download):
        raise _DownloadError(f"{OFFLINE_VARIABLE} is set")
    mirror = _mirror(download)
    path = cache_path(download)
    part = path.with_name(f".{path.name}.part")  # it outlasts a failure, so that the next command goes on from there
    try:
        with _session() as session:
            mirror_sha256 = _mirror_checksums(session, mirror).get(download.name) if mirror else None
            _transfer(session, download, part)
    except requests.HTTPError as error:
        status = getattr(error.response, "status_code", "unknown")
        raise _DownloadError(f"the server returned status {status} for {download.name}") from None
    except requests.exceptions.SSLError:
        raise _DownloadError("its certificate is not trusted (behind a proxy, set REQUESTS_CA_BUNDLE)") from None
    except (requests.ConnectionError, requests.Timeout):
        raise _DownloadError("there is no connection") from None
    except (requests.RequestException, ValueError) as error:
        raise _DownloadError(f"the request cannot be made ({type(error).__name__})") from None
    if not _is_valid_download(part, download, mirror_sha256):
        part.unlink()
        hint = f" (a mirror must list modified files in {CHECKSUMS})" if mirror and not mirror_sha256 else ""
        raise _DownloadError(f"{download.name} arrived cut short or corrupt, and was discarded{hint}")
    # Record the checksum first, so that the file is never in the cache without it.
    recorded = _recorded_checksums(path.parent) | {download.name: checksum(part)}
    write_text(path.with_name(CHECKSUMS), "".join(f"{value}  {name}\n" for name, value in recorded.items()))
    part.replace(path)


def _session() -> Any:
    """Return an HTTP session that names fieldmark, as Zenodo asks, and waits and tries again if a server is busy."""
    from importlib.metadata import version

    import requests
    from urllib3.util import Retry

    class AnnouncedRetry(Retry):
        def get_retry_after(self, response: Any) -> float | None:
            if wait_s := min(super().get_retry_after(response) or 0, LONGEST_WAIT_S):
                log.info(f"The server asks for a pause, so the download goes on in {wait_s:.0f} s")
            return wait_s

    retry = AnnouncedRetry(TRIES, connect=1, other=0, status_forcelist=BUSY, backoff_factor=1, raise_on_status=False)
    session = requests.Session()
    session.headers.update({"User-Agent": f"fieldmark/{version('fieldmark')}", "Accept-Encoding": "identity"})
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
    return session


def _transfer(session: Any, download: Download, part: Path) -> None:
    """Fetch what `part` lacks of a file. A stall or a broken connection is resumed, as long as that brings more."""
    import requests

    furthest = failures = 0
    with progress(what=download.name, unit="B", total=download.size_bytes, unit_scale=True) as bar:
        while failures < TRIES:
            stored = part.stat().st_size if part.exists() else 0
            headers = {"Range": f"bytes={stored}-"} if stored else {}
            address = address_of(download, _mirror(download))
            with session.get(address, headers=headers, stream=True, timeout=TIMEOUTS_S) as response:
                if stored and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return
                response.raise_for_status()
                resumes = response.status_code == HTTPStatus.PARTIAL_CONTENT
                with part.open("ab" if resumes else "wb") as file, suppress(requests.RequestException):
                    for block in response.iter_content(2**16):
                        file.write(block)
                        bar.update(file.tell() - bar.n)
                        if file.tell() > max(MAX_SIZE_RATIO * download.size_bytes, MIN_SIZE_LIMIT_BYTES):
                            file.truncate(0)
                            raise _DownloadError(f"{download.name} is far larger than the published file")
                    return
            failures = 0 if part.stat().st_size > furthest else failures + 1
            furthest = max(furthest, part.stat().st_size)
    raise _DownloadError(f"the download of {download.name} was cut short {TRIES} times")


def _is_valid_download(path: Path, download: Download, stated_sha256: str | None) -> bool:
    """Check a file against its published checksum, or else against `stated_sha256`."""
    return _matches_published(path, download) or (bool(stated_sha256) and checksum(path) == stated_sha256)


def _matches_published(path: Path, download: Download) -> bool:
    algorithm, _, value = download.checksum.partition(":")
    return checksum(path, algorithm) == value


def _mirror(download: Download) -> str:
    """Return the address of the user's mirror, or "" if none is set. Only a mirror may supply its own checksums."""
    address = os.environ.get(download.publisher.variable, "").strip().rstrip("/")
    if address and not re.match(r"https?://[\w\[]", address, re.IGNORECASE):
        raise UserError(f"{download.publisher.variable} must be an address that starts with http:// or https://.")
    return "" if address == download.publisher.address else address


def _may_download(download: Download) -> bool:
    return bool(_mirror(download)) or os.environ.get(OFFLINE_VARIABLE, "").lower() not in ("1", "true", "yes", "on")


def _mirror_checksums(session: Any, mirror: str) -> dict[str, str]:
    response = session.get(f"{mirror}/{CHECKSUMS}", timeout=TIMEOUTS_S)
    return _parse_checksums(response.text) if response.ok else {}


def _recorded_checksums(folder: Path) -> dict[str, str]:
    path = folder / CHECKSUMS
    return _parse_checksums(path.read_text("utf-8-sig", "replace")) if path.is_file() else {}


def _parse_checksums(text: str) -> dict[str, str]:
    lines = re.findall(r"^([0-9a-fA-F]{64}) +\*?(\S.*?)\r?$", text, re.MULTILINE)
    return {PurePosixPath(name).name: value.lower() for value, name in lines}
