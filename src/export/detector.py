"""Export a trained or pretrained detector: calibrate int8 on photos, and compare the export with the original."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn

from ..common.boxes import Boxes, Decoding, areas, fitted_size, intersection_areas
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

CALIBRATION_PHOTOS = 48
CHECKED_PHOTOS = 16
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
    """Write a detector to `folder` as ONNX, and check it. `source` is a run, or a pretrained one's name or folder."""
    run = source if isinstance(source, Run) else None
    path = source.folder if isinstance(source, Run) else source
    decoding = decoding_of(run.config) if run else Decoding()
    original = open_torch_detector(path, run.name if run else path.name, "cpu", size_px, "fp32", decoding)
    network = original.network
    is_transformer = network.has_transformer_backbone
    if data is None and run and run.paths and run.paths.data.exists():
        data = run.paths.data
    if data is None and int8 and not is_transformer:
        photos = "the run's training photos, which have moved" if run else "photos like those it will be used on"
        raise UserError(f"int8 is calibrated on {photos}. Give --data DIR, or add --float.")
    images = _sample_photos(data, original.size_px)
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
    # Calibration stacks the activations of all images, so they must have the same shape.
    size = fitted_size(images[0].size, original.size_px, keeps_shape=original.keeps_shape)
    batches = [as_array(image, size)[None].astype(np.float32) for image in images[-CALIBRATION_PHOTOS:]]
    (file,) = export.network_files
    write_onnx(_Queries(network), batches[0], ("scores", "boxes"), file, any_batch=False, any_shape=export.keeps_shape)
    # The backbone is most of the work, and box coordinates are sensitive to quantisation.
    if int8 and is_transformer:
        quantise_transformer(file, lambda name: "/backbone/" in name)
    elif int8:
        quantise(file, batches, lambda name: "/backbone/" in name)
    exported = ExportDetector(export)
    changes = [_top_box_difference(original.find(image), exported.find(image)) for image in images[:CHECKED_PHOTOS]]
    check = {"mean_difference": float(np.mean(changes)), "largest_difference": float(np.max(changes))}
    log.info(
        f"Against the {'run' if run else 'original'}, on {plural(len(changes), 'image')}: the score of the top box "
        f"differs by {check['mean_difference']:.4f} on average and {check['largest_difference']:.4f} at worst"
    )
    return export_folder.finish(replace(export, check=check))


def _top_box_difference(expected: Boxes, actual: Boxes) -> float:
    """Return how much the score of the original's top box changes in the export. A missing box counts as score 0."""
    if not len(expected):
        return float(actual.scores.max(initial=0))
    shared = intersection_areas(actual.corners, expected.corners[0])
    same = shared >= MIN_IOU * (areas(actual.corners) + areas(expected.corners[0]) - shared)
    return float(abs(expected.scores[0] - actual.scores[same].max(initial=0)))


def _sample_photos(data: Path | None, size_px: int) -> list[Image.Image]:
    """Read a sample of photos from a COCO training set or any folder. If `data` is None, return one image of noise."""
    if data is None:
        log.info("The export is checked on generated noise, as there are no photos. Give --data DIR to use photos.")
        return [Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))]
    wanted = CALIBRATION_PHOTOS + CHECKED_PHOTOS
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
