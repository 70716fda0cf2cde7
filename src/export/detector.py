"""Export a detector run: calibrate on its training photos, and measure the result against it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn

from ..common.boxes import Boxes, areas, shared_areas
from ..common.hardware import Hardware
from ..common.logging import log
from ..errors import UserError, plural
from ..formats import coco
from ..formats.coco import training_sets
from ..media.images import as_array, read_photo
from ..models import export_folder
from ..models.detector_network import DetectorNetwork, load_detector
from ..models.export_folder import Export
from ..models.exports import ExportDetector
from ..models.run_folder import Run
from ..models.torch_detector import TorchDetector, decoding_of
from ..schema import DetectorConfig
from .to_onnx import quantise, write_onnx

CALIBRATED = 48
CHECKED = 16
MIN_IOU = 0.7


class _Queries(nn.Module):
    def __init__(self, network: DetectorNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.queries(images)


def export_detector(run: Run[DetectorConfig], folder: Path, data: Path | None, *, int8: bool) -> Export:
    size_px = run.config.size_px
    decoding = decoding_of(run.config)
    images = _images(run, data, needed=int8)
    network = load_detector(run.folder, "Copy the whole run.").eval()
    export = Export(
        folder=folder,
        kind="detector",
        name=run.name,
        species=run.species,
        networks=1,
        int8=int8,
        exported_from=run.fingerprint,
        picture_px=size_px,
        duplicate_iou=decoding.duplicate_iou,
        flip_tta=decoding.flip_tta,
    )
    batches = [as_array(each, (size_px, size_px))[None].astype(np.float32) for each in images[-CALIBRATED:]]
    write_onnx(_Queries(network), batches[0], ("scores", "boxes"), export.network_files[0], any_batch=False)
    if int8:
        # The backbone is most of the work, and attention and box coordinates bear rounding badly.
        quantise(export.network_files[0], batches, lambda name: "/backbone/" in name)
    original = TorchDetector(run.name, network, Hardware("cpu", "fp32"), size_px, decoding)
    fast = ExportDetector(export)
    changes = [_change(original.find(each), fast.find(each)) for each in images[:CHECKED]]
    check = {"mean_difference": float(np.mean(changes)), "largest_difference": float(np.max(changes))}
    log.info(
        f"Against the run, on {plural(len(changes), 'image')}: the score of the surest box differs by "
        f"{check['mean_difference']:.4f} on average and {check['largest_difference']:.4f} at worst"
    )
    return export_folder.finish(replace(export, check=check))


def _change(expected: Boxes, found: Boxes) -> float:
    """A box that the export does not have at all counts with its whole score."""
    if not len(expected):
        return float(found.scores.max(initial=0))
    shared = shared_areas(found.corners, expected.corners[0])
    same = shared >= MIN_IOU * (areas(found.corners) + areas(expected.corners[0]) - shared)
    return float(abs(expected.scores[0] - found.scores[same].max(initial=0)))


def _images(run: Run[DetectorConfig], data: Path | None, *, needed: bool) -> list[Image.Image]:
    data = data or (run.paths.data if run.paths and run.paths.data.exists() else None)
    if data is None:
        if needed:
            raise UserError(
                "int8 is calibrated on the run's training photos, which have moved. Give --data DIR, or add --float."
            )
        log.info("The training photos have moved, so the export is checked on generated noise")
        return [Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))]
    photos = coco.read_sets(training_sets(data), limit=CALIBRATED + CHECKED).photos
    return [read_photo(photo.path, run.config.size_px) for photo in photos]
