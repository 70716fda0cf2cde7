"""The generated sound and pictures that the fixtures are made from. A species is a tune, a colour and a disc."""

import json
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image, ImageDraw

RATE_HZ = 8000
WINDOW_S = 5
MODIFIED_S = 1_717_200_000  # a whole second, which archives and file systems keep exactly
TUNES_HZ = {"booming": (450, 380), "rising": (1200, 2400), "whistling": (3200, 3200)}
COLOURS = {"booming": (220, 30, 30), "rising": (30, 30, 220), "whistling": (230, 220, 30)}
CODES = list(TUNES_HZ)


def write(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def sound(singers, rng):
    """A window for each letter: a species' first letter, or - for none. Few levels of sample keep the archive small."""
    windows = rng.normal(0, 0.6, (len(singers), WINDOW_S * RATE_HZ))
    for window, letter in zip(windows, singers, strict=True):
        for code in (code for code in CODES if code[0] == letter):
            pitch_hz = np.linspace(*TUNES_HZ[code], RATE_HZ // 3) * rng.uniform(0.95, 1.05)
            note = rng.uniform(3, 9) * np.sin(2 * np.pi * np.cumsum(pitch_hz) / RATE_HZ) * np.hanning(len(pitch_hz))
            for start_s in (0.2, 0.7, rng.uniform(1.5, 3), rng.uniform(3.5, 4.5)):
                window[round(start_s * RATE_HZ) :][: len(note)] += note
    return windows.ravel().round() / 128


def write_sound(path, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE_HZ)


def photo(colour, box):
    picture = Image.new("RGB", (96, 72), (70, 110, 70))
    if box:
        ImageDraw.Draw(picture).ellipse(box, colour)
    return picture


def save(picture, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def write_video(path, picture, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", 10, width=picture.width, height=picture.height)
        audio = file.add_stream("aac", RATE_HZ, layout="mono")
        for number in range(5):
            frame = av.VideoFrame.from_image(picture)
            frame.pts = number
            frame.time_base = Fraction(1, 10)
            file.mux(video.encode(frame))
        file.mux(video.encode(None))
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "fltp", "mono")
        frame.sample_rate = RATE_HZ
        frame.pts = 0
        file.mux(audio.encode(frame) + audio.encode(None))


def write_cornell(folder, rng):
    recordings = ["ebird_code,filename,species,sci_name"]
    for code in CODES:
        for number in range(4):
            samples = sound(code[0] + "-", rng)[: (WINDOW_S + number % 2) * RATE_HZ]
            write_sound(folder / f"audio/{code}/{code}{number}.wav", samples)
            recordings.append(f"{code},{code}{number}.wav,{code.title()} Demobird,Avis {code}")
    write(folder / "train.csv", *recordings)
    write_sound(folder / "background/noise.wav", sound("-", rng))
    rows = ["site,row_id,seconds,audio_id"]
    solution = ["row_id,birds"]
    for number, singers in enumerate(("b-r", "rw-", "-wb")):
        write_sound(folder / f"test_audio/scape{number}.wav", sound(singers, rng))
        for window, letter in enumerate(singers, 1):
            row_id = f"site_1_scape{number}_{window * WINDOW_S}"
            rows.append(f"site_1,{row_id},{window * WINDOW_S},scape{number}")
            solution.append(f"{row_id},{next((code for code in CODES if code[0] == letter), 'nocall')}")
    write(folder / "test.csv", *rows)
    write(folder / "solution.csv", *solution)


def write_drive(folder, rng):
    """Three sites, a file without a clock time, one that is cut short and one that is no audio."""
    for name, singers in {
        "pond/card1/20240502_035955.WAV": "bbr",
        "pond/20240504_120000.WAV": "w-b",
        "hill/H_20240501_053000.wav": "rb-",
        "hill/H_20240502_053000.wav": "brr",
        "étang/no clock.wav": "wr",
    }.items():
        write_sound(folder / name, sound(singers, rng))
    cut = folder / "hill/H_20240502_053000.wav"
    cut.write_bytes(cut.read_bytes()[: -4 * 2 * RATE_HZ])
    write(folder / "hill/broken.wav", "no audio")
    for file in folder.rglob("*.*"):
        os.utime(file, (MODIFIED_S, MODIFIED_S))


def write_ssw60(folder, rng):
    write(folder / "taxa.csv", "label,species_code", *(f"{at},{code}" for at, code in enumerate(CODES)))
    for part in ("images_inat", "audio_ml", "video_ml"):
        write(folder / f"{part}.csv", "asset_id,label,split", *(f"{at},{at % 3},train" for at in range(9)))
    for number, code in enumerate(CODES * 3):
        picture = photo(COLOURS[code], (15 + number, 10, 65 + number, 60))
        save(picture, folder / f"images_inat/{number}.jpg")
        write_sound(folder / f"audio_ml/{number}.wav", sound(code[0], rng))
        write_video(folder / f"video_ml/{number}.mp4", picture, sound(code[0], rng))


def write_media(folder, rng):
    """A folder for each species. The video shows one species and sounds like another."""
    for code, colour in COLOURS.items():
        save(photo(colour, (20, 10, 70, 60)), folder / code / "photo.png")
    write_video(folder / "booming/video.mp4", photo(COLOURS["booming"], (18, 10, 68, 60)), sound("w", rng))
    write_sound(folder / "rising/song.wav", sound("r", rng))


def write_coco(folder, split, count, rng):
    """Every fifth photo has no bird."""
    images = []
    boxes = []
    for number in range(count):
        side = int(rng.integers(28, 50))
        x, y = rng.integers(0, (96 - side, 72 - side)).tolist()
        has_bird = number % 5 != 0
        save(
            photo(COLOURS["booming"], (x, y, x + side, y + side) if has_bird else None),
            folder / f"{split}/{number}.png",
        )
        images.append({"id": number + 1, "file_name": f"{number}.png", "width": 96, "height": 72})
        if has_bird:
            boxes.append({"id": number, "image_id": number + 1, "category_id": 16, "bbox": [x, y, side, side]})
    categories = [{"id": 16, "name": "bird"}]
    write(folder / f"{split}.json", json.dumps({"images": images, "annotations": boxes, "categories": categories}))
