"""Read and write CSV and similar tables. Every cell is read as text, so that codes such as `nan` or `0123` survive."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from math import isfinite, nan
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from ..common.logging import log
from ..common.storage import replacing
from ..errors import UserError, did_you_mean, some

if TYPE_CHECKING:
    from bs4.dammit import UnicodeDammit
    from pandas import DataFrame

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 30
MAX_TABLE_BYTES = 1_000_000_000
MAX_LINES = 10_000_000
MAX_QUOTED_LINES = 1000
BLOCK_BYTES = 2**20
NOT_TEXT = "is not a text file. From a spreadsheet, save it as 'CSV UTF-8'."
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
CHUNK_CELLS = 300_000
BREAKS_AS_SPACES = str.maketrans("\t\r\n", "   ")


@dataclass(frozen=True)
class Table:
    """A table of text cells. `lines` holds the line number of each row, for error messages."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    separator: str

    def title(self, *names: str) -> str | None:
        """Return the first of `names` that is a column, as the file spells it, or None if there is none."""
        titles = {plain_title(title): title for title in self.header}
        return next((titles[plain_title(name)] for name in names if plain_title(name) in titles), None)

    def optional(self, *names: str) -> list[str]:
        """Return the cells of the first of these columns that exists, or empty cells if none does."""
        name = self.title(*names)
        if name is None:
            return [""] * len(self.rows)
        positions = [column for column, title in enumerate(self.header) if plain_title(title) == plain_title(name)]
        if any(row[column] != row[positions[0]] for column in positions[1:] for row in self.rows):
            raise UserError(f"{self.path} has two columns called '{name}' that differ. Remove one.")
        return [row[positions[0]] for row in self.rows]

    def filled(self, name: str) -> list[str]:
        """Return the cells of a column, and raise UserError if one is empty."""
        cells = self.optional(name)
        if "" in cells:
            raise self.error(cells.index(""), f"'{name}' is empty")
        return cells

    def unique(self, name: str) -> list[str]:
        """Return the cells of a column, and raise UserError if one is empty or repeated."""
        cells = self.filled(name)
        seen = set()
        for row, cell in enumerate(cells):
            if cell in seen:
                raise self.error(row, f"{name} '{cell}' appears twice")
            seen.add(cell)
        return cells

    def number(self, row: int, cell: str) -> float:
        """Parse a cell as a finite number, or raise UserError with the line number of `row`."""
        # Where commas separate cells, the comma in a quoted "1,200" may group thousands.
        if self.separator == "," and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            raise self.error(row, f"the comma in '{cell}' may mark decimals or thousands; write it without")
        value = parse_number(cell)
        if not isfinite(value):
            raise self.error(row, f"'{cell}' is not a number")
        return value

    def seconds(self, row: int, cell: str) -> float:
        """Parse a time such as `00:01:05`, `1:05` or `65` as seconds."""
        if ":" not in cell:
            return self.number(row, cell)
        return sum(self.number(row, part) * 60**place for place, part in enumerate(reversed(cell.split(":"))))

    def warn_of_unknown(self, *known: str) -> None:
        """Warn about columns that are not among `known`, because a mistyped column would silently have no effect."""
        read = set(map(plain_title, known))
        absent = [name for name in known if self.title(name) is None]
        unknown = [title for title in self.header if plain_title(title) and plain_title(title) not in read]
        if unknown:
            named = (f"'{title}' is ignored.{did_you_mean(title.casefold(), absent)}" for title in unknown)
            log.warning(f"{self.path}: the column {' The column '.join(named)} Known columns: {', '.join(known)}.")

    def error(self, row: int, problem: str) -> UserError:
        """Return a UserError that reports a problem with the file name and the row's line number."""
        return UserError(f"{self.path}, line {self.lines[row]}: {problem}{'' if problem.endswith(('.', '?')) else '.'}")


def parse_number(cell: str) -> float:
    """Parse a number with a decimal point or comma. Return NaN for anything else."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return nan


def has_columns(path: Path, *required: str) -> bool:
    return _find_header(_first_lines(path), required) is not None


def read_header(path: Path, *required: str) -> Table | None:
    """Return a table's header without its rows, or None if it lacks the `required` columns."""
    return _open_table(path, required, _first_lines(path))[0] if has_columns(path, *required) else None


def read_table(path: Path, *required: str) -> Table:
    """Read the table whose header has the `required` columns, whatever its separator and letter case."""
    table, rows = _open_table(path, required, read_lines(path))
    for line, cells in rows:
        table.lines.append(line)
        table.rows.append(cells)
    return table


