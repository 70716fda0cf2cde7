"""The CPU time of `identify` on single photos and videos.

python benchmarks/identify_speed.py --model RUN_OR_EXPORT FILE... [--repeats 3]

Each is the whole command, with start-up and sound, at the median of the repeats. `--model` may be repeated, and each
is timed by itself.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import av
from measure import fieldmark

from fieldmark.media.images import upright_size
from fieldmark.media.video import is_video


def describe(path: Path, cpu_s: float) -> str:
    if not is_video(path):
        width, height = upright_size(path)
        return f"{width} x {height} pixels (target for an export: under 2 CPU s)"
    with av.open(path) as video:
        seconds = video.duration / av.time_base
        height = video.streams.video[0].height
    return f"{height}p, {cpu_s / seconds:.2f} of its {seconds:.1f} s (target for an export: under 0.5)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", type=Path, action="append", required=True)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    for model in options.model:
        print(model)
        for path in options.files:
            with TemporaryDirectory() as out:
                command = ("identify", path, "--model", model, "--out", Path(out, "out.csv"), "--device", "cpu")
                costs = sorted((fieldmark(*command) for _ in range(options.repeats)), key=lambda cost: cost.cpu_s)
            cost = costs[len(costs) // 2]
            print(f"  {path.name}: {cost.cpu_s:.2f} CPU s and {cost.peak_mb:.0f} MB; {describe(path, cost.cpu_s)}")


if __name__ == "__main__":
    main()
