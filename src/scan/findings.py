"""A scan's stored scores and verdicts, seen as detections with a site and a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache, cached_property

import numpy as np

from ..common.logging import log
from ..common.sound_types import is_species
from ..common.species import Species, match
from ..common.window_scores import FLOOR
from ..errors import UserError
from ..media.triggered import elapsed_s, file_s, gaps_from_bytes
from ..models.ranges import ALL_YEAR, week_of
from . import detections, rules
from .clock import later
from .judging import Judge, Outcome, ScoreOf, Spot, span_of
from .range_filter import RangeFilter, needs_range_model
from .records import ScannedFile
from .settings import ScanSettings
from .sites import Site, Sites
from .store import DamagedScores, ScanStore
from .verdicts import Verdict

MAX_KEPT_BYTES = 100_000_000
ROUNDING = 10.0**-detections.DECIMALS
NO_DETECTIONS = np.zeros(0, detections.DETECTION)
Span = tuple[datetime, float, np.ndarray]  # a time in it, the seconds of the file in it, and its detections' species


@dataclass(frozen=True, slots=True)
class Found:
    file: ScannedFile
    place: Site
    began: datetime | None
    detections: np.ndarray  # of DETECTION
    unlikely: np.ndarray  # those that the range model has set aside

    @property
    def site(self) -> str:
        return self.place.name

    @property
    def live_share(self) -> float:
        """Of the file, in which the microphone was not dead."""
        return max(1 - self.file.dead_windows / self.file.windows, 0) if self.file.windows else 0

    def time_at(self, second: float) -> datetime | None:
        """The clock time of a second of the file, allowing for what a triggered recorder left out."""
        if self.began is None:
            return None
        return later(
            self.began, float(elapsed_s(gaps_from_bytes(self.file.gaps), second)) if self.file.gaps else second
        )

    def iso_time_at(self, second: float) -> str:
        time = self.time_at(second)
        return time.isoformat(timespec="seconds") if time else ""

    def weeks(self) -> np.ndarray:
        """The range model's week for each detection, or a single one that holds for all."""
        first = self.began
        last = self.time_at(self.file.seconds)
        if first is None or last is None:
            return np.array([ALL_YEAR])
        if (first.year, week_of(first)) == (last.year, week_of(last)):
            return np.array([week_of(first)])
        return np.array([week_of(self.time_at(start_s) or first) for start_s in self.detections["start_s"].tolist()])

    def hours(self) -> Iterator[Span]:
        """The hours of the clock that the file reaches into."""
        return self.spans(_rest_of_hour)

    def spans(self, time_left: Callable[[datetime], timedelta]) -> Iterator[Span]:
        """The file in pieces. `time_left` says, of a time, how soon the next piece begins."""
        gaps = gaps_from_bytes(self.file.gaps) if self.file.gaps else None
        elapsed = 0.0
        start_s = 0.0
        while self.began and start_s < self.file.seconds:
            time = later(self.began, elapsed)
            elapsed += time_left(time).total_seconds()
            end_s = elapsed if gaps is None else float(file_s(gaps, elapsed))
            first, stop = np.searchsorted(self.detections["start_s"], [start_s, end_s])
            if end_s > start_s:
                yield time, min(end_s, self.file.seconds) - start_s, self.detections["species"][first:stop]
            start_s = end_s


@dataclass(frozen=True, slots=True)
class JudgedWindow:
    file: ScannedFile
    window: int
    column: int
    species: Species
    outcome: Outcome


def _rest_of_hour(time: datetime) -> timedelta:
    return timedelta(minutes=60 - time.minute, seconds=-time.second, microseconds=-time.microsecond)


