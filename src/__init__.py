"""Identify birds in field recordings, photos and video. docs/reference.md describes the names that it offers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
