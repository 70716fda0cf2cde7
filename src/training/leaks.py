"""Ways in which what a model is measured on can reach its training. Each is closed, or named in a warning."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.recordings import Recording
from ..common.species import folded
from ..errors import plural, some
from ..formats.tables import has_columns, read_table
from ..models import run_folder
from ..models.predictor import Predictor
from .soundscape_files import identity

SOURCE_COLUMN = "soundscape_id"  # of folds.csv, in a run that trained on soundscapes or on clips of them


def sitting_out(recordings: Sequence[Recording], folds: np.ndarray, fold: int | None) -> np.ndarray:
    """The extra recordings by a recordist whom this fold validates on."""
    held_out = {folded(each.recordist) for each, at in zip(recordings, folds, strict=True) if at == fold} - {""}
    return np.array([each.extra and folded(each.recordist) in held_out for each in recordings], bool)


def teacher_leak(teacher: Predictor, held_out: Collection[str]) -> str:
    """A note on a teacher that may know what is validated on; empty if it cannot. `held_out` are names in folds.csv."""
    if not held_out:
        return ""
    flatters = "the out-of-fold metrics are too high"
    if not (table := Path(teacher.path) / run_folder.FOLDS).is_file():
        return f"the teacher does not list its training data: if that held the recordings validated on here, {flatters}"
    if seen := set(read_table(table, "recording").filled("recording")) & set(held_out):
        return f"the teacher trained on {len(seen):,} of the {len(held_out):,} recordings validated on, so {flatters}"
    return ""


def warn_if_trained_on(models: Iterable[Path], files: Sequence[Path]) -> None:
    """For jobs that measure `models` on `files`. A copy of a file counts as that file."""
    for model in models:
        if (table := Path(model) / run_folder.FOLDS).is_file() and has_columns(table, SOURCE_COLUMN):
            sources = set(read_table(table, SOURCE_COLUMN).optional(SOURCE_COLUMN)) - {""}
            if seen := [file.name for file in files if identity(file) in sources]:
                log.warning(
                    f"{model} trained on {plural(len(seen), 'file')} of these, or on clips cut from them "
                    f"({some(seen, 3)}), so the metrics are too high. Measure on other recordings."
                )
