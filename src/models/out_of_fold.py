"""A run's scores on the audio that each of its folds held out, with the truth, and the files that keep them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from ..common import metrics
from ..common.recordings import ROW_S
from ..common.species import lacking, match
from ..common.storage import read_arrays
from ..common.window_scores import Scores, concatenate, maximum_over_overlaps, take_columns
from ..errors import UserError
from ..formats.tables import read_table
from . import run_folder

ARRAYS = ("truth", "folds", "audio", "identities")


@dataclass(frozen=True)
class HeldOut:
    """Scores on held-out windows, file by file and in time order.

    Attributes:
        truth: 1, 0, or NaN where unknown, in the shape of the scores' values.
        folds: The fold that held out each window.
        audio: The path of each window's file.
        identities: The `identity` of each window's file for soundscapes, and empty for recordings.
    """

    scores: Scores
    truth: np.ndarray
    folds: np.ndarray
    audio: np.ndarray
    identities: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS)
        return cls(concatenate([part.scores for part in parts]), *arrays)

    def take(self, rows: Any) -> "HeldOut":
        """Return the windows that `rows` selects."""
        old = self.scores
        scores = Scores(old.files[rows], old.start_s[rows], old.end_s[rows], old.species, old.values[rows])
        return HeldOut(scores, *(getattr(self, name)[rows] for name in ARRAYS))

    def files(self) -> list["HeldOut"]:
        """Split the windows by file."""
        firsts = np.flatnonzero(self.scores.start_s == 0)
        return [self.take(rows) for rows in np.split(np.arange(len(self.truth)), firsts[1:])]

    def by_file(self) -> "HeldOut":
        """Reduce to one row per file: each species' highest score, and whether it is labelled anywhere in the file."""
        firsts = np.flatnonzero(self.scores.start_s == 0)
        whole = self.take(firsts)
        scores = replace(whole.scores, values=np.maximum.reduceat(self.scores.values, firsts))
        return replace(whole, scores=scores, truth=np.fmax.reduceat(self.truth, firsts))

    def on_rows(self) -> "HeldOut":
        """Map each file's windows onto 5 s rows, each of which gets the maximum of those that overlap it."""
        if np.allclose(self.scores.end_s - self.scores.start_s, ROW_S):
            return self
        parts = []
        for file in self.files():
            start_s = np.arange(0, file.scores.start_s[-1] + 1, ROW_S)
            spans = (file.scores.start_s, file.scores.end_s, start_s, start_s + ROW_S)
            present, known = (
                maximum_over_overlaps(flags, *spans) for flags in (file.truth == 1, np.isfinite(file.truth))
            )
            scores = file.scores.on_windows(start_s, start_s + ROW_S)
            rows = file.take(np.zeros(len(start_s), int))
            parts.append(replace(rows, scores=scores, truth=np.where(known, present, np.nan)))
        return HeldOut.joined(parts)

    def only(self, species: np.ndarray) -> "HeldOut":
        """Return a copy in which the truth is unknown (NaN) for all but the flagged species."""
        return replace(self, truth=np.where(species, self.truth, np.nan))

    def measure(self, metric: Callable[..., Any]) -> Any:
        """Return the mean over folds of a ranking metric from `common.metrics`."""
        return metrics.mean_over_folds(metric, self.folds, self.truth == 1, self.scores.values, np.isfinite(self.truth))

    def write(self, path: Path) -> None:
        run_folder.write_scores(path, self.scores, **{name: getattr(self, name) for name in ARRAYS})


def read_soundscapes(run: Path) -> HeldOut | None:
    """Read a run's out-of-fold soundscape windows, if it has any."""
    if not (path := run / run_folder.OUT_OF_FOLD_SOUNDSCAPES).is_file():
        return None
    arrays = read_arrays(path, run_folder.SCORES_FORMAT)
    return HeldOut(run_folder.scores_in(arrays), *(arrays[name] for name in ARRAYS))


def read_recordings(run: Path) -> HeldOut | None:
    """Read a run's out-of-fold scores of recordings, if it has any."""
    if not (path := run / run_folder.OUT_OF_FOLD).is_file():
        return None
    arrays = read_arrays(path, run_folder.SCORES_FORMAT)
    scores = run_folder.scores_in(arrays)
    if "truth" not in arrays:
        arrays |= _derived_arrays(run, scores)
    is_of_recordings = not arrays["identities"].astype(bool).any() and (arrays["truth"] == 1).any()
    return HeldOut(scores, *(arrays[name] for name in ARRAYS)) if is_of_recordings else None


def _derived_arrays(run: Path, scores: Scores) -> dict[str, np.ndarray]:
    """Migrate scores that were stored alone: a recording's name holds its species, and folds.csv its fold."""
    fold_of: dict[str, str] = {}
    if (run / run_folder.FOLDS).is_file():
        table = read_table(run / run_folder.FOLDS, "recording", "fold")
        fold_of = dict(zip(table.filled("recording"), table.optional("fold"), strict=True))
    names = scores.files.tolist()
    codes = np.array([name.partition("/")[0] for name in names])
    return {
        "truth": (codes[:, None] == [species.code for species in scores.species]).astype(np.float32),
        "folds": np.array([int(fold_of.get(name) or 0) for name in names]),
        "audio": np.full(len(names), ""),
        "identities": np.full(len(names), ""),
    }


def read_shared(runs: Sequence[Path]) -> tuple[list[HeldOut], str]:
    """Read what every run held out, lined up by window and species, and return it with the name of such a window.

    That is the 5 s rows of soundscapes if all the runs have any, since those resemble the test set, or else
    recordings. `folds` then numbers the groups of windows that the same networks scored.
    """
    for read, noun in ((read_soundscapes, "soundscape row"), (read_recordings, "recording")):
        parts = [part for part in map(read, runs) if part]
        if len(parts) == len(runs) and (
            shared := _lined_up([part.on_rows() if noun != "recording" else part for part in parts])
        ):
            return shared, noun
    if unfit := [run for run in runs if not (run / run_folder.OUT_OF_FOLD).is_file()]:
        raise UserError(
            f"{unfit[0]} has no out-of-fold scores: it is not a run that was trained with folds. "
            "Give the weights as numbers, or let `fieldmark tune` fit them on labelled soundscapes."
        )
    raise UserError(
        "These runs share no out-of-fold audio on which a species can be ranked. "
        "Train the runs on the same recordings and folds, or use `fieldmark tune` on labelled soundscapes."
    )


def _lined_up(parts: Sequence[HeldOut]) -> list[HeldOut]:
    """Keep the windows and species that all parts have, in one order. Return nothing if no AUC is defined on those."""
    keys = [np.char.add(part.scores.files.astype(str), np.char.mod("@%09.2f", part.scores.start_s)) for part in parts]
    common = reduce(np.intersect1d, keys)
    unknown = {bird for part in parts for bird in lacking(parts[0].scores.species, part.scores.species)}
    species = [bird for bird in parts[0].scores.species if bird not in unknown]
    if not len(common) or not species:
        return []
    taken = [
        part.take(np.intersect1d(common, own, return_indices=True)[2]) for part, own in zip(parts, keys, strict=True)
    ]
    truth = take_columns(taken[0].truth, match(species, taken[0].scores.species))
    groups = np.unique(np.stack([part.folds for part in taken]), axis=1, return_inverse=True)[1].ravel()
    shared = [replace(part, scores=part.scores.for_species(species), truth=truth, folds=groups) for part in taken]
    return [] if np.isnan(shared[0].measure(metrics.macro_auc)) else shared
