"""What is most worth hearing next: windows unlike those judged so far, of species that have few verdicts."""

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
from .archive import StoredWindows, embedded_files, once_each, read_windows, sample, spread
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

MIN_SPECIES_SCORE = 0.1  # that a species needs somewhere to be asked about
MIN_MISS_SCORE = 0.02
SCORE_POWER = 0.25  # low, as sure detections teach little
NOVELTY_POWER = 2
SAME_FILE = 0.5  # what is left of a window's worth for each one heard in its file
HEARING_NOISE = 0.3  # the variance that is left to a window once it is heard


@dataclass(frozen=True)
class Suggestion:
    """`score` is that of the scan's tables, and may lie far under the threshold."""

    file: ScannedFile
    start_s: float
    end_s: float
    species: Species
    score: float
    reason: str


def listening_queue(store: ScanStore, count: int = 20, *, species: Species | None = None) -> list[Suggestion]:
    """The windows without a verdict that would teach most, best first. With `species`, all are asked about that one."""
    if not 1 <= count <= MAX_COUNT:
        raise UserError(f"The queue gives 1 to {MAX_COUNT:,} windows at a time, not {count:,}.")
    files = once_each(embedded_files(store))
    scan = JudgedScan(store)
    findings = scan.findings
    askable = _Askable(findings, scan.present, species)
    rng = np.random.default_rng(len(scan.heard))  # another sample each time that verdicts have come in
    heard = windows_of(scan.heard)
    chosen = defaultdict(set, sample(files, N_SAMPLED_WINDOWS, rng))
    for file, number in _best_of_each_species(findings, spread(files, N_SURVEYED_FILES, rng.random()), askable, heard):
        chosen[file].add(number)
    newest_last = sorted(scan.heard, key=lambda judged: judged.outcome.opinions[-1].verdict.when)
    for file, numbers in windows_of(newest_last[-MAX_VERDICTS:]).items():
        chosen[file] |= numbers
    windows = read_windows(store, chosen, scan.settings.layer)
    places = zip(windows.files, windows.numbers.tolist(), strict=True)
    is_heard = np.array([number in heard.get(file, ()) for file, number in places], bool)
    if is_heard.all():
        return []

    of_file = {file: askable(file) for file in set(windows.files)}
    likeliest = _likeliest_species(windows, np.any(list(of_file.values()), axis=0))
    named = [findings.own_species[column] for column in likeliest]
    classes = Classes([*named, *scan.present], scan.absent, findings.own_species)
    examples = scan.examples(windows, windows.probabilities(classes.in_adapted), classes)
    likelihoods = _after_verdicts(examples)
    allowed = np.array([of_file[file][classes.in_adapted] for file in windows.files])

    model = scan.settings.model
    suggestions = []
    for row, at in _picks(examples, np.where(allowed, likelihoods, 0), is_heard, count):
        file = windows.files[row]
        start_s = round(float(examples.start_s[row]), 3)
        end_s = round(min(start_s + model.window_s, file.seconds), 3)
        score = float(examples.probabilities[row, at])
        if score >= findings.thresholds[classes.in_adapted[at]]:
            reason = DETECTION
        else:
            reason = LIKELY_MISS if likelihoods[row, at] >= MIN_MISS_SCORE else UNFAMILIAR
        suggestions.append(Suggestion(file, start_s, end_s, classes.species[at], round(score, 4), reason))
    return suggestions


class _Askable:
    """For a file, a flag for each of the scan's species: whether it may be asked about there."""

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


