"""BirdNET v2.4 as a backbone, with its real weights and generated audio."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soxr
import test_scan_only
import torch
from filelock import FileLock
from helpers import RATE_HZ, chorus, prepared, rows_of, write, write_sound, write_two_calls
from hypothesis import given
from hypothesis import strategies as st
from tflite_models import Editor, hidden_layer, litert_results, to_fp16
from tiny_scans import BIRDS, ToneModel, record, use_model

from fieldmark.birdnet_network import BirdNetClassifier
from fieldmark.common.species import Species, match
from fieldmark.corpus.recordings import Corpus, Labelled
from fieldmark.corpus.scan_targets import targets_of
from fieldmark.corpus.soundscape_files import find_soundscapes, teaching_scans
from fieldmark.corpus.soundscapes import SoundscapeCorpus, prepare_soundscapes
from fieldmark.data import Seed, WaveformDataset, WindowSampler
from fieldmark.errors import UserError
from fieldmark.export.birdnet import write_birdnet
from fieldmark.media.cache import Cache
from fieldmark.models.base import Prediction, Predictor, sigmoid
from fieldmark.models.fast_birdnet import BirdNetNetwork
from fieldmark.models.fast_birdnet.convert import check_audio
from fieldmark.models.fast_birdnet.to_torch import read_network
from fieldmark.models.ranges import RangeModel, Ranges
from fieldmark.models.registry import open_model
from fieldmark.models.run_folder import open_run
from fieldmark.project import load_config
from fieldmark.scan import detections, scan_audio
from fieldmark.scan.options import TableOptions
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import NeverHere, Verdict
from fieldmark.training import finetuning
from fieldmark.training.finetuning import BirdNetRecipe, matching_scale, open_birdnet
from fieldmark.training.pruning import ChannelRegression, pruned

WREN = "Troglodytes troglodytes"
FEW_STEPS = ("batch_size=4", "soundscapes.per_epoch=8", "epochs=1")


def windows():
    """Four of the demo's birds, of which the last is cut short as at the end of a file."""
    samples = soxr.resample(chorus(), RATE_HZ, 48_000).reshape(4, -1)[:, :144_000].copy()
    samples[-1, 90_000:] = 0
    return samples


def write_sites(folder):
    """Four files of 5 s. BirdNET knows the species of one label, and not that of the other."""
    for number in range(4):
        path = write_sound(folder / f"site{number // 2}/{number}.wav", chorus([number % 2]) / (1 + number), RATE_HZ)
        write(path.with_suffix(".txt"), f"0.2\t2.8\t{('booming', WREN)[number % 2]}\n")
    return folder


@pytest.fixture(scope="module", autouse=True)
def small_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finetuning, "SAMPLE_SIZE", 4)
        yield


@pytest.fixture(scope="session")
def birdnet(birdnet_file):
    return open_birdnet(load_config("finetune", [f"backbone={birdnet_file}"]))


@pytest.fixture(scope="module")
def field_run(made, home, birdnet_file):
    with FileLock(home / "field_sites.lock"):
        if not (sites := home / "field_sites").exists():
            write_sites(sites)
    changes = (f"backbone={birdnet_file}", "n_folds=2", "folds=all", *FEW_STEPS)
    return made("finetune_field", "--config", "finetune_field", "--data", sites, "--set", *changes)


@pytest.fixture(scope="module")
def field_export(made, field_run):
    return made("finetune_field_export", "export", "--model", field_run)


# --- The network


def test_untrained_it_gives_birdnets_scores_and_so_does_its_export(birdnet, birdnet_file, tmp_path):
    audio = np.concatenate([check_audio(144_000), windows()])
    expected_logits, expected_embeddings = litert_results(birdnet_file, audio)
    write_birdnet(birdnet.network, 144_000, tmp_path / "export")
    with torch.autocast("cpu", torch.bfloat16):  # as a run is opened on a processor that has it
        in_torch = [each.numpy() for each in birdnet.network(torch.from_numpy(audio))]
    for logits, embeddings in (in_torch, BirdNetNetwork(tmp_path / "export")(audio)):
        assert np.abs(logits - expected_logits).max() < 0.01
        assert np.abs(sigmoid(logits) - sigmoid(expected_logits)).max() < 0.002
        assert np.abs(embeddings - expected_embeddings).max() < 0.01


