"""The network that a detector run starts from: a pretrained detector, or a new RT-DETR on a pretrained backbone."""

import re
from collections.abc import Sequence
from dataclasses import replace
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
from ..model_zoo import DETR, HUB_WEIGHTS_FILE, Backbone, check_backbone, read_weights, timm_name
from ..models.vision.detector import IMAGENET_DEVIATION, IMAGENET_MEAN, PREPROCESSOR, DetectorNetwork, load_detector
from ..schema import DetectorConfig

PRIOR_PROBABILITY = 0.01  # a query's class probability before training
PRIOR_LOGIT = ln(PRIOR_PROBABILITY / (1 - PRIOR_PROBABILITY))
DINOV2 = "facebook/dinov2-"
BACKBONE_BY_TENSOR = {"embeddings.cls_token": f"{DINOV2}small", "layer1.0.conv1.weight": "timm/resnet18.a1_in1k"}
PATCH_PX = 16  # DINOv2's own 14 would not divide the sizes that an RT-DETR takes
STAGES = 4
CLASS_HEADS = re.compile(r"(class_embed\.\d+|enc_score_head)$")  # sigmoid heads only; DETR's uses a softmax
LOSS_FIXED_IN = Version("5.18")  # earlier transformers count the denoising queries in RT-DETR's main loss


def match_backbone_to_weights(config: DetectorConfig) -> DetectorConfig:
    """Change the config's backbone to DINOv2 or ResNet-18 if `backbone_weights` holds that architecture."""
    is_hub_model = config.backbone == DETR or config.backbone.startswith(DINOV2)
    if config.weights or not config.backbone_weights or not is_hub_model:
        return config
    path = Path(config.backbone_weights).expanduser()
    file = path / HUB_WEIGHTS_FILE if path.is_dir() else path
    tensors = read_weights(file) if file.is_file() else {}
    held = next((backbone for name, backbone in BACKBONE_BY_TENSOR.items() if name in tensors), config.backbone)
    # The tensors' names do not tell the sizes of DINOv2 apart, so the config's size stands.
    if held == config.backbone or (held.startswith(DINOV2) and config.backbone.startswith(DINOV2)):
        return config
    log.warning(f"{path} holds the weights of {held}, so that is the backbone. {DETR} would find more birds.")
    return replace(config, backbone=held)


def starting_network(config: DetectorConfig, categories: Sequence[str]) -> DetectorNetwork:
    """Build the network to train. A pretrained detector keeps its categories if they include all of the data's."""
    network = _new_rt_detr(config, categories) if config.weights is None else _pretrained(config.weights, categories)
    settings = network.detector.config
    if config.matching == "many" and not settings.model_type.startswith("rt_detr"):
        raise UserError(f"matching=many needs an RT-DETR, and {config.weights} is not one. Use --set matching=one.")
    denoises = config.matching == "one" and bool(getattr(settings, "num_denoising", None))
    if denoises and Version(transformers.__version__) < LOSS_FIXED_IN:
        raise UserError(
            f"transformers {transformers.__version__} computes this detector's loss wrongly. "
            f'Run: pip install "transformers>={LOSS_FIXED_IN}"'
        )
    if config.frozen_stages:
        _freeze(network, config.frozen_stages)
    return network


def _freeze(network: DetectorNetwork, stages: int) -> None:
    """Freeze the backbone's stem and first `stages` stages. A vision transformer's stage is a quarter of its blocks."""
    blocks = getattr(getattr(network.detector.config, "backbone_config", None), "num_hidden_layers", STAGES)
    for name, parameter in network.named_parameters():
        stage = 0
        if match := re.search(r"\.layer(\d)\.", name):
            stage = int(match[1])
        elif match := re.search(r"\.stages\.(\d)\.", name):
            stage = int(match[1]) + 1
        elif match := re.search(r"\.layer\.(\d+)\.", name):
            stage = int(match[1]) * STAGES // blocks + 1
        if ".backbone." in name and stage <= stages:
            parameter.requires_grad_(False)


def _pretrained(weights: str, categories: Sequence[str]) -> DetectorNetwork:
    """Load a pretrained detector, and give it new class heads if it lacks any of `categories`."""
    advice = (
        f"Give a local copy with --set weights=FOLDER; it needs config.json, model.safetensors and {PREPROCESSOR}. "
        "Or start from a pretrained backbone with --set weights=none."
    )
    network = load_detector(weights, advice)
    known = set(map(category_key, network.categories))
    if new := [name for name in categories if category_key(name) not in known]:
        log.warning(f"{weights} does not know {some(new)}, so its class heads are reset for the data's categories")
        network = load_detector(weights, advice, ignore_mismatched_sizes=True, **_label_maps(categories))
        _reset_class_heads(network.detector)
    return network


