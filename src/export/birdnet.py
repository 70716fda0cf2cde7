"""Write a network that started from BirdNET as the two ONNX files that `fast_birdnet` runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..birdnet_network import EPSILON, BirdNetClassifier, Convolution, InvertedResidual, Spectrograms, Stem
from ..models.export_folder import EARLY_FILE, LATE_FILE
from ..models.fast_birdnet.convert import MAX_LATE_POSITIONS
from ..models.fast_birdnet.layers import Geometry, LayerWriter, OnnxBuilder, OnnxTensor
from ..models.fast_birdnet.spectrogram import SpectrogramWeights, add_spectrograms


def write_birdnet(network: BirdNetClassifier, samples: int, folder: Path) -> None:
    """Write `network` as two ONNX files in the new `folder`. `samples` is the length of its input window."""
    stem, *_, top = network.backbone
    blocks = network.blocks
    early = OnnxBuilder("audio", [samples])
    layers = LayerWriter(early, fixed_batch=True)
    maps = _add_stem(layers, stem, _add_front_end(early, layers, network.spectrograms, samples))
    while maps.height * maps.width > MAX_LATE_POSITIONS:
        maps = _add_block(layers, blocks.pop(0), maps)
    early.add_output("features", maps.name, maps.shape)

    late = OnnxBuilder("features", maps.shape)
    layers = LayerWriter(late, fixed_batch=False)
    maps = replace(maps, name="features")
    for block in blocks:
        maps = _add_block(layers, block, maps)
    maps = layers.activation("Relu", _add_conv(layers, top.norm, maps))
    embeddings = layers.mean(layers.activation("Relu", _add_conv(layers, top.convolution, maps)))
    logits = layers.dense(embeddings, _array(network.head.weight.flatten(1)), _array(network.head.bias))
    for name, tensor in {"logits": logits, "embeddings": embeddings}.items():
        late.add_output(name, layers.vector(tensor), [tensor.channels])

    folder.mkdir()
    (folder / EARLY_FILE).write_bytes(early.serialise())
    (folder / LATE_FILE).write_bytes(late.serialise())


def _add_front_end(builder: OnnxBuilder, layers: LayerWriter, module: Spectrograms, samples: int) -> OnnxTensor:
    settings = [
        SpectrogramWeights(_array(mel.hann), _array(mel.filters), mel.hop, mel.exponent.item(), EPSILON, mel.frame_step)
        for mel in module.channels
    ]
    is_slim = settings[0].step > 1
    name, (channels, bands, frames) = add_spectrograms(builder, "audio", samples, settings, exact=not is_slim)
    maps = layers.arithmetic("Mul", OnnxTensor(name, channels, channels, bands, frames), _array(module.gain).ravel())
    return layers.arithmetic("Add", maps, _array(module.offset).ravel())


def _add_stem(layers: LayerWriter, stem: Stem, maps: OnnxTensor) -> OnnxTensor:
    left, right, top, bottom = stem.padding
    weights = _array(stem.convolution.weight)
    geometry = Geometry(weights.shape[2:], stem.convolution.stride, (top, left, bottom, right))
    maps = layers.convolution([maps], weights, _array(stem.convolution.bias), geometry, pooled=True)
    maps = layers.activation("Relu", maps)
    pooled = [layers.pool(kind, maps, Geometry((1, 2), (1, 2))) for kind in ("MaxPool", "AveragePool")]
    return _add_conv(layers, stem.merge, *pooled)


def _add_block(layers: LayerWriter, block: InvertedResidual, maps: OnnxTensor) -> OnnxTensor:
    def swish(source: OnnxTensor) -> OnnxTensor:
        return layers.arithmetic("Mul", source, layers.activation("Sigmoid", source))

    hidden = swish(_add_conv(layers, block.depthwise, swish(_add_conv(layers, block.expand, maps))))
    if block.squeeze and block.excite:
        gate = _add_conv(layers, block.excite, swish(_add_conv(layers, block.squeeze, layers.mean(hidden))))
        hidden = layers.arithmetic("Mul", hidden, layers.activation("Sigmoid", gate))
    result = _add_conv(layers, block.project, hidden)
    return result if block.halves else layers.arithmetic("Add", result, maps)


def _add_conv(layers: LayerWriter, module: Convolution, *parts: OnnxTensor) -> OnnxTensor:
    weights = _array(module.weight)
    geometry = Geometry(weights.shape[2:], module.stride, module.padding * 2)
    if module.groups > 1:
        return layers.depthwise(parts[0], weights, _array(module.bias), geometry)
    return layers.convolution(parts, weights, _array(module.bias), geometry)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy()
