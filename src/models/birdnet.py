"""A BirdNET v2.4 file that the user supplies, as a predictor. It is never shipped or fetched."""

import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..common.logging import log
from ..common.species import Species
from ..common.storage import fingerprint
from ..errors import UserError, first_line
from ..formats.tables import read_lines
from ..schema import Device, PostProcess
from .kind import Bundled, Description, StoredModel
from .predictor import Prediction, Predictor

LICENCE = "BirdNET's weights are under CC BY-NC-SA 4.0 (non-commercial, share alike)"
SOURCE = "BirdNET_v2.4_tflite.zip from Zenodo record 15050749"
LABELS = Path("labels", "en_us.txt")
MODEL_NAMES = ("audio-model.tflite", "BirdNET_*_Model_FP32.tflite")


def find_labels(model: Path) -> Path:
    older = model.with_name(f"{model.stem.partition('_Model')[0]}_Labels.txt")
    places = (older, model.parent / LABELS)
    found = next((place for place in places if place.is_file()), None)
    if found is None:
        raise UserError(f"{model} needs its labels at {places[1]} or {places[0]}. Unpack all of {SOURCE}.")
    return found


class BirdNet:
    name = "BirdNET"
    licence = LICENCE
    rate_hz = 48_000
    window_s = 3.0
    postprocess = PostProcess(threshold=0.25, neighbour_sum=False)

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}. BirdNET's is in {SOURCE}.")
        labels = find_labels(path)
        lines = filter(None, map(str.strip, read_lines(labels)))
        self.species = tuple(Species(line, *line.split("_", 1)) for line in lines)
        self.path = path
        self.networks = 1
        self.fingerprint = fingerprint([path, labels])
        if not find_spec("ai_edge_litert"):
            raise UserError("A .tflite model needs LiteRT. Run: pip install ai-edge-litert")
        self._of_thread = threading.local()
        try:
            self._content = _with_embedding(path.read_bytes())
            network = self._network()
        except Exception as error:  # a damaged flatbuffer can fail in any way
            raise UserError(f"{path} is not a model that LiteRT can open: {first_line(error)}") from None
        sound = network.get_input_details()[0]
        logits, *_, embedding = network.get_output_details()
        if list(sound["shape"]) != [1, self.rate_hz * self.window_s]:
            raise UserError(f"{path} does not take 3 s at 48 kHz. BirdNET's model for sound is {MODEL_NAMES[0]}.")
        if logits["shape"][-1] != len(self.species):
            raise UserError(f"{path} has {logits['shape'][-1]} outputs, but {labels} has {len(self.species)} lines.")
        self._sound = sound["index"]
        self._logits = logits["index"]
        self._embedding = embedding["index"]
        log.info(f"BirdNET: {len(self.species):,} classes on the CPU. {LICENCE}.")

    def predict(self, waveforms: np.ndarray) -> Prediction:
        network = self._network()
        logits = []
        embeddings = []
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


class BirdNetFile(StoredModel):
    """`path` is the model file, also where the folder that it came in was named."""

    task = "audio"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        if path.suffix.lower() == ".tflite":
            return cls(path)
        inside = (file for name in MODEL_NAMES for file in sorted(path.glob(name)) if "MData" not in file.name)
        return next(map(cls, inside), None)

    def describe(self) -> Description:
        model = BirdNet(self.path)
        return Description(title=model.name, kind=self.task, network=model.name, species=model.species, licence=LICENCE)

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        return BirdNet(self.path)

    def bundled(self) -> Bundled:
        if not self.path.is_file():
            raise UserError(f"There is no file {self.path}.")
        log.warning(f"{LICENCE}. Keep the data set private, and check the competition's rules.")
        files = {Path(MODEL_NAMES[0]): self.path, LABELS: find_labels(self.path)}
        return Bundled(name="birdnet", files=files, requirements=("ai-edge-litert>=2", "flatbuffers"))


def _with_embedding(model_bytes: bytes) -> bytes:
    """Make the last layer's input an output too. Asking LiteRT to keep every tensor is five times slower."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    if model_bytes[4:8] != b"TFL3":
        raise ValueError("it is not a TensorFlow Lite file")
    model = ModelT.InitFromPackedBuf(model_bytes)
    builder = flatbuffers.Builder(len(model_bytes) + 2**20)
    graph = model.subgraphs[0]
    graph.outputs = [*graph.outputs, graph.operators[-1].inputs[0]]
    model.signatureDefs = None
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
