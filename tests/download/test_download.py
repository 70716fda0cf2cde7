"""Against a local stand-in for both services."""

import io
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import soundfile
from helpers import RATE_HZ, SMALL_SCENES, chorus, rows_of, write

from fieldmark.download import services, web

KEY = "a-secret-key"
TAXA = [
    {"id": 1, "name": "Turdus merula", "preferred_common_name": "Common Blackbird"},
    {"id": 2, "name": "Parus major", "preferred_common_name": "Great Tit"},
    {"id": 3, "name": "Strix aluco", "preferred_common_name": "Tawny Owl"},
]
SYNONYMS = {"Ox-eye": [2], "Parus vetustus": [2], "Woodsinger": [1, 2], "Ox-eye Creeper": [3]}


class Services(BaseHTTPRequestHandler):
    def do_GET(self):
        path, asked = urlsplit(self.path).path, dict(parse_qsl(urlsplit(self.path).query))
        self.server.seen[self.path] += 1
        first, self.base = self.server.seen[self.path] == 1, f"http://127.0.0.1:{self.server.server_port}"
        if self.server.down:
            self.reply(b"", 503)
        elif path == "/recordings" and asked["key"] != KEY:
            self.reply(b"{}", 401)
        elif asked.get("page") == "2" and first:
            self.reply(b"", 429, {"Retry-After": "1"})
        elif path.startswith("/file"):
            sound = chorus((1,))[: RATE_HZ if "short" in path else None]
            soundfile.write(content := io.BytesIO(), sound, RATE_HZ, format="WAV")
            self.reply(b"<html>" if "page" in path else content.getvalue(), cut="cut" in path and first)
        else:
            self.reply(json.dumps(getattr(self, path[1:])(asked)).encode())

    def recordings(self, asked):
        plain = {"gen": "Turdus", "sp": "merula", "en": "Common Blackbird", "rec": "=A", "q": "B", "length": "0:05"}
        plain |= {
            "lic": "//creativecommons.org/licenses/by-nc-sa/4.0/",
            "file": f"{self.base}/file.mp3",
            "url": "//x/1",
        }
        pages = (
            [
                [
                    {"id": "1", "file-name": "../../up.mp3"},
                    {"id": "2", "file": ""},
                    {"id": "3", "q": "D"},
                    {"id": "4", "length": "59:00"},
                ],
                [
                    {"id": "../5", "file": f"{self.base}/file-cut.mp3", "q": "A", "also": ["Parus major"]},
                    {"id": "6", "file": f"{self.base}/file-page.mp3"},
                    {"id": "7", "file": "file:///x"},
                    {"id": "8", "sp": "merulax", "en": ""},
                ],
            ]
            if "merula" in asked["query"]
            else [[]]
        )
        return {"numPages": len(pages), "recordings": [plain | each for each in pages[int(asked["page"]) - 1]]}

    def taxa(self, asked):
        text = asked["q"].lower()
        synonyms = [(name, number) for name, ids in SYNONYMS.items() for number in ids if text in name.lower()]
        by_synonym = [TAXA[number - 1] | {"matched_term": name} for name, number in reversed(synonyms)]
        return {"results": [taxon for taxon in TAXA if text in json.dumps(taxon).lower()] + by_synonym}

    def observations(self, asked):
        plain = {"file_url": f"{self.base}/file.m4a", "license_code": "cc-by"}
        sounds = [
            {},
            {"license_code": None},
            {"hidden": True},
            {"file_url": None},
            {"file_url": f"{self.base}/file-short"},
            {"license_code": "cc0"},
        ]
        every = [
            {"id": at, "user": {"login": "b"}, "sounds": [plain | {"id": at} | each]}
            for at, each in enumerate(sounds, 1)
        ]
        return {"results": every[int(asked["id_above"]) :][:2] if asked["taxon_id"] == "2" else []}

    def reply(self, body, status=200, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Services) as local:
        local.seen, local.down = Counter(), False
        threading.Thread(target=local.serve_forever, args=[0.01], daemon=True).start()
        for name in ("FIELDMARK_XENO_CANTO_URL", "FIELDMARK_INATURALIST_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{local.server_port}")
        monkeypatch.setenv("FIELDMARK_CACHE", "cache")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv(services.KEY_VARIABLE, KEY)
        for name in ("XENO_CANTO_PAUSE_S", "INATURALIST_PAUSE_S", "FILE_PAUSE_S"):
            monkeypatch.setattr(services, name, 0)
        monkeypatch.setattr(web, "FIRST_WAIT_S", 0)
        yield local
        local.shutdown()


