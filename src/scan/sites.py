"""The table that gives each folder of recordings its site and time zone."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path, PurePosixPath

from ..common.species import folded
from ..errors import UserError
from ..formats.tables import read_table
from .clock import parse_zone

_zone = cache(parse_zone)


@dataclass(frozen=True)
class Site:
    """Times are shown in `time_zone`. `clock_zone` is the one that the recorder was set to, if that is another."""

    folder: str
    name: str = ""
    time_zone: str = ""
    clock_zone: str = ""

    def local(self, clock: datetime) -> datetime:
        if clock.tzinfo is None and (zone := self.clock_zone or self.time_zone):
            clock = clock.replace(tzinfo=_zone(zone))
        return clock.astimezone(_zone(self.time_zone)) if self.time_zone else clock


def read_sites(path: Path) -> tuple[Site, ...]:
    table = read_table(path, "folder")
    if not table.title("site", "time_zone", "clock_zone"):
        raise UserError(f"{path} needs a column site or time_zone beside folder.")
    columns = (table.optional("site"), table.optional("time_zone", "tz", "zone"), table.optional("clock_zone"))
    sites: dict[str, Site] = {}
    for row, cells in enumerate(zip(table.filled("folder"), *columns, strict=True)):
        site = Site(*cells)
        try:
            list(map(_zone, filter(None, cells[2:])))
        except UserError as error:
            raise table.error(row, str(error)) from None
        if sites.setdefault(_key(site.folder), site) != site:
            raise table.error(row, f"the folder '{site.folder}' is there twice")
    return tuple(sites.values())


class SiteFinder:
    """A row covers its folder and those inside. It gives the folder from the scanned one, with that, or in full."""

    def __init__(self, sites: Iterable[Site], root: str) -> None:
        self._sites = {_key(site.folder): site for site in sites}
        self._root = PurePosixPath(root)
        self.unused = {site.folder for site in self._sites.values()}

    def __call__(self, name: str) -> Site:
        folders = PurePosixPath(name).parents
        own = str(folders[0]) if folders[0].parts else self._root.name
        for folder in folders if self._sites else ():
            for spelling in (folder, self._root.name / folder, self._root / folder):
                if site := self._sites.get(_key(str(spelling))):
                    self.unused.discard(site.folder)
                    return Site(site.folder, site.name or own, site.time_zone, site.clock_zone)
        return Site(own, own)


def _key(folder: str) -> str:
    return folded(str(PurePosixPath(folder.replace("\\", "/"))))
