"""Where windows lie, and which of them a verdict reaches."""

from pathlib import Path

import pytest
from helpers import write_sound
from tiny_scans import BIRDS, RATE_HZ, detected, song

from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import Verdict


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_the_last_window_ends_with_the_file_and_takes_its_own_verdict(run, model, overlap):
    write_sound("drive/a.wav", song("-" * 257 + "bb")[: round(258.75 * RATE_HZ)], RATE_HZ)
    run("scan", "drive", "--out", "out", "--overlap", overlap, "--no-embeddings")
    last = ("257.75", "258.75", "0.5") if not overlap else ("257.5", "258.5", "0.5")
    before = detected("out", "start_s", "end_s", "score")
    assert before[-1] == last
    with open_store(Path("out")) as store:
        store.verdicts.add([Verdict(store.find("a.wav").content, 257, 258, BIRDS[0], "wrong", step_s=overlap)])
    run("scan", "drive", "--out", "out", "--embeddings")
    assert detected("out", "start_s", "end_s", "score") == [row for row in before if row[0] != "257.0"]
