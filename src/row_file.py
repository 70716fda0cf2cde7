"""A table of float16 in the cache, from which training reads a few rows at a time."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .audio_cache import drop_outdated
from .storage import replacing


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
