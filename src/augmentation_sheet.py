"""A public import path. The code is in `detect.augmentation_sheet`."""

from .detect.augmentation_sheet import show_augmentations

__all__ = ["show_augmentations"]
