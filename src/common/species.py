"""Species and their names, and the one way to tell whether two lists mean the same bird."""

import csv
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

MIN_LIKENESS = 0.75
MAX_SUGGESTIONS = 10
UNNAMED = re.compile(r"(unknown|unidentified).*|((unid|unkn|unk|unsure)(bird|species|sp|call|song|sound)?\d*)?")

TABLE = Path(__file__).with_name("bird_names.csv")

SoundType = Literal["species", "human", "dog", "engine", "noise", "other"]

# The classes of BirdNET, those that Perch has from FSD50K, and the names that people give their own.
NAMES: dict[SoundType, str] = {
    "human": """
        homo_sapiens human humans people person voice voices talking human_vocal human_non_vocal human_whistle
        human_voice human_speech human_group_actions applause breathing burping_and_eructation chatter cheering
        chewing_and_mastication child_speech_and_kid_speaking chuckle_and_chortle clapping conversation cough crowd
        crying_and_sobbing fart female_singing female_speech_and_woman_speaking finger_snapping footsteps gasp giggle
        hands laughter male_singing male_speech_and_man_speaking respiratory_sounds run screaming shout sigh singing
        sneeze speech speech_synthesizer walk_and_footsteps whispering yell""",
    "dog": "dog dogs bark dog_bark domestic_dog canis_familiaris canis_lupus_familiaris",
    "engine": """
        engine engines accelerating_and_revving_and_vroom aircraft airplane aeroplane boat boat_and_water_vehicle bus
        car cars car_passing_by chainsaw drill engine_starting fixed_wing_aircraft_and_airplane helicopter idling
        machinery motor motor_vehicle_road motorcycle plane power_tool power_tools race_car_and_auto_racing
        rail_transport subway_and_metro_and_underground tractor traffic traffic_noise_and_roadway_noise train truck
        vehicle vehicles""",
    "noise": """
        noise background background_noise silence nocall no_bird environment environmental ambient geophony ocean rain
        raindrop stream thunder thunderstorm water waves waves_and_surf wind""",
    "other": """
        other unknown anthropogenic accordion acoustic_guitar alarm bass_drum bass_guitar bathtub_filling_or_washing
        bell bells bicycle bicycle_bell boiling boom bowed_string_instrument brass_instrument buzz camera chime
        chink_and_clink church_bell clock coin_dropping computer_keyboard cowbell crack crackle crash_cymbal
        crumpling_and_crinkling crushing cupboard_open_or_close cutlery_and_silverware cymbal dishes_and_pots_and_pans
        domestic_sounds_and_home_sounds door doorbell drawer_open_or_close drip drum drum_kit electric_guitar explosion
        fill_with_liquid fire firework fireworks frying_food glass glockenspiel gong guitar gun gunshot
        gunshot_and_gunfire gurgling hammer harmonica harp hi_hat hiss keyboard_musical keys_jangling knock liquid
        mallet_percussion marimba_and_xylophone mechanical_fan mechanisms microwave_oven music musical_instrument organ
        packing_tape_and_duct_tape percussion piano plucked_string_instrument pour printer ratchet_and_pawl rattle
        rattle_instrument ringtone sawing scissors scratching_performance_technique screech shatter
        sink_filling_or_washing siren skateboard slam sliding_door snare_drum splash_and_splatter squeak strum tabla
        tambourine tap tearing telephone thump_and_thud tick tick_tock toilet_flush tools trickle_and_dribble trumpet
        typewriter typing vehicle_horn_and_car_horn_and_honking water_tap_and_faucet whoosh_and_swoosh_and_swish
        wind_chime wind_instrument_and_woodwind_instrument wood writing zipper_clothing animal
        bird_vocalization_and_bird_call_and_bird_song chicken_and_rooster chirp_and_tweet domestic_animals_and_pets
        growling gull_and_seagull livestock_and_farm_animals_and_working_animals meow purr wild_animals""",
}
# Sound events where they stand for a scientific name, but a user's folder of that name is meant as a species.
ANIMAL_GROUPS = frozenset({"bird", "cat", "cricket", "crow", "fowl", "frog", "insect"})
TYPE_OF_NAME = {name: kind for kind, names in NAMES.items() for name in names.split()}


