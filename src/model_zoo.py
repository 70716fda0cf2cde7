"""Build networks by name, and move weights between them and files."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import resnest.torch
import timm
import torch
from safetensors.torch import load_file, save
from timm.models import adapt_input_conv
from torch import Tensor, nn

from .errors import UserError, did_you_mean, first_line, some
from .schema import AudioConfig
from .storage import replacing

RESNEST = "resnest50_fast_1s1x64d"  # the one published network that timm lacks
RARE_LOGIT = -4.0  # most species are absent from a scene, and the first steps need not be spent on that
Weights = dict[str, Tensor]

# Its advice about tokens and retries would bury the one message that says what to do.
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class AudioNetwork(nn.Module):
    """Pictures (clips, 1, mels, frames) to logits (clips, species) and embeddings (clips, features)."""

    def __init__(self, config: AudioConfig, n_species: int) -> None:
        super().__init__()
        self.channels, self.pooling = config.front_end.channels, config.pooling
        self.backbone: Any = _backbone(config, download=False)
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
        """Load `starting_weights`, which also hold the stages that were dropped."""
        self.backbone.load_state_dict({name: weights[name] for name in self.backbone.state_dict()})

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


def check_backbone(name: str) -> None:
    if name == RESNEST:
        return
    architecture, _, tag = _timm_name(name).partition(".")
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, [RESNEST, *timm.list_models()])
        raise UserError(f"There is no backbone '{name}'.{hint} Any name from timm.list_models() works.")
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and _timm_name(name) not in tagged:
        raise UserError(f"timm has no weights '{tag}' for {architecture}.{did_you_mean(_timm_name(name), tagged)}")


def starting_weights(config: AudioConfig) -> Weights | None:
    """The backbone's pretrained weights, from `config.weights` or its publisher; None for a random start."""
    if not config.pretrained:
        return None
    if config.weights is None:
        return _backbone(config, download=True).state_dict()
    backbone = _backbone(config, download=False)
    path = Path(config.weights).expanduser()
    weights = {name.removeprefix("backbone."): tensor for name, tensor in read_weights(path).items()}
    expected = backbone.state_dict()
    for name in expected.keys() & weights.keys():
        if expected[name].ndim == 4 and expected[name].shape[1] == 1 and weights[name].shape[1:2] == (3,):
            weights[name] = adapt_input_conv(1, weights[name])
    # What the backbone has no place for may only be the publisher's classifier, not a deeper network's layers.
    spare = [name for name in weights.keys() - expected.keys() if re.match(r"fc\.|head\.|classifier\.", name)]
    load_into(backbone, {name: weights[name] for name in weights.keys() - spare}, path, config.backbone)
    return backbone.state_dict()


def read_weights(path: Path) -> Weights:
    """Tensors from a safetensors or torch file. Nothing in the file is ever run."""
    if not path.is_file():
        raise UserError(f"There is no weights file {path}.")
    stored: object
    try:
        if path.suffix == ".safetensors":
            stored = load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle or archive can fail in any way
        raise UserError(
            f"{path} is damaged, or holds more than tensors. Only plain state dicts are loaded, "
            "as torch.save(model.state_dict(), FILE) or safetensors writes them."
        ) from None
    if isinstance(stored, Mapping):
        stored = stored.get("state_dict", stored.get("model", stored))
    if not isinstance(stored, Mapping) or not all(isinstance(each, Tensor) for each in stored.values()):
        raise UserError(f"{path} is not a state dict: a mapping from names to tensors.")
    return {str(name).removeprefix("module."): tensor for name, tensor in stored.items()}


def load_into(module: nn.Module, weights: Weights, path: Path, backbone: str) -> None:
    """Load every tensor, or say which do not fit."""
    expected = module.state_dict()
    problems = {
        "it lacks": [name for name in expected if name not in weights and "num_batches_tracked" not in name],
        "it also has": sorted(weights.keys() - expected.keys()),
        "other shapes for": [
            name for name in expected if name in weights and weights[name].shape != expected[name].shape
        ],
    }
    if found := [f"{problem} {some(names, 2)}" for problem, names in problems.items() if names]:
        raise UserError(f"{path} does not fit {backbone}: {'; '.join(found)}.")
    module.load_state_dict(weights, strict=False)


def write_weights(path: Path, module: nn.Module) -> None:
    with replacing(path) as draft:
        draft.write_bytes(save({name: each.cpu().contiguous() for name, each in module.state_dict().items()}))


def _timm_name(name: str) -> str:
    return re.sub(r"^(hf[-_]hub:)?timm/", "", name)


def _drop_stages(backbone: Any, config: AudioConfig) -> None:
    try:
        backbone.prune_intermediate_layers([-1 - config.drop_stages], prune_norm=True)
    except (AttributeError, AssertionError, IndexError):
        raise UserError(
            f"The last {config.drop_stages} stages of {config.backbone} cannot be dropped. Use --set drop_stages=0."
        ) from None


def _backbone(config: AudioConfig, *, download: bool) -> nn.Module:
    """A network without its classifier, which returns pooled features."""
    check_backbone(config.backbone)
    front_end = config.front_end
    if config.backbone == RESNEST and front_end.channels != 3:
        raise UserError(f"{RESNEST} takes only the published front end. timm's resnest50d takes any.")
    try:
        if config.backbone == RESNEST:
            network = resnest.torch.resnest50_fast_1s1x64d(pretrained=download)
            network.fc = nn.Identity()
            return network
        name = _timm_name(config.backbone)
        fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        size = {"img_size": (front_end.n_mels, front_end.window_frames)} if fixed_size else {}
        return timm.create_model(name, download, num_classes=0, in_chans=front_end.channels, **size)  # type: ignore[arg-type]
    except Exception as error:  # hubs, HTTP clients and architectures each have their own errors
        if not download:
            raise UserError(f"{config.backbone} cannot be built for this front end: {first_line(error)}") from None
        raise UserError(
            f"The pretrained weights of {config.backbone} could not be downloaded ({type(error).__name__}). "
            "Give a local copy with --set weights=FILE, or start from random ones with --set pretrained=false."
        ) from None
