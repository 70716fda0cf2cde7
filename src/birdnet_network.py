"""BirdNET v2.4 as a torch network: its two spectrograms, its EfficientNet and its last layer.

The batch norms of the published file are folded into its convolutions, so there are none here.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

BANDS = 96
STEM_CHANNELS = 24
SLIM_STEM_FILTERS = 16
FEATURES = 1024
# The two spectrograms, of 0 to 3 kHz and of 0.5 to 15 kHz: a frame's length and hop, and the FFT bins that are used.
FRAMES = ((2048, 278, 128), (1024, 280, 320))
MIN_POWER = 1e-36  # keeps the logarithm finite
EPSILON = 1e-6
TYPICAL_SCALE = 0.05  # of a row of the last layer
CPU_BATCH_SIZE = 4  # for the frozen layers, whose feature maps then stay in the processor's cache


@dataclass(frozen=True)
class Stage:
    """A stage of inverted residual blocks. The first halves height and width. `hidden` has each one's channels."""

    channels: int
    hidden: tuple[int, ...]
    gate: int = 0  # the channels inside squeeze-and-excitation, or 0 for none


STAGES = (
    Stage(36, (72,) * 3),
    Stage(72, (288,) * 4, gate=18),
    Stage(108, (864,) * 5, gate=27),
    Stage(192, (1536,) * 4, gate=48),
)
SLIM_STAGES = tuple(
    replace(stage, hidden=(hidden,) * len(stage.hidden))
    for stage, hidden in zip(STAGES, (24, 80, 224, 448), strict=True)
)


