"""The `search` job: find the windows of a scan that sound most like some examples, using its stored embeddings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from math import ceil, isfinite
from pathlib import Path
from typing import Any

import numpy as np

from ..common.logging import log, progress
from ..common.machine import one_thread_for_each_call, usable_cores
from ..common.species import Species
from ..common.storage import check_writable
from ..errors import UserError, plural
from ..formats.tables import parse_number, write_table
from ..infer import is_silent, predict_windows
from ..media.audio import Decoder
from ..media.audio_file import UnreadableAudio
from ..models.base import Predictor, unit_rows
from ..models.registry import open_model
from ..scan.detections import Findings
from ..scan.records import BLOCK_WINDOWS, QuantisedEmbeddings, ScannedFile, joined
from ..scan.store import DamagedScores, ScanStore, open_store
from ..scan.windows import SAME_S, span_of, windows_near
from ..schema import Device
from .archive import embedded_files, read_windows, sample, spread

COLUMNS = ("file", "start_s", "end_s", "similarity", "site", "time", "species_code", "common_name", "score")
MAX_TOP = 1_000_000
MAX_CLIP_S = 60
N_SAMPLED_WINDOWS = 8000  # to estimate each feature's mean and standard deviation over the scan
N_SHOWN = 10

MIN_SPREAD = 0.1  # this share of the mean deviation is added to each, so near-constant features cannot dominate
PART_WINDOWS = 50_000
MAX_THREADS = 4  # more threads would only wait for the disk
HIT = np.dtype([("file", "i4"), ("window", "i4"), ("similarity", "f4")])


@dataclass(frozen=True, slots=True)
class Match:
    """A window that a search found. `similarity` is a cosine: 1 for the same sound, about 0 for an ordinary window."""

    file: ScannedFile
    window: int
    start_s: float
    end_s: float
    similarity: float


def search_scan(
    scan: Path | str,
    like: Sequence[Path | str],
    out: Path | str,
    *,
    top: int = 100,
    model: Path | str | None = None,
    device: Device = "auto",
) -> list[Match]:
    """Find the windows of a scan that sound most like some examples, and write them to a table.

    Args:
        scan: The folder that `scan` wrote, with embeddings.
        like: Clips, or `FILE@SECONDS` for one window of an audio file or of a file of the scan.
        out: The table to write.
        top: How many windows to return.
        model: The scan's model, if it has moved since the scan.
        device: Where the model runs, for clips.

    Returns:
        The windows, best first.

    Example:
        import fieldmark

        matches = fieldmark.search_scan("season", ["song.wav"], "similar.csv", top=20)
    """
    out = Path(out).expanduser()
    if not like:
        raise UserError("Say what to look for with --like CLIP.")
    _check_out(out)
    with open_store(Path(scan).expanduser()) as store:
        files = embedded_files(store)
        examples = _QueryEmbedder(store, model, device)
        embeddings = [examples.embed(str(example)) for example in like]
        matches = _search(store, files, files, embeddings, examples.windows, top)
        rows = _table_rows(store, matches)
    write_table(out, COLUMNS, rows)
    for name, start_s, _, similarity, _, _, code, common_name, _ in rows[:N_SHOWN]:
        log.info(f"  {similarity:.3f}  {name}@{start_s:g}  {common_name or code}".rstrip())
    log.info(
        f"Wrote {out}: the {len(matches):,} most similar of {plural(sum(file.windows for file in files), 'window')}"
    )
    return matches


def similar_windows(
    store: ScanStore, like: Sequence[tuple[str, float]], *, top: int = 50, max_hours: float | None = None
) -> list[Match]:
    """Find the windows that sound most like other windows of the scan, given as (file name, start in seconds).

    If the scan is longer than `max_hours`, only the examples' files and a sample of the others are searched.
    """
    if not like:
        raise UserError("Say which windows to look for.")
    files = embedded_files(store)
    examples = _QueryEmbedder(store)
    embeddings = [examples.stored(name, start_s) for name, start_s in like]
    searched = files
    if max_hours:
        share = max_hours * 3600 / sum(file.seconds for file in files)
        sources = [file for file, _ in examples.windows]
        searched = list({file.name: file for file in [*sources, *spread(files, ceil(share * len(files)))]}.values())
    return _search(store, files, searched, embeddings, examples.windows, top)


class _QueryEmbedder:
    """An embedder of search examples, as (windows, features). `windows` collects those taken from the scan itself."""

    def __init__(self, store: ScanStore, model: Path | str | None = None, device: Device = "auto") -> None:
        self._store = store
        self._scanned_with = store.read_settings().model
        self._model = model
        self._device = device
        self.windows: list[tuple[ScannedFile, int]] = []

    def embed(self, text: str) -> np.ndarray:
        """Return the embeddings of a --like argument, which is a clip's path or FILE@SECONDS."""
        if (path := Path(text).expanduser()).is_file():
            return self._embed_audio(path, None)
        name, separator, seconds = text.rpartition("@")
        start_s = parse_number(seconds)
        if separator and isfinite(start_s) and start_s >= 0:
            if self._store.find(name.replace("\\", "/")):
                return self.stored(name.replace("\\", "/"), start_s)
            if (path := Path(name).expanduser()).is_file():
                return self._embed_audio(path, start_s)
        raise UserError(
            f"There is no file {text}. --like takes a clip, or FILE@SECONDS with a file as the scan's tables name it, "
            "such as pond/20240501_050000.wav@12."
        )

    def stored(self, name: str, start_s: float) -> np.ndarray:
        """Return the stored embedding of the window at `start_s` in a file of the scan."""
        file = self._store.find(name)
        if file is None:
            raise UserError(f"The scan has no file {name}.")
        if not 0 <= start_s < file.seconds:
            raise UserError(f"{name} lasts {file.seconds:.1f} s, so nothing starts at {start_s:g} s.")
        spans = windows_near(file, self._scanned_with, start_s, start_s)
        number = max((number for number in spans if spans[number][0] <= start_s + SAME_S), default=file.windows - 1)
        windows = read_windows(self._store, {file: {number}}, layer=None)
        if not len(windows):
            raise UserError(f"The scan has no embedding for {name} at {start_s:g} s. Is it silent there?")
        self.windows.append((file, number))
        return windows.embeddings

    @cached_property
    def _predictor(self) -> Predictor:
        name = self._scanned_with.name
        source = self._model or self._scanned_with.source
        if not source or not (self._model or Path(source).exists() or not Path(source).is_absolute()):
            raise UserError(f"Clips need the scan's model, {name}, which has moved. Name it with --model.")
        base = open_model(source, self._device).base
        if base.fingerprint != self._scanned_with.fingerprint:
            raise UserError(f"{source} is not the model that made this scan ({name}). Give that model with --model.")
        return base

    def _embed_audio(self, path: Path, start_s: float | None) -> np.ndarray:
        model = self._predictor
        first = round((start_s or 0) * model.rate_hz)
        decoder = Decoder(path, model.rate_hz, start=first)
        embeddings = []
        try:
            for batch in predict_windows(model, decoder, None if start_s is None else [first]):
                if start_s is None and batch.start_s[-1] >= MAX_CLIP_S:
                    raise UserError(f"{path} is longer than {MAX_CLIP_S} s. Say where the sound is: {path}@SECONDS")
                embeddings += list(batch.embeddings[~is_silent(batch.waveforms)])
        except UnreadableAudio as error:
            raise UserError(f"{path} cannot be used as an example: {error}.") from None
        if not embeddings:
            raise UserError(f"{path} holds no sound{'' if start_s is None else f' at {start_s:g} s'}.")
        return np.stack(embeddings)


