"""Move weights between networks and files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from .errors import UserError, some
from .storage import replacing

Weights = dict[str, Tensor]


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
    # Copies, because networks may share one tensor under two names.
    tensors = {
        name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in module.state_dict().items()
    }
    with replacing(path, durable=True) as draft:
        draft.write_bytes(save(tensors))
