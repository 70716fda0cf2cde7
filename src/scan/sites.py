"""Read the sites table, which gives each folder a site name, time zone and coordinates, and match files to it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path, PurePosixPath

from ..common.file_search import printable, site_folder, site_name
from ..common.logging import log
from ..common.species import folded
from ..errors import UserError
from ..formats.tables import read_table
from .origin import Position, checked_position, clock_in_name, parse_day, parse_degrees, parse_zone, zone_at
from .records import FileEntry, Root, ScannedFile

COLUMNS = (
    ("site",), ("time_zone", "tz", "zone"), ("clock_zone",), ("latitude", "lat"), ("longitude", "lon", "long", "lng"),
    ("from", "start", "start_date"), ("to", "end", "end_date"),
)  # fmt: skip
NO_VALUE = ("", "na", "n/a")  # R writes NA for an empty cell
EVERY_FOLDER = "*"
MAX_ANCHORED_FOLDERS = 50
MAX_HOURS_FROM_SUN = 4  # western China's clocks are 3 hours ahead of solar time

_zone = cache(parse_zone)


@dataclass(frozen=True)
class Site:
    """A recording site. Times are shown in `time_zone`. `clock_zone` is the recorder's, and overrides its files'."""

    folder: str
    name: str = ""
    time_zone: str = ""
    clock_zone: str = ""
    latitude: float | None = None
    longitude: float | None = None
    first: str = ""  # the local dates or times between which the row holds, in ISO 8601
    last: str = ""

    @property
    def position(self) -> Position | None:
        return None if self.latitude is None or self.longitude is None else Position(self.latitude, self.longitude)

    @property
    def is_dated(self) -> bool:
        return bool(self.first or self.last)

    def located(self, file: ScannedFile | FileEntry, default: Position | None) -> "Site":
        """Fill in missing coordinates from the file, or else from `default`, and a missing time zone from those."""
        if not (place := self.position or (file.position and Position(*file.position)) or default):
            return self
        time_zone = self.time_zone or zone_at(place)
        return replace(self, time_zone=time_zone, latitude=place.latitude, longitude=place.longitude)

    def holds_for(self, file: ScannedFile | FileEntry, default: Position | None) -> bool:
        """Check whether a file starts within the row's dates, if it has any. Those are in the site's local time."""
        if not self.is_dated or not file.clock:
            return not self.is_dated
        began = self.located(file, default).local(datetime.fromisoformat(file.clock), file.name).isoformat()
        return self.first <= began and (began < self.last if "T" in self.last else began[: len(self.last)] <= self.last)

    def local(self, clock: datetime, name: str = "") -> datetime:
        """Convert `clock`, the start time of the file called `name`, to the site's time zone."""
        if (clock.tzinfo is None or self.overrules(clock, name)) and (zone := self.clock_zone or self.time_zone):
            clock = clock.replace(tzinfo=_zone(zone))
        return clock.astimezone(_zone(self.time_zone)) if self.time_zone else clock

    def is_ambiguous(self, clock: datetime) -> bool:
        """Check whether a time without a zone is skipped or repeated by a change to or from summer time."""
        zone = None if clock.tzinfo else self.clock_zone or self.time_zone
        return bool(zone and _zone(zone).utcoffset(clock) != _zone(zone).utcoffset(clock.replace(fold=1)))

    def overrules(self, clock: datetime, name: str = "") -> bool:
        """Check whether `clock_zone` overrides a different time zone that the file states."""
        if not self.clock_zone or clock.tzinfo is None:
            return False
        on_that_clock = clock.astimezone(_zone(self.clock_zone))
        if on_that_clock.utcoffset() == clock.utcoffset():
            return False
        # A header in UTC beside a name in local time: both are right.
        named = clock_in_name(name)
        return not named or abs(named.replace(tzinfo=None) - on_that_clock.replace(tzinfo=None)).total_seconds() > 60


def read_sites(path: Path) -> tuple[Site, ...]:
    table = read_table(path, "folder")
    known = [name for names in COLUMNS for name in names]
    table.warn_of_unknown("folder", *known)
    if not table.title(*known):
        raise UserError(f"{path} needs a column site, time_zone, or latitude and longitude beside folder.")
    sites = defaultdict[str, list[Site]](list)
    columns = [table.optional(*names) for names in COLUMNS]
    for row, cells in enumerate(zip(table.filled("folder"), *columns, strict=True)):
        try:
            site = _parse_site(*cells)
        except UserError as error:
            raise table.error(row, str(error)) from None
        rows = sites[_key(site.folder)]
        if any(other != site and _overlap(other, site) for other in rows):
            raise table.error(row, f"the folder '{site.folder}' is listed twice" + " for the same days" * site.is_dated)
        if site not in rows:
            rows.append(site)
        if problem := _coordinate_problem(site):
            log.warning(str(table.error(row, f"{problem}. Is a minus missing, or are latitude and longitude swapped?")))
    return tuple(site for rows in sites.values() for site in rows)


