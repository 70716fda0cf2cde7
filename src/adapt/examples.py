"""Build the examples that a model is adapted on: labelled windows with their embeddings, from folders or verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from math import ceil
from pathlib import Path

import numpy as np

from ..common.file_search import site_folder, site_name
from ..common.logging import log, progress
from ..common.machine import one_thread_for_each_call, usable_cores
from ..common.species import Species, match
from ..common.window_scores import take_columns
from ..errors import UserError, plural, some
from ..formats.annotations import (
    AnnotatedFile,
    WindowTargets,
    has_label_tables,
    joined_spans,
    label_table,
    read_labelled,
)
from ..formats.clip_folders import is_review, read_class_folders, read_review_clips
from ..formats.competition import is_test_audio
from ..infer import predict_windows
from ..media.audio import Decoder
from ..media.audio_file import UnreadableAudio
from ..models.base import MIN_SCORE, Predictor
from ..scan.detections import Findings, JudgedWindow
from ..scan.file_identity import holds_recording
from ..scan.records import ScannedFile
from ..scan.settings import BASE, ScanSettings
from ..scan.store import ScanStore
from ..scan.windows import span_of
from .archive import StoredWindows, read_windows, sample, unique_files

MAX_WINDOWS = 60_000
LIKELY_SHARE = 0.5  # within an inexact label, windows with this share of the best score count as positive

N_ANCHORS = 2000


@dataclass(frozen=True, eq=False)
class Examples:
    """Windows to adapt a model on, with a row for each window and a column for each labelled species.

    A row that is not `complete` and has no label is an anchor: an ordinary window whose scores should not change.
    """

    embeddings: np.ndarray  # (windows, features)
    probabilities: np.ndarray  # (windows, species), from the model being adapted; 0 for a new class
    labels: np.ndarray  # (windows, species): 1, 0, or NaN where nothing is known
    complete: np.ndarray  # (windows,): someone listened for every species
    recordings: np.ndarray  # (windows,) text
    start_s: np.ndarray  # (windows,)
    sites: np.ndarray  # (windows,) text, empty where unknown

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def labelled(self) -> np.ndarray:
        return self.complete | ~np.isnan(self.labels).all(axis=1)


def join(parts: Sequence[Examples]) -> Examples:
    """Concatenate the rows of several sets of examples."""
    return Examples(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Examples)))


class Classes:
    """The labelled species, under the model's names where it has them, and the column of each label.

    A species that the model lacks and that is only ever `absent` has no positives to learn from, and gets no column.
    """

    def __init__(self, present: Iterable[Species], absent: Iterable[Species], known: Sequence[Species]) -> None:
        present = set(present)
        names = sorted({*present, *absent}, key=lambda bird: (bird not in present, not bird.scientific_name, bird.code))
        positions = dict(zip(names, match(names, known), strict=True))
        existing = sorted({index for index in positions.values() if index is not None})
        self.column_of = {name: existing.index(index) for name, index in positions.items() if index is not None}
        self.new: list[Species] = []
        for name in (name for name in names if positions[name] is None):
            [index] = match([name], self.new)
            if index is None and name in present:
                index = len(self.new)
                self.new.append(name)
            if index is not None:
                self.column_of[name] = len(existing) + index
        self.left_out = [name for name in names if name not in self.column_of]
        self.species = (*(known[index] for index in existing), *self.new)
        self.in_model: list[int | None] = [*existing, *(None for _ in self.new)]
        self.in_adapted = np.array([*existing, *range(len(known), len(known) + len(self.new))], int)


def embed_files(files: Sequence[AnnotatedFile], predictor: Predictor, classes: Classes) -> list[Examples]:
    """Return the examples of each readable file. Windows overlap by half, or by less if there would be too many."""
    seconds = sum(end_s - start_s for file in files for start_s, end_s in _known_spans(file))
    hop_s = max(predictor.window_s / 2, seconds / MAX_WINDOWS)
    if hop_s > predictor.window_s or len(files) > MAX_WINDOWS:
        raise UserError(
            f"These are {seconds / 3600:,.0f} hours in {plural(len(files), 'file')}, and adapt takes at most "
            f"{MAX_WINDOWS * predictor.window_s / 3600:,.0f} hours or {MAX_WINDOWS:,} files. Use fewer, or train."
        )
    pool = ThreadPoolExecutor(usable_cores())
    try:
        with one_thread_for_each_call():
            parts = pool.map(lambda file: _embed_file(file, predictor, classes, hop_s), files)
            return [
                part for part in progress(parts, what="Embedding", unit="file", total=len(files)) if part is not None
            ]
    finally:
        pool.shutdown(cancel_futures=True)


def window_starts(file: AnnotatedFile, window_s: float, hop_s: float) -> np.ndarray:
    """Return the start times, in seconds, of the windows to embed from a file.

    Exact labels cover the whole file, whose last windows are padded as in a scan. Other windows stay inside each span.
    """
    if file.annotations and file.annotations[0].exact:
        return np.arange(0, max(file.spans[-1][1], hop_s), hop_s)
    starts = []
    for start_s, end_s in _known_spans(file):
        slack_s = max(end_s - start_s - window_s, 0)
        starts.append(start_s + np.linspace(0, slack_s, ceil(slack_s / hop_s - 0.25) + 1))
    return np.concatenate(starts)


def _known_spans(file: AnnotatedFile) -> Sequence[tuple[float, float]]:
    """Return the file's fully labelled spans or, if it has none, the spans that its annotations cover."""
    return file.spans or joined_spans((annotation.start_s, annotation.end_s) for annotation in file.annotations)


