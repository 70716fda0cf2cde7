"""A scan that is open in a browser: what the page may ask, and what it may change."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..common.logging import log
from ..common.species import Species
from ..common.storage import digest
from ..errors import UserError, first_line
from ..media.audio_file import UnreadableAudio
from ..scan.database import DATABASE
from ..scan.judging import overlap_step_s
from ..scan.records import ScannedFile
from ..scan.store import ScanStore, open_store
from ..scan.tables import LAST_TABLES
from ..scan.verdicts import NeverHere, Verdict, Word, listener, login_name, time_after
from .clip_cutter import cut_scanned
from .detection_index import DetectionIndex, Filter, Filtered
from .page_data import Json, card_of, card_of_row, facts, places, said_of, tally
from .table_refresh import REST_FACTOR, Follower

PAGE_CARDS = 24
QUEUE_CARDS = 12
SIMILAR_CARDS = 48
MAX_SEARCH_HOURS = 300
AROUND_S = 3.0
CACHED_CLIPS = 100
LOOK_EVERY_S = 2.0
PLACE = "page"  # the store's document of where the listener is
Names = tuple[str, str, str]  # a species' code, scientific name and common name


@dataclass(frozen=True)
class VerdictRequest:
    """A verdict as the page sends it. With a `span` it is on those seconds, and not on the window's."""

    recording: str
    window: int
    species: Names
    verdict: Word
    corrected: Names | None = None
    note: str = ""
    sought: bool = False
    overrules: tuple[str, ...] = ()
    span: tuple[float, float] | None = None


