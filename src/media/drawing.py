"""Boxes drawn on an image."""

from collections.abc import Sequence

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

LONGEST_PX = 1600
COLOUR = (255, 196, 0)


def with_boxes(image: Image.Image, corners: np.ndarray, captions: Sequence[str] = ()) -> Image.Image:
    """A copy, small enough to leaf through."""
    scale = min(LONGEST_PX / max(image.size), 1)
    drawn = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), reducing_gap=2)
    pen = ImageDraw.Draw(drawn)
    line_px = max(max(drawn.size) // 400, 2)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 6 * line_px)
    for box in (corners * scale).tolist():
        pen.rectangle(box, outline=COLOUR, width=line_px)
    for (left, top, _, _), caption in zip((corners * scale).tolist(), captions, strict=False):
        at = (max(min(left, drawn.width - font.getlength(caption)), 0), max(top - 7 * line_px, 0))
        pen.rectangle(pen.textbbox(at, caption, font), COLOUR)
        pen.text(at, caption, "black", font)
    return drawn
