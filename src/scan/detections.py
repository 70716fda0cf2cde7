"""Turn a scan's stored scores and verdicts into detections with a site, a time and a range check."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache, cached_property, lru_cache
from itertools import chain

import numpy as np

from ..common.logging import log
from ..common.species import Species, is_species, match
from ..common.window_scores import FLOOR, SPARSE
from ..errors import UserError
from ..formats.annotations import Annotation
from ..media.audio_file import elapsed_s, file_s, gaps_from_bytes
from ..models.ranges import ALL_YEAR, MIN_PROBABILITY, open_ranges, week_of
from .judging import EVERYWHERE, Judge, Outcome, ScoreOf, Spot, rules_in_force, span_of
from .origin import Origin, Position, later, read_origin
from .records import FileEntry, ScannedFile
from .settings import EVERY_SPECIES, ScanSettings
from .sites import Site, Sites
from .store import DamagedScores, ScanStore
from .verdicts import Verdict

DETECTION = np.dtype([("start_s", "f8"), ("end_s", "f8"), ("species", "u2"), ("score", "f8"), ("right", "?")])
DECIMALS = 4  # scores are rounded before a threshold is applied, so that a table and its threshold agree

POSITION_DECIMALS = 2  # a kilometre, so that a GPS that wanders does not make a new place of each file
MAX_PEEKS = 100  # files whose headers are searched for coordinates before a scan
WAY_OUT = f"To do without a range model, add --allow {EVERY_SPECIES}."

MAX_KEPT_BYTES = 100_000_000
ROUNDING = 10.0**-DECIMALS
NO_DETECTIONS = np.zeros(0, DETECTION)
Span = tuple[datetime, float, np.ndarray]  # a time in it, the seconds of the file in it, and its detections' species


def smooth_scores(scores: np.ndarray, windows: int, weight: float, reach: int) -> np.ndarray:
    """Each score mixed with those `reach` windows to either side, as `postprocess.smooth` does for all.

    A window with no score of its own gets one from its neighbours.
    """
    if not weight or not len(scores):
        return scores
    stored = scores["window"].astype(np.int64) << 16 | scores["species"]
    keys = np.unique(np.concatenate([stored - (reach << 16), stored, stored + (reach << 16)]))
    keys = keys[(keys >= 0) & (keys >> 16 < windows)]
    window = keys >> 16

    def values_at(step: int) -> np.ndarray:
        wanted = keys + (step << 16)
        at = np.searchsorted(stored, wanted).clip(max=len(stored) - 1)
        return np.where(stored[at] == wanted, scores["score"][at], 0.0)

    neighbours = np.count_nonzero([window >= reach, window + reach < windows], axis=0)
    own = values_at(0)
    mixed = (1 - weight) * own + weight * (values_at(-reach) + values_at(reach)) / np.maximum(neighbours, 1)
    result = np.zeros(len(keys), SPARSE)
    result["window"] = window
    result["species"] = keys & 0xFFFF
    result["score"] = np.where(neighbours > 0, mixed, own)
    return result


def windows_to_seconds(scores: np.ndarray, step_s: float, window_s: float, seconds: float) -> np.ndarray:
    start_s = scores["window"] * step_s
    rows = np.zeros(len(scores), DETECTION)
    rows["start_s"] = start_s.round(3)
    rows["end_s"] = np.minimum(start_s + window_s, seconds).round(3)
    rows["species"] = scores["species"]
    rows["score"] = scores["score"].astype(float).round(DECIMALS)
    return rows


def merge_adjacent(detections: np.ndarray) -> np.ndarray:
    """Windows of one species that touch or overlap become one detection, with their highest score."""
    if not len(detections):
        return detections
    rows = detections[np.lexsort((detections["start_s"], detections["species"]))]
    apart = (rows["species"][1:] != rows["species"][:-1]) | (rows["start_s"][1:] > rows["end_s"][:-1] + 2e-3)
    firsts = np.flatnonzero(np.r_[True, apart])
    runs = rows[firsts]
    for name in ("end_s", "score", "right"):
        runs[name] = np.maximum.reduceat(rows[name], firsts)
    return runs[np.lexsort((runs["species"], runs["start_s"]))]


class RangeFilter:
    """Raises UserError if there is no range model to be had. Sounds that are no species are likely anywhere."""

    def __init__(self, species: Sequence[Species], source: str, allowed: Collection[str]) -> None:
        try:
            self.ranges = open_ranges(species, source)
        except (UserError, OSError) as error:
            raise UserError(f"{error} {WAY_OUT}") from None
        self._exempt = np.array([each.code in allowed or not is_species(each) for each in species])
        self._remembered = lru_cache(maxsize=1024)(self._ask)

    def likely(self, position: Position, week: int) -> np.ndarray:
        """A flag for each species."""
        return self._remembered(
            round(position.latitude, POSITION_DECIMALS), round(position.longitude, POSITION_DECIMALS), week
        )

    def probabilities(self, position: Position, week: int) -> np.ndarray:
        """Return the range model's probability of each species, and 1 for those that are allowed anywhere."""
        return np.where(self._exempt, 1, self.ranges.probabilities(position.latitude, position.longitude, week)[0])

    def _ask(self, latitude: float, longitude: float, week: int) -> np.ndarray:
        return self.probabilities(Position(latitude, longitude), week) >= MIN_PROBABILITY


