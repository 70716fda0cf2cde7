"""The `report` command: a self-contained page to send to someone, with a sample of each species to judge."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..common.file_search import is_result
from ..common.logging import log, progress
from ..common.species import Species
from ..common.storage import digest, replacing_folder, write_text
from ..errors import UserError, plural
from ..media.clips import write_clip
from ..scan.file_identity import is_hashed
from ..scan.judging import Spot
from ..scan.options import check_min_score
from ..scan.store import ScanStore, open_store
from ..scan.tables import warn_if_unfinished
from ..scan.windows import window_numbers
from .clip_cutter import RATE_HZ, ClipCutter, spectrogram_jpeg
from .detection_index import (
    BANDS,
    BELOW,
    DETECTED,
    SCORE_STEPS,
    UNHEARD,
    Axes,
    DetectionIndex,
    Filter,
    band_of,
    in_tables,
)
from .page_data import Json, axis_labels, card_of, card_of_row, grid_json, opinion_json, render_page, scan_facts, tally
from .verdict_import import COLUMNS, VERDICTS_FORMAT

FOLDER = "report"
PAGE = "index.html"
CLIPS = "clips"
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
    """Write a page of sampled clips to `scan`/report, using the options of the scan's latest tables.

    Args:
        scan: The folder that `scan` wrote.
        per_species: How many detections of each species to offer, spread over its scores.
        min_score: A threshold that applies to the report only.
        keep_speech: Also write the clips that hold speech.
        fresh: Drop the clips of earlier reports. They are kept otherwise, as someone may have judged them.

    Returns:
        The path of the page.
    """
    folder = Path(scan) / FOLDER
    check_min_score(min_score)
    if per_species < 0:
        raise UserError("--per-species must be 0 or more.")
    with open_store(Path(scan), exclusive=True) as store:
        if folder.exists() and not is_result(folder):
            raise UserError(f"{folder} exists, but is not a fieldmark report. Move or rename it.")
        index = DetectionIndex(store, min_score=min_score)
        settings = index.stored_settings
        warn_if_unfinished(store, settings)
        earlier = _read_earlier_page(folder / PAGE)
        by_species = _rows_by_species(index)
        sampled = [row for rows in by_species.values() for row in _sample_rows(index, rows, per_species)]
        cards = [card_of_row(index, row) for row in sampled]
        carried = list(_earlier_cards(store, index, earlier))
        cutter = ClipCutter(settings, keep_speech=keep_speech)
        with replacing_folder(folder, manifest=PAGE) as draft:
            paths = {_window_key(card): folder / CLIPS / f"{card['clip']}.mp3" for card in carried}
            speech_checked = not earlier.get("keep_speech", True)
            kept = [] if fresh else carried
            names = _write_clips([*kept, *cards], index, cutter, draft / CLIPS, paths, speech_checked=speech_checked)
            cards = _with_clips(cards, kept, names, index, cutter)
            data = {
                "id": earlier.get("id") or digest(settings.root, str(store.folder.resolve())),
                "format_version": VERDICTS_FORMAT.version,
                "columns": COLUMNS,
                "keep_speech": keep_speech,
                "facts": scan_facts(index),
                "places": axis_labels(index),
                "tally": tally(index),
                "grid": grid_json(index),
                "charts": _charts(index, by_species),
                "cards": [card | {"said": None} for card in cards],
                "verdicts": list(_verdicts_on(cards, index)),
            }
            write_text(draft / PAGE, render_page("sample", data))
    cutter.warn_of_lost()
    cutter.log_withheld()
    n_clips = len({card["clip"] for card in cards if card["clip"] and not card.get("earlier")})
    address = (folder / PAGE).absolute().as_uri()
    log.info(f"Wrote {plural(n_clips, 'clip')} of {len(by_species):,} species. Open {address}")
    log.info(f"To send it to someone, zip the whole folder. To hear every detection: fieldmark open {scan}")
    return folder / PAGE


def _rows_by_species(index: DetectionIndex) -> dict[int, np.ndarray]:
    species = index.columns["species"]
    rows = np.argsort(species, kind="stable")
    ends = np.cumsum(np.bincount(species))
    return {column: group for column, group in enumerate(np.split(rows, ends[:-1])) if len(group)}


def _sample_rows(index: DetectionIndex, rows: np.ndarray, count: int) -> list[int]:
    """Sample `count` of one species' rows, taking score bands in turn so that rare scores are equally represented.

    Up to `count` rows that are already judged are added, whatever their score.
    """
    columns = index.columns
    judged = rows[columns["verdict"][rows] != UNHEARD]
    judged = judged[np.argsort(columns["luck"][judged], kind="stable")[:count]]
    rows = rows[(columns["standing"][rows] != BELOW) & ~index.ruled_out[rows]]
    if (likely := columns["standing"][rows] == DETECTED).any():
        rows = rows[likely]
    if not len(rows):
        return judged.tolist()
    lowest = index.thresholds[columns["species"][rows[0]]]
    bands = ((columns["score"][rows] / SCORE_STEPS - lowest) / max(1 - lowest, 1e-9) * BANDS).astype(int)
    bands = bands.clip(0, BANDS - 1)
    order = np.lexsort((columns["luck"][rows], bands))
    bands = bands[order]
    turns = np.arange(len(rows)) - np.searchsorted(bands, bands)
    chosen = rows[order[np.lexsort((np.argsort(BAND_ORDER)[bands], turns))[:count]]]
    return np.union1d(chosen, judged).tolist()


def _charts(index: DetectionIndex, by_species: dict[int, np.ndarray]) -> Json:
    """Return the hours recorded along each axis, and each species' non-zero counts as (position, count) pairs."""
    axes = Axes(index)
    everywhere = axes.cell_masks(Filter())
    listed = in_tables(index)
    counts = {}
    for column, rows in by_species.items():
        rows = rows[listed[rows]]
        in_cells = np.bincount(index.columns["cell"][rows], minlength=len(index.cells))
        numbers = {axis: chart["counts"] for axis, chart in axes.charts(in_cells, everywhere).items()}
        numbers["score"] = np.bincount(band_of(index.columns["score"][rows])).tolist()
        pairs = {axis: [pair for pair in enumerate(values) if pair[1]] for axis, values in numbers.items()}
        counts[index.names(column)[0]] = pairs
    recorded = axes.charts(np.zeros(len(index.cells)), everywhere)
    return {"hours": {axis: chart["hours"] for axis, chart in recorded.items()}, "counts": counts}


