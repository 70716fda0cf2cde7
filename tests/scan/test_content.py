"""Results follow the audio, whatever happens to files, folders and drives."""

import errno
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import rows_of, write
from tiny_scans import BIRDS, detected, record, stored_embeddings

from fieldmark.media.audio import Decoder
from fieldmark.media.audio_file import ReadFailure
from fieldmark.scan import file_identity, inventory, scan_audio
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import NeverHere, Verdict

NAME = "20240501_053000.wav"
needs_links = pytest.mark.skipif(os.name == "nt", reason="Windows lets few users make links")


def swap(first, second):
    Path(first).rename("aside")
    Path(second).rename(first)
    Path("aside").rename(second)


def birds_by_site(out="out"):
    return sorted(set(detected(out, "site", "species_code")))


@pytest.fixture(params=["disk", "memory card"])
def any_drive(request, monkeypatch):
    """On a card, files of one date and size share their whole stamp."""
    if request.param == "memory card":
        read_stamp = inventory.read_stamp
        monkeypatch.setattr(inventory, "read_stamp", lambda path: read_stamp(path)._replace(changed_ns=0, inode="7"))


@pytest.mark.parametrize("song", ["{}{}", "  {}      "])
def test_swapped_folders_take_their_birds_along(scan_tones, model, any_drive, song):
    record(f"drive/hill/{NAME}", song.replace("{}", "b"))
    record(f"drive/pond/{NAME}", song.replace("{}", "r"))
    scan_tones("drive")
    scored = model.windows
    swap("drive/hill", "drive/pond")
    scan_tones("drive")
    assert birds_by_site() == [("hill", "eurrob1"), ("pond", "eurbla")]
    assert model.windows == scored


@pytest.mark.parametrize("song", ["{}{}", "  {}      "])
def test_a_second_card_adds_to_the_first(scan_tones, any_drive, song):
    record(f"card/{NAME}", song.replace("{}", "b"))
    scan_tones("card", "--sites", write("sites.csv", "folder,time_zone\n.,UTC\n"))
    Path("card").rename("pocket")
    record(f"card/{NAME}", song.replace("{}", "r"))
    assert "another card" in scan_tones("card")
    both = [("card", "eurbla"), ("card-2", "eurrob1")]
    assert birds_by_site() == both
    assert set(detected("out", "time_zone")) == {("UTC",)}
    swap("card", "pocket")
    assert "0 to scan" in scan_tones("card")
    assert birds_by_site() == both
    scan_tones("card", "--only-these")
    assert birds_by_site() == [("card", "eurbla")]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20_000])


@pytest.mark.parametrize("name", [NAME, "20240601_053000.wav"])
def test_a_card_whose_battery_ran_flat_is_kept_like_any_other(scan_tones, name):
    cut_short(record(f"card/{NAME}", "bbb"))
    scan_tones("card")
    assert rows_of("out/files.csv")[0]["status"] == "partial"
    Path("card").rename("pocket")
    cut_short(record(f"card/{name}", "rrr"))
    scan_tones("card")
    assert birds_by_site() == [("card", "eurbla"), ("card-2", "eurrob1")]


def test_a_card_with_a_dead_microphone_stays_listed(scan_tones):
    record(f"card/{NAME}", "  ")
    scan_tones("card")
    assert "another card" not in scan_tones("card")
    Path("card").rename("pocket")
    record(f"card/{NAME}", "rr")
    scan_tones("card")
    assert [row["site"] for row in rows_of("out/files.csv")] == ["card", "card-2"]


def test_files_that_were_half_copied_are_no_other_card(scan_tones):
    for name in "xy":
        cut_short(record(f"drive/{name}.wav", "bbb", ord(name)))
    scan_tones("drive")
    for name in "xy":
        record(f"drive/{name}.wav", "bbb", ord(name))
    scan_tones("drive")
    assert [(row["file"], row["status"]) for row in rows_of("out/files.csv")] == [("x.wav", "ok"), ("y.wav", "ok")]


