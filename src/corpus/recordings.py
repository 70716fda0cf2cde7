"""Weakly labelled recordings, decoded and ready to train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..common.logging import log
from ..common.recordings import Collection, Recording
from ..common.species import Species
from ..errors import UserError, some
from ..media.cache import Cache, Sound, Survey, complete
from ..schema import AudioConfig
from .features import audio_store

MAX_PROBLEMS_SHOWN = 10
NO_FILE = "it is listed, but there is no such file"


@dataclass(frozen=True)
class Labelled:
    """A sound with the columns of its species, and its confidence curve if it has one.

    `label` is the main species. Those in `also` are certainly present too, and the `secondary` ones may be.
    """

    sound: Sound
    label: int
    secondary: tuple[int, ...] = ()
    curve: np.ndarray | None = None
    model_labelled: bool = False
    also: tuple[int, ...] = ()
    weight: float = 1.0


@dataclass(frozen=True)
class Negative:
    """A sound with none of the species: throughout, or only in crops that start at a second where `curve` is 1."""

    sound: Sound
    curve: np.ndarray | None = None


@dataclass(frozen=True)
class Corpus:
    """A decoded training set. `items` lines up with `recordings`. A problem is (file, skipped or partial, cause)."""

    species: tuple[Species, ...]
    recordings: list[Recording]
    items: list[Labelled]
    noise: list[Sound]
    problems: list[tuple[str, str, str]]
    negatives: list[Labelled]


def report_problems(surveys: Sequence[Survey], missing: Sequence[str] = ()) -> list[tuple[str, str, str]]:
    """Warn of the files that were decoded in part or not at all, and list them. `missing` names absent files."""
    problems = [(name, "skipped", NO_FILE) for name in missing]
    for survey in surveys:
        problems += [(str(path), "skipped", cause) for path, cause in survey.failures.items()]
        problems += [(str(path), "partial", sound.problem) for path, sound in survey.sounds.items() if sound.problem]
    for file, status, cause in problems[:MAX_PROBLEMS_SHOWN]:
        log.warning(f"{'left out' if status == 'skipped' else 'used despite a problem in'} {file}: {cause}")
    if len(problems) > MAX_PROBLEMS_SHOWN:
        log.warning(f"{len(problems):,} files in all had problems; a run lists them in skipped.csv")
    return problems


def survey_collection(collection: Collection, config: AudioConfig, cache: Cache) -> tuple[Survey, Survey]:
    """Look up a collection's recordings, and its noise clips, in the cache."""
    files = [recording.path for recording in (*collection.recordings, *collection.negatives) if recording.path]
    recordings = audio_store(config, cache, max_s=config.max_recording_s).survey(files)
    return recordings, audio_store(config, cache, is_noise=True).survey(collection.noise)


def prepare_corpus(
    collection: Collection,
    surveys: tuple[Survey, Survey],
    curves: Mapping[str, np.ndarray] | None = None,
    *,
    warn_of_absent: bool = True,
) -> Corpus:
    """Decode what `survey_collection` found missing, and attach the recordings' labels and confidence `curves`."""
    complete(surveys)
    missing = [recording.key for recording in (*collection.recordings, *collection.negatives) if recording.path is None]
    problems = report_problems(surveys, missing)
    sounds, noise_sounds = (survey.sounds for survey in surveys)
    columns = {species.code: column for column, species in enumerate(collection.species)}
    recordings = []
    items = []
    for entry in collection.recordings:
        if entry.path and entry.path in sounds:
            secondary = tuple(columns[code] for code in entry.secondary if code in columns)
            recordings.append(entry)
            also = tuple(columns[code] for code in entry.also)
            curve = (curves or {}).get(entry.key)
            items.append(
                Labelled(
                    sounds[entry.path], columns[entry.code], secondary, curve, entry.model_labelled, also, entry.weight
                )
            )
    if sum(not recording.extra for recording in recordings) < 2:
        raise UserError(
            "Fewer than two recordings could be read. Each belongs at <audio folder>/<species code>/<file name>, "
            f"such as {collection.recordings[0].key}.wav."
        )
    if warn_of_absent and (
        absent := columns.keys() - {code for recording in recordings for code in (recording.code, *recording.also)}
    ):
        log.warning(f"these species have no recordings, so the model will not learn them: {some(sorted(absent))}")
    noise = [noise_sounds[path] for path in collection.noise if path in noise_sounds]
    negatives = [
        Labelled(sounds[clip.path], columns[clip.code]) for clip in collection.negatives if clip.path in sounds
    ]
    return Corpus(collection.species, recordings, items, noise, problems, negatives)
