"""Detectors of `transformers`: build an RT-DETR, load any published one, and save it in their own layout."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..common.boxes import category_key
from ..common.logging import log
from ..common.storage import replacing_folder
from ..errors import UserError, first_line, needing, some
from ..model_zoo import Backbone, check_backbone, timm_name
from ..schema import DetectorConfig
from . import run_folder

with needing("transformers", "vision"):
    import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
PREPROCESSOR = "preprocessor_config.json"
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_DEVIATION = [0.229, 0.224, 0.225]
RARE = 0.01  # the chance that a query starts with


@dataclass(frozen=True)
class _BackboneStart:
    backbone: str
    pretrained: bool
    weights: str | None


class DetectorNetwork(nn.Module):
    """Images (n, 3, height, width) from 0 to 255 in; `preparation` is the publisher's description of its input."""

    has_idle_parameters = True  # a batch without boxes trains no box head
    mean: Tensor
    deviation: Tensor

    def __init__(self, detector: Any, preparation: dict[str, Any]) -> None:
        super().__init__()
        self.detector = detector
        self.preparation = preparation
        self.categories = tuple(detector.config.id2label[at] for at in range(detector.config.num_labels))
        scaled = preparation.get("do_normalize", not detector.config.model_type.startswith(("rt_detr", "d_fine")))
        mean = preparation.get("image_mean", IMAGENET_MEAN) if scaled else [0.0] * 3
        deviation = preparation.get("image_std", IMAGENET_DEVIATION) if scaled else [1.0] * 3
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor, labels: list[dict[str, Tensor]] | None = None) -> Any:
        pixels = ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        return self.detector(pixel_values=pixels, labels=labels)

    def queries(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Scores (n, queries, categories) and centred boxes (n, queries, 4)."""
        output = self(images)
        logits = output.logits.float()
        boxes = output.pred_boxes.float()
        if logits.shape[-1] == len(self.categories):
            return logits.sigmoid(), boxes
        scores = logits.softmax(dim=-1)[..., :-1]  # DETR's last class is "nothing", and a query has one category
        return scores * (scores == scores.amax(dim=-1, keepdim=True)), boxes

    def save(self, folder: Path, size_px: int) -> None:
        with replacing_folder(folder) as draft:
            self.detector.to(memory_format=torch.contiguous_format).save_pretrained(draft)
            preparation = self.preparation | {"size": {"height": size_px, "width": size_px}}
            (draft / PREPROCESSOR).write_text(json.dumps(preparation, indent=2), encoding="utf-8")


def load_detector(source: str | Path, way_out: str, **changes: Any) -> DetectorNetwork:
    """By a name on the model hub, or from a folder or run. No code of its publisher's is run."""
    path = Path(source).expanduser()
    if run_folder.kind_of(path):
        run_folder.check_weights(run_folder.open_run_of(DetectorConfig, path))
        path = path / run_folder.WEIGHTS
    if path.exists():
        wanted = {"config.json": ["config.json"], "model.safetensors": ["*.safetensors", "pytorch_model*.bin"]}
        if lacks := [name for name, patterns in wanted.items() if not any(any(path.glob(each)) for each in patterns)]:
            raise UserError(f"{path} is not a folder with a transformers detector: it lacks {some(lacks)}. {way_out}")
    name = str(path) if path.exists() else Path(source).as_posix()
    try:
        detector, loading = transformers.AutoModelForObjectDetection.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, dtype=torch.float32, **changes
        )
    except Exception as error:  # hubs, HTTP clients and architectures each have their own errors
        if path.exists():
            raise UserError(f"{path} cannot be loaded as a detector: {first_line(error)}") from None
        raise UserError(
            f"{name} is no folder, and no detector that could be downloaded ({type(error).__name__}). {way_out}"
        ) from None
    if missing := sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key):
        raise UserError(f"{name} lacks weights for {some(missing, 3)}, so it would detect at random.")
    try:
        preparation = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        log.warning(f"{name} has no {PREPROCESSOR}, so its architecture's usual input is assumed. Copy that file too.")
        preparation = {}
    return DetectorNetwork(detector, preparation)


