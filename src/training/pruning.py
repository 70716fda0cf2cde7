"""Prune BirdNET into a slim network, keeping the channels that matter most for a sample of audio.

Block by block, the slim network keeps the hidden channels that best predict the full block's output, and its
projection is fitted to that output by least squares. So each block also corrects the errors of earlier blocks.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..birdnet_network import (
    CPU_BATCH_SIZE,
    FRAMES,
    SLIM_STEM_FILTERS,
    STEM_CHANNELS,
    BirdNetClassifier,
    Convolution,
    InvertedResidual,
    Stem,
)
from ..common.logging import progress

RIDGE = 0.03  # pulls the fitted weights toward BirdNET's own, as a share of each channel's variance


@dataclass(frozen=True)
class ChannelRegression:
    """The normal equations of a ridge regression from the channels of input feature maps to those of output maps."""

    covariance: Tensor  # (inputs, inputs)
    cross: Tensor  # (inputs, outputs)
    input_mean: Tensor
    output_mean: Tensor

    @classmethod
    def of(cls, pairs: Iterable[tuple[Tensor, Tensor]], prior: Tensor) -> "ChannelRegression":
        """Build the regression from (input, output) batches, shrinking toward `prior` (outputs, inputs, 1, 1)."""
        squares = products = torch.zeros((), dtype=torch.float64)
        for inputs, outputs in pairs:
            rows = pad(_positions(inputs), (0, 1), value=1.0)  # a column of ones gives the count and the sums
            squares = squares + (rows.T @ rows).double()
            products = products + (rows.T @ _positions(outputs)).double()
        count = squares[-1, -1]
        input_mean = squares[-1, :-1] / count
        output_mean = products[-1] / count
        covariance = squares[:-1, :-1] / count - input_mean.outer(input_mean)
        ridge = RIDGE * covariance.diag().clamp(min=0) + 1e-6
        cross = products[:-1] / count - input_mean.outer(output_mean) + ridge[:, None] * prior.flatten(1).T
        return cls(covariance + ridge.diag(), cross, input_mean, output_mean)

    def best_inputs(self, count: int) -> list[int]:
        """Select `count` input channels greedily, each time the one that explains the most remaining variance."""
        variance = self.covariance.diag().clone()
        cross = self.cross.clone()
        factor = torch.zeros(count, len(variance), dtype=torch.float64)  # Cholesky, pivoted on the chosen inputs
        chosen: list[int] = []
        for row in factor:
            explained = cross.square().sum(dim=1) / variance.clamp(min=1e-12)
            explained[chosen] = -1
            chosen.append(best := int(explained.argmax()))
            deviation = variance[best].sqrt()
            row.copy_((self.covariance[best] - factor[:, best] @ factor) / deviation)
            cross -= row.outer(cross[best] / deviation)
            variance -= row.square()
        return chosen

    def solve_into(self, convolution: Convolution) -> None:
        """Solve the regression, and store its weights and bias in a 1 x 1 `convolution`."""
        weight = torch.linalg.solve(self.covariance, self.cross).T
        convolution.assign(weight.float()[..., None, None], (self.output_mean - weight @ self.input_mean).float())


@torch.no_grad()
def pruned(full: BirdNetClassifier, waveforms: Tensor) -> BirdNetClassifier:
    """Return a slim network whose outputs for `waveforms` (clips, samples) are close to those of `full`."""
    slim = BirdNetClassifier(len(full.head.bias), slim=True).on("cpu")
    for part, source in (
        (slim.spectrograms, full.spectrograms),
        (slim.backbone[-1], full.backbone[-1]),
        (slim.head, full.head),
    ):
        part.load_state_dict(source.state_dict())
    batches = waveforms.split(CPU_BATCH_SIZE)
    wanted = [full.backbone[0](full.spectrograms(batch)) for batch in batches]
    maps = _fit_stem(slim.backbone[0], full.backbone[0], [slim.spectrograms(batch) for batch in batches], wanted)
    for part, source in progress(list(zip(slim.blocks, full.blocks, strict=True)), what="Pruning", unit="block"):
        wanted = [source(batch) for batch in wanted]
        maps = _fit_block(part, source, maps, wanted)
    return slim


def _fit_stem(slim: Stem, full: Stem, spectrograms: Sequence[Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
    """Keep the stem's most useful filters, fit `slim` to the `wanted` outputs, and return its outputs."""
    every_filter = deepcopy(slim)
    every_filter.convolution = Convolution(len(FRAMES), STEM_CHANNELS, (4, 4), stride=slim.convolution.stride)
    # The slim stem sees every second frame, so add up each pair of the kernel's columns.
    every_filter.convolution.assign(full.convolution.weight.unflatten(3, (-1, 2)).sum(dim=4), full.convolution.bias)
    of_maxima, of_means = full.merge.weight.chunk(2, dim=1)
    means = (every_filter.pooled(batch)[:, STEM_CHANNELS:] for batch in spectrograms)
    kept = ChannelRegression.of(zip(means, wanted, strict=True), of_maxima + of_means).best_inputs(SLIM_STEM_FILTERS)
    slim.convolution.assign(every_filter.convolution.weight[kept], every_filter.convolution.bias[kept])
    prior = torch.cat([of_maxima[:, kept], of_means[:, kept]], dim=1)
    ChannelRegression.of(zip(map(slim.pooled, spectrograms), wanted, strict=True), prior).solve_into(slim.merge)
    return [slim(batch) for batch in spectrograms]


def _fit_block(
    slim: InvertedResidual, full: InvertedResidual, inputs: Sequence[Tensor], wanted: Sequence[Tensor]
) -> list[Tensor]:
    """Keep the block's most useful hidden channels, fit `slim` to the `wanted` outputs, and return its outputs."""
    residuals = wanted if full.halves else [after - before for before, after in zip(inputs, wanted, strict=True)]
    hidden = [full.filtered(batch) for batch in inputs]
    regression = ChannelRegression.of(zip(map(full.gated, hidden), residuals, strict=True), full.project.weight)
    kept = regression.best_inputs(len(slim.expand.bias))
    for layer, source in ((slim.expand, full.expand), (slim.depthwise, full.depthwise), (slim.excite, full.excite)):
        if layer and source:
            layer.assign(source.weight[kept], source.bias[kept])
    if slim.squeeze and full.squeeze:
        means = torch.cat([batch.mean(dim=(2, 3), keepdim=True) for batch in hidden])
        ChannelRegression.of([(means[:, kept], full.squeeze(means))], full.squeeze.weight[:, kept]).solve_into(
            slim.squeeze
        )
    gated = (slim.gated(batch[:, kept]) for batch in hidden)
    ChannelRegression.of(zip(gated, residuals, strict=True), full.project.weight[:, kept]).solve_into(slim.project)
    return [slim(batch) for batch in inputs]


def _positions(maps: Tensor) -> Tensor:
    """Flatten (clips, channels, height, width) to a row for each position."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)
