"""Read when and where a recording was made from its name and header, and parse coordinates and time zones."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from math import isfinite
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from ..errors import UserError, did_you_mean
from ..formats.tables import parse_number
from ..media.audio import stem_of
from ..media.audio_file import UnreadableAudio, guano_fields, open_container, open_file, read_layout, wamd_fields

NUMBER = r"\d+(?:[.,]\d+)?"
DEGREES = re.compile(
    rf"(?P<sign>[-+NSEW]?)\s*(?P<degrees>{NUMBER})"
    rf"(?:[°º:\s]+(?P<minutes>{NUMBER})(?:['\u2032\u2019:\s]+(?P<seconds>{NUMBER}))?)?"
    r"[°º'\"\u2032\u2033\u2019\u201d\s]*(?P<side>[NSEW]?)"
)
PAIR = r"([+-]?\d{1,2}(?:\.\d+)?)(?:[\s,]+|(?=[+-]))([+-]?\d{1,3}(?:\.\d+)?)"
# Coordinates in file names. The patterns are strict, because clips are often named after the seconds that they span.
POSITIONS_IN_NAME = (
    re.compile(r"\[([+-]?\d{1,2}\.\d+)(?:[ ,]+|(?=[+-]\d+\.\d{4}))([+-]?\d{1,3}\.\d+)\]"),
    re.compile(r"_([+-]?\d{1,2}\.\d{4,}) ([+-]?\d{1,3}\.\d{4,})"),
    re.compile(r"[_ ]([+-]\d{1,2}\.\d{2,})([+-]\d{1,3}\.\d{2,})"),  # ISO 6709
    re.compile(r"_([+-]\d\d)([+-]\d{3})$"),
)

OFFSET = r"([+-])\s*(\d{1,2})(?::?([ \d]\d))?"
COMMENT = re.compile(r"Recorded at (\d\d:\d\d:\d\d(?:\.\d+)?) (\d\d)/(\d\d)/(\d{4})(?: \((UTC[^)]*)\))?")
HEADER_TIME = re.compile(r"\s*(\d{4})\D(\d\d)\D([ \d]\d)[T ]?(\d\d)\D(\d\d)\D(\d\d)(\.\d+)?\s*(.*)")
BEXT_TIME = slice(320, 338)
WAMD_TIME = 5
WAMD_POSITION = 6
PLACE_TAGS = ("sensorlocation", "com.apple.quicktime.location.iso6709", "location")

DATE = r"(?P<year>(?:19|20)\d\d)[-_.]?(?P<month>\d\d)[-_.]?(?P<day>[ \d]\d)"  # Frontier Labs once wrote a space for 0
SHORT_DATE = r"(?P<year>0[5-9]|[1-3]\d)(?P<month>\d\d)(?P<day>\d\d)"
TIME = r"(?P<hour>\d\d)[-_.:h]?(?P<minute>\d\d)[-_.:m]?(?P<second>\d\d)"
FRACTION = r"(?:[.](?P<fraction>\d{1,9})(?![\dA-Y])|(?:_(?=\d{3}$)|(?=\d{3}(?:[+-]\d{4}|Z)))(?P<milliseconds>\d{3}))?"
SHORT_TIME = r"(?!00(?!00|15|30|45))(?P<hour>\d\d)(?P<minute>\d\d)"  # 0001 is a handheld's first take
TIMES_IN_NAME = [
    re.compile(rf"(?<!\d)(?={form}(?!\d)(?P<rest>.*))")
    for form in (
        rf"{DATE}(?P<between>-birdnet-(?:RTSP_\d+-)?| at |[-_ T$]|__|_T)?{TIME}{FRACTION}",
        rf"{SHORT_DATE}(?P<between>[-_T]){TIME}{FRACTION}",
        rf"(?<=\d\.){SHORT_DATE}{TIME}",  # SoundTrap, after its serial number
        rf"{DATE}(?P<between>[-_ T]){SHORT_TIME}",
        rf"(?<![A-Za-z]){SHORT_DATE}[-_]{SHORT_TIME}",
        # Day and month could be swapped, so match only if the day is above 12 or equals the month.
        r"(?P<hour>\d\d)(?P<minute>\d\d)-(?=1[3-9]|[23]\d|(\d\d)\3)(?P<day>\d\d)(?P<month>\d\d)(?P<year>20\d\d)",
    )
]
OFFSET_IN_NAME = re.compile(
    r"(?P<marked>[ _]?\(?(?:UTC|GMT)|\()?(?P<offset>[+-](?P<hours>\d\d?)(?::?(?P<minutes>00|30|45))?)(?!\.?\d)"
)
UTC_IN_NAME = re.compile(r"Z(?![a-zA-Z])|[ _-]Z$|[ _-]?\(?(?:UTC|GMT|utc)(?![a-zA-Z])")
BIRDNET_GO_NAME = re.compile(r"_\d{1,3}p_\d{8}T\d{6}Z")  # local time, whatever the Z says
HEXADECIMAL_NAME = re.compile(r"[56][0-9A-F]{7}")  # the first AudioMoths counted seconds since 1970, in UTC
MAX_RECORDING = timedelta(hours=10)  # -0600 in a name may be an end time if the recording would be at most this long


class Position(NamedTuple):
    """A latitude and longitude, in degrees north and east."""

    latitude: float
    longitude: float


def checked_position(latitude: float | None, longitude: float | None) -> Position | None:
    """Check the coordinates that the user gave and return them as a Position, or None if neither was given."""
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
    """Parse degrees such as `-7.5`, `-7,5`, `7.5 W` or `7°30'W`. `sides` is `NS` for latitude, `EW` for longitude."""
    if isfinite(number := parse_number(text)):
        return number
    match = DEGREES.fullmatch(re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text.strip().upper()))
    parts = [float(part.replace(",", ".")) for part in match.group(2, 3, 4) if part] if match else []
    whole = all(part.is_integer() for part in parts[:-1]) and all(part < 60 for part in parts[1:])
    if not match or not whole or (match["sign"] and match["side"]):
        raise UserError(f"'{text}' is not in degrees, such as -7.5, 7.5 {sides[1]} or 7°30'{sides[1]}.")
    side = match["sign"] or match["side"]
    if side.isalpha() and side not in sides:
        raise UserError(f"'{text}' is not {' or '.join(sides)}. Are latitude and longitude swapped?")
    degrees = sum(part / 60**place for place, part in enumerate(parts))
    return -degrees if side in ("-", sides[1]) else degrees


def position_in_header(text: str) -> Position | None:
    """Parse coordinates such as `53.1 -7.5`, `[+53.1-007.5]` or Wildlife Acoustics' `WGS84,53.1,N,7.5,W`."""
    text = re.sub(r"([\d.]+)[\s,]*([NSEW])\b", _signed_degrees, re.sub(r"^\s*WGS[^,]*,", "", text))
    return _valid_position(re.match(rf"[\s\[]*{PAIR}(?![\d.])", text))


