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
class Wanted:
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

    def named_like(self, text: str) -> list[Species]: ...
    def also_called(self, text: str) -> list[Species]: ...
    def offers(self, species: Species, wanted: Wanted, enough: int) -> Iterator[Offer]: ...


def licence_of(text: object) -> str:
    """One of LICENCES, from a code such as `CC BY-NC 4.0` or from its address. Empty for any other."""
    code = re.sub(r"[\s_]+", "-", str(text).lower())
    if re.search(r"\bcc-?0\b|publicdomain/zero", code):
        return "cc0"
    found = re.search(r"(?:^|cc-|licenses/)(by(?:-nc)?(?:-sa|-nd)?)(?:$|/|-\d)", code)
    return found[1] if found else ""


def licence_names(typed: Iterable[str]) -> tuple[str, ...]:
    names = [name.strip() for each in typed for name in each.split(",")]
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

    def named_like(self, text: str) -> list[Species]:
        queries = [_tag("en", text)]
        if len(text.split()) <= 2:
            queries.append(_scientific_query(text))
        found = next(filter(None, (_entries(self._page(query, 1), "recordings") for query in queries)), [])
        return list(dict.fromkeys(map(self._species, found)))

    def also_called(self, text: str) -> list[Species]:
        return []  # its answers do not say which name they matched

    def offers(self, species: Species, wanted: Wanted, enough: int) -> Iterator[Offer]:
        """The best rated first, and among equals every recordist's first before anyone's second."""
        found = self._search(_scientific_query(species.scientific_name), species, wanted, enough)
        if not found and species.common_name:  # its taxonomy may have the bird in another genus
            found = self._search(_tag("en", species.common_name), species, wanted, enough)
        turns = Counter[str]()
        ranked = []
        for offer in sorted(found, key=lambda offer: offer.quality):
            turns[offer.recordist] += 1
            ranked.append((offer.quality, turns[offer.recordist], offer))
        yield from (offer for _, _, offer in sorted(ranked, key=lambda entry: entry[:2]))

    def _search(self, query: str, species: Species, wanted: Wanted, enough: int) -> list[Offer]:
        found: dict[str, Offer] = {}
        for page in count(1):
            answer = self._page(query, page)
            entries = _entries(answer, "recordings")
            # A tag also matches longer names.
            own = (each for each in entries if match([species], [self._species(each)]) == [0])
            found |= {offer.stem: offer for each in own if (offer := self._offer(each, wanted))}
            best = sum(offer.quality == RATINGS[0] for offer in found.values())
            if not entries or page >= _whole(answer.get("numPages")) or best >= 2 * enough:
                break
        return list(found.values())

    def _page(self, query: str, page: int) -> dict[str, Any]:
        try:
            return self._api.ask(
                f"{self._url}/recordings", {"query": query, "key": self._key, "page": page, "per_page": 500}
            )
        except Refused as error:
            if error.status in (401, 403):
                raise UserError(
                    f"xeno-canto refuses the key in {KEY_VARIABLE}. Copy it from your account page there."
                ) from None
            raise

    def _offer(self, entry: dict[str, Any], wanted: Wanted) -> Offer | None:
        quality = str(entry["q"]) if entry.get("q") in RATINGS else RATINGS[-1]
        parts = reversed(str(entry.get("length")).split(":"))
        seconds = sum(_whole(part) * 60**place for place, part in enumerate(parts))
        fits = not seconds or wanted.min_s - 1 <= seconds <= wanted.max_s + 1  # the file itself is measured later
        file_url = _address(entry.get("file"))  # threatened species have none
        if not (file_url and fits and quality <= wanted.quality and licence_of(entry.get("lic")) in wanted.licences):
            return None
        return Offer(
            stem=_stem("XC", entry.get("id")),
            file_url=file_url,
            page_url=_address(entry.get("url")),
            recordist=str(entry.get("rec") or ""),
            licence=_address(entry["lic"]) or str(entry["lic"]),
            quality=quality,
            also=tuple(str(name) for name in entry["also"] if name) if isinstance(entry.get("also"), list) else (),
        )

    def _species(self, entry: dict[str, Any]) -> Species:
        return _by_scientific_name(f"{entry.get('gen')} {entry.get('sp')}", entry.get("en"))


