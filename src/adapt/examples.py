"""Labelled windows with their embeddings, which is all that fitting needs, and how labelled audio becomes them."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from math import ceil

import numpy as np

from ..common.logging import log, progress
from ..common.machine import one_thread_for_each_call, usable_cores
from ..common.species import Species, match
from ..common.window_scores import take_columns
from ..errors import UserError, plural
from ..formats.soundscape_labels import MIN_OVERLAP_S
from ..infer import batches, predict
from ..media.audio import Decoder, UnreadableAudio
from ..models.adapted import MIN_PROBABILITY
from ..models.predictor import Predictor
from .labels import LabelledFile

MAX_WINDOWS = 60_000
LIKELY_SHARE = 0.5  # of the best score within a loose label, from which a window is taken to hold the bird


@dataclass(frozen=True, eq=False)
class Examples:
    """A row for each window, and a column for each labelled species.

    A row that is neither `complete` nor has a label is an anchor: it shows what the archive is like.
    """

    embeddings: np.ndarray  # (windows, features)
    probabilities: np.ndarray  # (windows, species), from the model that is adapted; 0 for a new class
    labels: np.ndarray  # (windows, species): 1, 0, or NaN where nothing is known
    complete: np.ndarray  # (windows,): someone listened for every species
    recordings: np.ndarray  # (windows,) text
    start_s: np.ndarray  # (windows,)
    sites: np.ndarray  # (windows,) text, empty where unknown

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(getattr(self, each.name)[rows] for each in fields(self)))

    @property
    def labelled(self) -> np.ndarray:
        return self.complete | ~np.isnan(self.labels).all(axis=1)


def join(parts: Sequence[Examples]) -> Examples:
    return Examples(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Examples)))


class Classes:
    """The labelled species under the model's names, where it has them, and the column that each label goes to.

    One that the model lacks, and that is only ever `absent`, has nothing to be learnt from, and gets no column.
    """

    def __init__(self, present: Iterable[Species], absent: Iterable[Species], known: Sequence[Species]) -> None:
        present = set(present)
        names = sorted({*present, *absent}, key=lambda each: (each not in present, not each.scientific_name, each.code))
        found = dict(zip(names, match(names, known), strict=True))
        old = sorted({at for at in found.values() if at is not None})
        self.column_of = {name: old.index(at) for name, at in found.items() if at is not None}
        self.new: list[Species] = []
        for name in (name for name in names if found[name] is None):
            [at] = match([name], self.new)
            if at is None and name in present:
                at = len(self.new)
                self.new.append(name)
            if at is not None:
                self.column_of[name] = len(old) + at
        self.left_out = [name for name in names if name not in self.column_of]
        self.species = (*(known[at] for at in old), *self.new)
        self.in_model: list[int | None] = [*old, *(None for _ in self.new)]
        self.in_adapted = np.array([*old, *range(len(known), len(known) + len(self.new))], int)


def embed_files(files: Sequence[LabelledFile], predictor: Predictor, classes: Classes) -> list[Examples]:
    """One part for each file that can be read. Windows overlap by half, or by less where that gives too many."""
    seconds = sum(file.seconds for file in files)
    hop_s = max(predictor.window_s / 2, seconds / MAX_WINDOWS)
    if hop_s > predictor.window_s or len(files) > MAX_WINDOWS:
        raise UserError(
            f"These are {seconds / 3600:,.0f} hours in {plural(len(files), 'file')}, and adapt takes at most "
            f"{MAX_WINDOWS * predictor.window_s / 3600:,.0f} hours or {MAX_WINDOWS:,} files. Give a part, or train."
        )
    pool = ThreadPoolExecutor(usable_cores())
    try:
        with one_thread_for_each_call():
            parts = pool.map(lambda file: _embed(file, predictor, classes, hop_s), files)
            return [
                part for part in progress(parts, what="Embedding", unit="file", total=len(files)) if part is not None
            ]
    finally:
        pool.shutdown(cancel_futures=True)


def window_starts(file: LabelledFile, window_s: float, hop_s: float) -> np.ndarray:
    """Drawn labels cover a whole file, whose last windows are padded as in a scan. Others keep inside each span."""
    if file.exact:
        return np.arange(0, max(file.spans[-1][1], hop_s), hop_s)
    starts = []
    for start_s, end_s in file.spans:
        slack_s = max(end_s - start_s - window_s, 0)
        starts.append(start_s + np.linspace(0, slack_s, ceil(slack_s / hop_s - 0.25) + 1))
    return np.concatenate(starts)


def window_labels(
    file: LabelledFile, start_s: np.ndarray, window_s: float, probabilities: np.ndarray, columns: Mapping[Species, int]
) -> np.ndarray:
    """(windows, species). Of a loose label's windows, those that the model finds unlikely stay unknown."""
    labels = np.full(probabilities.shape, 0 if file.complete else np.nan, np.float32)
    labels[:, [columns[species] for species in file.absent if species in columns]] = 0
    known = list(columns)
    for doubt, at in zip(file.doubts, match([doubt.species for doubt in file.doubts], known), strict=True):
        if at is not None:
            labels[(start_s < doubt.end_s) & (doubt.start_s < start_s + window_s), columns[known[at]]] = np.nan
    present = np.zeros(labels.shape, bool)
    for label in file.labels:
        column = columns[label.species]
        overlap_s = np.minimum(label.end_s, start_s + window_s) - np.maximum(label.start_s, start_s)
        length_s = label.end_s - label.start_s
        if file.exact:
            present[overlap_s >= min(MIN_OVERLAP_S, length_s / 2), column] = True
            continue
        labels[overlap_s > MIN_OVERLAP_S, column] = np.nan
        inside = overlap_s >= min(window_s, length_s) / 2
        scores = np.where(inside, np.maximum(probabilities[:, column], MIN_PROBABILITY), 0)
        present[inside & (scores >= LIKELY_SHARE * scores.max()), column] = True
    labels[present] = 1
    return labels


def _embed(file: LabelledFile, predictor: Predictor, classes: Classes, hop_s: float) -> Examples | None:
    samples = [round(start_s * predictor.rate_hz) for start_s in window_starts(file, predictor.window_s, hop_s)]
    decoder = Decoder(file.path, predictor.rate_hz, channel=file.channel, start=samples[0])
    starts = []
    scores = []
    embeddings = []
    try:
        for start_s, waveforms in batches(decoder, samples, predictor.rate_hz, predictor.window_s):
            prediction = predict(predictor, waveforms)
            starts.append(start_s)
            scores.append(np.nan_to_num(take_columns(prediction.probabilities, classes.in_model)))
            embeddings.append(prediction.embeddings)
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
        complete=np.full(len(start_s), file.complete),
        recordings=np.full(len(start_s), file.recording),
        start_s=start_s,
        sites=np.full(len(start_s), file.site),
    )
