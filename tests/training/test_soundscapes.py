import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import RATE_HZ, chorus, rows_of, write, write_sound, write_two_calls
from hypothesis import given
from hypothesis import strategies as st
from tiny_scans import BIRDS, ToneModel, record, use_model

from fieldmark.common.species import Species
from fieldmark.corpus import folds
from fieldmark.corpus.features import Teacher
from fieldmark.corpus.soundscape_files import find_soundscapes
from fieldmark.corpus.soundscapes import blended_target, prepare_soundscapes
from fieldmark.data import MelReader, Seed, WindowDataset, WindowSampler, window_probabilities
from fieldmark.errors import UserError
from fieldmark.formats import synthetic
from fieldmark.formats.annotations import AnnotatedFile, Annotation, WindowTargets
from fieldmark.media.cache import Cache
from fieldmark.models.run_folder import open_run
from fieldmark.project import load_config
from fieldmark.scan import scan_audio
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import Verdict
from fieldmark.schema import Soundscapes

NAN = np.nan
NAMES = list(synthetic.VOICES)
TINY = [
    "backbone=test_resnet", "pretrained=false", "neck=32", "epochs=1", "batch_size=16",
    "front_end.rate_hz=16000", "front_end.fmax_hz=8000", "front_end.n_mels=48", "front_end.hop=1024",
]  # fmt: skip
FIELD = ("--config", "laptop_field", "--set", *TINY, "soundscapes.per_epoch=32")


@pytest.fixture
def sites():
    """Three sites with two files each, named alike. In each, two species sing in turn, marked in Audacity."""
    for number in range(6):
        singers = (number % 3, (number + 1) % 3)
        path = Path(f"sites/site{number // 2}/{number % 2}.wav")
        write_sound(path, chorus(singers) * (1 - number / 10), RATE_HZ)
        write(path.with_suffix(".txt"), f"0.2\t3.2\t{NAMES[singers[0]]}\n5.2\t8.2\t{NAMES[singers[1]]}\n")
    return Path("sites")


def labels_of(*annotations, spans=()):
    species = [Species("a"), Species("b")]
    file = AnnotatedFile(
        Path("x"),
        tuple(Annotation(*annotation[:2], Species("a"), *annotation[2:]) for annotation in annotations),
        spans,
    )
    return WindowTargets(file, {each: at for at, each in enumerate(species)}, 2)


@pytest.mark.parametrize(
    ("annotation", "spans", "expected"),
    [
        ((2, 4), [(0, 9)], [1, 0]),
        ((2.9, 4), [(0, 9)], [NAN, 0]),  # grazed
        ((2.9, 3), [(0, 9)], [1, 0]),  # brief, and all inside
        ((3, 4), [(0, 9)], [0, 0]),
        ((3, 4), [(2, 9)], [NAN, NAN]),  # nobody listened to most of it
        ((0, 5, True, False), [(0, 5)], [1, 0]),  # a table's row
        ((0, 60, True, False), [(0, 60)], [NAN, 0]),  # somewhere in a whole file
        ((0, 3, True, False), [], [1, NAN]),  # verdicts say nothing of other species
        ((0, 3, False, False), [], [0, NAN]),
    ],
)
def test_the_labels_of_the_first_three_seconds(annotation, spans, expected):
    np.testing.assert_array_equal(labels_of(annotation, spans=spans).of_window(0, 3), expected)


def test_a_target_is_the_mean_of_label_and_teacher_and_either_stands_in_for_the_other():
    labels = np.array([1, 0, NAN, 1, NAN])
    scores = np.array([0.6, 0.2, 0.3, NAN, NAN])
    np.testing.assert_allclose(blended_target(labels, [scores], Soundscapes()), [0.8, 0.1, 0.3, 1, NAN], 1e-6)
    assert blended_target(np.full(10, NAN), [np.ones(10)], Soundscapes()).sum() == pytest.approx(4)


@given(st.integers(1, 50), st.integers(1, 50), st.integers(1, 500))
def test_full_balance_favours_two_species_equally_and_a_few_windows_never_take_over(common, rare, empty):
    present = [np.array([[at, at >= common, 1]]) for at in range(common + rare)]
    odds = window_probabilities(present, common + rare + empty, 1)
    favour = odds - odds[-1]
    assert odds.sum() == pytest.approx(1)
    assert favour[:common].sum() == pytest.approx(favour[common:].sum())
    assert 0 < favour.sum() <= 3 * (common + rare) / len(odds) + 1e-9


def test_a_window_holds_the_birds_of_its_target_also_when_mixed_or_short(tmp_path):
    write_two_calls()
    config = load_config("laptop_field", ["soundscapes.pitch=0", "soundscapes.denoise_p=0"])
    corpus = prepare_soundscapes(config, find_soundscapes(config, Path("data")), (), None, Cache(tmp_path))
    windows = WindowDataset(
        WindowSampler(corpus.tracks, 3, config.soundscapes), MelReader(config.front_end), Seed(0, None), None
    )
    bands = [np.abs(windows.centres_hz - hz).argmin() for hz in (5000, 1000)]
    examples = [windows[0, index] for index in range(150)]
    loud = np.array([each["power"][bands].max(axis=1) > 1000 for each in examples])
    target, known = (np.array([each[name] for each in examples]) > 0 for name in ("target", "known"))
    assert (loud == target)[known].mean() > 0.98
    assert target.all(axis=1).any()
    assert not target.any(axis=1).all()


