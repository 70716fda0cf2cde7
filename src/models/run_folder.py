"""A run on disk. It describes itself, so it can be moved and used with no network and no configs.py."""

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
STARTED = ".fieldmark-run"  # marks a folder as ours to clear
WEIGHTS = "weights"
LOG = "train.log"
FOLDS = "folds.csv"
SKIPPED = "skipped.csv"
HISTORY = "history.csv"
OUT_OF_FOLD = "oof_scores.npz"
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
# Of an audiovisual run:
SOUND_BEFORE_VIDEOS = "sound_before_videos"
DETECTOR_FILES = ("config.json", "model.safetensors")  # in WEIGHTS, as transformers writes them
CONTENTS = (
    MANIFEST, WEIGHTS, LOG, FOLDS, SKIPPED, HISTORY, OUT_OF_FOLD, PER_SPECIES, LEARNING_CURVES, CONFIDENCE, TUNED,
    EVALUATION, CHECKPOINTS, SOUND, SOUND_BEFORE_VIDEOS, FUSION, KNOWN_PHOTOS,
)  # fmt: skip
RUN_FORMAT = Format("run")
SCORES_FORMAT = Format("scores")
CONFIDENCE_FORMAT = Format("confidence")
METRICS_FORMAT = Format("metrics")


@dataclass(frozen=True)
class Run(Generic[AnyConfig]):
    """`folds` has the held-out fold of each network, and `paths` the data it trained on, if it did so here."""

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
    birdnet: str = ""  # the name or path of the BirdNET that it started from, whose range model it uses

    @property
    def weight_files(self) -> list[Path]:
        if self.config.kind == "detector":
            return [self.folder / WEIGHTS / name for name in DETECTOR_FILES]
        return [self.weights(fold) for fold in self.folds]

    def weights(self, fold: int | None) -> Path:
        return self.folder / WEIGHTS / ("all.safetensors" if fold is None else f"fold{fold}.safetensors")


def kind_of(folder: Path) -> str | None:
    """Of a finished run; None for anything else."""
    if not (folder / MANIFEST).is_file():
        return None
    return _config_type(folder, read_json(folder / MANIFEST, RUN_FORMAT)).kind


def no_run_in(folder: Path) -> UserError:
    if is_export(folder):
        return UserError(f"{folder} is an export. This needs the run that it came from.")
    if (folder / STARTED).exists():
        return UserError(f"The run in {folder} is not finished. If it is not training, its command resumes it.")
    runs = [str(manifest.parent) for manifest in folder.parent.glob(f"*/{MANIFEST}")]
    return UserError(f"There is no run in {folder} (it has no {MANIFEST}).{did_you_mean(str(folder), runs)}")


def _config_type(folder: Path, manifest: Mapping[str, Any]) -> type[Config]:
    if (found := CONFIGS.get(str(manifest.get("kind")))) is None:
        raise UserError(f"{folder} is a run of the kind {manifest.get('kind')}, which this fieldmark lacks. Upgrade.")
    return found


def open_run(folder: Path | str) -> Run[AudioConfig]:
    return open_run_of(AudioConfig, folder)


def open_run_of(kind: type[AnyConfig], folder: Path | str) -> Run[AnyConfig]:
    """With `Config` as the kind, any run."""
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise no_run_in(folder)
    values = read_json(folder / MANIFEST, RUN_FORMAT)
    found = _config_type(folder, values)
    if not issubclass(found, kind):
        raise UserError(f"{folder} is a run for {PURPOSES[found.kind]}, and this needs one for {PURPOSES[kind.kind]}.")
    try:
        run = build(Run[found], {**values, "folder": folder})  # type: ignore[valid-type]
    except UserError as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {error}") from None
    if lost := [file for file in run.weight_files if not file.is_file()]:
        raise UserError(f"The run in {folder} has lost its weights: {some(lost)}. Copy the whole folder.")
    return run


