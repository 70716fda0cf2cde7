import librosa
import numpy as np
import pytest
import resnest.torch
import torch
import torchvision
from helpers import tone, write, write_sound

from fieldmark.augment import Noise, draw_crop_start_s, union_mixup
from fieldmark.common.recordings import Recording
from fieldmark.corpus.folds import NEVER_VALIDATED, assign_folds
from fieldmark.errors import UserError
from fieldmark.media.spectrogram import Spectrogram
from fieldmark.model_zoo import AudioNetwork, starting_weights
from fieldmark.models.registry import open_model
from fieldmark.project import load_config
from fieldmark.schema import Augment, FrontEnd, PostProcess
from fieldmark.train import Schedule

PUBLISHERS = {
    "resnext50_extra": (torchvision.models.resnext50_32x4d, "resnext50_32x4d_extra_3.pt"),
    "resnest50_mixup5": (resnest.torch.resnest50_fast_1s1x64d, "resnest50_fast_1s1x64d_mixup5_3.pt"),
}


def test_the_front_end_equals_librosa_within_one_grey_level():
    noise = np.random.default_rng(0).standard_normal(160_000, np.float32)
    clips = np.stack([noise, tone(5) + 1e-3 * noise, np.pad(tone(1, 5000), (0, 128_000)), 1e-4 * noise, tone(5, 90)])
    for clip, ours in zip(clips, Spectrogram(FrontEnd())(torch.from_numpy(clips)), strict=True):
        power = librosa.feature.melspectrogram(
            y=clip, sr=32_000, n_fft=2048, hop_length=512, n_mels=128, fmin=20, fmax=16_000, pad_mode="reflect"
        )
        decibels = librosa.power_to_db(power, top_db=80)
        grey = (255 * (decibels - decibels.min()) / np.ptp(decibels)).astype(np.uint8)
        assert ours.shape == (1, 128, 313)
        assert np.abs(np.rint(ours[0].numpy() * 255) - grey).max() <= 1


@pytest.mark.parametrize("scaling", ["grey", "median"])
def test_silence_gives_a_blank_picture(scaling):
    assert not Spectrogram(FrontEnd(scaling=scaling))(torch.zeros(1, 160_000)).any()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("resnext50_extra", (30, 64, 1e-3, True, None)),
        ("resnext101_extra", (30, 32, 5e-4, True, None)),
        ("resnest50_mixup5", (40, 64, 1e-3, False, None)),
        ("resnest50_conf", (40, 64, 1e-3, False, "resnest50_mixup5")),
        ("resnet18_cornell", (40, 64, 1e-3, True, None)),
    ],
)
def test_configs_have_the_published_values(name, values):
    config = load_config(name)
    assert (config.epochs, config.batch_size, config.learning_rate, config.extra, config.confidence_from) == values
    assert (config.warmup, config.weight_decay, config.trained_folds) == (0.05, 0, (0, 1, 2, 3, 4))
    assert tuple(vars(config.augment).values()) == (0.5, (0.001, 0.5), 0.5, (0, 2), 0.5, 5)
    assert config.postprocess == PostProcess(threshold=0.5, neighbour_sum=True, top_n=3, smoothing=0, file_context=0)


@pytest.mark.parametrize(("name", "count"), [("resnext50_extra", 23_520_840), ("resnest50_mixup5", 24_709_832)])
def test_parameter_counts_are_the_published_ones(name, count):
    assert sum(each.numel() for each in AudioNetwork(load_config(name), 264).parameters()) == count


@pytest.mark.parametrize("name", PUBLISHERS)
def test_imagenet_weights_load_from_the_publishers_layout(name):
    theirs = PUBLISHERS[name][0]().state_dict()
    torch.save(theirs, "imagenet.pth")
    ours = starting_weights(load_config(name, ["weights=imagenet.pth"]))
    assert ours.keys() == theirs.keys() - {"fc.weight", "fc.bias"}
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)
    with pytest.raises(UserError, match="does not fit"):
        starting_weights(load_config("resnet18_cornell", ["weights=imagenet.pth"]))


