"""Verdicts from files and other scans, and what `review` and `report` write."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from faults import visible_files
from helpers import RATE_HZ, ROOT, SMALL_SCENES, chorus, rows_of, write, write_sound
from tiny_scans import ToneModel, add_file, detected, record, use_model

from fieldmark.common.species import Species
from fieldmark.common.window_scores import sparse
from fieldmark.corpus.folds import identity, soundscapes_of
from fieldmark.review import report
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import NeverHere

POND = "pond/20240501_053000.wav"
FIRST = "format_version,file,start_s,end_s,species_code,score,verdict"
SECOND = "file,start_s,end_s,species_code,verdict,corrected_code,corrected_common_name,note,who,when,sought"


def table(name, header, *rows):
    return write(name, "\n".join([header, *rows]) + "\n")


def in_pond(out="out"):
    rows = detected(out, "file", "start_s", "species_code", "verdict")
    return [(float(start_s), code, verdict) for name, start_s, code, verdict in rows if name == POND]


def stored(out="out"):
    with open_store(Path(out)) as store:
        return store.verdicts.history()


def page_data():
    return json.loads(report.PAGE_DATA.findall(Path("out/report/index.html").read_text("utf-8"))[0])


def test_review_stores_verdicts_and_the_tables_follow(scanned, run, refused):
    assert "no verdicts yet" in refused("review", "out")
    table(
        "v.csv",
        SECOND,
        f"{POND},0,1,eurbla,right,,,clear song,Ann,2024-06-01T12:00:00+02:00,",
        f"{POND},1,2,eurbla,wrong,,,,Ann,,",
        f"{POND},2,3,eurbla,wrong,Great Tit,,,Ann,,",
        f"{POND},3,4,eurbla,wrong,,Song Thrush,,Ann,,",
        f"{POND},4,5,eurrob1,right,,,,Ann,,yes",
        f"{POND},5,6,eurrob1,unsure,,,,Ann,,",
        f"{POND},5,6,eurblaa,right,,,,Ann,,",
    )
    printed = run("review", "out", "v.csv")
    assert "Stored 6 new verdicts" in printed
    assert "Did you mean 'Eurasian Blackbird'?" in printed
    right = [(0, "eurbla"), (2, "gretit1"), (3, "Song Thrush"), (4, "eurrob1")]
    assert in_pond() == [*((*each, "right") for each in right), (5, "eurrob1", "")]
    assert (stored()[0].note, stored()[0].who, stored()[0].when) == ("clear song", "Ann", "2024-06-01T10:00:00+00:00")
    clips = [(float(row["start_s"]), row["species_code"], row["verdict"]) for row in rows_of("out/review/clips.csv")]
    assert [clip[:2] for clip in clips if clip[2] == "right"] == right
    # The robin was sought out, so it says nothing of how often its score is right.
    assert [(row["species_code"], row["right"], row["wrong"]) for row in rows_of("out/review/thresholds.csv")] == [
        ("eurbla", "1", "3")
    ]

    assert "Stored 0 new verdicts" in run("review", "out", "v.csv", "--overwrite")
    run("review", "out", "--out", "again")
    assert visible_files("again") == visible_files("out/review")


def test_a_later_word_wins_and_two_listeners_who_differ_cancel(scanned, run):
    def row(second, word, who, day):
        return f"{POND},{second},{second + 1},eurbla,{word},,,,{who},2024-06-0{day}T00:00Z,"

    table("old.csv", SECOND, row(0, "wrong", "Ann", 1), row(1, "wrong", "Ann", 1))
    table("new.csv", SECOND, row(0, "right", "Ann", 2), row(1, "right", "Bo", 2))
    assert "listeners differ on 1 clip" in run("review", "out", "new.csv", "old.csv")
    assert in_pond()[:2] == [(0, "eurbla", "right"), (1, "eurbla", "")]
    os.utime("old.csv", (2e9, 2e9))
    assert "later verdict by the same listener on 1 clip" in run("review", "out", "old.csv", "--overwrite")
    assert in_pond()[:2] == [(0, "eurbla", "right"), (1, "eurbla", "")]


def test_a_rule_from_a_table_does_not_return_once_it_is_lifted(scanned, run):
    rows = (f",,,eurbla,never here,{site},2024-06-01T00:00Z" for site in ("pond", "lake"))
    table("v.csv", "file,start_s,end_s,species_code,verdict,site,when", *rows)
    assert "left out: lake" in run("review", "out", "v.csv")
    assert in_pond() == [(5, "eurrob1", "")]
    with open_store(Path("out")) as store:
        store.verdicts.add_rule(NeverHere(ToneModel.species[0], "pond", active=False))
    run("review", "out", "v.csv", "--overwrite")
    assert len(in_pond()) == 5


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"1,{POND},0,1,eurbla,1,maybe", "line 2: the verdict 'maybe'"),
        (f"1,{POND},1,1,eurbla,1,right", "not after its start"),
        (f"3,{POND},0,1,eurbla,1,right", "newer fieldmark"),
        ("1,other.wav,0,1,eurbla,1,right", "holds no verdict on a file"),
    ],
)
def test_a_bad_table_stores_nothing(scanned, refused, row, cause):
    assert cause in refused("review", "out", table("v.csv", FIRST, row))
    assert stored() == []


class LongWindows(ToneModel):
    """BirdNET's kind of codes, and windows of two seconds."""

    name = fingerprint = "long"
    window_s = 2.0
    species = tuple(
        Species(f"{each.scientific_name}_{each.common_name}", each.scientific_name, each.common_name)
        for each in ToneModel.species
    )

    def predict(self, waveforms):
        return super().predict(waveforms[:, : self.rate_hz])


