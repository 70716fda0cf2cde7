"""Call the losses and augmentations that users define in configs.py, whichever of the usual signatures they have."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .errors import UserError
from .formats.tables import Table, parse_number
from .media.audio import padded
from .project import describe_failure, load_user_callable
from .schema import LOSS_NAMES, AudioConfig

ABSENT_LOGIT = -20.0
LABEL_PARAMETERS = ("target", "targets", "label", "labels", "y")


@contextmanager
def trying(what: str) -> Iterator[None]:
    """Turn any error in the block, which runs the user's code, into a message that names `what` and the line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Your {what} fails. {describe_failure(error, Path('configs.py'))}") from None


def _load(field: str, name: str, built_in: tuple[str, ...] = ()) -> tuple[Any, inspect.Signature]:
    """Return the hook called `name` and the signature of its call. A class is built, with no arguments."""
    hook = load_user_callable(field, name, built_in)
    with trying(f"{field} {name}"):
        hook = hook() if isinstance(hook, type) else hook
        return hook, inspect.signature(hook.forward if isinstance(hook, nn.Module) else hook)


def _required(signature: inspect.Signature) -> list[str]:
    """Name the parameters that are positional and have no default."""
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


class UserLoss(nn.Module):
    """A user's loss of `(logits, target)`, or of `(logits, target, known)`. It may also take `frame_logits`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.loss, signature = _load("loss", name, LOSS_NAMES)
        self.takes_frames = "frame_logits" in signature.parameters
        self.takes_known = len(set(_required(signature)) - {"frame_logits"}) > 2 or "known" in signature.parameters

    def forward(self, logits: Tensor, target: Tensor, known: Tensor, frame_logits: Tensor | None = None) -> Tensor:
        if not self.takes_known:  # an unknown target becomes a sure and right "absent", which teaches nothing
            logits, target = logits.where(known > 0, ABSENT_LOGIT), target * known
            if frame_logits is not None:
                frame_logits = frame_logits.where(known[..., None] > 0, ABSENT_LOGIT)
        arguments = (logits, target, known) if self.takes_known else (logits, target)
        loss = self.loss(*arguments, **({"frame_logits": frame_logits} if self.takes_frames else {}))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError(f"Your loss {self.name} must return a tensor with one number, such as a mean.")
        return loss.reshape(())


class SpectrogramTransform(nn.Module):
    """A user's augmentation of `(spectrograms)` or `(spectrograms, rng)`, or of those with `targets` in between."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.transform, signature = _load("transform", name)
        required = _required(signature)
        if "sample_rate" in signature.parameters:
            raise UserError(f"{name} takes waveforms, so give it as waveform_transform.")
        self.takes_targets = len(required) > 2 or (len(required) == 2 and required[1] in LABEL_PARAMETERS)
        self.takes_rng = len(required) > 1 + self.takes_targets

    def forward(
        self, spectrograms: Tensor, target: Tensor, known: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new spectrograms, targets and mask. A target that the transform raises becomes known."""
        arguments = [spectrograms, *[target.clone()] * self.takes_targets, *[rng] * self.takes_rng]
        if not self.takes_rng:
            seed_global_generators(rng)
        result = self.transform(*arguments)
        parts = result if self.takes_targets and isinstance(result, tuple | list) else (result,)
        wanted = [tuple(spectrograms.shape), *[tuple(target.shape)] * self.takes_targets]
        if [tuple(getattr(part, "shape", ())) for part in parts] != wanted:
            what = "spectrograms and targets" if self.takes_targets else "spectrograms"
            raise UserError(f"Your transform {self.name} must return {what}, shaped as it got them: {wanted}.")
        if not self.takes_targets:
            return parts[0], target, known
        return parts[0], parts[1], torch.maximum(known, (parts[1] > target).to(known.dtype))


class WaveformTransform:
    """A config's augmentation of `(samples, sample_rate)`, such as audiomentations' `Compose`. False if none."""

    def __init__(self, config: AudioConfig) -> None:
        self.name = config.waveform_transform
        self.rate_hz = config.front_end.rate_hz

    def __bool__(self) -> bool:
        return self.name is not None

    def __getstate__(self) -> dict[str, object]:
        return {"name": self.name, "rate_hz": self.rate_hz}  # users' code cannot be pickled, so a worker loads it

    @cached_property
    def _transform(self) -> Callable[[np.ndarray, int], np.ndarray]:
        return _load("waveform_transform", str(self.name))[0]

    def __call__(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the transformed samples, cut or padded to their old length."""
        transform = self._transform  # configs.py may seed the generators when it is loaded
        seed_global_generators(rng)
        result = np.ascontiguousarray(transform(samples, self.rate_hz), np.float32)
        if result.ndim != 1 or not np.isfinite(result).all():
            raise UserError(f"Your waveform_transform {self.name} must return one row of finite samples.")
        return padded(result[: len(samples)], len(samples))


class RowWeights:
    """A user's function that takes a training table as a DataFrame, and filters or weighs its rows.

    It returns the rows to keep, with an optional `weight` column, or else a flag or a weight for each row.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.select = _load("select_rows", name)[0]

    def __call__(self, table: Table, text_columns: Sequence[str]) -> list[float]:
        """Return each row's weight, which is 0 for a row that is filtered out."""
        import pandas as pd  # slow to import

        frame = pd.DataFrame(table.rows, columns=table.header)
        texts = [table.title(name) for name in text_columns]
        for column in {*table.header} - {*texts}:
            numbers = [parse_number(cell) for cell in table.optional(column)]
            if all(
                np.isfinite(number) or not cell for number, cell in zip(numbers, table.optional(column), strict=True)
            ):
                frame[column] = numbers
        rows = pd.MultiIndex.from_frame(frame[texts])
        with trying(f"select_rows {self.name} on {table.path}"):
            result = self.select(frame.copy())
            if isinstance(result, pd.DataFrame):  # matched by name, as the function may have reset the index
                given = pd.Series(
                    np.array(result.get("weight", np.ones(len(result))), float), pd.MultiIndex.from_frame(result[texts])
                )
                weights = given.fillna(-np.inf).groupby(level=[0, 1]).sum().reindex(rows, fill_value=0).to_numpy()
            else:
                weights = np.array(result.reindex(frame.index) if isinstance(result, pd.Series) else result, float)
        if weights.shape != (len(frame),) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise UserError(
                f"Your select_rows {self.name} must return the rows to keep, or a flag or a weight for each row. "
                "No weight may be negative or NaN."
            )
        return weights.tolist()


def seed_global_generators(rng: np.random.Generator) -> None:
    """Seed Python's and numpy's global generators from `rng`, since audiomentations draws from those."""
    seed = int(rng.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
