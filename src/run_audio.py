"""The `train` job for audio: check everything, train a network per fold, and write the run folder."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from .common import distributed, metrics
from .common.hardware import Hardware, choose_hardware
from .common.logging import log
from .common.recordings import Collection, Recording
from .common.settings import differences, override
from .common.storage import digest
from .common.window_scores import Scores, concatenate
from .data import NEVER_VALIDATED, START, Batches, Corpus, Labelled, Loader, Seed, assign_folds, prepare_corpus
from .errors import UserError
from .formats import synthetic
from .formats.clip_folders import with_pseudo_labels, with_reviewed
from .formats.tables import write_table
from .formats.training_data import read_collection
from .model_zoo import AudioNetwork, Weights, describe_start, read_weights, starting_weights, write_weights
from .models import run_folder
from .models.predictor import Predictor
from .models.registry import open_model
from .models.run_folder import Run
from .models.run_predictor import RunPredictor
from .project import absolute, in_folder
from .schema import AudioConfig, Paths
from .train import Checkpoint, History, Schedule, check_can_train, fit, train_once, training, write_histories
from .training import teacher
from .training.recipes import CropRecipe, SceneRecipe

# --- Training the folds


def train_audio(
    config: AudioConfig, paths: Paths, out: Path | str, *, name: str | None = None, overwrite: bool = False
) -> Run[AudioConfig]:
    """Train an audio model on weakly labelled recordings: one network for each fold.

    Args:
        config: what to train, as `load_config` returns it.
        paths: where the data, the output and the cache are, as `load_paths` returns them.
        out: the run's folder. An unfinished run of the same config there is resumed.
        name: the run's name; by default the folder's.
        overwrite: whether a finished run in `out` may be replaced.

    Returns:
        The run, with its `folder`, `config` and `species`.
    """
    config = override(config)
    out = Path(out)
    check_can_train(out, config, overwrite=overwrite)
    if distributed.world_size() > 1:
        distributed.init_process_group(choose_hardware(config.device, config.precision))
    if config.generated_data:
        with distributed.rank_zero_first():
            paths = in_folder(paths, synthetic.ensure_data(paths.output / synthetic.FOLDER))
    collection = read_collection(paths, extra=config.extra, needs_noise=_needs_noise(config))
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
    if config.scenes is None and not _needs_noise(config):
        collection = replace(collection, noise=())
    if config.pseudo_labels:
        collection = with_pseudo_labels(collection, Path(config.pseudo_labels).expanduser())
    if config.reviewed:
        collection = with_reviewed(collection, Path(config.reviewed).expanduser())
    teacher_model = _open_teacher(config, out)
    curves = _confidence_curves(config, out, paths, {recording.key for recording in collection.recordings})
    if config.folds is not None:  # tried on the tables alone first, so that a refusal comes before the decoding
        assign_folds(collection.recordings, config.n_folds, config.seed, by_recordist=config.group_by_recordist)
    hardware = choose_hardware(config.device, config.precision)
    Batches(2, config.batch_size, 1, Seed(0, None), config.accumulate)
    AudioNetwork(config, 1)
    with distributed.rank_zero_first():
        start = read_weights(continuing.weights(None)) if continuing else starting_weights(config)
        corpus = prepare_corpus(collection, config.front_end.rate_hz, paths.cache, curves)
    if _needs_noise(config) and not corpus.noise:
        raise UserError("No noise clip could be read. Mend them, or --set augment.background_p=0.")
    folds = np.full(len(corpus.recordings), NEVER_VALIDATED)
    if config.folds is not None:
        folds = assign_folds(corpus.recordings, config.n_folds, config.seed, by_recordist=config.group_by_recordist)

    run = Run(out, name, config, corpus.species, config.trained_folds, absolute(paths))
    run = replace(
        run,
        trained_on=(f"{len(corpus.recordings):,} recordings", f"{len(corpus.noise):,} noise clips"),
        pretrained_weights=describe_start(config),
    )
    sounds = [(each.key, item.sound.samples) for each, item in zip(corpus.recordings, corpus.items, strict=True)]
    data_id = digest(sounds, len(corpus.noise), len(corpus.negatives), teacher_model and teacher_model.fingerprint)
    with training(out, config, data_id, overwrite=overwrite):
        if distributed.is_rank_zero():
            _describe(run, corpus, folds, hardware)
        if teacher_model:
            run = _credit_teacher(run, teacher_model)
        if licences := ". ".join(filter(None, dict.fromkeys([run.terms, *collection.licences]))):
            log.warning(f"{licences}. That licence may reach this run and what is made with it.")
            run = replace(run, terms=licences)
        with distributed.rank_zero_first():
            recipe = (
                SceneRecipe(config, config.scenes, corpus, teacher_model, paths.cache)
                if config.scenes
                else CropRecipe(config, corpus)
            )
        histories = {}
        held_out = []
        for fold in run.folds:
            history, scores = _train_fold(run, corpus, recipe, folds, fold, hardware, start)
            histories[_title(fold)] = history
            held_out += [scores] if scores else []
        if distributed.is_rank_zero():
            write_histories(out, histories)
            run = run_folder.finish(_summarise(run, corpus, held_out))
    return run


def _needs_noise(config: AudioConfig) -> bool:
    return config.scenes is None and config.augment.background_p > 0


def _title(fold: int | None) -> str:
    return "all" if fold is None else f"fold {fold}"


def _open_teacher(config: AudioConfig, out: Path) -> Predictor | None:
    if config.teacher is None:
        return None
    if Path(config.teacher).expanduser().resolve() == out.resolve():
        raise UserError(f"Training into {out} would replace its own teacher. Choose another --out.")
    return open_model(config.teacher, config.device)


def _credit_teacher(run: Run, teacher_model: Predictor) -> Run:
    notes = [f"Taught by {teacher_model.name} ({teacher_model.fingerprint})"]
    if lacks := teacher.check_species(teacher_model, run.species):
        log.warning(lacks)
        notes.append(lacks)
    return replace(run, notes=tuple(notes), terms=teacher_model.licence)


def _confidence_curves(config: AudioConfig, out: Path, paths: Paths, keys: set[str]) -> dict[str, np.ndarray]:
    if config.confidence_from is None:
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


def _describe(run: Run, corpus: Corpus, folds: np.ndarray, hardware: Hardware) -> None:
    config = run.config
    extra = sum(recording.extra for recording in corpus.recordings)
    log.info(f"Run {run.name}, changed from the defaults: {differences(config)}")
    processes = f", {distributed.world_size()} processes" if distributed.world_size() > 1 else ""
    log.info(f"Using {hardware}, torch {torch.__version__}{processes}")
    log.info(
        f"{len(corpus.species)} species, {len(corpus.recordings) - extra:,} recordings, {extra:,} extra, "
        f"{len(corpus.noise):,} noise clips, {len(corpus.problems):,} files with problems"
    )
    if pseudo := sum(recording.model_labelled for recording in corpus.recordings):
        log.info(f"{pseudo:,} of the extra recordings are model-labelled clips")
    if config.reviewed:
        log.info(
            f"The right clips of {config.reviewed} are among the extra ones; {len(corpus.negatives):,} are negatives"
        )
    if config.scenes and not corpus.noise:
        log.warning(
            "there are no noise clips, so the quiet parts of the recordings stand in for them. Expect more false "
            "alarms on sounds that those lack. A few minutes of bird-free audio from your recorders, in a folder "
            "called background, mend that."
        )
    if not config.pretrained:
        log.info("Starting from random weights, as pretrained is false")
    write_table(run.folder / run_folder.SKIPPED, ["file", "status", "message"], corpus.problems)
    write_table(
        run.folder / run_folder.FOLDS,
        ["recording", "species_code", "extra", "fold"],
        [
            (recording.key, recording.code, int(recording.extra), "" if fold == NEVER_VALIDATED else fold)
            for recording, fold in zip(corpus.recordings, folds.tolist(), strict=True)
        ],
    )


def _train_fold(
    run: Run,
    corpus: Corpus,
    recipe: CropRecipe | SceneRecipe,
    folds: np.ndarray,
    fold: int | None,
    hardware: Hardware,
    start: Weights | None,
) -> tuple[History, Scores | None]:
    config = run.config
    seed = Seed(run.config.seed, fold)
    held_out = [at for at, each in enumerate(folds) if each == fold]
    items = [item for item, each in zip(corpus.items, folds, strict=True) if each != fold]
    if len(items) < 2:
        raise UserError(f"Fold {fold} leaves one recording to train on. Add recordings, or --set folds=none.")

    torch.manual_seed(seed.rng(START).integers(2**32))
    network = AudioNetwork(config, len(corpus.species))
    if start is not None:
        network.start_from(start)
    network.on(hardware.device)
    log.info(
        f"{'All recordings' if fold is None else f'Fold {fold}'}: {len(items):,} to train on, "
        f"{len(held_out):,} to validate on, {sum(each.numel() for each in network.parameters()):,} parameters"
    )
    if config.confidence_from:
        _report_curves(items, config.confidence_from)

    examples, per_epoch, criterion = recipe.dataset_and_loss(items, seed, network.head.in_features)
    batches = Batches(per_epoch, config.batch_size, config.epochs, seed, config.accumulate)
    schedule = Schedule.of(config, batches)
    predictor = RunPredictor(run, hardware, [network])

    def held_out_scores() -> Scores:
        recordings = [corpus.recordings[at] for at in held_out]
        sounds = [corpus.items[at] for at in held_out]
        return first_windows(predictor, recordings, sounds)

    def validate() -> dict[str, float]:
        return validation_metrics(held_out_scores()) if held_out else {}

    def train(checkpoint: Checkpoint) -> History:
        loader = Loader(examples, batches, hardware, config.workers)
        return fit(network, criterion, loader, schedule, validate, hardware=hardware, seed=seed, checkpoint=checkpoint)

    history = train_once(run.folder, _title(fold), network, train)
    if not distributed.is_rank_zero():
        return history, None
    write_weights(run.weights(fold), network.eval())
    return history, held_out_scores() if held_out else None


def _report_curves(items: Sequence[Labelled], source: str) -> None:
    curved = sum(item.curve is not None for item in items)
    log.info(f"Confidence cropping for {curved:,} of the {len(items):,} recordings to train on")
    if curved < len(items):
        log.warning(
            f"{len(items) - curved:,} have no curve, and are cropped without one. A run has curves only for the folds "
            f"that it held out, so train every fold of {source} on this data and run `fieldmark confidence` again."
        )


def _summarise(run: Run, corpus: Corpus, held_out: Sequence[Scores]) -> Run:
    counts = Counter(recording.code for recording in corpus.recordings)
    columns: dict[str, Sequence[object]] = {
        "species_code": [species.code for species in run.species],
        "scientific_name": [species.scientific_name for species in run.species],
        "common_name": [species.common_name for species in run.species],
        "recordings": [counts[species.code] for species in run.species],
    }
    if held_out:
        scores = concatenate(held_out)
        run_folder.write_scores(run.folder / run_folder.OUT_OF_FOLD, scores)
        columns |= per_species_metrics(scores)
        results = validation_metrics(scores)
        log.info("Out of fold: " + "  ".join(f"{name} {value:.4f}" for name, value in results.items()))
        run = replace(run, metrics=results)
    write_table(run.folder / run_folder.PER_SPECIES, list(columns), zip(*columns.values(), strict=True))
    return run


# --- Validation, on the first window of each held-out recording


VALIDATION_THRESHOLD = 0.5
VALIDATION_BATCH_SIZE = 32


def first_windows(predictor: Predictor, recordings: Sequence[Recording], items: Sequence[Labelled]) -> Scores:
    length = round(predictor.window_s * predictor.rate_hz)
    values = [
        predictor.predict(np.stack([item.sound.read(0, length) for item in items[at : at + VALIDATION_BATCH_SIZE]]))
        for at in range(0, len(items), VALIDATION_BATCH_SIZE)
    ]
    starts_s = np.zeros(len(items))
    keys = np.array([recording.key for recording in recordings])
    probabilities = np.concatenate([prediction.probabilities for prediction in values])
    return Scores(keys, starts_s, starts_s + predictor.window_s, predictor.species, probabilities)


def truth_of(scores: Scores) -> np.ndarray:
    """A recording's key starts with its species."""
    labels = [{key.rpartition("/")[0]} for key in scores.files]
    return metrics.as_matrix(labels, [species.code for species in scores.species])


def validation_metrics(scores: Scores) -> dict[str, float]:
    truth = truth_of(scores)
    chosen = scores.values > VALIDATION_THRESHOLD
    of_truth = np.where(truth, scores.values, 1 - scores.values).clip(min=1e-7)
    return {
        "val_loss": float(-np.log(of_truth).mean()),
        "micro_f1": metrics.micro_f1(truth, chosen),
        "samples_f1": metrics.row_f1(truth, chosen),
        "top1": float(truth[np.arange(len(truth)), scores.values.argmax(axis=1)].mean()),
    }


def per_species_metrics(scores: Scores) -> dict[str, list[float]]:
    truth = truth_of(scores)
    precision, recall = metrics.precision_recall(truth, scores.values > VALIDATION_THRESHOLD)
    return {
        "validated": truth.sum(axis=0).tolist(),
        "precision": precision.tolist(),
        "recall": recall.tolist(),
        "average_precision": metrics.average_precisions(truth, scores.values).tolist(),
    }