def _verdicts_on(cards: Sequence[Json], index: DetectionIndex) -> Iterator[Json]:
    """Yield the stored verdicts on any species in the cards' windows, which the page combines with its own."""
    windows = defaultdict[str, set[int]](set)
    for card in cards:
        windows[card["recording"]].add(card["window"])
    for content, card_windows in windows.items():
        for (window, column), outcome in index.outcomes.get(content, {}).items():
            for opinion in outcome.opinions if window in card_windows else ():
                if not opinion.instead_of or opinion.instead_of[0] != window:
                    place = {"recording": content, "window": window, "species": index.names(column)}
                    word = "unsure" if opinion.is_partial else opinion.word
                    yield opinion_json(index, opinion) | place | {"verdict": word, "instead_of": None}


def _read_earlier_page(page: Path) -> Json:
    """Return the data of an existing report page, with its `id` and `cards`. The first release's format works too."""
    if not page.is_file():
        return {}
    try:
        data = json.loads(PAGE_DATA.findall(page.read_text("utf-8"))[0])
        if "cards" not in data:
            data["cards"] = [
                {**card, "species": (species["code"], species["scientific_name"], species["common_name"])}
                for species in data["species"]
                for card in species["sample"]
            ]
    except (ValueError, IndexError, KeyError, TypeError):
        log.warning(f"{page} is damaged, so its clips cannot be kept.")
        return {}
    return data


