"""Visits: birds that are followed through bursts and clips, and named once."""

from pathlib import Path

import numpy as np
import pytest
from generated_media import COLOURS, photo, save, write_video
from helpers import rows_of, write
from PIL import Image, ImageDraw
from PIL.ExifTags import IFD, Base

from fieldmark.common.boxes import Boxes

PERSON = (250, 150, 250)
LEFT = (18, 10, 68, 60)
RIGHT = (118, 10, 168, 60)


def view(left=None, right=None):
    picture = photo(None, None, (192, 72))
    for name, box in ((left, LEFT), (right, RIGHT)):
        if name:
            ImageDraw.Draw(picture).ellipse(box, COLOURS.get(name, PERSON))
    return picture


def shoot(name, time, *birds):
    exif = Image.Exif()
    exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = f"2024:05:01 {time}"
    save(view(*birds), f"feeder/{name}.jpg", exif=exif, quality=95)


class Discs:
    """A detector that gives each disc two boxes, as DETR often does, and takes a person for a bird too."""

    name = "discs"
    size_px = 64
    batch_size = 1
    images = 0

    def find_in_batch(self, images):
        self.images += len(images)
        return list(map(self.find, images))

    def find(self, image):
        rows = []
        for box in (LEFT, RIGHT):
            colour = np.array(image.getpixel((box[0] + 25, 35)))
            if np.abs(colour - image.getpixel((95, 2))).max() > 40:
                rows += [(*box, 0.95, 0), (*np.add(box, (8, 8, -12, -12)), 0.7, 0)]
                rows += [(*box, 0.9, 1)] * bool(np.abs(colour - PERSON).max() < 20)
        table = np.array(sorted(rows, key=lambda row: -row[4]), float).reshape(-1, 6)
        return Boxes(table[:, :4], table[:, 4], table[:, 5].astype(int), ("bird", "person"))


@pytest.fixture
def detector(monkeypatch):
    discs = Discs()
    monkeypatch.setattr("fieldmark.detect.open_detector", lambda *arguments, **options: discs)
    return discs


@pytest.fixture
def visits(run, fused_export, detector):
    def listed(*flags):
        run("detect", "feeder", "--model", "some/detector", "--model", fused_export, "--out", "found", *flags)
        return [
            (row["species_code"], row["start"][11:], row["end"][11:], row["most_birds"])
            for row in rows_of("found/visits.csv")
        ]

    return listed


def test_bursts_and_clips_give_each_visit_once_in_order_of_time(visits):
    for second in range(3):
        shoot(f"z{second}", f"07:00:0{second}", "booming", "booming" if second == 1 else None)
        shoot(f"a{second}", f"09:30:0{second}", "booming", "falling")
    shoot("back_soon", "07:00:40", None, "booming")
    shoot("empty", "08:00:00")
    write_video("feeder/20240501_081500.mp4", [view()] * 20 + [view("honking")] * 30 + [view()] * 10)
    write("feeder/broken.jpg", "x")
    assert sorted(visits(), key=lambda visit: (visit[1], visit[0])) == [
        ("booming", "07:00:00", "07:00:40", "2"),
        ("honking", "08:15:02", "08:15:04", "1"),
        ("booming", "09:30:00", "09:30:02", "1"),
        ("falling", "09:30:00", "09:30:02", "1"),
    ]
    assert len(rows_of("found/boxes.csv")) == 14
    assert all(Path("found", row["picture"]).is_file() for row in rows_of("found/visits.csv"))
    assert "4 visits" in Path("found/visits.html").read_text()


def test_another_bird_on_the_same_perch_is_another_visit(visits):
    for second, bird in enumerate(["booming"] * 4 + ["falling"] * 3):
        shoot(second, f"07:00:0{second}", bird)
    assert visits() == [("booming", "07:00:00", "07:00:03", "1"), ("falling", "07:00:04", "07:00:06", "1")]


def test_one_mistaken_frame_is_no_visit(visits):
    for second, bird in enumerate(["booming", "booming", "falling", "booming", "booming"]):
        shoot(second, f"07:00:0{second}", bird)
    assert visits() == [("booming", "07:00:00", "07:00:04", "1")]


def test_an_unchanged_view_needs_no_network(visits, detector):
    write_video("feeder/still.mp4", [view()] * 50 + [view("booming")] * 30 + [view()] * 50)
    assert visits() == [("booming", "", "", "1")]
    assert detector.images == 2


def test_a_person_is_neither_cropped_nor_drawn(visits):
    shoot("both", "07:00:00", "booming", "person")
    assert [visit[0] for visit in visits("--crops")] == ["booming"]
    pictures = list(Path("found").rglob("*.jpg"))
    assert len(pictures) == 3
    for path in pictures:
        assert np.abs(np.asarray(Image.open(path), int) - PERSON).max(axis=2).min() > 30


def test_a_file_name_stays_text_in_the_page(visits):
    save(view("booming"), "feeder/<b>.jpg")
    visits()
    page = Path("found/visits.html").read_text()
    assert "&lt;b&gt;.jpg" in page
    assert "<b>.jpg" not in page
