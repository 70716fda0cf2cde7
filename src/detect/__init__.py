"""The `detect` job: find bounding boxes of birds in photos and videos, optionally tile by tile."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import islice
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ..common.boxes import BIRD, DUPLICATE_IOU, Boxes, areas, as_coco, intersection_areas, joined
from ..common.file_search import name_files, printable
from ..common.logging import log, progress
from ..common.storage import Format, check_folder_free, replacing_folder, write_json, write_text
from ..errors import UserError, plural, some
from ..formats import coco
from ..formats.tables import read_results, write_table
from ..identify.identifier import NONE_OF_THESE, THUMBNAIL_PX, YES_NO, Frame, MediaFile, models_by_kind, open_identifier
from ..identify.places import Places, Taken
from ..media.images import (
    LONGEST_PX,
    PHOTO_SUFFIXES,
    UnreadableImage,
    read_photo,
    squared,
    upright_size,
    with_boxes,
    without_people,
)
from ..media.video import MIN_PHOTO_PX, VIDEO_SUFFIXES, Frames, evenly, is_video
from ..models.base import DEFAULT_DETECTOR, Detector
from ..models.registry import open_detector
from ..models.vision.image_model import ImagePrediction
from ..scan.origin import iso_seconds
from ..schema import Device, Precision
from .visits import PAGE, VISITS, Moment, Sighting, VisitLog

if TYPE_CHECKING:
    from pandas import DataFrame

MANIFEST = "detect.json"
BOXES = "boxes.csv"
FILES = "files.csv"
RESULTS = "coco_results.json"
DRAWN = "drawn"
CROPS = "crops"
COLUMNS = (
    "file", "x", "y", "width", "height", "score", "category", "time_s", "species_code", "species_score", "common_name",
    "none_of_these", "time",
)  # fmt: skip
DETECT_FORMAT = Format("detect")

OVERLAP = 0.25  # of a tile's side. Tile sizes double, so every bird lies whole in a tile of a suitable size.
EDGE = 0.01  # of a tile's side. A box this close to an inner tile edge shows an object that was cut off.
DUPLICATE_INSIDE = 0.9
MIN_PERSON_SCORE = 0.5
GLANCE_SIZE = (96, 72)
MIN_CHANGE = 8  # in a glance's most changed pixel, of 255 and apart from a change in the whole image's brightness
Tile = tuple[int, int, int, int]


@dataclass(frozen=True, kw_only=True)
class DetectOptions:
    """The options that set how `detect_birds` searches and what it saves.

    Args:
        min_score: the lowest score at which a box is kept.
        tile_px: the side of the smallest tiles, to also search a large photo in parts.
        every_s: the seconds between the frames of a video that are searched.
        crops: whether each bird is saved as an image.
        draw: whether the images with birds are saved, with their boxes.
        size_px: the detector's input size in pixels; by default its own.
        ids: a COCO file whose image ids the results use.
        latitude: in degrees north, for the time zone and to leave out species that are out of range.
        longitude: in degrees east, given together with `latitude`.
        sites: a table that gives each folder its site and time zone, as for a scan.
        species_list: a file that names the only species to answer with.
        allow: species to keep even if they are out of range, or `all`.
    """

    min_score: float = 0.5
    tile_px: int | None = None
    every_s: float = 1.0
    crops: bool = False
    draw: bool = True
    size_px: int | None = None
    ids: Path | None = None
    latitude: float | None = None
    longitude: float | None = None
    sites: Path | None = None
    species_list: Path | None = None
    allow: Sequence[str] = ()

    def stored(self) -> dict[str, Any]:
        """Return the options for the manifest, without the coordinates of someone's home."""
        return {name: value for name, value in vars(self).items() if name not in ("latitude", "longitude")}


@dataclass(frozen=True)
class DetectResult:
    folder: Path

    @property
    def boxes(self) -> "DataFrame":
        numbers = ("x", "y", "width", "height", "score", "time_s", "species_score")
        return read_results(self.folder / BOXES, numbers=numbers)

    @property
    def files(self) -> "DataFrame":
        return read_results(self.folder / FILES, numbers=("boxes",))

    @property
    def visits(self) -> "DataFrame":
        return read_results(self.folder / VISITS, numbers=("most_birds", "score", "frames", "time_s"))


