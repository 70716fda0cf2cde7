"""A clip's spectrogram as a JPEG, dark on light, without axes: the page draws those."""

from io import BytesIO

import numpy as np
from PIL import Image

from ..media.sonogram import sonogram
from .excerpts import RATE_HZ

WIDTH = 640
DECIBELS = (0, 9, 18, 28, 42)  # above the noise
COLOURS = np.array([(250, 249, 244), (214, 224, 216), (104, 156, 150), (28, 82, 104), (10, 20, 40)])


def spectrogram_jpeg(samples: np.ndarray) -> bytes:
    decibels, _ = sonogram(samples, RATE_HZ, hop=max(len(samples) // WIDTH, 1))
    pixels = np.stack([np.interp(decibels[::-1], DECIBELS, channel) for channel in COLOURS.T], axis=-1)
    buffer = BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
