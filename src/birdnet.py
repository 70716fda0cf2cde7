"""A BirdNET v2.4 file that the user supplies, as a predictor. It is never shipped or fetched."""

import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UserError, first_line
from .journal import log
from .predictor import Prediction
from .schema import PostProcess
from .species import Species
from .storage import fingerprint
from .tables import read_lines

TERMS = "BirdNET's weights are under CC BY-NC-SA 4.0 (non-commercial, share alike)"
SOURCE = "BirdNET_v2.4_tflite.zip from Zenodo record 15050749"
LABELS = Path("labels", "en_us.txt")
MODEL_NAMES = ("audio-model.tflite", "BirdNET_*_Model_FP32.tflite")


def find_model(path: Path) -> Path | None:
    """The model file, if `path` is one or the folder that it came in."""
    if path.suffix.lower() == ".tflite":
        return path
    return next((file for name in MODEL_NAMES for file in sorted(path.glob(name)) if "MData" not in file.name), None)


def find_labels(model: Path) -> Path:
    older = model.with_name(f"{model.stem.partition('_Model')[0]}_Labels.txt")
    places = (older, model.parent / LABELS)
    found = next((place for place in places if place.is_file()), None)
    if found is None:
        raise UserError(f"{model} needs its labels at {places[1]} or {places[0]}. Unpack all of {SOURCE}.")
    return found


class BirdNet:
    name, terms, rate_hz, window_s = "BirdNET", TERMS, 48_000, 3.0
    postprocess = PostProcess(threshold=0.25, neighbour_sum=False)

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}. BirdNET's is in {SOURCE}.")
        labels = find_labels(path)
        lines = filter(None, map(str.strip, read_lines(labels)))
        self.species = tuple(Species(line, *line.split("_", 1)) for line in lines)
        self.path, self.networks, self.fingerprint = path, 1, fingerprint([path, labels])
        if not find_spec("ai_edge_litert"):
            raise UserError("A .tflite model needs LiteRT. Run: pip install ai-edge-litert")
        self._of_thread = threading.local()
        try:
            self._content = _with_embedding(path.read_bytes())
            network = self._network()
        except Exception as error:  # a damaged flatbuffer can fail in any way
            raise UserError(f"{path} is not a model that LiteRT can open: {first_line(error)}") from None
        sound, (logits, *_, embedding) = (network.get_input_details()[0], network.get_output_details())
        if list(sound["shape"]) != [1, self.rate_hz * self.window_s]:
            raise UserError(f"{path} does not take 3 s at 48 kHz. BirdNET's model for sound is {MODEL_NAMES[0]}.")
        if logits["shape"][-1] != len(self.species):
            raise UserError(f"{path} has {logits['shape'][-1]} outputs, but {labels} has {len(self.species)} lines.")
        self._sound, self._logits, self._embedding = sound["index"], logits["index"], embedding["index"]
        log.info(f"BirdNET: {len(self.species):,} classes on the CPU. {TERMS}.")

    def predict(self, waveforms: np.ndarray) -> Prediction:
        network, logits, embeddings = self._network(), [], []
        for waveform in waveforms:
            network.set_tensor(self._sound, waveform[None])
            network.invoke()
            logits.append(network.get_tensor(self._logits)[0])
            embeddings.append(network.get_tensor(self._embedding)[0])
        return Prediction(1 / (1 + np.exp(-np.nan_to_num(logits, nan=-30).clip(-30, 30))), np.nan_to_num(embeddings))

    def _network(self) -> Any:
        """An interpreter serves one thread."""
        from ai_edge_litert.interpreter import Interpreter

        if not hasattr(self._of_thread, "network"):
            self._of_thread.network = Interpreter(model_content=self._content, num_threads=1)
            self._of_thread.network.allocate_tensors()
        return self._of_thread.network


def _with_embedding(model_bytes: bytes) -> bytes:
    """Make the last layer's input an output too. Asking LiteRT to keep every tensor is five times slower."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    if model_bytes[4:8] != b"TFL3":
        raise ValueError("it is not a TensorFlow Lite file")
    model, builder = ModelT.InitFromPackedBuf(model_bytes), flatbuffers.Builder(len(model_bytes) + 2**20)
    graph = model.subgraphs[0]
    graph.outputs, model.signatureDefs = [*graph.outputs, graph.operators[-1].inputs[0]], None
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
