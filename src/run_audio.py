"""The `train` job for audio: check everything, train a network per fold, and write the run folder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from .common import distributed
from .common.hardware import Hardware, choose_hardware
from .common.logging import log
from .common.recordings import ROW_S, Collection, Recording
from .common.settings import differences, override, warn_of_unused_fields
from .common.species import Species, lacking, match
from .common.storage import digest
from .corpus.features import Teacher, missing_species_note
from .corpus.folds import NEVER_VALIDATED, assign_folds, teacher_leak_note
from .corpus.recordings import Corpus, prepare_corpus, survey_collection
from .corpus.soundscape_files import find_soundscapes, teaching_scans
from .corpus.soundscapes import SoundscapeCorpus, prepare_soundscapes, survey_soundscapes
from .corpus.validation import Validation, telling_metrics
from .data import Batches, Seed
from .errors import UserError, plural, some
from .formats import synthetic
from .formats.annotations import AnnotatedFile
from .formats.clip_folders import with_pseudo_labels, with_reviewed
from .formats.training_data import listed_species, read_collection, with_more_data
from .hooks import RowWeights
from .media.cache import Cache, complete, identity
from .model_zoo import describe_start, starting_weights
from .models import run_folder
from .models.birdnet import LICENCE as BIRDNET_LICENCE
from .models.registry import open_model
from .models.run_folder import Run
from .models.run_writing import (
    check_can_train,
    replacing_run,
    training,
    write_histories,
)
from .project import absolute, in_folder
from .schema import LOSS_NAMES, AudioConfig, Paths
from .train import FoldTrainer, try_hooks
from .training.finetuning import BirdNetRecipe, open_birdnet
from .training.recipes import recipe_of
from .training.results import summarise, with_gain, write_data_tables
from .training.stages import EarlierStage, carry_over, find_run, run_to_extend, with_folds_of

TRIAL_SPECIES = 7  # for trying a config whose species are known only once its audio is prepared


def train_audio(
    config: AudioConfig, paths: Paths, out: Path | str, *, name: str | None = None, overwrite: bool = False
) -> Run[AudioConfig]:
    """Train an audio model on weakly labelled recordings, on soundscapes or on both: one network for each fold.

    Args:
        config: what to train, as `load_config` returns it.
        paths: where the data, the output and the cache are, as `load_paths` returns them.
        out: the run's folder. An unfinished run of this config there resumes, and a finished one gains new folds.
        name: the run's name; by default the folder's.
        overwrite: whether a finished run in `out` may be replaced.

    Returns:
        The run, with its `folder`, `config` and `species`.

    Example:
        import fieldmark

        if __name__ == "__main__":  # the loader's workers import this script
            config = fieldmark.load_config("laptop")
            run = fieldmark.train_audio(config, fieldmark.load_paths("my_birds"), "output/mine")
    """
    config = override(config)
    out = Path(out)
    finished = None if overwrite else run_to_extend(out, config)
    config = with_folds_of(config, finished) if finished else config
    check_can_train(out, config, overwrite=overwrite or bool(finished))
    if distributed.world_size() > 1:
        distributed.init_process_group(choose_hardware(config.device, config.precision))
    if config.generated_data:
        with distributed.rank_zero_first():
            paths = in_folder(paths, synthetic.ensure_data(paths.output / synthetic.FOLDER))
    collection = Collection((), ()) if config.recipe == "soundscapes" else _read_recordings(config, paths)
    name = name or out.absolute().name
    return train_collection(config, collection, paths, out, name, overwrite=overwrite, finished=finished)


def _read_recordings(config: AudioConfig, paths: Paths) -> Collection:
    """Read the tables of the data and of any `more_data`, through the user's `select_rows`."""
    select = RowWeights(config.select_rows) if config.select_rows else None
    collection = read_collection(paths, extra=config.extra, needs_noise=config.needs_noise, select=select)
    for folder in config.more_data:
        more = read_collection(in_folder(paths, Path(folder)), extra="auto", needs_noise=False, select=select)
        collection = with_more_data(collection, more)
    if not collection.recordings:
        raise UserError(f"Your select_rows {config.select_rows} keeps no recording.")
    return collection


