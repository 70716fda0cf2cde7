"""A scan in eBird's Record Format: an incidental checklist for each site and day.

eBird's importer takes files of up to 1 MB, with 19 columns, no header, and no quotation marks.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, time
from functools import cache
from pathlib import Path

from ..common import bird_names
from ..common.logging import log
from ..common.species import Species, ebird_names
from ..errors import plural, some
from ..formats.tables import FORMULA_STARTS
from .findings import Findings
from .positions import Position
from .publishing import identified_by, published

MAX_BYTES = 1_000_000
MAX_LOCATION = 254  # characters
EFFORT = {
    "state": "", "country": "", "protocol": "Incidental", "observers": "1", "minutes": "", "complete": "N", "miles": "",
    "acres": "",
}  # fmt: skip


@dataclass(slots=True)
class Checklist:
    position: Position | None = None
    start: time = time.max
    # For each species: its detections, the confirmed ones, and the best score.
    species: dict[int, tuple[int, int, float]] = field(default_factory=dict)

    def add(self, column: int, score: float, right: bool) -> None:
        detections, confirmed, best = self.species.get(column, (0, 0, 0.0))
        self.species[column] = (detections + 1, confirmed + int(right), max(best, score))


def write_ebird(findings: Findings, folder: Path) -> None:
    """A checklist is never divided between two files."""
    number = 1
    content = bytearray()
    for checklist in _checklists(findings):
        if content and len(content) + len(checklist) > MAX_BYTES:
            (folder / f"ebird-{number}.csv").write_bytes(content)
            number += 1
            content.clear()
        content += checklist
    (folder / f"ebird-{number}.csv").write_bytes(content)


def _checklists(findings: Findings) -> Iterator[bytes]:
    @cache
    def names(column: int) -> tuple[str, str, str] | None:
        found = _names(findings.own_species[column])
        if found is None:
            no_birds.append(findings.name_of(column))
        return found

    no_birds: list[str] = []
    about = f"Automated recorder. Scanned by {identified_by(findings)} with fieldmark."
    for (site, day), checklist in sorted(_gather(findings).items()):
        coordinates = [f"{degrees:.6f}" for degrees in checklist.position] if checklist.position else ["", ""]
        shared = (
            site[:MAX_LOCATION],
            *coordinates,
            f"{day:%m/%d/%Y}",
            f"{checklist.start:%H:%M}",
            *EFFORT.values(),
            about,
        )
        lines = []
        for column, (detections, confirmed, best) in sorted(checklist.species.items()):
            if named := names(column):
                checked = "confirmed by ear" if confirmed else "not checked by ear"
                comment = f"{plural(detections, 'detection')}; best score {best:.2f}; {checked}"
                lines.append(",".join(map(_cell, (*named, "X", comment, *shared))) + "\r\n")
        yield "".join(lines).encode(errors="replace")
    if no_birds:
        log.warning(f"not among eBird's birds, so left out of its export: {some(no_birds)}")


def _gather(findings: Findings) -> dict[tuple[str, date], Checklist]:
    checklists: dict[tuple[str, date], Checklist] = defaultdict(Checklist)
    undated = 0
    for found, rows in published(findings, "eBird"):
        for start_s, _, column, score, right in rows.tolist():
            if (moment := found.time_at(start_s)) is None:
                undated += 1
                continue
            checklist = checklists[found.site, moment.date()]
            checklist.position = checklist.position or found.place.position
            checklist.start = min(checklist.start, moment.time())
            checklist.add(column, score, right)
    if undated:
        log.warning(f"eBird needs a date, so its export leaves out {plural(undated, 'detection')} without one")
    return checklists


def _names(species: Species) -> tuple[str, str, str] | None:
    """The English name, genus and epithet. None for a frog or an insect, which its scientific name gives away."""
    is_bird = bool(bird_names.meaning(species.code, species.scientific_name, species.common_name).entries)
    if species.scientific_name and not is_bird:
        return None
    species = ebird_names(species) or species
    genus, _, epithet = species.scientific_name.partition(" ")
    return species.common_name or ("" if genus else species.code), genus, epithet


def _cell(text: str) -> str:
    plain = " ".join(re.sub('["\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK},]', " ", text).split())
    is_formula = plain.startswith(FORMULA_STARTS) and not re.fullmatch(r"-[\d.]+", plain)
    return f"'{plain}" if is_formula else plain
