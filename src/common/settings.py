"""Validate and compare configs and other settings, and override their fields from text like `front_end.n_mels=64`."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from ..errors import UserError, did_you_mean
from ..schema import (
    BIRDNET_BACKBONE,
    BIRDNET_FRONT_END,
    HOOKS,
    LOSS_NAMES,
    AudioConfig,
    AudiovisualConfig,
    Config,
    DetectorConfig,
    FrontEnd,
    Scenes,
)
from .logging import log

RESERVED_OPTIONS = r"pretrained.*|checkpoint_path|cache_dir|num_classes|in_chans|features_only|model_name"
Checked = TypeVar("Checked")
AnyConfig = TypeVar("AnyConfig", bound=Config)


def build(kind: type[Checked], values: Mapping[str, Any]) -> Checked:
    """Build and validate a dataclass of type `kind` from plain values, which may be strings."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        known = dict(_flatten(values))
        steps = [str(step) for step in problem["loc"]]
        if problem["type"] == "unexpected_keyword_argument":
            raise _unknown_setting_error(kind, steps) from None
        # pydantic's location also names list positions and union members; keep the part that is a field.
        names = [".".join(steps[:depth]) for depth in range(len(steps), 0, -1)]
        field = next((name for name in names if name in known), ".".join(steps))
        raise UserError(f"{field} cannot be {known.get(field)!r}: {problem['msg'].lower()}.") from None


def with_changes(settings: Checked, changes: Mapping[str, object] | None) -> Checked:
    """Return a validated copy of `settings` with `changes` applied. A value of None leaves its setting unchanged."""
    values = vars(settings)
    return build(
        type(settings),
        values | {name: values.get(name) if new is None else new for name, new in (changes or {}).items()},
    )


def _unknown_setting_error(kind: Any, steps: Sequence[str]) -> UserError:
    known = [field.name for field in fields(kind)] if len(steps) == 1 else []
    choices = f" The settings are {', '.join(known)}." if known else ""
    return UserError(f"There is no setting '{'.'.join(steps)}'.{did_you_mean(steps[-1].lower(), known)}{choices}")


def override(config: AnyConfig, changes: Sequence[str] = ()) -> AnyConfig:
    """Return a copy of `config` with the `FIELD=VALUE` changes applied, after validating the whole config."""
    if unnamed := [field for field in HOOKS if callable(getattr(config, field, None))]:
        raise UserError(f"Define your own {unnamed[0]} in configs.py, and give its name or load the config from there.")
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
    _check_consistency(changed)
    return changed


def differences(config: Config) -> str:
    """Describe the fields that differ from their defaults, in the form that `--set` takes."""
    defaults = (
        AudiovisualConfig(sound=AudioConfig())
        if isinstance(config, AudiovisualConfig) and config.sound
        else type(config)()
    )
    changed = changes_between(defaults, config)
    return " ".join(f"{field}={value}".replace(", ", ",") for field, _, value in changed) or "nothing"


def flat_fields(config: Config) -> dict[str, Any]:
    """Return every field of a config by its dotted name."""
    return dict(_flatten(asdict(config)))


def changes_between(old: Config, new: Config) -> list[tuple[str, Any, Any]]:
    """Return the name, old value and new value of each field that differs between two configs."""
    before = flat_fields(old)
    after = flat_fields(new)
    return [(name, before.get(name), after.get(name)) for name in after | before if before.get(name) != after.get(name)]


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the (dotted name, value) pairs of a nested dict."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _assign(values: dict[str, Any], field: str, text: str) -> None:
    """Parse `text`, and store it in the nested dict `values` under the dotted name `field`."""
    known = dict(_flatten(values))
    *groups, leaf = field.split(".")
    if groups[-1:] == ["backbone_options"] and ".".join([*groups[:-1], "drop_stages"]) in known:
        reduce(getitem, groups, values)[leaf] = _literal(text)
        return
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
    elif leaf == "teacher" and ("," not in text or Path(text).expanduser().exists()):
        values[leaf] = text.strip("[]'")
    elif leaf in ("folds", "teacher") or isinstance(known[field], tuple | list):
        values[leaf] = [part.strip(" '\"") for part in text.strip("()[]").split(",") if part.strip()]
    else:
        values[leaf] = text


