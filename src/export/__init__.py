"""Export of trained runs as ONNX models that are fast on a CPU."""
