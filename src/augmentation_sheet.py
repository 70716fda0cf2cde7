"""A detector's augmentations side by side on the user's own photos, for the notebook."""

from pathlib import Path

import numpy as np
from PIL import Image

from . import coco
from .corruptions import CORRUPTIONS
from .detector_data import with_field_effects, with_usual_changes
from .drawing import with_boxes
from .evaluate_boxes import bird_rows
from .images import read_photo
from .plots import Picture
from .run_detector import training_sets
from .schema import BoxAugment

SHOWN_PX, MOST_READ = 480, 200


def show_augmentations(data: Path | str, *, photos: int = 4, seed: int = 0) -> Picture:
    """A row for each of some training photos with birds."""
    labelled, rng = coco.read_sets(training_sets(Path(data)), most=MOST_READ), np.random.default_rng(seed)
    birds = {photo: rows for photo in labelled.photos if len(rows := bird_rows(photo, list(labelled.categories)))}
    chosen = [list(birds)[at] for at in rng.permutation(len(birds))[:photos]]
    effects = {
        "stochastic blur": BoxAugment(blur_p=1, branches=False),
        "branches, grey": BoxAugment(blur=False, branches_p=1, branch_colours="grey"),
        "branches, varied": BoxAugment(blur=False, branches_p=1),
    }
    sheet = Picture(16, 2.1 * max(len(chosen), 1))
    for photo, row in zip(chosen, sheet.subplots(max(len(chosen), 1), 7, squeeze=False), strict=False):
        picture = read_photo(photo.path, SHOWN_PX)
        corners = photo.corners[birds[photo]] * np.tile(np.divide(picture.size, photo.size), 2)
        views = {
            "labelled": with_boxes(picture, corners),
            "the usual four": with_boxes(*with_usual_changes(picture, corners, picture.size, BoxAugment(), rng)),
            **{
                name: Image.fromarray(with_field_effects(np.asarray(picture), corners, each, rng))
                for name, each in effects.items()
            },
            **{f"evaluate: {name}": corrupt(picture, corners, rng) for name, corrupt in CORRUPTIONS.items()},
        }
        for axes, (title, view) in zip(row, views.items(), strict=True):
            axes.imshow(view)
            axes.set_title(title if photo is chosen[0] else "")
            axes.set_axis_off()
    return sheet
