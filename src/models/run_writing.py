"""Write a run folder: locking, replacing a finished run, checkpoints, and resuming interrupted training.

Only one command writes at a time. A finished run stays until its replacement is ready, and the user's files are kept.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import TensorBoardTracker
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..common import distributed, plots
from ..common.logging import log, logging_to
from ..common.settings import build, changes_between
from ..common.storage import (
    FILE_LIST,
    SWAP,
    Format,
    clear_drafts,
    files_named,
    read_json,
    remove_files,
    replacing,
    swap_in,
    undo_unfinished_swap,
    write_json,
)
from ..errors import UserError, first_line, some
from ..formats.tables import read_table, write_table
from ..model_zoo import read_weights, write_weights
from ..schema import Config
from . import run_folder
from .export_folder import SOUND
from .run_folder import CHECKPOINTS, MANIFEST, SOUND_BEFORE_VIDEOS, STARTED, TUNED, WEIGHTS, set_aside_stale_tuning

LOCK = ".fieldmark-lock"
REPLACEMENT = ".fieldmark-replacement"  # subfolder of a finished run in which its replacement is trained
STAGES = ("", f"{SOUND}/", f"{SOUND_BEFORE_VIDEOS}/")  # an audiovisual run holds audio runs
NETWORK_NAMES = r"((all|fold_\d+)(_round_\d+)?|detector|trial|photos|photos_and_frames)"
CHECKPOINT_FILES = rf"{CHECKPOINTS}/(plan\.json|{NETWORK_NAMES}\.(json|safetensors|finished\.safetensors))"
# Patterns of what fieldmark writes into a run. Any other file there is the user's.
OUR_FILES = (
    *(re.escape(name) for name in run_folder.CONTENTS if name != TUNED),
    CHECKPOINT_FILES,
    rf"{run_folder.TENSORBOARD}/{NETWORK_NAMES}/events\.out\.tfevents\..*",
    rf"{WEIGHTS}/((all|fold\d+|model)\.safetensors|(preprocessor_)?config\.json|{re.escape(FILE_LIST)})",
    rf"{run_folder.EVALUATION}/(metrics\.json|(per_species|predictions|confusions|skipped)\.csv)",
    rf"{run_folder.EVALUATION}/((confusion|precision_recall)\.png|(sight|sound|fused)_scores\.npz)",
)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the write lock on a run folder, or raise a UserError if it is taken. A killed process's lock is freed."""
    from filelock import FileLock, Timeout  # slow to import, and only training needs it

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another command is writing the run in {folder}. Wait for it, or choose another --out."
        ) from None
    with held:
        yield


def check_free(folder: Path, *, overwrite: bool) -> None:
    """Check that a run may be written to `folder`. Refuse unrelated files, and a finished run unless `overwrite`."""
    if (folder / MANIFEST).is_file() and ((folder / STARTED).exists() or (folder / WEIGHTS).is_dir()):
        if not overwrite:
            resuming = ", which resumes its unfinished replacement" if (folder / REPLACEMENT).exists() else ""
            raise UserError(f"{folder} holds a finished run. Choose another --out, or add --overwrite{resuming}.")
    elif folder.is_file():
        raise UserError(f"{folder} is a file, and a run needs a folder. Choose another --out.")
    elif not (folder / STARTED).exists() and any((folder / name).exists() for name in run_folder.CONTENTS):
        raise UserError(f"{folder} holds other files that a run would replace. Choose a new folder for --out.")


def start(folder: Path) -> None:
    """Mark a folder that passed `check_free` as a run, and delete an unfinished run's files. Other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / STARTED).touch()
    remove_files(folder, _our_files(folder))


def remove_checkpoints(folder: Path) -> None:
    remove_files(folder, files_named(folder, [re.compile(CHECKPOINT_FILES)]))


def folder_to_write(folder: Path) -> Path:
    """Return the folder in which to write a new run: `folder`, or a subfolder if it holds a finished run."""
    return folder / REPLACEMENT if (folder / MANIFEST).is_file() else folder


@contextmanager
def replacing_finished_run(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield the folder in which to write a new run. A finished run in `folder` stays usable until the block ends."""
    check_free(folder, overwrite=overwrite)
    if (place := folder_to_write(folder)) == folder:
        yield folder
        return
    with locked(folder):
        log.info(f"The run in {folder} stays usable until the new one is finished")
        yield place
        _swap_in_replacement(folder)


