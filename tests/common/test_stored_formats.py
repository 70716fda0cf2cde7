from pathlib import Path

import pytest

from fieldmark.common.storage import Format, read_json, write_json
from fieldmark.errors import UserError

FIRST = Format("notes")
THIRD = Format("notes", (lambda old: {"hours": old["minutes"] / 60}, lambda old: {**old, "site": ""}))


def test_an_old_file_passes_through_every_later_migration():
    write_json(Path("old.json"), FIRST, {"minutes": 90})
    assert read_json(Path("old.json"), THIRD) == {"hours": 1.5, "site": ""}


def test_a_new_file_is_read_as_it_is_and_refused_by_an_older_release():
    write_json(Path("new.json"), THIRD, {"hours": 2, "site": "pond"})
    assert read_json(Path("new.json"), THIRD) == {"hours": 2, "site": "pond"}
    with pytest.raises(UserError, match="version 3 of the notes format, from a newer fieldmark"):
        read_json(Path("new.json"), FIRST)
