"""Load and run BirdNET v2.4, and classifiers trained on it in BirdNET-Analyzer, from their .tflite files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from ..common.logging import log
from ..common.machine import usable_cores
from ..common.species import Species, folded
from ..errors import UserError
from ..formats.species_list import read_text_labels
from ..schema import Device, PostProcess
from .base import Bundled, Companions, Description, Prediction, Predictor, StoredModel, sigmoid
from .download import build_in_cache, checksum, model_fingerprint, unpacked
from .pretrained import BIRDNET_2, BIRDNET_3, PUBLISHED

LICENCE = "BirdNET's weights are under CC BY-NC-SA 4.0 (non-commercial, share alike)"
SOURCE = "BirdNET_v2.4_tflite.zip from Zenodo record 15050749"
NETWORK = Path("audio-model.tflite")
LABELS = Path("labels", "en_us.txt")
NETWORK_NAMES = (NETWORK.name, "BirdNET_*_Model_FP32.tflite", "audio-model-*.tflite", "BirdNET_*_Model_*.tflite")
ZIP_MEMBERS = ("*.tflite", "*_Labels.txt", "labels/*.txt")


class BirdNetRuntime(Protocol):
    window_samples: int
    classes: int

    def __call__(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return logits and embeddings for windows of audio, computed on the calling thread."""
        ...


class BatchSplitter:
    """A thread pool that runs a network on parts of a batch in parallel. With `threads` 0, it uses every core."""

    def __init__(self, threads: int) -> None:
        self._threads = threads or usable_cores()
        self._pool = ThreadPoolExecutor(self._threads)

    def predict(self, network: BirdNetRuntime, waveforms: np.ndarray) -> Prediction:
        if (parts := min(self._threads, len(waveforms))) > 1:
            results = self._pool.map(network, np.array_split(waveforms, parts))
            logits, embeddings = map(np.concatenate, zip(*results, strict=True))
        else:
            logits, embeddings = network(waveforms)
        return Prediction(sigmoid(logits), np.nan_to_num(embeddings, copy=False))


class BirdNet(Predictor):
    name = "BirdNET"
    licence = terms = LICENCE
    rate_hz = 48_000
    window_s = 3.0
    postprocess = PostProcess(threshold=0.25, neighbour_sum=False)

    def __init__(self, path: Path, device: Device = "auto", threads: int = 0) -> None:
        from .onnx_session import choose_providers

        labels = find_labels(path)
        self.path = path
        self.species = read_text_labels(labels)
        self.networks = 1
        self.fingerprint = model_fingerprint(path, labels)
        self._network, engine = self._open(choose_providers(device))
        if self._network.window_samples != self.rate_hz * self.window_s:
            raise UserError(f"{path} does not take 3 s at 48 kHz. BirdNET v2.4's audio model is {NETWORK}.")
        if self._network.classes != len(self.species):
            raise UserError(f"{path} has {self._network.classes} outputs, but {labels} has {len(self.species)} lines.")
        self._repeats = _repeated_labels(self.species)
        self._batches = BatchSplitter(threads)
        log.info(f"{self.name}: {len(self.species) - len(self._repeats):,} classes, {engine}. {self.terms}.")

    def _open(self, providers: Sequence[str]) -> tuple[BirdNetRuntime, str]:
        return _open_network(self.path, providers)

    def predict(self, waveforms: np.ndarray) -> Prediction:
        prediction = self._batches.predict(self._network, waveforms)
        probabilities = prediction.probabilities
        for first, repeat in self._repeats:
            probabilities[:, first] = np.maximum(probabilities[:, first], probabilities[:, repeat])
            probabilities[:, repeat] = 0
        return prediction


class BirdNetPlusClassifier(BirdNet):
    """A classifier that BirdNET's own package trained on V3.0, which comes as a .tflite file too."""

    name = f"classifier on {PUBLISHED[BIRDNET_3].title}"
    licence = ""
    terms = PUBLISHED[BIRDNET_3].licence
    rate_hz = 32_000

    def _open(self, providers: Sequence[str]) -> tuple[BirdNetRuntime, str]:
        from .birdnet_litert import LiteRtNetwork

        return LiteRtNetwork(self.path), "in LiteRT on the CPU"


def _kind_of(network: Path) -> type[BirdNet]:
    """Tell by its input which model a network is built on. v2.4 itself is known by its name, which is quicker."""
    if any(map(network.match, NETWORK_NAMES)) or not find_spec("ai_edge_litert"):
        return BirdNet
    from .birdnet_litert import input_samples

    is_plus = input_samples(network) == BirdNetPlusClassifier.rate_hz * BirdNetPlusClassifier.window_s
    return BirdNetPlusClassifier if is_plus else BirdNet


