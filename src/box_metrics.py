"""COCO's measures of found boxes against labelled photos, through faster-coco-eval."""

from collections.abc import Sequence
from math import nan

import numpy as np

from .boxes import Boxes, are_birds, as_coco, category_key
from .coco import Photo
from .errors import needing

NAMES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "recall_1", "recall_10", "recall")
IGNORED_AREA = -1.0  # outside every range of sizes, so that finding such a bird neither helps nor harms


def coco_figures(
    photos: Sequence[Photo], found: Sequence[Boxes], keys: Sequence[str], *, flag: str | None = None, birds: bool = True
) -> dict[str, float]:
    """Of the birds among the categories `keys`, as one class, or else of each category. NaN where undefined.

    With a `flag`, birds without it are ignored, and false boxes on every photo still count.
    """
    with needing("faster-coco-eval", "vision"):
        from faster_coco_eval import COCO, COCOeval_faster

    chosen = np.array(keys)[are_birds(keys)].tolist() if birds else keys
    ids = {key: 1 if birds else at for at, key in enumerate(chosen, 1)}
    truth, results = list[dict[str, object]](), []
    for image, (photo, boxes) in enumerate(zip(photos, found, strict=True), 1):
        for at, key in enumerate(photo.categories):
            if key in ids:
                area = photo.areas[at] if flag is None or flag in photo.flags[at] else IGNORED_AREA
                box = {"image_id": image, "category_id": ids[key], "bbox": as_coco(photo.corners[at]).tolist()}
                truth.append(box | {"id": len(truth) + 1, "area": float(area), "iscrowd": int(photo.crowd[at])})
        boxes = boxes.birds() if birds else boxes
        for corners, score, label in zip(
            as_coco(boxes.corners).tolist(), boxes.scores.tolist(), boxes.labels, strict=True
        ):
            if category := 1 if birds else ids.get(category_key(boxes.categories[label])):
                results.append({"image_id": image, "category_id": category, "bbox": corners, "score": score})
    if not truth or not results:
        return dict.fromkeys(NAMES, 0.0 if truth else nan)
    images = [{"id": image, "width": photo.size[0], "height": photo.size[1]} for image, photo in enumerate(photos, 1)]
    categories = [{"id": number, "name": str(number)} for number in sorted(set(ids.values()))]
    labelled = COCO({"images": images, "annotations": truth, "categories": categories})
    evaluation = COCOeval_faster(labelled, labelled.loadRes(results), "bbox", print_function=lambda *_: None)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {name: float(value) if value >= 0 else nan for name, value in zip(NAMES, evaluation.stats, strict=False)}