def test_a_known_species_starts_from_its_row_and_a_new_one_from_nothing(birdnet):
    audio = torch.from_numpy(windows()[:2])
    logits, _ = birdnet.for_species([Species("booming"), Species("Eurasian Wren")])(audio)
    (wren,) = match([Species(WREN)], birdnet.species)
    torch.testing.assert_close(logits[:, 1], birdnet.network(audio)[0][:, wren])
    assert logits[:, 0].tolist() == [-4, -4]


def test_fp16_weights_are_read_and_another_network_is_refused(birdnet, birdnet_file):
    to_fp16(edit := Editor(birdnet_file))
    head = read_network(edit.save(Path("half.tflite"))).head
    torch.testing.assert_close(head.weight, birdnet.network.head.weight, atol=1e-3, rtol=1e-3)
    hidden_layer(edit := Editor(birdnet_file))
    for path in (edit.save(Path("custom.tflite")), write("text.tflite", "not a model")):
        with pytest.raises(UserError, match="cannot be a backbone"):
            read_network(path)


@pytest.mark.parametrize(
    ("name", "change", "hint"),
    [
        ("laptop", "backbone=birdnet-2.4", "drop_stages, neck, pooling, front_end, scenes"),
        ("finetune", "front_end.window_s=5", "front_end cannot be used"),
        ("finetune", "pretrained=false", "pretrained cannot be used"),
        ("finetune", "backbone=resnet18", "frozen_stages, confidence_from=backbone"),
        ("finetune_slim", "all_classes=true", "only knows what it is taught"),
        ("finetune_slim", "folds=all", "cannot be averaged"),
    ],
)
def test_fields_that_do_not_go_together_are_named(name, change, hint):
    with pytest.raises(UserError, match=hint):
        load_config(name, [change])


def test_a_published_config_takes_birdnets_front_end_with_its_backbone():
    front_end = load_config("resnext50_extra", ["backbone=birdnet-2.4"]).front_end
    assert (front_end.rate_hz, front_end.window_s) == (48_000, 3)


# --- Pruning


def test_a_regression_finds_the_channels_that_make_the_output():
    inputs = torch.randn(8, 6, 5, 5, generator=torch.Generator().manual_seed(0))
    inputs[:, 5] = inputs[:, 4]  # a copy adds nothing
    outputs = 3 * inputs[:, [4]] + inputs[:, [1]] + 7
    first, second = ChannelRegression.of([(inputs, outputs)], torch.zeros(1, 6, 1, 1)).best_inputs(2)
    assert first in (4, 5)
    assert second == 1


def test_a_pruned_network_follows_the_full_one_and_exports(birdnet, tmp_path):
    audio = torch.from_numpy(np.concatenate([windows(), windows()[:, ::-1]]))
    slim = pruned(birdnet.network, audio)
    with torch.no_grad():
        full, cut = (network(audio)[1] for network in (birdnet.network, slim))
    assert torch.cosine_similarity(full - full.mean(dim=0), cut - cut.mean(dim=0)).mean() > 0.7
    write_birdnet(slim, 144_000, tmp_path / "export")
    np.testing.assert_allclose(BirdNetNetwork(tmp_path / "export")(audio.numpy())[1], cut, atol=0.01)


# --- Recordings


class HeardAt(Predictor):
    """In place of BirdNET: it hears the first species in a window that holds a loud sample, and lacks the second."""

    name = fingerprint = "heard"
    species = (Species("known"),)
    rate_hz = 48_000
    window_s = 3.0

    def predict(self, waveforms):
        return Prediction(
            (waveforms.max(axis=1, keepdims=True) > 0.5).astype(np.float32), np.zeros((len(waveforms), 1))
        )


def test_crops_follow_the_backbones_scores_and_negatives_avoid_them(birdnet, monkeypatch, tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.01, 30 * 48_000)
    samples[20 * 48_000 : 22 * 48_000] = 0.9
    paths = [write_sound(f"{name}.wav", samples, 48_000) for name in ("known", "new")]
    sounds, _ = prepared(paths, 48_000, tmp_path)
    items = [Labelled(sounds[path], label) for label, path in enumerate(paths)]
    species = (Species("known"), Species("new"))
    monkeypatch.setattr(finetuning, "open_model", lambda *_: HeardAt())
    config = load_config("finetune", ["augment.gaussian_p=0", "augment.background_p=0", "negative_share=0.5"])
    corpus = Corpus(species, [], items, [], [], [])
    recipe = BirdNetRecipe(config, birdnet, corpus, SoundscapeCorpus(species, [], np.zeros(0), []), Cache(tmp_path))
    crops, count, _ = recipe.dataset_and_loss(items, Seed(0, None), 0)
    assert count == 4
    assert [crops[0, index]["target"].tolist() for index in range(4)] == [[1, 0], [0, 1], [0, 0], [0, 0]]
    known, new, negative = (
        np.mean([crops[epoch, at]["waveform"].max() > 0.5 for epoch in range(60)]) for at in range(3)
    )
    assert known > 0.7 > 0.35 > new > 0
    assert negative == 0


