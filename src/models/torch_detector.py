"""A run, or any detector of `transformers`, finding boxes in torch."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..common.boxes import Boxes, Decoding, boxes_from_queries, fitted_size
from ..common.hardware import Hardware, choose_hardware
from ..common.logging import log
from ..errors import UserError
from ..media.images import as_array
from ..schema import DetectorConfig, Device, Precision
from .detector_network import DetectorNetwork, load_detector
from .predictor import DEFAULT_DETECTOR

USUAL_SIZE = {"height": 640, "width": 640}
DUPLICATE_IOU = 0.45
GPU_BATCH_PIXELS = 8 * 800**2  # the square of the side, times the batch size
MAX_BATCH_SIZE = 16


def decoding_of(config: DetectorConfig) -> Decoding:
    return Decoding(DUPLICATE_IOU, config.flip_tta) if config.matching == "many" else Decoding()


def batch_size_for(hardware: Hardware, size_px: int) -> int:
    return 1 if hardware.device == "cpu" else min(max(GPU_BATCH_PIXELS // size_px**2, 1), MAX_BATCH_SIZE)


class TorchDetector:
    """`size_px` replaces the publisher's: both sides, or the shorter for one that keeps an image's shape."""

    def __init__(
        self, name: str, network: DetectorNetwork, hardware: Hardware, size_px: int | None, decoding: Decoding
    ) -> None:
        self.name = name
        self.categories = network.categories
        self.network = network.to(hardware.device)
        self._hardware = hardware
        self._decoding = decoding
        size = network.preparation.get("size", USUAL_SIZE)
        size = {"shortest_edge": size} if isinstance(size, int) else size
        self.keeps_shape = bool(size.get("shortest_edge"))
        self.size_px = size_px or size.get("shortest_edge") or size.get("height") or USUAL_SIZE["height"]
        self.batch_size = batch_size_for(hardware, self.size_px)

    def find(self, image: Image.Image) -> Boxes:
        return self.find_each([image])[0]

    def find_each(self, images: Sequence[Image.Image]) -> list[Boxes]:
        """Images of one shape go through together. Padding them to a common one would change their boxes."""
        by_size = defaultdict(list)
        for at, image in enumerate(images):
            by_size[fitted_size(image.size, self.size_px, keeps_shape=self.keeps_shape)].append(at)
        found: dict[int, Boxes] = {}
        for size, places in by_size.items():
            pixels = np.stack([as_array(images[at], size, resample=Image.Resampling.BILINEAR) for at in places])
            sizes = [images[at].size for at in places]
            boxes = boxes_from_queries(self._ask, pixels, sizes, self.categories, self._decoding)
            found.update(zip(places, boxes, strict=True))
        return [found[at] for at in range(len(images))]

    @torch.no_grad()
    def _ask(self, images: np.ndarray) -> list[np.ndarray]:
        with self._hardware.exclusive(), self._hardware.autocast():
            answers = self.network.queries(torch.from_numpy(images).to(self._hardware.device))
            return [each.cpu().numpy() for each in answers]


def open_torch_detector(
    source: Path, name: str, device: Device, size_px: int | None, precision: Precision, decoding: Decoding
) -> TorchDetector:
    network = load_detector(source, f"--model takes a run, an export, a folder, or a name such as {DEFAULT_DETECTOR}.")
    architecture = network.detector.config.model_type
    hardware = choose_hardware(device, precision)
    if size_px and architecture.startswith("rt_detr") and size_px % 32:
        raise UserError(f"An RT-DETR needs a --size that is a multiple of 32, not {size_px}.")
    detector = TorchDetector(name, network.eval(), hardware, size_px, decoding)
    log.info(f"{name}: {architecture} on {hardware}, {detector.size_px} pixels")
    return detector
