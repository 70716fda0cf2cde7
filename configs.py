"""Named run configurations: a variable's name is its `--config` name. docs/configs.md lists the fields."""

from dataclasses import replace

from fieldmark.schema import AudioConfig, Augment, FrontEnd, PostProcess, Scenes

# The third-place Cornell Birdcall solution. Fields left out have the published values as defaults.
resnext50_extra = AudioConfig(
    backbone="resnext50_32x4d.tv_in1k", epochs=30, batch_size=64, learning_rate=1e-3, extra=True
)
resnext101_extra = AudioConfig(
    backbone="resnext101_32x8d.fb_wsl_ig1b_ft_in1k", epochs=30, batch_size=32, learning_rate=5e-4, extra=True
)
resnest50_mixup5 = AudioConfig(
    backbone="resnest50_fast_1s1x64d", epochs=40, batch_size=64, learning_rate=1e-3
)
resnest50_conf = replace(resnest50_mixup5, confidence_from="resnest50_mixup5")

# The same recipe on a small network: the baseline that other recipes are measured against.
resnet18_cornell = replace(resnext50_extra, backbone="timm/resnet18.a1_in1k", epochs=40)

# The published recipe in miniature, on generated audio.
demo = AudioConfig(
    generated_data=True,
    backbone="resnet10t",
    pretrained=False,
    epochs=24,
    batch_size=16,
    learning_rate=3e-3,
    n_folds=2,
    extra=True,
    front_end=FrontEnd(rate_hz=16_000, n_fft=1024, hop=1024, n_mels=48, fmax_hz=8_000),
    augment=Augment(mixup_p=0.25),
    postprocess=PostProcess(neighbour_sum=False),
)

laptop = AudioConfig(
    backbone="timm/resnet18.a1_in1k",
    pooling="mean_max",
    epochs=24,
    batch_size=32,
    learning_rate=2e-3,
    warmup=0.1,
    weight_decay=0.05,
    folds=None,
    extra="auto",
    front_end=FrontEnd(
        rate_hz=24_000, n_fft=1024, hop=752, n_mels=96, fmin_hz=50, fmax_hz=11_000, scaling="median"
    ),
    scenes=Scenes(),
    postprocess=PostProcess(neighbour_sum=False),
)
laptop_distilled = replace(laptop, needs_teacher=True)
birdclef = replace(laptop, group_by_recordist=True, folds="all")
