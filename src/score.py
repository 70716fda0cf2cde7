"""The `score` job: score a submission against a solution, with its competition's metric."""

from collections.abc import Collection
from pathlib import Path

from .common import metrics
from .common.logging import log
from .common.recordings import NOCALL
from .errors import UserError, plural, some
from .formats import birdclef, cornell
from .formats.annotations import Labels, read_solution
from .formats.tables import has_columns


def score_submission(submission: Path | str, solution: Path | str) -> dict[str, float]:
    """Score a submission by the metric of the competition that it is for.

    Args:
        submission: A table of `row_id` and `birds`, or of `row_id` and a probability for each class.
        solution: The true species of each row, in either layout or as BirdCLEF's soundscape labels.

    Returns:
        The metrics by name, the competition's first. A table of probabilities gets all three ranking metrics.

    Example:
        import fieldmark

        print(fieldmark.score_submission("submission.csv", "output/demo_data/solution.csv")["row_f1"])
    """
    submission = Path(submission)
    truth = read_solution(Path(solution))
    if has_columns(submission, "row_id", "birds") or not has_columns(submission, "row_id"):
        named = cornell.read_birds(submission)
        _check_rows(named, truth, submission)
        sides = [[rows[row_id] or {NOCALL} for row_id in truth] for rows in (truth, named)]
        labels = sorted({label for side in sides for row in side for label in row})
        return {"row_f1": metrics.row_f1(*(metrics.as_matrix(side, labels) for side in sides))}

    row_ids, classes, values = birdclef.read_probabilities(submission)
    _check_rows(row_ids, truth, submission)
    # A whole file's maximum is not comparable with a window's score, so those rows are not ranked.
    ranked = [index for index, row_id in enumerate(row_ids) if row_id in truth and not cornell.is_whole_file(row_id)]
    words = list(map(cornell.as_word, classes))
    true = metrics.as_matrix([set(map(cornell.as_word, truth[row_ids[index]])) for index in ranked], words)
    if not true.any():
        raise UserError(f"No 5 s row of {solution} has a species that {submission} has a column for.")
    if lacking := set(map(cornell.as_word, frozenset().union(*truth.values()))) - {*words}:
        log.warning(f"these species are not scored, as the submission has no column for them: {some(sorted(lacking))}")
    order = [metrics.macro_auc, metrics.padded_cmap, metrics.cmap]
    if classes[0] == birdclef.FIRST_CLASS_OF_2023:
        order[:2] = order[1::-1]
    return {metric.__name__: metric(true, values[ranked]) for metric in order}


def _check_rows(row_ids: Collection[str], truth: Labels, submission: Path) -> None:
    """Check that the submission has every row of the solution, and warn of extra rows."""
    if missing := sorted(truth.keys() - set(row_ids)):
        raise UserError(f"{submission} lacks {len(missing):,} of the solution's rows: {some(missing, 3)}.")
    if len(row_ids) > len(truth):
        log.warning(
            f"the solution lacks {plural(len(row_ids) - len(truth), 'row')} of {submission}, which will not count"
        )
