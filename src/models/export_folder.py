"""Read and write an export folder: ONNX networks, plus everything needed to run them without torch."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from ..common.settings import build
from ..common.species import Species
from ..common.storage import Format, fingerprint, read_json, write_json
from ..errors import UserError, some
from ..schema import FrontEnd, PostProcess

MANIFEST = "export.json"

# The two halves of a BirdNET network:
EARLY_FILE = "early_layers.onnx"  # audio to small feature maps
LATE_FILE = "late_layers.onnx"  # feature maps to logits and embeddings

FILTERS = "mel_filters.npz"
# In an audiovisual export or run:
SOUND = "sound"
FUSION = "fusion.json"
KNOWN_PHOTOS = "known_photos.npz"
EXPORT_FORMAT = Format("export")
FILTERS_FORMAT = Format("mel filters")
FIELDS_BY_KIND = {
    "audio": ("front_end", "postprocess", "birdnet", "rows"),
    "audiovisual": ("image",),
    "detector": ("picture_px", "keeps_shape", "duplicate_iou", "flip_tta"),
}


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """The settings of an audiovisual run that `identify` and `evaluate` need."""

    size_px: int
    zoom: bool
    tells_unknown: bool
    frames: int
    fusion: Literal["score", "calibrated"]
    has_audio_model: bool
    trained_on: tuple[str, ...]
    pretrained_weights: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Export:
    """An export's manifest.

    `check` holds its measured differences from the run. For a detector, `species` are its categories.
    """

    folder: Path
    kind: Literal["audio", "audiovisual", "detector"]
    name: str
    species: tuple[Species, ...]
    networks: int
    int8: bool
    exported_from: str
    front_end: FrontEnd = field(default_factory=FrontEnd)
    postprocess: PostProcess = field(default_factory=PostProcess)
    birdnet: str = ""  # as in `Run`; if set, each network is a folder that `fast_birdnet` loads
    rows: int = 0  # as in `Predictor`; if set, each network has a third output
    picture_px: int = 0
    keeps_shape: bool = False
    duplicate_iou: float | None = None
    flip_tta: bool = True
    image: ImageSettings | None = None
    terms: str = ""
    check: dict[str, float] = field(default_factory=dict)
    fingerprint: str = ""

    @property
    def number_type(self) -> str:
        return "int8" if self.int8 else "float32"

    @property
    def network_files(self) -> list[Path]:
        return [self.folder / f"network{index}.onnx" for index in range(self.networks)]

    @property
    def network_folders(self) -> list[Path]:
        return [file.with_suffix("") for file in self.network_files]

    @property
    def files(self) -> list[Path]:
        if self.birdnet:
            return [folder / name for folder in self.network_folders for name in (EARLY_FILE, LATE_FILE)]
        if self.image:
            known = [self.folder / KNOWN_PHOTOS] if self.image.tells_unknown else []
            return [*self.network_files, self.folder / FUSION, *known]
        return [*self.network_files, self.folder / FILTERS] if self.kind == "audio" else self.network_files


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def open_export(folder: Path) -> Export:
    values = read_json(folder / MANIFEST, EXPORT_FORMAT)
    try:
        export = build(Export, {**values, "folder": folder})
    except UserError as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {error}") from None
    if export.kind == "audiovisual" and not export.image:
        raise UserError(f"{folder / MANIFEST} is damaged: it lacks the image model's settings.")
    if missing := [file.name for file in export.files if not file.is_file()]:
        raise UserError(f"The export in {folder} has lost {some(missing)}. Copy the whole folder.")
    return export


def open_intact_export(folder: Path) -> Export:
    """Open an export and verify its fingerprint, because a corrupt network may still run and give wrong scores."""
    export = open_export(folder)
    if export.fingerprint != fingerprint(export.files):
        raise UserError(
            f"The export in {folder} is damaged: its files do not match the fingerprint in {MANIFEST}. "
            "Copy it again, or export the run again."
        )
    return export


def finish(export: Export) -> Export:
    """Mark the export as finished by writing its manifest, and return it with the fingerprint of its files."""
    export = replace(export, fingerprint=fingerprint(export.files))
    unused = ["folder", *(name for kind, names in FIELDS_BY_KIND.items() if kind != export.kind for name in names)]
    write_json(
        export.folder / MANIFEST,
        EXPORT_FORMAT,
        {name: value for name, value in asdict(export).items() if name not in unused},
    )
    return export
