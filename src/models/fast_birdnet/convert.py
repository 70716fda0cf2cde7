"""Convert a BirdNET v2.4 .tflite file, or a classifier trained on it, to ONNX, and check the result."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import first_line
from ..base import sigmoid
from ..birdnet_litert import LiteRtNetwork
from ..export_folder import EARLY_FILE, LATE_FILE
from ..onnx_session import UnusableNetwork
from . import BirdNetNetwork
from .layers import GraphWriter, LayerWriter, OnnxBuilder, OnnxTensor, data_inputs
from .spectrogram import add_spectrograms, read_spectrogram
from .tflite_graph import Operation, TfliteGraph, UnrecognisedGraph, require

MAX_SCORE_ERROR = 0.002
MAX_LOGIT_ERROR = 0.05  # leaves room for CPUs that round in other ways
MAX_LATE_POSITIONS = 32  # on smaller feature maps, reading the weights takes most time, so batching helps


def convert(model: Path, folder: Path) -> None:
    """Write the two ONNX files for `model` into `folder`. The caller should keep them only if `check` passes."""
    content = model.read_bytes()
    try:
        early, late = _build(TfliteGraph(content))
    except (struct.error, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UnrecognisedGraph(f"its graph cannot be read ({first_line(error)})") from error
    del content
    folder.mkdir(parents=True, exist_ok=True)
    (folder / EARLY_FILE).write_bytes(early.serialise())
    (folder / LATE_FILE).write_bytes(late.serialise())


def check(model: Path, folder: Path) -> float:
    """Return the largest score difference from LiteRT on test audio. Raise UnrecognisedGraph if it is too large.

    Logits are compared too, because most classes score near zero, where a wrong score would look right.
    """
    windows, expected = _litert_results(model)
    try:
        logits, _ = BirdNetNetwork(folder)(windows)
    except UnusableNetwork as refusal:
        raise UnrecognisedGraph("ONNX Runtime cannot open the converted network") from refusal
    require(logits.shape == expected.shape, "the converted network has a different number of classes")
    logit_error = np.abs(logits - expected).max()
    require(logit_error <= MAX_LOGIT_ERROR, f"the converted logits differ from LiteRT's by {logit_error:.2g}")
    score_error = float(np.abs(sigmoid(logits) - sigmoid(expected)).max())
    require(score_error <= MAX_SCORE_ERROR, f"the converted scores differ from LiteRT's by {score_error:.2g}")
    return score_error


def check_audio(samples: int) -> np.ndarray:
    """Generate test windows: a noisy sweep (plain, faint, clipped and cut short), noise alone, and digital silence."""
    noise = np.random.default_rng(0).normal(0, 0.02, samples)
    position = np.arange(samples)
    sweep = 0.2 * np.sin(position**2 / samples) * np.sin(40 * position / samples) ** 2 + noise
    cut_short = np.where(position < samples // 3, sweep, 0)
    return np.array([sweep, sweep / 1000, np.clip(sweep * 20, -1, 1), cut_short, noise, np.zeros(samples)], np.float32)


def _litert_results(model: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return test windows and LiteRT's logits for them. LiteRT is freed before the converted network is loaded."""
    network = LiteRtNetwork(model)
    windows = check_audio(network.window_samples)
    return windows, network(windows)[0]


def spectrogram_stack(graph: TfliteGraph) -> Operation:
    """Find the operation that joins the spectrograms as the network's input."""
    stack = next(
        (op for op in graph.operations if op.kind == "CONCATENATION" and len(graph.shape(op.output)) == 4), None
    )
    if stack is None:
        raise UnrecognisedGraph("it has no stack of spectrograms")
    require(stack.options.axis in (3, -1), "its spectrograms are not channels")
    return stack


def _build(graph: TfliteGraph) -> tuple[OnnxBuilder, OnnxBuilder]:
    """Build the ONNX graphs of the early layers (audio to features) and the late ones (to logits and embeddings)."""
    stack = spectrogram_stack(graph)
    spectrograms = [read_spectrogram(graph, tensor) for tensor in stack.inputs]
    layers = _layers_after(graph, stack.output)
    means = [layer.output for layer in layers if layer.kind == "MEAN"]
    require(means, "it has no embedding")
    _, samples = graph.shape(graph.input)

    early = OnnxBuilder("audio", [samples])
    name, (channels, bands, frames) = add_spectrograms(early, "audio", samples, spectrograms)
    spectrogram = OnnxTensor(name, channels, channels, bands, frames)
    writer = GraphWriter(graph, LayerWriter(early, fixed_batch=True), {stack.output: spectrogram})
    while True:
        layer = layers.pop(0)
        writer.write(layer)
        features = writer.tensors[layer.output]
        if layer.output == means[-1] or _can_split(graph, writer, layer, layers):
            break
    early.add_output("features", features.name, features.shape)

    late = OnnxBuilder("features", features.shape)
    late_layers = LayerWriter(late, fixed_batch=False)
    writer = GraphWriter(graph, late_layers, {layer.output: replace(features, name="features")})
    for layer in layers:
        writer.write(layer)
    for output, tensor in {"logits": writer.tensors[graph.output], "embeddings": writer.tensors[means[-1]]}.items():
        late.add_output(output, late_layers.vector(tensor), [tensor.channels])
    return early, late


def _layers_after(graph: TfliteGraph, start: int) -> list[Operation]:
    """List in order the operations from the tensor `start` to the output, omitting those that only compute shapes."""
    needed = {graph.output}
    layers = []
    for operation in reversed(graph.operations):
        if operation.output in needed and operation.output != start:
            needed.update(data_inputs(graph, operation))
            layers.append(operation)
    return layers[::-1]


def _can_split(graph: TfliteGraph, writer: GraphWriter, layer: Operation, remaining: Sequence[Operation]) -> bool:
    """Check whether the late layers can start after `layer`: its result is small, and they need nothing earlier."""
    result = writer.tensors[layer.output]
    if layer.kind != "CONV_2D" or result.height * result.width > MAX_LATE_POSITIONS:
        return False
    needed = {tensor for later in remaining for tensor in data_inputs(graph, later)}
    return needed & writer.tensors.keys() == {layer.output}
