"""What a command says of a scan once its tables are written."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from logging import INFO, WARNING

import numpy as np

from ..common.window_scores import FLOOR
from ..errors import plural, some
from .findings import Findings
from .settings import BASE
from .sites import overruled_warning
from .writers import FILES

MAX_SHOWN = 10
Line = tuple[int, str]  # a level of logging, and the text


def summarise(findings: Findings) -> list[Line]:
    """The lines are stored, and said again by a scan that changes nothing."""
    return [*((WARNING, text) for text in _warnings(findings)), *((INFO, text) for text in _totals(findings))]


def _warnings(findings: Findings) -> Iterator[str]:
    problems = defaultdict[tuple[str, str], list[str]](list)
    copies = defaultdict[str, list[str]](list)
    zoneless = 0
    overruled = []
    for found in findings:
        file = found.file
        if file.message:
            problems[file.status, file.message].append(file.name)
        if file.windows and not file.dead:
            copies[file.content].append(file.name)
        if found.began and not found.began.tzinfo:
            zoneless += 1
        if file.clock and found.place.overrules(datetime.fromisoformat(file.clock), file.name):
            overruled.append(file.name)
    for (status, message), names in sorted(problems.items(), reverse=True)[:MAX_SHOWN]:
        yield f"{status}: {some(names, 2)}: {message}".removeprefix("ok: ")
    if len(problems) > MAX_SHOWN:
        yield f"{sum(map(len, problems.values())):,} files in all had problems; {FILES} lists them"
    if repeated := [names for names in copies.values() if len(names) > 1]:
        count = plural(len(repeated), "recording is", "recordings are")
        yield f"{count} there more than once, and each copy is counted, such as {some(repeated[0], 3)}"
    if zoneless:
        yield f"the time zone of {plural(zoneless, 'file')} is unknown. Give each folder's with --sites."
    if overruled:
        yield overruled_warning(overruled)
    if unused := findings.site_of.unused:
        yield f"in the table of sites, but the folder of no file: {some(sorted(unused))}"
    scored = [file for file in findings.files if file.windows]
    lowest = findings.thresholds[findings.wanted].min(initial=1)
    if coarse := [file for file in scored if file.floor > lowest]:
        yield (
            f"{plural(len(coarse), 'file has', 'files have')} no scores under {FLOOR} stored. "
            "Scan with --embeddings to read them again."
        )
    if findings.settings.layer != BASE:
        adapted = findings.store.recordings_in(findings.settings.layer)
        if lacking := [file for file in scored if file.recording not in adapted]:
            yield (
                f"{plural(len(lacking), 'file has', 'files have')} the scores of {findings.settings.model.name}, and "
                f"not of {findings.model.name}. Scan with --embeddings to mend that."
            )


def _totals(findings: Findings) -> Iterator[str]:
    statuses = Counter[str]()
    counts = np.zeros(len(findings.species), int)
    seconds = 0.0
    for found in findings:
        statuses[found.file.status] += 1
        seconds += found.file.seconds
        np.add.at(counts, found.detections["species"], 1)
    outcomes = ", ".join(f"{statuses[status]:,} {status}" for status in ("ok", "partial", "skipped"))
    yield f"{plural(statuses.total(), 'file')}, {seconds / 3600:,.2f} hours: {outcomes}"
    own = int((findings.thresholds != findings.common_threshold)[findings.wanted].sum())
    threshold = f"a threshold of {findings.common_threshold:g}" + (f" (species with their own: {own})" if own else "")
    if not counts.any():
        yield f"Nothing was found at {threshold}. {_highest(findings)}"
        return
    detected = int(np.count_nonzero(counts))
    yield f"{plural(int(counts.sum()), 'detection')} of {detected:,} species at {threshold}. The commonest:"
    for column in np.argsort(-counts, kind="stable")[: min(MAX_SHOWN, detected)]:
        species = findings.species[column]
        yield f"  {counts[column]:>9,}  {species.common_name or species.code}"


def _highest(findings: Findings) -> str:
    windows = ((findings.windows(found.file), found.file.name) for found in findings if found.file.windows)
    peaks = ((rows[rows["score"].argmax()], name) for rows, name in windows if len(rows))
    row, name = max(peaks, key=lambda peak: peak[0]["score"], default=(None, ""))
    if row is None:
        return f"The highest score was under {FLOOR}."
    return (
        f"The highest score was {row['score']:.3f}, for {findings.species[row['species']]} at {row['start_s']:g} s of "
        f"{name}. A lower --min-score needs no second reading of the audio."
    )
