"""The Kaggle notebooks' work: find the inputs, score the test audio, and rehearse while that is hidden."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from .bundle import BUNDLE_FORMAT, BUNDLE_MANIFEST, MODELS
from .common.logging import log
from .common.recordings import Soundscape
from .common.settings import check_keys
from .common.storage import read_json
from .errors import UserError, did_you_mean, some
from .formats import birdclef, cornell
from .formats.competition import read_competition
from .formats.training_data import listed_species
from .infer import Blending, Ensemble, open_ensemble
from .media.audio import find_audio
from .models.deadline import Deadline
from .schema import PostProcess
from .steps import Steps
from .submit import Submission, predict_test_audio, write_submission

DEEPEST_MOUNT = 4  # input/<name>, or input/datasets/<owner>/<name>, and a folder that was uploaded whole
REHEARSAL_FOLDERS = ("example_test_audio", "*soundscapes", "train_audio", "audio")  # the likest first
# A rehearsal ends at whichever is reached first.
REHEARSAL_S = 60
REHEARSAL_AUDIO_S = 1800


def run_kernel(
    input_folder: Path | str,
    out: Path | str,
    *,
    models: Sequence[str] | None = None,
    postprocess: Mapping[str, object] | None = None,
    weights: Sequence[float] | str | None = None,
    by_rank: bool = False,
    shift_s: float | None = None,
    deadline_s: float | None = None,
    test_hours: float = 25,
) -> Submission:
    """Submit with the bundle and the competition that are attached under `input_folder`.

    Args:
        input_folder: Where Kaggle mounts the notebook's inputs.
        out: The submission file to write.
        models: Names of models in the bundle. By default, all of them.
        postprocess: Values for `threshold`, `neighbour_sum`, `top_n`, `smoothing` or `file_context`, in place of the
            models' own. None keeps a setting; any other key is refused.
        weights: A number for each model, or "oof" to fit them on the runs' out-of-fold scores. By default they are
            equal, or as `tune` stored them.
        by_rank: Whether to blend each species' ranks among all windows, in place of its probabilities.
        shift_s: Also score a window every so many seconds, such as 2.5, and average those that overlap a row.
        deadline_s: The time allowed. Shifted windows and networks are dropped as needed to keep it.
        test_hours: The hidden test set's length, for projecting the running time while it is hidden.

    Returns:
        The submission, which can plot itself.

    Example:
        from fieldmark.kernel import run_kernel

        run_kernel("input", "submission.csv", deadline_s=80 * 60)
    """
    check_keys(PostProcess, postprocess or {}, "postprocess")
    folders = _bundled_models(Path(input_folder), models)
    data = find_competition(input_folder)
    submission = write_submission(
        folders,
        data,
        out,
        postprocess=postprocess,
        weights=weights,
        by_rank=by_rank,
        shift_s=shift_s,
        deadline_s=deadline_s,
    )
    if not submission.competition.has_audio:
        _rehearse(submission.ensemble, data, test_hours, deadline_s)
    return submission


def score_test_set(
    input_folder: Path | str,
    *,
    models: Sequence[str] | None = None,
    weights: Sequence[float] | str | None = None,
    by_rank: bool = False,
    shift_s: float | None = None,
    deadline_s: float | None = None,
    test_hours: float = 25,
) -> Steps:
    """The first half of `run_kernel`: score the test audio, and leave the post-processing to the caller.

    Args:
        input_folder: Where Kaggle mounts the notebook's inputs.
        models: Names of models in the bundle. By default, all of them.
        weights: A number for each model, or "oof" to fit them on the runs' out-of-fold scores. By default they are
            equal, or as `tune` stored them.
        by_rank: Whether to blend each species' ranks among all windows, in place of its probabilities.
        shift_s: Also score a window every so many seconds, such as 2.5, and average those that overlap a row.
        deadline_s: The time allowed. Shifted windows and networks are dropped as needed to keep it.
        test_hours: The hidden test set's length, for projecting the running time while it is hidden.

    Returns:
        The `scores`, and the steps to a submission: `smooth`, `threshold`, `add_neighbours`, `top_n`, `write`.

    Example:
        from fieldmark.kernel import score_test_set

        steps = score_test_set("input")
        votes = steps.threshold(steps.scores, 0.5)
        steps.write("submission.csv", steps.scores, steps.top_n(votes, 3))
    """
    deadline = Deadline(deadline_s)
    folders = _bundled_models(Path(input_folder), models)
    data = find_competition(input_folder)
    competition = read_competition(data)
    ensemble = open_ensemble(
        folders,
        listed=listed_species(data),
        fixed_columns=competition.classes is not None,
        blended=Blending(weights=weights, by_rank=by_rank, shift_s=shift_s),
    )
    steps = Steps(competition, ensemble, predict_test_audio(competition, ensemble, deadline))
    if not competition.has_audio:
        _rehearse(ensemble, data, test_hours, deadline_s)
    return steps


def find_competition(input_folder: Path | str) -> Path:
    """Find the competition among a notebook's inputs.

    Args:
        input_folder: Where Kaggle mounts them.

    Returns:
        The folder with Cornell's `test.csv` or BirdCLEF's `sample_submission.csv`.

    Example:
        from fieldmark.kernel import find_competition

        data = find_competition("input")
    """
    data = _attached(Path(input_folder), "competition", _is_competition)
    log.info(f"Competition: {data}")
    return data


def check_settings(variables: Mapping[str, object], settings: str) -> None:
    """Warn of a notebook's variables that look like settings and are none, as a misspelt one would do nothing.

    Args:
        variables: The notebook's `globals()`.
        settings: The names that its cells read, with spaces between them.

    Example:
        from fieldmark.kernel import check_settings

        TRESHOLD = 0.6
        check_settings(globals(), "THRESHOLD TOP_N")  # warns
    """
    known = settings.split()
    for name, value in variables.items():
        is_plain = isinstance(value, str | float | int | list | tuple | None)
        if is_plain and name not in known and (name.isupper() or name.upper() in known):
            log.warning(f"{name} is not one of this notebook's settings.{did_you_mean(name.upper(), known)}")


def _bundled_models(root: Path, models: Sequence[str] | None) -> list[Path]:
    bundle = _attached(root, "bundle that `fieldmark bundle` wrote", lambda at: (at / BUNDLE_MANIFEST).is_file())
    held = read_json(bundle / BUNDLE_MANIFEST, BUNDLE_FORMAT)["models"]
    names = [models] if isinstance(models, str) else models or held
    if unknown := [name for name in names if name not in held]:
        raise UserError(f"The bundle has no model '{unknown[0]}'.{did_you_mean(unknown[0], held)} It has {some(held)}.")
    log.info(f"Models: {', '.join(names)}")
    return [bundle / MODELS / name for name in names]


def _is_competition(folder: Path) -> bool:
    return (folder / cornell.TEST_TABLE).is_file() or (folder / birdclef.SAMPLE).is_file()


def _attached(root: Path, what: str, is_one: Callable[[Path], bool]) -> Path:
    """The shallowest such folder. Searching everything would list a whole training set."""
    level = [root]
    for _ in range(DEEPEST_MOUNT + 1):
        if found := sorted(filter(is_one, level)):
            if len(found) > 1:
                log.warning(f"{len(found)} folders could be the {what}. Using {found[0]}; detach the others.")
            return found[0]
        level = [child for folder in level if not _is_competition(folder) for child in folder.glob("*/")]
    raise UserError(f"There is no {what} under {root}. Attach it to the notebook with Add Input.")


def _other_audio(data: Path) -> Iterator[Path]:
    folders = (folder for pattern in REHEARSAL_FOLDERS for folder in sorted(data.glob(pattern)))
    return chain.from_iterable(map(find_audio, folders))


def _rehearse(ensemble: Ensemble, data: Path, test_hours: float, deadline_s: float | None) -> None:
    timings: list[tuple[float, float]] = []
    for file in _other_audio(data):
        began = time.perf_counter()
        if file_scores := ensemble.predict_file(Soundscape(file.name, file, ()), "the rehearsal passes over it"):
            timings.append((time.perf_counter() - began, file_scores.duration_s))
        # The first file pays for starting the device, so it counts only if there is no other.
        counted = timings[1:] or timings
        spent_s = sum(took_s for took_s, _ in counted)
        audio_s = sum(duration_s for _, duration_s in counted)
        if len(timings) > 1 and (spent_s > REHEARSAL_S or audio_s > REHEARSAL_AUDIO_S):
            break
    if not timings:
        log.warning(f"{data} has no other audio to rehearse on, so the running time is unknown")
        return
    projected_s = spent_s / audio_s * test_hours * 3600
    log.info(
        f"Rehearsed on {audio_s / 60:.1f} min of other audio at {audio_s / spent_s:,.0f} times real time: "
        f"{test_hours:g} h of test audio would take about {projected_s / 60:,.1f} min"
    )
    if deadline_s is not None and projected_s > deadline_s:
        dropped = "shifted windows, then networks" if len(ensemble.scorer.shifts_s) > 1 else "networks"
        log.warning(f"that is past the deadline of {deadline_s / 60:,.0f} min, so the scoring run will drop {dropped}")
