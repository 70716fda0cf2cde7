"""The image model of an export, in ONNX Runtime."""

import numpy as np

from ..common.logging import log
from ..errors import UserError
from .export_folder import Export
from .image_model import ImageModel
from .onnx_session import UnusableNetwork, start_session

CLASSIFIED = ("logits", "features")
ATTENDED = ("attention", "patches")  # only of a network that zooms


class ExportImageModel(ImageModel):
    def __init__(self, export: Export) -> None:
        assert export.image
        super().__init__(export.folder, export.species, export.image)
        try:
            self._session = start_session(export.network_files[0], 0)  # by its path, which loads twice as fast
        except UnusableNetwork as error:
            raise UserError(f"{export.network_files[0]} cannot be opened ({error}). Export the run again.") from None
        log.info(f"{export.name}: {export.number_type} ONNX on the CPU")

    def _attend(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(ATTENDED, pixels)

    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(CLASSIFIED, pixels)

    def _run(self, outputs: tuple[str, str], pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tuple(self._session.run(outputs, {"pictures": pixels.astype(np.float32)}))
