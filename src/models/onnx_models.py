"""Load and run BirdNET+ V3.0 and Perch 2 from their .onnx files. Both networks compute their own spectrograms."""

import re
from abc import abstractmethod
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..common.logging import log
from ..common.species import Species
from ..errors import UserError, first_line
from ..formats.species_list import read_label_table, read_perch_labels, species_in
from ..schema import Device, PostProcess
from .base import Bundled, Companions, Description, Prediction, Predictor, StoredModel, sigmoid
from .download import model_fingerprint
from .pretrained import BIRDNET_3, PERCH_2, PUBLISHED

CPU_BATCH_SIZE = 2  # larger batches do not fit in the CPU cache
GPU_BATCH_SIZE = 32
BIRDNET_EMBEDDING_SIZE = 1280
# These match how Google's perch-hoplite runs the same file.
PERCH_OUTPUTS = ["label", "embedding"]
PERCH_PEAK = 0.25
PERCH_SLOPE = 0.97
PERCH_INTERCEPT = -10.0


class _OnnxPredictor(Predictor):
    name: str
    weights_licence: str
    window_s: float
    rate_hz = 32_000
    licence = ""  # Apache-2.0 puts no conditions on a model trained on these scores
    postprocess = PostProcess(threshold=0.25, neighbour_sum=False)

    def __init__(self, path: Path, labels: Path, session: Any, batch_size: int) -> None:
        self.path = path
        self.species = self._read_labels(labels)
        self.networks = 1
        self.fingerprint = model_fingerprint(path, labels)
        self._session = session
        self._input = session.get_inputs()[0].name
        self._batch_size = 1 if session.get_inputs()[0].shape[:1] == [1] else batch_size
        self.batch_size = max(self.batch_size, self._batch_size)
        self._check(labels)

    def predict(self, waveforms: np.ndarray) -> Prediction:
        starts = range(0, len(waveforms), self._batch_size)
        results = [self._run(waveforms[i : i + self._batch_size].astype(np.float32, copy=False)) for i in starts]
        # Early releases of BirdNET+ give NaN on digital silence.
        return Prediction(
            *(np.nan_to_num(np.concatenate(parts, dtype=np.float32)) for parts in zip(*results, strict=True))
        )

    def _check(self, labels: Path) -> None:
        """Check the outputs against the labels by scoring noise, because a file may not declare its shapes."""
        noise = np.random.default_rng(0).normal(0, 0.1, (1, round(self.window_s * self.rate_hz)))
        try:
            probabilities = self.predict(noise).probabilities
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise UserError(
                f"{self.path} is neither BirdNET+ V3.0's audio model nor Perch 2 ({first_line(error)})."
            ) from None
        if probabilities.shape != (1, len(self.species)):
            outputs = probabilities.shape[-1]
            raise UserError(f"{self.path} has {outputs:,} outputs, but {labels} has {len(self.species):,} classes.")
        if probabilities.min() < 0 or probabilities.max() > 1.001:
            raise UserError(f"{self.path} gives scores outside 0 to 1, so it cannot be {self.name}.")

    @abstractmethod
    def _read_labels(self, path: Path) -> tuple[Species, ...]: ...

    @abstractmethod
    def _run(self, waveforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities and embeddings for one batch."""


class BirdNetPlus(_OnnxPredictor):
    name = PUBLISHED[BIRDNET_3].title
    weights_licence = PUBLISHED[BIRDNET_3].licence
    window_s = 3.0

    def _read_labels(self, path: Path) -> tuple[Species, ...]:
        return species_in(read_label_table(path))

    def _run(self, waveforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return probabilities and embeddings, identified by width because output names differ between releases."""
        outputs = self._session.run(None, {self._input: waveforms})
        if len(outputs) != 2 or BIRDNET_EMBEDDING_SIZE not in [output.shape[-1] for output in outputs]:
            raise ValueError(f"its outputs are not scores and an embedding of {BIRDNET_EMBEDDING_SIZE:,} values")
        probabilities, embeddings = sorted(outputs, key=lambda output: output.shape[-1] == BIRDNET_EMBEDDING_SIZE)
        return probabilities, embeddings


class Perch(_OnnxPredictor):
    name = PUBLISHED[PERCH_2].title
    weights_licence = PUBLISHED[PERCH_2].licence
    window_s = 5.0

    def _read_labels(self, path: Path) -> tuple[Species, ...]:
        return read_perch_labels(path)

    def _run(self, waveforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Centre and peak-normalise each window, and return calibrated probabilities and embeddings."""
        centred = waveforms - waveforms.mean(axis=1, keepdims=True)
        peak = np.abs(centred).max(axis=1, keepdims=True)
        scaled = PERCH_PEAK * (centred / np.where(peak > 0, peak, 1))
        logits, embeddings = self._session.run(PERCH_OUTPUTS, {self._input: scaled})
        return sigmoid(PERCH_SLOPE * logits + PERCH_INTERCEPT), embeddings


class OnnxFile(StoredModel):
    """A BirdNET+ V3.0 or Perch 2 model on disk. `path` is the .onnx file, even if the user named its folder."""

    task = "audio"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        if path.suffix.lower() == ".onnx" and not path.is_dir():
            return cls(path)
        networks = (file for file in sorted(path.glob("[!.]*.onnx")) if not is_geomodel(file))
        return next((cls(file) for file in networks if _labels_beside(file)), None)

    def describe(self) -> Description:
        model = self._open("cpu", 0)
        return Description(
            title=model.name,
            kind=self.task,
            network=model.name,
            species=model.species,
            licence=model.weights_licence,
            fingerprint=model.fingerprint,
        )

    def companions(self) -> Companions:
        return Companions(folder=self.path.parent, labels=find_labels(self.path))

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        return self._open(device, threads)

    def bundled(self) -> Bundled:
        return Bundled(
            name=self.path.stem,
            files={Path("model.onnx"): self.path, Path("labels.csv"): find_labels(self.path)},
            requirements=("onnxruntime>=1.22",),
        )

    def _open(self, device: Device, threads: int) -> _OnnxPredictor:
        from .onnx_session import CPU, choose_providers, device_name, open_session

        labels = find_labels(self.path)
        providers = choose_providers(device)
        session = open_session(self.path, threads, providers, by_path=True)
        is_perch = set(PERCH_OUTPUTS) <= {output.name for output in session.get_outputs()}
        batch_size = CPU_BATCH_SIZE if providers[0] == CPU else GPU_BATCH_SIZE
        model = (Perch if is_perch else BirdNetPlus)(self.path, labels, session, batch_size)
        where = device_name(providers)
        log.info(f"{model.name}: {len(model.species):,} classes on the {where}. {model.weights_licence}.")
        return model


def is_geomodel(path: Path) -> bool:
    return "geomodel" in path.name.lower()


def find_labels(model: Path) -> Path:
    """Find the labels file that belongs to an .onnx audio model or range model."""
    if not model.is_file():
        raise UserError(f"There is no file {model}. `fieldmark models` lists the models that can be fetched.")
    if labels := _labels_beside(model):
        return labels
    candidates = _possible_label_paths(model)
    raise UserError(f"{model} needs its labels at {candidates[0]} or {candidates[1]}. For an export, give its folder.")


def _labels_beside(model: Path) -> Path | None:
    return next(filter(Path.is_file, _possible_label_paths(model)), None)


def _possible_label_paths(model: Path) -> tuple[Path, ...]:
    family = re.sub(r"_FP(16|32).*", "", model.stem)
    return model.with_name(f"{family}_Labels.csv"), model.with_name("labels.csv"), model.parent / "assets/labels.csv"
