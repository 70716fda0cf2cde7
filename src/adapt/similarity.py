"""One pass over a scan's stored embeddings, for the windows most like some examples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path

import numpy as np

from ..common.logging import log, progress
from ..common.machine import one_thread_for_each_call, usable_cores
from ..models.adapted import unit_rows
from ..scan.packing import BLOCK_WINDOWS, Embedded, joined
from ..scan.records import ScannedFile
from ..scan.store import DamagedScores, ScanStore, open_store

MIN_SPREAD = 0.1  # of the mean spread; a feature that hardly varies must not decide
PART_WINDOWS = 50_000
MAX_THREADS = 4  # more only wait for the disk
HIT = np.dtype([("file", "i4"), ("window", "i4"), ("similarity", "f4")])


class Likeness:
    """The cosine with some examples, once each feature is centred and scaled as it is over the archive."""

    def __init__(self, archive: np.ndarray, examples: Sequence[np.ndarray]) -> None:
        mean = archive.mean(axis=0)
        spreads = archive.std(axis=0)
        spreads = spreads + (MIN_SPREAD * spreads.mean() or 1)
        # In a clip's mean, the windows that stand out from the archive count most.
        each_example = unit_rows(np.array([(windows.mean(axis=0) - mean) / spreads for windows in examples]))
        direction = unit_rows(each_example.sum(axis=0)[None])[0] / spreads
        weights = spreads**-2
        self._factors = np.column_stack([direction, weights * mean, weights]).astype(np.float32)
        self._of_ones = self._factors.sum(axis=0)
        self._of_mean = mean @ self._factors
        self._per_spread = (1 / spreads).astype(np.float32)

    def of(self, block: Embedded) -> np.ndarray:
        """Worked out on the codes, as decoding and centring each value would take several times as long."""
        codes = block.codes.astype(np.float32)
        scaled = block.scale[:, None] * (codes @ self._factors)
        along, with_mean, weighted = (scaled + block.offset[:, None] * self._of_ones).T
        codes *= self._per_spread
        with_itself = block.scale**2 * np.vecdot(codes, codes) + block.offset * (scaled[:, 2] + weighted)
        squared_length = with_itself - 2 * with_mean + self._of_mean[1]
        return ((along - self._of_mean[0]) / np.sqrt(np.maximum(squared_length, 1e-6))).clip(-1, 1)


def most_similar(scan: Path, files: Sequence[ScannedFile], likeness: Likeness, top: int) -> np.ndarray:
    """The `top` windows as an array of HIT, best first. `file` is a position in `files`."""

    def best_of(part: np.ndarray) -> np.ndarray:
        with open_store(scan) as store:  # a store serves one thread
            return _best(_hits(store, {at: files[at] for at in part.tolist()}, likeness), top)

    parts = np.array_split(np.arange(len(files)), ceil(sum(file.windows for file in files) / PART_WINDOWS))
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS))
    try:
        with one_thread_for_each_call():
            return _best(progress(pool.map(best_of, parts), what="Searching", unit="part", total=len(parts)), top)
    finally:
        pool.shutdown(cancel_futures=True)


def _hits(store: ScanStore, files: Mapping[int, ScannedFile], likeness: Likeness) -> Iterator[np.ndarray]:
    """Every window that is not dead, as arrays of HIT."""
    for group in _in_groups(_blocks(store, files)):
        numbers, firsts, blocks = zip(*group, strict=True)
        lengths = np.array([len(each) for each in blocks])
        block = joined(blocks) if len(blocks) > 1 else blocks[0]
        hits = np.empty(len(block), HIT)
        hits["file"] = np.repeat(numbers, lengths)
        hits["window"] = np.arange(len(block)) + np.repeat(firsts + lengths - lengths.cumsum(), lengths)
        hits["similarity"] = np.where(block.scale > 0, likeness.of(block), np.nan)
        yield hits


def _blocks(store: ScanStore, files: Mapping[int, ScannedFile]) -> Iterator[tuple[int, int, Embedded]]:
    for at, file in files.items():
        try:
            yield from ((at, first, block) for first, block in store.embedded_blocks(file))
        except DamagedScores as error:
            log.warning(str(error))


def _in_groups(blocks: Iterable[tuple[int, int, Embedded]]) -> Iterator[list[tuple[int, int, Embedded]]]:
    """Short files are taken together, or the calls would cost more than the sums."""
    group = []
    windows = 0
    for each in blocks:
        group.append(each)
        windows += len(each[2])
        if windows >= BLOCK_WINDOWS / 2:
            yield group
            group = []
            windows = 0
    if group:
        yield group


def _best(parts: Iterable[np.ndarray], top: int) -> np.ndarray:
    """The `top` hits, best first, with no more than twice as many in memory."""

    def ranked(held: list[np.ndarray]) -> np.ndarray:
        hits = np.concatenate([np.zeros(0, HIT), *held])
        return hits[np.argsort(-hits["similarity"], kind="stable")[:top]]

    held = []
    count = 0
    bar = -np.inf
    for part in parts:
        if len(better := part[part["similarity"] > bar]):
            held.append(better)
            count += len(better)
        if count >= 2 * top:
            held = [ranked(held)]
            count = top
            bar = held[0]["similarity"][-1]
    return ranked(held)
