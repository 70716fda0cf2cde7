"""ONNX Runtime, with its telemetry off."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.logging import log
from ..errors import UserError, first_line
from ..schema import Device

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads

import onnxruntime

ERRORS_ONLY = 3
CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
PROVIDER_OPTIONS = {CUDA: {"use_tf32": "0"}}  # TF32 keeps only 10 bits of a number
onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(ERRORS_ONLY)


def choose_providers(device: Device) -> tuple[str, ...]:
    """A missing GPU build is no error, since the device may be meant for a run that trains or blends with this."""
    if device == "cuda" and CUDA in onnxruntime.get_available_providers():
        return (CUDA, CPU)
    if device == "cuda":
        log.warning(
            "this ONNX Runtime is built without CUDA, so the model runs on the CPU. "
            "For the GPU, run: pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )
    elif device == "mps":
        log.warning("ONNX Runtime has no mps, so the model runs on the CPU")
    return (CPU,)


def device_name(providers: Sequence[str]) -> str:
    return "CPU" if providers[0] == CPU else "GPU"


def open_session(path: Path, threads: int = 0, providers: Sequence[str] = (CPU,)) -> Any:
    """An export's network. With 0 `threads`, one call uses every core."""
    try:
        return start_session(path.read_bytes(), threads, providers)
    except UnusableNetwork as error:
        raise UserError(f"{path} is damaged ({error}). Export the run again.") from None


class UnusableNetwork(Exception):
    """ONNX Runtime cannot open it. The message is its reason."""


def start_session(
    network: Path | bytes, threads: int, providers: Sequence[str] = (CPU,), batch_size: int | None = None
) -> Any:
    """A session keeps the bytes that it is given, so a large network comes as a path.

    `batch_size` fixes the axis called `batch`, which lets more of the graph be worked out ahead.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if batch_size:
        options.add_free_dimension_override_by_name("batch", batch_size)
    settings = [PROVIDER_OPTIONS.get(name, {}) for name in providers]
    try:
        session = onnxruntime.InferenceSession(network, options, list(providers), settings)
    except Exception as error:  # its errors share no base class
        raise UnusableNetwork(first_line(error)) from None
    if providers[0] not in session.get_providers():
        raise UserError("ONNX Runtime could not start CUDA. Check the GPU's driver and cuDNN, or use --device cpu.")
    session.disable_fallback()
    return session
