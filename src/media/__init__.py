"""Decoding audio, photos and video, and spectrograms."""
