"""Models for photos and videos: image classifiers and detectors."""