def _new_rt_detr(config: DetectorConfig, categories: Sequence[str]) -> DetectorNetwork:
    check_backbone(config.backbone)
    if config.backbone.startswith(DINOV2):
        detector = _rt_detr_on_dinov2(config, categories)
        mean, deviation = IMAGENET_MEAN, IMAGENET_DEVIATION
    else:
        if config.backbone_blocks:
            log.warning(f"backbone_blocks has no effect, as {config.backbone} is not a DINOv2")
        detector = _rt_detr_on_timm(config, categories)
        published = detector.model.backbone.model._backbone.pretrained_cfg
        mean, deviation = list(published["mean"]), list(published["std"])
    _initialise(detector)
    scaling = {"do_normalize": True, "image_mean": mean, "image_std": deviation}
    network = DetectorNetwork(detector, {"image_processor_type": "RTDetrImageProcessor", **scaling})
    positions = sum((config.size_px // stride) ** 2 for stride in detector.config.feat_strides)
    if config.queries > positions:
        log.warning(f"queries is capped at {positions}, the number of feature positions at {config.size_px} pixels")
    network.query_counts = (min(config.queries, positions), min(config.inference_queries or config.queries, positions))
    return network.train()


def _rt_detr_on_timm(config: DetectorConfig, categories: Sequence[str]) -> Any:
    """Build an RT-DETR in the published layout, on the last three stages of a timm backbone."""
    settings = transformers.AutoConfig.for_model(
        "timm_backbone", backbone=timm_name(config.backbone), out_indices=[-3, -2, -1]
    )
    detector = _rt_detr(config, categories, settings, strides=[8, 16, 32])
    features = detector.model.backbone.model._backbone
    backbone = Backbone(config.backbone, 3, (config.size_px, config.size_px))
    if weights := backbone.starting_weights(config.pretrained, config.backbone_weights, option="backbone_weights"):
        # timm's feature extractor flattens `stages.0` to `stages_0`.
        by_name = {name.replace("_", "."): tensor for name, tensor in weights.items()}
        features.load_state_dict({name: by_name[name.replace("_", ".")] for name in features.state_dict()})
    return detector


def _rt_detr_on_dinov2(config: DetectorConfig, categories: Sequence[str]) -> Any:
    """Build an RT-DETR on DINOv2's single feature map, as a vision transformer has no feature pyramid."""
    published = _published_dinov2(config)
    settings = published.config
    blocks = config.backbone_blocks or settings.num_hidden_layers
    if blocks > settings.num_hidden_layers:
        raise UserError(f"{config.backbone} has {settings.num_hidden_layers} blocks. Lower backbone_blocks.")
    backbone_settings = transformers.Dinov2Config(
        hidden_size=settings.hidden_size,
        num_attention_heads=settings.num_attention_heads,
        num_hidden_layers=blocks,
        out_indices=[blocks],
        image_size=config.size_px,
        patch_size=PATCH_PX,
    )
    detector = _rt_detr(config, categories, backbone_settings, strides=[PATCH_PX])
    weights = published.state_dict()
    positions = "embeddings.position_embeddings"
    weights[positions] = resample_abs_pos_embed(weights[positions], [config.size_px // PATCH_PX] * 2)
    patches = "embeddings.patch_embeddings.projection.weight"
    weights[patches] = resample_patch_embed(weights[patches], [PATCH_PX] * 2)
    features = detector.model.backbone.model
    features.load_state_dict({name: weights[name] for name in features.state_dict()})
    return detector


def _published_dinov2(config: DetectorConfig) -> Any:
    """Load the published DINOv2, or build one of its size with random weights if `pretrained` is false."""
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
        raise UserError(f"{source} is not a DINOv2: it lacks weights for {some(sorted(loading['missing_keys']), 3)}.")
    return network


def _rt_detr(config: DetectorConfig, categories: Sequence[str], backbone: Any, strides: list[int]) -> Any:
    """Build an untrained RT-DETR of the config's size, given a backbone's transformers config."""
    width = config.width
    levels = len(strides)
    settings = transformers.RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=config.backbone == DETR and config.pretrained,  # as DETR trained it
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
        initializer_bias_prior_prob=PRIOR_PROBABILITY,
        **_label_maps(categories),
    )
    try:
        return transformers.RTDetrForObjectDetection(settings)
    except Exception as error:  # each architecture has its own errors
        raise UserError(f"{config.backbone} cannot be an RT-DETR's backbone: {first_line(error)}") from None


def _initialise(detector: Any) -> None:
    """Initialise weights as RT-DETR's authors do. transformers draws nearly all from N(0, 0.01), even batch norms'."""
    for name, module in detector.named_modules():
        # Deformable attention is already initialised as in the paper.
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
            nn.init.constant_(module.bias, PRIOR_LOGIT)


def _label_maps(categories: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(categories)), "label2id": {name: label for label, name in enumerate(categories)}}
