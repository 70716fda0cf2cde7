"""The `detect` job: boxes around the birds in photos and videos."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ..common.boxes import BIRD, Boxes, as_coco
from ..common.file_search import RESULT_MARK, name_files, printable
from ..common.logging import log, progress
from ..common.storage import Format, check_folder_free, replacing_folder, write_json, write_text
from ..errors import UserError, plural, some
from ..formats import coco
from ..formats.tables import read_results, read_table, write_table
from ..identify.identifier import NONE_OF_THESE, YES_NO, Identifier, open_identifier, sort_models
from ..media.crops import squared
from ..media.drawing import LONGEST_PX, with_boxes
from ..media.images import PHOTO_SUFFIXES, UnreadableImage, read_photo, upright_size
from ..media.video import VIDEO_SUFFIXES, Frames, evenly, is_video
from ..models.predictor import DEFAULT_DETECTOR, Detector
from ..models.registry import open_detector
from ..schema import Device
from .tiles import find_in_tiles

if TYPE_CHECKING:
    from pandas import DataFrame

MANIFEST = "detect.json"
BOXES = "boxes.csv"
FILES = "files.csv"
RESULTS = "coco_results.json"
DRAWN = "drawn"
CROPS = "crops"
COLUMNS = (
    "file",
    "x",
    "y",
    "width",
    "height",
    "score",
    "category",
    "time_s",
    "species_code",
    "species_score",
    "common_name",
    "none_of_these",
)
DETECT_FORMAT = Format("detect")


@dataclass(frozen=True, kw_only=True)
class DetectOptions:
    """How `detect_birds` searches, and what it saves.

    Args:
        min_score: the least score of a box.
        tile_px: the side of the smallest tiles, to also search a large photo in parts.
        every_s: the seconds between the frames of a video that are searched.
        crops: whether each bird is saved as an image.
        draw: whether the images with birds are saved, with their boxes.
        size_px: the pixels that the detector sees; by default its own.
        ids: a COCO file whose image ids the results use.
    """

    min_score: float = 0.5
    tile_px: int | None = None
    every_s: float = 1.0
    crops: bool = False
    draw: bool = True
    size_px: int | None = None
    ids: Path | None = None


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


def detect_birds(
    sources: Sequence[Path | str],
    models: Sequence[Path | str],
    out: Path | str,
    options: DetectOptions | None = None,
    *,
    device: Device = "auto",
    overwrite: bool = False,
) -> DetectResult:
    """Find boxes around the birds in photos and videos.

    Args:
        sources: files, or folders of them.
        models: a detector and, to name each box's species, an image model.
        out: a new folder for the results.
        options: a `DetectOptions`.
        device: where the networks run.
        overwrite: whether earlier results in `out` may be replaced.

    Returns:
        The `folder`, with `boxes` and `files` as DataFrames, which are read when they are asked for.

    Example:
        from fieldmark.detect import DetectOptions, detect_birds

        found = detect_birds(["feeder"], ["output/rtdetr_laptop"], "found", DetectOptions(min_score=0.3))
        print(found.boxes["score"].mean())
    """
    out = Path(out)
    options = options or DetectOptions()
    check_folder_free(out, MANIFEST, overwrite=overwrite)
    root, files = name_files(sources, PHOTO_SUFFIXES + VIDEO_SUFFIXES, "photos or videos")
    if any(path.resolve().is_relative_to(out.resolve()) for path in (*files.values(), *map(Path, models))):
        raise UserError(f"Writing {out} would replace what is to be read. Choose another --out.")
    by_kind = sort_models(models)
    if "audio" in by_kind or "detector" not in by_kind:
        other = by_kind.get("audio") or some(models)
        raise UserError(
            f"{other} is no detector. --model takes a detector's run or export, or a name such as {DEFAULT_DETECTOR}."
        )
    ids = _image_ids([name for name, path in files.items() if not is_video(path)], options.ids)
    detector = open_detector(by_kind["detector"], device, options.size_px)
    namer = open_identifier([by_kind["audiovisual"]], device=device) if "audiovisual" in by_kind else None
    with replacing_folder(out, _unlisted_files(out), manifest=MANIFEST) as draft:
        (draft / RESULT_MARK).touch()
        search = _Search(detector, namer, options, draft, ids)
        rows = (
            row
            for name, path in progress(files.items(), what="Detecting", unit="file")
            for row in search.rows(name, path)
        )
        write_table(draft / BOXES, COLUMNS, rows)
        write_table(draft / FILES, ("file", "status", "boxes", "message"), search.files)
        write_text(draft / RESULTS, json.dumps(search.results))
        write_text(draft / coco.MODEL_LABELLED, json.dumps(search.as_data_set(root)))
        write_json(
            draft / MANIFEST, DETECT_FORMAT, {"detector": detector.name, **vars(options), "size_px": detector.size_px}
        )
    counts = [count for _, status, count, _ in search.files if status != "skipped"]
    log.info(
        f"{plural(sum(counts), 'bird')} in {np.count_nonzero(counts):,} of {plural(len(counts), 'file')}, "
        f"{len(files) - len(counts):,} skipped. Wrote {out}"
    )
    if counts and not any(counts):
        log.info(f"The highest score was {search.highest:.2f}. Try a lower --min-score, or --tile.")
    return DetectResult(out)


def _unlisted_files(out: Path) -> Iterator[str]:
    """Ours in a folder that has no list of its files: the tables, and the images that its boxes gave."""
    yield from (RESULT_MARK, MANIFEST, BOXES, FILES, RESULTS, coco.MODEL_LABELLED)
    boxes = Counter[str]()
    with suppress(OSError, UserError, ValueError):
        table = read_table(out / BOXES, "file")
        for name, time_s in zip(table.optional("file"), table.optional("time_s"), strict=True):
            stem = _stem(name, float(time_s) if time_s else None)
            boxes[stem] += 1
            yield from (f"{DRAWN}/{stem}.jpg", f"{CROPS}/{stem}_{boxes[stem]}.jpg")


def _stem(name: str, at_s: float | None) -> str:
    return name if at_s is None else f"{name}_{at_s:09.2f}s"


def _image_ids(names: Sequence[str], listing: Path | None) -> dict[str, int | str]:
    """Those of a COCO file, or else numbers in the order of the names."""
    if listing is None:
        return {name: number for number, name in enumerate(names, 1)}
    known = coco.image_ids(listing)
    known = {name.rpartition("/")[2]: number for name, number in known.items()} | known
    found = {name: known.get(name, known.get(name.rpartition("/")[2])) for name in names}
    if unknown := [name for name, number in found.items() if number is None]:
        raise UserError(f"{listing} has no id for {some(unknown, 4)}.")
    return {name: number for name, number in found.items() if number is not None}


@dataclass
class _Search:
    detector: Detector
    namer: Identifier | None
    options: DetectOptions
    folder: Path
    ids: dict[str, int | str]
    files: list[tuple[str, str, int, str]] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    highest: float = 0.0

    def rows(self, name: str, path: Path) -> Iterator[Sequence[object]]:
        options = self.options
        count = 0
        try:
            images: Iterable[tuple[float | None, Image.Image]]
            if is_video(path):
                images = Frames(path, lambda seconds: evenly(max(round(seconds / options.every_s), 1), seconds))
                size = None
            else:
                in_full = options.tile_px or options.crops or self.namer
                min_px = max(self.detector.size_px, LONGEST_PX // 2 if options.draw else 0)
                images = [(None, read_photo(path, None if in_full else min_px))]
                size = upright_size(path)
                self.images.append({"id": self.ids[name], "file_name": name, "width": size[0], "height": size[1]})
            for at_s, image in images:
                for row in self._in_image(name, at_s, image, size or image.size):
                    count += 1
                    yield row
            problem = getattr(images, "problem", "")
            status = "partial" if problem else "ok"
        except UnreadableImage as error:
            status = "skipped"
            problem = str(error)
        if problem:
            log.warning(f"{status}: {name}: {problem}")
        self.files.append((name, status, count, problem))

    def as_data_set(self, root: Path) -> dict[str, Any]:
        return {
            "info": {"model_labelled_by": self.detector.name, "photo_folder": printable(root)},
            "images": self.images,
            "annotations": [
                each | {"id": number, "iscrowd": 0, "area": each["bbox"][2] * each["bbox"][3]}
                for number, each in enumerate(self.results, 1)
            ],
            "categories": [{"id": coco.BIRD_ID, "name": BIRD}],
        }

    def _in_image(
        self, name: str, at_s: float | None, image: Image.Image, size: tuple[int, int]
    ) -> Iterator[Sequence[object]]:
        """`size` is the file's own, where `image` may have been read smaller."""
        boxes = self._find(image)
        stem = _stem(name, at_s)
        in_file = as_coco(boxes.moved(scale=np.divide(size, image.size).tolist()).corners).round(1).tolist()
        captions = []
        for number, (corners, box, score) in enumerate(
            zip(boxes.corners, in_file, boxes.scores.round(4).tolist(), strict=True)
        ):
            category = boxes.categories[boxes.labels[number]]
            crop = squared(corners, image.size)
            species: Sequence[object] = ("", "", "", "")
            caption = f"{category} {score:.2f}"
            if self.options.crops:
                self._save(image.crop(crop), f"{CROPS}/{stem}_{number + 1}.jpg")
            if self.namer and self.namer.image_model:
                (named,) = self.namer.image_model.predict([image.crop(crop)], [True])
                chances = self.namer.fusion.image_scores(named.logits[None])
                best = self.namer.image_model.species[int(chances.argmax())]
                chance = float(chances.max())
                species = (
                    ("", "", "", "yes")
                    if named.unknown
                    else (best.code, chance, best.common_name, YES_NO[named.unknown])
                )
                caption = NONE_OF_THESE if named.unknown else f"{best.common_name or best.code} {chance:.2f}"
            if at_s is None:
                self.results.append(
                    {"image_id": self.ids[name], "category_id": coco.BIRD_ID, "bbox": box, "score": score}
                )
            captions.append(caption)
            yield name, *box, score, category, "" if at_s is None else round(at_s, 2), *species
        if self.options.draw and len(boxes):
            self._save(with_boxes(image, boxes.corners, captions), f"{DRAWN}/{stem}.jpg")

    def _find(self, image: Image.Image) -> Boxes:
        def in_part(part: Image.Image) -> Boxes:
            boxes = self.detector.find(part).birds()
            self.highest = max(self.highest, boxes.scores.max(initial=0))
            return boxes[boxes.scores >= self.options.min_score]

        if self.options.tile_px:
            return find_in_tiles(lambda tile: in_part(image.crop(tile)), image.size, self.options.tile_px)
        return in_part(image)

    def _save(self, image: Image.Image, name: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(self.folder / name, quality=90)
