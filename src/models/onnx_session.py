"""ONNX Runtime on the CPU, with its telemetry off."""

import os
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads

import onnxruntime

ERRORS_ONLY = 3
onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(ERRORS_ONLY)


def open_session(path: Path, threads: int = 0) -> Any:
    """With 0 `threads`, one call uses every core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    content = path.read_bytes()
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise UserError(f"{path} is damaged ({first_line(error)}). Export the run again.") from None
