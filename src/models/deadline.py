"""Less work when time is short, since a kernel that runs over scores nothing."""

import time
from collections.abc import Callable, Iterator, Sequence
from math import inf

from ..common.logging import log
from ..common.recordings import Soundscape
from ..errors import plural
from ..media.audio import stated_seconds
from .predictor import Predictor

USABLE_SHARE = 0.9  # of the time left; the rest is for slower files and for writing
WARM_UP_FILES = 1  # the first pays for starting the device, and says nothing about the pace


class Deadline:
    """Counts from when it is made. With no limit it never interferes."""

    def __init__(self, limit_s: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.ends = inf if limit_s is None else clock() + limit_s

    def pace(
        self,
        soundscapes: Sequence[Soundscape],
        predictors: Sequence[Predictor],
        drop_shifts: Callable[[], float] = lambda: 1.0,
    ) -> Iterator[tuple[Soundscape, bool]]:
        """Yield each file and whether there is time for it, dropping shifts, then networks, between files as needed."""
        if self.ends == inf:
            yield from ((soundscape, True) for soundscape in soundscapes)
            return
        lengths_s = [stated_seconds(each.path) if each.path else 0.0 for each in soundscapes]
        audio_left_s = sum(lengths_s)
        scored_s = 0.0
        spent_s = 0.0
        for at, (soundscape, length_s) in enumerate(zip(soundscapes, lengths_s, strict=True)):
            began = self.clock()
            cost = spent_s / scored_s if scored_s else 0.0
            usable_s = USABLE_SHARE * max(self.ends - began, 0)
            if cost * audio_left_s > usable_s:
                kept = drop_shifts()
                kept *= _drop(predictors, usable_s / (kept * cost * audio_left_s))
                if kept < 1:
                    cost = cost * kept
                    scored_s = 0.0
                    spent_s = 0.0
            if cost * length_s >= usable_s:
                log.warning(f"out of time: the rows of {plural(len(soundscapes) - at, 'file')} are left without birds")
                yield from ((rest, False) for rest in soundscapes[at:])
                return
            yield soundscape, True
            audio_left_s -= length_s
            if at >= WARM_UP_FILES:
                scored_s = scored_s + length_s
                spent_s = spent_s + self.clock() - began


def _drop(predictors: Sequence[Predictor], share: float) -> float:
    """Keep `share` of the networks and at least one. Returns the share that was kept.

    Folds go first, as models differ more from each other than their folds do; then the models named last.
    """
    before = sum(predictor.networks for predictor in predictors)
    after = max(int(before * min(share, 1)), 1)
    for _ in range(before - after):
        max(reversed(predictors), key=lambda predictor: predictor.networks).networks -= 1
    if after < before:
        left = ", ".join(f"{predictor.name} {predictor.networks}" for predictor in predictors)
        log.warning(f"dropping {before - after} of {before} networks to meet the deadline. Left: {left}")
    return after / before
