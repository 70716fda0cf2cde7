"""The `report` job: the page to send to someone, with a sample of each species to judge."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..common.file_search import RESULT_MARK
from ..common.logging import log, progress
from ..common.species import Species
from ..common.storage import digest, replacing_folder, write_text
from ..errors import UserError, plural, some
from ..media.audio import UnreadableAudio
from ..media.clips import write_clip
from ..scan.judging import Spot
from ..scan.options import check_min_score
from ..scan.records import UNHASHED, ScannedFile
from ..scan.store import ScanStore, open_store
from ..scan.tables import warn_if_unfinished
from .catalogue import BELOW, DETECTED, SCORE_STEPS, UNHEARD, Catalogue
from .earlier_clips import read_earlier_clip
from .excerpts import RATE_HZ
from .filters import BANDS, Axes, Filter, band_of, in_tables
from .page_data import Json, card_of, card_of_row, facts, opinion_of, places, render_page, tally
from .spectrogram_image import spectrogram_jpeg
from .speech_guard import SpeechGuard
from .verdict_table import COLUMNS, VERDICTS_FORMAT

FOLDER = "report"
PAGE = "index.html"
CLIPS = "clips"
RELEASED_FILES = (RESULT_MARK, PAGE, re.compile(rf"{CLIPS}/(\d+|[0-9a-f]{{20}})\.(mp3|jpg)"))
BAND_ORDER = (9, 0, 5, 2, 7, 4, 8, 1, 6, 3)  # so that even a few clips span the scores
PAGE_DATA = re.compile(r'<script id="data" type="application/json">(.*?)</script>', re.DOTALL)
Window = tuple[str, int]  # a recording and a window's number


def write_report(
    scan: Path | str,
    *,
    per_species: int = 20,
    min_score: float | None = None,
    keep_speech: bool = False,
    fresh: bool = False,
) -> Path:
    """Write `scan`/report, by the options of the scan's latest tables.

    Args:
        scan: The folder that `scan` wrote.
        per_species: How many detections of each species to offer, spread over its scores.
        min_score: A threshold for the report alone.
        keep_speech: Also write the clips that hold speech.
        fresh: Drop the clips of earlier reports. They are kept otherwise, as someone may have judged them.

    Returns:
        The page.
    """
    folder = Path(scan) / FOLDER
    check_min_score(min_score)
    with open_store(Path(scan), exclusive=True) as store:
        if folder.exists() and not (folder / RESULT_MARK).exists():
            raise UserError(f"{folder} is no report of ours. Move it away.")
        catalogue = Catalogue(store, min_score=min_score)
        settings = catalogue.stored_settings
        warn_if_unfinished(store, settings)
        earlier = _read_earlier(folder / PAGE)
        by_species = _rows_by_species(catalogue)
        sampled = [row for rows in by_species.values() for row in _sample(catalogue, rows, per_species)]
        cards = [card_of_row(catalogue, row) for row in sampled]
        carried = list(_carried_over(store, catalogue, earlier))
        guard = SpeechGuard(keep_speech=keep_speech, channel=settings.channel)
        with replacing_folder(folder, RELEASED_FILES, manifest=PAGE) as draft:
            (draft / RESULT_MARK).touch()
            paths = {_window(card): folder / CLIPS / f"{card['clip']}.mp3" for card in carried}
            was_guarded = not earlier.get("keep_speech", True)
            clips = _Clips(catalogue, guard, draft / CLIPS, paths, was_guarded=was_guarded)
            cards = clips.write(cards, [] if fresh else carried)
            data = {
                "id": earlier.get("id") or digest(settings.root, str(store.folder.resolve())),
                "format_version": VERDICTS_FORMAT.version,
                "columns": COLUMNS,
                "keep_speech": keep_speech,
                "facts": facts(catalogue),
                "places": places(catalogue),
                "tally": tally(catalogue),
                "charts": _charts(catalogue, by_species),
                "cards": [card | {"said": None} for card in cards],
                "verdicts": list(_verdicts_on(cards, catalogue)),
            }
            write_text(draft / PAGE, render_page("sample", data))
    guard.report()
    n_clips = len({card["clip"] for card in cards if card["clip"] and not card.get("earlier")})
    address = (folder / PAGE).absolute().as_uri()
    log.info(f"Wrote {plural(n_clips, 'clip')} of {len(by_species):,} species. Open {address}")
    log.info(f"To send it to someone, zip the whole folder. To hear every detection: fieldmark open {scan}")
    return folder / PAGE


def _rows_by_species(catalogue: Catalogue) -> dict[int, np.ndarray]:
    species = catalogue.columns["species"]
    rows = np.argsort(species, kind="stable")
    ends = np.cumsum(np.bincount(species))
    return {column: own for column, own in enumerate(np.split(rows, ends[:-1])) if len(own)}


def _sample(catalogue: Catalogue, rows: np.ndarray, count: int) -> list[int]:
    """Of one species. Bands of scores take turns, so that rare scores are heard as often as common ones.

    As many judged clips are added, whatever their score.
    """
    columns = catalogue.columns
    judged = rows[columns["verdict"][rows] != UNHEARD]
    judged = judged[np.argsort(columns["luck"][judged], kind="stable")[:count]]
    rows = rows[(columns["standing"][rows] != BELOW) & ~catalogue.ruled_out[rows]]
    if (likely := columns["standing"][rows] == DETECTED).any():
        rows = rows[likely]
    if not len(rows):
        return judged.tolist()
    lowest = catalogue.thresholds[columns["species"][rows[0]]]
    bands = ((columns["score"][rows] / SCORE_STEPS - lowest) / max(1 - lowest, 1e-9) * BANDS).astype(int)
    bands = bands.clip(0, BANDS - 1)
    order = np.lexsort((columns["luck"][rows], bands))
    bands = bands[order]
    turns = np.arange(len(rows)) - np.searchsorted(bands, bands)
    chosen = rows[order[np.lexsort((np.argsort(BAND_ORDER)[bands], turns))[:count]]]
    return np.union1d(chosen, judged).tolist()


def _charts(catalogue: Catalogue, by_species: dict[int, np.ndarray]) -> Json:
    """The hours recorded, and each species' counts as pairs of a place and a number, without the zeros."""
    axes = Axes(catalogue)
    everywhere = axes.passing(Filter())
    listed = in_tables(catalogue)
    counts = {}
    for column, rows in by_species.items():
        rows = rows[listed[rows]]
        in_cells = np.bincount(catalogue.columns["cell"][rows], minlength=len(catalogue.cells))
        numbers = {axis: chart["counts"] for axis, chart in axes.charts(in_cells, everywhere).items()}
        numbers["score"] = np.bincount(band_of(catalogue.columns["score"][rows])).tolist()
        pairs = {axis: [pair for pair in enumerate(each) if pair[1]] for axis, each in numbers.items()}
        counts[catalogue.names(column)[0]] = pairs
    recorded = axes.charts(np.zeros(len(catalogue.cells)), everywhere)
    return {"hours": {axis: chart["hours"] for axis, chart in recorded.items()}, "counts": counts}


