"""What `open` answers, and to whom."""

import random
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import date
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import requests
from helpers import rows_of
from listeners import CODES, POND, write_files
from stand_ins import publisher
from tiny_scans import BIRDS, add_file, detected, record

from fieldmark.common.window_scores import sparse
from fieldmark.review import table_refresh
from fieldmark.review.detection_index import Filter, Filtered, in_tables
from fieldmark.review.server import serving
from fieldmark.review.session import Session, VerdictRequest
from fieldmark.review.verdict_import import gather
from fieldmark.scan import judging, verdicts
from fieldmark.scan.detections import Findings
from fieldmark.scan.store import open_store
from fieldmark.scan.verdicts import NeverHere, Verdict

COMMAND = (
    "import sys; sys.modules['torch'] = None; from fieldmark.cli import main; main()"  # as in the scan-only install
)


@pytest.fixture
def web():
    with requests.Session() as client:
        client.trust_env = False  # no proxy
        yield client


def say(web, address, word, at=0):
    card = web.post(f"{address}detections", json={"filter": {"order": "time"}}).json()["cards"][at]
    web.post(f"{address}verdict", json={"said": card | {"verdict": word}}).raise_for_status()


@contextmanager
def opened():
    command = [sys.executable, "-c", COMMAND, "open", "out", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline())[0]
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_kill_loses_no_verdict_and_the_tables_follow_on_exit(scanned, web):
    before = detected()
    with opened() as (process, address):
        say(web, address, "wrong")
        process.kill()
    with opened() as (process, later_address):
        assert web.get(f"{later_address}tally").json()["verdicts"] == 1
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert address.split("/")[3] != later_address.split("/")[3]
    assert set(before) - set(detected()) == {("pond/20240501_053000.wav", "0.0", "eurbla")}


