"""Active learning: choose the windows to listen to next, favouring unfamiliar sounds and species with few verdicts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from ..common.species import Species, match
from ..common.window_scores import FLOOR
from ..errors import UserError
from ..models.base import MIN_SCORE, directions, kernel, sigmoid
from ..models.ranges import ALL_YEAR
from ..scan.detections import Findings
from ..scan.records import ScannedFile
from ..scan.store import DamagedScores, ScanStore
from .archive import StoredWindows, embedded_files, read_windows, sample, spread, unique_files
from .examples import Classes, Examples, JudgedScan, windows_of
from .fitting import USUAL_PENALTY, Regression, centre_of

DETECTION = "a detection to check"
LIKELY_MISS = "a likely miss"
UNFAMILIAR = "a sound unlike those heard so far"

# A large scan is sampled, so that an answer takes seconds.
N_SAMPLED_WINDOWS = 1500
N_SURVEYED_FILES = 1000
MAX_BEST_WINDOWS = 300
MAX_VERDICTS = 1000
MAX_SPECIES = 300
N_LANDMARKS = 768
MAX_COUNT = 1000

MIN_SPECIES_SCORE = 0.1  # a species is only asked about if some window reaches this score
MIN_MISS_SCORE = 0.02
SCORE_POWER = 0.25  # low, because the model learns little from confident detections
NOVELTY_POWER = 2
SAME_FILE_FACTOR = 0.5  # a window's priority is multiplied by this for each judged window in its file
NOISE_VARIANCE = 0.3  # the Gaussian process's noise variance for a judged window


@dataclass(frozen=True)
class Suggestion:
    """A window and species to listen to. `score` is the one in the scan's tables, and may be far below threshold."""

    file: ScannedFile
    window: int
    species: Species
    score: float
    reason: str


def listening_queue(store: ScanStore, count: int = 20, *, species: Species | None = None) -> list[Suggestion]:
    """Suggest the unjudged windows that would teach the model most, best first. With `species`, ask only about it."""
    if not 1 <= count <= MAX_COUNT:
        raise UserError(f"The queue's length must be between 1 and {MAX_COUNT:,} windows, not {count:,}.")
    files = unique_files(embedded_files(store))
    scan = JudgedScan(store)
    findings = scan.findings
    askable = _SpeciesFilter(findings, scan.present, species)
    rng = np.random.default_rng(len(scan.judged))  # new verdicts give a new sample
    reviewed = windows_of(scan.judged)
    chosen = defaultdict(set, sample(files, N_SAMPLED_WINDOWS, rng))
    for file, number in _best_per_species(findings, spread(files, N_SURVEYED_FILES, rng.random()), askable, reviewed):
        chosen[file].add(number)
    by_time = sorted(scan.judged, key=lambda judged: judged.outcome.opinions[-1].verdict.when)
    for file, numbers in windows_of(by_time[-MAX_VERDICTS:]).items():
        chosen[file] |= numbers
    windows = read_windows(store, chosen, scan.settings.layer)
    places = zip(windows.files, windows.numbers.tolist(), strict=True)
    is_judged = np.array([number in reviewed.get(file, ()) for file, number in places], bool)
    if is_judged.all():
        return []

    askable_in = {file: askable(file) for file in set(windows.files)}
    likeliest = _likeliest_species(windows, np.any(list(askable_in.values()), axis=0))
    named = [findings.own_species[column] for column in likeliest]
    classes = Classes([*named, *scan.present], scan.absent, findings.own_species)
    examples = scan.examples(windows, windows.probabilities(classes.in_adapted), classes)
    likelihoods = _adapted_probabilities(examples)
    allowed = np.array([askable_in[file][classes.in_adapted] for file in windows.files])

    suggestions = []
    for row, index in _pick(examples, np.where(allowed, likelihoods, 0), is_judged, count):
        file = windows.files[row]
        score = float(examples.probabilities[row, index])
        if score >= findings.thresholds[classes.in_adapted[index]]:
            reason = DETECTION
        else:
            reason = LIKELY_MISS if likelihoods[row, index] >= MIN_MISS_SCORE else UNFAMILIAR
        suggestions.append(Suggestion(file, int(windows.numbers[row]), classes.species[index], round(score, 4), reason))
    return suggestions


class _SpeciesFilter:
    """A callable that returns, for a file, a mask of the scan's species that the listener may be asked about."""

    def __init__(self, findings: Findings, confirmed: Sequence[Species], only: Species | None) -> None:
        self._findings = findings
        columns = np.arange(len(findings.species))
        self._anywhere = np.isin(columns, np.array(match(list(set(confirmed)), findings.own_species)))
        self._wanted = findings.wanted & (findings.is_species | self._anywhere)
        if only:
            [column] = match([only], findings.own_species)
            if column is None:
                raise UserError(f"Neither the scan's model nor a verdict names {only}.")
            self._wanted = self._anywhere = columns == column

    def __call__(self, file: ScannedFile) -> np.ndarray:
        findings = self._findings
        site = findings.site_of(file)
        askable = self._wanted.copy()
        if site.position and findings.range_filter:
            askable &= findings.range_filter.likely(site.position, ALL_YEAR) | self._anywhere
        askable[findings.never_at(site.name)] = False
        return askable