def _verdicts_on(cards: Sequence[Json], catalogue: Catalogue) -> Iterator[Json]:
    """Yield each listener's verdict on any species in the cards' windows, for the page to weigh with its own."""
    windows = defaultdict[str, set[int]](set)
    for card in cards:
        windows[card["recording"]].add(card["window"])
    for content, own in windows.items():
        for (window, column), outcome in catalogue.outcomes.get(content, {}).items():
            for opinion in outcome.opinions if window in own else ():
                if not opinion.instead_of or opinion.instead_of[0] != window:
                    place = {"recording": content, "window": window, "species": catalogue.names(column)}
                    word = "unsure" if opinion.is_partial else opinion.word
                    yield opinion_of(catalogue, opinion) | place | {"verdict": word, "instead_of": None}


def _read_earlier(page: Path) -> Json:
    """The `id` and the `cards` of the page that is there, also if the first release wrote it."""
    if not page.is_file():
        return {}
    try:
        data = json.loads(PAGE_DATA.findall(page.read_text("utf-8"))[0])
        if "cards" not in data:
            data["cards"] = [
                {**each, "species": (species["code"], species["scientific_name"], species["common_name"])}
                for species in data["species"]
                for each in species["sample"]
            ]
    except (ValueError, IndexError, KeyError, TypeError):
        log.warning(f"{page} is damaged, so its clips cannot be kept.")
        return {}
    return data


