"""A network in training, on disk: weights, optimiser and position. Random state follows from the position."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .errors import UserError, first_line
from .storage import FORMAT_VERSION, check_version, replacing

EVERY_S = 60.0  # within an epoch
TRAINING_PER_SAVING = 20  # so that large weights or a slow disk cost at most a twentieth of the time
History = list[dict[str, float]]


@dataclass
class Position:
    step: int = 0
    epoch_loss: float = 0.0  # summed over the epoch's steps so far
    history: History = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)  # of fp16 gradients


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self._saved_at, self._took_s = path, time.monotonic(), 0.0

    def is_due(self, *, epoch_ended: bool) -> bool:
        return time.monotonic() - self._saved_at >= max(
            TRAINING_PER_SAVING * self._took_s, 0 if epoch_ended else EVERY_S
        )

    def save(self, modules: nn.Module, optimizer: torch.optim.Optimizer, position: Position) -> None:
        """Weights that are no longer finite never replace good ones."""
        began, tensors = time.monotonic(), dict(modules.state_dict())
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            return
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        # Copies, because networks may share one tensor under two names.
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        with replacing(self.path, durable=True) as draft:
            try:
                save_file(
                    tensors, draft, {"format_version": str(FORMAT_VERSION), "position": json.dumps(asdict(position))}
                )
            except SafetensorError as error:
                raise UserError(f"{self.path} cannot be written ({first_line(error)}). Is the disk full?") from None
        self._saved_at, self._took_s = time.monotonic(), time.monotonic() - began

    def restore(self, modules: nn.Module, optimizer: torch.optim.Optimizer) -> Position:
        if not self.path.exists():
            return Position()
        try:
            with safe_open(self.path, "pt") as file:
                notes = file.metadata()
            tensors = load_file(self.path)
        except SafetensorError:
            raise UserError(f"{self.path} is damaged. Delete it, and that network starts again.") from None
        check_version(self.path, int(notes["format_version"]))
        modules.load_state_dict({name: tensors[name] for name in modules.state_dict()})
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        states: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if name.startswith("optimizer."):
                _, index, part = name.split(".")
                # The fused optimiser walks raw memory, so moments must be laid out like their parameter.
                like = torch.empty_like(parameters[int(index)] if tensor.ndim else tensor)
                states.setdefault(int(index), {})[part] = like.copy_(tensor)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
        return Position(**json.loads(notes["position"]))
