"""Commands for checking a scan by ear."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as shared
from .scanning import Scan


def report(
    scan: Scan,
    per_species: Annotated[int, Option(min=0, max=1000, help="How many clips of each species to check.")] = 20,
    min_score: Annotated[float | None, Option(help="Default: the thresholds of the scan's tables.")] = None,
) -> None:
    """Write a page that shows a scan, for checking it by ear."""
    from ..review.report import write_report

    write_report(scan, per_species=per_species, min_score=min_score)


def review(
    scan: Scan,
    verdicts: Annotated[list[Path], Argument(metavar="VERDICTS...", help="Files that the report saved.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: SCAN/review.")] = None,
    precision: Annotated[float, Option(help="The share of detections that should be right.")] = 0.9,
    overwrite: shared.Overwrite = False,
) -> None:
    """Turn verdicts into thresholds and training clips."""
    from ..review.job import review_verdicts

    review_verdicts(scan, verdicts, out or scan / "review", wanted_precision=precision, overwrite=overwrite)


COMMANDS = (report, review)