def test_a_list_becomes_a_folder_that_trains(server, run):
    command = ("download", write("list.txt", "common blackbird\nParus major\nTawny Owl\nGraet Tit\n"), "--out", "birds")
    printed = run(*command)
    for words in (
        "status 429; trying again in 1 s",
        "connection failed",
        "Tawny Owl has no",
        "Did you mean 'Great Tit'",
    ):
        assert words in printed
    rows = rows_of("birds/train.csv")
    assert [(row["primary_label"], row["source"], row["quality"], row["author"]) for row in rows] == [
        ("Turdus_merula", "xeno-canto", "A", "'=A"),
        ("Turdus_merula", "xeno-canto", "B", "'=A"),
        *[("Parus_major", "iNaturalist", "", "b")] * 2,
    ]
    assert rows[1]["license"] == "https://creativecommons.org/licenses/by-nc-sa/4.0/"
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert {file for file in files if file.suffix == ".wav"} == {
        Path("birds/train_audio", row["filename"]) for row in rows
    }
    assert not any(KEY.encode() in content for content in (printed.encode(), *map(Path.read_bytes, files)))

    server.seen.clear()
    Path("birds/train.csv").unlink()
    run(*command)
    assert rows_of("birds/train.csv") == rows
    assert [path for path in server.seen if path.startswith("/file")] == ["/file-page.mp3"]
    assert "2 species, 4 recordings" in run("--config", "laptop", "--data", "birds", *SMALL_SCENES)


def test_ebird_codes_licences_and_numbers(server, run, refused):
    taxonomy = write(
        "t.csv",
        "SPECIES_CODE,PRIMARY_COM_NAME,SCI_NAME\ngretit1,Great Tit,Parus major\neurbla,Blackbird,Turdus merula\n",
    )
    command = ("download", write("list.txt", "gretit1\neurbla\ngretit\n"), "--out", "birds", "--taxonomy", taxonomy)
    assert "Did you mean 'gretit1'" in run(*command, "--licence", "CC0")
    assert [row["filename"] for row in rows_of("birds/train.csv")] == ["gretit1/iNat6.wav"]
    run(*command, "--per-species", 1)
    assert [row["quality"] for row in rows_of("birds/train.csv")] == ["", "A"]
    assert "no licence" in refused(*command, "--licence", "free")


def test_a_bad_key_and_a_dead_service_get_a_message_without_the_key(server, refused, monkeypatch):
    command = ("download", write("list.txt", "Turdus merula"), "--out", "birds", "--source", "xeno-canto")
    monkeypatch.setenv(services.KEY_VARIABLE, "wrong")
    assert "refuses the key" in refused(*command)
    server.down = True
    assert "resumes" in (message := refused(*command))
    assert "wrong" not in message
    monkeypatch.delenv(services.KEY_VARIABLE)
    assert services.KEY_VARIABLE in refused(*command)


@pytest.mark.parametrize("name", ["ox-eye", "Parus vetustus", "Parus vetustus_Old Titmouse"])
def test_a_synonym_that_inaturalist_resolves_is_downloaded(server, run, name):
    printed = run("download", write("list.txt", f"{name}\nWoodsinger"), "--out", "birds", "--source", "inaturalist")
    assert "as Parus major" in printed
    assert "'Woodsinger' may mean Parus major, Turdus merula" in printed
    assert [row["filename"].partition("/")[2] for row in rows_of("birds/train.csv")] == ["iNat1.wav", "iNat6.wav"]


def test_the_limits_on_media_hold_across_commands(server, run, refused, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.time = clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(web, "time", clock)
    size = 5 * RATE_HZ * 2  # of a file of 5 s in 16 bits
    monkeypatch.setattr(web, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(web, "MAX_FILE_BYTES", size + 1000)
    limits = web.Allowance("media", per_hour=3.1 * size, per_day=5.3 * size)
    monkeypatch.setattr(services, "INATURALIST_MEDIA", limits)
    # Each command fetches two such files, and one of 1 s that it finds too short.
    command = ("download", write("list.txt", "Great Tit"), "--source", "inaturalist", "--out")
    assert "limit" not in run(*command, "first")
    assert "hourly limit on media is reached. Waiting 60 minutes" in run(*command, "second")
    assert clock.now == 3600
    assert "resumes in 23 hours" in refused(*command, "third")
    assert not Path("third/train_audio").exists()
    clock.now = 24 * 3600
    run(*command, "third")
    assert len(rows_of("third/train.csv")) == 2


def test_the_daily_limit_on_requests_stops_and_keeps_what_came(server, refused, monkeypatch):
    monkeypatch.setattr(services, "INATURALIST_REQUESTS", web.Allowance("requests", per_day=2))
    assert "daily limit" in refused("download", write("list.txt", "Great Tit"), "--source", "inaturalist", "--out", "b")
    assert sum(times for path, times in server.seen.items() if not path.startswith("/file")) == 2
    assert len(rows_of("b/train.csv")) == 1
