"""Commands for an archive of recordings: choose a model, scan, listen, and learn from the verdicts."""

import gc
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import UserError, did_you_mean
from ..models.pretrained import PUBLISHED
from . import options as shared

if TYPE_CHECKING:
    from ..scan.options import TableOptions

Scan = Annotated[Path, Argument(metavar="SCAN", help="The folder that scan wrote.")]
Longitude = Annotated[str | None, Option("--lon", metavar="DEGREES", help="The longitude. West is negative.")]
Allow = Annotated[
    list[str] | None, Option(metavar="SPECIES", help="Never count this species, or `all`, as unlikely. Repeatable.")
]

KeepSpeech = Annotated[bool, Option("--keep-speech", help="Also write the clips that hold speech.")]

MinScore = Annotated[float | None, Option(help="A threshold for the page only. Default: the scan's thresholds.")]


def _table_flags(
    min_score: Annotated[float | None, Option(help="The minimum detection score. Default: the model's own.")] = None,
    thresholds: Annotated[
        Path | None, Option(metavar="FILE", help="A threshold for each species, as review writes.")
    ] = None,
    species: shared.SpeciesList = None,
    merge: Annotated[
        bool | None, Option("--merge/--no-merge", help="Join a species' adjacent windows into one detection.")
    ] = None,
    sites: Annotated[
        Path | None, Option(metavar="FILE", help="A table of folder, site, latitude, longitude and time_zone.")
    ] = None,
    latitude: Annotated[
        str | None, Option("--lat", metavar="DEGREES", help="The recorders' latitude, to set unlikely species aside.")
    ] = None,
    longitude: Longitude = None,
    allow: Allow = None,
    language: Annotated[
        str | None, Option(metavar="CODE", help="The language of common names, such as de or pt_BR.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            metavar="NAME",
            help="raven, audacity, birdnet, kaleidoscope, occupancy, effort, plots, site-plots, darwin-core, ebird "
            "or all. Repeatable.",
        ),
    ] = None,
    forget: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Drop a remembered option, such as min-score or lat, or all. Repeatable."),
    ] = None,
    confirmed_only: Annotated[
        bool | None, Option("--confirmed-only/--no-confirmed-only", help="Limit Darwin Core to confirmed detections.")
    ] = None,
    exact_coordinates: Annotated[
        bool | None, Option(help="Give Darwin Core and eBird exact coordinates. Default: rounded to 0.1 degrees.")
    ] = None,
    withhold: Annotated[
        list[str] | None, Option(metavar="SPECIES", help="Keep this species from databases and clients. Repeatable.")
    ] = None,
    first_day: Annotated[str | None, Option("--from", metavar="DATE", help="Use only files from this day on.")] = None,
    last_day: Annotated[str | None, Option("--to", metavar="DATE", help="Use only files up to this day.")] = None,
    only_sites: Annotated[
        list[str] | None, Option("--site", metavar="NAME", help="Use only this site's files. Repeatable.")
    ] = None,
    occasion: Annotated[
        str | None, Option(metavar="LENGTH", help="For occupancy: day (default), night, week, 5-days or 3-nights.")
    ] = None,
) -> "TableOptions":
    """Collect the flags that `scan`, `tables` and `merge` share into TableOptions."""
    import_quickly("scan")
    from ..scan.options import TableOptions

    return TableOptions(
        min_score=min_score,
        thresholds=thresholds,
        species_list=species,
        merge=merge,
        sites=sites,
        latitude=degrees(latitude, "NS"),
        longitude=degrees(longitude, "EW"),
        allow=allow or None,
        language=language,
        formats=formats or (),
        forget=forget or (),
        confirmed_only=confirmed_only,
        exact_coordinates=exact_coordinates,
        withhold=withhold or None,
        first_day=first_day,
        last_day=last_day,
        only_sites=only_sites or None,
        occasion=occasion,
    )