def position_in_name(name: str) -> Position | None:
    return next(filter(None, (_valid_position(pattern.search(name)) for pattern in POSITIONS_IN_NAME)), None)


def without_position(name: str) -> str:
    """Remove the coordinates that a recorder has written into a name."""
    for pattern in POSITIONS_IN_NAME[:-1]:  # the last pattern has only whole degrees
        name = pattern.sub("", name)
    return name


def zone_at(position: Position) -> str:
    """Return the name of the time zone at a position. At sea it is a fixed offset, named `Etc/...`."""
    return _zone_at(round(position.latitude, 3), round(position.longitude, 3))


@lru_cache(maxsize=4096)
def _zone_at(latitude: float, longitude: float) -> str:
    from tzfpy import get_tz  # imported late: it loads every border, and many scans have no coordinates

    return get_tz(longitude, latitude)


def _signed_degrees(match: re.Match[str]) -> str:
    return f"-{match[1]}" if match[2] in "SW" else match[1]


def _valid_position(match: re.Match[str] | None) -> Position | None:
    """Convert a matched pair of numbers to a Position, or None if it is out of range or (0, 0), meaning no fix."""
    if not match:
        return None
    position = Position(float(match[1]), float(match[2]))
    has_fix = position != (0, 0)
    return position if has_fix and abs(position.latitude) <= 90 and abs(position.longitude) <= 180 else None


@dataclass(frozen=True)
class Origin:
    """The start time and position of a recording. `clock` is a naive datetime if the time zone is unknown."""

    clock: datetime | None
    position: Position | None


