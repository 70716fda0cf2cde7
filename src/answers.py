"""Answer a soundscape's rows from its window scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .postprocess import in_context, keep_best, whole_file_top_n, window_votes
from .recordings import ROW_S, Row
from .schema import PostProcess
from .scores import Scores, maximum_over_overlaps


@dataclass(frozen=True)
class Answers:
    """(rows, species) each: the probabilities that the threshold is applied to, and the species named."""

    row_ids: list[str]
    probabilities: np.ndarray
    chosen: np.ndarray


def answer(
    rows: Sequence[Row], scores: Scores, duration_s: float, settings: PostProcess, thresholds: np.ndarray
) -> Answers:
    """`scores` holds one file's consecutive 5 s windows. A row past the file's end gets zeros."""
    probabilities = in_context(scores.values, settings)
    votes = window_votes(probabilities, thresholds, neighbour_sum=settings.neighbour_sum)
    whole = np.array([row.end_s is None for row in rows], bool)
    end_s = np.array([np.inf if row.end_s is None else row.end_s for row in rows])
    start_s = np.where(whole, 0, end_s - ROW_S)
    row_probabilities, row_votes = (
        maximum_over_overlaps(values, scores.start_s, scores.end_s, start_s, end_s) for values in (probabilities, votes)
    )
    row_votes[whole] = window_votes(row_probabilities[whole], thresholds, neighbour_sum=False)
    top_n = np.where(whole, whole_file_top_n(duration_s), settings.top_n)
    return Answers([row.row_id for row in rows], row_probabilities, keep_best(row_votes, top_n))


def join(parts: Sequence[Answers]) -> Answers:
    return Answers(
        [row_id for part in parts for row_id in part.row_ids],
        np.concatenate([part.probabilities for part in parts]),
        np.concatenate([part.chosen for part in parts]),
    )