@dataclass(frozen=True)
class Species:
    code: str
    scientific_name: str = ""
    common_name: str = ""

    def __str__(self) -> str:
        return self.common_name if self.common_name and self.common_name in self.code else self.code


def from_label(label: str) -> Species:
    """A species from a folder name or a line of a list: any one name, or BirdNET's `Scientific_Common`."""
    scientific, underscore, common = label.partition("_")
    return Species(label, scientific, common) if underscore and " " in scientific else Species(label)


def is_unnamed(label: str) -> bool:
    """Say whether a label only admits that the labeller did not know the species."""
    return bool(UNNAMED.fullmatch(plain_name(label)))


class Entry(NamedTuple):
    """A checklist's line. `bird` follows the scientific name through its changes; `split` marks a divided one."""

    bird: int
    code: str
    scientific_name: str
    english_name: str
    split: bool


class Meaning(NamedTuple):
    """What a species' names may mean. Unless that is `certain`, the other list has to confirm one of the `entries`."""

    entries: tuple[Entry, ...]
    certain: bool

    @property
    def birds(self) -> set[int]:
        return {entry.bird for entry in self.entries}


def match(wanted: Sequence[Species], available: Sequence[Species], *, synonyms: bool = True) -> list[int | None]:
    """For each wanted species, its position in `available`: by code, then scientific, then common name.

    A code is last tried as a name, because folders and lists give one word without saying which kind it is.
    With `synonyms`, what is left is looked up under its other names, old and new.
    """
    exact = _positions(species.code for species in available)
    by_code = _positions(plain_name(species.code) for species in available)
    by_scientific = _positions(plain_name(species.scientific_name) for species in available)
    by_common = _positions(plain_name(species.common_name) for species in available)

    def find(species: Species) -> int | None:
        code, scientific, common = map(plain_name, (species.code, species.scientific_name, species.common_name))
        tries = (
            (exact, species.code), (by_code, code), (by_scientific, scientific), (by_common, common),
            (by_scientific, code), (by_common, code), (by_code, scientific), (by_code, common),
        )  # fmt: skip
        return next((positions[name] for positions, name in tries if name in positions), None)

    found = [find(species) for species in wanted]
    return _with_synonyms(found, wanted, available) if synonyms and available and None in found else found


def match_typed(wanted: Sequence[Species], available: Sequence[Species]) -> list[int | None]:
    """Match names from a user's list, where a subspecies stands for its species and a line may hold several names."""
    found = match(wanted, available)
    # A subspecies may have become a species: Corvus corone cornix is Corvus cornix.
    raised = [
        Species(re.sub(r"^(\w+) [a-z]+ ([a-z]+)$", r"\1 \2", each.scientific_name or each.code)) for each in wanted
    ]
    if None in found:
        found = [other if at is None else at for at, other in zip(found, match(raised, available), strict=True)]
    parts = {species: _parts_of(species) for species, at in zip(wanted, found, strict=True) if at is None}
    names = list({part for own in parts.values() for part in own})
    places = dict(zip(names, match([Species(name) for name in names], available), strict=True)) if names else {}
    meant = {species: {places[part] for part in own} - {None} for species, own in parts.items()}
    return [
        next(iter(meant[species])) if at is None and len(meant[species]) == 1 else at
        for species, at in zip(wanted, found, strict=True)
    ]


def _parts_of(species: Species) -> set[str]:
    """Split `Turdus merula merula`, `Blackbird (Turdus merula)`, `Blackbird, Eurasian` and the like into names."""
    parts = set()
    for name in filter(None, (species.code, species.scientific_name, species.common_name)):
        if re.search(r" [x\N{MULTIPLICATION SIGN}] |\bsp\.|hybrid", name):
            return set()
        name = re.sub(r"^\s*(\d+[.)]|[-*\N{BULLET}])\s+", "", name)
        if found := re.fullmatch(r"([^,]+), ([^,]+)", name):
            parts.add(f"{found[2]} {found[1]}")
        for part in re.split(r'[,;\t()\[\]"]| - ', name):
            binomial = re.match(r"\s*([A-Z][a-z]+[ _][a-z]+)[ _](?!/)", part)
            parts |= {part.strip(), binomial[1] if binomial else ""}
    return {part for part in parts if re.search(r"[^\W\d]", part)}