def test_a_second_card_of_one_compressed_file_adds_to_the_first(scan_tones):
    size = record("card/x.flac", "bb").stat().st_size
    scan_tones("card")
    Path("card").rename("pocket")
    assert record("card/x.flac", "rr").stat().st_size != size
    scan_tones("card")
    assert birds_by_site() == [("card", "eurbla"), ("card-2", "eurrob1")]


def test_a_change_between_the_probed_places_is_noticed(scan_tones):
    record("drive/other.wav", "t")
    record("drive/x.wav", "-b------")
    scan_tones("drive")
    record("drive/x.wav", "-r------")
    scan_tones("drive")
    assert detected()[1:] == [("x.wav", "1.0", "eurrob1")]


def test_a_rescan_of_unchanged_files_opens_none(scan_tones, monkeypatch):
    record("drive/x.wav", "b")
    scan_tones("drive")
    monkeypatch.delattr(file_identity, "read_probe")
    written = Path("out/detections.csv").stat().st_ino
    printed = scan_tones("drive")
    assert "1 file: 1 scanned before" in printed
    assert "1 detection of 1 species" in printed
    assert Path("out/detections.csv").stat().st_ino == written
    Path("out/detections.csv").unlink()
    scan_tones("drive")
    assert len(detected()) == 1


def test_exact_copies_at_two_sites_are_scored_once_and_listed_twice(scan_tones, model):
    record(f"drive/hill/{NAME}", "b")
    record("drive/pond/20240602_120000.wav", "b")
    assert "more than once" in scan_tones("drive")
    assert detected("out", "site", "time") == [("hill", "2024-05-01T05:30:00"), ("pond", "2024-06-02T12:00:00")]
    assert model.windows == 1


def test_later_folders_leave_names_sites_and_zones_as_they_were(scan_tones):
    record(f"may/pond/{NAME}", "b")
    record("june/pond/20240601_053000.wav", "r")
    record("july/ridge/20240701_053000.wav", "t")
    scan_tones("may", "--sites", write("sites.csv", "folder,site,time_zone\npond,Pond,UTC-5\n"))
    (may,) = detected("out", "file", "site", "time")
    scan_tones("may", "june")
    scan_tones("july")
    assert detected("out", "file", "site", "time") == [
        ("july/ridge/20240701_053000.wav", "july/ridge", "2024-07-01T05:30:00"),
        ("june/pond/20240601_053000.wav", "Pond", "2024-06-01T05:30:00-05:00"),
        may,
    ]
    before = detected()
    assert "0 to scan" in scan_tones(".")
    assert detected() == before


def test_folders_of_one_name_on_two_drives_are_two_sites(scan_tones):
    record(f"first/Data/{NAME}", "b")
    record(f"second/Data/{NAME}", "r")
    scan_tones("first/Data")
    scan_tones("second/Data")
    assert birds_by_site() == [("first", "eurbla"), ("second", "eurrob1")]


def test_a_copy_of_the_drive_takes_its_place(scan_tones):
    record("drive/a/x.wav", "b")
    record("drive/b/x.wav", "r")
    scan_tones("drive")
    before = detected()
    shutil.copytree("drive", "backup", copy_function=shutil.copyfile)
    assert "0 to scan" in scan_tones("backup")
    assert detected() == before


@needs_links
def test_a_link_to_a_sibling_does_not_take_over_its_site(scan_tones):
    record("drive/pond/x.wav", "b")
    Path("drive/latest").symlink_to("pond")
    scan_tones("drive")
    assert birds_by_site() == [("pond", "eurbla")]


@needs_links
def test_links_to_an_unplugged_drive_keep_their_results(scan_tones):
    record("drive/own.wav", "b")
    Path("drive/file.wav").symlink_to(record("usb/x.wav", "r").absolute())
    Path("drive/folder").symlink_to(record("usb/pond/x.wav", "t").parent.absolute())
    scan_tones("drive")
    before = detected()
    Path("usb").rename("pocket")
    assert "2 files cannot be reached" in scan_tones("drive")
    assert detected() == before
    Path("pocket").rename("usb")
    assert "0 to scan" in scan_tones("drive")
    assert detected() == before


