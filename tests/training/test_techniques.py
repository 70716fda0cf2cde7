import subprocess
import sys
from dataclasses import replace
from math import log
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_SCENES, write, write_sound

from fieldmark.augment import spec_augment
from fieldmark.common.hardware import Hardware
from fieldmark.common.recordings import Recording
from fieldmark.common.settings import warn_of_unused_fields
from fieldmark.corpus.folds import extras_by_held_out_recordists
from fieldmark.corpus.recordings import prepare_corpus, survey_collection
from fieldmark.data import Batches, Loader, Seed
from fieldmark.formats.training_data import read_collection
from fieldmark.media.cache import Cache
from fieldmark.model_zoo import RESNEST, AttentionHead, AudioNetwork, starting_weights
from fieldmark.models.run_writing import Checkpoint
from fieldmark.project import load_config, load_paths
from fieldmark.schema import AudioConfig
from fieldmark.train import Schedule, bce_loss, fit, focal_loss, soft_auc_loss, softened_loss, softmax_and_bce_loss

OWN_CODE = """
from torch import nn

class MaxHead(nn.Linear):
    def forward(self, frames):
        return super().forward(frames.transpose(1, 2)).amax(dim=1)

def constant_loss(logits, target, known):
    return 0 * logits.sum() + 7

def shouting(spectrograms, rng):
    print("transformed", spectrograms.shape[:3])
    return spectrograms
"""


def test_losses_have_known_answers_and_pass_over_what_is_not_known():
    logits = torch.tensor([[0.0, 9], [0, -9]])
    target = torch.tensor([[1.0, 0], [0, 1]])
    known = torch.tensor([[1.0, 0], [1, 1e-30]])
    assert bce_loss(logits, target, known) == pytest.approx(log(2))
    assert focal_loss(logits, target, known) == pytest.approx(log(2) / 4)
    assert soft_auc_loss(logits, target, known) == pytest.approx(log(2) * 1.25)
    assert soft_auc_loss(20 * target - 10, target, known) < 1e-3
    assert softmax_and_bce_loss(torch.zeros(1, 3), torch.eye(3)[:1], torch.ones(1, 3)) == pytest.approx(log(3 * 2**3))


def test_the_softened_loss_is_least_at_the_teachers_scores_and_feels_faint_ones():
    target = torch.tensor([[0.001, 0.5, 0.9]])

    def slope(loss, scores):
        logits = torch.tensor([scores]).logit().requires_grad_()
        return torch.autograd.grad(loss(logits, target, torch.ones(1, 3)), logits)[0][0]

    assert slope(softened_loss, [0.001, 0.5, 0.9]).abs().max() < 1e-5
    assert slope(softened_loss, [0.008, 0.5, 0.9])[0] > 30 * slope(bce_loss, [0.008, 0.5, 0.9])[0] > 0
    assert softened_loss(torch.zeros(1, 2), torch.eye(2)[:1], torch.ones(1, 2)) == pytest.approx(20 * log(2))


def test_attention_scores_a_species_by_the_frame_that_it_picks():
    head = AttentionHead(1, 1)
    for layer, weight in ((head.attention, 50.0), (head.classifier, 2.0)):
        layer.load_state_dict({"weight": torch.tensor([[weight]]), "bias": torch.zeros(1)})
    assert head(torch.tensor([[[0.0, 3, 1]]]))[0].item() == pytest.approx(6)


@pytest.mark.parametrize(("shares", "axis", "most"), [((0.25, 0), 2, 10), ((0, 0.25), 3, 5)])
def test_spec_augment_hides_whole_frames_or_bands_up_to_its_share(shares, axis, most):
    spectrograms = torch.rand(100, 1, 20, 40, generator=torch.Generator().manual_seed(0))
    changed = spec_augment(spectrograms, np.random.default_rng(0), *shares) != spectrograms
    assert torch.equal(changed.any(dim=axis), changed.all(dim=axis))
    assert changed.any(dim=axis).sum(dim=2).max() == most


def test_the_cosine_schedule():
    schedule = Schedule(epochs=1, steps_per_epoch=8, learning_rate=1, warmup=0.5, schedule="cosine")
    assert [schedule.factor(step) for step in (2, 4, 5, 6)] == pytest.approx([0.5, 1, 0.8536, 0.5], abs=1e-4)


