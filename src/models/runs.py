"""Runs as kinds of model. Their networks, and torch, are imported when they are opened."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..common.settings import differences
from ..errors import UserError
from ..schema import HEADS, AudioConfig, AudiovisualConfig, Config, DetectorConfig, Device, Precision
from . import run_folder
from .birdnet import companions_of_birdnet
from .kind import Bundled, Companions, Description, StoredModel
from .predictor import Detector, Predictor
from .run_folder import Run, open_run_of

if TYPE_CHECKING:
    from .image_model import ImageModel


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
            held_out=run.metrics or {},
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
            raise UserError(f"{self.path} has a head of its own, which needs your configs.py. Bundle its export.")
        run_folder.check_weights(run)
        return bundled_folder(self.path, [self.path / run_folder.MANIFEST, *run.weight_files])


class AudiovisualRun(_StoredRun):
    task = "audiovisual"

    def network_name(self, config: AudiovisualConfig) -> str:
        return config.sight.backbone + (f" and {config.sound.backbone}" if config.sound else "")

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        if not (self.path / run_folder.SOUND).is_dir():
            raise self.not_for("audio")
        return AudioRun(self.path / run_folder.SOUND).open_audio_model(device, threads)

    def open_image_model(self, device: Device) -> "ImageModel":
        run = open_run_of(AudiovisualConfig, self.path)
        from ..common.hardware import choose_hardware
        from .image_predictor import ImagePredictor

        return ImagePredictor(run, choose_hardware(device))


class DetectorRun(_StoredRun):
    task = "detector"

    def network_name(self, config: DetectorConfig) -> str:
        return config.weights or f"RT-DETR on {config.backbone}"

    def open_detector(self, device: Device, size_px: int | None, precision: Precision) -> Detector:
        run = open_run_of(DetectorConfig, self.path)
        from .torch_detector import decoding_of, open_torch_detector

        return open_torch_detector(self.path, run.name, device, size_px, precision, decoding_of(run.config))


def bundled_folder(folder: Path, files: list[Path], requirements: tuple[str, ...] = ()) -> Bundled:
    """A folder of ours: `files`, and its tuned settings if it has any."""
    present = [file for file in (*files, folder / run_folder.TUNED) if file.is_file()]
    return Bundled(
        name=folder.resolve().name,
        files={file.relative_to(folder): file for file in present},
        requirements=requirements,
    )
