"""The `confidence` job: score each recording's species second by second, out of fold, to guide later cropping."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from .augment import draw_crop_start_s
from .common import plots
from .common.hardware import choose_hardware
from .common.logging import log, progress
from .common.recordings import Collection
from .corpus.recordings import Corpus, prepare_corpus, survey_collection
from .errors import UserError, did_you_mean, plural
from .formats.tables import read_table
from .formats.training_data import read_collection
from .infer import predict_all
from .media.cache import Cache, Sound
from .media.display import Player
from .media.spectrogram import Spectrogram
from .models import run_folder
from .models.base import Predictor
from .models.run_folder import Run, open_run
from .models.run_predictor import RunPredictor
from .project import in_folder, load_paths
from .schema import Device

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_PLOTTED_S = 120
MAX_PLAYED_S = 30
CROPS_PLOTTED = 20


@dataclass(frozen=True)
class Confidence:
    """A run's confidence curves. `curves[key][s]` scores the recording's species in the window from second s."""

    run: Run
    curves: dict[str, np.ndarray]
    corpus: Corpus
    rivals: dict[str, tuple[str, float]]  # the other species with the highest score in each recording, and that score

    def plot_peaks(self) -> plots.Plot:
        """Plot the distribution of the curves' maxima, for the main and the extra recordings."""
        peaks: dict[str, list[float]] = {}
        for recording in self.corpus.recordings:
            if recording.key in self.curves:
                peaks.setdefault("extra" if recording.extra else "main", []).append(self.curves[recording.key].max())
        return plots.curve_peaks(peaks)

    def likely_mislabelled(self, count: int = 10) -> "DataFrame":
        """Return the recordings in which another species outscores the labelled one by the most."""
        from pandas import DataFrame  # slow to import

        rows = [(key, float(curve.max()), *self.rivals[key]) for key, curve in self.curves.items()]
        rows.sort(key=lambda row: row[1] - row[3])
        return DataFrame(rows[:count], columns=["recording", "score", "other_species", "other_score"])

    def listen(self, key: str) -> Player:
        """Return a player of a recording's first half minute."""
        sound = self._sound(key)
        return Player(key, sound.source, 0, min(sound.samples / sound.rate_hz, MAX_PLAYED_S))

    def _sound(self, key: str) -> Sound:
        if key not in self.curves:
            raise UserError(f"There is no curve for '{key}'.{did_you_mean(key, self.curves)}")
        return self.corpus.items[[recording.key for recording in self.corpus.recordings].index(key)].sound

    def most_uneven(self, *, extra: bool) -> str | None:
        """Return the key of the main or `extra` recording whose curve affects cropping most, or None if none."""
        keys = [
            recording.key
            for recording in self.corpus.recordings
            if recording.extra == extra and recording.key in self.curves
        ]
        return max(keys, key=lambda key: np.ptp(shown := self.curves[key][:MAX_PLOTTED_S]) * len(shown), default=None)

    def plot_recording(self, key: str) -> plots.Plot:
        """Plot a recording's first two minutes: its spectrogram, its curve, and crops without and with that."""
        sound = self._sound(key)
        front_end = self.run.config.front_end
        curve = self.curves[key]
        rng = np.random.default_rng(0)
        shown = sound.read(0, max(min(sound.samples, MAX_PLOTTED_S * front_end.rate_hz), front_end.window_samples))
        spectrogram = Spectrogram(front_end)(torch.from_numpy(shown)[None])[0, 0].numpy()
        duration_s = sound.samples / front_end.rate_hz
        crops = {
            name: [draw_crop_start_s(rng, duration_s, front_end.window_s, guide) for _ in range(CROPS_PLOTTED)]
            for name, guide in (("uniform\ncrops", None), ("crops by\nconfidence", curve))
        }
        return plots.confidence_crops(key, spectrogram, front_end, curve, crops)


def compute_confidence(model: Path | str, data: Path | str | None = None, *, device: Device = "auto") -> Confidence:
    """Score each recording with the network that held it out, and store the curves in the run.

    Args:
        model: a run with folds.
        data: the folder of its recordings; by default the one that it trained on.
        device: where the networks run.

    Returns:
        `curves` by recording, with `plot_peaks()`, `plot_recording(key)`, `listen(key)` and `likely_mislabelled()`.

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
    # Skip the recordings of folds that were not trained. Recordings without a fold are divided among the networks.
    usable = ("", *map(str, run.folds))
    wanted = tuple(
        recording
        for recording in collection.recordings
        if recording.code in known and folds.get(recording.key, "") in usable
    )
    if not any(folds.get(recording.key) for recording in wanted):
        raise UserError(f"{paths.data} has none of the recordings that {run.folder} held out.")
    scored = Collection(run.species, wanted)
    corpus = prepare_corpus(scored, survey_collection(scored, run.config, Cache(paths.cache, paths.attached_caches)))
    if trained_on := sum(folds.get(recording.key) == "" for recording in corpus.recordings):
        log.warning(f"every fold trained on {trained_on:,} of the recordings, so their curves are not out of fold")

    hardware = choose_hardware(device)
    curves = {}
    rivals = {}
    scoring_folds = [
        int(folds[recording.key]) if folds.get(recording.key) else run.folds[index % len(run.folds)]
        for index, recording in enumerate(corpus.recordings)
    ]
    with progress(what="Confidence", unit="recording", total=len(scoring_folds)) as bar:
        for fold in run.folds:
            predictor = RunPredictor.load(run, hardware, [fold])
            for recording, item, scoring_fold in zip(corpus.recordings, corpus.items, scoring_folds, strict=True):
                if scoring_fold == fold:
                    scores = _score_each_second(predictor, item.sound)
                    curves[recording.key] = scores[:, item.label].copy()
                    others = np.where(np.arange(len(run.species)) == item.label, 0, scores.max(axis=0))
                    rivals[recording.key] = (run.species[others.argmax()].code, float(others.max()))
                    bar.update()
    run_folder.write_curves(run.folder, curves)
    log.info(
        f"Wrote curves for {len(curves):,} of {plural(len(collection.recordings), 'recording')} to "
        f"{run.folder / run_folder.CONFIDENCE}"
    )
    return Confidence(run, curves, corpus, rivals)


def _score_each_second(predictor: Predictor, sound: Sound) -> np.ndarray:
    """Return the scores (windows, species) of the window that starts at each second of `sound`."""
    latest = max(sound.samples - round(predictor.window_s * predictor.rate_hz), 0)
    return predict_all(predictor, sound.blocks(), range(0, latest + 1, predictor.rate_hz))[1]
