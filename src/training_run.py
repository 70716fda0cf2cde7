"""A run while it trains: one command at a time, going on where an earlier one stopped."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from torch import nn

from . import plots, run_folder, team
from .checkpoint import Checkpoint, History
from .errors import UserError, some
from .journal import log, logging_to
from .schema import Config
from .settings import build, changes_between
from .storage import clear_drafts, read_json, write_json
from .tables import write_table
from .weight_files import read_weights, write_weights

PLAN = "plan.json"
# They decide where and how fast a run trains, and not what it learns, so they may change when it moves.
FREE_FIELDS = ("device", "precision", "workers", "accumulate")


def check_can_train(out: Path, config: Config, *, overwrite: bool) -> None:
    """The refusals of `training`, for asking before long preparation."""
    team.hush_followers()
    if team.leads():
        run_folder.check_free(out, overwrite=overwrite)
        if (out / run_folder.STARTED).exists():
            with run_folder.locked(out):
                _goes_on(out, config, None, overwrite=overwrite)


@contextmanager
def training(out: Path, config: Config, data_id: str, *, overwrite: bool) -> Iterator[None]:
    """Hold `out` while the block trains and finishes the run. `data_id` stands for what it trains on."""
    began, began_cpu = time.perf_counter(), time.process_time()
    with ExitStack() as held:
        if team.leads():
            held.enter_context(run_folder.locked(out))
            run_folder.check_free(out, overwrite=overwrite)
            if not (goes_on := _goes_on(out, config, data_id, overwrite=overwrite)):
                run_folder.start(out)
                write_json(out / run_folder.CHECKPOINTS / PLAN, {"config": asdict(config), "data": data_id})
            for folder in (out, out / run_folder.CHECKPOINTS, out / run_folder.WEIGHTS):
                clear_drafts(folder)
            held.enter_context(logging_to(out / run_folder.LOG))
            if goes_on:
                log.info(f"Going on with the unfinished run in {out}")
        team.meet()
        yield
        team.meet()
        if team.leads():
            shutil.rmtree(out / run_folder.CHECKPOINTS)
            log.info(
                f"Finished in {(time.perf_counter() - began) / 60:.1f} min "
                f"({(time.process_time() - began_cpu) / 60:.1f} CPU min, loader workers apart): {out}"
            )


def train_once(out: Path, name: str, network: nn.Module, train: Callable[[Checkpoint], History]) -> History:
    """Call `train`, unless an earlier command finished this network. Either way `network` ends up trained."""
    stem = out / run_folder.CHECKPOINTS / name.replace(" ", "_")
    done, weights = stem.with_suffix(".json"), stem.with_suffix(".finished.safetensors")
    if done.exists():
        log.info(f"Finished before, and not trained again: {name}")
        network.load_state_dict(read_weights(weights))
        return read_json(done)["history"]
    checkpoint = Checkpoint(stem.with_suffix(".safetensors"))
    history = train(checkpoint)
    if team.leads():
        write_weights(weights, network)
        write_json(done, {"history": history})
        checkpoint.path.unlink(missing_ok=True)
    return history


def write_histories(out: Path, histories: dict[str, History]) -> None:
    epochs = [{"network": name, **row} for name, history in histories.items() for row in history]
    columns = list(dict.fromkeys(name for row in epochs for name in row))
    write_table(out / run_folder.HISTORY, columns, [[row.get(name, "") for name in columns] for row in epochs])
    plots.learning_curves(histories).save(out / run_folder.LEARNING_CURVES)


def _goes_on(out: Path, config: Config, data_id: str | None, *, overwrite: bool) -> bool:
    """Whether `out` holds unfinished work of this very run. Other unfinished work is given up only when asked."""
    plan_file = out / run_folder.CHECKPOINTS / PLAN
    if (out / run_folder.MANIFEST).exists() or not plan_file.exists() or not any(out.rglob("[!.]*.safetensors")):
        return False
    plan = read_json(plan_file)
    changes = changes_between(build(type(config), plan["config"]), config)
    differences = [
        f"{name} was {old} and is now {new}" for name, old, new in changes if name.split(".")[-1] not in FREE_FIELDS
    ]
    if data_id not in (None, plan["data"]):
        differences.append("the training data has changed")
    if differences and not overwrite:
        raise UserError(
            f"{out} holds an unfinished run that differs: {some(differences)}. "
            "Go on with it as it was, choose another --out, or add --overwrite to start again."
        )
    return not differences
