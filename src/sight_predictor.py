"""The sight network of a run, for photos and the frames of videos."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from .boxes import Box
from .hardware import Hardware
from .images import read_photo
from .journal import log
from .run_folder import Run
from .schema import AudiovisualConfig
from .sight_network import SightNetwork
from .video import Frames, evenly, is_video
from .weight_files import load_into, read_weights

LEAST_PHOTO_PX = 1400  # leaves a full-size crop of a bird that fills a sixth of the photo
SECONDS_PER_FRAME, MOST_TIMES_THE_FRAMES = 5, 16


def stills(path: Path, frames: int) -> Iterable[tuple[float, Image.Image]]:
    """A photo, or `frames` frames of a video with their seconds. A long video gives more, up to a limit."""
    return Frames(path, partial(_times, frames)) if is_video(path) else [(0.0, read_photo(path, LEAST_PHOTO_PX))]


def _times(frames: int, seconds: float) -> list[float]:
    return evenly(int(np.clip(seconds / SECONDS_PER_FRAME, frames, MOST_TIMES_THE_FRAMES * frames)), seconds)


class SightPredictor:
    def __init__(self, run: Run[AudiovisualConfig], hardware: Hardware) -> None:
        self.run, self.species, self._hardware = run, run.species, hardware
        self._network = SightNetwork(run.config.sight, len(run.species))
        load_into(self._network, read_weights(run.weights(None)), run.weights(None), run.config.sight.backbone)
        self._network.to(hardware.device).eval()
        log.info(f"{run.name}: {run.config.sight.backbone} on {hardware}")

    @torch.no_grad()
    def see(self, picture: Image.Image, *, cropped: bool = False) -> tuple[np.ndarray, Box]:
        """Logits (species,), and the box that was looked at."""
        with self._hardware.autocast():
            features, box = self._network.features(picture, cropped=cropped)
        return self._network.head(features).cpu().numpy(), box