@shared.with_flags(options=_table_flags)
def scan(
    sources: Annotated[list[Path], Argument(metavar="PATH...", help="Recordings, or folders or buckets of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where results go. An existing scan there is resumed.")],
    model: Annotated[
        list[Path] | None,
        Option(metavar="NAME", help="A model's name or path. Default: the scan's own, or else birdnet-3."),
    ] = None,
    *,
    options: "TableOptions",
    overlap: Annotated[float | None, Option(help="The overlap between windows, in seconds. Default: 0.")] = None,
    channel: Annotated[int | None, Option(min=1, help="Scan only this channel, counted from 1.")] = None,
    embeddings: Annotated[
        bool | None, Option(help="Store embeddings for adapt and search (default). The flag also adds missing ones.")
    ] = None,
    only_these: Annotated[
        bool, Option("--only-these", help="Leave earlier folders, cards and deleted files out of the tables.")
    ] = False,
    shard: Annotated[str | None, Option(metavar="I/N", help="Scan only the I-th of N parts of the files.")] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, help="Default: one for each core.")] = None,
    device: shared.OnDevice = "auto",
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Score on the workers of this Dask scheduler, or scheduler file.")
    ] = None,
) -> None:
    """Find the birds in an archive of recordings."""
    from ..scan import scan_audio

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
        cluster=cluster,
        device=device,
    )


@shared.with_flags(options=_table_flags)
def tables(scan: Scan, *, options: "TableOptions") -> None:
    """Rewrite a scan's tables from its stored scores."""
    from ..scan.tables import rebuild_tables

    rebuild_tables(scan, options)


@shared.with_flags(options=_table_flags)
def merge(
    shards: Annotated[list[Path], Argument(metavar="DIR...", help="The shards' folders, or their parent folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the whole scan goes.")],
    *,
    options: "TableOptions",
) -> None:
    """Join the shards of a scan."""
    from ..scan.shards import merge_shards

    merge_shards(shards, out, options)


@shared.with_flags(options=_table_flags)
def import_results(
    sources: Annotated[list[Path], Argument(metavar="PATH...", help="Result tables, and folders of them or of audio.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the scan goes. Earlier imports there are kept.")],
    model: Annotated[
        list[Path] | None, Option(metavar="NAME", help="The model that gave the results, such as birdnet-2.4.")
    ] = None,
    *,
    options: "TableOptions",
) -> None:
    """Make a scan from BirdNET-Analyzer's or Kaleidoscope's results."""
    from ..review import result_import

    result_import.import_results(sources, out, options, model=shared.only(model) if model else None)


def import_quickly(package: str) -> None:
    """Import a subpackage with garbage collection off, as it finds nothing there and takes a sixth of start-up."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts threads that only spin
    if f"fieldmark.{package}" not in sys.modules:
        gc.disable()
        try:
            import_module(f"..{package}", __package__)
            gc.freeze()
        finally:
            gc.enable()


def degrees(text: str | None, sides: str) -> float | None:
    """Parse an optional latitude (`sides` is "NS") or longitude ("EW") into signed degrees."""
    if text is None:
        return None
    from ..scan.origin import parse_degrees

    return parse_degrees(text, sides)


def clips(
    scan: Scan,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: a folder in SCAN.")] = None,
    per_species: Annotated[int, Option(min=1, max=1000, help="How many clips per species and site.")] = 3,
    unlikely: Annotated[bool, Option("--unlikely", help="Cut from unlikely.csv, to check for rarities.")] = False,
    each: Annotated[
        str | None, Option(metavar="day|night", help="For a short species list: the best of each, whatever the score.")
    ] = None,
    keep_speech: KeepSpeech = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace clips even if recordings are missing.")] = False,
) -> None:
    """Cut the best clips of each species and site."""
    from ..review.best_clips import write_clips

    write_clips(
        scan, out, per_species=per_species, unlikely=unlikely, each=each, keep_speech=keep_speech, overwrite=overwrite
    )


def open_(
    scan: Scan,
    min_score: MinScore = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1; 0 takes a free one.")] = 0,
    browser: Annotated[bool, Option(help="Start the browser, or only print the address.")] = True,
) -> None:
    """Listen to a scan in the browser, and correct it."""
    from ..review.server import open_scan

    open_scan(scan, min_score=min_score, port=port, browser=browser)


def report(
    scan: Scan,
    per_species: Annotated[int, Option(min=0, max=1000, help="How many clips of each species to check.")] = 20,
    min_score: MinScore = None,
    keep_speech: KeepSpeech = False,
    fresh: Annotated[bool, Option("--fresh", help="Drop the clips of earlier reports.")] = False,
    client: Annotated[bool, Option("--client", help="Write the graded list, plots and methods as one file.")] = False,
) -> None:
    """Write a page of clips for a colleague to judge, or a report for a client."""
    if client:
        from ..review.client_report import write_client_report

        if min_score is not None:
            raise UserError(f"A client's report follows the tables. First run: fieldmark tables {scan} --min-score X")
        write_client_report(scan, keep_speech=keep_speech)
        return
    from ..review.report import write_report

    write_report(scan, per_species=per_species, min_score=min_score, keep_speech=keep_speech, fresh=fresh)


def review(
    scan: Scan,
    verdicts: Annotated[
        list[Path] | None,
        Argument(metavar="[VERDICTS]...", help="Files that a report saved, validated Raven tables, or other scans."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: SCAN/review.")] = None,
    precision: Annotated[float, Option(help="The share of detections that should be right.")] = 0.9,
    keep_speech: KeepSpeech = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Store verdicts in a scan, and derive thresholds and training clips."""
    from ..review.review import review_verdicts

    out = out or scan / "review"
    review_verdicts(scan, verdicts or (), out, wanted_precision=precision, keep_speech=keep_speech, overwrite=overwrite)


