"""Write EfficientNet layers and .tflite operations as ONNX nodes, in the forms that ONNX Runtime runs fastest.

On x86, ONNX Runtime keeps tensors in a blocked layout (NCHWc) for as long as every node supports it. The odd-looking
choices here avoid the nodes that would make it convert back and forth.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from .tflite_graph import Operation, TfliteGraph, require

OPSET = 17
IR_VERSION = 8

CHANNEL_STEP = 4  # blocked convolutions need a multiple of this many channels
POOLED_CHANNEL_STEP = 16  # blocked pooling needs a multiple of this many
POOLS = {"MAX_POOL_2D": "MaxPool", "AVERAGE_POOL_2D": "AveragePool"}
ARITHMETIC = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul"}
ACTIVATIONS = {"LOGISTIC": "Sigmoid", "RELU": "Relu"}
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


class OnnxBuilder:
    """An ONNX graph under construction. Shapes leave out the batch axis, which can have any size."""

    def __init__(self, input_name: str, input_shape: Sequence[int]) -> None:
        graph = helper.make_graph([], "fieldmark", [_batched_value_info(input_name, input_shape)], [])
        self._model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)

    def add(self, kind: str, *inputs: str | np.ndarray | float | list[int], **attributes: Any) -> str:
        """Add a node, and return its output's name. Inputs that are not names become float32 or int64 constants."""
        names = [value if isinstance(value, str) else self.constant(_as_float32_or_int64(value)) for value in inputs]
        output = f"{kind}_{len(self._model.graph.node)}"
        self._model.graph.node.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def add_output(self, name: str, value: str, shape: Sequence[int]) -> None:
        self._model.graph.node.append(helper.make_node("Identity", [value], [name]))
        self._model.graph.output.append(_batched_value_info(name, shape))

    def serialise(self) -> bytes:
        return self._model.SerializeToString()

    def constant(self, values: np.ndarray) -> str:
        name = f"constant_{len(self._model.graph.initializer)}"
        self._model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name


def _as_float32_or_int64(value: np.ndarray | float | list[int]) -> np.ndarray:
    values = np.asarray(value)
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)


def _batched_value_info(name: str, shape: Sequence[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])


@dataclass(frozen=True)
class OnnxTensor:
    """An ONNX value of shape (batch, stored_channels, height, width).

    Channels past `channels` are padding, to which the next convolution gives zero weight.
    """

    name: str
    channels: int
    stored_channels: int
    height: int = 1
    width: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.stored_channels, self.height, self.width


