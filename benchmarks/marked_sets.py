"""A set with `labelled/` and `test/` parts and a Raven table beside each recording, and cmAP by file on it."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fieldmark.adapt.archive import embedded_files, read_windows
from fieldmark.adapt.examples import read_data
from fieldmark.common.logging import log
from fieldmark.common.metrics import cmap
from fieldmark.common.species import Species, match
from fieldmark.formats.annotations import AnnotatedFile
from fieldmark.models.base import Head
from fieldmark.scan import scan_audio
from fieldmark.scan.settings import BASE
from fieldmark.scan.store import open_store

MIN_FILES = 3
LOWEST_IN_TABLES = 0.01


def quiet() -> None:
    log.setLevel(logging.ERROR)


def by_name(folder: Path, species: Sequence[Species]) -> dict[str, AnnotatedFile]:
    return {file.path.relative_to(folder).as_posix(): file for file in read_data(folder, species)}


class TestPart:
    """Scanned once. `truth` is (files, columns), for the model's species that are marked in three files or more."""

    def __init__(self, folder: Path, model: str, scan: Path) -> None:
        scan_audio([folder], model, scan)
        with open_store(scan) as store:
            self.species = store.read_settings().model.species
            files = embedded_files(store)
            self.windows = read_windows(store, {file: set(range(file.windows)) for file in files}, BASE)
        self.names = [file.name for file in files]
        self.marked = by_name(folder, self.species)
        truth = np.zeros((len(files), len(self.species)), bool)
        for row, name in enumerate(self.names):
            columns = match(self.marked[name].species(), self.species)
            truth[row, [column for column in columns if column is not None]] = True
        self.columns = np.flatnonzero(truth.sum(axis=0) >= MIN_FILES)
        self.truth = truth[:, self.columns]

    def file_scores(self, head: Head | None = None) -> np.ndarray:
        """(files, columns): each file's best window, from the stored scores and embeddings, as `apply` does it."""
        scores = self.windows.probabilities(np.arange(len(self.species)))
        if head:
            scores = head.apply(scores, self.windows.embeddings)
        best = np.zeros(self.truth.shape)
        np.maximum.at(best, [self.names.index(file.name) for file in self.windows.files], scores[:, self.columns])
        return best

    def cmaps(self, scores: np.ndarray) -> np.ndarray:
        """On what `--min-score 0.01` writes, and on every score that a scan stores."""
        in_tables = np.where(scores >= LOWEST_IN_TABLES, scores.round(4), 0)
        return np.array([cmap(self.truth, in_tables), cmap(self.truth, scores)])
