"""The `download` job: fetch recordings of listed species into a training folder. Repeating the command resumes it."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ..common.logging import log, progress
from ..common.species import Species, match
from ..common.storage import DRAFT, Format, check_folder_free, clear_drafts, read_json, write_json
from ..errors import UserError, did_you_mean, plural, some
from ..formats import birdclef
from ..formats.species_list import read_species_list
from ..formats.tables import read_table, write_table
from ..formats.training_data import MAX_SPECIES
from ..media.audio import Decoder
from ..media.audio_file import UnreadableAudio
from .services import KEY_VARIABLE, INaturalist, Offer, RecordingFilter, Service, XenoCanto
from .web import Refused, Unreachable

MANIFEST = "download.json"
TABLE = "train.csv"
AUDIO = "train_audio"
COLUMNS = (
    "primary_label", "filename", "scientific_name", "common_name", "secondary_labels", "author", "license", "source",
    "url", "quality", "seconds",
)  # fmt: skip
SUFFIXES = {"mov": ".m4a", "matroska": ".webm", "asf": ".wma"}  # where FFmpeg's name for a format is not its suffix
CHECKING_RATE_HZ = 8000
MAX_FAILURES_IN_A_ROW = 3
FEW_RECORDINGS = 5
DOWNLOAD_FORMAT = Format("download")


def download_recordings(
    species_list: Path, out: Path, wanted: RecordingFilter, *, per_species: int, source: str, taxonomy: Path | None
) -> None:
    """Download up to `per_species` recordings of each listed species into `out`, and list them in its table."""
    if wanted.min_s > wanted.max_s:
        raise UserError("--min-seconds is above --max-seconds.")
    listed = read_species_list(species_list)
    services = _services(source)
    if len(listed) > MAX_SPECIES:
        raise UserError(f"{species_list} names {len(listed):,} species, and the limit is {MAX_SPECIES:,}.")
    known = tuple(birdclef.read_taxonomy_file(taxonomy).values()) if taxonomy else ()
    if not (out / MANIFEST).is_file():
        check_folder_free(out, MANIFEST, overwrite=False)
        write_json(out / MANIFEST, DOWNLOAD_FORMAT, {})
    try:
        with FileLock(out / ".lock", timeout=0):
            folder = _Folder(out, wanted)
            warnings = _download_all(folder, listed, known, services, per_species)
    except Timeout:
        raise UserError(f"Another command is downloading into {out}.") from None
    for line in warnings:
        log.warning(line)
    if not folder.rows:
        raise UserError("No recording was downloaded.")
    log.info(
        f"{out} holds {plural(len(folder.rows), 'recording')}; {TABLE} has each one's recordist, licence and source."
    )
    log.info(f"Train with: fieldmark --config finetune --data {out}")


def _services(source: str) -> list[Service]:
    """Return the services that `source` selects. xeno-canto is included only if its API key is set."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    services = list[Service]()
    needs_key = f"xeno-canto needs your key, from your account page there, in the environment variable {KEY_VARIABLE}"
    if source == "xeno-canto" and not key:
        raise UserError(f"{needs_key}.")
    if source == "both" and not key:
        log.warning(f"{needs_key}. Without it only iNaturalist is asked.")
    if source != "inaturalist" and key:
        services.append(XenoCanto(key))
    return services + ([INaturalist()] if source != "xeno-canto" else [])


def _download_all(
    folder: "_Folder",
    listed: Sequence[Species],
    known: Sequence[Species],
    services: Sequence[Service],
    per_species: int,
) -> list[str]:
    """Download every listed species, and return a warning for each that ends up with few recordings or none."""
    warnings = []
    held = folder.species()
    names = [name for entry in known for name in vars(entry).values()]
    for typed, held_row, known_row in zip(
        progress(listed, what="Downloading", unit="species"), match(listed, held), match(listed, known), strict=True
    ):
        service = services[-1]
        try:
            given = held[held_row] if held_row is not None else known[known_row] if known_row is not None else None
            resolved = given or _look_up(typed, service, names)
            if isinstance(resolved, str):
                warnings.append(resolved)
                continue
            species = folder.with_folder_code(resolved)
            for service in services:
                folder.download_species(species, service, per_species)
        except Unreachable as error:
            raise UserError(
                f"{service.name}: {error}. What was fetched is kept, and the same command resumes."
            ) from None
        except Refused as error:
            warnings.append(f"{typed}: {service.name} was not searched, as {error}")
            continue
        finally:
            folder.save()
        count = folder.count(species)
        log.info(f"{species.common_name or species.code}: {plural(count, 'recording')}")
        if count < min(per_species, FEW_RECORDINGS):
            amount = plural(count, "recording") if count else "no recordings"
            warnings.append(f"{typed} has {amount}. Try a lower --quality, or allow more lengths or licences.")
    return warnings


