"""Open what `--model` names. torch is imported only to open a run."""

from pathlib import Path

from . import birdnet
from .predictor import Predictor
from .run_folder import open_run
from .schema import Device


def open_model(path: Path | str, device: Device = "auto") -> Predictor:
    path = Path(path).expanduser()
    if model_file := birdnet.find_model(path):
        return birdnet.BirdNet(model_file)
    run = open_run(path)

    from .hardware import choose
    from .run_predictor import RunPredictor

    return RunPredictor.load(run, choose(device), run.folds)
