"""Scans of a bucket on a real S3 server, which is reached through a link that can fail."""

import select
import socket
import socketserver
import threading
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import boto3
import pytest
from helpers import prepared, rows_of, write, write_sound
from moto.server import ThreadedMotoServer
from tiny_scans import RATE_HZ, record, song

from fieldmark.common import remote
from fieldmark.corpus.soundscape_files import find_soundscapes
from fieldmark.project import load_config, load_paths
from fieldmark.review.clip_cutter import ClipCutter

SECRET = "not-a-real-secret-key"
LONG = "pond/20240501_050000.wav"


class Link(socketserver.ThreadingTCPServer):
    """It counts the bytes that it delivers. `drops` says of each piece whether to cut the connection instead."""

    daemon_threads = True
    delivered = 0

    def drops(self, request, piece):
        return False

    def finish_request(self, client, _):
        request = b""
        with socket.create_connection(self.target) as server, suppress(OSError):
            while piece := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if source is client:
                    request = piece
                    server.sendall(piece)
                elif self.drops(request, piece):
                    return
                else:
                    self.delivered += len(piece)
                    client.sendall(piece)


@pytest.fixture(scope="module")
def server():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()
    server.stop()


@pytest.fixture
def link(server, monkeypatch):
    with Link(("127.0.0.1", 0), None) as link:
        link.target = server
        threading.Thread(target=link.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"ACCESS_KEY_ID": "tester", "SECRET_ACCESS_KEY": SECRET, "DEFAULT_REGION": "us-east-1"}
        settings |= {"ENDPOINT_URL": f"http://127.0.0.1:{link.server_address[1]}", "EC2_METADATA_DISABLED": "true"}
        for name, value in (settings | {"MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(remote, "WAITS_S", (0.1, 0.2, 0.4))
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        remote._file_system.cache_clear()
        yield link
        link.shutdown()


@pytest.fixture
def bucket(link):
    record(f"drive/{LONG}", "B" + "-" * 300 + "r", 1)
    write_sound("drive/ridge é/20240502_050000.flac", song("bt-", 2), RATE_HZ)
    write_sound("drive/ridge é/clip #2.mp3", song("-T-", 3), RATE_HZ)
    write("drive/ridge é/empty.wav", "")
    write("drive/.hidden/x.wav", "")
    write("drive/pond/20240501_050000.txt", "0\t1\tEurasian Blackbird")
    client = boto3.client("s3")
    client.create_bucket(Bucket=(name := uuid4().hex))
    for file in filter(Path.is_file, Path("drive").rglob("*")):
        client.put_object(Bucket=name, Key=file.as_posix(), Body=file.read_bytes())
    return f"s3://{name}/drive"


def tables(folder):
    return [Path(folder, f"{name}.csv").read_text() for name in ("files", "detections", "species")]


def test_a_bucket_gives_the_tables_of_the_disk_and_is_read_no_more_than_needed(
    bucket, link, scan_tones, run, monkeypatch
):
    scan_tones("drive", out="local")
    size = Path("drive", LONG).stat().st_size
    printed = scan_tones(bucket, "--format", "birdnet")
    assert tables("out") == tables("local")
    assert size < link.delivered < 1.2 * size
    assert rows_of("out/birdnet.csv")[0]["File"] == f"{bucket}/{LONG}"
    assert not list(Path("out").glob(".*/"))
    assert SECRET not in printed + Path("out/scan.sqlite").read_bytes().decode("latin-1")

    link.delivered = 0
    scan_tones(bucket)
    assert link.delivered < 20_000
    monkeypatch.setattr(ClipCutter, "refuses", lambda *_: False)
    run("clips", "out")
    assert len(rows_of("out/clips/clips.csv")) == 5
    assert link.delivered < size / 3


def test_dropped_connections_and_a_restart_change_no_table(bucket, link, scan_tones):
    scan_tones("drive", out="local")
    pieces = iter(range(10**6))
    link.drops = lambda *_: next(pieces) in (1, 9, 10, 30, 50)
    scan_tones(bucket)
    assert next(pieces) > 50
    assert tables("out") == tables("local")


def test_a_file_that_keeps_failing_fails_alone_and_is_tried_again(bucket, link, scan_tones):
    scan_tones("drive", out="local")
    link.drops = lambda request, _: b".flac" in request
    scan_tones(bucket)
    assert [row["file"] for row in rows_of("out/files.csv") if "request failed" in row["message"]] == [
        "ridge é/20240502_050000.flac"
    ]
    link.drops = lambda *_: False
    scan_tones(bucket)
    assert tables("out") == tables("local")


def test_training_reads_soundscapes_and_their_labels_from_a_bucket(bucket):
    (file,) = find_soundscapes(load_config("laptop_field"), load_paths(bucket).data)
    assert [annotation.species.code for annotation in file.annotations] == ["Eurasian Blackbird"]
    sounds, _ = prepared([file.path], RATE_HZ, "cache")
    assert sounds[file.path].samples == 302 * RATE_HZ


def test_a_wrong_address_gets_a_message_without_its_credentials(link, refused, model):
    assert "There is no file or folder s3://nowhere/x" in refused("scan", "s3://nowhere/x", "--out", "out")
    assert SECRET not in refused("scan", f"s3://me:{SECRET}@bucket/x", "--out", "out")