def _carried_over(store: ScanStore, catalogue: Catalogue, earlier: Json) -> Iterator[Json]:
    """The earlier page's cards with today's scores, as far as the scan still has their files and species."""
    numbers = {found.file.name: number for number, found in enumerate(catalogue.found) if found.file.seconds}
    by_number = defaultdict[int, dict[Spot, Json]](dict)
    for card in earlier.get("cards", ()):
        content = card.get("recording", UNHASHED)
        number = numbers.get(card["file"])
        if content in catalogue.copies and number not in catalogue.copies[content]:
            number = catalogue.copies[content][0]
        elif content not in catalogue.copies and not content.startswith(UNHASHED):
            continue
        column = catalogue.column_of(Species(*card["species"]))
        is_wanted = column >= len(catalogue.wanted) or catalogue.wanted[column]
        if number is not None and is_wanted and re.fullmatch(r"[0-9a-f]+", str(card["clip"])):
            by_number[number][round(card["start_s"] / catalogue.model.step_s), column] = card
    for number, own in by_number.items():
        score_of = catalogue.score_of(store, catalogue.found[number].file)
        for spot in own:
            card = card_of(catalogue, number, spot, score_of(spot))
            yield card | {"clip": str(own[spot]["clip"]), "earlier": bool(own[spot].get("earlier"))}


class _Clips:
    """A clip is named after its audio, so a page that is left open never plays another in its place."""

    def __init__(
        self,
        catalogue: Catalogue,
        guard: SpeechGuard,
        folder: Path,
        earlier: dict[Window, Path],
        *,
        was_guarded: bool,
    ) -> None:
        self._catalogue = catalogue
        self._guard = guard
        self._folder = folder
        self._earlier = earlier
        self._was_guarded = was_guarded
        self._names: dict[Window, str] = {}
        self._lost: set[str] = set()

    def write(self, sampled: Sequence[Json], carried: Sequence[Json]) -> list[Json]:
        """Returns the cards. Those marked `earlier` are shown only to a browser that has judged them."""
        self._folder.mkdir()
        cards = {_key(card): card for card in carried} | {_key(card): card for card in sampled}
        in_sample = set(map(_key, sampled))
        by_content = defaultdict(set)
        for card in cards.values():
            by_content[card["recording"]].add(card["window"])
        for content, windows in progress(by_content.items(), what="Cutting clips", unit="file"):
            self._write_recording(content, windows)
        finished = []
        for key, card in cards.items():
            file = self._file(card["recording"])
            card = card | {"clip": self._names.get(_window(card))}
            if not card["clip"]:
                card["withheld"] = (file.name, card["start_s"]) in self._guard.withheld
            if key not in in_sample and file.name not in self._lost:
                card["earlier"] = True
            if card["clip"] or key in in_sample:
                finished.append(card)
        if self._lost:
            kept = sum(self._file(content).name in self._lost for content, _ in self._names)
            log.warning(
                f"moved or changed since the scan, so no new clip is cut from {some(sorted(self._lost), 4)}. "
                f"Kept {plural(kept, 'earlier clip')}. Plug the drive in, or scan the files where they are now."
            )
        return finished

    def _file(self, content: str) -> ScannedFile:
        return self._catalogue.found[self._catalogue.copies[content][0]].file

    def _write_recording(self, content: str, windows: set[int]) -> None:
        file = self._file(content)
        seconds = self._catalogue.model.window_s
        starts_s = {window: self._catalogue.span(file, window)[0] for window in windows}
        try:
            cut = self._guard.excerpts(file, starts_s.values(), seconds)
        except UnreadableAudio:
            self._lost.add(file.name)
            cut = {}
        for window, start_s in starts_s.items():
            path = self._folder / f"{digest(content, start_s, seconds, self._guard.channel)}.mp3"
            earlier = self._earlier.get((content, window)) if file.name in self._lost else None
            samples = read_earlier_clip(earlier, self._guard, was_guarded=self._was_guarded) if earlier else None
            if earlier and samples is not None:
                shutil.copyfile(earlier, path)
                _copy_or_draw(earlier.with_suffix(".jpg"), path.with_suffix(".jpg"), samples)
            elif start_s in cut:
                write_clip(path, cut[start_s], RATE_HZ)
                path.with_suffix(".jpg").write_bytes(spectrogram_jpeg(cut[start_s]))
            else:
                continue
            self._names[content, window] = path.stem


def _copy_or_draw(earlier: Path, path: Path, samples: np.ndarray) -> None:
    is_there = earlier.is_file() and not earlier.is_symlink()
    path.write_bytes(earlier.read_bytes() if is_there else spectrogram_jpeg(samples))


def _window(card: Json) -> Window:
    return card["recording"], card["window"]


def _key(card: Json) -> tuple[object, ...]:
    return card["file"], card["window"], card["species"][0]
