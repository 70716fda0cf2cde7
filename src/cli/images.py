"""Commands for photos and videos."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as shared
from .scanning import Allow, Longitude, degrees, import_quickly

Latitude = Annotated[
    str | None, Option("--lat", metavar="DEGREES", help="The files' latitude, to set unlikely species aside.")
]


def identify(
    sources: Annotated[list[Path], Argument(metavar="PATH...", help="Photos, videos, recordings, or folders.")],
    models: Annotated[
        list[Path],
        Option(
            "--model", metavar="MODEL", help="An image model, audio model (e.g. birdnet-3) or detector. Repeatable."
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The table to write.")],
    top: Annotated[int, Option(min=1, help="How many species to list for each file.")] = 5,
    sure: Annotated[float, Option(min=0, max=1, help="Mark answers under this score as unsure.")] = 0.6,
    cards: Annotated[Path | None, Option(metavar="DIR", help="Draw a card for each file into this folder.")] = None,
    fusion: shared.Fusion = None,
    latitude: Latitude = None,
    longitude: Longitude = None,
    allow: Allow = None,
    species: shared.SpeciesList = None,
    device: shared.OnDevice = "auto",
) -> None:
    """Identify the bird in photos, videos and recordings."""
    import_quickly("identify")
    from ..identify import identify_media

    identify_media(
        sources,
        models,
        out,
        top=top,
        sure=sure,
        cards=cards,
        fusion=fusion,
        latitude=degrees(latitude, "NS"),
        longitude=degrees(longitude, "EW"),
        allow=allow or (),
        species_list=species,
        device=device,
    )


def detect(
    sources: Annotated[list[Path], Argument(metavar="PATH...", help="Photos, videos, or folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the results.")],
    models: Annotated[
        list[Path] | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A detector, by default DETR. Add an image model such as bioclip-2 for visits, and an audio model.",
        ),
    ] = None,
    min_score: Annotated[float, Option(min=0, max=1, help="The minimum score of a box.")] = 0.5,
    tile: Annotated[bool, Option("--tile", help="Also search in tiles, for small birds in large photos.")] = False,
    tile_px: Annotated[
        int | None, Option(min=128, help="The side of the smallest tiles; implies --tile. Default: 768.")
    ] = None,
    every: Annotated[float, Option(min=0.01, help="In a video, search one frame every this many seconds.")] = 1.0,
    crops: Annotated[bool, Option("--crops", help="Save each bird as an image.")] = False,
    draw: Annotated[bool, Option(help="Save the images that hold birds, with their boxes.")] = True,
    ids: Annotated[Path | None, Option(metavar="FILE", help="A COCO file whose image ids the results use.")] = None,
    latitude: Latitude = None,
    longitude: Longitude = None,
    allow: Allow = None,
    species: shared.SpeciesList = None,
    sites: Annotated[Path | None, Option(metavar="FILE", help="A table of folder, site and time_zone.")] = None,
    size: shared.Size = None,
    device: shared.OnDevice = "auto",
    precision: shared.Precision = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Find the birds in photos and videos, and list their visits."""
    from ..detect import DetectOptions, detect_birds

    tile_px = tile_px or (768 if tile else None)
    options = DetectOptions(
        min_score=min_score,
        tile_px=tile_px,
        every_s=every,
        crops=crops,
        draw=draw,
        size_px=size,
        ids=ids,
        latitude=degrees(latitude, "NS"),
        longitude=degrees(longitude, "EW"),
        allow=allow or (),
        species_list=species,
        sites=sites,
    )
    detect_birds(sources, models or [], out, options, device=device, precision=precision, overwrite=overwrite)
