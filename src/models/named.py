"""A published model by its name. It is fetched when it is first needed, and is then a file like any other."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from ..schema import Device
from .birdnet import BirdNetFile
from .fetching import address_of, fetch, place_of
from .kind import Bundled, Companions, Description, StoredModel
from .onnx_models import OnnxFile
from .predictor import Predictor
from .published import PUBLISHED


class NamedModel(StoredModel):
    """`path` is the name."""

    task = "audio"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        name = str(path).casefold()
        return cls(Path(name)) if name in PUBLISHED and not path.exists() else None

    @property
    def source(self) -> str:
        return self.path.name

    def describe(self) -> Description:
        return replace(self._fetched().describe(), title=f"{self.source}, {PUBLISHED[self.source].title}")

    def companions(self) -> Companions:
        return Companions(published=self.source)

    def open_audio_model(self, device: Device, threads: int) -> Predictor:
        return self._fetched().open_audio_model(device, threads)

    def bundled(self) -> Bundled:
        return replace(self._fetched().bundled(), name=self.source)

    def _fetched(self) -> StoredModel:
        published = PUBLISHED[self.source]
        way_out = "If you have a copy elsewhere, give its path in place of the name."
        if (ranges := published.range_file) and ranges not in published.files and not place_of(ranges).exists():
            way_out = f"For a scan with coordinates, also:\n  {address_of(ranges)}\n{way_out}"
        network, *_ = fetch(published.files, published.title, way_out)
        return OnnxFile(network) if network.suffix == ".onnx" else BirdNetFile(network)
