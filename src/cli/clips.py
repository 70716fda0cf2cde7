"""The command that cuts a survey's clips."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

KeepSpeech = Annotated[bool, Option("--keep-speech", help="Also write the clips that hold speech.")]


def clips(
    scan: Annotated[Path, Argument(metavar="SCAN", help="The folder that scan wrote.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: SCAN/clips, or SCAN/unlikely_clips.")] = None,
    per_species: Annotated[int, Option(min=1, max=1000, help="How many of each species at each site.")] = 3,
    unlikely: Annotated[bool, Option("--unlikely", help="Cut those of unlikely.csv, to check for rarities.")] = False,
    keep_speech: KeepSpeech = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace clips although recordings are missing.")] = False,
) -> None:
    """Cut the best clips of each species and site."""
    from ..review.best_clips import write_clips

    write_clips(scan, out, per_species=per_species, unlikely=unlikely, keep_speech=keep_speech, overwrite=overwrite)


COMMANDS = (clips,)
