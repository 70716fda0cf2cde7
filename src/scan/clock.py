"""When a recording began, from its GUANO chunk, AudioMoth's comment or its name."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

from ..errors import UserError, did_you_mean

OFFSET = r"([+-])\s*(\d{1,2})(?::?([ \d]\d))?"
COMMENT = re.compile(r"Recorded at (\d\d:\d\d:\d\d(?:\.\d+)?) (\d\d)/(\d\d)/(\d{4})(?: \((UTC[^)]*)\))?")
NAME = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?:-birdnet-|[-_ T$])?(\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)(?!\d)"
    r"(Z(?![a-zA-Z])|[+-](?:0\d|1[0-4])(?:00|30|45)$)?"
)
HEXADECIMAL_NAME = re.compile(r"[56][0-9A-F]{7}")  # the first AudioMoths counted seconds since 1970, in UTC
MAX_CHUNKS = 64
MAX_GUANO_BYTES = 1 << 16


def read_clock(path: Path, comment: str) -> datetime | None:
    """A time that states its zone wins. The result is naive where the zone is unknown."""
    times = [time for time in (_from_guano(path), _from_comment(comment), _from_name(path.stem)) if time]
    times = [time for time in times if 1980 < time.year < 2200]  # a clock that was never set starts earlier
    return next((time for time in times if time.tzinfo), times[0] if times else None)


def parse_zone(text: str) -> tzinfo:
    """`Europe/Paris`, `UTC`, `UTC-5` or `+05:30`."""
    if offset := _offset(text):
        return offset
    names = {name.casefold(): name for name in available_timezones()}
    if name := names.get(text.casefold().replace(" ", "_")):
        return ZoneInfo(name)
    hint = did_you_mean(text, names.values()) if len(text) > 4 else ""  # abbreviations are ambiguous
    raise UserError(f"'{text}' is not a time zone such as Europe/Paris or UTC-5.{hint}")


def later(start: datetime, seconds: float) -> datetime:
    """In elapsed time, so that a recording may run through a change to summer time."""
    if start.tzinfo is None:
        return start + timedelta(seconds=seconds)
    return (start.astimezone(UTC) + timedelta(seconds=seconds)).astimezone(start.tzinfo)


def zone_name(time: datetime | None) -> str:
    return "" if time is None else str(time.tzinfo or "unknown")


def _offset(text: str) -> timezone | None:
    text = re.sub(r"^(UTC|GMT|Z)\s*", "", text.strip().replace("\N{MINUS SIGN}", "-"), flags=re.IGNORECASE)
    if text in ("", "0"):
        return UTC
    found = re.fullmatch(OFFSET, text if text[0] in "+-" else f"+{text}")  # a spreadsheet drops the plus
    if not found or int(found[2]) > 14 or int(found[3] or 0) > 59:
        return None
    return timezone(int(f"{found[1]}1") * timedelta(hours=int(found[2]), minutes=int(found[3] or 0)))


def _from_comment(comment: str) -> datetime | None:
    if found := COMMENT.search(comment):
        time, day, month, year, zone = found.groups()
        with suppress(ValueError):
            return datetime.fromisoformat(f"{year}-{month}-{day}T{time}").replace(
                tzinfo=_offset(zone) if zone else None
            )
    return None


def _from_name(stem: str) -> datetime | None:
    for found in NAME.finditer(stem):
        with suppress(ValueError):
            time = datetime.strptime("".join(found.groups()[:6]), "%Y%m%d%H%M%S")
            # After a minus, four digits are as likely a counter or an end time as an offset.
            return time.replace(tzinfo=_offset(found[7]) if found[7] and found[7][0] != "-" else None)
    if HEXADECIMAL_NAME.fullmatch(stem) and not stem.isdigit():
        return datetime.fromtimestamp(int(stem, 16), UTC)
    return None


def _from_guano(path: Path) -> datetime | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        if file.read(12)[8:] != b"WAVE":
            return None
        for _ in range(MAX_CHUNKS):
            head = file.read(8)
            size = int.from_bytes(head[4:], "little")
            if head[:4] == b"guan":
                found = re.search(rb"^\s*Timestamp\s*:([^\r\n\0]+)", file.read(min(size, MAX_GUANO_BYTES)), re.M)
                # Some Song Meters write the offset's hour with one digit.
                text = re.sub(r"([+-])(\d:\d\d)$", r"\g<1>0\2", found[1].decode().strip()) if found else ""
                return datetime.fromisoformat(text)
            if len(head) < 8:
                break
            file.seek(size + size % 2, 1)
    return None
