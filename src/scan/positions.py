"""Where a recorder stood, as people and recorders write it, and the time zone there."""

import re
from functools import lru_cache
from math import isfinite
from typing import NamedTuple

from ..errors import UserError
from ..formats.tables import parse_number

NUMBER = r"\d+(?:[.,]\d+)?"
DEGREES = re.compile(
    rf"(?P<sign>[-+NSEW]?)\s*(?P<degrees>{NUMBER})"
    rf"(?:[°º:\s]+(?P<minutes>{NUMBER})(?:['\u2032\u2019:\s]+(?P<seconds>{NUMBER}))?)?"
    r"[°º'\"\u2032\u2033\u2019\u201d\s]*(?P<side>[NSEW]?)"
)
PAIR = r"([+-]?\d{1,2}(?:\.\d+)?)(?:[\s,]+|(?=[+-]))([+-]?\d{1,3}(?:\.\d+)?)"
# Strict, because clips are often named after the seconds that they span.
IN_NAME = (
    re.compile(r"\[([+-]?\d{1,2}\.\d+)(?:[ ,]+|(?=[+-]\d+\.\d{4}))([+-]?\d{1,3}\.\d+)\]"),
    re.compile(r"_([+-]?\d{1,2}\.\d{4,}) ([+-]?\d{1,3}\.\d{4,})"),
    re.compile(r"[_ ]([+-]\d{1,2}\.\d{2,})([+-]\d{1,3}\.\d{2,})"),  # ISO 6709
    re.compile(r"_([+-]\d\d)([+-]\d{3})$"),
)


class Position(NamedTuple):
    """In degrees north and east."""

    latitude: float
    longitude: float


def checked_position(latitude: float | None, longitude: float | None) -> Position | None:
    """Of numbers that the user gave. None if neither was given."""
    if latitude is None and longitude is None:
        return None
    if latitude is None or longitude is None:
        raise UserError(f"The {'latitude' if latitude is None else 'longitude'} is missing: a place needs both.")
    if not abs(latitude) <= 90:
        swapped = abs(latitude) <= 180 and abs(longitude) <= 90
        hint = "Are latitude and longitude swapped?" if swapped else "Give degrees, such as 53.27."
        raise UserError(f"The latitude {latitude:g} is outside -90 to 90. {hint}")
    if not abs(longitude) <= 180:
        raise UserError(f"The longitude {longitude:g} is outside -180 to 180. Give degrees, with a minus for west.")
    return Position(latitude, longitude)


def parse_degrees(text: str, sides: str) -> float:
    """`-7.5`, `-7,5`, `7.5 W` or `7°30'W`. `sides` is `NS` for a latitude and `EW` for a longitude."""
    if isfinite(number := parse_number(text)):
        return number
    found = DEGREES.fullmatch(re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text.strip().upper()))
    parts = [float(part.replace(",", ".")) for part in found.group(2, 3, 4) if part] if found else []
    whole = all(part.is_integer() for part in parts[:-1]) and all(part < 60 for part in parts[1:])
    if not found or not whole or (found["sign"] and found["side"]):
        raise UserError(f"'{text}' is not in degrees, such as -7.5, 7.5 {sides[1]} or 7°30'{sides[1]}.")
    side = found["sign"] or found["side"]
    if side.isalpha() and side not in sides:
        raise UserError(f"'{text}' is not {' or '.join(sides)}. Are latitude and longitude swapped?")
    degrees = sum(part / 60**place for place, part in enumerate(parts))
    return -degrees if side in ("-", sides[1]) else degrees


def position_in_header(text: str) -> Position | None:
    """`53.1 -7.5`, `[+53.1-007.5]`, or Wildlife Acoustics' `WGS84,53.1,N,7.5,W`."""
    text = re.sub(r"([\d.]+)[\s,]*([NSEW])\b", _signed, re.sub(r"^\s*WGS[^,]*,", "", text))
    return _recorded(re.match(rf"[\s\[]*{PAIR}(?![\d.])", text))


def position_in_name(name: str) -> Position | None:
    return next(filter(None, (_recorded(pattern.search(name)) for pattern in IN_NAME)), None)


def without_position(name: str) -> str:
    """Remove the coordinates that a recorder has written into a name."""
    for pattern in IN_NAME[:-1]:  # the last has whole degrees
        name = pattern.sub("", name)
    return name


def zone_at(position: Position) -> str:
    """At sea it is a fixed offset, named `Etc/...`."""
    return _zone_at(round(position.latitude, 3), round(position.longitude, 3))


@lru_cache(maxsize=4096)
def _zone_at(latitude: float, longitude: float) -> str:
    from tzfpy import get_tz  # holds every border in memory, and many scans have no coordinates

    return get_tz(longitude, latitude)


def _signed(found: re.Match[str]) -> str:
    return f"-{found[1]}" if found[2] in "SW" else found[1]


def _recorded(found: re.Match[str] | None) -> Position | None:
    if not found:
        return None
    position = Position(float(found[1]), float(found[2]))
    has_fix = position != (0, 0)
    return position if has_fix and abs(position.latitude) <= 90 and abs(position.longitude) <= 180 else None
