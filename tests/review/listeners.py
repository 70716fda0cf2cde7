"""Colleagues who judge at random, change their minds, and send their files more than once."""

from datetime import UTC, datetime, timedelta

from helpers import write
from tiny_scans import BIRDS

POND = "pond/20240501_053000.wav"
HEADER = "file,start_s,end_s,species_code,verdict,corrected_code,note,who,when"
CODES = [bird.code for bird in BIRDS]


def write_files(rng):
    """Return the files, and the note that each listener is left with on each clip."""
    files = []
    notes = {}
    time = datetime(2024, 6, 20, tzinfo=UTC)
    for who in ("Ann", "Bo", "Cy"):
        latest = {}
        for part in range(3):
            for _ in range(5):
                time += timedelta(days=1, seconds=rng.randrange(60))
                second, code = clip = rng.randrange(4), rng.choice(CODES[:1] + CODES)
                word = rng.choice(["right", "wrong", "wrong", "unsure", "cleared"])
                true = rng.choice(["", *sorted(set(CODES) - {code})]) if word == "wrong" else ""
                note = rng.choice(["", f"note {time:%j}"])
                latest[clip] = (f"{POND},{second},{second + 1},{code},{word},{true},{note},{who},", time)
            files.append(write(f"{who}{part}.csv", table(latest.values(), "%Y-%m-%dT%H:%M:%SZ")))
            if part < 2:  # through a spreadsheet, after the later ones were written
                files.append(write(f"{who}{part}, saved again.csv", table(latest.values(), "%d/%m/%Y %H:%M")))
        for clip, (row, _) in latest.items():
            if ",cleared," not in row and (note := row.split(",")[6]):
                notes[who, *clip] = note
    return files, notes


def table(rows, time_format):
    return "\n".join([HEADER, *(row + time.strftime(time_format) for row, time in rows)])
