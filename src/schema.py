"""The settings that users write in configs.py and params.py."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge, Gt, Interval, MultipleOf

Share = Annotated[float, Interval(ge=0, le=1)]
Count = Annotated[int, Gt(0)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NotNegative = Annotated[float, Ge(0)]
Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
# What an audio network trains on: noisy crops of single recordings, composed scenes, or windows of soundscapes.
Recipe = Literal["crops", "scenes", "soundscapes"]
TimmValue = bool | int | float | str | None
HOOKS = ("head", "loss", "transform", "waveform_transform", "select_rows")
LOSS_NAMES = ("bce", "focal", "soft_auc", "softened", "softmax")
HEADS = ("linear", "attention")
BIRDNET_BACKBONE = "birdnet-2.4"
BACKBONE_CONFIDENCE = "backbone"  # the value of `confidence_from` that uses BirdNET's scores, not an earlier run's


class Settings:
    """The base class of every group of settings. It holds the options with which pydantic validates them."""

    __pydantic_config__: ClassVar[dict[str, object]] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class FrontEnd(Settings):
    """Settings for turning a waveform into the spectrogram that the network sees."""

    rate_hz: Annotated[int, Interval(ge=4_000, le=384_000)] = 32_000
    window_s: Annotated[float, Interval(ge=1, le=60)] = 5.0
    n_fft: Annotated[int, Ge(64)] = 2048
    hop: Annotated[int, Ge(16)] = 512
    n_mels: Annotated[int, Interval(ge=16, le=1024)] = 128
    fmin_hz: NotNegative = 20
    fmax_hz: Positive = 16_000
    scaling: Literal["grey", "median"] = "grey"

    @property
    def window_samples(self) -> int:
        return round(self.window_s * self.rate_hz)

    @property
    def window_frames(self) -> int:
        return 1 + self.window_samples // self.hop

    @property
    def frames_per_s(self) -> float:
        return self.rate_hz / self.hop

    @property
    def channels(self) -> int:
        return 3 if self.scaling == "grey" else 1


# BirdNET computes its own spectrograms. The other fields are only used to plot its audio.
BIRDNET_FRONT_END = FrontEnd(rate_hz=48_000, window_s=3.0)


@dataclass(frozen=True, kw_only=True)
class Augment(Settings):
    """Settings for the published augmentation of single clips: noise and mixup."""

    gaussian_p: Share = 0.5
    gaussian_ratio: tuple[Positive, Positive] = (0.001, 0.5)
    background_p: Share = 0.5
    background_snr_db: tuple[float, float] = (0.0, 2.0)
    mixup_p: Share = 0.5
    mixup_alpha: Positive = 5.0


@dataclass(frozen=True, kw_only=True)
class Scenes(Settings):
    """Settings for synthetic training scenes, which imitate soundscapes: a few augmented birds over noise."""

    per_epoch: Annotated[int, Ge(2)] = 3200
    birds: tuple[NotNegative, ...] = (0.05, 0.5, 0.35, 0.1)  # the odds of 0, 1, 2... birds in a scene
    snr_db: tuple[float, float] = (-1.0, 20.0)
    focus: NotNegative = 1.0
    denoise_p: Share = 0.5
    mask_p: Share = 0.3
    pitch: Annotated[float, Interval(ge=0, le=0.5)] = 0.06
    stretch: Annotated[float, Interval(ge=0, le=0.5)] = 0.15
    colour_db: Annotated[float, Interval(ge=0, le=40)] = 4.0
    reverb_p: Share = 0.3
    bandwidth_p: Share = 0.5
    quiet_p: Share = 0.3
    decoy_p: Share = 0.25
    softmax_weight: NotNegative = 1.0
    embedding_weight: NotNegative = 10.0
    pseudo_share: Annotated[float, Interval(ge=0, le=0.5)] = 0.2
    negative_p: Share = 0.15
    archive_p: Share = 0.5


@dataclass(frozen=True, kw_only=True)
class Soundscapes(Settings):
    """Settings for training on windows of real soundscapes, labelled by people, by a teacher or by both."""

    per_epoch: Annotated[int, Ge(2)] = 3200
    share: Annotated[float, Interval(ge=0, le=0.9)] = 0.15  # of all examples, when mixed with scenes
    group_by: Literal["auto", "recording", "site"] = "auto"
    max_hours: Positive = 5.0
    unlabelled_share: Annotated[float, Interval(gt=0, lt=1)] = 0.5
    teacher_share: Share = 0.5
    max_label_sum: Annotated[float, Ge(1)] = 4.0
    balance: Share = 0.5
    mix_p: Share = 0.6
    decoy_p: Share = 0.0
    invented_share: Share = 0.0  # of the decoys
    denoise_p: Share = 0.3
    pitch: Annotated[float, Interval(ge=0, le=0.5)] = 0.04
    stretch: Annotated[float, Interval(ge=0, le=0.5)] = 0.1
    colour_db: Annotated[float, Interval(ge=0, le=40)] = 3.0
    softmax_weight: NotNegative = 1.0
    embedding_weight: NotNegative = 10.0


@dataclass(frozen=True, kw_only=True)
class PostProcess(Settings):
    """Settings for turning window scores into lists of species."""

    threshold: Annotated[float, Interval(gt=0, le=1)] = 0.5
    neighbour_sum: bool = True
    top_n: Count = 3
    smoothing: Share = 0.0
    file_context: Share = 0.0


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The settings that every kind of run has."""

    kind: ClassVar[str]

    seed: Annotated[int, Interval(ge=0, lt=2**32)] = 2020
    device: Device = "auto"
    precision: Precision = "auto"
    workers: Whole | None = None
    accumulate: Count = 1
    time_limit_h: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class AudioConfig(Config):
    """The config of an audio run. The defaults are the published Cornell recipe."""

    kind = "audio"

    backbone: str = "resnext50_32x4d.tv_in1k"
    backbone_options: dict[str, TimmValue | tuple[TimmValue, ...]] = field(default_factory=dict, hash=False)
    pretrained: bool = True
    weights: str | None = None
    init_from: str | None = None
    drop_stages: Whole = 0
    neck: Whole = 0
    pooling: Literal["mean", "mean_max"] = "mean"
    # These five take the name of something in the user's configs.py.
    head: str = "linear"
    loss: str = "bce"
    transform: str | None = None
    waveform_transform: str | None = None
    select_rows: str | None = None
    time_mask: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    frequency_mask: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    # These five are for BirdNET as the backbone.
    frozen_stages: Annotated[int, Interval(ge=0, le=4)] = 0
    slim: bool = False
    all_classes: bool = False
    anchor_weight: NotNegative = 0.0
    refit_epochs: Whole | None = None

    epochs: Count = 30
    batch_size: Annotated[int, Ge(2)] = 64
    learning_rate: Positive = 1e-3
    backbone_rate_share: Positive = 1.0
    max_gradient_norm: Positive | None = None
    warmup: Annotated[float, Interval(ge=0, lt=1)] = 0.05
    weight_decay: NotNegative = 0.0
    schedule: Literal["linear", "cosine"] = "linear"
    weight_averaging: Share = 0.0
    rounds: Count = 1

    data_kind: Literal["recordings", "soundscapes"] = "recordings"
    more_data: tuple[str, ...] = ()
    max_recording_s: Annotated[float, Ge(1)] | None = None
    read_in_place: bool = False
    labelled: str | None = None
    unlabelled: str | None = None
    species: str | None = None
    n_folds: Annotated[int, Ge(2)] = 5
    folds: tuple[Whole, ...] | Literal["all"] | None = "all"
    group_by_recordist: bool = False
    extra: bool | Literal["auto"] = False
    confidence_from: str | None = None
    negative_share: Annotated[float, Interval(ge=0, le=0.9)] = 0.0
    teacher: str | tuple[str, ...] | None = None
    teacher_power: Annotated[float, Interval(gt=0, le=10)] = 1.0
    needs_teacher: bool = False
    pseudo_labels: str | None = None
    reviewed: str | None = None
    generated_data: bool = False

    front_end: FrontEnd = FrontEnd()
    augment: Augment = Augment()
    scenes: Scenes | None = None  # takes the place of `augment`
    soundscapes: Soundscapes = Soundscapes()
    postprocess: PostProcess = PostProcess()

    @property
    def is_birdnet(self) -> bool:
        """Whether the backbone is BirdNET v2.4, by its name or by the path of its file."""
        name = self.backbone.lower()
        return name == BIRDNET_BACKBONE or name.endswith((".tflite", ".zip"))

    @property
    def teachers(self) -> tuple[str, ...]:
        return (self.teacher,) if isinstance(self.teacher, str) else self.teacher or ()

    @property
    def crops_by_backbone(self) -> bool:
        """Whether confidence cropping follows BirdNET's own scores, in place of an earlier run's."""
        return self.confidence_from == BACKBONE_CONFIDENCE

    @property
    def recipe(self) -> Recipe:
        """What the network trains on. `crops` is the published recipe."""
        return "soundscapes" if self.data_kind == "soundscapes" else "scenes" if self.scenes else "crops"

    @property
    def needs_noise(self) -> bool:
        """Whether training requires noise clips. BirdNET was pretrained with noise, so it only gets a warning."""
        return self.recipe == "crops" and self.augment.background_p > 0 and not self.is_birdnet

    @property
    def uses_soundscapes(self) -> bool:
        return self.recipe == "soundscapes" or bool(self.labelled or self.unlabelled)

    @property
    def trained_folds(self) -> tuple[int | None, ...]:
        """The folds to hold out, one per network. None stands for a network that trains on everything."""
        if self.folds is None:
            return (None,)
        return tuple(range(self.n_folds)) if self.folds == "all" else tuple(sorted(set(self.folds)))


