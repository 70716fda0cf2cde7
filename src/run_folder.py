"""A run on disk. It describes itself, so it can be moved and used with no network and no configs.py."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UserError, did_you_mean, some
from .export_folder import is_export
from .schema import AudioConfig, Paths
from .scores import Scores
from .settings import build
from .species import Species
from .storage import fingerprint, read_arrays, read_json, write_arrays, write_json

MANIFEST = "run.json"  # written last: a run is finished once it exists
STARTED = ".fieldmark-run"  # marks a folder as ours to clear
WEIGHTS, LOG, FOLDS, SKIPPED, HISTORY = "weights", "train.log", "folds.csv", "skipped.csv", "history.csv"
OUT_OF_FOLD, PER_SPECIES, LEARNING_CURVES = "oof_scores.npz", "species.csv", "learning_curves.png"
CONFIDENCE, TUNED, EVALUATION = "confidence.npz", "tuned.json", "evaluation"
CONTENTS = (
    MANIFEST, WEIGHTS, LOG, FOLDS, SKIPPED, HISTORY, OUT_OF_FOLD, PER_SPECIES, LEARNING_CURVES, CONFIDENCE, TUNED,
    EVALUATION,
)  # fmt: skip


@dataclass(frozen=True)
class Run:
    """`folds` has the held-out fold of each network, and `paths` the data it trained on, if it did so here."""

    folder: Path
    name: str
    config: AudioConfig
    species: tuple[Species, ...]
    folds: tuple[int | None, ...]
    paths: Paths | None = None
    metrics: dict[str, float] | None = None
    notes: tuple[str, ...] = ()
    terms: str = ""
    fingerprint: str = ""

    def weights(self, fold: int | None) -> Path:
        return weights_path(self.folder, fold)


def weights_path(folder: Path, fold: int | None) -> Path:
    return folder / WEIGHTS / ("all.safetensors" if fold is None else f"fold{fold}.safetensors")


def is_ours(model: Path) -> bool:
    """A run or an export: a folder that tuning and figures can be stored in."""
    return (model / MANIFEST).is_file() or is_export(model)


def open_run(folder: Path | str) -> Run:
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        if is_export(folder):
            raise UserError(f"{folder} is an export. This needs the run that it came from.")
        if (folder / STARTED).exists():
            raise UserError(f"The run in {folder} is not finished. If it is not training, train it again.")
        runs = [str(manifest.parent) for manifest in folder.parent.glob(f"*/{MANIFEST}")]
        raise UserError(f"There is no run in {folder} (it has no {MANIFEST}).{did_you_mean(str(folder), runs)}")
    values = read_json(folder / MANIFEST)
    try:
        run = build(Run, {**values, "folder": folder})
    except UserError as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {error}") from None
    if lost := [run.weights(fold) for fold in run.folds if not run.weights(fold).is_file()]:
        raise UserError(f"The run in {folder} has lost its weights: {some(lost)}. Copy the whole folder.")
    return run


def check_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder that holds a finished run, unless asked, or anything that is not a run."""
    if (folder / MANIFEST).is_file() and ((folder / STARTED).exists() or (folder / WEIGHTS).is_dir()):
        if not overwrite:
            raise UserError(f"{folder} holds a finished run. Choose another --out, or add --overwrite.")
    elif folder.is_file():
        raise UserError(f"{folder} is a file, and a run needs a folder. Choose another --out.")
    elif not (folder / STARTED).exists() and any((folder / name).exists() for name in CONTENTS):
        raise UserError(f"{folder} holds other files that a run would replace. Choose a new folder for --out.")


def start(folder: Path) -> None:
    """Clear an earlier run's files from a folder that passed `check_free`. Other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / STARTED).touch()
    for path in (folder / name for name in CONTENTS):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def finish(run: Run) -> Run:
    run = replace(run, fingerprint=fingerprint(map(run.weights, run.folds)))
    values = asdict(run)
    del values["folder"]
    write_json(run.folder / MANIFEST, {"kind": "audio", **values})
    return run


def write_scores(path: Path, scores: Scores) -> None:
    names = np.array([[each.code, each.scientific_name, each.common_name] for each in scores.species])
    arrays: dict[str, Any] = {**vars(scores), "files": scores.files.astype(str), "species": names}
    write_arrays(path, **arrays)


def read_scores(path: Path | str) -> Scores:
    arrays = read_arrays(Path(path))
    species = tuple(Species(*names) for names in arrays["species"].tolist())
    return Scores(arrays["files"], arrays["start_s"], arrays["end_s"], species, arrays["values"])


def write_curves(folder: Path, curves: Mapping[str, np.ndarray]) -> None:
    write_arrays(
        folder / CONFIDENCE,
        recordings=np.array(list(curves), dtype=str),
        lengths=np.array([len(curve) for curve in curves.values()]),
        probabilities=np.concatenate(list(curves.values())).astype(np.float32),
    )


def read_curves(folder: Path) -> dict[str, np.ndarray]:
    """For each recording's key, its species' probability in the window that starts at every whole second."""
    if not (folder / CONFIDENCE).is_file():
        raise UserError(f"{folder} has no confidence curves yet. Run: fieldmark confidence --model {folder}")
    arrays = read_arrays(folder / CONFIDENCE)
    curves: Sequence[np.ndarray] = np.split(arrays["probabilities"], np.cumsum(arrays["lengths"])[:-1])
    return dict(zip(arrays["recordings"].tolist(), curves, strict=True))
