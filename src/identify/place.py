"""Which species the range model expects where and when a file was made."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ExifTags import GPS, Base

from ..common.species import Species
from ..errors import UserError
from ..media.images import PHOTO_SUFFIXES, UnreadableImage, read_exif
from ..models.ranges import ALL_YEAR, week_of
from ..scan.clock import Origin, clock_in_name, read_origin
from ..scan.options import allowed_codes
from ..scan.positions import Position, checked_position
from ..scan.range_filter import RangeFilter
from ..scan.settings import EVERY_SPECIES


class Place:
    """`position` holds for the files without one of their own. `source` is the model whose range model is wanted."""

    def __init__(self, position: Position, species: Sequence[Species], source: str, allow: Sequence[str]) -> None:
        allowed = allowed_codes(allow, species)
        self._position = position
        self._filter = None if EVERY_SPECIES in allowed else RangeFilter(species, source, allowed)
        self._everything = np.ones(len(species), bool)

    def likely(self, path: Path) -> np.ndarray:
        """A flag for each species."""
        if self._filter is None:
            return self._everything
        origin = _photo_origin(path) if path.suffix.lower() in PHOTO_SUFFIXES else read_origin(path)
        week = week_of(origin.clock) if origin.clock else ALL_YEAR
        return self._filter.likely(origin.position or self._position, week)


def _photo_origin(path: Path) -> Origin:
    camera: dict[int, Any] = {}
    gps: dict[int, Any] = {}
    with suppress(UnreadableImage):
        camera, gps = read_exif(path)
    try:
        clock: datetime | None = datetime.strptime(camera[Base.DateTimeOriginal][:10], "%Y:%m:%d")
    except (KeyError, TypeError, ValueError):
        clock = clock_in_name(path.name)
    return Origin(clock, _gps_position(gps))


def _gps_position(gps: dict[int, Any]) -> Position | None:
    """None for a camera without a fix, which writes nothing, zeros or 0/0."""

    def degrees(tag: int, side_tag: int) -> float:
        value = sum(float(part) / 60**place for place, part in enumerate(gps[tag]))
        return -value if gps[side_tag] in ("S", "W") else value

    try:
        latitude = degrees(GPS.GPSLatitude, GPS.GPSLatitudeRef)
        longitude = degrees(GPS.GPSLongitude, GPS.GPSLongitudeRef)
        return checked_position(latitude, longitude) if latitude or longitude else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError, UserError):
        return None
