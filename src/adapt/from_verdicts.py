"""A scan's verdicts as examples: from its stored embeddings or, for another model, from its audio."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..common.logging import log
from ..common.species import Species
from ..errors import some
from ..models.adapted import AdaptedPredictor
from ..models.predictor import Predictor
from ..scan.findings import Sites
from ..scan.identity import is_at
from ..scan.judging import confirmed, windows_of
from ..scan.records import ScannedFile
from ..scan.settings import BASE, ScanSettings
from ..scan.store import ScanStore
from ..scan.verdicts import Verdict
from .archive import Windows, once_each, read_windows, sample
from .examples import Classes, Examples
from .labels import Label, LabelledFile

N_ANCHORS = 2000


class JudgedScan:
    """The verdicts on the files of an open scan. `decided` are those that say right or wrong."""

    def __init__(self, store: ScanStore) -> None:
        self.store = store
        self.settings: ScanSettings = store.read_settings()
        self.files = once_each([file for file in store.files() if file.windows])
        self.site_of = Sites(self.settings.sites)
        by_content = {file.content: file for file in self.files}
        self.verdicts = [
            (by_content[each.content], each) for each in store.verdicts.current() if each.content in by_content
        ]
        self.decided = [(file, each) for file, each in self.verdicts if each.verdict in ("right", "wrong")]

    @property
    def present(self) -> list[Species]:
        return [species for _, each in self.decided if (species := confirmed(each))]

    @property
    def absent(self) -> list[Species]:
        return [each.species for _, each in self.decided if each.verdict == "wrong"]

    def windows_of(self, verdicts: Sequence[tuple[ScannedFile, Verdict]]) -> dict[ScannedFile, set[int]]:
        windows = defaultdict[ScannedFile, set[int]](set)
        for file, each in verdicts:
            windows[file].update(windows_of(each, file, self.settings.model))
        return dict(windows)

    def has_embeddings_of(self, predictor: Predictor) -> bool:
        base = predictor.base if isinstance(predictor, AdaptedPredictor) else predictor
        return base.fingerprint == self.settings.model.fingerprint and all(file.embedded for file, _ in self.decided)

    def stored_examples(self, predictor: Predictor, classes: Classes) -> Examples:
        """The judged windows, and others as anchors."""
        chosen = sample([file for file in self.files if file.embedded], N_ANCHORS, np.random.default_rng(0))
        for file, numbers in self.windows_of(self.decided).items():
            chosen[file] = chosen.get(file, set()) | numbers
        windows = read_windows(self.store, chosen, BASE)
        return self.examples(windows, _predicted(windows, predictor, classes.in_adapted), classes)

    def examples(self, windows: Windows, probabilities: np.ndarray, classes: Classes) -> Examples:
        """A verdict labels its own species and no other. Of several windows, `right` labels the likeliest."""
        labels = np.full(probabilities.shape, np.nan, np.float32)
        row_of = {place: row for row, place in enumerate(zip(windows.files, windows.numbers.tolist(), strict=True))}
        for file, each in self.decided:
            places = ((file, number) for number in windows_of(each, file, self.settings.model))
            rows = [row_of[place] for place in places if place in row_of]
            if each.verdict == "wrong" and each.species in classes.column_of:
                labels[rows, classes.column_of[each.species]] = 0
            if rows and (species := confirmed(each)):
                column = classes.column_of[species]
                labels[rows[probabilities[rows, column].argmax()], column] = 1
        sites = {file: self.site_of(file).name for file in set(windows.files)}
        return Examples(
            embeddings=windows.embeddings,
            probabilities=probabilities,
            labels=labels,
            complete=np.zeros(len(windows), bool),
            recordings=np.array([file.content for file in windows.files], str),
            start_s=windows.numbers * self.settings.model.step_s,
            sites=np.array([sites[file] for file in windows.files], str),
        )

    def labelled_files(self) -> list[LabelledFile]:
        """One for each verdict whose audio is still there."""
        judged = {file for file, _ in self.decided}
        gone = {file for file in judged if not is_at(file, file.path)}
        if gone:
            log.warning(f"no longer where the scan found them, so left out: {some(sorted(file.name for file in gone))}")
        return [
            LabelledFile(
                path=file.path,
                channel=self.settings.channel,
                recording=file.content,
                site=self.site_of(file).name,
                spans=[(each.start_s, each.end_s)],
                labels=[Label(species, each.start_s, each.end_s) for species in [confirmed(each)] if species],
                absent=[each.species] if each.verdict == "wrong" else [],
                complete=False,
            )
            for file, each in self.decided
            if file not in gone
        ]


def _predicted(windows: Windows, predictor: Predictor, columns: np.ndarray) -> np.ndarray:
    """The probabilities of `predictor`, whose base made the scan."""
    if not isinstance(predictor, AdaptedPredictor) or not len(windows):
        return windows.probabilities(columns)
    head = predictor.head
    needed = np.union1d(columns, head.columns)
    values = windows.probabilities(needed)
    changed = np.searchsorted(needed, head.columns)
    values[:, changed] = head.corrected(values[:, changed], windows.embeddings)
    return values[:, np.searchsorted(needed, columns)]
