"""Species and their names: matching between lists, checklist synonyms, suggestions, and classes of other sounds."""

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

MIN_SIMILARITY = 0.75
MAX_SUGGESTIONS = 10
UNNAMED = re.compile(r"(unknown|unidentified).*|((unid|unkn|unk|unsure)(bird|species|sp|call|song|sound)?\d*)?")

TABLE = Path(__file__).with_name("bird_names.csv")

SoundType = Literal["species", "human", "dog", "engine", "noise", "other"]

# Classes that are not species: BirdNET's, Perch's from FSD50K, and the names that users give to their own classes.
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
# These count as sound events only when given as a scientific name. A user's folder with such a name is a species.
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
    """Parse a folder name or a list's line as a species. It may be any one name, or BirdNET's `Scientific_Common`."""
    scientific, underscore, common = label.partition("_")
    return Species(label, scientific, common) if underscore and " " in scientific else Species(label)


def is_unnamed(label: str) -> bool:
    """Return whether a label, such as "unknown", only says that the labeller could not identify the species."""
    return bool(UNNAMED.fullmatch(plain_name(label)))


class Entry(NamedTuple):
    """A row of a checklist. `bird` is an ID that survives changes of scientific name; `split` marks a split species."""

    bird: int
    code: str
    scientific_name: str
    english_name: str
    split: bool


class Meaning(NamedTuple):
    """The checklist entries that a species' names may refer to. Unless `certain`, the other list must confirm one."""

    entries: tuple[Entry, ...]
    certain: bool

    @property
    def birds(self) -> set[int]:
        """The IDs of the birds in `entries`."""
        return {entry.bird for entry in self.entries}


def match(wanted: Sequence[Species], available: Sequence[Species], *, synonyms: bool = True) -> list[int | None]:
    """Return the index in `available` of each wanted species, or None if it is missing.

    Species are matched by code, then scientific name, then common name. Codes are then compared with names, because
    folders and lists do not say which kind they give. With `synonyms`, the remaining species are looked up under their
    older and newer names.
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

    indices = [find(species) for species in wanted]
    return _with_synonyms(indices, wanted, available) if synonyms and available and None in indices else indices


def match_user_names(wanted: Sequence[Species], available: Sequence[Species]) -> list[int | None]:
    """Match like `match`, but for a user's list, where a line may be a subspecies or hold several names."""
    indices = match(wanted, available)
    # A subspecies may have become a species: Corvus corone cornix is Corvus cornix.
    promoted = [
        Species(re.sub(r"^(\w+) [a-z]+ ([a-z]+)$", r"\1 \2", species.scientific_name or species.code))
        for species in wanted
    ]
    if None in indices:
        indices = [
            fallback if index is None else index
            for index, fallback in zip(indices, match(promoted, available), strict=True)
        ]
    parts = {species: _split_names(species) for species, index in zip(wanted, indices, strict=True) if index is None}
    names = list({part for line_parts in parts.values() for part in line_parts})
    index_of = dict(zip(names, match([Species(name) for name in names], available), strict=True)) if names else {}
    candidates = {species: {index_of[part] for part in line_parts} - {None} for species, line_parts in parts.items()}
    return [
        next(iter(candidates[species])) if index is None and len(candidates[species]) == 1 else index
        for species, index in zip(wanted, indices, strict=True)
    ]


def _split_names(species: Species) -> set[str]:
    """Split `Turdus merula merula`, `Blackbird (Turdus merula)`, `Blackbird, Eurasian` and the like into names."""
    parts = set()
    for name in filter(None, (species.code, species.scientific_name, species.common_name)):
        if re.search(r" [x\N{MULTIPLICATION SIGN}] |\bsp\.|hybrid", name):
            return set()
        name = re.sub(r"^\s*(\d+[.)]|[-*\N{BULLET}])\s+", "", name)
        if inverted := re.fullmatch(r"([^,]+), ([^,]+)", name):
            parts.add(f"{inverted[2]} {inverted[1]}")
        for part in re.split(r'[,;\t()\[\]"]| - ', name):
            binomial = re.match(r"\s*([A-Z][a-z]+[ _][a-z]+)[ _](?!/)", part)
            parts |= {part.strip(), binomial[1] if binomial else ""}
    return {part for part in parts if re.search(r"[^\W\d]", part)}


