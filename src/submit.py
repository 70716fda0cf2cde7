"""The `submit` job: a competition's folder in, its submission out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .common import plots
from .common.logging import log, progress
from .common.machine import usable_cores
from .common.recordings import NOCALL, Soundscape
from .common.storage import check_writable
from .common.threads import in_order
from .errors import UserError
from .formats.competition import Competition, read_competition
from .formats.training_data import listed_species
from .infer import Deadline, Ensemble, open_ensemble
from .postprocess import Answers, join_answers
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
        return plots.species_counts(counts, f"{self.path.name}: {len(self.answers.row_ids):,} rows")


def write_submission(
    models: Sequence[Path | str],
    data: Path | str,
    out: Path | str,
    *,
    scores: Path | str | None = None,
    species_list: Path | None = None,
    postprocess: Mapping[str, object] | None = None,
    deadline_s: float | None = None,
    device: Device = "auto",
) -> Submission:
    """Blend `models` on the test audio in `data`, and write every row to `out`."""
    deadline = Deadline(deadline_s)
    data = Path(data)
    out = Path(out)
    competition = read_competition(data)
    _check_outputs([out, *([Path(scores)] if scores else [])], data)
    ensemble = open_ensemble(
        models,
        listed=listed_species(data),
        species_list=species_list,
        fixed_columns=competition.classes is not None,
        changes=postprocess,
        device=device,
    )
    empty = NOCALL if competition.classes is None else "0"
    if not competition.has_audio:
        log.warning(f"there is no test audio in {competition.audio} (Kaggle adds it to score), so every row is {empty}")

    def answer(file: tuple[Soundscape, bool]) -> Answers:
        soundscape, in_time = file
        wanted = in_time and competition.has_audio
        file_scores = ensemble.predict_file(soundscape, f"its rows are {empty}") if wanted else None
        return ensemble.answer(soundscape, file_scores)

    files = deadline.pace(competition.soundscapes, ensemble.scorer.predictors)
    # A deadline times each file, and drops networks between two.
    parts = in_order(answer, files, usable_cores() if deadline_s is None else 1)
    answers = join_answers(list(progress(parts, what="Scoring", unit="file", total=len(competition.soundscapes))))
    competition.write_submission(out, answers, ensemble.species)
    if scores:
        competition.write_scores(Path(scores), answers, ensemble.species)
    with_birds = answers.chosen.any(axis=1).sum()
    log.info(
        f"Wrote {out}: {len(answers.row_ids):,} {competition.name} rows, {with_birds:,} with a bird over the threshold"
    )
    return Submission(out, competition, ensemble, answers)


def _check_outputs(outputs: Sequence[Path], data: Path) -> None:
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
