"""Sounds that people marked in Raven or Audacity."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite, isnan
from pathlib import Path

from ..common.species import Species, folded, from_label, is_unnamed, match
from ..errors import UserError, some
from .tables import Table, has_columns, parse_number, read_lines, read_table

BEGIN = "Begin Time (s)"
END = "End Time (s)"
SPECIES_COLUMNS = (
    "Species Code", "eBird Code", "Species", "Scientific Name", "Common Name", "Annotation", "Label", "Class",
)  # fmt: skip
# The titles of columns in which people check detections. Under the second, a no may mean that nobody has listened.
VERDICT_TITLE = re.compile(r"\b(valid(ation|ity)?|correct|verdict|true positive|tp|eval)\b", re.IGNORECASE)
CHECK_TITLE = re.compile(r"\b(validated|verified|confirmed)\b", re.IGNORECASE)
VALID = ("1", "1.0", "y", "yes", "t", "true", "tp", "right", "correct", "valid", "ok", "positive", "present")
NO = ("0", "0.0", "n", "no", "f", "false")
INVALID = ("-1", "fp", "wrong", "incorrect", "invalid", "negative", "absent", "rejected")
EMPTY = ("", "na", "n/a")
UNSURE = ("?", "u", "unsure", "uncertain", "unknown", "maybe")


@dataclass(frozen=True)
class Mark:
    """`file` is the recording's name or path, where the table gives one, and `end_file` the one that it ends in.

    Raven can open many files as one sound. `file_start_s` is where `file` begins in that sequence. It is None where
    the table does not say, and the times may then count from the start of an earlier file.
    `present` is False for a detection that someone has rejected, and None for one that is unchecked or in doubt.
    """

    start_s: float
    end_s: float
    label: str
    file: str = ""
    end_file: str = field(default="", compare=False)
    file_start_s: float | None = field(default=None, compare=False)
    cells: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # each column that may name the species
    present: bool | None = True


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
    return [_named(mark) for mark in {(mark, mark.cells): mark for mark in marks}.values()]


def labelled_for(marks: Mapping[str, Sequence[Mark]], species: Sequence[Species]) -> dict[str, tuple[Mark, ...]]:
    """Each recording's marks, labelled from the column that names these species, where a table has several."""
    choices = Counter(mark.cells for marked in marks.values() for mark in marked if len(mark.cells) > 1)
    names = list({cell for cells in choices for _, cell in cells if cell})
    found = match([from_label(name) for name in names], species)
    known = {name for name, at in zip(names, found, strict=True) if at is not None}
    matches: dict[tuple[str, ...], Counter[str]] = {}
    for cells, count in choices.items():
        matches.setdefault(tuple(dict(cells)), Counter()).update(
            {title: count for title, cell in cells if cell in known}
        )
    # A column that a person corrected may match a little less often than the one that a program wrote.
    chosen = {
        titles: next(title for title in titles if 2 * counts[title] >= max(counts.values(), default=0))
        for titles, counts in matches.items()
    }

    def relabelled(mark: Mark) -> Mark:
        cells = dict(mark.cells)
        return _named(replace(mark, label=cells[chosen[tuple(cells)]])) if len(cells) > 1 else mark

    return {name: tuple(map(relabelled, marked)) for name, marked in marks.items()}


