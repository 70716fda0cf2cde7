"""Runs as fast ONNX models for a CPU."""
