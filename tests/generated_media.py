"""Generated photos and videos, in which a species is a colour and a bird is a disc."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from helpers import RATE_HZ, chorus, write, write_sound
from PIL import Image, ImageDraw

COLOURS = {"booming": (220, 30, 30), "falling": (30, 30, 220), "honking": (230, 220, 30)}
SMALL_SIGHT = [
    "--set", "sight.backbone=test_vit", "sight.pretrained=false", "sight.size_px=64", "sight.epochs=1", "frames=2",
]  # fmt: skip
SMALL_SOUND = [
    "sound.backbone=test_resnet", "sound.pretrained=false", "sound.drop_stages=2", "sound.neck=32", "sound.epochs=2",
    "sound.scenes.per_epoch=128", "sound.batch_size=8", "sound.front_end.hop=2048", "sound.front_end.n_mels=32",
    "finetune_epochs=1",
]  # fmt: skip
SMALL_DETECTOR = [
    "--set", "backbone=test_resnet", "pretrained=false", "frozen_stages=0", "size_px=64", "width=32", "queries=10",
    "decoder_layers=1", "backbone_rate_share=0.5", "flip_tta=true",
]  # fmt: skip


def photo(colour, box=(20, 10, 70, 60), size=(96, 72)):
    picture = Image.new("RGB", size, (70, 110, 70))
    if box:
        ImageDraw.Draw(picture).ellipse(box, colour)
    return picture


def save(picture, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    return Path(path)


def write_video(path, pictures, sound=None, *, times_ms=None, rotation=0, options=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as file:
        video = file.add_stream(
            "libx264", 10, {"g": "30", "preset": "veryfast"}, width=pictures[0].width, height=pictures[0].height
        )
        video.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            video.set_display_rotation(rotation)
        audio = None if sound is None else file.add_stream("aac", RATE_HZ, layout="mono")
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = times_ms[number] if times_ms else 100 * number, Fraction(1, 1000)
            file.mux(video.encode(frame))
        file.mux(video.encode(None))
        if audio:
            frame = av.AudioFrame.from_ndarray(sound.astype(np.float32)[None], "fltp", "mono")
            frame.sample_rate, frame.pts = RATE_HZ, 0
            file.mux(audio.encode(frame) + audio.encode(None))
    return Path(path)


def write_ssw60(folder):
    """Assets 0 to 8 are for training, and 9 to 11 for testing."""
    write(folder / "taxa.csv", "label,species_code\n" + "".join(f"{at},{code}\n" for at, code in enumerate(COLOURS)))
    rows = [f"{number},{number % 3},{'train' if number < 9 else 'test'}\n" for number in range(12)]
    for part in ("images_inat", "audio_ml", "video_ml"):
        write(folder / f"{part}.csv", "asset_id,label,split\n" + "".join(rows))
    for number, song in enumerate(np.split(chorus([0, 1, 2] * 4), 12)):
        picture = photo(list(COLOURS.values())[number % 3], (15 + number, 10, 65 + number, 60))
        save(picture, folder / f"images_inat/{number}.jpg")
        write_sound(folder / f"audio_ml/{number}.wav", song, RATE_HZ)
        write_video(folder / f"video_ml/{number}.mp4", [picture] * 5, None if number in (8, 11) else song)
    return folder


def write_coco(folder, split, count, seed=0):
    """Every fifth photo has no bird."""
    rng, images, boxes = np.random.default_rng(seed), [], []
    for number in range(count):
        side = int(rng.integers(28, 50))
        x, y = rng.integers(0, (96 - side, 72 - side)).tolist()
        save(
            photo(COLOURS["booming"], (x, y, x + side, y + side) if number % 5 else None),
            folder / f"{split}/{number}.png",
        )
        images.append({"id": number + 100, "file_name": f"{number}.png", "width": 96, "height": 72})
        box = {"id": number, "image_id": number + 100, "category_id": 16, "bbox": [x, y, side, side]}
        boxes += [box | {"attributes": {"occluded": number % 2}}] * bool(number % 5)
    document = {"images": images, "annotations": boxes, "categories": [{"id": 16, "name": "bird"}]}
    return write(folder / f"{split}.json", json.dumps(document))


def write_detector(folder, architecture):
    """A tiny detector of cats and birds with random weights, as transformers publishes one."""
    import torch
    import transformers

    stages = {"hidden_sizes": [8, 8, 8, 8], "depths": [1] * 4, "embedding_size": 8, "out_indices": [2, 3, 4]}
    sizes = {"d_model": 32, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3, "num_queries": 10}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    backbone = transformers.AutoConfig.for_model("resnet" if architecture == "detr" else "rt_detr_resnet", **stages)
    config = transformers.AutoConfig.for_model(
        architecture, backbone_config=backbone, id2label={0: "cat", 1: "bird"}, **sizes
    )
    torch.manual_seed(0)
    detector = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        for module in detector.modules():  # wide enough for the answers to depend on the photo
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.BatchNorm2d | torch.nn.Embedding):
                module.reset_parameters()
        if architecture == "detr":
            detector.class_labels_classifier.bias[1] = 2
    detector.save_pretrained(folder)
    size = {"shortest_edge": 64} if architecture == "detr" else {"height": 64, "width": 64}
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"size": size}))