def _literal(text: str) -> Any:
    """Parse text as a Python number, flag, None or tuple, or else leave it as it is."""
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text


def _check_consistency(config: Config) -> None:
    """Check that a config's ranges are in order, and that its fields are consistent with each other."""
    for field, value in _flatten(asdict(config)):
        numbers = value if isinstance(value, tuple) else (value,)
        if field.endswith(("_db", "_ratio")) and numbers and numbers[0] > numbers[-1]:
            raise UserError(f"{field} cannot be {value}: it is a range, so give the lower end first.")
    if isinstance(config, AudioConfig):
        _check_audio_config(config)
    elif isinstance(config, AudiovisualConfig):
        _check_audiovisual_config(config)
    elif isinstance(config, DetectorConfig) and config.weights and not config.pretrained:
        raise UserError("weights names a detector to start from, but pretrained is false. Add --set weights=none.")


def _check_audiovisual_config(config: AudiovisualConfig) -> None:
    if config.sight.weights and not config.sight.pretrained:
        raise UserError("sight.weights names a file to start from, but sight.pretrained is false. Drop one of them.")
    if config.sight.zoom and not config.sight.frozen:
        raise UserError("sight.zoom needs sight.frozen=true, as it crops by the attention of a frozen backbone.")
    if config.sound:
        if config.sound.is_birdnet:
            raise UserError("sound.backbone cannot be BirdNET. Give `identify` a BirdNET model as a second --model.")
        _check_audio_config(config.sound)
        if config.sound.folds is not None:
            raise UserError("sound.folds must be none: SSW60's own split decides what is trained on.")


def _check_audio_config(config: AudioConfig) -> None:
    front_end = config.front_end
    if not config.trained_folds or any(fold and fold >= config.n_folds for fold in config.trained_folds):
        raise UserError(f"folds takes numbers from 0 to {config.n_folds - 1}, 'all' or 'none', not {config.folds}.")
    if not front_end.fmin_hz < front_end.fmax_hz <= front_end.rate_hz / 2:
        raise UserError(
            f"front_end.fmax_hz must be greater than fmin_hz and at most half of rate_hz "
            f"({front_end.rate_hz // 2}), not {front_end.fmax_hz:g}."
        )
    if max(front_end.n_fft, front_end.hop) > front_end.window_samples:
        raise UserError(f"front_end.n_fft and hop must fit in a window of {front_end.window_samples} samples.")
    if config.needs_teacher and not config.teacher:
        raise UserError(
            "This config learns from a teacher. Name one with --set teacher=MODEL: birdnet-3, birdnet-2.4, perch-2, "
            "a run or a model's file. The `laptop` config needs no teacher."
        )
    if refused := next((unused for unused in _unused_fields(config) if unused.way_out), None):
        raise UserError(f"{', '.join(refused.names)} cannot be used, as {refused.reason}. {refused.way_out}")
    if config.slim and config.all_classes:
        raise UserError("A slim network only knows what it is taught, so it cannot keep all_classes.")
    if config.slim and config.refit_epochs is not None and len(config.trained_folds) > 1:
        raise UserError("Slim networks cannot be averaged. Train one fold (--set folds=0), or --set refit_epochs=none.")
    if config.scenes and not any(config.scenes.birds[1:]):
        raise UserError(f"scenes.birds gives the odds of 0, 1, 2... birds, but {config.scenes.birds} has no bird.")
    if reserved := [name for name in config.backbone_options if re.fullmatch(RESERVED_OPTIONS, name)]:
        raise UserError(f"backbone_options cannot set {reserved[0]}: the config's own fields decide that.")
    if config.init_from and config.weights:
        raise UserError("init_from and weights both say what to start from. Drop one of them.")
    if config.weights and not config.pretrained:
        raise UserError("weights names a file to start from, but pretrained is false. Drop one of them.")


class _Unused(NamedTuple):
    """Fields that a config cannot use. They cause an error if there is a `way_out`, and otherwise a warning."""

    names: list[str]
    reason: str
    way_out: str = ""


