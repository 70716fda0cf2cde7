"""The `train` job for audio: check everything, train a network per fold, and write the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from .common import distributed
from .common.hardware import Hardware, choose_hardware
from .common.logging import log
from .common.recordings import Collection, Recording
from .common.settings import override
from .common.species import Species, lacking, match
from .common.storage import digest, fingerprint
from .data import NEVER_VALIDATED, START, Batches, Corpus, Labelled, Loader, Seed, assign_folds, prepare_corpus
from .errors import UserError
from .formats import synthetic
from .formats.clip_folders import with_pseudo_labels, with_reviewed
from .formats.training_data import listed_species, read_collection
from .model_zoo import Network, Weights, build_network, describe_start, read_weights, starting_weights, write_weights
from .models import run_folder
from .models.birdnet import LICENCE as BIRDNET_LICENCE
from .models.predictor import Predictor
from .models.registry import open_model
from .models.run_folder import Run
from .models.run_predictor import RunPredictor
from .project import absolute, in_folder
from .schema import AudioConfig, Paths
from .train import (
    Checkpoint,
    History,
    Schedule,
    check_can_train,
    fit,
    replacing_run,
    train_once,
    training,
    write_histories,
)
from .training import leaks, run_report, teacher
from .training.finetuning import BirdNetRecipe, open_birdnet
from .training.losses import BatchLoss
from .training.preflight import needs_noise, warn_of_unused_fields
from .training.recipes import Recipe, recipe_of
from .training.soundscape_corpus import SoundscapeCorpus, prepare_soundscapes
from .training.soundscape_files import SoundscapeFile, find_soundscapes, teaching_scans
from .training.soundscape_targets import Taught
from .training.soundscape_windows import Track
from .training.validation import Validation, every_window, first_windows


def train_audio(
    config: AudioConfig, paths: Paths, out: Path | str, *, name: str | None = None, overwrite: bool = False
) -> Run[AudioConfig]:
    """Train an audio model on weakly labelled recordings, on soundscapes or on both: one network for each fold.

    Args:
        config: what to train, as `load_config` returns it.
        paths: where the data, the output and the cache are, as `load_paths` returns them.
        out: the run's folder. An unfinished run of the same config there is resumed.
        name: the run's name; by default the folder's.
        overwrite: whether a finished run in `out` may be replaced.

    Returns:
        The run, with its `folder`, `config` and `species`.

    Example:
        from fieldmark.project import load_config, load_paths
        from fieldmark.run_audio import train_audio

        if __name__ == "__main__":  # the loader's workers import this script
            run = train_audio(load_config("laptop"), load_paths("my_birds"), "output/mine")
    """
    config = override(config)
    out = Path(out)
    check_can_train(out, config, overwrite=overwrite)
    if distributed.world_size() > 1:
        distributed.init_process_group(choose_hardware(config.device, config.precision))
    if config.generated_data:
        with distributed.rank_zero_first():
            paths = in_folder(paths, synthetic.ensure_data(paths.output / synthetic.FOLDER))
    collection = Collection((), ())
    if not config.soundscapes_only:
        collection = read_collection(paths, extra=config.extra, needs_noise=needs_noise(config))
    return train_collection(config, collection, paths, out, name or out.absolute().name, overwrite=overwrite)


def train_collection(
    config: AudioConfig,
    collection: Collection,
    paths: Paths,
    out: Path,
    name: str,
    *,
    overwrite: bool = False,
    continuing: Run[AudioConfig] | None = None,
) -> Run[AudioConfig]:
    """With `continuing`, the network starts as that run's ended."""
    collection = _as_configured(collection, config)
    files = find_soundscapes(config, paths.data, collection.species)
    without_recordings = _only_in_soundscapes(files, collection, paths.data)
    if without_recordings:
        species = sorted([*collection.species, *without_recordings], key=lambda each: each.code)
        collection = replace(collection, species=tuple(species))
    teacher_model = _open_teacher(config, out)
    curves = _confidence_curves(config, out, paths, {recording.key for recording in collection.recordings})
    # Each of these may refuse, which should come before the decoding.
    _recording_folds(collection.recordings, config)
    hardware = choose_hardware(config.device, config.precision)
    Batches(2, config.batch_size, 1, Seed(0, None), config.accumulate)
    build_network(config, 1)
    BatchLoss(config)

    with distributed.rank_zero_first():
        birdnet = open_birdnet(config) if config.is_birdnet else None
        start = None
        if not birdnet:
            start = read_weights(continuing.weights(None)) if continuing else starting_weights(config)
        corpus = Corpus((), [], [], [], [], [])
        if not config.soundscapes_only:
            corpus = prepare_corpus(
                collection, config.front_end.rate_hz, paths.cache, curves, warn_of_absent=not without_recordings
            )
        scans = teaching_scans(config, paths.data)
        known = birdnet.species if birdnet else ()
        soundscapes = prepare_soundscapes(config, files, corpus.species, teacher_model, paths.cache, scans, known)
    if needs_noise(config) and not corpus.noise:
        raise UserError("No noise clip could be read. Mend them, or --set augment.background_p=0.")
    folds = _recording_folds(corpus.recordings, config)

    validates = (np.concatenate([folds, soundscapes.folds]) != NEVER_VALIDATED).any()
    run = Run(out, name, config, soundscapes.species, config.trained_folds if validates else (None,), absolute(paths))
    run = replace(run, birdnet=birdnet.source if birdnet else "")
    run = replace(run, trained_on=run_report.trained_on(corpus, soundscapes), pretrained_weights=describe_start(config))
    data_id = _data_id(corpus, soundscapes, teacher_model)
    with replacing_run(out, overwrite=overwrite) as folder, training(folder, config, data_id, overwrite=overwrite):
        run = replace(run, folder=folder)
        if distributed.is_rank_zero():
            run_report.log_start(run, corpus, soundscapes, hardware)
            if birdnet:
                run_report.log_new_species(run, birdnet.species)
            warn_of_unused_fields(config)
            run_report.write_data_tables(run, corpus, folds, soundscapes)
        if teacher_model:
            validated = [each.key for each, fold in zip(corpus.recordings, folds, strict=True) if fold in run.folds]
            validated += [track.file.name for fold in run.folds for track in soundscapes.held_out(fold)]
            run = _credit_teacher(run, teacher_model, validated)
        run = _with_licences(run, [teacher_model.licence if teacher_model else "", *collection.licences])
        with distributed.rank_zero_first():
            finetuning = BirdNetRecipe(config, birdnet, corpus, soundscapes, paths.cache) if birdnet else None
            recipe = finetuning or recipe_of(config, corpus, soundscapes, teacher_model, paths.cache)
        start = finetuning.starting_weights() if finetuning else start
        trainer = FoldTrainer(run, corpus, folds, soundscapes, recipe, hardware, start, paths.cache)
        held_out = [trainer.train(fold) for fold in run.folds]
        if config.refit_epochs is not None and run.folds != (None,):
            trainer.refit(config.refit_epochs)
            run = replace(run, folds=(None,))
        if distributed.is_rank_zero():
            run = _finish(run, trainer, held_out, finetuning)
    return replace(run, folder=out)


