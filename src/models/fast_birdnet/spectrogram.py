"""BirdNET v2.4's spectrograms, read out of its graph and rewritten as convolutions.

The graph keeps only the real part of each FFT, and applies the mel filters before it squares. So the Hann
window, the FFT and the filters are one constant matrix. With the audio cut into blocks of one hop, that matrix
is a convolution over a few blocks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto

from .layers import OnnxBuilder
from .tflite_graph import TfliteGraph, require

MAX_BASIS_ERROR = 2e-7  # relative, and about as much as float32 rounds
BASIS_STEP = 16  # the floats in the widest CPU register
MIN_POWER = 1e-36  # keeps the logarithm finite


@dataclass(frozen=True)
class SpectrogramWeights:
    """(((frames * hann) @ matrix) ** 2) ** exponent, of audio that is scaled to -1 to 1."""

    hann: np.ndarray  # (samples in a frame,)
    filters: np.ndarray  # (FFT bins, bands)
    hop: int
    exponent: float
    epsilon: float  # of the scaling
    step: int = 1  # only one in so many frames is computed

    @cached_property
    def matrix(self) -> np.ndarray:
        """The real part of the FFT, then the filters: (samples in a frame, bands), in float64."""
        return np.fft.fft(self.filters.astype(np.float64), len(self.hann), axis=0).real

    def frames(self, samples: int) -> int:
        return 1 + (samples - len(self.matrix)) // (self.hop * self.step)


def read_spectrogram(graph: TfliteGraph, tensor: int) -> SpectrogramWeights:
    """`tensor` is one channel of the network's input: (batch, bands, frames, 1)."""
    tensor, order = graph.with_constant(tensor, "TRANSPOSE")
    require(order.tolist() == [0, 2, 1], "its spectrogram is transposed in another way")
    tensor, axis = graph.with_constant(tensor, "REVERSE_V2")
    require(axis.item() in (2, -1), "its spectrogram is flipped in another way")
    tensor, exponent = graph.with_constant(tensor, "POW")
    square = graph.producer(tensor, "MUL")
    require(square.inputs[0] == square.inputs[1], "its spectrogram is not squared")
    tensor, filters = graph.with_constant(square.inputs[0], "FULLY_CONNECTED")
    tensor, fft_shape = graph.with_constant(graph.producer(tensor, "CAST").inputs[0], "RFFT2D")
    tensor, hann = graph.with_constant(tensor, "MUL")
    length = hann.size
    require(fft_shape.tolist() == [1, length], "its FFT is not as long as a frame")
    blocks, indices = graph.producer(tensor, "GATHER").inputs
    hop = _hop_in_blocks(graph, indices) * graph.shape(blocks)[-1]
    epsilon = _scaling_epsilon(graph, graph.producer(blocks, "STRIDED_SLICE").inputs[0])
    return SpectrogramWeights(hann.ravel(), filters[::-1].T.copy(), hop, exponent.item(), epsilon)


def add_spectrograms(
    builder: OnnxBuilder, audio: str, samples: int, spectrograms: Sequence[SpectrogramWeights], *, exact: bool = True
) -> tuple[str, tuple[int, ...]]:
    """From audio as (batch, samples), the network's input and its shape: (channels, bands, frames).

    `exact` ones also round as LiteRT does, which shows in faint audio and digital silence, and takes longer.
    """
    settings = {(each.matrix.shape[1], each.frames(samples), each.epsilon) for each in spectrograms}
    require(len(settings) == 1, "its spectrograms differ in size or scaling")
    bands, frames, epsilon = settings.pop()
    channels = []
    mels = (_add_exact_bands if exact else _add_quick_bands)(builder, audio, samples, spectrograms, epsilon)
    for spectrogram, mel in zip(spectrograms, mels, strict=True):
        power = builder.add("Add", builder.add("Mul", mel, mel), MIN_POWER)
        # Log and Exp are vectorised, and Pow is not.
        compressed = builder.add("Exp", builder.add("Mul", builder.add("Log", power), spectrogram.exponent))
        channels.append(builder.add("Reshape", compressed, [0, 1, bands, frames]))
    return builder.add("Concat", *channels, axis=1), (len(channels), bands, frames)


def _add_exact_bands(
    builder: OnnxBuilder, audio: str, samples: int, spectrograms: Sequence[SpectrogramWeights], epsilon: float
) -> Iterator[str]:
    # The graph's own steps, so that faint audio is rounded as it is there. Its doubling is left to the matrix.
    lowest = builder.add("ReduceMin", audio, axes=[1])
    shifted = builder.add("Sub", audio, lowest)
    peak = builder.add("ReduceMax", shifted, axes=[1])
    divisor = builder.add("Add", peak, epsilon)
    scaled = builder.add("Sub", builder.add("Div", shifted, divisor), 0.5)
    # Digital silence is scaled to some level, whose spectrogram is mostly rounding errors. The power law magnifies
    # those, so the level is taken off here, and what LiteRT would make of it is added after the convolution.
    shifted_zero = builder.add("Min", builder.add("Relu", builder.add("Neg", lowest)), peak)
    level = builder.add("Sub", builder.add("Div", shifted_zero, divisor), 0.5)
    centred = builder.add("Sub", scaled, level)
    for spectrogram in spectrograms:
        mel = _add_frame_product(builder, centred, samples, spectrogram)
        yield builder.add("Add", mel, _add_level_response(builder, level, spectrogram))


