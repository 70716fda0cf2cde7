import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from faults import visible_files
from helpers import ROOT, rows_of, write, write_sound
from hypothesis import given, strategies
from survey_scans import BLACKBIRD, PITCHES_HZ, judge, record, song, table
from tiny_scans import RATE_HZ

from fieldmark.common.file_search import MAX_NAME_BYTES, portable_name
from fieldmark.media.audio import Decoder
from fieldmark.review import best_clips


def clips(*columns, folder="out/clips"):
    return [tuple(row[column] for column in columns) for row in rows_of(Path(folder, "clips.csv"))]


def record_with_speech(path, notes, at_s):
    samples = song(notes)
    voice = np.concatenate(list(Decoder(ROOT / "tests/media/speech.ogg", RATE_HZ)))
    first = round(at_s * RATE_HZ)
    samples[first : first + len(voice)] += voice * samples.std() / voice.std()
    return write_sound(path, samples, RATE_HZ, subtype="FLOAT")


def test_the_best_of_each_species_and_site_with_confirmed_ones_first(survey, run):
    record("drive/pond/A_20240601_060000.wav", "bBbsre")
    record("drive/wood/card.wav", "bB")
    survey("drive", "--lat", 53, "--lon", -7.5, "--merge")
    judge(("pond/A_20240601_060000.wav", 2, BLACKBIRD, "right"), ("wood/card.wav", 1, BLACKBIRD, "wrong"))
    assert "Wrote 4 clips of 2 species" in run("clips", "out", "--per-species", 2)
    assert [name for (name,) in clips("clip")] == [
        "Barn Swallow/Barn Swallow, pond, 2024-06-01 06-00-03, score 0.50.wav",
        "Eurasian Blackbird/Eurasian Blackbird, pond, 2024-06-01 06-00-01, score 0.80.wav",
        "Eurasian Blackbird/Eurasian Blackbird, pond, 2024-06-01 06-00-02, confirmed.wav",
        "Eurasian Blackbird/Eurasian Blackbird, wood, card at 0 s, score 0.50.wav",
    ]
    samples, rate_hz = soundfile.read(Path("out/clips", clips("clip")[0][0]))
    assert len(samples) == rate_hz
    assert abs(np.fft.rfft(samples))[PITCHES_HZ["s"]] * 2 / rate_hz > 0.7

    run("clips", "out", "--unlikely")
    assert clips("species_code", folder="out/unlikely_clips") == [("amerob",)]
    run("clips", "out", "--out", "drive/for the client")
    survey("drive")
    assert len(table("files", "file")) == 2


def test_overlapping_windows_give_one_clip(survey, run):
    record("drive/x.wav", "-B---")
    survey("drive", "--overlap", 0.75)
    run("clips", "out")
    assert clips("start_s") == [("1.0",)]


def test_speech_is_withheld_unless_asked_for_and_the_next_best_steps_in(survey, run):
    record_with_speech("drive/x.wav", "-B----b", 0.6)
    survey("drive")
    assert "Withheld 1 clip with speech" in run("clips", "out", "--per-species", 1)
    assert clips("start_s") == [("6.0",)]
    assert "Withheld" not in run("clips", "out", "--per-species", 1, "--keep-speech")
    assert clips("start_s") == [("1.0",)]
    assert len(list(Path("out/clips").rglob("*.wav"))) == 1


def test_speech_that_begins_at_the_very_end_of_a_clip_counts(survey, run, monkeypatch):
    record_with_speech("drive/x.wav", "-B---", 1.95)
    survey("drive")
    assert "Withheld 1 clip" in run("clips", "out")
    monkeypatch.setattr("fieldmark.review.clip_cutter.MARGIN_S", 0)
    assert "Withheld" not in run("clips", "out")


def test_clips_stay_when_the_drive_is_unplugged_or_the_user_interrupts(survey, run, refused, monkeypatch):
    record("drive/pond/x.wav", "b")
    record("drive/wood/x.wav", "s")
    survey("drive")
    run("clips", "out")
    write("out/clips/notes.txt", "mine")
    before = visible_files(Path("out/clips"))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(best_clips, "write_clip", interrupt)
        best_clips.write_clips("out")
    Path("drive").rename("unplugged")
    assert "Plug the drive in" in refused("clips", "out", "--overwrite")
    shutil.copytree("unplugged/pond", "drive/pond")
    assert "--overwrite" in refused("clips", "out")
    assert visible_files(Path("out/clips")) == before

    assert "wood/x.wav" in run("clips", "out", "--overwrite")
    assert clips("site") == [("pond",)]
    assert Path("out/clips/notes.txt").exists()
    assert "holds other things" in refused("clips", "out", "--out", "drive")


def test_names_that_differ_only_in_case_or_signs_keep_their_clips(survey, run):
    for seed, folder in enumerate("abc"):
        record(f"drive/{folder}/A_20240601_060000.wav", "b", seed)
    survey("drive", "--sites", write("sites.csv", "folder,site\na,Pond\nb,pond\nc,../pond?\n"))
    run("clips", "out")
    assert len({file.name.casefold() for file in Path("out/clips/Eurasian Blackbird").iterdir()}) == 3


@pytest.mark.parametrize(
    ("text", "name"), [("CON", "CON_"), ("aux.1", "aux_.1"), ("..", "_"), ("a/b: c.", "a b c"), ("Čížek", "Čížek")]
)
def test_portable_names(text, name):
    assert portable_name(text) == name


@given(strategies.text(strategies.characters(), max_size=300))
def test_any_name_can_be_a_folder_on_windows(text):
    name = portable_name(text)
    assert 0 < len(name.encode()) <= MAX_NAME_BYTES + 1
    assert not set(name) & set('<>:"/\\|?*\0\n')
    assert not name.endswith((".", " "))
