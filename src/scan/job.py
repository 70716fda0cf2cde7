"""The `scan` job: an archive of recordings to detections. The same command resumes where it stopped."""

import re
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..common.file_search import name_files, printable
from ..common.logging import hours_bar, log
from ..common.machine import keep_freed_memory, one_thread_for_each_call, usable_cores
from ..common.storage import digest
from ..errors import UserError, some
from ..media.audio import AUDIO_SUFFIXES
from ..models.predictor import Predictor
from ..models.registry import open_model
from ..models.tuned_settings import find_tuning
from ..schema import Device
from .scoring import score_files
from .store import DATABASE, ScanModel, ScanSettings, ScanStore, open_store
from .tables import TableOptions, warn_of_dropped, write_tables
from .writers import DETECTIONS, FILES, FORMATS

SHORTEST_STEP_S = 0.1
TABLES = (DETECTIONS, FILES, *(file for file, _ in FORMATS.values()))


def scan_audio(
    sources: Sequence[Path | str],
    model: Path | str,
    out: Path | str,
    options: TableOptions | None = None,
    *,
    overlap_s: float = 0.0,
    shard: str | None = None,
    threads: int | None = None,
    device: Device = "auto",
) -> None:
    """Score the files and folders `sources` into the folder `out`, and write its tables."""
    out = Path(out)
    options = options or TableOptions()
    part = _parse_shard(shard) if shard else None
    check_scan_folder(out)
    root, files = name_files(sources, AUDIO_SUFFIXES, "recordings")
    predictor = open_model(model, device, threads=1)
    settings = ScanSettings(
        model=_describe(predictor, overlap_s), root=printable(root.as_posix()), shard=part, archive=digest(*files)
    )
    settings = options.applied_to(settings)
    if part:
        # By name alone, so that a file stays in its shard when others are added.
        files = {name: path for name, path in files.items() if zlib.crc32(name.encode()) % part[1] == part[0] - 1}
    with open_store(out, create=True) as store:
        if not store.is_new:
            earlier = store.read_settings()
            check_same_scoring(earlier.model, settings.model, out)
            if earlier.shard != part:
                holds = "shard {}/{}".format(*earlier.shard) if earlier.shard else "a scan without --shard"
                raise UserError(f"{out} holds {holds}. Give each shard its own --out.")
            warn_of_dropped(earlier.selection, settings.selection)
            settings = replace(settings, sites=settings.sites or earlier.sites)
        store.write_settings(settings)
        left = store.plan(files)
        if unlisted := store.count_unlisted():
            log.warning(
                f"{unlisted:,} files of an earlier scan are not among these, and are left out of the tables. "
                "Their scores are kept: name their folders too, and they return without being read."
            )
        log.info(f"{len(files):,} files: {len(files) - len(left):,} scanned before, {len(left):,} to scan")
        _score(left, predictor, settings.model.step_s, threads or usable_cores(), store)
        write_tables(store, replace(settings, finished=True), options.format_names)


def check_scan_folder(out: Path) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file, and a scan needs a folder. Choose another --out.")
    if not (out / DATABASE).exists() and (present := [name for name in TABLES if (out / name).exists()]):
        raise UserError(f"{out} is no scan, yet holds {some(present)}, which a scan may replace. Choose another --out.")


def check_same_scoring(held: ScanModel, new: ScanModel, folder: Path) -> None:
    if held.fingerprint != new.fingerprint or held.species != new.species:
        raise UserError(
            f"{folder} holds a scan with another model ({held.name}, {held.fingerprint[:8]}; this is {new.name}, "
            f"{new.fingerprint[:8]}). Results of two models are never mixed: give each its own folder."
        )
    if (held.window_s, held.step_s) != (new.window_s, new.step_s):
        raise UserError(
            f"{folder} holds a scan with other windows (--overlap {held.window_s - held.step_s:g}). "
            "Give that overlap, or give each its own folder."
        )


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--shard takes I/N with I from 1 to N, such as 1/4, not '{text}'.")
    return int(found[1]), int(found[2])


def _describe(predictor: Predictor, overlap_s: float) -> ScanModel:
    if not 0 <= overlap_s <= predictor.window_s - SHORTEST_STEP_S + 1e-9:
        raise UserError(f"--overlap is in seconds, from 0 to {predictor.window_s - SHORTEST_STEP_S:g} for this model.")
    tuning = find_tuning([predictor.path], [predictor.fingerprint])
    postprocess = (tuning or predictor).postprocess
    return ScanModel(
        name=predictor.name,
        fingerprint=predictor.fingerprint,
        terms=predictor.licence,
        species=predictor.species,
        rate_hz=predictor.rate_hz,
        window_s=predictor.window_s,
        step_s=round(predictor.window_s - overlap_s, 3),
        smoothing=postprocess.smoothing,
        threshold=postprocess.threshold,
        thresholds=tuning.thresholds if tuning else {},
    )


def _score(files: Mapping[str, Path], predictor: Predictor, step_s: float, threads: int, store: ScanStore) -> None:
    keep_freed_memory()
    began = time.perf_counter()
    seconds = 0.0
    with hours_bar("Scanning") as bar, one_thread_for_each_call():

        def tell(done_s: float, all_s: float) -> None:
            bar.total = all_s / 3600 + 1e-6  # a bar past its total forgets it
            bar.update(done_s / 3600 - bar.n)
            store.save_if_due()

        for file in score_files(files, predictor, step_s, threads, tell):
            store.add(file)
            seconds += file.seconds
    if seconds:
        took_s = time.perf_counter() - began
        log.info(f"Scored {seconds / 3600:,.2f} hours in {took_s:,.1f} s, {seconds / took_s:,.0f} times real time")
