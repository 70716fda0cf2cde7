"""The two augmentations of TH-Birds: stochastic blur and random branches.

Each is drawn from a seeded generator and then applied. Images are bytes (height, width, 3), and no box changes.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.ndimage import uniform_filter

MIN_BIRD_PX = 25
BARK = np.array([87.35, 89.24, 82.97])
BARK_GRAIN = np.array([2.487, 2.497, 2.435])
BARK_SPREAD = 43.0  # of lightness between the measured barks
BARK_TINT = 8.0  # of each channel around that lightness
THICKNESS = 0.1  # of the bird's shorter side
THICKNESS_DEVIATION_PX = 1.0
STEP_PX = 8


@dataclass(frozen=True)
class Blur:
    area: tuple[int, int, int, int]  # left, top, right, bottom
    kernel: tuple[int, int]  # height, width


@dataclass(frozen=True, eq=False)
class Branch:
    start: np.ndarray  # x, y
    end: np.ndarray
    thicknesses: np.ndarray  # at even steps from start to end
    colour: np.ndarray
    grain_seed: int


def draw_blur(rng: np.random.Generator, box: np.ndarray, reach: float, motion_p: float) -> Blur:
    """An area of at least half of each side of the box. k is at most `reach` of the bird's size."""
    sides = box[2:] - box[:2]
    own = sides * rng.uniform(0.5, 1, 2)
    first = box[:2] + rng.uniform(0, 1, 2) * (sides - own)
    k = int(rng.integers(1, max(round(reach * np.sqrt(sides.prod())), 1) + 1))
    left, top, right, bottom = np.r_[np.floor(first), np.ceil(first + own)].astype(int).tolist()
    return Blur((left, top, right, bottom), (1, 4 * k + 1) if rng.random() < motion_p else (2 * k + 1, 2 * k + 1))


def blurred(pixels: np.ndarray, blur: Blur) -> np.ndarray:
    left, top, right, bottom = blur.area
    margin = max(blur.kernel)
    x = max(left - margin, 0)
    y = max(top - margin, 0)
    result = pixels.copy()
    around = uniform_filter(pixels[y : bottom + margin, x : right + margin].astype(np.float32), (*blur.kernel, 1))
    result[top:bottom, left:right] = around[top - y : bottom - y, left - x : right - x].round()
    return result


def draw_branches(rng: np.random.Generator, box: np.ndarray, colours: Literal["grey", "varied"]) -> list[Branch]:
    """Two or three, or none for a small bird. Their ends stay inside the box."""
    sides = box[2:] - box[:2]
    branches = []
    for _ in range(rng.integers(2, 4) if sides.min() > MIN_BIRD_PX else 0):
        centre = rng.uniform(box[:2], box[2:])
        slope = np.tan(rng.uniform(-1.5, 1.5))
        ends = []
        for side in (box[0], box[2]):
            x = centre[0] + (side - centre[0]) * rng.uniform(0.5, 1)
            y = np.clip(centre[1] + slope * (x - centre[0]), box[1], box[3])
            ends.append(np.array([centre[0] + (y - centre[1]) / slope if y in box[1::2] and slope else x, y]))
        steps = 2 + int(np.linalg.norm(ends[1] - ends[0]) / STEP_PX)
        thicknesses = rng.normal(THICKNESS * sides.min() * rng.uniform(0.6, 1.2), THICKNESS_DEVIATION_PX, steps)
        colour = BARK + (rng.normal(0, BARK_SPREAD) + rng.normal(0, BARK_TINT, 3) if colours == "varied" else 0)
        branches.append(
            Branch(ends[0], ends[1], thicknesses.clip(1, sides.min() / 4), colour, int(rng.integers(2**32)))
        )
    return branches


def with_branches(pixels: np.ndarray, branches: list[Branch]) -> np.ndarray:
    result = pixels.copy()
    for branch in branches:
        reach = branch.thicknesses.max() / 2
        along = branch.end - branch.start
        left, top = np.maximum(np.minimum(branch.start, branch.end) - reach, 0).astype(int)
        right, bottom = (np.maximum(branch.start, branch.end) + reach + 1).astype(int)
        part = result[top:bottom, left:right]
        y, x = np.ogrid[: part.shape[0], : part.shape[1]]
        x = x + left + 0.5 - branch.start[0]
        y = y + top + 0.5 - branch.start[1]
        share = ((x * along[0] + y * along[1]) / max(along @ along, 1e-9)).clip(0, 1)
        thickness = np.interp(share, np.linspace(0, 1, len(branch.thicknesses)), branch.thicknesses)
        covered = np.hypot(x - share * along[0], y - share * along[1]) <= thickness / 2
        grain = np.random.default_rng(branch.grain_seed).normal(0, BARK_GRAIN, (covered.sum(), 3))
        part[covered] = (branch.colour + grain).clip(0, 255).round()
    return result
