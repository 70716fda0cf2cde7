"""Whether audio holds human speech, by Silero VAD.

`silero_vad/` holds the model of its makers' release 6.3, unchanged, and its MIT licence. Their package needs torch.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from .onnx_session import open_session

MODEL = Path(__file__).with_name("silero_vad") / "silero_vad_16k_sequence.onnx"
RATE_HZ = 16_000
FRAME = 512  # samples, so 32 ms
CONTEXT = 64  # samples of the frame before, which the model takes with each
# Chosen by benchmarks/speech_guard.py.
MIN_PROBABILITY = 0.5
MIN_FRAMES = 4  # in a row


def holds_speech(samples: np.ndarray, rate_hz: int) -> bool:
    return longest_run(speech_probabilities(samples, rate_hz) >= MIN_PROBABILITY) >= MIN_FRAMES


def speech_probabilities(samples: np.ndarray, rate_hz: int) -> np.ndarray:
    """One for each frame of a mono clip. The clip is heard at full volume, as a listener would hear it."""
    if not np.any(samples):
        return np.zeros(0, np.float32)
    samples = soxr.resample(samples.astype(np.float32), rate_hz, RATE_HZ)
    samples = samples / max(np.abs(samples).max(initial=0), 1e-9)
    samples = np.pad(samples, (CONTEXT, FRAME - len(samples) % FRAME))
    frames = np.lib.stride_tricks.sliding_window_view(samples, CONTEXT + FRAME)[::FRAME]
    state = np.zeros((1, 1, 128), np.float32)
    return _session().run(["speech_probs"], {"input": frames.copy(), "h": state, "c": state})[0].ravel()


def longest_run(flags: np.ndarray) -> int:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return int((edges[1::2] - edges[::2]).max(initial=0))


@cache
def _session() -> Any:
    return open_session(MODEL, threads=1)
