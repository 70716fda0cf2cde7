"""What a config trains on and what it asks of the network: the published crops, or composed scenes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from . import mel_cache, teacher
from .augment import Noise
from .corpus import Corpus
from .data import Crops, Example, Labelled, Seed
from .mel_cache import Mel
from .objectives import PublishedObjective, SceneObjective
from .predictor import Predictor
from .scenes import Composer, Source
from .schema import AudioConfig, Scenes
from .spectrogram import Spectrogram
from .teacher import Lesson

Course = tuple[Dataset[Example], int, nn.Module]  # the examples, how many an epoch has, and the objective


class CropRecipe:
    def __init__(self, config: AudioConfig, corpus: Corpus) -> None:
        self.config, self.corpus = config, corpus

    def course(self, items: Sequence[Labelled], seed: Seed, features: int) -> Course:
        front_end, augment = self.config.front_end, self.config.augment
        noise = Noise(augment, [sound.wav for sound in self.corpus.noise], front_end.rate_hz)
        examples = Crops(items, len(self.corpus.species), front_end, noise, seed)
        return examples, len(examples), PublishedObjective(Spectrogram(front_end), augment)


class SceneRecipe:
    def __init__(
        self, config: AudioConfig, settings: Scenes, corpus: Corpus, taught_by: Predictor | None, cache: Path
    ) -> None:
        self.front_end, self.settings, self.corpus = config.front_end, settings, corpus
        sounds = [item.sound for item in corpus.items]
        others = [*corpus.noise, *(item.sound for item in corpus.negatives)]
        self.mels = mel_cache.prepare([*sounds, *others], config.front_end, cache)
        self.lessons = (
            teacher.prepare(taught_by, sounds, corpus.species, config.front_end.rate_hz, cache) if taught_by else {}
        )

    def course(self, items: Sequence[Labelled], seed: Seed, features: int) -> Course:
        sources = [self._source(item, self.mels[item.sound], self.lessons.get(item.sound)) for item in items]
        noise = [self.mels[sound] for sound in self.corpus.noise]
        centre = teacher.mean_embedding([self.lessons[item.sound] for item in items]) if self.lessons else None
        negatives = [Source(self.mels[item.sound], item.label) for item in self.corpus.negatives]
        n_species = len(self.corpus.species)
        examples = Composer(sources, noise, n_species, self.front_end, self.settings, seed, centre, negatives)
        teacher_features = 0 if centre is None else len(centre)
        objective = SceneObjective(Spectrogram(self.front_end), self.settings, features, teacher_features)
        return examples, len(examples), objective

    def _source(self, item: Labelled, mel: Mel, lesson: Lesson | None) -> Source:
        curve = None if item.curve is None else np.pad(item.curve, (0, len(mel.busy)), "edge")[: len(mel.busy)]
        if lesson and not np.isnan(taught := lesson.curve(item.label, self.front_end.window_s, len(mel.busy))).any():
            curve = taught
        return Source(mel, item.label, item.secondary, curve, lesson, item.model_labelled)
