"""The image model of a run: its network, how it finds the bird to look closer, and its predictions."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..common.boxes import Box
from ..common.hardware import Hardware
from ..common.logging import log
from ..errors import UserError
from ..media.crops import bird_box, centre_box
from ..media.images import as_array
from ..model_zoo import Backbone, load_into, read_weights
from ..schema import AudiovisualConfig, Sight
from .run_folder import Run, check_weights

COSINE_SCALE = 16.0  # unit-length features would need large weights, which Adam is slow to reach


class FeatureHead(nn.Module):
    """A linear layer on frozen features, less their mean over the training images."""

    centre: Tensor

    def __init__(self, features: int, n_species: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.linear = nn.Linear(features, n_species, bias=False)

    def reset(self, centre: np.ndarray) -> None:
        self.centre.copy_(torch.from_numpy(centre))
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(COSINE_SCALE * (features - self.centre))


class ImageNetwork(nn.Module):
    """Bytes (images, 3, size, size) to logits (images, species)."""

    FEATURES_VERSION = 1  # names cached features: raise it when `features` changes
    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: Sight, n_species: int) -> None:
        super().__init__()
        self.settings = settings
        self.backbone: Any = backbone_of(settings).build()
        if settings.zoom and not isinstance(self.backbone, VisionTransformer):
            raise UserError(
                f"sight.zoom needs a vision transformer, which {settings.backbone} is not. Set it to false."
            )
        for name, key in (("mean", "mean"), ("deviation", "std")):
            values = getattr(self.backbone, "pretrained_cfg", {}).get(key, (0.5, 0.5, 0.5))
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1))
        with torch.no_grad():
            features = self.backbone.eval()(torch.zeros(1, 3, settings.size_px, settings.size_px)).shape[1]
        self.head: Any = FeatureHead(features, n_species) if settings.frozen else nn.Linear(features, n_species)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(self._scaled(images)))

    @torch.no_grad()
    def features(self, image: Image.Image, *, cropped: bool = False) -> tuple[Tensor, Box]:
        """What the head takes, and the box that was looked at. A `cropped` image shows the bird alone already."""
        box = (0.0, 0.0, *image.size) if cropped else centre_box(image.size)
        if self.settings.zoom and not cropped:
            box = bird_box(*self._attend(self._view(image, None)), image.size)
        features = self.backbone(self._view(image, box))[0].float()
        return (normalize(features, dim=0) if self.settings.frozen else features), box

    def _attend(self, images: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The class token's attention (rows, columns) in the last block, and the patches (rows, columns, features)."""
        block = self.backbone.blocks[-1].attn
        grid = self.backbone.patch_embed.grid_size
        seen: list[Tensor] = []
        with block.qkv.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            tokens = self.backbone.forward_features(images)[0].float()
        queries, keys, _ = seen[0][0].float().view(len(tokens), 3, block.num_heads, -1).unbind(1)
        first = self.backbone.num_prefix_tokens
        attention = ((keys[first:] * queries[0]).sum(dim=2) * block.scale).softmax(dim=0).mean(dim=1)
        return attention.view(grid).cpu().numpy(), tokens[first:].view(*grid, -1).cpu().numpy()

    def _view(self, image: Image.Image, box: Box | None) -> Tensor:
        size = (self.settings.size_px, self.settings.size_px)
        return self._scaled(torch.from_numpy(as_array(image, size, box))[None].to(self.mean.device))

    def _scaled(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


def backbone_of(settings: Sight) -> Backbone:
    return Backbone(settings.backbone, 3, (settings.size_px, settings.size_px), "sight.")


class ImagePredictor:
    def __init__(self, run: Run[AudiovisualConfig], hardware: Hardware) -> None:
        check_weights(run)
        self.run = run
        self.species = run.species
        self._hardware = hardware
        self._network = ImageNetwork(run.config.sight, len(run.species))
        load_into(self._network, read_weights(run.weights(None)), run.weights(None), run.config.sight.backbone)
        self._network.to(hardware.device).eval()
        log.info(f"{run.name}: {run.config.sight.backbone} on {hardware}")

    @torch.no_grad()
    def predict(self, image: Image.Image, *, cropped: bool = False) -> tuple[np.ndarray, Box]:
        """Logits (species,), and the box that was looked at."""
        with self._hardware.exclusive():
            with self._hardware.autocast():
                features, box = self._network.features(image, cropped=cropped)
            return self._network.head(features).cpu().numpy(), box
