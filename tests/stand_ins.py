"""Tiny networks with the published models' tensors and label files, and a mirror on 127.0.0.1 that serves them.

Each audio stand-in scores a class by the strength of one tone. The range models put the blackbird east of 30 W, the
robin west of it, the swallow anywhere in summer, and lack the other classes.
"""

import csv
import hashlib
import io
import threading
import zipfile
from contextlib import contextmanager
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from fieldmark.models import pretrained

TONES_HZ = (1000, 2000, 3000, 4000, 5000)
# birdnet_id, scientific name, common name, eBird code, German
CLASSES = (
    ("BN1", "Turdus merula", "Eurasian Blackbird", "eurbla", "Amsel"),
    ("BN2", "Turdus migratorius", "American Robin", "amerob", "Wanderdrossel"),
    ("BN3", "Hirundo rustica", "Barn Swallow", "barswa", "Rauchschwalbe"),
    ("BN4", "Bufo bufo", "Common Toad", "", ""),
    ("BN5", "Engine", "Engine", "", "Motor"),
)
RANGED = (CLASSES[2], ("BN9", "Pica pica", "Eurasian Magpie", "eurmag1", "Elster"), CLASSES[0], CLASSES[1])
# From (latitude, longitude, week) to the logits of RANGED. The swallow is there from week 20 on.
RANGE_WEIGHTS = np.array([[0, 0, 0, 0], [0, 0, 1, -1], [10, 0, 0, 0]])
RANGE_BIAS = np.array([-195, 0, 30, -30])


