"""Start ONNX Runtime sessions, with telemetry turned off."""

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
GPU_ADVICE = 'For the GPU, run: pip uninstall onnxruntime && pip install "onnxruntime-gpu[cuda,cudnn]"'
PROVIDER_OPTIONS = {CUDA: {"use_tf32": "0"}}  # TF32 keeps only 10 bits of mantissa
onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(ERRORS_ONLY)


def choose_providers(device: Device) -> tuple[str, ...]:
    """Return the execution providers for `device`, falling back to the CPU with a warning.

    A missing GPU build is not an error, because `device` may be meant for a run that is trained or blended with this.
    """
    if device in ("auto", "cuda") and CUDA in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # CUDA and cuDNN, from PyTorch or NVIDIA's wheels
        if device == "cuda" or _cuda_starts():
            return (CUDA, CPU)
        log.warning(f"ONNX Runtime could not start CUDA, so the model runs on the CPU. {GPU_ADVICE}")
    if device == "cuda":
        log.warning(f"this ONNX Runtime is built without CUDA, so the model runs on the CPU. {GPU_ADVICE}")
    elif device == "mps":
        log.warning("ONNX Runtime does not support mps, so the model runs on the CPU")
    return (CPU,)


def _cuda_starts() -> bool:
    """Run a one-node network on the GPU. A GPU build offers CUDA even on a machine that cannot run it."""
    import numpy as np
    from onnx import TensorProto, helper  # slow to import

    inputs, outputs = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, 1, 1])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Conv", ["x", "x"], ["y"])], "trial", inputs, outputs)
    network = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    try:
        start_session(network.SerializeToString(), 1, (CUDA, CPU)).run(None, {"x": np.ones((1, 1, 1, 1), np.float32)})
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True


def device_name(providers: Sequence[str]) -> str:
    return "CPU" if providers[0] == CPU else "GPU"


def open_session(path: Path, threads: int = 0, providers: Sequence[str] = (CPU,), *, by_path: bool = False) -> Any:
    """Start a session, or raise a UserError. With `threads` 0, a call uses every core. Load large files `by_path`."""
    try:
        return start_session(path if by_path else path.read_bytes(), threads, providers)
    except UnusableNetwork as error:
        raise UserError(f"{path} is not a model that ONNX Runtime can open ({error}). Get a new copy.") from None


class UnusableNetwork(Exception):
    """The error raised when ONNX Runtime cannot open a network. The message gives the reason."""


def start_session(
    network: Path | bytes, threads: int, providers: Sequence[str] = (CPU,), batch_size: int | None = None
) -> Any:
    """Start a session, or raise UnusableNetwork. Pass a large network as a path, since a session keeps its bytes.

    `batch_size` fixes the axis called `batch`, which lets ONNX Runtime optimise more of the graph in advance.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if batch_size:
        options.add_free_dimension_override_by_name("batch", batch_size)
    settings = [PROVIDER_OPTIONS.get(name, {}) for name in providers]
    try:
        session = onnxruntime.InferenceSession(network, options, list(providers), settings)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UnusableNetwork(first_line(error)) from None
    if providers[0] not in session.get_providers():
        raise UserError("ONNX Runtime could not start CUDA. Check the GPU's driver and cuDNN, or use --device cpu.")
    session.disable_fallback()
    return session
