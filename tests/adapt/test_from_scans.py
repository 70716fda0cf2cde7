import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest
from band_model import BLACKBIRD, ROBIN, TIT, BandModel, detected, judge, record
from helpers import rows_of, write

from fieldmark.adapt.archive import sample
from fieldmark.adapt.job import adapt_to_verdicts
from fieldmark.adapt.queue import DETECTION, LIKELY_MISS, listening_queue
from fieldmark.common.species import Species
from fieldmark.models.adapted import read_adapted
from fieldmark.scan import scan_audio
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import NeverHere

AS_SCANNED = {0: {"eurbla"}, 1: {"eurbla"}, 2: {"eurrob1"}, 4: {"gretit1"}}
MENDED = {0: {"eurbla"}, 2: {"eurrob1"}, 3: {"eurrob1"}, 4: {"gretit1"}, 5: {"frog"}}
UNHEARD = "site1/5.wav"


def listen():
    for name in ("site0/0.wav", "site1/1.wav", "site0/2.wav"):
        judge(name, 0, BLACKBIRD, "right")
        judge(name, 1, BLACKBIRD, "wrong")
        judge(name, 3, ROBIN, "right")
        judge(name, 5, ROBIN, "wrong", Species("frog"))
        judge(name, 4, TIT, "unsure")


def queue(count=20, **options):
    with open_store(Path("scan")) as store:
        return listening_queue(store, count, **options)


def test_applying_needs_no_audio_and_can_be_undone(run, scan, adapted):
    before = Path("scan/detections.csv").read_bytes()
    assert detected()[UNHEARD] == AS_SCANNED
    shutil.rmtree("audio")
    run("apply", scan, "--model", adapted)
    assert list(detected().values()) == [MENDED] * 6
    run("apply", scan, "--undo")
    assert Path("scan/detections.csv").read_bytes() == before
    assert "No adapted model" in run("apply", scan, "--undo")


@pytest.mark.parametrize("model", ["model.bands", "adapted"])
def test_a_later_scan_with_either_model_stays_adapted(run, scan, adapted, model):
    run("apply", scan, "--model", adapted)
    record("audio/site0/later.wav", "bpratf- ", 7)
    run("scan", "audio", "--model", model, "--out", scan)
    assert detected()["site0/later.wav"] == MENDED


def test_a_renamed_scan_keeps_the_model_that_its_page_made(run, scan):
    listen()
    adapt_to_verdicts(Path(scan))
    Path(scan).rename("renamed")
    record("audio/site0/later.wav", "bpratf- ", 7)
    run("scan", "audio", "--out", "renamed")
    assert detected("renamed")["site0/later.wav"] == MENDED


def test_applying_a_model_that_has_moved_also_finds_its_base_again(run, adapted):
    record("audio/first.wav", "bpratf- ", 7)
    run("scan", "audio", "--model", adapted, "--out", "scan")
    Path(adapted).rename("moved")
    run("apply", "scan", "--model", "moved")
    record("audio/later.wav", "bpratf- ", 8)
    run("scan", "audio", "--out", "scan")
    assert detected()["later.wav"] == MENDED


def test_a_listed_species_that_the_model_lacks_appears_once_it_is_confirmed_or_learnt(run, scan, adapted):
    run("tables", scan, "--species", write("list.txt", "Great Tit\nFrog\n"))
    judge("site0/0.wav", 5, ROBIN, "wrong", Species("frog"))
    run("tables", scan)
    assert detected()["site0/0.wav"] == {4: {"gretit1"}, 5: {"frog"}}
    run("apply", scan, "--model", adapted)
    assert detected()[UNHEARD] == {4: {"gretit1"}, 5: {"frog"}}


def test_applying_names_the_thresholds_that_were_set_for_other_scores(run, scan, adapted):
    run("tables", scan, "--thresholds", write("own.csv", "species_code,threshold\neurbla,0.9\ngretit1,0.9\n"))
    assert "still hold for Eurasian Blackbird, whose" in run("apply", scan, "--model", adapted)