def suggestion(wanted: Species, available: Sequence[Species]) -> str:
    """A sentence with the nearest of `available`, led by a space; empty when nothing is near."""
    meant = _meaning(wanted)
    near = [each for each in available if _meaning(each).birds & meant.birds]
    if not near and (stem := epithet_stem(wanted.scientific_name or wanted.code)) and not meant.entries:
        same_epithet = [each for each in available if epithet_stem(each.scientific_name) == stem]
        near = same_epithet if len(same_epithet) <= 3 else []
    if not near:  # a split often puts a word before the old English name
        longer = [entry.english_name for entry in meant.entries] or [wanted.common_name or wanted.code]
        shorter = {plain_name(name.partition(" ")[2]) for name in longer} - {""}
        near = [each for each in available if plain_name(each.common_name) in shorter]
    if not near:
        spellings = {plain_name(name): each for each in available for name in _all_names(each)}
        typed = meant.entries[-1].english_name if meant.entries else wanted.scientific_name or wanted.code
        near = [spellings[name] for name in get_close_matches(plain_name(typed), spellings, n=1, cutoff=MIN_LIKENESS)]
    names = " or ".join(f"'{each.common_name or each.code}'" for each in near[:3])
    return f" Did you mean {names}?" if near else ""


def described_misses(missing: Sequence[Species], available: Sequence[Species], limit: int = 30) -> str:
    """For a message: the first `limit` names, the first few of them with a suggestion."""
    texts = [str(species) for species in missing[:limit]]
    for at, species in enumerate(missing[: min(limit, MAX_SUGGESTIONS)]):
        if hint := suggestion(species, available):
            texts[at] += f" ({hint.strip()})"
    return ", ".join(texts) + (f" and {len(missing) - limit:,} more" if len(missing) > limit else "")


def ebird_names(species: Species) -> Species | None:
    """Its eBird code, scientific and English name, or None if it is no bird, unknown or ambiguous.

    They are the newest that go with its own code or English name, so a bird named before a split keeps its old code.
    """
    meant = _meaning(species)
    if len(meant.birds) != 1:
        return None
    entries = [entry for entry in entries_of(meant.entries[0].bird) if entry.code]
    same_code = [entry for entry in entries if entry.code == plain_name(species.code)]
    same_name = [entry for entry in same_code or entries if plain_name(entry.english_name) in _other_names(species)]
    newest = (same_name or same_code or entries)[-1:]
    return next((Species(entry.code, entry.scientific_name, entry.english_name) for entry in newest), None)


def lacking(wanted: Sequence[Species], available: Sequence[Species]) -> list[Species]:
    return [species for species, at in zip(wanted, match(wanted, available), strict=True) if at is None]


def union(lists: Iterable[Sequence[Species]]) -> tuple[Species, ...]:
    """Every species once, under the names of the first list that has it."""
    merged: list[Species] = []
    for species in lists:
        merged += lacking(species, merged)
    return tuple(merged)


def folded(name: str) -> str:
    """Without letter case, and the Unicode forms in which Macs and spreadsheets store the same text."""
    return unicodedata.normalize("NFKC", name).casefold()


def one_spelling(codes: Sequence[str], settled: Iterable[str] = ()) -> list[str]:
    """Codes that are the same once `folded`, in their `settled` spelling or else their commonest."""
    rarest_first = [code for code, _ in reversed(Counter(codes).most_common())]
    spellings = {folded(code): code for code in (*rarest_first, *settled)}
    return [spellings[folded(code)] for code in codes]


def _with_synonyms(
    found: Sequence[int | None], wanted: Sequence[Species], available: Sequence[Species]
) -> list[int | None]:
    places = defaultdict(list)
    for at, species in enumerate(available):
        for bird in _meaning(species).birds:
            places[bird].append(at)

    def find(species: Species) -> int | None:
        candidates = sorted({at for bird in _meaning(species).birds for at in places[bird]})
        agreeing = [at for at in candidates if _confirms(species, available[at]) and _confirms(available[at], species)]
        return agreeing[0] if len({available[at] for at in agreeing}) == 1 else None

    return [find(species) if at is None else at for species, at in zip(wanted, found, strict=True)]


