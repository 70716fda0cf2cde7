"""Turn a scan's stored scores into detections: smoothing, thresholds, verdicts, merging and the range filter."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache, cached_property, lru_cache
from itertools import chain

import numpy as np

from ..common.logging import log
from ..common.species import Species, folded, is_species, match
from ..common.window_scores import FLOOR, SPARSE
from ..errors import UserError, did_you_mean, some
from ..formats.annotations import Annotation
from ..media.audio_file import elapsed_s, file_s, gaps_from_bytes
from ..models.ranges import ALL_YEAR, MIN_PROBABILITY, open_ranges, week_of
from .judging import EVERYWHERE, Judge, Outcome, ScoreOf, Spot, rules_in_force
from .origin import Origin, Position, iso_seconds, later, read_origin
from .records import FileEntry, ScannedFile
from .settings import EVERY_SPECIES, ScanModel, ScanSettings
from .sites import Site, Sites
from .store import DamagedScores, ScanStore
from .verdicts import Verdict
from .windows import span_of, spans_of, window_numbers

DETECTION = np.dtype([("start_s", "f8"), ("end_s", "f8"), ("species", "u2"), ("score", "f8"), ("right", "?")])
DECIMALS = 4  # scores are rounded before a threshold is applied, so that a table and its threshold agree

POSITION_DECIMALS = 2  # about a kilometre, so that GPS drift does not give each file a new position
MAX_HEADERS_READ = 100  # files whose headers are searched for coordinates before a scan
NO_RANGE_MODEL_HINT = f"To do without a range model, add --allow {EVERY_SPECIES}."

MAX_CACHED_BYTES = 100_000_000
ROUNDING = 10.0**-DECIMALS
NO_DETECTIONS = np.zeros(0, DETECTION)
Span = tuple[datetime, float, np.ndarray]  # part of a file: its start time, its seconds, its detections' species


def smooth_scores(scores: np.ndarray, windows: int, weight: float, reach: int) -> np.ndarray:
    """Mix each sparse score with the scores `reach` windows to either side, like the dense `postprocess.smooth`.

    A window with no stored score gets one from its neighbours.
    """
    if not weight or not len(scores):
        return scores
    stored = scores["window"].astype(np.int64) << 16 | scores["species"]
    keys = np.unique(np.concatenate([stored - (reach << 16), stored, stored + (reach << 16)]))
    keys = keys[(keys >= 0) & (keys >> 16 < windows)]
    window = keys >> 16

    def values_at(step: int) -> np.ndarray:
        wanted = keys + (step << 16)
        index = np.searchsorted(stored, wanted).clip(max=len(stored) - 1)
        return np.where(stored[index] == wanted, scores["score"][index], 0.0)

    neighbours = np.count_nonzero([window >= reach, window + reach < windows], axis=0)
    centre = values_at(0)
    mixed = (1 - weight) * centre + weight * (values_at(-reach) + values_at(reach)) / np.maximum(neighbours, 1)
    result = np.zeros(len(keys), SPARSE)
    result["window"] = window
    result["species"] = keys & 0xFFFF
    result["score"] = np.where(neighbours > 0, mixed, centre)
    return result


def as_detections(scores: np.ndarray, file: ScannedFile, model: ScanModel) -> np.ndarray:
    """Convert a file's SPARSE scores to DETECTION rows, with start and end times in seconds."""
    rows = np.zeros(len(scores), DETECTION)
    rows["start_s"], rows["end_s"] = spans_of(file, model, scores["window"])
    rows["species"] = scores["species"]
    rows["score"] = scores["score"].astype(float).round(DECIMALS)
    return rows


def merge_adjacent(detections: np.ndarray) -> np.ndarray:
    """Merge the touching or overlapping windows of each species into one detection with their highest score."""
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
    """A filter for the species that are likely at a place and week. It raises UserError without a range model."""

    def __init__(self, species: Sequence[Species], source: str, allowed: Collection[str]) -> None:
        try:
            self.ranges = open_ranges(species, source)
        except (UserError, OSError) as error:
            raise UserError(f"{error} {NO_RANGE_MODEL_HINT}") from None
        # Sounds that are not species are likely anywhere.
        self._exempt = np.array([label.code in allowed or not is_species(label) for label in species])
        self._cached_likely = lru_cache(maxsize=1024)(self._compute_likely)
        self._cached_probabilities = lru_cache(maxsize=64)(self.ranges.probabilities)

    def likely(self, position: Position, week: int) -> np.ndarray:
        """Return a boolean for each species: whether it is likely at `position` in `week`."""
        return self._cached_likely(
            round(position.latitude, POSITION_DECIMALS), round(position.longitude, POSITION_DECIMALS), week
        )

    def probabilities(self, position: Position, week: int) -> np.ndarray:
        """Return the range model's probability of each species, and 1 for those that are allowed anywhere."""
        return np.where(self._exempt, 1, self.ranges.probabilities(position.latitude, position.longitude, week)[0])

    def probability(self, position: Position, week: int, column: int) -> float:
        """Return the range model's own probability of one species, even an allowed one, or NaN if it lacks it."""
        place = (round(degrees, POSITION_DECIMALS) for degrees in position)
        is_known = column < len(self.ranges.known) and self.ranges.known[column]
        return float(self._cached_probabilities(*place, week)[0, column]) if is_known else np.nan

    def _compute_likely(self, latitude: float, longitude: float, week: int) -> np.ndarray:
        return self.probabilities(Position(latitude, longitude), week) >= MIN_PROBABILITY


