"""The services that recordings come from: xeno-canto's API v3 and iNaturalist's API v1."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

from ..common.logging import log
from ..common.species import Species, match, plain_name
from ..common.storage import digest
from ..errors import UserError, did_you_mean, some
from .web import Allowance, Client, Refused

KEY_VARIABLE = "XENO_CANTO_API_KEY"
LICENCES = ("cc0", "by", "by-sa", "by-nd", "by-nc", "by-nc-sa", "by-nc-nd")
RATINGS = tuple("ABCDE")
# Clients of xeno-canto report a limit of 1,000 queries an hour. iNaturalist asks for under 60 a minute.
XENO_CANTO_PAUSE_S = 3.7
INATURALIST_PAUSE_S = 1.1
FILE_PAUSE_S = 1.0
# From iNaturalist's "API Recommended Practices". More media than this risks a permanent block.
INATURALIST_REQUESTS = Allowance("requests to iNaturalist", per_day=10_000)
INATURALIST_MEDIA = Allowance("media from iNaturalist", per_day=24e9, per_hour=5e9)


@dataclass(frozen=True, kw_only=True)
class RecordingFilter:
    """The filters that a recording must pass: lowest quality rating, length and licence."""

    quality: str = "C"
    min_s: float = 3
    max_s: float = 300
    licences: tuple[str, ...] = LICENCES


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A recording that may be fetched. `stem` is safe as a file name, whatever the service sent."""

    stem: str
    file_url: str
    page_url: str
    recordist: str
    licence: str
    quality: str = ""
    also: tuple[str, ...] = ()


class Service(Protocol):
    name: str
    files: Client

    def search_species(self, text: str) -> list[Species]: ...
    def species_with_synonym(self, text: str) -> list[Species]: ...
    def offers(self, species: Species, wanted: RecordingFilter, enough: int) -> Iterator[Offer]: ...


def licence_of(text: object) -> str:
    """Return the entry of LICENCES for a code such as `CC BY-NC 4.0` or a licence URL, or "" for any other licence."""
    code = re.sub(r"[\s_]+", "-", str(text).lower())
    if re.search(r"\bcc-?0\b|publicdomain/zero", code):
        return "cc0"
    parsed = re.search(r"(?:^|cc-|licenses/)(by(?:-nc)?(?:-sa|-nd)?)(?:$|/|-\d)", code)
    return parsed[1] if parsed else ""


def licence_names(typed: Iterable[str]) -> tuple[str, ...]:
    """Parse the user's comma-separated licence names. Return all of LICENCES if none is given."""
    names = [name.strip() for value in typed for name in value.split(",")]
    for name in names:
        if not licence_of(name):
            raise UserError(f"There is no licence '{name}'.{did_you_mean(name, LICENCES)} There are: {some(LICENCES)}.")
    return tuple(map(licence_of, names)) or LICENCES


