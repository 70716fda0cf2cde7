"""Files in buckets, such as `s3://bucket/key`, as paths that the rest of the code opens like any other.

Such a path is spelt `/s3:/bucket/key` inside, so that it is absolute and can be stored. `printable` shows its URL.
"""

import errno
import io
import os
import re
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ..errors import UserError, needing

PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
URL = re.compile(rf"^[/\\]?({'|'.join(PACKAGES)}):(?:[/\\]+|$)")
OTHER_URL = re.compile(r"(https?|s?ftp):/")
WAITS_S = (0.5, 1, 2, 4, 8, 15)  # between tries, which is long enough for a server to restart
KEPT_FIELDS = ("type", "size", "LastModified", "mtime", "last_modified", "ETag", "etag")
FIRST_READ_BYTES = 1 << 15
MAX_READ_BYTES = 1 << 23
Result = TypeVar("Result")

_listed: dict[str, dict[str, Any]] = {}  # what the last listing said of each file, by URL
_copies: dict[str, Path] = {}

if TYPE_CHECKING:
    SystemPath = Path
else:
    SystemPath = type(Path())  # Python 3.11 cannot subclass Path itself


def as_path(name: Path | str) -> Path:
    """Return a path for a name that the user gave or that a scan stored, which may be a URL."""
    text = os.fspath(name)
    if OTHER_URL.match(text):
        raise UserError(
            "Recordings can be read from disks and from s3://, gs:// and az://, but not from web addresses."
        )
    if not (match := URL.match(text)):
        return Path(text).expanduser() if text.startswith("~") else Path(text)
    if "@" in text[match.end() :].partition("/")[0]:
        raise UserError("Leave credentials out of the URL. Give them where the provider's own tools look for them.")
    return RemotePath(f"/{match[1]}:/{text[match.end() :]}")


def as_url(text: str) -> str:
    """Spell a remote path as its URL, and leave any other path as it is."""
    match = URL.match(text) if ":" in text[:5] else None
    return f"{match[1]}://{text[match.end() :].replace(os.sep, '/')}" if match else text


def forget_copies() -> None:
    _copies.clear()


class RemotePath(SystemPath):
    """A file or folder in a bucket, which can only be read. A failed request is retried, and then raises OSError."""

    @property
    def url(self) -> str:
        return as_url(str(self))

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        """Return the size and date. The object's version stands in for the inode, so a rescan need not open it."""
        if len(self.parts) < 3:  # above the buckets
            return SimpleNamespace(st_mode=stat.S_IFDIR)
        info = _listed.get(self.url) or self._request(lambda system: system.info(self.url))
        modified = next((info[key] for key in ("LastModified", "mtime", "last_modified") if info.get(key)), None)
        modified_ns = int(modified.timestamp()) * 10**9 if isinstance(modified, datetime) else 0
        version = f"{info.get('ETag') or info.get('etag')} {self.url}"
        return SimpleNamespace(
            st_mode=stat.S_IFREG if info["type"] == "file" else stat.S_IFDIR,
            st_size=info["size"],
            st_mtime=modified_ns / 1e9,
            st_mtime_ns=modified_ns,
            st_ctime_ns=modified_ns + 1,
            st_ino=zlib.crc32(version.encode()) << 32 | zlib.adler32(version.encode()),
        )

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind() != 0

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind() == stat.S_IFREG

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind() == stat.S_IFDIR

    def is_symlink(self) -> bool:
        return False

    def open(
        self, mode: str = "r", buffering: int = -1, encoding: Any = None, errors: Any = None, newline: Any = None
    ) -> Any:
        if mode not in ("r", "rb"):
            raise OSError(errno.EROFS, "fieldmark does not write to buckets", self.url)
        copy = _copies.get(self.url)
        file = copy.open("rb") if copy else io.BufferedReader(_RangeReader(self))
        return file if mode == "rb" else io.TextIOWrapper(file, encoding, errors, newline)

    def files(self) -> Iterator["RemotePath"]:
        """Yield the files under this folder at any depth, from one listing."""
        found = self._request(lambda system: system.find(self.url, detail=True))
        for url in [url for url in _listed if url.startswith(f"{self.url}/")]:
            del _listed[url]
        if found:
            _listed[self.url] = {"type": "directory", "size": 0}
        for key, info in sorted(found.items()):
            if info["type"] == "file" and not key.endswith("/"):
                file = RemotePath(self.parents[-2], key)
                _listed[file.url] = {name: info[name] for name in KEPT_FIELDS if name in info}
                yield file

    def download(self, copy: Path) -> None:
        """Fetch the file to `copy`, which `open` then reads until `discard_copy`."""
        try:
            with _RangeReader(self, MAX_READ_BYTES) as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target, MAX_READ_BYTES)
        except OSError:
            copy.unlink(missing_ok=True)
            raise
        _copies[self.url] = copy

    def discard_copy(self) -> None:
        if copy := _copies.pop(self.url, None):
            copy.unlink(missing_ok=True)

    def read_range(self, start: int, stop: int) -> bytes:
        return self._request(lambda system: system.cat_file(self.url, start=start, end=stop))

    def _kind(self) -> int:
        try:
            return self.stat().st_mode
        except FileNotFoundError:
            return 0

    def _request(self, ask: Callable[[Any], Result]) -> Result:
        """Make a request, with retries. Errors name only their kind, as their text may hold keys and signatures."""
        system = _file_system(self.url.partition(":")[0], os.getpid())
        for wait_s in (*WAITS_S, None):
            try:
                return ask(system)
            except FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "it is not in the bucket", self.url) from None
            except Exception as error:  # the providers' errors share no base class
                kind = type(error).__name__
                if isinstance(error, PermissionError) or "Credential" in kind:
                    raise PermissionError(
                        errno.EACCES, "access was refused: check your credentials", self.url
                    ) from None
                if wait_s is None:
                    break
                time.sleep(wait_s)
        raise OSError(errno.EIO, f"the request failed {len(WAITS_S) + 1} times, with {kind}", self.url)


class _RangeReader(io.RawIOBase):
    """A remote file that is read by ranges, which grow while it is read in order."""

    def __init__(self, path: RemotePath, first_bytes: int = FIRST_READ_BYTES) -> None:
        self._path = path
        self._size = path.stat().st_size
        self._first_bytes = first_bytes
        self._position = 0
        self._start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "a seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        position = self._position
        if position >= self._size:
            return 0
        if not 0 <= position - self._start < len(self._block):
            follows = position == self._start + len(self._block)
            length = max(min(2 * len(self._block), MAX_READ_BYTES) * follows, self._first_bytes, len(buffer))
            self._block = self._path.read_range(position, min(position + length, self._size))
            self._start = position
        part = memoryview(self._block)[position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


@cache
def _file_system(scheme: str, _process: int) -> Any:
    """Connect to a provider, with the credentials of its usual places. A forked process needs its own connection."""
    with needing(PACKAGES[scheme], "remote"):
        import fsspec

        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