@pytest.mark.parametrize("name", PUBLISHERS)
def test_an_imported_checkpoint_scores_as_the_authors_network_does(name, run):
    build, file = PUBLISHERS[name]
    theirs, clip = build(), tone(5)[None]
    picture = Spectrogram(FrontEnd())(torch.from_numpy(clip)).repeat(1, 3, 1, 1)
    theirs.fc = torch.nn.Linear(2048, 3)
    with torch.no_grad():
        for _ in range(3):  # untrained statistics would saturate every output
            theirs(torch.rand(2, 3, 64, 64))
        theirs.fc.weight /= theirs.eval()(picture).abs().max()
        expected = theirs(picture).sigmoid().numpy()
    torch.save(theirs.state_dict(), file)
    write("data/train.csv", "ebird_code,filename\nzzz,1.mp3\naaa,2.mp3\nmmm,3.mp3\n")
    run("import", file, "--data", "data")
    ours = open_model(f"output/{name}", "cpu")
    assert [species.code for species in ours.species] == ["aaa", "mmm", "zzz"]
    assert ours.predict(clip).probabilities == pytest.approx(expected, abs=0.02)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_weights_file_never_runs_code(tmp_path):
    torch.save({"conv1.weight": Trap()}, "trap.pt")
    with pytest.raises(UserError, match="more than tensors"):
        starting_weights(load_config("resnet18_cornell", ["weights=trap.pt"]))
    assert not (tmp_path / "sprung").exists()


def test_weights_that_cannot_be_downloaded_name_the_ways_out(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(resnest.torch, "resnest50_fast_1s1x64d", offline)
    with pytest.raises(UserError, match=r"--set weights=FILE.*--set pretrained=false"):
        starting_weights(load_config("resnest50_mixup5"))


def test_mixup_weighs_pictures_and_unites_targets():
    pictures, targets = union_mixup(torch.tensor([1.0, 0.0]), torch.eye(2), torch.tensor([1, 0]), 0.75)
    assert pictures.tolist() == [0.75, 0.25]
    assert targets.all()


def test_the_rate_warms_up_and_decays_linearly():
    schedule = Schedule(epochs=10, steps_per_epoch=20, learning_rate=1, warmup=0.05)
    assert [schedule.factor(step) for step in (0, 5, 10, 105, 200)] == [0, 0.5, 1, 0.5, 0]


def test_gaussian_noise_is_uniform_in_its_ratio_to_the_signal():
    noise, clip, rng = Noise(Augment(background_p=0), [], 32_000), tone(0.2), np.random.default_rng(0)
    ratios = np.array([(noise(clip, rng) - clip).std() / clip.std() for _ in range(600)])
    assert (ratios > 0).mean() == pytest.approx(0.5, abs=0.07)
    assert np.quantile(ratios[ratios > 0], [0.1, 0.5, 0.9]) == pytest.approx([0.05, 0.25, 0.45], abs=0.04)


def test_background_noise_lies_0_to_2_db_under_the_signal():
    clips = [write_sound("noise.wav", tone(3, 200))]
    noise, clip, rng = (Noise(Augment(gaussian_p=0, background_p=1), clips, 32_000), tone(1), np.random.default_rng(0))
    snr_db = [20 * np.log10(clip.std() / (noise(clip, rng) - clip).std()) for _ in range(40)]
    assert -0.01 < min(snr_db) < 0.4
    assert 1.6 < max(snr_db) < 2.01


def test_confidence_crops_follow_the_curve():
    rng, curve = np.random.default_rng(0), np.array([0, 0.1, 0, 0.3, 0])
    starts = np.array([draw_crop_start_s(rng, 9.5, 5, curve) for _ in range(2000)])
    assert np.bincount(starts.astype(int)) / 2000 == pytest.approx([0, 0.25, 0, 0.75], abs=0.03)
    assert (starts % 1).mean() == pytest.approx(0.5, abs=0.03)


def test_folds_are_stratified_and_spare_extra_and_lone_recordings():
    recordings = [Recording(code, str(at), None) for at, code in enumerate("a" * 10 + "b" * 2 + "c")]
    folds = assign_folds([*recordings, Recording("a", "more", None, extra=True)], 5, 1, by_recordist=False)
    assert np.bincount(folds[:10]).tolist() == [2] * 5
    assert folds[10] != folds[11]
    assert folds[12:].tolist() == [NEVER_VALIDATED] * 2


def test_a_recordist_stays_on_one_side_of_every_split():
    recordings = [Recording("abc"[at % 3], str(at), None, recordist=f"r{at % 11}") for at in range(90)]
    folds = assign_folds(recordings, 5, 1, by_recordist=True)
    assert len({(each.recordist, fold) for each, fold in zip(recordings, folds, strict=True)}) == 11
    assert set(folds) == set(range(5))
