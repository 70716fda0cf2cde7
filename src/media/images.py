"""Read users' photos, upright and in 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..common.boxes import Box
from ..errors import first_line

PHOTO_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif",
    ".hif",
)  # fmt: skip
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")  # not EPS, which Pillow hands to Ghostscript
MAX_PIXELS = 120_000_000
TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels, the limit; shrink or split it"
BEHIND_TRANSPARENT = (128, 128, 128)


class UnreadableImage(Exception):
    """A photo or video with no usable image. The message is the cause, in plain words."""


def read_photo(path: Path, min_px: int | None = None) -> Image.Image:
    """With `min_px`, a large one may be shrunk by a whole factor, but its shorter side not below that."""
    with _opened(path) as image:
        if min_px:
            image.draft("RGB", (min_px, min_px))  # a JPEG is then decoded at that size, many times faster
        ImageOps.exif_transpose(image, in_place=True)
        upright = _as_rgb(image)
    factor = min(upright.size) // min_px if min_px else 1
    return upright.reduce(factor) if factor > 1 else upright


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height, without decoding."""
    with _opened(path) as image:
        # Pillow's TIFF reader has turned the size already.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size[::-1] if turned else image.size


def read_exif(path: Path) -> tuple[dict[int, Any], dict[int, Any]]:
    """The camera's tags, and those of its GPS."""
    with _opened(path) as image:
        exif = image.getexif()
        return exif.get_ifd(ExifTags.IFD.Exif), exif.get_ifd(ExifTags.IFD.GPSInfo)


def as_array(
    image: Image.Image,
    size: tuple[int, int],
    box: Box | None = None,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> np.ndarray:
    """The image, or a `box` of it, stretched to `size`: bytes (3, height, width)."""
    shrunk = image.resize(size, resample, box, reducing_gap=3)
    return np.ascontiguousarray(np.asarray(shrunk).transpose(2, 0, 1))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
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
    """By content, since a phone's HEIC is often renamed to .jpg."""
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
        backdrop = Image.new("RGB", image.size, BEHIND_TRANSPARENT)
        image = image.convert("RGBA")
        backdrop.paste(image, mask=image)
        return backdrop
    return image if image.mode == "RGB" else image.convert("RGB")
