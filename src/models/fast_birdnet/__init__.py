"""Run BirdNET v2.4 in ONNX Runtime, which gives the same scores as its .tflite file in far less time.

The modules of this package convert that file. Running the result imports neither LiteRT nor onnx.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..export_folder import EARLY_FILE, LATE_FILE
from ..onnx_session import CPU, start_session

FORMAT_VERSION = 2  # in the cache folder's name; raise it when the conversion changes
MAX_BATCH_SIZE = 16  # larger batches are no faster


class BirdNetNetwork:
    """A converted BirdNET, which many threads can call at once. On the CPU, each call runs on the calling thread."""

    def __init__(self, folder: Path, providers: Sequence[str] = (CPU,)) -> None:
        # On the CPU, the early feature maps of one window just fit a core's cache.
        early_batch_size = 1 if providers[0] == CPU else None
        self._late = start_session(folder / LATE_FILE, 1, providers)
        self._early = start_session(folder / EARLY_FILE, 1, providers, early_batch_size)
        self._early_batch_size = early_batch_size or MAX_BATCH_SIZE
        self.window_samples: int = self._early.get_inputs()[0].shape[1]
        self.classes: int = self._late.get_outputs()[0].shape[1]
        self.embedding_size: int = self._late.get_outputs()[1].shape[1]

    def __call__(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return logits (windows, classes) and embeddings (windows, embedding_size) for audio (windows, samples)."""
        if windows.ndim != 2 or windows.shape[1] != self.window_samples:
            raise ValueError(f"Windows must have the shape (n, {self.window_samples}), not {windows.shape}.")
        logits = np.empty((len(windows), self.classes), np.float32)
        embeddings = np.empty((len(windows), self.embedding_size), np.float32)
        for start in range(0, len(windows), MAX_BATCH_SIZE):
            batch = slice(start, start + MAX_BATCH_SIZE)
            logits[batch], embeddings[batch] = self._late.run(None, {"features": self._run_early(windows[batch])})
        return logits, embeddings

    def _run_early(self, windows: np.ndarray) -> np.ndarray:
        features = []
        for start in range(0, len(windows), self._early_batch_size):
            audio = np.ascontiguousarray(windows[start : start + self._early_batch_size], np.float32)
            features.append(self._early.run(None, {"audio": audio})[0])
        return np.concatenate(features)
