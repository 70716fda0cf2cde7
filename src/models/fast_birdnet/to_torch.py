"""Read BirdNET v2.4's weights out of its .tflite into the torch network, for training."""

import struct
from pathlib import Path

import numpy as np
import torch

from ...birdnet_network import BirdNetClassifier, Convolution, Spectrograms
from ...errors import UserError, first_line
from .convert import spectrogram_stack
from .spectrogram import read_spectrogram
from .tflite_graph import TfliteGraph, UnrecognisedGraph, require

Layer = tuple[np.ndarray, np.ndarray]  # weights (outputs, inputs, height, width) and bias


def read_network(path: Path, frozen_stages: int = 0) -> BirdNetClassifier:
    """Build the torch BirdNET network and load its weights from the .tflite file at `path`."""
    try:
        graph = TfliteGraph(path.read_bytes())
        stack = spectrogram_stack(graph)
        (gain, offset), *layers = _layers(graph, graph.operations.index(stack) + 1)
        network = BirdNetClassifier(len(layers[-1][1]), frozen_stages=frozen_stages)
        convolutions = [module for module in network.modules() if isinstance(module, Convolution)]
        shapes = [weight.shape for weight, _ in layers]
        require(shapes == [module.unit.shape for module in convolutions], "its layers are not those of v2.4")
        for convolution, (weight, bias) in zip(convolutions, layers, strict=True):
            convolution.assign(torch.tensor(weight), torch.tensor(bias))
        _assign_spectrograms(network.spectrograms, graph, stack.inputs, gain, offset)
    except (UnrecognisedGraph, struct.error, LookupError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} cannot be a backbone, as {first_line(error)}. Give BirdNET v2.4's own audio model."
        ) from None
    return network


def _layers(graph: TfliteGraph, first: int) -> list[Layer]:
    """List the weights and bias of each layer from index `first` on. An unfolded batch norm counts as depthwise."""
    layers = []
    for operation in graph.operations[first:]:
        if operation.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            weight, bias = map(graph.constant, operation.inputs[1:])
            weight = weight[:, None, None] if weight.ndim == 2 else weight
            order = (3, 0, 1, 2) if operation.kind == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2)
            layers.append((weight.transpose(order), bias))
        elif operation.kind == "ADD" and graph.is_constant(operation.inputs[1]):
            _, gain = graph.with_constant(operation.inputs[0], "MUL")
            layers.append((gain.reshape(-1, 1, 1, 1), graph.constant(operation.inputs[1])))
    return layers


def _assign_spectrograms(
    module: Spectrograms, graph: TfliteGraph, tensors: tuple[int, ...], gain: np.ndarray, offset: np.ndarray
) -> None:
    for channel, tensor in zip(module.channels, tensors, strict=True):
        stored = read_spectrogram(graph, tensor)
        bins = len(channel.filters)
        require(stored.hop == channel.hop and not stored.filters[bins:].any(), "it has other spectrograms")
        values = {"hann": stored.hann, "filters": stored.filters[:bins], "exponent": stored.exponent}
        require(stored.hann.shape == channel.hann.shape, "it has other spectrograms")
        channel.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    module.gain.copy_(torch.tensor(gain)[:, 0])
    module.offset.copy_(torch.tensor(offset)[:, None, None])
