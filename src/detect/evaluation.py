"""The `evaluate` job for a detector: COCO metrics (overall, per flag, with synthetic corruptions) and false boxes."""

from collections.abc import Callable, Sequence
from itertools import islice
from math import isnan, nan
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ..common.boxes import Boxes, are_birds, as_coco, category_key
from ..common.logging import log, progress
from ..common.storage import check_writable, write_json
from ..errors import UserError, needing, plural
from ..formats import coco
from ..formats.coco import Photo, PhotoSet
from ..formats.tables import write_table
from ..media.images import read_photo
from ..models import run_folder
from ..models.base import Detector
from ..models.registry import open_detector
from ..models.run_folder import METRICS, METRICS_FORMAT
from ..schema import Device, Precision

FALSE_BOX_SCORE = 0.5  # the default of `detect`
OVERALL_METRICS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "recall")
SUBSET_METRICS = ("ap", "ap50", "recall")
STATS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "recall_1", "recall_10", "recall")
IGNORED_AREA = -1.0  # outside every range of sizes, so that finding such a bird neither helps nor harms

DEFOCUS = 0.025  # of a bird's size
COVERED_SHARE = 0.35  # of its box
MAX_LEAVES = 200
MASK_PX = 64


def evaluate_detector(
    model: Path | str,
    data: Path | str,
    out: Path | str,
    *,
    synthetic: bool = False,
    size_px: int | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> dict[str, float]:
    """Score a detector on the COCO file `data`, or the held-out sets in that folder. An undefined metric is NaN."""
    out = Path(out)
    check_writable(out / METRICS)
    detector = open_detector(model, device, size_px, precision)
    labelled = read_validation(Path(data))
    photos = labelled.photos
    keys = list(labelled.categories)
    preds = detect_all(detector, labelled)
    birds = [bird_rows(photo, keys) for photo in photos]
    overall = coco_metrics(photos, preds, keys)
    results = {name: overall[name] for name in OVERALL_METRICS}
    log.info(f"{plural(len(photos), 'photo')}, {plural(sum(map(len, birds)), 'bird')}\n  {_format_metrics(results)}")
    if len(keys) > 1:
        results["ap_all_categories"] = coco_metrics(photos, preds, keys, birds=False)["ap"]
        log.info(f"  AP over all {len(keys)} categories {results['ap_all_categories']:.3f}")

    flags = [flag for photo, rows in zip(photos, birds, strict=True) for row in rows for flag in photo.flags[row]]
    parts = {flag: coco_metrics(photos, preds, keys, flag=flag) for flag in sorted(set(flags))}
    for name in CORRUPTIONS if synthetic else ():
        parts[f"synthetic_{name}"] = coco_metrics(photos, detect_all(detector, labelled, name), keys)
    for part, metrics in parts.items():
        results |= {f"{part}_{name}": metrics[name] for name in SUBSET_METRICS}
        title = (
            f"{part} ({plural(flags.count(part), 'bird')})"
            if part in flags
            else part.replace("synthetic_", "synthetically ")
        )
        log.info(f"  {title:<28}{_format_metrics({name: metrics[name] for name in SUBSET_METRICS})}")
    false_boxes = [len(boxes.birds(FALSE_BOX_SCORE)) for boxes, rows in zip(preds, birds, strict=True) if not len(rows)]
    results["false_boxes_per_bird_free_photo"] = float(np.mean(false_boxes)) if false_boxes else nan
    if false_boxes:
        bird_free = plural(len(false_boxes), "photo")
        log.info(f"  {np.mean(false_boxes):.2f} false boxes over {FALSE_BOX_SCORE} per bird-free photo ({bird_free})")

    about = {"model": detector.name, "size_px": detector.size_px, "data": labelled.sources, "photos": len(photos)}
    write_json(
        out / METRICS,
        METRICS_FORMAT,
        {name: None if isnan(value) else value for name, value in results.items()} | about,
    )
    write_table(out / run_folder.SKIPPED, ("file", "status", "message"), labelled.problems)
    log.info(f"Wrote {METRICS} to {out}")
    return results


def read_validation(data: Path) -> PhotoSet:
    """Read the test or validation sets in `data`, and warn if their boxes are model-labelled."""
    if not (files := coco.find_sets(data, "test")):
        raise UserError(f"There is no val.json, test.json or the like in {data.absolute()}. Give --data the COCO file.")
    labelled = coco.read_sets(files)
    if any("model-labelled" in source for source in labelled.sources):
        log.warning("these boxes are model-labelled, so the results show agreement with that model, and not accuracy")
    return labelled


def bird_rows(photo: Photo, keys: Sequence[str]) -> np.ndarray:
    """Return the indices of a photo's boxes whose category, among `keys`, counts as a bird."""
    return np.flatnonzero(np.isin(photo.categories, np.array(keys)[are_birds(keys)]))


def detect_all(
    detector: Detector, labelled: PhotoSet, corruption: str | None = None, *, quietly: bool = False
) -> list[Boxes]:
    """Run the detector on every photo. A `corruption` is seeded by the photo's index, so all detectors get the same."""

    def read(number: int, photo: Photo) -> Image.Image:
        image = read_photo(photo.path, 2 * detector.size_px)
        if not corruption:
            return image
        rows = bird_rows(photo, list(labelled.categories))
        birds = photo.corners[rows[~photo.crowd[rows]]] / np.tile(np.divide(photo.size, image.size), 2)
        return CORRUPTIONS[corruption](image, birds, np.random.default_rng(number))

    detections = []
    photos = enumerate(labelled.photos if quietly else progress(labelled.photos, what="Detecting", unit="photo"))
    while batch := [(photo, read(number, photo)) for number, photo in islice(photos, detector.batch_size)]:
        for (photo, image), boxes in zip(batch, detector.find_in_batch([image for _, image in batch]), strict=True):
            detections.append(boxes.moved(scale=np.divide(photo.size, image.size).tolist()))
    return detections


def _format_metrics(results: dict[str, float]) -> str:
    titles = {name: name.replace("ap", "AP", 1).replace("_", " ") for name in results}
    return "  ".join(
        f"{titles[name]} {'undefined' if isnan(value) else f'{value:.3f}'}" for name, value in results.items()
    )


def coco_metrics(
    photos: Sequence[Photo], preds: Sequence[Boxes], keys: Sequence[str], *, flag: str | None = None, birds: bool = True
) -> dict[str, float]:
    """Return COCO's AP and recall metrics, with NaN where one is undefined.

    The bird categories among `keys` count as one class. If `birds` is false, each category is its own class.
    If a `flag` is given, birds without it are ignored, but false boxes on every photo still count.
    """
    with needing("faster-coco-eval", "vision"):
        from faster_coco_eval import COCO, COCOeval_faster

    chosen = np.array(keys)[are_birds(keys)].tolist() if birds else keys
    ids = {key: 1 if birds else number for number, key in enumerate(chosen, 1)}
    truth = list[dict[str, object]]()
    results = []
    for image, (photo, boxes) in enumerate(zip(photos, preds, strict=True), 1):
        for row, key in enumerate(photo.categories):
            if key in ids:
                area = photo.areas[row] if flag is None or flag in photo.flags[row] else IGNORED_AREA
                box = {"image_id": image, "category_id": ids[key], "bbox": as_coco(photo.corners[row]).tolist()}
                truth.append(box | {"id": len(truth) + 1, "area": float(area), "iscrowd": int(photo.crowd[row])})
        boxes = boxes.birds() if birds else boxes
        for corners, score, label in zip(
            as_coco(boxes.corners).tolist(), boxes.scores.tolist(), boxes.labels, strict=True
        ):
            if category := 1 if birds else ids.get(category_key(boxes.categories[label])):
                results.append({"image_id": image, "category_id": category, "bbox": corners, "score": score})
    if not truth or not results:
        return dict.fromkeys(STATS, 0.0 if truth else nan)
    images = [{"id": image, "width": photo.size[0], "height": photo.size[1]} for image, photo in enumerate(photos, 1)]
    categories = [{"id": number, "name": str(number)} for number in sorted(set(ids.values()))]
    labelled = COCO({"images": images, "annotations": truth, "categories": categories})
    evaluation = COCOeval_faster(labelled, labelled.loadRes(results), "bbox", print_function=lambda *_: None)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {name: float(value) if value >= 0 else nan for name, value in zip(STATS, evaluation.stats, strict=False)}


# --- Synthetic occlusion and blur for validation. They share no shape, kernel or colour with the augmentations


def out_of_focus(image: Image.Image, corners: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Return a copy of the image with a Gaussian blur over each box, which fades out around it."""
    image = image.copy()
    for box in corners:
        radius = max(DEFOCUS * np.sqrt((box[2:] - box[:2]).prod()) * rng.uniform(0.7, 1.3), 0.8)
        left, top, right, bottom = (
            (box + 6 * radius * np.array([-1, -1, 1, 1])).clip(0, image.size * 2).astype(int).tolist()
        )
        part = image.crop((left, top, right, bottom))
        mask = Image.new("L", part.size)
        ImageDraw.Draw(mask).rectangle((box + 3 * radius * np.array([-1, -1, 1, 1]) - [left, top] * 2).tolist(), 255)
        soft = ImageFilter.GaussianBlur(float(radius))
        image.paste(part.filter(soft), (left, top), mask.filter(soft))
    return image


def behind_leaves(image: Image.Image, corners: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Return a copy of the image with green leaves drawn over each box until about a third of it is hidden."""
    image = image.copy()
    along = np.linspace(-1, 1, 9)
    outline = np.r_[np.c_[along, (1 - along**2) / 2], np.c_[-along, (along**2 - 1) / 2]]
    for box in corners:
        sides = box[2:] - box[:2]
        hidden = Image.new("1", (MASK_PX, MASK_PX))
        for _ in range(MAX_LEAVES):
            if np.asarray(hidden).mean() >= COVERED_SHARE:
                break
            angle = rng.uniform(0, np.pi)
            length = np.sqrt(sides.prod()) * rng.uniform(0.1, 0.2)
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            leaf = rng.uniform(box[:2], box[2:]) + length * outline @ turn
            green = (np.array([rng.uniform(0.4, 0.8), 1, rng.uniform(0.2, 0.4)]) * rng.uniform(70, 180)).astype(int)
            ImageDraw.Draw(image).polygon(leaf.ravel().tolist(), tuple(green.tolist()), tuple((green // 2).tolist()))
            ImageDraw.Draw(hidden).polygon(((leaf - box[:2]) / sides * MASK_PX).ravel().tolist(), 1)
    return image


CORRUPTIONS: dict[str, Callable[[Image.Image, np.ndarray, np.random.Generator], Image.Image]] = {
    "blurred": out_of_focus,
    "covered": behind_leaves,
}
