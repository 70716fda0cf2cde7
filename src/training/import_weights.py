"""The `import` job: convert the original authors' checkpoints into a run folder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..common.logging import log, logging_to
from ..errors import UserError, plural, some
from ..formats.training_data import listed_species
from ..model_zoo import AudioNetwork, load_into, read_weights, write_weights
from ..models import run_folder, run_writing
from ..models.run_folder import Run
from ..project import load_config
from ..schema import AudioConfig, Paths

PUBLISHED_CONFIGS = {
    "resnext50_32x4d_extra": "resnext50_extra",
    "resnext101_32x8d_wsl_extra": "resnext101_extra",
    "resnest50_fast_1s1x64d_mixup5": "resnest50_mixup5",
    "resnest50_fast_1s1x64d_conf": "resnest50_conf",
}


def published_config(files: Sequence[Path]) -> str:
    """Return the name of the config that matches the authors' checkpoint file names."""
    names = {PUBLISHED_CONFIGS.get(re.sub(r"_\d+$", "", file.stem), "") for file in files}
    if len(names) > 1 or "" in names:
        raise UserError(
            f"The names {some(file.name for file in files)} do not point to one published model. "
            "Import one model's folds at a time, or say which with --config NAME."
        )
    return names.pop()


def import_weights(
    files: Sequence[Path], config_name: str | None, paths: Paths, out: Path | None, *, overwrite: bool
) -> Run:
    """Write the checkpoints as a run. Their outputs must be the training table's species, sorted by code."""
    files = [file for path in files for file in (sorted(path.glob("*.pt")) if path.is_dir() else [path])]
    if not files:
        raise UserError("There is no .pt file to import.")
    name = config_name or published_config(files)
    config = load_config(name)
    species = listed_species(paths.data, extra=False)
    out = out or paths.output / name
    if not isinstance(config, AudioConfig):
        raise UserError(f"{name} is not an audio config.")
    if not species:
        raise UserError(f"The species come from train.csv, which is not in {paths.data}. Give --data its folder.")
    run_writing.complete_replacement(out)
    run_writing.check_free(out, overwrite=overwrite)
    numbers = [int(suffix[1]) for file in files if (suffix := re.search(r"_(\d+)$", file.stem))]
    folds = tuple(numbers if len(set(numbers)) == len(files) else range(len(files)))
    networks = [_read_network(file, config, len(species)) for file in files]
    note = f"Imported from {some((file.name for file in files), len(files))}"
    with run_writing.replacing_finished_run(out, overwrite=overwrite) as folder, run_writing.locked(folder):
        run = Run(folder, name, config, tuple(species), folds, notes=(note,))
        run_writing.start(folder)
        for fold, network in zip(folds, networks, strict=True):
            write_weights(run.weights(fold), network)
        with logging_to(folder / run_folder.LOG):
            log.info(f"{note}: {name}, {len(species)} species, in {out}")
        run = run_folder.finish(run)
    return replace(run, folder=out)


def _read_network(file: Path, config: AudioConfig, n_species: int) -> AudioNetwork:
    """Load one of the authors' checkpoints into an `AudioNetwork`, renaming its tensors."""
    weights = {
        name.replace("fc.", "head.", 1) if name.startswith("fc.") else f"backbone.{name}": tensor
        for name, tensor in read_weights(file).items()
    }
    if "head.bias" in weights and len(weights["head.bias"]) != n_species:
        raise UserError(
            f"{file} has {plural(len(weights['head.bias']), 'output')}, but the data lists {n_species} species. "
            "Give --data the folder with the train.csv that it was trained on."
        )
    network = AudioNetwork(config, n_species)
    load_into(network, weights, file, config.backbone)
    return network
