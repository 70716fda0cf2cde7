"""Fine-tune BirdNET v2.4: load the published network, build its dataset and loss, and restore its other classes."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..birdnet_network import FEATURES, BirdNetClassifier
from ..common.species import Species, match
from ..corpus.features import Teacher
from ..corpus.recordings import Corpus, Labelled, Negative
from ..corpus.scan_targets import SHIFT, SLOPE
from ..corpus.soundscapes import SoundscapeCorpus, Track
from ..data import CropDataset, Seed, WaveformDataset
from ..errors import UserError
from ..formats.species_list import read_text_labels
from ..hooks import WaveformTransform
from ..media.cache import Cache
from ..model_zoo import RARE_LOGIT, Weights, read_weights, write_weights
from ..models import birdnet
from ..models.registry import find_model, open_model
from ..models.run_folder import Run
from ..schema import AudioConfig
from ..train import Anchor, BirdNetLoss, DatasetAndLoss
from .pruning import pruned
from .recipes import CropRecipe, windows_to_train_on

SAMPLE_SIZE = 192  # the number of examples on which a network is pruned or rescaled
BATCH_SIZE = 16
# Labelled birds are drawn and mixed in more often than they occur, which raises their logits by about this much.
# Subtracting it gave the best F1 at BirdNET's threshold, on held-out folds. A slim network uses a higher threshold
# instead, since its scores for rare species would otherwise fall below the lowest score that a table shows.
LABEL_SHIFT = 1.25
MAX_NEGATIVE_SCORE = 0.01  # in a negative, BirdNET must score every listed species below this
MIN_LABEL_SCORE = 0.5  # below this, BirdNET misses the recording's own bird, so its low scores there mean little


@dataclass(frozen=True)
class BirdNetStart:
    """BirdNET as published: a `network` with an output for each of `species`, and the `source` that reopens it."""

    source: str
    species: tuple[Species, ...]
    network: BirdNetClassifier

    def for_species(self, species: Sequence[Species]) -> BirdNetClassifier:
        """Return a copy with an output for each of `species`: BirdNET's own if it has one, else a blank one."""
        head = self.network.head
        weight = torch.cat([head.weight.flatten(1), torch.zeros(1, FEATURES)])
        bias = torch.cat([head.bias, torch.tensor([RARE_LOGIT])])
        rows = [-1 if row is None else row for row in match(species, self.species)]
        network = deepcopy(self.network)
        network.set_head(weight[rows], bias[rows])
        return network


def open_birdnet(config: AudioConfig) -> BirdNetStart:
    """Load the config's BirdNET backbone as a torch network, downloading it first if it is given by name."""
    birdnet.require_litert()
    from ..models.fast_birdnet.to_torch import read_network  # it imports LiteRT, which some platforms lack

    stored = find_model(config.backbone)
    files = stored.bundled().files
    if birdnet.NETWORK not in files:
        raise UserError(f"{stored.path} is not BirdNET v2.4. Give the path of its .tflite file as the backbone.")
    species = read_text_labels(files[birdnet.LABELS])
    network = read_network(files[birdnet.NETWORK], config.frozen_stages)
    if len(species) != len(network.head.bias):
        raise UserError(
            f"{files[birdnet.NETWORK]} has {len(network.head.bias)} outputs, "
            f"but {files[birdnet.LABELS]} has {len(species)} lines."
        )
    return BirdNetStart(stored.source, species, network.requires_grad_(False).eval().on("cpu"))


def matching_scale(logits: torch.Tensor, wanted: torch.Tensor) -> tuple[float, float]:
    """Find the slope and offset that give the highest `logits` (clips, classes) the distribution of `wanted`'s."""
    # Compare ranks from one score per twenty clips, where scores count as detections, to twenty scores per clip.
    ranks = np.geomspace(len(logits) / 20, len(logits) * 20, 50).astype(int)
    ours, theirs = (values.flatten().sort(descending=True).values[ranks] for values in (logits, wanted))
    slope = ((theirs.std() + 1e-6) / (ours.std() + 1e-6)).item()
    return slope, (theirs.mean() - slope * ours.mean()).item()


