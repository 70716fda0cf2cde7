"""A user's list of species: one on each line, by code, scientific name, common name or BirdNET label."""

from collections.abc import Sequence
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, described_misses, from_label, match
from ..errors import UserError
from .tables import has_columns, read_lines, read_table

CODE_COLUMNS = ("ebird_code", "primary_label", "species_code")
SCIENTIFIC_COLUMNS = ("sci_name", "scientific_name")
COMMON_COLUMNS = ("common_name", "primary_com_name", "english_name", "species")


def read_species_list(path: Path) -> tuple[Species, ...]:
    """A table with a column of codes or names, such as train.csv or a run's species.csv, works too."""
    if key := next(
        (name for name in CODE_COLUMNS + SCIENTIFIC_COLUMNS + COMMON_COLUMNS if has_columns(path, name)), None
    ):
        table = read_table(path, key)
        columns = (table.filled(key), table.optional(*SCIENTIFIC_COLUMNS), table.optional(*COMMON_COLUMNS))
        listed = [Species(*names) for names in zip(*columns, strict=True)]
    else:
        lines = (line.strip().strip(",;").strip('"').strip() for line in read_lines(path))
        listed = [from_label(line) for line in lines if line and not line.startswith("#")]
    if not listed:
        raise UserError(f"{path} names no species.")
    return tuple({species.code: species for species in listed}.values())


def species_on_list(asked: Sequence[Species], offered: Sequence[Species], known: Sequence[Species]) -> list[Species]:
    """Those `offered` that a user's list asks for. It may give a bare name, and the `known` entry has the others."""
    named = [species if at is None else known[at] for species, at in zip(asked, match(asked, known), strict=True)]
    found = [a if a is not None else b for a, b in zip(match(asked, offered), match(named, offered), strict=True)]
    if absent := [species for species, at in zip(asked, found, strict=True) if at is None]:
        where = "models" if offered is known else "data"
        log.warning(f"on the species list, but not in the {where}: {described_misses(absent, offered)}")
    return [offered[at] for at in sorted({at for at in found if at is not None})]