class XenoCanto:
    name = "xeno-canto"

    def __init__(self, key: str) -> None:
        self._key = key
        self._url = os.environ.get("FIELDMARK_XENO_CANTO_URL", "https://xeno-canto.org/api/3")
        self._api = Client(self.name, XENO_CANTO_PAUSE_S)
        self.files = Client(self.name, FILE_PAUSE_S)

    def search_species(self, text: str) -> list[Species]:
        queries = [_query_tag("en", text)]
        if len(text.split()) <= 2:
            queries.append(_scientific_query(text))
        entries = next(filter(None, (_entries(self._page(query, 1), "recordings") for query in queries)), [])
        return list(dict.fromkeys(map(self._species, entries)))

    def species_with_synonym(self, text: str) -> list[Species]:
        return []  # xeno-canto does not report which name matched

    def offers(self, species: Species, wanted: RecordingFilter, enough: int) -> Iterator[Offer]:
        """Yield usable recordings, best rated first. Within a rating, recordists take turns."""
        offers = self._search(_scientific_query(species.scientific_name), species, wanted, enough)
        if not offers and species.common_name:  # its taxonomy may have the bird in another genus
            offers = self._search(_query_tag("en", species.common_name), species, wanted, enough)
        turns = Counter[str]()
        ranked = []
        for offer in sorted(offers, key=lambda offer: offer.quality):
            turns[offer.recordist] += 1
            ranked.append((offer.quality, turns[offer.recordist], offer))
        yield from (offer for _, _, offer in sorted(ranked, key=lambda entry: entry[:2]))

    def _search(self, query: str, species: Species, wanted: RecordingFilter, enough: int) -> list[Offer]:
        """Collect usable recordings page by page, and stop early once twice `enough` have the top rating."""
        offers: dict[str, Offer] = {}
        for page in count(1):
            answer = self._page(query, page)
            entries = _entries(answer, "recordings")
            # A tag also matches longer names.
            matching = (entry for entry in entries if match([species], [self._species(entry)]) == [0])
            offers |= {offer.stem: offer for entry in matching if (offer := self._offer(entry, wanted))}
            best = sum(offer.quality == RATINGS[0] for offer in offers.values())
            if not entries or page >= _int_or_zero(answer.get("numPages")) or best >= 2 * enough:
                break
        return list(offers.values())

    def _page(self, query: str, page: int) -> dict[str, Any]:
        """Fetch one page of search results."""
        try:
            return self._api.get_json(
                f"{self._url}/recordings", {"query": query, "key": self._key, "page": page, "per_page": 500}
            )
        except Refused as error:
            if error.status in (401, 403):
                raise UserError(
                    f"xeno-canto refuses the key in {KEY_VARIABLE}. Copy it from your account page there."
                ) from None
            raise

    def _offer(self, entry: dict[str, Any], wanted: RecordingFilter) -> Offer | None:
        """Convert a search result to an `Offer`, or return None if it has no file or fails the `wanted` filters."""
        quality = str(entry["q"]) if entry.get("q") in RATINGS else RATINGS[-1]
        parts = reversed(str(entry.get("length")).split(":"))
        seconds = sum(_int_or_zero(part) * 60**place for place, part in enumerate(parts))
        fits = not seconds or wanted.min_s - 1 <= seconds <= wanted.max_s + 1  # the file itself is measured later
        file_url = _http_url(entry.get("file"))  # threatened species have none
        if not (file_url and fits and quality <= wanted.quality and licence_of(entry.get("lic")) in wanted.licences):
            return None
        return Offer(
            stem=_file_stem("XC", entry.get("id")),
            file_url=file_url,
            page_url=_http_url(entry.get("url")),
            recordist=str(entry.get("rec") or ""),
            licence=_http_url(entry["lic"]) or str(entry["lic"]),
            quality=quality,
            also=tuple(str(name) for name in entry["also"] if name) if isinstance(entry.get("also"), list) else (),
        )

    def _species(self, entry: dict[str, Any]) -> Species:
        return _species_from_names(f"{entry.get('gen')} {entry.get('sp')}", entry.get("en"))