def test_folds_give_curves_that_crop_another_run(birdnet_file, run):
    for folder in ("audio/booming", "audio/falling"):
        for number in range(2):
            write_sound(f"mine/{folder}/{number}.wav", chorus([len(folder) + number])[: 4 * RATE_HZ], RATE_HZ)
    write("mine/train.csv", "ebird_code,filename\nbooming,0.wav\nbooming,1.wav\nfalling,0.wav\nfalling,1.wav\n")
    small = ("--config", "finetune", "--data", "mine", "--set", f"backbone={birdnet_file}", "epochs=1", "n_folds=2")
    printed = run(*small, "--out", "first")
    assert "these start from nothing: booming, falling" in printed
    assert "there are no noise clips" in printed
    assert "CC BY-NC-SA" in printed
    assert "CC BY-NC-SA" in open_run("first").terms
    run("confidence", "--model", "first")
    assert "Confidence cropping for 2 of the 2" in run(*small, "folds=0", "confidence_from=first", "--out", "second")


# --- Soundscapes


def test_labels_train_one_network_that_keeps_all_classes_and_states_its_gain(field_run, birdnet):
    stored = open_run(field_run)
    assert stored.species == (*birdnet.species, Species("booming"))
    assert [file.name for file in (field_run / "weights").iterdir()] == ["all.safetensors"]
    assert {"file_cmap", "file_cmap_gain"} <= stored.metrics.keys()
    assert "held-out recordings, cmAP over the species that BirdNET knows went from" in stored.notes[-1]
    (network,) = open_model(field_run).modules
    changed = torch.cosine_similarity(network.head.weight[:-1], birdnet.network.head.weight).flatten() < 1 - 1e-5
    assert [birdnet.species[at].scientific_name for at in np.flatnonzero(changed)] == [WREN]
    assert network.head.weight[-1].any()
    frozen, trained = (
        [torch.equal(ours.project.weight, theirs.project.weight) for ours, theirs in pairs]
        for pairs in (
            zip(network.blocks[:7], birdnet.network.blocks[:7], strict=True),
            zip(network.blocks[7:], birdnet.network.blocks[7:], strict=True),
        )
    )
    assert all(frozen)
    assert not any(trained)


def test_flattened_logits_are_stretched_back():
    wanted = torch.randn(40, 100, generator=torch.Generator().manual_seed(0))
    assert matching_scale(wanted, wanted) == (1, 0)
    assert matching_scale((wanted / 2 - 1).flip(0), wanted) == pytest.approx((2, 2), abs=1e-3)


def test_its_export_gives_the_runs_scores_and_has_the_range_model(field_run, field_export, run):
    ours, exported = (open_model(each).predict(windows()) for each in (field_run, field_export))
    np.testing.assert_allclose(exported.probabilities, ours.probabilities, atol=0.002)
    np.testing.assert_allclose(exported.embeddings, ours.embeddings, atol=0.01)
    assert "CC BY-NC-SA" in run("info", field_export)
    filtered = detections.RangeFilter([Species("Goldcrest"), Species("Wrentit")], str(field_export), ())
    assert filtered.likely(detections.Position(53, -7.5), 18).tolist() == [True, False]


def test_its_export_is_bundled_and_adapted(field_export, run):
    run("adapt", "--model", field_export, "--data", write_sites(Path("sites")), "--out", "adapted")
    run("bundle", "--model", "adapted", "--out", "bundle", "--skip-wheels")
    shutil.rmtree("adapted")
    assert "AviList" in (notice := Path("bundle/NOTICE.txt").read_text())
    assert "CC BY-NC-SA" in notice.partition("  - adapted: ")[2]
    assert len(open_model("bundle/models/adapted").predict(windows()).probabilities[0]) == 6523


@test_scan_only.pytestmark
def test_its_export_scans_and_searches_without_torch(field_export):
    write_sites(Path("sites"))
    for command in (
        ("scan", "sites", "--model", field_export, "--lat", "53", "--lon", "-7.5", "--out", "season"),
        ("search", "season", "--like", "sites/site0/0.wav", "--out", "similar.csv"),
    ):
        result = test_scan_only.fieldmark(*command)
        assert result.returncode == 0, result.stderr
        assert "without a range model" not in result.stderr
    assert rows_of("similar.csv")