def needs_range_model(settings: ScanSettings, files: Iterable[Origin | ScannedFile]) -> bool:
    if EVERY_SPECIES in settings.selection.allowed:
        return False
    return bool(settings.selection.position) or any(each.position for each in chain(settings.sites, files))


def check_range_model(settings: ScanSettings, files: Sequence[FileEntry]) -> None:
    """Before a scan. Only --lat and --lon ask for the filter outright, so with other coordinates the scan goes on."""
    origins = (read_origin(file.path) for file in files[:: len(files) // MAX_PEEKS + 1])
    try:
        if needs_range_model(settings, origins):
            RangeFilter((), settings.model.source, ())
    except UserError as error:
        if settings.selection.position:
            raise
        log.warning(f"without a range model, no species will be set aside as unlikely. {error}")


@dataclass(frozen=True, slots=True)
class FileDetections:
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

    @property
    def annotation(self) -> Annotation:
        """The outcome as a label for training or adapting. It must be decided."""
        return Annotation(*self.outcome.span, self.species, present=self.outcome.word == "right", exact=False)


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
        self._never = rules_in_force(history, self.judge, self.files, self.site_of)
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
        self._kept: list[FileDetections] = []
        self._kept_bytes = 0

    def __iter__(self) -> Iterator[FileDetections]:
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

    def of_species(self, found: FileDetections) -> np.ndarray:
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

    def found(self, file: ScannedFile) -> FileDetections:
        site = self.site_of(file)
        began = site.local(datetime.fromisoformat(file.clock), file.name) if file.clock else None
        try:
            rows = self._windows(file, self._lowest)
        except DamagedScores as error:
            message = str(error).removeprefix(f"{file.name}: ")
            file = replace(file, status="skipped", message=message, seconds=0.0, windows=0)
            return FileDetections(file, site, began, NO_DETECTIONS, NO_DETECTIONS)
        if never := self.never_at(site.name):
            rows = rows[~np.isin(rows["species"], never)]
        if self.judge.has_verdicts(file):
            rows = self._judged(file, rows)
            rows = rows[self.wanted[rows["species"]]]
        rows = merge_adjacent(rows) if self.settings.selection.merge else rows
        return self._in_range(FileDetections(file, site, began, rows, NO_DETECTIONS))

    def never_at(self, site: str) -> list[int]:
        """List the columns of the species that a rule excludes from a site."""
        return self._never.get(EVERYWHERE, []) + self._never.get(site, [])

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
        rows = np.concatenate([unjudged, np.array(right, DETECTION)])
        return rows[np.argsort(self._keys(rows))]

    def _in_range(self, found: FileDetections) -> FileDetections:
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
            scores = smooth_scores(scores, file.windows, model.smoothing, round(model.window_s / model.step_s))
        else:
            scores = scores.compress(high)
        rows = windows_to_seconds(scores, model.step_s, model.window_s, file.seconds)
        return rows.compress(rows["score"] >= lowest[rows["species"]])

    def _columns(self, codes: Sequence[str]) -> dict[str, int]:
        columns = match([Species(code) for code in codes], self.own_species) if codes else []
        return {code: column for code, column in zip(codes, columns, strict=True) if column is not None}
