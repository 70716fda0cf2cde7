"""Cut the stretches around verdicts out of long recordings, so that a verdict does not cost an hour of teaching."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..common.logging import log, progress
from ..common.storage import replacing
from ..media.audio import Decoder, UnreadableAudio, stated_seconds, windows
from ..media.cache import cache_entry
from ..media.clips import write_clip
from .soundscape_files import Claim, SoundscapeFile

MAX_WHOLE_S = 60
MARGIN_S = 4.5
RATE_HZ = 48_000  # the highest that a teacher takes


def with_excerpts(files: Sequence[SoundscapeFile], cache: Path) -> list[SoundscapeFile]:
    """Each long file that has only verdicts is replaced by its excerpts."""
    kept = []
    for file in progress(files, what="Excerpts", unit="file"):
        if file.spans or not file.claims or (length_s := stated_seconds(file.path)) <= MAX_WHOLE_S:
            kept.append(file)
            continue
        try:
            kept += [_excerpt(file, start_s, min(end_s, length_s), cache) for start_s, end_s in stretches(file.claims)]
        except UnreadableAudio as error:
            log.warning(f"left out {file.path}: {error}")
    return kept


def stretches(claims: Iterable[Claim]) -> Iterator[tuple[float, float]]:
    """The claims with a margin, joined where they then overlap."""
    (start_s, end_s), *later = sorted((max(each.start_s - MARGIN_S, 0), each.end_s + MARGIN_S) for each in claims)
    for next_start_s, next_end_s in later:
        if next_start_s > end_s:
            yield start_s, end_s
            start_s = next_start_s
        end_s = max(end_s, next_end_s)
    yield start_s, end_s


def _excerpt(file: SoundscapeFile, start_s: float, end_s: float, cache: Path) -> SoundscapeFile:
    entry = cache_entry(cache / "excerpts", file.path, (start_s, end_s), ".flac")
    if not entry.is_file():
        start = round(start_s * RATE_HZ)
        cut = windows(Decoder(file.path, RATE_HZ, start=start), [start], round((end_s - start_s) * RATE_HZ), RATE_HZ)
        if (samples := next((window for _, window in cut), None)) is None:
            raise UnreadableAudio(f"it has a verdict after {start_s:.0f} s, and no sound there")
        with replacing(entry) as draft:
            write_clip(draft, samples * (0.99 / max(np.abs(samples).max(), 1e-9)), RATE_HZ)
    inside = [claim for claim in file.claims if start_s <= claim.start_s < end_s]
    claims = tuple(replace(each, start_s=each.start_s - start_s, end_s=each.end_s - start_s) for each in inside)
    return SoundscapeFile(file.path, claims, excerpt=entry, excerpt_start_s=start_s)
