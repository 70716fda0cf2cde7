"""Read and write a run folder: its manifest, scores, confidence curves and tuned settings.

A run describes itself, so it can be moved and used offline and without configs.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

import numpy as np

from ..common.logging import log
from ..common.settings import AnyConfig, build
from ..common.species import Species, from_label, match
from ..common.storage import Format, fingerprint, read_arrays, read_json, set_aside, write_arrays, write_json
from ..common.window_scores import Scores
from ..errors import UserError, did_you_mean, some
from ..schema import CONFIGS, PURPOSES, AudioConfig, Config, Paths, PostProcess
from .export_folder import FUSION, KNOWN_PHOTOS, SOUND, is_export

MANIFEST = "run.json"  # written last: a run is finished once it exists
STARTED = ".fieldmark-run"  # marks a folder whose run files fieldmark may delete
WEIGHTS = "weights"
LOG = "train.log"
FOLDS = "folds.csv"
SKIPPED = "skipped.csv"
HISTORY = "history.csv"
OUT_OF_FOLD = "oof_scores.npz"
OUT_OF_FOLD_SOUNDSCAPES = "oof_soundscapes.npz"
TENSORBOARD = "tensorboard"
PER_SPECIES = "species.csv"
LEARNING_CURVES = "learning_curves.png"
CHECKPOINTS = "checkpoints"
CONFIDENCE = "confidence.npz"
TUNED = "tuned.json"
EVALUATION = "evaluation"
# In EVALUATION:
METRICS = "metrics.json"
BY_SPECIES = "per_species.csv"
CONFUSION = "confusion.png"
# In an audiovisual run:
SOUND_BEFORE_VIDEOS = "sound_before_videos"
DETECTOR_FILES = ("config.json", "model.safetensors")  # in WEIGHTS, as transformers writes them
CONTENTS = (
    MANIFEST, WEIGHTS, LOG, FOLDS, SKIPPED, HISTORY, OUT_OF_FOLD, PER_SPECIES, LEARNING_CURVES, CONFIDENCE, TUNED,
    EVALUATION, CHECKPOINTS, SOUND, SOUND_BEFORE_VIDEOS, FUSION, KNOWN_PHOTOS, OUT_OF_FOLD_SOUNDSCAPES,
)  # fmt: skip
RUN_FORMAT = Format("run")
SCORES_FORMAT = Format("scores")
CONFIDENCE_FORMAT = Format("confidence")
METRICS_FORMAT = Format("metrics")


@dataclass(frozen=True)
class Run(Generic[AnyConfig]):
    """A trained run. `folds` gives each network's held-out fold, and `paths` the data if it was trained locally."""

    folder: Path
    name: str
    config: AnyConfig
    species: tuple[Species, ...]
    folds: tuple[int | None, ...]
    paths: Paths | None = None
    metrics: dict[str, float] | None = None
    notes: tuple[str, ...] = ()
    terms: str = ""
    fingerprint: str = ""
    trained_on: tuple[str, ...] = ()
    pretrained_weights: tuple[str, ...] = ()
    birdnet: str = ""  # the name or path of the BirdNET that it started from, whose range model it shares
    fold_metrics: tuple[dict[str, float], ...] = ()  # `metrics` is their mean; without them, it is of pooled folds
    judged_by: str = ""  # the name of the metric that says most about the test set

    @property
    def weight_files(self) -> list[Path]:
        if self.config.kind == "detector":
            return [self.folder / WEIGHTS / name for name in DETECTOR_FILES]
        return [self.weights(fold) for fold in self.folds]

    def weights(self, fold: int | None) -> Path:
        """Return the weights file of the network that held out `fold`, or of the one trained on all data for None."""
        return self.folder / WEIGHTS / ("all.safetensors" if fold is None else f"fold{fold}.safetensors")

    def format_metric(self, name: str) -> str:
        """Format an out-of-fold metric, with its standard deviation if several folds measured it."""
        values = [fold[name] for fold in self.fold_metrics if name in fold]
        spread = f" +/- {np.std(values, ddof=1):.3f}" if len(values) > 1 else ""
        pooled = " (pooled)" if len(self.folds) > 1 and not self.fold_metrics else ""
        return f"{name} {(self.metrics or {})[name]:.3f}{spread}{pooled}"


