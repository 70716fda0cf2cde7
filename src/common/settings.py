"""Check settings, and change them from text such as `front_end.n_mels=64`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from math import isfinite
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ..errors import UserError, did_you_mean
from ..schema import (
    BIRDNET_BACKBONE,
    BIRDNET_FRONT_END,
    AudioConfig,
    AudiovisualConfig,
    Config,
    DetectorConfig,
    FrontEnd,
)

Settings = TypeVar("Settings")
AnyConfig = TypeVar("AnyConfig", bound=Config)
BIRDNET_FIELDS = ("frozen_stages", "slim", "all_classes", "anchor_weight", "refit_epochs")
# They shape a network on mel spectrograms, or its start.
NOT_BIRDNET_FIELDS = (
    "pretrained", "weights", "drop_stages", "neck", "pooling", "head", "transform", "time_mask", "frequency_mask",
    "scenes",
)  # fmt: skip


def build(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """A checked dataclass from plain values, which may be text."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        known = dict(_flatten(values))
        steps = [str(step) for step in problem["loc"]]
        # pydantic's location also names list positions and union members; keep the part that is a field.
        names = [".".join(steps[:depth]) for depth in range(len(steps), 0, -1)]
        field = next((name for name in names if name in known), ".".join(steps))
        raise UserError(f"{field} cannot be {known.get(field)!r}: {problem['msg'].lower()}.") from None


def check_keys(kind: type[Any], keys: Iterable[object], what: str) -> None:
    """For a mapping that a user typed, as `build` passes over keys that the dataclass `kind` lacks."""
    known = [each.name for each in fields(kind)]
    if unknown := [str(key) for key in keys if key not in known]:
        named = " ".join(f"{what} has no setting '{key}'.{did_you_mean(key.lower(), known)}" for key in unknown)
        raise UserError(f"{named} It takes {', '.join(known)}.")


def override(config: AnyConfig, changes: Sequence[str] = ()) -> AnyConfig:
    """Apply `FIELD=VALUE` changes, then check the whole config."""
    values = asdict(config)
    for change in changes:
        field, equals, text = (part.strip() for part in change.partition("="))
        if not equals:
            raise UserError(f"--set takes FIELD=VALUE, such as epochs=1, not '{change}'.")
        _assign(values, field, text)
    changed = build(type(config), values)
    sets_front_end = any(change.strip().startswith("front_end.") for change in changes)
    if (
        isinstance(changed, AudioConfig)
        and changed.is_birdnet
        and changed.front_end == FrontEnd()
        and not sets_front_end
    ):
        changed = replace(changed, front_end=BIRDNET_FRONT_END)
    _check_together(changed)
    return changed


def differences(config: Config) -> str:
    """The fields that are not at their defaults, as `--set` would take them."""
    defaults = (
        AudiovisualConfig(sound=AudioConfig())
        if isinstance(config, AudiovisualConfig) and config.sound
        else type(config)()
    )
    changed = changes_between(defaults, config)
    return " ".join(f"{field}={value}".replace(", ", ",") for field, _, value in changed) or "nothing"


def changes_between(old: Config, new: Config) -> list[tuple[str, Any, Any]]:
    """Each field that differs, with its old and new value."""
    before = dict(_flatten(asdict(old)))
    after = dict(_flatten(asdict(new)))
    return [(name, before.get(name), after.get(name)) for name in after | before if before.get(name) != after.get(name)]


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _assign(values: dict[str, Any], field: str, text: str) -> None:
    known = dict(_flatten(values))
    *groups, leaf = field.split(".")
    if field not in known:
        if absent := next((name for name in known if known[name] is None and field.startswith(f"{name}.")), None):
            raise UserError(f"This config has no {absent}, so {field} cannot be set.")
        related = [f"'{name}'" for name in known if field in name.split(".")]
        hint = f" Did you mean {' or '.join(related[:2])}?" if related else did_you_mean(field, known)
        raise UserError(f"There is no field '{field}'.{hint} docs/configs.md lists them all.")
    for group in groups:
        values = values[group]
    if text.lower() in ("none", "null"):
        values[leaf] = None
    elif leaf == "folds" and text.lower() == "all":
        values[leaf] = "all"
    elif leaf == "folds" or isinstance(known[field], tuple | list):
        values[leaf] = [part.strip() for part in text.strip("()[]").split(",") if part.strip()]
    else:
        values[leaf] = text


