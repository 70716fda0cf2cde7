from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import prepared, tone, write_sound
from hypothesis import given
from hypothesis import strategies as st

from fieldmark import augment
from fieldmark.corpus.features import Mel, MelStore
from fieldmark.data import MelReader, SceneDataset, Seed, Source, source_probabilities
from fieldmark.errors import UserError
from fieldmark.media.spectrogram import Spectrogram, without_cliffs
from fieldmark.model_zoo import AudioNetwork
from fieldmark.project import load_config
from fieldmark.schema import FrontEnd, Scenes
from fieldmark.train import softmax_loss

FRONT_END = FrontEnd(rate_hz=32_000, n_fft=1024, hop=1000, n_mels=64, fmin_hz=200, fmax_hz=10_000, scaling="median")
CENTRES_HZ = augment.band_centres_hz(FRONT_END)
PLAIN = Scenes(birds=(1, 1), snr_db=(20, 20), pitch=0, mask_p=0, decoy_p=0, quiet_p=0, bandwidth_p=0)


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.003, round(seconds * 32_000)).astype(np.float32)


def mels_of(folder, *waveforms):
    paths = [write_sound(folder / f"{at}.wav", waveform) for at, waveform in enumerate(waveforms)]
    return list(map(Mel.of, prepared(paths, FRONT_END.rate_hz, folder, MelStore, front_end=FRONT_END)[0].values()))


def test_a_scene_holds_the_bird_that_it_is_labelled_with_however_brief_the_call(tmp_path):
    calls = [hiss(40) + np.pad(tone(1, hz), (30 * 32_000, 9 * 32_000)) for hz in (1000, 5000)]
    *birds, noise = mels_of(tmp_path, *calls, hiss(7))
    scenes = SceneDataset(
        [Source(mel, at) for at, mel in enumerate(birds)], [noise], 2, MelReader(FRONT_END), PLAIN, Seed(0, None)
    )
    bands = [np.abs(CENTRES_HZ - hz).argmin() for hz in (1000, 5000)]
    examples = [scenes[0, index] for index in range(100)]
    heard = [each["power"][bands].max(axis=1) > 30 * np.median(each["power"][bands], axis=1) for each in examples]
    labelled = np.array([each["target"] for each in examples]) > 0
    assert not (heard & ~labelled).any()
    assert np.array(heard)[labelled].mean() > 0.8
    assert np.array_equal(scenes[0, 7]["power"], examples[7]["power"])


def test_silent_and_tiny_recordings_make_finite_scenes_and_secondary_labels_are_unknown(tmp_path):
    silent, tiny = mels_of(tmp_path, np.zeros(32_000 * 6), tone(0.01))
    sources = [Source(silent, 0, secondary=(2,)), Source(tiny, 1, secondary=(2,))]
    scenes = SceneDataset(sources, [], 4, MelReader(FRONT_END), Scenes(), Seed(0, None))
    for index in range(100):
        example = scenes[0, index]
        assert Spectrogram(FRONT_END).scaled(torch.from_numpy(example["power"])[None]).isfinite().all()
        assert example["known"][2:].tolist() == [0, 1]


@given(st.integers(1, 30), st.integers(0, 200), st.floats(0, 0.5))
def test_model_labelled_clips_never_pass_their_share(labelled, pseudo, share):
    odds = source_probabilities([Source(None, 0)] * labelled + [Source(None, 0, model_labelled=True)] * pseudo, share)
    assert odds.sum() == pytest.approx(1)
    assert odds[labelled:].sum() <= share + 1e-9


def test_species_weigh_as_the_square_root_of_their_recordings():
    assert source_probabilities([Source(None, 0)] + [Source(None, 1)] * 9, 0)[0] == pytest.approx(1 / 4)


def test_effects_have_known_answers():
    power = np.zeros((50, 64), np.float32)
    power[0, 30] = 1
    assert CENTRES_HZ[augment.pitched(power, augment.pitch_sources(CENTRES_HZ, 2))[0].argmax()] == pytest.approx(
        2 * CENTRES_HZ[30], rel=0.03
    )
    assert augment.reverberant(power, 3, 0.5).sum() == pytest.approx(1.5, rel=1e-3)
    assert augment.gain_for_snr(np.array([1, 4]), np.array([0, 1]), np.array([99, 2]), 10) == pytest.approx(5, 1e-3)


def test_the_median_front_end_ignores_gain():
    waveform = torch.from_numpy(hiss(5) + np.pad(tone(1), 64_000))[None]
    assert torch.allclose(Spectrogram(FRONT_END)(waveform), Spectrogram(FRONT_END)(waveform / 300), atol=0.01)


def test_a_codecs_flickering_edge_is_evened_out_and_natural_slopes_are_kept():
    natural = torch.tensor([8.0, 4, 2, 1])[None, :, None].repeat(1, 1, 5)
    natural[0, 2, 1] = 100
    assert torch.allclose(without_cliffs(natural), natural, rtol=1e-4)
    flickering = natural.clone()
    flickering[0, 3] = torch.tensor([0, 1, 0, 1, 0])
    assert without_cliffs(flickering)[0, 3].tolist() == pytest.approx([0.5, 1.5, 0.5, 1.5, 0.5], abs=1e-3)


def test_the_softmax_term_is_cross_entropy_among_the_known_species():
    logits, target = torch.tensor([[2.0, 0.5, -1.0, 9.0]]), torch.tensor([[1.0, 0, 0, 0]])
    expected = torch.nn.functional.cross_entropy(logits[:, :3], target[:, :3])
    assert softmax_loss(logits, target, torch.tensor([[1.0, 1, 1, 0]])) == pytest.approx(expected)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "efficientnet_b0", "convnext_atto"])
def test_dropping_a_stage_shrinks_a_backbone(backbone):
    config = load_config("laptop", [f"backbone={backbone}"])
    short, whole = (AudioNetwork(replace(config, drop_stages=stages), 3) for stages in (1, 0))
    assert short(torch.zeros(2, 1, 64, 160))[0].shape == (2, 3)
    short.start_from(whole.backbone.state_dict())
    assert len(short.state_dict()) < len(whole.state_dict())
    with pytest.raises(UserError, match="drop_stages=0"):
        AudioNetwork(replace(config, drop_stages=9), 3)