class Findings:
    """Iterate as often as needed: the first pass is kept, as far as it is small.

    Unless it is `judged`, it takes no notice of verdicts and rules, nor of the range model unless it is `ranged`.
    `species` have their common names in the scan's language, and `own_species` as the model has them.
    `unstored` verdicts count beside the scan's own.
    """

    def __init__(
        self,
        store: ScanStore,
        settings: ScanSettings,
        *,
        judged: bool = True,
        ranged: bool | None = None,
        unstored: Sequence[Verdict] = (),
    ) -> None:
        self.store = store
        self.settings = settings
        self.model = settings.shown
        self.files = store.files()
        selection = settings.selection
        self.site_of = Sites(settings.sites, selection.position)
        self.judge = Judge(self.model, [*store.verdicts.history(), *unstored] if judged else ())
        history = store.verdicts.rule_history() if judged else []
        self._never = rules.in_force(history, self.judge, self.files, self.site_of)
        names = selection.common_names
        self.own_species = tuple(self.judge.species)
        self.species = tuple(
            replace(each, common_name=names[each.code]) if each.code in names else each for each in self.own_species
        )
        self.needs_range_model = (judged if ranged is None else ranged) and needs_range_model(settings, self.files)
        self.common_threshold = selection.min_score or self.model.threshold
        own = ({} if selection.min_score else self.model.thresholds) | selection.thresholds
        self.thresholds = np.full(len(self.species), self.common_threshold)
        for code, column in self._columns(list(own)).items():
            self.thresholds[column] = own[code]
        self.wanted = np.full(len(self.species), selection.species is None)
        self.wanted[list(self._columns(selection.species or ()).values())] = True
        self._lowest = np.where(self.wanted, self.thresholds, np.inf)
        self._kept: list[Found] = []
        self._kept_bytes = 0

    def __iter__(self) -> Iterator[Found]:
        for number, file in enumerate(self.files):
            found = self._kept[number] if number < len(self._kept) else self.found(file)
            if number == len(self._kept) and self._kept_bytes < MAX_KEPT_BYTES:
                self._kept.append(found)
                self._kept_bytes += found.detections.nbytes + found.unlikely.nbytes
            yield found

    @cached_property
    def is_species(self) -> np.ndarray:
        """False for the classes that are engines, dogs, people and other sounds."""
        return np.array([is_species(each) for each in self.own_species])

    def name_of(self, column: int) -> str:
        species = self.species[column]
        return species.common_name or species.scientific_name or species.code

    def of_species(self, found: Found) -> np.ndarray:
        """The detections of a file that count as species."""
        return found.detections[self.is_species[found.detections["species"]]]

    @property
    def expected(self) -> set[str]:
        """The codes of the species that are never unlikely: those that the user has allowed or listed."""
        selection = self.settings.selection
        listed = np.flatnonzero(self.wanted) if selection.species is not None else ()
        return {*selection.allowed, *(self.own_species[column].code for column in listed)}

    @cached_property
    def range_filter(self) -> RangeFilter | None:
        """None if there is no use for one, or with a warning if none can be had."""
        try:
            source = self.settings.model.source
            return RangeFilter(self.own_species, source, self.expected) if self.needs_range_model else None
        except UserError as error:
            log.warning(f"without a range model, no species is set aside as unlikely. {error}")
            return None

    def found(self, file: ScannedFile) -> Found:
        site = self.site_of(file)
        began = site.local(datetime.fromisoformat(file.clock), file.name) if file.clock else None
        try:
            rows = self._windows(file, self._lowest)
        except DamagedScores as error:
            message = str(error).removeprefix(f"{file.name}: ")
            file = replace(file, status="skipped", message=message, seconds=0.0, windows=0)
            return Found(file, site, began, NO_DETECTIONS, NO_DETECTIONS)
        if never := self.never_at(site.name):
            rows = rows[~np.isin(rows["species"], never)]
        if self.judge.has_verdicts(file):
            rows = self._judged(file, rows)
            rows = rows[self.wanted[rows["species"]]]
        rows = detections.merged(rows) if self.settings.selection.merge else rows
        return self._in_range(Found(file, site, began, rows, NO_DETECTIONS))

    def never_at(self, site: str) -> list[int]:
        """List the columns of the species that a rule excludes from a site."""
        return self._never.get(rules.EVERYWHERE, []) + self._never.get(site, [])

    def judged_windows(self, files: Iterable[ScannedFile] | None = None) -> Iterator[JudgedWindow]:
        """Yield the outcome of every verdict on `files`, or else on all files."""
        for file in filter(self.judge.has_verdicts, self.files if files is None else files):
            for (window, column), outcome in self.judge.outcomes(file, self.score_of(file)).items():
                yield JudgedWindow(file, window, column, self.own_species[column], outcome)

    @cached_property
    def disputes(self) -> list[JudgedWindow]:
        return [judged for judged in self.judged_windows() if judged.outcome.word == "disputed"]

    def score_of(self, file: ScannedFile) -> ScoreOf:
        """Return a function that looks up a stored score of `file`, or 0. The scores are read when first needed."""

        @cache
        def stored() -> tuple[np.ndarray, np.ndarray]:
            try:
                rows = self._windows(file, np.zeros(len(self.species)))
            except DamagedScores:  # the tables report it
                rows = NO_DETECTIONS
            keys = self._keys(rows)
            order = np.argsort(keys, kind="stable")
            return keys[order], rows["score"][order]

        def score(spot: Spot) -> float:
            keys, scores = stored()
            at = np.searchsorted(keys, key := spot[0] << 16 | spot[1])
            return float(scores[at]) if at < len(keys) and keys[at] == key else 0.0

        return score

    def _keys(self, rows: np.ndarray) -> np.ndarray:
        return np.rint(rows["start_s"] / self.model.step_s).astype(np.int64) << 16 | rows["species"]

    def _judged(self, file: ScannedFile, rows: np.ndarray) -> np.ndarray:
        """Return a file's detections without the wrong ones, and with the right ones."""
        score_of = self.score_of(file)
        decided = {spot: each.word for spot, each in self.judge.outcomes(file, score_of).items() if each.is_decided}
        right = [
            (*span_of(file, self.model, spot[0]), spot[1], score_of(spot), True)
            for spot, word in decided.items()
            if word == "right"
        ]
        unjudged = rows[~np.isin(self._keys(rows), [window << 16 | column for window, column in decided])]
        rows = np.concatenate([unjudged, np.array(right, detections.DETECTION)])
        return rows[np.argsort(self._keys(rows))]

    def _in_range(self, found: Found) -> Found:
        rows = found.detections
        position = found.place.position
        if not len(rows) or position is None or self.range_filter is None:
            return found
        likely = rows["right"].copy()
        weeks = found.weeks()
        for week in set(weeks.tolist()):
            likely |= (weeks == week) & self.range_filter.likely(position, week)[rows["species"]]
        return found if likely.all() else replace(found, detections=rows[likely], unlikely=rows[~likely])

    def windows(self, file: ScannedFile, lowest: float = FLOOR) -> np.ndarray:
        """Every stored score of the wanted species from `lowest` up, whatever its threshold or verdict."""
        return self._windows(file, np.where(self.wanted, lowest, np.inf))

    def _windows(self, file: ScannedFile, lowest: np.ndarray) -> np.ndarray:
        """`lowest` has a value for each species."""
        model = self.model
        layer = self.settings.layer
        scores = self.store.scores(file, lowest.min(), layer)
        high = scores["score"] >= lowest[scores["species"]] - ROUNDING
        if model.smoothing and high.any():  # smoothing lifts no species above its best window
            species = scores["species"][high]
            scores = self.store.scores(file, 0, layer)
            scores = scores[np.isin(scores["species"], species)]
            scores = detections.smoothed(scores, file.windows, model.smoothing, round(model.window_s / model.step_s))
        else:
            scores = scores.compress(high)
        rows = detections.in_seconds(scores, model.step_s, model.window_s, file.seconds)
        return rows.compress(rows["score"] >= lowest[rows["species"]])

    def _columns(self, codes: Sequence[str]) -> dict[str, int]:
        columns = match([Species(code) for code in codes], self.own_species) if codes else []
        return {code: column for code, column in zip(codes, columns, strict=True) if column is not None}
