"""What can be said of an audio config and its data at once. It imports no torch, so a mistake costs no wait."""

from dataclasses import fields
from functools import reduce

from ..common.logging import log
from ..errors import some
from ..formats.training_data import find_data
from ..schema import AudioConfig, Augment, Paths, Scenes, Soundscapes
from .soundscape_files import check_place


def check_data(config: AudioConfig, paths: Paths) -> None:
    if config.soundscapes_only:
        check_place(paths.data)
    elif not config.generated_data:
        find_data(paths, extra=config.extra, needs_noise=needs_noise(config))


def needs_noise(config: AudioConfig) -> bool:
    """Whether training is refused without noise clips. BirdNET has heard noise before, so it only gets a warning."""
    return config.is_published_recipe and config.augment.background_p > 0 and not config.is_birdnet


def warn_of_unused_fields(config: AudioConfig) -> None:
    defaults = AudioConfig(scenes=Scenes())
    for names, reason in _unused_fields(config):
        if changed := [name for name in names if _value(config, name) != _value(defaults, name)]:
            log.warning(f"no effect, as {reason}: {some(changed, len(changed))}")


def _unused_fields(config: AudioConfig) -> list[tuple[list[str], str]]:
    unused = []
    if not config.is_published_recipe:
        examples = "soundscapes" if config.soundscapes_only else "scenes"
        names = [*(f"augment.{each.name}" for each in fields(Augment)), "negative_share"]
        unused.append((names, f"this config trains on {examples}"))
    if not config.uses_soundscapes:
        unused.append(([f"soundscapes.{each.name}" for each in fields(Soundscapes)], "no soundscapes are trained on"))
    elif config.scenes:
        names = ["soundscapes.per_epoch", "soundscapes.softmax_weight", "soundscapes.embedding_weight"]
        unused.append((names, "the fields of `scenes` decide that"))
    if config.is_birdnet:
        names = ["denoise_p", "pitch", "colour_db", "softmax_weight", "embedding_weight"]
        unused.append(([f"soundscapes.{name}" for name in names], "BirdNET trains on waveforms"))
    elif config.uses_soundscapes:
        unused.append((["soundscapes.decoy_p", "soundscapes.invented_share"], "the backbone is not BirdNET"))
    if config.soundscapes_only:
        unused.append((["extra", "group_by_recordist", "soundscapes.share"], "only soundscapes are trained on"))
        if not config.teacher:
            unused.append((["soundscapes.embedding_weight"], "there is no teacher"))
    else:
        unused.append((["species"], "the recordings decide the species"))
    if config.scenes:
        for name, is_used, lacking in (
            ("embedding_weight", config.teacher, "teacher"),
            ("pseudo_share", config.pseudo_labels, "pseudo_labels"),
            ("archive_p", config.uses_soundscapes, "labelled or unlabelled"),
        ):
            if not is_used:
                unused.append(([f"scenes.{name}"], f"the config has no {lacking}"))
    if config.folds is None:
        unused.append((["n_folds", "group_by_recordist", "soundscapes.group_by"], "folds is none"))
    return unused


def _value(config: AudioConfig, name: str) -> object:
    return reduce(getattr, name.split("."), config)
