"""Load, run and save object detectors from `transformers`."""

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
# These modules run in float32, because in 16 bits a box would snap to a grid of 1/256 of the photo.
# RT-DETR's input projections are included because its anchors take their dtype.
BOX_MODULES = re.compile(r"(bbox_predictor|bbox_embed(\.\d+)?|enc_bbox_head|decoder_input_proj\.\d+)$")

USUAL_SIZE = {"height": 640, "width": 640}
DUPLICATE_IOU = 0.45
GPU_BATCH_PIXELS = 8 * 800**2  # pixels per batch: the batch size times the side squared
MAX_BATCH_SIZE = 16


class DetectorNetwork(nn.Module):
    """A detector for images (n, 3, height, width) from 0 to 255. `preparation` is its preprocessor config."""

    has_idle_parameters = True  # the box head gets no gradient from a batch without boxes
    query_counts: tuple[int, int] | None = None  # for a new RT-DETR: queries in training and at inference
    mean: Tensor
    deviation: Tensor

    def __init__(self, detector: Any, preparation: dict[str, Any]) -> None:
        super().__init__()
        self.detector = detector
        self.preparation = preparation
        self.categories = tuple(detector.config.id2label[index] for index in range(detector.config.num_labels))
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
        """Set the mode and its query count. RT-DETR's queries are top-k encoder positions, so any count works."""
        if self.query_counts:
            self.detector.config.num_queries = self.query_counts[0 if mode else 1]
        return super().train(mode)

    def forward(self, images: Tensor, labels: list[dict[str, Tensor]] | None = None) -> Any:
        pixels = ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        return self.detector(pixel_values=pixels, labels=labels)

    def queries(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's scores (n, queries, categories) and its box as centre and size (n, queries, 4)."""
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
    """Load a detector from the model hub, a folder or a run. Remote code is never run.

    `way_out` is advice to add to error messages, and `changes` override the model's config.
    """
    path = Path(source).expanduser()
    if run_folder.kind_of(path):
        run_folder.check_weights(run_folder.open_run_of(DetectorConfig, path))
        path = path / run_folder.WEIGHTS
    if path.exists():
        wanted = {"config.json": ["config.json"], "model.safetensors": ["*.safetensors", "pytorch_model*.bin"]}
        if lacks := [name for name, patterns in wanted.items() if not any(any(path.glob(glob)) for glob in patterns)]:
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
            f"{name} is not a folder, and could not be downloaded as a detector ({type(error).__name__}). {way_out}"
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
    """Return the duplicate suppression and flip TTA settings for a detector trained with `config`."""
    return Decoding(DUPLICATE_IOU, config.flip_tta) if config.matching == "many" else Decoding()


def batch_size_for(hardware: Hardware, size_px: int) -> int:
    return 1 if hardware.device == "cpu" else min(max(GPU_BATCH_PIXELS // size_px**2, 1), MAX_BATCH_SIZE)


class TorchDetector:
    """A detector run in torch. `size_px` overrides its input size: both sides, or the shorter if it keeps the shape."""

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
        """Detect the objects in one image and return their boxes."""
        return self.find_in_batch([image])[0]

    def find_in_batch(self, images: Sequence[Image.Image]) -> list[Boxes]:
        """Return each image's boxes. Only images of one shape share a batch, since padding would change their boxes."""
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            by_size[fitted_size(image.size, self.size_px, keeps_shape=self.keeps_shape)].append(index)
        results: dict[int, Boxes] = {}
        for size, indices in by_size.items():
            pixels = np.stack([as_array(images[index], size, resample=Image.Resampling.BILINEAR) for index in indices])
            sizes = [images[index].size for index in indices]
            boxes = boxes_from_queries(self._run_network, pixels, sizes, self.categories, self._decoding)
            results.update(zip(indices, boxes, strict=True))
        return [results[index] for index in range(len(images))]

    @torch.no_grad()
    def _run_network(self, images: np.ndarray) -> list[np.ndarray]:
        with self._hardware.exclusive(), self._hardware.autocast():
            outputs = self.network.queries(torch.from_numpy(images).to(self._hardware.device))
            return [output.cpu().numpy() for output in outputs]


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