class Convolution(nn.Module):
    """A convolution whose weights are `scale` times `unit`, where only `unit` is trained.

    BirdNET's channels differ greatly in magnitude. This lets one learning rate change each by the same fraction.
    """

    scale: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, int] = (1, 1),
        *,
        stride: tuple[int, int] = (1, 1),
        padding: tuple[int, int] = (0, 0),
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.padding = padding
        self.groups = groups
        self.unit = nn.Parameter(torch.zeros(outputs, inputs // groups, *kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("scale", torch.ones(outputs, 1, 1, 1))

    @property
    def weight(self) -> Tensor:
        return self.unit * self.scale

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        """Set the weight and bias. A channel of zeros gets a typical scale, so that it can still learn."""
        size = weight.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
        self.scale.copy_(size.where(size > 0, TYPICAL_SCALE))
        self.unit.copy_(weight / self.scale)
        self.bias.copy_(bias)

    def forward(self, maps: Tensor) -> Tensor:
        return functional.conv2d(maps, self.weight, self.bias, self.stride, self.padding, groups=self.groups)


class MelSpectrogram(nn.Module):
    """One of BirdNET's two spectrograms. It keeps only the real part of each FFT, and squares after the filters."""

    hann: Tensor
    filters: Tensor
    exponent: Tensor

    def __init__(self, length: int, hop: int, bins: int, frame_step: int) -> None:
        super().__init__()
        self.hop = hop
        self.frame_step = frame_step
        self.register_buffer("hann", torch.zeros(length))
        self.register_buffer("filters", torch.zeros(bins, BANDS))
        self.register_buffer("exponent", torch.ones(()))

    def forward(self, centred: Tensor, level: Tensor) -> Tensor:
        """Compute spectrograms (clips, bands, frames) of audio given as `centred` plus a constant `level`.

        `centred` has shape (clips, samples), and `level` has shape (clips, 1).
        """
        bins = len(self.filters)
        frames = centred.unfold(1, len(self.hann), self.hop * self.frame_step)
        spectra = torch.fft.rfft(frames * self.hann)[..., :bins].real
        # Digital silence has only the constant's spectrum, which in float32 would be mostly rounding errors.
        constant = (level * self.hann).to("cpu" if level.is_mps else level.device).double()
        level_spectrum = torch.fft.rfft(constant)[:, None, :bins].real.float().to(level.device)
        power = ((spectra + level_spectrum) @ self.filters).square()
        return (power.clamp(min=MIN_POWER).log() * self.exponent).exp().mT


class Spectrograms(nn.Module):
    """BirdNET's front end. It scales waveforms (clips, samples) to [-1, 1] and returns (clips, 2, bands, frames)."""

    gain: Tensor
    offset: Tensor

    def __init__(self, frame_step: int) -> None:
        super().__init__()
        self.channels: Any = nn.ModuleList(MelSpectrogram(*sizes, frame_step) for sizes in FRAMES)
        self.register_buffer("gain", torch.ones(len(FRAMES), 1, 1))
        self.register_buffer("offset", torch.zeros(len(FRAMES), 1, 1))

    def forward(self, waveforms: Tensor) -> Tensor:
        lowest = waveforms.amin(dim=1, keepdim=True)
        span = waveforms.amax(dim=1, keepdim=True) - lowest
        level = 2 * (-lowest).clamp(torch.zeros_like(span), span) / (span + EPSILON) - 1  # what 0 is scaled to
        centred = 2 * (waveforms - lowest) / (span + EPSILON) - 1 - level
        return torch.stack([channel(centred, level) for channel in self.channels], dim=1) * self.gain + self.offset


class Stem(nn.Module):
    """The first layers: a convolution, then max and mean pooling of column pairs. The output is 48 x 128."""

    def __init__(self, *, slim: bool) -> None:
        super().__init__()
        filters = SLIM_STEM_FILTERS if slim else STEM_CHANNELS
        # With every second frame, a kernel and a stride half as wide cover the same time.
        self.padding = (1, 2, 1, 1) if slim else (3, 4, 1, 1)  # left, right, top, bottom
        kernel, stride = ((4, 4), (2, 1)) if slim else ((4, 8), (2, 2))
        self.convolution = Convolution(len(FRAMES), filters, kernel, stride=stride)
        self.merge = Convolution(2 * filters, STEM_CHANNELS)

    def pooled(self, spectrograms: Tensor) -> Tensor:
        """Convolve the spectrograms, and return the max-pooled channels followed by the mean-pooled ones."""
        padded = functional.pad(spectrograms, self.padding).contiguous(memory_format=torch.channels_last)
        maps = self.convolution(padded).relu()
        left, right = maps[..., 0::2], maps[..., 1::2]
        return torch.cat([torch.maximum(left, right), (left + right) / 2], dim=1)

    def forward(self, spectrograms: Tensor) -> Tensor:
        return self.merge(self.pooled(spectrograms))


class InvertedResidual(nn.Module):
    """An inverted residual block: expansion, depthwise convolution, squeeze-and-excitation (`gate`), projection."""

    def __init__(self, inputs: int, hidden: int, outputs: int, gate: int, *, halves: bool) -> None:
        super().__init__()
        self.halves = halves
        self.expand = Convolution(inputs, hidden)
        stride = (2, 2) if halves else (1, 1)
        self.depthwise = Convolution(hidden, hidden, (3, 3), stride=stride, padding=(1, 1), groups=hidden)
        self.squeeze = Convolution(hidden, gate) if gate else None
        self.excite = Convolution(gate, hidden) if gate else None
        self.project = Convolution(hidden, outputs)

    def filtered(self, maps: Tensor) -> Tensor:
        """Apply the expansion and the depthwise convolution."""
        return functional.silu(self.depthwise(functional.silu(self.expand(maps))))

    def gated(self, hidden: Tensor) -> Tensor:
        """Apply squeeze-and-excitation, if the block has it."""
        if self.squeeze is None or self.excite is None:
            return hidden
        return hidden * self.excite(functional.silu(self.squeeze(hidden.mean(dim=(2, 3), keepdim=True)))).sigmoid()

    def forward(self, maps: Tensor) -> Tensor:
        result = self.project(self.gated(self.filtered(maps)))
        return result if self.halves else result + maps


class Top(nn.Module):
    """The last layers of the backbone, which turn feature maps into embeddings (clips, features)."""

    def __init__(self, channels: int, *, slim: bool) -> None:
        super().__init__()
        self.norm = Convolution(channels, channels, groups=channels)
        self.convolution = Convolution(channels, FEATURES, (3, 3), stride=(1, 2) if slim else (1, 1))

    def forward(self, maps: Tensor) -> Tensor:
        return self.convolution(self.norm(maps).relu()).relu().mean(dim=(2, 3))


class BirdNetClassifier(nn.Module):
    """BirdNET, from 3 s waveforms at 48 kHz (clips, samples) to logits (clips, species) and embeddings.

    Embeddings are (clips, features). A `slim` network uses every second frame, has about a third of the hidden
    channels, and embeds every second column. With `frozen_stages`, the stem and that many stages are not trained.
    """

    features = FEATURES

    rows = 0  # its window is shorter than a row

    def __init__(self, n_species: int, *, slim: bool = False, frozen_stages: int = 0) -> None:
        super().__init__()
        self.spectrograms = Spectrograms(frame_step=2 if slim else 1)
        self.backbone: Any = nn.Sequential(Stem(slim=slim))
        channels = STEM_CHANNELS
        for stage in SLIM_STAGES if slim else STAGES:
            blocks = [
                InvertedResidual(stage.channels if i else channels, hidden, stage.channels, stage.gate, halves=i == 0)
                for i, hidden in enumerate(stage.hidden)
            ]
            self.backbone.append(nn.Sequential(*blocks))
            channels = stage.channels
        self.backbone.append(Top(channels, slim=slim))
        self.head = Convolution(FEATURES, n_species)
        self.frozen_layers = 1 + frozen_stages if frozen_stages else 0
        self.backbone[: self.frozen_layers].requires_grad_(False)

    def forward(self, waveforms: Tensor, frozen_maps: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return logits and embeddings. Pass `self.frozen_maps(waveforms)` if it is at hand, to save computing it."""
        maps = self.frozen_maps(waveforms) if frozen_maps is None else frozen_maps
        # 16-bit precision changes the scores by up to 0.04, so only training may use it.
        with nullcontext() if self.training else torch.autocast(maps.device.type, enabled=False):
            embeddings = self.backbone[self.frozen_layers :](maps)
            return functional.linear(embeddings, self.head.weight.flatten(1), self.head.bias), embeddings

    @torch.no_grad()
    def frozen_maps(self, waveforms: Tensor) -> Tensor:
        """Compute the spectrograms and run the layers that are not trained, in float32."""
        frozen = self.backbone[: self.frozen_layers]
        parts = waveforms.split(CPU_BATCH_SIZE if waveforms.is_cpu else len(waveforms))
        with torch.autocast(waveforms.device.type, enabled=False):
            return torch.cat([frozen(self.spectrograms(part)) for part in parts])

    @property
    def blocks(self) -> list[InvertedResidual]:
        return [block for stage in self.backbone[1:-1] for block in stage]

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Replace the last layer with one that has a row of `weight` (species, features) for each species."""
        self.head = Convolution(FEATURES, len(bias)).to(bias.device)
        self.head.assign(weight.reshape(-1, FEATURES, 1, 1), bias)

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict(weights)

    def on(self, device: torch.device | str) -> "BirdNetClassifier":
        """Move the network to `device`, in channels-last memory format."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