def read_origin(path: Path) -> Origin:
    """Read a file's start time and position. Prefer a time that states its zone, then the header to the name."""
    chunks, tags = _read_header(path)
    guano = guano_fields(chunks.get(b"guan", b""))
    wamd = {field: _decode_text(value) for field, value in wamd_fields(chunks.get(b"wamd", b"")).items()}
    stem = stem_of(path.name)
    candidates = (
        time_in_header(guano.get("timestamp", "")),
        time_in_header(wamd.get(WAMD_TIME, "")),
        time_in_header(tags.get("com.apple.quicktime.creationdate", "")),
        _time_in_comment(" ".join([_decode_text(chunks.get(b"LIST", b"")), *tags.values()])),
        _time_in_stem(stem, TIMES_IN_NAME[:1]),
        time_in_header(tags.get("recordingstart", "")),
        time_in_header(_decode_text(chunks.get(b"bext", b"")[BEXT_TIME])),  # after the name, as editors overwrite it
        clock_in_name(path.name),
    )
    times = [time for time in candidates if time and _was_set(time)]
    # This tag is the last resort, as a converter may set it to the time of conversion.
    times = times or [time for time in [time_in_header(tags.get("creation_time", ""))] if time and _was_set(time)]
    places = (guano.get("loc position", ""), wamd.get(WAMD_POSITION, ""), *(tags.get(tag, "") for tag in PLACE_TAGS))
    return Origin(
        next((time for time in times if time.tzinfo), times[0] if times else None),
        next(filter(None, map(position_in_header, places)), position_in_name(stem)),
    )


def clock_in_name(name: str) -> datetime | None:
    """Return the start time that a file name gives, or None."""
    stem = stem_of(name)
    if HEXADECIMAL_NAME.fullmatch(stem) and not stem.isdigit():
        return datetime.fromtimestamp(int(stem, 16), UTC)
    return _time_in_stem(stem, TIMES_IN_NAME)


def corrected_clock(stored: str, name: str) -> str:
    """Return a start time that an earlier release stored, corrected with what it missed in the file's name."""
    named = clock_in_name(name)
    if named is None:
        return stored
    plain = named.replace(tzinfo=None, microsecond=0).isoformat()
    from_the_name = ("", plain, f"{plain}+00:00") if BIRDNET_GO_NAME.search(name) else ("", plain)
    return named.isoformat() if stored in from_the_name else stored


def parse_zone(text: str) -> tzinfo:
    """Parse a time zone such as `Europe/Paris`, `UTC`, `UTC-5` or `+05:30`."""
    if offset := _parse_utc_offset(text):
        return offset
    names = {name.casefold(): name for name in available_timezones()}
    if name := names.get(text.casefold().replace(" ", "_")):
        return ZoneInfo(name)
    if re.search(r"\d[.,]\d", text):
        hint = " Give parts of an hour as minutes: UTC+5:30."
    else:
        hint = did_you_mean(text, names.values()) if len(text) > 4 else ""  # abbreviations are ambiguous
    raise UserError(f"'{text}' is not a time zone such as Europe/Paris or UTC-5.{hint}")


def parse_day(text: str) -> str:
    """Parse a date, with or without a time, into ISO 8601. A day and month that could be swapped are refused."""
    from dateutil.parser import parse

    try:
        readings = {parse(text, default=datetime(year, year, year), dayfirst=year == 2) for year in (1, 2)}
        if re.match(r"\s*\d{4}", text):  # a year at the start is followed by the month
            readings = {parse(text, default=datetime(year, year, year)) for year in (1, 2)}
    except (ValueError, OverflowError):
        readings = set()
    if len(readings) != 1:
        raise UserError(f"'{text}' is not clearly one date. Write it as 2024-05-31, or as 2024-05-31 14:00.")
    time = readings.pop()
    return time.isoformat()[: 16 if ":" in text else 10]


def later(start: datetime, seconds: float) -> datetime:
    """Add `seconds` of elapsed time to `start`, correctly even across a change to or from summer time."""
    if start.tzinfo is None:
        return start + timedelta(seconds=seconds)
    return (start.astimezone(UTC) + timedelta(seconds=seconds)).astimezone(start.tzinfo)


def iso_seconds(time: datetime | None) -> str:
    return time.isoformat(timespec="seconds") if time else ""


def zone_name(time: datetime | None) -> str:
    return "" if time is None else str(time.tzinfo or "unknown")


