"""The one reader and writer of tables. Every cell is text, so that codes such as `nan` or `0123` survive."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import isfinite, nan
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from ..common.logging import log
from ..common.storage import replacing
from ..errors import UserError, did_you_mean
from . import table_text
from .table_text import MAX_TABLE_BYTES as MAX_TABLE_BYTES
from .table_text import plain_title
from .table_text import read_lines as read_lines
from .table_text import read_text as read_text

if TYPE_CHECKING:
    from pandas import DataFrame

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
CHUNK_CELLS = 300_000
BREAKS_AS_SPACES = str.maketrans("\t\r\n", "   ")


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    separator: str

    def title(self, *names: str) -> str | None:
        """The first of `names` that is a column, as the file spells it."""
        titles = {plain_title(title): title for title in self.header}
        return next((titles[plain_title(name)] for name in names if plain_title(name) in titles), None)

    def optional(self, *names: str) -> list[str]:
        """The first of these columns that exists, or empty cells."""
        name = self.title(*names)
        if name is None:
            return [""] * len(self.rows)
        positions = [at for at, title in enumerate(self.header) if plain_title(title) == plain_title(name)]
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

    def warn_of_unknown(self, *known: str) -> None:
        """Name the columns that nothing reads, as a mistyped one would have no effect."""
        read = set(map(plain_title, known))
        absent = [name for name in known if self.title(name) is None]
        unknown = [title for title in self.header if plain_title(title) and plain_title(title) not in read]
        if unknown:
            named = (f"'{title}' is ignored.{did_you_mean(title.casefold(), absent)}" for title in unknown)
            log.warning(f"{self.path}: the column {' The column '.join(named)} It may have: {', '.join(known)}.")

    def error(self, row: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.lines[row]}: {problem}{'' if problem.endswith(('.', '?')) else '.'}")


def parse_number(cell: str) -> float:
    """A number with a decimal point or comma; NaN for anything else."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return nan


def has_columns(path: Path, *required: str) -> bool:
    return table_text.find_header(table_text.first_lines(path), required) is not None


def read_table(path: Path, *required: str) -> Table:
    """Read the table whose header has the `required` columns, whatever its separator and letter case."""
    parser, rows = _open(path, required)
    return parser.table(list(rows), range(len(parser.header)))


def read_chunks(
    path: Path, *required: str, keep: Sequence[str] = (), only_filled: str | None = None
) -> Iterator[Table]:
    """A table of any size, in one part or more, each with the `required` columns and those of `keep` that exist.

    Rows are left out where the `only_filled` column, one of the `required`, is empty.
    """
    skipped, separator = table_text.require_header(path, table_text.first_lines(path), required)
    rows = table_text.numbered_rows(path, islice(table_text.stream_lines(path), skipped, None), skipped, separator)
    parser = _Parser(path, separator, *next(rows))
    wanted = set(map(plain_title, (*required, *keep)))
    columns = [at for at, title in enumerate(parser.header) if plain_title(title) in wanted]
    size = CHUNK_CELLS // len(parser.header) + 1
    while True:
        chunk = list(islice(rows, size))
        yield parser.table(chunk, columns, only_filled)
        if len(chunk) < size:
            return


def read_numbers(path: Path, key: str, *, ignored: Sequence[str] = ()) -> tuple[list[str], list[str], np.ndarray]:
    """A wide table of numbers: the unique cells of `key`, the other titles, and the values (rows, titles).

    Columns that are `ignored` or have no title, such as the index that pandas writes, are left out.
    """
    parser, numbered = _open(path, [key])
    rows = list(numbered)
    left_out = set(map(plain_title, (key, *ignored)))
    columns = [at for at, title in enumerate(parser.header) if title and plain_title(title) not in left_out]
    keys = [at for at, title in enumerate(parser.header) if plain_title(title) == plain_title(key)]
    titles = [parser.header[at] for at in columns]
    decimal = "," if parser.separator != "," and any("," in row for _, row in rows) else "."
    frame = parser.frame(rows, sorted(keys + columns), header=0, dtype=dict.fromkeys(keys, object), decimal=decimal)
    numbers = frame[columns]
    if all(dtype.kind in "fi" for dtype in numbers.dtypes) and np.isfinite(values := numbers.to_numpy(float)).all():
        cells = [list(map(_cleaned, row)) for row in frame[keys].to_numpy().tolist()]
        table = Table(path, [key] * len(keys), cells, [line for line, _ in rows], parser.separator)
    else:
        # Cell by cell, to name the one that is no number.
        table = parser.table(rows, range(len(parser.header)))
        values = np.array([[table.number(at, row[column]) for column in columns] for at, row in enumerate(table.rows)])
    return table.unique(key), titles, values.reshape(len(table.rows), len(titles))


