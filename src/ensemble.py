"""One or more models, the species that they answer for, and how their scores become answers."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from .answers import Answers, answer
from .audio import UnreadableAudio
from .errors import UserError, some
from .infer import Heard, Listener
from .journal import log
from .predictor import Predictor
from .predictors import open_model
from .recordings import Soundscape
from .schema import Device, PostProcess
from .scores import blend
from .settings import build
from .species import Species, lacking, match, union
from .species_list import read_species_list
from .tuning import find_tuning


@dataclass(frozen=True)
class Ensemble:
    """`weights` has one value per model, and `thresholds` one per species."""

    listener: Listener
    weights: tuple[float, ...]
    postprocess: PostProcess
    thresholds: np.ndarray
    tuned_on: str = ""

    @property
    def species(self) -> tuple[Species, ...]:
        return self.listener.species

    def hear(self, soundscape: Soundscape, otherwise: str) -> Heard | None:
        """None, with a warning that ends in `otherwise`, for a file that is missing or unreadable."""
        if soundscape.path is None:
            log.warning(f"there is no audio for {soundscape.name}; {otherwise}")
            return None
        try:
            heard = self.listener.hear(soundscape.path)
        except UnreadableAudio as error:
            log.warning(f"{soundscape.path}: {error}; {otherwise}")
            return None
        if heard.problem:
            log.warning(f"{soundscape.path}: {heard.problem}")
        return heard

    def answer(self, soundscape: Soundscape, heard: Heard | None) -> Answers:
        heard = heard or self.listener.nothing()
        scores = blend(heard.scores, self.species, self.weights)
        return answer(soundscape.rows, scores, heard.duration_s, self.postprocess, self.thresholds)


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
    asked = read_species_list(species_list) if species_list else None
    predictors = [open_model(model, device) for model in models]
    fingerprints = [predictor.fingerprint for predictor in predictors]
    if twice := [each.path for at, each in enumerate(predictors) if each.fingerprint in fingerprints[:at]]:
        raise UserError(f"{twice[0]} has the same weights as an earlier --model. Name each once; `tune` weighs them.")
    species = _choose_species(predictors, listed, asked)
    listener = Listener(predictors, tuple(listed) if fixed_columns else species, frozenset(species))

    tuning = find_tuning([predictor.path for predictor in predictors], fingerprints)
    given = {name: value for name, value in (changes or {}).items() if value is not None}
    settings = build(PostProcess, asdict((tuning or predictors[0]).postprocess) | given)
    ensemble = Ensemble(listener, (1.0,) * len(models), settings, np.full(len(listener.species), settings.threshold))
    if tuning:
        own = {} if "threshold" in given else tuning.thresholds
        ensemble = replace(
            ensemble,
            weights=tuple(tuning.weights[fingerprint] for fingerprint in fingerprints),
            thresholds=np.array([own.get(each.code, settings.threshold) for each in listener.species]),
            tuned_on=str(tuning.report["labels"]),
        )
    origin = "tuned" if tuning else f"from {predictors[0].name}"
    log.info(f"Post-processing ({origin}): " + ", ".join(f"{name} {value}" for name, value in asdict(settings).items()))
    return ensemble


def species_on_list(asked: Sequence[Species], offered: Sequence[Species], known: Sequence[Species]) -> list[Species]:
    """Those `offered` that a user's list asks for. It may give a bare name, and the `known` entry has the others."""
    named = [species if at is None else known[at] for species, at in zip(asked, match(asked, known), strict=True)]
    found = [a if a is not None else b for a, b in zip(match(asked, offered), match(named, offered), strict=True)]
    if absent := [species for species, at in zip(asked, found, strict=True) if at is None]:
        log.warning(
            f"on the species list, but not in the {'models' if offered is known else 'data'}: {some(absent, 30)}"
        )
    return [offered[at] for at in sorted({at for at in found if at is not None})]


def _choose_species(
    predictors: Sequence[Predictor], listed: Sequence[Species], asked: Sequence[Species] | None
) -> tuple[Species, ...]:
    known = union(predictor.species for predictor in predictors)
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
