"""An exported detector beside DETR in eager torch, and the memory of `detect` on many large photos.

python benchmarks/detect_speed.py --model EXPORT --data DIR [--peer NAME] [--peer-size PX] [--photos 1000]

Both use one thread on the validation photos, with reading and resizing included.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from measure import fieldmark

from fieldmark.detect.evaluation import coco_metrics, detect_all, read_validation
from fieldmark.media.images import read_photo
from fieldmark.models.base import DEFAULT_DETECTOR
from fieldmark.models.export_folder import open_export
from fieldmark.models.exports import ExportDetector
from fieldmark.models.registry import open_detector

LARGE = (4608, 3456)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer", default=DEFAULT_DETECTOR)
    parser.add_argument("--peer-size", type=int)
    parser.add_argument("--photos", type=int, default=1000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    labelled, rates = read_validation(options.data), []
    for detector in (
        ExportDetector(open_export(options.model), 1),
        open_detector(options.peer, "cpu", options.peer_size),
    ):
        began = time.process_time()
        found = detect_all(detector, labelled)
        rates.append(len(found) / (time.process_time() - began))
        figures = coco_metrics(labelled.photos, found, list(labelled.categories))
        print(
            f"{detector.name}, {detector.size_px} pixels: {rates[-1]:.2f} photos per CPU second, "
            f"AP {figures['ap']:.3f}, AP50 {figures['ap50']:.3f}"
        )
    print(f"ratio {rates[0] / rates[1]:.1f} (target 6)")

    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "photos")).mkdir()
        with_birds = [photo for photo in labelled.photos if len(photo.corners)][:10]
        for number in range(options.photos):
            if number < len(with_birds):
                read_photo(with_birds[number].path).resize(LARGE).save(folder / f"{number}.jpg")
            else:
                (folder / f"{number}.jpg").hardlink_to(folder / f"{number % len(with_birds)}.jpg")
        cost = fieldmark("detect", folder, "--model", options.model, "--out", Path(scratch, "out"))
    print(f"detect on {options.photos:,} photos enlarged to {LARGE}: {cost.peak_mb:.0f} MB (target 2,000)")


if __name__ == "__main__":
    main()
