"""The audio network, its backbones and their pretrained weights, and the reading and writing of weights files."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import resnest.torch
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save
from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from .birdnet_network import BirdNetClassifier
from .common.logging import log
from .common.recordings import ROW_S
from .common.storage import replacing
from .errors import UserError, did_you_mean, first_line, some
from .hooks import trying
from .project import load_user_callable
from .schema import BIRDNET_BACKBONE, HEADS, AudioConfig, Sight

# --- Reading and writing weights


Weights = dict[str, Tensor]


def read_weights(path: Path) -> Weights:
    """Read a state dict from a safetensors or torch file, without running any code from the file."""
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
    if not isinstance(stored, Mapping) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise UserError(f"{path} is not a state dict: a mapping from names to tensors.")
    return {str(name).removeprefix("module."): tensor for name, tensor in stored.items()}


def load_into(module: nn.Module, weights: Weights, path: Path, backbone: str) -> None:
    """Load `weights` into `module`, or raise a `UserError` that names the missing, extra and misshapen tensors."""
    expected = module.state_dict()
    problems = {
        "it lacks": [name for name in expected if name not in weights and "num_batches_tracked" not in name],
        "it also has": sorted(weights.keys() - expected.keys()),
        "other shapes for": [
            name for name in expected if name in weights and weights[name].shape != expected[name].shape
        ],
    }
    if mismatches := [f"{problem} {some(names, 2)}" for problem, names in problems.items() if names]:
        raise UserError(f"{path} does not fit {backbone}: {'; '.join(mismatches)}.")
    module.load_state_dict(weights, strict=False)


def write_weights(path: Path, module: nn.Module) -> None:
    # Clone the tensors, because networks may share one tensor under two names.
    tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in module.state_dict().items()
    }
    with replacing(path, durable=True) as draft:
        draft.write_bytes(save(tensors))


# --- Converting weights from the layout of `transformers` to that of timm


HUB_WEIGHTS_FILE = "model.safetensors"
DETR = "facebook/detr-resnet-50"
IN_DETR = re.compile(r"model\.backbone\.(conv_encoder\.)?model\.(.*)")
IN_TIMM = {
    "google/vit-base-patch16-224": "vit_base_patch16_224.orig_in21k_ft_in1k",
    "facebook/dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "facebook/dinov2-base": "vit_base_patch14_dinov2.lvd142m",
    "facebook/dinov2-large": "vit_large_patch14_dinov2.lvd142m",
    DETR: "resnet50.tv_in1k",  # its backbone, which has learnt to find birds on COCO
    "imageomics/bioclip-2": "vit_large_patch14_clip_224.laion400m_e32",  # for its shape and its normalisation
}
CLIP_WEIGHTS_FILE = "open_clip_model.safetensors"
RENAMED = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
QUERY = "attention.attention.query"


def as_timm_weights(weights: Weights, backbone: Any) -> Weights:
    """Rename the weights of a ViT or of DETR's backbone as timm names them, and resize any position embeddings."""
    weights = {found[2]: tensor for name, tensor in weights.items() if (found := IN_DETR.match(name))} or weights
    if any(QUERY in name for name in weights):
        weights = _with_timm_names(weights)
    if "visual.class_embedding" in weights:  # a whole CLIP, of which this is the image tower
        weights = checkpoint_filter_fn(weights, backbone)
    table = getattr(backbone, "pos_embed", None)
    if isinstance(table, torch.Tensor) and table.ndim == 3 and weights.get("pos_embed", table).shape != table.shape:
        extra = table.shape[1] - backbone.patch_embed.num_patches
        grid = backbone.patch_embed.grid_size
        weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], grid, num_prefix_tokens=extra)
    return weights


def _with_timm_names(weights: Weights) -> Weights:
    renamed = {}
    for name, tensor in weights.items():
        if QUERY in name:
            tensor = torch.cat([weights[name.replace("query", part)] for part in ("query", "key", "value")])
            name = name.replace(QUERY, "attn.qkv")
        for old, new in RENAMED.items():
            name = re.sub(old, new, name)
        if not re.search(r"attention\.attention\.|mask_token|^pooler\.", name):
            renamed[name] = tensor
    return renamed