def test_test_folders_and_copies_of_labelled_files_are_not_trained_on(sites):
    shutil.copytree(sites / "site0", sites / "test")
    shutil.copytree(sites / "site1", "archive", ignore=shutil.ignore_patterns("*.txt"))
    write_sound("archive/other/0.wav", chorus((3, 3)), RATE_HZ)  # the name and size of a labelled one
    files = find_soundscapes(load_config("laptop_field", ["teacher=any", "unlabelled=archive"]), sites)
    assert [each.name for each in files if not each.is_labelled] == ["other/0.wav"]
    assert {each.path.parent.name for each in files if each.is_labelled} == {"site0", "site1", "site2"}


def test_verdicts_overrule_the_teacher_in_excerpts_of_a_long_recording(monkeypatch, tmp_path):
    record("archive/long.wav", "-" * 60 + "BBB" + "-" * 20 + "TTT" + "-" * 9)
    model = use_model(monkeypatch, ToneModel())
    scan_audio(["archive"], "tones", "scan")
    with open_store(Path("scan")) as store:
        content = store.files()[0].content
        wrong = Verdict(content, 60, 63, BIRDS[0], "wrong", corrected=BIRDS[1])
        store.verdicts.add([wrong, Verdict(content, 83, 86, BIRDS[2], "right")])
    with pytest.raises(UserError, match="says nothing of the others"):
        find_soundscapes(load_config("laptop_field"), Path("scan"))
    write("list.txt", "Turdus merula\nErithacus rubecula\nParus major\n")
    config = load_config("laptop_field", ["teacher=tones", "species=list.txt"])
    corpus = prepare_soundscapes(config, find_soundscapes(config, Path("scan")), (), Teacher([model]), Cache(tmp_path))
    assert [each.common_name for each in corpus.species] == ["European Robin", "Great Tit", "Eurasian Blackbird"]
    assert [each.seconds for each in corpus.tracks] == [12, 12]
    targets = [track.target(4.5, 7.5, config.soundscapes)[0] for track in corpus.tracks]
    np.testing.assert_allclose(targets, [[0.5, 0, 0], [0, 0.89, 0]], atol=0.03)


def test_a_large_archive_is_sampled(sites):
    config = load_config("laptop", ["teacher=any", "unlabelled=sites", f"soundscapes.max_hours={25 / 3600}"])
    assert len(find_soundscapes(config, Path())) == 3


@pytest.mark.parametrize(
    ("name", "changes", "hint"),
    [
        ("laptop_field", [], "--set teacher=MODEL"),
        ("laptop", ["unlabelled=archive"], "needs a teacher"),
        ("laptop", ["unlabelled=nowhere", "teacher=any"], "There is no folder"),
        ("laptop", ["unlabelled=test_soundscapes", "teacher=any"], "test soundscapes"),
        ("laptop", ["rounds=2"], "unlabelled=DIR"),
        ("demo", ["labelled=archive"], "Use a config with scenes"),
    ],
)
def test_mistakes_get_a_hint(name, changes, hint):
    for folder in ("archive", "test_soundscapes"):
        write_sound(f"{folder}/a.wav", np.zeros(100))
    with pytest.raises(UserError, match=hint):
        find_soundscapes(load_config(name, changes), Path("archive"))


def test_labels_alone_train_by_site_in_two_rounds_and_the_leak_is_named(sites, run, monkeypatch):
    write(sites / "site0/broken.wav", "not audio")
    printed = run(
        *FIELD, "n_folds=3", "folds=0", "soundscapes.group_by=site", "rounds=2", "--data", sites, "--out", "a"
    )
    assert "4 to train on, 2 to validate on" in printed
    assert len({(row["recording"].split("/")[0], row["fold"]) for row in rows_of("a/folds.csv")}) == 3
    assert [row["network"] for row in rows_of("a/history.csv")] == ["fold 0", "fold 0 round 2"]
    assert list(open_run("a").metrics)[:2] == ["macro_auc", "cmap"]
    assert [each.code for each in open_run("a").species] == sorted(NAMES[:3])
    monkeypatch.setattr(folds.log, "warning", (warnings := []).append)
    folds.warn_if_trained_on([Path("a")], sorted(sites.rglob("*.wav")))
    assert "trained on 6 files of these" in warnings[0]
    monkeypatch.delattr(folds.log, "warning")
    assert "trained on 2 of the 2" in run(*FIELD, "n_folds=3", "folds=0", "teacher=a", "--data", sites, "--out", "b")


def test_an_archive_and_a_teacher_alone_give_a_model_that_exports(sites, demo_run, run):
    for table in sites.rglob("*.txt"):
        table.unlink()
    write(sites / "log.txt", "")
    run(*FIELD, f"teacher={demo_run}", "--data", sites, "--out", "a")
    assert [each.code for each in open_run("a").species] == sorted(NAMES[:3])
    assert "windows of training audio" in run("export", "--model", "a")


def test_soundscapes_join_scenes_with_the_classes_that_have_no_recording(sites, data, run):
    shutil.move(sites / "site2", "archive")
    data = shutil.copytree(data, Path("clef"), ignore=shutil.ignore_patterns("test_audio", "extra_audio"))
    write(data / "sample_submission.csv", f"row_id,{','.join(NAMES)},frog,toad\na_5{',0' * 8}\n")
    write(sites / "site0/0.txt", "1\t2\tfrog\n3\t4\tcow\n")
    changes = ("scenes.per_epoch=16", "extra=false", "folds=0", "n_folds=2", "labelled=sites", "unlabelled=archive")
    run("--config", "laptop", "--set", *TINY, *changes, "rounds=2", "--data", data, "--out", "a")
    assert [each.code for each in open_run("a").species] == sorted([*NAMES, "frog"])
    assert {"macro_auc", "soundscape_macro_auc"} <= open_run("a").metrics.keys()
    assert "4 labelled soundscapes (1 min) and 2 unlabelled" in open_run("a").trained_on[-1]
