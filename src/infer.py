"""Inference: cut audio into windows, score them, and blend several models. Audio is streamed in constant memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from heapq import merge
from itertools import groupby, islice
from math import ceil, inf
from numbers import Real
from pathlib import Path
from threading import Lock

import numpy as np

from .common.logging import log
from .common.metrics import macro_auc
from .common.recordings import ROW_S, Soundscape
from .common.settings import with_changes
from .common.species import Species, lacking, match, union
from .common.window_scores import TOUCHING_S, Scores, blend, no_scores, take_columns
from .errors import UserError, plural, some
from .formats.species_list import read_species_list, species_on_list
from .media.audio import Decoder, regular_starts, windows
from .media.audio_file import UnreadableAudio
from .models.base import Prediction, Predictor
from .models.out_of_fold import HeldOut, read_shared
from .models.registry import find_model, open_model
from .models.run_folder import find_tuning
from .postprocess import Answers, answer, join_answers
from .schema import Device, PostProcess

OUT_OF_FOLD = "oof"
BlendWeights = Sequence[float] | str | None
CANDIDATE_WEIGHTS = (1.0, 1 / 2, 2.0, 1 / 4, 4.0, 1 / 16, 16.0)  # in a tie, the earlier weight wins
MIN_AUC_GAIN = 1e-4

# --- Window settings


MIN_SHIFT_S = 0.5  # this shift already makes scoring ten times slower
SILENCE = 1e-7  # less than one step of 24-bit audio

# --- Rank averaging


def percentiles(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return, for each value, the share of `among` that is lower. Ties count half."""
    ordered = np.sort(among)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(ordered))