def warn_of_unused_fields(config: AudioConfig) -> None:
    for unused in _unused_fields(config):
        log.warning(f"these settings have no effect, as {unused.reason}: {', '.join(unused.names)}")


def _unused_fields(config: AudioConfig) -> Iterator[_Unused]:
    """Yield the fields that differ from their defaults, although the config's recipe or backbone does not use them."""
    recipe = config.recipe
    defaults = AudioConfig(
        front_end=BIRDNET_FRONT_END if config.is_birdnet else FrontEnd(),
        scenes=Scenes() if recipe == "scenes" and not config.is_birdnet else None,
    )
    changed = [name for name, _, _ in changes_between(defaults, config)]
    changed += ["confidence_from=backbone"] * config.crops_by_backbone
    trains_on = f"this config trains on {recipe}"
    # Each rule holds a condition, the fields or groups that it leaves unused, the reason, and (for errors) the way out.
    rules = (
        (not config.is_birdnet, "frozen_stages slim all_classes anchor_weight refit_epochs confidence_from=backbone",
         f"the backbone is {config.backbone}",
         f"Give {BIRDNET_BACKBONE} or the path of its .tflite file, or start from another config, such as laptop."),
        (config.is_birdnet,
         "backbone_options pretrained weights drop_stages neck pooling head transform time_mask frequency_mask "
         "scenes front_end",
         "BirdNET has its own weights, front end and head", "Start from --config finetune or finetune_field."),
        (recipe == "crops", "teacher pseudo_labels reviewed labelled unlabelled", trains_on,
         "Use a config with scenes, such as laptop or birdclef, or finetune_field for soundscapes."),
        (recipe == "soundscapes", "scenes pseudo_labels reviewed confidence_from more_data select_rows", trains_on,
         "To train on recordings too, use --config laptop --data RECORDINGS --set labelled=SOUNDSCAPES."),
        (not config.uses_soundscapes, "rounds", "later rounds learn from the network's own labels of soundscapes",
         "Add --set unlabelled=DIR."),
        (recipe != "crops", "augment negative_share", trains_on, ""),
        (not config.uses_soundscapes, "soundscapes", "no soundscapes are trained on", ""),
        (config.uses_soundscapes and recipe == "scenes",
         "soundscapes.per_epoch soundscapes.softmax_weight soundscapes.embedding_weight",
         "the fields of `scenes` apply instead", ""),
        (config.is_birdnet,
         "soundscapes.denoise_p soundscapes.pitch soundscapes.colour_db soundscapes.softmax_weight "
         "soundscapes.embedding_weight", "BirdNET trains on waveforms", ""),
        (config.uses_soundscapes and not config.is_birdnet, "soundscapes.decoy_p soundscapes.invented_share",
         "the backbone is not BirdNET", ""),
        (recipe == "soundscapes", "extra group_by_recordist max_recording_s soundscapes.share",
         "only soundscapes are trained on", ""),
        (recipe == "soundscapes" and not config.teacher, "soundscapes.embedding_weight", "there is no teacher", ""),
        (recipe != "soundscapes", "species", "the recordings decide the species", ""),
        (not config.teacher, "scenes.embedding_weight", "the config has no teacher", ""),
        (not config.teacher and config.rounds == 1, "teacher_power", "the config has no teacher", ""),
        (recipe != "crops" and not config.is_birdnet, "read_in_place", "this config makes no WAV copies anyway", ""),
        (config.loss not in LOSS_NAMES, "scenes.softmax_weight soundscapes.softmax_weight",
         "your own loss is the whole loss", ""),
        (not config.pseudo_labels, "scenes.pseudo_share", "the config has no pseudo_labels", ""),
        (not config.uses_soundscapes, "scenes.archive_p", "the config has no labelled or unlabelled", ""),
        (config.folds is None, "n_folds group_by_recordist soundscapes.group_by", "folds is none", ""),
    )  # fmt: skip
    for applies, listed, reason, way_out in rules:
        names = [name for name in changed if {name, name.partition(".")[0]} & set(listed.split())]
        if applies and names:
            # An error names a group once, however many of its fields differ.
            yield _Unused(
                list(dict.fromkeys(name.partition(".")[0] if way_out else name for name in names)), reason, way_out
            )
