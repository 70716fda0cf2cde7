import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL_SCENES, prepared, rows_of, tone, write, write_sound

from fieldmark.common.species import Species
from fieldmark.corpus.features import Teacher, missing_species_note
from fieldmark.media.cache import Cache
from fieldmark.models.base import Prediction, Predictor
from fieldmark.models.registry import open_model
from fieldmark.models.run_folder import open_run


class LevelMeter(Predictor):
    """A teacher whose second species is as likely as the window is loud."""

    name, fingerprint, rate_hz, window_s = "meter", "1", 8_000, 3.0
    species = (Species("x"), Species("y", "Avis loud"))

    def predict(self, waveforms):
        level = np.abs(waveforms).max(axis=1)
        return Prediction(np.column_stack([0 * level, level]), np.column_stack([level, -level, level]))


def test_lessons_line_up_with_the_recording_and_match_species_by_name(tmp_path):
    path = write_sound(tmp_path / "a.wav", np.concatenate([np.zeros(32_000 * 10), tone(1), np.zeros(32_000 * 9)]))
    (sound,) = prepared([path], 32_000, tmp_path)[0].values()
    species = [Species("loud", "Avis loud"), Species("unknown")]
    lesson = Teacher([LevelMeter()]).outputs([sound], species, Cache(tmp_path))[sound]
    curve = lesson.curve(0, 5, 16)
    assert curve[7:10] == pytest.approx(0.5, abs=0.06)
    assert max(*curve[:5], *curve[12:]) < 0.01
    assert np.isnan(lesson.curve(1, 5, 16)).all()
    assert "unknown" in missing_species_note(LevelMeter(), species)


def test_a_run_teaches_species_folders_and_its_lessons_are_cached(demo_run, data, run):
    shutil.copytree(data / "audio/rising", "mine/Rising Demobird")
    shutil.copytree(data / "audio/falling", "mine/New Bird")
    command = ("--config", "laptop_distilled", "--data", "mine", *SMALL_SCENES, f"teacher={demo_run}")
    printed = run(*command, "--out", "a")
    assert "no noise clips" in printed
    assert "0 of 20 recordings are cached" in printed
    assert "lacks 1 of the 2 species" in open_run("a").notes[1]
    assert "20 of 20 recordings are cached" in run(*command, "--out", "b")
    run(*command, "needs_teacher=false", "teacher=none", "--out", "untaught")
    assert open_run("a").fingerprint == open_run("b").fingerprint != open_run("untaught").fingerprint


def test_birdnet_in_either_layout_gives_the_same(birdnet_file):
    older = open_model(birdnet_file)
    write("zenodo/labels/en_us.txt", "\n".join(species.code for species in older.species))
    shutil.copy(birdnet_file, "zenodo/audio-model.tflite")
    waveforms = tone(3, 3000, 48_000)[None]
    first, second = older.predict(waveforms), open_model("zenodo").predict(waveforms)
    assert (first.probabilities.shape, first.embeddings.shape) == ((1, 6522), (1, 1024))
    assert np.array_equal(first.probabilities, second.probabilities)


def test_birdnet_submits_for_a_species_list_and_its_terms_reach_a_student(birdnet_file, data, run):
    shutil.copytree(data / "test_audio", "test/test_audio")
    write("test/test.csv", "site,row_id,seconds,audio_id\nsite_1,a,5,soundscape0\n")
    write("list.txt", "Turdus migratorius_American Robin\nAstur cooperii_Cooper's Hawk\nRaphus cucullatus_Dodo\n")
    assert "Dodo" in run(
        "submit", "--model", birdnet_file, "--data", "test", "--species", "list.txt", "--scores", "p.csv"
    )
    assert len(rows_of("p.csv")[0]) == 3
    for name in ("rising", "falling"):
        shutil.copytree(data / "extra_audio" / name, f"mine/{name}")
    run("--config", "laptop_distilled", "--data", "mine", "--out", "run", *SMALL_SCENES, f"teacher={birdnet_file}")
    assert "CC BY-NC-SA" in open_run("run").terms


def test_a_wrong_birdnet_file_gets_a_message(data, refused):
    command = ("submit", "--model", write("audio-model.tflite", "<html>"), "--data", data)
    assert "needs its labels" in refused(*command)
    write(Path("labels/en_us.txt"), "Dog_Dog\n")
    assert "not a model" in refused(*command)
