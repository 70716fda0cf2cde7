"""Export an audio run: calibrate int8 on its training examples, and compare the export's scores with the run's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..birdnet_network import BirdNetClassifier
from ..common.hardware import Hardware
from ..common.logging import log, progress
from ..common.metrics import rank_correlation
from ..common.storage import write_arrays
from ..corpus.recordings import prepare_corpus, survey_collection
from ..corpus.soundscape_files import audio_in
from ..data import Seed
from ..errors import UserError, plural
from ..formats import synthetic
from ..formats.training_data import read_collection
from ..media.audio import Decoder, regular_starts
from ..media.audio import windows as cut_windows
from ..media.audio_file import UnreadableAudio
from ..media.cache import Cache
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
MIN_RANK_CORRELATION = 0.9
MAX_CHANGED_SHARE = 0.1  # warn if the export changes more of the detections than this


class _Probabilities(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, spectrograms: Tensor) -> tuple[Tensor, ...]:
        logits, embeddings, *rows = (self.network.with_rows if self.network.rows else self.network)(spectrograms)
        return logits.sigmoid(), embeddings, *(part.sigmoid() for part in rows)


def export_audio(run: Run[AudioConfig], folder: Path, data: Path | None, *, int8: bool) -> Export:
    """Write an audio run to `folder` as ONNX, check its scores against the run's, and copy the run's tuning."""
    front_end = run.config.front_end
    original = RunPredictor.load(run, Hardware("cpu", "fp32"), run.folds)
    spectrogram = Spectrogram(front_end)
    int8 = int8 and not run.birdnet  # the ranges of BirdNET's channels differ too much for int8
    mixtures, windows = _calibration_data(run, data, spectrogram) if int8 or data else ([], _chirps(run))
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
        rows=original.rows,
        terms=run.terms,
    )
    if run.birdnet:
        for network, network_folder in zip(original.modules, export.network_folders, strict=True):
            write_birdnet(cast(BirdNetClassifier, network), front_end.window_samples, network_folder)
    else:
        _write_networks(export, original.modules, spectrogram, windows, mixtures)

    parts = np.array_split(windows, max(len(windows) // BATCH_SIZE, 1))
    expected, actual = (
        np.concatenate([predictor.predict(part).probabilities for part in parts])
        for predictor in (original, ExportPredictor(export))
    )
    check = _differences(expected, actual, (tuning or run.config).postprocess.threshold)
    log.info(
        f"Against the run, on {plural(len(windows), 'window')} of "
        f"{'training audio' if mixtures else 'generated chirps'}: "
        f"a window's largest score difference is {check['mean_difference']:.4f} on average and "
        f"{check['largest_difference']:.4f} at worst; {check['changed_detections']:.1%} of detections change; "
        f"a species' ranking of the windows correlates by {check['rank_correlation']:.3f}"
    )
    if int8 and check["rank_correlation"] < MIN_RANK_CORRELATION:
        log.warning("int8 would change how this model ranks windows, and so its AUC. The export keeps float32 instead.")
        return export_audio(run, folder, data, int8=False)
    if check["changed_detections"] > MAX_CHANGED_SHARE:
        log.warning("many detections change. Compare both with `evaluate`, or export with --float, which is lossless.")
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
    """Write the mel filters and each fold's ONNX network. For int8, calibrate the networks on `mixtures`."""
    filters = spectrogram.filters.numpy()
    write_arrays(export.folder / export_folder.FILTERS, export_folder.FILTERS_FORMAT, filters=filters)
    example = spectrogram(torch.from_numpy(windows[:2])).numpy()
    outputs = ("probabilities", "embeddings", *["rows"] * bool(export.rows))
    pairs = list(zip(networks, export.network_files, strict=True))
    for network, file in progress(pairs, what="Exporting", unit="network"):
        write_onnx(_Probabilities(network), example, outputs, file, any_batch=True)
        if export.int8:
            quantise(file, mixtures)