def suggestion(wanted: Species, available: Sequence[Species]) -> str:
    """Return " Did you mean ...?" with the closest names in `available`, or "" if none is close."""
    meaning = _meaning(wanted)
    near = [species for species in available if _meaning(species).birds & meaning.birds]
    if not near and (stem := epithet_stem(wanted.scientific_name or wanted.code)) and not meaning.entries:
        same_epithet = [species for species in available if epithet_stem(species.scientific_name) == stem]
        near = same_epithet if len(same_epithet) <= 3 else []
    if not near:  # a split often puts a word before the old English name
        longer = [entry.english_name for entry in meaning.entries] or [wanted.common_name or wanted.code]
        shorter = {plain_name(name.partition(" ")[2]) for name in longer} - {""}
        near = [species for species in available if plain_name(species.common_name) in shorter]
    if not near:
        spellings = {plain_name(name): species for species in available for name in _all_names(species)}
        typed = meaning.entries[-1].english_name if meaning.entries else wanted.scientific_name or wanted.code
        near = [spellings[name] for name in get_close_matches(plain_name(typed), spellings, n=1, cutoff=MIN_SIMILARITY)]
    names = " or ".join(f"'{species.common_name or species.code}'" for species in near[:3])
    return f" Did you mean {names}?" if near else ""


def describe_missing(missing: Sequence[Species], available: Sequence[Species], limit: int = 30) -> str:
    """List the first `limit` missing species for a message, with a suggestion for each of the first few."""
    texts = [str(species) for species in missing[:limit]]
    for index, species in enumerate(missing[: min(limit, MAX_SUGGESTIONS)]):
        if hint := suggestion(species, available):
            texts[index] += f" ({hint.strip()})"
    return ", ".join(texts) + (f" and {len(missing) - limit:,} more" if len(missing) > limit else "")


def ebird_names(species: Species) -> Species | None:
    """Return a species' eBird code, scientific and English name, or None if it is no bird, unknown or ambiguous.

    The newest entry with the same code or English name is used, so a bird named before a split keeps its old code.
    """
    meaning = _meaning(species)
    if len(meaning.birds) != 1:
        return None
    entries = [entry for entry in entries_of(meaning.entries[0].bird) if entry.code]
    same_code = [entry for entry in entries if entry.code == plain_name(species.code)]
    same_name = [
        entry for entry in same_code or entries if plain_name(entry.english_name) in _code_and_common_name(species)
    ]
    newest = (same_name or same_code or entries)[-1:]
    return next((Species(entry.code, entry.scientific_name, entry.english_name) for entry in newest), None)


def lacking(wanted: Sequence[Species], available: Sequence[Species]) -> list[Species]:
    """Return the wanted species that have no match in `available`."""
    return [species for species, index in zip(wanted, match(wanted, available), strict=True) if index is None]


def union(lists: Iterable[Sequence[Species]]) -> tuple[Species, ...]:
    """Merge species lists without duplicates. Each species keeps its names from the first list that has it."""
    merged: list[Species] = []
    for species in lists:
        merged += lacking(species, merged)
    return tuple(merged)


def folded(name: str) -> str:
    """Normalise a name's letter case and its Unicode form, which differs between Macs and spreadsheets."""
    return unicodedata.normalize("NFKC", name).casefold()


def one_spelling(codes: Sequence[str], settled: Iterable[str] = ()) -> list[str]:
    """Give codes that are equal once `folded` one spelling: the one in `settled`, or else the commonest."""
    rarest_first = [code for code, _ in reversed(Counter(codes).most_common())]
    spellings = {folded(code): code for code in (*rarest_first, *settled)}
    return [spellings[folded(code)] for code in codes]


def _with_synonyms(
    indices: Sequence[int | None], wanted: Sequence[Species], available: Sequence[Species]
) -> list[int | None]:
    """Fill each None in `indices` with the available species that the checklists call the same bird, if unique."""
    indices_of_bird = defaultdict(list)
    for row, species in enumerate(available):
        for bird in _meaning(species).birds:
            indices_of_bird[bird].append(row)

    def find(species: Species) -> int | None:
        candidates = sorted({row for bird in _meaning(species).birds for row in indices_of_bird[bird]})
        agreeing = [
            row for row in candidates if _confirms(species, available[row]) and _confirms(available[row], species)
        ]
        return agreeing[0] if len({available[row] for row in agreeing}) == 1 else None

    return [find(species) if row is None else row for species, row in zip(wanted, indices, strict=True)]


def _confirms(other: Species, species: Species) -> bool:
    """Return whether the meaning of `species` is certain, or the names of `other` settle what a split left open."""
    meaning = _meaning(species)
    if meaning.certain:
        return True
    birds = _meaning(other).birds
    names = {plain_name(other.common_name)} if other.common_name else _code_and_common_name(other)
    return any(
        entry.bird in birds and names & {entry.code, plain_name(entry.english_name)} - {""} for entry in meaning.entries
    )