def check_weights(run: Run[AnyConfig]) -> None:
    """Weights with a changed byte still load, and give other scores."""
    if run.fingerprint in ("", fingerprint(run.weight_files)):
        return
    problem = f"the files in {run.folder / WEIGHTS} do not match the fingerprint in {MANIFEST}"
    if run.config.kind == "detector":  # its fingerprint covers a text file, which an editor or git may have respelt
        log.warning(f"{problem}. Unless you changed them, they are damaged: copy the run again.")
    else:
        raise UserError(f"The run in {run.folder} is damaged: {problem}. Copy it again, or train it again.")


def finish(run: Run[AnyConfig]) -> Run[AnyConfig]:
    run = replace(run, fingerprint=fingerprint(run.weight_files))
    values = asdict(run)
    del values["folder"]
    write_json(run.folder / MANIFEST, RUN_FORMAT, {"kind": run.config.kind, **values})
    return run


def write_scores(path: Path, scores: Scores) -> None:
    names = np.array([[each.code, each.scientific_name, each.common_name] for each in scores.species])
    arrays: dict[str, Any] = {**vars(scores), "files": scores.files.astype(str), "species": names}
    write_arrays(path, SCORES_FORMAT, **arrays)


def read_scores(path: Path | str) -> Scores:
    arrays = read_arrays(Path(path), SCORES_FORMAT)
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
    """For each recording's key, its species' probability in the window that starts at every whole second."""
    if not (folder / CONFIDENCE).is_file():
        raise UserError(f"{folder} has no confidence curves yet. Run: fieldmark confidence --model {folder}")
    arrays = read_arrays(folder / CONFIDENCE, CONFIDENCE_FORMAT)
    curves: Sequence[np.ndarray] = np.split(arrays["probabilities"], np.cumsum(arrays["lengths"])[:-1])
    return dict(zip(arrays["recordings"].tolist(), curves, strict=True))


def is_tuned(model: Path, fingerprint: str) -> bool:
    """Whether the run or export `model` holds settings that were fitted for these weights."""
    return (model / TUNED).is_file() and fingerprint.encode() in (model / TUNED).read_bytes()


def set_aside_stale_tuning(model: Path, fingerprint: str) -> None:
    if (model / TUNED).is_file() and not is_tuned(model, fingerprint):
        set_aside(model / TUNED, "was fitted for the earlier weights and no longer applies")


def _add_species(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew each species by its code alone."""
    entries = [
        {**entry, "species": [asdict(from_label(code)) for code in entry.get("thresholds", {})]}
        for entry in content.get("entries", [])
    ]
    return {**content, "entries": entries}


TUNED_FORMAT = Format("tuned settings", [_add_species])


@dataclass(frozen=True)
class Tuning:
    """`weights` has each model's weight by its fingerprint; `thresholds` has, by code, the `species` with their own."""

    postprocess: PostProcess
    weights: dict[str, float]
    thresholds: dict[str, float] = field(default_factory=dict)
    report: dict[str, float | str] = field(default_factory=dict)
    species: tuple[Species, ...] = ()

    def thresholds_for(self, species: Sequence[Species]) -> dict[str, float]:
        """The thresholds by the codes of `species`, which may be another list's than the one that was tuned on."""
        named = {each.code: each for each in self.species}
        positions = match([named.get(code) or from_label(code) for code in self.thresholds], species)
        pairs = zip(positions, self.thresholds.values(), strict=True)
        return {species[at].code: threshold for at, threshold in pairs if at is not None}


def find_tuning(models: Sequence[Path], fingerprints: Sequence[str]) -> Tuning | None:
    """The entry for just these models, in any order, from the first of them that has one."""
    stored = (tuning for model in models for tuning in _read(model))
    return next((tuning for tuning in stored if tuning.weights.keys() == set(fingerprints)), None)


def store_tuning(run: Path, tuning: Tuning) -> None:
    others = [each for each in _read(run) if each.weights.keys() != tuning.weights.keys()]
    write_json(run / TUNED, TUNED_FORMAT, {"entries": [asdict(each) for each in (*others, tuning)]})


def _read(model: Path) -> list[Tuning]:
    path = model / TUNED
    return (
        [build(Tuning, entry) for entry in read_json(path, TUNED_FORMAT).get("entries", [])] if path.is_file() else []
    )
