"""Detect human speech in audio with pyannote's segmentation model, or with Silero VAD if that is unavailable.

`silero_vad/` holds the unchanged model of Silero's release 6.3 and its MIT licence, since their package needs torch.
"""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import soxr
from scipy.ndimage import uniform_filter, uniform_filter1d
from scipy.signal import istft, stft

from ..common.logging import log
from ..errors import UserError
from .download import fetch
from .onnx_session import open_session
from .pretrained import SPEECH_NETWORK

RATE_HZ = 16_000
SMOOTHING_S = 0.33  # the probability of speech is averaged over this time
# Settings of `_levelled`. The detectors' thresholds depend on them, and come from benchmarks/speech_guard.py.
FFT_SAMPLES = 512
SPEECH_HZ = (60, 500)  # background noise is flattened in this band, and rolled off outside it like a voice
SONG_FROM_HZ = 2500
MAX_SONG_POWER = 4  # relative to the background noise


class SpeechDetector(ABC):
    name: str
    frame_s: float
    threshold: float

    def holds_speech(self, samples: np.ndarray, rate_hz: int) -> bool:
        return self.score(samples, rate_hz) >= self.threshold

    def score(self, samples: np.ndarray, rate_hz: int) -> float:
        """Return the highest probability of speech in a mono clip, after averaging over `SMOOTHING_S`."""
        if len(samples) < SMOOTHING_S * rate_hz or not np.ptp(samples):
            return 0.0
        samples = soxr.resample((samples - samples.mean()).astype(np.float32), rate_hz, RATE_HZ)
        probabilities = self._probabilities(_levelled(samples))
        return float(uniform_filter1d(probabilities, round(SMOOTHING_S / self.frame_s), mode="constant").max())

    @abstractmethod
    def _probabilities(self, samples: np.ndarray) -> np.ndarray:
        """Return the probability of speech in each frame."""


class Pyannote(SpeechDetector):
    name = "pyannote's segmentation 3.0"
    frame_s = 270 / RATE_HZ
    threshold = 0.8

    def __init__(self) -> None:
        self._session = open_session(fetch([SPEECH_NETWORK], self.name)[0], threads=1)

    def _probabilities(self, samples: np.ndarray) -> np.ndarray:
        (log_probabilities,) = self._session.run(None, {self._session.get_inputs()[0].name: samples[None, None]})
        return 1 - np.exp(log_probabilities[0, :, 0])  # the first class is "no speaker"


class Silero(SpeechDetector):
    name = "Silero VAD"
    frame_s = 512 / RATE_HZ
    threshold = 0.24

    def __init__(self) -> None:
        self._session = open_session(Path(__file__).with_name("silero_vad") / "silero_vad_16k_sequence.onnx", threads=1)

    def _probabilities(self, samples: np.ndarray) -> np.ndarray:
        frame, context = 512, 64  # the model takes each frame with the end of the previous one
        samples = np.pad(samples, (context, frame - len(samples) % frame))
        frames = np.lib.stride_tricks.sliding_window_view(samples, context + frame)[::frame]
        state = np.zeros((1, 1, 128), np.float32)
        return self._session.run(["speech_probs"], {"input": frames.copy(), "h": state, "c": state})[0].ravel()


def open_detector() -> SpeechDetector:
    """Open pyannote's detector, downloading it on first use. If that fails, warn and open the bundled Silero VAD."""
    try:
        return Pyannote()
    except UserError as error:
        log.warning(f"{Silero.name} is used to check the clips, and it misses more faint speech. {error}")
        return Silero()


def _levelled(samples: np.ndarray) -> np.ndarray:
    """Even out wind and rumble and turn down loud song, so that a faint voice stands out. Normalise the peak to 1."""
    hz, _, spectra = stft(samples, RATE_HZ, "cosine", FFT_SAMPLES)
    power = np.abs(spectra).astype(np.float64) ** 2
    ambience = uniform_filter1d(np.median(power, axis=1), 5).clip(min=1e-10 * power.mean())[:, None]
    over_ambience = uniform_filter(power, 3) / ambience
    song_gain = np.where(hz[:, None] > SONG_FROM_HZ, MAX_SONG_POWER / over_ambience.clip(min=MAX_SONG_POWER), 1)
    voice_gain = 1 / (1 + (SPEECH_HZ[0] / (hz + 1)) ** 8) / (1 + (hz / SPEECH_HZ[1]) ** 2)
    _, levelled = istft(spectra * np.sqrt(song_gain * voice_gain[:, None] / ambience), RATE_HZ, "cosine", FFT_SAMPLES)
    return (levelled / np.abs(levelled).max()).astype(np.float32)
