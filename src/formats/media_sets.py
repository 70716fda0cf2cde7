"""Read datasets of labelled photos, videos and recordings, in the SSW60 layout or with a folder for each species."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common.file_search import Listing, find_files, list_folder, warn_of_skipped_files
from ..common.species import Species, folded, from_label
from ..errors import UserError, some
from ..media.audio import AUDIO_SUFFIXES
from ..media.images import PHOTO_SUFFIXES
from ..media.video import VIDEO_SUFFIXES
from .tables import read_table
from .training_data import MAX_SPECIES

TAXA = "taxa.csv"
RECORDINGS = "audio_ml"
VIDEOS = "video_ml"
PHOTO_SETS = {"inat": ("images_inat",), "nabirds": ("images_nabirds",), "both": ("images_inat", "images_nabirds")}
SUFFIXES = {RECORDINGS: AUDIO_SUFFIXES, VIDEOS: VIDEO_SUFFIXES} | dict.fromkeys(PHOTO_SETS["both"], PHOTO_SUFFIXES)
SPLITS = {"train": "train", "validation": "validation", "val": "validation", "valid": "validation", "test": "test"}
SOURCE = "ssw60.tar.gz, from github.com/visipedia/ssw60"
CITATION = "Van Horn and others, Exploring Fine-Grained Audiovisual Categorization with the SSW60 Dataset, ECCV 2022"


@dataclass(frozen=True)
class Asset:
    """A labelled photo, video or recording. `label` indexes the dataset's species. The file may be missing."""

    name: str
    path: Path
    label: int
    reliable_audio: bool = True


def is_ssw60(data: Path) -> bool:
    return (data / TAXA).is_file()


class Ssw60:
    """A dataset in the SSW60 layout: taxa.csv, and a table and a folder for each part (audio, video or photos)."""

    def __init__(self, data: Path) -> None:
        if not is_ssw60(data):
            raise UserError(f"{data} has no {TAXA}, so it is not in the SSW60 layout ({SOURCE}). Give --data DIR.")
        self.data = data
        table = read_table(data / TAXA, "label", "species_code")
        names = (table.unique("species_code"), table.optional("scientific_name"), table.optional("common_name"))
        labels = [table.number(row, cell) for row, cell in enumerate(table.unique("label"))]
        by_label = dict(sorted(zip(labels, map(Species, *names), strict=True), key=lambda pair: pair[0]))
        self.species = _check_species_count(tuple(by_label.values()), data / TAXA)
        self._positions = {label: index for index, label in enumerate(by_label)}

    def require(self, parts: Sequence[str]) -> None:
        """Raise UserError unless the dataset has the table and the folder of each of these parts."""
        paths = [path for part in parts for path in (self.data / f"{part}.csv", self.data / part)]
        if missing := [path.name for path in paths if not path.exists()]:
            raise UserError(f"This config needs {some(missing)}, which {self.data} lacks. They are in {SOURCE}.")

    def assets(self, part: str, split: str) -> list[Asset]:
        """List the files of one part in one split. There is no other access to files, so splits cannot leak."""
        self.require([part])
        table = read_table(self.data / f"{part}.csv", "asset_id", "label", "split")
        files = {folded(file.stem): file for file in find_files(self.data / part, SUFFIXES[part])}
        columns = (table.unique("asset_id"), table.filled("label"), table.filled("split"))
        assets = []
        for row, (reliable, name, label, row_split) in enumerate(
            zip(table.optional("reliable_audio"), *columns, strict=True)
        ):
            if folded(row_split) not in SPLITS:
                raise table.error(row, f"the split '{row_split}' must be train, validation or test")
            if (index := self._positions.get(table.number(row, label))) is None:
                raise table.error(row, f"{TAXA} has no label {label}")
            if SPLITS[folded(row_split)] == split:
                name = name.removesuffix(".0")  # as pandas writes whole numbers
                path = files.get(folded(name), self.data / part / f"{name}{SUFFIXES[part][0]}")
                assets.append(Asset(f"{part}/{path.name}", path, index, folded(reliable) not in ("0", "0.0", "false")))
        return sorted(assets, key=lambda asset: asset.name)


def has_splits(data: Path) -> bool:
    return any(folded(folder.name) in SPLITS for folder in data.iterdir())


def read_species_folders(data: Path, split: str, suffixes: tuple[str, ...]) -> tuple[tuple[Species, ...], list[Asset]]:
    """Return the species and files in a folder per species, under `data`/`split` if that exists, or else `data`."""
    folders = [folder for folder in sorted(data.glob("[!.]*")) if folder.is_dir()]
    splits = {SPLITS[folded(folder.name)]: folder for folder in folders if folded(folder.name) in SPLITS}
    if split == "train" and SPLITS.get(folded(data.resolve().name)) == "test":
        raise UserError(f"{data} is a test split, and training on it would inflate results. Give its parent folder.")
    if root := splits.get(split) or (splits.get("validation") if split == "test" else None):
        folders = [folder for folder in sorted(root.glob("[!.]*")) if folder.is_dir()]
    elif split == "test" and splits:
        raise UserError(f"{data} has no folder called test or val. Give a folder of species folders to evaluate on.")
    listings = {
        path: list_folder(path, suffixes) for path in folders if path not in splits.values() and path.name != "__MACOSX"
    }
    warn_of_skipped_files(Listing(others=[file for listing in listings.values() for file in listing.others]))
    by_folder = {folder: listing.files for folder, listing in listings.items() if listing.files}
    if not by_folder:
        raise UserError(
            f"There are no photos in {(root or data).absolute()}. It needs a folder for each species, or SSW60's "
            f"{TAXA}. Give --data DIR; input/README.md shows the layouts."
        )
    assets = [
        Asset(file.relative_to(data).as_posix(), file, label)
        for label, files in enumerate(by_folder.values())
        for file in files
    ]
    return _check_species_count(tuple(from_label(folder.name) for folder in by_folder), data), assets


def training_photos(data: Path, photo_set: str) -> list[Asset]:
    """List the training photos of a dataset in the SSW60 layout or with a folder for each species."""
    if is_ssw60(data):
        return [photo for part in PHOTO_SETS[photo_set] for photo in Ssw60(data).assets(part, "train")]
    return read_species_folders(data, "train", PHOTO_SUFFIXES)[1]


def _check_species_count(species: tuple[Species, ...], source: Path) -> tuple[Species, ...]:
    if not 0 < len(species) <= MAX_SPECIES:
        raise UserError(f"{source} names {len(species):,} species, but must name between 1 and {MAX_SPECIES:,}.")
    return species