@needs_links
def test_files_that_left_a_dead_link_behind_count_once(scan_tones):
    record("drive/own.wav", "b")
    Path("drive/far").symlink_to(record("usb/x.wav", "r").parent.absolute())
    scan_tones("drive")
    Path("usb").rename("drive/near")
    scan_tones("drive")
    assert birds_by_site() == [("drive", "eurbla"), ("near", "eurrob1")]


def test_a_passing_read_error_is_tried_again(scan_tones, monkeypatch):
    class Failing(Decoder):
        def __iter__(self):
            for block in super().__iter__():
                yield block
                if self.seconds >= 20:
                    raise ReadFailure(os.strerror(errno.EIO))

    record("drive/x.wav", "b" * 40)
    with monkeypatch.context() as patch:
        patch.setattr("fieldmark.scan.workers.Decoder", Failing)
        scan_tones("drive")
    assert rows_of("out/files.csv")[0]["status"] == "partial"
    assert 0 < len(detected()) < 40
    scan_tones("drive")
    assert rows_of("out/files.csv")[0]["status"] == "ok"
    assert len(detected()) == 40


def test_a_drive_that_vanishes_leaves_the_scan_and_its_shard_unfinished(scan_tones, model, refused):
    for number in range(6):
        record(f"drive/{number}.wav", "b", number)
    model.before_batch = lambda: Path("drive").exists() and Path("drive").rename("pocket")
    assert "vanished" in refused("scan", "drive", "--out", "out", "--shard", "1/1", "--threads", 1)
    assert "unfinished: shard 1/1" in refused("merge", "out", "--out", "whole")
    model.before_batch = lambda: None
    Path("pocket").rename("drive")
    scan_tones("drive", "--shard", "1/1")
    assert len(detected()) == 6


def test_merging_again_keeps_what_was_scanned_since(scan_tones, run):
    record("may/x.wav", "b")
    record("june/x.wav", "r")
    scan_audio(["may"], None, "part", shard="1/1")
    run("merge", "part", "--out", "out")
    scan_tones("june")
    both = detected()
    run("merge", "part", "--out", "out")
    assert detected() == both


def test_a_shard_s_rules_are_merged_once(model, run):
    record("drive/bog/x.wav", "br")
    scan_audio(["drive"], None, "part", shard="1/1")
    with open_store(Path("part")) as store:
        store.verdicts.add_rule(NeverHere(BIRDS[0], "bog"))
    run("merge", "part", "--out", "out")
    assert birds_by_site() == [("bog", "eurrob1")]
    with open_store(Path("out")) as store:
        store.verdicts.add_rule(NeverHere(BIRDS[0], "bog", active=False))
    run("merge", "part", "--out", "out")
    assert birds_by_site() == [("bog", "eurbla"), ("bog", "eurrob1")]


def test_results_outlive_their_audio_and_follow_their_folder(scan_tones, run):
    for day, notes in enumerate(("b", "r", "t"), 1):
        record(f"drive/pond/2024050{day}_053000.wav", notes)
    record("drive/hill/20240501_053000.wav", "b", seed=5)
    scan_tones("drive")
    before = detected()
    Path("drive/pond/20240501_053000.wav").rename("kept.wav")
    shutil.rmtree("drive/hill")
    assert "2 files are gone" in scan_tones("drive")
    assert detected() == before
    assert ["gone" in row["message"] for row in rows_of("out/files.csv")] == [True, True, False, False]

    Path("drive/pond").rename("drive/lake")
    Path("drive").rename("moved")
    scan_tones("moved")
    assert birds_by_site() == [("hill", "eurbla"), ("lake", "eurbla"), ("lake", "eurrob1"), ("lake", "gretit1")]
    Path("kept.wav").rename("moved/lake/20240501_053000.wav")
    assert "1 file is gone" in scan_tones("moved")
    assert len(detected()) == 4
    scan_tones("moved", "--only-these")
    assert {site for site, _ in birds_by_site()} == {"lake"}


def test_a_file_that_was_converted_is_not_counted_twice(scan_tones):
    record("drive/other.wav", "t")
    record("drive/x.wav", "b")
    scan_tones("drive")
    Path("drive/x.wav").unlink()
    record("drive/x.flac", "b")
    scan_tones("drive")
    assert detected("out", "file") == [("other.wav",), ("x.flac",)]


