"""Study where runs go wrong on the audio that their folds held out, and what a blend of them would gain."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .common import metrics, plots
from .common.recordings import NOCALL
from .errors import UserError
from .infer import blend_held_out, fitted_weights
from .media.display import Player
from .models.out_of_fold import HeldOut, read_shared
from .models.run_folder import Run, open_run


class ErrorAnalysis:
    """The out-of-fold errors of the first of some runs, and their blend.

    Attributes:
        held_out: What the errors are of: "soundscape row" or "recording".
        species: A table of each species' positives, AUC and average precision (means over folds), worst first.
    """

    def __init__(self, runs: Sequence[Run], parts: Sequence[HeldOut], held_out: str) -> None:
        self.held_out = held_out
        self._runs = runs
        self._parts = parts
        self._first = first = parts[0]
        self._codes = np.array([species.code for species in first.scores.species])
        columns = {
            "common_name": [species.common_name for species in first.scores.species],
            "positives": (first.truth == 1).sum(axis=0),
            "auc": first.measure(metrics.aucs),
            "average_precision": first.measure(metrics.average_precisions),
        }
        self.species = pd.DataFrame(columns, pd.Index(self._codes, name="species_code")).sort_values("auc")

    def plot_auc(self) -> plots.Plot:
        """Plot the AUC of the species that are ranked worst."""
        return plots.lowest_aucs(self.species["auc"].dropna().to_dict())

    def plot_confusions(self, threshold: float | None = None) -> plots.Plot:
        """Plot what is answered in place of what, for the species with the most errors at the run's `threshold`."""
        truth = self._first.truth == 1
        over = self._first.scores.values >= (threshold or self._runs[0].config.postprocess.threshold)
        chosen = over & np.isfinite(self._first.truth)
        involved = np.flatnonzero((truth | chosen).any(axis=0))
        worst_first = involved[np.argsort(-(truth != chosen).sum(axis=0)[involved], kind="stable")]
        drawn = np.sort(worst_first[: plots.MAX_SPECIES_DRAWN])
        return plots.confusion([*self._codes[drawn], NOCALL], metrics.confusions(truth[:, drawn], chosen[:, drawn]))

    def worst(self, count: int = 5) -> pd.DataFrame:
        """Return the `count` labelled birds with the lowest scores, and the absent ones with the highest.

        Each file gives at most one of either, so that one long song does not fill the table.
        """
        scores = self._first.scores
        tables = []
        for error, label, sign in (("missed", 1, -1), ("false alarm", 0, 1)):
            badness = np.where(self._first.truth == label, sign * scores.values, -np.inf)
            columns = badness.argmax(axis=1)
            rows = [
                row
                for row in np.argsort(-badness.max(axis=1), kind="stable")
                if np.isfinite(badness[row, columns[row]])
            ]
            table = pd.DataFrame(
                {
                    "error": error,
                    "species_code": self._codes[columns[rows]],
                    "score": scores.values[rows, columns[rows]],
                    "file": scores.files[rows],
                    "start_s": scores.start_s[rows],
                },
                rows,
            )
            table = table.drop_duplicates("file").head(count)
            tables.append(
                table.assign(labels=[" ".join(self._codes[self._first.truth[row] == 1]) for row in table.index])
            )
        return pd.concat(tables)

    def listen(self, errors: pd.DataFrame) -> list[Player]:
        """Return a player for each row of a table from `worst`."""
        if not self._first.audio[0]:
            raise UserError(f"{self._runs[0].folder} does not say where its audio is. Train it again to listen.")
        scores = self._first.scores
        return [
            Player(
                f"{row.error}: {row.species_code} scored {row.score:.2f} in {row.file} at {row.start_s:g} s",
                Path(self._first.audio[row.Index]),
                row.start_s,
                scores.end_s[row.Index] - row.start_s,
            )
            for row in errors.itertuples()
        ]

    def blend(self) -> pd.DataFrame:
        """Return the macro AUC and cmAP of each run, of their mean, and of the blend that `--weights oof` fits."""
        rows = [(run.folder.name, part) for run, part in zip(self._runs, self._parts, strict=True)]
        if len(rows) > 1:
            weights = fitted_weights(self._parts, self.held_out)
            rows.append(("equal weights", blend_held_out(self._parts, [1] * len(weights))))
            rows.append(
                (f"--weights {','.join(f'{weight:g}' for weight in weights)}", blend_held_out(self._parts, weights))
            )
        values = [[part.measure(metrics.macro_auc), part.measure(metrics.cmap)] for _, part in rows]
        return pd.DataFrame(values, [name for name, _ in rows], ["macro_auc", "cmap"])


def analyse_errors(runs: Sequence[Path | str]) -> ErrorAnalysis:
    """Read the out-of-fold scores of runs: on soundscapes if all of them have some, or else on recordings.

    Args:
        runs: One or more runs that were trained with folds. The errors are the first one's.

    Returns:
        `species`, with `plot_auc()`, `plot_confusions()`, `worst(count)`, `listen(table)` and `blend()`.

    Example:
        import fieldmark

        print(fieldmark.analyse_errors(["output/demo"]).worst(3))
    """
    opened = [open_run(run) for run in ([runs] if isinstance(runs, str | Path) else runs)]
    if not opened:
        raise UserError("Name at least one run.")
    return ErrorAnalysis(opened, *read_shared([run.folder for run in opened]))