# --- Backbones by name, and their pretrained weights


RESNEST = "resnest50_fast_1s1x64d"  # the one published network that timm lacks
# The download URL in the `resnest` package is dead.
RESNEST_WEIGHTS = (
    "https://github.com/zhanghang1989/ResNeSt/releases/download/weights_step1/resnest50_fast_1s1x64d-d8fbf808.pth"
)

# The hub's advice about tokens and retries would bury the one message that says what to do.
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def describe_start(start: AudioConfig | Sight) -> tuple[str, ...]:
    """Name the pretrained weights that a network starts from. Return an empty tuple for random weights."""
    origin = f", from {Path(start.weights).name}" if start.weights else ""
    return (start.backbone + origin,) if start.pretrained else ()


@dataclass(frozen=True)
class Backbone:
    """A backbone's name and input shape. `size` is (height, width). `prefix` precedes config fields in messages."""

    name: str
    channels: int
    size: tuple[int, int]
    prefix: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments for timm

    def build(self) -> Any:
        """Build the backbone with random weights and no classifier, so that it returns pooled features."""
        check_backbone(self.name)
        if self.name == RESNEST and self.channels != 3:
            raise UserError(f"{RESNEST} takes only the published front end. timm's resnest50d takes any.")
        try:
            return self._create(pretrained=False)
        except Exception as error:  # each architecture has its own errors
            how = f"with backbone_options {dict(self.options)}" if self.options else "for inputs of this size"
            raise UserError(f"{self.name} cannot be built {how}: {first_line(error)}") from None

    def starting_weights(self, pretrained: bool, weights: str | None, *, option: str = "weights") -> Weights | None:
        """Load pretrained weights from the file `weights`, or download them. Return None if not wanted."""
        if not pretrained:
            return None
        if weights:
            return self._from_file(Path(weights).expanduser())
        try:
            if self.name not in IN_TIMM:
                return self._create(pretrained=True).state_dict()
            path = Path(hf_hub_download(self.name, CLIP_WEIGHTS_FILE if "clip" in self.name else HUB_WEIGHTS_FILE))
        except Exception as error:  # hubs and HTTP clients each have their own errors
            raise UserError(
                f"The pretrained weights of {self.name} could not be downloaded ({type(error).__name__}). Give a local "
                f"copy with --set {self.prefix}{option}=FILE, or start from random ones with "
                f"--set {self.prefix}pretrained=false."
            ) from None
        return self._from_file(path)

    def _create(self, *, pretrained: bool) -> nn.Module:
        options = dict(self.options)
        if self.name == RESNEST:
            network = resnest.torch.resnest50_fast_1s1x64d(**options)
            if pretrained:
                network.load_state_dict(
                    torch.hub.load_state_dict_from_url(
                        RESNEST_WEIGHTS, map_location="cpu", check_hash=True, weights_only=True
                    )
                )
            network.fc = nn.Identity()
            return network
        name = timm_name(self.name)
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = self.size
        return timm.create_model(name, pretrained, num_classes=0, in_chans=self.channels, **options)

    def _from_file(self, path: Path) -> Weights:
        """Read a weights file and convert it to this backbone's names, input channels and input size."""
        if path.is_dir():
            path /= CLIP_WEIGHTS_FILE if (path / CLIP_WEIGHTS_FILE).is_file() else HUB_WEIGHTS_FILE
        backbone = self.build()
        weights = {name.removeprefix("backbone."): tensor for name, tensor in read_weights(path).items()}
        weights = as_timm_weights(weights, backbone)
        expected = backbone.state_dict()
        for name in expected.keys() & weights.keys():
            if expected[name].ndim == 4 and expected[name].shape[1] == 1 and weights[name].shape[1:2] == (3,):
                weights[name] = adapt_input_conv(1, weights[name])
        # Drop only the publisher's classifier. Other extra tensors, such as a deeper network's layers, are an error.
        spare = [name for name in weights.keys() - expected.keys() if re.match(r"fc\.|head\.|classifier\.", name)]
        load_into(backbone, {name: weights[name] for name in weights.keys() - spare}, path, self.name)
        return backbone.state_dict()