class INaturalist:
    name = "iNaturalist"

    def __init__(self) -> None:
        self._url = os.environ.get("FIELDMARK_INATURALIST_URL", "https://api.inaturalist.org/v1")
        self._api = Client(self.name, INATURALIST_PAUSE_S, INATURALIST_REQUESTS)
        self.files = Client(self.name, FILE_PAUSE_S, INATURALIST_MEDIA)
        self._taxa: dict[Species, int] = {}
        self._synonyms: dict[str, list[Species]] = {}

    def named_like(self, text: str) -> list[Species]:
        found = []
        synonyms = []
        for taxon in _entries(
            self._api.ask(f"{self._url}/taxa", {"q": text, "rank": "species", "per_page": 100}), "results"
        ):
            species = _by_scientific_name(taxon.get("name"), taxon.get("preferred_common_name"))
            self._taxa[species] = _whole(taxon.get("id"))
            found.append(species)
            if plain_name(str(taxon.get("matched_term"))) == plain_name(text) and taxon.get("is_active") is not False:
                synonyms.append(species)
        self._synonyms[text] = list(dict.fromkeys(synonyms))
        return found

    def also_called(self, text: str) -> list[Species]:
        """The species that have `text` among their other names. After a split there are several."""
        if text not in self._synonyms:
            self.named_like(text)
        return self._synonyms[text]

    def offers(self, species: Species, wanted: Wanted, enough: int) -> Iterator[Offer]:
        if not (taxon := self._taxon(species)):
            return
        asked = {"taxon_id": taxon, "sounds": "true", "quality_grade": "research", "per_page": 200}
        asked |= {"order_by": "id", "order": "asc", "id_above": 0}  # deep pages are refused, so ids do the paging
        asked["sound_license"] = ",".join(name if name == "cc0" else f"cc-{name}" for name in wanted.licences)
        while observations := _entries(self._api.ask(f"{self._url}/observations", asked), "results"):
            for observation in observations:
                # The filter passes an observation if any one of its sounds does. Its sounds are of one bird.
                usable = (
                    sound for sound in _entries(observation, "sounds")
                    if _address(sound.get("file_url")) and not sound.get("hidden")
                    and licence_of(sound.get("license_code")) in wanted.licences
                )  # fmt: skip
                if sound := next(usable, None):
                    yield self._offer(observation, sound)
            last = max(_whole(observation.get("id")) for observation in observations)
            if last <= _whole(asked["id_above"]):
                break
            asked["id_above"] = last

    def _taxon(self, species: Species) -> int | None:
        if species in self._taxa:
            return self._taxa[species]
        names = list(filter(None, (species.scientific_name, species.common_name)))
        for name in names:
            candidates = self.named_like(name)
            if (at := match([species], candidates)[0]) is not None:
                return self._taxa[candidates[at]]
        for name in names:
            if len(meant := self.also_called(name)) == 1:
                log.info(f"{self.name} has {name} as {meant[0].scientific_name}")
                return self._taxa[meant[0]]
            if meant:
                raise Refused(f"it gives the name '{name}' to {some(each.scientific_name for each in meant)}")
        return None

    def _offer(self, observation: dict[str, Any], sound: dict[str, Any]) -> Offer:
        user = observation["user"] if isinstance(observation.get("user"), dict) else {}
        return Offer(
            stem=_stem("iNat", sound.get("id") or sound["file_url"]),
            file_url=_address(sound["file_url"]),
            page_url=f"https://www.inaturalist.org/observations/{_whole(observation.get('id'))}",
            recordist=str(user.get("name") or user.get("login") or sound.get("attribution") or ""),
            licence=str(sound["license_code"]),
        )


def _by_scientific_name(scientific: object, common: object) -> Species:
    return Species("_".join(str(scientific).split()), str(scientific), str(common or ""))


def _tag(name: str, value: str) -> str:
    return '{}:"{}"'.format(name, value.replace('"', ""))


def _scientific_query(name: str) -> str:
    return " ".join(map(_tag, ("gen", "sp"), name.split()))


def _entries(answer: dict[str, Any], name: str) -> list[dict[str, Any]]:
    return [each for each in answer[name] if isinstance(each, dict)] if isinstance(answer.get(name), list) else []


def _whole(value: object) -> int:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,18}", str(value)) else 0


def _stem(prefix: str, identity: object) -> str:
    return f"{prefix}{_whole(identity) or digest(identity)}"


def _address(value: object) -> str:
    text = f"https:{value}" if str(value).startswith("//") else str(value)
    return text if text.startswith(("http://", "https://")) else ""
