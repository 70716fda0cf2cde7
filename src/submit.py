"""The `submit` job: score a competition's test audio, within an optional deadline, and write the submission."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path

from .common import plots
from .common.logging import log, progress
from .common.machine import in_order, usable_cores
from .common.recordings import NOCALL, Soundscape
from .common.storage import check_writable
from .errors import UserError, plural
from .formats import birdclef, cornell
from .formats.competition import Competition, read_competition
from .formats.training_data import EXTRA_TABLE, MAIN_TABLES, listed_species
from .infer import Blended, Blending, Ensemble, FileScores, open_ensemble
from .media.audio_file import stated_seconds
from .models.base import Predictor
from .postprocess import Answers
from .schema import Device

USABLE_SHARE = 0.9  # of the time left; the rest is for slower files and for writing
WARM_UP_FILES = 1  # not timed, because the first file includes the device's start-up


class Deadline:
    """A time limit that starts when it is created. With a limit of None, it never drops or skips anything."""

    def __init__(self, limit_s: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.ends = inf if limit_s is None else clock() + limit_s

    def pace(
        self,
        soundscapes: Sequence[Soundscape],
        predictors: Sequence[Predictor],
        drop_shifts: Callable[[], float] = lambda: 1.0,
    ) -> Iterator[tuple[Soundscape, bool]]:
        """Yield each file and whether there is time to score it. If time is short, drop shifts and then networks."""
        if self.ends == inf:
            yield from ((soundscape, True) for soundscape in soundscapes)
            return
        lengths_s = [stated_seconds(soundscape.path) if soundscape.path else 0.0 for soundscape in soundscapes]
        audio_left_s = sum(lengths_s)
        scored_s = 0.0
        spent_s = 0.0
        for index, (soundscape, length_s) in enumerate(zip(soundscapes, lengths_s, strict=True)):
            began = self.clock()
            cost = spent_s / scored_s if scored_s else 0.0
            usable_s = USABLE_SHARE * max(self.ends - began, 0)
            if cost * audio_left_s > usable_s:
                kept = drop_shifts()
                kept *= _drop_networks(predictors, usable_s / (kept * cost * audio_left_s))
                if kept < 1:
                    cost = cost * kept
                    scored_s = 0.0
                    spent_s = 0.0
            if cost * length_s >= usable_s:
                log.warning(f"out of time: the rows of {plural(len(soundscapes) - index, 'file')} get no birds")
                yield from ((rest, False) for rest in soundscapes[index:])
                return
            yield soundscape, True
            audio_left_s -= length_s
            if index >= WARM_UP_FILES:
                scored_s = scored_s + length_s
                spent_s = spent_s + self.clock() - began


@dataclass(frozen=True)
class Submission:
    path: Path
    competition: Competition
    ensemble: Ensemble
    answers: Answers

    def plot(self) -> plots.Plot:
        """Plot how many rows name each species, and how many name none."""
        counts = Counter(self.ensemble.species[column].code for column in self.answers.chosen.nonzero()[1])
        counts[NOCALL] = int((~self.answers.chosen.any(axis=1)).sum())
        return plots.species_counts(counts, f"{self.path.name}: {plural(len(self.answers.row_ids), 'row')}")


def write_submission(
    models: Sequence[Path | str],
    data: Path | str,
    out: Path | str,
    *,
    scores: Path | str | None = None,
    species_list: Path | None = None,
    postprocess: Mapping[str, object] | None = None,
    weights: Sequence[float] | str | None = None,
    by_rank: bool = False,
    shift_s: float | None = None,
    deadline_s: float | None = None,
    device: Device = "auto",
) -> Submission:
    """Blend `models` on a competition's test audio, and write every row of its submission.

    Args:
        models: Runs, exports or pretrained models.
        data: The competition's folder, in Cornell's layout or BirdCLEF's.
        out: The submission file to write.
        scores: A file for the probabilities that the threshold is applied to.
        species_list: A file of the species to keep.
        postprocess: Values for `threshold`, `neighbour_sum`, `top_n`, `smoothing` or `file_context`, in place of the
            models' own. None keeps a setting; any other key is refused.
        weights: A number for each model, or "oof" to fit them on the runs' out-of-fold scores. By default they are
            equal, or as `tune` stored them.
        by_rank: Whether to blend each species' ranks among all windows, in place of its probabilities.
        shift_s: Also score a window every so many seconds, such as 2.5, and average those that overlap a row.
        deadline_s: The time allowed. Shifted windows and networks are dropped as needed to meet it.
        device: Where the models run.

    Returns:
        The submission, which has a `path` and can `plot()` itself.

    Example:
        import fieldmark

        changes = {"threshold": 0.6}
        fieldmark.write_submission(["output/demo"], "output/demo_data", "submission.csv", postprocess=changes)
    """
    deadline = Deadline(deadline_s)
    data = Path(data)
    out = Path(out)
    competition = read_competition(data)
    check_outputs([out, *([Path(scores)] if scores else [])], data)
    ensemble = open_ensemble(
        models,
        listed=listed_species(data),
        species_list=species_list,
        fixed_columns=competition.classes is not None,
        changes=postprocess,
        blended=Blending(weights=weights, by_rank=by_rank, shift_s=shift_s),
        device=device,
    )
    answers = ensemble.answers(predict_test_audio(competition, ensemble, deadline))
    submission = write_answers(out, competition, ensemble, answers)
    if scores:
        competition.write_scores(Path(scores), answers, ensemble.species)
    return submission


def predict_test_audio(competition: Competition, ensemble: Ensemble, deadline: Deadline) -> Iterator[Blended]:
    """Yield blended scores for every soundscape. Hidden, unreadable or out-of-time files get empty scores."""
    empty = NOCALL if competition.classes is None else "0"
    has_audio = competition.has_audio
    if not has_audio:
        log.warning(f"there is no test audio in {competition.audio} (Kaggle adds it to score), so every row is {empty}")

    def predict(file: tuple[Soundscape, bool]) -> tuple[Soundscape, FileScores | None]:
        soundscape, in_time = file
        return soundscape, ensemble.predict_file(soundscape, f"its rows are {empty}") if in_time and has_audio else None

    files = deadline.pace(competition.soundscapes, ensemble.scorer.predictors, ensemble.scorer.drop_shifts)
    # With a deadline, files are scored one at a time, so that each can be timed and networks dropped in between.
    scored = in_order(predict, files, usable_cores() if deadline.ends == inf else 1)
    return ensemble.blended(progress(scored, what="Scoring", unit="file", total=len(competition.soundscapes)))


def write_answers(out: Path, competition: Competition, ensemble: Ensemble, answers: Answers) -> Submission:
    """Write the submission file and log a summary of it."""
    competition.write_submission(out, answers, ensemble.species)
    rows = plural(len(answers.row_ids), f"{competition.name} row")
    log.info(f"Wrote {out}: {rows}, {answers.chosen.any(axis=1).sum():,} with a bird over the threshold")
    return Submission(out, competition, ensemble, answers)


def check_outputs(outputs: Sequence[Path], data: Path) -> None:
    """Check that each output is writable, and would replace neither a table of the data nor another output."""
    inputs = (*MAIN_TABLES, EXTRA_TABLE, cornell.TEST_TABLE, cornell.SOLUTION, "taxonomy.csv", birdclef.SAMPLE)
    taken = {(data / name).resolve() for name in (*inputs, birdclef.LABELS, birdclef.LABELS_OF_2021)}
    for path in outputs:
        if path.resolve() in taken:
            raise UserError(
                f"Writing {path} would replace one of the data's tables or another output. Choose another name."
            )
        taken.add(path.resolve())
        check_writable(path)


def _drop_networks(predictors: Sequence[Predictor], share: float) -> float:
    """Drop networks until `share` of them, and at least one, remain. Return the share that was kept.

    Folds are dropped first, as models differ more from each other than their folds do, then the models named last.
    """
    before = sum(predictor.networks for predictor in predictors)
    after = max(int(before * min(share, 1)), 1)
    for _ in range(before - after):
        max(reversed(predictors), key=lambda predictor: predictor.networks).networks -= 1
    if after < before:
        left = ", ".join(f"{predictor.name} {predictor.networks}" for predictor in predictors)
        log.warning(f"dropping {before - after} of {before} networks to meet the deadline. Left: {left}")
    return after / before
