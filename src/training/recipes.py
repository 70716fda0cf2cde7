"""What a config trains on and what it asks of the network: the published crops, or composed scenes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from ..augment import Noise
from ..data import Corpus, CropDataset, Example, Labelled, Seed
from ..media.spectrogram import Spectrogram
from ..models.predictor import Predictor
from ..schema import AudioConfig, Scenes
from . import mel_cache, teacher
from .losses import MixupBceLoss, SceneLoss
from .mel_cache import Mel
from .scenes import SceneDataset, Source
from .teacher import TeacherOutputs

DatasetAndLoss = tuple[Dataset[Example], int, nn.Module]  # the examples, how many an epoch has, and the loss


class CropRecipe:
    def __init__(self, config: AudioConfig, corpus: Corpus) -> None:
        self.config = config
        self.corpus = corpus

    def dataset_and_loss(self, items: Sequence[Labelled], seed: Seed, features: int) -> DatasetAndLoss:
        front_end = self.config.front_end
        augment = self.config.augment
        noise = Noise(augment, [sound.wav for sound in self.corpus.noise], front_end.rate_hz)
        examples = CropDataset(items, len(self.corpus.species), front_end, noise, seed)
        return examples, len(examples), MixupBceLoss(Spectrogram(front_end), augment)


class SceneRecipe:
    def __init__(
        self, config: AudioConfig, settings: Scenes, corpus: Corpus, teacher_model: Predictor | None, cache: Path
    ) -> None:
        self.front_end = config.front_end
        self.settings = settings
        self.corpus = corpus
        sounds = [item.sound for item in corpus.items]
        others = [*corpus.noise, *(item.sound for item in corpus.negatives)]
        self.mels = mel_cache.prepare([*sounds, *others], config.front_end, cache)
        self.teacher_outputs = (
            teacher.prepare(teacher_model, sounds, corpus.species, config.front_end.rate_hz, cache)
            if teacher_model
            else {}
        )

    def dataset_and_loss(self, items: Sequence[Labelled], seed: Seed, features: int) -> DatasetAndLoss:
        sources = [self._source(item, self.mels[item.sound], self.teacher_outputs.get(item.sound)) for item in items]
        noise = [self.mels[sound] for sound in self.corpus.noise]
        centre = (
            teacher.mean_embedding([self.teacher_outputs[item.sound] for item in items])
            if self.teacher_outputs
            else None
        )
        negatives = [Source(self.mels[item.sound], item.label) for item in self.corpus.negatives]
        n_species = len(self.corpus.species)
        examples = SceneDataset(sources, noise, n_species, self.front_end, self.settings, seed, centre, negatives)
        teacher_features = 0 if centre is None else len(centre)
        loss = SceneLoss(Spectrogram(self.front_end), self.settings, features, teacher_features)
        return examples, len(examples), loss

    def _source(self, item: Labelled, mel: Mel, outputs: TeacherOutputs | None) -> Source:
        curve = None if item.curve is None else np.pad(item.curve, (0, len(mel.busy)), "edge")[: len(mel.busy)]
        if outputs and not np.isnan(taught := outputs.curve(item.label, self.front_end.window_s, len(mel.busy))).any():
            curve = taught
        return Source(mel, item.label, item.secondary, curve, outputs, item.model_labelled)
