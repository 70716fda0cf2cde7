"""An ONNX graph, written one node at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

OPSET = 17
IR_VERSION = 8


class OnnxBuilder:
    """Shapes leave out the batch, which can have any size."""

    def __init__(self, input_name: str, input_shape: Sequence[int]) -> None:
        graph = helper.make_graph([], "fieldmark", [_batch_of(input_name, input_shape)], [])
        self._model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)

    def add(self, kind: str, *inputs: str | np.ndarray | float | list[int], **attributes: Any) -> str:
        """Add a node, and return its output's name. Inputs that are not names become float32 or int64 constants."""
        names = [value if isinstance(value, str) else self.constant(_usual_type(value)) for value in inputs]
        output = f"{kind}_{len(self._model.graph.node)}"
        self._model.graph.node.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def add_output(self, name: str, value: str, shape: Sequence[int]) -> None:
        self._model.graph.node.append(helper.make_node("Identity", [value], [name]))
        self._model.graph.output.append(_batch_of(name, shape))

    def serialise(self) -> bytes:
        return self._model.SerializeToString()

    def constant(self, values: np.ndarray) -> str:
        name = f"constant_{len(self._model.graph.initializer)}"
        self._model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name


def _usual_type(value: np.ndarray | float | list[int]) -> np.ndarray:
    values = np.asarray(value)
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)


def _batch_of(name: str, shape: Sequence[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
