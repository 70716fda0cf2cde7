"""Train in a Kaggle notebook: on every GPU, within its time limit, and onward from an earlier version's output."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from .common.logging import log
from .common.settings import build, changes_between, override
from .common.storage import files_in
from .errors import UserError
from .kernel import find_inputs
from .models import run_folder
from .models.run_folder import Run, open_run
from .models.run_writing import CHANGEABLE_FIELDS, REPLACEMENT, OutOfTime
from .run_audio import train_audio
from .schema import AudioConfig, Paths
from .training.stages import run_to_extend

CACHE_FOLDER = "cache"
CACHED_KINDS = ("audio", "mel", "lengths", "teacher")
OUT_OF_TIME_FILE = "out_of_time"


def train_on_kaggle(
    config: AudioConfig, paths: Paths, out: Path | str, input_folder: Path | str, *, processes: int | None = None
) -> Run[AudioConfig] | None:
    """Train as `train_audio` does, with a process for each GPU, and go on from any earlier output that is attached.

    Args:
        config: What to train. Its `time_limit_h` stops the training in time for the notebook to save its output.
        paths: Where the data and the cache are. Folders called `cache` among the inputs are read too.
        out: The run's folder. A run of this name among the inputs is copied there, and is resumed or gains folds.
        input_folder: Where Kaggle mounts the notebook's inputs.
        processes: How many processes train. By default, one for each GPU.

    Returns:
        The finished run, or None if the time ran out first.

    Example:
        import fieldmark

        if __name__ == "__main__":
            config = fieldmark.load_config("laptop", ["time_limit_h=11"])
            run = fieldmark.train_on_kaggle(config, fieldmark.load_paths("my_birds"), "output/mine", "input")
    """
    config = override(config)
    out = Path(out)
    _copy_earlier_run(Path(input_folder), out, config)
    if caches := [folder for folder in find_inputs(Path(input_folder), _is_cache) if not _is_same(folder, paths.cache)]:
        log.info(f"Reading the attached cache in {', '.join(map(str, caches))}")
        paths = replace(paths, attached_caches=(*paths.attached_caches, *caches))
    if _is_trained(out, config):
        log.info(f"{out} is finished already")
        return open_run(out)
    processes = processes or (torch.cuda.device_count() if config.device in ("auto", "cuda") else 1)
    try:
        return _train_in_processes(config, paths, out, processes) if processes > 1 else train_audio(config, paths, out)
    except OutOfTime:
        log.warning("the time is up. To go on, attach this version's output to the notebook, and save a new version.")
        return None


def _is_cache(folder: Path) -> bool:
    return folder.name == CACHE_FOLDER and any((folder / kind).is_dir() for kind in CACHED_KINDS)


def _is_same(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _is_trained(out: Path, config: AudioConfig) -> bool:
    """Say whether `out` holds a finished run of `config`, with all of its folds."""
    if not (out / run_folder.MANIFEST).is_file() or run_to_extend(out, config):
        return False
    return {name for name, _, _ in changes_between(open_run(out).config, config)} <= {"folds", *CHANGEABLE_FIELDS}


def _copy_earlier_run(input_folder: Path, out: Path, config: AudioConfig) -> None:
    """Copy an attached run that is named like `out` there, unless `out` has a run. Inputs cannot be written to."""

    def is_run(folder: Path) -> bool:
        return folder.name == out.absolute().name and (folder / run_folder.LOG).is_file()  # a bundle's copy has no log

    if any(out.glob("*")) or not (earlier := find_inputs(input_folder, is_run)):
        return

    def progress_of(run: Path) -> tuple[int, int]:
        logs = [path for path in (run / run_folder.LOG, run / REPLACEMENT / run_folder.LOG) if path.is_file()]
        return len(list(run.glob(f"{run_folder.WEIGHTS}/*"))), sum(path.stat().st_size for path in logs)

    source = max(earlier, key=progress_of)
    if (source / run_folder.MANIFEST).is_file() and not (_is_trained(source, config) or run_to_extend(source, config)):
        log.info(f"{source} is a finished run of another config, so this run starts afresh")
        return
    log.info(f"Going on from {source}")
    for name in files_in(source):  # one by one, as copies of its folders would be read-only too
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, out / name)
    (out / run_folder.STARTED).touch()


def _train_in_processes(config: AudioConfig, paths: Paths, out: Path, processes: int) -> Run[AudioConfig]:
    """Run this module under torchrun, and show its output in the notebook as it comes."""
    with TemporaryDirectory() as scratch:
        job = Path(scratch, "job.json")
        job.write_text(json.dumps([asdict(config), asdict(paths), out], default=str), "ascii")
        torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
        command = [*torchrun, f"--nproc-per-node={processes}", "-m", __name__, str(job)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
        if job.with_name(OUT_OF_TIME_FILE).exists():
            raise OutOfTime
    if process.returncode:
        raise UserError("Training failed. The cause is above.")
    return open_run(out)


def _run_job(job: Path) -> None:
    config, paths, out = json.loads(job.read_bytes())
    try:
        train_audio(build(AudioConfig, config), build(Paths, paths), out)
    except OutOfTime as error:
        log.info(str(error))
        job.with_name(OUT_OF_TIME_FILE).touch()
    except UserError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]))