def kind_of(folder: Path) -> str | None:
    """Return the kind of the finished run in `folder`, such as "audio", or None if there is no finished run."""
    if not (folder / MANIFEST).is_file():
        return None
    return _config_type(folder, read_json(folder / MANIFEST, RUN_FORMAT)).kind


def no_run_error(folder: Path) -> UserError:
    """Return the error that explains why `folder` holds no usable run."""
    if is_export(folder):
        return UserError(f"{folder} is an export. This needs the run that it came from.")
    if (folder / STARTED).exists():
        return UserError(f"The run in {folder} is not finished. If training has stopped, repeat its command to resume.")
    runs = [str(manifest.parent) for manifest in folder.parent.glob(f"*/{MANIFEST}")]
    return UserError(f"There is no run in {folder} (it has no {MANIFEST}).{did_you_mean(str(folder), runs)}")


def _config_type(folder: Path, manifest: Mapping[str, Any]) -> type[Config]:
    if (config_type := CONFIGS.get(str(manifest.get("kind")))) is None:
        raise UserError(f"{folder} is a run of an unknown kind, {manifest.get('kind')}. Upgrade fieldmark.")
    return config_type


def open_run(folder: Path | str) -> Run[AudioConfig]:
    return open_run_of(AudioConfig, folder)


def open_run_of(kind: type[AnyConfig], folder: Path | str) -> Run[AnyConfig]:
    """Read the run in `folder`, which must have the config type `kind`. Pass `Config` to accept any run."""
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise no_run_error(folder)
    values = read_json(folder / MANIFEST, RUN_FORMAT)
    actual = _config_type(folder, values)
    if not issubclass(actual, kind):
        raise UserError(f"{folder} is a run for {PURPOSES[actual.kind]}, and this needs one for {PURPOSES[kind.kind]}.")
    try:
        run = build(Run[actual], {**values, "folder": folder})  # type: ignore[valid-type]
    except UserError as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {error}") from None
    if missing := [file for file in run.weight_files if not file.is_file()]:
        raise UserError(f"The run in {folder} has lost its weights: {some(missing)}. Copy the whole folder.")
    return run


def check_weights(run: Run[AnyConfig]) -> None:
    """Check the weights against the run's fingerprint, because corrupt weights still load and give wrong scores."""
    if run.fingerprint in ("", fingerprint(run.weight_files)):
        return
    problem = f"the files in {run.folder / WEIGHTS} do not match the fingerprint in {MANIFEST}"
    if run.config.kind == "detector":  # the fingerprint covers config.json, which an editor or git may have reformatted
        log.warning(f"{problem}. Unless you changed them, they are damaged: copy the run again.")
    else:
        raise UserError(f"The run in {run.folder} is damaged: {problem}. Copy it again, or train it again.")


def finish(run: Run[AnyConfig]) -> Run[AnyConfig]:
    """Mark the run as finished by writing its manifest, and return it with the fingerprint of its weights."""
    run = replace(run, fingerprint=fingerprint(run.weight_files))
    values = asdict(run)
    del values["folder"]
    write_json(run.folder / MANIFEST, RUN_FORMAT, {"kind": run.config.kind, **values})
    return run


def write_scores(path: Path, scores: Scores, **more: np.ndarray) -> None:
    names = np.array([[taxon.code, taxon.scientific_name, taxon.common_name] for taxon in scores.species])
    arrays: dict[str, Any] = {**vars(scores), "files": scores.files.astype(str), "species": names, **more}
    write_arrays(path, SCORES_FORMAT, **arrays)


def read_scores(path: Path | str) -> Scores:
    return scores_in(read_arrays(Path(path), SCORES_FORMAT))