def _look_up(typed: Species, service: Service, names: Sequence[str]) -> Species | str:
    """Resolve a listed name to a species, asking the service if needed. Return a message if that fails."""
    if typed.scientific_name:
        return replace(typed, code=typed.scientific_name) if " " in typed.code else typed
    text = typed.common_name or typed.code.replace("_", " ")
    candidates = service.search_species(text)
    if (index := match([typed], candidates)[0]) is not None:
        return candidates[index]
    if len(synonyms := service.species_with_synonym(text)) == 1:
        log.info(f"{service.name} lists {text} as {synonyms[0].scientific_name}")
        return synonyms[0]
    if synonyms:
        return f"'{text}' may mean {some(species.scientific_name for species in synonyms)}. List the one that you mean."
    # Neither service corrects a misspelling, so search for the name's longest words to find suggestions.
    for word in sorted(set(text.split()) - {text}, key=len)[-2:] if not names else ():
        candidates += service.search_species(word)
    suggestions = [*names, *(name for species in candidates for name in (species.scientific_name, species.common_name))]
    is_code = not names and re.fullmatch(r"[a-z]{3,8}\d{0,2}", text)
    advice = " For eBird codes, give eBird's taxonomy with --taxonomy FILE." if is_code else ""
    return f"there is no species '{typed.code}'.{did_you_mean(text, suggestions)}{advice}"


class _Folder:
    """A download folder and its table of recordings. Rows and columns that the user added to the table are kept."""

    def __init__(self, out: Path, wanted: RecordingFilter) -> None:
        self.out = out
        self.wanted = wanted
        self._failures = 0
        self.lengths: dict[str, float] = read_json(out / MANIFEST, DOWNLOAD_FORMAT).get("unwanted_lengths", {})
        table = read_table(out / TABLE, *COLUMNS[:2]) if (out / TABLE).is_file() else None
        self.header = list(COLUMNS)
        self.rows: dict[str, dict[str, str]] = {}
        if table:
            ours = set(map(table.title, COLUMNS))
            self.header += [title for title in table.header if title and title not in ours]
            for cells in zip(*map(table.optional, self.header), strict=True):
                self.rows[cells[1]] = dict(zip(self.header, cells, strict=True))
        clear_drafts(out)

    def species(self) -> list[Species]:
        names = {row["primary_label"]: (row["scientific_name"], row["common_name"]) for row in self.rows.values()}
        return [Species(code, *pair) for code, pair in names.items()]

    def with_folder_code(self, species: Species) -> Species:
        """Return the species with the code that it already has in the table, or one that is safe as a folder name."""
        if (index := match([species], held := self.species())[0]) is not None:
            return held[index]
        code = re.sub(r"[^\w-]+", "_", species.code).strip("_-")[:80]
        return replace(species, code=f"{code}_" if re.fullmatch(r"(?i)|con|prn|aux|nul|(com|lpt)\d", code) else code)

    def count(self, species: Species) -> int:
        """Count the species' recordings that are both in the table and on disk."""
        names = (name for name, row in self.rows.items() if row["primary_label"] == species.code)
        return sum((self.out / AUDIO / name).is_file() for name in names)

    def download_species(self, species: Species, service: Service, per_species: int) -> None:
        """Download from `service` until the species has `per_species` recordings or the service has no more."""
        missing = per_species - self.count(species)
        for offer in service.offers(species, self.wanted, per_species) if missing > 0 else ():
            try:
                if self._add_recording(species, offer, service):
                    missing -= 1
                self._failures = 0
            except (Refused, UnreadableAudio) as error:
                if isinstance(error, Unreachable):
                    self._failures += 1
                if self._failures >= MAX_FAILURES_IN_A_ROW:
                    raise
                log.warning(f"left out {offer.stem}: {error}")
            if not missing:
                break

    def save(self) -> None:
        if self.rows:
            write_table(
                self.out / TABLE,
                self.header,
                ([row.get(title, "") for title in self.header] for row in self.rows.values()),
            )
        write_json(self.out / MANIFEST, DOWNLOAD_FORMAT, {"unwanted_lengths": self.lengths})

    def _add_recording(self, species: Species, offer: Offer, service: Service) -> bool:
        """Fetch a recording and add its row. Return False if it is already listed, or too short or too long."""
        folder = self.out / AUDIO / species.code
        draft = self.out / f"{DRAFT}download"
        path = next(folder.glob(f"{offer.stem}.*"), None)  # left by a command killed before saving the table
        if (path and f"{species.code}/{path.name}" in self.rows) or not self._length_fits(self.lengths.get(offer.stem)):
            return False
        try:
            if path is None:
                service.files.fetch(offer.file_url, draft)
            decoder = Decoder(path or draft, CHECKING_RATE_HZ)
            for _ in decoder:
                if decoder.seconds > self.wanted.max_s:
                    break
            if not self._length_fits(decoder.seconds):
                self.lengths[offer.stem] = round(max(decoder.seconds, decoder.stated_s), 2)
                return False
            if path is None:  # the suffix comes from the decoded format, not from the URL
                folder.mkdir(parents=True, exist_ok=True)
                path = draft.replace(folder / f"{offer.stem}{SUFFIXES.get(decoder.format, f'.{decoder.format}')}")
        finally:
            draft.unlink(missing_ok=True)
        name = f"{species.code}/{path.name}"
        names = (species.scientific_name, species.common_name)
        credit = (offer.recordist, offer.licence, service.name, offer.page_url)
        cells = (species.code, name, *names, str(list(offer.also)), *credit, offer.quality, f"{decoder.seconds:.1f}")
        self.rows[name] = dict(zip(COLUMNS, cells, strict=True))
        return True

    def _length_fits(self, seconds: float | None) -> bool:
        return seconds is None or self.wanted.min_s <= seconds <= self.wanted.max_s
