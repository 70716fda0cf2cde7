"""Sample a scan's windows, and load their stored embeddings and scores without reading audio."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import TypeVar

import numpy as np

from ..common.logging import log
from ..common.window_scores import SPARSE
from ..errors import UserError
from ..scan.records import BLOCK_WINDOWS, ScannedFile
from ..scan.store import DamagedScores, ScanStore

Item = TypeVar("Item")
MAX_SAMPLED_BLOCKS = 300
WindowsByFile = Mapping[ScannedFile, set[int]]


@dataclass(frozen=True, eq=False)
class StoredWindows:
    """Windows of a scan, one per row. `scores` has the SPARSE dtype, and its `window` field is the row index."""

    files: list[ScannedFile]
    numbers: np.ndarray  # each window's index in its file
    embeddings: np.ndarray
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def probabilities(self, columns: np.ndarray) -> np.ndarray:
        """Return dense scores (windows, columns) for ascending `columns`. Scores that were not stored are 0."""
        scores = self.scores[np.isin(self.scores["species"], columns)]
        values = np.zeros((len(self), len(columns)), np.float32)
        values[scores["window"], np.searchsorted(columns, scores["species"])] = scores["score"]
        return values


def embedded_files(store: ScanStore) -> list[ScannedFile]:
    """Return the scan's files that have embeddings, and warn about the rest. Raise UserError if there are none."""
    scanned = [file for file in store.files() if file.windows and not file.dead]
    files = [file for file in scanned if file.embedded]
    if not files:
        raise UserError(f"The scan in {store.folder} has no embeddings. {store.read_settings().how_to_add_embeddings}")
    if len(files) < len(scanned):
        log.warning(
            f"{len(scanned) - len(files):,} of {len(scanned):,} files have no embeddings, and are left out. "
            "Run the scan's command again with --embeddings."
        )
    return files


def unique_files(files: Sequence[ScannedFile]) -> list[ScannedFile]:
    """Keep one file of each set of exact copies, because copies share their verdicts."""
    return list({file.content: file for file in files}.values())


def spread(items: Sequence[Item], count: int, phase: float = 0.5) -> list[Item]:
    """Pick at most `count` evenly spaced items. A different `phase`, in [0, 1), picks different items."""
    if len(items) <= count:
        return list(items)
    return [items[int((index + phase) * len(items) / count)] for index in range(count)]


def sample(files: Sequence[ScannedFile], count: int, rng: np.random.Generator) -> dict[ScannedFile, set[int]]:
    """Sample about `count` window indices, by file. They come from evenly spaced blocks, as a block is read whole."""
    if sum(file.windows for file in files) <= count:
        return {file: set(range(file.windows)) for file in files}
    blocks = [(file, first) for file in files for first in range(0, file.windows, BLOCK_WINDOWS)]
    # Short files have small blocks, so more of them can be read in the same time.
    mean_fill = sum(file.windows for file in files) / len(blocks) / BLOCK_WINDOWS
    blocks = spread(blocks, min(round(MAX_SAMPLED_BLOCKS / mean_fill), count), rng.random())
    chosen = defaultdict[ScannedFile, set[int]](set)
    for file, first in blocks:
        numbers = first + rng.permutation(min(BLOCK_WINDOWS, file.windows - first))
        chosen[file].update(numbers[: ceil(count / len(blocks))].tolist())
    return dict(chosen)


def read_windows(store: ScanStore, chosen: WindowsByFile, layer: int | None) -> StoredWindows:
    """Load the embeddings of the chosen windows with their scores in `layer`, or without scores if that is None.

    Windows in which the microphone was dead are left out, and so are files whose stored scores are damaged.
    """
    parts = []
    for file, numbers in chosen.items():
        try:
            parts += _read_file(store, file, np.array(sorted(numbers), int), layer)
        except DamagedScores as error:
            log.warning(str(error))
    if not parts:
        return StoredWindows([], np.zeros(0, int), np.zeros((0, 0), np.float32), np.zeros(0, SPARSE))
    first_row = 0
    for part in parts:
        part.scores["window"] += first_row
        first_row += len(part)
    return StoredWindows(
        files=[file for part in parts for file in part.files],
        numbers=np.concatenate([part.numbers for part in parts]),
        embeddings=np.concatenate([part.embeddings for part in parts]),
        scores=np.concatenate([part.scores for part in parts]),
    )


def _read_file(store: ScanStore, file: ScannedFile, numbers: np.ndarray, layer: int | None) -> list[StoredWindows]:
    stored = np.zeros(0, SPARSE) if layer is None else store.scores(file, 0, layer)
    parts = []
    for first, block in store.embedded_blocks(file, np.unique(numbers - numbers % BLOCK_WINDOWS).tolist()):
        rows = numbers[(numbers >= first) & (numbers < first + len(block))] - first
        rows = rows[block.scale[rows] > 0]
        if len(rows):
            scores = stored[np.isin(stored["window"], first + rows)]
            scores["window"] = np.searchsorted(first + rows, scores["window"])
            parts.append(StoredWindows([file] * len(rows), first + rows, block.values()[rows], scores))
    return parts
