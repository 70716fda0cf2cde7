"""Detectors from `transformers`: load one, find boxes with it, and save it."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...common.boxes import Boxes, Decoding, boxes_from_queries, fitted_size
from ...common.hardware import Hardware, choose_hardware
from ...common.logging import log
from ...common.storage import replacing_folder
from ...errors import UserError, first_line, needing, some
from ...media.images import as_array
from ...schema import DetectorConfig, Device, Precision
from .. import run_folder
from ..base import DEFAULT_DETECTOR

with needing("transformers", "vision"):
    import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
PREPROCESSOR = "preprocessor_config.json"
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_DEVIATION = [0.229, 0.224, 0.225]
# In 16 bits a box would snap to a grid of 1/256 of the photo. RT-DETR's anchors take the type of its projections.
BOX_MODULES = re.compile(r"(bbox_predictor|bbox_embed(\.\d+)?|enc_bbox_head|decoder_input_proj\.\d+)$")

USUAL_SIZE = {"height": 640, "width": 640}
DUPLICATE_IOU = 0.45
GPU_BATCH_PIXELS = 8 * 800**2  # the square of the side, times the batch size
MAX_BATCH_SIZE = 16


class DetectorNetwork(nn.Module):
    """Images (n, 3, height, width) from 0 to 255 in; `preparation` is the publisher's description of its input."""

    has_idle_parameters = True  # a batch without boxes trains no box head
    query_counts: tuple[int, int] | None = None  # of a new RT-DETR: in training, and otherwise
    mean: Tensor
    deviation: Tensor

    def __init__(self, detector: Any, preparation: dict[str, Any]) -> None:
        super().__init__()
        self.detector = detector
        self.preparation = preparation
        self.categories = tuple(detector.config.id2label[at] for at in range(detector.config.num_labels))
        scaled = preparation.get("do_normalize", not detector.config.model_type.startswith(("rt_detr", "d_fine")))
        mean = preparation.get("image_mean", IMAGENET_MEAN) if scaled else [0.0] * 3
        deviation = preparation.get("image_std", IMAGENET_DEVIATION) if scaled else [1.0] * 3
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)
        for name, module in detector.named_modules():
            if BOX_MODULES.search(name):
                module.forward = partial(_forward_in_fp32, module)

    @property
    def has_transformer_backbone(self) -> bool:
        return getattr(getattr(self.detector.config, "backbone_config", None), "model_type", "") == "dinov2"

    def train(self, mode: bool = True) -> Self:
        """An RT-DETR's queries are its encoder's best places, so the same weights serve any number of them."""
        if self.query_counts:
            self.detector.config.num_queries = self.query_counts[0 if mode else 1]
        return super().train(mode)

    def forward(self, images: Tensor, labels: list[dict[str, Tensor]] | None = None) -> Any:
        pixels = ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        return self.detector(pixel_values=pixels, labels=labels)

    def queries(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Scores (n, queries, categories) and centred boxes (n, queries, 4)."""
        output = self(images)
        logits = output.logits.float()
        boxes = output.pred_boxes.float()
        if logits.shape[-1] == len(self.categories):
            return logits.sigmoid(), boxes
        scores = logits.softmax(dim=-1)[..., :-1]  # DETR's last class is "nothing", and a query has one category
        return scores * (scores == scores.amax(dim=-1, keepdim=True)), boxes

    def save(self, folder: Path, size_px: int) -> None:
        with replacing_folder(folder) as draft:
            self.eval().detector.to(memory_format=torch.contiguous_format).save_pretrained(draft)
            preparation = self.preparation | {"size": {"height": size_px, "width": size_px}}
            (draft / PREPROCESSOR).write_text(json.dumps(preparation, indent=2), encoding="utf-8")


def _forward_in_fp32(module: nn.Module, features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return type(module).forward(module, features.float())


def load_detector(source: str | Path, way_out: str, **changes: Any) -> DetectorNetwork:
    """By a name on the model hub, or from a folder or run. No code of its publisher's is run."""
    path = Path(source).expanduser()
    if run_folder.kind_of(path):
        run_folder.check_weights(run_folder.open_run_of(DetectorConfig, path))
        path = path / run_folder.WEIGHTS
    if path.exists():
        wanted = {"config.json": ["config.json"], "model.safetensors": ["*.safetensors", "pytorch_model*.bin"]}
        if lacks := [name for name, patterns in wanted.items() if not any(any(path.glob(each)) for each in patterns)]:
            raise UserError(f"{path} is not a folder with a transformers detector: it lacks {some(lacks)}. {way_out}")
    name = str(path) if path.exists() else Path(source).as_posix()
    try:
        detector, loading = transformers.AutoModelForObjectDetection.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, dtype=torch.float32, **changes
        )
    except Exception as error:  # hubs, HTTP clients and architectures each have their own errors
        if path.exists():
            raise UserError(f"{path} cannot be loaded as a detector: {first_line(error)}") from None
        raise UserError(
            f"{name} is no folder, and no detector that could be downloaded ({type(error).__name__}). {way_out}"
        ) from None
    if missing := sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key):
        raise UserError(f"{name} lacks weights for {some(missing, 3)}, so it would detect at random.")
    try:
        preparation = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        log.warning(f"{name} has no {PREPROCESSOR}, so its architecture's usual input is assumed. Copy that file too.")
        preparation = {}
    return DetectorNetwork(detector, preparation)


