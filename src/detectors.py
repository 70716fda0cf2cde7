"""Open the detector that `--model` names: a run, an export, or one of `transformers` by name or folder."""

import re
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from . import birdnet, run_folder
from .boxes import Boxes, from_queries
from .errors import UserError
from .export_folder import Export, is_export, open_export
from .images import as_array
from .journal import log
from .predictors import warn_if_not_cpu
from .schema import DetectorConfig, Device

FIRST_DAY = "facebook/detr-resnet-50"


class Detector(Protocol):
    name: str
    categories: tuple[str, ...]
    size_px: int

    def find(self, picture: Image.Image) -> Boxes: ...


class ExportDetector:
    def __init__(self, export: Export, threads: int = 0) -> None:
        from .onnx_session import open_session

        self.name, self.size_px, self._most_iou = export.name, export.picture_px, export.duplicate_iou
        self.categories = tuple(each.code for each in export.species)
        self._session = open_session(export.network_files[0], threads)

    def find(self, picture: Image.Image) -> Boxes:
        pixels = as_array(picture, (self.size_px, self.size_px), resample=Image.Resampling.BILINEAR)
        return from_queries(self._ask, pixels, picture.size, self.categories, self._most_iou)

    def _ask(self, pictures: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {"pictures": pictures.astype(np.float32)})


def is_detector(model: Path) -> bool:
    """`owner/name` is a name on the model hub, unless `owner` is a folder here: then it is a mistyped path."""
    if model.exists():
        return run_folder.kind_of(model) == "detector" or (model / "config.json").is_file()
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model.as_posix()) and model.parts[0] != "output"
    return bool(named) and not model.parent.exists() and not birdnet.find_model(model)


def open_detector(model: Path | str, device: Device = "auto", size_px: int | None = None) -> Detector:
    path = Path(model).expanduser()
    if is_export(path) and (export := open_export(path)).kind == "detector":
        if size_px not in (None, export.picture_px):
            raise UserError(f"{path} takes {export.picture_px} pixels and no other size. Leave --size out.")
        warn_if_not_cpu(path, device)
        log.info(f"{export.name}: {'int8' if export.int8 else 'float32'} ONNX on the CPU, {export.picture_px} pixels")
        return ExportDetector(export)
    published = is_detector(path) and not run_folder.kind_of(path)
    run = None if published else run_folder.open_run_of(DetectorConfig, path)

    from .detector_network import load_detector
    from .hardware import choose
    from .torch_detector import TorchDetector, duplicate_iou

    network = load_detector(path, f"--model takes a run, an export, a folder, or a name such as {FIRST_DAY}.").eval()
    hardware = choose(device)
    name, most_iou = (run.name, duplicate_iou(run.config)) if run else (path.as_posix(), None)
    if size_px and network.detector.config.model_type.startswith("rt_detr") and size_px % 32:
        raise UserError(f"An RT-DETR needs a --size that is a multiple of 32, not {size_px}.")
    detector = TorchDetector(name, network, hardware, size_px, most_iou)
    log.info(f"{name}: {network.detector.config.model_type} on {hardware}, {detector.size_px} pixels")
    return detector
