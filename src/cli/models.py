"""The command that lists the models with a name, and fetches them ahead."""

from typing import Annotated

from typer import Option

from ..errors import UserError, did_you_mean
from ..models.published import PUBLISHED


def models(
    fetch: Annotated[
        list[str] | None, Option(metavar="NAME", help="Fetch it and its range model now, for use with no network.")
    ] = None,
) -> None:
    """List the pretrained models, or fetch them ahead."""
    names = [name.casefold() for name in fetch or ()]
    if unknown := [name for name in names if name not in PUBLISHED]:
        suggestion = did_you_mean(unknown[0], PUBLISHED)
        raise UserError(f"There is no model '{unknown[0]}'.{suggestion} There are: {', '.join(PUBLISHED)}.")
    for name in names:
        _fetch(name)
    print(_listing())


def _fetch(name: str) -> None:
    """Opening them checks their tensors, and converts what needs it."""
    from pathlib import Path

    from ..models.named import NamedModel
    from ..models.ranges import published_range_model

    NamedModel(Path(name)).open_audio_model("cpu", 1)
    published_range_model(name)


def _listing() -> str:
    from ..models.cache import CACHE_VARIABLE, cache_folder
    from ..models.fetching import is_cached, megabytes

    rows = [("name", "classes", "size", "licence", "cached", "")]
    for name, model in PUBLISHED.items():
        cached = "yes" if all(map(is_cached, model.files)) else "no"
        if cached == "yes" and model.range_file and not is_cached(model.range_file):
            cached = "without its range model"
        about = f"{model.title}: {model.summary}"
        rows.append((name, f"{model.classes:,}", megabytes(model.files), model.licence, cached, about))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(
        [
            *lines,
            "",
            "Give a name as --model or as teacher. It is fetched when first used, or ahead with --fetch NAME.",
            f"The cache is {cache_folder()}; {CACHE_VARIABLE} moves it.",
        ]
    )


COMMANDS = (models,)