@dataclass
class FoldTrainer:
    """`folds` lines up with the corpus's recordings. `histories` gains an entry for each network."""

    run: Run[AudioConfig]
    corpus: Corpus
    folds: np.ndarray
    soundscapes: SoundscapeCorpus
    recipe: Recipe
    hardware: Hardware
    start: Weights | None
    cache: Path
    histories: dict[str, History] = field(default_factory=dict)

    def train(self, fold: int | None) -> Validation:
        """Train the network that holds `fold` out, and write its weights. Returns its scores on that fold."""
        config = self.run.config
        items = self._training_items(fold)
        tracks = self.soundscapes.training(fold)
        epochs = config.epochs
        if fold is None and config.refit_epochs is not None:  # it stands in for the folds' networks and their refit
            epochs = config.epochs * len(config.trained_folds) + config.refit_epochs
        for number in range(1, (config.rounds if tracks else 1) + 1):
            title = "all" if fold is None else f"fold {fold}"
            if number > 1:
                log.info(f"Round {number} of {config.rounds}: the last round's network labels the soundscapes")
                tracks = self._labelled_by_last_round(tracks, fold)
                title += f" round {number}"
            network = self._train_network(title, fold, items, tracks, self.start, epochs)
            if distributed.is_rank_zero():
                write_weights(self.run.weights(fold), network.eval())
        return self.validate(network, fold) if distributed.is_rank_zero() else Validation(None, None)

    def refit(self, epochs: int) -> None:
        """Replace the folds' networks with one: the mean of their weights, trained on everything for `epochs` more.

        Networks that were fine-tuned from one start stay so close that their mean does about as well as their blend.
        """
        distributed.barrier()
        parts = [read_weights(file) for file in self.run.weight_files]
        mean = {name: torch.stack([part[name] for part in parts]).double().mean(dim=0).float() for name in parts[0]}
        if epochs:
            network = self._train_network("all", None, self.corpus.items, self.soundscapes.tracks, mean, epochs)
        else:
            network = self._new_network(mean)
        distributed.barrier()
        if distributed.is_rank_zero():
            write_weights(self.run.weights(None), network)
            for file in self.run.weight_files:
                file.unlink()

    def _training_items(self, fold: int | None) -> list[Labelled]:
        config = self.run.config
        trains = self.folds != fold
        if config.group_by_recordist and (out := leaks.sitting_out(self.corpus.recordings, self.folds, fold)).any():
            log.info(f"Fold {fold} leaves out {out.sum():,} extra recordings by the recordists that it validates on")
            trains &= ~out
        items = [item for item, kept in zip(self.corpus.items, trains, strict=True) if kept]
        if len(items) < 2 and not config.soundscapes_only:
            raise UserError(f"Fold {fold} leaves one recording to train on. Add recordings, or --set folds=none.")
        return items

    def _new_network(self, start: Weights | None) -> Network:
        network = build_network(self.run.config, len(self.run.species))
        if start is not None:
            network.start_from(start)
        return network.on(self.hardware.device)

    def _train_network(
        self,
        title: str,
        fold: int | None,
        items: Sequence[Labelled],
        tracks: Sequence[Track],
        start: Weights | None,
        epochs: int,
    ) -> Network:
        config = replace(self.run.config, epochs=epochs)
        seed = Seed(config.seed, fold)
        torch.manual_seed(seed.rng(START).integers(2**32))
        network = self._new_network(start)
        held_out = np.count_nonzero(self.folds == fold) + len(self.soundscapes.held_out(fold))
        log.info(
            f"{'All recordings' if fold is None else f'Fold {fold}'}: {len(items) + len(tracks):,} to train on, "
            f"{held_out:,} to validate on, {sum(each.numel() for each in network.parameters()):,} parameters"
        )
        if config.confidence_from and not config.crops_by_backbone:
            run_report.log_curves(items, config.confidence_from)

        examples, per_epoch, criterion = self.recipe.dataset_and_loss(items, seed, network.features, tracks)
        batches = Batches(per_epoch, config.batch_size, config.epochs, seed, config.accumulate)

        def train(checkpoint: Checkpoint) -> History:
            return fit(
                network,
                criterion,
                Loader(examples, batches, self.hardware, config.workers),
                Schedule.of(config, batches),
                lambda: self.validate(network, fold).metrics(),
                hardware=self.hardware,
                seed=seed,
                checkpoint=checkpoint,
            )

        self.histories[title] = train_once(self.run.folder, title, network, train)
        return network

    def validate(self, network: Network, fold: int | None) -> Validation:
        predictor = RunPredictor(self.run, self.hardware, [network])
        held_out = np.flatnonzero(self.folds == fold)
        recordings = [self.corpus.recordings[at] for at in held_out]
        tracks = self.soundscapes.held_out(fold)
        return Validation(
            first_windows(predictor, recordings, [self.corpus.items[at] for at in held_out]) if recordings else None,
            every_window(predictor, tracks) if tracks else None,
        )

    def _labelled_by_last_round(self, tracks: Sequence[Track], fold: int | None) -> list[Track]:
        """Noisy student. A fold is taught by its own network alone, which has never seen what it validates on."""
        distributed.barrier()
        run = replace(self.run, fingerprint=fingerprint([self.run.weights(fold)]))
        with distributed.rank_zero_first():
            last = RunPredictor.load(run, self.hardware, [fold])
            outputs = teacher.prepare(last, [track.sound for track in tracks], run.species, last.rate_hz, self.cache)
        return [replace(track, earlier=Taught(outputs[track.sound], range(len(run.species)))) for track in tracks]


