"""Inference: audio in, blended scores out. Audio is streamed, so memory does not grow with a file's length."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from math import ceil, inf
from pathlib import Path
from threading import Lock

import numpy as np

from .common.logging import log
from .common.recordings import ROW_S, Soundscape
from .common.settings import build, check_keys
from .common.species import Species, lacking, match, union
from .common.window_scores import Scores, blend, no_scores, take_columns
from .errors import UserError, some
from .formats.species_list import read_species_list, species_on_list
from .media.audio import Decoder, UnreadableAudio, regular_starts, stated_seconds, windows
from .models.predictor import Prediction, Predictor
from .models.registry import open_model
from .models.tuned_settings import find_tuning
from .postprocess import Answers, answer
from .schema import Device, PostProcess

# --- Windows in, scores out


BATCH_SIZE = 16
SILENCE = 1e-7  # under one step of 24 bits


def batches(
    blocks: Iterable[np.ndarray], starts: Iterable[int], rate_hz: int, window_s: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A stream as batches of start seconds (windows,) and waveforms (windows, samples)."""
    stream = windows(blocks, starts, round(window_s * rate_hz), rate_hz)
    while batch := list(islice(stream, BATCH_SIZE)):
        yield np.array([start for start, _ in batch]) / rate_hz, np.stack([window for _, window in batch])


def predict(predictor: Predictor, waveforms: np.ndarray) -> Prediction:
    """Whatever a network makes of digital silence, no bird is in it."""
    prediction = predictor.predict(waveforms)
    prediction.probabilities[np.ptp(waveforms, axis=1) < SILENCE] = 0
    return prediction


def row_starts(rate_hz: int, window_s: float) -> Iterator[int]:
    """Windows shorter than a row cover it from edge to edge, so that no bird leaks into the next row."""
    offsets_s = np.linspace(0, max(ROW_S - window_s, 0), ceil(ROW_S / window_s))
    return regular_starts(max(ROW_S, window_s), rate_hz, offsets_s.tolist())


@dataclass(frozen=True)
class FileScores:
    """Each model's scores for a file's consecutive 5 s windows, and what was wrong with the file."""

    scores: list[Scores]
    duration_s: float = 0.0
    problem: str = ""


@dataclass
class Scorer:
    """Several models that score files for one list of species. Those not `wanted` get no vote."""

    predictors: Sequence[Predictor]
    species: tuple[Species, ...]
    wanted: frozenset[Species]
    _columns: list[list[int | None]] = field(init=False)
    # Files may be decoded on many threads, while a model spreads one batch over every core by itself.
    _turn: Lock = field(init=False, default_factory=Lock)

    def __post_init__(self) -> None:
        self._columns = [
            [at if each in self.wanted else None for each, at in zip(self.species, columns, strict=True)]
            for columns in (match(self.species, predictor.species) for predictor in self.predictors)
        ]

    def nothing(self) -> FileScores:
        return FileScores([no_scores(self.species)] * len(self.predictors))

    def predict_file(self, path: Path) -> FileScores:
        """Raises UnreadableAudio. Models with no networks left to use get no vote."""
        shapes: dict[tuple[int, float], list[int]] = {}
        for at, predictor in enumerate(self.predictors):
            if predictor.networks:
                shapes.setdefault((predictor.rate_hz, predictor.window_s), []).append(at)
        found: dict[int, Scores] = {}
        for (rate_hz, window_s), members in shapes.items():  # models of one shape share the decoding
            decoder = Decoder(path, rate_hz)
            found |= self._score(decoder, window_s, members)
        rows = max(1, ceil(min(decoder.seconds, max(each.end_s[-1] for each in found.values())) / ROW_S - 1e-6))
        start_s = np.arange(rows) * ROW_S
        absent = np.full((rows, len(self.species)), np.nan, np.float32)
        no_vote = Scores(np.full(rows, path.name), start_s, start_s + ROW_S, self.species, absent)
        scores = [
            found[at].on_windows(start_s, start_s + ROW_S) if at in found else no_vote
            for at in range(len(self.predictors))
        ]
        return FileScores(scores, decoder.seconds, decoder.problem)

    def _score(self, decoder: Decoder, window_s: float, members: Sequence[int]) -> dict[int, Scores]:
        starts = []
        values = {at: list[np.ndarray]() for at in members}
        for start_s, waveforms in batches(decoder, row_starts(decoder.rate_hz, window_s), decoder.rate_hz, window_s):
            starts.append(start_s)
            for at in members:
                with self._turn:
                    prediction = predict(self.predictors[at], waveforms)
                values[at].append(take_columns(prediction.probabilities, self._columns[at]))
        start_s = np.concatenate(starts)
        files = np.full(len(start_s), decoder.path.name)
        return {
            at: Scores(files, start_s, start_s + window_s, self.species, np.concatenate(values[at])) for at in members
        }


# --- Blending models, for the species that they answer for


@dataclass(frozen=True)
class Ensemble:
    """`weights` has one value per model, and `thresholds` one per species."""

    scorer: Scorer
    weights: tuple[float, ...]
    postprocess: PostProcess
    thresholds: np.ndarray
    tuned_on: str = ""

    @property
    def species(self) -> tuple[Species, ...]:
        return self.scorer.species

    def predict_file(self, soundscape: Soundscape, otherwise: str) -> FileScores | None:
        """None, with a warning that ends in `otherwise`, for a file that is missing or unreadable."""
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

    def answer(self, soundscape: Soundscape, file_scores: FileScores | None) -> Answers:
        file_scores = file_scores or self.scorer.nothing()
        scores = blend(file_scores.scores, self.species, self.weights)
        return answer(soundscape.rows, scores, file_scores.duration_s, self.postprocess, self.thresholds)


