"""The state behind the served listening page: the queries that it can make and the changes that it can store."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from datetime import date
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
from ..scan.grading import Place
from ..scan.judging import EVERYWHERE
from ..scan.records import ScannedFile
from ..scan.store import ScanStore, open_store
from ..scan.tables import LAST_TABLES
from ..scan.verdicts import NeverHere, Verdict, Word, listener, login_name, time_after
from ..scan.windows import overlap_step_s
from .best_clips import target_candidates
from .clip_cutter import cut_scanned
from .detection_index import DetectionIndex, Filter, Filtered
from .page_data import Json, axis_labels, card_of, card_of_row, grid_json, outcome_json, scan_facts, tally
from .table_refresh import REST_FACTOR, TableRefresher
from .verification import Targets, best_unheard, confirmed_examples

PAGE_CARDS = 24
QUEUE_CARDS = 12
TARGET_CLIPS = 3
SIMILAR_CARDS = 48
MAX_SEARCH_HOURS = 300
AROUND_S = 3.0
CACHED_CLIPS = 100
POLL_EVERY_S = 2.0
PLACE = "page"  # the store's document that holds the page's saved position
Names = tuple[str, str, str]  # a species' code, scientific name and common name


@dataclass(frozen=True)
class VerdictRequest:
    """A verdict as the page sends it. If `span` is given, it applies to those seconds instead of the window."""

    recording: str
    window: int
    species: Names
    verdict: Word
    corrected: Names | None = None
    note: str = ""
    sought: bool = False
    overrules: tuple[str, ...] = ()
    span: tuple[float, float] | None = None


@dataclass(frozen=True)
class CellRequest:
    """A species at a site, in one `year`, or on one `day` if `each` says whether that is a day or a night."""

    species: Names
    site: str
    year: int = 0
    each: str = ""
    day: date | None = None


class Session:
    """A scan that is open in a browser. It is thread-safe. `version` increases whenever the scan is reloaded."""

    def __init__(self, scan: Path, min_score: float | None = None) -> None:
        self.scan = scan
        self.version = 0
        self.adapting: Json = {"state": ""}
        self._min_score = min_score
        self._lock = threading.Lock()  # guards the index
        self._reload_lock = threading.Lock()
        self._next_poll = 0.0
        self._modified_ns = 0
        self._last_command: object = None
        self._state: int | None = None
        self._target_clips: dict[str, Targets] = {}
        self._cut_clip = lru_cache(CACHED_CLIPS)(_cut_clip)
        self.reread_if_changed()
        self.follower = TableRefresher(scan, self._detections.revision)

    # --- Reading

    def overview(self) -> Json:
        """Return what the page needs on loading: the scan's facts, axis labels, version and the listener's name."""
        with self._synced_index() as (_, index):
            return {
                "facts": scan_facts(index),
                "places": axis_labels(index),
                "version": self.version,
                "who": login_name(),
            }

    def tally(self) -> Json:
        """Return each species' current counts of detections and verdicts."""
        with self._synced_index() as (_, index):
            return tally(index)

    def status(self) -> Json:
        """Return whether the tables are up to date, the session's version, and the state of any adaptation."""
        follower = self.follower
        tables = "writing" if follower.lock.locked() else "behind" if follower.is_behind else "current"
        return {"tables": tables, "problem": follower.problem, "version": self.version, "adapting": self.adapting}

    def detections(self, wanted: Filter, start: int) -> Json:
        """Return a page of cards that pass the filter, from the sort key `start`, with the charts."""
        with self._synced_index() as (_, index):
            filtered = Filtered(index, wanted)
            page = filtered.page(start, PAGE_CARDS)
            pairs = zip(page.rows, page.keys, strict=True)
            return {
                "cards": [card_of_row(index, row) | {"from": str(key)} for row, key in pairs],
                "total": page.total,
                "before": page.before,
                "next": None if page.next is None else str(page.next),  # too large for a JavaScript number
                "charts": filtered.charts(),
                "places": axis_labels(index),
            }

    def similar(self, recording: str, window: int, species: Names) -> Json:
        """Return cards for the windows whose embeddings are most similar to this window's."""
        from ..adapt.search import similar_windows

        file = self._find_file(recording, window)
        with open_store(self.scan) as store:
            query = [(file.name, self._detections.span(file, window)[0])]
            matches = similar_windows(store, query, top=SIMILAR_CARDS, max_hours=MAX_SEARCH_HOURS)
        offers = [
            (match.file, match.window, Species(*species), f"similarity {match.similarity:.2f}") for match in matches
        ]
        return self._cards(offers)

    def card(self, recording: str, window: int, species: Names) -> Json:
        """Return the card for one species in one window, even if it is not a detection."""
        file = self._find_file(recording, window)
        return self._cards([(file, window, Species(*species), "")])["cards"][0]

    def queue(self, species: Names | None) -> Json:
        """Return cards for the clips that are most useful to judge next, optionally of one species."""
        from ..adapt.queue import listening_queue

        with open_store(self.scan) as store:
            suggestions = listening_queue(store, QUEUE_CARDS, species=Species(*species) if species else None)
        return self._cards([(item.file, item.window, item.species, item.reason) for item in suggestions])

    def grid(self) -> Json:
        with self._synced_index() as (_, index):
            return grid_json(index)

    def targets(self, each: str) -> Json:
        """Return the days or nights of the target species that are still to hear, and how many are confirmed."""
        targets = self._targets(each)
        cells = []
        confirmed = Counter[bool]()
        with self._synced_index() as (_, index):
            for group in targets.clips:
                column, site, day = group
                if "right" in (words := targets.words(group)):
                    confirmed[bool(targets.best_scores[group] < index.thresholds[column])] += 1
                elif "" in words and column not in (*index.rules.get(site, ()), *index.rules.get(EVERYWHERE, ())):
                    cells.append({"species": index.names(column), "site": site, "day": day and str(day), "each": each})
        return {"cells": cells, "confirmed": confirmed.total(), "missed": confirmed[True]}

    def cell(self, request: CellRequest) -> Json:
        """Return the cards to hear for a cell of the grid or a target's day, and confirmed ones to compare with."""
        species = Species(*request.species)
        targets = self._targets(request.each) if request.each else None
        with self._synced_index() as (_, index):
            column = index.column_of(species)
            if targets:
                clips = targets.clips.get((column, request.site, request.day), [])
            else:
                clips = best_unheard(index, column, Place(request.site, request.year))
            offered, examples = (
                [(index.results[number].file, window, species, "") for number, window in part]
                for part in (clips, confirmed_examples(index, column))
            )
        return self._cards(offered) | {"examples": self._cards(examples)["cards"]}

    def clip(self, recording: str, window: int, *, around: bool) -> np.ndarray:
        """Return a window's audio, with context if `around`. Raise UnreadableAudio if no copy of it can be read."""
        index = self._detections
        start_s, _ = index.span(self._find_file(recording, window), window)
        margin_s = AROUND_S if around else 0
        first_s = max(start_s - margin_s, 0)
        seconds = start_s - first_s + index.model.window_s + margin_s
        for number in index.copies[recording]:
            with suppress(UnreadableAudio):
                return self._cut_clip(index.results[number].file, first_s, seconds, index.stored_settings.channel)
        raise UnreadableAudio("The recording has moved or changed since the scan. Is its drive plugged in?")

    def read_place(self) -> Any:
        """Return the page's saved position, so that the listener can resume there."""
        with open_store(self.scan) as store:
            return store.read_document(PLACE)

    # --- Changing

    def write_place(self, place: Json) -> None:
        """Save the page's position in the scan's store."""
        with open_store(self.scan) as store:
            store.write_document(PLACE, place)

    def judge(self, request: VerdictRequest) -> Json:
        """Store the local user's verdict, and return the outcomes that it changed."""
        file = self._find_file(request.recording, request.window)
        if request.corrected and request.verdict != "wrong":
            raise UserError("Only a wrong detection can be corrected.")
        with self._synced_index() as (store, index):
            span = index.span(file, request.window)
            history = index.judge.history(file.content)
            verdict = Verdict(
                file.content,
                *(request.span or span),
                self._resolve_species(index, request.species),
                request.verdict,
                self._resolve_species(index, request.corrected) if request.corrected else None,
                request.note,
                when=time_after(old.when for old in history if listener(old.who) == listener(login_name())),
                sought=request.sought,
                overrules=request.overrules,
                step_s=overlap_step_s(index.model) if request.span in (None, span) else 0.0,
            )
            before = index.outcomes.get(file.content, {})
            store.verdicts.add([verdict])
            index.sync_verdicts(store)
            self.follower.note_revision(index.revision)
            after = index.outcomes[file.content]
            spots = [spot for spot in before.keys() | after.keys() if before.get(spot) != after.get(spot)]
            changed = [
                {
                    "window": window,
                    "code": index.names(column)[0],
                    "said": outcome_json(index, after.get((window, column))),
                }
                for window, column in spots
            ]
        return {"changed": changed}

    def rule(self, species: Names, site: str, *, active: bool) -> None:
        """Store or lift a rule that a species is never at a site. An empty `site` means every site."""
        with self._synced_index() as (store, index):
            if active and site and site not in index.sites:
                raise UserError(f"The scan has no site '{site}'.")
            when = time_after(rule.when for rule in store.verdicts.rule_history())
            rule = NeverHere(self._resolve_species(index, species), site, active, when=when)
            store.verdicts.add_rule(index.anchor_rule(rule))
            self.follower.note_revision(store.verdicts.revision())

    def start_adapting(self, *, undo: bool) -> None:
        """Start adapting the model to the verdicts, or undoing that, in a thread unless one is running."""
        with self._lock:
            if self.adapting["state"] != "running":
                self.adapting = {"state": "running"}
                threading.Thread(target=self._adapt, args=(undo,), daemon=True).start()

    def reread_if_changed(self) -> None:
        """Reload the index if a scan has added files, or if the thresholds or the model have changed."""
        with self._reload_lock:
            modified_ns = (self.scan / DATABASE).stat().st_mtime_ns if self.version else 0
            if self.version and modified_ns == self._modified_ns:
                return
            with open_store(self.scan) as store:
                settings = store.read_settings()
                # Verdicts touch the database too. Files change only during a scan, which ends by writing the tables.
                last_command = (settings, store.read_document(LAST_TABLES))
                if not settings.finished or last_command != self._last_command:
                    self._rebuild_index(store, hash((digest(settings), *store.files())))
            self._last_command = last_command
            self._modified_ns = modified_ns

    def keep_up(self) -> None:
        """Reload the scan if it has changed, and rewrite its tables when due. Call this about once a second."""
        if time.monotonic() >= self._next_poll:
            began = time.monotonic()
            try:
                self.reread_if_changed()
            except (UserError, OSError) as error:
                log.debug(f"the scan cannot be read for now: {error}")  # the page says so at its next request
            self._next_poll = time.monotonic() + max(POLL_EVERY_S, REST_FACTOR * (time.monotonic() - began))
        self.follower.write_if_due()

    def _rebuild_index(self, store: ScanStore, state: int) -> None:
        if state != self._state:
            index = DetectionIndex(store, min_score=self._min_score)
            with self._lock:
                self._detections = index
                self._target_clips = {}
                self.version += 1
            self._state = state

    @contextmanager
    def _synced_index(self) -> Iterator[tuple[ScanStore, DetectionIndex]]:
        """Lock the index, apply any new verdicts to it, and yield it with an open store."""
        with self._lock, open_store(self.scan) as store:
            self._detections.sync_verdicts(store)
            self.follower.note_revision(self._detections.revision)
            yield store, self._detections

    def _targets(self, each: str) -> Targets:
        """Return the target species' best windows, which are looked up once for each version of the scan."""
        with self._reload_lock:
            if each not in self._target_clips:
                with open_store(self.scan) as store:
                    candidates = target_candidates(store, each, TARGET_CLIPS, judged=False)
                self._target_clips[each] = Targets(self._detections, candidates)
            return self._target_clips[each]

    def _find_file(self, recording: str, window: int) -> ScannedFile:
        """Return a file that holds this window of the recording, or raise UserError."""
        index = self._detections
        for number in index.copies.get(recording, ()):
            if 0 <= window < index.results[number].file.windows:
                return index.results[number].file
        raise UserError("This clip is not in the scan. Load the page again.")

    def _resolve_species(self, index: DetectionIndex, names: Names) -> Species:
        """Return the species with these names as the scan spells it, adding it if the scan lacks it."""
        if not names[0].strip():
            raise UserError("A species needs a name.")
        return index.judge.species[index.column_of(Species(*names))]

    def _cards(self, offers: Sequence[tuple[ScannedFile, int, Species, str]]) -> Json:
        """Return a page of cards, marked as sought, for (file, window, species, remark) tuples."""
        cards = []
        with self._synced_index() as (store, index):
            for file, window, species, remark in offers:
                spot = (window, index.column_of(species))
                for number in index.copies.get(file.content, ()):
                    if index.results[number].file.name == file.name:
                        card = card_of(index, number, spot, index.score_of(store, file)(spot))
                        cards.append(card | {"remark": remark, "sought": True})
        return {"cards": cards, "total": len(cards), "before": 0, "next": None}

    def _adapt(self, undo: bool) -> None:
        outcome: Json = {"state": "failed", "message": "An unexpected error occurred. See the terminal for details."}
        try:
            with self.follower.lock:
                done = _undo_adapting(self.scan) if undo else _adapt_scan(self.scan)
            self.reread_if_changed()
            outcome = done
        except (UserError, OSError) as error:
            outcome["message"] = str(error) if isinstance(error, UserError) else first_line(error)
        finally:
            self.adapting = outcome


def _cut_clip(file: ScannedFile, start_s: float, seconds: float, channel: int | None) -> np.ndarray:
    if (samples := cut_scanned(file, [start_s], seconds, channel).get(start_s)) is None:
        raise UnreadableAudio("the recording ends before this clip")
    return samples


def _adapt_scan(scan: Path) -> Json:
    """Adapt the scan's model to its verdicts, and return each species' changes for the page."""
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
