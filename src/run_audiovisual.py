"""The `train` job for photos and videos: the image model, the audio model, their fusion, then fine-tuning."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import groupby
from math import ceil
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch

from .common import distributed
from .common.hardware import Hardware, choose_hardware
from .common.logging import log, progress
from .common.recordings import Collection, Recording
from .common.settings import differences, override
from .common.species import Species
from .common.storage import digest
from .data import START, Batches, Loader, Seed
from .errors import UserError, plural, some
from .formats import media_sets
from .formats.media_sets import Asset, Ssw60
from .formats.tables import write_table
from .identify.datasets import CrossEntropyLoss, FeatureDataset, FeatureExtractor, ImageDataset, head_logits
from .identify.fusion import Fusion, fit_fusion, write_fusions
from .identify.identifier import predict_audio
from .media.audio_file import UnreadableAudio
from .media.images import PHOTO_SUFFIXES, UnreadableImage
from .media.video import tracks
from .model_zoo import AudioNetwork, describe_start, starting_weights, write_weights
from .models import run_folder
from .models.run_folder import Run
from .models.run_predictor import RunPredictor
from .models.run_writing import (
    Checkpoint,
    History,
    check_can_train,
    replacing_run,
    train_once,
    training,
    write_histories,
)
from .models.vision.image_model import fit_known_photos, write_known_photos
from .models.vision.image_predictor import ImageNetwork, backbone_of
from .project import absolute
from .run_audio import train_collection
from .schema import AudioConfig, AudiovisualConfig, Config, Paths
from .train import Schedule, fit

HELD_OUT_EVERY = 5
MAX_FITTING_FILES = 1000
MAX_KNOWN_PHOTOS = 20_000
MIN_KNOWN_PER_SPECIES = 5
WARMUP = 0.05


@dataclass(frozen=True)
class TrainingMedia:
    """The files that a run trains and validates on. It never includes the test split."""

    species: tuple[Species, ...]
    photos: list[Asset]
    validation: list[Asset]
    recordings: list[Asset]
    videos: list[Asset]


def train_audiovisual(
    config: AudiovisualConfig, paths: Paths, out: Path | str, *, name: str | None = None, overwrite: bool = False
) -> Run[AudiovisualConfig]:
    """Train an image model and, if the config has one, an audio model and their fusion.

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
            config = fieldmark.load_config("photos_laptop")
            run = fieldmark.train_audiovisual(config, fieldmark.load_paths("ssw60"), "output/photos")
    """
    config = override(config)
    out = Path(out)
    check_can_train(out, config, overwrite=overwrite)
    media = _read_media(config, paths.data)
    hardware = choose_hardware(config.device, config.precision)
    distributed.init_process_group(hardware)
    torch.manual_seed(Seed(config.seed, None).rng(START).integers(2**32))
    network = ImageNetwork(config.sight, len(media.species))
    with distributed.rank_zero_first():
        if start := backbone_of(config.sight).starting_weights(config.sight.pretrained, config.sight.weights):
            network.backbone.load_state_dict(start)
        if config.sound:  # check the audio backbone before the hours of image training
            AudioNetwork(config.sound, 1)
            starting_weights(config.sound, "sound.")
    run = Run(out, name or out.absolute().name, config, media.species, (None,), absolute(paths))
    names = [(asset.name, asset.label) for asset in (*media.photos, *media.recordings, *media.videos)]
    with (
        replacing_run(out, overwrite=overwrite) as folder,
        training(folder, config, digest(names), overwrite=overwrite),
    ):
        run = replace(run, folder=folder)
        log.info(f"Run {run.name}, changed from the defaults: {differences(config)}")
        log.info(f"Using {hardware}, torch {torch.__version__}")
        run = _Stages(run, media, network.to(hardware.device), hardware, paths).train()
    return replace(run, folder=out)


def _read_media(config: AudiovisualConfig, data: Path) -> TrainingMedia:
    """List the training files in `data`, which has a folder per species or SSW60's layout."""
    if not (config.sound or config.train_on_frames or media_sets.is_ssw60(data)):
        species, photos = media_sets.read_species_folders(data, "train", PHOTO_SUFFIXES)
        return TrainingMedia(species, photos, [], [], [])
    ssw60 = Ssw60(data)
    sets = media_sets.PHOTO_SETS[config.photos]
    others = [media_sets.RECORDINGS] if config.sound else []
    if config.sound or config.train_on_frames:
        others.append(media_sets.VIDEOS)
    ssw60.require([*sets, *others])
    photos, validation = (
        [asset for part in sets for asset in ssw60.assets(part, split)] for split in ("train", "validation")
    )
    recordings, videos = (
        ssw60.assets(part, "train") if part in others else [] for part in (media_sets.RECORDINGS, media_sets.VIDEOS)
    )
    return TrainingMedia(ssw60.species, photos, validation, recordings, videos)