def _finish(run: Run, trainer: FoldTrainer, held_out: Sequence[Validation], finetuning: BirdNetRecipe | None) -> Run:
    """Write the results of the folds, which `held_out` has one by one, and then the manifest."""
    write_histories(run.folder, trainer.histories)
    run = run_report.summarise(run, trainer.corpus, trainer.soundscapes, Validation.joined(held_out))
    if finetuning and run.config.soundscapes_only:
        original = finetuning.original.on(trainer.hardware.device)
        before = [trainer.validate(original, fold) for fold in trainer.run.folds]
        run = run_report.with_gain(run, before, held_out, finetuning.start.species)
    if finetuning and run.config.all_classes:
        run = finetuning.with_all_classes(run)
    return run_folder.finish(run)


def _with_licences(run: Run, of_sources: Sequence[str]) -> Run:
    """Warn of BirdNET's licence if the run starts from it, and of those of its teacher and data, and store them."""
    own = [BIRDNET_LICENCE] if run.birdnet else []
    if own:
        log.warning(f"{BIRDNET_LICENCE}. This run starts from them, so it and its exports carry that licence.")
    if others := [each for each in dict.fromkeys(of_sources) if each and each not in own]:
        log.warning(f"{'. '.join(others)}. That licence may reach this run and what is made with it.")
    return replace(run, terms=". ".join(own + others))


