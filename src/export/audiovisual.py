"""Export a run for photos and videos: its image model, its fusion and any audio model."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import softmax
from torch import Tensor, nn

from ..common.hardware import Hardware
from ..common.logging import log
from ..errors import UserError, plural
from ..formats import media_sets
from ..identify.fusion import read_fusion
from ..media.images import UnreadableImage, as_array, read_photo
from ..media.video import MIN_PHOTO_PX
from ..models import export_folder
from ..models.export_folder import FUSION, KNOWN_PHOTOS, SOUND, Export
from ..models.run_folder import Run, open_run
from ..models.vision.image_model import ATTENDED, CLASSIFIED, ExportImageModel, ImageModel
from ..models.vision.image_predictor import ImageNetwork, ImagePredictor
from ..schema import AudiovisualConfig
from .audio import export_audio
from .to_onnx import write_onnx

CHECKED_PHOTOS = 16


class _Outputs(nn.Module):
    """The image network as one graph for both passes of the zoom, so that its weights are stored and loaded once."""

    def __init__(self, network: ImageNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        features, *attended = network.attend(images) if network.settings.zoom else (network.embed(images),)
        return network.head(features), features, *attended


def export_audiovisual(run: Run[AudiovisualConfig], folder: Path, data: Path | None) -> Export:
    """Write a run's image model, fusion and any audio model to `folder`, and check the scores against the run's."""
    sight = run.config.sight
    read_fusion(run.folder, run.config.fusion)  # fail early if the file is missing or damaged
    images = _images_to_check(run, data)
    original = ImagePredictor(run, Hardware("cpu", "fp32"))
    export = Export(
        folder=folder,
        kind="audiovisual",
        name=run.name,
        species=run.species,
        networks=1,
        int8=False,
        exported_from=run.fingerprint,
        image=original.settings,
        terms=run.terms,
    )
    for name in (FUSION, KNOWN_PHOTOS) if original.known_photos else (FUSION,):
        shutil.copyfile(run.folder / name, folder / name)
    example = np.stack([as_array(images[0], (sight.size_px, sight.size_px))] * 2).astype(np.float32)
    outputs = CLASSIFIED + ATTENDED if sight.zoom else CLASSIFIED
    write_onnx(_Outputs(original.network), example, outputs, export.network_files[0], any_batch=True)
    changes = np.abs(_probabilities(original, images) - _probabilities(ExportImageModel(export), images)).max(axis=1)
    check = {"mean_difference": float(changes.mean()), "largest_difference": float(changes.max())}
    log.info(
        f"Against the run, on {plural(len(changes), 'image')}: an image's largest score difference is "
        f"{check['mean_difference']:.4f} on average and {check['largest_difference']:.4f} at worst"
    )
    if run.config.sound:
        export_audio(open_run(run.folder / SOUND), folder / SOUND, None, int8=False)
    return export_folder.finish(replace(export, check=check))


def _probabilities(model: ImageModel, images: list[Image.Image]) -> np.ndarray:
    return softmax([model.predict([image], [False])[0].logits for image in images], axis=1)


def _images_to_check(run: Run[AudiovisualConfig], data: Path | None) -> list[Image.Image]:
    """Return a sample of the training photos, or an image of random noise if their folder is gone."""
    data = data or (run.paths.data if run.paths and run.paths.data.is_dir() else None)
    if data is None:
        log.info("The training photos have moved, so the export is checked on generated noise")
        return [Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))]
    photos = media_sets.training_photos(data, run.config.photos)
    images = []
    for photo in photos[:: len(photos) // CHECKED_PHOTOS + 1]:
        with suppress(UnreadableImage):  # training has already reported these files
            images.append(read_photo(photo.path, MIN_PHOTO_PX))
    if not images:
        raise UserError(f"{data} has no readable photo to check the export on. Give --data DIR.")
    return images
