"""The `evaluate` job for a detector: COCO's measures, then each flag, false boxes and synthetic hardships."""

from collections.abc import Sequence
from math import isnan, nan
from pathlib import Path

import numpy as np

from . import coco, run_folder
from .box_metrics import coco_figures
from .boxes import Boxes, are_birds
from .coco import Photo, PhotoSet
from .corruptions import CORRUPTIONS
from .detectors import Detector, open_detector
from .errors import UserError
from .images import read_photo
from .journal import log, progress
from .run_folder import FIGURES
from .schema import Device
from .storage import check_writable, write_json
from .tables import write_table

FALSE_FROM_SCORE = 0.5  # the default of `detect`
COCO_SHOWN = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "recall")
PART_SHOWN = ("ap", "ap50", "recall")


def evaluate_detector(
    model: Path | str,
    data: Path | str,
    out: Path | str,
    *,
    synthetic: bool = False,
    size_px: int | None = None,
    device: Device = "auto",
) -> dict[str, float]:
    """Measure on the validation sets in `data`, or on the JSON file that it names. NaN marks an undefined figure."""
    out = Path(out)
    check_writable(out / FIGURES)
    detector, labelled = open_detector(model, device, size_px), read_validation(Path(data))
    photos, keys = labelled.photos, list(labelled.categories)
    found, birds = find_all(detector, labelled), [bird_rows(photo, keys) for photo in photos]
    overall = coco_figures(photos, found, keys)
    figures = {name: overall[name] for name in COCO_SHOWN}
    log.info(f"{len(photos):,} photos, {sum(map(len, birds)):,} birds\n  {_line(figures)}")
    if len(keys) > 1:
        figures["ap_all_categories"] = coco_figures(photos, found, keys, birds=False)["ap"]
        log.info(f"  AP over all {len(keys)} categories {figures['ap_all_categories']:.3f}")

    flags = [flag for photo, rows in zip(photos, birds, strict=True) for row in rows for flag in photo.flags[row]]
    parts = {flag: coco_figures(photos, found, keys, flag=flag) for flag in sorted(set(flags))}
    for name in CORRUPTIONS if synthetic else ():
        parts[f"synthetic_{name}"] = coco_figures(photos, find_all(detector, labelled, name), keys)
    for part, own in parts.items():
        figures |= {f"{part}_{name}": own[name] for name in PART_SHOWN}
        title = f"{part} ({flags.count(part)} birds)" if part in flags else part.replace("_", "ally ", 1)
        log.info(f"  {title:<28}{_line({name: own[name] for name in PART_SHOWN})}")
    false = [len(boxes.birds(FALSE_FROM_SCORE)) for boxes, rows in zip(found, birds, strict=True) if not len(rows)]
    figures["false_boxes_per_bird_free_photo"] = float(np.mean(false)) if false else nan
    if false:
        log.info(
            f"  {np.mean(false):.2f} false boxes over {FALSE_FROM_SCORE} per bird-free photo ({len(false)} photos)"
        )

    about = {"model": detector.name, "size_px": detector.size_px, "data": labelled.sources, "photos": len(photos)}
    write_json(out / FIGURES, {name: None if isnan(value) else value for name, value in figures.items()} | about)
    write_table(out / run_folder.SKIPPED, ("file", "status", "message"), labelled.problems)
    log.info(f"Wrote {FIGURES} to {out}")
    return figures


def read_validation(data: Path) -> PhotoSet:
    if not (files := coco.find_sets(data, "test")):
        raise UserError(f"There is no val.json, test.json or the like in {data.absolute()}. Give --data the COCO file.")
    labelled = coco.read_sets(files)
    if any("model-labelled" in source for source in labelled.sources):
        log.warning("these boxes are model-labelled, so the figures show agreement with that model, and not accuracy")
    return labelled


def bird_rows(photo: Photo, keys: Sequence[str]) -> np.ndarray:
    return np.flatnonzero(np.isin(photo.categories, np.array(keys)[are_birds(keys)]))


def find_all(detector: Detector, labelled: PhotoSet, corruption: str | None = None) -> list[Boxes]:
    """A corruption is the same for every detector, as it is seeded by the photo's position."""
    found = []
    for number, photo in enumerate(progress(labelled.photos, what="Detecting", unit="photo")):
        picture = read_photo(photo.path, 2 * detector.size_px)
        scale = np.divide(photo.size, picture.size)
        if corruption:
            rows = bird_rows(photo, list(labelled.categories))
            birds = photo.corners[rows[~photo.crowd[rows]]] / np.tile(scale, 2)
            picture = CORRUPTIONS[corruption](picture, birds, np.random.default_rng(number))
        found.append(detector.find(picture).moved(scale=scale.tolist()))
    return found


def _line(figures: dict[str, float]) -> str:
    titles = {name: name.replace("ap", "AP", 1).replace("_", " ") for name in figures}
    return "  ".join(
        f"{titles[name]} {'undefined' if isnan(value) else f'{value:.3f}'}" for name, value in figures.items()
    )
