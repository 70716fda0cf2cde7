"""A scan in eBird's Record Format: an incidental checklist of confirmed birds for each site and day.

eBird's importer takes files of up to 1 MB, with 19 columns, no header, and no quotation marks.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, time
from functools import cache
from pathlib import Path

from ..common.logging import log
from ..errors import plural, some
from ..formats.tables import FORMULA_STARTS
from .findings import Findings
from .positions import Position
from .publishing import BIRDS, ROUNDED, Publication, country_of

MAX_BYTES = 1_000_000
MAX_LOCATION = 254  # characters
EFFORT = {"protocol": "Incidental", "observers": "1", "minutes": "", "complete": "N", "miles": "", "acres": ""}


@dataclass(slots=True)
class Checklist:
    position: Position | None = None
    country: str = ""
    start: time = time.max
    species: dict[int, tuple[int, float]] = field(default_factory=dict)  # its detections, and their best score

    def add(self, column: int, score: float) -> None:
        detections, best = self.species.get(column, (0, 0.0))
        self.species[column] = (detections + 1, max(best, score))


def write_ebird(findings: Findings, folder: Path) -> None:
    """A checklist is never divided between two files."""
    number = 1
    content = bytearray()
    for checklist in _checklists(Publication(findings)):
        if content and len(content) + len(checklist) > MAX_BYTES:
            (folder / f"ebird-{number}.csv").write_bytes(content)
            number += 1
            content.clear()
        content += checklist
    (folder / f"ebird-{number}.csv").write_bytes(content)


def _checklists(publication: Publication) -> Iterator[bytes]:
    @cache
    def names(column: int) -> tuple[str, str, str] | None:
        found = _names(publication, column)
        if found is None:
            no_birds.append(publication.findings.name_of(column))
        return found

    no_birds: list[str] = []
    about = f"Automated recorder with no observer. Detected by {publication.identified_by} with fieldmark."
    checklists = _gather(publication)
    for (site, day), checklist in sorted(checklists.items()):
        is_rounded = checklist.position and not publication.is_exact
        coordinates = [f"{degrees:.{1 if is_rounded else 6}f}" for degrees in checklist.position or ()] or ["", ""]
        shared = (
            publication.name(site)[:MAX_LOCATION], *coordinates, f"{day:%m/%d/%Y}", f"{checklist.start:%H:%M}", "",
            checklist.country, *EFFORT.values(), f"{about} {ROUNDED}." if is_rounded else about,
        )  # fmt: skip
        lines = []
        for column, (detections, best) in sorted(checklist.species.items()):
            if named := names(column):
                comment = f"{plural(detections, 'detection')} confirmed by ear; best score {best:.2f}"
                lines.append(",".join(map(_cell, (*named, "X", comment, *shared))) + "\r\n")
        yield "".join(lines).encode(errors="replace")
    if no_birds:
        log.warning(f"not among eBird's birds, so left out of its export: {some(no_birds)}")
    if checklists:
        log.info("eBird is for observations in person. Read its rules, and use a separate account for recorders.")


def _gather(publication: Publication) -> dict[tuple[str, date], Checklist]:
    checklists: dict[tuple[str, date], Checklist] = defaultdict(Checklist)
    undated = 0
    for found, rows in publication.detections(confirmed_only=True):
        for start_s, _, column, score, _ in rows.tolist():
            if (moment := found.time_at(start_s)) is None:
                undated += 1
                continue
            checklist = checklists[found.site, moment.date()]
            checklist.position = checklist.position or publication.position(found)
            checklist.country = checklist.country or country_of(found)
            checklist.start = min(checklist.start, moment.time())
            checklist.add(column, score)
    if undated:
        log.warning(f"eBird needs a date, so its export leaves out {plural(undated, 'detection')} without one")
    elif not checklists:
        log.warning("the eBird export takes only confirmed detections, and is empty. Listen with `fieldmark open`.")
    return checklists


def _names(publication: Publication, column: int) -> tuple[str, str, str] | None:
    """Return the English name, genus and epithet, or None for a frog or an insect."""
    if publication.findings.own_species[column].scientific_name and publication.taxon_class(column) != BIRDS:
        return None
    species = publication.ebird_names(column)
    genus, _, epithet = species.scientific_name.partition(" ")
    return species.common_name or ("" if genus else species.code), genus, epithet


def _cell(text: str) -> str:
    plain = " ".join(re.sub('["\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK},]', " ", text).split())
    is_formula = plain.startswith(FORMULA_STARTS) and not re.fullmatch(r"-[\d.]+", plain)
    return f"'{plain}" if is_formula else plain