def _search(
    store: ScanStore,
    files: Sequence[ScannedFile],
    searched: Sequence[ScannedFile],
    examples: Sequence[np.ndarray],
    left_out: Sequence[tuple[ScannedFile, int]],
    top: int,
) -> list[Match]:
    """Return the `top` matches in `searched`, except the windows `left_out`. Features are standardised over `files`."""
    if not 1 <= top <= MAX_TOP:
        raise UserError(f"--top must be between 1 and {MAX_TOP:,}.")
    ordinary = sample(files, N_SAMPLED_WINDOWS, np.random.default_rng(0))
    scorer = SimilarityScorer(read_windows(store, ordinary, layer=None).embeddings, examples)
    hits = most_similar(store.folder, searched, scorer, top + len(left_out))
    model = store.read_settings().model
    excluded = {(file.name, number) for file, number in left_out}
    matches = []
    for index, number, similarity in hits.tolist():
        file = searched[index]
        if (file.name, number) not in excluded:
            matches.append(Match(file, number, *span_of(file, model, number), round(similarity, 4)))
    return matches[:top]


def _check_out(out: Path) -> None:
    """Check that `out` is writable, and would overwrite nothing but the table of an earlier search."""
    check_writable(out)
    if out.is_file() and out.stat().st_size:
        with out.open("rb") as file:
            if b"similarity" not in file.readline(1000):
                raise UserError(f"{out} already exists, and is not from an earlier search. Choose another --out.")


def _table_rows(store: ScanStore, matches: Sequence[Match]) -> list[tuple[Any, ...]]:
    """Return a table row for each match, with the scan's highest-scoring detection in that window, if any."""
    settings = store.read_settings()
    findings = Findings(store, settings.unmerged())
    by_file = defaultdict[ScannedFile, list[int]](list)
    for index, match in enumerate(matches):
        by_file[match.file].append(index)
    rows: list[tuple[Any, ...]] = [()] * len(matches)
    for file, indices in by_file.items():
        result = findings.found(file)
        scores = np.sort(result.detections, order="score")[["start_s", "species", "score"]].tolist()
        best = {start_s: (findings.species[column], score) for start_s, column, score in scores}
        for index in indices:
            match = matches[index]
            place = (result.site, result.iso_time_at(match.start_s))
            species, score = best.get(match.start_s, (Species(""), ""))
            names = (species.code, species.common_name)
            rows[index] = (file.name, match.start_s, match.end_s, match.similarity, *place, *names, score)
    return rows


