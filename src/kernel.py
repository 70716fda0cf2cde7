"""Functions for the Kaggle notebooks: find the inputs, score the test audio, and post-process it step by step."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from . import postprocess
from .bundle import BUNDLE_FORMAT, BUNDLE_MANIFEST, MODELS
from .common import plots
from .common.logging import log
from .common.recordings import ROW_S, Row, Soundscape
from .common.settings import with_changes
from .common.storage import read_json
from .errors import UserError, did_you_mean, some
from .formats import birdclef, cornell
from .formats.competition import Competition, read_competition
from .formats.training_data import listed_species
from .infer import Blended, Blending, Ensemble, open_ensemble
from .media.audio import find_audio
from .media.display import draw_spectrogram
from .postprocess import Answers
from .schema import PostProcess
from .submit import Deadline, Submission, check_outputs, predict_test_audio, write_answers, write_submission

DEEPEST_MOUNT = 4  # input/<name>, or input/datasets/<owner>/<name>, and a folder that was uploaded whole
REHEARSAL_FOLDERS = ("example_test_audio", "*soundscapes", "train_audio", "audio")  # closest to test audio first
# A rehearsal (a timed trial on other audio) ends after this much running time or this much audio.
REHEARSAL_S = 60
REHEARSAL_AUDIO_S = 1800
PLOTTED_WINDOWS = 12
PLOTTED_SPECIES = 6


@dataclass(frozen=True)
class _File:
    """A test file and its slice of the score table. Its `rows` all cover 5 s, or all cover the whole file."""

    name: str
    rows: tuple[Row, ...]
    windows: slice
    duration_s: float
    path: Path | None

    @property
    def end_s(self) -> np.ndarray:
        return ROW_S * np.arange(1, self.windows.stop - self.windows.start + 1)


class Steps:
    """A test set's scores, and the post-processing steps that make a submission. No step modifies its input table.

    Attributes:
        scores: The blended probabilities, with a row for each 5 s window, indexed by `file` and `end_s`, and a column
            for each species code. A file that is hidden, unreadable or past the deadline has zeros.
    """

    scores: pd.DataFrame

    def __init__(self, competition: Competition, ensemble: Ensemble, files: Iterable[Blended]) -> None:
        self._competition = competition
        self._ensemble = ensemble
        self._files: list[_File] = []
        parts = []
        for blended in files:
            for name, rows in _by_kind_of_row(blended.soundscape):
                values = blended.scores.values
                # An unscored file gets zeros, so that a notebook's own steps run while the test audio is hidden.
                parts.append(values if len(values) else np.zeros((len(rows), values.shape[1]), np.float32))
                first = self._files[-1].windows.stop if self._files else 0
                self._files.append(
                    _File(name, rows, slice(first, first + len(parts[-1])), blended.duration_s, blended.soundscape.path)
                )
        windows = [(file.name, end_s) for file in self._files for end_s in file.end_s.tolist()]
        self._windows = pd.MultiIndex.from_tuples(windows, names=["file", "end_s"])
        self._rows = pd.Index([row.row_id for file in self._files for row in file.rows], name="row_id")
        self._codes = pd.Index([species.code for species in ensemble.species])
        self.scores = self._table(np.concatenate(parts), self._windows)

    def smooth(
        self, scores: pd.DataFrame, smoothing: float | None = None, file_context: float | None = None
    ) -> pd.DataFrame:
        """Mix each window's scores with those of its neighbours and of its file.

        Args:
            scores: A table like `Steps.scores`.
            smoothing: The weight of the neighbouring windows, 0 to 1. None keeps the models' own.
            file_context: The weight of a species' best window in the file, 0 to 1. None keeps the models' own.

        Returns:
            A table like `scores`.
        """
        settings = self._settings(smoothing=smoothing, file_context=file_context)
        values = self._values(scores, self._windows)
        parts = [postprocess.smooth(values[file.windows], settings) for file in self._files]
        return self._table(np.concatenate(parts), self._windows)

    def threshold(self, scores: pd.DataFrame, threshold: float | None = None) -> pd.DataFrame:
        """Set the scores under the threshold to 0. Whatever is left is a vote for its species.

        Args:
            scores: A table like `Steps.scores`.
            threshold: A threshold for all species. None keeps the models' own, which `tune` may fit per species.

        Returns:
            The votes, in a table like `scores`.
        """
        settings = self._settings(threshold=threshold)
        thresholds = self._ensemble.thresholds if threshold is None else settings.threshold
        votes = postprocess.threshold(self._values(scores, self._windows), thresholds)
        return self._table(votes, self._windows)

    def add_neighbours(self, votes: pd.DataFrame, wanted: bool | None = None) -> pd.DataFrame:
        """Add the votes of the windows on either side, except in files whose row covers the whole file.

        Args:
            votes: A table like `Steps.scores`.
            wanted: False leaves the votes as they are. None keeps the models' own setting.

        Returns:
            A table like `votes`.
        """
        values = self._values(votes, self._windows).copy()
        settings = self._settings(neighbour_sum=wanted)
        for file in self._files:
            if file.rows[0].end_s is not None:
                values[file.windows] = postprocess.add_neighbours(values[file.windows], settings)
        return self._table(values, self._windows)

    def top_n(self, votes: pd.DataFrame, n: int | None = None) -> pd.DataFrame:
        """Choose the species with the highest votes above 0 in each row of the submission.

        Args:
            votes: A table like `Steps.scores`.
            n: The most species in a 5 s row. None keeps the models' own. A whole file names 2 to 6, by its length.

        Returns:
            True where a species is named: a row for each `row_id`, and a column for each species code.
        """
        settings = self._settings(top_n=n)
        values = self._values(votes, self._windows)
        parts = [postprocess.top_n(values[file.windows], file.rows, file.duration_s, settings) for file in self._files]
        return self._table(np.concatenate(parts), self._rows)

    def write(self, out: Path | str, scores: pd.DataFrame, named: pd.DataFrame) -> Submission:
        """Write the submission.

        Args:
            out: The file to write.
            scores: A table like `Steps.scores`. BirdCLEF's submission holds these.
            named: A table like the result of `top_n`. Cornell's submission holds these.

        Returns:
            The submission, which has a `path` and can `plot()` itself.
        """
        check_outputs([Path(out)], self._competition.audio.parent)
        values = self._values(scores, self._windows)
        probabilities = np.concatenate([postprocess.on_rows(file.rows, values[file.windows]) for file in self._files])
        answers = Answers(self._rows.tolist(), probabilities, self._values(named, self._rows) > 0)
        return write_answers(Path(out), self._competition, self._ensemble, answers)

    def plot(self, table: pd.DataFrame, file: str | None = None) -> plots.Plot:
        """Draw the first minute of a test file as a spectrogram, above a timeline of a step's table.

        Args:
            table: The result of any step.
            file: A name from the index of `Steps.scores`. By default, the file with the highest scores.

        Returns:
            A figure, with the same species for every table: those that the models score highest in that file.
        """
        scores = self.scores.to_numpy()
        by_name = {shown.name: shown for shown in self._files}
        if file is not None and file not in by_name:
            raise UserError(f"There is no test file '{file}'.{did_you_mean(file, by_name)}")
        shown = (
            by_name[file]
            if file
            else max(
                self._files,
                key=lambda one: (one.rows[0].end_s is not None, scores[one.windows][:PLOTTED_WINDOWS].sum()),
            )
        )
        columns = np.argsort(-scores[shown.windows][:PLOTTED_WINDOWS].max(axis=0), kind="stable")[:PLOTTED_SPECIES]
        end_s = shown.end_s[:PLOTTED_WINDOWS]
        if isinstance(table, pd.DataFrame) and table.index.name == self._rows.name:
            named = self._values(table, self._rows) > 0
            values = np.zeros((len(end_s), len(self._codes)), bool)
            for row in shown.rows:
                values[(end_s == row.end_s) | (row.end_s is None)] = named[self._rows.get_loc(row.row_id)]
        else:
            values = self._values(table, self._windows)[shown.windows][:PLOTTED_WINDOWS]
        plot = plots.Plot(10, 2.2 + 0.27 * len(columns))
        above, below = plot.subplots(2, sharex=True, height_ratios=[1.5, 0.27 * len(columns)])
        above.set(title=plots.as_text(shown.name if shown.path else "The test audio is hidden"))
        if shown.path:
            draw_spectrogram(above, shown.path, 0, end_s[-1])
        plots.draw_timeline(below, self._codes[columns].tolist(), end_s, values[:, columns])
        return plot

    def _settings(self, **changes: object) -> PostProcess:
        """Return the models' post-processing with the `changes` that are not None, and log those changes."""
        settings = with_changes(self._ensemble.postprocess, changes)
        for name, value in changes.items():
            if value is not None:
                log.info(f"Using {name} {getattr(settings, name)}")
        return settings

    def _table(self, values: np.ndarray, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values, index, self._codes, copy=False)

    def _values(self, table: pd.DataFrame, index: pd.Index) -> np.ndarray:
        """Validate a table, and return its values in our row and column order, which a user's step may have changed."""
        if not isinstance(table, pd.DataFrame):
            raise UserError(f"A step takes a DataFrame like the previous step returns, not a {type(table).__name__}.")
        if not (table.index.equals(index) and table.columns.equals(self._codes)):
            _check_labels("rows", table.index, index)
            _check_labels("columns", table.columns, self._codes)
            table = table.reindex(index=index, columns=self._codes)
        values = table.to_numpy(np.float32)
        if broken := self._codes[~np.isfinite(values).all(axis=0)].tolist():
            raise UserError(f"The table has NaN or infinite values for {some(broken)}. Fix the step that made it.")
        return values


