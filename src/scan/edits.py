"""People correct result tables in place. What they have changed is set aside, and never replaced."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ..common.logging import log
from ..common.storage import Format, digest, fingerprint, read_json, replacing, replacing_folder, write_json
from ..errors import UserError

AS_WRITTEN = ".as-written.json"
AS_WRITTEN_FORMAT = Format("as-written")


@contextmanager
def replacing_unless_edited(path: Path) -> Iterator[Path]:
    """Yield a draft of a file, or of a folder if `path` has no suffix."""
    record = path.with_name(AS_WRITTEN)
    # A folder that is still there at the end was not edited, so all in it is ours.
    with replacing(path) if path.suffix else replacing_folder(path, [re.compile(".*")]) as draft:
        yield draft
        digests = _read(record)
        ours = [_contents(path)] if path.exists() else []
        new = _contents(draft)
        if ours and ours[0] not in (*digests.get(path.name, ()), new):
            places = (path.with_stem(f"{path.stem}-edited-{number}") for number in count(1))
            aside = path.rename(next(place for place in places if not place.exists()))
            ours = []
            log.warning(f"{path} was edited, so it is kept as {aside}")
        # Both count, as a kill may come before the draft takes the old one's place.
        write_json(record, AS_WRITTEN_FORMAT, digests | {path.name: [*ours, new]})


def is_as_written(path: Path) -> bool:
    return path.exists() and [_contents(path)] == _read(path.with_name(AS_WRITTEN)).get(path.name, [])[-1:]


def _read(record: Path) -> dict[str, list[str]]:
    """Without a sound record, no table can be told from an edited one, so all are kept."""
    try:
        digests = read_json(record, AS_WRITTEN_FORMAT) if record.is_file() else {}
    except UserError:
        log.warning(f"{record} is damaged, and is made anew. Tables that differ from the new ones count as edited.")
        record.unlink()
        return {}
    return {name: values for name, values in digests.items() if isinstance(values, list)}


def _contents(path: Path) -> str:
    files = [path] if path.is_file() else sorted(file for file in path.rglob("[!.]*") if file.is_file())
    return digest([file.relative_to(path).as_posix() for file in files], fingerprint(files))