class INaturalist:
    name = "iNaturalist"

    def __init__(self) -> None:
        self._url = os.environ.get("FIELDMARK_INATURALIST_URL", "https://api.inaturalist.org/v1")
        self._api = Client(self.name, INATURALIST_PAUSE_S, INATURALIST_REQUESTS)
        self.files = Client(self.name, FILE_PAUSE_S, INATURALIST_MEDIA)
        self._taxa: dict[Species, int] = {}
        self._synonyms: dict[str, list[Species]] = {}

    def search_species(self, text: str) -> list[Species]:
        candidates = []
        synonyms = []
        for taxon in _entries(
            self._api.get_json(f"{self._url}/taxa", {"q": text, "rank": "species", "per_page": 100}), "results"
        ):
            species = _species_from_names(taxon.get("name"), taxon.get("preferred_common_name"))
            self._taxa[species] = _int_or_zero(taxon.get("id"))
            candidates.append(species)
            if plain_name(str(taxon.get("matched_term"))) == plain_name(text) and taxon.get("is_active") is not False:
                synonyms.append(species)
        self._synonyms[text] = list(dict.fromkeys(synonyms))
        return candidates

    def species_with_synonym(self, text: str) -> list[Species]:
        """Return the species that have `text` among their other names. After a taxonomic split there are several."""
        if text not in self._synonyms:
            self.search_species(text)
        return self._synonyms[text]

    def offers(self, species: Species, wanted: RecordingFilter, enough: int) -> Iterator[Offer]:
        """Yield one sound with a wanted licence from each research-grade observation of the species."""
        if not (taxon := self._taxon_id(species)):
            return
        query = {"taxon_id": taxon, "sounds": "true", "quality_grade": "research", "per_page": 200}
        query |= {"order_by": "id", "order": "asc", "id_above": 0}  # page by id, as high page numbers are refused
        query["sound_license"] = ",".join(name if name == "cc0" else f"cc-{name}" for name in wanted.licences)
        while observations := _entries(self._api.get_json(f"{self._url}/observations", query), "results"):
            for observation in observations:
                # The API returns an observation if any sound has the licence. All are of one bird, so take one.
                usable = (
                    sound for sound in _entries(observation, "sounds")
                    if _http_url(sound.get("file_url")) and not sound.get("hidden")
                    and licence_of(sound.get("license_code")) in wanted.licences
                )  # fmt: skip
                if sound := next(usable, None):
                    yield self._offer(observation, sound)
            last = max(_int_or_zero(observation.get("id")) for observation in observations)
            if last <= _int_or_zero(query["id_above"]):
                break
            query["id_above"] = last

    def _taxon_id(self, species: Species) -> int | None:
        if species in self._taxa:
            return self._taxa[species]
        names = list(filter(None, (species.scientific_name, species.common_name)))
        for name in names:
            candidates = self.search_species(name)
            if (index := match([species], candidates)[0]) is not None:
                return self._taxa[candidates[index]]
        for name in names:
            if len(synonyms := self.species_with_synonym(name)) == 1:
                log.info(f"{self.name} lists {name} as {synonyms[0].scientific_name}")
                return self._taxa[synonyms[0]]
            if synonyms:
                raise Refused(f"it uses the name '{name}' for {some(synonym.scientific_name for synonym in synonyms)}")
        return None

    def _offer(self, observation: dict[str, Any], sound: dict[str, Any]) -> Offer:
        user = observation["user"] if isinstance(observation.get("user"), dict) else {}
        return Offer(
            stem=_file_stem("iNat", sound.get("id") or sound["file_url"]),
            file_url=_http_url(sound["file_url"]),
            page_url=f"https://www.inaturalist.org/observations/{_int_or_zero(observation.get('id'))}",
            recordist=str(user.get("name") or user.get("login") or sound.get("attribution") or ""),
            licence=str(sound["license_code"]),
        )


def _species_from_names(scientific: object, common: object) -> Species:
    return Species("_".join(str(scientific).split()), str(scientific), str(common or ""))


def _query_tag(name: str, value: str) -> str:
    return '{}:"{}"'.format(name, value.replace('"', ""))


def _scientific_query(name: str) -> str:
    return " ".join(map(_query_tag, ("gen", "sp"), name.split()))


def _entries(answer: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """Return the JSON objects in the list `answer[name]`, ignoring anything malformed."""
    return [entry for entry in answer[name] if isinstance(entry, dict)] if isinstance(answer.get(name), list) else []


def _int_or_zero(value: object) -> int:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,18}", str(value)) else 0


def _file_stem(prefix: str, identity: object) -> str:
    return f"{prefix}{_int_or_zero(identity) or digest(identity)}"


def _http_url(value: object) -> str:
    text = f"https:{value}" if str(value).startswith("//") else str(value)
    return text if text.startswith(("http://", "https://")) else ""
