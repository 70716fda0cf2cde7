"""Photos and videos as people have them."""

from pathlib import Path

import numpy as np
import pytest
from generated_media import photo, save, write_video
from helpers import chorus, write
from PIL import Image

from fieldmark.media import video
from fieldmark.media.audio import Decoder
from fieldmark.media.images import UnreadableImage, read_photo, upright_size
from fieldmark.media.video import Frames, evenly

UPRIGHT = photo((220, 30, 30), (5, 5, 40, 30))
STORED_AS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # EXIF orientation: the transposition that it undoes


def distance(first, second):
    assert (first.size, first.mode) == (second.size, "RGB")
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"))).mean()


@pytest.mark.parametrize("suffix", ["JPG", "png", "tif", "webp"])
def test_every_exif_orientation_is_undone(suffix):
    for orientation, turn in STORED_AS.items():
        (exif := Image.Exif())[0x0112] = orientation
        path = save(UPRIGHT.transpose(turn), f"{orientation}.{suffix}", exif=exif)
        assert distance(read_photo(path), UPRIGHT) < 3
        assert upright_size(path) == UPRIGHT.size


def test_heic_is_read_upright_under_any_name_and_a_cut_one_says_so():
    content = Path(__file__).with_name("turned.heic").read_bytes()  # UPRIGHT, on its side, as a phone stores it
    for path in (Path("IMG_0001.HEIC"), Path("renamed.jpg")):
        path.write_bytes(content)
        assert distance(read_photo(path), UPRIGHT) < 3
        assert distance(read_photo(path, 36), UPRIGHT.reduce(2)) < 3
        assert upright_size(path) == UPRIGHT.size
    Path("cut.heic").write_bytes(content[:-200])
    with pytest.raises(UnreadableImage, match="damaged"):
        read_photo(Path("cut.heic"))


def test_every_mode_gives_the_same_colours():
    grey = UPRIGHT.convert("L")
    assert distance(read_photo(save(Image.fromarray(np.asarray(grey, np.uint16) * 257), "deep.png")), grey) == 0
    assert distance(read_photo(save(grey, "grey.png")), grey) == 0
    for mode, suffix in (("CMYK", "jpg"), ("RGBA", "png")):
        assert distance(read_photo(save(UPRIGHT.convert(mode), f"x.{suffix}")), UPRIGHT) < 3
    assert read_photo(save(Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "clear.png")).getpixel((0, 0)) == (128,) * 3


def test_bad_photos_name_their_cause():
    Path("cut.jpg").write_bytes(save(UPRIGHT, "x.jpg").read_bytes()[:700])
    causes = {
        "damaged": Path("cut.jpg"), "empty": write("empty.png", ""), "not an image": write("page.jpg", "<html>"),
        "120 million pixels": save(Image.new("1", (12_000, 11_000)), "huge.png"), "cannot be opened": Path("gone.jpg"),
    }  # fmt: skip
    for cause, path in causes.items():
        with pytest.raises(UnreadableImage, match=cause):
            read_photo(path)


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_display_matrix_is_obeyed(degrees):
    path = write_video("phone.MOV", [UPRIGHT.rotate(-degrees, expand=True)] * 3, rotation=degrees)
    assert distance(next(iter(Frames(path, lambda seconds: [0])))[1], UPRIGHT) < 4


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "mts"])
def test_frames_are_the_ones_at_their_times_whatever_the_frame_rate(suffix):
    times_ms = np.cumsum(np.r_[0, np.random.default_rng(0).choice([40, 200], 99)]).tolist()
    path = write_video(
        f"x.{suffix}", [Image.new("RGB", (32, 32), (20 + 2 * at,) * 3) for at in range(100)], times_ms=times_ms
    )
    frames = Frames(path, lambda seconds: evenly(6, seconds))
    seconds, greys = np.array([(at_s, picture.getpixel((9, 9))[1]) for at_s, picture in frames]).T
    assert seconds == pytest.approx(evenly(6, times_ms[-1] / 1000), abs=0.75)
    assert greys == pytest.approx(20 + 2 * np.interp(seconds * 1000, times_ms, range(100)), abs=3)
    assert frames.problem == ""


def test_a_long_video_is_hardly_decoded_and_a_cut_one_says_so(monkeypatch):
    path, packets = write_video("long.mp4", [UPRIGHT] * 1500, options={"movflags": "faststart"}), []
    decoded = video.Frames._decoded
    monkeypatch.setattr(video.Frames, "_decoded", lambda *arguments: packets.append(1) or decoded(*arguments))
    assert len(list(Frames(path, lambda seconds: evenly(5, seconds)))) == 5
    assert len(packets) < 30
    path.write_bytes(path.read_bytes()[:-8000])
    assert len(list(frames := Frames(path, lambda seconds: evenly(5, seconds)))) == 5
    assert "cut short" in frames.problem


@pytest.mark.parametrize("suffix", ["avi", "mts", "mkv", "mov"])
def test_the_sound_of_every_kind_of_video_is_read(suffix):
    decoder = Decoder(write_video(f"x.{suffix}", [UPRIGHT] * 50, chorus((0,))), 16_000)
    assert sum(map(len, decoder)) == pytest.approx(80_000, rel=0.05)
    assert decoder.problem == ""
