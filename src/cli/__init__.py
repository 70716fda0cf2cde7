"""The command line. Each command imports its job when it runs, so that `--help` is quick."""

import io
import sys
from collections.abc import Callable
from copy import copy
from itertools import chain
from typing import Any

import typer
from typer.core import TyperGroup

from ..errors import UserError, first_line
from . import images, scanning, scoring, training

GROUPS: dict[str, tuple[Callable[..., None], ...]] = {
    "Compete on Kaggle, or train a model": (
        training.demo, training.init, training.download, training.train, training.runs, training.confidence,
        training.pseudo_label, scoring.evaluate, scoring.tune, scoring.submit, scoring.score, scoring.bundle,
        training.import_,
    ),
    "Survey with recorders": (
        scanning.scan, scanning.open_, scanning.tables, scanning.clips, scanning.report, scanning.review,
        scanning.adapt, scanning.apply, scanning.search, scanning.import_results, scanning.merge,
    ),
    "Watch a feeder": (images.detect, images.identify),
    "For all three": (scanning.models, training.info, training.export),
}  # fmt: skip


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, commands in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(_name_of(command).ljust(width), command.__doc__) for command in commands])


def _name_of(command: Callable[..., None]) -> str:
    return command.__name__.strip("_").replace("_", "-")


app = typer.Typer(
    cls=_GroupedHelp,
    help="Identify birds in field recordings, photos and video. `fieldmark COMMAND --help` lists a command's flags.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in chain(*GROUPS.values()):
    app.command(_name_of(command))(command)

IN_USE = (5, 32, 33)  # Windows' codes for a file that another program has open
FULL_INSTALL_ONLY = (
    "accelerate", "audiomentations", "huggingface_hub", "librosa", "resnest", "safetensors", "tensorboard", "timm",
    "torch", "torchvision",
)  # fmt: skip
TRAIN_FLAGS = ("--config", "--data", "--out", "--set", "--overwrite")


def _app_for(arguments: list[str]) -> typer.Typer:
    """Return an app with only the named command, as building every command's flags takes 5% of a scan's start-up."""
    named = [command for command in app.registered_commands if [command.name] == arguments[:1]]
    if not named:
        return app
    alone = copy(app)
    alone.registered_commands = named
    alone.callback()(lambda: None)  # or typer would not expect the command's name
    return alone


def main() -> None:
    """Run the command line, and report expected errors in one line instead of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape characters that its encoding lacks, as stderr does
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:]
    if arguments and arguments[0].partition("=")[0] in TRAIN_FLAGS:
        arguments.insert(0, "train")
    try:
        _app_for(arguments)(arguments, prog_name="fieldmark")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in FULL_INSTALL_ONLY:
            raise
        sys.exit(
            f"Error: this needs {package}, which the scan-only install lacks. To add it, run: pip install "
            '"fieldmark[train,vision]". To use a run without it, export the run on a full install first.'
        )
    except OSError as error:  # a full disk, a folder without permission
        where = f": {error.filename2 or error.filename}" if error.filename else ""
        where += ". If it is open in Excel or another program, close it." * (getattr(error, "winerror", 0) in IN_USE)
        sys.exit(f"Error: {error.strerror or first_line(error)}{where}")
