"""From one file's sparse window scores to detections. Pure functions."""

import numpy as np

from ..common.window_scores import SPARSE

DETECTION = np.dtype([("start_s", "f8"), ("end_s", "f8"), ("species", "u2"), ("score", "f8"), ("right", "?")])
DECIMALS = 4  # scores are rounded before a threshold is applied, so that a table and its threshold agree


def smoothed(scores: np.ndarray, windows: int, weight: float, reach: int) -> np.ndarray:
    """Each score mixed with those `reach` windows to either side, as `postprocess.in_context` does for all.

    A window with no score of its own gets one from its neighbours.
    """
    if not weight or not len(scores):
        return scores
    stored = scores["window"].astype(np.int64) << 16 | scores["species"]
    keys = np.unique(np.concatenate([stored - (reach << 16), stored, stored + (reach << 16)]))
    keys = keys[(keys >= 0) & (keys >> 16 < windows)]
    window = keys >> 16

    def values_at(step: int) -> np.ndarray:
        wanted = keys + (step << 16)
        at = np.searchsorted(stored, wanted).clip(max=len(stored) - 1)
        return np.where(stored[at] == wanted, scores["score"][at], 0.0)

    neighbours = np.count_nonzero([window >= reach, window + reach < windows], axis=0)
    own = values_at(0)
    mixed = (1 - weight) * own + weight * (values_at(-reach) + values_at(reach)) / np.maximum(neighbours, 1)
    result = np.zeros(len(keys), SPARSE)
    result["window"] = window
    result["species"] = keys & 0xFFFF
    result["score"] = np.where(neighbours > 0, mixed, own)
    return result


def in_seconds(scores: np.ndarray, step_s: float, window_s: float, seconds: float) -> np.ndarray:
    start_s = scores["window"] * step_s
    rows = np.zeros(len(scores), DETECTION)
    rows["start_s"] = start_s.round(3)
    rows["end_s"] = np.minimum(start_s + window_s, seconds).round(3)
    rows["species"] = scores["species"]
    rows["score"] = scores["score"].astype(float).round(DECIMALS)
    return rows


def merged(detections: np.ndarray) -> np.ndarray:
    """Windows of one species that touch or overlap become one detection, with their highest score."""
    if not len(detections):
        return detections
    rows = detections[np.lexsort((detections["start_s"], detections["species"]))]
    apart = (rows["species"][1:] != rows["species"][:-1]) | (rows["start_s"][1:] > rows["end_s"][:-1] + 2e-3)
    firsts = np.flatnonzero(np.r_[True, apart])
    runs = rows[firsts]
    for name in ("end_s", "score", "right"):
        runs[name] = np.maximum.reduceat(rows[name], firsts)
    return runs[np.lexsort((runs["species"], runs["start_s"]))]