def read_chunks(
    path: Path, *required: str, keep: Sequence[str] = (), only_filled: str | None = None
) -> Iterator[Table]:
    """Yield a table of any size in one or more chunks, with the `required` columns and those of `keep` that exist.

    Rows are left out where the `only_filled` column, one of the `required`, is empty.
    """
    table, rows = _open_table(path, required, _stream_lines(path))
    titles = list(map(plain_title, table.header))
    wanted = set(map(plain_title, (*required, *keep)))
    columns = [i for i, title in enumerate(titles) if title in wanted]
    if only_filled:
        needed = [i for i, title in enumerate(titles) if title == plain_title(only_filled)]
        rows = (row for row in rows if any(row[1][i] for i in needed))
    size = CHUNK_CELLS // len(titles) + 1
    while True:
        chunk = list(islice(rows, size))
        header, *cells = ([row[i] for i in columns] for row in (table.header, *(row for _, row in chunk)))
        yield Table(path, header, cells, [line for line, _ in chunk], table.separator)
        if len(chunk) < size:
            return


def read_numbers(path: Path, key: str, *, ignored: Sequence[str] = ()) -> tuple[list[str], list[str], np.ndarray]:
    """Read a wide table of numbers. Return the unique `key` cells, the other titles, and the values (rows, titles).

    Columns that are `ignored` or have no title, such as the index that pandas writes, are left out.
    """
    table, rows = _open_table(path, [key], read_lines(path))
    left_out = set(map(plain_title, (key, *ignored)))
    columns = [i for i, title in enumerate(table.header) if title and plain_title(title) not in left_out]
    keys = [i for i, title in enumerate(table.header) if plain_title(title) == plain_title(key)]
    key_table = replace(table, header=[key] * len(keys))
    values: list[np.ndarray] = []
    for line, cells in rows:
        key_table.lines.append(line)
        key_table.rows.append([cells[i] for i in keys])
        numbers = np.full(len(columns), nan)
        with suppress(ValueError):
            numbers[:] = [float(cells[i]) for i in columns]
        if not np.isfinite(numbers).all():  # the row has decimal commas, or an invalid cell to report
            numbers[:] = [key_table.number(len(values), cells[i]) for i in columns]
        values.append(numbers)
    return key_table.unique(key), [table.header[i] for i in columns], np.reshape(values, (len(values), len(columns)))


def read_results(path: Path, numbers: Collection[str] = ()) -> "DataFrame":
    """Read a table that `write_table` wrote. Columns are text except `numbers`, in which empty and NA are missing."""
    import pandas as pd

    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    frame = pd.read_csv(path, dtype=str, na_filter=False, encoding="utf-8-sig").rename(columns=_unescape_cell)
    guard = f"^'(?=[{re.escape(''.join(FORMULA_STARTS))}])"
    for name in frame.columns:
        cells = frame[name].str.replace(re.compile(guard), "", regex=True)
        frame[name] = pd.to_numeric(cells.mask(cells.isin(["", "NA"]))) if name in numbers else cells
    return frame


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, verbatim: bool = False, separator: str = ","
) -> None:
    """Write a CSV file, escaping text that a spreadsheet would run as a formula. Competitions need it `verbatim`."""
    prepared = _escape_tsv_cell if separator == "\t" else _escape_cell
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(_NewlineWriter(file), lineterminator="\r\n", delimiter=separator)
        if header:
            writer.writerow(header if verbatim else map(prepared, header))
        writer.writerows(rows if verbatim else (map(prepared, row) for row in rows))


class _NewlineWriter:
    """A file wrapper that ends rows in LF. The csv module must write CRLF, or it would not quote a CR in a cell."""

    def __init__(self, file: TextIO) -> None:
        self.file = file

    def write(self, row: str) -> None:
        self.file.write(row[:-2] + "\n")


def _escape_cell(cell: object) -> object:
    """Prefix text that starts like a formula with an apostrophe. Round numbers to 5 decimals, and blank out NaN."""
    if isinstance(cell, float | int):
        return "" if cell != cell else round(cell, 5)
    return f"'{cell}" if str(cell).startswith(FORMULA_STARTS) else cell


def _escape_tsv_cell(cell: object) -> object:
    """Escape a cell, and replace its tabs and line breaks with spaces, because Raven and Audacity have no quoting."""
    cell = _escape_cell(cell)
    return cell if cell is None or isinstance(cell, float | int) else str(cell).translate(BREAKS_AS_SPACES)


def _clean_cell(cell: str) -> str:
    return _unescape_cell(cell.replace("\N{NO-BREAK SPACE}", " ").strip())


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_STARTS) else cell


# --- From bytes to rows


