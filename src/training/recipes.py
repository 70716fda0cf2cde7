"""The recipes, which build a config's dataset and loss: the published crops, composed scenes, or soundscapes."""

from collections.abc import Sequence

import numpy as np

from ..augment import Noise
from ..common.logging import progress
from ..corpus.features import Mel, Teacher, TeacherOutputs, mean_embedding
from ..corpus.recordings import Corpus, Labelled, Negative
from ..corpus.soundscapes import Track
from ..data import CropDataset, MelReader, MixedDataset, SceneDataset, Seed, Source, WindowDataset, WindowSampler
from ..errors import UserError
from ..hooks import WaveformTransform
from ..media.cache import Cache
from ..schema import AudioConfig, Scenes
from ..train import CropLoss, DatasetAndLoss, SceneLoss, TrainingRecipe


class CropRecipe:
    """The published recipe: noisy crops of single recordings."""

    def __init__(self, config: AudioConfig, corpus: Corpus) -> None:
        self.config = config
        self.corpus = corpus

    def dataset_and_loss(
        self, items: Sequence[Labelled], seed: Seed, features: int, tracks: Sequence[Track] = ()
    ) -> DatasetAndLoss:
        examples = self.crops(items, seed)
        return examples, len(examples), CropLoss(self.config)

    def crops(self, items: Sequence[Labelled], seed: Seed, other_sounds: Sequence[Negative] = ()) -> CropDataset:
        """Build the dataset of crops. Its negatives are the noise clips and `other_sounds`."""
        front_end = self.config.front_end
        clips = [sound.wav for sound in self.corpus.noise if sound.wav]
        noise = Noise(self.config.augment, clips, front_end.rate_hz, WaveformTransform(self.config))
        negatives = [*map(Negative, self.corpus.noise), *other_sounds]
        return CropDataset(
            items, len(self.corpus.species), front_end, noise, seed, negatives, self.config.negative_share
        )


class SceneRecipe:
    """The recipe for composed scenes. Soundscapes serve both as the scenes' background and as extra examples."""

    def __init__(
        self, config: AudioConfig, settings: Scenes, corpus: Corpus, teacher: Teacher | None, cache: Cache
    ) -> None:
        self.config = config
        self.front_end = config.front_end
        self.settings = settings
        self.corpus = corpus
        sounds = [item.sound for item in corpus.items]
        every = [*sounds, *corpus.noise, *(item.sound for item in corpus.negatives)]
        self.mels = {sound: Mel.of(sound) for sound in progress(every, what="Opening spectrograms", unit="file")}
        self.teacher_outputs = teacher.outputs(sounds, corpus.species, cache) if teacher else {}

    def dataset_and_loss(
        self, items: Sequence[Labelled], seed: Seed, features: int, tracks: Sequence[Track] = ()
    ) -> DatasetAndLoss:
        sources = [self._source(item, self.mels[item.sound], self.teacher_outputs.get(item.sound)) for item in items]
        noise = [self.mels[sound] for sound in self.corpus.noise]
        centre = mean_embedding([self.teacher_outputs[item.sound] for item in items]) if self.teacher_outputs else None
        negatives = [Source(self.mels[item.sound], item.label) for item in self.corpus.negatives]
        n_species = len(self.corpus.species)
        reader = MelReader(self.front_end, WaveformTransform(self.config))
        sampler = WindowSampler(tracks, self.front_end.window_s, self.config.soundscapes)
        windows = WindowDataset(sampler, reader, seed, centre) if sampler.places else None
        scenes = SceneDataset(sources, noise, n_species, reader, self.settings, seed, centre, negatives, windows)
        examples = MixedDataset(scenes, len(scenes), windows, self.config.soundscapes.share) if windows else scenes
        return examples, len(examples), SceneLoss(self.config, features, 0 if centre is None else len(centre))

    def _source(self, item: Labelled, mel: Mel, outputs: TeacherOutputs | None) -> Source:
        """Wrap a recording as a `Source`, preferring the teacher's confidence curve to the recording's own."""
        curve = None if item.curve is None else np.pad(item.curve, (0, len(mel.loudness)), "edge")[: len(mel.loudness)]
        if (
            outputs
            and not np.isnan(scores := outputs.curve(item.label, self.front_end.window_s, len(mel.loudness))).any()
        ):
            curve = scores
        return Source(mel, item.label, item.secondary, curve, outputs, item.model_labelled, item.also, item.weight)


class SoundscapeRecipe:
    """The recipe that trains only on windows of real soundscapes."""

    def __init__(self, config: AudioConfig) -> None:
        self.config = config

    def dataset_and_loss(
        self, items: Sequence[Labelled], seed: Seed, features: int, tracks: Sequence[Track] = ()
    ) -> DatasetAndLoss:
        teacher_outputs = [track.teacher.outputs for track in tracks if track.teacher]
        centre = mean_embedding(teacher_outputs) if teacher_outputs else None
        reader = MelReader(self.config.front_end, WaveformTransform(self.config))
        examples = WindowDataset(windows_to_train_on(self.config, tracks), reader, seed, centre)
        return examples, len(examples), SceneLoss(self.config, features, 0 if centre is None else len(centre))


def recipe_of(config: AudioConfig, corpus: Corpus, teacher: Teacher | None, cache: Cache) -> TrainingRecipe:
    """Choose the config's recipe for a network on mel spectrograms. BirdNET's recipe is in `finetuning`."""
    if config.recipe == "soundscapes":
        return SoundscapeRecipe(config)
    if config.scenes:
        return SceneRecipe(config, config.scenes, corpus, teacher, cache)
    return CropRecipe(config, corpus)


def windows_to_train_on(config: AudioConfig, tracks: Sequence[Track]) -> WindowSampler:
    windows = WindowSampler(tracks, config.front_end.window_s, config.soundscapes)
    if not windows.places:
        raise UserError("No window of the soundscapes is labelled for these species. Add labels, or a teacher.")
    return windows
