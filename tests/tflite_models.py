"""A tiny .tflite with BirdNET v2.4's structure and random weights, and edits that suit the real file too."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

TYPES = {"float32": 0, "float16": 1, "int32": 2, "complex64": 8}
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU = schema.ActivationFunctionType.RELU
TINY_CLASSES = 7


class Editor:
    def __init__(self, path=None):
        self.random = np.random.default_rng(0)
        if path:
            self.model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
            self.model.signatureDefs = None
        else:
            graph = schema.SubGraphT(tensors=[], operators=[])
            self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[graph], buffers=[schema.BufferT()])
        self.graph = self.model.subgraphs[0]

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path

    def shape(self, tensor):
        return [int(size) for size in self.graph.tensors[tensor].shape]

    def operations(self, kind):
        codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in self.model.operatorCodes]
        return [op for op in self.graph.operators if codes[op.opcodeIndex] == getattr(schema.BuiltinOperator, kind)]

    def tensor(self, shape, dtype="float32", buffer=0):
        self.graph.tensors.append(schema.TensorT(shape=list(shape), type=TYPES[dtype], buffer=buffer))
        return len(self.graph.tensors) - 1

    def constant(self, values, dtype="float32"):
        values = np.asarray(values, dtype)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return self.tensor(values.shape, dtype, len(self.model.buffers) - 1)

    def integers(self, values):
        return self.constant(values, "int32")

    def weights(self, *shape):
        return self.constant(self.random.normal(0, 1.5 / np.sqrt(np.prod(shape[1:]) if shape[1:] else 30), shape))

    def add(self, kind, inputs, shape=None, options=None, dtype="float32", **settings):
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        output = self.tensor(shape or self.shape(inputs[0]), dtype)
        operation = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes) - 1, inputs=inputs, outputs=[output])
        if options:
            operation.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operation.builtinOptions = getattr(schema, f"{options}OptionsT")(**settings)
        self.graph.operators.append(operation)
        return output

    def reshape(self, x, shape):
        return self.add("RESHAPE", [x, self.integers(shape)], shape)

    def join(self, parts):
        shape = [*self.shape(parts[0])[:-1], sum(self.shape(part)[-1] for part in parts)]
        return self.add("CONCATENATION", parts, shape, "Concatenation", axis=len(shape) - 1)

    def dense(self, x, size, activation=0):
        inputs = [x, self.weights(size, self.shape(x)[-1]), self.weights(size)]
        return self.add("FULLY_CONNECTED", inputs, [1, size], "FullyConnected", fusedActivationFunction=activation)

    def convolve(self, x, channels=None, kernel=(1, 1), stride=1, padding=SAME, activation=0):
        """Without `channels`, depthwise."""
        _, *sizes, depth = self.shape(x)
        sizes = (np.array(sizes) - (1 if padding == SAME else kernel)) // stride + 1
        settings = {"padding": padding, "strideW": stride, "strideH": stride, "fusedActivationFunction": activation}
        if channels:
            inputs = [x, self.weights(channels, *kernel, depth), self.weights(channels)]
            return self.add("CONV_2D", inputs, [1, *sizes, channels], "Conv2D", **settings)
        inputs = [x, self.constant(self.random.normal(0, 0.4, (1, *kernel, depth))), self.weights(depth)]
        return self.add(
            "DEPTHWISE_CONV_2D", inputs, [1, *sizes, depth], "DepthwiseConv2D", depthMultiplier=1, **settings
        )

    def swish(self, x):
        return self.add("MUL", [x, self.add("LOGISTIC", [x])])

    def mean(self, x):
        return self.add("MEAN", [x, self.integers([1, 2])], [1, self.shape(x)[-1]], "Reducer")

    def embedding(self):
        return int(self.operations("MEAN")[-1].outputs[0])


def tiny_birdnet(samples=6000):
    hops = (94, 98) if samples == 6000 else (2000, 2002)  # that give both spectrograms as many frames
    edit = Editor()
    audio = edit.tensor([1, samples])
    lowest = edit.add("REDUCE_MIN", [audio, edit.integers(1)], [1, 1], "Reducer", keepDims=True)
    shifted = edit.add("SUB", [audio, lowest])
    peak = edit.add("REDUCE_MAX", [shifted, edit.integers(1)], [1, 1], "Reducer", keepDims=True)
    x = edit.add("DIV", [shifted, edit.add("ADD", [peak, edit.constant(1e-6)])])
    x = edit.add("MUL", [edit.add("SUB", [x, edit.constant(0.5)]), edit.constant(2)])
    frames = 1 + (samples - 512) // hops[0]
    x = edit.join([_spectrogram(edit, x, frames, 512, hops[0], 20), _spectrogram(edit, x, frames, 256, hops[1], 100)])
    x = edit.add("ADD", [edit.add("MUL", [x, edit.constant([0.2, 0.5])]), edit.constant([-0.6, -0.3])])
    x = edit.convolve(x, 6, (4, 8), stride=2, activation=RELU)
    _, height, width, _ = edit.shape(x)
    pool = {"padding": VALID, "strideW": 2, "strideH": 1, "filterWidth": 2, "filterHeight": 1}
    pooled = [
        edit.add(kind, [x], [1, height, width // 2, 6], "Pool2D", **pool) for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
    ]
    x = edit.convolve(edit.join(pooled), 6)
    for stride in (1, 2, 1):
        x = _block(edit, x, stride)
    x = edit.add(
        "ADD", [edit.add("MUL", [x, edit.weights(6)]), edit.weights(6)], None, "Add", fusedActivationFunction=RELU
    )
    x = edit.convolve(x, 10, (3, 3), padding=VALID, activation=RELU)
    edit.graph.inputs = [audio]
    edit.graph.outputs = [edit.dense(edit.mean(x), TINY_CLASSES)]
    return edit


def _spectrogram(edit, audio, frames, length, hop, top_bin, bands=12):
    samples = edit.shape(audio)[1]
    limits = [edit.integers([0, 0]), edit.integers([1, samples]), edit.integers([1, 1])]
    x = edit.reshape(edit.add("STRIDED_SLICE", [audio, *limits], None, "StridedSlice"), [1, samples // 2, 2])
    indices = edit.integers(np.arange(frames)[:, None] * (hop // 2) + np.arange(length // 2))
    x = edit.reshape(
        edit.add("GATHER", [x, indices], [1, frames, length // 2, 2], "Gather", axis=1), [1, frames, length]
    )
    x = edit.add("MUL", [x, edit.constant(np.hanning(length + 1)[:-1])])
    bins = length // 2 + 1
    x = edit.reshape(x, [1, frames, 1, length])
    x = edit.add("RFFT2D", [x, edit.integers([1, length])], [1, frames, 1, bins], dtype="complex64")
    x = edit.reshape(edit.add("CAST", [x]), [frames, bins])
    filters = np.maximum(0, 1 - np.abs(np.arange(bins) - np.linspace(2, top_bin, bands)[:, None]) / 1.7)
    x = edit.add("FULLY_CONNECTED", [x, edit.constant(filters), -1], [frames, bands], "FullyConnected")
    x = edit.reshape(x, [1, frames, bands])
    x = edit.add("POW", [edit.add("MUL", [x, x]), edit.constant(0.23)])
    x = edit.add("REVERSE_V2", [x, edit.integers([2])])
    return edit.reshape(edit.add("TRANSPOSE", [x, edit.integers([0, 2, 1])], [1, bands, frames]), [1, bands, frames, 1])


def _block(edit, source, stride):
    x = edit.swish(edit.convolve(source, 18))
    if stride == 2:
        _, height, width, _ = edit.shape(x)
        x = edit.add("PAD", [x, edit.integers([[0, 0], [1, 1], [1, 1], [0, 0]])], [1, height + 2, width + 2, 18])
    x = edit.swish(edit.convolve(x, None, (3, 3), stride, VALID if stride == 2 else SAME))
    gate = edit.swish(edit.convolve(edit.reshape(edit.mean(x), [1, 1, 1, 18]), 3))
    x = edit.convolve(edit.add("MUL", [x, edit.add("LOGISTIC", [edit.convolve(gate, 18)])]), 6)
    return x if stride == 2 else edit.add("ADD", [x, source])


def replace_head(edit):
    embedding = edit.embedding()
    edit.graph.operators.pop()
    edit.graph.outputs = [edit.dense(embedding, 3)]


def hidden_layer(edit):
    embedding = edit.embedding()
    size = edit.shape(embedding)[-1]
    edit.graph.operators.pop()
    normalised = edit.add("ADD", [edit.add("MUL", [embedding, edit.weights(size)]), edit.weights(size)])
    edit.graph.outputs = [edit.dense(edit.dense(normalised, 9, RELU), 3)]


def append_head(edit):
    edit.graph.outputs = [edit.join([edit.graph.outputs[0], edit.dense(edit.dense(edit.embedding(), 9, RELU), 3)])]


def to_fp16(edit):
    """As TensorFlow's converter does it: constants are stored in 16 bits, and widened by DEQUANTIZE."""
    operations = edit.graph.operators
    edit.graph.operators = []
    for index, tensor in enumerate(list(edit.graph.tensors)):
        data = edit.model.buffers[tensor.buffer].data
        if tensor.type == TYPES["float32"] and data is not None and len(data):
            values = np.frombuffer(data, np.float32).reshape([] if tensor.shape is None else tensor.shape)
            edit.add("DEQUANTIZE", [edit.constant(values, "float16")])
            edit.graph.operators[-1].outputs = [index]
            tensor.buffer = 0
    edit.graph.operators += operations


def litert_results(path, windows):
    """Logits and embeddings."""
    edit = Editor(path)
    outputs = edit.graph.outputs = [int(edit.graph.outputs[0]), edit.embedding()]
    interpreter = Interpreter(model_content=edit.content(), num_threads=1)
    interpreter.allocate_tensors()
    results = []
    for window in windows:
        interpreter.set_tensor(int(edit.graph.inputs[0]), window[None])
        interpreter.invoke()
        results.append([interpreter.get_tensor(output)[0] for output in outputs])
    return [np.array(column) for column in zip(*results, strict=True)]