def window_labels(
    file: AnnotatedFile, start_s: np.ndarray, window_s: float, probabilities: np.ndarray, columns: Mapping[Species, int]
) -> np.ndarray:
    """Return targets (windows, species). Where an annotation is not exact, the model's scores locate its sound."""
    targets = WindowTargets(file, columns, probabilities.shape[1])
    span_starts_s, span_ends_s = np.array(_known_spans(file)).T
    end_s = np.minimum(start_s + window_s, span_ends_s[np.searchsorted(span_starts_s, start_s + 1e-3) - 1])
    labels = np.stack(list(map(targets.of_window, start_s, end_s)))
    located = np.zeros(labels.shape, bool)
    for annotation in file.annotations:
        if annotation.present and not annotation.exact:
            column = columns[annotation.species]
            overlap_s = np.minimum(annotation.end_s, end_s) - np.maximum(annotation.start_s, start_s)
            inside = overlap_s >= min(window_s, annotation.end_s - annotation.start_s) / 2
            labels[inside, column] = np.nan
            scores = np.where(inside, np.maximum(probabilities[:, column], MIN_SCORE), 0)
            located[inside & (scores >= LIKELY_SHARE * scores.max()), column] = True
    labels[located] = 1
    return labels


def _embed_file(file: AnnotatedFile, predictor: Predictor, classes: Classes, hop_s: float) -> Examples | None:
    samples = [round(start_s * predictor.rate_hz) for start_s in window_starts(file, predictor.window_s, hop_s)]
    decoder = Decoder(file.path, predictor.rate_hz, channel=file.channel, start=samples[0])
    starts = []
    scores = []
    embeddings = []
    try:
        for batch in predict_windows(predictor, decoder, samples):
            starts.append(batch.start_s)
            scores.append(np.nan_to_num(take_columns(batch.probabilities, classes.in_model)))
            embeddings.append(batch.embeddings)
    except UnreadableAudio as error:
        log.warning(f"left out {file.path}: {error}")
        return None
    if not starts:
        log.warning(f"left out {file.path}: it ends before its labels begin")
        return None
    start_s = np.concatenate(starts)
    probabilities = np.concatenate(scores)
    return Examples(
        embeddings=np.concatenate(embeddings, dtype=np.float32),
        probabilities=probabilities,
        labels=window_labels(file, start_s, predictor.window_s, probabilities, classes.column_of),
        complete=np.full(len(start_s), bool(file.spans)),
        recordings=np.full(len(start_s), file.recording or str(file.path.resolve())),
        start_s=start_s,
        sites=np.full(len(start_s), file.site),
    )


