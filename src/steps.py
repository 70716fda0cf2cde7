"""Post-processing one step at a time, on tables, so that a notebook can put steps of its own in between."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from .common.logging import log
from .common.recordings import ROW_S, Row, Soundscape
from .common.settings import build
from .errors import UserError, some
from .formats.competition import Competition
from .infer import Blended, Ensemble
from .postprocess import Answers, in_context, keep_best, on_rows, sum_of_neighbours, top_n_of_rows, window_votes
from .schema import PostProcess
from .submit import Submission, check_outputs, write_answers


@dataclass(frozen=True)
class _File:
    """`windows` are its lines in a table of scores. Its `rows` all ask about 5 s, or all about the whole file."""

    name: str
    rows: tuple[Row, ...]
    windows: slice
    duration_s: float

    @property
    def end_s(self) -> np.ndarray:
        return ROW_S * np.arange(1, self.windows.stop - self.windows.start + 1)

    def on_rows(self, values: np.ndarray) -> np.ndarray:
        return on_rows(self.rows, values[self.windows], self.end_s - ROW_S, self.end_s)


class Steps:
    """A test set's scores, and the steps from there to its submission. No step changes the table that it is given.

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
                # Zeros in place of no windows, so that a notebook's own steps run while the test audio is hidden.
                parts.append(values if len(values) else np.zeros((len(rows), values.shape[1]), np.float32))
                first = self._files[-1].windows.stop if self._files else 0
                self._files.append(_File(name, rows, slice(first, first + len(parts[-1])), blended.duration_s))
        windows = [(file.name, end_s) for file in self._files for end_s in file.end_s.tolist()]
        self._windows = pd.MultiIndex.from_tuples(windows, names=["file", "end_s"])
        self._rows = pd.Index([row.row_id for file in self._files for row in file.rows], name="row_id")
        self._codes = pd.Index([each.code for each in ensemble.species])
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
        parts = [in_context(values[file.windows], settings) for file in self._files]
        return self._table(np.concatenate(parts), self._windows)

    def threshold(self, scores: pd.DataFrame, threshold: float | None = None) -> pd.DataFrame:
        """Set the scores under the threshold to 0. Whatever is left is a vote for its species.

        Args:
            scores: A table like `Steps.scores`.
            threshold: One for all species. None keeps the models' own, which `tune` may have fitted for each species.

        Returns:
            The votes, in a table like `scores`.
        """
        settings = self._settings(threshold=threshold)
        thresholds = self._ensemble.thresholds if threshold is None else settings.threshold
        votes = window_votes(self._values(scores, self._windows), thresholds, neighbour_sum=False)
        return self._table(votes, self._windows)

    def add_neighbours(self, votes: pd.DataFrame, wanted: bool | None = None) -> pd.DataFrame:
        """Add the votes of the windows on either side, except in files that are asked about as a whole.

        Args:
            votes: A table like `Steps.scores`.
            wanted: False leaves the votes as they are. None keeps the models' own setting.

        Returns:
            A table like `votes`.
        """
        values = self._values(votes, self._windows).copy()
        if self._settings(neighbour_sum=wanted).neighbour_sum:
            for file in self._files:
                if file.rows[0].end_s is not None:
                    values[file.windows] += sum_of_neighbours(values[file.windows])
        return self._table(values, self._windows)

    def top_n(self, votes: pd.DataFrame, n: int | None = None) -> pd.DataFrame:
        """Name the species with the highest votes above 0 in each row of the submission.

        Args:
            votes: A table like `Steps.scores`.
            n: The most species in a 5 s row. None keeps the models' own. A whole file names 2 to 6, by its length.

        Returns:
            True where a species is named: a row for each `row_id`, and a column for each species code.
        """
        settings = self._settings(top_n=n)
        values = self._values(votes, self._windows)
        parts = [
            keep_best(file.on_rows(values), top_n_of_rows(file.rows, file.duration_s, settings)) for file in self._files
        ]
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
        probabilities = np.concatenate([file.on_rows(values) for file in self._files])
        answers = Answers(self._rows.tolist(), probabilities, self._values(named, self._rows) > 0)
        return write_answers(Path(out), self._competition, self._ensemble, answers)

    def _settings(self, **changes: object) -> PostProcess:
        given = {name: value for name, value in changes.items() if value is not None}
        settings = build(PostProcess, asdict(self._ensemble.postprocess) | given)
        for name in given:
            log.info(f"Using {name} {getattr(settings, name)}")
        return settings

    def _table(self, values: np.ndarray, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values, index, self._codes, copy=False)

    def _values(self, table: pd.DataFrame, index: pd.Index) -> np.ndarray:
        """In our order, whichever a notebook's own step has left it in."""
        if not isinstance(table, pd.DataFrame):
            raise UserError(f"A step takes a DataFrame like the one before it gave, not a {type(table).__name__}.")
        if not (table.index.equals(index) and table.columns.equals(self._codes)):
            _check_labels("rows", table.index, index)
            _check_labels("columns", table.columns, self._codes)
            table = table.reindex(index=index, columns=self._codes)
        values = table.to_numpy(np.float32)
        if broken := self._codes[~np.isfinite(values).all(axis=0)].tolist():
            raise UserError(f"The table has NaN or infinite values for {some(broken)}. Mend the step that made it.")
        return values


def _check_labels(what: str, found: pd.Index, wanted: pd.Index) -> None:
    for problem, labels in (
        ("lacks", set(wanted) - set(found)),
        ("has unknown", set(found) - set(wanted)),
        ("repeats", set(found[found.duplicated()])),
    ):
        if labels:
            raise UserError(
                f"The table {problem} {what}: {some(sorted(map(str, labels)), 3)}. "
                "A step of your own must keep the rows and columns that it is given."
            )


def _by_kind_of_row(soundscape: Soundscape) -> Iterator[tuple[str, tuple[Row, ...]]]:
    """A file that is asked about in both ways counts as two, since only its 5 s rows get their neighbours' votes."""
    of_windows = tuple(row for row in soundscape.rows if row.end_s is not None)
    of_file = tuple(row for row in soundscape.rows if row.end_s is None)
    if of_windows:
        yield soundscape.name, of_windows
    if of_file:
        yield f"{soundscape.name} as a whole" if of_windows else soundscape.name, of_file
