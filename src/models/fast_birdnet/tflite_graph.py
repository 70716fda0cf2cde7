"""Parse a TensorFlow Lite file into operations and constants that can be traced backwards from its output."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

OPERATION_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
DTYPES = {schema.TensorType.FLOAT32: "<f4", schema.TensorType.FLOAT16: "<f2", schema.TensorType.INT32: "<i4"}
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


class UnrecognisedGraph(Exception):
    """The error for a graph that the converter does not recognise as BirdNET v2.4. LiteRT may still run it."""


def require(condition: object, problem: str) -> None:
    """Raise UnrecognisedGraph with the message `problem` unless `condition` is true."""
    if not condition:
        raise UnrecognisedGraph(problem)


@dataclass(frozen=True)
class Operation:
    kind: str
    inputs: tuple[int, ...]
    output: int
    options: Any


class TfliteGraph:
    """The graph of a .tflite file. Tensors are identified by index, and constants are views of `content`."""

    def __init__(self, content: bytes) -> None:
        require(content[4:8] == b"TFL3", "it is not a TensorFlow Lite file")
        model = schema.ModelT.InitFromPackedBuf(content)
        graph = model.subgraphs[0]
        require(len(graph.inputs) == len(graph.outputs) == 1, "it does not have one input and one output")
        self.input = int(graph.inputs[0])
        self.output = int(graph.outputs[0])
        self._tensors = graph.tensors
        self._buffers = model.buffers
        kinds = [
            OPERATION_NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode), "an unknown operation")
            for code in model.operatorCodes
        ]
        self.operations = [
            Operation(kinds[op.opcodeIndex], tuple(map(int, op.inputs)), int(op.outputs[0]), op.builtinOptions)
            for op in graph.operators
        ]
        self._producers = {operation.output: operation for operation in self.operations}

    def shape(self, tensor: int) -> tuple[int, ...]:
        """Return the tensor's declared shape, in which a size that is only known at run time is 1."""
        shape = self._tensors[tensor].shape
        return () if shape is None else tuple(map(int, shape))

    def is_constant(self, tensor: int) -> bool:
        data = self._buffers[self._tensors[self._before_dequantize(tensor)].buffer].data
        return data is not None and len(data) > 0

    def constant(self, tensor: int) -> np.ndarray:
        require(self.is_constant(tensor), f"tensor {tensor} is not a constant")
        stored = self._tensors[self._before_dequantize(tensor)]
        require(stored.type in DTYPES and stored.sparsity is None, "its weights are quantised or sparse")
        values = np.frombuffer(self._buffers[stored.buffer].data, DTYPES[stored.type]).reshape(self.shape(tensor))
        return values.astype(np.float32) if values.dtype == np.float16 else values

    def producer(self, tensor: int, kind: str | None = None) -> Operation:
        """Return the operation that computes `tensor`. If `kind` is given, skip reshapes and require that kind."""
        require(tensor in self._producers, f"nothing computes tensor {tensor}")
        operation = self._producers[tensor]
        if kind is not None and operation.kind in RESHAPES:
            return self.producer(operation.inputs[0], kind)
        require(kind in (None, operation.kind), f"it has {operation.kind} where {kind} is expected")
        return operation

    def with_constant(self, tensor: int, kind: str) -> tuple[int, np.ndarray]:
        """Return the variable input and the constant value of the `kind` operation that computes `tensor`."""
        operation = self.producer(tensor, kind)
        require(not getattr(operation.options, "fusedActivationFunction", 0), f"its {kind} has an activation")
        variable, constant = operation.inputs[:2]
        if kind in ("ADD", "MUL") and self.is_constant(variable):
            variable, constant = constant, variable
        return variable, self.constant(constant)

    def _before_dequantize(self, tensor: int) -> int:
        """Return the tensor that stores the data of `tensor`. FP16 files widen each constant with a DEQUANTIZE."""
        operation = self._producers.get(tensor)
        return operation.inputs[0] if operation and operation.kind == "DEQUANTIZE" else tensor
