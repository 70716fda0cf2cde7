"""Find, read and validate datasets of photos with bounding boxes in COCO's JSON format."""

import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from ..common.boxes import category_key
from ..common.logging import log, progress
from ..common.machine import usable_cores
from ..errors import UserError, first_line, plural, some
from ..media.images import UnreadableImage, read_photo, upright_size
from .tables import MAX_TABLE_BYTES

BIRD_ID = 16
MODEL_LABELLED = "coco.json"  # the file that `detect` writes
ID_LISTS = {"hid_id.npy": "occluded", "nc_id.npy": "unclear", "dir_id.npy": "not_side", "lit_id.npy": "backlit"}
SPLIT_WORDS = {"train": ("train",), "validation": ("val",), "test": ("val", "test"), "final": ("test",)}
HELD_OUT_FOLDER = re.compile(r"(val|valid|validation|test|testing)[-_]?\d*")
NO_ANIMAL = ("empty", "blank", "nothing", "noanimal", "falsetrigger")
SLACK_PX = 2  # a box may exceed its image by this much, because labelling tools round outwards
MAX_PROBLEMS_SHOWN = 10


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    category_id: int | str
    bbox: list[float] | None = None  # camera-trap datasets label many photos without a box
    id: int | str = ""
    area: float | None = None
    iscrowd: bool = False
    attributes: dict[str, Any] | None = None


class _Category(BaseModel):
    id: int | str
    name: str
    supercategory: str | None = None


class _Document(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category]
    info: Any = None


@dataclass(frozen=True, eq=False)
class Photo:
    """A photo with its boxes. Each box has corners, a category key, a crowd flag, an area and attribute flags."""

    name: str
    path: Path
    size: tuple[int, int]
    corners: np.ndarray
    categories: tuple[str, ...]
    crowd: np.ndarray
    areas: np.ndarray
    flags: tuple[frozenset[str], ...]


@dataclass
class PhotoSet:
    """The photos of COCO datasets. `categories` maps keys to names; `problems` holds (file, status, cause) rows."""

    photos: list[Photo] = field(default_factory=list)
    categories: dict[str, str] = field(default_factory=dict)
    problems: list[tuple[str, str, str]] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)


def find_sets(data: Path, split: str) -> list[Path]:
    """Find a split's JSON files, such as `train.json`, `annotations/instances_train2017.json` or `train/x.json`."""
    if data.is_file():
        return [data] if split in ("train", "test") else []
    files = [file for pattern in ("[!.]*.json", "[!.]*/[!.]*.json") for file in sorted(data.glob(pattern))]
    files = [
        file
        for file in files
        if not file.name.startswith(("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_"))
    ]
    for word in SPLIT_WORDS[split]:
        if matching := [file for file in files if _path_has_word(file.relative_to(data), word)]:
            return matching
    return [data / MODEL_LABELLED] if split == "train" and (data / MODEL_LABELLED).is_file() else []


def is_held_out(file: Path) -> bool:
    """Return whether a JSON file is a validation or test split, by its name or else (as for Roboflow) its folder's."""
    name = Path(file.name)
    if _path_has_word(name, "train"):
        return False
    in_split_folder = HELD_OUT_FOLDER.fullmatch(file.absolute().parent.name.lower())
    return any(_path_has_word(name, word) for word in SPLIT_WORDS["test"]) or bool(in_split_folder)


def image_ids(file: Path) -> dict[str, int | str]:
    """Return the id of each image in a COCO file, keyed by file name."""
    return {image.file_name.replace("\\", "/"): image.id for image in _read_document(file).images}


def listed_photos(file: Path) -> set[Path]:
    """Return the paths of a COCO file's photos without opening them, or an empty set if the photos are missing."""
    document = _read_document(file)
    try:
        folder = _find_photo_folder(file, document, document.info if isinstance(document.info, dict) else {})
    except UserError:
        return set()
    return {(folder / image.file_name.replace("\\", "/")).resolve() for image in document.images}