def complete_replacement(folder: Path) -> None:
    """Move a finished replacement run into `folder`, if its command was interrupted before it could do so."""
    if (folder / SWAP).exists() or (folder / REPLACEMENT / MANIFEST).is_file():
        with locked(folder):
            undo_unfinished_swap(folder)
            if (folder / REPLACEMENT / MANIFEST).is_file():
                _swap_in_replacement(folder)


def _swap_in_replacement(folder: Path) -> None:
    new = folder / REPLACEMENT
    try:
        remove_checkpoints(new)
        for place in (folder, new):
            (place / STARTED).touch()
        (new / LOCK).unlink(missing_ok=True)
        swap_in(folder, new, _our_files(folder), MANIFEST)
    except OSError as error:
        raise UserError(
            f"The new run is finished, but cannot take the place of the old one in {folder} ({first_line(error)}). "
            "Close any program that has the old run open, and repeat the command without --overwrite."
        ) from None
    log.info(f"The new run has replaced the old one in {folder}")
    for stage in (folder / name for name in STAGES):
        if (stage / TUNED).exists() and (stage / MANIFEST).is_file():
            set_aside_stale_tuning(stage, run_folder.open_run_of(Config, stage).fingerprint)


def _our_files(folder: Path) -> list[str]:
    """List the files in `folder` that fieldmark wrote as part of a run."""
    return files_named(folder, [re.compile(stage + name) for stage in STAGES for name in OUR_FILES])


# --- Checkpoints: weights, optimiser state and position. The random state is derived from the position


EVERY_S = 60.0  # the shortest time between checkpoints within an epoch
TRAIN_TO_SAVE_TIME_RATIO = 20  # saving takes at most 1/20 of the training time, even with large weights or a slow disk
History = list[dict[str, float]]
CHECKPOINT_FORMAT = Format("checkpoint")


def _forget_soundscape_data(plan: dict[str, Any]) -> dict[str, Any]:
    """Migrate a version 1 plan by dropping its data digest if it has soundscapes, which were hashed differently."""
    config = plan["config"]
    has_soundscapes = config.get("data_kind") == "soundscapes" or config.get("labelled") or config.get("unlabelled")
    return plan | {"data": None} if has_soundscapes else plan


PLAN_FORMAT = Format("training plan", [_forget_soundscape_data])
HISTORY_FORMAT = Format("training history")


@dataclass
class Progress:
    step: int = 0
    epoch_loss: float = 0.0  # summed over the epoch's steps so far
    history: History = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)  # the state of the fp16 gradient scaler


class OutOfTime(UserError):
    """The error that ends a command at its config's `time_limit_h`, once a checkpoint is saved."""


