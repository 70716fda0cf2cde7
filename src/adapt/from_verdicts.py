"""A scan's verdicts as examples: from its stored embeddings or, for another model, from its audio."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ..common.logging import log
from ..common.species import Species
from ..errors import some
from ..models.adapted import AdaptedPredictor
from ..models.predictor import Predictor
from ..scan.findings import Findings, JudgedWindow
from ..scan.identity import is_at
from ..scan.records import ScannedFile
from ..scan.settings import BASE, ScanSettings
from ..scan.store import ScanStore
from .archive import Windows, once_each, read_windows, sample
from .examples import Classes, Examples
from .labels import Label, LabelledFile

N_ANCHORS = 2000


class JudgedScan:
    """The outcomes of the verdicts on an open scan. `heard` has all of them, and `decided` the right and wrong ones."""

    def __init__(self, store: ScanStore) -> None:
        self.store = store
        self.settings: ScanSettings = store.read_settings()
        self.findings = Findings(store, self.settings)
        self.files = once_each([file for file in self.findings.files if file.windows])
        self.heard = list(self.findings.judged_windows(self.files))
        self.decided = [judged for judged in self.heard if judged.outcome.is_decided]

    @property
    def present(self) -> list[Species]:
        return [judged.species for judged in self.decided if judged.outcome.word == "right"]

    @property
    def absent(self) -> list[Species]:
        return [judged.species for judged in self.decided if judged.outcome.word == "wrong"]

    @property
    def n_verdicts(self) -> int:
        """Count the decided clips. A correction is one, though it labels two species."""
        outcomes = [judged.outcome for judged in self.decided]
        return sum(outcome.is_main and not outcome.deciding[0].instead_of for outcome in outcomes)

    def has_embeddings_of(self, predictor: Predictor) -> bool:
        base = predictor.base if isinstance(predictor, AdaptedPredictor) else predictor
        return base.fingerprint == self.settings.model.fingerprint and all(each.file.embedded for each in self.decided)

    def stored_examples(self, predictor: Predictor, classes: Classes) -> Examples:
        """The judged windows, and others as anchors."""
        chosen = sample([file for file in self.files if file.embedded], N_ANCHORS, np.random.default_rng(0))
        for file, numbers in windows_of(self.decided).items():
            chosen[file] = chosen.get(file, set()) | numbers
        windows = read_windows(self.store, chosen, BASE)
        return self.examples(windows, _predicted(windows, predictor, classes.in_adapted), classes)

    def examples(self, windows: Windows, probabilities: np.ndarray, classes: Classes) -> Examples:
        """Label the judged windows. A verdict labels its own species and no other."""
        labels = np.full(probabilities.shape, np.nan, np.float32)
        row_of = {place: row for row, place in enumerate(zip(windows.files, windows.numbers.tolist(), strict=True))}
        for judged in self.decided:
            if (row := row_of.get((judged.file, judged.window))) is not None and judged.species in classes.column_of:
                labels[row, classes.column_of[judged.species]] = judged.outcome.word == "right"
        sites = {file: self.findings.site_of(file).name for file in set(windows.files)}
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
        """Return one for each decided clip whose audio is still there."""
        gone = {file for file in {judged.file for judged in self.decided} if not is_at(file, file.path)}
        if gone:
            log.warning(f"no longer where the scan found them, so left out: {some(sorted(file.name for file in gone))}")
        return [
            LabelledFile(
                path=judged.file.path,
                channel=self.settings.channel,
                recording=judged.file.content,
                site=self.findings.site_of(judged.file).name,
                spans=[judged.outcome.span],
                labels=[Label(judged.species, *judged.outcome.span)] if judged.outcome.word == "right" else [],
                absent=[judged.species] if judged.outcome.word == "wrong" else [],
                complete=False,
            )
            for judged in self.decided
            if judged.outcome.is_main and judged.file not in gone
        ]


def windows_of(judged: Iterable[JudgedWindow]) -> dict[ScannedFile, set[int]]:
    windows = defaultdict[ScannedFile, set[int]](set)
    for each in judged:
        windows[each.file].add(each.window)
    return dict(windows)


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
