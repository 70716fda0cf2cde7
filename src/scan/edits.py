"""People correct result tables in place. What they have changed is set aside, and never replaced."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ..common.logging import log
from ..common.storage import Format, digest, fingerprint, read_json, replacing, replacing_folder, write_json

AS_WRITTEN = ".as-written.json"
AS_WRITTEN_FORMAT = Format("as-written")


@contextmanager
def replacing_unless_edited(path: Path) -> Iterator[Path]:
    """Yield a draft of a file, or of a folder if `path` has no suffix."""
    record = path.with_name(AS_WRITTEN)
    with (replacing if path.suffix else replacing_folder)(path) as draft:
        yield draft
        digests = read_json(record, AS_WRITTEN_FORMAT) if record.is_file() else {}
        ours = [_contents(path)] if path.exists() else []
        if ours and ours[0] not in digests.get(path.name, ()):
            places = (path.with_stem(f"{path.stem}-edited-{number}") for number in count(1))
            aside = path.rename(next(place for place in places if not place.exists()))
            ours = []
            log.warning(f"{path} was edited, so it is kept as {aside}")
        # Both count, as a kill may come before the draft takes the old one's place.
        write_json(record, AS_WRITTEN_FORMAT, digests | {path.name: [*ours, _contents(draft)]})


def _contents(path: Path) -> str:
    files = [path] if path.is_file() else sorted(file for file in path.rglob("[!.]*") if file.is_file())
    return digest([file.relative_to(path).as_posix() for file in files], fingerprint(files))
