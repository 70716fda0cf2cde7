"""BirdNET v2.4 converted from its .tflite for ONNX Runtime, which gives the same scores in far less time."""