class BirdNetFile(StoredModel):
    """A BirdNET v2.4 model on disk. `path` is the .tflite or zip file, even if the user named its folder."""

    task = "audio"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        if path.suffix.lower() in (".tflite", ".zip") and not path.is_dir():
            return cls(path)
        network = _network_in(path)
        return cls(network) if network else None

    def describe(self) -> Description:
        network = self._network_file()
        labels = find_labels(network)
        kind = _kind_of(network)
        return Description(
            title=kind.name,
            kind=self.task,
            network=kind.name,
            species=tuple(dict.fromkeys(read_text_labels(labels))),
            licence=kind.terms,
            fingerprint=model_fingerprint(network, labels),
        )

    def companions(self) -> Companions:
        return Companions(folder=self._network_file().parent)

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        network = self._network_file()
        return _kind_of(network)(network, device, threads)

    def bundled(self) -> Bundled:
        network = self._network_file()
        return Bundled(
            name="birdnet",
            files={NETWORK: network, LABELS: find_labels(network)},
            requirements=("ai-edge-litert>=2", "flatbuffers", "onnxruntime>=1.22"),
            warning=f"{LICENCE}. Keep the data set private, and check the competition's rules."
            * bool(_kind_of(network).licence),
        )

    def _network_file(self) -> Path:
        """Return the path of the .tflite file, unpacking it first if the model is a zip."""
        if not self.path.is_file():
            raise UserError(f"There is no file {self.path}. Use `--model birdnet-2.4` to download BirdNET.")
        if self.path.name.startswith("BirdNET+") and not self.path.with_name(f"{self.path.stem}_Labels.txt").is_file():
            raise UserError(f"{self.path} cannot be used. For BirdNET+ V3.0, give the audio model's .onnx file.")
        if self.path.suffix.lower() != ".zip":
            return self.path
        if network := _network_in(unpacked(self.path, ZIP_MEMBERS)):
            return network
        raise UserError(f"{self.path} holds no {NETWORK}. Unpack it, and give the model's file or folder.")


def companions_of_birdnet(source: str) -> Companions:
    """Locate the range model and names for a network fine-tuned from the BirdNET at `source`, which may be empty."""
    if not source:
        return Companions()
    local = BirdNetFile.recognise(Path(source)) if Path(source).is_absolute() and Path(source).exists() else None
    return Companions(published=BIRDNET_2, folder=local.companions().folder if local else None)


def find_labels(model: Path) -> Path:
    """Find the labels file that belongs to a .tflite audio model or range model."""
    family = model.stem.partition("_Model")[0].removesuffix("_MData")
    candidates = (
        model.with_name(f"{model.stem}_Labels.txt"),
        model.with_name(f"{family}_Labels.txt"),
        model.parent / LABELS,
    )
    labels = next(filter(Path.is_file, candidates), None)
    if labels is None:
        raise UserError(f"{model} needs its labels at {candidates[2]} or {candidates[1]}. Unpack all of {SOURCE}.")
    return labels


def require_litert() -> None:
    if not find_spec("ai_edge_litert"):
        raise UserError("A .tflite model needs LiteRT. Run: pip install ai-edge-litert")


def _network_in(folder: Path) -> Path | None:
    """Find the .tflite audio model in `folder`: BirdNET's own, or else a custom classifier if there is only one."""
    for name in NETWORK_NAMES:
        if matches := [file for file in sorted(folder.glob(name)) if "MData" not in file.name]:
            return matches[0]
    trained = [file for file in folder.glob("[!.]*.tflite") if file.with_name(f"{file.stem}_Labels.txt").is_file()]
    return trained[0] if len(trained) == 1 else None


def _open_network(path: Path, providers: Sequence[str]) -> tuple[BirdNetRuntime, str]:
    """Open the network in ONNX Runtime, or in LiteRT if it cannot be converted. Also return a phrase naming which."""
    from .fast_birdnet import FORMAT_VERSION, BirdNetNetwork
    from .onnx_session import UnusableNetwork, device_name

    try:
        name = f"{checksum(path)[:20]}-{FORMAT_VERSION}"
        folder = build_in_cache("converted", name, lambda draft: _convert(path, draft))
        return BirdNetNetwork(folder, providers), f"in ONNX Runtime on the {device_name(providers)}"
    except UnusableNetwork as error:
        require_litert()
        from .birdnet_litert import LiteRtNetwork

        network = LiteRtNetwork(path)
        log.warning(f"{path.name} cannot be converted: {error}. LiteRT runs it, which takes three times as long.")
        return network, "in LiteRT on the CPU"


def _convert(path: Path, folder: Path) -> None:
    """Convert the .tflite file to ONNX in `folder` and check the result. Raise UnusableNetwork if that fails."""
    from .onnx_session import UnusableNetwork

    require_litert()
    if not find_spec("onnx"):
        raise UnusableNetwork("the onnx package is missing (run `pip install onnx`)")
    from .fast_birdnet.convert import check, convert
    from .fast_birdnet.tflite_graph import UnrecognisedGraph

    try:
        convert(path, folder)
        difference = check(path, folder)
    except UnrecognisedGraph as error:
        raise UnusableNetwork(str(error)) from None
    log.info(f"Converted {path.name} for speed. On test audio, its scores are within {difference:.0e} of LiteRT's.")


def _repeated_labels(species: Sequence[Species]) -> list[tuple[int, int]]:
    """Return the (first, later) output indices of each species that is listed more than once.

    BirdNET-Analyzer's append mode adds a second output for a retrained species. `predict` gives the first output the
    higher score and sets the later one to 0. Both columns are kept, because stored scans rely on their positions.
    """
    first: dict[str, int] = {}
    names = (taxon.scientific_name if " " in taxon.scientific_name else taxon.code for taxon in species)
    pairs = ((first.setdefault(folded(name), index), index) for index, name in enumerate(names))
    return [(earlier, index) for earlier, index in pairs if earlier != index]
