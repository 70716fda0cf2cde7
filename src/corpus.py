"""A collection made ready to train on: decoded, with what could not be read set aside."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import audio_cache
from .audio_cache import Sound
from .data import Labelled
from .errors import UserError, some
from .journal import log
from .recordings import Collection, Recording
from .species import Species

MOST_PROBLEMS_SHOWN = 10
NO_FILE = "it is listed, but there is no such file"


@dataclass(frozen=True)
class Corpus:
    """`items` lines up with `recordings`. `problems` are rows of file, `skipped` or `partial`, and cause."""

    species: tuple[Species, ...]
    recordings: list[Recording]
    items: list[Labelled]
    noise: list[Sound]
    problems: list[tuple[str, str, str]]
    negatives: list[Labelled]


def prepare(
    collection: Collection, rate_hz: int, cache: Path, curves: Mapping[str, np.ndarray], *, warn_of_absent: bool = True
) -> Corpus:
    listed = (*collection.recordings, *collection.negatives)
    files = [recording.path for recording in listed if recording.path]
    sounds, failures = audio_cache.prepare([*files, *collection.noise], rate_hz, cache)
    problems = [(each.key, "skipped", NO_FILE) for each in listed if each.path is None]
    problems += [(str(path), "skipped", cause) for path, cause in failures.items()]
    problems += [(str(path), "partial", sound.problem) for path, sound in sounds.items() if sound.problem]
    for file, status, cause in problems[:MOST_PROBLEMS_SHOWN]:
        log.warning(f"{'left out' if status == 'skipped' else 'used with care:'} {file}: {cause}")
    if len(problems) > MOST_PROBLEMS_SHOWN:
        log.warning(f"{len(problems):,} files in all had problems; a run lists them in skipped.csv")

    columns = {species.code: column for column, species in enumerate(collection.species)}
    recordings, items = [], []
    for each in collection.recordings:
        if each.path and each.path in sounds:
            secondary = tuple(columns[code] for code in each.secondary if code in columns)
            recordings.append(each)
            items.append(
                Labelled(sounds[each.path], columns[each.code], secondary, curves.get(each.key), each.model_labelled)
            )
    if sum(not recording.extra for recording in recordings) < 2:
        raise UserError(
            "Fewer than two recordings could be read. Each belongs at <audio folder>/<species code>/<file name>, "
            f"such as {collection.recordings[0].key}.wav."
        )
    if warn_of_absent and (silent := columns.keys() - {recording.code for recording in recordings}):
        log.warning(f"no recordings, so the model will not learn: {some(sorted(silent))}")
    noise = [sounds[path] for path in collection.noise if path in sounds]
    negatives = [
        Labelled(sounds[each.path], columns[each.code]) for each in collection.negatives if each.path in sounds
    ]
    return Corpus(collection.species, recordings, items, noise, problems, negatives)
