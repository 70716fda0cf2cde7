"""Commands that learn from what someone has listened to."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as shared


def adapt(
    model: Annotated[list[Path], Option("--model", metavar="MODEL", help="The model to start from.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the adapted model goes.")],
    data: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Labelled soundscapes, or a folder of clips for each class. Repeatable."),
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
        labels=labels,
        label_column=label_column,
        device=device,
        overwrite=overwrite,
    )


COMMANDS = (adapt,)
