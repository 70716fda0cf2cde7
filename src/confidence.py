"""The `confidence` job: where in each recording a model that never trained on it finds its species."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from .augment import draw_crop_start_s
from .common import plots
from .common.hardware import choose_hardware
from .common.logging import log, progress
from .common.recordings import Collection
from .corpus.recordings import Corpus, prepare_corpus
from .errors import UserError, did_you_mean, plural
from .formats.tables import read_table
from .formats.training_data import read_collection
from .infer import predict_windows
from .media.cache import Sound
from .media.spectrogram import Spectrogram
from .models import run_folder
from .models.base import Predictor
from .models.run_folder import Run, open_run
from .models.run_predictor import RunPredictor
from .project import in_folder, load_paths
from .schema import Device

LONGEST_DRAWN_S = 120
CROPS_DRAWN = 20


@dataclass(frozen=True)
class Confidence:
    """`curves[key][s]` is the probability of the recording's species in the window that starts at second s."""

    run: Run
    curves: dict[str, np.ndarray]
    corpus: Corpus

    def plot_peaks(self) -> plots.Plot:
        peaks: dict[str, list[float]] = {}
        for recording in self.corpus.recordings:
            if recording.key in self.curves:
                peaks.setdefault("extra" if recording.extra else "main", []).append(self.curves[recording.key].max())
        return plots.curve_peaks(peaks)

    def most_uneven(self, *, extra: bool) -> str | None:
        """The recording whose crops the curve changes most, if there is one of that kind."""
        keys = [each.key for each in self.corpus.recordings if each.extra == extra and each.key in self.curves]
        return max(keys, key=lambda key: np.ptp(drawn := self.curves[key][:LONGEST_DRAWN_S]) * len(drawn), default=None)

    def plot_recording(self, key: str) -> plots.Plot:
        """Its first two minutes: the spectrogram, the curve, and crops drawn as training draws them."""
        if key not in self.curves:
            raise UserError(f"There is no curve for '{key}'.{did_you_mean(key, self.curves)}")
        front_end = self.run.config.front_end
        curve = self.curves[key]
        rng = np.random.default_rng(0)
        sound = self.corpus.items[[each.key for each in self.corpus.recordings].index(key)].sound
        shown = sound.read(0, max(min(sound.samples, LONGEST_DRAWN_S * front_end.rate_hz), front_end.window_samples))
        spectrogram = Spectrogram(front_end)(torch.from_numpy(shown)[None])[0, 0].numpy()
        duration_s = sound.samples / front_end.rate_hz
        starts_s = [draw_crop_start_s(rng, duration_s, front_end.window_s, curve) for _ in range(CROPS_DRAWN)]
        return plots.confidence_crops(key, spectrogram, front_end, curve, np.array(starts_s))


def compute_confidence(model: Path | str, data: Path | str | None = None, *, device: Device = "auto") -> Confidence:
    """Score each recording with the network that held it out, and store the curves in the run.

    Args:
        model: a run with folds.
        data: the folder of its recordings; by default the one that it trained on.
        device: where the networks run.

    Returns:
        `curves` by recording, with `plot_peaks()` and `plot_recording(key)`.

    Example:
        import fieldmark

        fieldmark.compute_confidence("output/demo", "output/demo_data").plot_peaks().save("peaks.png")
    """
    run = open_run(model)
    if run.paths is None or run.folds == (None,):
        why = "was imported without its folds" if run.paths is None else "trained on every recording (folds=none)"
        raise UserError(f"{run.folder} {why}, so nothing is out of fold for it. Train a run with folds.")
    paths = run.paths if data is None else in_folder(load_paths(), Path(data))
    table = read_table(run.folder / run_folder.FOLDS, "recording", "fold")
    folds = dict(zip(table.filled("recording"), table.optional("fold"), strict=True))
    collection = read_collection(paths, extra="auto", needs_noise=False)
    known = {species.code for species in run.species}
    # Left out: the folds that were not trained. Those without a fold are shared out among the networks.
    usable = ("", *map(str, run.folds))
    wanted = tuple(each for each in collection.recordings if each.code in known and folds.get(each.key, "") in usable)
    if not any(folds.get(recording.key) for recording in wanted):
        raise UserError(f"{paths.data} has none of the recordings that {run.folder} held out.")
    corpus = prepare_corpus(Collection(run.species, wanted), run.config.front_end.rate_hz, paths.cache, {})
    if trained_on := sum(folds.get(recording.key) == "" for recording in corpus.recordings):
        log.warning(f"every fold trained on {trained_on:,} of the recordings, so their curves are not out of fold")

    hardware = choose_hardware(device)
    curves = {}
    owners = [
        int(folds[each.key]) if folds.get(each.key) else run.folds[at % len(run.folds)]
        for at, each in enumerate(corpus.recordings)
    ]
    with progress(what="Confidence", unit="recording", total=len(owners)) as bar:
        for fold in run.folds:
            predictor = RunPredictor.load(run, hardware, [fold])
            for recording, item, owner in zip(corpus.recordings, corpus.items, owners, strict=True):
                if owner == fold:
                    curves[recording.key] = _curve(predictor, item.sound, item.label)
                    bar.update()
    run_folder.write_curves(run.folder, curves)
    log.info(
        f"Wrote curves for {len(curves):,} of {plural(len(collection.recordings), 'recording')} to "
        f"{run.folder / run_folder.CONFIDENCE}"
    )
    return Confidence(run, curves, corpus)


def _curve(predictor: Predictor, sound: Sound, column: int) -> np.ndarray:
    latest = max(sound.samples - round(predictor.window_s * predictor.rate_hz), 0)
    scored = predict_windows(predictor, sound.blocks(), range(0, latest + 1, predictor.rate_hz))
    return np.concatenate([batch.probabilities[:, column] for batch in scored])