class _Stages:
    """The training stages of one audiovisual run, and the state that they share."""

    def __init__(
        self, run: Run[AudiovisualConfig], media: TrainingMedia, network: ImageNetwork, hardware: Hardware, paths: Paths
    ) -> None:
        self.run = run
        self.config = run.config
        self.media = media
        self.paths = paths
        self.network = network
        self.hardware = hardware
        self.extractor = FeatureExtractor(network, self.config.frames, paths.cache)
        self.histories: dict[str, History] = {}

    def train(self) -> Run[AudiovisualConfig]:
        """Run every stage that the config asks for, and write the finished run."""
        config = self.config
        media = self.media
        folder = self.run.folder
        log.info(
            f"{len(media.species)} species: {plural(len(media.photos), 'photo')}, "
            f"{plural(len(media.recordings), 'recording')} and {plural(len(media.videos), 'video')} to train on"
        )
        unseen, fitted_on = (
            (media.videos, "training videos") if media.videos else (media.validation, "validation photos")
        )
        if not unseen and config.sight.frozen and (unseen := _hold_out_photos(media.photos)):
            # A head trains in seconds, so fit the fusion with a trial head, then train the real one on all photos.
            self._train_image_model(
                "trial", sorted(set(media.photos) - set(unseen), key=lambda photo: photo.name), unseen
            )
            self._fit_fusion(unseen, None, "held-out photos")
        self._train_image_model("photos", media.photos, media.validation)
        sound = self._train_audio_model(None) if config.sound else None
        self._fit_fusion(unseen, sound, fitted_on)
        if config.train_on_frames:
            self._train_image_model("photos and frames", media.photos + media.videos, media.validation)
        if sound and config.finetune_epochs:
            sound = self._train_audio_model(sound)
        if not distributed.is_rank_zero():
            return self.run
        write_weights(self.run.weights(None), self.network)
        if config.sight.unknown_share is not None:
            self._store_known_photos(config.sight.unknown_share)
        write_histories(folder, self.histories)
        problems = [(name, "skipped", cause) for name, cause in self.extractor.problems.items()]
        write_table(folder / run_folder.SKIPPED, ("file", "status", "message"), problems)
        trials = [history[-1] for history in self.histories.values() if "top1" in history[-1]]
        run = replace(
            self.run,
            trained_on=self._trained_on(),
            pretrained_weights=describe_start(config.sight) + (sound.pretrained_weights if sound else ()),
            terms=sound.terms if sound else "",
            metrics={"top1": trials[-1]["top1"]} if trials else None,
        )
        return run_folder.finish(run)

    def _train_image_model(self, stage: str, assets: Sequence[Asset], held_out: Sequence[Asset]) -> None:
        config = self.config
        sight = self.config.sight
        network = self.network
        seed = Seed(config.seed, None)
        model = network.head if sight.frozen else network
        log.info(f"Stage: image model, on {stage}")

        def validate() -> dict[str, float]:
            features = self.extractor.extract(held_out)
            correct = [
                rows.argmax() == asset.label
                for asset, rows in zip(features, head_logits(network, features), strict=True)
            ]
            return {"top1": float(np.mean(correct))} if correct else {}

        def train(checkpoint: Checkpoint) -> History:
            with distributed.rank_zero_first():
                usable = self.extractor.extract(assets) if sight.frozen else self.extractor.readable(assets)
            if len(labels := {asset.label for asset in usable}) < 2:
                raise UserError("Images of at least two species must be readable.")
            if absent := [species for label, species in enumerate(self.media.species) if label not in labels]:
                log.warning(f"these species have no images, so the model will not learn them: {some(absent)}")
            examples = (
                FeatureDataset(usable, seed) if isinstance(usable, dict) else ImageDataset(usable, sight.size_px, seed)
            )
            if isinstance(examples, FeatureDataset):
                network.head.reset(examples.centre)
            is_finetuning = stage == "photos and frames" and not sight.frozen
            epochs = max(config.finetune_epochs, 1) if is_finetuning else sight.epochs
            batches = Batches(len(examples), sight.batch_size, epochs, seed, config.accumulate)
            schedule = Schedule(
                epochs=epochs,
                steps_per_epoch=len(batches.starts),
                learning_rate=sight.learning_rate * (config.finetune_rate_share if is_finetuning else 1),
                warmup=WARMUP,
                weight_decay=sight.weight_decay,
            )
            loader = Loader(examples, batches, self.hardware, 0 if sight.frozen else config.workers)
            return fit(
                model,
                CrossEntropyLoss(),
                loader,
                schedule,
                validate,
                hardware=self.hardware,
                seed=seed,
                checkpoint=checkpoint,
            )

        self.histories[stage] = train_once(self.run.folder, stage, model, train)

    def _train_audio_model(self, earlier: Run[AudioConfig] | None) -> Run[AudioConfig]:
        """Train the audio model on recordings, or fine-tune `earlier` on the videos, as a nested audio run."""
        config = self.config
        media = self.media
        assert config.sound
        last = earlier or not config.finetune_epochs
        folder = self.run.folder / (run_folder.SOUND if last else run_folder.SOUND_BEFORE_VIDEOS)
        log.info(f"Stage: audio model, on {'the training videos' if earlier else 'recordings'}")
        if (folder / run_folder.MANIFEST).is_file():
            log.info(f"Finished before, and not trained again: {folder.name}")
            return run_folder.open_run(folder)
        shared = {
            field.name: value for field in fields(Config) if (value := getattr(config, field.name)) != field.default
        }
        sound = replace(config.sound, **shared)
        assets = media.recordings
        noise = []
        if earlier:
            rate = sound.learning_rate * config.finetune_rate_share
            sound = replace(sound, epochs=config.finetune_epochs, learning_rate=rate)
            assets = list(filter(_has_sound, media.videos))
            if config.use_reliable_audio:
                noise = [asset.path for asset in assets if not asset.reliable_audio]
                assets = media.recordings + [asset for asset in assets if asset.reliable_audio]
        recordings = (
            Recording(media.species[asset.label].code, asset.name.replace("/", "\\"), asset.path) for asset in assets
        )
        collection = Collection(media.species, tuple(recordings), tuple(noise))
        if len(collection.recordings) < 2:
            advice = " Skip this stage with --set finetune_epochs=0." if earlier else ""
            raise UserError(
                f"Fewer than two training {'videos have sound' if earlier else 'recordings are listed'}.{advice}"
            )
        name = f"{self.run.name}/{folder.name}"
        return train_collection(sound, collection, self.paths, folder, name, overwrite=True, continuing=earlier)

    def _fit_fusion(self, unseen: Sequence[Asset], sound: Run[AudioConfig] | None, fitted_on: str) -> None:
        """Fit and store both fusions on `unseen`, which no network has trained on yet. Keep any earlier fit."""
        if not distributed.is_rank_zero() or (self.run.folder / run_folder.FUSION).exists():
            return
        features = self.extractor.extract(unseen[:: 1 + len(unseen) // MAX_FITTING_FILES])
        logits = head_logits(self.network, features)
        labels = [asset.label for asset in features]
        audio_scores = dict.fromkeys(features)
        if sound:
            predictor = RunPredictor.load(sound, self.hardware, sound.folds)
            for asset in progress(features, what="Predicting", unit="video"):
                with suppress(UnreadableAudio):
                    audio_scores[asset] = predict_audio(predictor, asset.path)
        fusions = [
            fit_fusion(start, logits, [audio and audio.pooled(start.method) for audio in audio_scores.values()], labels)
            for start in (Fusion(method="calibrated"), Fusion(method="score"))
        ]
        write_fusions(self.run.folder, fusions, f"{len(labels):,} {fitted_on}" if labels else "nothing")
        if labels:
            chosen = next(fusion for fusion in fusions if fusion.method == self.config.fusion)
            log.info(f"Stage: fusion, fitted on {len(labels):,} {fitted_on} that no network had trained on: {chosen}")

    def _store_known_photos(self, unknown_share: float) -> None:
        """Store the training photos' features and the similarity threshold below which an image is 'none of these'."""
        by_label = attrgetter("label")
        per_species = max(MAX_KNOWN_PHOTOS // len(self.media.species), MIN_KNOWN_PER_SPECIES)
        by_species = (list(photos) for _, photos in groupby(sorted(self.media.photos, key=by_label), by_label))
        features = self.extractor.extract(
            [photo for photos in by_species for photo in photos[:: ceil(len(photos) / per_species)]]
        )
        if len(features) < 2:
            raise UserError("Too few photos are readable to detect unknown birds. Add --set sight.unknown_share=none.")
        labels = np.array([photo.label for photo in features])
        videos = self.extractor.extract(self.media.videos[:: 1 + len(self.media.videos) // MAX_FITTING_FILES])
        known = fit_known_photos(np.concatenate(list(features.values())), labels, unknown_share, list(videos.values()))
        write_known_photos(self.run.folder, known)
        log.info(f"'None of these' threshold: similarity {known.threshold:.3f} to {len(labels):,} training photos")

    def _trained_on(self) -> tuple[str, ...]:
        """Describe the training data, with one line each for photos, recordings and videos."""
        config = self.config
        media = self.media
        source = self.paths.data.resolve().name
        sets = "+".join(media_sets.PHOTO_SETS[config.photos]) if media_sets.is_ssw60(self.paths.data) else "folders"
        uses = {"frames": config.train_on_frames, "sound": config.sound and config.finetune_epochs, "fusion fit": True}
        parts = {
            f"photos ({sets})": media.photos,
            f"recordings ({media_sets.RECORDINGS})": media.recordings,
            f"videos ({', '.join(use for use, used in uses.items() if used)})": media.videos,
        }
        return tuple(f"{source}: {len(assets):,} training {what}" for what, assets in parts.items() if assets)


def _hold_out_photos(photos: Sequence[Asset]) -> list[Asset]:
    """Return every fifth photo of each species, starting at the second so that each keeps one to train on."""
    return [
        photo for _, group in groupby(photos, lambda photo: photo.label) for photo in list(group)[1::HELD_OUT_EVERY]
    ]


def _has_sound(video: Asset) -> bool:
    try:
        return tracks(video.path)[1]
    except UnreadableImage:
        return True  # the audio stage then lists it, with the cause