def test_published_records_say_who_named_the_species(run, scan, adapted):
    run("apply", scan, "--model", adapted)
    judge(UNHEARD, 0, BLACKBIRD, "right")
    judge(UNHEARD, 2, ROBIN, "wrong", TIT)
    run("tables", scan, "--format", "darwin-core", "--confirmed-only")
    with ZipFile("scan/darwin_core.zip") as archive:
        rows = rows_of(archive.extract("occurrence.csv"))
    named_by = {row["scientificName"]: row["identifiedBy"] for row in rows}
    assert re.fullmatch(r"bands .{8} adapted as adapted \w{8}", named_by.pop("Turdus merula"))
    assert named_by == {"Parus major": "a listener"}


def test_a_language_given_again_reaches_the_new_classes(run, scan, adapted, monkeypatch):
    def shouted(species, language, source):
        return [each.code.upper() for each in species]

    monkeypatch.setattr("fieldmark.scan.options.common_names", shouted)
    run("tables", scan, "--language", "de")
    run("apply", scan, "--model", adapted)
    run("tables", scan, "--language", "de")
    assert "FROG" in {row["common_name"] for row in rows_of("scan/species.csv")}


def test_what_cannot_be_applied(run, refused, scan, base, marked):
    assert "either" in refused("apply", scan)
    assert "no adapted model" in refused("apply", scan, "--model", base)
    run("adapt", "--model", write("other.bands", "other weights"), "--data", marked, "--out", "other")
    assert "another model" in refused("apply", scan, "--model", "other")


def test_verdicts_reach_files_that_nobody_heard(run, scan, base):
    listen()
    shutil.rmtree("audio")
    run("adapt", "--model", base, "--scan", scan, "--out", "adapted")
    run("apply", scan, "--model", "adapted")
    assert detected()[UNHEARD] == MENDED
    counts = {
        row["species_code"]: (row["windows_present"], row["windows_absent"]) for row in rows_of("adapted/gains.csv")
    }
    assert counts == {"eurbla": ("3", "3"), "eurrob1": ("3", "3"), "frog": ("3", "0")}


def test_a_few_verdicts_outweigh_a_false_alarm_that_fills_the_archive(run, base):
    for number in range(4):
        record(f"audio/{number}.wav", "p" * 60 + "b-", number)
    run("scan", "audio", "--model", base, "--out", "scan")
    for number in range(3):
        judge(f"{number}.wav", 0, BLACKBIRD, "wrong")
    adapt_to_verdicts(Path("scan"))
    assert detected()["3.wav"] == {60: {"eurbla"}}


def test_verdicts_serve_another_model_through_the_audio(run, scan):
    listen()
    other = write("other.bands", "other weights")
    assert "read again" in run("adapt", "--model", other, "--scan", scan, "--out", "adapted")
    run("scan", "audio", "--model", "adapted", "--out", "second")
    assert detected("second")[UNHEARD] == MENDED


def test_verdicts_join_other_labels(run, scan, base, marked):
    judge("site0/0.wav", 4, TIT, "wrong")
    run("adapt", "--model", base, "--scan", scan, "--data", marked, "--out", "adapted")
    assert [row["species_code"] for row in rows_of("adapted/gains.csv")] == ["eurbla", "eurrob1", "gretit1", "frog"]
    assert read_adapted(Path("adapted")).learnt_from == ("marked, scan (verdicts: 1)",)


def test_a_scan_without_verdicts_is_refused(refused, scan, base):
    assert "no verdicts yet" in refused("adapt", "--model", base, "--scan", scan, "--out", "adapted")


def test_adapting_from_the_page_says_what_changed_and_does_not_pile_up(scan):
    listen()
    changes = adapt_to_verdicts(Path(scan))
    assert changes.detections == [(BLACKBIRD, 9, 6), (ROBIN, 9, 12), (Species("frog"), 3, 6)]
    judge(UNHEARD, 4, TIT, "right")
    adapt_to_verdicts(Path(scan))
    assert read_adapted(Path("scan/adapted")).learnt_from == ("scan (verdicts: 13)",)


