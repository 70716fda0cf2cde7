"""A local stand-in for iNaturalist, which serves the fixtures' download and the test that continues it."""

import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
import soundfile

TAXON = {"id": 7, "name": "Parus major", "preferred_common_name": "Great Tit"}
SECONDS = {1: 4, 2: 1, 3: 5, 4: 6}  # by the sound's id; the second is too short to keep
RATE_HZ = 8000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        if address.path.startswith("/sounds/"):
            body = self.sound(int(address.path.removeprefix("/sounds/")))
        elif address.path == "/observations":
            body = self.observations(int(dict(parse_qsl(address.query)).get("id_above", 0)))
        else:
            body = json.dumps({"results": [TAXON]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def sound(self, number):
        self.server.fetched.append(number)
        period = 0.5 * np.sin(2 * np.pi * number * np.arange(16) / 16)
        content = io.BytesIO()
        soundfile.write(content, np.resize(period, SECONDS[number] * RATE_HZ), RATE_HZ, format="WAV")
        return content.getvalue()

    def observations(self, above):
        base = f"http://127.0.0.1:{self.server.server_port}/sounds"
        sounds = [{"id": at, "file_url": f"{base}/{at}", "license_code": "cc0"} for at in SECONDS if at > above]
        results = [{"id": sound["id"], "user": {"login": "generated"}, "sounds": [sound]} for sound in sounds]
        return json.dumps({"results": results}).encode()

    def log_message(self, *arguments):
        pass


@contextmanager
def inaturalist():
    """Yields the list that gathers the ids of the sounds that are fetched."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.fetched = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ("FIELDMARK_INATURALIST_URL", "FIELDMARK_XENO_CANTO_URL"):
            patch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        patch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield server.fetched
        finally:
            server.shutdown()
