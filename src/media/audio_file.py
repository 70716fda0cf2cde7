"""Open a user's audio file, and tell a file that is damaged from one that the system failed to read."""

import errno
import re
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import av

from .chunks import Layout, dialect_of, read_layout

WAV_PACKET_BYTES = 1 << 16
OGG_PAGE_BYTES = 1 << 16  # at most
# Only real audio containers: a playlist renamed to .mp3 would make FFmpeg open other files.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,aac,aiff,asf,matroska,caf,amr,avi,mpegts,mpeg,flv,au,wv,ape,tta,ac3"
AUDIO_SIGNATURE = re.compile(
    rb"fLaC[\0\x80]|OggS\0.{22,40}(?:\x01vorbis|OpusHead|\x7fFLAC)|ID3[\2-\4]\0|\xff[\xf2\xf3\xfa\xfb][\x10-\xef]"
    rb"|caff\0\x01|#!AMR|....ftyp(?:M4[ABV] |mp4|iso|qt  |3gp)|\.snd|wvpk|MAC |TTA1|WAac|RIFF....AVI "
    rb"|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|\xff[\xf1\xf9\xfc\xfd]|NIST_1A|Creative Voice|DSD |\.SoX|tBaK|MPCK",
    re.DOTALL,
)
W4V_FORMAT = b"AW"
HEADERLESS_SUFFIXES = (".sud", ".raw", ".pcm", ".gsm", ".dss", ".ds2")
# av 18 fails on tags that are not UTF-8 unless told otherwise; av 19 refuses the argument.
OPEN_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
# Some options are for WAV alone, and av 19 remarks on that for every other file.
warnings.filterwarnings("ignore", "The demuxer did not use these options")


class UnreadableAudio(Exception):
    """A file with no usable sound. The message is the cause, in plain words."""


class ReadFailure(UnreadableAudio):
    """The system failed to read a file, which may be whole. It is worth trying again."""


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for a writer
            raise UnreadableAudio("it is a pipe, a device or a folder, not a file")
        if not status.st_size:
            raise UnreadableAudio("the file is empty")
        file = path.open("rb")
    except OSError as error:
        raise ReadFailure(f"it cannot be opened ({error.strerror or error})") from None
    try:
        with file:
            yield file
    except OSError as error:
        if error.errno == errno.EINVAL:  # a seek to where no file can reach
            raise UnreadableAudio("it is too damaged to read") from None
        raise ReadFailure(f"reading it failed ({error.strerror or error})") from None


@contextmanager
def open_container(file: BinaryIO) -> Iterator[av.container.InputContainer]:
    """FFmpeg's view of a file from `open_file`."""
    # Left alone, FFmpeg searches 32 packets for a surround stream in disguise.
    options = {"format_whitelist": CONTAINERS, "max_size": str(WAV_PACKET_BYTES), "max_probe_packets": "1"}
    if (layout := read_layout(file)) and layout.uncounted > 0:
        options["ignore_length"] = "1"
    file.seek(0)
    try:
        # Through a file object, a read error stays an OSError of Python's, apart from FFmpeg's errors about damage.
        # It must be the built-in one: Ctrl-C would be lost inside a `read` that is written in Python.
        container = av.open(file, "r", container_options=options, **OPEN_OPTIONS)
    except av.FFmpegError:
        raise UnreadableAudio("it is not audio, or too damaged to open") from None
    with container:
        yield container


def refuse_proprietary(file: BinaryIO, layout: Layout | None) -> None:
    """Say how to convert the compressed formats of Song Meters, which only their maker's programs read."""
    file.seek(0)
    if file.read(4) == b"WAac" or (layout and layout.metadata.get(b"fmt ", b"").startswith(W4V_FORMAT)):
        raise UnreadableAudio("it is in Wildlife Acoustics' W4V or WAC format; convert it to WAV with Kaleidoscope")


def looks_like_audio(path: Path) -> bool:
    """By its first bytes, for a file whose name does not tell."""
    try:
        with open_file(path) as file:
            head = file.read(128)
    except UnreadableAudio:
        return False
    return bool(dialect_of(head) or AUDIO_SIGNATURE.match(head)) or path.suffix.lower() in HEADERLESS_SUFFIXES


def stated_seconds(path: Path) -> float:
    """The length that a file claims, for estimates only. 0 if it claims none or cannot be opened."""
    try:
        with open_file(path) as file:
            if (layout := read_layout(file)) and layout.pcm:
                return layout.size // layout.pcm.frame_bytes / layout.pcm.rate_hz
            with open_container(file) as container:
                return max(container.duration or 0, 0) / av.time_base
    except UnreadableAudio:
        return 0.0


def ogg_is_cut(file: BinaryIO) -> bool:
    """Ogg states no length. A whole file ends with a whole page, and a recorder marks that as the last."""
    file.seek(max(file.seek(0, 2) - OGG_PAGE_BYTES, 0))
    _, found, page = file.read().rpartition(b"OggS\0")
    if not found or len(page) < 22:
        return True
    segments = page[21]
    return not page[0] & 4 or len(page) < 22 + segments + sum(page[22 : 22 + segments])


def length_is_a_guess(file: BinaryIO, container_name: str) -> bool:
    """Bare streams state no length, and FFmpeg estimates one from the first frames' bit rate."""
    if container_name != "mp3":
        return container_name in ("aac", "avi", "mpegts", "mpeg", "flv")
    file.seek(0)
    head = file.read(1 << 16)
    return b"Xing" not in head and b"Info" not in head
