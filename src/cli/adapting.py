"""Commands that learn from what someone has listened to."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import UserError
from . import options as shared
from .scanning import Scan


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
    """Give a scan an adapted model's scores, without its audio."""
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
    top: Annotated[int, Option(min=1, max=1_000_000, metavar="N", help="How many windows to give.")] = 100,
    model: Annotated[
        Path | None, Option("--model", metavar="MODEL", help="The scan's model, if it has moved since.")
    ] = None,
    device: shared.OnDevice = "auto",
) -> None:
    """Find the sounds in a scan that are most like some clips."""
    from ..adapt.search import search_scan

    search_scan(scan, like, out, top=top, model=model, device=device)


COMMANDS = (adapt, apply, search)
