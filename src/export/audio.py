"""Export an audio run: calibrate on its training mixtures, and measure the result against it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ..birdnet_network import BirdNetClassifier
from ..common.hardware import Hardware
from ..common.logging import log, progress
from ..common.storage import write_arrays
from ..corpus.recordings import prepare_corpus
from ..corpus.soundscape_files import audio_in
from ..data import Seed
from ..errors import UserError, plural
from ..formats import synthetic
from ..formats.training_data import read_collection
from ..media.audio import Decoder, regular_starts
from ..media.audio import windows as cut_windows
from ..media.audio_file import UnreadableAudio
from ..media.spectrogram import Spectrogram
from ..models import export_folder
from ..models.export_folder import Export
from ..models.exports import ExportPredictor
from ..models.run_folder import Run, find_tuning, store_tuning
from ..models.run_predictor import RunPredictor
from ..project import in_folder, load_paths
from ..schema import AudioConfig, FrontEnd, Paths
from ..training.recipes import CropRecipe, SceneRecipe
from .birdnet import write_birdnet
from .to_onnx import quantise, write_onnx

MAX_RECORDINGS = 400
MIXTURES = 256
MIN_WINDOWS_PER_FILE = 2
CHECKED_WINDOWS = 128
BATCH_SIZE = 8
NOTABLE_SHARE = 0.1  # of detections that differ


class _Probabilities(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, spectrograms: Tensor) -> tuple[Tensor, Tensor]:
        logits, embeddings = self.network(spectrograms)
        return logits.sigmoid(), embeddings


def export_audio(run: Run[AudioConfig], folder: Path, data: Path | None, *, int8: bool) -> Export:
    front_end = run.config.front_end
    original = RunPredictor.load(run, Hardware("cpu", "fp32"), run.folds)
    spectrogram = Spectrogram(front_end)
    int8 = int8 and not run.birdnet  # BirdNET's channels differ too much in size for it
    mixtures, windows = _examples(run, data, spectrogram) if int8 or data else ([], _chirps(run))
    tuning = find_tuning([run.folder], [run.fingerprint])
    export = Export(
        folder=folder,
        kind="audio",
        name=run.name,
        species=run.species,
        networks=len(run.folds),
        int8=int8,
        exported_from=run.fingerprint,
        front_end=front_end,
        postprocess=run.config.postprocess,
        birdnet=run.birdnet,
        terms=run.terms,
    )
    if run.birdnet:
        for network, place in zip(original.modules, export.network_folders, strict=True):
            write_birdnet(cast(BirdNetClassifier, network), front_end.window_samples, place)
    else:
        _write_networks(export, original.modules, spectrogram, windows, mixtures)

    parts = np.array_split(windows, max(len(windows) // BATCH_SIZE, 1))
    expected, found = (
        np.concatenate([predictor.predict(part).probabilities for part in parts])
        for predictor in (original, ExportPredictor(export))
    )
    check = _differences(expected, found, (tuning or run.config).postprocess.threshold)
    log.info(
        f"Against the run, on {plural(len(windows), 'window')} of "
        f"{'training audio' if mixtures else 'generated chirps'}: "
        f"a window's scores differ by at most {check['mean_difference']:.4f} on average and "
        f"{check['largest_difference']:.4f} at worst; {check['changed_detections']:.1%} of detections change"
    )
    if check["changed_detections"] > NOTABLE_SHARE:
        log.warning("that is a lot. Compare the two with `evaluate`, or export with --float, which loses nothing.")
    export = export_folder.finish(replace(export, check=check))
    if tuning:
        store_tuning(folder, replace(tuning, weights={export.fingerprint: 1.0}))
    return export


def _write_networks(
    export: Export,
    networks: Sequence[nn.Module],
    spectrogram: Spectrogram,
    windows: np.ndarray,
    mixtures: Sequence[np.ndarray],
) -> None:
    filters = spectrogram.filters.numpy()
    write_arrays(export.folder / export_folder.FILTERS, export_folder.FILTERS_FORMAT, filters=filters)
    example = spectrogram(torch.from_numpy(windows[:2])).numpy()
    pairs = list(zip(networks, export.network_files, strict=True))
    for network, file in progress(pairs, what="Exporting", unit="network"):
        write_onnx(_Probabilities(network), example, ("probabilities", "embeddings"), file, any_batch=True)
        if export.int8:
            quantise(file, mixtures)


def _differences(expected: np.ndarray, found: np.ndarray, threshold: float) -> dict[str, float]:
    largest = np.abs(expected - found).max(axis=1)
    before = expected >= threshold
    after = found >= threshold
    return {
        "mean_difference": float(largest.mean()),
        "largest_difference": float(largest.max()),
        "changed_detections": float((before != after).sum() / max((before | after).sum(), 1)),
    }


def _examples(
    run: Run[AudioConfig], data: Path | None, spectrogram: Spectrogram
) -> tuple[list[np.ndarray], np.ndarray]:
    """Batches of spectrograms as training composed them, and plain windows of the recordings."""
    config = run.config
    seed = Seed(run.config.seed, None)
    paths = _training_paths(run, data)
    rng = np.random.default_rng(0)
    if config.recipe == "soundscapes":
        windows = _soundscape_windows(config.front_end, paths.data, rng)
        parts = np.array_split(windows, max(len(windows) // BATCH_SIZE, 1))
        return [spectrogram(torch.from_numpy(part)).contiguous().numpy() for part in parts], windows[:CHECKED_WINDOWS]
    collection = read_collection(paths, extra=False, needs_noise=False)
    present = [each for each in collection.recordings if each.path]
    recordings = tuple(present[at] for at in rng.permutation(len(present))[:MAX_RECORDINGS])
    collection = replace(collection, recordings=recordings or collection.recordings, noise=collection.noise[:100])
    corpus = prepare_corpus(collection, config.front_end.rate_hz, paths.cache, {}, warn_of_absent=False)
    recipe = SceneRecipe(config, config.scenes, corpus, None, paths.cache, {}) if config.scenes else None
    examples, count, _ = (recipe or CropRecipe(config, corpus)).dataset_and_loss(corpus.items, seed, 1)
    mixtures = []
    for first in range(0, MIXTURES, BATCH_SIZE):
        batch = [examples[divmod(at, count)] for at in range(first, first + BATCH_SIZE)]
        stacked = torch.from_numpy(np.stack([each["power" if recipe else "waveform"] for each in batch]))
        mixtures.append((spectrogram.scaled if recipe else spectrogram)(stacked).contiguous().numpy())
    length = config.front_end.window_samples
    sounds = [item.sound for item in corpus.items[:CHECKED_WINDOWS]]
    return mixtures, np.stack([each.read(int(rng.integers(max(each.samples - length, 1))), length) for each in sounds])


def _soundscape_windows(front_end: FrontEnd, data: Path, rng: np.random.Generator) -> np.ndarray:
    """The first few of many files, so that an archive of long recordings is not decoded whole."""
    files = audio_in(data, quietly=True)
    per_file = max(MIXTURES // max(len(files), 1), MIN_WINDOWS_PER_FILE)
    found: list[np.ndarray] = []
    for at in rng.permutation(len(files))[:MIXTURES]:
        starts = islice(regular_starts(front_end.window_s, front_end.rate_hz), per_file)
        with suppress(UnreadableAudio):  # training has named such files
            decoder = Decoder(files[at], front_end.rate_hz)
            found += [window for _, window in cut_windows(decoder, starts, front_end.window_samples, front_end.rate_hz)]
    if len(found) < 2:
        raise UserError(f"{data} has too little audio to calibrate int8 on. Give --data DIR, or add --float.")
    return np.stack([found[at] for at in rng.permutation(len(found))[:MIXTURES]])


def _training_paths(run: Run[AudioConfig], data: Path | None) -> Paths:
    if data:
        return load_paths(data)
    if run.config.generated_data:
        paths = load_paths()
        return in_folder(paths, synthetic.ensure_data(paths.output / synthetic.FOLDER))
    if run.paths is None or not run.paths.data.is_dir():
        where = f", which is no longer in {run.paths.data}" if run.paths else ""
        raise UserError(f"int8 is calibrated on the run's training data{where}. Give --data DIR, or add --float.")
    return run.paths


def _chirps(run: Run) -> np.ndarray:
    """Enough to check a float export, where the training data may be gone."""
    rng = np.random.default_rng(0)
    time = np.linspace(0, 1, run.config.front_end.window_samples)
    sweeps = np.sin(time * len(time) * rng.uniform(0.3, 2, (BATCH_SIZE, 1)) + 300 * np.sin(60 * time))
    return (sweeps * (np.sin(40 * time) > 0.5) + rng.normal(0, 0.1, sweeps.shape)).astype(np.float32)
