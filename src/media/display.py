"""Show a stretch of a recording in a notebook: as a spectrogram, and as a player."""

import base64
import html
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from matplotlib.axes import Axes

from ..common.plots import Plot, as_text
from ..errors import UserError
from .audio_file import UnreadableAudio
from .clips import cut_clips
from .numpy_spectrogram import RANGE_DB, sonogram

RATE_HZ = 24_000


def draw_spectrogram(axes: Axes, path: Path, start_s: float, seconds: float) -> None:
    """Draw the spectrogram of some seconds of a file, or a note if the file cannot be read."""
    try:
        decibels, top_hz = sonogram(_cut(path, start_s, seconds), RATE_HZ)
    except UserError:
        axes.text(0.5, 0.5, as_text(f"{path.name}\ncannot be read"), ha="center", transform=axes.transAxes)
        return
    extent = (start_s, start_s + seconds, 0, top_hz / 1000)
    axes.imshow(decibels, origin="lower", aspect="auto", cmap="gray_r", vmin=0, vmax=RANGE_DB, extent=extent)
    axes.set(ylabel="kHz")


@dataclass(frozen=True)
class Player:
    """Some seconds of a file, which a notebook shows as a title, a spectrogram and an audio player."""

    title: str
    path: Path
    start_s: float
    seconds: float

    def _repr_html_(self) -> str:
        soundfile.write(sound := io.BytesIO(), _cut(self.path, self.start_s, self.seconds), RATE_HZ, format="MP3")
        plot = Plot(6, 1.6)
        draw_spectrogram(plot.subplots(), self.path, self.start_s, self.seconds)
        plot.savefig(picture := io.BytesIO(), format="jpeg", dpi=80)
        image, audio = (base64.b64encode(buffer.getvalue()).decode() for buffer in (picture, sound))
        return (
            f'<p>{html.escape(self.title)}<br><img src="data:image/jpeg;base64,{image}" alt="Spectrogram"><br>'
            f'<audio controls src="data:audio/mpeg;base64,{audio}"></audio></p>'
        )

    def __repr__(self) -> str:
        return self.title


def _cut(path: Path, start_s: float, seconds: float) -> np.ndarray:
    try:
        return cut_clips(path, [start_s], seconds, RATE_HZ)[start_s]
    except (UnreadableAudio, KeyError):
        raise UserError(f"{path} cannot be read at {start_s:g} s. Has it moved or changed?") from None
