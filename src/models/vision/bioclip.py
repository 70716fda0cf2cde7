"""BioCLIP 2, or any model in open_clip's layout, which names species from their names alone, with no training."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ...common.species import Species
from ...errors import UserError, first_line
from ...schema import Device
from ..base import Description, StoredModel

if TYPE_CHECKING:
    from .image_model import ImageModel

NAME = "bioclip-2"
HUB_NAME = "imageomics/bioclip-2"
CONFIG = "open_clip_config.json"
WEIGHTS = "open_clip_model.safetensors"


class ClipModel(StoredModel):
    """BioCLIP 2 by its name, or a folder with a CLIP's config and weights."""

    task = "audiovisual"
    _candidates: Callable[[], Sequence[Species]] = tuple

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        is_named = path.as_posix().casefold() in (NAME, HUB_NAME) and not path.exists()
        return cls(path) if is_named or (path / CONFIG).is_file() else None

    def describe(self) -> Description:
        facts = {"names": "those of --species, or the birds in range at --lat and --lon"}
        return Description(title=self.path.name, kind=self.task, network="CLIP", species=(), facts=facts)

    def among(self, candidates: Callable[[], Sequence[Species]]) -> Self:
        self._candidates = candidates
        return self

    def open_image_model(self, device: Device) -> "ImageModel":
        species = tuple(self._candidates())
        if len(species) < 2:
            raise UserError(f"{self.path.name} needs at least two species to choose among.")
        from .image_predictor import ClipPredictor

        return ClipPredictor(self._folder(), species, device)

    def _folder(self) -> Path:
        """Return the model's folder, after downloading it if it was given by name."""
        if self.path.is_dir():
            if not (self.path / WEIGHTS).is_file():
                raise UserError(f"{self.path} needs its weights as {WEIGHTS}. Other formats can run code when loaded.")
            return self.path
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(HUB_NAME, CONFIG)
            return Path(hf_hub_download(HUB_NAME, WEIGHTS)).parent
        except Exception as error:  # hubs and HTTP clients each have their own errors
            raise UserError(
                f"{NAME} (1.7 GB) could not be fetched: {first_line(error)}. Try again, or give --model a folder with "
                f"{CONFIG} and {WEIGHTS} from https://huggingface.co/{HUB_NAME}"
            ) from None
