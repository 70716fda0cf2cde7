"""The layers of a .tflite EfficientNet as ONNX nodes, in the forms that ONNX Runtime runs fastest.

On x86 it keeps tensors in a blocked layout (NCHWc) for as long as every node supports that. The odd-looking
choices here avoid the nodes that would make it convert back and forth.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from .onnx_builder import OnnxBuilder
from .tflite_graph import Operation, TfliteGraph, require

CHANNEL_STEP = 4  # blocked convolutions need a multiple of this many channels
POOLED_CHANNEL_STEP = 16  # and blocked pooling of this many
POOLS = {"MAX_POOL_2D": "MaxPool", "AVERAGE_POOL_2D": "AveragePool"}
ARITHMETIC = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul"}
ACTIVATIONS = {"LOGISTIC": "Sigmoid", "RELU": "Relu"}
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


@dataclass(frozen=True)
class Tensor:
    """An ONNX value of shape (batch, stored_channels, height, width).

    Channels past `channels` are filler, which the next convolution gives no weight.
    """

    name: str
    channels: int
    stored_channels: int
    height: int = 1
    width: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.stored_channels, self.height, self.width


def data_inputs(graph: TfliteGraph, operation: Operation) -> list[int]:
    """The computed tensors that a layer reads. Padding and joined channels are folded into convolutions."""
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


class LayerWriter:
    """Writes operations in their order. `tensors` holds what each .tflite tensor has become."""

    def __init__(
        self, graph: TfliteGraph, builder: OnnxBuilder, inputs: Mapping[int, Tensor], *, fixed_batch: bool
    ) -> None:
        self._fixed_batch = fixed_batch
        self.tensors = dict(inputs)
        self._graph = graph
        self._add = builder.add
        self._pooled = {operation.inputs[0] for operation in graph.operations if operation.kind in POOLS}
        self._writers: dict[str, Callable[..., Tensor]] = {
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
            result = replace(result, name=self._add("Relu", result.name))
        self.tensors[operation.output] = result

    def vector(self, tensor: Tensor) -> str:
        """As (batch, channels), without filler."""
        require(tensor.height == tensor.width == 1, "it has a feature map where a vector is expected")
        flat = self._add("Flatten", tensor.name)
        if tensor.stored_channels == tensor.channels:
            return flat
        return self._add("Slice", flat, [0], [tensor.channels], [1])

    def _convolution(self, operation: Operation, *parts: Tensor) -> Tensor:
        """A convolution of joined tensors is the sum of one for each, which saves the copy."""
        weights = self._graph.constant(operation.inputs[1]).transpose(0, 3, 1, 2)
        channels = len(weights)
        require(weights.shape[1] == sum(part.channels for part in parts), "it has a grouped convolution")
        step = POOLED_CHANNEL_STEP if operation.output in self._pooled else CHANNEL_STEP
        stored = math.ceil(channels / step) * step
        bias = _filled(self._bias(operation, channels), stored)
        height, width, geometry = self._geometry(operation, parts[0], weights.shape[2:])
        total = ""
        for part, kernel in zip(
            parts, np.split(weights, np.cumsum([p.channels for p in parts[:-1]], dtype=int), 1), strict=True
        ):
            kernel = _filled(kernel, stored, part.stored_channels)
            if total:
                total = self._add("Add", self._add("Conv", part.name, kernel, **geometry), total)
            elif height == 1 < part.height and geometry["strides"] == [1, 1] and not any(geometry["pads"]):
                total = self._full_height_convolution(part, kernel, bias)
            else:
                total = self._add("Conv", part.name, kernel, bias, **geometry)
        return Tensor(total, channels, stored, height, width)

    def _full_height_convolution(self, source: Tensor, kernel: np.ndarray, bias: np.ndarray) -> str:
        """With large weights and few positions, one product for the whole batch is faster than Conv."""
        kernel_width = kernel.shape[3]
        positions = np.arange(source.width - kernel_width + 1)
        columns = self._add("Transpose", source.name, perm=[0, 3, 2, 1])
        patches = self._add("Gather", columns, positions[:, None] + np.arange(kernel_width), axis=1)
        patches = self._add("Reshape", patches, [-1, kernel[0].size])
        product = self._add("Gemm", patches, kernel.transpose(0, 3, 2, 1).reshape(len(kernel), -1), bias, transB=1)
        rows = self._add("Reshape", product, [-1, 1, len(positions), len(kernel)])
        return self._add("Transpose", rows, perm=[0, 3, 1, 2])

    def _depthwise(self, operation: Operation, source: Tensor) -> Tensor:
        weights = self._graph.constant(operation.inputs[1]).transpose(3, 0, 1, 2)
        require(len(weights) == source.channels, "it has a depth multiplier")
        stored = source.stored_channels
        bias = _filled(self._bias(operation, source.channels), stored)
        height, width, geometry = self._geometry(operation, source, weights.shape[2:])
        name = self._add("Conv", source.name, _filled(weights, stored), bias, group=stored, **geometry)
        return replace(source, name=name, height=height, width=width)

    def _pool(self, operation: Operation, source: Tensor) -> Tensor:
        kernel_shape = (operation.options.filterHeight, operation.options.filterWidth)
        height, width, geometry = self._geometry(operation, source, kernel_shape)
        return replace(
            source, name=self._add(POOLS[operation.kind], source.name, **geometry), height=height, width=width
        )

    def _geometry(
        self, operation: Operation, source: Tensor, kernel_shape: tuple[int, ...]
    ) -> tuple[int, int, dict[str, list[int]]]:
        """The result's height and width, and the ONNX node's attributes."""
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
        height, width = ((sizes + pads.sum(axis=1) - kernel_shape) // strides + 1).tolist()
        return (
            height,
            width,
            {"kernel_shape": [*kernel_shape], "strides": strides.tolist(), "pads": pads.T.ravel().tolist()},
        )

    def _arithmetic(self, operation: Operation, *operands: Tensor) -> Tensor:
        largest = max(operands, key=lambda operand: operand.height * operand.width)
        names = [self._operand(tensor, largest) for tensor in operation.inputs]
        return replace(largest, name=self._add(ARITHMETIC[operation.kind], *names))

    def _operand(self, tensor: int, like: Tensor) -> str | np.ndarray:
        if self._graph.is_constant(tensor):
            values = self._graph.constant(tensor)
            require(values.shape[-1:] in ((), (values.size,)), "it has a constant that is not one for each channel")
            return _filled(np.broadcast_to(values.ravel(), like.channels), like.stored_channels).reshape(-1, 1, 1)
        operand = self.tensors[tensor]
        if operand.shape == like.shape:
            return operand.name
        require(operand.shape == (like.stored_channels, 1, 1), "it combines tensors of different shapes")
        # A squeeze-and-excitation gate. Broadcasting leaves the blocked layout; Resize does not, in a fixed batch.
        if not self._fixed_batch:
            return operand.name
        scales = np.array([1.0, 1.0, like.height, like.width])
        nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self._add("Resize", operand.name, "", scales, **nearest)

    def _activation(self, operation: Operation, source: Tensor) -> Tensor:
        return replace(source, name=self._add(ACTIVATIONS[operation.kind], source.name))

    def _mean(self, operation: Operation, source: Tensor) -> Tensor:
        require(self._graph.constant(operation.inputs[1]).tolist() == [1, 2], "it averages over other axes")
        return Tensor(self._add("GlobalAveragePool", source.name), source.channels, source.stored_channels)

    def _reshape(self, operation: Operation, source: Tensor) -> Tensor:
        is_vector = source.height == source.width == 1
        require(is_vector and self._graph.shape(operation.output)[-1] == source.channels, "it reshapes features")
        return source

    def _dense(self, operation: Operation, source: Tensor) -> Tensor:
        weights = self._graph.constant(operation.inputs[1])
        product = self._add("Gemm", self.vector(source), weights, self._bias(operation, len(weights)), transB=1)
        return Tensor(self._add("Unsqueeze", product, [2, 3]), len(weights), len(weights))

    def _concatenation(self, operation: Operation, *parts: Tensor) -> Tensor:
        require(len(parts) == len(operation.inputs), "it joins a constant to its scores")
        joined = self._add("Concat", *map(self.vector, parts), axis=1)
        channels = sum(part.channels for part in parts)
        return Tensor(self._add("Unsqueeze", joined, [2, 3]), channels, channels)

    def _bias(self, operation: Operation, channels: int) -> np.ndarray:
        if len(operation.inputs) < 3 or operation.inputs[2] < 0:
            return np.zeros(channels, np.float32)
        return self._graph.constant(operation.inputs[2])


def _filled(values: np.ndarray, *sizes: int) -> np.ndarray:
    """With zeros added, so that the first axes have these sizes."""
    shape = (*sizes, *values.shape[len(sizes) :])
    return np.pad(values, [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)])
