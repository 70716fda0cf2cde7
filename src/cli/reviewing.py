"""Commands for checking a scan by ear."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as shared
from .clips import KeepSpeech
from .scanning import Scan

MinScore = Annotated[float | None, Option(help="A threshold for the page alone. Default: those of the scan's tables.")]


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
) -> None:
    """Write a page with a sample of a scan, to send to someone."""
    from ..review.report import write_report

    write_report(scan, per_species=per_species, min_score=min_score, keep_speech=keep_speech, fresh=fresh)


def review(
    scan: Scan,
    verdicts: Annotated[
        list[Path] | None,
        Argument(metavar="[VERDICTS]...", help="Files that a report saved, or other scans of the same audio."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: SCAN/review.")] = None,
    precision: Annotated[float, Option(help="The share of detections that should be right.")] = 0.9,
    keep_speech: KeepSpeech = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Store verdicts in a scan, and make thresholds and training clips of them."""
    from ..review.job import review_verdicts

    out = out or scan / "review"
    review_verdicts(scan, verdicts or (), out, wanted_precision=precision, keep_speech=keep_speech, overwrite=overwrite)


COMMANDS = (open_, report, review)