def _best_of_each_species(
    findings: Findings, files: list[ScannedFile], askable: _Askable, heard: dict[ScannedFile, set[int]]
) -> list[tuple[ScannedFile, int]]:
    """A random sample would miss rare species. This takes each species' best window in its best files."""
    best = defaultdict[int, list[tuple[float, int, int]]](list)
    for at, file in enumerate(files):
        try:
            scores = findings.store.scores(file, FLOOR, findings.settings.layer)
        except DamagedScores:
            continue  # the tables report it
        scores = scores[askable(file)[scores["species"]] & (scores["score"] >= MIN_SPECIES_SCORE)]
        if file in heard:
            scores = scores[~np.isin(scores["window"], list(heard[file]))]
        scores = scores[np.argsort(-scores["score"])]
        for number, column, score in scores[np.unique(scores["species"], return_index=True)[1]].tolist():
            best[column].append((-score, at, number))
    ranked = sorted((rank, *each) for own in best.values() for rank, each in enumerate(sorted(own)))
    return [(files[at], number) for _, _, at, number in ranked[:MAX_BEST_WINDOWS]]


def _likeliest_species(windows: StoredWindows, wanted: np.ndarray) -> np.ndarray:
    """Those with a fair score somewhere; failing that, the best one."""
    best = np.zeros(len(wanted))
    np.maximum.at(best, windows.scores["species"], windows.scores["score"])
    order = np.argsort(-np.where(wanted, best, -1), kind="stable")[: min(MAX_SPECIES, max(wanted.sum(), 1))]
    return order[: max((best[order] >= MIN_SPECIES_SCORE).sum(), 1)]


def _after_verdicts(examples: Examples) -> np.ndarray:
    """The probabilities that adapting would give now."""
    if not examples.labelled.any():
        return np.maximum(examples.probabilities, MIN_SCORE)
    regression = Regression(examples, N_LANDMARKS)
    return sigmoid(regression.logits + regression.features @ regression.fit(USUAL_PENALTY))


def _picks(examples: Examples, likelihoods: np.ndarray, is_heard: np.ndarray, count: int) -> Iterator[tuple[int, int]]:
    """Rows and species, one after another: each pick lowers the worth of its species, file, site and like sounds."""
    novelty = _Novelty(examples.embeddings, is_heard)
    _, files = np.unique(examples.recordings, return_inverse=True)
    _, sites = np.unique(examples.sites, return_inverse=True)
    right = (examples.labels == 1).sum(axis=0)
    asked = right + (examples.labels == 0).sum(axis=0)
    # A species that has proved wrong so far is asked about less.
    worth = likelihoods**SCORE_POWER * (1 + right) / (2 + asked)
    taken = is_heard.copy()
    for _ in range(count):
        of_species = worth / (1 + asked)
        of_file = SAME_FILE ** _over_the_least(np.bincount(files, taken))[files].clip(max=20)
        of_site = 1 / np.sqrt(1 + np.bincount(sites, taken))[sites]
        of_window = np.where(taken, 0, of_species.max(axis=1) * novelty.variances**NOVELTY_POWER * of_file * of_site)
        row = int(of_window.argmax())
        if of_window[row] <= 0:
            return
        column = int(of_species[row].argmax())
        yield row, column
        taken[row] = True
        asked[column] += 1
        novelty.hear(row)


def _over_the_least(counts: np.ndarray) -> np.ndarray:
    return counts - counts.min()


class _Novelty:
    """How little the heard windows say of each other one: a Gaussian process's variance, from 1 down."""

    def __init__(self, embeddings: np.ndarray, is_heard: np.ndarray) -> None:
        self._directions = directions(embeddings, centre_of(embeddings))
        likeness = kernel(self._directions[is_heard], self._directions)
        root = cholesky(likeness[:, is_heard] + HEARING_NOISE * np.eye(len(likeness)), lower=True)
        self._explained = solve_triangular(root, likeness, lower=True) if len(likeness) else likeness
        self.variances = 1 - (self._explained**2).sum(axis=0)

    def hear(self, row: int) -> None:
        covariance = kernel(self._directions[[row]], self._directions)[0] - self._explained[:, row] @ self._explained
        explained = covariance / np.sqrt(self.variances[row] + HEARING_NOISE)
        self._explained = np.vstack([self._explained, explained])
        self.variances = self.variances - explained**2