def detect_birds(
    sources: Sequence[Path | str],
    models: Sequence[Path | str],
    out: Path | str,
    options: DetectOptions | None = None,
    *,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
) -> DetectResult:
    """Find the birds in photos and videos. With an image model, also name them and list their visits.

    Args:
        sources: files, or folders of them.
        models: a detector (by default DETR) and, optionally, an image model to name the birds and an audio model.
        out: a new folder for the results.
        options: a `DetectOptions`.
        device: where the networks run.
        precision: the floating-point precision of the detector. Its boxes are always in fp32.
        overwrite: whether earlier results in `out` may be replaced.

    Returns:
        The `folder`, with `boxes`, `files` and `visits` as DataFrames, which are read when they are asked for.

    Example:
        import fieldmark

        options = fieldmark.DetectOptions(min_score=0.3)
        found = fieldmark.detect_birds(["feeder"], ["output/rtdetr_laptop"], "found", options)
        print(found.boxes["score"].mean())
    """
    out = Path(out)
    options = options or DetectOptions()
    check_folder_free(out, MANIFEST, overwrite=overwrite)
    root, files = name_files(sources, PHOTO_SUFFIXES + VIDEO_SUFFIXES, "photos or videos")
    if any(path.resolve().is_relative_to(out.resolve()) for path in (*files.values(), *map(Path, models))):
        raise UserError(f"Writing {out} would replace an input file or a model. Choose another --out.")
    by_kind = models_by_kind(models)
    if (other := by_kind.get("audio")) and "audiovisual" not in by_kind:
        raise UserError(
            f"{other} is not a detector or an image model. Give a detector's run or export, or a name such as "
            f"{DEFAULT_DETECTOR}. An audio model needs an image model beside it."
        )
    places = Places(
        options.latitude, options.longitude, sites=options.sites, species_list=options.species_list, allow=options.allow
    )
    if "detector" not in by_kind:
        log.info(f"No detector is given, so this uses {DEFAULT_DETECTOR}. The first time, that downloads 167 MB.")
    ids = _image_ids([name for name, path in files.items() if not is_video(path)], options.ids)
    detector = open_detector(by_kind.get("detector", DEFAULT_DETECTOR), device, options.size_px, precision)
    naming = [model for kind, model in by_kind.items() if kind != "detector"]
    classifier = open_identifier(naming, device=device, places=places) if naming else None
    taken = {name: places.taken(root, name, files[name]) for name in progress(files, what="Reading times", unit="file")}
    if classifier:  # visits need the files in the order in which they were taken
        files = {name: files[name] for name in sorted(files, key=lambda name: _order(name, taken[name]))}
    with replacing_folder(out, manifest=MANIFEST) as draft:
        search = _Search(detector, VisitLog(classifier, draft) if classifier else None, options, draft, ids, taken)
        write_table(draft / BOXES, COLUMNS, search.rows(progress(files.items(), what="Detecting", unit="file")))
        statuses = [
            (name, status, search.counts[name], problem, taken[name].site, iso_seconds(taken[name].began))
            for name, status, problem in search.files
        ]
        write_table(draft / FILES, ("file", "status", "boxes", "message", "site", "time"), statuses)
        if search.visits:
            search.visits.finish()
        write_text(draft / RESULTS, json.dumps(search.results))
        write_text(draft / coco.MODEL_LABELLED, json.dumps(search.as_coco_dataset(root)))
        write_json(
            draft / MANIFEST,
            DETECT_FORMAT,
            {"detector": detector.name, **options.stored(), "size_px": detector.size_px},
        )
    counts = [count for _, status, count, *_ in statuses if status != "skipped"]
    log.info(
        f"{plural(sum(counts), 'box', 'boxes')} in {np.count_nonzero(counts):,} of {plural(len(counts), 'file')}, "
        f"{len(files) - len(counts):,} skipped. Wrote {out}"
    )
    if search.visits and search.visits.rows:
        visits = Counter(map(_visitor, search.visits.rows))
        names = some(f"{name} ({count:,})" for name, count in visits.most_common())
        log.info(f"{plural(visits.total(), 'visit')}: {names}. See {out / PAGE}")
        if undated := sum(place.began is None for place in taken.values()):
            log.warning(
                f"{plural(undated, 'file has', 'files have')} no clock time, so each counts as a separate visit"
            )
    if counts and not any(counts):
        log.info(f"The highest score was {search.highest_score:.2f}. Try a lower --min-score, or --tile.")
    return DetectResult(out)