def test_verdicts_go_to_another_models_scan_and_back(scanned, run, monkeypatch):
    blackbird = LongWindows.species[0].code
    use_model(monkeypatch, LongWindows())
    shutil.copytree("drive/pond", "copy/renamed")
    run("scan", "copy", "--out", "long", "--threads", 1)
    table("v.csv", FIRST, f"1,renamed/20240501_053000.wav,0,2,{blackbird},0.8,wrong")
    run("review", "long", "v.csv")
    with open_store(Path("long")) as store:
        store.verdicts.add_rule(NeverHere(LongWindows.species[1]))

    run("review", "out", "long")
    assert in_pond() == [(2, "eurbla", ""), (3, "eurbla", "")]
    run("review", "out", table("v.csv", FIRST, f"1,{POND},2,3,{blackbird},0.8,right"), "--overwrite")
    run("review", "long", "out", "--overwrite")
    assert detected("long", "start_s", "species_code", "verdict") == [("2.0", blackbird, "right")]
    run("review", "long", table("v.csv", FIRST, "1,20240501_053000.wav,4,5,gretit1,0,right"), "--overwrite")
    assert detected("long", "species_code")[-1] == (LongWindows.species[2].code,)


def test_a_verdict_follows_its_audio_and_not_its_name(scanned, run, refused):
    with open_store(Path("out")) as store:
        content = store.find(POND).content
    table("v.csv", f"{FIRST},recording", f"2,{POND},0,1,eurbla,0.8,wrong,{content}")
    Path("drive/pond").rename("drive/lake")
    record(f"drive/{POND}", "BB", seed=9)
    run("scan", "drive", "--out", "out", "--threads", 1)
    run("review", "out", "v.csv")
    assert in_pond() == [(0, "eurbla", ""), (1, "eurbla", "")]
    assert [each.content for each in stored()] == [content]
    run("scan", "drive/pond", "--out", "other", "--threads", 1)
    assert "holds no verdict" in refused("review", "other", "v.csv")


def test_clips_outlast_an_unplugged_drive(scanned, run):
    def clips():
        return {name: content for name, content in visible_files("out/report").items() if name != "index.html"}

    run("report", "out")
    run("review", "out", table("v.csv", FIRST, f"1,{POND},0,1,eurbla,1,right", f"1,{POND},1,2,eurbla,1,wrong"))
    write("out/report/verdicts.csv", "mine")
    before = clips()
    samples, _ = soundfile.read("out/review/wrong/reviewed_000002.flac")
    shutil.rmtree("drive")

    assert "Kept 9 earlier clips" in run("report", "out")
    assert clips() == before
    run("report", "out", "--min-score", 1)
    assert clips() == before
    assert "Kept 2 earlier clips" in run("review", "out", "--overwrite")
    np.testing.assert_allclose(soundfile.read("out/review/wrong/reviewed_000002.flac")[0], samples, atol=1e-3)


def test_fresh_drops_the_clips_of_earlier_reports(scanned, run):
    run("report", "out")
    run("report", "out", "--per-species", 1)
    assert len(list(Path("out/report/clips").glob("*.mp3"))) == 9
    assert "Wrote 3 clips" in run("report", "out", "--per-species", 1, "--fresh")
    assert len(list(Path("out/report/clips").glob("*.mp3"))) == 3
    run("report", "out", "--min-score", 1, "--fresh")
    assert "Nothing reached" in Path("out/report/index.html").read_text("utf-8")


def test_a_released_reports_clips_are_kept_without_the_drive(scanned, run):
    sample = [{"file": POND, "start_s": 2.0, "end_s": 3.0, "score": 0.8, "clip": 0}]
    species = [{"code": "eurbla", "scientific_name": "", "common_name": "", "sample": sample}]
    data = json.dumps({"id": "old", "species": species})
    write("out/report/index.html", f'<script id="data" type="application/json">{data}</script>')
    write("out/report/.fieldmark-result", "")
    clip = write_sound("out/report/clips/0.mp3", chorus([0])[:32_000]).read_bytes()
    shutil.rmtree("drive")
    run("report", "out")
    (card,) = (card for card in page_data()["cards"] if card["clip"])
    assert (card["file"], card["start_s"], page_data()["id"]) == (POND, 2, "old")
    assert Path(f"out/report/clips/{card['clip']}.mp3").read_bytes() == clip


