"""Printable plots of a survey: species by site, through the season, and by time since sunrise or by the clock.

Each cell shows detections per hour recorded, so a recorder that ran for longer does not look richer.
"""

import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta, timezone
from functools import lru_cache, partial
from math import ceil
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from astral import Observer
from astral.sun import sunrise
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import ListedColormap, PowerNorm

from ...common.file_search import portable_name, unique_name
from ...common.logging import log
from ...common.plots import Plot, as_text
from ...common.species import Species
from ..detections import FileDetections, Findings
from ..occasions import fill_day_gaps
from ..origin import Position

WIDTH_IN = 7.5  # a page is at most 10.5 inches high, so it fits A4 and Letter
ROW_IN = 0.16
SPECIES_ON_PAGE = 45
SITES_ON_PAGE = 16
MAX_SPECIES = 4 * SPECIES_ON_PAGE
MAX_SITES = 8 * SITES_ON_PAGE
MAX_DAYS = 150  # in a longer season, each column is a week
MIN_EFFORT = 0.1  # the share of the median column's hours that a column needs to set a peak
FULL_COLOUR = 5  # a cell with fewer detections is paler, however high its rate
MAX_LABEL = 32  # characters
COLOURS = ListedColormap(colormaps["YlGnBu"](np.linspace(0.15, 1, 256))).with_extremes(under="white", bad="0.88")
TICK = "\N{CHECK MARK}"
HOUR = timedelta(hours=1)

BIN = timedelta(minutes=30)
BEFORE_SUNRISE = timedelta(hours=4)  # where the day is cut, so that the dawn chorus stays in one piece
BINS = timedelta(days=1) // BIN
Place = TypeVar("Place")


@dataclass
class Counts(Generic[Place]):
    """The seconds recorded at each place along an axis, and each species' detections there."""

    seconds: dict[Place, float] = field(default_factory=lambda: defaultdict(float))
    detections: dict[Place, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, place: Place, seconds: float, species: np.ndarray) -> None:
        self.seconds[place] += seconds
        self.detections[place].update(species.tolist())


class Activity:
    """Effort and detections by site, day, hour and `sun` bin (from BEFORE_SUNRISE, on days with a known sunrise)."""

    def __init__(self) -> None:
        self.site = Counts[str]()
        self.day = Counts[date]()
        self.hour = Counts[int]()
        self.sun = Counts[int]()
        self.confirmed = Counts[str]()  # by site

    def add(self, result: FileDetections, site: str) -> None:
        live = result.live_share
        species = result.detections["species"]
        self.site.add(site, live * result.file.seconds, species)
        self.confirmed.add(site, 0, species[result.detections["right"]])
        for time, seconds, species in result.hours():
            self.day.add(time.date(), live * seconds, species)
            self.hour.add(time.hour, live * seconds, species)
        for number, seconds, species in _sun_bins(result):
            self.sun.add(number, live * seconds, species)


@dataclass(frozen=True)
class Chart:
    """A heat map's layout. Each of `columns` sums some keys of `counts`. `ticks` maps x positions to labels."""

    name: str
    title: str
    counts: Counts[Any]
    columns: Sequence[Sequence[object]]
    ticks: dict[float, str]
    axis_label: str = ""
    line_at: float | None = None


def draw_plots(findings: Findings, folder: Path, *, by_site: bool = False) -> None:
    """Draw every chart into `folder`, as a PNG for each page and as one PDF."""
    taken = set[str]()
    with ExitStack() as stack:
        for name, plot in plot_pages(findings, by_site=by_site):
            if not taken:
                document = stack.enter_context(PdfPages(folder / "plots.pdf", metadata={"CreationDate": None}))
            plot.savefig(folder / f"{unique_name(name, taken)}.png", dpi=200)
            plot.set_layout_engine("none")  # skip a second layout, which takes most of the time
            document.savefig(plot)
    if not taken:
        log.warning("no species was found, so there is nothing to plot")