@pytest.mark.parametrize("folder", ["", "Data/", "20240501/"])
@pytest.mark.parametrize(("second_row", "second_site"), [(None, "card-2"), ("Pond", "card-2"), ("Ridge", "Ridge")])
def test_a_second_card_never_takes_the_first_one_s_site(scan_tones, folder, second_row, second_site):
    record(f"card/{folder}{NAME}", "b")
    scan_tones("card", "--sites", write("sites.csv", "folder,site,time_zone\n.,Pond,UTC\n"))
    Path("card").rename("pocket")
    record(f"card/{folder.replace('01', '08')}{NAME}", "r")
    scan_tones(
        "card", *(["--sites", write("sites.csv", f"folder,site,time_zone\n.,{second_row},UTC\n")] if second_row else [])
    )
    assert birds_by_site() == [("Pond", "eurbla"), (second_site, "eurrob1")]
    shutil.rmtree("card")
    record(f"card/{folder}{NAME}", "t")
    scan_tones("card", "--sites", write("sites.csv", "folder,site,time_zone\n.,Pond,UTC\n"))
    assert {site for site, _ in birds_by_site()} == {"Pond", second_site, "card-3"}
    scan_tones("card", "--sites", write("sites.csv", "folder,site\n*,Garden\n"))
    assert {site for site, _ in birds_by_site()} == {"Garden"}


@needs_links
def test_a_second_card_behind_a_link_adds_to_the_first(scan_tones):
    record("drive/own.wav", "t")
    Path("drive/card").symlink_to(record(f"reader/{NAME}", "b").parent.absolute())
    scan_tones("drive")
    Path("reader").rename("pocket")
    record(f"reader/{NAME}", "r")
    scan_tones("drive")
    assert birds_by_site() == [("card", "eurbla"), ("card-2", "eurrob1"), ("drive", "gretit1")]


def test_shards_of_two_cards_neither_replace_each_other_nor_merge(model, run, refused):
    def shard(number, parts):
        return ("scan", "card", "--shard", f"{number}/2", "--out", f"{parts}/{number}", "--threads", 1)

    for note, parts in (("b", "first"), ("r", "second")):
        shutil.rmtree("card", ignore_errors=True)
        for number in range(8):
            record(f"card/{number}.wav", note, number)
        if parts == "second":
            assert "another card" in refused(*shard(1, "first"))
        for number in (1, 2):
            run(*shard(number, parts))
    assert "different files" in refused("merge", "first/1", "second/2", "--out", "out")
    for parts in ("first", "second", "first", "second"):
        run("merge", parts, "--out", "out")
    assert birds_by_site() == [("card", "eurbla"), ("card-2", "eurrob1")]
    assert len(detected()) == 16

    Path("card/0.wav").unlink()
    Path("card/1.wav").rename("card/4 again.wav")
    for number in (1, 2):
        run(*shard(number, "second"))
    run("merge", "second", "--out", "out")
    assert len(detected()) == 16


def test_days_and_a_recorder_s_own_folder_are_no_sites(scan_tones):
    folders = (
        "pond/20240501",
        "pond/2024/05/02",
        "2024-05-03/pond",
        "pond_2024-05-04",
        "pond/Data",
        "plot 2024",
        "20241301",
    )
    for seed, folder in enumerate(folders):
        record(f"drive/{folder}/{NAME}", "b", seed)
    scan_tones("drive")
    assert [site for site, _ in birds_by_site()] == ["20241301", "plot 2024", "pond"]
    for seed, day in enumerate(("20240601", "20240602"), 10):
        scan_tones(record(f"hill/{day}/{NAME}", "r", seed).parent, out="daily")
    assert detected("daily", "site") == [("hill",), ("hill",)]


def test_a_folder_named_like_a_label_file_stops_nothing(scan_tones):
    record("drive/a.wav", "b")
    record("drive/a.txt/x.wav", "r")
    scan_tones("drive", "--format", "audacity")
    assert "Blackbird" in Path("out/audacity/a.wav.2.txt").read_text()
    assert "Robin" in Path("out/audacity/a.txt/x.txt").read_text()


