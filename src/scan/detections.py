"""From one file's sparse window scores to detections. Pure functions."""

import numpy as np

DETECTION = np.dtype([("start_s", "f8"), ("end_s", "f8"), ("species", "u2"), ("score", "f8")])
DECIMALS = 4  # scores are rounded before they are cut, so that a table and its threshold agree


def smoothed(scores: np.ndarray, windows: int, weight: float, reach: int) -> np.ndarray:
    """Each score mixed with those `reach` windows to either side, as `postprocess.in_context` does for all."""
    values = scores["score"].astype(float)
    window = scores["window"].astype(np.int64)
    if not weight or not len(scores):
        return values
    keys = window << 16 | scores["species"]
    total = np.zeros(len(keys))
    neighbours = np.zeros(len(keys))
    for step in (-reach, reach):
        wanted = keys + (step << 16)
        at = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        total += values[at] * (keys[at] == wanted)
        neighbours += (window + step >= 0) & (window + step < windows)
    return np.where(neighbours > 0, (1 - weight) * values + weight * total / np.maximum(neighbours, 1), values)


def in_seconds(scores: np.ndarray, values: np.ndarray, step_s: float, window_s: float, seconds: float) -> np.ndarray:
    start_s = scores["window"] * step_s
    columns = [start_s.round(3), np.minimum(start_s + window_s, seconds).round(3), scores["species"]]
    return np.asarray(np.rec.fromarrays([*columns, values.round(DECIMALS)], dtype=DETECTION))


def merged(detections: np.ndarray) -> np.ndarray:
    """Windows of one species that touch or overlap become one detection, with their highest score."""
    if not len(detections):
        return detections
    rows = np.sort(detections, order=["species", "start_s"])
    apart = (rows["species"][1:] != rows["species"][:-1]) | (rows["start_s"][1:] > rows["end_s"][:-1] + 2e-3)
    firsts = np.flatnonzero(np.r_[True, apart])
    runs = rows[firsts]
    runs["end_s"], runs["score"] = (np.maximum.reduceat(rows[name], firsts) for name in ("end_s", "score"))
    return np.sort(runs, order=["start_s", "species"])