def _read_raven(table: Table, label_column: str | None) -> list[Mark]:
    if not table.rows:
        return []
    present = [name for name in ([label_column] if label_column else SPECIES_COLUMNS) if table.title(name)]
    if not present:
        raise UserError(
            f"{table.path} has no column called {label_column or 'Species or Annotation'}. "
            f"Say which holds the species with --label-column: {some(filter(None, table.header), 20)}."
        )
    columns = {title: table.optional(title) for title in present if any(table.optional(title))}
    files = _files(table, "Begin")
    end_files = _files(table, "End")
    offsets = table.optional("File Offset (s)")
    verdicts = _verdicts(table)
    marks = []
    for at, (begin, end) in enumerate(zip(table.filled(BEGIN), table.filled(END), strict=True)):
        start_s = table.number(at, begin)
        end_s = table.number(at, end)
        if end_s < max(start_s, 0):
            raise table.error(at, f"a selection cannot run from {begin} to {end} s")
        if bool(files[at]) != bool(files[0]):
            raise table.error(at, "some selections name their file and some do not")
        file_start_s = None
        if offsets[at]:
            offset_s = table.number(at, offsets[at])
            file_start_s = start_s - offset_s
            end_s = offset_s + end_s - start_s
            start_s = offset_s
        start_s = max(start_s, 0.0)  # a box may be drawn past the edge
        end_s = max(end_s, 0.0)
        cells = tuple((title, column[at]) for title, column in columns.items())
        label = cells[0][1] if cells else ""
        marks.append(Mark(start_s, end_s, label, files[at], end_files[at], file_start_s, cells, verdicts[at]))
    return marks


def _verdicts(table: Table) -> list[bool | None]:
    """Say of each row whether its species is there. A person's mark needs no check, and a model's detection does."""
    unchecked = None if table.title("Confidence", "Score", "Probability") else True
    verdicts: list[bool | None] = [True] * len(table.rows)
    for title in filter(None, table.header):
        is_verdict = VERDICT_TITLE.search(words := title.replace("_", " "))
        if not (is_verdict or CHECK_TITLE.search(words)):
            continue
        meanings = {**dict.fromkeys(VALID, True), **dict.fromkeys(INVALID, False), **dict.fromkeys(UNSURE)}
        meanings |= dict.fromkeys(NO, False if is_verdict else None) | dict.fromkeys(EMPTY, unchecked)
        cells = [folded(cell).replace(",", ".") for cell in table.optional(title)]
        others = [row for row, cell in enumerate(cells) if cell not in meanings]
        has_verdicts = any(cell in VALID + NO + INVALID for cell in cells)
        if others and (has_verdicts or VERDICT_TITLE.fullmatch(words)):
            problem = f"'{cells[others[0]]}' in the column {title} is neither 1 for right, nor 0 for wrong, nor empty"
            raise table.error(others[0], problem)
        if has_verdicts:
            return [meanings[cell] for cell in cells]
        if not others:  # otherwise it holds names or dates, as `Verified By` does
            verdicts = [meanings[cell] for cell in cells]
    return verdicts


def _named(mark: Mark) -> Mark:
    """Read `unknown` as a sound without a name, and `Robin?` as a doubt."""
    if is_unnamed(mark.label):
        return replace(mark, label="")
    return (
        replace(mark, label=mark.label.rstrip("? "), present=mark.present and None)
        if mark.label.endswith("?")
        else mark
    )


def _files(table: Table, edge: str) -> list[str]:
    """A path tells files of one name apart. Where it disagrees with the name, the file was renamed since."""
    paths = [path.replace("\\", "/") for path in table.optional(f"{edge} Path")]
    names = [name.replace("\\", "/") for name in table.optional(f"{edge} File")]
    return [path if path.endswith(name) else name for path, name in zip(paths, names, strict=True)]


def _read_audacity(path: Path) -> list[Mark]:
    marks = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip() or line.lstrip('" ').startswith("\\"):  # the frequency range of the label above
            continue
        start, end, label, *_ = (cell.strip().strip('"') for cell in [*line.split("\t"), "", ""])
        start_s = parse_number(start)
        end_s = parse_number(end)
        if not (isfinite(start_s) and isfinite(end_s) and end_s >= max(start_s, 0)):
            raise UserError(
                f"{path}, line {number}: Audacity labels are start, end and label, separated by tabs, "
                f"and a Raven table has the column {BEGIN}. This is neither: {line.strip()[:80]}"
            )
        marks.append(Mark(max(start_s, 0.0), end_s, label))
    return marks
