"""The command line. Each command imports its job when it runs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .errors import UserError, first_line

app = typer.Typer(
    help="Identify birds in field recordings. Start with `fieldmark demo`. `train` may be left out.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[Path | None, Option(metavar="DIR", help="The data folder. Default: the paths in params.py.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result.")]
TRAIN_FLAGS = ("--config", "--data", "--out", "--set", "--overwrite")


@app.command()
def train(
    config: Annotated[str, Option(metavar="NAME", help="A config in configs.py.")],
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="Default: OUTPUT_PATH/NAME.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Change a field. Repeat for more.")
    ] = None,
    more_changes: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a config into a run folder."""
    from .project import load_config, load_paths

    own_data = ["generated_data=false"] if data else []
    settings = load_config(config, [*own_data, *(changes or []), *(more_changes or [])])
    paths = load_paths(data)

    from .run_audio import train_audio

    train_audio(settings, paths, out or paths.output / config, name=config, overwrite=overwrite)


@app.command()
def init() -> None:
    """Write params.py and configs.py into the working folder."""
    from .project import USER_FILES, write_user_files

    written = write_user_files()
    for name in USER_FILES:
        print(f"Wrote {name}" if name in written else f"Kept the {name} that is here")


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].partition("=")[0] in TRAIN_FLAGS:
        arguments.insert(0, "train")
    try:
        app(arguments, prog_name="fieldmark")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:  # a full disk, a folder without permission
        where = f": {error.filename2 or error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or first_line(error)}{where}")
