"""Named run configurations: a variable's name is its `--config` name. docs/configs.md lists the fields."""

from dataclasses import replace

from fieldmark import (
    AudioConfig,
    AudiovisualConfig,
    Augment,
    BoxAugment,
    DetectorConfig,
    FrontEnd,
    PostProcess,
    Scenes,
    Sight,
    Soundscapes,
)

# The third-place Cornell Birdcall solution. Fields left out have the published values as defaults.
resnext50_extra = AudioConfig(
    backbone="resnext50_32x4d.tv_in1k", epochs=30, batch_size=64, learning_rate=1e-3, extra=True
)
resnext101_extra = AudioConfig(
    backbone="resnext101_32x8d.fb_wsl_ig1b_ft_in1k", epochs=30, batch_size=32, learning_rate=5e-4, extra=True
)
resnest50_mixup5 = AudioConfig(backbone="resnest50_fast_1s1x64d", epochs=40, batch_size=64, learning_rate=1e-3)
resnest50_conf = replace(resnest50_mixup5, confidence_from="resnest50_mixup5")

# The same recipe on a small network: the baseline that other recipes are measured against.
resnet18_cornell = replace(resnext50_extra, backbone="timm/resnet18.a1_in1k", epochs=40)

# The published recipe on BirdNET v2.4's own weights, which are non-commercial.
finetune = AudioConfig(
    backbone="birdnet-2.4",
    frozen_stages=2,
    precision="fp32",
    epochs=7,
    batch_size=16,
    learning_rate=2e-3,
    backbone_rate_share=0.25,
    max_gradient_norm=1.0,
    extra="auto",
    confidence_from="backbone",
    negative_share=0.2,
    postprocess=PostProcess(threshold=0.8, neighbour_sum=False),
)

# Fine-tune BirdNET on your own soundscapes or scan, with or without labels. It keeps all of BirdNET's classes.
finetune_field = replace(
    finetune,
    data_kind="soundscapes",
    all_classes=True,
    anchor_weight=0.2,
    epochs=1,
    learning_rate=1e-2,
    backbone_rate_share=0.1,
    n_folds=4,
    refit_epochs=0,
    extra=False,
    confidence_from=None,
    negative_share=0,
    soundscapes=Soundscapes(teacher_share=0, stretch=0.05, mix_p=0.8, decoy_p=0.12),
    postprocess=PostProcess(threshold=0.25, neighbour_sum=False),
)

# Like finetune_field, but the network is pruned for your audio and outputs only the species that it is trained on.
finetune_slim = replace(
    finetune_field,
    slim=True,
    all_classes=False,
    frozen_stages=0,
    anchor_weight=0.15,
    epochs=2,
    refit_epochs=5,
    n_folds=5,
    folds=(0,),
    soundscapes=replace(finetune_field.soundscapes, mix_p=0.7, decoy_p=0.25, invented_share=0.85),
    postprocess=PostProcess(threshold=0.5, neighbour_sum=False),
)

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

# Our recipe for a CPU: one small network, trained on composed scenes.
laptop = AudioConfig(
    backbone="timm/resnet18.a1_in1k",
    drop_stages=1,
    neck=512,
    pooling="mean_max",
    epochs=22,
    batch_size=32,
    learning_rate=6e-3,
    backbone_rate_share=0.4,
    max_gradient_norm=1.0,
    warmup=0.05,
    weight_decay=0.05,
    folds=None,
    extra="auto",
    front_end=FrontEnd(rate_hz=24_000, n_fft=1024, hop=752, n_mels=64, fmin_hz=200, fmax_hz=10_500, scaling="median"),
    scenes=Scenes(),
    postprocess=PostProcess(threshold=0.65, smoothing=0.1, neighbour_sum=False),
)

# Like laptop, but trained for longer and distilled from the model that `--set teacher=MODEL` names.
laptop_distilled = replace(laptop, needs_teacher=True, epochs=34, soundscapes=Soundscapes(share=0.25))

# The laptop network on 3 s windows of your own soundscapes, labelled by people, by a teacher or by both.
laptop_field = replace(
    laptop,
    data_kind="soundscapes",
    epochs=38,
    loss="softened",
    schedule="cosine",
    weight_averaging=0.2,
    extra=False,
    front_end=replace(laptop.front_end, window_s=3, n_fft=768, hop=564),
    scenes=None,
    postprocess=PostProcess(neighbour_sum=False),
)

# For a GPU and BirdCLEF's data, following recent winners: train on scenes and on the competition's soundscapes.
birdclef = replace(
    laptop,
    backbone="timm/tf_efficientnet_b0.ns_jft_in1k",
    drop_stages=0,
    neck=0,
    head="attention",
    epochs=15,
    batch_size=64,
    learning_rate=3e-3,
    schedule="cosine",
    weight_averaging=0.2,
    labelled="auto",
    unlabelled="auto",
    folds="all",
    group_by_recordist=True,
    front_end=FrontEnd(rate_hz=32_000, n_fft=1024, hop=626, n_mels=128, fmin_hz=40, fmax_hz=15_000, scaling="median"),
    scenes=Scenes(per_epoch=24_000),
    soundscapes=Soundscapes(share=0.4, max_hours=200),
)

# SSW60's best published recipe: two ViT-B networks, and a weighted mean of their scores.
ssw60_vit_b = AudiovisualConfig(
    sight=Sight(backbone="google/vit-base-patch16-224"),
    sound=AudioConfig(
        backbone="google/vit-base-patch16-224",
        loss="softmax",
        learning_rate=1e-4,
        weight_decay=0.05,
        folds=None,
        front_end=FrontEnd(rate_hz=22_050, n_fft=1024, hop=276, fmax_hz=11_025),
        augment=Augment(background_p=0),
    ),
)

# A photo classifier for a CPU: a head on frozen features of the bird, trained on one folder of photos per species.
photos_laptop = AudiovisualConfig(
    sight=Sight(
        backbone="facebook/dinov2-small", frozen=True, zoom=True, unknown_share=0.02, epochs=10, learning_rate=0.002
    ),
    frames=4,
    fusion="calibrated",
)

# photos_laptop together with the laptop audio recipe, for data in SSW60's layout.
ssw60_laptop = replace(
    photos_laptop,
    sound=replace(laptop, epochs=6, front_end=replace(laptop.front_end, rate_hz=22_050, hop=690)),
    finetune_epochs=4,
    finetune_rate_share=0.7,
    use_reliable_audio=True,
)

# The published detector: RT-DETR with ResNet-50 from its COCO weights, with blur and branch augmentation.
rtdetr_r50_field = DetectorConfig()

# A narrow RT-DETR for a CPU, on the frozen backbone of DETR, which has learnt to find birds on COCO.
rtdetr_laptop = DetectorConfig(
    weights=None,
    backbone="facebook/detr-resnet-50",
    width=128,
    decoder_layers=2,
    queries=30,
    inference_queries=100,
    frozen_stages=4,
    size_px=320,
    matching="many",
    flip_tta=False,
    epochs=10,
    per_epoch=1536,
    batch_size=8,
    learning_rate=1e-3,
    backbone_rate_share=0.1,
    max_gradient_norm=1.0,
    weight_decay=0.05,
    augment=BoxAugment(colour_p=0.3, expand_p=0.3, expand_ratio=(1.0, 2.0), mosaic_p=0.4, blur=False, branches=False),
)