def _check_together(config: Config) -> None:
    for field, value in _flatten(asdict(config)):
        numbers = value if isinstance(value, tuple) else (value,)
        if any(isinstance(number, float) and not isfinite(number) for number in numbers):
            raise UserError(f"{field} must be finite, not {value}.")
        if field.endswith(("_db", "_ratio")) and numbers and numbers[0] > numbers[-1]:
            raise UserError(f"{field} is a range, low first, so it cannot be {value}.")
    if isinstance(config, AudioConfig):
        _check_audio(config)
    elif isinstance(config, AudiovisualConfig):
        _check_audiovisual(config)
    elif isinstance(config, DetectorConfig) and config.weights and not config.pretrained:
        raise UserError("weights names a detector to start from, but pretrained is false. Add --set weights=none.")


def _check_audiovisual(config: AudiovisualConfig) -> None:
    if config.sight.weights and not config.sight.pretrained:
        raise UserError("sight.weights names a file to start from, but sight.pretrained is false. Drop one of them.")
    if config.sight.zoom and not config.sight.frozen:
        raise UserError("sight.zoom needs sight.frozen, as it follows the attention of a backbone that stays as it is.")
    if config.sound:
        if config.sound.is_birdnet:
            raise UserError("sound.backbone cannot be BirdNET. Give `identify` a BirdNET model as a second --model.")
        _check_audio(config.sound)
        if config.sound.folds is not None:
            raise UserError("sound.folds must be none: SSW60's split says what is trained on.")


def _check_audio(config: AudioConfig) -> None:
    front_end = config.front_end
    if not config.trained_folds or any(fold and fold >= config.n_folds for fold in config.trained_folds):
        raise UserError(f"folds takes numbers from 0 to {config.n_folds - 1}, all or none: {config.folds}.")
    if not front_end.fmin_hz < front_end.fmax_hz <= front_end.rate_hz / 2:
        raise UserError(
            f"front_end.fmax_hz must lie above fmin_hz and at most at half of rate_hz "
            f"({front_end.rate_hz // 2}), not at {front_end.fmax_hz:g}."
        )
    if max(front_end.n_fft, front_end.hop) > front_end.window_samples:
        raise UserError(f"front_end.n_fft and hop must fit in a window of {front_end.window_samples} samples.")
    if config.needs_teacher and not config.teacher:
        raise UserError(
            "This config learns from a teacher. Name one with --set teacher=MODEL: birdnet-3, birdnet-2.4, perch-2, "
            "a run or a model's file. `laptop` needs none."
        )
    _check_backbone(config)
    _check_recipe(config)
    if config.scenes and not any(config.scenes.birds[1:]):
        raise UserError(f"scenes.birds gives the odds of 0, 1, 2... birds, and {config.scenes.birds} has no bird.")
    if config.weights and not config.pretrained:
        raise UserError("weights names a file to start from, but pretrained is false. Drop one of them.")


def _check_backbone(config: AudioConfig) -> None:
    def changed(names: Sequence[str]) -> list[str]:
        return [name for name in names if getattr(config, name) != getattr(AudioConfig, name)]

    if not config.is_birdnet:
        if names := changed(BIRDNET_FIELDS) + ["confidence_from=backbone"] * config.crops_by_backbone:
            raise UserError(
                f"The backbone {config.backbone} cannot be used with {', '.join(names)}. Give {BIRDNET_BACKBONE} or "
                "the path of its .tflite file, or start from another config, such as resnext50_extra or laptop."
            )
        return
    if names := changed(NOT_BIRDNET_FIELDS) + ["front_end"] * (config.front_end != BIRDNET_FRONT_END):
        raise UserError(
            f"BirdNET has its own weights, front end and head, so it cannot be used with {', '.join(names)}. "
            "Start from --config finetune or finetune_field."
        )
    if config.slim and config.all_classes:
        raise UserError("A slim network only knows what it is taught, so it cannot keep all_classes.")
    if config.slim and config.refit_epochs is not None and len(config.trained_folds) > 1:
        raise UserError("Slim networks cannot be averaged. Train one fold (--set folds=0), or --set refit_epochs=none.")


def _check_recipe(config: AudioConfig) -> None:
    if config.is_published_recipe and (config.teacher or config.pseudo_labels or config.reviewed):
        raise UserError("teacher, pseudo_labels and reviewed need a config with scenes, such as laptop or birdclef.")
    if config.is_published_recipe and config.uses_soundscapes:
        raise UserError("labelled and unlabelled need a config with scenes, such as laptop, or finetune_field.")
    if config.soundscapes_only and (config.scenes or config.pseudo_labels or config.reviewed or config.confidence_from):
        raise UserError(
            "scenes, pseudo_labels, reviewed and confidence_from need recordings of each species, and data_kind is "
            "soundscapes. To train on both kinds, use --config laptop --data RECORDINGS --set labelled=SOUNDSCAPES."
        )
    if config.rounds > 1 and not config.uses_soundscapes:
        raise UserError(
            "In later rounds a network learns from its own labels of soundscapes. Add --set unlabelled=DIR."
        )
