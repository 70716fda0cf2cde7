"""The threshold at which a species' detections reach a wanted precision, from a checked sample. Pure functions."""

import numpy as np
from scipy.optimize import isotonic_regression

STEPS = 1000


def step_of(scores: np.ndarray) -> np.ndarray:
    return (scores * STEPS + 1e-6).astype(int).clip(0, STEPS - 1)


def threshold_for(
    wanted: float, scores: np.ndarray, right: np.ndarray, counts: np.ndarray
) -> tuple[float, float] | None:
    """The lowest checked score above which the precision is `wanted`, and that precision. None if there is none.

    The sample is spread evenly over scores and a scan is not, so the chance of being right is fitted as a rising
    function of the score, and weighed by `counts`: how many of the scan's windows lie in each step.
    """
    steps, group, sizes = np.unique(step_of(scores), return_inverse=True, return_counts=True)
    hits = np.bincount(group, right)
    chance = np.interp(np.arange(STEPS), steps, isotonic_regression(hits / sizes, weights=sizes).x)
    counts = np.maximum(counts, np.bincount(steps, sizes, STEPS))
    for step in steps[hits > 0]:
        precision = float(np.average(chance[step:], weights=counts[step:]))
        if precision >= wanted - 1e-9:
            return int(step) / STEPS, precision
    return None