def train_collection(
    config: AudioConfig,
    collection: Collection,
    paths: Paths,
    out: Path,
    name: str,
    *,
    overwrite: bool = False,
    continuing: Run[AudioConfig] | None = None,
    finished: Run[AudioConfig] | None = None,
) -> Run[AudioConfig]:
    """Train an audio run on `collection`, and write it to `out`.

    It starts from the weights of `continuing`, if given. The folds of a `finished` run in `out` are kept.
    """
    collection = _as_configured(collection, config)
    files = find_soundscapes(config, paths.data, collection.species)
    without_recordings = _only_in_soundscapes(files, collection, paths.data)
    if without_recordings:
        species = sorted([*collection.species, *without_recordings], key=lambda species: species.code)
        collection = replace(collection, species=tuple(species))
    # These calls check the config, so that an error comes before the slow decoding.
    _recording_folds(collection.recordings, collection, config)
    hardware = choose_hardware(config.device, config.precision)
    Batches(2, config.batch_size, 1, Seed(0, None), config.accumulate)
    try_hooks(config, len(collection.species) or TRIAL_SPECIES)
    teacher = _open_teacher(config, out)
    curves = _confidence_curves(config, out, paths, {recording.key for recording in collection.recordings})
    stage = EarlierStage(continuing) if continuing else EarlierStage.open(config, out, paths)

    cache = Cache(paths.cache, paths.attached_caches)
    with distributed.rank_zero_first():
        birdnet = open_birdnet(config) if config.is_birdnet else None
        start = None if birdnet or stage else starting_weights(config)
        surveys = survey_collection(collection, config, cache)
        files, survey = survey_soundscapes(files, config, cache)
        complete([*surveys, survey], teacher.bytes_per_s(len(collection.species or teacher.species)) if teacher else 0)
        corpus = Corpus((), [], [], [], [], [])
        if config.recipe != "soundscapes":
            corpus = prepare_corpus(collection, surveys, curves, warn_of_absent=not without_recordings)
        scans = teaching_scans(config, paths.data)
        known = birdnet.species if birdnet else ()
        soundscapes = prepare_soundscapes(config, files, corpus.species, teacher, cache, scans, known, survey)
    if config.needs_noise and not corpus.noise:
        raise UserError("No noise clip could be read. Fix the files, or --set augment.background_p=0.")
    folds = _recording_folds(corpus.recordings, collection, config)

    validates = (np.concatenate([folds, soundscapes.folds]) != NEVER_VALIDATED).any()
    run = Run(
        out,
        name,
        config,
        soundscapes.species,
        config.trained_folds if validates else (None,),
        absolute(paths),
        trained_on=trained_on(corpus, soundscapes),
        pretrained_weights=stage.run.pretrained_weights if stage else describe_start(config),
        birdnet=birdnet.source if birdnet else "",
    )
    data_id = _data_id(corpus, soundscapes, teacher, None if continuing else stage)
    with (
        replacing_run(out, overwrite=overwrite or bool(finished)) as folder,
        training(folder, config, data_id, overwrite=overwrite),
    ):
        run = replace(run, folder=folder)
        histories = {}
        if distributed.is_rank_zero():
            log_start(run, corpus, soundscapes, hardware)
            if birdnet:
                log_new_species(run, birdnet.species)
            warn_of_unused_fields(config)
            write_data_tables(run, corpus, folds, soundscapes)
            histories = carry_over(finished, run) if finished else {}
        run = _with_sources(run, corpus, folds, soundscapes, teacher, None if continuing else stage)
        licences = [model.licence for model in teacher.models] if teacher else []
        run = _with_licences(run, [*licences, *collection.licences, *([stage.run.terms] if stage else ())])
        with distributed.rank_zero_first():
            finetuning = BirdNetRecipe(config, birdnet, corpus, soundscapes, cache) if birdnet else None
            recipe = finetuning or recipe_of(config, corpus, teacher, cache)
        trainer = FoldTrainer(
            run,
            corpus,
            folds,
            soundscapes,
            recipe,
            hardware,
            finetuning.starting_weights() if finetuning else start,
            cache,
            logged=telling_metrics(paths.data),
            inherit=partial(stage.inherit, run.species) if stage else None,
            finished=finished.folds if finished else (),
            histories=histories,
        )
        held_out = [trainer.train(fold) for fold in run.folds]
        if config.refit_epochs is not None and run.folds != (None,):
            trainer.refit(config.refit_epochs)
            run = replace(run, folds=(None,))
        if distributed.is_rank_zero():
            run = _finish(run, trainer, held_out, finetuning)
    return replace(run, folder=out)


