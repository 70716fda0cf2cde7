"""Whether a model's class is a species, or which other sound it is."""

import re
from typing import Literal

from .species import Species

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
