"""Decode audio, photos and video, and compute spectrograms."""
