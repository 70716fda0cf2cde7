"""Where a scan's windows lie in a file.

Windows follow each other at the model's step. A recording may store the spans of its last windows instead: that of the
one window that was moved back to end with the file, or those of all its detections if they were imported.
"""

import numpy as np
from numpy.typing import ArrayLike

from .records import ScannedFile
from .settings import ScanModel

SAME_S = 2e-3


def packed_spans(spans: ArrayLike) -> bytes:
    """Encode the (start, end) seconds of a recording's last windows, which must be sorted."""
    return np.asarray(spans, "<f8").round(3).tobytes()


def stored_spans(file: ScannedFile) -> np.ndarray:
    """Return the seconds (windows, 2) of the file's last windows, which do not follow the model's step."""
    return np.frombuffer(file.spans, "<f8").reshape(-1, 2)


def spans_of(file: ScannedFile, model: ScanModel, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds at which these windows start, and those at which they end."""
    start_s = (windows * model.step_s).round(3)
    end_s = np.minimum(start_s + model.window_s, file.seconds).round(3)
    if len(spans := stored_spans(file)):
        rows = windows.astype(np.int64) - (file.windows - len(spans))
        is_stored = (rows >= 0) & (rows < len(spans))
        start_s[is_stored], end_s[is_stored] = spans[rows[is_stored]].T
    return start_s, end_s


def span_of(file: ScannedFile, model: ScanModel, window: int) -> tuple[float, float]:
    """Return the seconds at which one window starts and ends."""
    start_s, end_s = spans_of(file, model, np.array([window]))
    return float(start_s[0]), float(end_s[0])


def window_numbers(file: ScannedFile, model: ScanModel, start_s: ArrayLike, end_s: ArrayLike = 0.0) -> np.ndarray:
    """Return the numbers of the windows with these starts. `end_s` tells apart imported ones that start together."""
    numbers = np.rint(np.asarray(start_s) / model.step_s).astype(np.int64)
    if not len(spans := stored_spans(file)):
        return numbers
    # Complex numbers sort by their real part first.
    rows = np.searchsorted(spans @ [1, 1j], np.round(np.asarray(start_s) + 1j * np.asarray(end_s), 3)).clip(
        max=len(spans) - 1
    )
    return np.where(abs(spans[rows, 0] - start_s) < SAME_S, file.windows - len(spans) + rows, numbers)


def windows_near(file: ScannedFile, model: ScanModel, start_s: float, end_s: float) -> dict[int, tuple[float, float]]:
    """Return the span of every window that touches a stretch of the file, by the window's number."""
    spans = stored_spans(file)
    regular = file.windows - len(spans)
    first = max(int((start_s - model.window_s) / model.step_s), 0)
    stop = min(int(end_s / model.step_s) + 2, regular)
    touching = np.flatnonzero((spans[:, 0] <= end_s) & (spans[:, 1] >= start_s))
    numbers = np.concatenate([np.arange(first, stop), regular + touching])
    return dict(zip(numbers.tolist(), map(tuple, np.transpose(spans_of(file, model, numbers)).tolist()), strict=True))


def overlap_step_s(model: ScanModel) -> float:
    """Return the step between windows if they overlap, or else 0, as `Verdict.step_s` stores it."""
    return model.step_s if model.step_s < model.window_s - SAME_S else 0.0