def test_ctrl_c_while_clips_are_cut_ends_the_report_and_keeps_the_old_one(scanned, run, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    run("report", "out")
    before = visible_files("out/report")
    monkeypatch.setattr(soundfile, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        report.write_report("out")
    assert visible_files("out/report") == before


def test_no_clip_holds_speech_unless_it_is_asked_for(run, model):
    speech, rate_hz = soundfile.read(ROOT / "tests/media/speech.ogg")
    write_sound("drive/talk.wav", speech, rate_hz)
    run("scan", "drive", "--out", "out", "--threads", 1)
    table("v.csv", FIRST, "1,talk.wav,1,2,eurbla,0,right")
    assert "Withheld 1 clip" in run("review", "out", "v.csv")
    assert "Withheld 1 clip" in run("report", "out")
    assert [card["withheld"] for card in page_data()["cards"]] == [True]
    assert not [*Path("out").rglob("*.flac"), *Path("out").rglob("*.mp3"), *Path("out/report").rglob("*.jpg")]
    for flags in (["--keep-speech"], []):
        run("review", "out", "--overwrite", *flags)
        run("report", "out", *flags)
        assert len([*Path("out").rglob("*.flac"), *Path("out").rglob("*.mp3")]) == 2 * len(flags)
        shutil.rmtree("drive", ignore_errors=True)  # so the second round finds only the first one's clips


def test_a_read_only_scan_is_still_reviewed(scanned, run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "out" or mode != os.W_OK)
    assert "read-only" in run("review", "out", table("v.csv", FIRST, f"1,{POND},0,1,eurbla,1,right"), "--out", "r")
    assert (len(rows_of("r/clips.csv")), stored()) == (1, [])


def test_the_report_stays_small_and_spreads_its_sample_over_the_scores(scanned):
    rng = np.random.default_rng(0)
    with open_store(Path("out")) as store:
        for number in range(40):
            clock = f"2024-05-{number % 28 + 1:02}T{number % 24:02}:00:00"
            add_file(store, f"site{number % 9}/{number}.wav", sparse(rng.beta(9, 3, (2500, 3)), 0), 2500, clock)
    page = report.write_report("out")
    assert page.stat().st_size < 120_000
    assert sum(each["detections"] for each in page_data()["tally"]["species"]) > 299_000
    scores = [card["score"] for card in page_data()["cards"] if card["species"][0] == "eurbla"]
    assert np.histogram(scores, np.linspace(0.3, 1, 11))[0].tolist() == [2] * 10


def test_verdicts_become_thresholds_and_training_clips(demo_export, data, run, refused, monkeypatch):
    from fieldmark import data as scenes

    write_sound("drive/=dawn.wav", chorus([0] * 8), RATE_HZ)
    run("scan", "drive", "--model", demo_export, "--out", "out")
    own = sorted(rows_of("out/detections.csv"), key=lambda row: float(row["score"]))
    wrong = 1 + int(np.diff([float(row["score"]) for row in own]).argmax())
    lines = [
        f"=dawn.wav;{row['start_s']};{row['end_s']};{row['species_code']};{'No' if at < wrong else 'YES'}"
        for at, row in enumerate(own)
    ]
    write("v.csv", "\n".join(["file;start_s;end_s;species_code;verdict", *lines]))
    run("review", "out", "v.csv", "--precision", 0.3, "--out", "review", "--keep-speech")
    assert "--overwrite" in refused("review", "out", "v.csv", "--out", "review")
    lowest_right = float(own[wrong]["score"])
    assert float(rows_of("review/thresholds.csv")[0]["threshold"]) == pytest.approx(lowest_right, abs=0.001)
    run("tables", "out", "--thresholds", "review/thresholds.csv")
    kept = rows_of("out/detections.csv")
    assert sorted(row["start_s"] for row in kept) == sorted(row["start_s"] for row in own[wrong:])

    clip = rows_of("review/clips.csv")[0]
    samples, rate_hz = soundfile.read(Path("review", clip["clip"]))
    source = chorus([0] * 8)[round(float(clip["start_s"]) * RATE_HZ) :][: 5 * RATE_HZ]
    resampled = np.interp(np.arange(len(source)) / RATE_HZ, np.arange(len(samples)) / rate_hz, samples)
    assert np.corrcoef(resampled, source)[0, 1] > 0.9

    examples, compose = [], scenes.SceneDataset.__getitem__
    monkeypatch.setattr(scenes.SceneDataset, "__getitem__", lambda *key: examples.append(compose(*key)) or examples[-1])
    changes = ("reviewed=review", "scenes.negative_p=1", "scenes.decoy_p=0")
    assert f"{wrong} are negatives" in run("--config", "laptop", "--data", data, *SMALL_SCENES, *changes)
    assert soundscapes_of(Path("output/laptop")) == {identity(Path("drive/=dawn.wav"))}  # so that `evaluate` can warn
    column = [row["species_code"] for row in rows_of("output/laptop/species.csv")].index(clip["species_code"])
    absent = np.array([(example["known"] > 0) & (example["target"] == 0) for example in examples])
    assert absent.any(axis=0).nonzero()[0].tolist() == [column]
