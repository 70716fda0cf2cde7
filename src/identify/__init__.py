"""Naming the bird in photos, videos and recordings: training, evaluation and the command."""

from .job import identify_media

__all__ = ["identify_media"]