def test_only_the_user_is_served_and_only_this_scan(scanned, web):
    with serving(Session(Path("out"))) as server:
        address = server.address
        origin = address.rsplit("/", 2)[0]
        assert server.http.socket.getsockname()[0] == "127.0.0.1"
        card = web.post(f"{address}detections", json={"filter": {}}).json()["cards"][0]
        said = {"said": card | {"verdict": "wrong"}}
        clip = f"clips/{card['recording']}/{card['window']}/window.wav"
        assert web.get(address + clip).content[:4] == b"RIFF"
        assert web.get(address + clip, headers={"Range": "bytes=0-1"}).status_code == 206

        for path in ("/", "/tally", f"/{clip}", "/guess/tally", f"/{server.token[:-1]}/", "/é/"):
            assert web.get(origin + path).status_code == 403, path
        for headers in (
            {"Origin": "http://example.org"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Host": "example.org"},
            {"Host": "localhost.example.org", "Origin": "http://localhost.example.org"},
            {"Sec-Fetch-Site": "same-site"},
        ):
            assert web.post(f"{address}verdict", json=said, headers=headers).status_code == 403, headers
            assert web.get(address + clip, headers=headers).status_code == 403, headers
        for path in (
            "scan.sqlite",
            "detections.csv",
            "static/server.py",
            "%2e%2e%2fdrive/pond/20240501_053000.wav",
            "clips/..%2f..%2fdrive%2fpond%2f20240501_053000.wav/0/window.wav",
            "clips/other/0/window.wav",
            f"clips/{card['recording']}/99/window.wav",
        ):
            assert web.get(address + path).status_code in (404, 409), path
        for change in ({"verdict": "maybe"}, {"window": -1}, {"recording": "x"}, {"species": ["", "", ""]}):
            assert web.post(f"{address}verdict", json={"said": said["said"] | change}).status_code in (400, 409)
        assert web.post(f"{address}verdict", data=said).status_code == 415
        assert web.post(f"{address}place", json={"place": {"text": "x" * 30_000}}).status_code == 413
        assert web.get(f"{address}tally").json()["verdicts"] == 0

        assert web.get(server.ticket_address).url == address
        assert web.get(server.ticket_address).status_code == 403
        record(f"drive/{card['file']}", "tttttt", seed=7)
        assert web.get(address + clip.replace("window", "around")).status_code == 404


def test_verdicts_are_stored_while_a_scan_writes_and_the_page_sees_its_new_files(scanned, model, run, monkeypatch):
    session = Session(Path("out"))
    card = session.detections(Filter(order="time"), 0)["cards"][0]

    def listen():
        model.before_batch = lambda: None
        session.judge(VerdictRequest(card["recording"], card["window"], card["species"], "right"))
        session.follower.write()

    model.before_batch = listen
    record("drive/pond/20240502_053000.wav", "ttt", seed=4)
    run("scan", "drive", "--out", "out", "--threads", 1)
    assert "Another command" in session.status()["problem"]
    session.reread_if_changed()
    assert session.detections(Filter(species="gretit1"), 0)["total"] == 4

    monkeypatch.setattr(table_refresh, "QUIET_S", 0)
    session = Session(Path("out"))
    session.judge(VerdictRequest(card["recording"], card["window"], card["species"], "wrong"))
    assert ("right",) in detected("out", "verdict")
    session.keep_up()
    assert session.status()["tables"] == "current"
    assert ("right",) not in detected("out", "verdict")


@pytest.fixture
def judged_at_random(scanned):
    """With verdicts on single windows and on longer stretches, corrections, and a rule."""
    rng = np.random.default_rng(0)
    with open_store(Path("out")) as store:
        for number in range(6):
            clock = f"2024-05-0{number % 3 + 1}T0{number % 2 + 4}:59:40"
            add_file(store, f"site{number % 2}/{number}.wav", sparse(rng.random((40, 3)) ** 2, 0), 40, clock)
    session = Session(Path("out"))
    with open_store(Path("out")) as store:
        store.verdicts.add_rule(NeverHere(BIRDS[1], "site0"))
        for turn in range(150):
            number, start_s, bird, length_s = rng.integers((6, 12, 3, 2)).tolist()
            word = rng.choice(["right", "wrong", "wrong", "cleared"]).item()
            true = BIRDS[bird - 1] if word == "wrong" and rng.random() < 0.5 else None
            content = f"site{number % 2}/{number}.wav"
            store.verdicts.add([Verdict(content, start_s, start_s + 1 + 2 * length_s, BIRDS[bird], word, true)])
            if turn % 10 == 0:
                session.tally()
    session.tally()
    return session


def every_card(session, wanted):
    cards = []
    start = 0
    while start is not None:
        page = session.detections(wanted, int(start))
        cards += page["cards"]
        start = page["next"]
    return cards


def test_the_page_counts_just_what_the_tables_hold(judged_at_random):
    catalogue = judged_at_random._detections
    with open_store(Path("out")) as store:
        findings = Findings(store, store.read_settings())
        expected = [(at, row[0], row[2]) for at, found in enumerate(findings) for row in found.detections.tolist()]
    columns = (catalogue.columns[name][in_tables(catalogue)].tolist() for name in ("file", "window", "species"))
    assert sorted(zip(*columns, strict=True)) == sorted(expected)


def test_every_filter_and_order_reaches_each_of_its_cards_once(judged_at_random):
    def key(card):
        return card["file"], card["window"], card["species"]

    everything = every_card(judged_at_random, Filter())
    assert len(set(map(key, everything))) == len(everything) > 200
    assert [card["score"] for card in everything] == sorted((card["score"] for card in everything), reverse=True)
    for order, site, hour in product(("worst", "time", "spread"), ("site0", "site1"), (4, 5, 6)):
        wanted = Filter("eurbla", site, None, hour, 0.35, 0.9, "", order)
        expected = [
            key(card)
            for card in everything
            if (card["species"][0], card["site"], card["time"][11:13]) == ("eurbla", site, f"{hour:02}")
            and 0.35 <= card["score"] < 0.9
        ]
        assert sorted(map(key, every_card(judged_at_random, wanted))) == sorted(expected)
    wrong = [card for card in everything if card["said"] and card["said"]["verdict"] == "wrong"]
    on_day = every_card(judged_at_random, Filter(day=date(2024, 5, 2), verdict="wrong"))
    assert on_day == [card for card in wrong if card["time"].startswith("2024-05-02")] != []


def test_charts_count_detections_and_recorded_hours(scanned):
    charts = Filtered(Session(Path("out"))._detections, Filter(species="eurbla", site="ridge")).charts()
    assert {hour: count for hour, count in enumerate(charts["hour"]["counts"]) if count} == {21: 1, 22: 1}
    assert charts["hour"]["hours"][21:23] == pytest.approx([1 / 3600, 3 / 3600], abs=1e-6)
    assert charts["day"]["counts"] == [0, 0, 2]
    assert sorted(charts["site"]["counts"]) == [0, 2, 4]


def test_an_unlikely_detection_can_be_reached_and_confirmed(scanned, run, tmp_path):
    with publisher(tmp_path / "mirror"):
        run("tables", "out", "--lat", 42, "--lon", -76)
        session = Session(Path("out"))
    assert session.detections(Filter(species="eurbla"), 0)["total"] == 0
    cards = session.detections(Filter(verdict="unlikely"), 0)["cards"]
    assert [card["species"][0] for card in cards] == ["eurbla"] * 6
    session.judge(VerdictRequest(cards[0]["recording"], cards[0]["window"], cards[0]["species"], "right"))
    (blackbird,) = (each for each in session.tally()["species"] if each["names"][0] == "eurbla")
    assert (blackbird["detections"], blackbird["unlikely"]) == (1, 5)


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_files_merges_and_undoing_gives_the_same_tables_and_page(model, run, seed):
    rng = random.Random(seed)
    record(f"drive/{POND}", "BbRt")
    run("scan", "drive", "--shard", "1/1", "--out", "part", "--threads", 1)
    run("merge", "part", "--out", "empty")
    files, notes = write_files(rng)
    for name in ("part", shutil.copytree("empty", "laptop")):  # the owner listens in two places
        session = Session(Path(name))
        (content,) = session._detections.copies
        for word in rng.choices(["right", "wrong", "cleared"], k=6):
            overrules = tuple(rng.sample(["Ann", "Bo", "Cy"], rng.randrange(4)))
            session.judge(
                VerdictRequest(content, rng.randrange(4), (rng.choice(CODES), "", ""), word, overrules=overrules)
            )

    results = []
    for number in range(3):
        out = shutil.copytree("empty", f"out{number}")
        session = Session(Path(out))
        steps = [*files, *rng.sample(files, 3), Path("laptop"), None, None]
        for source in rng.sample(steps, len(steps)):
            if source is None:
                run("merge", "part", "--out", out)
            else:
                with open_store(Path(out)) as store:
                    store.verdicts.add(gather(store, [source]).verdicts)
            session.tally()
        run("tables", out)
        cards = sorted(every_card(session, Filter()), key=lambda card: (card["window"], card["species"]))
        words = {
            (f"{card['window']}.0", card["species"][0]): card["said"] and card["said"]["verdict"] for card in cards
        }
        is_detected = {(f"{card['window']}.0", card["species"][0]) for card in cards if not card["remark"]}
        listed = {
            (*clip, "right" if word == "right" else "")
            for clip, word in words.items()
            if word == "right" or (word != "wrong" and clip in is_detected)
        }
        assert set(detected(out, "start_s", "species_code", "verdict")) == listed
        disagreements = rows_of(f"{out}/disagreements.csv")
        assert (
            {(row["start_s"], row["species_code"]) for row in disagreements}
            == {clip for clip in words if words[clip] == "disputed"}
            != set()
        )
        with open_store(Path(out)) as store:
            latest = Findings(store, store.read_settings()).judge.latest()
        assert notes.items() <= {(each.who, each.start_s, each.species.code): each.note for each in latest}.items()
        results.append(
            (detected(out), disagreements, [(card["window"], card["said"]) for card in cards if card["said"]])
        )
    assert results[0] == results[1] == results[2]


def test_work_grows_no_faster_than_the_verdicts(scanned, monkeypatch):
    """Names are matched once for all, and a click reads only its own verdict."""
    with open_store(Path("out")) as store:
        content = store.find(POND).content
        store.verdicts.add(Verdict(content, at / 100, 6, BIRDS[at % 3], "wrong") for at in range(300))
    session = Session(Path("out"))
    session.judge(VerdictRequest(content, 0, ("eurbla", "", ""), "right"))
    monkeypatch.setattr(judging, "match", None)
    read = []
    monkeypatch.setattr(
        verdicts, "_load_verdict", lambda row, parse=verdicts._load_verdict: read.append(row) or parse(row)
    )
    session.judge(VerdictRequest(content, 1, ("eurbla", "", ""), "right"))
    assert len(read) == 1
