"""The `train` job for photos and videos: sight, sound, their fusion, then both again with the training videos."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from . import hardware as hardwares
from . import media_sets, run_folder, team
from .audio import UnreadableAudio
from .backbones import describe_start
from .checkpoint import Checkpoint, History
from .data import START, Batches, Loader, Seed
from .errors import UserError, some
from .fusion import Fusion, fit_fusion
from .fusion_file import write_fusions
from .hardware import Hardware
from .images import PHOTO_SUFFIXES, UnreadablePicture
from .journal import log, progress
from .listening import listen
from .media_sets import Asset, Ssw60
from .model_zoo import AudioNetwork, starting_weights
from .project import absolute
from .recordings import Collection, Recording
from .run_audio import train_collection
from .run_folder import Run
from .run_predictor import RunPredictor
from .schema import AudioConfig, AudiovisualConfig, Config, Paths
from .settings import differences, override
from .sight_course import Features, Looks, OneSpecies, Pictures, logits_of
from .sight_network import SightNetwork, backbone_of
from .species import Species
from .storage import digest
from .tables import write_table
from .train import Schedule, fit
from .training_run import check_can_train, train_once, training, write_histories
from .video import tracks
from .weight_files import write_weights

HELD_OUT_EVERY, MOST_FITTING_FILES, WARMUP = 5, 1000, 0.05


@dataclass(frozen=True)
class TrainingMedia:
    """Nothing of the test split is in it."""

    species: tuple[Species, ...]
    photos: list[Asset]
    validation: list[Asset]
    recordings: list[Asset]
    videos: list[Asset]


def train_audiovisual(
    config: AudiovisualConfig, paths: Paths, out: Path | str, *, name: str | None = None, overwrite: bool = False
) -> Run[AudiovisualConfig]:
    """Train `config` on the data at `paths` into the folder `out`. Finished stages are not trained again."""
    config, out = override(config), Path(out)
    check_can_train(out, config, overwrite=overwrite)
    media, hardware = _read_media(config, paths.data), hardwares.choose(config.device, config.precision)
    team.join(hardware)
    torch.manual_seed(Seed(config.seed, None).rng(START).integers(2**32))
    network = SightNetwork(config.sight, len(media.species))
    with team.leader_first():
        if start := backbone_of(config.sight).starting_weights(config.sight):
            network.backbone.load_state_dict(start)
        if config.sound:  # now, and not after hours of the first stage
            AudioNetwork(config.sound, 1)
            starting_weights(config.sound, "sound.")
    run = Run(out, name or out.absolute().name, config, media.species, (None,), absolute(paths))
    names = [(each.name, each.label) for each in (*media.photos, *media.recordings, *media.videos)]
    with training(out, config, digest(names), overwrite=overwrite):
        log.info(f"Run {run.name}, changed from the defaults: {differences(config)}")
        log.info(f"Using {hardware}, torch {torch.__version__}")
        run = _Stages(run, media, network.to(hardware.device), hardware, paths).train()
    return run


def _read_media(config: AudiovisualConfig, data: Path) -> TrainingMedia:
    if not (config.sound or config.train_on_frames or media_sets.is_ssw60(data)):
        species, photos = media_sets.read_species_folders(data, "train", PHOTO_SUFFIXES)
        return TrainingMedia(species, photos, [], [], [])
    ssw60, sets = Ssw60(data), media_sets.PHOTO_SETS[config.photos]
    others = [media_sets.RECORDINGS] * bool(config.sound) + [media_sets.VIDEOS] * bool(
        config.sound or config.train_on_frames
    )
    ssw60.require([*sets, *others])
    photos, validation = (
        [each for part in sets for each in ssw60.assets(part, split)] for split in ("train", "validation")
    )
    recordings, videos = (
        ssw60.assets(part, "train") if part in others else [] for part in (media_sets.RECORDINGS, media_sets.VIDEOS)
    )
    return TrainingMedia(ssw60.species, photos, validation, recordings, videos)


class _Stages:
    def __init__(
        self, run: Run[AudiovisualConfig], media: TrainingMedia, network: SightNetwork, hardware: Hardware, paths: Paths
    ) -> None:
        self.run, self.config, self.media, self.paths = run, run.config, media, paths
        self.network, self.hardware = network, hardware
        self.looks = Looks(network, self.config.frames, paths.cache)
        self.histories: dict[str, History] = {}

    def train(self) -> Run[AudiovisualConfig]:
        config, media, folder = self.config, self.media, self.run.folder
        log.info(
            f"{len(media.species)} species: {len(media.photos):,} photos, {len(media.recordings):,} recordings and "
            f"{len(media.videos):,} videos to train on"
        )
        unseen, fitted_on = (
            (media.videos, "training videos") if media.videos else (media.validation, "validation photos")
        )
        if not unseen and config.sight.frozen and (unseen := _every_fifth(media.photos)):
            # A second head costs seconds, so a trial can spare photos that the real one then trains on.
            self._train_sight("trial", sorted(set(media.photos) - set(unseen), key=lambda each: each.name), unseen)
            self._fit_fusion(unseen, None, "photos held out of a trial")
        self._train_sight("photos", media.photos, media.validation)
        sound = self._train_sound(None) if config.sound else None
        self._fit_fusion(unseen, sound, fitted_on)
        if config.train_on_frames:
            self._train_sight("photos and frames", media.photos + media.videos, media.validation)
        if sound and config.finetune_epochs:
            sound = self._train_sound(sound)
        if not team.leads():
            return self.run
        write_weights(self.run.weights(None), self.network)
        write_histories(folder, self.histories)
        problems = [(name, "skipped", cause) for name, cause in self.looks.problems.items()]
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

    def _train_sight(self, stage: str, assets: Sequence[Asset], held_out: Sequence[Asset]) -> None:
        config, sight, network = self.config, self.config.sight, self.network
        seed, model = Seed(config.seed, None), network.head if sight.frozen else network
        log.info(f"Stage: sight, on {stage}")

        def validate() -> dict[str, float]:
            features = self.looks.of(held_out)
            right = [
                rows.argmax() == each.label for each, rows in zip(features, logits_of(network, features), strict=True)
            ]
            return {"top1": float(np.mean(right))} if right else {}

        def train(checkpoint: Checkpoint) -> History:
            with team.leader_first():
                usable = self.looks.of(assets) if sight.frozen else self.looks.readable(assets)
            if len(labels := {each.label for each in usable}) < 2:
                raise UserError("Pictures of at least two species must be readable.")
            if absent := [species for at, species in enumerate(self.media.species) if at not in labels]:
                log.warning(f"no pictures, so the model will not learn: {some(absent)}")
            examples = Features(usable, seed) if isinstance(usable, dict) else Pictures(usable, sight.size_px, seed)
            if isinstance(examples, Features):
                network.head.reset(examples.centre)
            again = stage == "photos and frames" and not sight.frozen
            epochs = max(config.finetune_epochs, 1) if again else sight.epochs
            batches = Batches(len(examples), sight.batch_size, epochs, seed, config.accumulate)
            schedule = Schedule(
                epochs=epochs,
                steps_per_epoch=len(batches.starts),
                learning_rate=sight.learning_rate * (config.finetune_rate_share if again else 1),
                warmup=WARMUP,
                weight_decay=sight.weight_decay,
            )
            loader = Loader(examples, batches, self.hardware, 0 if sight.frozen else config.workers)
            return fit(
                model,
                OneSpecies(),
                loader,
                schedule,
                validate,
                hardware=self.hardware,
                seed=seed,
                checkpoint=checkpoint,
            )

        self.histories[stage] = train_once(self.run.folder, stage, model, train)

    def _train_sound(self, earlier: Run[AudioConfig] | None) -> Run[AudioConfig]:
        """Each stage is an audio run of its own, inside this one."""
        config, media = self.config, self.media
        assert config.sound
        last = earlier or not config.finetune_epochs
        folder = self.run.folder / (run_folder.SOUND if last else run_folder.SOUND_BEFORE_VIDEOS)
        log.info(f"Stage: sound, on {'the training videos' if earlier else 'recordings'}")
        if (folder / run_folder.MANIFEST).is_file():
            log.info(f"Finished before, and not trained again: {folder.name}")
            return run_folder.open_run(folder)
        shared = {each.name: value for each in fields(Config) if (value := getattr(config, each.name)) != each.default}
        sound, assets, noise = replace(config.sound, **shared), media.recordings, []
        if earlier:
            rate = sound.learning_rate * config.finetune_rate_share
            sound = replace(sound, epochs=config.finetune_epochs, learning_rate=rate)
            assets = list(filter(_has_sound, media.videos))
            if config.use_reliable_audio:
                noise = [each.path for each in assets if not each.reliable_audio]
                assets = media.recordings + [each for each in assets if each.reliable_audio]
        recordings = (
            Recording(media.species[each.label].code, each.name.replace("/", "\\"), each.path) for each in assets
        )
        collection = Collection(media.species, tuple(recordings), tuple(noise))
        if len(collection.recordings) < 2:
            way_out = " Skip this stage with --set finetune_epochs=0." if earlier else ""
            raise UserError(
                f"Fewer than two training {'videos have sound' if earlier else 'recordings are listed'}.{way_out}"
            )
        name = f"{self.run.name}/{folder.name}"
        return train_collection(sound, collection, self.paths, folder, name, overwrite=True, continuing=earlier)

    def _fit_fusion(self, unseen: Sequence[Asset], sound: Run[AudioConfig] | None, fitted_on: str) -> None:
        """Called before either network has trained on `unseen`. The first fit of a run stands."""
        if not team.leads() or (self.run.folder / run_folder.FUSION).exists():
            return
        features = self.looks.of(unseen[:: 1 + len(unseen) // MOST_FITTING_FILES])
        logits, labels = logits_of(self.network, features), [each.label for each in features]
        heard = dict.fromkeys(features)
        if sound:
            predictor = RunPredictor.load(sound, self.hardware, sound.folds)
            for asset in progress(features, what="Listening", unit="video"):
                with suppress(UnreadableAudio):
                    heard[asset] = listen(predictor, asset.path)
        fusions = [
            fit_fusion(start, logits, [each and each.pooled(start.method) for each in heard.values()], labels)
            for start in (Fusion(method="calibrated"), Fusion(method="score"))
        ]
        write_fusions(self.run.folder, fusions, f"{len(labels):,} {fitted_on}" if labels else "nothing")
        if labels:
            chosen = fusions[self.config.fusion == "score"]
            log.info(f"Stage: fusion, fitted on {len(labels):,} {fitted_on} that no network had trained on: {chosen}")

    def _trained_on(self) -> tuple[str, ...]:
        config, media, source = self.config, self.media, self.paths.data.resolve().name
        sets = "+".join(media_sets.PHOTO_SETS[config.photos]) if media_sets.is_ssw60(self.paths.data) else "folders"
        uses = {"frames": config.train_on_frames, "sound": config.sound and config.finetune_epochs, "fusion fit": True}
        parts = {
            f"photos ({sets})": media.photos,
            f"recordings ({media_sets.RECORDINGS})": media.recordings,
            f"videos ({', '.join(use for use, used in uses.items() if used)})": media.videos,
        }
        return tuple(f"{source}: {len(assets):,} training {what}" for what, assets in parts.items() if assets)


def _every_fifth(photos: Sequence[Asset]) -> list[Asset]:
    """Never a species' first, so each keeps some to train on."""
    return [each for _, own in groupby(photos, lambda each: each.label) for each in list(own)[1::HELD_OUT_EVERY]]


def _has_sound(video: Asset) -> bool:
    try:
        return tracks(video.path)[1]
    except UnreadablePicture:
        return True  # the audio stage then lists it, with the cause