def _check_labels(axis: str, actual: pd.Index, wanted: pd.Index) -> None:
    """Check that a table's row or column labels are exactly the `wanted` ones, in any order."""
    for problem, labels in (
        ("lacks", set(wanted) - set(actual)),
        ("has unknown", set(actual) - set(wanted)),
        ("repeats", set(actual[actual.duplicated()])),
    ):
        if labels:
            raise UserError(
                f"The table {problem} {axis}: {some(sorted(map(str, labels)), 3)}. "
                "A step of your own must keep the rows and columns that it is given."
            )


def _by_kind_of_row(soundscape: Soundscape) -> Iterator[tuple[str, tuple[Row, ...]]]:
    """Yield a file's 5 s rows and whole-file rows as separate named groups, as only 5 s rows get neighbours' votes."""
    of_windows = tuple(row for row in soundscape.rows if row.end_s is not None)
    of_file = tuple(row for row in soundscape.rows if row.end_s is None)
    if of_windows:
        yield soundscape.name, of_windows
    if of_file:
        yield f"{soundscape.name} as a whole" if of_windows else soundscape.name, of_file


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
    """Write a submission, using the bundle and the competition that are attached under `input_folder`.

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
        deadline_s: The time allowed. Shifted windows and networks are dropped as needed to meet it.
        test_hours: The hidden test set's length, for projecting the running time while it is hidden.

    Returns:
        The submission, which can plot itself.

    Example:
        import fieldmark

        fieldmark.run_kernel("input", "submission.csv", deadline_s=80 * 60)
    """
    with_changes(PostProcess(), postprocess)  # report a bad setting before any work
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
    """Score the test audio as `run_kernel` does, but leave the post-processing to the caller.

    Args:
        input_folder: Where Kaggle mounts the notebook's inputs.
        models: Names of models in the bundle. By default, all of them.
        weights: A number for each model, or "oof" to fit them on the runs' out-of-fold scores. By default they are
            equal, or as `tune` stored them.
        by_rank: Whether to blend each species' ranks among all windows, in place of its probabilities.
        shift_s: Also score a window every so many seconds, such as 2.5, and average those that overlap a row.
        deadline_s: The time allowed. Shifted windows and networks are dropped as needed to meet it.
        test_hours: The hidden test set's length, for projecting the running time while it is hidden.

    Returns:
        The `scores`, and the steps to a submission: `smooth`, `threshold`, `add_neighbours`, `top_n`, `write`.
        `plot` draws the result of any of them.

    Example:
        import fieldmark

        steps = fieldmark.score_test_set("input")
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
        input_folder: Where Kaggle mounts the notebook's inputs.

    Returns:
        The folder with Cornell's `test.csv` or BirdCLEF's `sample_submission.csv`.

    Example:
        import fieldmark

        data = fieldmark.find_competition("input")
    """
    data = _find_input(Path(input_folder), "competition", _is_competition)
    log.info(f"Competition: {data}")
    return data


