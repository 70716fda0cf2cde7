"""Helpers for distributed training under `torchrun`. Without `torchrun` there is one process, with rank 0."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs

from ..errors import UserError
from .hardware import Hardware
from .logging import log
from .machine import keep_freed_memory

LONGEST_WAIT = timedelta(hours=24)  # the other ranks wait while rank 0 decodes a competition's audio


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def is_rank_zero() -> bool:
    """Return whether this process is rank 0, the only one that validates, writes and logs."""
    return rank() == 0


def silence_other_ranks() -> None:
    if not is_rank_zero():
        log.setLevel(logging.ERROR)


def init_process_group(hardware: Hardware, *, idle_parameters: bool = False) -> Accelerator:
    """Join the process group, if not yet joined, and return an Accelerator on this process's device."""
    if world_size() > 1 and hardware.device == "mps":
        raise UserError("Several processes cannot share an mps device. Run without torchrun, or --set device=cpu.")
    # Accelerate keeps its first device and precision for the whole process, but a notebook may train again with others.
    AcceleratorState._reset_state(reset_partial_state=True)
    if on_cpu := hardware.device == "cpu":
        keep_freed_memory()
    handlers = [
        InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=LONGEST_WAIT),
        DistributedDataParallelKwargs(find_unused_parameters=idle_parameters),
    ]
    precision = "no" if hardware.precision == "fp32" else hardware.precision
    return Accelerator(cpu=on_cpu, mixed_precision=precision, kwargs_handlers=handlers if world_size() > 1 else None)


def barrier() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()


def any_rank(flag: bool, device: torch.device) -> bool:
    """Return whether `flag` is true in any process, so that all of them act alike."""
    if world_size() == 1:
        return flag
    torch.distributed.all_reduce(count := torch.tensor(float(flag), device=device))
    return bool(count)


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Run the block on rank 0 before the other ranks, so that it fills a cache or folder that they only read."""
    if not is_rank_zero():
        barrier()
    yield
    if is_rank_zero():
        barrier()