def scores_in(arrays: Mapping[str, np.ndarray]) -> Scores:
    species = tuple(Species(*names) for names in arrays["species"].tolist())
    return Scores(arrays["files"], arrays["start_s"], arrays["end_s"], species, arrays["values"])


def write_curves(folder: Path, curves: Mapping[str, np.ndarray]) -> None:
    write_arrays(
        folder / CONFIDENCE,
        CONFIDENCE_FORMAT,
        recordings=np.array(list(curves), dtype=str),
        lengths=np.array([len(curve) for curve in curves.values()]),
        probabilities=np.concatenate(list(curves.values())).astype(np.float32),
    )


def read_curves(folder: Path) -> dict[str, np.ndarray]:
    """Return each recording's confidence curve by key: its species' probability in the window at each whole second."""
    if not (folder / CONFIDENCE).is_file():
        raise UserError(f"{folder} has no confidence curves yet. Run: fieldmark confidence --model {folder}")
    arrays = read_arrays(folder / CONFIDENCE, CONFIDENCE_FORMAT)
    curves: Sequence[np.ndarray] = np.split(arrays["probabilities"], np.cumsum(arrays["lengths"])[:-1])
    return dict(zip(arrays["recordings"].tolist(), curves, strict=True))


def is_tuned(model: Path, fingerprint: str) -> bool:
    """Check whether the run or export `model` holds tuned settings for the weights with this fingerprint."""
    return (model / TUNED).is_file() and fingerprint.encode() in (model / TUNED).read_bytes()


def set_aside_stale_tuning(model: Path, fingerprint: str) -> None:
    if (model / TUNED).is_file() and not is_tuned(model, fingerprint):
        set_aside(model / TUNED, "was fitted for the earlier weights and no longer applies")


def _add_species(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate tuned settings from version 1, which stored only the code of each species."""
    entries = [
        {**entry, "species": [asdict(from_label(code)) for code in entry.get("thresholds", {})]}
        for entry in content.get("entries", [])
    ]
    return {**content, "entries": entries}


TUNED_FORMAT = Format("tuned settings", [_add_species])


@dataclass(frozen=True)
class Tuning:
    """The tuned settings for one model or blend.

    `weights` maps each model's fingerprint to its blend weight. `thresholds` maps the codes of `species`, those with a
    threshold of their own, to that threshold.
    """

    postprocess: PostProcess
    weights: dict[str, float]
    thresholds: dict[str, float] = field(default_factory=dict)
    report: dict[str, float | str] = field(default_factory=dict)
    species: tuple[Species, ...] = ()

    def thresholds_for(self, species: Sequence[Species]) -> dict[str, float]:
        """Return the thresholds keyed by the codes of `species`, which may differ from the codes used in tuning."""
        by_code = {taxon.code: taxon for taxon in self.species}
        positions = match([by_code.get(code) or from_label(code) for code in self.thresholds], species)
        pairs = zip(positions, self.thresholds.values(), strict=True)
        return {species[index].code: threshold for index, threshold in pairs if index is not None}


def find_tuning(models: Sequence[Path], fingerprints: Sequence[str]) -> Tuning | None:
    """Return the tuned settings for exactly these models, in any order, from the first model that stores them."""
    stored = (tuning for model in models for tuning in _read_tunings(model))
    return next((tuning for tuning in stored if tuning.weights.keys() == set(fingerprints)), None)


def store_tuning(run: Path, tuning: Tuning) -> None:
    others = [entry for entry in _read_tunings(run) if entry.weights.keys() != tuning.weights.keys()]
    write_json(run / TUNED, TUNED_FORMAT, {"entries": [asdict(entry) for entry in (*others, tuning)]})


def _read_tunings(model: Path) -> list[Tuning]:
    path = model / TUNED
    return (
        [build(Tuning, entry) for entry in read_json(path, TUNED_FORMAT).get("entries", [])] if path.is_file() else []
    )
