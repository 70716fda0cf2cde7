"""The `open` command: a local web server for a scan's listening page, which only its own user can reach."""

import secrets
import signal
import socket
import threading
import time
import wave
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from flask import Blueprint, Flask, Response, abort, redirect, request, send_file
from pydantic import TypeAdapter, ValidationError
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from ..common.logging import log
from ..errors import UserError, first_line
from ..media.audio_file import UnreadableAudio
from ..scan.options import check_min_score
from .clip_cutter import RATE_HZ, spectrogram_jpeg
from .detection_index import Filter
from .page_data import Json, render_page
from .session import AROUND_S, CellRequest, Names, Session, VerdictRequest

LOOPBACK = "127.0.0.1"
MAX_BODY_BYTES = 20_000
POLICY = (
    "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; img-src 'self' data:; media-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def open_scan(scan: Path | str, *, min_score: float | None = None, port: int = 0, browser: bool = True) -> None:
    """Serve a scan's listening page until Ctrl-C, then update the scan's tables with the verdicts.

    Args:
        scan: The folder that `scan` wrote, or is writing.
        min_score: A threshold that applies to the page only.
        port: The port on 127.0.0.1, or 0 for any free port.
        browser: Whether to start the browser.
    """
    check_min_score(min_score)
    session = Session(Path(scan).expanduser(), min_score)
    with serving(session, port) as server, _sigterm_as_interrupt(), suppress(KeyboardInterrupt):
        log.info(f"Listen at {server.address}")
        log.info("Keep this address private. Each verdict is stored at once. Press Ctrl-C here when you are done.")
        if browser:
            threading.Thread(target=webbrowser.open, args=(server.ticket_address,), daemon=True).start()
        while True:
            time.sleep(0.5)
            session.keep_up()
    session.follower.finish()


class Server:
    """The HTTP server for a session. Every path holds a secret token, as a cookie would leak to other local ports."""

    def __init__(self, session: Session, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        # Other users can read the command that starts a browser, so that address works once only.
        self._tickets = [secrets.token_urlsafe(24)]
        app = Flask(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
        app.before_request(self._check_access)
        app.after_request(_with_headers)
        app.register_blueprint(_build_routes(session), url_prefix=f"/{self.token}")
        for kind, status in ((UserError, 409), (ValidationError, 400), (UnreadableAudio, 404), (OSError, 500)):
            app.register_error_handler(kind, _error_handler(status))
        app.register_error_handler(
            HTTPException, lambda error: (error.description, error.code, {"Content-Type": "text/plain"})
        )
        try:
            listening = socket.create_server((LOOPBACK, port))
        except OSError as error:
            raise UserError(f"Port {port} cannot be used ({error.strerror}). Choose another --port.") from None
        with listening:
            self.http = make_server(
                LOOPBACK, port, app, threaded=True, request_handler=_SilentRequestHandler, fd=listening.fileno()
            )
            origin = f"http://{LOOPBACK}:{listening.getsockname()[1]}"
        self.address = f"{origin}/{self.token}/"
        self.ticket_address = f"{origin}/{self._tickets[0]}"

    def _check_access(self) -> Any:
        """Refuse requests from other hosts or pages, or without the token. Redirect the one-time address once."""
        host = request.headers.get("Host", "")
        if host.partition(":")[0] not in (LOOPBACK, "localhost"):
            abort(403, "This page can only be opened on the computer that serves it.")
        is_visit = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        is_foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not is_visit
        if is_foreign or request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            abort(403, "Requests from other pages are refused.")
        secret = request.path.split("/")[1].encode(errors="replace")
        if any(secrets.compare_digest(secret, ticket.encode()) for ticket in self._tickets):
            self._tickets = []
            return redirect(urlsplit(self.address).path)
        if not secrets.compare_digest(secret, self.token.encode()):
            abort(403, "Use the address that `fieldmark open` printed. It changes on every run.")
        return None


@contextmanager
def serving(session: Session, port: int = 0) -> Iterator[Server]:
    """Serve a session's page on a background thread until the `with` block ends."""
    server = Server(session, port)
    threading.Thread(target=server.http.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server
    finally:
        server.http.shutdown()


def _build_routes(session: Session) -> Blueprint:
    routes = Blueprint("scan", __name__)

    @routes.get("/")
    def page() -> Response:
        nonce = secrets.token_urlsafe(16)
        data = session.overview() | {"place": session.read_place(), "around_s": AROUND_S}
        return Response(render_page("served", data, nonce), headers={"Content-Security-Policy": POLICY.format(nonce)})

    for answer in (session.overview, session.tally, session.status, session.grid):
        routes.add_url_rule(f"/{answer.__name__}", answer.__name__, answer)

    @routes.post("/targets")
    def targets() -> Json:
        return session.targets(_json_field("each", str))

    @routes.post("/cell")
    def cell() -> Json:
        return session.cell(_json_field("cell", CellRequest))

    @routes.post("/detections")
    def detections() -> Json:
        return session.detections(_json_field("filter", Filter), _json_field("from", int | None) or 0)

    @routes.post("/similar")
    def similar() -> Json:
        return session.similar(_json_field("recording", str), _json_field("window", int), _json_field("species", Names))

    @routes.post("/card")
    def card() -> Json:
        return session.card(_json_field("recording", str), _json_field("window", int), _json_field("species", Names))

    @routes.post("/queue")
    def queue() -> Json:
        return session.queue(_json_field("species", Names | None))

    @routes.get("/clips/<recording>/<int:window>/<any(window, around):extent>.<any(wav, jpg):kind>")
    def clip(recording: str, window: int, extent: str, kind: str) -> Response:
        samples = session.clip(recording, window, around=extent == "around")
        if kind == "jpg":
            return Response(spectrogram_jpeg(samples), mimetype="image/jpeg")
        return send_file(_as_wav(samples), "audio/wav", conditional=True)  # Safari asks for ranges

    @routes.post("/verdict")
    def verdict() -> Json:
        return session.judge(_json_field("said", VerdictRequest))

    @routes.post("/rule")
    def rule() -> Json:
        session.rule(_json_field("species", Names), _json_field("site", str), active=_json_field("active", bool))
        return {}

    @routes.post("/place")
    def place() -> Json:
        session.write_place(_json_field("place", Json))
        return {}

    @routes.post("/tables")
    def tables() -> Json:
        session.follower.write()
        return session.status()

    @routes.post("/adapt")
    def adapt() -> Json:
        session.start_adapting(undo=_json_field("undo", bool))
        return session.status()

    return routes


def _json_field(name: str, kind: Any) -> Any:
    """Return a field of the request's JSON body, validated as the type `kind`."""
    body = TypeAdapter(Json).validate_python(request.get_json())
    return TypeAdapter(kind).validate_python(body.get(name))


def _error_handler(status: int) -> Callable[[Exception], Response]:
    """Return a Flask error handler that sends the error's message as plain text with this status."""

    def explain(error: Exception) -> Response:
        text = str(error) if isinstance(error, UserError) else first_line(error)
        return Response(text.encode(errors="replace"), status, mimetype="text/plain")

    return explain


def _with_headers(response: Response) -> Response:
    response.headers.update(HEADERS)
    return response


def _as_wav(samples: np.ndarray) -> BytesIO:
    buffer = BytesIO()
    with wave.open(buffer, "wb") as sound:
        sound.setparams((1, 2, RATE_HZ, len(samples), "NONE", ""))
        sound.writeframes((samples * 32767).astype(np.int16).tobytes())
    buffer.seek(0)
    return buffer


class _SilentRequestHandler(WSGIRequestHandler):
    def log(self, *_: Any) -> None:
        """Log nothing, because every request path holds the secret token."""


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