class Checkpoint:
    """The saved progress of one network. `record` is given its history after each epoch."""

    deadline = inf  # of the command that is training, by `time.monotonic`

    def __init__(self, path: Path, record: Callable[[History], None] = lambda history: None) -> None:
        self.path = path
        self.record = record
        self._saved_at = time.monotonic()
        self._took_s = 0.0

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def is_due(self, *, epoch_ended: bool) -> bool:
        return time.monotonic() - self._saved_at >= max(
            TRAIN_TO_SAVE_TIME_RATIO * self._took_s, 0 if epoch_ended else EVERY_S
        )

    def save(self, modules: nn.Module, optimizer: torch.optim.Optimizer, position: Progress) -> None:
        """Save the weights, optimiser state and position. If a weight is not finite, keep the last checkpoint."""
        began = time.monotonic()
        tensors = dict(modules.state_dict())
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            return
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        # Copy the tensors, because a network may share one tensor under two names.
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        with replacing(self.path, durable=True) as draft:
            try:
                save_file(
                    tensors,
                    draft,
                    {"format_version": str(CHECKPOINT_FORMAT.version), "position": json.dumps(asdict(position))},
                )
            except SafetensorError as error:
                raise UserError(f"{self.path} cannot be written ({first_line(error)}). Is the disk full?") from None
        self._saved_at = time.monotonic()
        self._took_s = time.monotonic() - began

    def restore(self, modules: nn.Module, optimizer: torch.optim.Optimizer) -> Progress:
        if not self.path.exists():
            return Progress()
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata()
            tensors = load_file(self.path)
        except SafetensorError:
            raise UserError(f"{self.path} is damaged. Delete it to train that network from the start.") from None
        tensors, metadata = CHECKPOINT_FORMAT.migrated(self.path, int(metadata["format_version"]), (tensors, metadata))
        modules.load_state_dict({name: tensors[name] for name in modules.state_dict()})
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if name.startswith("optimizer."):
                _, index, part = name.split(".")
                # The fused optimiser walks raw memory, so moments must be laid out like their parameter.
                buffer = torch.empty_like(parameters[int(index)] if tensor.ndim else tensor)
                states.setdefault(int(index), {})[part] = buffer.copy_(tensor)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
        return Progress(**json.loads(metadata["position"]))


# --- Resuming an unfinished run


PLAN = "plan.json"
# These fields affect where and how fast a run trains, not what it learns, so they may change when it is resumed.
CHANGEABLE_FIELDS = ("device", "precision", "workers", "accumulate", "time_limit_h", "read_in_place")


def check_can_train(out: Path, config: Config, *, overwrite: bool) -> None:
    """Raise the errors that `training` would raise for `out`, so that a command fails before a long preparation.

    This also starts the clock of the config's time limit.
    """
    Checkpoint.deadline = time.monotonic() + 3600 * (config.time_limit_h or inf)
    distributed.silence_other_ranks()
    if distributed.is_rank_zero():
        complete_replacement(out)
        check_free(out, overwrite=overwrite)
        if (out / run_folder.STARTED).exists():
            with locked(out):
                _can_resume(out, config, None, overwrite=overwrite)


