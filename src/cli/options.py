"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..errors import UserError

Data = Annotated[Path | None, Option(metavar="DIR", help="The data folder. Default: the paths in params.py.")]
Models = Annotated[
    list[Path],
    Option(
        "--model",
        metavar="MODEL",
        help="A name from `fieldmark models`, a run, an export or a model's file. Repeat for more.",
    ),
]
SpeciesList = Annotated[Path | None, Option("--species", metavar="FILE", help="Answer for these species only.")]
# Not `schema.Device`, whose module is slow for --help. mypy holds the two together.
OnDevice = Annotated[Literal["auto", "cpu", "cuda", "mps"], Option("--device", help="Where networks run.")]
Labels = Annotated[
    Path | None, Option(metavar="PATH", help="A table of labels, or a folder of Raven or Audacity files.")
]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The Raven column that names the species.")]
Threshold = Annotated[float | None, Option(help="The least score that names a species.")]
TopN = Annotated[int | None, Option(help="The most species in a 5 s row.")]
NeighbourSum = Annotated[bool | None, Option(help="Also name what the windows on either side hold.")]
Smoothing = Annotated[float | None, Option(help="The weight of neighbouring windows, 0 to 1.")]
FileContext = Annotated[float | None, Option(help="The weight of a species' best window in the file, 0 to 1.")]
Weights = Annotated[
    str | None,
    Option(metavar="W,W...|oof", help="A blend weight for each --model, or oof to fit them on out-of-fold scores."),
]
ByRank = Annotated[bool, Option("--by-rank", help="Blend the models' ranks in place of their probabilities.")]
Shift = Annotated[
    float | None, Option(metavar="SECONDS", help="Also score windows shifted by this much, such as 2.5, and average.")
]
Fusion = Annotated[
    Literal["calibrated", "score"] | None, Option(help="How the image and audio models join. Default: the run's.")
]
Size = Annotated[int | None, Option(min=64, max=2048, help="The pixels that a detector sees. Default: its own.")]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"],
    Option(help="Of a detector's arithmetic. Its boxes are in fp32 either way."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result.")]


def only(models: list[Path]) -> Path:
    """Other commands take --model repeatedly, so one that does not must say so."""
    if len(models) > 1:
        raise UserError("This command takes one --model.")
    return models[0]
