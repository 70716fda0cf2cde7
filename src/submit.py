"""The `submit` job: a competition's folder in, its submission out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path

from .common import plots
from .common.logging import log, progress
from .common.machine import usable_cores
from .common.recordings import NOCALL, Soundscape
from .common.storage import check_writable
from .common.threads import in_order
from .errors import UserError, plural
from .formats.competition import Competition, read_competition
from .formats.training_data import listed_species
from .infer import Blended, Blending, Ensemble, FileScores, open_ensemble
from .models.deadline import Deadline
from .postprocess import Answers
from .schema import Device


@dataclass(frozen=True)
class Submission:
    path: Path
    competition: Competition
    ensemble: Ensemble
    answers: Answers

    def plot(self) -> plots.Plot:
        counts = Counter(self.ensemble.species[at].code for at in self.answers.chosen.nonzero()[1])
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
        deadline_s: The time allowed. Shifted windows and networks are dropped as needed to keep it.
        device: Where the models run.

    Returns:
        The submission, which has a `path` and can `plot()` itself.

    Example:
        from fieldmark.submit import write_submission

        write_submission(["output/demo"], "output/demo_data", "submission.csv", postprocess={"threshold": 0.6})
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
    """Every soundscape, also those that are hidden, unreadable or past the deadline."""
    empty = NOCALL if competition.classes is None else "0"
    has_audio = competition.has_audio
    if not has_audio:
        log.warning(f"there is no test audio in {competition.audio} (Kaggle adds it to score), so every row is {empty}")

    def predict(file: tuple[Soundscape, bool]) -> tuple[Soundscape, FileScores | None]:
        soundscape, in_time = file
        return soundscape, ensemble.predict_file(soundscape, f"its rows are {empty}") if in_time and has_audio else None

    files = deadline.pace(competition.soundscapes, ensemble.scorer.predictors, ensemble.scorer.drop_shifts)
    # A deadline times each file, and drops networks between two.
    scored = in_order(predict, files, usable_cores() if deadline.ends == inf else 1)
    return ensemble.blended(progress(scored, what="Scoring", unit="file", total=len(competition.soundscapes)))


def write_answers(out: Path, competition: Competition, ensemble: Ensemble, answers: Answers) -> Submission:
    competition.write_submission(out, answers, ensemble.species)
    rows = plural(len(answers.row_ids), f"{competition.name} row")
    log.info(f"Wrote {out}: {rows}, {answers.chosen.any(axis=1).sum():,} with a bird over the threshold")
    return Submission(out, competition, ensemble, answers)


def check_outputs(outputs: Sequence[Path], data: Path) -> None:
    inputs = (
        "test.csv",
        "train.csv",
        "train_extended.csv",
        "train_metadata.csv",
        "solution.csv",
        "sample_submission.csv",
    )
    taken = {(data / name).resolve() for name in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise UserError(
                f"Writing {path} would replace one of the data's tables or another output. Choose another name."
            )
        taken.add(path.resolve())
        check_writable(path)
