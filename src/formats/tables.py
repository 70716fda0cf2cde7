"""The one reader and writer of tables. Every cell is text, so that codes such as `nan` or `0123` survive."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isfinite, nan
from pathlib import Path

from ..common.storage import replacing
from ..errors import UserError, some

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 30
MAX_TABLE_BYTES = 1_000_000_000
MAX_LINES = 10_000_000
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    separator: str

    def title(self, *names: str) -> str | None:
        """The first of `names` that is a column, as the file spells it."""
        titles = {_plain(title): title for title in self.header}
        return next((titles[_plain(name)] for name in names if _plain(name) in titles), None)

    def optional(self, *names: str) -> list[str]:
        """The first of these columns that exists, or empty cells."""
        name = self.title(*names)
        if name is None:
            return [""] * len(self.rows)
        positions = [at for at, title in enumerate(self.header) if _plain(title) == _plain(name)]
        if any(row[at] != row[positions[0]] for at in positions[1:] for row in self.rows):
            raise UserError(f"{self.path} has two columns called '{name}' that differ. Remove one.")
        return [row[positions[0]] for row in self.rows]

    def filled(self, name: str) -> list[str]:
        cells = self.optional(name)
        if "" in cells:
            raise self.error(cells.index(""), f"'{name}' is empty")
        return cells

    def unique(self, name: str) -> list[str]:
        cells = self.filled(name)
        seen = set()
        for row, cell in enumerate(cells):
            if cell in seen:
                raise self.error(row, f"{name} '{cell}' is there twice")
            seen.add(cell)
        return cells

    def number(self, row: int, cell: str) -> float:
        # Where commas separate cells, the comma in a quoted "1,200" may group thousands.
        if self.separator == "," and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            raise self.error(row, f"the comma in '{cell}' may mark decimals or thousands; write it without")
        value = parse_number(cell)
        if not isfinite(value):
            raise self.error(row, f"'{cell}' is not a number")
        return value

    def error(self, row: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.lines[row]}: {problem}{'' if problem.endswith(('.', '?')) else '.'}")


def parse_number(cell: str) -> float:
    """A number with a decimal point or comma; NaN for anything else."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return nan


def read_text(path: Path) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import, and a plain scan reads no table

    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than {MAX_TABLE_BYTES / 1e9:g} GB, the limit for a table.")
    content = path.read_bytes()
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise UserError(f"{path} has more than {MAX_LINES:,} lines, the limit for a table.")
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise UserError(f"{path} is not a text file. From a spreadsheet, save it as 'CSV UTF-8'.")
    return text


def has_columns(path: Path, *required: str) -> bool:
    return _find_header(read_lines(path), required) is not None


def read_table(path: Path, *required: str) -> Table:
    """Read the table whose header has the `required` columns, whatever its separator and letter case."""
    lines = read_lines(path)
    found = _find_header(lines, required)
    if found is None:
        start = next((line.strip() for line in lines if line.strip()), None)
        seen = f"It starts with: {start[:120]}" if start else "It is empty."
        raise UserError(f"{path} needs a header with the columns {some(required)}. {seen}")
    skipped, separator = found
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=False)
    try:
        table = Table(path, [cell.strip() for cell in next(reader)], [], [], separator)
        width = len(table.header)
        for raw in reader:
            cells = [_unguarded(cell.replace("\N{NO-BREAK SPACE}", " ").strip()) for cell in raw]
            if not any(cells) or cells == table.header:
                continue
            table.rows.append(cells[:width] + [""] * (width - len(cells)))
            table.lines.append(skipped + reader.line_num)
            if any(cells[width:]):
                raise table.error(-1, f"{len(cells)} cells under {width} columns; is a quote missing")
    except csv.Error as error:
        raise UserError(f"{path}, line {skipped + reader.line_num}: {error}. Is a quote missing?") from None
    return table


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, verbatim: bool = False, separator: str = ","
) -> None:
    """Write a CSV in which no text starts a formula, unless a competition needs it `verbatim`."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n", delimiter=separator)
        if header:
            writer.writerow(header if verbatim else map(_guarded, header))
        writer.writerows(rows if verbatim else (map(_guarded, row) for row in rows))


def read_lines(path: Path) -> list[str]:
    return io.StringIO(read_text(path), newline=None).readlines()


def _find_header(lines: Sequence[str], required: Sequence[str]) -> tuple[int, str] | None:
    wanted = set(map(_plain, required))
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if wanted <= set(map(_plain, line.split(separator))):
                return number, separator
    return None


def _plain(title: str) -> str:
    return "".join(filter(str.isalnum, title.casefold()))


def _guarded(cell: object) -> object:
    if isinstance(cell, float | int):
        return "" if cell != cell else round(cell, 5)
    return f"'{cell}" if str(cell).startswith(FORMULA_STARTS) else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_STARTS) else cell
