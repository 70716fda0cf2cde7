"""Read selected frames of users' videos, turned upright, while decoding as few other frames as possible."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from .audio_file import OPEN_OPTIONS
from .images import MAX_PIXELS, TOO_LARGE, UnreadableImage, read_photo

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".3gp", ".flv",
)  # fmt: skip
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,flv"  # no playlists, which would make FFmpeg open other files
MAX_HELD_PACKETS = 600
# Keyed by the signs of the four entries of a display matrix that rotate and mirror the image.
TURNS = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
MIN_PHOTO_PX = 1400  # leaves a full-size crop of a bird that fills a sixth of the photo
SECONDS_PER_FRAME = 5
MAX_FRAMES_FACTOR = 16


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def evenly(count: int, seconds: float) -> list[float]:
    """Return `count` evenly spaced times: the midpoints of equal parts of a duration of `seconds`."""
    return ((np.arange(count) + 0.5) * seconds / count).tolist()


class Frames:
    """An iterable of (second, image) from a video, at about the times that `choose` returns for its duration.

    After iteration, `problem` describes any damage. Iteration raises UnreadableImage if there is no frame at all.
    """

    def __init__(self, path: Path, choose: Callable[[float], Sequence[float]]) -> None:
        self.path = path
        self._choose = choose
        self.seconds = 0.0
        self.problem = ""

    def __iter__(self) -> Iterator[tuple[float, Image.Image]]:
        # A pass over the packets alone is cheap, and unlike the header it gives a truncated file's true length.
        with _open_video(self.path) as (container, stream):
            first_s = np.inf
            last_s = -np.inf
            count = 0
            for count, packet in enumerate(self._packets(container, stream), 1):
                time_s = _second_of(packet, count)
                first_s = min(first_s, time_s)
                last_s = max(last_s, time_s)
            stated_s = float((stream.duration or 0) * stream.time_base)
            stated_count = stream.frames
        self.seconds = max(last_s - first_s, 0.0)
        yielded = 0
        if stream_is_cut := count and stated_s > self.seconds * 1.1 + 1 and count < stated_count:
            self.problem = f"it was cut short: {self.seconds:.1f} s are there, and it says {stated_s:.1f} s"
        with _open_video(self.path) as (container, stream):
            times = [first_s + second for second in self._choose(self.seconds)] if count else []
            for time_s, frame in self._frames_at(times, container, stream):
                yielded += 1
                yield max(time_s - first_s, 0.0), _upright(frame, stream)
        if not yielded:
            raise UnreadableImage(self.problem if stream_is_cut else "it holds no frame that can be decoded")

    def _frames_at(self, times: Sequence[float], container: Any, stream: Any) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield (second, frame) near each time. Packets wait until a frame is due, or are dropped at a key frame."""
        due = deque(times)
        held = list[av.Packet]()
        slack_s = (times[1] - times[0]) / 3 if len(times) > 1 else 0  # a key frame this near is near enough
        goal_s: float | None = None
        for count, packet in enumerate(self._packets(container, stream), 1):
            if not due:
                return
            packet_s = _second_of(packet, count)
            if goal_s is None and packet.is_keyframe:
                held.clear()
                stream.codec_context.flush_buffers()
            if goal_s is None and packet_s >= due[0] - slack_s * packet.is_keyframe:
                goal_s = min(packet_s, due[0])
            held.append(packet)
            if goal_s is None and len(held) < MAX_HELD_PACKETS:
                continue
            for frame in (frame for held_packet in held for frame in self._decoded(stream, held_packet)):
                frame_s = packet_s if frame.time is None else frame.time
                if goal_s is not None and frame_s >= goal_s - 1e-6:
                    yield frame_s, frame
                    goal_s = None
                    due.popleft()
                    while due and due[0] <= frame_s:
                        due.popleft()
            held.clear()
        if goal_s is not None and (rest := self._decoded(stream, None)):
            frame = next((frame for frame in rest if (frame.time or 0) >= goal_s - 1e-6), rest[-1])
            yield frame.time or goal_s, frame

    def _packets(self, container: Any, stream: Any) -> Iterator[av.Packet]:
        try:
            yield from (packet for packet in container.demux(stream) if packet.size)
        except av.FFmpegError:
            self.problem = "it is damaged, and was read up to the damage"

    def _decoded(self, stream: Any, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            return stream.codec_context.decode(packet)
        except av.FFmpegError:
            self.problem = self.problem or "damaged frames were skipped"
            return []


def tracks(path: Path) -> tuple[bool, bool]:
    """Return whether a file has a video track, and whether it has a sound track."""
    with _open_container(path) as container:
        return _video_stream(container) is not None, bool(container.streams.audio)


@contextmanager
def _open_container(path: Path) -> Iterator[Any]:
    try:
        if not path.stat().st_size:
            raise UnreadableImage("the file is empty")
        container = av.open(str(path.absolute()), container_options={"format_whitelist": CONTAINERS}, **OPEN_OPTIONS)
    except av.FFmpegError:
        raise UnreadableImage("it is not a video, or too damaged to open") from None
    except OSError as error:
        raise UnreadableImage(f"it cannot be opened ({error.strerror})") from None
    with container:
        yield container


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    with _open_container(path) as container:
        stream = _video_stream(container)
        if stream is None or stream.codec_context is None:
            raise UnreadableImage("it has no video track that can be decoded")
        if stream.width * stream.height > MAX_PIXELS:
            raise UnreadableImage(TOO_LARGE)
        stream.codec_context.thread_count = 1
        yield container, stream


def _video_stream(container: Any) -> Any:
    cover_art = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover_art), None)


def _second_of(packet: Any, count: int) -> float:
    """Return a packet's time in seconds. Without a timestamp, estimate it from the packet's number, `count`."""
    ticks = packet.pts if packet.pts is not None else packet.dts
    return float(ticks * packet.time_base if ticks is not None else count / (packet.stream.average_rate or 25))


def _upright(frame: av.VideoFrame, stream: Any) -> Image.Image:
    """Convert a frame to an RGB image with square pixels, rotated and mirrored as its display matrix says."""
    width = round(frame.width * float(np.clip(float(stream.sample_aspect_ratio or 1), 0.25, 4)))
    image = Image.fromarray(frame.to_ndarray(format="rgb24", width=width, height=frame.height))
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
        signs = np.sign(np.array([a, b, c, d]) * (np.abs([a, b, c, d]) > max(abs(a), abs(b)) / 2))
        if (turn := TURNS.get(tuple(signs.tolist()))) is not None:
            return image.transpose(turn)
    return image


def stills(path: Path, frames: int) -> Iterable[tuple[float, Image.Image]]:
    """Return (second, image) for a photo, or for `frames` frames of a video. A long video gives more, up to a limit."""
    return Frames(path, partial(_times, frames)) if is_video(path) else [(0.0, read_photo(path, MIN_PHOTO_PX))]


def _times(frames: int, seconds: float) -> list[float]:
    """Return `frames` evenly spaced times, or more for a long video, up to `MAX_FRAMES_FACTOR` times as many."""
    return evenly(int(np.clip(seconds / SECONDS_PER_FRAME, frames, MAX_FRAMES_FACTOR * frames)), seconds)