def _finish(run: Run, trainer: FoldTrainer, held_out: Sequence[Validation], finetuning: BirdNetRecipe | None) -> Run:
    """Write the training histories, the validation results (`held_out` has one per fold) and the manifest."""
    write_histories(run.folder, trainer.histories, trainer.logged)
    run = summarise(run, trainer.corpus, trainer.soundscapes, held_out, trainer.logged)
    if finetuning and run.config.recipe == "soundscapes":
        original = finetuning.original.on(trainer.hardware.device)
        before = [trainer.validate(original, fold) for fold in trainer.run.folds]
        run = with_gain(run, before, held_out, finetuning.start.species)
    if finetuning and run.config.all_classes:
        run = finetuning.with_all_classes(run)
    return run_folder.finish(run)


def _with_licences(run: Run, source_licences: Sequence[str]) -> Run:
    """Warn of the licences that the run inherits from BirdNET, its teacher and its data, and store them in it."""
    birdnet_licences = [BIRDNET_LICENCE] if run.birdnet else []
    if birdnet_licences:
        log.warning(f"{BIRDNET_LICENCE}. This run starts from them, so it and its exports carry that licence.")
    if others := [licence for licence in dict.fromkeys(source_licences) if licence and licence not in birdnet_licences]:
        log.warning(f"{'. '.join(others)}. That licence may apply to this run and to anything made with it.")
    return replace(run, terms=". ".join(birdnet_licences + others))


def _as_configured(collection: Collection, config: AudioConfig) -> Collection:
    """Add the config's pseudo-labelled and reviewed clips to the collection, and drop noise clips if unused."""
    if config.recipe == "crops" and not (config.augment.background_p or config.negative_share):
        collection = replace(collection, noise=())
    if config.pseudo_labels:
        collection = with_pseudo_labels(collection, Path(config.pseudo_labels).expanduser())
    if config.reviewed:
        collection = with_reviewed(collection, Path(config.reviewed).expanduser())
    return collection


def _only_in_soundscapes(files: Sequence[AnnotatedFile], collection: Collection, data: Path) -> list[Species]:
    """Return the competition's species that have no recording but are labelled in its soundscapes."""
    labels = list({species for file in files for species in file.species()})
    if not labels or not collection.species:
        return []
    unrecorded = lacking(listed_species(data, extra=False), collection.species)
    return [unrecorded[index] for index in set(match(labels, unrecorded)) if index is not None]


def _recording_folds(recordings: Sequence[Recording], collection: Collection, config: AudioConfig) -> np.ndarray:
    if config.folds is None or not recordings:
        return np.full(len(recordings), NEVER_VALIDATED)
    by_recordist = config.group_by_recordist
    return assign_folds(
        recordings, config.n_folds, config.seed, by_recordist=by_recordist, unused=collection.filtered_out
    )


def _data_id(corpus: Corpus, soundscapes: SoundscapeCorpus, teacher: Teacher | None, stage: EarlierStage | None) -> str:
    """Return a digest of the training data and the models learnt from, so that a run is never resumed on other data."""
    sounds = [
        (recording.key, item.sound.samples) for recording, item in zip(corpus.recordings, corpus.items, strict=True)
    ]
    tracks = [
        (track.file.name, track.sound.samples, track.file.annotations, track.file.spans) for track in soundscapes.tracks
    ]
    models = [model.fingerprint for model in (*(teacher.models if teacher else ()), *([stage.run] if stage else ()))]
    weights = [item.weight for item in corpus.items if item.weight != 1]
    scan_sums = [round(float(track.scan.values.sum()), 2) for track in soundscapes.tracks if track.scan]
    return digest(
        sounds,
        len(corpus.noise),
        len(corpus.negatives),
        " ".join(models) or None,
        *map(repr, tracks),
        *scan_sums,
        *weights,
    )


def _open_teacher(config: AudioConfig, out: Path) -> Teacher | None:
    if any(Path(name).expanduser().resolve() == out.resolve() for name in config.teachers):
        raise UserError(f"Training into {out} would replace its own teacher. Choose another --out.")
    models = [open_model(name, config.device) for name in config.teachers]
    return Teacher(models, config.teacher_power) if models else None


