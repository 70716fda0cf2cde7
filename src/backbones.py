"""Backbones by name, without their classifier, and the pretrained weights that they start from."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import resnest.torch
import timm
from huggingface_hub import hf_hub_download
from timm.models import adapt_input_conv
from torch import nn

from . import hub_vit
from .errors import UserError, did_you_mean, first_line
from .weight_files import Weights, load_into, read_weights

RESNEST = "resnest50_fast_1s1x64d"  # the one published network that timm lacks

# Its advice about tokens and retries would bury the one message that says what to do.
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class Start(Protocol):
    """The fields of a config that say what a network starts from."""

    @property
    def backbone(self) -> str: ...
    @property
    def pretrained(self) -> bool: ...
    @property
    def weights(self) -> str | None: ...


def describe_start(start: Start) -> tuple[str, ...]:
    origin = f", from {Path(start.weights).name}" if start.weights else ""
    return (start.backbone + origin,) if start.pretrained else ()


@dataclass(frozen=True)
class Backbone:
    """`size` is the pictures' height and width. `prefix` leads the config's fields in messages."""

    name: str
    channels: int
    size: tuple[int, int]
    prefix: str = ""

    def build(self) -> Any:
        """With random weights. It returns pooled features."""
        check_backbone(self.name)
        if self.name == RESNEST and self.channels != 3:
            raise UserError(f"{RESNEST} takes only the published front end. timm's resnest50d takes any.")
        try:
            return self._create(pretrained=False)
        except Exception as error:  # each architecture has its own errors
            raise UserError(f"{self.name} cannot be built for pictures of this size: {first_line(error)}") from None

    def starting_weights(self, start: Start, *, option: str = "weights") -> Weights | None:
        """From the file that `start` names, or from the publisher; None for a random start."""
        if not start.pretrained:
            return None
        if start.weights:
            return self._from_file(Path(start.weights).expanduser())
        try:
            if self.name not in hub_vit.IN_TIMM:
                return self._create(pretrained=True).state_dict()
            path = Path(hf_hub_download(self.name, hub_vit.FILE))
        except Exception as error:  # hubs and HTTP clients each have their own errors
            raise UserError(
                f"The pretrained weights of {self.name} could not be downloaded ({type(error).__name__}). Give a local "
                f"copy with --set {self.prefix}{option}=FILE, or start from random ones with "
                f"--set {self.prefix}pretrained=false."
            ) from None
        return self._from_file(path)

    def _create(self, *, pretrained: bool, **options: Any) -> nn.Module:
        if self.name == RESNEST:
            network = resnest.torch.resnest50_fast_1s1x64d(pretrained=pretrained)
            network.fc = nn.Identity()
            return network
        name = timm_name(self.name)
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = self.size
        return timm.create_model(name, pretrained, num_classes=0, in_chans=self.channels, **options)

    def _from_file(self, path: Path) -> Weights:
        path = path / hub_vit.FILE if path.is_dir() else path
        backbone = self.build()
        weights = {name.removeprefix("backbone."): tensor for name, tensor in read_weights(path).items()}
        weights, expected = hub_vit.fitted(weights, backbone), backbone.state_dict()
        for name in expected.keys() & weights.keys():
            if expected[name].ndim == 4 and expected[name].shape[1] == 1 and weights[name].shape[1:2] == (3,):
                weights[name] = adapt_input_conv(1, weights[name])
        # What the backbone has no place for may only be the publisher's classifier, not a deeper network's layers.
        spare = [name for name in weights.keys() - expected.keys() if re.match(r"fc\.|head\.|classifier\.", name)]
        load_into(backbone, {name: weights[name] for name in weights.keys() - spare}, path, self.name)
        return backbone.state_dict()


def check_backbone(name: str) -> None:
    if name == RESNEST:
        return
    architecture, _, tag = timm_name(name).partition(".")
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, [RESNEST, *hub_vit.IN_TIMM, *timm.list_models()])
        raise UserError(f"There is no backbone '{name}'.{hint} Any name from timm.list_models() works.")
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and timm_name(name) not in tagged:
        raise UserError(f"timm has no weights '{tag}' for {architecture}.{did_you_mean(timm_name(name), tagged)}")


def timm_name(name: str) -> str:
    return hub_vit.IN_TIMM.get(name) or re.sub(r"^(hf[-_]hub:)?timm/", "", name)
