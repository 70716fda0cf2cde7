"""What the Kaggle notebook does: find its inputs, submit, and rehearse while the test audio is hidden."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from . import birdclef, cornell
from .audio import find_audio
from .ensemble import Ensemble
from .errors import UserError, did_you_mean, some
from .journal import log
from .recordings import Soundscape
from .storage import read_json
from .submit import Submission, write_submission

BUNDLE_MANIFEST, MODELS = "fieldmark_bundle.json", "models"
DEEPEST_MOUNT = 4  # input/<name>, or input/datasets/<owner>/<name>, and a folder that was uploaded whole
REHEARSAL_FOLDERS = ("example_test_audio", "*soundscapes", "train_audio", "audio")  # the likest first
REHEARSAL_S, REHEARSAL_AUDIO_S = 60, 1800  # whichever is reached first


def run_kernel(
    input_folder: Path | str,
    out: Path | str,
    *,
    models: Sequence[str] | None = None,
    postprocess: Mapping[str, object] | None = None,
    deadline_s: float | None = None,
    test_hours: float = 25,
) -> Submission:
    """Submit with the bundle and the competition that are attached under `input_folder`.

    `models` picks from the bundle by name. `test_hours` is the hidden test set's length, for the projection.
    """
    root = Path(input_folder)
    bundle = _attached(root, "bundle that `fieldmark bundle` wrote", lambda at: (at / BUNDLE_MANIFEST).is_file())
    data = _attached(root, "competition", _is_competition)
    held = read_json(bundle / BUNDLE_MANIFEST)["models"]
    names = [models] if isinstance(models, str) else models or held
    if unknown := [name for name in names if name not in held]:
        raise UserError(f"The bundle has no model '{unknown[0]}'.{did_you_mean(unknown[0], held)} It has {some(held)}.")
    log.info(f"Competition: {data}. Models: {', '.join(names)}.")
    folders = [bundle / MODELS / name for name in names]
    submission = write_submission(folders, data, out, postprocess=postprocess, deadline_s=deadline_s)
    if not submission.competition.has_audio:
        _rehearse(submission.ensemble, data, test_hours, deadline_s)
    return submission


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
        if heard := ensemble.hear(Soundscape(file.name, file, ()), "the rehearsal passes over it"):
            timings.append((time.perf_counter() - began, heard.duration_s))
        # The first file pays for starting the device, so it counts only if there is no other.
        spent_s, audio_s = (sum(timing[at] for timing in timings[1:] or timings) for at in (0, 1))
        if len(timings) > 1 and (spent_s > REHEARSAL_S or audio_s > REHEARSAL_AUDIO_S):
            break
    if not timings:
        log.warning(f"{data} has no other audio to rehearse on, so the running time is unknown")
        return
    projected_s = spent_s / audio_s * test_hours * 3600
    log.info(
        f"Rehearsed on {audio_s / 60:.1f} min of other audio at {audio_s / spent_s:,.0f} times real time: "
        f"{test_hours:g} hours of test audio would take about {projected_s / 60:,.1f} min"
    )
    if deadline_s is not None and projected_s > deadline_s:
        log.warning(f"that is past the deadline of {deadline_s / 60:,.0f} min, so the scoring run will drop networks")