@dataclass(frozen=True, kw_only=True)
class Sight(Settings):
    """Settings for the image model. If it is `frozen`, only a head is trained and the backbone stays fixed."""

    backbone: str = "google/vit-base-patch16-224"
    pretrained: bool = True
    weights: str | None = None
    frozen: bool = False
    zoom: bool = False
    unknown_share: Annotated[float, Interval(ge=0, le=0.5)] | None = None
    size_px: Annotated[int, Interval(ge=32, le=1024)] = 224
    epochs: Count = 30
    batch_size: Annotated[int, Ge(2)] = 64
    learning_rate: Positive = 1e-4
    weight_decay: NotNegative = 0.05


@dataclass(frozen=True, kw_only=True)
class AudiovisualConfig(Config):
    """The config of a run with an image model (`sight`) and, unless `sound` is None, an audio model."""

    kind = "audiovisual"

    sight: Sight = Sight()
    sound: AudioConfig | None = None
    photos: Literal["inat", "nabirds", "both"] = "inat"
    train_on_frames: bool = False
    finetune_epochs: Whole = 10
    finetune_rate_share: Positive = 0.3
    use_reliable_audio: bool = False
    frames: Annotated[int, Interval(ge=1, le=256)] = 8
    fusion: Literal["score", "calibrated"] = "score"


