"""The table of a listener's verdicts."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..common.logging import log
from ..common.species import folded
from ..common.storage import Format
from ..errors import some
from ..formats.tables import read_chunks

WORDS = dict.fromkeys(("right", "yes", "y", "true", "1", "correct"), True) | dict.fromkeys(
    ("wrong", "no", "n", "false", "0", "incorrect"), False
)
COLUMNS = ("file", "start_s", "end_s", "species_code", "verdict")
VERDICTS_FORMAT = Format("verdicts")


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
    for table in (
        table for path in paths for table in read_chunks(path, *COLUMNS, keep=["format_version"], only_filled="verdict")
    ):
        versions = (int(table.number(row, cell or "1")) for row, cell in enumerate(table.optional("format_version")))
        table = VERDICTS_FORMAT.migrated(table.path, max(versions, default=1), table)
        columns = [table.filled(name) for name in ("file", "start_s", "end_s", "species_code")]
        for row, (word, file, start, end, code) in enumerate(zip(table.optional("verdict"), *columns, strict=True)):
            if folded(word) not in WORDS:
                raise table.error(row, f"the verdict '{word}' is neither right nor wrong; leave it empty if unsure")
            claim = Claim(file, table.number(row, start), table.number(row, end), code)
            if verdicts.setdefault(claim, WORDS[folded(word)]) != WORDS[folded(word)]:
                disputed.add(claim)
    if disputed:
        named = sorted(f"{claim.code} at {claim.start_s:g} s of {claim.file}" for claim in disputed)
        log.warning(f"marked both right and wrong, and left out: {some(named, 4)}")
    return {claim: right for claim, right in verdicts.items() if claim not in disputed}
