import shutil
from pathlib import Path

import numpy as np
import pytest
from band_model import record
from helpers import rows_of, write

from fieldmark.adapt.search import SimilarityScorer, similar_windows
from fieldmark.scan.records import QuantisedEmbeddings
from fieldmark.scan.store import open_store


@pytest.fixture
def search(run, scan):
    def searching(*like, top=6):
        run("search", scan, *(part for each in like for part in ("--like", each)), "--top", top, "--out", "found.csv")
        return rows_of("found.csv")

    return searching


def test_a_clip_finds_a_sound_that_the_model_has_no_class_for(search):
    rows = search(record("frog.wav", "f"), top=100)
    assert list(rows[0])[:4] == ["file", "start_s", "end_s", "similarity"]
    assert [(row["start_s"], row["end_s"]) for row in rows[:6]] == [("5.0", "6.0")] * 6
    similarities = [float(row["similarity"]) for row in rows]
    assert similarities == sorted(similarities, reverse=True)
    assert len(rows) == 6 * 7  # all but the silence


def test_several_clips_find_each_of_their_sounds(search):
    rows = search(record("frog.wav", "f-f "), record("tit.wav", "t"), top=12)
    assert {(row["start_s"], row["species_code"]) for row in rows} == {("4.0", "gretit1"), ("5.0", "")}


def test_a_window_of_the_scan_needs_no_model_or_audio_and_is_left_out(search, base):
    shutil.rmtree("audio")
    base.unlink()
    rows = search("site0\\0.wav@3.4", top=5)
    assert {row["start_s"] for row in rows} == {"3.0"}
    assert "site0/0.wav" not in {row["file"] for row in rows}


def test_a_window_of_another_file(search):
    assert {row["start_s"] for row in search(f"{record('at@home.wav', 'bbpt')}@2")} == {"1.0"}


def test_a_model_that_has_moved_is_named_again(run, refused, scan, base, adapted):
    base.unlink()
    arguments = ("search", scan, "--like", record("frog.wav", "f"), "--out", "found.csv")
    assert "Name it with --model" in refused(*arguments)
    assert "not the model" in refused(*arguments, "--model", write("other.bands", "other weights"))
    run(*arguments, "--model", adapted)
    assert rows_of("found.csv")[0]["start_s"] == "5.0"


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: "nothing.wav", "There is no file"),
        (lambda: "site0/0.wav@soon", "FILE@SECONDS"),
        (lambda: "site0/0.wav@9", "lasts 8.0 s"),
        (lambda: "site0/0.wav@7", "silent"),
        (lambda: record("quiet.wav", " "), "holds no sound"),
        (lambda: write("text.wav", "words"), "not audio"),
        (lambda: record("long.wav", "-" * 62), "longer than 60 s"),
    ],
)
def test_bad_examples(refused, scan, like, message):
    assert message in refused("search", scan, "--like", like(), "--out", "found.csv")


def test_it_replaces_no_other_table(refused, scan):
    assert "another --out" in refused("search", scan, "--like", "site0/0.wav@1", "--out", "scan/detections.csv")


def test_a_scan_without_embeddings_says_how_to_get_them(run, refused, base):
    run("scan", record("x.wav", "b-"), "--model", base, "--out", "scan", "--no-embeddings")
    assert "--embeddings" in refused("search", "scan", "--like", "x.wav", "--out", "found.csv")


@pytest.mark.parametrize("part_windows", [50, 50_000])
def test_long_and_short_files_keep_their_places(run, base, monkeypatch, part_windows):
    monkeypatch.setattr("fieldmark.adapt.search.PART_WINDOWS", part_windows)
    record("audio/long.wav", "-" * 270 + "f" + "-" * 9)
    record("audio/short.wav", "-f")
    record("audio/shorter.wav", "--f")
    run("scan", "audio", "--model", base, "--out", "scan")
    with open_store(Path("scan")) as store:
        found = similar_windows(store, [("short.wav", 1)], top=2)
    assert {(each.file.name, each.start_s) for each in found} == {("long.wav", 270), ("shorter.wav", 2)}


def test_a_large_scan_can_be_sampled(scan):
    with open_store(Path(scan)) as store:
        found = similar_windows(store, [("site0/0.wav", 5)], top=100, max_hours=15 / 3600)
    assert len({each.file.name for each in found}) == 3


@pytest.mark.parametrize("lowest", [0, -1])
def test_the_sums_on_codes_give_the_cosine(lowest):
    rng = np.random.default_rng(0)
    block = QuantisedEmbeddings.of(rng.uniform(lowest, 2, (50, 30)) * rng.uniform(0.1, 3, 30))
    values = block.values()
    spreads = values.std(axis=0)
    scaled = (values - values.mean(axis=0)) / (spreads + 0.1 * spreads.mean())
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    assert SimilarityScorer(values, [values[:1]]).of(block) == pytest.approx(scaled @ scaled[0], abs=1e-4)