class SimilarityScorer:
    """A scorer of cosine similarity to some examples, with each feature standardised over a sample of the scan."""

    def __init__(self, archive: np.ndarray, examples: Sequence[np.ndarray]) -> None:
        mean = archive.mean(axis=0)
        spreads = archive.std(axis=0)
        spreads = spreads + (MIN_SPREAD * spreads.mean() or 1)
        # After centring, the windows that differ most from the scan's mean dominate a clip's average.
        each_example = unit_rows(np.array([(windows.mean(axis=0) - mean) / spreads for windows in examples]))
        direction = unit_rows(each_example.sum(axis=0)[None])[0] / spreads
        weights = spreads**-2
        self._factors = np.column_stack([direction, weights * mean, weights]).astype(np.float32)
        self._of_ones = self._factors.sum(axis=0)
        self._of_mean = mean @ self._factors
        self._per_spread = (1 / spreads).astype(np.float32)

    def of(self, block: QuantisedEmbeddings) -> np.ndarray:
        """Return each window's similarity, computed on the quantised codes, as decoding takes several times as long."""
        codes = block.codes.astype(np.float32)
        scaled = block.scale[:, None] * (codes @ self._factors)
        along, with_mean, weighted = (scaled + block.offset[:, None] * self._of_ones).T
        codes *= self._per_spread
        with_itself = block.scale**2 * np.vecdot(codes, codes) + block.offset * (scaled[:, 2] + weighted)
        squared_length = with_itself - 2 * with_mean + self._of_mean[1]
        return ((along - self._of_mean[0]) / np.sqrt(np.maximum(squared_length, 1e-6))).clip(-1, 1)


def most_similar(scan: Path, files: Sequence[ScannedFile], scorer: SimilarityScorer, top: int) -> np.ndarray:
    """Return the `top` most similar windows as an array of HIT, best first. Its `file` field indexes `files`."""

    def best_of(part: np.ndarray) -> np.ndarray:
        with open_store(scan) as store:  # each thread needs its own store
            return _top_k(_score_windows(store, {index: files[index] for index in part.tolist()}, scorer), top)

    parts = np.array_split(np.arange(len(files)), ceil(sum(file.windows for file in files) / PART_WINDOWS))
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS))
    try:
        with one_thread_for_each_call():
            return _top_k(progress(pool.map(best_of, parts), what="Searching", unit="part", total=len(parts)), top)
    finally:
        pool.shutdown(cancel_futures=True)


def _score_windows(
    store: ScanStore, files: Mapping[int, ScannedFile], scorer: SimilarityScorer
) -> Iterator[np.ndarray]:
    """Yield the similarity of every window as arrays of HIT. It is NaN where the microphone was dead."""
    for group in _batch_blocks(_read_blocks(store, files)):
        file_indices, firsts, blocks = zip(*group, strict=True)
        lengths = np.array([len(part) for part in blocks])
        block = joined(blocks) if len(blocks) > 1 else blocks[0]
        hits = np.empty(len(block), HIT)
        hits["file"] = np.repeat(file_indices, lengths)
        hits["window"] = np.arange(len(block)) + np.repeat(firsts + lengths - lengths.cumsum(), lengths)
        hits["similarity"] = np.where(block.scale > 0, scorer.of(block), np.nan)
        yield hits


def _read_blocks(store: ScanStore, files: Mapping[int, ScannedFile]) -> Iterator[tuple[int, int, QuantisedEmbeddings]]:
    for index, file in files.items():
        try:
            yield from ((index, first, block) for first, block in store.embedded_blocks(file))
        except DamagedScores as error:
            log.warning(str(error))


def _batch_blocks(
    blocks: Iterable[tuple[int, int, QuantisedEmbeddings]],
) -> Iterator[list[tuple[int, int, QuantisedEmbeddings]]]:
    """Group the small blocks of short files into batches, so that call overhead does not outweigh the arithmetic."""
    group = []
    windows = 0
    for entry in blocks:
        group.append(entry)
        windows += len(entry[2])
        if windows >= BLOCK_WINDOWS / 2:
            yield group
            group = []
            windows = 0
    if group:
        yield group


def _top_k(parts: Iterable[np.ndarray], top: int) -> np.ndarray:
    """Return the `top` hits, best first, while holding only about twice that many in memory."""

    def ranked(held: list[np.ndarray]) -> np.ndarray:
        hits = np.concatenate([np.zeros(0, HIT), *held])
        return hits[np.argsort(-hits["similarity"], kind="stable")[:top]]

    held = []
    count = 0
    cutoff = -np.inf
    for part in parts:
        if len(better := part[part["similarity"] > cutoff]):
            held.append(better)
            count += len(better)
        if count >= 2 * top:
            held = [ranked(held)]
            count = top
            cutoff = held[0]["similarity"][-1]
    return ranked(held)
