"""Which species the range model expects at a place, in a week."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from ..common.logging import log
from ..common.sound_types import is_species
from ..common.species import Species
from ..errors import UserError
from ..models.ranges import MIN_PROBABILITY, open_ranges
from .clock import Origin, read_origin
from .positions import Position
from .records import Placement, ScannedFile
from .settings import EVERY_SPECIES, ScanSettings

DECIMALS = 2  # a kilometre, so that a GPS that wanders does not make a new place of each file
MAX_PEEKS = 100  # files whose headers are searched for coordinates before a scan
WAY_OUT = f"To do without a range model, add --allow {EVERY_SPECIES}."


class RangeFilter:
    """Raises UserError if there is no range model to be had. Sounds that are no species are likely anywhere."""

    def __init__(self, species: Sequence[Species], source: str, allowed: Collection[str]) -> None:
        try:
            self.ranges = open_ranges(species, source)
        except (UserError, OSError) as error:
            raise UserError(f"{error} {WAY_OUT}") from None
        self._exempt = np.array([each.code in allowed or not is_species(each) for each in species])
        self._remembered = lru_cache(maxsize=1024)(self._ask)

    def likely(self, position: Position, week: int) -> np.ndarray:
        """A flag for each species."""
        return self._remembered(round(position.latitude, DECIMALS), round(position.longitude, DECIMALS), week)

    def probabilities(self, position: Position, week: int) -> np.ndarray:
        """Return the range model's probability of each species, and 1 for those that are allowed anywhere."""
        return np.where(self._exempt, 1, self.ranges.probabilities(position.latitude, position.longitude, week)[0])

    def _ask(self, latitude: float, longitude: float, week: int) -> np.ndarray:
        return self.probabilities(Position(latitude, longitude), week) >= MIN_PROBABILITY


def needs_range_model(settings: ScanSettings, files: Iterable[Origin | ScannedFile]) -> bool:
    if EVERY_SPECIES in settings.selection.allowed:
        return False
    return bool(settings.selection.position) or any(each.position for each in chain(settings.sites, files))


def check_range_model(settings: ScanSettings, files: Sequence[Placement]) -> None:
    """Before a scan. Only --lat and --lon ask for the filter outright, so with other coordinates the scan goes on."""
    origins = (read_origin(file.path) for file in files[:: len(files) // MAX_PEEKS + 1])
    try:
        if needs_range_model(settings, origins):
            RangeFilter((), settings.model.source, ())
    except UserError as error:
        if settings.selection.position:
            raise
        log.warning(f"without a range model, no species will be set aside as unlikely. {error}")