def _with_sources(
    run: Run,
    corpus: Corpus,
    folds: np.ndarray,
    soundscapes: SoundscapeCorpus,
    teacher: Teacher | None,
    stage: EarlierStage | None,
) -> Run:
    """Note the models that the run learns from, and warn of species that they lack and of leaks into validation."""
    keys = {fold: [corpus.recordings[row].key for row in np.flatnonzero(folds == fold)] for fold in run.folds}
    files = {fold: [track.file for track in soundscapes.held_out(fold)] for fold in run.folds}
    notes = []
    if stage:
        notes += stage.notes(
            run.species, {fold: keys[fold] + [identity(file.path) for file in files[fold]] for fold in keys}
        )
    if teacher:
        notes += [f"Taught by {model.name} ({model.fingerprint})" for model in teacher.models]
        validated = [name for fold in keys for name in (*keys[fold], *(file.name for file in files[fold]))]
        leaks = (teacher_leak_note(model, validated) for model in teacher.models)
        for note in filter(None, dict.fromkeys([missing_species_note(teacher, run.species), *leaks])):
            log.warning(note)
            notes.append(note)
    return replace(run, notes=tuple(notes))


def _confidence_curves(config: AudioConfig, out: Path, paths: Paths, keys: set[str]) -> dict[str, np.ndarray]:
    """Read the curves of the run that `confidence_from` names. Return none if it names no run."""
    if config.confidence_from is None or config.crops_by_backbone:
        return {}
    advice = " and run `fieldmark confidence --model RUN`"
    source = find_run(config.confidence_from, out, paths, "confidence_from", advice)
    curves = run_folder.read_curves(source)
    if not keys & curves.keys():
        raise UserError(
            f"The confidence curves in {source} are of other recordings. Run `fieldmark confidence` on this data."
        )
    return curves


def trained_on(corpus: Corpus, soundscapes: SoundscapeCorpus) -> tuple[str, ...]:
    """Describe the training data in a few phrases, for the run's manifest."""
    counts = (f"{len(corpus.recordings):,} recordings", f"{len(corpus.noise):,} noise clips")
    return (*(counts if corpus.recordings else ()), *([soundscapes.summary()] if soundscapes.tracks else ()))


def log_start(run: Run, corpus: Corpus, soundscapes: SoundscapeCorpus, hardware: Hardware) -> None:
    config = run.config
    log.info(f"Run {run.name}, changed from the defaults: {differences(config)}")
    processes = f", {distributed.world_size()} processes" if distributed.world_size() > 1 else ""
    log.info(f"Using {hardware}, torch {torch.__version__}{processes}")
    counts = [f"{len(run.species)} species"]
    if corpus.recordings:
        extra = sum(recording.extra for recording in corpus.recordings)
        counts += [f"{len(corpus.recordings) - extra:,} recordings, {extra:,} extra, {len(corpus.noise):,} noise clips"]
    if soundscapes.tracks:
        counts.append(soundscapes.summary())
    log.info(", ".join([*counts, plural(len(corpus.problems) + len(soundscapes.problems), "file") + " with problems"]))
    if pseudo := sum(recording.model_labelled for recording in corpus.recordings):
        log.info(f"{pseudo:,} of the extra recordings are model-labelled clips")
    if config.reviewed:
        log.info(
            f"The right clips of {config.reviewed} count as extra recordings; {len(corpus.negatives):,} are negatives"
        )
    if config.recipe == "crops" and corpus.negatives:
        log.warning(
            f"{plural(len(corpus.negatives), 'negative')} not used: those need a config with scenes, such as laptop"
        )
    stand_in = config.scenes and corpus.recordings and not soundscapes.tracks
    if not corpus.noise and (stand_in or (config.recipe == "crops" and config.augment.background_p)):
        effect = "the quiet parts of the recordings stand in for them" if stand_in else "no background noise is added"
        log.warning(
            f"there are no noise clips, so {effect}. Expect more false alarms. To avoid them, put a few minutes of "
            "bird-free audio from your recorders in a folder called background."
        )
    if (
        config.front_end.window_s >= 2 * ROW_S
        and config.head == "linear"
        and config.pooling == "mean"
        and not config.neck
    ):
        log.warning("every 5 s row of a window will get the same score. To score rows apart, --set head=attention.")
    if config.loss not in LOSS_NAMES and (config.anchor_weight or (config.teacher and not config.is_birdnet)):
        log.info(f"Your loss gets a term added, unless {'anchor' if config.is_birdnet else 'embedding'}_weight is 0")
    if not (config.pretrained or config.init_from):
        log.info("Starting from random weights, as pretrained is false")


def log_new_species(run: Run, known: Sequence[Species]) -> None:
    new = lacking(run.species, known)
    rest = f", and these start from nothing: {some(new, 30)}" if new else ""
    log.info(f"BirdNET knows {len(run.species) - len(new):,} of the {len(run.species):,} species to teach{rest}")
