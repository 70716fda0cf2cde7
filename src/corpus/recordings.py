"""Weakly labelled recordings, decoded and ready to train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..common.logging import log
from ..common.recordings import Collection, Recording
from ..common.species import Species
from ..errors import UserError, some
from ..media.cache import Sound, prepare_sounds

MAX_PROBLEMS_SHOWN = 10
NO_FILE = "it is listed, but there is no such file"


@dataclass(frozen=True)
class Labelled:
    """A sound, its species' column, the columns of others in it, and its confidence curve if any."""

    sound: Sound
    label: int
    secondary: tuple[int, ...] = ()
    curve: np.ndarray | None = None
    model_labelled: bool = False
    also: tuple[int, ...] = ()


@dataclass(frozen=True)
class Negative:
    """A sound without any of the species: all through, or in the crops from each second at which `curve` is 1."""

    sound: Sound
    curve: np.ndarray | None = None


@dataclass(frozen=True)
class Corpus:
    """`items` lines up with `recordings`. `problems` are rows of file, `skipped` or `partial`, and cause."""

    species: tuple[Species, ...]
    recordings: list[Recording]
    items: list[Labelled]
    noise: list[Sound]
    problems: list[tuple[str, str, str]]
    negatives: list[Labelled]


def decode(
    files: Sequence[Path], rate_hz: int, cache: Path, missing: Sequence[str] = ()
) -> tuple[dict[Path, Sound], list[tuple[str, str, str]]]:
    """The files that can be read, and the problems, which are warned of. `missing` are listed without a file."""
    sounds, failures = prepare_sounds(files, rate_hz, cache)
    problems = [(name, "skipped", NO_FILE) for name in missing]
    problems += [(str(path), "skipped", cause) for path, cause in failures.items()]
    problems += [(str(path), "partial", sound.problem) for path, sound in sounds.items() if sound.problem]
    for file, status, cause in problems[:MAX_PROBLEMS_SHOWN]:
        log.warning(f"{'left out' if status == 'skipped' else 'used with care:'} {file}: {cause}")
    if len(problems) > MAX_PROBLEMS_SHOWN:
        log.warning(f"{len(problems):,} files in all had problems; a run lists them in skipped.csv")
    return sounds, problems


def prepare_corpus(
    collection: Collection, rate_hz: int, cache: Path, curves: Mapping[str, np.ndarray], *, warn_of_absent: bool = True
) -> Corpus:
    listed = (*collection.recordings, *collection.negatives)
    files = [recording.path for recording in listed if recording.path]
    missing = [recording.key for recording in listed if recording.path is None]
    sounds, problems = decode([*files, *collection.noise], rate_hz, cache, missing)
    columns = {species.code: column for column, species in enumerate(collection.species)}
    recordings = []
    items = []
    for each in collection.recordings:
        if each.path and each.path in sounds:
            secondary = tuple(columns[code] for code in each.secondary if code in columns)
            recordings.append(each)
            also = tuple(columns[code] for code in each.also)
            curve = curves.get(each.key)
            items.append(Labelled(sounds[each.path], columns[each.code], secondary, curve, each.model_labelled, also))
    if sum(not recording.extra for recording in recordings) < 2:
        raise UserError(
            "Fewer than two recordings could be read. Each belongs at <audio folder>/<species code>/<file name>, "
            f"such as {collection.recordings[0].key}.wav."
        )
    if warn_of_absent and (
        silent := columns.keys() - {code for each in recordings for code in (each.code, *each.also)}
    ):
        log.warning(f"no recordings, so the model will not learn: {some(sorted(silent))}")
    noise = [sounds[path] for path in collection.noise if path in sounds]
    negatives = [
        Labelled(sounds[each.path], columns[each.code]) for each in collection.negatives if each.path in sounds
    ]
    return Corpus(collection.species, recordings, items, noise, problems, negatives)