def plot_pages(
    findings: Findings, *, by_site: bool = False, hidden: Collection[int] = (), site_name: Callable[[str], str] = str
) -> Iterator[tuple[str, Plot]]:
    """Yield the name and plot of each page. Each year has its own, and with `by_site` so has each site."""
    activities = defaultdict[tuple[str, int], Activity](Activity)
    years = sorted({result.year for result in findings if result.live_share} - {0})
    for result in findings:
        if result.live_share:
            site = site_name(result.site)
            activities[site if by_site else "", result.year if len(years) > 1 else 0].add(result, site)
    if (sites := len({site for activity in activities.values() for site in activity.site.seconds})) > MAX_SITES:
        log.warning(f"the plots show the first {MAX_SITES} of {sites:,} sites. Group folders with --sites.")
    for (site, year), activity in sorted(activities.items())[: MAX_SITES * max(len(years), 1)]:
        totals = sum(activity.site.detections.values(), Counter[int]())
        species = [column for column, _ in totals.most_common() if findings.is_species[column] and column not in hidden]
        if len(species) > MAX_SPECIES:
            log.warning(
                f"the plots show the {MAX_SPECIES} commonest of {len(species):,} species. Choose with --species."
            )
        part = [str(label) for label in (site, year or "undated" * (len(years) > 1)) if label]
        for chart in charts(activity, with_sites=not by_site) if species else ():
            chart = replace(chart, title=", ".join([chart.title, *map(_shortened, part)]))
            for page, columns in enumerate(_split_evenly(species[:MAX_SPECIES], SPECIES_ON_PAGE), 1):
                name = "_".join([*map(portable_name, part), chart.name, *[f"page_{page}"] * (page > 1)])
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks shows as a box
                    yield name, _draw(chart, findings, activity, columns)


def charts(activity: Activity, *, with_sites: bool = True) -> Iterator[Chart]:
    """Yield the charts that the data allow: by site, by season, against sunrise and by the clock."""
    sites = sorted(activity.site.seconds)
    for part, names in enumerate(_split_evenly(sites[:MAX_SITES], SITES_ON_PAGE) if with_sites else (), 1):
        ticks = {index + 0.5: _shortened(name) for index, name in enumerate(names)}
        name = "species_by_site" + (f"_{part}" if part > 1 else "")
        yield Chart(name, "Species by site", activity.site, [[site] for site in names], ticks)
    if not activity.day.seconds:
        log.warning("no file has a clock time, so there is no plot of the season or the time of day")
        return
    yield _season_chart(activity.day)
    if activity.sun.seconds:
        ticks = {(BEFORE_SUNRISE + hours * HOUR) / BIN: f"{hours:+d}" for hours in range(-4, 21, 2)}
        ticks[BEFORE_SUNRISE / BIN] = "sunrise"
        columns = [[number] for number in range(BINS)]
        title = "Activity against sunrise"
        yield Chart("sunrise", title, activity.sun, columns, ticks, "hours after sunrise", BEFORE_SUNRISE / BIN)
    if sum(activity.sun.seconds.values()) < sum(activity.hour.seconds.values()) - 1:
        log.info("Where there are no coordinates, or the sun does not rise and set, activity is plotted by the clock")
        ticks = {float(hour): f"{hour:02d}:00" for hour in range(0, 25, 3)}
        columns = [[hour] for hour in range(24)]
        yield Chart("time_of_day", "Activity by the clock", activity.hour, columns, ticks, "local time")


def _season_chart(counts: Counts[date]) -> Chart:
    """Return the season chart, with a column for each day, or for each week in a long survey."""
    days = fill_day_gaps(counts.seconds)
    weekly = len(days) > MAX_DAYS
    groups: dict[date, list[date]] = {}
    for day in days:
        groups.setdefault(day - timedelta(day.weekday()) if weekly else day, []).append(day)
    step = ceil(len(groups) / 7)
    ticks = {index + 0.5: f"{day.day} {day:%b}\n{day.year}" for index, day in enumerate(groups) if index % step == 0}
    return Chart("season", "The season", counts, list(groups.values()), ticks, "weeks" if weekly else "days")


