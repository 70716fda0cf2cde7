"""The `train` job for audio: check everything, train a network per fold, and write the run folder."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch

from .common import distributed
from .common.hardware import Hardware, choose_hardware
from .common.logging import log
from .common.recordings import Collection, Recording
from .common.settings import differences, override, warn_of_unused_fields
from .common.species import Species, lacking, match
from .common.storage import digest
from .corpus.features import missing_species_note
from .corpus.folds import NEVER_VALIDATED, SOURCE_COLUMN, assign_folds, teacher_leak_note
from .corpus.recordings import Corpus, prepare_corpus
from .corpus.soundscape_files import find_soundscapes, identity, teaching_scans
from .corpus.soundscapes import SoundscapeCorpus, prepare_soundscapes
from .corpus.validation import Validation, per_species_metrics
from .data import Batches, Seed
from .errors import UserError, plural, some
from .formats import synthetic
from .formats.annotations import AnnotatedFile
from .formats.clip_folders import with_pseudo_labels, with_reviewed
from .formats.tables import write_table
from .formats.training_data import listed_species, read_collection
from .model_zoo import build_network, describe_start, read_weights, starting_weights
from .models import run_folder
from .models.base import Predictor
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
from .schema import AudioConfig, Paths
from .train import BatchLoss, FoldTrainer
from .training.finetuning import BirdNetRecipe, open_birdnet
from .training.recipes import recipe_of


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
        import fieldmark

        if __name__ == "__main__":  # the loader's workers import this script
            config = fieldmark.load_config("laptop")
            run = fieldmark.train_audio(config, fieldmark.load_paths("my_birds"), "output/mine")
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
    if config.recipe != "soundscapes":
        collection = read_collection(paths, extra=config.extra, needs_noise=config.needs_noise)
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
    """Train an audio run on `collection` and write it to `out`, starting from `continuing`'s weights if given."""
    collection = _as_configured(collection, config)
    files = find_soundscapes(config, paths.data, collection.species)
    without_recordings = _only_in_soundscapes(files, collection, paths.data)
    if without_recordings:
        species = sorted([*collection.species, *without_recordings], key=lambda species: species.code)
        collection = replace(collection, species=tuple(species))
    teacher_model = _open_teacher(config, out)
    curves = _confidence_curves(config, out, paths, {recording.key for recording in collection.recordings})
    # These calls check the config, so that an error comes before the slow decoding.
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
        if config.recipe != "soundscapes":
            corpus = prepare_corpus(
                collection, config.front_end.rate_hz, paths.cache, curves, warn_of_absent=not without_recordings
            )
        scans = teaching_scans(config, paths.data)
        known = birdnet.species if birdnet else ()
        soundscapes = prepare_soundscapes(config, files, corpus.species, teacher_model, paths.cache, scans, known)
    if config.needs_noise and not corpus.noise:
        raise UserError("No noise clip could be read. Fix the files, or --set augment.background_p=0.")
    folds = _recording_folds(corpus.recordings, config)

    validates = (np.concatenate([folds, soundscapes.folds]) != NEVER_VALIDATED).any()
    run = Run(out, name, config, soundscapes.species, config.trained_folds if validates else (None,), absolute(paths))
    run = replace(run, birdnet=birdnet.source if birdnet else "")
    run = replace(run, trained_on=trained_on(corpus, soundscapes), pretrained_weights=describe_start(config))
    data_id = _data_id(corpus, soundscapes, teacher_model)
    with replacing_run(out, overwrite=overwrite) as folder, training(folder, config, data_id, overwrite=overwrite):
        run = replace(run, folder=folder)
        if distributed.is_rank_zero():
            log_start(run, corpus, soundscapes, hardware)
            if birdnet:
                log_new_species(run, birdnet.species)
            warn_of_unused_fields(config)
            write_data_tables(run, corpus, folds, soundscapes)
        if teacher_model:
            validated = [
                recording.key for recording, fold in zip(corpus.recordings, folds, strict=True) if fold in run.folds
            ]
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


