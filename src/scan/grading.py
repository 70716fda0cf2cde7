"""The graded species list: each site's species in each year, with the evidence for it and a status.

The weights were chosen on real Irish soundscapes with BirdNET v2.4. Many detections are no evidence by themselves,
because a model that mishears a common bird does so again and again.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from math import isnan, log
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..media.audio_file import elapsed_s, gaps_from_bytes
from .detections import FileDetections, Findings
from .origin import iso_seconds, later

Status = Literal["confirmed", "probable", "possible", "unexpected"]
STATUSES: dict[Status, str] = {
    "confirmed": "a listener has judged at least one detection right",
    "probable": "unchecked, with high scores for a species that is usual at the place and season",
    "possible": "unchecked, with weaker evidence",
    "unexpected": "unchecked, and seldom reported at the place and season; often a common species misheard",
}

SECOND_DAY_SHARE = 0.2
RANGE_WEIGHT = 2.0
UNKNOWN_RANGE = 0.3  # stands for the range model's probability where it gives none
SELDOM = 0.1  # a species with a lower probability is unexpected
LOWEST_SCORE = 0.01
WRONG_WEIGHT = 1.5
CONFIRMED_BONUS = 40.0  # puts every confirmed species above every other
MIN_PROBABLE = -1.0

# (timestamp, the file's start, seconds since that start). Making a datetime for every detection would be too slow.
Moment = tuple[float, datetime, float]


class Place(NamedTuple):
    """A site in one year. The year is 0 for files without a clock time."""

    site: str
    year: int


class Grade(NamedTuple):
    evidence: float
    status: Status


def grade(best: float, other_day: float, in_range: float, confirmed: int, wrong: int) -> Grade:
    """Weigh the evidence for a species at a site.

    Args:
        best: Its highest score there.
        other_day: Its highest score on any other day, or in any other file if there are no dates.
        in_range: The range model's probability at the best detection, or NaN.
        confirmed: How many of its detections were judged right.
        wrong: How many were judged wrong.
    """
    logit, second = (log(score / (1 - score)) for score in np.clip([best, other_day], LOWEST_SCORE, 0.9999).tolist())
    evidence = logit + SECOND_DAY_SHARE * (second - logit)
    evidence += RANGE_WEIGHT * log(UNKNOWN_RANGE if isnan(in_range) else max(in_range, 1e-3))
    evidence = round(evidence + (CONFIRMED_BONUS if confirmed else -WRONG_WEIGHT * log(1 + wrong)), 2)
    if confirmed:
        return Grade(evidence, "confirmed")
    if in_range < SELDOM:
        return Grade(evidence, "unexpected")
    return Grade(evidence, "probable" if evidence >= MIN_PROBABLE and not wrong else "possible")


@dataclass(slots=True)
class Record:
    """One species' detections at one site in one year."""

    detections: int = 0
    confirmed: int = 0
    days: int = 0  # a bit for each day of the scan, because sets of dates would take too much memory
    first: Moment | None = None
    last: Moment | None = None
    best_score: float = -1
    best_file: int = 0  # its number in `Findings.files`
    best_start_s: float = 0
    best_day: object = None
    other_day_score: float = 0
    grade: Grade = field(default=Grade(0, "possible"))


class SpeciesList:
    """The `records` of a scan by place and species column, best evidence first, and the `seconds` recorded there."""

    def __init__(self, findings: Findings) -> None:
        self.seconds = defaultdict[Place, float](float)
        self._day_bits: dict[date, int] = defaultdict(lambda: 1 << len(self._day_bits))
        seen = defaultdict[Place, dict[int, Record]](lambda: defaultdict(Record))
        wrong = Counter[tuple[Place, int]]()
        for number, found in enumerate(findings):
            place = Place(found.site, found.year)
            self.seconds[place] += found.file.seconds * found.live_share
            self._add(seen[place], number, found, findings.of_species(found))
            for judged in findings.judged_windows([found.file]):
                wrong[place, judged.column] += judged.outcome.word == "wrong" and judged.outcome.is_main
        self.records: dict[Place, dict[int, Record]] = {}
        for place, records in sorted(seen.items()):
            for column, record in sorted(records.items(), key=lambda pair: pair[1].best_file):
                found = findings.placed(findings.files[record.best_file])
                in_range = findings.range_probability(found, record.best_start_s, column)
                scores = (record.best_score, record.other_day_score)
                record.grade = grade(*scores, in_range, record.confirmed, wrong[place, column])
            self.records[place] = dict(sorted(records.items(), key=lambda pair: (-pair[1].grade.evidence, pair[0])))

    def best_statuses(self) -> dict[int, Status]:
        """Return each species' highest status at any place, best evidence first."""
        grades = [(record.grade, column) for records in self.records.values() for column, record in records.items()]
        statuses: dict[int, Status] = {}
        for (_, status), column in sorted(grades, key=lambda pair: ([*STATUSES].index(pair[0][1]), -pair[0][0])):
            statuses.setdefault(column, status)
        return statuses

    def _add(self, records: dict[int, Record], number: int, found: FileDetections, rows: np.ndarray) -> None:
        """Add a file's detections to each species' counts, best scores, days, and first and last times."""
        if not len(rows):
            return
        began = found.began
        since_s = elapsed_s(gaps_from_bytes(found.file.gaps), rows["start_s"]).tolist()
        days: list[int] = [-1 - number] * len(rows)
        if began:
            origin = began.replace(tzinfo=began.tzinfo or UTC).timestamp()  # a site may have files without a zone
            days = [self._day_bits[began.date()]] * len(rows)
            if later(began, since_s[-1]).date() != began.date():
                days = [self._day_bits[later(began, second).date()] for second in since_s]
        for (start_s, _, column, score, right), second, day in zip(rows.tolist(), since_s, days, strict=True):
            record = records[column]
            record.detections += 1
            record.confirmed += right
            if day != record.best_day and score > record.other_day_score:
                record.other_day_score = max(min(score, record.best_score), 0)
            if score > record.best_score:
                record.best_score, record.best_file, record.best_start_s, record.best_day = score, number, start_s, day
            if began:
                record.days |= day
                timestamp = origin + second
                if record.first is None or timestamp < record.first[0]:
                    record.first = (timestamp, began, second)
                if record.last is None or timestamp > record.last[0]:
                    record.last = (timestamp, began, second)


_lists = WeakKeyDictionary[Findings, SpeciesList]()


def species_list(findings: Findings) -> SpeciesList:
    """Return the graded list of these findings. It is worked out once, as the tables and the summary all need it."""
    if findings not in _lists:
        _lists[findings] = SpeciesList(findings)
    return _lists[findings]


def iso_time(moment: Moment | None) -> str:
    return iso_seconds(later(*moment[1:]) if moment else None)
