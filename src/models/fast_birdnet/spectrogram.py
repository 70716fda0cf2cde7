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

MAX_BASIS_ERROR = 2e-7  # relative; about the rounding error of float32
BASIS_STEP = 16  # the number of floats in the widest CPU register
MIN_POWER = 1e-36  # keeps the logarithm finite


@dataclass(frozen=True)
class SpectrogramWeights:
    """The constants of a spectrogram, (((frames * hann) @ matrix) ** 2) ** exponent, of audio scaled to [-1, 1]."""

    hann: np.ndarray  # (samples in a frame,)
    filters: np.ndarray  # (FFT bins, bands)
    hop: int
    exponent: float
    epsilon: float  # added to the divisor when the audio is scaled
    step: int = 1  # only every step-th frame is computed

    @cached_property
    def matrix(self) -> np.ndarray:
        """The real part of the FFT and the mel filters as one float64 matrix (samples in a frame, bands)."""
        return np.fft.fft(self.filters.astype(np.float64), len(self.hann), axis=0).real

    def frames(self, samples: int) -> int:
        """Return the number of frames computed for audio of this many samples."""
        return 1 + (samples - len(self.matrix)) // (self.hop * self.step)


def read_spectrogram(graph: TfliteGraph, tensor: int) -> SpectrogramWeights:
    """Read the constants of the spectrogram `tensor`, one channel (batch, bands, frames, 1) of the network's input."""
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
    """Add spectrogram nodes for audio (batch, samples). Return the output's name and shape (channels, bands, frames).

    With `exact`, they also round as LiteRT does. That is slower, and matters for faint audio and digital silence.
    """
    settings = {(weights.matrix.shape[1], weights.frames(samples), weights.epsilon) for weights in spectrograms}
    require(len(settings) == 1, "its spectrograms differ in size or scaling")
    bands, frames, epsilon = settings.pop()
    channels = []
    mels = (_add_exact_bands if exact else _add_fast_bands)(builder, audio, samples, spectrograms, epsilon)
    for spectrogram, mel in zip(spectrograms, mels, strict=True):
        power = builder.add("Add", builder.add("Mul", mel, mel), MIN_POWER)
        # Log and Exp are vectorised, and Pow is not.
        compressed = builder.add("Exp", builder.add("Mul", builder.add("Log", power), spectrogram.exponent))
        channels.append(builder.add("Reshape", compressed, [0, 1, bands, frames]))
    return builder.add("Concat", *channels, axis=1), (len(channels), bands, frames)


def _add_exact_bands(
    builder: OnnxBuilder, audio: str, samples: int, spectrograms: Sequence[SpectrogramWeights], epsilon: float
) -> Iterator[str]:
    """Add nodes for each spectrogram's mel bands that round as LiteRT does, and yield their names."""
    # Follow the .tflite graph's steps, so that faint audio is rounded in the same way. The matrix does the doubling.
    lowest = builder.add("ReduceMin", audio, axes=[1])
    shifted = builder.add("Sub", audio, lowest)
    peak = builder.add("ReduceMax", shifted, axes=[1])
    divisor = builder.add("Add", peak, epsilon)
    scaled = builder.add("Sub", builder.add("Div", shifted, divisor), 0.5)
    # Digital silence is scaled to a constant level, whose spectrogram is mostly rounding errors. The power law
    # magnifies them, so subtract the level here, and add LiteRT's response to it after the convolution.
    shifted_zero = builder.add("Min", builder.add("Relu", builder.add("Neg", lowest)), peak)
    level = builder.add("Sub", builder.add("Div", shifted_zero, divisor), 0.5)
    centred = builder.add("Sub", scaled, level)
    for spectrogram in spectrograms:
        mel = _add_frame_product(builder, centred, samples, spectrogram)
        yield builder.add("Add", mel, _add_level_response(builder, level, spectrogram))


def _add_fast_bands(
    builder: OnnxBuilder, audio: str, samples: int, spectrograms: Sequence[SpectrogramWeights], epsilon: float
) -> Iterator[str]:
    """Add nodes for each spectrogram's mel bands, scaling the bands since the audio has six times as many values."""
    lowest = builder.add("Unsqueeze", builder.add("ReduceMin", audio, axes=[1]), [2, 3])
    highest = builder.add("Unsqueeze", builder.add("ReduceMax", audio, axes=[1]), [2, 3])
    gain = builder.add("Reciprocal", builder.add("Add", builder.add("Sub", highest, lowest), epsilon))
    level = builder.add("Sub", -0.5, builder.add("Mul", lowest, gain))
    for spectrogram in spectrograms:
        mel = builder.add("Mul", _add_frame_product(builder, audio, samples, spectrogram), gain)
        response = 2 * spectrogram.hann.astype(np.float64) @ spectrogram.matrix
        yield builder.add("Add", mel, builder.add("Mul", level, response[:, None, None]))


def _add_level_response(builder: OnnxBuilder, level: str, spectrogram: SpectrogramWeights) -> str:
    """Add nodes for the mel bands (batch, bands, 1, 1) of a frame whose samples all equal `level`.

    LiteRT applies the window in float32 and the FFT in float64. Only the window's rounding error has to pass through
    the matrix at run time, and float32 is enough for that.
    """
    hann = spectrogram.hann.astype(np.float64)
    matrix = 2 * spectrogram.matrix
    rounded = builder.add("Cast", builder.add("Mul", level, hann), to=TensorProto.DOUBLE)
    exact = builder.add("Mul", builder.add("Cast", level, to=TensorProto.DOUBLE), builder.constant(hann))
    rounding = builder.add("Cast", builder.add("Sub", rounded, exact), to=TensorProto.FLOAT)
    response = builder.add("Add", builder.add("MatMul", rounding, matrix), builder.add("Mul", level, hann @ matrix))
    return builder.add("Unsqueeze", response, [2, 3])


def _add_frame_product(builder: OnnxBuilder, audio: str, samples: int, spectrogram: SpectrogramWeights) -> str:
    """Add nodes that multiply each frame by the Hann window and twice the matrix, giving (batch, bands, 1, frames)."""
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
    """Return a small basis (hop, vectors) for the parts of a block of samples that the kernel responds to.

    The low-frequency spectrogram ends at 3 kHz, so it needs only a quarter as many vectors as a block has samples.
    """
    vectors, singular_values, _ = np.linalg.svd(np.hstack(list(kernel)), full_matrices=False)
    residuals = np.sqrt(np.cumsum(singular_values[::-1] ** 2))
    needed = int((residuals > MAX_BASIS_ERROR * residuals[-1]).sum())
    return vectors[:, : math.ceil(needed / BASIS_STEP) * BASIS_STEP]


def _hop_in_blocks(graph: TfliteGraph, indices: int) -> int:
    """Return the hop in blocks. TensorFlow gathers frames at range(frames) * hop + range(blocks in a frame)."""
    if graph.is_constant(indices):
        starts = graph.constant(indices)[:, 0]
        return int(starts[1] - starts[0])
    first_blocks, _ = graph.with_constant(indices, "ADD")
    return int(graph.with_constant(first_blocks, "MUL")[1].item())


def _scaling_epsilon(graph: TfliteGraph, tensor: int) -> float:
    """Check that `tensor` is ((audio - min) / (max(audio - min) + epsilon) - 0.5) * 2, and return epsilon."""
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