def starting_network(config: DetectorConfig, categories: Sequence[str]) -> DetectorNetwork:
    """A pretrained detector keeps its own categories where they hold those of the data."""
    network = _new_rt_detr(config, categories) if config.weights is None else _pretrained(config.weights, categories)
    if config.matching == "many" and not network.detector.config.model_type.startswith("rt_detr"):
        raise UserError(f"matching=many needs an RT-DETR, and {config.weights} is none. Use --set matching=one.")
    for name, parameter in network.named_parameters():
        if config.frozen_stages and ".backbone." in name:
            stage = re.search(r"\.layer(\d)\.|\.stages\.(\d)\.", name)
            if not stage or int(stage[1] or int(stage[2]) + 1) <= config.frozen_stages:
                parameter.requires_grad_(False)
    return network


def _pretrained(weights: str, categories: Sequence[str]) -> DetectorNetwork:
    way_out = (
        f"Give a local copy with --set weights=FOLDER; it needs config.json, model.safetensors and {PREPROCESSOR}. "
        "Or start from an ImageNet backbone with --set weights=none."
    )
    network = load_detector(weights, way_out)
    known = set(map(category_key, network.categories))
    if new := [name for name in categories if category_key(name) not in known]:
        log.warning(f"{weights} does not know {some(new)}, so its class heads start afresh with the data's categories")
        return load_detector(weights, way_out, ignore_mismatched_sizes=True, **_labels(categories))
    return network


def _new_rt_detr(config: DetectorConfig, categories: Sequence[str]) -> DetectorNetwork:
    check_backbone(config.backbone)
    width = config.width
    backbone = Backbone(config.backbone, 3, (config.size_px, config.size_px))
    if config.queries > 21 * (config.size_px // 32) ** 2:
        raise UserError(
            f"Images of {config.size_px} pixels have no {config.queries} places for queries. Lower queries."
        )
    settings = transformers.RTDetrConfig(
        backbone_config=transformers.AutoConfig.for_model(
            "timm_backbone", backbone=timm_name(config.backbone), out_indices=[-3, -2, -1]
        ),
        freeze_backbone_batch_norms=False,
        encoder_in_channels=[width] * 3,
        encoder_hidden_dim=width,
        encoder_ffn_dim=4 * width,
        encoder_attention_heads=width // 32,
        hidden_expansion=1.0 if width >= 256 else 0.5,
        d_model=width,
        decoder_in_channels=[width] * 3,
        decoder_ffn_dim=4 * width,
        decoder_attention_heads=width // 32,
        decoder_layers=config.decoder_layers,
        num_queries=config.queries,
        num_denoising=100 if config.matching == "one" else 0,
        initializer_bias_prior_prob=RARE,
        **_labels(categories),
    )
    try:
        detector = transformers.RTDetrForObjectDetection(settings)
    except Exception as error:  # each architecture has its own errors
        raise UserError(f"{config.backbone} cannot be an RT-DETR's backbone: {first_line(error)}") from None
    start = _BackboneStart(config.backbone, config.pretrained, config.backbone_weights)
    features: Any = detector.model.backbone.model._backbone
    if weights := backbone.starting_weights(start, option="backbone_weights"):
        # timm's feature extractor flattens `stages.0` to `stages_0`.
        by_name = {name.replace("_", "."): tensor for name, tensor in weights.items()}
        features.load_state_dict({name: by_name[name.replace("_", ".")] for name in features.state_dict()})
    scaling = {"image_mean": list(features.pretrained_cfg["mean"]), "image_std": list(features.pretrained_cfg["std"])}
    return DetectorNetwork(detector, {"image_processor_type": "RTDetrImageProcessor", "do_normalize": True, **scaling})


def _labels(categories: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(categories)), "label2id": {name: at for at, name in enumerate(categories)}}
