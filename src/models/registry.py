"""Find and open the model that `--model` names, including adapted and published ones. torch is imported lazily."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from ..common.logging import log
from ..errors import UserError, did_you_mean, some
from ..schema import Device, Precision
from . import adapted as adapted_folder
from .adapted import Adapted, AdaptedPredictor, read_adapted, read_head
from .base import Bundled, Companions, Description, Detector, Head, Predictor, StoredModel, Task, format_metrics
from .birdnet import BirdNetFile
from .download import address_of, cache_path, fetch
from .exports import AudioExport, AudiovisualExport, DetectorExport
from .onnx_models import OnnxFile
from .pretrained import PUBLISHED
from .run_folder import no_run_error
from .runs import AudioRun, AudiovisualRun, DetectorRun, HubDetector, bundled_folder
from .vision.bioclip import ClipModel


class AdaptedModel(StoredModel):
    task = "audio"
    noun = "an adapted model"
    keeps_results = True

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        return cls(path) if (path / adapted_folder.MANIFEST).is_file() else None

    @classmethod
    def containing_base(cls, path: Path) -> Self | None:
        """Return the adapted model whose copy of its base model is at `path` or holds `path`, or None."""
        folders = (candidate.parent for candidate in (path, path.parent) if candidate.name == adapted_folder.BASE)
        return next(filter(None, map(cls.recognise, folders)), None)

    @cached_property
    def adapted(self) -> Adapted:
        return read_adapted(self.path)

    @cached_property
    def head(self) -> Head:
        return read_head(self.path, self.adapted)

    @cached_property
    def base(self) -> StoredModel:
        if (self.path / adapted_folder.BASE).is_dir():
            return find_model(self.path / adapted_folder.BASE)
        if Path(self.adapted.base_source).is_absolute():
            raise UserError(
                f"The adapted model in {self.path} has lost its folder '{adapted_folder.BASE}'. Copy the whole folder."
            )
        return find_model(self.adapted.base_source)

    @property
    def origin(self) -> str:
        return self.adapted.base_source

    @property
    def learnt_from(self) -> tuple[str, ...]:
        return self.adapted.learnt_from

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
            held_out={name: format_metrics({name: value}) for name, value in adapted.held_out.items()},
            licence=adapted.licence,
            fingerprint=adapted.fingerprint,
        )

    def companions(self) -> Companions:
        """Locate the range model and names by the original base model if it still exists, as the copy lacks them."""
        original = Path(self.adapted.base_source)
        return find_model(original).companions() if original.exists() else self.base.companions()

    def open_audio_model(self, device: Device, threads: int) -> AdaptedPredictor:
        head = self.head
        base = self.base.open_audio_model(device, threads)
        if base.fingerprint != self.adapted.base_fingerprint:
            raise UserError(
                f"{self.path} was adapted from other weights ({self.adapted.base_name}, "
                f"{self.adapted.base_fingerprint[:8]}) than those of {self.base.path} ({base.fingerprint[:8]}). "
                "Restore the original weights, or adapt again."
            )
        log.info(f"{self.adapted.name}: adapted for {len(head.columns):,} species")
        return AdaptedPredictor(self.path, self.adapted, head, base)

    def bundled(self) -> Bundled:
        base = self.base.bundled()
        files = [self.path / adapted_folder.MANIFEST, *self.adapted.correction_files(self.path)]
        head_bundle = bundled_folder(self.path, files)
        base_files = {adapted_folder.BASE / relative: file for relative, file in base.files.items()}
        return replace(base, name=head_bundle.name, files=head_bundle.files | base_files)


class NamedModel(StoredModel):
    """A published model given by name, such as birdnet-3, and downloaded on first use. `path` holds the name."""

    task = "audio"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        name = str(path).casefold()
        return cls(Path(name)) if name in PUBLISHED and not path.exists() else None

    @property
    def source(self) -> str:
        return self.path.name

    def describe(self) -> Description:
        return replace(self._fetch().describe(), title=f"{self.source}, {PUBLISHED[self.source].title}")

    def companions(self) -> Companions:
        return Companions(published=self.source)

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        return self._fetch().open_audio_model(device, threads)

    def bundled(self) -> Bundled:
        return replace(self._fetch().bundled(), name=self.source)

    def _fetch(self) -> StoredModel:
        """Download the model's files unless they are cached, and return the model that they make up."""
        published = PUBLISHED[self.source]
        way_out = "If you have a copy elsewhere, give its path in place of the name."
        if (ranges := published.range_file) and ranges not in published.files and not cache_path(ranges).exists():
            way_out = f"A scan with coordinates also needs:\n  {address_of(ranges)}\n{way_out}"
        network, *_ = fetch(published.files, published.title, way_out)
        return OnnxFile(network) if network.suffix == ".onnx" else BirdNetFile(network)


# The order matters: the first kind that recognises a path is used.
KINDS: list[type[StoredModel]] = [
    AdaptedModel,
    BirdNetFile,
    AudioExport,
    AudiovisualExport,
    DetectorExport,
    AudioRun,
    AudiovisualRun,
    DetectorRun,
    ClipModel,
    HubDetector,
    OnnxFile,
    NamedModel,
]


def recognise(model: Path | str) -> StoredModel | None:
    """Return the model at a path or with a name, without loading it, or None if no kind recognises it."""
    path = Path(model).expanduser()
    return next(filter(None, (kind.recognise(path) for kind in KINDS)), None)


def find_model(model: Path | str) -> StoredModel:
    """Return the model at a path or with a name, without loading it. Raise a UserError if there is none."""
    if stored := recognise(model):
        return stored
    path = Path(model).expanduser()
    name = str(path).casefold()
    if name in PUBLISHED:
        raise UserError(
            f"{path.absolute()} is not a model, and a path wins over a model's name. "
            "Rename it, or work in another folder."
        )
    if not path.exists() and len(path.parts) == 1 and (suggestion := did_you_mean(name, PUBLISHED)):
        raise UserError(f"There is no model or file '{path}'.{suggestion} `fieldmark models` lists the names.")
    raise no_run_error(path)


def companions_of(source: str) -> Companions:
    """Locate a model's range model and names. The result is empty for an empty, moved or damaged `source`."""
    if not source:
        return Companions()
    try:
        return (AdaptedModel.containing_base(Path(source)) or find_model(source)).companions()
    except UserError:
        return Companions()


def task_of(model: Path | str) -> Task:
    """Return a model's task. An unrecognised model counts as audio, so that opening it reports what is wrong."""
    stored = recognise(model)
    return stored.task if stored else "audio"


def results_folder(model: Path | str) -> Path | None:
    """Return the folder in which `tune` and `evaluate` store results for this model, or None if it has none."""
    stored = recognise(model)
    return stored.path if stored and stored.keeps_results else None


def open_model(model: Path | str, device: Device = "auto", *, threads: int = 0) -> Predictor:
    """Load an audio model. `threads` is the number of threads per call, or 0 for every core. Runs ignore it."""
    return find_model(model).open_audio_model(device, threads)


def open_detector(
    model: Path | str, device: Device = "auto", size_px: int | None = None, precision: Precision = "auto"
) -> Detector:
    return find_model(model).open_detector(device, size_px, precision)
