"""Read lists of species: a user's own, and the label files of published models."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, describe_missing, from_label, match_user_names
from ..errors import UserError
from .tables import Table, has_columns, read_lines, read_table

CODE_COLUMNS = ("ebird_code", "primary_label", "species_code")
SCIENTIFIC_COLUMNS = ("sci_name", "scientific_name", "latin_name")
COMMON_COLUMNS = ("common_name", "primary_com_name", "com_name", "english_name", "vernacular_name", "species")
NAME_COLUMNS = (*CODE_COLUMNS, *SCIENTIFIC_COLUMNS, *COMMON_COLUMNS, "species_name", "label", "name")

PERCH_HEADER = "inat2024_fsd50k"  # the header of Perch's label file


def read_species_list(path: Path) -> tuple[Species, ...]:
    """Read a file with one species per line, or a table with a column of codes or names, such as train.csv."""
    if key := name_column(path):
        listed = list(filter(None, species_in_table(read_table(path, key), key)))
    else:
        lines = (line.strip().strip(",;").strip('"').strip() for line in read_lines(path))
        listed = [from_label(line) for line in lines if line and not line.startswith("#")]
    if not listed:
        raise UserError(f"{path} names no species.")
    return tuple({species.code: species for species in listed}.values())


def name_column(path: Path) -> str | None:
    """Find the column of a table that names its species."""
    return next((name for name in NAME_COLUMNS if has_columns(path, name)), None)


def species_in_table(table: Table, key: str) -> list[Species | None]:
    """Return each row's species, or None where it names none."""
    rows = zip(table.optional(key), table.optional(*SCIENTIFIC_COLUMNS), table.optional(*COMMON_COLUMNS), strict=True)
    return [
        Species(name, scientific or from_label(name).scientific_name, common)
        if (name := code or scientific or common)
        else None
        for code, scientific, common in rows
    ]


def species_on_list(asked: Sequence[Species], offered: Sequence[Species], known: Sequence[Species]) -> list[Species]:
    """Return the `offered` species that a user's list asks for, and warn about entries that match none.

    An entry may be a single name, so it is also matched by the other names that its species has in `known`.
    """
    named = [
        species if i is None else known[i] for species, i in zip(asked, match_user_names(asked, known), strict=True)
    ]
    positions = [
        a if a is not None else b
        for a, b in zip(match_user_names(asked, offered), match_user_names(named, offered), strict=True)
    ]
    if absent := [species for species, i in zip(asked, positions, strict=True) if i is None]:
        where = "models" if offered is known else "data"
        log.warning(f"on the species list, but not in the {where}: {describe_missing(absent, offered)}")
    return [offered[i] for i in sorted({i for i in positions if i is not None})]


def read_text_labels(path: Path) -> tuple[Species, ...]:
    """Read BirdNET v2.4's labels, which have `Scientific name_Common name` on each line."""
    return tuple(Species(line, *line.split("_", 1)) for line in _nonblank_lines(path))


def read_perch_labels(path: Path) -> tuple[Species, ...]:
    names = (line.strip('"') for line in _nonblank_lines(path))
    return tuple(Species(name, name) for name in names if name != PERCH_HEADER)


def read_label_table(path: Path) -> Table:
    """Read BirdNET+'s labels, which have a row for each output."""
    return read_table(path, "scientific_name")


def species_in(table: Table) -> tuple[Species, ...]:
    """Return the species in a model's label table. A class without a unique eBird code uses its name as its code."""
    codes = table.optional("ebird_code")
    uses = Counter(codes)
    names = zip(codes, table.optional("scientific_name"), table.optional("common_name"), strict=True)
    return tuple(
        Species(code if code and uses[code] == 1 else scientific or common, scientific, common)
        for code, scientific, common in names
    )


def _nonblank_lines(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, read_lines(path))))
