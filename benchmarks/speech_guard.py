"""How much speech the guard catches in real soundscapes, and how many clean clips it flags.

python benchmarks/speech_guard.py --choose DATA/ireland/labelled --report DATA/ireland/test

The speech is synthetic, from espeak-ng, which must be installed, and from Piper's voices on Hugging Face.
0 dB means that the speech, while it lasts, has the power of the clip.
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
from fieldmark.models.onnx_session import open_session
from fieldmark.models.speech import Pyannote, Silero
from fieldmark.review.clip_cutter import MARGIN_S

RATE_HZ = 32_000
CLIP_S = 3
MAX_FLAGGED = 0.016  # when choosing, to leave room under the 2% that is allowed
VOICES = ("en-gb", "en-us+f2", "en-029+m7", "en_US/john/medium", "en_GB/cori/high")
SENTENCES = (
    "We should change the batteries before it gets dark.",
    "My brother is selling the lower field next spring.",
    "Nobody knows that we walked up here last night.",
)
WORDS = ("Morning.", "Come on.", "Michael.")
CASES = {
    "a sentence at 0 dB": ("sentence", 0),
    "a word or two at 0 dB": ("word", 0),
    "a word that the edge cuts, at 0 dB": ("edge", 0),
    "a sentence at -10 dB": ("sentence", -10),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--choose", type=Path, help="find each detector's threshold on these recordings")
    parser.add_argument("--report", type=Path, help="measure the guard as it is on these")
    options = parser.parse_args()
    detectors = [Pyannote(), Silero()]
    if options.choose:
        clean = [samples for path in find_audio(options.choose) for samples, _ in clips_of(path)]
        for detector in detectors:
            threshold = np.quantile([detector.score(clip, RATE_HZ) for clip in clean], 1 - MAX_FLAGGED)
            print(f"{detector.name} flags {MAX_FLAGGED:.1%} of {len(clean)} clean clips from {threshold:.2f}")
    if options.report:
        print("The share that is flagged by", " and by ".join(f"{each.name} at {each.threshold}" for each in detectors))
        for case, clips in cases(options.report):
            flags = np.array([[detector.holds_speech(clip, RATE_HZ) for detector in detectors] for clip in clips])
            print(*(f"{share:7.1%}" for share in flags.mean(axis=0)), f" of {len(flags)}: {case}", flush=True)


def cases(folder: Path) -> Iterator[tuple[str, Iterator[np.ndarray]]]:
    clips = [clip for path in find_audio(folder) for clip in clips_of(path)]
    yield "clean", (samples for samples, _ in clips)
    sentences = [spoken(*each) for each in product(SENTENCES, VOICES)]
    words = [spoken(*each) for each in product(WORDS, VOICES)]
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