def check_settings(variables: Mapping[str, object], settings: str) -> None:
    """Warn of notebook variables that look like misspelt settings, which would silently have no effect.

    Args:
        variables: The notebook's `globals()`.
        settings: The names that its cells read, with spaces between them.

    Example:
        import fieldmark

        TRESHOLD = 0.6
        fieldmark.check_settings(globals(), "THRESHOLD TOP_N")  # warns
    """
    known = settings.split()
    for name, value in variables.items():
        is_plain = isinstance(value, str | float | int | list | tuple | None)
        if is_plain and name not in known and (name.isupper() or name.upper() in known):
            log.warning(f"{name} is not one of this notebook's settings.{did_you_mean(name.upper(), known)}")


def _bundled_models(root: Path, models: Sequence[str] | None) -> list[Path]:
    """Find the bundle under `root`, and return the folders of the named models, or else of all its models."""
    bundle = _find_input(root, "bundle that `fieldmark bundle` wrote", lambda path: (path / BUNDLE_MANIFEST).is_file())
    held = read_json(bundle / BUNDLE_MANIFEST, BUNDLE_FORMAT)["models"]
    names = [models] if isinstance(models, str) else models or held
    if unknown := [name for name in names if name not in held]:
        raise UserError(f"The bundle has no model '{unknown[0]}'.{did_you_mean(unknown[0], held)} It has {some(held)}.")
    log.info(f"Models: {', '.join(names)}")
    return [bundle / MODELS / name for name in names]


