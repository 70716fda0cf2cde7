"""A run, or any detector of `transformers`, finding boxes in torch."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..common.boxes import Boxes, boxes_from_queries
from ..common.hardware import Hardware, choose_hardware
from ..common.logging import log
from ..errors import UserError
from ..media.images import as_array
from ..schema import DetectorConfig, Device
from .detector_network import DetectorNetwork, load_detector
from .predictor import DEFAULT_DETECTOR

USUAL_SIZE = {"height": 640, "width": 640}
DUPLICATE_IOU = 0.45


def duplicate_iou(config: DetectorConfig) -> float | None:
    return DUPLICATE_IOU if config.matching == "many" else None


class TorchDetector:
    """`size_px` replaces the publisher's: both sides, or the shorter for one that keeps an image's shape."""

    def __init__(
        self, name: str, network: DetectorNetwork, hardware: Hardware, size_px: int | None, max_iou: float | None
    ) -> None:
        self.name = name
        self.categories = network.categories
        self._network = network.to(hardware.device)
        self._hardware = hardware
        self._max_iou = max_iou
        size = network.preparation.get("size", USUAL_SIZE)
        size = {"shortest_edge": size} if isinstance(size, int) else size
        self._keeps_shape = bool(size.get("shortest_edge"))
        self.size_px = size_px or size.get("shortest_edge") or size.get("height") or USUAL_SIZE["height"]

    def find(self, image: Image.Image) -> Boxes:
        size = (self.size_px, self.size_px)
        if self._keeps_shape:
            scale = self.size_px / max(min(image.size), 0.6 * max(image.size))  # DETR's 800 by at most 1,333
            size = (max(round(image.width * scale), 32), max(round(image.height * scale), 32))
        pixels = as_array(image, size, resample=Image.Resampling.BILINEAR)
        return boxes_from_queries(self._ask, pixels, image.size, self.categories, self._max_iou)

    @torch.no_grad()
    def _ask(self, images: np.ndarray) -> list[np.ndarray]:
        with self._hardware.exclusive(), self._hardware.autocast():
            answers = self._network.queries(torch.from_numpy(images).to(self._hardware.device))
            return [each.cpu().numpy() for each in answers]


def open_torch_detector(
    source: Path, name: str, device: Device, size_px: int | None, max_iou: float | None
) -> TorchDetector:
    network = load_detector(source, f"--model takes a run, an export, a folder, or a name such as {DEFAULT_DETECTOR}.")
    architecture = network.detector.config.model_type
    hardware = choose_hardware(device)
    if size_px and architecture.startswith("rt_detr") and size_px % 32:
        raise UserError(f"An RT-DETR needs a --size that is a multiple of 32, not {size_px}.")
    detector = TorchDetector(name, network.eval(), hardware, size_px, max_iou)
    log.info(f"{name}: {architecture} on {hardware}, {detector.size_px} pixels")
    return detector
