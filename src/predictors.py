"""Open what `--model` names. torch is imported only to open a run."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from . import birdnet
from .errors import UserError
from .export_folder import is_export, open_export
from .journal import log
from .predictor import Predictor
from .run_folder import SOUND, kind_of, open_run
from .schema import Device


def open_model(path: Path | str, device: Device = "auto", *, threads: int = 0) -> Predictor:
    """`threads` is how many an export spends on one call; 0 is every core."""
    path = Path(path).expanduser()
    if model_file := birdnet.find_model(path):
        return birdnet.BirdNet(model_file)
    if is_export(path):
        from .export_predictor import ExportPredictor

        export = open_export(path)
        if export.kind != "audio":
            raise UserError(f"{path} is the export of a {export.kind}, and this needs a model for sound.")
        warn_if_not_cpu(path, device)
        return ExportPredictor(export, threads)
    if kind_of(path) == "audiovisual" and (path / SOUND).is_dir():
        path /= SOUND
    run = open_run(path)

    from .hardware import choose
    from .run_predictor import RunPredictor

    return RunPredictor.load(run, choose(device), run.folds)


def warn_if_not_cpu(export: Path, device: Device) -> None:
    if device not in ("auto", "cpu"):
        log.warning(f"{export} is an export, which runs on the CPU. For {device}, give the run that it came from.")


@contextmanager
def one_thread_for_each_call() -> Iterator[None]:
    """For callers that fill the cores with threads of their own."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(1, "blas"))
        yield
