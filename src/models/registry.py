"""The kinds of model that `--model` names. torch is imported only to open one that needs it."""

from pathlib import Path

from ..schema import Device
from .adapted import AdaptedModel
from .birdnet import BirdNetFile
from .exports import AudioExport, DetectorExport
from .hub_detector import HubDetector
from .kind import StoredModel, Task
from .predictor import Detector, Predictor
from .run_folder import no_run_in
from .runs import AudioRun, AudiovisualRun, DetectorRun

# The first to recognise a path has it.
KINDS: list[type[StoredModel]] = [
    AdaptedModel,
    BirdNetFile,
    AudioExport,
    DetectorExport,
    AudioRun,
    AudiovisualRun,
    DetectorRun,
    HubDetector,
]


def recognise(model: Path | str) -> StoredModel | None:
    path = Path(model).expanduser()
    return next(filter(None, (kind.recognise(path) for kind in KINDS)), None)


def find_model(model: Path | str) -> StoredModel:
    if found := recognise(model):
        return found
    raise no_run_in(Path(model).expanduser())


def task_of(model: Path | str) -> Task:
    """What no kind recognises counts as an audio model, and opening it then says what is wrong."""
    found = recognise(model)
    return found.task if found else "audio"


def results_folder(model: Path | str) -> Path | None:
    """Where `tune` and `evaluate` store their results for this model, if it has such a folder."""
    found = recognise(model)
    return found.path if found and found.keeps_results else None


def open_model(model: Path | str, device: Device = "auto", *, threads: int = 0) -> Predictor:
    """An audio model. `threads` is how many an ONNX model spends on one call; 0 is every core."""
    return find_model(model).open_audio_model(device, threads)


def open_detector(model: Path | str, device: Device = "auto", size_px: int | None = None) -> Detector:
    return find_model(model).open_detector(device, size_px)