def _is_competition(folder: Path) -> bool:
    return (folder / cornell.TEST_TABLE).is_file() or (folder / birdclef.SAMPLE).is_file()


def _find_input(root: Path, what: str, matches: Callable[[Path], bool]) -> Path:
    """Return the first of `find_inputs`, or raise an error that names `what` is missing."""
    if not (folders := find_inputs(root, matches)):
        raise UserError(f"There is no {what} under {root}. Attach it to the notebook with Add Input.")
    if len(folders) > 1:
        log.warning(f"{len(folders)} folders could be the {what}. Using {folders[0]}; detach the others.")
    return folders[0]


def find_inputs(root: Path, matches: Callable[[Path], bool]) -> list[Path]:
    """List the shallowest folders under `root` that `matches`. A full search would list a whole training set."""
    level = [root]
    for _ in range(DEEPEST_MOUNT + 1):
        if folders := sorted(filter(matches, level)):
            return folders
        level = [child for folder in level if not _is_competition(folder) for child in folder.glob("*/")]
    return []


def _find_rehearsal_audio(data: Path) -> Iterator[Path]:
    folders = (folder for pattern in REHEARSAL_FOLDERS for folder in sorted(data.glob(pattern)))
    return chain.from_iterable(map(find_audio, folders))


def _rehearse(ensemble: Ensemble, data: Path, test_hours: float, deadline_s: float | None) -> None:
    """Time the ensemble on other audio, and log how long the hidden test set would take to score."""
    timings: list[tuple[float, float]] = []
    for file in _find_rehearsal_audio(data):
        began = time.perf_counter()
        if file_scores := ensemble.predict_file(Soundscape(file.name, file, ()), "the rehearsal skips it"):
            timings.append((time.perf_counter() - began, file_scores.duration_s))
        # The first file includes the device's start-up, so it counts only if there is no other.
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