def rank_average(scores: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Blend one species' scores (models, windows) by rank into one score per window. NaN scores are ignored.

    Windows are ordered by their weighted mean rank, and then given the sorted weighted means of the scores in that
    order. Plain ranks would not do, because a threshold on them would predict every species equally often.
    """
    voted = ~np.isnan(scores)
    shares = voted * np.array(weights, float)[:, None]
    shares /= np.where(voted.any(axis=0), shares.sum(axis=0), 1)
    ranks = np.zeros(scores.shape)
    for model in np.flatnonzero(voted.any(axis=1)):
        model_scores = scores[model, voted[model]]
        ranks[model, voted[model]] = percentiles(model_scores, model_scores)
    mean_ranks = (shares * ranks).sum(axis=0).round(12)  # so that equal sums tie
    means = np.sort((shares * np.nan_to_num(scores)).sum(axis=0))
    return means[np.searchsorted(np.sort(mean_ranks), mean_ranks)].astype(np.float32)


# --- Blend weights


def checked_weights(weights: Sequence[float] | str, models: int) -> tuple[float, ...]:
    """Validate one blend weight per model, given as numbers or as text such as `2,1`, and scale the largest to 1."""
    try:
        numbers = tuple(map(float, weights.strip("[]()").split(",") if isinstance(weights, str) else weights))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(0 < number < inf for number in numbers):
        raise UserError(f"The weights must be '{OUT_OF_FOLD}' or numbers above 0 such as 2,1, not {weights!r}.")
    if len(numbers) != models:
        raise UserError(f"Give one weight for each model: {plural(models, 'weight')}, not {len(numbers)}.")
    return tuple(number / max(numbers) for number in numbers)


def out_of_fold_weights(runs: Sequence[Path], *, by_rank: bool) -> tuple[float, ...]:
    """Fit blend weights for macro AUC on the audio that every run held out."""
    return fitted_weights(*read_shared(runs), by_rank=by_rank)


def blend_held_out(parts: Sequence[HeldOut], weights: Sequence[float]) -> HeldOut:
    """Return the weighted mean of several runs' scores on the same windows."""
    values = np.average([part.scores.values for part in parts], axis=0, weights=np.array(weights, np.float32))
    return replace(parts[0], scores=replace(parts[0].scores, values=values))


def fitted_weights(parts: Sequence[HeldOut], noun: str, *, by_rank: bool = False) -> tuple[float, ...]:
    """Fit a blend weight to each run's scores on the same windows. Without a gain in macro AUC, they stay equal."""
    if by_rank:
        ranks = (
            np.apply_along_axis(lambda values: percentiles(values, values), 0, part.scores.values) for part in parts
        )
        parts = [replace(part, scores=replace(part.scores, values=own)) for part, own in zip(parts, ranks, strict=True)]

    @cache
    def auc(weights: tuple[float, ...]) -> float:
        return float(blend_held_out(parts, weights).measure(macro_auc))

    equal = (1.0,) * len(parts)
    best = equal
    while True:
        trials = [(*best[:run], weight, *best[run + 1 :]) for weight in CANDIDATE_WEIGHTS for run in range(len(parts))]
        if auc(better := max(trials, key=auc)) < auc(best) + MIN_AUC_GAIN:
            break
        best = better
    log.info(
        f"Macro AUC on {plural(len(parts[0].truth), f'out-of-fold {noun}')}: {auc(equal):.4f} with equal weights, "
        f"{auc(best):.4f} with weights fitted on the same audio"
    )
    return best


@dataclass(frozen=True)
class ScoredWindows(Prediction):
    start_s: np.ndarray  # (windows,)
    waveforms: np.ndarray  # (windows, samples)


class JointModel:
    """Several models with the same sample rate and window, combined into one so that audio is decoded once.

    Its probabilities are the given `columns` of each model, side by side. Its embeddings are the first model's.
    """

    # Files are decoded on many threads, but only one may predict at a time: a model uses every core for one batch.
    _lock = Lock()

    def __init__(self, predictors: Sequence[Predictor], columns: Sequence[Sequence[int | None]]) -> None:
        self.rate_hz = predictors[0].rate_hz
        self.window_s = predictors[0].window_s
        self.rows = predictors[0].rows
        self.batch_size = min(predictor.batch_size for predictor in predictors)
        self._predictors = predictors
        self._columns = columns

    def predict(self, waveforms: np.ndarray) -> Prediction:
        with self._lock:
            predictions = [predictor.predict(waveforms) for predictor in self._predictors]
        parts = map(take_columns, (prediction.probabilities for prediction in predictions), self._columns)
        rows = [
            np.stack([take_columns(window, columns) for window in prediction.rows])
            for prediction, columns in zip(predictions, self._columns, strict=True)
            if prediction.rows is not None
        ]
        return Prediction(np.hstack(list(parts)), predictions[0].embeddings, rows=np.dstack(rows) if rows else None)


WindowModel = Predictor | JointModel


def batches(
    stream: Iterator[tuple[int, np.ndarray]], rate_hz: int, size: int = Predictor.batch_size
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group the output of `windows` into batches of start seconds (windows,) and waveforms (windows, samples)."""
    while batch := list(islice(stream, size)):
        yield np.array([start for start, _ in batch]) / rate_hz, np.stack([window for _, window in batch])


def predict(predictor: WindowModel, waveforms: np.ndarray) -> Prediction:
    """Score waveforms (windows, samples). Digital silence scores 0, whatever the network outputs for it."""
    prediction = predictor.predict(waveforms)
    silent = is_silent(waveforms)
    prediction.probabilities[silent] *= 0  # multiplying keeps the NaN of a species that the model lacks
    if prediction.rows is not None:
        length = round(ROW_S * predictor.rate_hz)
        for row in range(predictor.rows):
            prediction.rows[is_silent(waveforms[:, row * length : (row + 1) * length]), row] *= 0
    return prediction


def is_silent(waveforms: np.ndarray) -> np.ndarray:
    return np.ptp(waveforms, axis=1) < SILENCE


def predict_windows(
    predictor: WindowModel, blocks: Iterable[np.ndarray], starts: Iterable[int] | None = None
) -> Iterator[ScoredWindows]:
    """Score a stream of audio at the model's rate, a batch at a time.

    `starts` are the samples at which windows begin, in rising order. By default, windows follow each other.
    """
    starts = regular_starts(predictor.window_s, predictor.rate_hz) if starts is None else starts
    stream = windows(blocks, starts, round(predictor.window_s * predictor.rate_hz), predictor.rate_hz)
    for start_s, waveforms in batches(stream, predictor.rate_hz, predictor.batch_size):
        prediction = predict(predictor, waveforms)
        yield ScoredWindows(prediction.probabilities, prediction.embeddings, start_s, waveforms, rows=prediction.rows)


def predict_all(
    predictor: WindowModel, blocks: Iterable[np.ndarray], starts: Iterable[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start seconds and the probabilities of all the windows that `predict_windows` scores."""
    scored = [(batch.start_s, batch.probabilities) for batch in predict_windows(predictor, blocks, starts)]
    return np.concatenate([start_s for start_s, _ in scored]), np.concatenate([values for _, values in scored])


def predict_rows(
    predictor: WindowModel, blocks: Iterable[np.ndarray], shifts_s: Sequence[float] = (0.0,)
) -> tuple[np.ndarray, np.ndarray]:
    """Score 5 s rows with a model that has `rows`, and return their start seconds and probabilities.

    The windows overlap by about half, and a row gets the mean of those that hold it. The last rows may be padding.
    """
    rate_hz = predictor.rate_hz
    by_start: dict[int, list[np.ndarray]] = {}
    for batch in predict_windows(
        predictor, blocks, regular_starts(ROW_S * max(predictor.rows // 2, 1), rate_hz, shifts_s)
    ):
        assert batch.rows is not None
        for start_s, rows in zip(batch.start_s, batch.rows, strict=True):
            for row, values in enumerate(rows):
                by_start.setdefault(round((start_s + row * ROW_S) * rate_hz), []).append(values)
    starts = sorted(by_start)
    return np.array(starts) / rate_hz, np.stack([np.mean(by_start[start], axis=0) for start in starts])


def row_starts(rate_hz: int, window_s: float, shift_s: float = 0.0) -> Iterator[int]:
    """Yield the start sample of each window that is needed to cover the 5 s rows, shifted by `shift_s`.

    Windows shorter than a row are spread from its start to its end, so that no bird leaks into the next row.
    """
    offsets_s = shift_s + np.linspace(0, max(ROW_S - window_s, 0), ceil(ROW_S / window_s))
    return regular_starts(max(ROW_S, window_s), rate_hz, offsets_s.tolist())


def mean_over_shifts(
    scores: Scores, shifts_s: Sequence[float], rate_hz: int, window_s: float, duration_s: float
) -> Scores:
    """Reduce the scores of the windows at every shift's `row_starts` to one score per 5 s row of a file.

    A row gets the mean of its own score and those of the shifted rows that overlap it, weighted by the overlap.
    """
    samples = np.rint(scores.start_s * rate_hz)

    def at_shift(shift_s: float) -> Scores:
        kept = np.isin(samples, list(islice(row_starts(rate_hz, window_s, shift_s), len(samples))))
        return Scores(scores.files[kept], scores.start_s[kept], scores.end_s[kept], scores.species, scores.values[kept])

    unshifted = at_shift(0.0)
    start_s = ROW_S * np.arange(max(1, ceil(min(duration_s, unshifted.end_s[-1]) / ROW_S - 1e-6)))
    rows = unshifted.on_windows(start_s, start_s + ROW_S)
    total = rows.values.copy()
    weights = np.ones((len(start_s), 1), np.float32)
    for shift_s in shifts_s[1:]:
        inside_s = shift_s + start_s[:-1]
        inside_s = inside_s[inside_s + ROW_S < duration_s + TOUCHING_S]  # padding would lower the last row's scores
        values = at_shift(shift_s).on_windows(inside_s, inside_s + ROW_S).values
        for first, overlap in enumerate((1 - shift_s / ROW_S, shift_s / ROW_S)):
            total[first : first + len(values)] += overlap * values
            weights[first : first + len(values)] += overlap
    return replace(rows, values=total / weights)


@dataclass(frozen=True)
class FileScores:
    """Each model's scores for a file's consecutive 5 s windows, and any problem met while decoding the file."""

    scores: list[Scores]
    duration_s: float = 0.0
    problem: str = ""


@dataclass
class Scorer:
    """A group of models that score files for one list of species. Species that are not `wanted` score NaN."""

    predictors: Sequence[Predictor]
    species: tuple[Species, ...]
    wanted: frozenset[Species]
    shifts_s: tuple[float, ...] = (0.0,)
    _columns: list[list[int | None]] = field(init=False)

    def __post_init__(self) -> None:
        self._columns = [
            [column if species in self.wanted else None for species, column in zip(self.species, columns, strict=True)]
            for columns in (match(self.species, predictor.species) for predictor in self.predictors)
        ]

    def nothing(self) -> FileScores:
        """Return scores with no windows, which stand in for a file that was not scored."""
        return FileScores([no_scores(self.species)] * len(self.predictors))

    def drop_shifts(self) -> float:
        """Stop scoring shifted windows, and return the share of the work that remains."""
        share = 1 / len(self.shifts_s)
        if share < 1:
            log.warning("dropping the shifted windows to meet the deadline")
        self.shifts_s = (0.0,)
        return share

    def predict_file(self, path: Path) -> FileScores:
        """Score a file with each model, or raise UnreadableAudio. A model whose networks were all dropped gives NaN."""
        shapes: dict[tuple[int, float, int], list[int]] = {}
        for index, predictor in enumerate(self.predictors):
            if predictor.networks:
                shapes.setdefault((predictor.rate_hz, predictor.window_s, predictor.rows), []).append(index)
        by_model: dict[int, Scores] = {}
        for (rate_hz, window_s, _), members in shapes.items():  # the same rate and window share one decoding
            decoder = Decoder(path, rate_hz)
            by_model |= self._score(decoder, window_s, members)
        rows = max(len(model_scores.values) for model_scores in by_model.values())
        start_s = np.arange(rows) * ROW_S
        absent = np.full((rows, len(self.species)), np.nan, np.float32)
        no_vote = Scores(np.full(rows, path.name), start_s, start_s + ROW_S, self.species, absent)
        scores = [
            by_model[index].on_windows(start_s, start_s + ROW_S) if index in by_model else no_vote
            for index in range(len(self.predictors))
        ]
        return FileScores(scores, decoder.seconds, decoder.problem)

    def _score(self, decoder: Decoder, window_s: float, members: Sequence[int]) -> dict[int, Scores]:
        """Score a file with the models at the indices `members`, and return their 5 s scores by model index."""
        rate_hz = decoder.rate_hz
        model = JointModel([self.predictors[index] for index in members], [self._columns[index] for index in members])
        if model.rows:
            start_s, values = predict_rows(model, decoder, self.shifts_s)
            window_s = ROW_S
        else:
            every_start = merge(*(row_starts(rate_hz, window_s, shift_s) for shift_s in self.shifts_s))
            start_s, values = predict_all(model, decoder, (start for start, _ in groupby(every_start)))
        files = np.full(len(start_s), decoder.path.name)
        by_model = {}
        for index, model_values in zip(members, np.hsplit(values, len(members)), strict=True):
            scores = Scores(files, start_s, start_s + window_s, self.species, model_values)
            by_model[index] = mean_over_shifts(scores, self.shifts_s, rate_hz, window_s, decoder.seconds)
        return by_model


# --- Ensembles: several models blended for one list of species


@dataclass(frozen=True, kw_only=True)
class Blending:
    """The user's options for blending the scores of several models and of shifted windows."""

    weights: BlendWeights = None
    by_rank: bool = False
    shift_s: float | None = None

    def shifts_s(self) -> tuple[float, ...]:
        """Return the offsets at which windows are scored: 0 and each multiple of `shift_s` under 5 s."""
        if not self.shift_s:
            return (0.0,)
        if not (isinstance(self.shift_s, Real) and MIN_SHIFT_S <= self.shift_s < ROW_S):
            raise UserError(
                f"The shift must be from {MIN_SHIFT_S:g} to under {ROW_S:g} seconds, such as 2.5, not {self.shift_s!r}."
            )
        return tuple(np.arange(0, ROW_S - TOUCHING_S, self.shift_s).tolist())

    def weights_of(self, models: Sequence[Path | str]) -> tuple[float, ...] | None:
        """Return the given or out-of-fold weight of each model, or None if the user asked for neither."""
        if self.weights is None:
            return None
        if isinstance(self.weights, str) and self.weights.lower() == OUT_OF_FOLD:
            return out_of_fold_weights([find_model(model).path for model in models], by_rank=self.by_rank)
        return checked_weights(self.weights, len(models))


PLAIN_MEAN = Blending()


@dataclass(frozen=True)
class Blended:
    """A file's blended scores for its consecutive 5 s windows. A file that was not scored has no windows."""

    soundscape: Soundscape
    scores: Scores
    duration_s: float


@dataclass(frozen=True)
class Ensemble:
    """Models with their blend weights (one per model), post-processing and thresholds (one per species)."""

    scorer: Scorer
    weights: tuple[float, ...]
    postprocess: PostProcess
    thresholds: np.ndarray
    tuned_on: str = ""
    by_rank: bool = False

    @property
    def species(self) -> tuple[Species, ...]:
        return self.scorer.species

    def predict_file(self, soundscape: Soundscape, otherwise: str) -> FileScores | None:
        """Score a file with each model. If it is missing or unreadable, return None and warn, ending in `otherwise`."""
        if soundscape.path is None:
            log.warning(f"there is no audio for {soundscape.name}; {otherwise}")
            return None
        try:
            file_scores = self.scorer.predict_file(soundscape.path)
        except UnreadableAudio as error:
            log.warning(f"{soundscape.path}: {error}; {otherwise}")
            return None
        if file_scores.problem:
            log.warning(f"{soundscape.path}: {file_scores.problem}")
        return file_scores

    def blended(self, files: Iterable[tuple[Soundscape, FileScores | None]]) -> Iterator[Blended]:
        """Blend the models' scores for each file. A mean is streamed, but rank averaging first reads all files."""
        scored = ((soundscape, file_scores or self.scorer.nothing()) for soundscape, file_scores in files)
        if self.by_rank:
            return self._rank_averaged(list(scored))
        return (
            Blended(soundscape, blend(file_scores.scores, self.species, self.weights), file_scores.duration_s)
            for soundscape, file_scores in scored
        )

    def answers(self, files: Iterable[Blended]) -> Answers:
        """Post-process each file's blended scores into the predictions for its rows."""
        settings = (self.postprocess, self.thresholds)
        return join_answers(
            [answer(file.soundscape.rows, file.scores.values, file.duration_s, *settings) for file in files]
        )

    def _rank_averaged(self, files: Sequence[tuple[Soundscape, FileScores]]) -> Iterator[Blended]:
        by_model = zip(*(file_scores.scores for _, file_scores in files), strict=True)
        scores = [np.concatenate([part.values for part in parts]) for parts in by_model]
        values = np.empty_like(scores[0])
        for column in range(len(self.species)):
            values[:, column] = rank_average(np.stack([model[:, column] for model in scores]), self.weights)
        ends = np.cumsum([len(file_scores.scores[0].values) for _, file_scores in files])
        for (soundscape, file_scores), part in zip(files, np.split(values, ends[:-1]), strict=True):
            yield Blended(soundscape, replace(file_scores.scores[0], values=part), file_scores.duration_s)


def open_ensemble(
    models: Sequence[Path | str],
    *,
    listed: Sequence[Species] = (),
    species_list: Path | None = None,
    fixed_columns: bool = False,
    changes: Mapping[str, object] | None = None,
    blended: Blending = PLAIN_MEAN,
    device: Device = "auto",
) -> Ensemble:
    """Load `models` as an ensemble that predicts the species `listed` by the data, or else all that they know.

    `species_list` narrows those species. With `fixed_columns`, listed species that no model knows stay and score 0.
    Values in `changes` that are not None override the post-processing; `blended.weights` overrides tuned weights.
    """
    if not models:
        raise UserError("Name at least one model.")
    with_changes(PostProcess(), changes)  # report a bad setting before the models load
    shifts_s = blended.shifts_s()
    weights = blended.weights_of(models)
    asked = read_species_list(species_list) if species_list else None
    predictors = [open_model(model, device) for model in models]
    fingerprints = [predictor.fingerprint for predictor in predictors]
    if twice := [model.path for index, model in enumerate(predictors) if model.fingerprint in fingerprints[:index]]:
        raise UserError(f"{twice[0]} has the same weights as an earlier --model. Name it once; `tune` fits weights.")
    species = _choose_species(predictors, listed, asked)
    scorer = Scorer(predictors, tuple(listed) if fixed_columns else species, frozenset(species), shifts_s)

    tuning = find_tuning([predictor.path for predictor in predictors], fingerprints)
    settings = with_changes((tuning or predictors[0]).postprocess, changes)
    ensemble = Ensemble(scorer, (1.0,) * len(models), settings, np.full(len(scorer.species), settings.threshold))
    if tuning:
        tuned = {} if (changes or {}).get("threshold") is not None else tuning.thresholds_for(scorer.species)
        ensemble = replace(
            ensemble,
            weights=tuple(tuning.weights[fingerprint] for fingerprint in fingerprints),
            thresholds=np.array([tuned.get(bird.code, settings.threshold) for bird in scorer.species]),
            tuned_on=str(tuning.report["labels"]),
        )
    ensemble = replace(ensemble, weights=weights or ensemble.weights, by_rank=blended.by_rank)
    if len(models) > 1:
        shares = zip(predictors, np.divide(ensemble.weights, sum(ensemble.weights)), strict=True)
        named = ", ".join(f"{predictor.name} {share:.2f}" for predictor, share in shares)
        log.info(f"Blending {'ranks' if blended.by_rank else 'probabilities'} with the weights {named}")
    origin = "tuned" if tuning else f"from {predictors[0].name}"
    log.info(f"Post-processing ({origin}): " + ", ".join(f"{name} {value}" for name, value in asdict(settings).items()))
    return ensemble


def _choose_species(
    predictors: Sequence[Predictor], listed: Sequence[Species], asked: Sequence[Species] | None
) -> tuple[Species, ...]:
    """Return the `listed` species (by default all) that are `asked` for and known to a model. Warn of gaps."""
    known = tuple(dict.fromkeys(union(predictor.species for predictor in predictors)))  # a model may list one twice
    wanted = listed or known
    if asked is not None:
        wanted = species_on_list(asked, wanted, known)
    for predictor in predictors:
        missing = lacking(wanted, predictor.species)
        if len(missing) == len(wanted):
            raise UserError(
                f"{predictor.path} knows none of the species asked for ({some(wanted or asked or (), 4)}). "
                f"It knows {some(predictor.species, 4)}."
            )
        if missing:
            log.warning(f"{predictor.name} lacks {len(missing):,} of the species: {some(missing, 30)}")
    unknown = set(lacking(wanted, known))
    species = tuple(bird for bird in wanted if bird not in unknown)
    if len(species) < len(known):
        log.info(f"Predicting {len(species):,} of the {len(known):,} species that the models know")
    return species