def kill_after(model, windows):
    def kill():
        if model.windows >= limit:
            model.before_batch = lambda: None
            raise KeyboardInterrupt

    limit = model.windows + windows
    model.before_batch = kill


@pytest.mark.parametrize("overlap_s", [0, 0.5])
def test_a_long_file_resumes_near_where_it_was_killed(model, overlap_s):
    record("drive/long.wav", "br-t " * 120)
    kill_after(model, 560)
    with pytest.raises(KeyboardInterrupt):
        scan_audio(["drive"], None, "out", overlap_s=overlap_s, threads=1)
    model.windows = 0
    scan_audio(["drive"], None, "out", threads=2)
    resumed = model.windows
    model.windows = 0
    scan_audio(["drive"], None, "fresh", overlap_s=overlap_s)
    assert resumed == model.windows - 512
    for table in ("detections.csv", "files.csv"):
        assert rows_of(f"out/{table}") == rows_of(f"fresh/{table}")
    with open_store(Path("out")) as store, open_store(Path("fresh")) as fresh:
        assert (
            stored_embeddings(store, store.files()[0]).tolist() == stored_embeddings(fresh, fresh.files()[0]).tolist()
        )


@needs_links
@pytest.mark.parametrize("seed", range(6))
def test_any_history_ends_like_a_fresh_scan_and_loses_nothing(model, any_drive, seed):
    rng = random.Random(seed)
    sites = [Path("drive", name) for name in ("hill", "pond", "usb")]
    for folder in (*sites[:2], Path("usb")):
        folder.mkdir(parents=True)
    sites[2].symlink_to(Path("usb").absolute())
    record("drive/anchor.wav", "b")  # a drive on which nothing at all is left would be another card
    scores = {}
    verdicts = []

    def files():
        return sorted(file for site in sites for file in site.glob("*.wav"))

    def any_place():
        return rng.choice(sites) / f"2024050{rng.randint(1, 3)}_053000.wav"

    def write_song(path):
        notes = "".join(rng.choices("brt-", k=2))
        record(path, rng.choice([notes + "--", f" {notes[0]}     "]), rng.randrange(3))

    def rescan():
        scan_audio(["drive"], None, "out", threads=2)

    def rescan_unplugged():
        Path("usb").rename("pocket")
        rescan()
        Path("pocket").rename("usb")

    def kill():
        kill_after(model, rng.randint(0, 8))
        with suppress(KeyboardInterrupt):
            rescan()
        model.before_batch = lambda: None

    def compare(fresh):
        rescan()
        scan_audio(["drive"], None, fresh)
        with open_store(Path("out")) as store, open_store(Path(fresh)) as other:
            assert {(file.path, file.content) for file in other.files()} <= {
                (file.path, file.content) for file in store.files()
            }
        scan_audio(["drive"], None, "out", only_these=True)
        with open_store(Path("out")) as store:
            file = rng.choice(store.files())
            verdicts.append(Verdict(file.content, 1, 2, rng.choice(BIRDS), rng.choice(["right", "wrong"])))
            store.verdicts.add(verdicts[-1:])
            for file in store.files():
                now = store.scores(file).tolist()
                assert scores.setdefault(file.content, (file, now))[1] == now
        with open_store(Path(fresh)) as store:
            store.verdicts.add(verdicts)
        rescan()
        scan_audio(["drive"], None, fresh)
        for table in ("detections.csv", "files.csv"):
            assert rows_of(f"out/{table}") == rows_of(f"{fresh}/{table}")

    steps = [
        lambda: write_song(any_place()),
        lambda: write_song(any_place()),
        lambda: write_song(rng.choice(files())),
        lambda: swap(*sites[:2]),
        lambda: rng.choice(files()).replace(any_place()),
        rescan_unplugged,
        kill,
        rescan,
    ]
    write_song(any_place())
    for number in range(3):
        for step in rng.choices(steps, k=8):
            step()
        compare(f"fresh{number}")
    with open_store(Path("out")) as store:
        assert store.verdicts.history() == verdicts
        assert all(store.scores(file).tolist() == stored for file, stored in scores.values())