def _earlier_cards(store: ScanStore, index: DetectionIndex, earlier: Json) -> Iterator[Json]:
    """Yield the earlier page's cards with current scores, skipping files and species that the scan no longer has."""
    numbers = {result.file.name: number for number, result in enumerate(index.results) if result.file.seconds}
    by_number = defaultdict[int, dict[Spot, Json]](dict)
    for card in earlier.get("cards", ()):
        content = card.get("recording", "")
        number = numbers.get(card["file"])
        if content in index.copies and number not in index.copies[content]:
            number = index.copies[content][0]
        elif content not in index.copies and is_hashed(content):
            continue
        column = index.column_of(Species(*card["species"]))
        is_wanted = column >= len(index.wanted) or index.wanted[column]
        if number is not None and is_wanted and re.fullmatch(r"[0-9a-f]+", str(card["clip"])):
            window = window_numbers(index.results[number].file, index.model, card["start_s"], card.get("end_s", 0))
            by_number[number][int(window), column] = card
    for number, cards in by_number.items():
        score_of = index.score_of(store, index.results[number].file)
        for spot in cards:
            card = card_of(index, number, spot, score_of(spot))
            yield card | {"clip": str(cards[spot]["clip"]), "earlier": bool(cards[spot].get("earlier"))}


def _write_clips(
    cards: Sequence[Json],
    index: DetectionIndex,
    cutter: ClipCutter,
    folder: Path,
    earlier: Mapping[Window, Path],
    *,
    speech_checked: bool,
) -> dict[Window, str]:
    """Write each card's clip and spectrogram, and return their names. `earlier` clips replace unreadable recordings.

    A clip is named by a digest of its source, so a page that is left open never plays a different clip by mistake.
    """
    folder.mkdir()
    by_content = defaultdict(set)
    for card in cards:
        by_content[card["recording"]].add(card["window"])
    names = {}
    for content, windows in progress(by_content.items(), what="Cutting clips", unit="file"):
        file = index.file_of(content)
        starts_s = {window: index.span(file, window)[0] for window in windows}
        cut = cutter.cut(file, starts_s.values())
        for window, start_s in starts_s.items():
            path = folder / f"{digest(content, start_s, cutter.seconds, cutter.channel)}.mp3"
            old = earlier.get((content, window)) if file.name in cutter.lost else None
            samples = cutter.reuse(old, speech_checked=speech_checked) if old else cut.get(start_s)
            if samples is None:
                continue
            if old:  # encoding it again would lose quality
                shutil.copyfile(old, path)
            else:
                write_clip(path, samples, RATE_HZ)
            picture = old.with_suffix(".jpg") if old else None
            has_picture = picture and picture.is_file() and not picture.is_symlink()
            path.with_suffix(".jpg").write_bytes(
                picture.read_bytes() if picture and has_picture else spectrogram_jpeg(samples)
            )
            names[content, window] = path.stem
    return names


def _with_clips(
    sampled: Sequence[Json],
    carried: Sequence[Json],
    names: Mapping[Window, str],
    index: DetectionIndex,
    cutter: ClipCutter,
) -> list[Json]:
    """Merge the cards and add their clip names. Cards marked `earlier` show only in a browser that judged them."""
    in_sample = set(map(_card_key, sampled))
    cards = []
    for key, card in {_card_key(card): card for card in (*carried, *sampled)}.items():
        file = index.file_of(card["recording"])
        card = card | {"clip": names.get(_window_key(card))}
        if not card["clip"]:
            card["withheld"] = (file.name, card["start_s"]) in cutter.withheld
        if key not in in_sample and file.name not in cutter.lost:
            card["earlier"] = True
        if card["clip"] or key in in_sample:
            cards.append(card)
    return cards


def _window_key(card: Json) -> Window:
    return card["recording"], card["window"]


def _card_key(card: Json) -> tuple[object, ...]:
    return card["file"], card["window"], card["species"][0]
