"""An adapted model: another model as its base, and a head that corrects the base's logits from its embeddings."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ..common.logging import log
from ..common.settings import build
from ..common.species import Species
from ..common.storage import Format, digest, fingerprint, read_arrays, read_json, write_arrays, write_json
from ..errors import UserError, some
from ..schema import Device, PostProcess
from .kind import Bundled, Companions, Description, StoredModel
from .predictor import Prediction, Predictor, sigmoid
from .runs import bundled_folder

MANIFEST = "adapted.json"
BASE = "base"
ADAPTED_FORMAT = Format("adapted model")
CORRECTION_FORMAT = Format("correction")
# A scan keeps no lower scores, so with this floor its stored scores give what the audio would.
MIN_PROBABILITY = 1e-3
MAX_PROBABILITY = 1 - 1e-6
KERNEL_GAMMA = 1.5

# --- The head


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.astype(np.float64).clip(MIN_PROBABILITY, MAX_PROBABILITY)
    return np.log(clipped / (1 - clipped)).astype(np.float32)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Each row at length 1; a row of zeros stays."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return rows / np.maximum(lengths, 1e-12)[:, None]


def compressed(embeddings: np.ndarray) -> np.ndarray:
    """Signed square roots at length 1, so that neither a few strong features nor loudness decide what is alike."""
    embeddings = embeddings.astype(np.float32, copy=False)
    return unit_rows(np.copysign(np.sqrt(np.abs(embeddings)), embeddings))


def directions(embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return unit_rows(compressed(embeddings) - centre)


def kernel(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """(rows, landmarks) for two sets of `directions`: 1 for the same sound, and 0 for unrelated ones."""
    return np.expm1(KERNEL_GAMMA * (rows @ landmarks.T)) / np.float32(np.expm1(KERNEL_GAMMA))


@dataclass(frozen=True, eq=False)
class Correction:
    """What one round of adapting does to some species' logits: it adds kernel @ weights + bias."""

    columns: np.ndarray  # (changed,) among the adapted model's species
    centre: np.ndarray  # (features,)
    landmarks: np.ndarray  # (landmarks, features)
    weights: np.ndarray  # (landmarks, changed)
    bias: np.ndarray  # (changed,)

    def corrected(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """`probabilities` and the result have the shape (windows, changed)."""
        likeness = kernel(directions(embeddings, self.centre), self.landmarks)
        return sigmoid(logits_of(probabilities) + likeness @ self.weights + self.bias)


@dataclass(frozen=True, eq=False)
class Head:
    """`species` are the base's, then the new classes. Each round of adapting adds one of `corrections`."""

    species: tuple[Species, ...]
    corrections: tuple[Correction, ...] = ()

    @cached_property
    def columns(self) -> np.ndarray:
        """Those that it changes, in rising order."""
        return np.unique(np.concatenate([np.zeros(0, int), *(each.columns for each in self.corrections)]))

    def apply(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """From the base's probabilities (windows, its species) to (windows, species)."""
        result = np.zeros((len(probabilities), len(self.species)), np.float32)
        result[:, : probabilities.shape[1]] = probabilities
        result[:, self.columns] = self.corrected(result[:, self.columns], embeddings)
        return result

    def corrected(self, probabilities: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """The same for `columns` alone. A new class comes in with the probability 0."""
        result = probabilities.astype(np.float32)
        for correction in self.corrections:
            own = np.searchsorted(self.columns, correction.columns)
            result[:, own] = correction.corrected(result[:, own], embeddings)
        return result


# --- Its folder


@dataclass(frozen=True, kw_only=True)
class Adapted:
    """The manifest. The base lies in the folder `base`, unless `base_source` is a name that opens anywhere."""

    name: str
    species: tuple[Species, ...]
    base_name: str
    base_source: str
    base_fingerprint: str
    licence: str
    postprocess: PostProcess
    learnt_from: tuple[str, ...]  # a line for each correction
    held_out: dict[str, float] = field(default_factory=dict)
    fingerprint: str = ""

    def correction_files(self, folder: Path) -> list[Path]:
        return [folder / f"correction{at}.npz" for at in range(len(self.learnt_from))]

    def fingerprint_in(self, folder: Path) -> str:
        codes = [each.code for each in self.species]
        return digest(self.base_fingerprint, codes, fingerprint(self.correction_files(folder)))


def read_adapted(folder: Path) -> Adapted:
    values = read_json(folder / MANIFEST, ADAPTED_FORMAT)
    try:
        return build(Adapted, values)
    except UserError as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {error}") from None


def read_head(folder: Path, adapted: Adapted) -> Head:
    files = adapted.correction_files(folder)
    if lost := [file.name for file in files if not file.is_file()]:
        raise UserError(f"The adapted model in {folder} has lost {some(lost)}. Copy the whole folder.")
    if adapted.fingerprint_in(folder) != adapted.fingerprint:
        raise UserError(f"The files in {folder} are not those that adapt wrote. Copy the whole folder, or adapt again.")
    return Head(adapted.species, tuple(Correction(**read_arrays(file, CORRECTION_FORMAT)) for file in files))


def write_adapted(folder: Path, adapted: Adapted, corrections: Sequence[Correction], base: StoredModel) -> Adapted:
    for file, correction in zip(adapted.correction_files(folder), corrections, strict=True):
        write_arrays(file, CORRECTION_FORMAT, **vars(correction))
    if Path(adapted.base_source).is_absolute():  # such a base may be moved, deleted or trained again
        for relative, file in base.bundled().files.items():
            (copy := folder / BASE / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    adapted = replace(adapted, fingerprint=adapted.fingerprint_in(folder))
    write_json(folder / MANIFEST, ADAPTED_FORMAT, asdict(adapted))
    return adapted


# --- As a kind of model


class AdaptedPredictor:
    """`base` is never an adapted model itself, and the embeddings are its own."""

    def __init__(self, path: Path, adapted: Adapted, head: Head, base: Predictor) -> None:
        self.path = path
        self.base = base
        self.head = head
        self.name = adapted.name
        self.fingerprint = adapted.fingerprint
        self.licence = adapted.licence
        self.species = adapted.species
        self.rate_hz = base.rate_hz
        self.window_s = base.window_s
        self.postprocess = adapted.postprocess

    @property
    def networks(self) -> int:
        return self.base.networks

    @networks.setter
    def networks(self, count: int) -> None:
        self.base.networks = count

    def predict(self, waveforms: np.ndarray) -> Prediction:
        prediction = self.base.predict(waveforms)
        return replace(prediction, probabilities=self.head.apply(prediction.probabilities, prediction.embeddings))


class AdaptedModel(StoredModel):
    task = "audio"
    noun = "an adapted model"
    keeps_results = True

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        return cls(path) if (path / MANIFEST).is_file() else None

    @classmethod
    def with_base_at(cls, path: Path) -> Self | None:
        """The adapted model in whose copy of its base `path` lies."""
        folders = (each.parent for each in (path, path.parent) if each.name == BASE)
        return next(filter(None, map(cls.recognise, folders)), None)

    @cached_property
    def adapted(self) -> Adapted:
        return read_adapted(self.path)

    @cached_property
    def head(self) -> Head:
        return read_head(self.path, self.adapted)

    @cached_property
    def base(self) -> StoredModel:
        if (self.path / BASE).is_dir():
            return _find_model(self.path / BASE)
        if Path(self.adapted.base_source).is_absolute():
            raise UserError(f"The adapted model in {self.path} has lost its folder '{BASE}'. Copy the whole folder.")
        return _find_model(self.adapted.base_source)

    def describe(self) -> Description:
        adapted = self.adapted
        return Description(
            title=f"{adapted.name}, {adapted.base_name} adapted for {len(self.head.columns):,} species",
            kind="adapted audio",
            network=adapted.base_name,
            species=adapted.species,
            facts={
                "learnt from": "; then ".join(adapted.learnt_from),
                "adapted": some((adapted.species[column] for column in self.head.columns), 80),
            },
            held_out=adapted.held_out,
            licence=adapted.licence,
            fingerprint=adapted.fingerprint,
        )

    def companions(self) -> Companions:
        """The copy of a base lacks what lay beside it, so the original is asked while it is there."""
        original = Path(self.adapted.base_source)
        return _find_model(original).companions() if original.exists() else self.base.companions()

    def open_audio_model(self, device: Device, threads: int) -> AdaptedPredictor:
        head = self.head
        base = self.base.open_audio_model(device, threads)
        if base.fingerprint != self.adapted.base_fingerprint:
            raise UserError(
                f"{self.path} was adapted from other weights ({self.adapted.base_name}, "
                f"{self.adapted.base_fingerprint[:8]}) than those of {self.base.path} ({base.fingerprint[:8]}). "
                "Put those back, or adapt again."
            )
        log.info(f"{self.adapted.name}: adapted for {len(head.columns):,} species")
        return AdaptedPredictor(self.path, self.adapted, head, base)

    def bundled(self) -> Bundled:
        base = self.base.bundled()
        files = [self.path / MANIFEST, *self.adapted.correction_files(self.path)]
        own = bundled_folder(self.path, files)
        of_base = {BASE / relative: file for relative, file in base.files.items()}
        return replace(base, name=own.name, files=own.files | of_base)


def _find_model(model: Path | str) -> StoredModel:
    from .registry import find_model  # which lists this kind

    return find_model(model)