def read_lines(path: Path) -> list[str]:
    """Read a text file's lines, with their endings."""
    _check_exists(path)
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than {MAX_TABLE_BYTES / 1e9:g} GB, the limit for a table.")
    content = path.read_bytes()
    if len(content) > MAX_LINES and max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise UserError(f"{path} has more than {MAX_LINES:,} lines, the limit for a table.")
    return _decode_lines(path, content)


def _first_lines(path: Path) -> list[str]:
    _check_exists(path)
    with path.open("rb") as file:
        return _decode_lines(path, file.read(BLOCK_BYTES))


def _stream_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a file of any size, with their endings."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii()), b" ")
    whole_characters = sample + bytes(-len(sample) % 4)
    try:
        with path.open(encoding=_decode(whole_characters).original_encoding or "utf-8", newline="") as text:
            yield text.readline().removeprefix("\N{BYTE ORDER MARK}")
            for line in text:
                if "\0" in line:
                    raise UserError(f"{path} {NOT_TEXT}")
                yield line
    except UnicodeDecodeError:
        raise UserError(f"{path} mixes text encodings. From a spreadsheet, save it as 'CSV UTF-8'.") from None


def _find_header(lines: Sequence[str], required: Sequence[str]) -> tuple[int, str] | None:
    """Find the line that has the `required` columns. Return its index and its separator, or None."""
    wanted = set(map(plain_title, required))
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if wanted <= set(map(plain_title, line.split(separator))):
                return number, separator
    return None


def _open_table(
    path: Path, required: Sequence[str], lines: Iterable[str]
) -> tuple["Table", Iterator[tuple[int, list[str]]]]:
    """Find the header. Return an empty table with that header, and an iterator of (line number, cells) for the rows."""
    start = _first_lines(path)
    if (location := _find_header(start, required)) is None:
        first = next((line.strip() for line in start if line.strip()), None)
        seen = f"It starts with: {first[:120]}" if first else "It is empty."
        raise UserError(f"{path} needs a header with the columns {some(required)}. {seen}")
    skipped, separator = location
    rows = _parse_rows(path, islice(lines, skipped, None), skipped + 1, separator)
    _, header = next(rows)
    return Table(path, header, [], [], separator), (row for row in rows if row[1] != header)


def _parse_rows(path: Path, lines: Iterable[str], number: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for the header on line `number`, then each non-empty row, padded to equal width."""
    row_lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            if len(row_lines) > MAX_QUOTED_LINES:
                break
            yield line
        if row_lines:  # csv.reader only asks for another line of a row inside quotes
            raise UserError(f'{path}, line {number}: a quote (") opens and is not closed. Close or remove it.')

    csv.field_size_limit(MAX_TABLE_BYTES)
    width = 0
    for cells in csv.reader(recorded(), delimiter=separator, skipinitialspace=True):
        if len(row_lines) > 1:
            _check_stray_quotes(path, number, row_lines, cells, separator, width)
        is_plain = len(row_lines) == 1 and "'" not in row_lines[0] and "\N{NO-BREAK SPACE}" not in row_lines[0]
        cells = list(map(str.strip if is_plain else _clean_cell, cells))
        width = width or len(cells)
        if any(cells[width:]):
            raise UserError(f"{path}, line {number}: {len(cells)} cells under {width} columns. Is a quote missing?")
        if any(cells):
            yield number, cells[:width] + [""] * (width - len(cells))
        number += len(row_lines)
        row_lines.clear()


def _check_stray_quotes(
    path: Path, number: int, lines: Sequence[str], cells: Sequence[str], separator: str, width: int
) -> None:
    """Raise UserError or warn if a cell of several lines looks like separate rows between stray quotes."""
    problem = f'{path}, line {number}: a quote (") starts a cell that continues up to line {number + len(lines) - 1}'
    if sum(line.count(separator) + 1 >= (width or 2) for line in lines) > 1:
        raise UserError(f"{problem}, but those lines look like rows. Remove the quotes, or the cell's line breaks.")
    if any(separator in cell and len(cell.strip().splitlines()) > 1 for cell in cells):
        log.warning(f"{problem}. If those are rows, remove the quotes.")


def plain_title(title: str) -> str:
    """Normalise a column title to lower-case letters and digits, for comparison."""
    return "".join(filter(str.isalnum, title.casefold()))


def _check_exists(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")


def _decode_lines(path: Path, content: bytes) -> list[str]:
    text = _decode(content).unicode_markup if content else ""
    if text is None or "\0" in text:
        raise UserError(f"{path} {NOT_TEXT}")
    return io.StringIO(text, newline="").readlines()


def _decode(content: bytes) -> "UnicodeDammit":
    from bs4.dammit import UnicodeDammit  # slow to import, and a plain scan reads no table

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
