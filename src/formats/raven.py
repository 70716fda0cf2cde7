"""Sounds that people marked in Raven or Audacity."""

from dataclasses import dataclass
from math import isfinite, isnan
from pathlib import Path

from ..errors import UserError, some
from ..media.audio import stem_of
from .tables import Table, has_columns, parse_number, read_lines, read_table

BEGIN = "Begin Time (s)"
END = "End Time (s)"
SPECIES_COLUMNS = (
    "Species Code", "eBird Code", "Species", "Scientific Name", "Common Name", "Annotation", "Label", "Class",
)  # fmt: skip


@dataclass(frozen=True)
class Mark:
    """`file` is the recording's name where the table gives one."""

    start_s: float
    end_s: float
    label: str
    file: str = ""


def is_label_file(path: Path) -> bool:
    """Whether a text file is in one of the two formats. An empty one is a recording without birds."""
    if not path.stat().st_size:
        return True
    starts = [line.split("\t")[:2] for line in read_lines(path)[:30] if line.strip()]
    timed = any(len(cells) == 2 and not any(isnan(parse_number(cell)) for cell in cells) for cells in starts)
    return not starts or timed or has_columns(path, BEGIN)


def read_marks(path: Path, label_column: str | None = None) -> list[Mark]:
    """A Raven selection table or Audacity labels. A selection that is listed once per view counts once."""
    if not path.stat().st_size:
        return []
    marks = (
        _read_raven(read_table(path, BEGIN, END), label_column) if has_columns(path, BEGIN) else _read_audacity(path)
    )
    return list(dict.fromkeys(marks))


def _read_raven(table: Table, label_column: str | None) -> list[Mark]:
    if not table.rows:
        return []
    present = [name for name in ([label_column] if label_column else SPECIES_COLUMNS) if table.title(name)]
    if not present:
        raise UserError(
            f"{table.path} has no column called {label_column or 'Species or Annotation'}. "
            f"Say which holds the species with --label-column: {some(filter(None, table.header), 20)}."
        )
    labels = next((cells for cells in map(table.optional, present) if any(cells)), table.optional(present[0]))
    files = table.optional("Begin File", "Begin Path")
    offsets = table.optional("File Offset (s)")
    marks = []
    for at, (begin, end) in enumerate(zip(table.filled(BEGIN), table.filled(END), strict=True)):
        start_s = table.number(at, begin)
        end_s = table.number(at, end)
        if not 0 <= start_s <= end_s:
            raise table.error(at, f"a selection cannot run from {begin} to {end} s")
        if offsets[at]:  # over a sequence of files, Begin Time counts from the first file's start
            start_s, end_s = (offset_s := table.number(at, offsets[at])), offset_s + end_s - start_s
        elif files[at] != files[0]:
            raise table.error(at, "the table spans several files, so it needs Raven's File Offset (s) column")
        marks.append(Mark(start_s, end_s, labels[at], stem_of(files[at])))
    return marks


def _read_audacity(path: Path) -> list[Mark]:
    marks = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip() or line.lstrip('" ').startswith("\\"):  # the frequency range of the label above
            continue
        start, end, label, *_ = (cell.strip().strip('"') for cell in [*line.split("\t"), "", ""])
        start_s = parse_number(start)
        end_s = parse_number(end)
        if not (0 <= start_s <= end_s and isfinite(end_s)):
            raise UserError(
                f"{path}, line {number}: Audacity labels are start, end and label, separated by tabs, "
                f"and a Raven table has the column {BEGIN}. This is neither: {line.strip()[:80]}"
            )
        marks.append(Mark(start_s, end_s, label))
    return marks