@lru_cache(maxsize=2**15)
def _meaning(species: Species) -> Meaning:
    """Look up a species in the checklists, with a cache."""
    return look_up_bird(species.code, species.scientific_name, species.common_name)


def _code_and_common_name(species: Species) -> set[str]:
    return {plain_name(species.code), plain_name(species.common_name)}


def _all_names(species: Species) -> set[str]:
    """Return the names and eBird codes that a user might type for a species."""
    names = {species.scientific_name, species.common_name} - {""}
    codes = {entry.code for entry in _meaning(species).entries}
    return (names | codes | ({species.code} if "_" not in species.code or not names else set())) - {""}


def _positions(names: Iterable[str]) -> dict[str, int]:
    """Map each non-empty name to the index of its first occurrence."""
    return {name: position for position, name in reversed(list(enumerate(names))) if name}


# --- The names that each bird has had in recent checklists. NOTICE.txt has the sources, docs/names.md the rules


def plain_name(name: str) -> str:
    """Remove the letter case, accents, spaces and punctuation in which spellings of one name differ."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def epithet_stem(scientific_name: str) -> str:
    """Return a scientific name without its genus, and without the ending that changes with the genus's gender."""
    epithet = " ".join(scientific_name.casefold().split()[1:])
    return re.sub(r"(us|um|a|is|e)$", "", re.sub(r"er(us|a|um)?$", "r", epithet))


def look_up_bird(code: str, scientific_name: str, common_name: str) -> Meaning:
    """Find a bird's checklist entries. The scientific name decides, as a split may pass other names to another bird."""
    by_scientific, by_other = _entries_by_name()
    if entries := by_scientific.get(plain_name(scientific_name or code)):
        return Meaning(tuple(entries), certain=True)
    entries = by_other.get(plain_name(code)) or by_other.get(plain_name(common_name), [])
    if epithet_stem(scientific_name):
        # The checklists do not use this genus, so the epithet must match as well as the code or English name.
        entries = [entry for entry in entries if epithet_stem(entry.scientific_name) == epithet_stem(scientific_name)]
    elif not entries:
        entries = by_other.get(plain_name(scientific_name), [])
    certain = len({entry.bird for entry in entries}) == 1 and not all(entry.split for entry in entries)
    return Meaning(tuple(entries), certain)


def entries_of(bird: int) -> list[Entry]:
    """Return a bird's checklist entries, oldest first."""
    return _load_entries_by_bird()[bird]


@cache
def _load_entries_by_bird() -> dict[int, list[Entry]]:
    birds = defaultdict(list)
    with TABLE.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        next(rows)
        for bird, code, scientific_name, english_name, split in rows:
            birds[int(bird)].append(Entry(int(bird), code, scientific_name, english_name, bool(split)))
    return dict(birds)


@cache
def _entries_by_name() -> tuple[dict[str, list[Entry]], dict[str, list[Entry]]]:
    """Index the checklist entries in two dicts: by scientific name, and by code or English name."""
    by_scientific = defaultdict(list)
    by_other = defaultdict(list)
    for entries in _load_entries_by_bird().values():
        for entry in entries:
            by_scientific[plain_name(entry.scientific_name)].append(entry)
            for name in filter(None, (entry.code, entry.english_name)):
                by_other[plain_name(name)].append(entry)
    return dict(by_scientific), dict(by_other)


# --- Sound classes that are not species


def sound_type(species: Species) -> SoundType:
    """Return which kind of sound a class is, by its scientific name if it has one, and otherwise by its other names."""
    names = [species.scientific_name] if species.scientific_name else [species.code, species.common_name]
    for name in names:  # only whole names count: a prairie dog is not a dog
        first, _, second = name.partition("_")
        if kind := TYPE_OF_NAME.get(_snake_case(first if first == second else name)):
            return kind
    words = _snake_case(species.scientific_name)
    if species.code == species.scientific_name == species.common_name and words:
        # BirdNET 3 repeats one name in all three fields for sound events, and for a few insects, which have binomials.
        kinds = [TYPE_OF_NAME[word] for word in words.split("_") if word in TYPE_OF_NAME]
        if kinds or words.count("_") != 1:
            return kinds[0] if kinds else "other"
    return "other" if words in ANIMAL_GROUPS else "species"


def is_species(species: Species) -> bool:
    return sound_type(species) == "species"


def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))