def test_adapting_from_the_page_builds_on_a_model_that_was_applied(run, scan, adapted):
    run("apply", scan, "--model", adapted)
    judge(UNHEARD, 4, TIT, "right")
    for _ in range(2):
        adapt_to_verdicts(Path(scan))
    assert read_adapted(Path("scan/adapted")).learnt_from[:-1] == ("marked",)
    assert detected()[UNHEARD] == MENDED


def test_the_queue_spreads_over_species_sounds_and_files(scan):
    first = queue(6)
    assert {each.species for each in first} == {BLACKBIRD, ROBIN, TIT}
    assert len({each.window for each in first}) >= 4
    assert len({each.file.name for each in first}) >= 5
    assert first[0].reason == DETECTION


def test_the_queue_never_repeats_and_ends(scan):
    heard = []
    while batch := queue(15):
        for each in batch:
            judge(each.file.name, each.window, each.species, "unsure" if len(heard) % 2 else "wrong")
            heard.append((each.file.name, each.window))
    assert len(heard) == len(set(heard)) == 6 * 7  # all but the silence


def test_the_queue_learns_where_the_misses_are(scan):
    def misses():
        return {(each.window, each.species) for each in queue(42) if each.reason == LIKELY_MISS}

    assert not misses()
    judge("site0/0.wav", 3, ROBIN, "right")
    assert misses() == {(3, ROBIN)}


def test_the_queue_keeps_to_a_species_and_to_rules(scan):
    with open_store(Path(scan)) as store:
        store.verdicts.add_rule(NeverHere(BLACKBIRD))
        store.verdicts.add_rule(NeverHere(TIT, "site0"))
    assert BLACKBIRD not in {each.species for each in queue(42)}
    tits = queue(5, species=Species("Parus major"))
    assert {(each.species, each.file.name[:5]) for each in tits} == {(TIT, "site1")}
    assert tits[0].window == 4


def test_the_queue_passes_over_a_species_out_of_range_until_it_is_confirmed(run, scan, monkeypatch):
    def without_tits(species, source):
        likely = np.array([[each != TIT for each in species]], float)
        return SimpleNamespace(
            name="ranges", licence="CC0", known=np.ones(len(species), bool), probabilities=lambda *_: likely
        )

    monkeypatch.setattr("fieldmark.scan.detections.open_ranges", without_tits)
    run("tables", scan, "--lat", 53, "--lon", -7)
    assert {each.species for each in queue(42)} == {BLACKBIRD, ROBIN}
    judge("site0/0.wav", 4, TIT, "right")
    assert TIT in {each.species for each in queue(42)}


def test_the_queue_finds_a_rare_species_outside_its_sample(run, base, monkeypatch):
    for number in range(3):
        record(f"audio/{number}.wav", "b-" * 20 + "t" * (number == 1), number)
    run("scan", "audio", "--model", base, "--out", "scan")
    monkeypatch.setattr("fieldmark.adapt.queue.N_SAMPLED_WINDOWS", 6)
    assert ("1.wav", 40, TIT) in [(each.file.name, each.window, each.species) for each in queue(3)]


@pytest.mark.parametrize("lengths", [[5] * 4000, [1200] * 500, [100_000], [3, 20_000, 1]])
def test_a_sample_has_about_its_size_whatever_the_files(lengths):
    files = [type("File", (), {"windows": windows})() for windows in lengths]
    chosen = sample(files, 1000, np.random.default_rng(0))
    assert 900 <= sum(map(len, chosen.values())) <= 2000
    assert all(max(numbers) < file.windows for file, numbers in chosen.items())


def test_a_killed_first_scan_resumes_with_the_adapted_model(run, adapted, monkeypatch):
    def kill_after_a_block(self, waveforms, predict=BandModel.predict):
        scored.append(len(waveforms))
        if sum(scored) > 500:
            raise KeyboardInterrupt
        return predict(self, waveforms)

    scored = []
    record("audio/a.wav", "bpraf" * 120)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BandModel, "predict", kill_after_a_block)
        patch.setattr("fieldmark.scan.log_time_estimate", lambda *_: None)
        scan_audio(["audio"], adapted, "scan", threads=1)
    run("scan", "audio", "--out", "scan")
    assert detected()["a.wav"][599] == {"frog"}
