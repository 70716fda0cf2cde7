"""The network for sound."""

from typing import Any

import torch
from torch import Tensor, nn

from .backbones import Backbone
from .errors import UserError, first_line
from .schema import AudioConfig
from .weight_files import Weights

RARE_LOGIT = -4.0  # most species are absent from a scene, and the first steps need not be spent on that


class AudioNetwork(nn.Module):
    """Pictures (clips, 1, mels, frames) to logits (clips, species) and embeddings (clips, features)."""

    def __init__(self, config: AudioConfig, n_species: int) -> None:
        super().__init__()
        self.channels, self.pooling = config.front_end.channels, config.pooling
        self.backbone: Any = _backbone(config).build()
        if config.drop_stages:
            _drop_stages(self.backbone, config)
        self.neck: nn.Module = nn.Identity()
        features = self._embedding_size(config)
        if config.neck:
            widening = nn.Conv2d(features, config.neck, 1, bias=False)
            self.neck = nn.Sequential(widening, nn.BatchNorm2d(config.neck), nn.ReLU())
        self.head = nn.Linear(config.neck or features, n_species)
        if config.scenes:
            nn.init.constant_(self.head.bias, RARE_LOGIT)

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.embed(pictures)
        return self.head(embeddings), embeddings

    def embed(self, pictures: Tensor) -> Tensor:
        pictures = pictures.expand(-1, self.channels, -1, -1).contiguous(memory_format=torch.channels_last)
        if self.pooling == "mean" and isinstance(self.neck, nn.Identity):
            return self.backbone(pictures)
        over_time = self.neck(self.backbone.forward_features(pictures)).mean(dim=2)
        return over_time.mean(dim=2) + (over_time.amax(dim=2) if self.pooling == "mean_max" else 0)

    def start_from(self, weights: Weights) -> None:
        """Load `starting_weights`, which also hold the stages that were dropped, or a whole network's."""
        part = self if weights.keys() == self.state_dict().keys() else self.backbone
        part.load_state_dict({name: weights[name] for name in part.state_dict()})

    def on(self, device: torch.device | str) -> "AudioNetwork":
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _embedding_size(self, config: AudioConfig) -> int:
        """Found by a trial, which also shows whether the backbone takes pictures of this size."""
        size = (config.front_end.n_mels, config.front_end.window_frames)
        try:
            with torch.no_grad():
                return self.eval().embed(torch.zeros(1, 1, *size)).shape[1]
        except (RuntimeError, AssertionError, IndexError, AttributeError) as error:
            raise UserError(
                f"The backbone {config.backbone} cannot take {size[0]} x {size[1]} spectrograms with "
                f"pooling={config.pooling} ({first_line(error)}). Change front_end, pooling or the backbone."
            ) from None
        finally:
            self.train()


def starting_weights(config: AudioConfig, prefix: str = "") -> Weights | None:
    return _backbone(config, prefix).starting_weights(config)


def _backbone(config: AudioConfig, prefix: str = "") -> Backbone:
    front_end = config.front_end
    return Backbone(config.backbone, front_end.channels, (front_end.n_mels, front_end.window_frames), prefix)


def _drop_stages(backbone: Any, config: AudioConfig) -> None:
    try:
        backbone.prune_intermediate_layers([-1 - config.drop_stages], prune_norm=True)
    except (AttributeError, AssertionError, IndexError):
        raise UserError(
            f"The last {config.drop_stages} stages of {config.backbone} cannot be dropped. Use --set drop_stages=0."
        ) from None
