"""A figure for notebooks that shows a detector's augmentations side by side on the user's own photos."""

from pathlib import Path

import numpy as np
from PIL import Image

from .common.plots import Plot
from .detect.datasets import with_field_effects, with_standard_augmentations
from .detect.evaluation import CORRUPTIONS, bird_rows
from .formats import coco
from .formats.coco import training_sets
from .media.images import read_photo, with_boxes
from .schema import BoxAugment

SHOWN_PX = 480
MAX_READ = 200


def show_augmentations(data: Path | str, *, photos: int = 4, seed: int = 0) -> Plot:
    """Draw each augmentation of a detector on some training photos with birds.

    Args:
        data: a folder with COCO JSON to train on.
        photos: how many photos to show, one per row.
        seed: chooses the photos and the augmentations' parameters.

    Returns:
        A matplotlib figure, which a notebook shows and `save(path)` writes.

    Example:
        import fieldmark

        fieldmark.show_augmentations("my_boxes", photos=1).save("augmentations.png")
    """
    labelled = coco.read_sets(training_sets(Path(data)), limit=MAX_READ)
    rng = np.random.default_rng(seed)
    birds = {photo: rows for photo in labelled.photos if len(rows := bird_rows(photo, list(labelled.categories)))}
    chosen = [list(birds)[index] for index in rng.permutation(len(birds))[:photos]]
    effects = {
        "stochastic blur": BoxAugment(blur_p=1, branches=False),
        "branches, grey": BoxAugment(blur=False, branches_p=1, branch_colours="grey"),
        "branches, varied": BoxAugment(blur=False, branches_p=1),
    }
    sheet = Plot(16, 2.1 * max(len(chosen), 1))
    for photo, row in zip(chosen, sheet.subplots(max(len(chosen), 1), 7, squeeze=False), strict=False):
        image = read_photo(photo.path, SHOWN_PX)
        corners = photo.corners[birds[photo]] * np.tile(np.divide(image.size, photo.size), 2)
        views = {
            "labelled": with_boxes(image, corners),
            "the usual four": with_boxes(*with_standard_augmentations(image, corners, image.size, BoxAugment(), rng)),
            **{
                name: Image.fromarray(with_field_effects(np.asarray(image), corners, settings, rng))
                for name, settings in effects.items()
            },
            **{f"evaluate: {name}": corrupt(image, corners, rng) for name, corrupt in CORRUPTIONS.items()},
        }
        for axes, (title, view) in zip(row, views.items(), strict=True):
            axes.imshow(view)
            axes.set_title(title if photo is chosen[0] else "")
            axes.set_axis_off()
    return sheet
