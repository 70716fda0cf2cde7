"""Load and run exported audio models, audiovisual models and detectors. They use ONNX Runtime, not torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..common.boxes import Boxes, Decoding, boxes_from_queries, fitted_size
from ..common.logging import log
from ..common.storage import read_arrays
from ..errors import UserError
from ..media.numpy_spectrogram import NumpySpectrogram
from ..schema import Device, Precision
from . import export_folder
from .base import Bundled, Companions, Description, Detector, Prediction, Predictor, StoredModel, format_metrics
from .birdnet import BatchSplitter, companions_of_birdnet
from .export_folder import FILTERS, FILTERS_FORMAT, Export, is_export, open_export, open_intact_export
from .runs import bundled_folder

if TYPE_CHECKING:
    from PIL import Image

    from .vision.image_model import ImageModel

BATCH_SIZE = 2  # larger batches do not fit in the CPU cache


class ExportPredictor(Predictor):
    def __init__(self, export: Export, threads: int = 0) -> None:
        self.path = export.folder
        self.name = export.name
        self.species = export.species
        self.rate_hz = export.front_end.rate_hz
        self.window_s = export.front_end.window_s
        self.fingerprint = export.fingerprint
        self.licence = export.terms
        self.postprocess = export.postprocess
        self.networks = export.networks
        self.rows = export.rows
        self._predict = (_BirdNetNetworks if export.birdnet else _MelNetworks)(export, threads)
        log.info(f"{export.name}: {export.networks} x {export.number_type} ONNX on the CPU")

    def predict(self, waveforms: np.ndarray) -> Prediction:
        return self._predict(waveforms, self.networks)


class _MelNetworks:
    """Networks that take a spectrogram, which is computed once for all of them."""

    def __init__(self, export: Export, threads: int) -> None:
        filters = read_arrays(export.folder / FILTERS, FILTERS_FORMAT)["filters"]
        self._front_end = NumpySpectrogram(export.front_end, filters)
        self._sessions = [_open_session(file, threads) for file in export.network_files]

    def __call__(self, waveforms: np.ndarray, networks: int) -> Prediction:
        batches = []
        for start in range(0, len(waveforms), BATCH_SIZE):
            feed = {"pictures": self._front_end(waveforms[start : start + BATCH_SIZE])}
            by_output = zip(*(session.run(None, feed) for session in self._sessions[:networks]), strict=True)
            probabilities, embeddings, *rows = by_output
            batches.append([np.mean(probabilities, axis=0), embeddings[0], *(np.mean(part, axis=0) for part in rows)])
        scores, features, *row_scores = map(np.concatenate, zip(*batches, strict=True))
        return Prediction(scores, features, rows=row_scores[0] if row_scores else None)


class _BirdNetNetworks:
    """Networks fine-tuned from BirdNET. They take waveforms, and run in the same way as BirdNET itself."""

    def __init__(self, export: Export, threads: int) -> None:
        from .fast_birdnet import BirdNetNetwork
        from .onnx_session import UnusableNetwork

        try:
            self._networks = [BirdNetNetwork(folder) for folder in export.network_folders]
        except UnusableNetwork as error:
            raise UserError(f"{export.folder} is damaged ({error}). Export the run again.") from None
        self._batches = BatchSplitter(threads)

    def __call__(self, waveforms: np.ndarray, networks: int) -> Prediction:
        predictions = [self._batches.predict(network, waveforms) for network in self._networks[:networks]]
        return Prediction(np.mean([one.probabilities for one in predictions], axis=0), predictions[0].embeddings)


class ExportDetector:
    batch_size = 1

    def __init__(self, export: Export, threads: int = 0) -> None:
        self.name = export.name
        self.size_px = export.picture_px
        self._keeps_shape = export.keeps_shape
        self._decoding = Decoding(export.duplicate_iou, export.flip_tta)
        self.categories = tuple(category.code for category in export.species)
        self._session = _open_session(export.network_files[0], threads)

    def find(self, image: "Image.Image") -> Boxes:
        """Detect the objects in one image and return their boxes."""
        from PIL import Image  # imported here so that a scan does not load it

        from ..media.images import as_array

        size = fitted_size(image.size, self.size_px, keeps_shape=self._keeps_shape)
        pixels = as_array(image, size, resample=Image.Resampling.BILINEAR)
        return boxes_from_queries(self._run_network, pixels[None], [image.size], self.categories, self._decoding)[0]

    def find_in_batch(self, images: Sequence["Image.Image"]) -> list[Boxes]:
        return [self.find(image) for image in images]

    def _run_network(self, images: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {"pictures": images.astype(np.float32)})


class _StoredExport(StoredModel):
    noun = "an export"
    keeps_results = True

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        return cls(path) if is_export(path) and open_export(path).kind == cls.task else None

    def describe(self) -> Description:
        export = open_export(self.path)
        return Description(
            title=f"{export.name}, exported as {export.networks} x {export.number_type} ONNX",
            kind=f"{self.task} export",
            network=export.number_type,
            species=export.species,
            facts={"against run": format_metrics(export.check)},
            licence=export.terms,
            fingerprint=export.fingerprint,
        )

    def _open(self, device: Device) -> Export:
        """Open and verify the export, and warn if a GPU was requested, because exports run on the CPU."""
        if device not in ("auto", "cpu"):
            log.warning(
                f"{self.path} is an export, which runs on the CPU. For {device}, give the run that it came from."
            )
        return open_intact_export(self.path)


class AudioExport(_StoredExport):
    task = "audio"

    def companions(self) -> Companions:
        return companions_of_birdnet(open_export(self.path).birdnet)

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        return ExportPredictor(self._open(device), threads)

    def bundled(self) -> Bundled:
        files = [self.path / export_folder.MANIFEST, *open_intact_export(self.path).files]
        return bundled_folder(self.path, files, ("onnxruntime>=1.22",))


class AudiovisualExport(_StoredExport):
    task = "audiovisual"

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        if not (self.path / export_folder.SOUND).is_dir():
            raise self.wrong_task_error("audio")
        return AudioExport(self.path / export_folder.SOUND).open_audio_model(device, threads)

    def open_image_model(self, device: Device) -> "ImageModel":
        from .vision.image_model import ExportImageModel

        return ExportImageModel(self._open(device))


class DetectorExport(_StoredExport):
    task = "detector"

    def open_detector(self, device: Device, size_px: int | None, precision: Precision) -> Detector:
        export = self._open(device)
        if size_px not in (None, export.picture_px):
            raise UserError(f"{self.path} only takes images of {export.picture_px} pixels. Leave --size out.")
        if precision != "auto":
            log.warning(f"{self.path} is an export in {export.number_type}, which --precision does not change")
        log.info(f"{export.name}: {export.number_type} ONNX on the CPU, {export.picture_px} pixels")
        return ExportDetector(export)


def _open_session(path: Path, threads: int) -> Any:
    from .onnx_session import open_session  # imported late: Kaggle lacks ONNX Runtime unless an export is bundled

    return open_session(path, threads)
