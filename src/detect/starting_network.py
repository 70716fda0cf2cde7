"""The network that a detector run starts from: a pretrained detector, or a new RT-DETR on a pretrained backbone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log as ln
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from timm.layers import resample_abs_pos_embed, resample_patch_embed
from torch import nn

from ..common.boxes import category_key
from ..common.logging import log
from ..errors import UserError, first_line, some
from ..model_zoo import HUB_WEIGHTS_FILE, Backbone, check_backbone, read_weights, timm_name
from ..models.vision.detector import IMAGENET_DEVIATION, IMAGENET_MEAN, PREPROCESSOR, DetectorNetwork, load_detector
from ..schema import DetectorConfig

RARE = 0.01  # the chance that a query starts with
RARE_LOGIT = ln(RARE / (1 - RARE))
DINOV2 = "facebook/dinov2-"
RELEASED_BACKBONE = "timm/resnet18.a1_in1k"
PATCH_PX = 16  # DINOv2's own 14 would not divide the sizes that an RT-DETR takes
STAGES = 4
CLASS_HEADS = re.compile(r"(class_embed\.\d+|enc_score_head)$")  # those with a sigmoid; DETR's has a softmax
FIRST_RIGHT_LOSS = Version("5.18")  # earlier transformers count the denoising queries in RT-DETR's main loss


@dataclass(frozen=True)
class _BackboneStart:
    backbone: str
    pretrained: bool
    weights: str | None


def with_backbone_of_its_weights(config: DetectorConfig) -> DetectorConfig:
    """`rtdetr_laptop` was released on ResNet-18, so commands give it a copy of those weights and name no backbone."""
    if config.weights or not config.backbone_weights or not config.backbone.startswith(DINOV2):
        return config
    path = Path(config.backbone_weights).expanduser()
    file = path / HUB_WEIGHTS_FILE if path.is_dir() else path
    if not file.is_file() or "layer1.0.conv1.weight" not in read_weights(file):
        return config
    log.warning(f"{path} holds a ResNet, so that is the backbone. {config.backbone} would find more birds.")
    return replace(config, backbone=RELEASED_BACKBONE)


def starting_network(config: DetectorConfig, categories: Sequence[str]) -> DetectorNetwork:
    """A pretrained detector keeps its own categories where they hold those of the data."""
    network = _new_rt_detr(config, categories) if config.weights is None else _pretrained(config.weights, categories)
    settings = network.detector.config
    if config.matching == "many" and not settings.model_type.startswith("rt_detr"):
        raise UserError(f"matching=many needs an RT-DETR, and {config.weights} is none. Use --set matching=one.")
    denoises = config.matching == "one" and bool(getattr(settings, "num_denoising", None))
    if denoises and Version(transformers.__version__) < FIRST_RIGHT_LOSS:
        raise UserError(
            f"transformers {transformers.__version__} computes this detector's loss wrongly. "
            f'Run: pip install "transformers>={FIRST_RIGHT_LOSS}"'
        )
    if config.frozen_stages:
        _freeze(network, config.frozen_stages)
    return network


def _freeze(network: DetectorNetwork, stages: int) -> None:
    """A vision transformer's stage is a quarter of its blocks."""
    blocks = getattr(getattr(network.detector.config, "backbone_config", None), "num_hidden_layers", STAGES)
    for name, parameter in network.named_parameters():
        stage = 0
        if found := re.search(r"\.layer(\d)\.", name):
            stage = int(found[1])
        elif found := re.search(r"\.stages\.(\d)\.", name):
            stage = int(found[1]) + 1
        elif found := re.search(r"\.layer\.(\d+)\.", name):
            stage = int(found[1]) * STAGES // blocks + 1
        if ".backbone." in name and stage <= stages:
            parameter.requires_grad_(False)


def _pretrained(weights: str, categories: Sequence[str]) -> DetectorNetwork:
    way_out = (
        f"Give a local copy with --set weights=FOLDER; it needs config.json, model.safetensors and {PREPROCESSOR}. "
        "Or start from a pretrained backbone with --set weights=none."
    )
    network = load_detector(weights, way_out)
    known = set(map(category_key, network.categories))
    if new := [name for name in categories if category_key(name) not in known]:
        log.warning(f"{weights} does not know {some(new)}, so its class heads start afresh with the data's categories")
        network = load_detector(weights, way_out, ignore_mismatched_sizes=True, **_labels(categories))
        _reset_class_heads(network.detector)
    return network