@dataclass(frozen=True)
class Geometry:
    """How a kernel moves over a feature map. `pads` are top, left, bottom and right."""

    kernel_shape: Sequence[int]
    strides: Sequence[int] = (1, 1)
    pads: Sequence[int] = (0, 0, 0, 0)

    def result_size(self, source: OnnxTensor) -> tuple[int, int]:
        padded = np.add([source.height, source.width], np.add(self.pads[:2], self.pads[2:]))
        height, width = ((padded - self.kernel_shape) // self.strides + 1).tolist()
        return height, width


class LayerWriter:
    """A writer that adds layers to an ONNX graph. Weights have the shape (outputs, inputs, height, width)."""

    def __init__(self, builder: OnnxBuilder, *, fixed_batch: bool) -> None:
        self.add = builder.add
        self._fixed_batch = fixed_batch

    def convolution(
        self,
        parts: Sequence[OnnxTensor],
        weights: np.ndarray,
        bias: np.ndarray,
        geometry: Geometry,
        *,
        pooled: bool = False,
    ) -> OnnxTensor:
        """Convolve `parts` as if joined along the channels. Summing one convolution per part avoids copying them."""
        channels = len(weights)
        require(weights.shape[1] == sum(part.channels for part in parts), "it has a grouped convolution")
        step = POOLED_CHANNEL_STEP if pooled else CHANNEL_STEP
        stored = math.ceil(channels / step) * step
        bias = _zero_pad(bias, stored)
        height, width = geometry.result_size(parts[0])
        kernels = np.split(weights, np.cumsum([part.channels for part in parts[:-1]], dtype=int), 1)
        total = ""
        for part, kernel in zip(parts, kernels, strict=True):
            kernel = _zero_pad(kernel, stored, part.stored_channels)
            if total:
                total = self.add("Add", self.add("Conv", part.name, kernel, **vars(geometry)), total)
            elif part.height == kernel.shape[2] > 1 and not any(geometry.pads):
                total = self._full_height_convolution(part, kernel, bias, geometry.strides[1])
            else:
                total = self.add("Conv", part.name, kernel, bias, **vars(geometry))
        return OnnxTensor(total, channels, stored, height, width)

    def _full_height_convolution(self, source: OnnxTensor, kernel: np.ndarray, bias: np.ndarray, stride: int) -> str:
        """Convolve with a full-height kernel as one Gemm, which beats Conv for large weights and few positions."""
        kernel_width = kernel.shape[3]
        positions = np.arange(0, source.width - kernel_width + 1, stride)
        columns = self.add("Transpose", source.name, perm=[0, 3, 2, 1])
        patches = self.add("Gather", columns, positions[:, None] + np.arange(kernel_width), axis=1)
        patches = self.add("Reshape", patches, [-1, kernel[0].size])
        product = self.add("Gemm", patches, kernel.transpose(0, 3, 2, 1).reshape(len(kernel), -1), bias, transB=1)
        rows = self.add("Reshape", product, [-1, 1, len(positions), len(kernel)])
        return self.add("Transpose", rows, perm=[0, 3, 1, 2])

    def depthwise(self, source: OnnxTensor, weights: np.ndarray, bias: np.ndarray, geometry: Geometry) -> OnnxTensor:
        require(len(weights) == source.channels, "it has a depth multiplier")
        stored = source.stored_channels
        height, width = geometry.result_size(source)
        name = self.add(
            "Conv", source.name, _zero_pad(weights, stored), _zero_pad(bias, stored), group=stored, **vars(geometry)
        )
        return replace(source, name=name, height=height, width=width)

    def pool(self, kind: str, source: OnnxTensor, geometry: Geometry) -> OnnxTensor:
        height, width = geometry.result_size(source)
        return replace(source, name=self.add(kind, source.name, **vars(geometry)), height=height, width=width)

    def arithmetic(self, kind: str, *operands: OnnxTensor | np.ndarray) -> OnnxTensor:
        """Add an element-wise operation. One operand may be a 1 x 1 gate, or a constant for each channel."""
        tensors = [operand for operand in operands if isinstance(operand, OnnxTensor)]
        largest = max(tensors, key=lambda tensor: tensor.height * tensor.width)
        return replace(largest, name=self.add(kind, *(self._operand(operand, largest) for operand in operands)))

    def _operand(self, operand: OnnxTensor | np.ndarray, like: OnnxTensor) -> str | np.ndarray:
        """Return an ONNX input for `operand` that can be combined element-wise with the tensor `like`."""
        if isinstance(operand, np.ndarray):
            require(operand.shape[-1:] in ((), (operand.size,)), "it has a constant that is not one for each channel")
            return _zero_pad(np.broadcast_to(operand.ravel(), like.channels), like.stored_channels).reshape(-1, 1, 1)
        if operand.shape == like.shape:
            return operand.name
        require(operand.shape == (like.stored_channels, 1, 1), "it combines tensors of different shapes")
        # This is a squeeze-and-excitation gate. Broadcasting breaks the blocked layout, but Resize keeps it
        # if the batch size is fixed.
        if not self._fixed_batch:
            return operand.name
        scales = np.array([1.0, 1.0, like.height, like.width])
        nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self.add("Resize", operand.name, "", scales, **nearest)

    def activation(self, kind: str, source: OnnxTensor) -> OnnxTensor:
        return replace(source, name=self.add(kind, source.name))

    def mean(self, source: OnnxTensor) -> OnnxTensor:
        return OnnxTensor(self.add("GlobalAveragePool", source.name), source.channels, source.stored_channels)

    def dense(self, source: OnnxTensor, weights: np.ndarray, bias: np.ndarray) -> OnnxTensor:
        product = self.add("Gemm", self.vector(source), weights, bias, transB=1)
        return OnnxTensor(self.add("Unsqueeze", product, [2, 3]), len(weights), len(weights))

    def vector(self, tensor: OnnxTensor) -> str:
        """Flatten a 1 x 1 feature map to (batch, channels), dropping the padding channels."""
        require(tensor.height == tensor.width == 1, "it has a feature map where a vector is expected")
        flat = self.add("Flatten", tensor.name)
        if tensor.stored_channels == tensor.channels:
            return flat
        return self.add("Slice", flat, [0], [tensor.channels], [1])


# --- From a .tflite graph


def data_inputs(graph: TfliteGraph, operation: Operation) -> list[int]:
    """Return the non-constant tensors that a layer reads. Convolutions absorb padding and joins of pooled tensors."""
    if operation.kind in (*ARITHMETIC, "CONCATENATION"):
        return [tensor for tensor in operation.inputs if not graph.is_constant(tensor)]
    if operation.kind in CONVOLUTIONS:
        source = graph.producer(operation.inputs[0])
        if source.kind == "PAD":
            return [source.inputs[0]]
        if source.kind == "CONCATENATION" and all(graph.producer(part).kind in POOLS for part in source.inputs):
            require(source.options.axis in (3, -1), "it joins tensors along another axis than the channels")
            return list(source.inputs)
    return [operation.inputs[0]]


class GraphWriter:
    """A converter of .tflite operations to ONNX, in order. `tensors` maps each .tflite tensor to its ONNX value."""

    def __init__(self, graph: TfliteGraph, layers: LayerWriter, inputs: Mapping[int, OnnxTensor]) -> None:
        self.tensors = dict(inputs)
        self._graph = graph
        self._layers = layers
        self._pooled = {operation.inputs[0] for operation in graph.operations if operation.kind in POOLS}
        self._writers: dict[str, Callable[..., OnnxTensor]] = {
            **dict.fromkeys(POOLS, self._pool),
            **dict.fromkeys(ARITHMETIC, self._arithmetic),
            **dict.fromkeys(ACTIVATIONS, self._activation),
            "CONV_2D": self._convolution,
            "DEPTHWISE_CONV_2D": self._depthwise,
            "FULLY_CONNECTED": self._dense,
            "CONCATENATION": self._concatenation,
            "MEAN": self._mean,
            "RESHAPE": self._reshape,
        }

    def write(self, operation: Operation) -> None:
        require(operation.kind in self._writers, f"its network has {operation.kind}")
        inputs = [self.tensors[tensor] for tensor in data_inputs(self._graph, operation)]
        result = self._writers[operation.kind](operation, *inputs)
        if activation := getattr(operation.options, "fusedActivationFunction", None):
            require(activation == ActivationFunctionType.RELU, "it has a fused activation other than ReLU")
            result = self._layers.activation("Relu", result)
        self.tensors[operation.output] = result

    def _convolution(self, operation: Operation, *parts: OnnxTensor) -> OnnxTensor:
        weights = self._graph.constant(operation.inputs[1]).transpose(0, 3, 1, 2)
        geometry = self._geometry(operation, parts[0], weights.shape[2:])
        bias = self._bias(operation, len(weights))
        return self._layers.convolution(parts, weights, bias, geometry, pooled=operation.output in self._pooled)

    def _depthwise(self, operation: Operation, source: OnnxTensor) -> OnnxTensor:
        weights = self._graph.constant(operation.inputs[1]).transpose(3, 0, 1, 2)
        geometry = self._geometry(operation, source, weights.shape[2:])
        return self._layers.depthwise(source, weights, self._bias(operation, source.channels), geometry)

    def _pool(self, operation: Operation, source: OnnxTensor) -> OnnxTensor:
        kernel_shape = (operation.options.filterHeight, operation.options.filterWidth)
        return self._layers.pool(POOLS[operation.kind], source, self._geometry(operation, source, kernel_shape))

    def _geometry(self, operation: Operation, source: OnnxTensor, kernel_shape: tuple[int, ...]) -> Geometry:
        """Return the kernel shape, strides and padding of a convolution or pool, including a preceding PAD."""
        options = operation.options
        sizes = np.array([source.height, source.width])
        strides = np.array([options.strideH, options.strideW])
        pads = np.zeros((2, 2), int)  # (height or width, before or after)
        if operation.kind in CONVOLUTIONS:
            require(options.dilationHFactor == options.dilationWFactor == 1, "it has a dilated convolution")
            if self._graph.producer(operation.inputs[0]).kind == "PAD":
                _, padding = self._graph.with_constant(operation.inputs[0], "PAD")
                require(not padding[[0, 3]].any(), "it pads the batch or the channels")
                pads += padding[1:3]
        if options.padding == Padding.SAME:
            missing = np.maximum(kernel_shape - ((sizes + pads.sum(axis=1) - 1) % strides + 1), 0)
            pads += np.column_stack([missing // 2, missing - missing // 2])
        return Geometry(kernel_shape, strides.tolist(), pads.T.ravel().tolist())

    def _arithmetic(self, operation: Operation, *_: OnnxTensor) -> OnnxTensor:
        graph = self._graph
        operands = [graph.constant(i) if graph.is_constant(i) else self.tensors[i] for i in operation.inputs]
        return self._layers.arithmetic(ARITHMETIC[operation.kind], *operands)

    def _activation(self, operation: Operation, source: OnnxTensor) -> OnnxTensor:
        return self._layers.activation(ACTIVATIONS[operation.kind], source)

    def _mean(self, operation: Operation, source: OnnxTensor) -> OnnxTensor:
        require(self._graph.constant(operation.inputs[1]).tolist() == [1, 2], "it averages over other axes")
        return self._layers.mean(source)

    def _reshape(self, operation: Operation, source: OnnxTensor) -> OnnxTensor:
        is_vector = source.height == source.width == 1
        require(is_vector and self._graph.shape(operation.output)[-1] == source.channels, "it reshapes features")
        return source

    def _dense(self, operation: Operation, source: OnnxTensor) -> OnnxTensor:
        weights = self._graph.constant(operation.inputs[1])
        return self._layers.dense(source, weights, self._bias(operation, len(weights)))

    def _concatenation(self, operation: Operation, *parts: OnnxTensor) -> OnnxTensor:
        require(len(parts) == len(operation.inputs), "it joins a constant to its scores")
        joined = self._layers.add("Concat", *map(self._layers.vector, parts), axis=1)
        channels = sum(part.channels for part in parts)
        return OnnxTensor(self._layers.add("Unsqueeze", joined, [2, 3]), channels, channels)

    def _bias(self, operation: Operation, channels: int) -> np.ndarray:
        if len(operation.inputs) < 3 or operation.inputs[2] < 0:
            return np.zeros(channels, np.float32)
        return self._graph.constant(operation.inputs[2])


def _zero_pad(values: np.ndarray, *sizes: int) -> np.ndarray:
    """Append zeros so that the first axes of `values` have these sizes."""
    shape = (*sizes, *values.shape[len(sizes) :])
    return np.pad(values, [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)])
