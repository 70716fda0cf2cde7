"""Export a detector, trained here or pretrained: calibrate on photos, and measure the result against it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn

from ..common.boxes import Boxes, Decoding, areas, fitted_size, shared_areas
from ..common.file_search import name_files
from ..common.logging import log
from ..common.species import Species
from ..errors import UserError, plural
from ..formats import coco
from ..formats.coco import training_sets
from ..media.images import PHOTO_SUFFIXES, UnreadableImage, as_array, read_photo
from ..models import export_folder
from ..models.export_folder import Export
from ..models.exports import ExportDetector
from ..models.run_folder import Run
from ..models.vision.detector import DetectorNetwork, decoding_of, open_torch_detector
from ..schema import DetectorConfig
from .to_onnx import quantise, quantise_transformer, write_onnx

CALIBRATED = 48
CHECKED = 16
MIN_IOU = 0.7


class _Queries(nn.Module):
    def __init__(self, network: DetectorNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.queries(images)


def export_detector(
    source: Run[DetectorConfig] | Path, folder: Path, data: Path | None, *, int8: bool, size_px: int | None = None
) -> Export:
    """`source` is a run, or a pretrained detector's name or folder."""
    run = source if isinstance(source, Run) else None
    path = source.folder if isinstance(source, Run) else source
    decoding = decoding_of(run.config) if run else Decoding()
    original = open_torch_detector(path, run.name if run else path.name, "cpu", size_px, "fp32", decoding)
    network = original.network
    is_transformer = network.has_transformer_backbone
    if data is None and run and run.paths and run.paths.data.exists():
        data = run.paths.data
    if data is None and int8 and not is_transformer:
        photos = "the run's training photos, which have moved" if run else "photos like those that it will get"
        raise UserError(f"int8 is calibrated on {photos}. Give --data DIR, or add --float.")
    images = _images(data, original.size_px)
    export = Export(
        folder=folder,
        kind="detector",
        name=original.name,
        species=tuple(map(Species, network.categories)),
        networks=1,
        int8=int8,
        exported_from=run.fingerprint if run else path.name,
        picture_px=original.size_px,
        keeps_shape=original.keeps_shape,
        duplicate_iou=decoding.duplicate_iou,
        flip_tta=decoding.flip_tta,
    )
    # Calibration joins what the layers give, so its images have one shape.
    size = fitted_size(images[0].size, original.size_px, keeps_shape=original.keeps_shape)
    batches = [as_array(each, size)[None].astype(np.float32) for each in images[-CALIBRATED:]]
    (file,) = export.network_files
    write_onnx(_Queries(network), batches[0], ("scores", "boxes"), file, any_batch=False, any_shape=export.keeps_shape)
    # The backbone is most of the work, and box coordinates bear rounding badly.
    if int8 and is_transformer:
        quantise_transformer(file, lambda name: "/backbone/" in name)
    elif int8:
        quantise(file, batches, lambda name: "/backbone/" in name)
    fast = ExportDetector(export)
    changes = [_change(original.find(each), fast.find(each)) for each in images[:CHECKED]]
    check = {"mean_difference": float(np.mean(changes)), "largest_difference": float(np.max(changes))}
    log.info(
        f"Against the {'run' if run else 'original'}, on {plural(len(changes), 'image')}: the score of the surest box "
        f"differs by {check['mean_difference']:.4f} on average and {check['largest_difference']:.4f} at worst"
    )
    return export_folder.finish(replace(export, check=check))


def _change(expected: Boxes, found: Boxes) -> float:
    """A box that the export does not have at all counts with its whole score."""
    if not len(expected):
        return float(found.scores.max(initial=0))
    shared = shared_areas(found.corners, expected.corners[0])
    same = shared >= MIN_IOU * (areas(found.corners) + areas(expected.corners[0]) - shared)
    return float(abs(expected.scores[0] - found.scores[same].max(initial=0)))


def _images(data: Path | None, size_px: int) -> list[Image.Image]:
    """From a COCO set to train on, or else from any folder of photos."""
    if data is None:
        log.info("There are no photos to check the export on, so it is checked on generated noise. --data gives some.")
        return [Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))]
    wanted = CALIBRATED + CHECKED
    if coco.find_sets(data, "train"):
        return [read_photo(photo.path, size_px) for photo in coco.read_sets(training_sets(data), limit=wanted).photos]
    files = list(name_files([data], PHOTO_SUFFIXES, "photos")[1].values())
    images = []
    for file in files[:: 1 + len(files) // (wanted + 1)]:
        try:
            images.append(read_photo(file, size_px))
        except UnreadableImage as error:
            log.warning(f"skipped: {file.name}: {error}")
    if not images:
        raise UserError(f"None of the photos in {data} can be read.")
    return images
