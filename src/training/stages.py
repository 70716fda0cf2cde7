"""Train in stages: start from an earlier run's networks, or add folds to a finished run."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.logging import log
from ..common.settings import changes_between
from ..common.species import Species, lacking, match
from ..corpus.folds import SOURCE_COLUMN
from ..errors import UserError, some
from ..formats.tables import read_table
from ..model_zoo import Network, Weights, build_network, inherited, read_weights
from ..models import run_folder
from ..models.run_folder import Run, check_weights, open_run
from ..models.run_writing import CHANGEABLE_FIELDS, History, read_histories
from ..schema import AudioConfig, Paths

TOO_HIGH = "the out-of-fold metrics are too high"


def find_run(name: str, out: Path, paths: Paths, field: str, advice: str = "") -> Path:
    """Find the finished run that a config's `field` names: by its path, beside `out`, or in the output folder."""
    path = Path(name).expanduser()
    places = list(dict.fromkeys([path, out.parent / path, paths.output / path]))
    found = next((place for place in places if (place / run_folder.MANIFEST).is_file()), None)
    if found is None:
        raise UserError(
            f"This config needs the run '{name}', which is not in {' or '.join(map(str, places))}. "
            f"Train it first{advice}, or name another with --set {field}=RUN."
        )
    if found.resolve() == out.resolve():
        raise UserError(f"Training into {out} would replace the run that {field} names. Choose another --out.")
    return found


@dataclass(frozen=True)
class EarlierStage:
    """The run that `init_from` names. Each fold starts from its network of the same fold, or else from its first."""

    run: Run[AudioConfig]

    @classmethod
    def open(cls, config: AudioConfig, out: Path, paths: Paths) -> "EarlierStage | None":
        """Open the config's earlier stage, if it has one, and check that its weights fit."""
        if not config.init_from:
            return None
        run = open_run(find_run(config.init_from, out, paths, "init_from"))
        check_weights(run)
        stage = cls(run)
        network = build_network(config, len(run.species))
        left_out = network.state_dict().keys() - stage._weights_for(network, run.species, run.folds[0]).keys()
        if parts := sorted({name.partition(".")[0] for name in left_out}):
            log.warning(f"{run.folder} has another {' and '.join(parts)}, so this run's starts from random weights")
        return stage

    def inherit(self, species: Sequence[Species], network: Network, fold: int | None) -> None:
        """Give a fold's network the earlier weights. The head's outputs are matched to `species`."""
        network.load_state_dict(self._weights_for(network, species, fold), strict=False)

    def notes(self, species: Sequence[Species], held_out: Mapping[int | None, Sequence[str]]) -> list[str]:
        """Log and return what the run inherits, and any leak. `held_out` names each fold's validation files."""
        new = lacking(species, self.run.species)
        start = f"Started from {self.run.name} ({self.run.fingerprint})"
        log.info(start + (f", which lacks {len(new):,} of the species: {some(new)}" if new else ""))
        leaks = [f"{self.run.name} leaked, so {TOO_HIGH}"] * any(TOO_HIGH in note for note in self.run.notes)
        if any(held_out.values()):
            leaks += self._leaks(held_out)
        for leak in leaks:
            log.warning(leak)
        return [start, *leaks]

    def _leaks(self, held_out: Mapping[int | None, Sequence[str]]) -> list[str]:
        if not (path := self.run.folder / run_folder.FOLDS).is_file():
            return [f"{self.run.name} does not list its training data: if it held these files, {TOO_HIGH}"]
        table = read_table(path, "recording", "fold")
        columns = (table.filled("recording"), table.optional("species_code"), table.optional(SOURCE_COLUMN))
        # A soundscape has no species of its own, and goes by its identity.
        names = [name if code else source for name, code, source in zip(*columns, strict=True)]
        folds = dict(zip(names, table.optional("fold"), strict=True))
        seen = sum(
            name in folds and folds[name] != str(self._source_of(fold)) for fold in held_out for name in held_out[fold]
        )
        if not seen:
            return []
        return [
            f"leak: the networks of {self.run.name} trained on {seen:,} of the {sum(map(len, held_out.values())):,} "
            f"files that these folds validate on, so {TOO_HIGH}. Give both stages the same data, seed and folds."
        ]

    def _source_of(self, fold: int | None) -> int | None:
        return fold if fold in self.run.folds else self.run.folds[0]

    def _weights_for(self, network: Network, species: Sequence[Species], fold: int | None) -> Weights:
        path = self.run.weights(self._source_of(fold))
        return inherited(network, read_weights(path), path, match(species, self.run.species), len(self.run.species))


def run_to_extend(out: Path, config: AudioConfig) -> Run[AudioConfig] | None:
    """Return the finished run in `out` if `config` differs from its config only by asking for more folds."""
    if run_folder.kind_of(out) != config.kind or config.folds is None:
        return None
    run = open_run(out)
    changed = {name for name, _, _ in changes_between(run.config, config)} - {*CHANGEABLE_FIELDS}
    if changed != {"folds"} or None in run.folds or not set(config.trained_folds) - set(run.folds):
        return None
    check_weights(run)
    return run


def with_folds_of(config: AudioConfig, finished: Run[AudioConfig]) -> AudioConfig:
    """Return `config` with the finished run's folds among its own."""
    folds = sorted({fold for fold in (*finished.folds, *config.trained_folds) if fold is not None})
    return replace(config, folds="all" if len(folds) == config.n_folds else tuple(folds))


def carry_over(finished: Run[AudioConfig], run: Run[AudioConfig]) -> dict[str, History]:
    """Copy a finished run's networks into the run that extends it, and return their histories."""
    old, new = (read_table(folder / run_folder.FOLDS, "recording").rows for folder in (finished.folder, run.folder))
    if old != new or finished.species != run.species:
        raise UserError(
            f"Folds cannot be added to {finished.folder}, as the data has changed since it was trained. "
            "Choose another --out, or add --overwrite to train every fold again."
        )
    log.info(f"Adding to the finished folds: {some(finished.folds)}")
    (run.folder / run_folder.WEIGHTS).mkdir(exist_ok=True)
    for file in (*finished.weight_files, finished.folder / run_folder.CONFIDENCE):
        if file.is_file():
            shutil.copyfile(file, run.folder / file.relative_to(finished.folder))
    return read_histories(finished.folder)