def test_a_slim_network_lists_only_what_it_was_taught(birdnet_file, run):
    changes = (f"backbone={birdnet_file}", *FEW_STEPS, "refit_epochs=1")
    printed = run("--config", "finetune_slim", "--data", write_sites(Path("sites")), "--out", "a", "--set", *changes)
    assert "better than BirdNET cannot be known" in printed  # four files cannot fill its folds
    assert [row["epoch"] for row in rows_of("a/history.csv")] == ["1", "2"]
    assert open_run("a").species == (Species(WREN, WREN, "Eurasian Wren"), Species("booming"))


def test_where_nothing_is_known_the_target_is_birdnets_own_score(birdnet, tmp_path):
    species = (Species(WREN),)
    config = load_config("finetune_field")
    soundscapes = SoundscapeCorpus(species, [], np.zeros(0), [])
    recipe = BirdNetRecipe(config, birdnet, Corpus((), [], [], [], [], []), soundscapes, tmp_path)
    network = BirdNetClassifier(1, frozen_stages=config.frozen_stages)
    network.start_from(recipe.starting_weights())
    slopes = []
    for known in (0.0, 1.0):
        batch = {
            "waveform": torch.from_numpy(windows()[:1]),
            "target": torch.ones(1, 1),
            "known": torch.tensor([[known]]),
        }
        slopes.append(torch.autograd.grad(recipe.loss([])(network, batch, None), network.head.bias)[0].item())
    assert slopes == pytest.approx([0, -1], abs=0.01)


def test_a_fold_is_not_taught_the_absence_of_a_species_whose_only_label_it_holds_out(birdnet, tmp_path):
    config = load_config("finetune_field", ["soundscapes.mix_p=0", "soundscapes.decoy_p=0"])
    corpus = prepare_soundscapes(
        config, find_soundscapes(config, write_sites(Path("sites"))), (), None, Cache(tmp_path)
    )
    recipe = BirdNetRecipe(config, birdnet, Corpus((), [], [], [], [], []), corpus, tmp_path)
    for tracks, wren_is_known in ((corpus.tracks, True), (corpus.tracks[::2], False)):
        examples, _, _ = recipe.dataset_and_loss([], Seed(0, None), 0, tracks)
        assert any(examples[0, index]["known"][0] for index in range(5)) == wren_is_known


def test_a_waveform_holds_the_birds_of_its_target_also_when_mixed_or_short(tmp_path):
    write_two_calls()
    config = load_config("finetune_field")
    corpus = prepare_soundscapes(config, find_soundscapes(config, Path("data")), (), None, Cache(tmp_path))
    dataset = WaveformDataset(WindowSampler(corpus.tracks, 3, config.soundscapes), config.front_end, Seed(0, None))
    examples = [dataset[0, index] for index in range(100)]
    spectra = np.abs(np.fft.rfft([each["waveform"] for each in examples]))
    loud = np.stack([spectra[:, round(2.7 * hz) : round(3.3 * hz)].max(axis=1) > 8000 for hz in (5000, 1000)], axis=1)
    target, known = (np.array([each[name] for each in examples]) > 0 for name in ("target", "known"))
    assert (loud == target)[known].all()
    assert target.all(axis=1).any()
    assert not target.any(axis=1).all()


@pytest.mark.parametrize("invented_share", [0, 1])
def test_decoys_are_whole_windows_of_which_nothing_is_known(invented_share, tmp_path):
    config = load_config("finetune_field", ["soundscapes.decoy_p=1", f"soundscapes.invented_share={invented_share}"])
    corpus = prepare_soundscapes(
        config, find_soundscapes(config, write_sites(Path("sites"))), (), None, Cache(tmp_path)
    )
    dataset = WaveformDataset(WindowSampler(corpus.tracks, 3, config.soundscapes), config.front_end, Seed(0, None))
    for example in (dataset[0, index] for index in range(20)):
        assert (example["waveform"].shape, example["waveform"].dtype) == ((144_000,), np.float32)
        assert 0 < example["waveform"].std() < np.inf
        assert not example["known"].any()


# --- A scan without labels


def test_targets_from_scores_context_and_range():
    logits = np.array([[-2.5, -2.5], [-7.5, -2.5], [-7.5, -2.5]])
    targets = targets_of(logits, np.array([1, np.exp(-2)]), reach=1)
    np.testing.assert_allclose(targets[:, 0], sigmoid(1.5 * np.array([0, -3.5, -5])), rtol=1e-5)
    np.testing.assert_allclose(targets[:, 1], sigmoid(np.array(-1.5)), rtol=1e-5)