class Session:
    """Any number of threads may call it. `version` changes whenever the scan has to be read again."""

    def __init__(self, scan: Path, min_score: float | None = None) -> None:
        self.scan = scan
        self.version = 0
        self.adapting: Json = {"state": ""}
        self._min_score = min_score
        self._lock = threading.Lock()  # over the catalogue
        self._reading = threading.Lock()
        self._next_look = 0.0
        self._modified_ns = 0
        self._last_command: object = None
        self._state: int | None = None
        self._cut = lru_cache(CACHED_CLIPS)(_cut)
        self.reread_if_changed()
        self.follower = Follower(scan, self._catalogue.revision)

    # --- Reading

    def overview(self) -> Json:
        with self._current() as (_, catalogue):
            return {
                "facts": facts(catalogue),
                "places": places(catalogue),
                "version": self.version,
                "who": login_name(),
            }

    def tally(self) -> Json:
        with self._current() as (_, catalogue):
            return tally(catalogue)

    def status(self) -> Json:
        follower = self.follower
        tables = "writing" if follower.turn.locked() else "behind" if follower.is_behind else "current"
        return {"tables": tables, "problem": follower.problem, "version": self.version, "adapting": self.adapting}

    def detections(self, wanted: Filter, start: int) -> Json:
        with self._current() as (_, catalogue):
            filtered = Filtered(catalogue, wanted)
            page = filtered.page(start, PAGE_CARDS)
            pairs = zip(page.rows, page.keys, strict=True)
            return {
                "cards": [card_of_row(catalogue, row) | {"from": str(key)} for row, key in pairs],
                "total": page.total,
                "before": page.before,
                "next": None if page.next is None else str(page.next),  # too long a number for JavaScript
                "charts": filtered.charts(),
                "places": places(catalogue),
            }

    def similar(self, recording: str, window: int, species: Names) -> Json:
        from ..adapt.search import similar_windows

        file = self._file(recording, window)
        with open_store(self.scan) as store:
            like = [(file.name, self._catalogue.span(file, window)[0])]
            matches = similar_windows(store, like, top=SIMILAR_CARDS, max_hours=MAX_SEARCH_HOURS)
        remarks = [(each.file, each.start_s, Species(*species), f"likeness {each.similarity:.2f}") for each in matches]
        return self._cards(remarks)

    def card(self, recording: str, window: int, species: Names) -> Json:
        file = self._file(recording, window)
        return self._cards([(file, self._catalogue.span(file, window)[0], Species(*species), "")])["cards"][0]

    def queue(self, species: Names | None) -> Json:
        from ..adapt.queue import listening_queue

        with open_store(self.scan) as store:
            suggestions = listening_queue(store, QUEUE_CARDS, species=Species(*species) if species else None)
        return self._cards([(each.file, each.start_s, each.species, each.reason) for each in suggestions])

    def clip(self, recording: str, window: int, *, around: bool) -> np.ndarray:
        """Raises UnreadableAudio if no file holds that recording any more."""
        catalogue = self._catalogue
        start_s, _ = catalogue.span(self._file(recording, window), window)
        margin_s = AROUND_S if around else 0
        first_s = max(start_s - margin_s, 0)
        seconds = start_s - first_s + catalogue.model.window_s + margin_s
        for number in catalogue.copies[recording]:
            with suppress(UnreadableAudio):
                return self._cut(catalogue.found[number].file, first_s, seconds, catalogue.stored_settings.channel)
        raise UnreadableAudio("The recording has moved or changed since the scan. Is its drive plugged in?")

    def read_place(self) -> Any:
        with open_store(self.scan) as store:
            return store.read_document(PLACE)

    # --- Changing

    def write_place(self, place: Json) -> None:
        with open_store(self.scan) as store:
            store.write_document(PLACE, place)

    def judge(self, said: VerdictRequest) -> Json:
        """Store the owner's verdict, and return the outcomes that it has changed."""
        file = self._file(said.recording, said.window)
        if said.corrected and said.verdict != "wrong":
            raise UserError("Only a wrong detection can be corrected.")
        with self._current() as (store, catalogue):
            span = catalogue.span(file, said.window)
            history = catalogue.judge.history(file.content)
            verdict = Verdict(
                file.content,
                *(said.span or span),
                self._as_in_model(catalogue, said.species),
                said.verdict,
                self._as_in_model(catalogue, said.corrected) if said.corrected else None,
                said.note,
                when=time_after(each.when for each in history if listener(each.who) == listener(login_name())),
                sought=said.sought,
                overrules=said.overrules,
                step_s=overlap_step_s(catalogue.model) if said.span in (None, span) else 0.0,
            )
            before = catalogue.outcomes.get(file.content, {})
            store.verdicts.add([verdict])
            catalogue.follow(store)
            self.follower.notice(catalogue.revision)
            after = catalogue.outcomes[file.content]
            spots = [spot for spot in before.keys() | after.keys() if before.get(spot) != after.get(spot)]
            changed = [
                {
                    "window": window,
                    "code": catalogue.names(column)[0],
                    "said": said_of(catalogue, after.get((window, column))),
                }
                for window, column in spots
            ]
        return {"changed": changed}

    def rule(self, species: Names, site: str, *, active: bool) -> None:
        with self._current() as (store, catalogue):
            if active and site and site not in catalogue.sites:
                raise UserError(f"The scan has no site '{site}'.")
            when = time_after(rule.when for rule in store.verdicts.rule_history())
            rule = NeverHere(self._as_in_model(catalogue, species), site, active, when=when)
            store.verdicts.add_rule(catalogue.anchor_rule(rule))
            self.follower.notice(store.verdicts.revision())

    def start_adapting(self, *, undo: bool) -> None:
        with self._lock:
            if self.adapting["state"] != "running":
                self.adapting = {"state": "running"}
                threading.Thread(target=self._adapt, args=(undo,), daemon=True).start()

    def reread_if_changed(self) -> None:
        """After a scan has added files, or the thresholds or the model have changed."""
        with self._reading:
            modified_ns = (self.scan / DATABASE).stat().st_mtime_ns if self.version else 0
            if self.version and modified_ns == self._modified_ns:
                return
            with open_store(self.scan) as store:
                settings = store.read_settings()
                # Verdicts touch the database too. Files change only during a scan, which ends by writing the tables.
                last_command = (settings, store.read_document(LAST_TABLES))
                if not settings.finished or last_command != self._last_command:
                    self._reread(store, hash((digest(settings), *store.files())))
            self._last_command = last_command
            self._modified_ns = modified_ns

    def keep_up(self) -> None:
        """Call it every second or so."""
        if time.monotonic() >= self._next_look:
            began = time.monotonic()
            try:
                self.reread_if_changed()
            except (UserError, OSError) as error:
                log.debug(f"the scan cannot be read for now: {error}")  # the page says so at its next request
            self._next_look = time.monotonic() + max(LOOK_EVERY_S, REST_FACTOR * (time.monotonic() - began))
        self.follower.write_if_due()

    def _reread(self, store: ScanStore, state: int) -> None:
        if state != self._state:
            catalogue = DetectionIndex(store, min_score=self._min_score)
            with self._lock:
                self._catalogue = catalogue
                self.version += 1
            self._state = state

    @contextmanager
    def _current(self) -> Iterator[tuple[ScanStore, DetectionIndex]]:
        with self._lock, open_store(self.scan) as store:
            self._catalogue.follow(store)
            self.follower.notice(self._catalogue.revision)
            yield store, self._catalogue

    def _file(self, recording: str, window: int) -> ScannedFile:
        catalogue = self._catalogue
        for number in catalogue.copies.get(recording, ()):
            if 0 <= window < catalogue.found[number].file.windows:
                return catalogue.found[number].file
        raise UserError("This clip is not in the scan. Load the page again.")

    def _as_in_model(self, catalogue: DetectionIndex, names: Names) -> Species:
        if not names[0].strip():
            raise UserError("A species needs a name.")
        return catalogue.judge.species[catalogue.column_of(Species(*names))]

    def _cards(self, offers: Sequence[tuple[ScannedFile, float, Species, str]]) -> Json:
        cards = []
        with self._current() as (store, catalogue):
            for file, start_s, species, remark in offers:
                spot = (round(start_s / catalogue.model.step_s), catalogue.column_of(species))
                for number in catalogue.copies.get(file.content, ()):
                    if catalogue.found[number].file.name == file.name:
                        card = card_of(catalogue, number, spot, catalogue.score_of(store, file)(spot))
                        cards.append(card | {"remark": remark, "sought": True})
        return {"cards": cards, "total": len(cards), "before": 0, "next": None}

    def _adapt(self, undo: bool) -> None:
        outcome: Json = {"state": "failed", "message": "Something unforeseen went wrong. The terminal says what."}
        try:
            with self.follower.turn:
                done = _undo_adapting(self.scan) if undo else _adapted(self.scan)
            self.reread_if_changed()
            outcome = done
        except (UserError, OSError) as error:
            outcome["message"] = str(error) if isinstance(error, UserError) else first_line(error)
        finally:
            self.adapting = outcome


def _cut(file: ScannedFile, start_s: float, seconds: float, channel: int | None) -> np.ndarray:
    if (samples := cut_scanned(file, [start_s], seconds, channel).get(start_s)) is None:
        raise UnreadableAudio("it ends before the clip")
    return samples


def _adapted(scan: Path) -> Json:
    from ..adapt.job import adapt_to_verdicts

    changes = adapt_to_verdicts(scan)
    gains = changes.gains
    pairs = zip(gains.species, changes.detections, strict=True)
    species = [
        {
            "names": astuple(gain.species),
            "examples": [gain.present, gain.absent],
            "detections": [before, after],
            "precision": [gain.before, gain.after],
        }
        for gain, (_, before, after) in sorted(pairs, key=lambda pair: -abs(pair[1][2] - pair[1][1]))
    ]
    return {"state": "adapted", "species": species, "precision": [gains.before, gains.after]}


def _undo_adapting(scan: Path) -> Json:
    from ..scan.adaptation import undo_adaptation

    undo_adaptation(scan)
    return {"state": "undone"}
