"""Find small birds in a large image by looking at it in parts. Pure functions."""

from collections.abc import Callable, Iterator
from math import ceil

import numpy as np

from ..common.boxes import Boxes, joined

OVERLAP = 0.25  # of a tile's side. Each size of tile is twice the last, so every bird is whole in one that it suits.
EDGE = 0.01  # a box this near to a cut, in shares of the tile, is of something that goes on beyond it
SAME_IOU = 0.5
SAME_INSIDE = 0.9
Tile = tuple[int, int, int, int]


def tiles(size: tuple[int, int], tile_px: int) -> Iterator[Tile]:
    """From the smallest up to the whole image."""
    while tile_px < max(size):
        xs, ys = (
            np.linspace(0, max(side - tile_px, 0), ceil(max(side - tile_px, 0) / (tile_px * (1 - OVERLAP))) + 1)
            for side in size
        )
        for y in ys.round().astype(int).tolist():
            yield from (
                (x, y, min(x + tile_px, size[0]), min(y + tile_px, size[1])) for x in xs.round().astype(int).tolist()
            )
        tile_px *= 2
    yield 0, 0, *size


def find_in_tiles(find: Callable[[Tile], Boxes], size: tuple[int, int], tile_px: int) -> Boxes:
    """`find` gives a tile's boxes in that tile's own pixels."""
    parts = []
    for tile in tiles(size, tile_px):
        boxes = find(tile).moved(shift=tile[:2])
        edges = np.array(tile)
        is_cut = edges != (0, 0, *size)
        touching = np.abs(boxes.corners - edges) < EDGE * np.tile(edges[2:] - edges[:2], 2)
        parts.append(boxes[~(touching & is_cut).any(axis=1)])
    return joined(parts).nms(SAME_IOU, SAME_INSIDE)
