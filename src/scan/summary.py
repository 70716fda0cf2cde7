"""The warnings, totals and range-filter report that are logged after a scan's tables are written."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from logging import INFO, WARNING

import numpy as np

from ..common.window_scores import FLOOR
from ..errors import plural, some
from .detections import Findings
from .grading import STATUSES, species_list
from .outputs import DISAGREEMENTS, FILES, SPECIES, UNLIKELY
from .settings import BASE, EVERY_SPECIES

MAX_SHOWN = 10
Line = tuple[int, str]  # a log level and the text

MAX_RARITIES = 5
MIN_TO_DOUBT = 50  # unlikely detections; if they also outnumber the likely ones, the place may be mistyped


def summarise(findings: Findings) -> list[Line]:
    """Return a scan's summary as (log level, text) lines. They are stored, for a rerun that changes nothing."""
    ranges = RangeSummary(findings)
    warnings = (*_warnings(findings), *ranges.warnings())
    return [*((WARNING, text) for text in warnings), *((INFO, text) for text in (*_totals(findings), *ranges.lines()))]


def _warnings(findings: Findings) -> Iterator[str]:
    """Yield warnings about problem files, copies, time zones, disputed clips, unused sites and missing scores."""
    problems = defaultdict[tuple[str, str], list[str]](list)
    copies = defaultdict[str, list[str]](list)
    zoneless = 0
    overruled = []
    assumed = Counter[str]()
    changed_clocks = []
    for found in findings:
        file = found.file
        if file.message:
            problems[file.status, file.message].append(file.name)
        if file.windows and not file.dead:
            copies[file.content].append(file.name)
        if found.began and not found.began.tzinfo:
            zoneless += 1
        if found.began and found.began.tzinfo:
            clock = datetime.fromisoformat(file.clock)
            if found.place.overrules(clock, file.name):
                overruled.append(file.name)
            if not clock.tzinfo and not found.place.clock_zone:
                assumed[found.place.time_zone] += 1
            if found.place.is_ambiguous(clock):
                changed_clocks.append(f"{clock:%Y-%m-%d %H:%M} ({file.name})")
    for (status, message), names in sorted(problems.items(), reverse=True)[:MAX_SHOWN]:
        yield f"{status}: {some(names, 2)}: {message}".removeprefix("ok: ")
    if len(problems) > MAX_SHOWN:
        yield f"{sum(map(len, problems.values())):,} files in all had problems; {FILES} lists them"
    if repeated := [names for names in copies.values() if len(names) > 1]:
        count = plural(len(repeated), "recording is", "recordings are")
        yield f"{count} there more than once, and each copy is counted, such as {some(repeated[0], 3)}"
    if zoneless:
        yield f"the time zone of {plural(zoneless, 'file')} is unknown. Give --lat and --lon, or --sites."
    if assumed:
        yield (
            f"{plural(assumed.total(), 'file states', 'files state')} no time zone, so the recorder's clock is taken "
            f"to show local time ({some(assumed, 3)}). If it was set otherwise, give clock_zone in --sites."
        )
    if changed_clocks:
        yield (
            f"a change of the clocks skips or repeats these local times: {some(changed_clocks)}. Recorders seldom "
            "follow summer time, so give clock_zone in --sites as a fixed offset, such as UTC-5."
        )
    if overruled:
        yield (
            f"{plural(len(overruled), 'file states', 'files state')} another zone in the header or name, but "
            f"clock_zone from the sites table was used: {some(overruled, 3)}. If the files are right, leave it empty."
        )
    if findings.disputes:
        yield (
            f"listeners differ on {plural(len(findings.disputes), 'clip')}. Such a clip counts as unjudged: "
            f"{DISAGREEMENTS} lists each, and `open` lets you settle it."
        )
    if unused := findings.site_of.unused:
        yield f"in the table of sites, but no file is in these folders: {some(sorted(unused))}"
    scored = [file for file in findings.files if file.windows]
    lowest = findings.thresholds[findings.wanted].min(initial=1)
    if findings.settings.is_imported:
        if lowest < (floor := max((file.floor for file in scored), default=0)):
            yield f"the imported results have no scores under {floor:g}, so a lower threshold adds nothing"
    elif coarse := [file for file in scored if file.floor > lowest]:
        yield (
            f"{plural(len(coarse), 'file has', 'files have')} no scores under {FLOOR} stored. "
            "Scan with --embeddings to read them again."
        )
    if findings.settings.layer != BASE:
        adapted = findings.store.recordings_in(findings.settings.layer)
        if lacking := [file for file in scored if file.recording not in adapted]:
            yield (
                f"{plural(len(lacking), 'file has', 'files have')} the scores of {findings.settings.model.name}, and "
                f"not of {findings.model.name}. Scan with --embeddings to fix that."
            )