def _add_quick_bands(
    builder: OnnxBuilder, audio: str, samples: int, spectrograms: Sequence[SpectrogramWeights], epsilon: float
) -> Iterator[str]:
    """Scale the bands in place of the audio, which has six times as many values."""
    lowest = builder.add("Unsqueeze", builder.add("ReduceMin", audio, axes=[1]), [2, 3])
    highest = builder.add("Unsqueeze", builder.add("ReduceMax", audio, axes=[1]), [2, 3])
    gain = builder.add("Reciprocal", builder.add("Add", builder.add("Sub", highest, lowest), epsilon))
    level = builder.add("Sub", -0.5, builder.add("Mul", lowest, gain))
    for spectrogram in spectrograms:
        mel = builder.add("Mul", _add_frame_product(builder, audio, samples, spectrogram), gain)
        response = 2 * spectrogram.hann.astype(np.float64) @ spectrogram.matrix
        yield builder.add("Add", mel, builder.add("Mul", level, response[:, None, None]))


def _add_level_response(builder: OnnxBuilder, level: str, spectrogram: SpectrogramWeights) -> str:
    """The bands of a constant frame, as (batch, bands, 1, 1). LiteRT windows in float32 and transforms in float64.

    Only what the windowing rounds off has to pass through the matrix, and for that float32 is enough.
    """
    hann = spectrogram.hann.astype(np.float64)
    matrix = 2 * spectrogram.matrix
    rounded = builder.add("Cast", builder.add("Mul", level, hann), to=TensorProto.DOUBLE)
    exact = builder.add("Mul", builder.add("Cast", level, to=TensorProto.DOUBLE), builder.constant(hann))
    rounding = builder.add("Cast", builder.add("Sub", rounded, exact), to=TensorProto.FLOAT)
    response = builder.add("Add", builder.add("MatMul", rounding, matrix), builder.add("Mul", level, hann @ matrix))
    return builder.add("Unsqueeze", response, [2, 3])


def _add_frame_product(builder: OnnxBuilder, audio: str, samples: int, spectrogram: SpectrogramWeights) -> str:
    """Each frame times twice the Hann window and the matrix, as (batch, bands, 1, frames)."""
    matrix = 2 * spectrogram.hann[:, None] * spectrogram.matrix
    frames = spectrogram.frames(samples)
    hop = spectrogram.hop
    step = spectrogram.step
    length, bands = matrix.shape
    taps = math.ceil(length / hop)
    kernel = np.pad(matrix, [(0, taps * hop - length), (0, 0)]).reshape(taps, hop, bands)
    block_count = (frames - 1) * step + taps
    needed = block_count * hop
    if needed > samples:
        audio = builder.add("Pad", audio, [0, 0, 0, needed - samples])
    else:
        audio = builder.add("Slice", audio, [0], [needed], [1])
    blocks = builder.add("Reshape", audio, [0, 1, block_count, hop])

    basis = _block_basis(kernel)
    if basis.shape[1] * (step * hop + taps * bands) < kernel.size:
        blocks = builder.add("MatMul", blocks, basis)
        kernel = basis.T @ kernel
    blocks = builder.add("Transpose", blocks, perm=[0, 3, 1, 2])
    return builder.add(
        "Conv", blocks, kernel.transpose(2, 1, 0)[:, :, None, :], kernel_shape=[1, taps], strides=[1, step]
    )


def _block_basis(kernel: np.ndarray) -> np.ndarray:
    """The few shapes in a block that the kernel responds to, as (hop, shapes).

    The low spectrogram ends at 3 kHz, so a quarter as many numbers as samples describe a block for it.
    """
    shapes, strengths, _ = np.linalg.svd(np.hstack(list(kernel)), full_matrices=False)
    left_out = np.sqrt(np.cumsum(strengths[::-1] ** 2))
    needed = int((left_out > MAX_BASIS_ERROR * left_out[-1]).sum())
    return shapes[:, : math.ceil(needed / BASIS_STEP) * BASIS_STEP]


def _hop_in_blocks(graph: TfliteGraph, indices: int) -> int:
    """TensorFlow cuts frames by gathering blocks of samples, at range(frames) * hop + range(blocks in a frame)."""
    if graph.is_constant(indices):
        starts = graph.constant(indices)[:, 0]
        return int(starts[1] - starts[0])
    first_blocks, _ = graph.with_constant(indices, "ADD")
    return int(graph.with_constant(first_blocks, "MUL")[1].item())


def _scaling_epsilon(graph: TfliteGraph, tensor: int) -> float:
    """Check that `tensor` is ((audio - min) / (max(audio - min) + epsilon) - 0.5) * 2."""
    tensor, two = graph.with_constant(tensor, "MUL")
    tensor, half = graph.with_constant(tensor, "SUB")
    shifted, divisor = graph.producer(tensor, "DIV").inputs
    peak, epsilon = graph.with_constant(divisor, "ADD")
    audio, lowest = graph.producer(shifted, "SUB").inputs
    require(
        (two.item(), half.item()) == (2, 0.5)
        and graph.producer(peak, "REDUCE_MAX").inputs[0] == shifted
        and graph.producer(lowest, "REDUCE_MIN").inputs[0] == audio == graph.input,
        "it scales the audio in another way",
    )
    return epsilon.item()
