"""When and where a photo or video was taken, and which species may be named there."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ExifTags import GPS, Base

from ..common.species import Species, ebird_names
from ..errors import UserError
from ..formats.species_list import read_species_list, species_on_list
from ..media.images import PHOTO_SUFFIXES, UnreadableImage, read_exif
from ..models.pretrained import DEFAULT_MODEL
from ..models.ranges import ALL_YEAR, MIN_PROBABILITY, published_range_model, week_of
from ..scan.detections import RangeFilter
from ..scan.options import allowed_codes
from ..scan.origin import Origin, Position, checked_position, clock_in_name, read_origin, time_in_header
from ..scan.records import FileEntry, Root, Stamp
from ..scan.settings import EVERY_SPECIES
from ..scan.sites import Sites, read_sites

UNSET_YEAR = 1980  # a clock that was never set starts in this year or earlier


@dataclass(frozen=True)
class Taken:
    """A file's site, and its local start time if it has one."""

    site: str
    began: datetime | None


class Places:
    """What the user has said of the place: coordinates, a sites table, a species list and species to allow."""

    def __init__(
        self,
        latitude: float | None = None,
        longitude: float | None = None,
        *,
        sites: Path | str | None = None,
        species_list: Path | str | None = None,
        allow: Sequence[str] = (),
    ) -> None:
        self.position = checked_position(latitude, longitude)
        if allow and not self.position:
            raise UserError("--allow makes exceptions to the range filter, so it needs --lat and --lon.")
        self._sites = Sites(read_sites(Path(sites)) if sites else (), self.position)
        self._listed = read_species_list(Path(species_list)) if species_list else None
        self._allow = allow

    def taken(self, root: Path, name: str, path: Path) -> Taken:
        """Return the site and local time of the file called `name` under `root`, by the rules of a scan."""
        origin = media_origin(path)
        clock = origin.clock.isoformat() if origin.clock else ""
        site = self._sites(FileEntry(name, path, Root(root), Stamp(), clock=clock, position=origin.position))
        return Taken(site.name, site.local(origin.clock, name) if origin.clock else None)

    def candidates(self) -> tuple[Species, ...]:
        """List the species for a model that has none of its own: the listed ones, or else the birds in range."""
        if self._listed is not None:
            return tuple(self._listed)
        if not self.position:
            raise UserError("This model names any species, so it needs --species FILE, or --lat and --lon.")
        ranges = published_range_model(DEFAULT_MODEL)
        in_range = np.flatnonzero(ranges.predict(*self.position, ALL_YEAR) >= MIN_PROBABILITY)
        birds = [ranges.species[column] for column in in_range if ebird_names(ranges.species[column])]
        return (*birds, *(Species(name) for name in self._allow if name != EVERY_SPECIES))

    def expected(self, species: Sequence[Species], source: str) -> "ExpectedSpecies | None":
        """Return the filter of a model's `species`, or None if there is none. `source` chooses the range model."""
        if self._listed is not None:
            listed = set(species_on_list(self._listed, species, species))
            return ExpectedSpecies(np.array([bird in listed for bird in species]))
        if not self.position or EVERY_SPECIES in (allowed := allowed_codes(self._allow, species)):
            return None
        return ExpectedSpecies(np.ones(len(species), bool), RangeFilter(species, source, allowed), self.position)


@dataclass(frozen=True)
class ExpectedSpecies:
    """The species that may be named: those that are `listed`, and in range if there is a range filter."""

    listed: np.ndarray
    ranges: RangeFilter | None = None
    position: Position | None = None
    origin_of: Callable[[Path], Origin] = field(default_factory=lambda: lru_cache(maxsize=8)(media_origin))

    def __call__(self, path: Path) -> np.ndarray:
        """Return a mask of the species for a file, on its date and at its own coordinates, or else at `position`."""
        if not (self.ranges and self.position):
            return self.listed
        origin = self.origin_of(path)
        return self.ranges.likely(origin.position or self.position, week_of(origin.clock) if origin.clock else ALL_YEAR)


def media_origin(path: Path) -> Origin:
    """Read a file's time and coordinates: a photo's from its EXIF data or its name, and any other's as a scan does."""
    if path.suffix.lower() not in PHOTO_SUFFIXES:
        return read_origin(path)
    camera: dict[int, Any] = {}
    gps: dict[int, Any] = {}
    with suppress(UnreadableImage):
        camera, gps = read_exif(path)
    time, fraction, zone = (
        str(camera.get(tag) or "").strip("\0 ")
        for tag in (Base.DateTimeOriginal, Base.SubsecTimeOriginal, Base.OffsetTimeOriginal)
    )
    fraction = f".{fraction}" if fraction.isdigit() else ""
    clock = time_in_header(time + fraction + (zone if re.fullmatch(r"[+-]\d\d:\d\d", zone) else ""))
    return Origin(clock if clock and clock.year > UNSET_YEAR else clock_in_name(path.name), _gps_position(gps))


def _gps_position(gps: dict[int, Any]) -> Position | None:
    """Return the position in EXIF GPS tags, or None if the camera had no fix and wrote nothing, zeros or 0/0."""

    def degrees(tag: int, side_tag: int) -> float:
        value = sum(float(part) / 60**place for place, part in enumerate(gps[tag]))
        return -value if gps[side_tag] in ("S", "W") else value

    try:
        latitude = degrees(GPS.GPSLatitude, GPS.GPSLatitudeRef)
        longitude = degrees(GPS.GPSLongitude, GPS.GPSLongitudeRef)
        return checked_position(latitude, longitude) if latitude or longitude else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError, UserError):
        return None
