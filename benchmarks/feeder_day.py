"""How well `detect` lists the visits of a composed day at a feeder, and what that costs.

python benchmarks/feeder_day.py --birds cub20/test --scene VIDEO --model DETECTOR --model IMAGE_MODEL [--out DIR]

Real photos of birds are laid over one still, blurred view, with sensor noise, and drift and hop. The day has bursts of
photos, clips, pairs of birds, and empty photos and clips. A visit is found if exactly one row has its species, and
starts within 5 s of it.
"""

import argparse
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from measure import fieldmark
from PIL import ExifTags, Image, ImageDraw, ImageFilter

from fieldmark.detect import DetectResult
from fieldmark.media.images import read_photo
from fieldmark.media.video import Frames

SIZE = (1280, 720)
CLIP_S = 15
FRAMES_PER_S = 5
BURST = 3
Bird = tuple[Image.Image, Image.Image, np.ndarray]  # a photo, its mask, and its top left corner


def as_bird(path: Path, side: int, rng: np.random.Generator) -> Bird:
    photo = read_photo(path)
    scale = rng.uniform(380, 520) / max(photo.size)
    photo = photo.resize((round(photo.width * scale), round(photo.height * scale)))
    mask = Image.new("L", photo.size)
    ImageDraw.Draw(mask).rectangle((12, 12, photo.width - 12, photo.height - 12), 255)
    corner = np.array([60 + 620 * side, rng.uniform(20, SIZE[1] - photo.height - 20)])
    return photo, mask.filter(ImageFilter.GaussianBlur(8)), corner


def frame(scene: Image.Image, birds: list[Bird], rng: np.random.Generator) -> Image.Image:
    image = scene.copy()
    for photo, mask, corner in birds:
        corner += rng.normal(0, 25 if rng.random() < 0.1 else 2, 2)
        image.paste(photo, tuple(corner.astype(int).tolist()), mask)
    return Image.fromarray(
        (np.asarray(image) + rng.integers(-3, 4, (SIZE[1], SIZE[0], 1))).clip(0, 255).astype(np.uint8)
    )


def compose(folder: Path, photos: Path, scene: Image.Image, events: int) -> tuple[list[tuple[str, datetime]], int]:
    """Write the day's files, and return each visit's species and start, and the seconds of video."""
    rng = np.random.default_rng(0)
    species = sorted(path for path in photos.iterdir() if path.is_dir())
    folder.mkdir(parents=True)
    visits = []
    video_s = 0
    for number in range(events):
        time = datetime(2024, 5, 1, 6) + timedelta(minutes=number * 720 / events)
        kinds = [species[row] for row in rng.choice(len(species), (1, 1, 0, 1, 2)[number % 5], replace=False)]
        birds = [as_bird(rng.choice(sorted(kind.iterdir())), side, rng) for side, kind in enumerate(kinds)]
        arrives_s = 0 if number % 2 else 3
        visits += [(kind.name, time + timedelta(seconds=arrives_s)) for kind in kinds]
        if number % 2:
            for shot in range(BURST):
                exif = Image.Exif()
                taken = f"{time + timedelta(seconds=shot):%Y:%m:%d %H:%M:%S}"
                exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
                frame(scene, birds, rng).save(folder / f"IMG_{number:03d}{shot}.jpg", exif=exif, quality=90)
            continue
        video_s += CLIP_S
        with av.open(str(folder / f"{time:%Y%m%d_%H%M%S}.mp4"), "w") as file:
            stream = file.add_stream("libx264", FRAMES_PER_S, {"preset": "ultrafast"}, width=SIZE[0], height=SIZE[1])
            for index in range(CLIP_S * FRAMES_PER_S):
                present = birds if arrives_s <= index / FRAMES_PER_S < CLIP_S - 5 else []
                file.mux(stream.encode(av.VideoFrame.from_image(frame(scene, present, rng))))
            file.mux(stream.encode(None))
    return visits, video_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--birds", "--scene"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--events", type=int, default=40)
    parser.add_argument("--out", type=Path, help="keep the day and the results here")
    given = parser.parse_args()
    _, first = next(iter(Frames(given.scene, lambda _: [0])))
    scene = first.crop((0, 0, first.width // 4, first.height // 4)).resize(SIZE).filter(ImageFilter.GaussianBlur(6))
    with TemporaryDirectory() as scratch:
        folder = given.out or Path(scratch)
        truth, video_s = compose(folder / "feeder", given.birds, scene, given.events)
        models = [part for model in given.model for part in ("--model", model)]
        cost = fieldmark("detect", folder / "feeder", *models, "--out", folder / "found")
        listed = DetectResult(folder / "found").visits
    named = listed[listed.species_code != ""]
    hits = [
        [
            row.Index
            for row in named.itertuples()
            if row.species_code == code and abs(datetime.fromisoformat(row.start) - start).total_seconds() <= 5
        ]
        for code, start in truth
    ]
    wrong = named.drop([row for rows in hits for row in rows[:1]])
    print(
        f"{sum(len(rows) == 1 for rows in hits)} of {len(truth)} visits were found once, with their species and start"
    )
    print(
        f"{len(wrong)} of the {len(named)} named visits are false, {(wrong.unsure == 'no').sum()} of them marked sure"
    )
    print(f"{len(listed) - len(named)} more are listed as unknown birds")
    print(f"{cost.cpu_s:.0f} CPU s and {cost.peak_mb:.0f} MB, for {video_s} s of video and the photos")


if __name__ == "__main__":
    main()
