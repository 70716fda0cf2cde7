"""`identify` on a video, beside classifying every frame of it with the same network.

python benchmarks/identify_speed.py --model RUN VIDEO... [--timed-frames 20]

Our side is the whole command, with start-up and sound, at the median of three. The other decodes every frame,
classifies the first `--timed-frames`, and scales that time to all of them. Both use one thread.
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import torch
from measure import fieldmark

from fieldmark.identify.identifier import open_image_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--timed-frames", type=int, default=20)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    eye = open_image_model(options.model, "cpu")
    for path in options.videos:
        with TemporaryDirectory() as out:
            command = ("identify", path, "--model", options.model, "--out", Path(out, "out.csv"), "--device", "cpu")
            ours = sorted((fieldmark(*command) for _ in range(3)), key=lambda cost: cost.cpu_s)[1]
        began, seeing_s, frames = time.process_time(), [], 0
        with av.open(path) as video:
            seconds = video.duration / av.time_base
            video.streams.video[0].codec_context.thread_count = 1
            for frames, frame in enumerate(video.decode(video=0), 1):
                if frames <= options.timed_frames:
                    before = time.process_time()
                    eye.predict(frame.to_image())
                    seeing_s.append(time.process_time() - before)
        every_s = time.process_time() - began - sum(seeing_s) + frames * sorted(seeing_s)[len(seeing_s) // 2]
        print(
            f"{path.name}, {frame.height}p, {seconds:.1f} s, {frames} frames: identify {ours.cpu_s:.1f} CPU s and "
            f"{ours.peak_mb:.0f} MB; every frame {every_s:.0f} CPU s; ratio {ours.cpu_s / every_s:.3f} (target 0.1)"
        )


if __name__ == "__main__":
    main()
