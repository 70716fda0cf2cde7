"""Vision transformers that are published in the layout of `transformers`, as the same networks in timm."""

import re
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed

from .weight_files import Weights

FILE = "model.safetensors"
IN_TIMM = {
    "google/vit-base-patch16-224": "vit_base_patch16_224.orig_in21k_ft_in1k",
    "facebook/dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "facebook/dinov2-base": "vit_base_patch14_dinov2.lvd142m",
    "facebook/dinov2-large": "vit_large_patch14_dinov2.lvd142m",
}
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


def fitted(weights: Weights, backbone: Any) -> Weights:
    """Under timm's names, with positions for the backbone's own grid. Other networks' weights pass unchanged."""
    if any(QUERY in name for name in weights):
        weights = _renamed(weights)
    own = getattr(backbone, "pos_embed", None)
    if isinstance(own, torch.Tensor) and own.ndim == 3 and weights.get("pos_embed", own).shape != own.shape:
        extra, grid = own.shape[1] - backbone.patch_embed.num_patches, backbone.patch_embed.grid_size
        weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], grid, num_prefix_tokens=extra)
    return weights


def _renamed(weights: Weights) -> Weights:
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