def _differences(expected: np.ndarray, actual: np.ndarray, threshold: float) -> dict[str, float]:
    """Return the mean and maximum of each window's largest score difference, and what changes with them."""
    largest = np.abs(expected - actual).max(axis=1)
    before = expected >= threshold
    after = actual >= threshold
    return {
        "mean_difference": float(largest.mean()),
        "largest_difference": float(largest.max()),
        "changed_detections": float((before != after).sum() / max((before | after).sum(), 1)),
        "rank_correlation": rank_correlation(expected, actual),
    }


def _calibration_data(
    run: Run[AudioConfig], data: Path | None, spectrogram: Spectrogram
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return batches of training spectrograms to calibrate on, and unaugmented windows to check the export on."""
    config = replace(run.config, loss="bce", transform=None, waveform_transform=None)  # these need configs.py
    seed = Seed(run.config.seed, None)
    paths = _training_paths(run, data)
    rng = np.random.default_rng(0)
    if config.recipe == "soundscapes":
        windows = _soundscape_windows(config.front_end, paths.data, rng)
        parts = np.array_split(windows, max(len(windows) // BATCH_SIZE, 1))
        return [spectrogram(torch.from_numpy(part)).contiguous().numpy() for part in parts], windows[:CHECKED_WINDOWS]
    collection = read_collection(paths, extra=False, needs_noise=False)
    present = [recording for recording in collection.recordings if recording.path]
    recordings = tuple(present[index] for index in rng.permutation(len(present))[:MAX_RECORDINGS])
    collection = replace(collection, recordings=recordings or collection.recordings, noise=collection.noise[:100])
    cache = Cache(paths.cache, paths.attached_caches)
    corpus = prepare_corpus(collection, survey_collection(collection, config, cache), warn_of_absent=False)
    recipe = SceneRecipe(config, config.scenes, corpus, None, cache) if config.scenes else None
    examples, count, _ = (recipe or CropRecipe(config, corpus)).dataset_and_loss(corpus.items, seed, 1)
    mixtures = []
    for first in range(0, MIXTURES, BATCH_SIZE):
        batch = [examples[divmod(index, count)] for index in range(first, first + BATCH_SIZE)]
        stacked = torch.from_numpy(np.stack([example["power" if recipe else "waveform"] for example in batch]))
        mixtures.append((spectrogram.scaled if recipe else spectrogram)(stacked).contiguous().numpy())
    length = config.front_end.window_samples
    sounds = [item.sound for item in corpus.items[:CHECKED_WINDOWS]]
    return mixtures, np.stack(
        [sound.read(int(rng.integers(max(sound.samples - length, 1))), length) for sound in sounds]
    )


def _soundscape_windows(front_end: FrontEnd, data: Path, rng: np.random.Generator) -> np.ndarray:
    """Return the first few windows of many files, which avoids decoding an archive of long recordings in full."""
    files = audio_in(data, quietly=True)
    per_file = max(MIXTURES // max(len(files), 1), MIN_WINDOWS_PER_FILE)
    windows: list[np.ndarray] = []
    for index in rng.permutation(len(files))[:MIXTURES]:
        starts = islice(regular_starts(front_end.window_s, front_end.rate_hz), per_file)
        with suppress(UnreadableAudio):  # training has already reported these files
            decoder = Decoder(files[index], front_end.rate_hz)
            windows += [
                window for _, window in cut_windows(decoder, starts, front_end.window_samples, front_end.rate_hz)
            ]
    if len(windows) < 2:
        raise UserError(f"{data} has too little audio to calibrate int8 on. Give --data DIR, or add --float.")
    return np.stack([windows[index] for index in rng.permutation(len(windows))[:MIXTURES]])


def _training_paths(run: Run[AudioConfig], data: Path | None) -> Paths:
    """Return the paths of the data to calibrate on: `data` if given, or else the run's training data."""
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
    """Generate windows of noisy chirps, so that a float export can be checked without the training data."""
    rng = np.random.default_rng(0)
    time = np.linspace(0, 1, run.config.front_end.window_samples)
    sweeps = np.sin(time * len(time) * rng.uniform(0.3, 2, (BATCH_SIZE, 1)) + 300 * np.sin(60 * time))
    return (sweeps * (np.sin(40 * time) > 0.5) + rng.normal(0, 0.1, sweeps.shape)).astype(np.float32)