@given(st.lists(st.floats(-7, 7), min_size=1, max_size=30), st.integers(0, 5), st.floats(0.03, 1))
def test_context_never_lowers_a_target_or_lifts_one_above_the_best_window(logits, reach, in_range):
    alone, smooth = (targets_of(np.array(logits)[:, None], np.array([in_range]), each) for each in (0, reach))
    assert (smooth >= alone).all()
    assert smooth.max() == pytest.approx(alone.max())


@pytest.fixture
def scan(monkeypatch):
    """A blackbird and a robin are in range. The Great Tit, which scores highest, is not."""
    use_model(monkeypatch, ToneModel())
    model = RangeModel("ranges", "", BIRDS, lambda *_: np.array([0.9, 0.9, 0.001]))
    monkeypatch.setattr(detections, "open_ranges", lambda species, _: Ranges(model, species))
    record("archive/pond/a.wav", "---bbb---TTT---TTT")
    record("archive/ridge/b.wav", "rrr---", seed=1)
    scan_audio(["archive"], "tones", "scan", TableOptions(latitude=53, longitude=-7.5))
    return Path("scan")


def taught_by(scan, *changes):
    config = load_config("finetune_field", changes)
    corpus = prepare_soundscapes(
        config, find_soundscapes(config, scan), (), None, Cache(Path("cache")), teaching_scans(config, scan)
    )
    targets = {
        (track.file.path.parent.name, start_s): track.target(start_s, start_s + 3, config.soundscapes)[0]
        .round()
        .tolist()
        for track in corpus.tracks
        for start_s in range(0, int(track.seconds), 3)
    }
    return [each.code for each in corpus.species], {place: target for place, target in targets.items() if 1 in target}


def test_a_scan_teaches_only_species_in_range(scan):
    assert taught_by(scan) == (["eurbla", "eurrob1"], {("pond", 3): [1, 0], ("ridge", 0): [0, 1]})


def test_verdicts_and_rules_overrule_the_stored_scores_and_the_range_model(scan):
    with open_store(scan) as store:
        pond = store.files()[0].content
        store.verdicts.add([Verdict(pond, 3, 6, BIRDS[0], "wrong"), Verdict(pond, 9, 12, BIRDS[2], "right")])
        store.verdicts.add_rule(NeverHere(BIRDS[1], "ridge"))
    assert taught_by(scan) == (["eurbla", "gretit1"], {("pond", 9): [0, 1], ("pond", 15): [0, 1]})


def test_an_excerpt_around_a_verdict_has_the_scores_of_its_own_seconds(scan):
    record("archive/moor/long.wav", "-" * 60 + "bbb" + "rrr" + "-" * 20, seed=3)
    scan_audio(["archive"], "tones", scan)
    with open_store(scan) as store:
        store.verdicts.add([Verdict(store.find("moor/long.wav").content, 60, 63, BIRDS[0], "right")])
    config = load_config("finetune_field")
    track, *_ = prepare_soundscapes(
        config, find_soundscapes(config, scan), (), None, Cache(Path("cache")), [scan]
    ).tracks
    assert track.file.excerpt_start_s == 55.5
    targets = [track.target(start_s, start_s + 3, config.soundscapes)[0] for start_s in (1.5, 4.5, 7.5)]
    assert np.round(targets).tolist() == [[0, 0], [1, 0], [0, 1]]


def test_a_file_that_changed_since_the_scan_is_not_taught_its_old_scores(scan):
    record("archive/ridge/b.wav", "------", seed=2)
    assert taught_by(scan) == (["eurbla"], {("pond", 3): [1]})


def test_a_scan_without_a_place_needs_a_species_list(scan):
    scan_audio(["archive"], "tones", "nowhere")
    with pytest.raises(UserError, match="no coordinates"):
        taught_by(Path("nowhere"))
    assert taught_by(Path("nowhere"), f"species={write('list.txt', 'Turdus merula')}")[1] == {("pond", 3): [1]}
    with pytest.raises(UserError, match="scan the audio with --lat and --lon"):
        taught_by(Path("archive"))


def test_without_labels_a_run_says_that_it_cannot_know(scan, birdnet_file, run):
    printed = run(
        "--config", "finetune_field", "--data", scan, "--out", "a", "--set", f"backbone={birdnet_file}", *FEW_STEPS
    )
    assert "better than BirdNET cannot be known" in printed
    assert len(open_run("a").species) == 6522