def _finish(run: Run, trainer: FoldTrainer, held_out: Sequence[Validation], finetuning: BirdNetRecipe | None) -> Run:
    """Write the training histories, the validation results (`held_out` has one per fold) and the manifest."""
    write_histories(run.folder, trainer.histories)
    run = summarise(run, trainer.corpus, trainer.soundscapes, Validation.joined(held_out))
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


def _recording_folds(recordings: Sequence[Recording], config: AudioConfig) -> np.ndarray:
    if config.folds is None or not recordings:
        return np.full(len(recordings), NEVER_VALIDATED)
    return assign_folds(recordings, config.n_folds, config.seed, by_recordist=config.group_by_recordist)


def _data_id(corpus: Corpus, soundscapes: SoundscapeCorpus, teacher_model: Predictor | None) -> str:
    """Return a digest of the training data and the teacher, so that a run is never resumed on other data."""
    sounds = [
        (recording.key, item.sound.samples) for recording, item in zip(corpus.recordings, corpus.items, strict=True)
    ]
    tracks = [
        (track.file.name, track.sound.samples, track.file.annotations, track.file.spans) for track in soundscapes.tracks
    ]
    teacher_id = teacher_model and teacher_model.fingerprint
    scan_sums = [round(float(track.scan.values.sum()), 2) for track in soundscapes.tracks if track.scan]
    return digest(sounds, len(corpus.noise), len(corpus.negatives), teacher_id, *map(repr, tracks), *scan_sums)


def _open_teacher(config: AudioConfig, out: Path) -> Predictor | None:
    if config.teacher is None:
        return None
    if Path(config.teacher).expanduser().resolve() == out.resolve():
        raise UserError(f"Training into {out} would replace its own teacher. Choose another --out.")
    return open_model(config.teacher, config.device)


def _credit_teacher(run: Run, teacher_model: Predictor, validated: Sequence[str]) -> Run:
    """Add the teacher to the run's notes, and warn of species that it lacks and of leakage into validation."""
    notes = [f"Taught by {teacher_model.name} ({teacher_model.fingerprint})"]
    for note in (missing_species_note(teacher_model, run.species), teacher_leak_note(teacher_model, validated)):
        if note:
            log.warning(note)
            notes.append(note)
    return replace(run, notes=tuple(notes))


def _confidence_curves(config: AudioConfig, out: Path, paths: Paths, keys: set[str]) -> dict[str, np.ndarray]:
    """Read the curves of the run that `confidence_from` names. Return none if it names no run."""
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
    if config.scenes and corpus.recordings and not corpus.noise and not soundscapes.tracks:
        log.warning(
            "there are no noise clips, so the quiet parts of the recordings stand in for them. Expect more false "
            "alarms on sounds that the recordings lack. To avoid them, put a few minutes of bird-free audio from your "
            "recorders in a folder called background."
        )
    if config.recipe == "crops" and config.augment.background_p and not corpus.noise:
        log.warning(
            "there are no noise clips, so no background noise is added. Expect more false alarms. To avoid them, put a "
            "few minutes of bird-free audio from your recorders in a folder called background."
        )
    if not config.pretrained:
        log.info("Starting from random weights, as pretrained is false")


def log_new_species(run: Run, known: Sequence[Species]) -> None:
    new = lacking(run.species, known)
    rest = f", and these start from nothing: {some(new, 30)}" if new else ""
    log.info(f"BirdNET knows {len(run.species) - len(new):,} of the {len(run.species):,} species to teach{rest}")