def decoding_of(config: DetectorConfig) -> Decoding:
    return Decoding(DUPLICATE_IOU, config.flip_tta) if config.matching == "many" else Decoding()


def batch_size_for(hardware: Hardware, size_px: int) -> int:
    return 1 if hardware.device == "cpu" else min(max(GPU_BATCH_PIXELS // size_px**2, 1), MAX_BATCH_SIZE)


class TorchDetector:
    """`size_px` replaces the publisher's: both sides, or the shorter for one that keeps an image's shape."""

    def __init__(
        self, name: str, network: DetectorNetwork, hardware: Hardware, size_px: int | None, decoding: Decoding
    ) -> None:
        self.name = name
        self.categories = network.categories
        self.network = network.to(hardware.device)
        self._hardware = hardware
        self._decoding = decoding
        size = network.preparation.get("size", USUAL_SIZE)
        size = {"shortest_edge": size} if isinstance(size, int) else size
        self.keeps_shape = bool(size.get("shortest_edge"))
        self.size_px = size_px or size.get("shortest_edge") or size.get("height") or USUAL_SIZE["height"]
        self.batch_size = batch_size_for(hardware, self.size_px)

    def find(self, image: Image.Image) -> Boxes:
        return self.find_each([image])[0]

    def find_each(self, images: Sequence[Image.Image]) -> list[Boxes]:
        """Images of one shape go through together. Padding them to a common one would change their boxes."""
        by_size = defaultdict(list)
        for at, image in enumerate(images):
            by_size[fitted_size(image.size, self.size_px, keeps_shape=self.keeps_shape)].append(at)
        found: dict[int, Boxes] = {}
        for size, places in by_size.items():
            pixels = np.stack([as_array(images[at], size, resample=Image.Resampling.BILINEAR) for at in places])
            sizes = [images[at].size for at in places]
            boxes = boxes_from_queries(self._ask, pixels, sizes, self.categories, self._decoding)
            found.update(zip(places, boxes, strict=True))
        return [found[at] for at in range(len(images))]

    @torch.no_grad()
    def _ask(self, images: np.ndarray) -> list[np.ndarray]:
        with self._hardware.exclusive(), self._hardware.autocast():
            answers = self.network.queries(torch.from_numpy(images).to(self._hardware.device))
            return [each.cpu().numpy() for each in answers]


def open_torch_detector(
    source: Path, name: str, device: Device, size_px: int | None, precision: Precision, decoding: Decoding
) -> TorchDetector:
    network = load_detector(source, f"--model takes a run, an export, a folder, or a name such as {DEFAULT_DETECTOR}.")
    architecture = network.detector.config.model_type
    hardware = choose_hardware(device, precision)
    if size_px and architecture.startswith("rt_detr") and size_px % 32:
        raise UserError(f"An RT-DETR needs a --size that is a multiple of 32, not {size_px}.")
    detector = TorchDetector(name, network.eval(), hardware, size_px, decoding)
    log.info(f"{name}: {architecture} on {hardware}, {detector.size_px} pixels")
    return detector