def needs_range_model(settings: ScanSettings, files: Iterable[Origin | ScannedFile]) -> bool:
    if EVERY_SPECIES in settings.selection.allowed:
        return False
    return bool(settings.selection.position) or any(place.position for place in chain(settings.sites, files))


def check_range_model(settings: ScanSettings, files: Sequence[FileEntry]) -> None:
    """Check before a scan that a range model is available if needed. Raise with --lat and --lon, and else warn."""
    origins = (read_origin(file.path) for file in files[:: len(files) // MAX_HEADERS_READ + 1])
    try:
        if needs_range_model(settings, origins):
            RangeFilter((), settings.model.source, ())
    except UserError as error:
        if settings.selection.position:
            raise
        log.warning(f"without a range model, no species will be set aside as unlikely. {error}")


@dataclass(frozen=True, slots=True)
class FileDetections:
    """The detections of one file, with its site and local start time."""

    file: ScannedFile
    place: Site
    began: datetime | None
    detections: np.ndarray  # of DETECTION
    unlikely: np.ndarray  # the detections that the range model has set aside

    @property
    def site(self) -> str:
        return self.place.name

    @property
    def year(self) -> int:
        """The year in which the file starts, or 0 without a clock time."""
        return self.began.year if self.began else 0

    @property
    def live_share(self) -> float:
        """The fraction of the file's windows in which the microphone was not dead."""
        return max(1 - self.file.dead_windows / self.file.windows, 0) if self.file.windows else 0

    def time_at(self, second: float) -> datetime | None:
        """Return the clock time at a second of the file, allowing for the gaps of a triggered recorder."""
        if self.began is None:
            return None
        return later(
            self.began, float(elapsed_s(gaps_from_bytes(self.file.gaps), second)) if self.file.gaps else second
        )

    def iso_time_at(self, second: float) -> str:
        return iso_seconds(self.time_at(second))

    def weeks(self) -> np.ndarray:
        """Return the range model's week for each detection, or a single week if it is the same for all."""
        first = self.began
        last = self.time_at(self.file.seconds)
        if first is None or last is None:
            return np.array([ALL_YEAR])
        if (first.year, week_of(first)) == (last.year, week_of(last)):
            return np.array([week_of(first)])
        return np.array([week_of(self.time_at(start_s) or first) for start_s in self.detections["start_s"].tolist()])

    def hours(self) -> Iterator[Span]:
        """Split the file at every full hour of the clock, and yield a Span for each part."""
        return self.spans(_time_to_next_hour)

    def spans(self, time_left: Callable[[datetime], timedelta]) -> Iterator[Span]:
        """Split the file by clock time, and yield a Span for each part. `time_left` gives the time to the next cut."""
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
    """The outcome of the verdicts on one species in one window of a file."""

    file: ScannedFile
    window: int
    column: int
    species: Species
    outcome: Outcome

    @property
    def annotation(self) -> Annotation:
        """The outcome as a label for training or adapting. Use it only if the outcome is right or wrong."""
        return Annotation(*self.outcome.span, self.species, present=self.outcome.word == "right", exact=False)


def _local_start(file: ScannedFile, site: Site) -> datetime | None:
    return site.local(datetime.fromisoformat(file.clock), file.name) if file.clock else None


def _time_to_next_hour(time: datetime) -> timedelta:
    return timedelta(minutes=60 - time.minute, seconds=-time.second, microseconds=-time.microsecond)


class Findings:
    """The detections of a scan, as an iterable of FileDetections. The first pass is cached up to MAX_CACHED_BYTES.

    With `judged` False, verdicts and rules are ignored. `ranged` switches the range filter, and defaults to `judged`.
    With `limited` False, `files` also has those outside the dates and sites that the user has chosen.
    `unstored` verdicts count in addition to the stored ones. `species` has common names in the scan's language, and
    `own_species` has the model's names.
    """

    def __init__(
        self,
        store: ScanStore,
        settings: ScanSettings,
        *,
        judged: bool = True,
        ranged: bool | None = None,
        limited: bool = True,
        unstored: Sequence[Verdict] = (),
    ) -> None:
        self.store = store
        self.settings = settings
        self.model = settings.shown
        self.all_files = store.files()
        selection = settings.selection
        self.site_of = Sites(settings.sites, selection.position)
        self.judge = Judge(self.model, [*store.verdicts.history(), *unstored] if judged else ())
        history = store.verdicts.rule_history() if judged else []
        self.rules = rules_in_force(history, self.judge, self.all_files, self.site_of)
        self.files = self._within_limits() if limited and selection.has_limits else self.all_files
        names = selection.common_names
        self.own_species = tuple(self.judge.species)
        self.species = tuple(
            replace(species, common_name=names[species.code]) if species.code in names else species
            for species in self.own_species
        )
        self.needs_range_model = (judged if ranged is None else ranged) and needs_range_model(settings, self.files)
        self.common_threshold = selection.min_score or self.model.threshold
        species_thresholds = ({} if selection.min_score else self.model.thresholds) | selection.thresholds
        self.thresholds = np.full(len(self.species), self.common_threshold)
        for code, column in self._columns_by_code(list(species_thresholds)).items():
            self.thresholds[column] = species_thresholds[code]
        self.wanted = np.full(len(self.species), selection.species is None)
        self.wanted[list(self._columns_by_code(selection.species or ()).values())] = True
        self._lowest = np.where(self.wanted, self.thresholds, np.inf)
        self._cached: list[FileDetections] = []
        self._cached_bytes = 0

    def __iter__(self) -> Iterator[FileDetections]:
        for number, file in enumerate(self.files):
            detections = self._cached[number] if number < len(self._cached) else self.found(file)
            if number == len(self._cached) and self._cached_bytes < MAX_CACHED_BYTES:
                self._cached.append(detections)
                self._cached_bytes += detections.detections.nbytes + detections.unlikely.nbytes
            yield detections

    @cached_property
    def is_species(self) -> np.ndarray:
        """A boolean for each class, which is False for engines, dogs, people and other sounds that are not species."""
        return np.array([is_species(species) for species in self.own_species])

    def name_of(self, column: int) -> str:
        """Return the name to show for the species in `column`."""
        species = self.species[column]
        return species.common_name or species.scientific_name or species.code

    def of_species(self, found: FileDetections) -> np.ndarray:
        """Return a file's detections without those of sounds that are not species."""
        return found.detections[self.is_species[found.detections["species"]]]

    @property
    def expected(self) -> set[str]:
        """The codes of the species that are never unlikely: those that the user has allowed or listed."""
        selection = self.settings.selection
        listed = np.flatnonzero(self.wanted) if selection.species is not None else ()
        return {*selection.allowed, *(self.own_species[column].code for column in listed)}

    @cached_property
    def range_filter(self) -> RangeFilter | None:
        """The range filter, or None if it is not needed. Also None, with a warning, if there is no range model."""
        try:
            source = self.settings.model.source
            return RangeFilter(self.own_species, source, self.expected) if self.needs_range_model else None
        except UserError as error:
            log.warning(f"without a range model, no species is set aside as unlikely. {error}")
            return None

    def placed(self, file: ScannedFile) -> FileDetections:
        """Return a file with its site and local start time, but without its detections."""
        site = self.site_of(file)
        return FileDetections(file, site, _local_start(file, site), NO_DETECTIONS, NO_DETECTIONS)

    def found(self, file: ScannedFile) -> FileDetections:
        """Return one file's detections, after thresholds, rules, verdicts, merging and the range filter."""
        placed = self.placed(file)
        try:
            rows = self._windows(file, self._lowest)
        except DamagedScores as error:
            message = str(error).removeprefix(f"{file.name}: ")
            file = replace(file, status="skipped", message=message, seconds=0.0, windows=0)
            return replace(placed, file=file)
        if never := self.never_at(placed.site):
            rows = rows[~np.isin(rows["species"], never)]
        if self.judge.has_verdicts(file):
            rows = self._apply_verdicts(file, rows)
            rows = rows[self.wanted[rows["species"]]]
        rows = merge_adjacent(rows) if self.settings.selection.merge else rows
        return self._apply_range_filter(FileDetections(file, placed.place, placed.began, rows, NO_DETECTIONS))

    def never_at(self, site: str) -> list[int]:
        """List the columns of the species that a rule excludes from a site."""
        return self.rules.get(EVERYWHERE, []) + self.rules.get(site, [])

    def judged_windows(self, files: Iterable[ScannedFile] | None = None) -> Iterator[JudgedWindow]:
        """Yield the outcome of every verdict on `files`, or else on all files."""
        for file in filter(self.judge.has_verdicts, self.files if files is None else files):
            for (window, column), outcome in self.judge.outcomes(file, self.score_of(file)).items():
                yield JudgedWindow(file, window, column, self.own_species[column], outcome)

    @cached_property
    def disputes(self) -> list[JudgedWindow]:
        return [judged for judged in self.judged_windows() if judged.outcome.word == "disputed"]

    def score_of(self, file: ScannedFile) -> ScoreOf:
        """Return a function that gives the stored score of a spot in `file`, or 0. Scores are read on first use."""

        @cache
        def sorted_scores() -> tuple[np.ndarray, np.ndarray]:
            try:
                rows = self._windows(file, np.zeros(len(self.species)))
            except DamagedScores:  # the tables report it
                rows = NO_DETECTIONS
            keys = self._keys(file, rows)
            order = np.argsort(keys, kind="stable")
            return keys[order], rows["score"][order]

        def score(spot: Spot) -> float:
            keys, scores = sorted_scores()
            index = np.searchsorted(keys, key := spot[0] << 16 | spot[1])
            return float(scores[index]) if index < len(keys) and keys[index] == key else 0.0

        return score

    def _within_limits(self) -> list[ScannedFile]:
        """List the files that start within the chosen dates, at the chosen sites."""
        selection = self.settings.selection
        sites = [self.site_of(file) for file in self.all_files]
        chosen = set(map(folded, selection.only_sites))
        names = sorted({site.name for site in sites})
        if unknown := [name for name in selection.only_sites if folded(name) not in map(folded, names)]:
            hint = did_you_mean(unknown[0], names)
            raise UserError(f"The scan has no site '{unknown[0]}'.{hint} It has: {some(names)}. Or add --forget site.")
        files = []
        for file, site in zip(self.all_files, sites, strict=True):
            day = began.date().isoformat() if (began := _local_start(file, site)) else ""
            is_early = day < selection.first_day
            is_late = selection.last_day and not "" < day <= selection.last_day
            if not (is_early or is_late) and (not chosen or folded(site.name) in chosen):
                files.append(file)
        if not files:
            raise UserError(
                "No file of the scan starts within --from and --to at those sites. Change or --forget them."
            )
        return files

    def range_probability(self, found: FileDetections, start_s: float, column: int) -> float:
        """Return the range model's probability of a species at a second of a file, or NaN if it cannot say."""
        position = found.place.position
        if position is None or self.range_filter is None:
            return np.nan
        time = found.time_at(start_s)
        return self.range_filter.probability(position, week_of(time) if time else ALL_YEAR, column)

    def _keys(self, file: ScannedFile, rows: np.ndarray) -> np.ndarray:
        """Pack each detection's window number and species column into one sortable integer."""
        return window_numbers(file, self.model, rows["start_s"], rows["end_s"]) << 16 | rows["species"]

    def _apply_verdicts(self, file: ScannedFile, rows: np.ndarray) -> np.ndarray:
        """Return a file's detections with those judged wrong removed and those judged right added."""
        score_of = self.score_of(file)
        words = {spot: result.word for spot, result in self.judge.outcomes(file, score_of).items() if result.is_decided}
        right = [
            (*span_of(file, self.model, spot[0]), spot[1], score_of(spot), True)
            for spot, word in words.items()
            if word == "right"
        ]
        unjudged = rows[~np.isin(self._keys(file, rows), [window << 16 | column for window, column in words])]
        rows = np.concatenate([unjudged, np.array(right, DETECTION)])
        return rows[np.argsort(self._keys(file, rows))]

    def _apply_range_filter(self, found: FileDetections) -> FileDetections:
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
        """Return all stored scores of the wanted species from `lowest` up, ignoring thresholds and verdicts."""
        return self._windows(file, np.where(self.wanted, lowest, np.inf))

    def _windows(self, file: ScannedFile, lowest: np.ndarray) -> np.ndarray:
        """Return a file's smoothed scores as DETECTION rows, from `lowest` up, which has a value for each species."""
        model = self.model
        layer = self.settings.layer
        scores = self.store.scores(file, lowest.min(), layer)
        high = scores["score"] >= lowest[scores["species"]] - ROUNDING
        if model.smoothing and high.any():  # smoothing never raises a species above its highest score
            species = scores["species"][high]
            scores = self.store.scores(file, 0, layer)
            scores = scores[np.isin(scores["species"], species)]
            scores = smooth_scores(scores, file.windows, model.smoothing, round(model.window_s / model.step_s))
        else:
            scores = scores.compress(high)
        rows = as_detections(scores, file, model)
        return rows.compress(rows["score"] >= lowest[rows["species"]])

    def _columns_by_code(self, codes: Sequence[str]) -> dict[str, int]:
        columns = match([Species(code) for code in codes], self.own_species) if codes else []
        return {code: column for code, column in zip(codes, columns, strict=True) if column is not None}