def _as_configured(collection: Collection, config: AudioConfig) -> Collection:
    if config.is_published_recipe and not (config.augment.background_p or config.negative_share):
        collection = replace(collection, noise=())
    if config.pseudo_labels:
        collection = with_pseudo_labels(collection, Path(config.pseudo_labels).expanduser())
    if config.reviewed:
        collection = with_reviewed(collection, Path(config.reviewed).expanduser())
    return collection


def _only_in_soundscapes(files: Sequence[SoundscapeFile], collection: Collection, data: Path) -> list[Species]:
    """A competition's classes that have no recording, and are labelled in its soundscapes."""
    labels = list({claim.species for file in files for claim in file.claims if claim.present})
    if not labels or not collection.species:
        return []
    unrecorded = lacking(listed_species(data, extra=False), collection.species)
    return [unrecorded[at] for at in set(match(labels, unrecorded)) if at is not None]


def _recording_folds(recordings: Sequence[Recording], config: AudioConfig) -> np.ndarray:
    if config.folds is None or not recordings:
        return np.full(len(recordings), NEVER_VALIDATED)
    return assign_folds(recordings, config.n_folds, config.seed, by_recordist=config.group_by_recordist)


def _data_id(corpus: Corpus, soundscapes: SoundscapeCorpus, teacher_model: Predictor | None) -> str:
    """Changes with what is trained on, so that a run is never resumed on other data."""
    sounds = [(each.key, item.sound.samples) for each, item in zip(corpus.recordings, corpus.items, strict=True)]
    tracks = [(each.file.name, each.sound.samples, each.file.claims, each.file.spans) for each in soundscapes.tracks]
    of_teacher = teacher_model and teacher_model.fingerprint
    of_scans = [round(float(each.scan.values.sum()), 2) for each in soundscapes.tracks if each.scan]
    return digest(sounds, len(corpus.noise), len(corpus.negatives), of_teacher, *map(repr, tracks), *of_scans)


def _open_teacher(config: AudioConfig, out: Path) -> Predictor | None:
    if config.teacher is None:
        return None
    if Path(config.teacher).expanduser().resolve() == out.resolve():
        raise UserError(f"Training into {out} would replace its own teacher. Choose another --out.")
    return open_model(config.teacher, config.device)


def _credit_teacher(run: Run, teacher_model: Predictor, validated: Sequence[str]) -> Run:
    notes = [f"Taught by {teacher_model.name} ({teacher_model.fingerprint})"]
    for note in (teacher.check_species(teacher_model, run.species), leaks.teacher_leak(teacher_model, validated)):
        if note:
            log.warning(note)
            notes.append(note)
    return replace(run, notes=tuple(notes))


def _confidence_curves(config: AudioConfig, out: Path, paths: Paths, keys: set[str]) -> dict[str, np.ndarray]:
    if config.confidence_from is None or config.crops_by_backbone:
        return {}
    name = Path(config.confidence_from).expanduser()
    places = list(dict.fromkeys([name, out.parent / name, paths.output / name]))
    source = next((place for place in places if (place / run_folder.MANIFEST).is_file()), None)
    if source is None:
        raise UserError(
            f"This config crops by the confidence of the run '{name}', which is not in "
            f"{' or '.join(map(str, places))}. Train it and run `fieldmark confidence --model RUN`, "
            "or name another with --set confidence_from=RUN."
        )
    if source.resolve() == out.resolve():
        raise UserError(f"Training into {out} would replace the run that its curves come from.")
    curves = run_folder.read_curves(source)
    if not keys & curves.keys():
        raise UserError(f"The confidence curves in {source} are of other recordings than these.")
    return curves
