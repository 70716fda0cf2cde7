"""The cache of what is derived from recordings, and its float16 tables that training reads rows of."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.storage import digest, replacing
from ..errors import UserError

CACHE_VERSION = 2  # part of every entry's name, so raising it makes them all again


@dataclass(frozen=True)
class RowFile:
    """Not kept mapped, as thousands of open maps would exhaust a worker's file handles."""

    path: Path
    rows: int
    width: int
    offset: int

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        count = (self.rows if stop is None else min(stop, self.rows)) - start
        values = np.fromfile(self.path, np.float16, count * self.width, offset=self.offset + 2 * start * self.width)
        return values.reshape(count, self.width).astype(np.float32)


def open_rows(entry: Path) -> RowFile:
    mapped = np.lib.format.open_memmap(entry, mode="r")
    return RowFile(entry, len(mapped), mapped.shape[1], mapped.offset)


def write_rows(entry: Path, rows: np.ndarray) -> None:
    with replacing(entry) as draft:
        np.save(draft, np.ascontiguousarray(rows, np.float16))
    drop_outdated(entry)


def cache_entry(folder: Path, source: Path, settings: object, suffix: str) -> Path:
    """Where what is derived from `source` with `settings` is kept. The name changes when the file does."""
    status = source.stat()
    which = digest(str(source.resolve()), settings, CACHE_VERSION)
    return folder / which[:2] / f"{which}-{digest(status.st_size, status.st_mtime_ns)}{suffix}"


def drop_outdated(entry: Path) -> None:
    """Remove what was derived from earlier versions of the same file."""
    for other in entry.parent.glob(f"{entry.name.partition('-')[0]}-*{entry.suffix}"):
        if other != entry:
            other.unlink(missing_ok=True)


def check_space(cache: Path, needed_bytes: float, doing: str) -> None:
    """Say what a step is about to store, and stop if the disk cannot hold it."""
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    log.info(f"{doing} needs about {needed_bytes / 1e9:.2f} GB in {cache} ({free / 1e9:.0f} GB free)")
    if needed_bytes > free:
        raise UserError(f"There is not enough room in {cache}. Point CACHE_PATH in params.py at a larger disk.")