class Sites:
    """A lookup of each file's site. A row may name a folder as the tables do, or relative to the scanned folder."""

    def __init__(self, sites: Sequence[Site], default: tuple[float, float] | None = None) -> None:
        self._default = Position(*default) if default else None
        self._rows = defaultdict[str, list[Site]](list)
        for site in sorted(sites, key=lambda site: not site.is_dated):
            self._rows[_key(site.folder)].append(site)
        self.unused = {site.folder for site in sites}

    def __call__(self, file: ScannedFile | FileEntry) -> Site:
        """Return a file's site. Coordinates come from its row, or else from the file, or else from the default."""
        default_name = default_site(file.root, file.name)
        site = Site(default_name, default_name)
        if row := self._row(file):
            self.unused.discard(row.folder)
            site = replace(row, name=row.name or default_name)
        return site.located(file, self._default)

    def _row(self, file: ScannedFile | FileEntry) -> Site | None:
        """Find the row of the sites table for a file, trying its nearest folder first and the folder `*` last."""
        if not self._rows:
            return None

        def row_of(folder: object) -> Site | None:
            return next(
                (row for row in self._rows.get(_key(str(folder)), ()) if row.holds_for(file, self._default)), None
            )

        root = file.root
        name = file.name
        top = PurePosixPath(printable(root.path.as_posix()))
        for folder in PurePosixPath(name).parents[:-1] if root.label else ():
            if row := row_of(folder):
                return row
        for folder in PurePosixPath(name.removeprefix(root.label)).parents:
            for spelling in (folder, top.name / folder, top / folder):
                if row := row_of(spelling):
                    is_later = root.card > 1 or (row.name and root.label and spelling is folder)
                    if is_later and not site_folder(folder) and not row.is_dated:
                        # The row describes the whole first card. A later card inherits only its time zones.
                        return Site(row.folder, "", row.time_zone, row.clock_zone)
                    return row
        above = row_of(top.parent.name) or row_of(top.parent) if root.label else None
        return above or row_of(EVERY_FOLDER)


def default_site(root: Root, name: str) -> str:
    """Name the site of a file that has no row: after its folder, or else after the one that was scanned."""
    return site_folder(PurePosixPath(name).parent) or site_name(PurePosixPath(printable(root.path.as_posix())))


def for_later_card(
    given: Sequence[Site], earlier: Sequence[Site], label: str, labels: Collection[str]
) -> tuple[Site, ...]:
    """Combine the `earlier` sites with a table that is `given` together with the later memory card `label`.

    If that table gives the folder `.` a new name or position, this applies only to that card, not to the earlier ones.
    """
    row = next((site for site in given if _key(site.folder) == "." and not site.is_dated), None)
    cards = {".", *map(_key, labels)} - {_key(label)}
    kept = [site for site in earlier if _key(site.folder) in cards]
    if row is None or not (row.name or row.position):
        return tuple(given)
    is_new = not any(
        _key(site.folder) == "." and (site.name, site.position) == (row.name, row.position) for site in kept
    )
    rows = [
        *kept,
        replace(row, folder=label.rstrip("/")) if is_new else row,
        *(site for site in given if site is not row),
    ]
    return tuple({(_key(site.folder), site.first, site.last): site for site in rows}.values())


def anchors_of(site: str, places: Sequence[tuple[str, str, str]]) -> tuple[tuple[str, ...], ...]:
    """Choose a few recordings from each folder of a site. `places` has each file's site, name and content digest.

    If no site has that name, it is read as a folder, because an unnamed site goes by the name of its folder.
    """
    at_site = [place for place in places if _key(place[0]) == _key(site)]
    at_site = at_site or [place for place in places if _key(site) in _name_keys(PurePosixPath(place[1]).parent)]
    folders = defaultdict[str, list[str]](list)
    copies = Counter(content for _, _, content in places)  # silent files are the same at every site
    for _, name, content in [place for place in at_site if copies[place[2]] == 1] or at_site:
        folders[name.rpartition("/")[0]].append(content)
    chosen = list(folders.values())[:: len(folders) // MAX_ANCHORED_FOLDERS + 1]
    return tuple((contents[0], contents[len(contents) // 2], contents[-1]) for contents in chosen)


def _name_keys(folder: PurePosixPath) -> tuple[str, str]:
    return _key(str(folder)), _key(site_folder(folder))


def _parse_site(
    folder: str, name: str, time_zone: str, clock_zone: str, latitude: str, longitude: str, *days: str
) -> Site:
    time_zone = "" if time_zone.casefold() in NO_VALUE else time_zone
    clock_zone = "" if clock_zone.casefold() in NO_VALUE else clock_zone
    for zone in filter(None, (time_zone, clock_zone)):
        _zone(zone)
    north = None if latitude.casefold() in NO_VALUE else parse_degrees(latitude, "NS")
    east = None if longitude.casefold() in NO_VALUE else parse_degrees(longitude, "EW")
    checked_position(north, east)
    first, last = ("" if day.casefold() in NO_VALUE else parse_day(day) for day in days)
    if first[: len(last)] > last:
        raise UserError(f"it ends on {last}, before it starts")
    return Site(folder, name, time_zone, clock_zone, north, east, first, last)


def _overlap(one: Site, other: Site) -> bool:
    """Check whether two rows of a folder could hold for one file. A row without dates gives way to one with them."""
    pairs = ((one.first, other.last), (other.first, one.last))
    # A recorder may be moved at the very time at which another row starts, but not within a whole day of both.
    is_apart = any(last and (first[: len(last)] > last or (first == last and "T" in last)) for first, last in pairs)
    return one.is_dated == other.is_dated and not is_apart


def _coordinate_problem(site: Site) -> str:
    """Return the reason why a row's coordinates look wrong, or an empty string."""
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
    """Normalise a folder's path, so that different spellings of it compare equal."""
    return folded(str(PurePosixPath(folder.replace("\\", "/"))))