def open_ensemble(
    models: Sequence[Path | str],
    *,
    listed: Sequence[Species] = (),
    species_list: Path | None = None,
    fixed_columns: bool = False,
    changes: Mapping[str, object] | None = None,
    device: Device = "auto",
) -> Ensemble:
    """Open `models` to answer for the species `listed` by the data, or else for all that they know.

    `species_list` cuts those down. With `fixed_columns`, listed species that no model knows stay and score 0.
    `changes` replace post-processing settings where they are not None.
    """
    if not models:
        raise UserError("Name at least one model.")
    check_keys(PostProcess, changes or {}, "postprocess")
    asked = read_species_list(species_list) if species_list else None
    predictors = [open_model(model, device) for model in models]
    fingerprints = [predictor.fingerprint for predictor in predictors]
    if twice := [each.path for at, each in enumerate(predictors) if each.fingerprint in fingerprints[:at]]:
        raise UserError(f"{twice[0]} has the same weights as an earlier --model. Name each once; `tune` weighs them.")
    species = _choose_species(predictors, listed, asked)
    scorer = Scorer(predictors, tuple(listed) if fixed_columns else species, frozenset(species))

    tuning = find_tuning([predictor.path for predictor in predictors], fingerprints)
    given = {name: value for name, value in (changes or {}).items() if value is not None}
    settings = build(PostProcess, asdict((tuning or predictors[0]).postprocess) | given)
    ensemble = Ensemble(scorer, (1.0,) * len(models), settings, np.full(len(scorer.species), settings.threshold))
    if tuning:
        own = {} if "threshold" in given else tuning.thresholds_for(scorer.species)
        ensemble = replace(
            ensemble,
            weights=tuple(tuning.weights[fingerprint] for fingerprint in fingerprints),
            thresholds=np.array([own.get(each.code, settings.threshold) for each in scorer.species]),
            tuned_on=str(tuning.report["labels"]),
        )
    origin = "tuned" if tuning else f"from {predictors[0].name}"
    log.info(f"Post-processing ({origin}): " + ", ".join(f"{name} {value}" for name, value in asdict(settings).items()))
    return ensemble


def _choose_species(
    predictors: Sequence[Predictor], listed: Sequence[Species], asked: Sequence[Species] | None
) -> tuple[Species, ...]:
    known = tuple(dict.fromkeys(union(predictor.species for predictor in predictors)))  # a model may list one twice
    wanted = listed or known
    if asked is not None:
        wanted = species_on_list(asked, wanted, known)
    for predictor in predictors:
        lacks = lacking(wanted, predictor.species)
        if len(lacks) == len(wanted):
            raise UserError(
                f"{predictor.path} knows none of the species asked for ({some(wanted or asked or (), 4)}). "
                f"It knows {some(predictor.species, 4)}."
            )
        if lacks:
            log.warning(f"{predictor.name} lacks {len(lacks):,} of the species: {some(lacks, 30)}")
    unknown = set(lacking(wanted, known))
    species = tuple(each for each in wanted if each not in unknown)
    if len(species) < len(known):
        log.info(f"Answering for {len(species):,} of the {len(known):,} species that the models know")
    return species


# --- Fewer networks when time is short, since a kernel that runs over scores nothing


USABLE_SHARE = 0.9  # of the time left; the rest is for slower files and for writing
WARM_UP_FILES = 1  # the first pays for starting the device, and says nothing about the pace


class Deadline:
    """Counts from when it is made. With no limit it never interferes."""

    def __init__(self, limit_s: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.ends = inf if limit_s is None else clock() + limit_s

    def pace(
        self, soundscapes: Sequence[Soundscape], predictors: Sequence[Predictor]
    ) -> Iterator[tuple[Soundscape, bool]]:
        """Yield each file and whether there is time for it, dropping networks between files as needed."""
        if self.ends == inf:
            yield from ((soundscape, True) for soundscape in soundscapes)
            return
        lengths_s = [stated_seconds(each.path) if each.path else 0.0 for each in soundscapes]
        audio_left_s = sum(lengths_s)
        scored_s = 0.0
        spent_s = 0.0
        for at, (soundscape, length_s) in enumerate(zip(soundscapes, lengths_s, strict=True)):
            began = self.clock()
            cost = spent_s / scored_s if scored_s else 0.0
            usable_s = USABLE_SHARE * max(self.ends - began, 0)
            if cost * audio_left_s > usable_s and (kept := _drop(predictors, usable_s / (cost * audio_left_s))) < 1:
                cost = cost * kept
                scored_s = 0.0
                spent_s = 0.0
            if cost * length_s >= usable_s:
                log.warning(f"out of time: the rows of the last {len(soundscapes) - at:,} files are left without birds")
                yield from ((rest, False) for rest in soundscapes[at:])
                return
            yield soundscape, True
            audio_left_s -= length_s
            if at >= WARM_UP_FILES:
                scored_s = scored_s + length_s
                spent_s = spent_s + self.clock() - began


def _drop(predictors: Sequence[Predictor], share: float) -> float:
    """Keep `share` of the networks and at least one. Returns the share that was kept.

    Folds go first, as models differ more from each other than their folds do; then the models named last.
    """
    before = sum(predictor.networks for predictor in predictors)
    after = max(int(before * share), 1)
    for _ in range(before - after):
        max(reversed(predictors), key=lambda predictor: predictor.networks).networks -= 1
    if after < before:
        left = ", ".join(f"{predictor.name} {predictor.networks}" for predictor in predictors)
        log.warning(f"dropping {before - after} of {before} networks to meet the deadline. Left: {left}")
    return after / before