def _onnx(nodes, inputs, outputs, **constants):
    def tensors(shapes):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *size]) for name, *size in shapes]

    weights = [numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in constants.items()]
    nodes = [helper.make_node(kind, sources, [result]) for result, kind, *sources in nodes]
    graph = helper.make_graph(nodes, "stand-in", tensors(inputs), tensors(outputs), weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def _tone_meter(samples, embedding_size, gain, bias):
    """Nodes from `audio` to `logits`, which are `gain` times a tone's amplitude plus `bias`, and `features`."""
    angles = 2 * np.pi * np.outer(np.arange(samples), TONES_HZ) / 32_000
    nodes = [
        ("sines", "MatMul", "audio", "sine"),
        ("amplitudes", "Abs", "sines"),
        ("raised", "Mul", "amplitudes", "gain"),
        ("logits", "Add", "raised", "bias"),
        ("features", "MatMul", "amplitudes", "spread"),
    ]
    spread = np.random.default_rng(0).normal(size=(len(TONES_HZ), embedding_size))
    return nodes, {"sine": np.sin(angles) * 2 / samples, "gain": gain, "bias": bias, "spread": spread}


def birdnet_3(names=("predictions", "embeddings")):
    """A tone of amplitude 0.5 scores sigmoid(2). With `names` reversed, the embedding comes first."""
    nodes, constants = _tone_meter(96_000, 1280, 16, -6)
    nodes = [("audio", "Identity", "input"), *nodes, ("predictions", "Sigmoid", "logits")]
    sizes = {"predictions": len(CLASSES), "embeddings": 1280}
    outputs = [(name, sizes[name]) for name in names]
    return _onnx([*nodes, ("embeddings", "Identity", "features")], [("input", "samples")], outputs, **constants)


def perch():
    """A tone of amplitude 0.25 has the logit 12."""
    nodes, constants = _tone_meter(160_000, 1536, 40, 2)
    nodes = [("audio", "Identity", "inputs"), *nodes, ("label", "Identity", "logits")]
    nodes += [("embedding", "Identity", "features"), ("spectrogram", "Identity", "sines")]
    outputs = [("embedding", 1536), ("spectrogram", len(CLASSES)), ("label", len(CLASSES))]
    return _onnx(nodes, [("inputs", 160_000)], outputs, **constants)


def perch_labels():
    return "\r\n".join(["inat2024_fsd50k", *(row[1] for row in CLASSES), ""]).encode()


def label_table(classes=CLASSES):
    text = io.StringIO()
    writer = csv.writer(text)
    header = "ix birdnet_id scientific_name common_name taxon_group inat_id ebird_code common_name_de common_name_zh-CN"
    writer.writerow(header.split())
    for at, (key, scientific, common, code, german) in enumerate(classes):
        writer.writerow([at, key, scientific, common, "Aves", at, code, german, "乌鸫" if code == "eurbla" else ""])
    return text.getvalue().encode()


def geomodel_zip(classes=RANGED):
    nodes = [("sums", "MatMul", "input", "weights"), ("logits", "Add", "sums", "bias"), ("found", "Sigmoid", "logits")]
    network = _onnx(nodes, [("input", 3)], [("found", len(RANGED))], weights=RANGE_WEIGHTS, bias=RANGE_BIAS)
    stem = f"{pretrained.GEOMODEL_STEM}/{pretrained.GEOMODEL_STEM}"
    return zipped({f"{stem}_FP16.onnx": network, f"{stem}_Labels.csv": label_table(classes)})


@cache
def birdnet_2_files():
    """Its audio model has v2.4's structure, random weights and seven classes. Its range model has those of RANGED."""
    from tflite_models import Editor, tiny_birdnet

    meta = Editor()
    place = meta.tensor([1, 3])
    weights = np.pad(RANGE_WEIGHTS.T, [(0, 3), (0, 0)])
    bias = np.pad(RANGE_BIAS, (0, 3), constant_values=9)
    logits = meta.add("FULLY_CONNECTED", [place, meta.constant(weights), meta.constant(bias)], [1, 7], "FullyConnected")
    meta.graph.inputs = [place]
    meta.graph.outputs = [meta.add("LOGISTIC", [logits])]
    classes = [*RANGED, CLASSES[4], ("", "Dog", "Dog", "", "Hund"), ("", "Siren", "Siren", "", "Sirene")]
    return {
        "audio-model.tflite": tiny_birdnet(144_000).content(),
        "meta-model.tflite": meta.content(),
        "labels/en_us.txt": "".join(f"{row[1]}_{row[2]}\n" for row in classes).encode(),
        "labels/de.txt": "".join(f"{row[1]}_{row[4]}\n" for row in classes).encode(),
        "labels/fi.txt": b"Turdus merula_mustarastas\n",
    }


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in files.items():
            archive.writestr(name, member)
    return content.getvalue()


@cache
def published_files():
    return {
        pretrained.BIRDNET_3_NETWORK: birdnet_3(),
        pretrained.BIRDNET_3_LABELS: label_table(),
        pretrained.GEOMODEL: geomodel_zip(),
        pretrained.BIRDNET_2_ZIP: zipped(birdnet_2_files()),
        pretrained.PERCH_NETWORK: perch(),
        pretrained.PERCH_LABELS: perch_labels(),
    }


def write_files(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return Path(folder)


class Mirror(ThreadingHTTPServer):
    """`asked` has the names of the files requested. Those in `cut` end early. The next `busy` get a 429."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.folder = folder
        self.asked = []
        self.cut = set()
        self.busy = 0
        self.ranges = False
        self.agents = set()

    def file(self, download):
        return self.folder / download.folder / download.name


class _Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.agents.add(self.headers["User-Agent"])
        if self.server.busy:
            self.server.busy -= 1
            self.send_response(429)
            self.send_header("Retry-After", "1")
            return self.end_headers()
        if not (self.server.ranges and self.headers["Range"]):
            return super().send_head()
        file = Path(self.translate_path(self.path)).open("rb")  # noqa: SIM115
        start = file.seek(int(self.headers["Range"].removeprefix("bytes=").rstrip("-")))
        self.send_response(206)
        self.send_header("Content-Length", Path(file.name).stat().st_size - start)
        self.end_headers()
        return file

    def copyfile(self, source, target):
        name = Path(source.name).name
        self.server.asked.append(name)
        target.write(source.read(70_000 if name in self.server.cut else -1))

    def log_message(self, *_):
        pass


@contextmanager
def publisher(folder):
    """Serve every stand-in from `folder`/mirror, with an empty cache in `folder`/cache."""
    files = {f"{download.folder}/{download.name}": content for download, content in published_files().items()}
    sums = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    root = write_files(Path(folder, "mirror").absolute(), files | {"SHA256SUMS": sums.encode()})
    with Mirror(root) as mirror, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        patch.setenv("FIELDMARK_CACHE", str(Path(folder, "cache").absolute()))
        patch.setenv("no_proxy", "127.0.0.1")
        for variable in (pretrained.ZENODO.variable, pretrained.HUGGING_FACE.variable):
            patch.setenv(variable, f"http://127.0.0.1:{mirror.server_port}")
        try:
            yield mirror
        finally:
            mirror.shutdown()