def _best_per_species(
    findings: Findings, files: list[ScannedFile], askable: _SpeciesFilter, reviewed: dict[ScannedFile, set[int]]
) -> list[tuple[ScannedFile, int]]:
    """Return each species' best unjudged window in its top-scoring files. A random sample would miss rare species."""
    best = defaultdict[int, list[tuple[float, int, int]]](list)
    for index, file in enumerate(files):
        try:
            scores = findings.store.scores(file, FLOOR, findings.settings.layer)
        except DamagedScores:
            continue  # the tables report it
        scores = scores[askable(file)[scores["species"]] & (scores["score"] >= MIN_SPECIES_SCORE)]
        if file in reviewed:
            scores = scores[~np.isin(scores["window"], list(reviewed[file]))]
        scores = scores[np.argsort(-scores["score"])]
        for number, column, score in scores[np.unique(scores["species"], return_index=True)[1]].tolist():
            best[column].append((-score, index, number))
    ranked = sorted((rank, *entry) for entries in best.values() for rank, entry in enumerate(sorted(entries)))
    return [(files[index], number) for _, _, index, number in ranked[:MAX_BEST_WINDOWS]]


def _likeliest_species(windows: StoredWindows, wanted: np.ndarray) -> np.ndarray:
    """Return the columns of `wanted` species that reach MIN_SPECIES_SCORE, best first, or else just the best one."""
    best = np.zeros(len(wanted))
    np.maximum.at(best, windows.scores["species"], windows.scores["score"])
    order = np.argsort(-np.where(wanted, best, -1), kind="stable")[: min(MAX_SPECIES, max(wanted.sum(), 1))]
    return order[: max((best[order] >= MIN_SPECIES_SCORE).sum(), 1)]


def _adapted_probabilities(examples: Examples) -> np.ndarray:
    """Return the probabilities that adapting to the verdicts so far would give."""
    if not examples.labelled.any():
        return np.maximum(examples.probabilities, MIN_SCORE)
    regression = Regression(examples, N_LANDMARKS)
    return sigmoid(regression.logits + regression.features @ regression.fit(USUAL_PENALTY))


def _pick(examples: Examples, likelihoods: np.ndarray, is_judged: np.ndarray, count: int) -> Iterator[tuple[int, int]]:
    """Yield (row, species column), best first. A pick lowers the priority of its species, file, site and sound."""
    novelty = _Novelty(examples.embeddings, is_judged)
    _, files = np.unique(examples.recordings, return_inverse=True)
    _, sites = np.unique(examples.sites, return_inverse=True)
    right = (examples.labels == 1).sum(axis=0)
    asked = right + (examples.labels == 0).sum(axis=0)
    # Ask less often about a species whose verdicts have mostly been 'wrong'.
    worth = likelihoods**SCORE_POWER * (1 + right) / (2 + asked)
    taken = is_judged.copy()
    for _ in range(count):
        by_species = worth / (1 + asked)
        by_file = SAME_FILE_FACTOR ** _subtract_min(np.bincount(files, taken))[files].clip(max=20)
        by_site = 1 / np.sqrt(1 + np.bincount(sites, taken))[sites]
        priority = np.where(taken, 0, by_species.max(axis=1) * novelty.variances**NOVELTY_POWER * by_file * by_site)
        row = int(priority.argmax())
        if priority[row] <= 0:
            return
        column = int(by_species[row].argmax())
        yield row, column
        taken[row] = True
        asked[column] += 1
        novelty.observe(row)


def _subtract_min(counts: np.ndarray) -> np.ndarray:
    return counts - counts.min()


class _Novelty:
    """How unlike the judged windows each window is, as a Gaussian process's posterior variance (at most 1)."""

    def __init__(self, embeddings: np.ndarray, is_judged: np.ndarray) -> None:
        self._directions = directions(embeddings, centre_of(embeddings))
        similarity = kernel(self._directions[is_judged], self._directions)
        root = cholesky(similarity[:, is_judged] + NOISE_VARIANCE * np.eye(len(similarity)), lower=True)
        self._explained = solve_triangular(root, similarity, lower=True) if len(similarity) else similarity
        self.variances = 1 - (self._explained**2).sum(axis=0)

    def observe(self, row: int) -> None:
        """Count a window as judged, which lowers the variance of similar windows."""
        covariance = kernel(self._directions[[row]], self._directions)[0] - self._explained[:, row] @ self._explained
        explained = covariance / np.sqrt(self.variances[row] + NOISE_VARIANCE)
        self._explained = np.vstack([self._explained, explained])
        self.variances = self.variances - explained**2
