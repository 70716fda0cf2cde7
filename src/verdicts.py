"""The tables of a review: a listener's verdicts, and the thresholds that follow from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .detections import FLOOR
from .errors import UserError, some
from .journal import log
from .species import Species, folded, match
from .storage import check_version
from .tables import read_table

WORDS = dict.fromkeys(("right", "yes", "y", "true", "1", "correct"), True) | dict.fromkeys(
    ("wrong", "no", "n", "false", "0", "incorrect"), False
)
NEVER, ABOVE_ANY_SCORE = "never", 2.0


@dataclass(frozen=True)
class Claim:
    """That a species is heard in a stretch of a file."""

    file: str
    start_s: float
    end_s: float
    code: str


def read_verdicts(paths: Iterable[Path]) -> dict[Claim, bool]:
    """Rows without a verdict are passed over. Claims on which two rows disagree are left out, with a warning."""
    verdicts: dict[Claim, bool] = {}
    disputed = set()
    for path in paths:
        table = read_table(path, "file", "start_s", "end_s", "species_code", "verdict")
        for row, version in enumerate(table.optional("format_version")):
            check_version(path, int(table.number(row, version or "1")))
        columns = [table.filled(name) for name in ("file", "start_s", "end_s", "species_code")]
        for row, (word, file, start, end, code) in enumerate(zip(table.optional("verdict"), *columns, strict=True)):
            if not word:
                continue
            if folded(word) not in WORDS:
                raise table.error(row, f"the verdict '{word}' is neither right nor wrong; leave it empty if unsure")
            claim = Claim(file, table.number(row, start), table.number(row, end), code)
            if verdicts.setdefault(claim, WORDS[folded(word)]) != WORDS[folded(word)]:
                disputed.add(claim)
    if disputed:
        named = sorted(f"{claim.code} at {claim.start_s:g} s of {claim.file}" for claim in disputed)
        log.warning(f"marked both right and wrong, and left out: {some(named, 4)}")
    return {claim: right for claim, right in verdicts.items() if claim not in disputed}


def read_thresholds(path: Path, known: Sequence[Species]) -> dict[str, float]:
    """By the code in `known`. A species with an empty cell keeps the common threshold."""
    table = read_table(path, "species_code", "threshold")
    codes = table.unique("species_code")
    columns = match([Species(code) for code in codes], known)
    if unknown := [code for code, column in zip(codes, columns, strict=True) if column is None]:
        if len(unknown) == len(codes):
            raise UserError(f"The model knows no species of {path}, such as {some(unknown, 3)}.")
        log.warning(f"in {path}, but not in the model: {some(unknown)}")
    thresholds = {}
    for row, (column, cell) in enumerate(zip(columns, table.optional("threshold"), strict=True)):
        if column is None or cell in ("", "NA"):
            continue
        if folded(cell) != NEVER and not FLOOR <= table.number(row, cell) <= 1:
            raise table.error(row, f"a threshold lies between {FLOOR} and 1, or is '{NEVER}', not {cell}")
        thresholds[known[column].code] = ABOVE_ANY_SCORE if folded(cell) == NEVER else table.number(row, cell)
    return thresholds
