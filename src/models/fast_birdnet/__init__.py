"""BirdNET v2.4 converted from its .tflite for ONNX Runtime, which gives the same scores in far less time."""

EARLY_FILE = "early_layers.onnx"  # audio to small feature maps
LATE_FILE = "late_layers.onnx"  # those to logits and embeddings