def _new_rt_detr(config: DetectorConfig, categories: Sequence[str]) -> DetectorNetwork:
    check_backbone(config.backbone)
    if config.backbone.startswith(DINOV2):
        detector = _on_dinov2(config, categories)
        mean, deviation = IMAGENET_MEAN, IMAGENET_DEVIATION
    else:
        detector = _on_timm(config, categories)
        published = detector.model.backbone.model._backbone.pretrained_cfg
        mean, deviation = list(published["mean"]), list(published["std"])
    _initialise(detector)
    scaling = {"do_normalize": True, "image_mean": mean, "image_std": deviation}
    network = DetectorNetwork(detector, {"image_processor_type": "RTDetrImageProcessor", **scaling})
    places = sum((config.size_px // stride) ** 2 for stride in detector.config.feat_strides)
    if config.queries > places:
        log.warning(f"images of {config.size_px} pixels have places for {places} queries, so there are no more")
    network.query_counts = (min(config.queries, places), min(config.inference_queries or config.queries, places))
    return network.train()


def _on_timm(config: DetectorConfig, categories: Sequence[str]) -> Any:
    """The published layout, on the last three stages."""
    settings = transformers.AutoConfig.for_model(
        "timm_backbone", backbone=timm_name(config.backbone), out_indices=[-3, -2, -1]
    )
    detector = _rt_detr(config, categories, settings, strides=[8, 16, 32])
    features = detector.model.backbone.model._backbone
    backbone = Backbone(config.backbone, 3, (config.size_px, config.size_px))
    start = _BackboneStart(config.backbone, config.pretrained, config.backbone_weights)
    if weights := backbone.starting_weights(start, option="backbone_weights"):
        # timm's feature extractor flattens `stages.0` to `stages_0`.
        by_name = {name.replace("_", "."): tensor for name, tensor in weights.items()}
        features.load_state_dict({name: by_name[name.replace("_", ".")] for name in features.state_dict()})
    return detector


def _on_dinov2(config: DetectorConfig, categories: Sequence[str]) -> Any:
    """On one feature map, as a vision transformer has no pyramid."""
    published = _published_dinov2(config)
    settings = published.config
    blocks = config.backbone_blocks or settings.num_hidden_layers
    if blocks > settings.num_hidden_layers:
        raise UserError(f"{config.backbone} has {settings.num_hidden_layers} blocks. Lower backbone_blocks.")
    own = transformers.Dinov2Config(
        hidden_size=settings.hidden_size,
        num_attention_heads=settings.num_attention_heads,
        num_hidden_layers=blocks,
        out_indices=[blocks],
        image_size=config.size_px,
        patch_size=PATCH_PX,
    )
    detector = _rt_detr(config, categories, own, strides=[PATCH_PX])
    weights = published.state_dict()
    positions = "embeddings.position_embeddings"
    weights[positions] = resample_abs_pos_embed(weights[positions], [config.size_px // PATCH_PX] * 2)
    patches = "embeddings.patch_embeddings.projection.weight"
    weights[patches] = resample_patch_embed(weights[patches], [PATCH_PX] * 2)
    features = detector.model.backbone.model
    features.load_state_dict({name: weights[name] for name in features.state_dict()})
    return detector


def _published_dinov2(config: DetectorConfig) -> Any:
    if not config.pretrained:
        shape = Backbone(config.backbone, 3, (config.size_px, config.size_px)).build()
        heads = shape.blocks[0].attn.num_heads
        sizes = {"hidden_size": shape.embed_dim, "num_attention_heads": heads, "num_hidden_layers": len(shape.blocks)}
        return transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    source = config.backbone_weights or config.backbone
    try:
        network, loading = transformers.Dinov2Model.from_pretrained(
            source, output_loading_info=True, dtype=torch.float32
        )
    except Exception as error:  # hubs and HTTP clients each have their own errors
        raise UserError(
            f"The pretrained weights of {source} could not be loaded ({type(error).__name__}). Give a local copy with "
            "--set backbone_weights=FOLDER, which needs config.json and model.safetensors, or start from random ones "
            "with --set pretrained=false."
        ) from None
    if loading["missing_keys"]:
        raise UserError(f"{source} is no DINOv2: it lacks weights for {some(sorted(loading['missing_keys']), 3)}.")
    return network


def _rt_detr(config: DetectorConfig, categories: Sequence[str], backbone: Any, strides: list[int]) -> Any:
    width = config.width
    levels = len(strides)
    settings = transformers.RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        feat_strides=strides,
        num_feature_levels=levels,
        encode_proj_layers=[levels - 1],
        encoder_in_channels=[width] * levels,
        encoder_hidden_dim=width,
        encoder_ffn_dim=4 * width,
        encoder_attention_heads=width // 32,
        hidden_expansion=1.0 if width >= 256 else 0.5,
        d_model=width,
        decoder_in_channels=[width] * levels,
        decoder_ffn_dim=4 * width,
        decoder_attention_heads=width // 32,
        decoder_layers=config.decoder_layers,
        num_queries=config.queries,
        num_denoising=100 if config.matching == "one" else 0,
        initializer_bias_prior_prob=RARE,
        **_labels(categories),
    )
    try:
        return transformers.RTDetrForObjectDetection(settings)
    except Exception as error:  # each architecture has its own errors
        raise UserError(f"{config.backbone} cannot be an RT-DETR's backbone: {first_line(error)}") from None


def _initialise(detector: Any) -> None:
    """As RT-DETR's authors do. transformers draws nearly every weight from N(0, 0.01), batch norms' included."""
    for name, module in detector.named_modules():
        # Deformable attention already starts as published.
        if ".backbone." in name or ".encoder_attn." in name:
            continue
        if isinstance(module, nn.BatchNorm2d | nn.Conv2d | nn.Linear):
            module.reset_parameters()
        if re.search(r"self_attn\.[qkv]_proj$|enc_output\.0$|query_pos_head.*\d$|decoder_input_proj\.\d\.0$", name):
            nn.init.xavier_uniform_(module.weight)
        if re.search(r"(bbox_embed\.\d+|enc_bbox_head)\.layers\.2$", name):
            nn.init.zeros_(module.weight)
            nn.init.zeros_(module.bias)
    _reset_class_heads(detector)


def _reset_class_heads(detector: nn.Module) -> None:
    for name, module in detector.named_modules():
        if isinstance(module, nn.Linear) and CLASS_HEADS.search(name):
            module.reset_parameters()
            nn.init.constant_(module.bias, RARE_LOGIT)


def _labels(categories: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(categories)), "label2id": {name: at for at, name in enumerate(categories)}}
