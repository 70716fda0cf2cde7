"""A run, or any detector of `transformers`, finding boxes in torch."""

import numpy as np
import torch
from PIL import Image

from .boxes import Boxes, from_queries
from .detector_network import DetectorNetwork
from .hardware import Hardware
from .images import as_array
from .schema import DetectorConfig

USUAL_SIZE = {"height": 640, "width": 640}
DUPLICATE_IOU = 0.45


def duplicate_iou(config: DetectorConfig) -> float | None:
    return DUPLICATE_IOU if config.matching == "many" else None


class TorchDetector:
    """`size_px` replaces the publisher's: both sides, or the shorter for one that keeps a picture's shape."""

    def __init__(
        self, name: str, network: DetectorNetwork, hardware: Hardware, size_px: int | None, most_iou: float | None
    ) -> None:
        self.name, self.categories = name, network.categories
        self._network, self._hardware, self._most_iou = network.to(hardware.device), hardware, most_iou
        size = network.preparation.get("size", USUAL_SIZE)
        size = {"shortest_edge": size} if isinstance(size, int) else size
        self._keeps_shape = bool(size.get("shortest_edge"))
        self.size_px = size_px or size.get("shortest_edge") or size.get("height") or USUAL_SIZE["height"]

    def find(self, picture: Image.Image) -> Boxes:
        size = (self.size_px, self.size_px)
        if self._keeps_shape:
            scale = self.size_px / max(min(picture.size), 0.6 * max(picture.size))  # DETR's 800 by at most 1,333
            size = (max(round(picture.width * scale), 32), max(round(picture.height * scale), 32))
        pixels = as_array(picture, size, resample=Image.Resampling.BILINEAR)
        return from_queries(self._ask, pixels, picture.size, self.categories, self._most_iou)

    @torch.no_grad()
    def _ask(self, pictures: np.ndarray) -> list[np.ndarray]:
        with self._hardware.autocast():
            answers = self._network.queries(torch.from_numpy(pictures).to(self._hardware.device))
        return [each.cpu().numpy() for each in answers]
