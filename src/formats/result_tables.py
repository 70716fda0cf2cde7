"""Read the detections in the result tables of BirdNET-Analyzer and Kaleidoscope, with any validations in them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..common.logging import log
from ..common.species import Species, folded, from_label, is_unnamed, match
from ..errors import UserError
from . import raven
from .tables import Table, read_chunks, read_header

# The columns that identify each layout. The first two give a detection's start, and its end or its duration.
KALEIDOSCOPE = ("OFFSET", "DURATION", "IN FILE")
LAYOUTS = (
    (raven.BEGIN, raven.END), ("Start (s)", "End (s)"), KALEIDOSCOPE, ("start", "end", "confidence"),
    ("start_time", "end_time", "confidence"),
)  # fmt: skip
SCORE_COLUMNS = ("Confidence", "Score", "Probability", "TOP1DIST")
CODE_COLUMNS = ("Species Code", "TOP1MATCH", "species_name", "Species", "Label")
FILE_COLUMNS = ("File", "filepath", "file_path", "input", "recordingID")
MANUAL_ID = "MANUAL ID"
SUFFIXES = (".csv", ".txt", ".tsv")
AFTER_RECORDING = re.compile(r"(\.BirdNET\b.*|(\.Table\.\d+)?\.selections?(\.table)?\.\w+|\.\w+)$", re.IGNORECASE)
NO_DETECTION = "nocall"  # BirdNET-Analyzer's row for a recording without any
NOT_A_BIRD = ("noise", "no", "n", "0", "false", "wrong", "x")
MAX_DISTANCE = 2.0


class ResultRow(NamedTuple):
    """A detection in a recording. A row without `species` only says that the recording was analysed.

    `is_right` is None if nobody has checked it, and `corrected` names the true species of a wrong one.
    """

    file: str
    start_s: float = 0.0
    end_s: float = 0.0
    species: Species | None = None
    score: float = 0.0
    is_right: bool | None = None
    corrected: Species | None = None


def layout_of(path: Path) -> tuple[tuple[str, ...], Table] | None:
    """Return the identifying columns and the header of a table of results, or None if the file is something else."""
    for columns in LAYOUTS:
        if (header := read_header(path, *columns)) and header.title(*SCORE_COLUMNS):
            return columns, header
    return None


def holds_results(path: Path) -> bool:
    """Check whether a file in a folder is another program's table. A scan's own tables have similar columns."""
    layout = layout_of(path) if path.stat().st_size else None
    return layout is not None and not layout[1].title("sound_type", "clip")


def read_result_rows(path: Path) -> Iterator[ResultRow]:
    """Yield the rows of a table of results. One that names no recording belongs to the recording it is named after."""
    if (layout := layout_of(path)) is None:
        raise UserError(f"{path} is not a table of detections with scores from BirdNET-Analyzer or Kaleidoscope.")
    columns, header = layout
    own_recording = path.with_name(AFTER_RECORDING.sub("", path.name) or path.stem).absolute().as_posix()
    # BirdNET-Analyzer and fieldmark put a score in TOP1DIST. Only Kaleidoscope itself measures frequencies.
    are_distances = columns == KALEIDOSCOPE and header.title("Fmin", "TOP2DIST") and not header.title("Confidence")
    if are_distances:
        log.info(f"{path.name} holds Kaleidoscope's distances, which become scores: 1 - distance / {MAX_DISTANCE:g}")
    is_empty = True
    for table in read_chunks(path, *columns, keep=header.header):
        is_empty = is_empty and not table.rows
        yield from _parse_rows(table, columns, own_recording, are_distances=bool(are_distances))
    if is_empty and ".birdnet." in path.name.lower():
        yield ResultRow(own_recording)


def _parse_rows(
    table: Table, columns: tuple[str, ...], own_recording: str, *, are_distances: bool
) -> Iterator[ResultRow]:
    names = (table.optional(*CODE_COLUMNS), table.optional("Scientific name"), table.optional("Common name"))
    cells = zip(
        _recordings(table, columns),
        map(_species, *names),
        table.filled(columns[0]),
        table.filled(columns[1]),
        table.optional("File Offset (s)"),
        table.optional(*SCORE_COLUMNS),
        raven.read_validations(table) or [None] * len(table.rows),
        table.optional(MANUAL_ID),
        strict=True,
    )
    for row, (file, species, start, end, offset, value, is_right, manual) in enumerate(cells):
        if species is None:
            yield ResultRow(file or own_recording)
            continue
        start_s = table.seconds(row, start)
        length_s = table.seconds(row, end) - (0 if columns == KALEIDOSCOPE else start_s)
        start_s = table.seconds(row, offset) if offset else start_s  # a combined Raven table counts on through files
        if start_s < 0 or length_s < 1e-3:
            raise table.error(row, f"a detection cannot run from {start_s:g} to {start_s + length_s:g} s")
        score = table.number(row, value.removesuffix("%")) / (100 if value.endswith("%") else 1)
        score = max(1 - score / MAX_DISTANCE, 0) if are_distances else score
        if not 0 <= score <= 1:
            raise table.error(row, f"the score {value} is not between 0 and 1")
        verdict = _manual_verdict(species, manual) if manual else (is_right, None)
        yield ResultRow(
            file or own_recording, round(start_s, 3), round(start_s + length_s, 3), species, score, *verdict
        )


def _recordings(table: Table, columns: tuple[str, ...]) -> list[str]:
    """Return the path of each row's recording, with forward slashes. It is empty where the table gives none."""
    if columns == KALEIDOSCOPE:
        parts = zip(*map(table.optional, ("INDIR", "FOLDER", "IN FILE")), strict=True)
        paths = ["/".join(filter(None, path)) for path in parts]
    else:
        paths = raven.file_names(table, "Begin") if raven.BEGIN in columns else table.optional(*FILE_COLUMNS)
    return [path.replace("\\", "/") for path in paths]


@lru_cache(maxsize=2**14)
def _species(code: str, scientific_name: str, common_name: str) -> Species | None:
    named = from_label(code if code.strip("?") else "")
    scientific_name = scientific_name or named.scientific_name
    common_name = common_name or named.common_name
    code = named.code or scientific_name or common_name
    return Species(code, scientific_name, common_name) if folded(code) not in ("", NO_DETECTION) else None


@lru_cache(maxsize=2**14)
def _manual_verdict(species: Species, label: str) -> tuple[bool | None, Species | None]:
    """Interpret the name that a person gave a detection in Kaleidoscope, as a verdict and a correction."""
    if is_unnamed(label) or label.endswith("?") or folded(label) in (*raven.EMPTY, *raven.UNSURE, "noid"):
        return None, None
    if folded(label) in raven.VALID or match([from_label(label)], [species]) == [0]:
        return True, None
    return False, None if folded(label) in (*NOT_A_BIRD, *raven.INVALID) else Species(label, common_name=label)