def read_data(
    data: Path, species: Sequence[Species], labels: Path | None = None, label_column: str | None = None
) -> list[AnnotatedFile]:
    """Read a folder of soundscapes, class folders or review clips. The model's `species` pick Raven's label column."""
    if not data.is_dir():
        raise UserError(f"There is no folder {data}. --data takes labelled soundscapes, or a folder for each class.")
    if is_review(data):
        files = read_review_clips(data)
    elif labels or label_table(data) or has_label_tables(data):
        files = [
            replace(file, site=site_folder(file.path.parent.relative_to(data)) or site_name(data.resolve()))
            for file in read_labelled(data, labels, label_column).files(species)
        ]
    else:
        files = read_class_folders(data)
    if not files:
        raise UserError(
            f"There are no labels in {data}. It needs recordings with Raven or Audacity files named like them, "
            "or a folder of clips for each class. For a scan's verdicts, use --scan."
        )
    if tests := [file.path.name for file in files if is_test_audio(file.path)]:
        log.warning(f"{some(tests, 3)}: these are test soundscapes. Adapting to them inflates every score on them.")
    return [file for file in files if file.is_labelled]


class JudgedScan:
    """An open scan with its verdicts. `judged` has every judged window, and `decided` the right and wrong ones."""

    def __init__(self, store: ScanStore) -> None:
        self.store = store
        self.settings: ScanSettings = store.read_settings()
        self.findings = Findings(store, self.settings, limited=False)
        self.files = unique_files([file for file in self.findings.files if file.windows])
        self.judged = list(self.findings.judged_windows(self.files))
        self.decided = [judged for judged in self.judged if judged.outcome.is_decided]

    @property
    def present(self) -> list[Species]:
        return [judged.species for judged in self.decided if judged.outcome.word == "right"]

    @property
    def absent(self) -> list[Species]:
        return [judged.species for judged in self.decided if judged.outcome.word == "wrong"]

    @property
    def n_verdicts(self) -> int:
        """The number of decided clips. A correction counts once, though it labels two species."""
        outcomes = [judged.outcome for judged in self.decided]
        return sum(outcome.is_main and not outcome.deciding[0].instead_of for outcome in outcomes)

    def has_embeddings_of(self, predictor: Predictor) -> bool:
        return predictor.base.fingerprint == self.settings.model.fingerprint and all(
            judged.file.embedded for judged in self.decided
        )

    def stored_examples(self, predictor: Predictor, classes: Classes) -> Examples:
        """Build examples from the stored embeddings of the decided windows, and of a sample of others as anchors."""
        chosen = sample([file for file in self.files if file.embedded], N_ANCHORS, np.random.default_rng(0))
        for file, numbers in windows_of(self.decided).items():
            chosen[file] = chosen.get(file, set()) | numbers
        windows = read_windows(self.store, chosen, BASE)
        return self.examples(windows, _predict_stored(windows, predictor, classes.in_adapted), classes)

    def examples(self, windows: StoredWindows, probabilities: np.ndarray, classes: Classes) -> Examples:
        """Turn stored windows into examples labelled by the verdicts. A verdict labels only its own species."""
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
            start_s=np.array([span_of(file, self.settings.model, number)[0] for file, number in row_of]),
            sites=np.array([sites[file] for file in windows.files], str),
        )

    def labelled_files(self) -> list[AnnotatedFile]:
        """Return an AnnotatedFile for each decided clip whose audio is still where the scan found it."""
        gone = {file for file in {judged.file for judged in self.decided} if not holds_recording(file, file.path)}
        if gone:
            log.warning(f"left out, as they are missing or have changed: {some(sorted(file.name for file in gone))}")
        return [
            AnnotatedFile(
                judged.file.path,
                (judged.annotation,),
                site=self.findings.site_of(judged.file).name,
                recording=judged.file.content,
                channel=self.settings.channel,
            )
            for judged in self.decided
            if judged.outcome.is_main and judged.file not in gone
        ]


def windows_of(judged: Iterable[JudgedWindow]) -> dict[ScannedFile, set[int]]:
    """Group the indices of judged windows by file."""
    windows = defaultdict[ScannedFile, set[int]](set)
    for judged_window in judged:
        windows[judged_window.file].add(judged_window.window)
    return dict(windows)


def _predict_stored(windows: StoredWindows, predictor: Predictor, columns: np.ndarray) -> np.ndarray:
    """Compute a model's probabilities for `columns` from the scores and embeddings that its base model stored."""
    if not len(windows):
        return windows.probabilities(columns)
    head = predictor.head
    needed = np.union1d(columns, head.columns)
    values = windows.probabilities(needed)
    changed = np.searchsorted(needed, head.columns)
    values[:, changed] = head.corrected(values[:, changed], windows.embeddings)
    return values[:, np.searchsorted(needed, columns)]
