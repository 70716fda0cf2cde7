"""Flags that several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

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
SpeciesList = Annotated[Path | None, Option("--species", metavar="FILE", help="Predict only the species in this file.")]
# This repeats `schema.Device`, whose import would slow down --help. mypy checks that the two agree.
OnDevice = Annotated[Literal["auto", "cpu", "cuda", "mps"], Option("--device", help="Where networks run.")]
Labels = Annotated[
    Path | None, Option(metavar="PATH", help="A table of labels, or a folder of Raven or Audacity files.")
]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The Raven column that names the species.")]
Fusion = Annotated[
    Literal["calibrated", "score"] | None, Option(help="How to fuse image and audio scores. Default: the run's.")
]
Size = Annotated[int | None, Option(min=64, max=2048, help="A detector's input size in pixels. Default: its own.")]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"],
    Option(help="A detector's floating-point precision. Its boxes are always fp32."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result.")]


def with_flags(**groups: Callable[..., object]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Let a command take groups of flags, each declared once as the parameters of a function.

    A parameter of the command that has a group's name is replaced by those flags, and receives the function's result.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def expanded(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{flag: given.pop(flag) for flag in signature(group).parameters})
            command(**given)

        parameters = [
            flag.replace(kind=flag.KEYWORD_ONLY)
            for param in signature(command).parameters.values()
            for flag in (signature(groups[param.name]).parameters.values() if param.name in groups else [param])
        ]
        expanded.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return expanded

    return decorate


def only(models: list[Path]) -> Path:
    """Return the single model, and refuse several, since users may expect --model to repeat as it does elsewhere."""
    if len(models) > 1:
        raise UserError("This command takes one --model.")
    return models[0]
