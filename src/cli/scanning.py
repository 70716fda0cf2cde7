"""Commands for an archive of recordings."""

import gc
import os
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from . import options as shared

if TYPE_CHECKING:
    from ..scan.options import TableOptions

Scan = Annotated[Path, Argument(metavar="SCAN", help="The folder that scan wrote.")]
MinScore = Annotated[float | None, Option(help="The least score of a detection. Default: the model's own.")]
Thresholds = Annotated[Path | None, Option(metavar="FILE", help="A threshold for each species, as review writes.")]
Merge = Annotated[
    bool | None, Option("--merge/--no-merge", help="Join a species' adjacent windows into one detection.")
]
Sites = Annotated[
    Path | None, Option(metavar="FILE", help="A table of folder, site, latitude, longitude and time_zone.")
]
Latitude = Annotated[
    str | None, Option("--lat", metavar="DEGREES", help="Where the recorders stood, to set unlikely species aside.")
]
Longitude = Annotated[str | None, Option("--lon", metavar="DEGREES", help="The same. West is negative.")]
Allow = Annotated[
    list[str] | None, Option(metavar="SPECIES", help="Never count this species, or `all`, as unlikely. Repeatable.")
]
Language = Annotated[str | None, Option(metavar="CODE", help="The language of common names, such as de or pt_BR.")]
Formats = Annotated[
    list[str] | None,
    Option(
        "--format",
        metavar="NAME",
        help="raven, audacity, birdnet, kaleidoscope, occupancy, plots, darwin-core, ebird or all. Repeatable.",
    ),
]
ConfirmedOnly = Annotated[
    bool | None, Option("--confirmed-only/--no-confirmed-only", help="Give Darwin Core only confirmed detections.")
]
ExactCoordinates = Annotated[bool | None, Option(help="For Darwin Core and eBird. Default: rounded to 0.1 degrees.")]
Withhold = Annotated[
    list[str] | None, Option(metavar="SPECIES", help="Leave this species out of Darwin Core and eBird. Repeatable.")
]
Forget = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Drop a remembered option, such as min-score or lat, or all. Repeatable."),
]


def scan(
    sources: Annotated[list[Path], Argument(metavar="PATH...", help="Recordings, or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where results go. A scan that is there is resumed.")],
    model: Annotated[
        list[Path] | None,
        Option(metavar="NAME", help="A model's name or path. Default: the scan's own, or else birdnet-3."),
    ] = None,
    min_score: MinScore = None,
    thresholds: Thresholds = None,
    species: shared.SpeciesList = None,
    merge: Merge = None,
    sites: Sites = None,
    latitude: Latitude = None,
    longitude: Longitude = None,
    allow: Allow = None,
    language: Language = None,
    formats: Formats = None,
    forget: Forget = None,
    confirmed_only: ConfirmedOnly = None,
    exact_coordinates: ExactCoordinates = None,
    withhold: Withhold = None,
    overlap: Annotated[float | None, Option(help="The seconds that a window shares with the next. Default: 0.")] = None,
    channel: Annotated[int | None, Option(min=1, help="Scan only this channel, counted from 1.")] = None,
    embeddings: Annotated[
        bool | None, Option(help="Kept by default, for adapt and search. Given, it adds them to files without.")
    ] = None,
    only_these: Annotated[
        bool, Option("--only-these", help="Leave earlier folders, cards and deleted files out of the tables.")
    ] = False,
    shard: Annotated[str | None, Option(metavar="I/N", help="Scan only the I-th of N parts of the files.")] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, help="Default: one for each core.")] = None,
    device: shared.OnDevice = "auto",
) -> None:
    """Find the birds in an archive of recordings."""
    import_quickly("scan")
    from ..scan.job import scan_audio

    options = _options(locals())
    scan_audio(
        sources,
        shared.only(model) if model else None,
        out,
        options,
        overlap_s=overlap,
        channel=channel,
        embeddings=embeddings,
        only_these=only_these,
        shard=shard,
        threads=threads,
        device=device,
    )


def tables(
    scan: Scan,
    min_score: MinScore = None,
    thresholds: Thresholds = None,
    species: shared.SpeciesList = None,
    merge: Merge = None,
    sites: Sites = None,
    latitude: Latitude = None,
    longitude: Longitude = None,
    allow: Allow = None,
    language: Language = None,
    formats: Formats = None,
    forget: Forget = None,
    confirmed_only: ConfirmedOnly = None,
    exact_coordinates: ExactCoordinates = None,
    withhold: Withhold = None,
) -> None:
    """Write a scan's tables again, without its audio."""
    from ..scan.tables import rebuild_tables

    rebuild_tables(
        scan,
        _options(locals()),
    )


def merge(
    shards: Annotated[list[Path], Argument(metavar="DIR...", help="The shards' folders, or the folder of those.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the whole scan goes.")],
    min_score: MinScore = None,
    thresholds: Thresholds = None,
    species: shared.SpeciesList = None,
    merge: Merge = None,
    sites: Sites = None,
    latitude: Latitude = None,
    longitude: Longitude = None,
    allow: Allow = None,
    language: Language = None,
    formats: Formats = None,
    forget: Forget = None,
    confirmed_only: ConfirmedOnly = None,
    exact_coordinates: ExactCoordinates = None,
    withhold: Withhold = None,
) -> None:
    """Join the shards of a scan."""
    from ..scan.shards import merge_shards

    merge_shards(
        shards,
        out,
        _options(locals()),
    )


def import_quickly(package: str) -> None:
    """Imports make no garbage, and looking for it costs a sixth of the start."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts threads that only spin
    if f"fieldmark.{package}" not in sys.modules:
        gc.disable()
        try:
            import_module(f"..{package}", __package__)
            gc.freeze()
        finally:
            gc.enable()


def degrees(text: str | None, sides: str) -> float | None:
    if text is None:
        return None
    from ..scan.positions import parse_degrees

    return parse_degrees(text, sides)


def _options(given: Mapping[str, Any]) -> "TableOptions":
    """Gather the flags of the tables from a command's arguments."""
    from ..scan.options import TableOptions

    same = ("min_score", "thresholds", "merge", "sites", "language", "confirmed_only", "exact_coordinates")
    return TableOptions(
        **{name: given[name] for name in same},
        species_list=given["species"],
        latitude=degrees(given["latitude"], "NS"),
        longitude=degrees(given["longitude"], "EW"),
        allow=given["allow"] or None,
        withhold=given["withhold"] or None,
        formats=given["formats"] or (),
        forget=given["forget"] or (),
    )


COMMANDS = (scan, tables, merge)
