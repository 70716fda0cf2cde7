"""What a command says of place and season: what the range model set aside, or what coordinates would gain."""

from collections import Counter
from collections.abc import Iterator

from ..errors import plural, some
from .findings import Findings
from .settings import EVERY_SPECIES
from .writers import UNLIKELY

MAX_RARITIES = 5
MIN_TO_DOUBT = 50  # unlikely detections; if they also outnumber the likely ones, the place may be mistyped


class RangeSummary:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.unplaced_files = 0
        self.likely = Counter[int]()
        self.unlikely = Counter[int]()
        self.best: dict[int, tuple[float, str]] = {}  # of the unlikely ones: the score, and the site
        for found in findings:
            if found.place.position is None:
                self.unplaced_files += 1 if found.file.windows else 0
                continue
            self.likely.update(findings.of_species(found)["species"].tolist())
            for column, score in found.unlikely[["species", "score"]].tolist():
                self.unlikely[column] += 1
                self.best[column] = max(self.best.get(column, (0, "")), (score, found.site))

    def warnings(self) -> Iterator[str]:
        if self.unlikely.total() >= max(MIN_TO_DOUBT, self.likely.total()):
            yield "most detections are unlikely there and then. Check the coordinates: west and south need a minus."

    def lines(self) -> Iterator[str]:
        findings = self.findings
        allowed = findings.settings.selection.allowed
        if EVERY_SPECIES in allowed:
            return
        if self.unplaced_files:
            which = (
                f"{plural(self.unplaced_files, 'file has', 'files have')} no" if findings.needs_range_model else "No"
            )
            yield (
                f"{which} coordinates, so species that do not occur there are listed too. `tables --lat L --lon L` "
                f"moves those to {UNLIKELY} and finds the time zone, with no new scan."
            )
        if findings.range_filter is None:
            return
        ranges = findings.range_filter.ranges
        if unknown := [findings.name_of(column) for column, _ in self.likely.most_common() if not ranges.known[column]]:
            yield f"Not in {ranges.name}, so never unlikely: {some(unknown, 5)}"
        if not self.unlikely:
            yield f"{ranges.name} finds no detection unlikely"
            return
        yield (
            f"{ranges.name} moved {plural(self.unlikely.total(), 'detection')} of {len(self.unlikely):,} species to "
            f"{UNLIKELY}. The strongest are possible rarities:"
        )
        for column in sorted(self.best, key=self.best.__getitem__, reverse=True)[:MAX_RARITIES]:
            score, site = self.best[column]
            yield f"  {self.unlikely[column]:>9,}  {findings.name_of(column)}, scoring {score:.2f} at {site}"
        yield "Hear them with `clips --unlikely`, and take one back with `tables --allow NAME`."
