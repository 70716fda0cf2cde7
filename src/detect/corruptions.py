"""Synthetic hardships for validation birds. Neither shares its shape, kernel or colours with the augmentations."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

DEFOCUS = 0.025  # of a bird's size
COVERED_SHARE = 0.35  # of its box
MAX_LEAVES = 200
MASK_PX = 64


def out_of_focus(image: Image.Image, corners: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """A Gaussian blur over each whole bird, which fades out around it."""
    image = image.copy()
    for box in corners:
        radius = max(DEFOCUS * np.sqrt((box[2:] - box[:2]).prod()) * rng.uniform(0.7, 1.3), 0.8)
        left, top, right, bottom = (
            (box + 6 * radius * np.array([-1, -1, 1, 1])).clip(0, image.size * 2).astype(int).tolist()
        )
        part = image.crop((left, top, right, bottom))
        mask = Image.new("L", part.size)
        ImageDraw.Draw(mask).rectangle((box + 3 * radius * np.array([-1, -1, 1, 1]) - [left, top] * 2).tolist(), 255)
        soft = ImageFilter.GaussianBlur(float(radius))
        image.paste(part.filter(soft), (left, top), mask.filter(soft))
    return image


def behind_leaves(image: Image.Image, corners: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Pointed green leaves, until about a third of each box is hidden."""
    image = image.copy()
    along = np.linspace(-1, 1, 9)
    outline = np.r_[np.c_[along, (1 - along**2) / 2], np.c_[-along, (along**2 - 1) / 2]]
    for box in corners:
        sides = box[2:] - box[:2]
        hidden = Image.new("1", (MASK_PX, MASK_PX))
        for _ in range(MAX_LEAVES):
            if np.asarray(hidden).mean() >= COVERED_SHARE:
                break
            angle = rng.uniform(0, np.pi)
            length = np.sqrt(sides.prod()) * rng.uniform(0.1, 0.2)
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            leaf = rng.uniform(box[:2], box[2:]) + length * outline @ turn
            green = (np.array([rng.uniform(0.4, 0.8), 1, rng.uniform(0.2, 0.4)]) * rng.uniform(70, 180)).astype(int)
            ImageDraw.Draw(image).polygon(leaf.ravel().tolist(), tuple(green.tolist()), tuple((green // 2).tolist()))
            ImageDraw.Draw(hidden).polygon(((leaf - box[:2]) / sides * MASK_PX).ravel().tolist(), 1)
    return image


CORRUPTIONS: dict[str, Callable[[Image.Image, np.ndarray, np.random.Generator], Image.Image]] = {
    "blurred": out_of_focus,
    "covered": behind_leaves,
}
