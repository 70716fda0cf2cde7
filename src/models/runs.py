"""The model kinds for trained runs and pretrained detectors. They import torch only when they are opened."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..common.boxes import Decoding
from ..common.settings import differences, flat_fields
from ..common.species import Species
from ..errors import UserError
from ..schema import HEADS, AudioConfig, AudiovisualConfig, Config, DetectorConfig, Device, Precision
from . import run_folder
from .base import Bundled, Companions, Description, Detector, Predictor, StoredModel, Task
from .birdnet import companions_of_birdnet
from .run_folder import Run, no_run_error, open_run_of

if TYPE_CHECKING:
    from .vision.image_model import ImageModel

DETECTOR_NAMES = re.compile(r"ForObjectDetection|detr|d_fine|yolos")  # in a config's architectures or model type


class _StoredRun(StoredModel):
    noun = "a run"
    keeps_results = True

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        return cls(path) if run_folder.kind_of(path) == cls.task else None

    def describe(self) -> Description:
        run: Run[Any] = open_run_of(Config, self.path)
        network = self.network_name(run.config)
        data = [str(run.paths.data)] if run.paths else []
        return Description(
            title=f"{run.name}, {len(run.folds)} x {network}",
            kind=self.task,
            network=network,
            species=run.species,
            facts={
                "trained on": "; ".join([*run.trained_on, *data, *run.notes]),
                "pretrained": "; ".join(run.pretrained_weights),
                "changed": differences(run.config),
            },
            held_out={name: run.format_metric(name) for name in run.metrics or ()},
            judged_by=run.judged_by,
            settings=flat_fields(run.config),
            licence=run.terms,
            fingerprint=run.fingerprint,
        )

    def network_name(self, config: Any) -> str:
        return config.backbone


class AudioRun(_StoredRun):
    task = "audio"

    def companions(self) -> Companions:
        return companions_of_birdnet(open_run_of(AudioConfig, self.path).birdnet)

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        run = open_run_of(AudioConfig, self.path)
        from ..common.hardware import choose_hardware
        from .run_predictor import RunPredictor

        return RunPredictor.load(run, choose_hardware(device), run.folds)

    def bundled(self) -> Bundled:
        run = open_run_of(AudioConfig, self.path)
        if run.config.head not in HEADS:
            raise UserError(f"{self.path} has a custom head, which needs your configs.py. Bundle its export.")
        run_folder.check_weights(run)
        return bundled_folder(self.path, [self.path / run_folder.MANIFEST, *run.weight_files])


class AudiovisualRun(_StoredRun):
    task = "audiovisual"

    def network_name(self, config: AudiovisualConfig) -> str:
        return config.sight.backbone + (f" and {config.sound.backbone}" if config.sound else "")

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        if not (self.path / run_folder.SOUND).is_dir():
            raise self.wrong_task_error("audio")
        return AudioRun(self.path / run_folder.SOUND).open_audio_model(device, threads)

    def open_image_model(self, device: Device) -> "ImageModel":
        run = open_run_of(AudiovisualConfig, self.path)
        from ..common.hardware import choose_hardware
        from .vision.image_predictor import ImagePredictor

        return ImagePredictor(run, choose_hardware(device))


class DetectorRun(_StoredRun):
    task = "detector"

    def network_name(self, config: DetectorConfig) -> str:
        return config.weights or f"RT-DETR on {config.backbone}"

    def open_detector(self, device: Device, size_px: int | None, precision: Precision) -> Detector:
        run = open_run_of(DetectorConfig, self.path)
        from .vision.detector import decoding_of, open_torch_detector

        return open_torch_detector(self.path, run.name, device, size_px, precision, decoding_of(run.config))


def bundled_folder(folder: Path, files: list[Path], requirements: tuple[str, ...] = ()) -> Bundled:
    """Return the bundle entry for a fieldmark model folder: `files`, plus its tuned settings if it has any."""
    present = [file for file in (*files, folder / run_folder.TUNED) if file.is_file()]
    return Bundled(
        name=folder.resolve().name,
        files={file.relative_to(folder): file for file in present},
        requirements=requirements,
    )


class HubDetector(StoredModel):
    """A pretrained `transformers` detector, given as a local folder or as a name on the model hub."""

    task = "detector"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        """Recognise a detector folder or a hub name. `owner/name` is a mistyped path if the folder `owner` exists."""
        if path.exists():
            config = _read_config(path)
            is_detector = bool(DETECTOR_NAMES.search(f"{config.get('architectures')} {config.get('model_type')}"))
        else:
            is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix())
            is_detector = bool(is_name) and path.parts[0] != "output" and not path.parent.exists()
        return cls(path) if is_detector else None

    def describe(self) -> Description:
        if not self.path.exists():
            raise no_run_error(self.path)
        config = _read_config(self.path)
        network = str(config.get("model_type"))
        categories = tuple(Species(str(name)) for name in config.get("id2label", {}).values())
        return Description(title=f"{self.path.name}, {network}", kind=self.task, network=network, species=categories)

    def open_detector(self, device: Device, size_px: int | None, precision: Precision) -> Detector:
        from .vision.detector import open_torch_detector

        return open_torch_detector(self.path, self.path.as_posix(), device, size_px, precision, Decoding())

    def wrong_task_error(self, task: Task) -> UserError:
        return super().wrong_task_error(task) if self.path.exists() else no_run_error(self.path)


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
