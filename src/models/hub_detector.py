"""A detector of `transformers` as a kind of model: by its name on the model hub, or in a folder."""

import json
import re
from pathlib import Path
from typing import Any, Self

from ..common.boxes import Decoding
from ..common.species import Species
from ..errors import UserError
from ..schema import Device, Precision
from .kind import Description, StoredModel, Task
from .predictor import Detector
from .run_folder import no_run_in

DETECTOR_NAMES = re.compile(r"ForObjectDetection|detr|d_fine|yolos")  # in a config's architectures or model type


class HubDetector(StoredModel):
    task = "detector"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        """`owner/name` is a name on the model hub, unless `owner` is a folder here: then it is a mistyped path."""
        if path.exists():
            config = _read_config(path)
            is_one = bool(DETECTOR_NAMES.search(f"{config.get('architectures')} {config.get('model_type')}"))
        else:
            is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix())
            is_one = bool(is_name) and path.parts[0] != "output" and not path.parent.exists()
        return cls(path) if is_one else None

    def describe(self) -> Description:
        if not self.path.exists():
            raise no_run_in(self.path)
        config = _read_config(self.path)
        network = str(config.get("model_type"))
        categories = tuple(Species(str(name)) for name in config.get("id2label", {}).values())
        return Description(title=f"{self.path.name}, {network}", kind=self.task, network=network, species=categories)

    def open_detector(self, device: Device, size_px: int | None, precision: Precision) -> Detector:
        from .torch_detector import open_torch_detector

        return open_torch_detector(self.path, self.path.as_posix(), device, size_px, precision, Decoding())

    def not_for(self, task: Task) -> UserError:
        return super().not_for(task) if self.path.exists() else no_run_in(self.path)


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
