"""The front ends in torch, which turn batches of waveforms into the networks' input spectrograms on any device."""

import librosa
import torch
from torch import Tensor, nn

from ..schema import FrontEnd
from .numpy_spectrogram import FLOOR_DB, MIN_POWER, STEEPEST_FALL

CPU_BATCH_SIZE = 4  # the spectra of this many clips stay in the processor's cache


class Spectrogram(nn.Module):
    """A front end from waveforms (clips, samples) to spectrograms (clips, 1, mels, frames), always in float32."""

    window: Tensor
    filters: Tensor

    def __init__(self, settings: FrontEnd) -> None:
        super().__init__()
        self.settings = settings
        filters = librosa.filters.mel(
            sr=settings.rate_hz,
            n_fft=settings.n_fft,
            n_mels=settings.n_mels,
            fmin=settings.fmin_hz,
            fmax=settings.fmax_hz,
        )
        self.register_buffer("filters", torch.from_numpy(filters).T.contiguous(), persistent=False)
        self.register_buffer("window", torch.hann_window(settings.n_fft), persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        power = self.mel_power(waveforms)
        return self.scaled(power if self.settings.scaling == "grey" else without_cliffs(power))

    def mel_power(self, waveforms: Tensor, *, centred: bool = True) -> Tensor:
        """Compute the mel power (clips, mels, frames) of waveforms (clips, samples)."""
        n_fft = self.settings.n_fft
        parts = []
        for part in waveforms.split(CPU_BATCH_SIZE if waveforms.is_cpu else len(waveforms)):
            spectra = torch.stft(
                part, n_fft, self.settings.hop, window=self.window, center=centred, return_complex=True
            ).mT
            parts.append(torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag) @ self.filters)
        return torch.cat(parts).mT

    def scaled(self, power: Tensor) -> Tensor:
        """Scale mel power (clips, mels, frames) into the network's input (clips, 1, mels, frames)."""
        return (grey_levels(power) if self.settings.scaling == "grey" else above_median(power))[:, None]


def grey_levels(power: Tensor) -> Tensor:
    """Apply the published scaling: stretch each clip's decibels to the integers 0..255, and divide by 255."""
    decibels = 10 * power.clamp(min=MIN_POWER).log10()
    peak = decibels.amax(dim=(1, 2), keepdim=True)
    decibels = torch.maximum(decibels, peak - FLOOR_DB)
    low = decibels.amin(dim=(1, 2), keepdim=True)
    return (255 * ((decibels - low) / (peak - low).clamp(min=1e-6))).floor() / 255


def without_cliffs(power: Tensor) -> Tensor:
    """Add steady power wherever the bands' medians fall faster with frequency than those of natural sound do.

    A codec switches the bands at its cut-off on and off, which against their tiny median looks like a high song.
    """
    medians = power.median(dim=2, keepdim=True).values
    fall = STEEPEST_FALL * torch.arange(power.shape[1], device=power.device)[:, None]
    sloped = (((medians + 1e-30).log() + fall).cummax(dim=1).values - fall).exp()
    return power + (sloped - medians).clamp(min=0)


def above_median(power: Tensor) -> Tensor:
    """Return log power above each band's median over time, which removes gain, microphone colour and steady noise."""
    level = power.mean(dim=(1, 2), keepdim=True)
    # The floor makes a band that a recorder or codec left empty flat, instead of amplified rounding error.
    log_power = (power + level * 1e-6 + 1e-30).log()
    sounding = power.mean(dim=1, keepdim=True) > level * 1e-8  # padding must not drag the median down
    median = log_power.masked_fill(~sounding, torch.nan).nanmedian(dim=2, keepdim=True).values
    return torch.where(sounding, log_power - median, 0).clamp(min=-2) / 2
