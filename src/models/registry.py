"""The kinds of model that `--model` names. torch is imported only to open one that needs it."""

from pathlib import Path

from ..errors import UserError, did_you_mean
from ..schema import Device, Precision
from .adapted import AdaptedModel
from .birdnet import BirdNetFile
from .exports import AudioExport, AudiovisualExport, DetectorExport
from .hub_detector import HubDetector
from .kind import Companions, StoredModel, Task
from .named import NamedModel
from .onnx_models import OnnxFile
from .predictor import Detector, Predictor
from .published import DEFAULT_MODEL as DEFAULT_MODEL
from .published import PUBLISHED
from .run_folder import no_run_in
from .runs import AudioRun, AudiovisualRun, DetectorRun

# The first to recognise a path has it.
KINDS: list[type[StoredModel]] = [
    AdaptedModel,
    BirdNetFile,
    AudioExport,
    AudiovisualExport,
    DetectorExport,
    AudioRun,
    AudiovisualRun,
    DetectorRun,
    HubDetector,
    OnnxFile,
    NamedModel,
]


def recognise(model: Path | str) -> StoredModel | None:
    path = Path(model).expanduser()
    return next(filter(None, (kind.recognise(path) for kind in KINDS)), None)


def find_model(model: Path | str) -> StoredModel:
    if found := recognise(model):
        return found
    path = Path(model).expanduser()
    name = str(path).casefold()
    if name in PUBLISHED:
        raise UserError(
            f"{path.absolute()} is not a model, and a path wins over a model's name. "
            "Rename it, or work in another folder."
        )
    if not path.exists() and len(path.parts) == 1 and (suggestion := did_you_mean(name, PUBLISHED)):
        raise UserError(f"There is no model or file '{path}'.{suggestion} `fieldmark models` lists the names.")
    raise no_run_in(path)


def companions_of(source: str) -> Companions:
    """There are none for an empty `source`, or for a model that has since been moved or damaged."""
    if not source:
        return Companions()
    try:
        return (AdaptedModel.with_base_at(Path(source)) or find_model(source)).companions()
    except UserError:
        return Companions()


def task_of(model: Path | str) -> Task:
    """What no kind recognises counts as an audio model, and opening it then says what is wrong."""
    found = recognise(model)
    return found.task if found else "audio"


def results_folder(model: Path | str) -> Path | None:
    """Where `tune` and `evaluate` store their results for this model, if it has such a folder."""
    found = recognise(model)
    return found.path if found and found.keeps_results else None


def open_model(model: Path | str, device: Device = "auto", *, threads: int = 0) -> Predictor:
    """An audio model. `threads` is how many a model that is no run spends on one call; 0 is every core."""
    return find_model(model).open_audio_model(device, threads)


def open_detector(
    model: Path | str, device: Device = "auto", size_px: int | None = None, precision: Precision = "auto"
) -> Detector:
    return find_model(model).open_detector(device, size_px, precision)
