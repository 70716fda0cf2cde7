"""How much speech the guard catches in real soundscapes, and how many clean clips it flags.

python benchmarks/speech_guard.py --choose DATA/ireland/labelled --report DATA/ireland/test

The speech is synthetic, from espeak-ng, which must be installed, and from Piper's voices on Hugging Face. The two
folders get different voices and words. 0 dB means that the speech, while it lasts, has the power of the clip.
"""

import argparse
import io
import json
import subprocess
import unicodedata
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download

from fieldmark.media.audio import Decoder, find_audio
from fieldmark.models import speech
from fieldmark.models.onnx_session import open_session
from fieldmark.review.speech_guard import MARGIN_S

RATE_HZ = 32_000
CLIP_S = 3
MAX_FLAGGED = 0.03  # when choosing, to leave room under the 5% that is allowed
VOICES = {
    "choose": ("en-us", "en-gb+f3", "en-gb-scotland+m3", "en_US/ljspeech/medium"),
    "report": ("en-gb", "en-us+f2", "en-029+m7", "en_US/john/medium", "en_GB/cori/high"),
}
SENTENCES = {
    "choose": (
        "I left the keys of the gate under the blue bucket.",
        "She told me that the doctor rang again on Friday.",
        "Bring the dog back here before he finds the sheep.",
    ),
    "report": (
        "We should change the batteries before it gets dark.",
        "My brother is selling the lower field next spring.",
        "Nobody knows that we walked up here last night.",
    ),
}
WORDS = {"choose": ("Hello.", "Over here.", "Careful."), "report": ("Morning.", "Come on.", "Michael.")}
CASES = {
    "a sentence at 0 dB": ("sentence", 0),
    "a word or two at 0 dB": ("word", 0),
    "a word that the edge cuts, at 0 dB": ("edge", 0),
    "a sentence at -10 dB": ("sentence", -10),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--choose", type=Path, help="try every setting on these recordings")
    parser.add_argument("--report", type=Path, help="measure the guard as it is on these")
    options = parser.parse_args()
    if options.choose:
        choose(options.choose)
    if options.report:
        report(options.report)


def choose(folder: Path) -> None:
    curves = {
        case: [speech.speech_probabilities(clip, RATE_HZ) for clip in clips] for case, clips in cases(folder, "choose")
    }
    rows = []
    for probability in (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9):
        runs = [np.array([speech.longest_run(curve >= probability) for curve in each]) for each in curves.values()]
        for frames in (1, 2, 3, 4, 5, 6, 8, 10, 12):
            flagged, *caught = (float(np.mean(each >= frames)) for each in runs)
            rows.append((probability, frames, flagged, caught))
    print(f"{folder.name}: the settings that catch most, of those that flag at most {MAX_FLAGGED:.0%} of clean clips")
    print("probability, frames,", "; ".join(curves))
    allowed = [row for row in rows if row[2] <= MAX_FLAGGED]
    for probability, frames, flagged, caught in sorted(allowed, key=lambda row: -sum(row[3]))[:5]:
        print(f"  {probability:.1f} {frames:3d}", *(f"{share:7.1%}" for share in (flagged, *caught)))


def report(folder: Path) -> None:
    print(f"{folder.name}: flagged with a probability of {speech.MIN_PROBABILITY} for {speech.MIN_FRAMES} frames")
    for case, clips in cases(folder, "report"):
        flags = [speech.holds_speech(clip, RATE_HZ) for clip in clips]
        print(f"  {np.mean(flags):6.1%}  {sum(flags):4d} of {len(flags)}  {case}")


def cases(folder: Path, part: str) -> Iterator[tuple[str, Iterator[np.ndarray]]]:
    clips = [clip for path in find_audio(folder) for clip in clips_of(path)]
    yield "clean", (samples for samples, _ in clips)
    sentences = [spoken(*each) for each in product(SENTENCES[part], VOICES[part])]
    words = [spoken(*each) for each in product(WORDS[part], VOICES[part])]
    rng = np.random.default_rng(0)
    for case, (kind, snr_db) in CASES.items():
        said = sentences if kind == "sentence" else words
        yield case, (mixed(*clip, said[rng.integers(len(said))], kind, snr_db, rng) for clip in clips)


def clips_of(path: Path) -> Iterator[tuple[np.ndarray, int]]:
    """Each with the margins that the guard hears, and the sample at which the clip itself starts."""
    audio = np.concatenate(list(Decoder(path, RATE_HZ)))
    margin = round(MARGIN_S * RATE_HZ)
    for start in range(0, len(audio) - 2 * RATE_HZ, CLIP_S * RATE_HZ):
        before = min(margin, start)
        yield audio[start - before : start + CLIP_S * RATE_HZ + margin], before


def mixed(
    clip: np.ndarray, start: int, voice: np.ndarray, kind: str, snr_db: float, rng: np.random.Generator
) -> np.ndarray:
    end = min(start + CLIP_S * RATE_HZ, len(clip))
    if kind == "edge":
        at = rng.choice([start, end]) - len(voice) // 2
    else:
        at = rng.integers(start, max(end - len(voice), start) + 1)
    voice = voice * (clip[start:end].std() / voice.std() * 10 ** (snr_db / 20))
    heard = voice[max(-at, 0) : len(clip) - at]
    mixture = clip.copy()
    mixture[max(at, 0) : max(at, 0) + len(heard)] += heard
    return mixture


def spoken(text: str, voice: str) -> np.ndarray:
    """Without the silence before and after."""
    if "/" in voice:
        samples, rate_hz = piper(text, voice)
    else:
        samples, rate_hz = soundfile.read(io.BytesIO(espeak("-v", voice, "--stdout", text)), dtype="float32")
    loud = np.flatnonzero(np.abs(samples) > 0.02 * np.abs(samples).max())
    return soxr.resample(samples[loud[0] : loud[-1]], rate_hz, RATE_HZ)


def piper(text: str, voice: str) -> tuple[np.ndarray, int]:
    name = f"en/{voice}/{voice.replace('/', '-')}.onnx"
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{name}.json")).read_bytes())
    phonemes = espeak("-v", config["espeak"]["voice"], "-q", "--ipa", text).decode().strip()
    numbers = config["phoneme_id_map"]
    symbols = "_".join(["^", *(each for each in unicodedata.normalize("NFD", f"{phonemes}.") if each in numbers), "$"])
    inputs = {
        "input": np.array([[numbers[each][0] for each in symbols]]),
        "input_lengths": np.array([len(symbols)]),
        "scales": np.array([0, 1, 0], np.float32),  # no random variation, so that the result repeats
    }
    session = open_session(Path(hf_hub_download("rhasspy/piper-voices", name)), threads=1)
    return session.run(None, inputs)[0].ravel(), config["audio"]["sample_rate"]


def espeak(*arguments: str) -> bytes:
    return subprocess.run(["espeak-ng", *arguments], check=True, capture_output=True).stdout


if __name__ == "__main__":
    main()