def adapt(
    model: Annotated[list[Path], Option("--model", metavar="MODEL", help="The model to start from.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the adapted model goes.")],
    data: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Labelled soundscapes, or a folder of clips for each class. Repeatable."),
    ] = None,
    scans: Annotated[
        list[Path] | None, Option("--scan", metavar="SCAN", help="A scan whose verdicts to learn from. Repeatable.")
    ] = None,
    labels: shared.Labels = None,
    label_column: shared.LabelColumn = None,
    device: shared.OnDevice = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Fit a model to your own sites and labels, in minutes."""
    from ..adapt.job import adapt_model

    adapt_model(
        shared.only(model),
        out,
        data=data or (),
        scans=scans or (),
        labels=labels,
        label_column=label_column,
        device=device,
        overwrite=overwrite,
    )


def apply(
    scan: Scan,
    model: Annotated[list[Path] | None, Option("--model", metavar="DIR", help="The folder that adapt wrote.")] = None,
    undo: Annotated[bool, Option("--undo", help="Go back to the model that made the scan.")] = False,
) -> None:
    """Rescore a scan with an adapted model, without its audio."""
    if bool(model) == undo:
        raise UserError("Give either --model DIR or --undo.")
    from ..adapt.applying import apply_model

    apply_model(scan, shared.only(model) if model else None)


def search(
    scan: Scan,
    like: Annotated[
        list[str], Option(metavar="CLIP", help="A clip, or FILE@SECONDS for a window of the scan. Repeatable.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The table to write.")],
    top: Annotated[int, Option(min=1, max=1_000_000, metavar="N", help="How many windows to list.")] = 100,
    model: Annotated[
        Path | None, Option("--model", metavar="MODEL", help="The scan's model, if it has moved since.")
    ] = None,
    device: shared.OnDevice = "auto",
) -> None:
    """Find the sounds in a scan that are most similar to given clips."""
    from ..adapt.search import search_scan

    search_scan(scan, like, out, top=top, model=model, device=device)


def models(
    fetch: Annotated[
        list[str] | None, Option(metavar="NAME", help="Fetch a model and its range model now, for offline use.")
    ] = None,
) -> None:
    """List the pretrained models, or fetch them in advance."""
    names = [name.casefold() for name in fetch or ()]
    if unknown := [name for name in names if name not in PUBLISHED]:
        suggestion = did_you_mean(unknown[0], PUBLISHED)
        raise UserError(f"There is no model '{unknown[0]}'.{suggestion} There are: {', '.join(PUBLISHED)}.")
    for name in names:
        _fetch(name)
    print(_format_model_table())


def _fetch(name: str) -> None:
    """Download a model and its range model, and open them to check their tensors and do any conversion."""
    from ..models.ranges import published_range_model
    from ..models.registry import NamedModel

    NamedModel(Path(name)).open_audio_model("cpu", 1)
    published_range_model(name)


def _format_model_table() -> str:
    from ..models.download import CACHE_VARIABLE, cache_folder, is_cached, megabytes
    from .info import format_table

    rows = [("name", "classes", "size", "licence", "cached", "")]
    for name, model in PUBLISHED.items():
        cached = "yes" if all(map(is_cached, model.files)) else "no"
        if cached == "yes" and model.range_file and not is_cached(model.range_file):
            cached = "without its range model"
        about = f"{model.title}: {model.summary}"
        rows.append((name, f"{model.classes:,}", megabytes(model.files), model.licence, cached, about))
    return "\n".join(
        [
            format_table(rows),
            "",
            "Give a name as --model or as teacher. It is fetched when first used, or in advance with --fetch NAME.",
            f"The cache is {cache_folder()}; set {CACHE_VARIABLE} to move it.",
        ]
    )