def _totals(findings: Findings) -> Iterator[str]:
    """Yield the summary's lines that count files, hours and detections, and list the species by status."""
    statuses = Counter[str]()
    counts = np.zeros(len(findings.species), int)
    seconds = 0.0
    for found in findings:
        statuses[found.file.status] += 1
        seconds += found.file.seconds
        np.add.at(counts, found.detections["species"], 1)
    outcomes = ", ".join(f"{statuses[status]:,} {status}" for status in ("ok", "partial", "skipped"))
    yield f"{plural(statuses.total(), 'file')}, {seconds / 3600:,.2f} hours: {outcomes}"
    if gone := sum(file.gone for file in findings.files):
        yield f"{plural(gone, 'file is', 'files are')} gone. Results are kept until a scan with --only-these."
    n_own = int((findings.thresholds != findings.common_threshold)[findings.wanted].sum())
    threshold = f"a threshold of {findings.common_threshold:g}" + (
        f" (species with their own: {n_own})" if n_own else ""
    )
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    species = commonest[findings.is_species[commonest]]
    if len(species):
        total = plural(int(counts[species].sum()), "detection")
        yield f"{total} of {len(species):,} species at {threshold}. {SPECIES} grades them for each site:"
        statuses_of = species_list(findings).best_statuses()
        for status in STATUSES:
            if names := [findings.name_of(column) for column, best in statuses_of.items() if best == status]:
                yield f"  {len(names):>5,} {status:<11} {some(names, MAX_SHOWN)}"
    elif len(commonest) or any(len(found.unlikely) for found in findings):
        yield f"No likely species was found at {threshold}"
    else:
        yield f"Nothing was found at {threshold}. {_describe_highest_score(findings)}"
    if sounds := [
        f"{findings.name_of(column)} ({counts[column]:,})" for column in commonest if not findings.is_species[column]
    ]:
        yield f"Other sounds, not counted as species: {some(sounds)}"


def _describe_highest_score(findings: Findings) -> str:
    """Return a sentence about the highest score in the scan, for when nothing reached the threshold."""
    windows = ((findings.windows(found.file), found.file.name) for found in findings if found.file.windows)
    peaks = ((rows[rows["score"].argmax()], name) for rows, name in windows if len(rows))
    row, name = max(peaks, key=lambda peak: peak[0]["score"], default=(None, ""))
    if row is None:
        return f"The highest score was under {FLOOR}."
    return (
        f"The highest score was {row['score']:.3f}, for {findings.name_of(row['species'])} at {row['start_s']:g} s of "
        f"{name}. You can lower --min-score without scanning the audio again."
    )


class RangeSummary:
    """The part of a scan's summary that reports what the range filter set aside."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.unplaced_files = 0
        self.likely = Counter[int]()
        self.unlikely = Counter[int]()
        self.best: dict[int, tuple[float, str]] = {}  # each unlikely species' highest score, and its site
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
            yield "most detections are unlikely for the place and date. Check coordinates: west and south need a minus."

    def lines(self) -> Iterator[str]:
        """Yield lines about missing coordinates and the highest-scoring unlikely species."""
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
            f"{UNLIKELY}. Even a long run of them is usually a common bird misheard, and seldom a rarity. "
            "The strongest:"
        )
        for column in sorted(self.best, key=self.best.__getitem__, reverse=True)[:MAX_RARITIES]:
            score, site = self.best[column]
            yield f"  {self.unlikely[column]:>9,}  {findings.name_of(column)}, scoring {score:.2f} at {site}"
        yield "Listen to them with `clips --unlikely`, and restore a species with `tables --allow NAME`."
