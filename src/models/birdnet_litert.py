"""Run a .tflite file in LiteRT: a classifier on BirdNET+ V3.0, or a v2.4 graph that cannot be converted to ONNX."""

import threading
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import BuiltinOperator, Model, ModelT

from ..errors import UserError, first_line


class LiteRtNetwork:
    """A .tflite network in LiteRT, with the same interface as `fast_birdnet.BirdNetNetwork`."""

    def __init__(self, path: Path) -> None:
        self._thread_local = threading.local()
        try:
            self._content = _with_embedding(path.read_bytes())
            interpreter = self._interpreter()
        except Exception as error:  # a damaged flatbuffer can fail in any way
            raise UserError(f"{path} is not a model that LiteRT can open: {first_line(error)}") from None
        audio = interpreter.get_input_details()[0]
        logits, *_, embedding = interpreter.get_output_details()
        self.window_samples = int(audio["shape"][-1])
        self.classes = int(logits["shape"][-1])
        self._audio = audio["index"]
        self._logits = logits["index"]
        self._embedding = embedding["index"]

    def __call__(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        interpreter = self._interpreter()
        logits = []
        embeddings = []
        for window in windows:
            interpreter.set_tensor(self._audio, window[None])
            interpreter.invoke()
            logits.append(interpreter.get_tensor(self._logits)[0])
            embeddings.append(interpreter.get_tensor(self._embedding)[0])
        return np.array(logits), np.array(embeddings)

    def _interpreter(self) -> Any:
        """Return the calling thread's interpreter, creating it on first use. Threads cannot share an interpreter."""
        if not hasattr(self._thread_local, "interpreter"):
            self._thread_local.interpreter = Interpreter(model_content=self._content, num_threads=1)
            self._thread_local.interpreter.allocate_tensors()
        return self._thread_local.interpreter


def input_samples(path: Path) -> int:
    """Return how many samples a .tflite network takes, or 0 if the file is damaged."""
    try:
        graph = Model.GetRootAs(path.read_bytes()).Subgraphs(0)
        return int(graph.Tensors(graph.Inputs(0)).ShapeAsNumpy()[-1])
    except Exception:  # a damaged flatbuffer can fail in any way, and opening it says how
        return 0


def _with_embedding(model_bytes: bytes) -> bytes:
    """Return the model with its embedding as an extra output. Asking LiteRT to keep every tensor is five times slower.

    The embedding is the last pooled vector, whatever classifier follows. Without pooling, it is the last layer's input.
    """
    if model_bytes[4:8] != b"TFL3":
        raise ValueError("it is not a TensorFlow Lite file")
    model = ModelT.InitFromPackedBuf(model_bytes)
    graph = model.subgraphs[0]
    kinds = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    pooled = [op.outputs[0] for op in graph.operators if kinds[op.opcodeIndex] == BuiltinOperator.MEAN]
    vectors = [tensor for tensor in pooled if len(graph.tensors[tensor].shape) == 2]
    embedding = vectors[-1] if vectors else graph.operators[-1].inputs[0]
    # A classifier may end in its sigmoid, which would then be applied twice.
    logits_of = {
        op.outputs[0]: op.inputs[0] for op in graph.operators if kinds[op.opcodeIndex] == BuiltinOperator.LOGISTIC
    }
    graph.outputs = [*(logits_of.get(output, output) for output in graph.outputs), embedding]
    model.signatureDefs = None
    builder = flatbuffers.Builder(len(model_bytes) + 2**20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