class Pull(torch.nn.Module):
    """Notes the weight before each step."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.seen = []
        self.stop_at = stop_at

    def forward(self, model, batch, rng):
        if len(self.seen) == self.stop_at:
            raise KeyboardInterrupt
        self.seen.append(model.weight.item())
        return -model.weight.sum()


def test_weight_averaging_takes_the_mean_of_the_last_steps_and_resumes(monkeypatch):
    def trained(share, criterion, checkpoint=None):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        hardware = Hardware("cpu", "fp32")
        examples = {(epoch, index): 0 for epoch in range(6) for index in range(2)}
        loader = Loader(examples, Batches(2, 2, 6, Seed(0, None)), hardware)
        schedule = Schedule(epochs=6, steps_per_epoch=1, learning_rate=1, warmup=0, weight_averaging=share)
        fit(model, criterion, loader, schedule, dict, hardware=hardware, seed=Seed(0, None), checkpoint=checkpoint)
        return model.weight.item()

    last = trained(0, plain := Pull())
    expected = np.mean([*plain.seen[-2:], last])
    assert trained(0.5, Pull()) == pytest.approx(expected)
    monkeypatch.setattr(Checkpoint, "is_due", lambda self, epoch_ended: True)
    with pytest.raises(KeyboardInterrupt):
        trained(0.5, Pull(stop_at=5), Checkpoint(Path("checkpoint.safetensors")))
    assert trained(0.5, Pull(), Checkpoint(Path("checkpoint.safetensors"))) == pytest.approx(expected)


def test_a_users_own_parts_train_and_the_run_says_what_it_needs(data, run, refused):
    write("configs.py", OWN_CODE)
    own = ("backbone=test_resnet", "head=MaxHead", "loss=constant_loss", "transform=shouting", "extra=false")
    printed = run("--config", "laptop", *SMALL_SCENES, *own, "--data", data, "--out", "a")
    assert "loss 7.0000" in printed
    assert "transformed torch.Size([16, 1, 48])" in printed
    assert "Did you mean 'focal'" in refused("--config", "laptop", *SMALL_SCENES, "loss=focl", "--data", data)
    assert "Bundle its export" in refused("bundle", "--model", "a", "--out", "bundle", "--skip-wheels")
    Path("configs.py").rename("a/configs.py")
    assert "head=MaxHead" in run("info", "a")
    assert "needs the configs.py that defines it" in refused("submit", "--model", "a", "--data", data)


def test_unused_parameters_are_found_and_a_pruned_backbone_still_pools():
    config = load_config("demo", ["backbone=test_resnet", "drop_stages=3"])
    network = AudioNetwork(config, 3)
    assert network(torch.zeros(2, 1, *network.size))[0].shape == (2, 3)
    assert not network.has_idle_parameters
    # Its last norm belongs to the classifier, which pooling over time goes around.
    assert AudioNetwork(replace(config, backbone="test_convnext", drop_stages=0, neck=8), 3).has_idle_parameters


def test_resnest_is_fetched_from_its_authors_release(monkeypatch):
    asked = []
    monkeypatch.setattr("torch.hub.load_state_dict_from_url", lambda url, **options: asked.append(url) or {})
    monkeypatch.setattr("resnest.torch.resnest50_fast_1s1x64d", torch.nn.Sequential)
    starting_weights(AudioConfig(backbone=RESNEST))
    assert [url.split("/")[2:5] for url in asked] == [["github.com", "zhanghang1989", "ResNeSt"]]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("laptop", "augment.mixup_p=0.1"),
        ("laptop", "scenes.embedding_weight=1"),
        ("laptop", "n_folds=3"),
        ("demo", "soundscapes.mix_p=0"),
        ("laptop_field", "extra=true"),
    ],
)
def test_a_field_that_has_no_effect_is_warned_of(name, change, monkeypatch):
    monkeypatch.setattr("fieldmark.common.logging.log.warning", (warnings := []).append)
    warn_of_unused_fields(load_config(name))
    warn_of_unused_fields(load_config(name, [change]))
    assert [each.rpartition(": ")[2] for each in warnings] == [change.partition("=")[0]]


def test_missing_data_is_reported_before_torch_is_imported():
    script = "import sys, fieldmark.cli; sys.modules['torch'] = None; fieldmark.cli.main()"
    ended = subprocess.run(
        [sys.executable, "-c", script, "--config", "resnext50_extra"], capture_output=True, text=True
    )
    assert "train_extended.csv (in the authors' repository" in ended.stderr


def test_extra_recordings_of_a_held_out_recordist_sit_the_fold_out():
    names = (("Ann", False), ("Bo", False), ("", False), ("ANN", True), ("Bo", True), ("", True))
    recordings = [Recording("a", "", None, extra, recordist) for recordist, extra in names]
    assert extras_by_held_out_recordists(recordings, np.array([0, 1, 0, -1, -1, -1]), 0).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize("root", ["data", "data/train"])
def test_class_folders_follow_birdnet_analyzer(root, tmp_path):
    for folder in ("rising", "falling", "rising,falling", "-Rising", "Other", "Silence", "background"):
        write_sound(f"{root}/{folder}/0.wav", np.zeros(100))
    write_sound("data/val/rising/0.wav", np.zeros(100))
    collection = read_collection(load_paths("data"), extra=False, needs_noise=True)
    corpus = prepare_corpus(collection, survey_collection(collection, AudioConfig(), Cache(tmp_path)))
    assert [each.code for each in corpus.species] == ["falling", "rising"]
    assert [(each.label, each.also) for each in corpus.items] == [(0, ()), (1, ()), (1, (0,))]
    assert [each.label for each in corpus.negatives] == [1]
    assert len(corpus.noise) == 3
