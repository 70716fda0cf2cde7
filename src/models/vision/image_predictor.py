"""A run's image model in torch: its network, the attention that locates the bird for zooming, and its predictor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import normalize

from ...common.hardware import Hardware, choose_hardware
from ...common.logging import log, progress
from ...common.species import Species, ebird_names
from ...errors import UserError, first_line, needing
from ...media.images import as_array
from ...model_zoo import Backbone, load_into, read_weights
from ...schema import AudiovisualConfig, Device, Sight
from ..export_folder import ImageSettings
from ..run_folder import Run, check_weights
from .image_model import ImageModel, ImagePrediction, bird_views

COSINE_SCALE = 16.0  # unit-length features would need large weights, which Adam is slow to reach
GPU_BATCH_SIZE = 32
CLIP_FRAMES = 4


class FeatureHead(nn.Module):
    """A linear layer on frozen features, which are centred on their mean over the training images."""

    centre: Tensor

    def __init__(self, features: int, n_species: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.linear = nn.Linear(features, n_species, bias=False)

    def reset(self, centre: np.ndarray) -> None:
        """Set the mean of the features, and zero the weights."""
        self.centre.copy_(torch.from_numpy(centre))
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(COSINE_SCALE * (features - self.centre))


class ImageNetwork(nn.Module):
    """An image classifier that maps uint8 pixels (images, 3, size, size) to logits (images, species)."""

    FEATURES_VERSION = 1  # part of the feature cache's key: raise it when `features` changes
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
        return self.head(self.backbone(self._standardise(images)))

    def embed(self, images: Tensor) -> Tensor:
        """Return the backbone features that the head takes as input."""
        return self._normalise_if_frozen(self.backbone(self._standardise(images)))

    def attend(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return embeddings, the class token's last-block attention and the patch tokens. `Attend` gives the shapes."""
        block = self.backbone.blocks[-1].attn
        grid = self.backbone.patch_embed.grid_size
        captured: list[Tensor] = []
        with block.qkv.register_forward_hook(lambda module, inputs, output: captured.append(output)):
            tokens = self.backbone.forward_features(self._standardise(images))
        queries, keys, _ = captured[0].float().unflatten(2, (3, block.num_heads, block.head_dim)).unbind(2)
        first = self.backbone.num_prefix_tokens
        attention = ((keys[:, first:] * queries[:, :1]).sum(dim=3) * block.scale).softmax(dim=1).mean(dim=2)
        return (
            self._normalise_if_frozen(self.backbone.forward_head(tokens)),
            attention.reshape(-1, *grid),
            tokens[:, first:].float().reshape(-1, *grid, self.backbone.embed_dim),
        )

    @torch.no_grad()
    def features(self, image: Image.Image) -> np.ndarray:
        """Return the embedding of a training image, cropped to the bird or to the centre."""
        pixels, _ = bird_views([image], [False], self.settings.size_px, self.attention if self.settings.zoom else None)
        return self.embed(self.on_device(pixels))[0].cpu().numpy()

    def attention(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the attention and patch tokens of `attend`, with NumPy arrays as input and output."""
        _, attention, patches = self.attend(self.on_device(pixels))
        return attention.cpu().numpy(), patches.cpu().numpy()

    def on_device(self, pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels).to(self.mean.device)

    def _normalise_if_frozen(self, features: Tensor) -> Tensor:
        return normalize(features.float(), dim=1) if self.settings.frozen else features.float()

    def _standardise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


def backbone_of(settings: Sight) -> Backbone:
    return Backbone(settings.backbone, 3, (settings.size_px, settings.size_px), "sight.")


class ImagePredictor(ImageModel):
    def __init__(self, run: Run[AudiovisualConfig], hardware: Hardware) -> None:
        check_weights(run)
        config = run.config
        settings = ImageSettings(
            size_px=config.sight.size_px,
            zoom=config.sight.zoom,
            tells_unknown=config.sight.unknown_share is not None,
            frames=config.frames,
            fusion=config.fusion,
            has_audio_model=config.sound is not None,
            trained_on=run.trained_on,
            pretrained_weights=run.pretrained_weights,
        )
        super().__init__(run.folder, run.species, settings)
        self.batch_size = 1 if hardware.device == "cpu" else GPU_BATCH_SIZE
        self.network = ImageNetwork(config.sight, len(run.species))
        self._hardware = hardware
        load_into(self.network, read_weights(run.weights(None)), run.weights(None), config.sight.backbone)
        self.network.to(hardware.device).eval()
        log.info(f"{run.name}: {config.sight.backbone} on {hardware}")

    @torch.no_grad()
    def _attend(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._hardware.exclusive(), self._hardware.autocast():
            return self.network.attention(pixels)

    @torch.no_grad()
    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._hardware.exclusive():
            with self._hardware.autocast():
                features = self.network.embed(self.network.on_device(pixels))
            return self.network.head(features).cpu().numpy(), features.cpu().numpy()


class ClipPredictor(ImageModel):
    """A CLIP that compares each image with a sentence for each species. It cannot tell that a bird is none of them."""

    has_fusion = False

    def __init__(self, folder: Path, species: tuple[Species, ...], device: Device) -> None:
        with needing("open_clip_torch", "vision"):
            import open_clip

        self._hardware = choose_hardware(device, "auto")
        try:
            self._network = open_clip.create_model(f"local-dir:{folder}", device=self._hardware.device).eval()
            tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
        except Exception as error:  # a config can be wrong in many ways
            raise UserError(f"open_clip cannot open {folder}: {first_line(error)}") from None
        preprocessing = self._network.visual.preprocess_cfg
        self._mean, self._deviation = (255 * torch.tensor(preprocessing[key]).view(3, 1, 1) for key in ("mean", "std"))
        size_px = self._network.visual.image_size[0]
        settings = ImageSettings(
            size_px=size_px, zoom=False, tells_unknown=False, frames=CLIP_FRAMES, fusion="calibrated",
            has_audio_model=False, trained_on=(), pretrained_weights=(folder.name,),
        )  # fmt: skip
        super().__init__(folder, species, settings)
        tokens = tokenizer(list(map(prompt_for, species)))
        with torch.no_grad():
            parts = progress(tokens.to(self._hardware.device).split(GPU_BATCH_SIZE), what="Names", unit="batch")
            names = torch.cat([self._network.encode_text(part, normalize=True) for part in parts])
            self._names = self._network.logit_scale.exp() * names.T
        log.info(f"A CLIP on {self._hardware}, choosing among {len(species):,} species")

    def predict(self, images: Sequence[Image.Image], cropped: Sequence[bool]) -> list[ImagePrediction]:
        """Classify whole images, squeezed into a square as pybioclip does."""
        size = (self.settings.size_px, self.settings.size_px)
        logits, _ = self._classify(
            np.stack([as_array(image, size, None, Image.Resampling.BILINEAR) for image in images])
        )
        return [ImagePrediction(row, (0, 0, *image.size), None) for row, image in zip(logits, images, strict=True)]

    @torch.no_grad()
    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = ((torch.from_numpy(pixels) - self._mean) / self._deviation).to(self._hardware.device)
        with self._hardware.autocast():
            features = normalize(self._network.encode_image(images).float(), dim=1)
        return (features @ self._names).cpu().numpy(), features.cpu().numpy()


def prompt_for(species: Species) -> str:
    """Write a species in one of the forms on which BioCLIP was trained."""
    known = ebird_names(species) or Species(species.code)
    names = (species.scientific_name or known.scientific_name, species.common_name or known.common_name)
    return f"a photo of {' with common name '.join(filter(None, names)) or species.code}."