def _visitor(visit: dict[str, object]) -> str:
    doubt = "perhaps " if visit["species_code"] and visit["unsure"] == "yes" else ""
    return f"{doubt}{visit['common_name'] or visit['species_code']}"


def _order(name: str, taken: Taken) -> tuple[object, ...]:
    return taken.site, taken.began.replace(tzinfo=None) if taken.began else datetime.max, name


def _output_stem(name: str, at_s: float | None) -> str:
    return name if at_s is None else f"{name}_{at_s:09.2f}s"


def _image_ids(names: Sequence[str], listing: Path | None) -> dict[str, int | str]:
    """Map photo names to image ids: those in the COCO file `listing`, or else 1, 2, 3 in the order of the names."""
    if listing is None:
        return {name: number for number, name in enumerate(names, 1)}
    known = coco.image_ids(listing)
    known = {name.rpartition("/")[2]: number for name, number in known.items()} | known
    ids = {name: known.get(name, known.get(name.rpartition("/")[2])) for name in names}
    if unknown := [name for name, number in ids.items() if number is None]:
        raise UserError(f"{listing} has no id for {some(unknown, 4)}.")
    uses = Counter(ids.values())
    if shared := [name for name, number in ids.items() if uses[number] > 1]:
        raise UserError(f"{listing} has one id for several photos of the same name: {some(shared, 4)}.")
    return {name: number for name, number in ids.items() if number is not None}


@dataclass(frozen=True)
class _Picture:
    """A photo, or a video's frame at `at_s`. `size` is the original size, as `image` may have been scaled down."""

    name: str
    path: Path
    at_s: float | None
    image: Image.Image
    size: tuple[int, int]

    @cached_property
    def glance(self) -> np.ndarray:
        """A small copy, by which an unchanged view is recognised."""
        return np.asarray(self.image.resize(GLANCE_SIZE, Image.Resampling.BOX), np.int16)


@dataclass
class _Found:
    """The birds and people in a picture, and what the image model makes of each bird."""

    picture: _Picture
    birds: Boxes
    people: Boxes
    predictions: list[ImagePrediction] | None = None

    def holds_for(self, other: _Picture) -> bool:
        """Check whether another picture shows the same view of a still camera, with nothing moved."""
        if (other.image.size, other.path.parent) != (self.picture.image.size, self.picture.path.parent):
            return False
        change = other.glance - self.picture.glance
        return bool(np.abs(change - np.median(change)).max() < MIN_CHANGE)


