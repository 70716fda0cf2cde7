"""The page in a browser, as `open` serves it and as `report` writes it."""

import json
import os
import random
import shutil
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import survey_scans
from helpers import ROOT, rows_of, write
from listeners import HEADER, write_files
from playwright.sync_api import expect, sync_playwright
from stand_ins import publisher
from survey_scans import Singers
from tiny_scans import detected, record, use_model

from adapt import band_model
from fieldmark.common.species import Species
from fieldmark.models import registry
from fieldmark.review.clip_cutter import ClipCutter
from fieldmark.review.detection_index import Filter
from fieldmark.review.server import serving
from fieldmark.review.session import Session
from fieldmark.scan.store import open_store

QUIET = (
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync",
    "--disable-component-update", "--mute-audio",
)  # fmt: skip
FIREFOX = os.environ.get("FIELDMARK_TEST_FIREFOX")  # the path of a stock Firefox
MEDIA_FEATURES = ("color_scheme", "reduced_motion", "forced_colors", "contrast")
LAPTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 360, "height": 680}, "has_touch": True, "is_mobile": True}
POND = "pond/20240501_053000.wav"
STARTED = "#overview figure, #cards[aria-busy=false]"
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    if FIREFOX:
        with sync_playwright() as playwright:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=FIREFOX)
        return
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome", "msedge"))), None)
    if program is None:
        pytest.skip("the page's tests need Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Open an address in a new browser profile. No script may fail, and no user's text may run."""
    troubles = []
    with ExitStack() as contexts:

        def visiting(address, size=LAPTOP):
            options = {**size, "offline": address.startswith("file:")}
            if browser.browser_type.name != "chromium":  # a stock Firefox cannot emulate these
                options = {"viewport": size["viewport"], **dict.fromkeys(MEDIA_FEATURES, "null")}
            context = contexts.enter_context(browser.new_context(**options))
            context.set_default_timeout(PATIENCE_MS)
            page = context.new_page()
            for event in ("pageerror", "dialog"):
                page.on(event, lambda trouble: troubles.append(trouble))
            page.goto(address)
            page.wait_for_selector(STARTED, state="attached")
            return page

        yield visiting
    assert troubles == []


@pytest.fixture
def served(scanned):
    with serving(Session(Path("out"))) as server:
        yield server


@pytest.fixture
def reported(scanned, run):
    run("report", "out")
    return Path("out/report/index.html").absolute().as_uri()


def choose(page, typed, name):
    page.keyboard.press("/")
    page.keyboard.type(typed)
    page.keyboard.press("Enter")
    shows(page, name)


def shows(page, name):
    expect(page.locator("#name")).to_have_text(name)
    page.wait_for_selector("#cards[aria-busy=false]", state="attached")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def verdicts(page):
    page.wait_for_function("() => waiting === 0")
    return [card.get_attribute("data-verdict") for card in page.locator(".card").all()]


def in_pond():
    return [row[1:] for row in detected("out", "file", "start_s", "species_code", "verdict") if row[0] == POND]


def update_tables(page):
    page.locator("#tables").click()
    expect(page.locator("#status")).to_contain_text("tables up to date")


def tap(locator):
    if FIREFOX:  # it cannot emulate a touch screen
        locator.click()
    else:
        locator.tap()


def saved(page):
    if FIREFOX:  # it reports no downloads, so the file is taken on its way out
        page.evaluate("() => { URL.createObjectURL = (blob) => { window.savedFile = blob; return 'data:,'; }; }")
        page.locator("#save").click()
        Path("verdicts.csv").write_bytes(page.evaluate("() => savedFile.text()").encode())
        return rows_of("verdicts.csv")
    with page.expect_download() as download:
        page.locator("#save").click()
    download.value.save_as("verdicts.csv")
    return rows_of("verdicts.csv")


def test_a_round_by_keyboard_on_a_laptop(served, scanned, visit):
    page = visit(served.address)
    expect(page.locator("#problems")).to_contain_text(f"broken/{scanned}")
    expect(page.locator("#overview .by-hour .scale span")).to_have_text(["3,600", "1,800", "0"])
    choose(page, "turdus", "Eurasian Blackbird")
    page.select_option("#filter-order", "time")
    expect(page.locator(".where").nth(1)).to_have_text("pond · 1 May 2024, 05:30:01")
    page.wait_for_function("() => document.querySelector('.card img').naturalWidth > 100")
    page.evaluate("player.addEventListener('playing', () => (window.heard = player.duration))")
    press(page, "Space")
    page.wait_for_function("() => window.heard === 1")
    press(page, "a")
    page.wait_for_function("() => window.heard === 4")
    press(page, "y", "n", "c")
    page.keyboard.type("great-tit")
    press(page, "Enter", "t")
    page.keyboard.type("<b>faint</b>")
    press(page, "Enter", "h")
    page.keyboard.type("robin")
    press(page, "Enter")
    assert verdicts(page) == ["right", "wrong", "wrong", "unsure", "", ""]
    expect(page.locator(".said").nth(3)).to_have_text("“<b>faint</b>”")
    update_tables(page)
    assert in_pond() == [
        ("0.0", "eurbla", "right"),
        ("2.0", "gretit1", "right"),
        ("3.0", "eurbla", ""),
        ("3.0", "eurrob1", "right"),
        ("5.0", "eurrob1", ""),
    ]

    place = f'"from":"{page.evaluate("state.cards[4].from")}"'
    with page.expect_response(lambda sent: sent.url.endswith("place") and (FIREFOX or place in sent.request.post_data)):
        page.locator(".card .where").nth(4).click()
    with serving(Session(Path("out"))) as later:
        another = visit(later.address)
        shows(another, "Eurasian Blackbird")
        expect(another.locator(".card.current .where")).to_contain_text("ridge · 3 May 2024, 21:59:59")
        assert verdicts(another) == ["right", "wrong", "wrong", "unsure", "", ""]


def test_a_round_by_touch_on_a_phone(served, visit):
    page = visit(served.address, PHONE)
    tap(page.locator("#progress").get_by_text("Eurasian Blackbird"))
    shows(page, "Eurasian Blackbird")
    tap(page.locator("#show-filters"))
    tap(page.locator("#charts .by-site").get_by_text("pond"))
    expect(page.locator("#count")).to_have_text("4 clips")
    tap(page.locator("#charts .by-score [title^='0.8']"))
    expect(page.locator("#count")).to_have_text("2 clips")
    tap(page.locator(".card .wrong").first)
    tap(page.locator(".card .right").last)
    expect(page.locator("#name")).to_be_in_viewport(ratio=1)
    assert max(page.evaluate("[...document.querySelectorAll('html, main')].map((e) => e.scrollWidth)")) == 360
    assert all(each.bounding_box()["height"] < 36 for each in page.locator("header :is(h1, button):visible").all())

    tap(page.locator("#open-side"))
    tap(page.locator("#species").get_by_text("European Robin"))
    shows(page, "European Robin")
    tap(page.locator("#clear-filters"))
    tap(page.locator(".card", has_text="pond").locator(".options"))
    tap(page.get_by_text("This species is never here"))
    tap(page.get_by_text("Never at pond"))
    expect(page.locator("#count")).to_have_text("1 clip")
    update_tables(page)
    assert in_pond() == [("1.0", "eurbla", ""), ("2.0", "eurbla", "right"), ("3.0", "eurbla", "")]
    tap(page.locator("#undo"))
    expect(page.locator("#count")).to_have_text("2 clips")


@pytest.mark.parametrize("kind", ["served", "reported"])
def test_a_double_click_or_a_held_key_judges_one_clip_and_u_undoes(kind, request, visit):
    address = request.getfixturevalue(kind)
    page = visit(getattr(address, "address", address), {"viewport": {"width": 700, "height": 500}})
    choose(page, "eurbla", "Eurasian Blackbird")
    page.locator(".card .right").first.click(click_count=1 if FIREFOX else 2)  # its driver has no double click
    assert verdicts(page) == ["right", "", "", "", "", ""]
    press(page, "ArrowRight")
    for _ in range(4):
        page.keyboard.down("n")
    page.keyboard.up("n")
    assert verdicts(page) == ["right", "wrong", "", "", "", ""]
    press(page, "y", "u")
    assert verdicts(page) == ["right", "wrong", "", "", "", ""]
    press(page, "ArrowLeft", "y", "u")
    assert verdicts(page) == ["right", "wrong", "", "", "", ""]
    page.reload()
    page.wait_for_selector(STARTED, state="attached")
    choose(page, "eurbla", "Eurasian Blackbird")
    assert verdicts(page) == ["right", "wrong", "", "", "", ""]


def test_a_verdict_that_cannot_be_stored_is_taken_off_its_card(served, visit):
    page = visit(served.address)
    choose(page, "robin", "European Robin")
    page.route("**/verdict", lambda route: route.abort())
    press(page, "y")
    expect(page.locator("#alert")).to_contain_text("Not stored")
    assert verdicts(page) == ["", ""]


def test_search_forgives_hyphens_accents_and_case(run, model, visit):
    model.species = (
        Species("rebwoo", "Melanerpes carolinus", "Red-bellied Woodpecker"),
        Species("iiwi", "Drepanis coccinea", "\u02bbI\u02bbiwi"),
        Species("rupwar1", "Curruca ruppeli", "Rüppell's Warbler"),
    )
    record("drive/a.wav", "brt" + "t" * 60)
    run("scan", "drive", "--out", "out", "--threads", 1)
    with serving(Session(Path("out"))) as server:
        page = visit(server.address)
        for typed, species in zip(("red bellied", "I'iwi", "RUPPELLS"), model.species, strict=True):
            choose(page, typed, species.common_name)
        while (count := page.locator(".card").count()) < 61:
            page.evaluate("document.querySelector('main').scrollTop = 1e6")
            expect(page.locator(".card")).not_to_have_count(count)
        expect(page.locator("#more")).to_be_hidden()


def test_a_reports_verdicts_are_saved_loaded_back_and_reviewed(reported, scanned, run, visit):
    page = visit(reported)
    expect(page.locator(".notice")).to_contain_text("a sample")
    page.fill("#listener", "Ann")
    page.locator("#progress").get_by_text("Great Tit").click()
    expect(page.locator(".said")).to_have_text(scanned)
    page.wait_for_function("() => document.querySelector('.card img').naturalWidth > 100")
    press(page, "Space")
    page.wait_for_function("() => player.duration > 0.9")
    press(page, "t")
    page.keyboard.type('=1, "two"')
    press(page, "Enter", "c")
    page.keyboard.type("robin")
    press(page, "Enter")
    expect(page.locator("#status")).to_have_text("1 new verdict, not saved")
    page.reload()
    expect(page.locator("#status")).to_have_text("1 new verdict, not saved")
    (row,) = saved(page)
    assert (row["file"], row["note"], row["who"]) == (f"'{scanned}", '\'=1, "two"', "Ann")
    expect(page.locator("#status")).to_have_text("1 new verdict")

    another = visit(reported, PHONE)
    another.set_input_files("#load-file", write("other.csv", "a,b\n1,2\n"))
    expect(another.locator("#alert")).to_contain_text("no file of verdicts")
    another.set_input_files("#load-file", "verdicts.csv")
    expect(another.locator("#alert")).to_contain_text("Loaded 1 verdict.")
    tap(another.locator("#progress").get_by_text("Great Tit"))
    expect(another.locator(".said")).to_have_text('Really European Robin · Ann: wrong “=1, "two"”')

    run("review", "out", "verdicts.csv")
    assert (f"'{scanned}", "eurrob1", "right") in detected("out", "file", "species_code", "verdict")
    with open_store(Path("out")) as store:
        assert [(each.who, each.note) for each in store.verdicts.history()] == [("Ann", '=1, "two"')]


def test_a_new_report_keeps_judged_clips_and_an_open_tab_keeps_its_own(reported, run, visit):
    def clips():
        names = page.evaluate("state.cards.map((card) => source.clip(card, 'audio'))")
        return [Path("out/report", name).read_bytes() for name in names]

    page = visit(reported)
    # A verdict as the first release left it in the browser.
    row = {"file": POND, "start_s": 1, "end_s": 2, "species_code": "eurbla", "format_version": 1, "verdict": "wrong"}
    page.evaluate("(text) => localStorage.setItem(`fieldmark-${data.id}`, text)", json.dumps([["key", row]]))
    choose(page, "blackbird", "Eurasian Blackbird")
    before = clips()
    run("report", "out", "--min-score", 0.7)
    assert clips() == before
    later = page.context.new_page()
    later.goto(reported)
    expect(later.locator("#status")).to_have_text("1 new verdict, not saved")
    choose(later, "blackbird", "Eurasian Blackbird")
    assert verdicts(later) == ["", "", "", "wrong"]
    later.wait_for_function("() => [...document.images].at(-1).naturalWidth > 100")


def test_more_like_this_the_queue_and_adapting(run, visit, monkeypatch):
    monkeypatch.setattr(registry, "KINDS", [*registry.KINDS, band_model.BandFile])
    for number in range(6):
        band_model.record(f"audio/site{number % 2}/{number}.wav", "bprat-", 100 + number)
    run("scan", "audio", "--model", write("model.bands", "weights"), "--out", "out")
    blackbird = band_model.BandModel.species[0]
    for number in range(4):
        for second, word in enumerate(("right", "wrong")):
            band_model.judge(f"site{number % 2}/{number}.wav", second, blackbird, word, scan="out")
    waits = []
    pump = ("site1/5.wav", "1.0", blackbird.code)
    assert pump in detected()
    with serving(Session(Path("out"))) as server:
        page = visit(server.address)
        page.locator("#to-queue").click()
        shows(page, "Queue")
        expect(page.locator(".card")).to_have_count(12)
        page.route("**/queue", lambda route: waits.append(route), times=1)
        press(page, *"d" * 12)
        expect(page.locator("#ending")).to_have_text("Looking for more clips…")
        press(page, "n")
        assert verdicts(page) == ["unsure"] * 12
        while not waits:
            page.wait_for_timeout(10)
        waits[0].continue_()
        expect(page.locator(".card").nth(12)).to_contain_class("current")
        choose(page, "blackbird", f"Queue: {blackbird.common_name}")
        page.locator("#to-listen").click()
        page.select_option("#filter-verdict", "wrong")
        expect(page.locator("#count")).to_have_text("4 clips")
        press(page, "m")
        shows(page, f"Like this {blackbird.common_name}")
        assert all(text.endswith("0:00:01") for text in page.locator(".where").all_text_contents()[:5])
        press(page, "Escape")
        shows(page, blackbird.common_name)
        correct(page, "c", "great tit")
        press(page, "ArrowLeft")
        verdicts(page)
        press(page, "m")
        shows(page, "Like this Great Tit")
        press(page, "u", "Escape")
        shows(page, blackbird.common_name)

        held = []
        page.route("**/adapt", lambda route: held.append(route))
        page.locator("#adapt").click()
        page.get_by_text("Adapt now").click()
        press(page, "Escape", "t")
        page.keyboard.type("still typing")
        with page.expect_response("**/overview"):
            held[0].continue_()
        page.unroute("**/adapt")
        page.wait_for_function("() => state.facts.adapted_from")
        expect(page.locator("textarea")).to_have_value("still typing")
        press(page, "Enter")
        expect(page.locator("dialog")).to_contain_text("8 → 6")
        assert pump not in detected()
        page.get_by_text("Undo this").click()
        expect(page.locator("#dialog-title")).to_have_text("Undone")
        assert pump in detected()


@pytest.fixture(params=["served", "reported"])
def either(request):
    address = request.getfixturevalue(request.param)
    return getattr(address, "address", address)


def correct(page, key, typed):
    press(page, key)
    page.keyboard.type(typed)
    press(page, "Enter")


def blackbirds_by_time(page):
    choose(page, "blackbird", "Eurasian Blackbird")
    page.select_option("#filter-order", "time")
    shows(page, "Eurasian Blackbird")
    page.locator(".card .where").first.click()


def by_colleagues(run, *rows):
    lines = [
        f"{POND},{at},{at + 1},{code},{word},,{note},{who},2024-06-01T00:00Z" for at, code, word, note, who in rows
    ]
    run("review", "out", write("theirs.csv", "\n".join([HEADER, *lines])), "--overwrite")


def test_undoing_in_a_report_leaves_another_s_verdict_and_a_different_one_is_disputed(scanned, run, visit):
    by_colleagues(run, (0, "eurbla", "wrong", "", "Owner"), (1, "eurbla", "wrong", "", "Owner"))
    run("report", "out")
    page = visit(Path("out/report/index.html").absolute().as_uri())
    blackbirds_by_time(page)
    press(page, "y", "y", "u")
    assert verdicts(page)[:2] == ["disputed", "wrong"]
    saved(page)
    run("review", "out", "verdicts.csv", "--overwrite")
    assert in_pond()[:2] == [("0.0", "eurbla", ""), ("2.0", "eurbla", "")]


def test_the_owner_settles_a_dispute_for_good_and_can_undo_that(served, run, visit):
    rows = ((0, "eurbla", "wrong", "wind", "Ann"), (0, "eurbla", "right", "", "Bo"))
    by_colleagues(run, *rows)
    page = visit(served.address)
    page.locator(".notice", has_text="Listeners differ on 1 clip").get_by_text("Listen", exact=True).click()
    expect(page.locator(".said")).to_contain_text("Bo: right · Ann: wrong “wind”")
    press(page, "y", "u")
    assert verdicts(page) == ["disputed"]
    press(page, "y")
    assert verdicts(page) == ["right"]
    by_colleagues(run, *rows)
    assert (in_pond()[0], rows_of("out/disagreements.csv")) == (("0.0", "eurbla", "right"), [])


@pytest.mark.parametrize("seed", range(2))
def test_a_report_agrees_with_the_tables_in_whatever_order_files_are_loaded(scanned, run, visit, seed):
    rng = random.Random(seed)
    files, _ = write_files(rng)
    rng.shuffle(files)
    run("review", "out", *files[:4])
    run("report", "out")
    run("review", "out", *files, "--overwrite")
    session = Session(Path("out"))

    def outcomes(cards):
        said = {(card["window"], card["species"][0]): card["said"] for card in cards if card["said"]}
        return {clip: (each["verdict"], each["corrected"] and each["corrected"][0]) for clip, each in said.items()}

    def counts(tally):
        return {
            each["names"][0]: [each[name] for name in ("detections", "right", "wrong", "disputed")]
            for each in tally["species"]
        }

    page = visit(Path("out/report/index.html").absolute().as_uri())
    for file in rng.sample(files, len(files)):
        page.evaluate("tell('')")
        page.set_input_files("#load-file", file)
        expect(page.locator("#alert")).to_contain_text("Loaded")
    shown = page.evaluate("source.detections({ ...NO_FILTER, species: null }).cards")
    assert outcomes(shown) == outcomes(session.detections(Filter(), 0)["cards"])
    assert counts(page.evaluate("source.tally()")) == counts(session.tally())


def test_corrections_move_on_repeat_and_keep_step_with_the_true_species(either, visit):
    page = visit(either)
    blackbirds_by_time(page)
    correct(page, "c", "")
    expect(page.locator("dialog")).to_be_visible()
    page.keyboard.type("great tit")
    press(page, "Enter", "r")
    assert verdicts(page)[:3] == ["wrong", "wrong", ""]
    choose(page, "great tit", "Great Tit")
    assert verdicts(page)[:2] == ["right", "right"]
    page.locator(".card .wrong").first.click()
    page.locator(".card .where").nth(1).click()
    press(page, "Backspace")
    blackbirds_by_time(page)
    assert verdicts(page)[:2] == ["wrong", "wrong"]
    expect(page.get_by_text("Really Great Tit")).to_have_count(0)
    press(page, "u", "u")
    expect(page.get_by_text("Really Great Tit")).to_have_count(2)


def test_hearing_another_species_keeps_its_note_shows_and_can_be_undone(either, visit):
    page = visit(either)
    choose(page, "robin", "European Robin")
    press(page, "t")
    page.keyboard.type("maybe")
    press(page, "Enter", "n")
    correct(page, "h", "tit")
    page.locator(".card .where").first.click()
    correct(page, "h", "blackbird")
    choose(page, "blackbird", "Eurasian Blackbird")
    page.locator(".card[data-verdict=right] .where").click()
    correct(page, "h", "robin")
    choose(page, "robin", "European Robin")
    assert verdicts(page) == ["right", ""]
    expect(page.locator(".said").first).to_have_text("“maybe”")
    page.locator("#to-overview").click()
    press(page, "u")
    choose(page, "robin", "European Robin")
    assert verdicts(page) == ["right", ""]
    press(page, "u")
    assert verdicts(page) == ["wrong", ""]
    expect(page.locator(".said").first).to_have_text("“maybe”")


def test_a_key_after_the_last_clip_overwrites_nothing(served, visit):
    page = visit(served.address)
    choose(page, "robin", "European Robin")
    press(page, "y", "y", "n")
    assert verdicts(page) == ["right", "right"]
    expect(page.locator("#ending")).to_have_text("That was the last clip.")


def test_labels_stand_at_their_bars_a_phone_shows_whole_notes_and_back_stays_in_the_page(served, run, visit):
    by_colleagues(run, (0, "eurbla", "right", "far off " * 20, "Ann"))
    page = visit(served.address, PHONE)
    for label in page.locator("#overview .by-hour .labels span").all():
        bar = page.locator("#overview .by-hour .bars button").nth(int(label.text_content())).bounding_box()
        box = label.bounding_box()
        assert bar["x"] < box["x"] + box["width"] / 2 < bar["x"] + bar["width"]
    tap(page.locator("#progress").get_by_text("Eurasian Blackbird"))
    shows(page, "Eurasian Blackbird")
    assert page.evaluate("[...document.querySelectorAll('.said')].every((e) => e.scrollWidth <= e.clientWidth)")
    page.go_back()
    expect(page.locator("#overview")).to_be_visible()


def test_the_search_prefers_whole_words_and_species_in_range(run, monkeypatch, visit, tmp_path):
    singers = use_model(monkeypatch, Singers())
    singers.species = (
        Species("amerob", "Turdus migratorius", "Black-capped Robin"),
        Species("eurbla", "Turdus merula", "Gray Robin"),
        Species("blcspa1", "Arremon abeillei", "Black-capped Sparrow"),
        Species("blackc1", "Sylvia atricapilla", "Eurasian Blackcap"),
        Species("gretit1", "Parus major", "Great Tit"),
    )
    survey_scans.record("drive/a.wav", "ebb")
    with publisher(tmp_path / "mirror"):
        run("scan", "drive", "--out", "out", "--lat", 53, "--lon", -7.5)
        session = Session(Path("out"))
    with serving(session) as server:
        page = visit(server.address)
        choose(page, "tit", "Great Tit")
        press(page, "c")
        for typed, first in (("blackcap", "Eurasian Blackcap"), ("robin", "Gray Robin"), ("grey", "Gray Robin")):
            page.locator("dialog input").fill(typed)
            expect(page.locator("dialog [aria-current] span")).to_have_text(first)
        page.locator("dialog").get_by_text("Close").click()

        # One confirmed clip does not hide the other ones that were set aside.
        choose(page, "capped", "Black-capped Robin")
        press(page, "y")
        expect(page.locator("#species")).to_contain_text("1 · 1 unlikely")
        choose(page, "tit", "Great Tit")
        choose(page, "capped", "Black-capped Robin")
        assert verdicts(page) == ["right", ""]


def test_a_withheld_clip_takes_no_verdict_and_a_report_counts_the_whole_scan(scanned, run, visit, monkeypatch):
    by_colleagues(run, *((at, "eurbla", "right", "", "Ann") for at in range(4)))
    monkeypatch.setattr(ClipCutter, "refuses", lambda *_: True)
    run("report", "out", "--per-species", 1)
    page = visit(Path("out/report/index.html").absolute().as_uri())
    expect(page.locator("#totals")).to_contain_text("4judged")
    choose(page, "robin", "European Robin")
    expect(page.locator(".card .right")).to_be_disabled()
    press(page, "y")
    assert verdicts(page) == [""]


def test_what_a_browser_remembers_of_the_second_release_s_report_is_shown_and_saved(run, visit):
    with tarfile.open(ROOT / "tests/release/stored_88ccbb6.tar.xz") as archive:
        archive.extractall(filter="data")
    before = rows_of("verdicts.csv")
    run("report", "scan", "--keep-speech")
    page = visit(Path("scan/report/index.html").absolute().as_uri())
    page.evaluate("(text) => Object.assign(localStorage, JSON.parse(text))", Path("browser.json").read_text("utf-8"))
    page.reload()
    shows(page, "Rising Demobird")
    assert [word for word in verdicts(page) if word] == ["right", "wrong", "unsure"]
    assert [{name: row[name] for name in before[0]} for row in saved(page)] == before


def test_a_name_that_is_typed_late_takes_the_saved_verdicts_along(reported, run, visit):
    page = visit(reported)
    blackbirds_by_time(page)
    press(page, "n", "n")
    verdicts(page)
    saved(page)
    run("review", "out", "verdicts.csv")
    page.locator("#to-overview").click()
    page.locator("#listener").fill("Ann")
    press(page, "Enter")
    page.locator("#to-listen").click()
    blackbirds_by_time(page)
    press(page, "y")
    assert verdicts(page)[:2] == ["right", "wrong"]
    saved(page)
    run("review", "out", "verdicts.csv", "--overwrite")
    assert in_pond()[:2] == [("0.0", "eurbla", "right"), ("2.0", "eurbla", "")]


def test_the_walk_leaves_a_cell_at_its_first_right_clip_and_shows_confirmed_ones(served, visit):
    page = visit(served.address)
    page.locator("#grid button[title^='Eurasian Blackbird at pond']").click()
    shows(page, "Eurasian Blackbird: pond 2024")
    expect(page.locator("#examples")).to_be_hidden()
    press(page, "n", "y")
    shows(page, "Eurasian Blackbird: ridge 2024")
    expect(page.locator("#examples .card")).to_have_count(1)
    press(page, "n", "n")
    expect(page.locator("#name")).to_contain_text("European Robin")
    page.locator("#to-overview").click()
    expect(page.locator("#grid td .confirmed")).to_have_text(["3"])
    expect(page.locator("#grid button[title^='Eurasian Blackbird at ridge']")).to_have_count(0)


def test_a_target_species_is_heard_night_by_night_under_the_threshold_too(scanned, run, visit):
    run("tables", "out", "--species", write("targets.txt", "Eurasian Blackbird"), "--min-score", 0.9)
    with serving(Session(Path("out"))) as server:
        page = visit(server.address)
        page.get_by_text("Best of each night").click()
        shows(page, "Eurasian Blackbird: pond · night of 30 Apr 2024")
        press(page, "y")
        shows(page, "Eurasian Blackbird: ridge · night of 3 May 2024")
        page.locator("#to-overview").click()
        page.get_by_text("Best of each night").click()
        expect(page.locator("#alert")).to_contain_text("The threshold misses 1 of the 1 night")
