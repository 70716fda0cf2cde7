"""Read, write and run an adapted model: a base model plus a head that corrects its logits from its embeddings."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from ..common.settings import build
from ..common.species import Species
from ..common.storage import Format, digest, fingerprint, read_arrays, read_json, write_arrays, write_json
from ..errors import UserError, some
from ..schema import PostProcess
from .base import Correction, Head, Prediction, Predictor, StoredModel

MANIFEST = "adapted.json"
BASE = "base"
ADAPTED_FORMAT = Format("adapted model")
CORRECTION_FORMAT = Format("correction")


@dataclass(frozen=True, kw_only=True)
class Adapted:
    """An adapted model's manifest. The base model is in the subfolder `base`, unless `base_source` is a model name."""

    name: str
    species: tuple[Species, ...]
    base_name: str
    base_source: str
    base_fingerprint: str
    licence: str
    postprocess: PostProcess
    learnt_from: tuple[str, ...]  # one description for each correction
    held_out: dict[str, float] = field(default_factory=dict)
    fingerprint: str = ""

    def correction_files(self, folder: Path) -> list[Path]:
        return [folder / f"correction{index}.npz" for index in range(len(self.learnt_from))]

    def fingerprint_in(self, folder: Path) -> str:
        """Compute the fingerprint from the base model, the species and the correction files in `folder`."""
        codes = [taxon.code for taxon in self.species]
        return digest(self.base_fingerprint, codes, fingerprint(self.correction_files(folder)))


def read_adapted(folder: Path) -> Adapted:
    values = read_json(folder / MANIFEST, ADAPTED_FORMAT)
    try:
        return build(Adapted, values)
    except UserError as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {error}") from None


def read_head(folder: Path, adapted: Adapted) -> Head:
    files = adapted.correction_files(folder)
    if missing := [file.name for file in files if not file.is_file()]:
        raise UserError(f"The adapted model in {folder} has lost {some(missing)}. Copy the whole folder.")
    if adapted.fingerprint_in(folder) != adapted.fingerprint:
        raise UserError(f"The files in {folder} are not those that adapt wrote. Copy the whole folder, or adapt again.")
    return Head(adapted.species, tuple(Correction(**read_arrays(file, CORRECTION_FORMAT)) for file in files))


def write_adapted(folder: Path, adapted: Adapted, corrections: Sequence[Correction], base: StoredModel) -> Adapted:
    for file, correction in zip(adapted.correction_files(folder), corrections, strict=True):
        write_arrays(file, CORRECTION_FORMAT, **vars(correction))
    if Path(adapted.base_source).is_absolute():  # copy a local base, since it may be moved, deleted or retrained
        for relative, file in base.bundled().files.items():
            (copy := folder / BASE / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    adapted = replace(adapted, fingerprint=adapted.fingerprint_in(folder))
    write_json(folder / MANIFEST, ADAPTED_FORMAT, asdict(adapted))
    return adapted


class AdaptedPredictor(Predictor):
    """A loaded adapted model. Its `base` is never itself adapted, and supplies the embeddings unchanged."""

    def __init__(self, path: Path, adapted: Adapted, head: Head, base: Predictor) -> None:
        self.path = path
        self._base = base
        self._head = head
        self.name = adapted.name
        self.fingerprint = adapted.fingerprint
        self.licence = adapted.licence
        self.species = adapted.species
        self.rate_hz = base.rate_hz
        self.window_s = base.window_s
        self.postprocess = adapted.postprocess

    @property
    def base(self) -> Predictor:
        return self._base

    @property
    def head(self) -> Head:
        return self._head

    @property
    def networks(self) -> int:
        return self.base.networks

    @networks.setter
    def networks(self, count: int) -> None:
        self.base.networks = count

    def predict(self, waveforms: np.ndarray) -> Prediction:
        prediction = self.base.predict(waveforms)
        return replace(prediction, probabilities=self.head.apply(prediction.probabilities, prediction.embeddings))