@dataclass
class _Search:
    """One pass of the detector over files, which collects statuses, counts and COCO results as it goes."""

    detector: Detector
    visits: VisitLog | None
    options: DetectOptions
    folder: Path
    ids: dict[str, int | str]
    taken: dict[str, Taken]
    files: list[tuple[str, str, str]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    images: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    highest_score: float = 0.0
    earlier: dict[bool, _Found] = field(default_factory=dict)  # the last picture with birds, and the last without

    def rows(self, files: Iterable[tuple[str, Path]]) -> Iterator[Sequence[object]]:
        """Detect the birds in `files`, in batches, and yield a table row for each box."""
        pictures = (picture for name, path in files for picture in self._pictures(name, path))
        while batch := list(islice(pictures, 1 if self.options.tile_px else self.detector.batch_size)):
            known = [self._unchanged(picture) for picture in batch]
            new = self._search([picture for picture, found in zip(batch, known, strict=True) if not found])
            for picture, same in zip(batch, known, strict=True):
                found = same or next(new)
                self.earlier[bool(found.birds)] = found
                self.counts[picture.name] += len(found.birds)
                yield from self._rows_of(picture, found)

    def _unchanged(self, picture: _Picture) -> _Found | None:
        """Return the findings of an earlier picture that looks the same. Tiles look for birds that a glance misses."""
        earlier = () if self.options.tile_px else self.earlier.values()
        return next((found for found in earlier if found.holds_for(picture)), None)

    def _search(self, pictures: Sequence[_Picture]) -> Iterator[_Found]:
        """Run the detector, and keep one box for each bird. A box that is rather a person's is dropped."""
        images = [picture.image for picture in pictures]
        tile_px = self.options.tile_px
        detections = [self._find_in_tiles(image, tile_px) for image in images] if tile_px else self._find(images)
        for picture, boxes in zip(pictures, detections, strict=True):
            birds = boxes.birds(self.options.min_score).distinct()
            people = boxes.people(MIN_PERSON_SCORE)
            shared = intersection_areas(birds.corners[:, None], people.corners)
            is_person = shared > DUPLICATE_IOU * np.maximum(areas(people.corners), areas(birds.corners)[:, None])
            yield _Found(picture, birds[~is_person.any(axis=1)], people)

    def _pictures(self, name: str, path: Path) -> Iterator[_Picture]:
        """Yield a photo or a video's sampled frames, then record the file's status."""
        options = self.options
        try:
            images: Iterable[tuple[float | None, Image.Image]]
            if is_video(path):
                images = Frames(path, lambda seconds: evenly(max(round(seconds / options.every_s), 1), seconds))
                size = None
            else:
                in_full = options.tile_px or options.crops
                min_px = max(self.detector.size_px, LONGEST_PX // 2 * options.draw, MIN_PHOTO_PX * bool(self.visits))
                images = [(None, read_photo(path, None if in_full else min_px))]
                size = upright_size(path)
                self.images.append({"id": self.ids[name], "file_name": name, "width": size[0], "height": size[1]})
            for at_s, image in images:
                yield _Picture(name, path, at_s, image, size or image.size)
            problem = getattr(images, "problem", "")
            status = "partial" if problem else "ok"
        except UnreadableImage as error:
            status = "skipped"
            problem = str(error)
        if problem:
            log.warning(f"{status}: {name}: {problem}")
        self.files.append((name, status, problem))

    def as_coco_dataset(self, root: Path) -> dict[str, Any]:
        return {
            "info": {"model_labelled_by": self.detector.name, "photo_folder": printable(root)},
            "images": self.images,
            "annotations": [
                result | {"id": number, "iscrowd": 0, "area": result["bbox"][2] * result["bbox"][3]}
                for number, result in enumerate(self.results, 1)
            ],
            "categories": [{"id": coco.BIRD_ID, "name": BIRD}],
        }

    def _rows_of(self, picture: _Picture, found: _Found) -> Iterator[Sequence[object]]:
        """Yield a row for each bird in a picture. Also record its COCO results, and save its crops and drawing."""
        name = picture.name
        at_s = picture.at_s
        boxes = found.birds
        if not boxes:
            return
        image = without_people(picture.image, found.people.corners, boxes.corners)
        crops = [image.crop(squared(corners, image.size)) for corners in boxes.corners]
        moment = Moment(name, picture.path, self.taken[name], at_s or 0.0)
        named = self._name(moment, found, crops) if self.visits else [("", "", "", "")] * len(boxes)
        stem = _output_stem(name, at_s)
        in_file = as_coco(boxes.moved(scale=np.divide(picture.size, image.size).tolist()).corners).round(1).tolist()
        captions = []
        for number, (box, score) in enumerate(zip(in_file, boxes.scores.round(4).tolist(), strict=True)):
            category = boxes.categories[boxes.labels[number]]
            code, probability, common_name, _ = species = named[number]
            caption = NONE_OF_THESE if self.visits else f"{category} {score:.2f}"
            captions.append(f"{common_name or code} {probability:.2f}" if code else caption)
            if self.options.crops:
                self._save(crops[number], f"{CROPS}/{stem}_{number + 1}.jpg")
            if at_s is None:
                self.results.append(
                    {"image_id": self.ids[name], "category_id": coco.BIRD_ID, "bbox": box, "score": score}
                )
            yield (
                name,
                *box,
                score,
                category,
                "" if at_s is None else round(at_s, 2),
                *species,
                iso_seconds(moment.time),
            )
        if self.options.draw:
            self._save(with_boxes(image, boxes.corners, captions), f"{DRAWN}/{stem}.jpg")

    def _name(self, moment: Moment, found: _Found, crops: Sequence[Image.Image]) -> list[tuple[Any, ...]]:
        """Pass a picture's birds to the log of visits, and return each one's cells of the table, by its looks alone."""
        assert self.visits
        identifier = self.visits.identifier
        assert identifier.image_model
        found.predictions = found.predictions or identifier.image_model.predict(crops, [True] * len(crops))
        centres = found.birds.corners.reshape(-1, 2, 2).mean(axis=1) / found.picture.image.size
        sightings = []
        cells: list[tuple[Any, ...]] = []
        for crop, prediction, centre, score in zip(crops, found.predictions, centres, found.birds.scores, strict=True):
            (thumbnail := crop.copy()).thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
            frame = Frame(moment.at_s, prediction, thumbnail, 1)
            sightings.append(Sighting(moment, centre, float(score), frame))
            result = identifier.identify_frames(MediaFile(moment.path, has_images=True, frames=[frame]))
            if result.is_named:
                best = identifier.species[result.ranking[0]]
                cells.append((best.code, float(result.fused.max()), best.common_name, YES_NO[prediction.unknown]))
            else:
                cells.append(("", "", "", "yes"))
        self.visits.add(sightings)
        return cells

    def _find(self, images: Sequence[Image.Image]) -> list[Boxes]:
        """Return each image's boxes that may count as a bird or as a person."""
        detections = self.detector.find_in_batch(images) if images else []
        self.highest_score = max([self.highest_score, *(boxes.birds().scores.max(initial=0) for boxes in detections)])
        return [boxes[boxes.scores >= min(self.options.min_score, MIN_PERSON_SCORE)] for boxes in detections]

    def _find_in_tiles(self, image: Image.Image, tile_px: int) -> Boxes:
        by_tile: dict[Tile, Boxes] = {}
        remaining = tiles(image.size, tile_px)
        while batch := list(islice(remaining, self.detector.batch_size)):
            by_tile |= dict(zip(batch, self._find([image.crop(tile) for tile in batch]), strict=True))
        return find_in_tiles(by_tile.__getitem__, image.size, tile_px)

    def _save(self, image: Image.Image, name: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(self.folder / name, quality=90)


# --- Tiles, for finding small birds in a large image


def tiles(size: tuple[int, int], tile_px: int) -> Iterator[Tile]:
    """Yield overlapping tiles of side `tile_px`, then of twice that side and so on, and last the whole image."""
    while tile_px < max(size):
        xs, ys = (
            np.linspace(0, max(side - tile_px, 0), ceil(max(side - tile_px, 0) / (tile_px * (1 - OVERLAP))) + 1)
            for side in size
        )
        for y in ys.round().astype(int).tolist():
            yield from (
                (x, y, min(x + tile_px, size[0]), min(y + tile_px, size[1])) for x in xs.round().astype(int).tolist()
            )
        tile_px *= 2
    yield 0, 0, *size


def find_in_tiles(find: Callable[[Tile], Boxes], size: tuple[int, int], tile_px: int) -> Boxes:
    """Merge all tiles' boxes, dropping duplicates and cut-off ones. `find` returns a tile's boxes in its own pixels."""
    parts = []
    for tile in tiles(size, tile_px):
        boxes = find(tile).moved(shift=tile[:2])
        edges = np.array(tile)
        is_cut = edges != (0, 0, *size)
        touching = np.abs(boxes.corners - edges) < EDGE * np.tile(edges[2:] - edges[:2], 2)
        parts.append(boxes[~(touching & is_cut).any(axis=1)])
    return joined(parts).nms(DUPLICATE_IOU, DUPLICATE_INSIDE)
