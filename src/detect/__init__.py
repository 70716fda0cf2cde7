"""Boxes around birds: training, evaluation and the command."""

from .job import DetectOptions, detect_birds

__all__ = ["DetectOptions", "detect_birds"]