@contextmanager
def replacing_run(out: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield the folder to pass to `training`, on every rank. A finished run in `out` stays until the block ends."""
    distributed.barrier()
    if distributed.is_rank_zero():
        with replacing_finished_run(out, overwrite=overwrite) as folder:
            yield folder
    else:
        yield folder_to_write(out)
    distributed.barrier()


@contextmanager
def training(out: Path, config: Config, data_id: str, *, overwrite: bool) -> Iterator[None]:
    """Lock `out` and start or resume the run that the block trains and finishes. `data_id` identifies its data."""
    began = time.perf_counter()
    began_cpu = time.process_time()
    with ExitStack() as held:
        if distributed.is_rank_zero():
            held.enter_context(locked(out))
            check_free(out, overwrite=overwrite)
            if not (resumes := _can_resume(out, config, data_id, overwrite=overwrite)):
                start(out)
                write_json(
                    out / run_folder.CHECKPOINTS / PLAN, PLAN_FORMAT, {"config": asdict(config), "data": data_id}
                )
            for folder in (out, out / run_folder.CHECKPOINTS, out / run_folder.WEIGHTS):
                clear_drafts(folder)
            held.enter_context(logging_to(out / run_folder.LOG))
            if resumes:
                log.info(f"Resuming the unfinished run in {out}")
        distributed.barrier()
        yield
        distributed.barrier()
        if distributed.is_rank_zero():
            remove_checkpoints(out)
            log.info(
                f"Finished in {(time.perf_counter() - began) / 60:.1f} min "
                f"({(time.process_time() - began_cpu) / 60:.1f} CPU min, excluding loader workers): "
                f"{out.parent if out.name == REPLACEMENT else out}"
            )


def train_once(out: Path, name: str, network: nn.Module, train: Callable[[Checkpoint], History]) -> History:
    """Call `train`, or load the weights if an earlier command finished this network. Return the training history."""
    stem = out / run_folder.CHECKPOINTS / name.replace(" ", "_")
    if not re.fullmatch(NETWORK_NAMES, stem.name):
        raise ValueError(f"Add {stem.name} to NETWORK_NAMES, or a restarted run would reuse its old checkpoint.")
    done = stem.with_suffix(".json")
    weights = stem.with_suffix(".finished.safetensors")
    if done.exists():
        log.info(f"Finished before, and not trained again: {name}")
        network.load_state_dict(read_weights(weights))
        return read_json(done, HISTORY_FORMAT)["history"]
    checkpoint = Checkpoint(stem.with_suffix(".safetensors"), partial(_record_epoch, out, name))
    history = train(checkpoint)
    if distributed.is_rank_zero():
        write_weights(weights, network)
        write_json(done, HISTORY_FORMAT, {"history": history})
        checkpoint.path.unlink(missing_ok=True)
    return history


def read_histories(out: Path) -> dict[str, History]:
    """Read each network's epochs from a run's history.csv, if it has one."""
    histories: dict[str, History] = {}
    if (out / run_folder.HISTORY).is_file():
        table = read_table(out / run_folder.HISTORY, "network", "epoch")
        for name, row in zip(table.filled("network"), table.rows, strict=True):
            epoch = {
                title: float(cell) for title, cell in zip(table.header, row, strict=True) if cell and title != "network"
            }
            histories.setdefault(name, []).append(epoch | {"epoch": int(epoch["epoch"])})
    return histories


def write_histories(out: Path, histories: dict[str, History], plotted: Sequence[str] = ()) -> None:
    """Write history.csv, and draw the loss with the `plotted` metrics, or with all of them."""
    _write_history_table(out, histories)
    plots.learning_curves(histories, plotted).save(out / run_folder.LEARNING_CURVES)


def _write_history_table(out: Path, histories: dict[str, History]) -> None:
    epochs = [{"network": name, **row} for name, history in histories.items() for row in history]
    columns = list(dict.fromkeys(name for row in epochs for name in row))
    write_table(out / run_folder.HISTORY, columns, [[row.get(name, "") for name in columns] for row in epochs])


def _record_epoch(out: Path, name: str, history: History) -> None:
    """Add a network's latest epoch to history.csv and to TensorBoard's log, so that training can be followed."""
    with suppress(PermissionError):  # on Windows, someone is following it in a spreadsheet
        _write_history_table(out, read_histories(out) | {name: history})
    tracker = TensorBoardTracker(name.replace(" ", "_"), out / run_folder.TENSORBOARD)
    tracker.start()
    tracker.log({key: value for key, value in history[-1].items() if key != "epoch"}, int(history[-1]["epoch"]))
    tracker.finish()


def _can_resume(out: Path, config: Config, data_id: str | None, *, overwrite: bool) -> bool:
    """Check whether `out` holds this same run, unfinished. Refuse a different unfinished run unless `overwrite`."""
    plan_file = out / run_folder.CHECKPOINTS / PLAN
    if (out / run_folder.MANIFEST).exists() or not plan_file.exists() or not any(out.rglob("[!.]*.safetensors")):
        return False
    plan = read_json(plan_file, PLAN_FORMAT)
    changes = changes_between(build(type(config), plan["config"]), config)
    differences = [
        f"{name} was {old} and is now {new}"
        for name, old, new in changes
        if name.split(".")[-1] not in CHANGEABLE_FIELDS
    ]
    if data_id and plan["data"] and data_id != plan["data"]:
        differences.append("the training data has changed")
    if differences and not overwrite:
        raise UserError(
            f"{out} holds an unfinished run that differs: {some(differences)}. "
            "Resume it as it was, choose another --out, or add --overwrite to start again."
        )
    return not differences
