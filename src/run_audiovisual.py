"""A public import path. The code is in `identify.training`."""

from .identify.training import train_audiovisual

__all__ = ["train_audiovisual"]
