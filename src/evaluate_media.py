"""A public import path. The code is in `identify.evaluation`."""

from .identify.evaluation import evaluate_media

__all__ = ["evaluate_media"]