def read_sets(files: Sequence[Path], limit: int | None = None) -> PhotoSet:
    """Read COCO files into one photo set, merging their categories by name.

    Unusable photos and boxes are left out and listed in `problems`. With `limit`, only about that many photos are read
    from each file, evenly spaced.
    """
    merged = PhotoSet()
    for file in files:
        document = _read_document(file)
        categories = _real_categories(document)
        keys = {str(category.id): category_key(category.name) for category in categories}
        merged.categories = {category_key(category.name): category.name for category in categories} | merged.categories
        empty = {str(category.id) for category in document.categories if category_key(category.name) in NO_ANIMAL}
        info = document.info if isinstance(document.info, dict) else {}
        before = len(merged.photos)
        folder = _find_photo_folder(file, document, info)
        flagged = _read_flag_lists(file, document)
        by_image = defaultdict(list)
        for annotation in document.annotations:
            if str(annotation.category_id) not in empty:
                by_image[str(annotation.image_id)].append(annotation)
        if len(ids := {str(image.id) for image in document.images}) < len(document.images):
            raise UserError(f"{file} gives two photos the same id, so their boxes cannot be told apart.")
        if orphans := by_image.keys() - ids:
            merged.problems.append(
                (str(file), "partial", f"it has boxes for photos that it does not list: {some(sorted(orphans))}")
            )
        images = document.images[:: max(len(ids) // limit, 1) if limit else 1]
        with ThreadPoolExecutor(usable_cores()) as pool:
            sizes = progress(
                pool.map(partial(_checked_size, folder), images),
                what="Checking photos",
                unit="photo",
                total=len(images),
            )
            for image, size in zip(images, sizes, strict=True):
                if isinstance(size, str):
                    merged.problems.append((image.file_name, "skipped", size))
                elif not all(annotation.bbox for annotation in by_image[str(image.id)]):
                    merged.problems.append((image.file_name, "skipped", "it has an animal's label without a box"))
                else:
                    merged.photos.append(
                        _build_photo(image, folder, size, by_image[str(image.id)], keys, flagged, merged.problems)
                    )
        by_model = f", model-labelled by {info['model_labelled_by']}" if "model_labelled_by" in info else ""
        merged.sources.append(
            f"{file.resolve().parent.name}/{file.name}: {plural(len(merged.photos) - before, 'photo')}{by_model}"
        )
    for name, _, problem in merged.problems[:MAX_PROBLEMS_SHOWN]:
        log.warning(f"{name}: {problem}")
    if len(merged.problems) > MAX_PROBLEMS_SHOWN:
        log.warning(f"{len(merged.problems):,} problems in all; skipped.csv lists them")
    if files and not merged.photos:
        raise UserError(f"No photo of {some(files)} could be used.")
    return merged


def _real_categories(document: _Document) -> list[_Category]:
    """Return the categories without a camera trap's `empty` and the unused parent category that Roboflow adds."""
    used = {str(annotation.category_id) for annotation in document.annotations}
    parents = {child.supercategory for child in document.categories if child.supercategory != child.name}
    return [
        category
        for category in document.categories
        if category_key(category.name) not in NO_ANIMAL and (str(category.id) in used or category.name not in parents)
    ]


def _path_has_word(path: Path, word: str) -> bool:
    """Return whether a split's word is in the path, as in `val2017`, `validation` or `trainval`, but not `valley`."""
    ending = "(ing|id|idation)?(val|dev|set|data)?s?"
    return re.search(rf"(?<![a-z]){word}{ending}(?![a-z])", path.as_posix().lower()) is not None


def _read_document(file: Path) -> _Document:
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{file} is larger than {MAX_TABLE_BYTES / 1e9:g} GB, the limit. Split it into several sets.")
    try:
        return TypeAdapter(_Document).validate_json(file.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"])) or "its top level"
        raise UserError(
            f"{file} is not COCO JSON with images, annotations and categories: at {where}, {problem['msg'].lower()}."
        ) from None


def _find_photo_folder(file: Path, document: _Document, info: dict[str, Any]) -> Path:
    stem = file.stem.removeprefix("instances_")
    inner = (stem, f"images/{stem}", f"{stem}/images", "images", "")
    folders = [parent / name for parent in (file.parent, file.resolve().parent.parent) for name in inner]
    folders += [Path(str(info["photo_folder"]))] if "photo_folder" in info else []
    names = [image.file_name.replace("\\", "/") for image in document.images[:50]]
    best = max(folders, key=lambda folder: sum((folder / name).is_file() for name in names))
    if names and not any((best / name).is_file() for name in names):
        raise UserError(f"The photos of {file}, such as {names[0]}, are in none of {some(folders[:5])}.")
    return best


def _read_flag_lists(file: Path, document: _Document) -> dict[str, set[str]]:
    """Read the annotation ids of each flag from the .npy files that TH-Birds keeps beside its JSON."""
    flagged = {}
    for path, flag in ((file.with_name(name), flag) for name, flag in ID_LISTS.items()):
        if path.is_file():
            try:
                flagged[flag] = set(map(str, np.load(path, allow_pickle=False).astype(int).ravel().tolist()))
            except (ValueError, EOFError) as error:
                raise UserError(f"{path} is not a plain list of annotation ids: {first_line(error)}") from None
            if flagged[flag].isdisjoint(str(annotation.id) for annotation in document.annotations):
                log.warning(f"{path} has no annotation id of {file.name}, so no bird counts as {flag}")
    return flagged


def _checked_size(folder: Path, image: _Image) -> tuple[int, int] | str:
    """Check a photo, and return its upright (width, height), or a message that says why it cannot be used."""
    try:
        size = upright_size(path := folder / image.file_name.replace("\\", "/"))
        read_photo(path, 32)
    except UnreadableImage as error:
        return str(error)
    if image.width and image.height and (image.width, image.height) != size:
        stated = f"{image.width:g} x {image.height:g}"
        return f"its upright size is {size[0]} x {size[1]}, but its boxes were drawn on {stated} and would not fit"
    return size


def _build_photo(
    image: _Image,
    folder: Path,
    size: tuple[int, int],
    annotations: Sequence[_Annotation],
    keys: dict[str, str],
    flagged: dict[str, set[str]],
    problems: list[tuple[str, str, str]],
) -> Photo:
    """Build a Photo from its annotations. Invalid boxes are left out and appended to `problems`."""
    kept = []
    for box in annotations:
        if problem := _box_problem(box.bbox or (), size) or (
            "" if str(box.category_id) in keys else "has an unknown category"
        ):
            problems.append((image.file_name, "partial", f"box {box.id} {box.bbox} {problem}, and is left out"))
        else:
            kept.append(box)
    bboxes = np.array([box.bbox for box in kept], float).reshape(-1, 4)
    corners = np.c_[bboxes[:, :2], bboxes[:, :2] + bboxes[:, 2:]].clip(0, np.tile(size, 2))
    flags = (
        frozenset(
            name.lower() for name, value in (box.attributes or {}).items() if str(value).lower() in ("1", "true", "yes")
        )
        | {flag for flag, ids in flagged.items() if str(box.id) in ids}
        for box in kept
    )
    return Photo(
        image.file_name,
        folder / image.file_name.replace("\\", "/"),
        size,
        corners,
        tuple(keys[str(box.category_id)] for box in kept),
        np.array([box.iscrowd for box in kept], bool),
        np.array([box.area or bbox[2] * bbox[3] for box, bbox in zip(kept, bboxes, strict=True)], float),
        tuple(flags),
    )


def _box_problem(box: Sequence[float], size: tuple[int, int]) -> str:
    if len(box) != 4 or not np.isfinite(box).all():
        return "is not four numbers"
    x, y, width, height = box
    if width <= 0 or height <= 0:
        return "has no area"
    beyond = min(x, y) < -SLACK_PX or x + width > size[0] + SLACK_PX or y + height > size[1] + SLACK_PX
    return "lies outside its image" if beyond or x >= size[0] or y >= size[1] or min(x + width, y + height) <= 0 else ""


def training_sets(source: Path) -> list[Path]:
    """Find the COCO files to train on. Raise UserError if there is none, or if one is named like a held-out split."""
    if not (files := find_sets(source, "train")):
        raise UserError(
            f"There is no COCO JSON to train on in {source.absolute()}, such as train.json or "
            "annotations/instances_train2017.json. Give --data DIR; input/README.md shows the layouts."
        )
    if held_out := [file for file in files if is_held_out(file)]:
        raise UserError(f"{held_out[0]} is named like a split for measuring. Training on it would inflate the results.")
    return files
