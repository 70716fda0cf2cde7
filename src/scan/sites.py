"""The table that gives each folder of recordings its site, time zone and coordinates."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path, PurePosixPath

from ..common.logging import log
from ..common.species import folded
from ..errors import UserError, plural, some
from ..formats.tables import read_table
from .clock import clock_in_name, parse_zone
from .positions import Position, checked_position, parse_degrees, zone_at

COLUMNS = (
    ("site",), ("time_zone", "tz", "zone"), ("clock_zone",), ("latitude", "lat"), ("longitude", "lon", "long", "lng"),
)  # fmt: skip
NO_VALUE = ("", "na", "n/a")  # R writes NA for an empty cell
MAX_HOURS_FROM_SUN = 4  # western China's clocks are 3 hours ahead of it

_zone = cache(parse_zone)


@dataclass(frozen=True)
class Site:
    """Times are shown in `time_zone`. `clock_zone` is the one that the recorder was set to, whatever its files say."""

    folder: str
    name: str = ""
    time_zone: str = ""
    clock_zone: str = ""
    latitude: float | None = None
    longitude: float | None = None

    @property
    def position(self) -> Position | None:
        return None if self.latitude is None or self.longitude is None else Position(self.latitude, self.longitude)

    def local(self, clock: datetime, name: str = "") -> datetime:
        """The time at which the file called `name` began, by its `clock`."""
        if (clock.tzinfo is None or self.overrules(clock, name)) and (zone := self.clock_zone or self.time_zone):
            clock = clock.replace(tzinfo=_zone(zone))
        return clock.astimezone(_zone(self.time_zone)) if self.time_zone else clock

    def overrules(self, clock: datetime, name: str = "") -> bool:
        """Whether the file states another zone than `clock_zone`."""
        if not self.clock_zone or clock.tzinfo is None:
            return False
        on_that_clock = clock.astimezone(_zone(self.clock_zone))
        if on_that_clock.utcoffset() == clock.utcoffset():
            return False
        # A header in UTC beside a name in local time: both are right.
        named = clock_in_name(name)
        return not named or abs(named.replace(tzinfo=None) - on_that_clock.replace(tzinfo=None)).total_seconds() > 60


def overruled_warning(names: Sequence[str]) -> str:
    files = plural(len(names), "file states", "files state")
    return (
        f"{files} another zone, in the header or name, than clock_zone in the sites table, which was used: "
        f"{some(names, 3)}. If the files are right, leave clock_zone empty."
    )


def read_sites(path: Path) -> tuple[Site, ...]:
    table = read_table(path, "folder")
    known = [name for names in COLUMNS for name in names]
    table.warn_of_unknown("folder", *known)
    if not table.title(*known):
        raise UserError(f"{path} needs a column site, time_zone, or latitude and longitude beside folder.")
    sites: dict[str, Site] = {}
    columns = [table.optional(*names) for names in COLUMNS]
    for row, cells in enumerate(zip(table.filled("folder"), *columns, strict=True)):
        try:
            site = _site(*cells)
        except UserError as error:
            raise table.error(row, str(error)) from None
        if sites.setdefault(_key(site.folder), site) != site:
            raise table.error(row, f"the folder '{site.folder}' is there twice")
        if doubt := _doubt(site):
            log.warning(str(table.error(row, f"{doubt}. Is a minus missing, or are latitude and longitude swapped?")))
    return tuple(sites.values())


class SiteFinder:
    """A row covers its folder and those inside. It gives the folder from the scanned one, with that, or in full."""

    def __init__(self, sites: Iterable[Site], root: str, default: Position | None = None) -> None:
        self._sites = {_key(site.folder): site for site in sites}
        self._root = PurePosixPath(root)
        self._default = default
        self.unused = {site.folder for site in self._sites.values()}

    def __call__(self, name: str, position: Position | None = None) -> Site:
        """Coordinates are the row's, or else the file's own `position`, or else the default."""
        site = self._listed(name)
        if place := site.position or position or self._default:
            time_zone = site.time_zone or zone_at(place)
            return replace(site, time_zone=time_zone, latitude=place.latitude, longitude=place.longitude)
        return site

    def _listed(self, name: str) -> Site:
        folders = PurePosixPath(name).parents
        own = str(folders[0]) if folders[0].parts else self._root.name
        for folder in folders if self._sites else ():
            for spelling in (folder, self._root.name / folder, self._root / folder):
                if site := self._sites.get(_key(str(spelling))):
                    self.unused.discard(site.folder)
                    return replace(site, name=site.name or own)
        return Site(own, own)


def _site(folder: str, name: str, time_zone: str, clock_zone: str, latitude: str, longitude: str) -> Site:
    time_zone = "" if time_zone.casefold() in NO_VALUE else time_zone
    clock_zone = "" if clock_zone.casefold() in NO_VALUE else clock_zone
    for zone in filter(None, (time_zone, clock_zone)):
        _zone(zone)
    north = None if latitude.casefold() in NO_VALUE else parse_degrees(latitude, "NS")
    east = None if longitude.casefold() in NO_VALUE else parse_degrees(longitude, "EW")
    checked_position(north, east)
    return Site(folder, name, time_zone, clock_zone, north, east)


def _doubt(site: Site) -> str:
    """What speaks against a row's coordinates."""
    if site.position is None:
        return ""
    if not site.time_zone:
        return "the coordinates are far out at sea" if zone_at(site.position).startswith("Etc/") else ""
    offset = _zone(site.time_zone).utcoffset(datetime(2024, 1, 1))
    if "/" not in site.time_zone or site.time_zone.startswith("Etc/") or offset is None:
        return ""
    hours_from_sun = (offset.total_seconds() / 3600 - site.position.longitude / 15 + 12) % 24 - 12
    return f"the coordinates are far from {site.time_zone}" if abs(hours_from_sun) > MAX_HOURS_FROM_SUN else ""


def _key(folder: str) -> str:
    return folded(str(PurePosixPath(folder.replace("\\", "/"))))
