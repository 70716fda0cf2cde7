"""Read users' photos upright and in 8-bit RGB, choose crops, and draw boxes."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps

from ..common.boxes import Box
from ..errors import first_line

PHOTO_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif",
    ".hif",
)  # fmt: skip
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")  # not EPS, which Pillow hands to Ghostscript
MAX_PIXELS = 120_000_000
TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels, the limit; shrink or split it"
BACKDROP_COLOUR = (128, 128, 128)

MARGIN = 1.08  # of the bird's longer side
MIN_SIDE = 0.15  # of the image's shorter side
MIN_SIMILARITY = 0.4  # of the highest similarity of any patch

LONGEST_PX = 1600
COLOUR = (255, 196, 0)


class UnreadableImage(Exception):
    """The error for a photo or video with no usable image. The message is the cause, in plain words."""


def read_photo(path: Path, min_px: int | None = None) -> Image.Image:
    """Read a photo as upright RGB. With `min_px`, shrink it by a whole factor that keeps its shorter side that long."""
    with _open_image(path) as image:
        if min_px:
            image.draft("RGB", (min_px, min_px))  # a JPEG is then decoded at that size, many times faster
        ImageOps.exif_transpose(image, in_place=True)
        upright = _as_rgb(image)
    factor = min(upright.size) // min_px if min_px else 1
    return upright.reduce(factor) if factor > 1 else upright


def upright_size(path: Path) -> tuple[int, int]:
    """Return a photo's width and height after EXIF rotation, without decoding it."""
    with _open_image(path) as image:
        # Pillow's TIFF reader has already rotated the size.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size[::-1] if turned else image.size


def read_exif(path: Path) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return a photo's EXIF camera tags and its GPS tags."""
    with _open_image(path) as image:
        exif = image.getexif()
        return exif.get_ifd(ExifTags.IFD.Exif), exif.get_ifd(ExifTags.IFD.GPSInfo)


def as_array(
    image: Image.Image,
    size: tuple[int, int],
    box: Box | None = None,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> np.ndarray:
    """Resize the image, or a `box` of it, to `size`, and return it as a uint8 array (3, height, width)."""
    shrunk = image.resize(size, resample, box, reducing_gap=3)
    return np.ascontiguousarray(np.asarray(shrunk).transpose(2, 0, 1))


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image with Pillow, and turn any error, including one raised in the block, into UnreadableImage."""
    try:
        if not path.stat().st_size:
            raise UnreadableImage("the file is empty")
        _register_heif_for(path)
        formats = [name for name in FORMATS if name in Image.registered_extensions().values()]
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(TOO_LARGE)
            yield image
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("it is not an image, or too damaged to open") from None
    except Exception as error:  # each decoder has its own errors
        cause = getattr(error, "strerror", None)
        raise UnreadableImage(
            f"it cannot be opened ({cause})" if cause else f"it is damaged ({first_line(error)})"
        ) from None


def _register_heif_for(path: Path) -> None:
    """Register Pillow's HEIF plugin if the file's first bytes call for it. Phones' HEIC is often renamed to .jpg."""
    with path.open("rb") as file:
        is_iso_media = file.read(8)[4:] == b"ftyp"
    if is_iso_media:
        from pi_heif import register_heif_opener

        register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would cut everything above 255 to white
        levels = np.nan_to_num(np.asarray(image, np.float32), copy=False)
        peak = levels.max()
        white = next((white for white in (1, 255, 4095, 65_535) if peak <= white), peak)
        image = Image.fromarray((levels * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        backdrop = Image.new("RGB", image.size, BACKDROP_COLOUR)
        image = image.convert("RGBA")
        backdrop.paste(image, mask=image)
        return backdrop
    return image if image.mode == "RGB" else image.convert("RGB")


def centre_box(size: tuple[int, int]) -> Box:
    """Return the largest square at the centre of an image of this size."""
    width, height = size
    side = min(size)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def bird_box(attention: np.ndarray, patches: np.ndarray, size: tuple[int, int]) -> Box:
    """Return a square around the connected patches that resemble the attended ones. Attention alone finds the head."""
    from scipy import ndimage  # slow to import

    centred = patches - np.median(patches, axis=(0, 1))
    similarity = centred @ np.tensordot(attention, centred, 2)
    regions, count = ndimage.label(similarity >= MIN_SIMILARITY * similarity.max(), np.ones((3, 3)))
    if not count:
        return centre_box(size)
    best = int(np.argmax(ndimage.sum_labels(attention, regions, range(1, count + 1))))
    rows, columns = ndimage.find_objects(regions)[best]
    x = size[0] / attention.shape[1]
    y = size[1] / attention.shape[0]
    return squared((columns.start * x, rows.start * y, columns.stop * x, rows.stop * y), size, MIN_SIDE * min(size))


def squared(box: Sequence[float], size: tuple[int, int], min_px: float = 16) -> Box:
    """Return a square around `box` with a margin, shifted into the image, and cropped only if larger than the image."""
    corners = np.reshape(box, (2, 2))
    sides = np.minimum(max(MARGIN * np.ptp(corners, axis=0).max(), min_px), size)
    top_left = np.clip(corners.mean(axis=0) - sides / 2, 0, size - sides)
    left, top, right, bottom = np.r_[top_left, np.minimum(top_left + sides, size)].tolist()
    return left, top, right, bottom


def without_people(image: Image.Image, people: np.ndarray, birds: np.ndarray) -> Image.Image:
    """Return the image with the boxes of `people` greyed out, except where those of `birds` lie."""
    if not len(people):
        return image
    covered = image.copy()
    for box in people.round().astype(int).tolist():
        covered.paste(BACKDROP_COLOUR, box)
    for box in birds.round().astype(int).tolist():
        covered.paste(image.crop(box), box)
    return covered


def with_boxes(image: Image.Image, corners: np.ndarray, captions: Sequence[str] = ()) -> Image.Image:
    """Return a copy of the image, at most `LONGEST_PX` long, with the boxes and their captions drawn on it."""
    from matplotlib import font_manager  # slow to import

    scale = min(LONGEST_PX / max(image.size), 1)
    drawn = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), reducing_gap=2)
    pen = ImageDraw.Draw(drawn)
    line_px = max(max(drawn.size) // 400, 2)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 6 * line_px)
    for box in (corners * scale).tolist():
        pen.rectangle(box, outline=COLOUR, width=line_px)
    for (left, top, _, _), caption in zip((corners * scale).tolist(), captions, strict=False):
        position = (max(min(left, drawn.width - font.getlength(caption)), 0), max(top - 7 * line_px, 0))
        pen.rectangle(pen.textbbox(position, caption, font), COLOUR)
        pen.text(position, caption, "black", font)
    return drawn
