"""The CPU time of decoding 48 kHz audio, beside soundfile's, and of resuming near the end of a file.

python benchmarks/decode_speed.py [--minutes 10]
"""

import argparse
import time
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from fieldmark.media.audio import Decoder

RATE_HZ = 48_000
WINDOW_S = 3
KINDS = (("wav", "PCM_16", 1), ("wav", "PCM_16", 2), ("wav", "PCM_24", 1), ("flac", "PCM_16", 1))


def cpu_ms(blocks: Iterable[np.ndarray]) -> float:
    began = time.process_time()
    sum(map(len, blocks))
    return (time.process_time() - began) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    seconds = parser.parse_args().minutes * 60
    noise = np.random.default_rng(0).standard_normal((seconds * RATE_HZ, 2), np.float32) / 100
    print("file, ms for each 3 s, times soundfile's, ms for the last 3 s alone")
    with TemporaryDirectory() as folder:
        for suffix, subtype, channels in KINDS:
            path = Path(folder) / f"noise.{suffix}"
            soundfile.write(path, noise[:, :channels], RATE_HZ, subtype)
            ours_ms = cpu_ms(Decoder(path, RATE_HZ))
            theirs_ms = cpu_ms(soundfile.blocks(path, 5 * RATE_HZ, dtype="float32"))
            resumed_ms = cpu_ms(Decoder(path, RATE_HZ, start=(seconds - WINDOW_S) * RATE_HZ))
            window_ms = ours_ms * WINDOW_S / seconds
            print(f"{suffix} {subtype} x{channels}, {window_ms:.2f}, {ours_ms / theirs_ms:.2f}, {resumed_ms:.0f}")


if __name__ == "__main__":
    main()