def read_results(path: Path, numbers: Collection[str] = ()) -> "DataFrame":
    """A table that `write_table` wrote. Columns are text, apart from `numbers`, where empty and NA are missing."""
    import pandas as pd

    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    frame = pd.read_csv(path, dtype=str, na_filter=False, encoding="utf-8-sig").rename(columns=_unguarded)
    guard = f"^'(?=[{re.escape(''.join(FORMULA_STARTS))}])"
    for name in frame.columns:
        cells = frame[name].str.replace(re.compile(guard), "", regex=True)
        frame[name] = pd.to_numeric(cells.mask(cells.isin(["", "NA"]))) if name in numbers else cells
    return frame


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, verbatim: bool = False, separator: str = ","
) -> None:
    """Write a CSV in which no text starts a formula, unless a competition needs it `verbatim`."""
    prepared = _guarded_on_one_line if separator == "\t" else _guarded
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(_EndingInNewline(file), lineterminator="\r\n", delimiter=separator)
        if header:
            writer.writerow(header if verbatim else map(prepared, header))
        writer.writerows(rows if verbatim else (map(prepared, row) for row in rows))


class _Parser:
    """Splits the rows under one header into cells."""

    def __init__(self, path: Path, separator: str, line: int, header_row: str) -> None:
        self.path = path
        self.separator = separator
        self.header_row = header_row
        self.header = table_text.split_row(path, line, header_row, separator)

    def frame(self, rows: Sequence[tuple[int, str]], columns: Sequence[int], **options: Any) -> "DataFrame":
        import pandas as pd  # slow to import, and a plain scan reads no table

        return pd.read_csv(
            io.BytesIO("\n".join([self.header_row, *(row for _, row in rows), ""]).encode()),
            sep=self.separator,
            names=range(len(self.header)),
            usecols=columns,
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            na_filter=False,
            low_memory=False,
            **options,
        )

    def table(self, rows: Sequence[tuple[int, str]], columns: Sequence[int], only_filled: str | None = None) -> Table:
        table = Table(self.path, [self.header[at] for at in columns], [], [], self.separator)
        cells = self.frame(rows, columns, header=None, dtype=object).to_numpy()[1:]
        needed = [at for at, title in enumerate(table.header) if plain_title(title) == plain_title(only_filled or "")]
        kept = np.flatnonzero((cells[:, needed] != "").any(axis=1)).tolist() if only_filled else range(len(rows))
        for at in kept:
            row = list(map(_cleaned, cells[at].tolist()))
            if row != table.header and (not only_filled or any(row[column] for column in needed)):
                table.rows.append(row)
                table.lines.append(rows[at][0])
        return table


def _open(path: Path, required: Sequence[str]) -> tuple[_Parser, Iterator[tuple[int, str]]]:
    lines = table_text.split_lines(read_text(path))
    skipped, separator = table_text.require_header(path, lines, required)
    rows = table_text.numbered_rows(path, lines[skipped:], skipped, separator)
    return _Parser(path, separator, *next(rows)), rows


class _EndingInNewline:
    """The csv module quotes a carriage return only if its rows end in one, so they do until they are written."""

    def __init__(self, file: TextIO) -> None:
        self.file = file

    def write(self, row: str) -> None:
        self.file.write(row[:-2] + "\n")


def _guarded(cell: object) -> object:
    if isinstance(cell, float | int):
        return "" if cell != cell else round(cell, 5)
    return f"'{cell}" if str(cell).startswith(FORMULA_STARTS) else cell


def _guarded_on_one_line(cell: object) -> object:
    """Raven and Audacity know no quoting, so a tab or line break would split the cell."""
    cell = _guarded(cell)
    return cell if cell is None or isinstance(cell, float | int) else str(cell).translate(BREAKS_AS_SPACES)


def _cleaned(cell: str) -> str:
    return _unguarded(cell.replace("\N{NO-BREAK SPACE}", " ").strip())


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_STARTS) else cell
