"""Datasets and the loss for training the image model, on augmented images or on a frozen backbone's features."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

from ..common.logging import log, progress
from ..common.storage import Format, digest, read_arrays, write_arrays
from ..data import EXAMPLE, Example, Seed
from ..formats.media_sets import Asset
from ..media.cache import Cache, drop_outdated
from ..media.images import UnreadableImage, as_array, read_photo
from ..media.video import Frames, is_video, stills
from ..models.vision.image_predictor import ImageNetwork

MIN_PER_EPOCH = 2048  # features are cheap to train on, and a few photos would make an epoch of one step
MAX_PROBLEMS_SHOWN = 10
FEATURES_FORMAT = Format("cached features")


class FeatureExtractor:
    """An extractor of backbone features from photos and videos. It caches them if the backbone is frozen."""

    def __init__(self, network: ImageNetwork, frames: int, cache: Path) -> None:
        self.network = network
        self.frames = frames
        self.cache = cache
        self.problems: dict[str, str] = {}
        weights = [tensor.flatten()[:8].tolist() for tensor in network.backbone.state_dict().values()]
        self._settings = (digest(weights), network.settings.size_px, network.settings.zoom, network.FEATURES_VERSION)

    def extract(self, assets: Sequence[Asset]) -> dict[Asset, np.ndarray]:
        """Return each file's features (frames, features). Unreadable files are left out and noted in `problems`."""
        self.network.eval()
        features = {}
        for asset in progress(assets, what="Features", unit="file"):
            try:
                features[asset] = self._features(asset.path)
            except UnreadableImage as error:
                self._report_unreadable(asset, str(error))
        return features

    def readable(self, assets: Sequence[Asset]) -> list[Asset]:
        """Return the assets whose photo or first frame can be decoded, and note the others in `problems`."""
        kept = []
        for asset in progress(assets, what="Checking images", unit="file"):
            try:
                list(Frames(asset.path, lambda seconds: [0])) if is_video(asset.path) else read_photo(asset.path, 32)
                kept.append(asset)
            except UnreadableImage as error:
                self._report_unreadable(asset, str(error))
        return kept

    def _report_unreadable(self, asset: Asset, problem: str) -> None:
        if asset.name not in self.problems and len(self.problems) < MAX_PROBLEMS_SHOWN:
            log.warning(f"left out {asset.name}: {problem}")
        self.problems[asset.name] = problem

    def _features(self, path: Path) -> np.ndarray:
        """Return one file's features (frames, features), from the cache if possible."""
        settings = (*self._settings, self.frames if is_video(path) else 0)
        cached = self.network.settings.frozen and path.is_file()
        entry = Cache(self.cache).entry("features", path, settings, ".npz") if cached else None
        if entry and entry.exists():
            return read_arrays(entry, FEATURES_FORMAT)["features"]
        features = np.stack([self.network.features(image) for _, image in stills(path, self.frames)])
        if entry:
            write_arrays(entry, FEATURES_FORMAT, features=features)
            drop_outdated(entry)
        return features


class FeatureDataset(Dataset[Example]):
    """A class-balanced dataset of features. Each example draws a species, then a file, then one of its frames."""

    def __init__(self, features: Mapping[Asset, np.ndarray], seed: Seed) -> None:
        by_label: dict[int, list[np.ndarray]] = {}
        for asset, rows in features.items():
            by_label.setdefault(asset.label, []).append(rows)
        self.species = list(by_label.items())
        self.seed = seed
        self.files = len(features)
        means = [np.mean([rows.mean(axis=0) for rows in files], axis=0) for _, files in self.species]
        self.centre = np.mean(means, axis=0)

    def __len__(self) -> int:
        return max(self.files, MIN_PER_EPOCH)

    def __getitem__(self, key: tuple[int, int]) -> Example:
        rng = self.seed.rng(EXAMPLE, *key)
        label, files = self.species[rng.integers(len(self.species))]
        rows = files[rng.integers(len(files))]
        return {"input": rows[rng.integers(len(rows))], "label": np.array(label)}


class ImageDataset(Dataset[Example]):
    """A dataset of random crops from photos and from random video frames, mirrored half of the time."""

    def __init__(self, assets: Sequence[Asset], size_px: int, seed: Seed) -> None:
        self.assets = assets
        self.size_px = size_px
        self.seed = seed

    def __len__(self) -> int:
        return len(self.assets)

    def __getitem__(self, key: tuple[int, int]) -> Example:
        asset = self.assets[key[1]]
        rng = self.seed.rng(EXAMPLE, *key)
        image = _random_frame(asset.path, rng) if is_video(asset.path) else read_photo(asset.path, 2 * self.size_px)
        shape = np.exp(np.array([1, -1]) * rng.uniform(-0.15, 0.15))
        sides = np.minimum(min(image.size) * np.sqrt(rng.uniform(0.35, 1)) * shape, image.size)
        first = rng.uniform(0, image.size - sides)
        pixels = as_array(image, (self.size_px, self.size_px), (*first, *np.minimum(first + sides, image.size)))
        return {"input": pixels[:, :, :: rng.choice([1, -1])].copy(), "label": np.array(asset.label)}


class CrossEntropyLoss(nn.Module):
    """Cross-entropy with label smoothing, which keeps the head's weights from growing without bound on few images."""

    def forward(self, model: nn.Module, batch: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        return cross_entropy(model(batch["input"]), batch["label"], label_smoothing=0.1)


@torch.no_grad()
def head_logits(network: ImageNetwork, features: Mapping[Asset, np.ndarray]) -> list[np.ndarray]:
    """Apply the classifier head to each file's features, and return its logits (frames, species)."""
    on_device = partial(torch.as_tensor, device=network.mean.device)
    return [network.head(on_device(rows)).float().cpu().numpy() for rows in features.values()]


def _random_frame(path: Path, rng: np.random.Generator) -> Image.Image:
    try:
        return next(iter(Frames(path, lambda seconds: [rng.uniform(0, seconds)])))[1]
    except UnreadableImage:  # the video is damaged at that time, but its first frame was checked before training
        return next(iter(Frames(path, lambda seconds: [0])))[1]