def rates(chart: Chart, species: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each column's hours recorded, then the detections and the detections per hour, both (species, columns).

    The rate is NaN where nothing was recorded.
    """
    counts = chart.counts
    hours = np.array([sum(counts.seconds.get(place, 0) for place in places) / 3600 for places in chart.columns])
    sums = [
        sum((counts.detections.get(place, Counter()) for place in places), Counter[int]()) for places in chart.columns
    ]
    detections = np.array([[counter[column] for counter in sums] for column in species])
    return hours, detections, detections / np.where(hours > 0, hours, np.nan)


def share_of_peak(hours: np.ndarray, per_hour: np.ndarray) -> np.ndarray:
    """Divide each species' rates by its peak. Barely recorded columns set no peak, as one call would dominate."""
    well_recorded = hours >= MIN_EFFORT * np.median(hours[hours > 0])
    peaks = per_hour[:, well_recorded].max(axis=1, keepdims=True)
    return np.minimum(per_hour / peaks.clip(1e-9), 1)


def _draw(chart: Chart, findings: Findings, activity: Activity, species: Sequence[int]) -> Plot:
    """Draw one page of a chart: bars of the hours recorded above a heat map of the species."""
    hours, detections, per_hour = rates(chart, species)
    by_site = chart.name.startswith("species_by_site")
    rows_in = ROW_IN * max(len(species), 6)
    plot = Plot(WIDTH_IN, rows_in + (3.45 if by_site else 2.75))
    effort, cells = plot.subplots(2, sharex=True, height_ratios=[0.55, rows_in])
    plot.suptitle(chart.title, fontweight="bold")
    effort.bar(np.arange(len(hours)) + 0.5, hours, width=0.85, color="0.45")
    effort.set_ylabel("hours\nrecorded", rotation=0, ha="right", va="center", fontsize=8)
    effort.spines[["top", "right"]].set_visible(False)
    effort.tick_params(labelsize=7, bottom=False)
    if by_site:
        shown = per_hour
        scale = "detections for each hour recorded"
    else:
        shown = share_of_peak(hours, per_hour)
        scale = "detections for each hour recorded, as a share of the species' peak"
    norm = PowerNorm(0.5 if by_site else 1, 0, max(np.nanmax(shown), 1e-9))
    shown = np.minimum(shown, norm.inverse(np.minimum(detections / FULL_COLOUR, 1)))
    mesh = cells.pcolormesh(np.where(shown == 0, -1, shown), cmap=COLOURS, norm=norm)
    bar = plot.colorbar(mesh, ax=cells, location="bottom", fraction=0.12 / rows_in, aspect=40, pad=0.1 / rows_in)
    bar.set_label(scale, fontsize=8)
    bar.ax.tick_params(labelsize=7)
    confirmed = sum(activity.confirmed.detections.values(), Counter[int]())
    names = [
        _row_label(findings, column, total, confirmed[column])
        for column, total in zip(species, detections.sum(axis=1), strict=True)
    ]
    _label_axes(cells, chart, names, slanted=by_site)
    for row, column in zip(*detections.nonzero(), strict=True) if by_site else ():
        colour = "white" if norm(shown[row, column]) > 0.55 else "black"
        is_confirmed = activity.confirmed.detections[str(chart.columns[column][0])][species[row]]
        label = f"{detections[row, column]}{f' {TICK}' if is_confirmed else ''}"
        cells.text(column + 0.5, row + 0.55, label, ha="center", va="center", size=6, color=colour)
    plot.supxlabel(_caption(chart, findings, sum(activity.site.seconds.values()) / 3600), fontsize=7, color="0.3")
    return plot


def _row_label(findings: Findings, column: int, detections: int, confirmed: int) -> str:
    """Label a species with its detections, how many are confirmed, and its threshold if it has its own."""
    threshold = findings.thresholds[column]
    parts = [f"{detections:,}", *[f"{confirmed:,} {TICK}"] * bool(confirmed)]
    parts += [f"from {threshold:g}"] if findings.common_threshold != threshold <= 1 else []
    return f"{_drawable_name(findings.species[column])} ({', '.join(parts)})"


def _label_axes(cells: Axes, chart: Chart, names: Sequence[str], *, slanted: bool) -> None:
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    cells.set_xticks(list(chart.ticks), list(chart.ticks.values()), fontsize=8, **slant)
    cells.set_yticks(np.arange(len(names)) + 0.5, names, fontsize=8)
    cells.set(xlim=(0, len(chart.columns)), ylim=(len(names), 0))
    cells.set_xlabel(chart.axis_label, fontsize=8)
    cells.tick_params(left=False)
    cells.hlines(range(1, len(names)), 0, len(chart.columns), color="0.8", linewidth=0.4)
    if chart.line_at is not None:
        cells.axvline(chart.line_at, color="tab:orange", linewidth=1.2)


def _caption(chart: Chart, findings: Findings, all_hours: float) -> str:
    hours = sum(chart.counts.seconds.values()) / 3600
    share = f"{hours:,.1f} of {all_hours:,.1f}" if hours < all_hours - 0.05 else f"{hours:,.1f}"
    return as_text(
        f"{share} hours of audio, identified by {_shortened(findings.settings.model_title, 60)} at a threshold of "
        f"{findings.common_threshold:g}. {TICK}: confirmed by ear; the rest is unchecked.\n"
        f"Grey: not recorded. White: recorded, and not detected. A cell with under {FULL_COLOUR} detections is paler.\n"
        "Numbers are detections, which measure how much a species is heard, and not how many birds there are."
    )


def _drawable_name(species: Species) -> str:
    """Return a species' common name, or its scientific name if matplotlib would draw boxes or reversed text."""
    letters = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    drawable = all(
        ord(char) in letters and unicodedata.bidirectional(char) not in ("R", "AL") for char in species.common_name
    )
    return _shortened((species.common_name if drawable else "") or species.scientific_name or species.code)


def _shortened(name: str, length: int = MAX_LABEL) -> str:
    """Shorten a name to `length` characters with an ellipsis in the middle, and escape it for matplotlib."""
    name = " ".join(name.split())
    return as_text(name if len(name) <= length else f"{name[: length // 2 - 1]}…{name[-length // 2 :]}")


def _split_evenly(items: list[Any], size: int) -> list[list[Any]]:
    """Split items into nearly equal parts of at most `size`, so that the last page is not left with a single row."""
    size = ceil(len(items) / ceil(len(items) / size))
    return [items[first : first + size] for first in range(0, len(items), size)]


def since_sunrise(time: datetime, position: Position) -> timedelta | None:
    """Return the time since sunrise, negative within BEFORE_SUNRISE of the next, or None in polar day or night."""
    day = time.astimezone(_solar_zone(position.longitude)).date()
    for offset in (1, 0, -1):
        rise = _sunrise(round(position.latitude, 2), round(position.longitude, 2), day + timedelta(offset))
        if rise and rise - BEFORE_SUNRISE <= time:
            return time - rise if time - rise < timedelta(days=1) else None
    return None


def _sun_bins(result: FileDetections) -> Iterator[tuple[int, float, np.ndarray]]:
    """Yield (bin number, seconds recorded, detected species) for each sunrise-relative bin that a file spans."""
    position = result.place.position
    if position is None or result.began is None or result.began.tzinfo is None:
        return
    for time, seconds, species in result.spans(partial(_rest_of_bin, position)):
        if (since := since_sunrise(time, position)) is not None:
            yield min((since + BEFORE_SUNRISE) // BIN, BINS - 1), seconds, species


def _rest_of_bin(position: Position, time: datetime) -> timedelta:
    """Return the time left until the next sunrise-relative bin starts."""
    return BIN - (since_sunrise(time, position) or timedelta()) % BIN


@lru_cache(maxsize=4096)
def _sunrise(latitude: float, longitude: float, day: date) -> datetime | None:
    try:
        time = sunrise(Observer(latitude, longitude), day, _solar_zone(longitude))
    except ValueError:  # polar day or night
        return None
    return time.astimezone(UTC).replace(microsecond=0)


def _solar_zone(longitude: float) -> timezone:
    """Return the local solar time zone, in which sunrise always falls between two midnights, unlike clock time."""
    return timezone(timedelta(minutes=round(4 * longitude)))