def write_data_tables(run: Run, corpus: Corpus, folds: np.ndarray, soundscapes: SoundscapeCorpus) -> None:
    """Write the run's table of files with problems, and its table of each recording's fold."""
    problems = [*corpus.problems, *soundscapes.problems]
    write_table(run.folder / run_folder.SKIPPED, ["file", "status", "message"], problems)
    rows: list[list[object]] = [
        [recording.key, recording.code, int(recording.extra)] for recording in corpus.recordings
    ]
    rows += [[track.file.name, "", int(not track.file.is_labelled)] for track in soundscapes.tracks]
    for row, fold in zip(rows, [*folds.tolist(), *soundscapes.folds.tolist()], strict=True):
        row.append("" if fold == NEVER_VALIDATED else fold)
    columns = ["recording", "species_code", "extra", "fold"]
    sources = [*(audio.cut_from for audio in corpus.recordings), *(track.file.path for track in soundscapes.tracks)]
    if any(sources):
        columns.append(SOURCE_COLUMN)
        for row, source in zip(rows, sources, strict=True):
            row.append(identity(source) if source else "")
    write_table(run.folder / run_folder.FOLDS, columns, rows)


def summarise(run: Run, corpus: Corpus, soundscapes: SoundscapeCorpus, out_of_fold: Validation) -> Run:
    """Write the out-of-fold scores and the per-species table, and return the run with its metrics."""
    counts = Counter(label for item in corpus.items for label in (item.label, *item.also))
    for track in soundscapes.tracks:
        counts.update(track.labels.present_columns.tolist())
    columns: dict[str, Sequence[object]] = {
        "species_code": [species.code for species in run.species],
        "scientific_name": [species.scientific_name for species in run.species],
        "common_name": [species.common_name for species in run.species],
        "recordings": [counts[column] for column in range(len(run.species))],
    }
    if held_out := out_of_fold.recordings or out_of_fold.soundscapes:
        run_folder.write_scores(run.folder / run_folder.OUT_OF_FOLD, held_out.scores)
        columns |= per_species_metrics(held_out)
        results = out_of_fold.metrics()
        log.info("Out of fold: " + "  ".join(f"{name} {value:.4f}" for name, value in results.items()))
        run = replace(run, metrics=results)
    write_table(run.folder / run_folder.PER_SPECIES, list(columns), zip(*columns.values(), strict=True))
    return run


def with_gain(run: Run, before: Sequence[Validation], after: Sequence[Validation], known: Sequence[Species]) -> Run:
    """Log and store the cmAP gain over BirdNET, measured on held-out labels of the species that BirdNET knows.

    Each fold is measured separately and the results are averaged, since different networks' scores are not comparable.
    """
    is_known = np.array([index is not None for index in match(run.species, known)])
    folds = [
        (old.soundscapes.only(is_known), new.soundscapes.only(is_known))
        for old, new in zip(before, after, strict=True)
        if old.soundscapes and new.soundscapes and (new.soundscapes.truth[:, is_known] == 1).any()
    ]
    if not folds:
        log.warning(
            "no labels of BirdNET's species were held out, so whether this model is better than BirdNET cannot be "
            "known. To find out, label or judge some recordings and train again, or compare the two with `evaluate`."
        )
        return replace(run, notes=(*run.notes, "Its gain over BirdNET was not measured"))
    measured = [[itemgetter("cmap", "file_cmap")(result.soundscape_metrics()) for result in fold] for fold in folds]
    old, new = np.mean(measured, axis=0)
    files = sum(len(fold[0].by_file().truth) for fold in folds)
    note = (
        f"On {plural(files, 'held-out recording')}, cmAP over the species that BirdNET knows went from "
        f"{old[0]:.3f} to {new[0]:.3f} by window, and from {old[1]:.3f} to {new[1]:.3f} by file"
    )
    if run.config.refit_epochs:
        note += f". That was before the last {plural(run.config.refit_epochs, 'epoch')}, on all recordings"
    log.info(note)
    if (new < old).all():
        log.warning("when it was measured, this model was less accurate than BirdNET on your labels")
    gains = dict(zip(("cmap_gain", "file_cmap_gain"), (new - old).tolist(), strict=True))
    return replace(run, notes=(*run.notes, note), metrics=(run.metrics or {}) | gains)
