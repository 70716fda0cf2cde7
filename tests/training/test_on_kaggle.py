"""Training within Kaggle's disk and time."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import prepared, rows_of, tone, write_sound

import fieldmark
from fieldmark.corpus.features import Mel, MelStore
from fieldmark.data import MelReader
from fieldmark.media.cache import AudioStore, Cache, WavStore
from fieldmark.media.spectrogram import Spectrogram
from fieldmark.schema import FrontEnd
from fieldmark.train import MAX_SKIPPED_IN_A_ROW, LossMeter


def test_scenes_make_no_wav_copy_and_the_size_is_said_first(train):
    printed = train("birdclef", "--set", "folds=0", "max_recording_s=6")
    assert printed.count("needs about") == 1
    assert "Decoding 20 files (0.1 hours)" in printed
    assert {path.suffix for path in Path("output/cache").rglob("*.*")} == {".npy"}


@pytest.mark.parametrize(
    ("name", "rate_hz"), [("a.ogg", 32_000), ("a.flac", 48_000), ("a.mp3", 32_000), ("a.wav", 22_050)]
)
def test_reading_in_place_gives_the_samples_of_a_copy_up_to_the_cap(name, rate_hz):
    path = write_sound(name, tone(12, 431, rate_hz) * np.linspace(0, 1, 12 * rate_hz), rate_hz)
    in_place, copied = (prepared([path], 32_000, "cache", store, max_s=9)[0][path] for store in (AudioStore, WavStore))
    assert in_place.samples == copied.samples == sum(map(len, in_place.blocks())) == 9 * 32_000
    crops = [sound.read(7 * 32_000, 3 * 32_000) for sound in (in_place, copied)]
    assert np.corrcoef(crops)[0, 1] > 0.99
    assert not crops[0][2 * 32_000 :].any()
    assert sum(file.stat().st_size for file in Path("cache/lengths").rglob("*.*")) < 100


@pytest.mark.parametrize("front_end", [FrontEnd(), FrontEnd(n_fft=256, hop=700, n_mels=16)])
def test_a_streamed_spectrogram_is_that_of_the_whole_and_of_the_audio_read_again(front_end):
    samples = np.random.default_rng(0).normal(0, 0.1, 12 * 32_000).astype(np.float32)
    path = write_sound("a.wav", samples, subtype="FLOAT")
    mel = Mel.of(prepared([path], 32_000, "cache", MelStore, front_end=front_end)[0][path])
    whole = Spectrogram(front_end).mel_power(torch.from_numpy(samples)[None], centred=False)[0].T.numpy()
    np.testing.assert_allclose(mel.power(np.arange(len(whole) - 1)), whole[:-1], rtol=0.01)
    frames = np.arange(mel.frames + 5, 300, -2)
    np.testing.assert_allclose(
        MelReader(front_end, lambda audio, rng: audio).power(mel, frames, None), mel.power(frames), rtol=0.01
    )


def test_an_attached_cache_serves_moved_files_and_no_others_of_their_name():
    prepared([write_sound("old/a.flac", tone(2))], 32_000, "earlier")
    moved = Path(shutil.copyfile("old/a.flac", "a.flac"))
    other = write_sound("other/a.flac", tone(2, 2000))
    survey = WavStore(Cache(Path("new"), (Path("earlier"),)), 32_000).survey([moved, other])
    assert (list(survey.sounds), list(survey.missing)) == ([moved], [other])
    assert survey.missing[other].parts[0] == "new"


def test_a_later_notebook_version_goes_on_from_an_earlier_one_in_two_processes(train, capsys):
    config = fieldmark.load_config("birdclef", ["folds=0", "epochs=2", "device=cpu"])
    first = Path("input/notebooks/owner/training")
    paths = replace(fieldmark.load_paths("clef"), cache=first / "cache")
    assert (
        fieldmark.train_on_kaggle(replace(config, time_limit_h=1e-9), paths, first / "run", "input", processes=2)
        is None
    )
    assert "time is up" in capsys.readouterr().err
    paths = replace(paths, cache=Path("working/cache"))
    run = fieldmark.train_on_kaggle(config, paths, "working/run", "input")
    assert "Resuming from step 1 of 8" in capsys.readouterr().out
    assert not paths.cache.exists()
    assert fieldmark.train_on_kaggle(config, paths, "working/run", "input").fingerprint == run.fingerprint


def test_the_history_grows_while_training_goes_on(train, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "fieldmark.train.Checkpoint.is_due",
        lambda self, epoch_ended: epoch_ended and seen.append(len(rows_of("output/birdclef/history.csv"))),
    )
    train("birdclef", "--set", "epochs=2")
    assert seen == [1, 3]


def test_a_batch_that_overflows_in_fp16_leaves_no_trace_unless_all_do():
    model = torch.nn.BatchNorm1d(1)
    meter = LossMeter(model, skips=True, device=torch.device("cpu"))
    for values in ([1.0, 3], [1, torch.inf]):
        meter.add(model(torch.tensor(values)[:, None]).sum().detach() + 2)
    assert (meter.collect(), meter.skipped, model.running_mean.item()) == pytest.approx((2, 1, 0.2))
    for _ in range(MAX_SKIPPED_IN_A_ROW):
        meter.add(torch.tensor(torch.nan))
    assert meter.collect() is None