def _parse_utc_offset(text: str) -> timezone | None:
    text = re.sub(r"^(UTC|GMT|Z)\s*", "", text.strip().replace("\N{MINUS SIGN}", "-"), flags=re.IGNORECASE)
    if text in ("", "0"):
        return UTC
    match = re.fullmatch(OFFSET, text if text[0] in "+-" else f"+{text}")  # a spreadsheet drops the plus
    if not match or int(match[2]) > 14 or int(match[3] or 0) > 59:
        return None
    return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))


def _time_in_comment(comment: str) -> datetime | None:
    if match := COMMENT.search(comment):
        time, day, month, year, zone = match.groups()
        with suppress(ValueError):
            return datetime.fromisoformat(f"{year}-{month}-{day}T{time}").replace(
                tzinfo=_parse_utc_offset(zone) if zone else None
            )
    return None


def time_in_header(text: str) -> datetime | None:
    if match := HEADER_TIME.match(text):
        *numbers, fraction, zone = match.groups()
        with suppress(ValueError):
            time = datetime.strptime("".join(numbers).replace(" ", "0"), "%Y%m%d%H%M%S")
            time = time.replace(microsecond=int(float(fraction or 0) * 1e6 + 1e-3))
            return time.replace(tzinfo=_parse_utc_offset(zone) if zone.strip() else None)
    return None


def _time_in_stem(stem: str, patterns: list[re.Pattern[str]]) -> datetime | None:
    """Return the first time in a file name that matches one of `patterns`. A second time would be the end time."""
    for match in (match for pattern in patterns for match in pattern.finditer(stem)):
        parts = match.groupdict()
        hour, minute, second = (int(parts.get(unit) or 0) for unit in ("hour", "minute", "second"))
        if (hour, minute, second) > (24, 0, 0) or max(minute, second) > 59:
            continue
        year = int(parts["year"])
        with suppress(ValueError):
            time = datetime(year if year > 99 else 2000 + year, int(parts["month"]), int(parts["day"]))
            fraction = float(f"0.{parts.get('fraction') or parts.get('milliseconds') or 0}")
            time += timedelta(hours=hour, minutes=minute, seconds=second + fraction)
            if not _was_set(time):
                return None
            if BIRDNET_GO_NAME.search(stem):
                return time
            return time.replace(tzinfo=_zone_in_name(parts["rest"], time, iso=parts.get("between") == "T"))
    return None


def _zone_in_name(rest: str, time: datetime, *, iso: bool) -> timezone | None:
    """Parse the zone in `rest`, the text after a name's time. Return None if it could be a counter or an end time."""
    match = OFFSET_IN_NAME.match(rest)
    if not match:
        return UTC if UTC_IN_NAME.match(rest) else None
    if match["marked"] and match["marked"] != "(":
        return _parse_utc_offset(match["offset"])
    if len(match["hours"]) < 2:
        return None
    if match["offset"].startswith("+") or match["marked"]:
        return _parse_utc_offset(match["offset"])
    if not match["minutes"]:
        return _parse_utc_offset(match["offset"]) if iso or re.match(r"_\d", rest[match.end() :]) else None
    as_end = timedelta(hours=int(match["hours"]) - time.hour, minutes=int(match["minutes"]) - time.minute)
    return _parse_utc_offset(match["offset"]) if iso or as_end % timedelta(days=1) > MAX_RECORDING else None


def _was_set(time: datetime) -> bool:
    """Check whether a time is plausible. A clock that was never set starts in 1970 or 1980."""
    return 1980 < time.year < 2200


def _read_header(path: Path) -> tuple[dict[bytes, bytes], dict[str, str]]:
    """Return a file's WAV chunks and its container tags. Errors are ignored, as the decoder reports them."""
    chunks: dict[bytes, bytes] = {}
    with suppress(UnreadableAudio), open_file(path) as file:
        if layout := read_layout(file):
            chunks = layout.metadata
        if b"Recorded at" not in chunks.get(b"LIST", b""):
            with open_container(file) as container:
                tags = [*(track.metadata for track in container.streams.audio[:1]), container.metadata]
                return chunks, {name.lower(): text for metadata in tags for name, text in metadata.items()}
    return chunks, {}


def _decode_text(raw: bytes) -> str:
    return raw.decode("utf-8", "replace").replace("\0", " ")
