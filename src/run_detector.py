"""A public import path. The code is in `detect.training`."""

from .detect.training import train_detector

__all__ = ["train_detector"]