def check_backbone(name: str) -> None:
    if name == RESNEST:
        return
    architecture, _, tag = timm_name(name).partition(".")
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, [RESNEST, *IN_TIMM, *timm.list_models()])
        raise UserError(f"There is no backbone '{name}'.{hint} Any name from timm.list_models() works.")
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and timm_name(name) not in tagged:
        raise UserError(f"timm has no weights '{tag}' for {architecture}.{did_you_mean(timm_name(name), tagged)}")


def timm_name(name: str) -> str:
    return IN_TIMM.get(name) or re.sub(r"^(hf[-_]hub:)?timm/", "", name)


# --- The audio network


RARE_LOGIT = -4.0  # the head's initial bias, so that training need not first learn that most species are absent


class AttentionHead(nn.Module):
    """A sound event detection head. It scores every frame, and pools the frames with attention per species."""

    def __init__(self, features: int, n_species: int) -> None:
        super().__init__()
        self.attention = nn.Linear(features, n_species)
        self.classifier = nn.Linear(features, n_species)
        nn.init.constant_(self.classifier.bias, RARE_LOGIT)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Map (clips, features, frames) to clip logits (clips, species) and frame logits (clips, species, frames)."""
        frames = frames.transpose(1, 2)
        frame_logits = self.classifier(frames)
        return (self.attention(frames).softmax(dim=1) * frame_logits).sum(dim=1), frame_logits.transpose(1, 2)


class AudioNetwork(nn.Module):
    """A network from spectrograms (clips, 1, mels, frames) to logits (clips, species) and embeddings.

    The embeddings have shape (clips, features). If the window is longer than a competition's 5 s row and the backbone
    gives frames, the network can also score each of the window's whole `rows`.
    """

    def __init__(self, config: AudioConfig, n_species: int) -> None:
        super().__init__()
        self.channels = config.front_end.channels
        self.size = (config.front_end.n_mels, config.front_end.window_frames)
        self.pooling = config.pooling
        self.head_takes_frames = config.head != "linear"
        self.backbone: Any = _backbone(config).build()
        if config.drop_stages:
            _drop_stages(self.backbone, config)
        self.neck: nn.Module = nn.Identity()
        # A transformer has no frames, and only it knows how to pool its tokens.
        self.backbone_pools = config.pooling == "mean" and not self.head_takes_frames
        features = self._embedding_size(config)
        if config.neck:
            widening = nn.Conv2d(features, config.neck, 1, bias=False)
            self.neck = nn.Sequential(widening, nn.BatchNorm2d(config.neck), nn.ReLU())
            self.backbone_pools = False
        self.features = config.neck or features
        self.head = _build_head(config, self.features, n_species)
        self.is_own_head = config.head not in HEADS
        self.window_s = config.front_end.window_s
        self.rows = int(self.window_s // ROW_S) if self.window_s > ROW_S and not self.backbone_pools else 0
        if self.is_own_head:
            self._try_head(config.head, n_species)

    def forward(self, spectrograms: Tensor, *, with_frames: bool = False) -> tuple[Any, ...]:
        """Return logits and embeddings. `with_frames` adds the head's frame logits, or None if it gives none."""
        frames, embeddings = self._frames_and_embeddings(spectrograms)
        logits, frame_logits = self._classify(frames, embeddings)
        return (logits, embeddings, frame_logits) if with_frames else (logits, embeddings)

    def with_rows(self, spectrograms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return logits, embeddings, and the logits of each 5 s row (clips, rows, species).

        The head pools each row's frames as it pools a whole clip's, which keeps the rows on the scale of a clip.
        If a user's head gives frame logits, a row gets the highest of those.
        """
        frames, embeddings = self._frames_and_embeddings(spectrograms)
        logits, frame_logits = self._classify(frames, embeddings)
        if self.is_own_head and frame_logits is not None:
            rows = [part.amax(dim=2) for part in self._split_into_rows(frame_logits)]
        else:
            rows = [self._classify(part, self._pooled(part))[0] for part in self._split_into_rows(frames)]
        return logits, embeddings, torch.stack(rows, dim=1)

    def _split_into_rows(self, frames: Any) -> list[Tensor]:
        count = int(frames.shape[2])
        edges = [round(row * ROW_S / self.window_s * count) for row in range(self.rows + 1)]
        return [frames[:, :, min(first, count - 1) : max(stop, first + 1)] for first, stop in pairwise(edges)]

    def _classify(self, frames: Tensor | None, embeddings: Tensor) -> tuple[Tensor, Tensor | None]:
        """Apply the head. Return clip logits, and any frame logits as (clips, species, frames)."""
        result = self.head(frames if self.head_takes_frames else embeddings)
        if isinstance(result, Tensor):
            return result, None
        logits, frame_logits = result
        return logits, frame_logits if frame_logits.shape[1] == logits.shape[1] else frame_logits.transpose(1, 2)

    def _pooled(self, frames: Tensor) -> Tensor:
        return frames.mean(dim=2) + (frames.amax(dim=2) if self.pooling == "mean_max" else 0)

    def _try_head(self, name: str, n_species: int) -> None:
        """Run a user's head once, which also gives any lazy layers their shapes, and check what it returns."""
        with trying(f"head {name}"), torch.no_grad():
            logits, _, frame_logits = self.eval()(torch.zeros(2, 1, *self.size), with_frames=True)
        self.train()
        if logits.shape != (2, n_species) or (frame_logits is not None and frame_logits.shape[:-1] != logits.shape):
            raise UserError(
                f"Your head {name} must return logits (clips, {n_species}), or those and frame logits "
                f"(clips, species, frames). For 2 clips its logits have the shape {tuple(logits.shape)}."
            )

    def _frames_and_embeddings(self, spectrograms: Tensor) -> tuple[Tensor | None, Tensor]:
        spectrograms = spectrograms.expand(-1, self.channels, -1, -1).contiguous(memory_format=torch.channels_last)
        if self.backbone_pools:
            pooled = self.backbone(spectrograms)
            return None, pooled.mean(dim=(2, 3)) if pooled.ndim == 4 else pooled  # dropping stages may drop the pooling
        frames = self.neck(self.backbone.forward_features(spectrograms)).mean(dim=2)
        return frames, self._pooled(frames)

    @cached_property
    def has_idle_parameters(self) -> bool:
        """Whether some parameters, such as a backbone's unused last layers, get no gradient. DDP must be told."""
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        was_training = self.training
        logits, _ = self.eval()(torch.zeros(1, 1, *self.size, device=parameters[0].device))
        self.train(was_training)
        return any(gradient is None for gradient in torch.autograd.grad(logits.sum(), parameters, allow_unused=True))

    def start_from(self, weights: Weights) -> None:
        """Load weights under this network's own names, or a backbone's weights without the dropped stages."""
        if any(name.startswith("backbone.") for name in weights):
            self.load_state_dict(weights, strict=False)
        else:
            self.backbone.load_state_dict({name: weights[name] for name in self.backbone.state_dict()})

    def on(self, device: torch.device | str) -> "AudioNetwork":
        """Move the network to `device`, in channels-last memory format."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _embedding_size(self, config: AudioConfig) -> int:
        """Find the embedding size by a trial pass, which also checks that the backbone accepts this input size."""
        size = self.size
        try:
            with torch.no_grad():
                return self.eval()._frames_and_embeddings(torch.zeros(1, 1, *size))[1].shape[1]
        except (RuntimeError, AssertionError, IndexError, AttributeError) as error:
            raise UserError(
                f"The backbone {config.backbone} cannot take {size[0]} x {size[1]} spectrograms with "
                f"pooling={config.pooling} and head={config.head} ({first_line(error)}). "
                "Change front_end, pooling, head or backbone."
            ) from None
        finally:
            self.train()


def _build_head(config: AudioConfig, features: int, n_species: int) -> nn.Module:
    if config.head == "attention":
        return AttentionHead(features, n_species)
    if config.head != "linear":
        head = load_user_callable("head", config.head, HEADS)
        with trying(f"head {config.head}"):
            head = head if isinstance(head, nn.Module) else head(features, n_species)
        if not isinstance(head, nn.Module):
            raise UserError(f"head={config.head} must be a torch.nn.Module, or build one from (features, species).")
        return head
    head = nn.Linear(features, n_species)
    if config.recipe != "crops" or config.loss == "softmax":
        nn.init.constant_(head.bias, RARE_LOGIT)
    return head


Network = AudioNetwork | BirdNetClassifier


def build_network(config: AudioConfig, n_species: int) -> Network:
    """Build the network that a config describes, without its pretrained weights."""
    if config.is_birdnet:
        return BirdNetClassifier(n_species, slim=config.slim, frozen_stages=config.frozen_stages)
    return AudioNetwork(config, n_species)


def starting_weights(config: AudioConfig, prefix: str = "") -> Weights | None:
    """Return the pretrained weights of the config's backbone, or None if it starts from random weights."""
    if config.weights and (path := Path(config.weights).expanduser()).is_file():
        weights = read_weights(path)
        if {"backbone", "head"} <= {name.partition(".")[0] for name in weights}:
            log.warning(f"{path} does not name its species, so the head starts anew. init_from=RUN keeps the head.")
            return inherited(AudioNetwork(config, 1), weights, path)
    return _backbone(config, prefix).starting_weights(config.pretrained, config.weights)


def inherited(
    network: Network, weights: Weights, path: Path, rows: Sequence[int | None] = (), n_species: int = 0
) -> Weights:
    """Return those of an earlier network's `weights` that fit `network`. Its whole backbone must fit.

    The earlier head had `n_species` outputs, and `rows` gives the place among them of each of the network's species.
    A species without one keeps its present weights. With no `rows`, the head is left out.
    """
    state = network.state_dict()
    kept = [(new, old) for new, old in enumerate(rows) if old is not None]
    taken = {}
    for name, own in state.items():
        if (theirs := weights.get(name)) is None or (name.startswith("head.") and not rows):
            continue
        if name.startswith("head.") and own.shape[:1] == (len(rows),) and theirs.shape == (n_species, *own.shape[1:]):
            taken[name] = own.clone()
            taken[name][[new for new, _ in kept]] = theirs[[old for _, old in kept]].to(own)
        elif own.shape == theirs.shape:
            taken[name] = theirs
        elif own.ndim == 4 and own.shape[1] == 1 and theirs.shape == (len(own), 3, *own.shape[2:]):
            taken[name] = adapt_input_conv(1, theirs)
    if unfit := [name for name in state if name not in taken and not name.startswith(("head.", "neck."))]:
        raise UserError(f"{path} is of another backbone: it lacks, or has other shapes for, {some(unfit, 2)}.")
    # A head means nothing without the neck that it was trained on.
    if {name for name in weights | state if name.startswith("neck.")} - taken.keys():
        return {name: tensor for name, tensor in taken.items() if not name.startswith(("head.", "neck."))}
    return taken


def _backbone(config: AudioConfig, prefix: str = "") -> Backbone:
    if config.backbone.lower().startswith(("birdnet", "perch")) or Path(config.backbone).expanduser().is_absolute():
        raise UserError(
            f"{config.backbone} cannot be a backbone. Give a name from timm, {BIRDNET_BACKBONE}, or the path of "
            "BirdNET v2.4's .tflite file. Any audio model can be a teacher, with --set teacher=MODEL."
        )
    front_end = config.front_end
    size = (front_end.n_mels, front_end.window_frames)
    return Backbone(config.backbone, front_end.channels, size, prefix, config.backbone_options)


def _drop_stages(backbone: Any, config: AudioConfig) -> None:
    try:
        backbone.prune_intermediate_layers([-1 - config.drop_stages], prune_norm=True)
    except (AttributeError, AssertionError, IndexError):
        raise UserError(
            f"The last {config.drop_stages} stages of {config.backbone} cannot be dropped. Use --set drop_stages=0."
        ) from None