def _confirms(other: Species, species: Species) -> bool:
    """Whether `other` settles what `species` means, where a split has left that open."""
    meant = _meaning(species)
    if meant.certain:
        return True
    birds = _meaning(other).birds
    names = {plain_name(other.common_name)} if other.common_name else _other_names(other)
    return any(
        entry.bird in birds and names & {entry.code, plain_name(entry.english_name)} - {""} for entry in meant.entries
    )


@lru_cache(maxsize=2**15)
def _meaning(species: Species) -> Meaning:
    return look_up_bird(species.code, species.scientific_name, species.common_name)


def _other_names(species: Species) -> set[str]:
    return {plain_name(species.code), plain_name(species.common_name)}


def _all_names(species: Species) -> set[str]:
    names = {species.scientific_name, species.common_name} - {""}
    codes = {entry.code for entry in _meaning(species).entries}
    return (names | codes | ({species.code} if "_" not in species.code or not names else set())) - {""}


def _positions(names: Iterable[str]) -> dict[str, int]:
    return {name: position for position, name in reversed(list(enumerate(names))) if name}


# --- The names that each bird has had in recent checklists. docs/names.md has the sources and the rules


def plain_name(name: str) -> str:
    """Without the case, accents, spaces and punctuation on which spellings of one name differ."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def epithet_stem(scientific_name: str) -> str:
    """The name without its genus, and without the ending that follows the genus's gender."""
    epithet = " ".join(scientific_name.casefold().split()[1:])
    return re.sub(r"(us|um|a|is|e)$", "", re.sub(r"er(us|a|um)?$", "r", epithet))


def look_up_bird(code: str, scientific_name: str, common_name: str) -> Meaning:
    """The scientific name decides. Codes and English names may have passed to another bird in a split."""
    by_scientific, by_other = _index()
    if entries := by_scientific.get(plain_name(scientific_name or code)):
        return Meaning(tuple(entries), certain=True)
    entries = by_other.get(plain_name(code)) or by_other.get(plain_name(common_name), [])
    if epithet_stem(scientific_name):
        # A genus that these checklists do not use: the epithet has to agree too.
        entries = [entry for entry in entries if epithet_stem(entry.scientific_name) == epithet_stem(scientific_name)]
    elif not entries:
        entries = by_other.get(plain_name(scientific_name), [])
    certain = len({entry.bird for entry in entries}) == 1 and not all(entry.split for entry in entries)
    return Meaning(tuple(entries), certain)


def entries_of(bird: int) -> list[Entry]:
    """The oldest first."""
    return _by_bird()[bird]


@cache
def _by_bird() -> dict[int, list[Entry]]:
    birds = defaultdict(list)
    with TABLE.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        next(rows)
        for bird, code, scientific_name, english_name, split in rows:
            birds[int(bird)].append(Entry(int(bird), code, scientific_name, english_name, bool(split)))
    return dict(birds)


@cache
def _index() -> tuple[dict[str, list[Entry]], dict[str, list[Entry]]]:
    """By scientific name, and by code or English name."""
    by_scientific = defaultdict(list)
    by_other = defaultdict(list)
    for entries in _by_bird().values():
        for entry in entries:
            by_scientific[plain_name(entry.scientific_name)].append(entry)
            for name in filter(None, (entry.code, entry.english_name)):
                by_other[plain_name(name)].append(entry)
    return dict(by_scientific), dict(by_other)


# --- Classes that are other sounds than species


def sound_type(species: Species) -> SoundType:
    """The scientific name decides where there is one. Only whole names count: a prairie dog is no dog."""
    names = [species.scientific_name] if species.scientific_name else [species.code, species.common_name]
    for name in names:
        first, _, second = name.partition("_")
        if kind := TYPE_OF_NAME.get(_words(first if first == second else name)):
            return kind
    words = _words(species.scientific_name)
    if species.code == species.scientific_name == species.common_name and words:
        # BirdNET 3 gives a sound event one name for all three. So it does a few insects, but theirs is a binomial.
        kinds = [TYPE_OF_NAME[word] for word in words.split("_") if word in TYPE_OF_NAME]
        if kinds or words.count("_") != 1:
            return kinds[0] if kinds else "other"
    return "other" if words in ANIMAL_GROUPS else "species"


def is_species(species: Species) -> bool:
    return sound_type(species) == "species"


def _words(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))
