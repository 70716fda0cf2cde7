"""From a file's bytes to a table's rows as text: the limits, the header, and where each row ends."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.logging import log
from ..errors import UserError, some

if TYPE_CHECKING:
    from bs4.dammit import UnicodeDammit

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 30
MAX_TABLE_BYTES = 1_000_000_000
MAX_LINES = 10_000_000
MAX_QUOTED_LINES = 1000
BLOCK_BYTES = 2**20
NOT_TEXT = "is not a text file. From a spreadsheet, save it as 'CSV UTF-8'."


def read_text(path: Path) -> str:
    _check_exists(path)
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than {MAX_TABLE_BYTES / 1e9:g} GB, the limit for a table.")
    content = path.read_bytes()
    if len(content) > MAX_LINES and max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise UserError(f"{path} has more than {MAX_LINES:,} lines, the limit for a table.")
    return _as_text(path, content)


def read_lines(path: Path) -> list[str]:
    return io.StringIO(read_text(path), newline=None).readlines()


def split_lines(text: str) -> list[str]:
    """With their endings, as a quoted cell may hold one."""
    return io.StringIO(text, newline="").readlines() if "\r" in text else re.findall(r".*\n|.+", text)


def first_lines(path: Path) -> list[str]:
    _check_exists(path)
    with path.open("rb") as file:
        return split_lines(_as_text(path, file.read(BLOCK_BYTES)))


def stream_lines(path: Path) -> Iterator[str]:
    """The lines of a file of any size, with their endings."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES), b"")
        telling = next((block for block in blocks if not block.isascii()), b" ")
    whole_characters = telling + bytes(-len(telling) % 4)
    try:
        with path.open(encoding=_decoded(whole_characters).original_encoding or "utf-8", newline="") as text:
            yield text.readline().removeprefix("\N{BYTE ORDER MARK}")
            for line in text:
                if "\0" in line:
                    raise UserError(f"{path} {NOT_TEXT}")
                yield line
    except UnicodeDecodeError:
        raise UserError(f"{path} mixes text encodings. From a spreadsheet, save it as 'CSV UTF-8'.") from None


def plain_title(title: str) -> str:
    return "".join(filter(str.isalnum, title.casefold()))


def find_header(lines: Sequence[str], required: Sequence[str]) -> tuple[int, str] | None:
    """How many lines stand above the header, and its separator."""
    wanted = set(map(plain_title, required))
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if wanted <= set(map(plain_title, line.split(separator))):
                return number, separator
    return None


def require_header(path: Path, lines: Sequence[str], required: Sequence[str]) -> tuple[int, str]:
    found = find_header(lines, required)
    if found is None:
        start = next((line.strip() for line in lines if line.strip()), None)
        seen = f"It starts with: {start[:120]}" if start else "It is empty."
        raise UserError(f"{path} needs a header with the columns {some(required)}. {seen}")
    return found


def split_row(path: Path, line: int, row: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([row], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a quote missing?") from None


def numbered_rows(path: Path, lines: Iterable[str], skipped: int, separator: str) -> Iterator[tuple[int, str]]:
    """The header and each row that is not empty, with the line that it starts on. `lines` start at the header.

    pandas tells no line numbers, and takes whatever lies between two stray quotes for one cell.
    """
    cell = rf'(?: *+"(?:[^"]++|"")*+"|(?! *"))[^{separator}]*+'
    is_closed = re.compile(rf"{cell}(?:[{separator}]{cell})*+").fullmatch
    filler = f'{separator}" \t\r\n\N{NO-BREAK SPACE}'
    numbered = enumerate(lines, skipped + 1)
    width = 0
    for number, row in numbered:
        if '"' in row and not is_closed(row):
            parts = [row]
            while len(parts) == 1 or not is_closed(f'"{parts[-1]}'):
                following = next(numbered, None)
                if following is None or len(parts) > MAX_QUOTED_LINES:
                    raise UserError(f'{path}, line {number}: a quote (") opens and is not closed. Close or remove it.')
                parts.append(following[1])
            _check_no_row_is_swallowed(path, number, parts, separator, width)
            row = "".join(parts)
        row = row.rstrip("\r\n")
        if not width:
            width = len(split_row(path, number, row, separator))
        elif not row.lstrip(filler) and ('"' not in row or not any(split_row(path, number, row, separator))):
            continue
        elif row.count(separator) >= width and any((cells := split_row(path, number, row, separator))[width:]):
            raise UserError(f"{path}, line {number}: {len(cells)} cells under {width} columns; is a quote missing.")
        yield number, row


def _check_no_row_is_swallowed(path: Path, number: int, parts: Sequence[str], separator: str, width: int) -> None:
    """A spreadsheet's cell may hold line breaks. Lines that look like rows by themselves point to stray quotes."""
    problem = (
        f'{path}, line {number}: a quote (") opens, and makes one cell of all up to line {number + len(parts) - 1}'
    )
    counts = [part.count(separator) + 1 for part in parts]
    if sum(count >= (width or 2) for count in counts) > 1:
        raise UserError(f"{problem}, though those look like rows. Remove the quotes, or the cell's line breaks.")
    cells = split_row(path, number, "".join(parts), separator)
    if any(separator in cell and len(cell.splitlines()) > 1 for cell in cells):
        log.warning(f"{problem}. If those are rows, remove the quotes.")


def _check_exists(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")


def _as_text(path: Path, content: bytes) -> str:
    text = _decoded(content).unicode_markup if content else ""
    if text is None or "\0" in text:
        raise UserError(f"{path} {NOT_TEXT}")
    return text


def _decoded(content: bytes) -> "UnicodeDammit":
    from bs4.dammit import UnicodeDammit  # slow to import, and a plain scan reads no table

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