@dataclass(frozen=True, kw_only=True)
class BoxAugment(Settings):
    """Settings for augmenting a detector's training photos. Each field that ends in `_p` is a probability."""

    colour_p: Share = 0.5
    flip_p: Share = 0.5
    crop_p: Share = 0.8
    expand_p: Share = 0.5
    expand_ratio: tuple[Annotated[float, Ge(1)], Annotated[float, Interval(ge=1, le=8)]] = (1.0, 4.0)
    mosaic_p: Share = 0.0
    blur: bool = True
    blur_p: Share = 0.3
    blur_reach: Annotated[float, Interval(gt=0, le=0.25)] = 0.03
    motion_p: Share = 0.3
    branches: bool = True
    branches_p: Share = 0.3
    branch_colours: Literal["grey", "varied"] = "varied"


@dataclass(frozen=True, kw_only=True)
class DetectorConfig(Config):
    """The config of a detector run. If `weights` is None, a new RT-DETR is built on `backbone`."""

    kind = "detector"

    weights: str | None = "PekingU/rtdetr_r50vd"
    backbone: str = "timm/resnet50.a1_in1k"
    backbone_weights: str | None = None
    backbone_blocks: Count | None = None
    pretrained: bool = True
    width: Annotated[int, Ge(32), MultipleOf(32)] = 256
    decoder_layers: Count = 6
    queries: Annotated[int, Interval(ge=5, le=1000)] = 300
    inference_queries: Annotated[int, Interval(ge=5, le=1000)] | None = None
    frozen_stages: Annotated[int, Interval(ge=0, le=4)] = 0
    size_px: Annotated[int, Interval(ge=64, le=2048), MultipleOf(32)] = 640
    matching: Literal["one", "many"] = "one"
    flip_tta: bool = True  # with `matching="many"`

    epochs: Count = 12
    per_epoch: Annotated[int, Ge(2)] | None = None
    batch_size: Annotated[int, Ge(2)] = 16
    learning_rate: Positive = 1e-4
    backbone_rate_share: Positive = 0.1
    max_gradient_norm: Positive | None = 0.1
    warmup: Annotated[float, Interval(ge=0, lt=1)] = 0.05
    weight_decay: NotNegative = 1e-4
    weight_averaging: Share = 0.0

    more_data: tuple[str, ...] = ()
    augment: BoxAugment = BoxAugment()


PURPOSES = {"audio": "audio", "audiovisual": "photos and videos", "detector": "finding birds in photos"}
CONFIGS: dict[str, type[Config]] = {config.kind: config for config in (AudioConfig, AudiovisualConfig, DetectorConfig)}


@dataclass(frozen=True, kw_only=True)
class Paths:
    """The paths from params.py. An empty tuple means that those folders are looked for inside `data`."""

    data: Path = Path("input")
    audio: tuple[Path, ...] = ()
    extra_audio: tuple[Path, ...] = ()
    background: tuple[Path, ...] = ()
    output: Path = Path("output")
    cache: Path = Path("output/cache")
    attached_caches: tuple[Path, ...] = ()