class BirdNetRecipe:
    """The recipe for BirdNET, on crops or soundscape windows. `original` is BirdNET with the run's outputs."""

    def __init__(
        self, config: AudioConfig, start: BirdNetStart, corpus: Corpus, soundscapes: SoundscapeCorpus, cache: Cache
    ) -> None:
        self.config = config
        self.start = start
        self.corpus = corpus
        self.soundscapes = soundscapes
        self.original = start.for_species(soundscapes.species).requires_grad_(False)
        self._scores = {}
        if corpus.items and (config.crops_by_backbone or config.negative_share):
            model = open_model(config.backbone, config.device)
            sounds = [item.sound for item in corpus.items]
            self._scores = Teacher([model]).outputs(sounds, corpus.species, cache)

    def starting_weights(self) -> Weights:
        """Return BirdNET's weights for the run's species, pruned on its audio if the network is slim."""
        if not self.config.slim:
            return self.original.state_dict()
        return pruned(self.original, self._sample(self.config)).state_dict()

    @torch.no_grad()
    def with_all_classes(self, run: Run[AudioConfig]) -> Run[AudioConfig]:
        """Rewrite a run's weights to output all of BirdNET's classes, followed by the new species.

        The classes that were not trained get BirdNET's original rows of the last layer. Training lowers their highest
        scores a little, so their logits are rescaled to match BirdNET's on plain windows and on decoys.
        """
        species = list(self.start.species)
        columns: list[int] = []
        for run_species, column in zip(run.species, match(run.species, self.start.species), strict=True):
            if column is None or column in columns:
                column = len(species)
                species.append(run_species)
            columns.append(column)
        others = torch.tensor(sorted(set(range(len(self.start.species))) - set(columns)))
        rows = self.start.network.head.weight.flatten(1)[others]
        biases = self.start.network.head.bias[others]
        sample = self._sample(replace(self.config, soundscapes=replace(self.config.soundscapes, mix_p=0, decoy_p=0.5)))

        def other_logits(network: BirdNetClassifier) -> torch.Tensor:
            return torch.cat([network(batch)[1] for batch in sample.split(BATCH_SIZE)]) @ rows.T + biases

        wanted = other_logits(self.start.network)
        for file in run.weight_files:
            network = BirdNetClassifier(len(run.species)).eval().on("cpu")
            network.start_from(read_weights(file))
            slope, offset = matching_scale(other_logits(network), wanted)
            weight = torch.zeros(len(species), FEATURES)
            bias = torch.zeros(len(species))
            weight[others], bias[others] = slope * rows, slope * biases + offset
            weight[columns], bias[columns] = network.head.weight.flatten(1), network.head.bias
            network.set_head(weight, bias)
            write_weights(file, network)
        return replace(run, species=tuple(species))

    def _sample(self, config: AudioConfig) -> torch.Tensor:
        """Draw training examples as `config` describes them, as waveforms (clips, samples)."""
        examples = self._examples(config, self.corpus.items, Seed(config.seed, None), self.soundscapes.tracks)
        keys = (divmod(index, len(examples)) for index in range(SAMPLE_SIZE))
        return torch.from_numpy(np.stack([examples[key]["waveform"] for key in keys]))

    def dataset_and_loss(
        self, items: Sequence[Labelled], seed: Seed, features: int, tracks: Sequence[Track] = ()
    ) -> DatasetAndLoss:
        examples = self._examples(self.config, items, seed, tracks)
        return examples, len(examples), self.loss(tracks)

    def _examples(
        self, config: AudioConfig, items: Sequence[Labelled], seed: Seed, tracks: Sequence[Track]
    ) -> WaveformDataset | CropDataset:
        if config.recipe == "soundscapes":
            # For a species that is never labelled, trust BirdNET rather than treating the species as absent.
            unlabelled = ~self._is_labelled(tracks)
            tracks = [replace(track, labels=track.labels.with_unknown(unlabelled)) for track in tracks]
            return WaveformDataset(
                windows_to_train_on(config, tracks), config.front_end, seed, WaveformTransform(config)
            )
        negatives = [negative for item in items if self._scores and (negative := self._negative_in(item))]
        if config.crops_by_backbone:
            items = [replace(item, curve=self._curve(item)) for item in items]
        return CropRecipe(config, self.corpus).crops(items, seed, negatives)

    def loss(self, tracks: Sequence[Track]) -> BirdNetLoss:
        """Build the loss, with each species' slope and shift chosen by where its targets come from."""
        slope = torch.ones(len(self.soundscapes.species))
        shift = torch.zeros_like(slope)
        if any(track.scan for track in tracks):
            slope[:], shift[:] = SLOPE, SHIFT
        # Verdicts are mixed with a scan's targets, so they share that scale. Fully labelled files use another.
        complete = self._is_labelled([track for track in tracks if track.file.spans])
        slope[complete], shift[complete] = 1, 0 if self.config.slim else LABEL_SHIFT
        taught = [column for column in match(self.soundscapes.species, self.start.species) if column is not None]
        return BirdNetLoss(self.config, self.original, Anchor(self.start.network.head, taught), slope, shift)

    def _is_labelled(self, tracks: Sequence[Track]) -> np.ndarray:
        """Flag the species that are labelled as present in any of `tracks`."""
        flags = np.zeros(len(self.soundscapes.species), bool)
        for track in tracks:
            flags[track.labels.present_columns] = True
        return flags

    def _curve(self, item: Labelled) -> np.ndarray | None:
        """Return BirdNET's confidence curve for the recording's species, or None if BirdNET lacks the species."""
        curve = self._scores[item.sound].curve(item.label, self.config.front_end.window_s, self._n_starts(item))
        return None if np.isnan(curve).any() else curve

    def _negative_in(self, item: Labelled) -> Negative | None:
        """Find the parts of a recording in which BirdNET detects none of the listed species, to use as negatives."""
        scores = self._scores[item.sound]
        label_scores = scores.in_span(0, 1e9)[0][[item.label, *item.also, *item.secondary]]
        if np.isnan(label_scores).any():  # BirdNET cannot say where a species that it lacks is silent
            return None
        # A crop starts anywhere within its second.
        length_s = self.config.front_end.window_s + 1
        highest = [np.nanmax(scores.in_span(second, second + length_s)[0]) for second in range(self._n_starts(item))]
        free = np.array(highest) < MAX_NEGATIVE_SCORE
        return Negative(item.sound, free) if free.any() and label_scores[0] >= MIN_LABEL_SCORE else None

    def _n_starts(self, item: Labelled) -> int:
        """Count the whole seconds at which a window can start."""
        front_end = self.config.front_end
        return max(item.sound.samples - front_end.window_samples, 0) // front_end.rate_hz + 1
