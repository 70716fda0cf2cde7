"""Replacing a result loses nothing of the user's, whatever goes wrong and whenever."""

import json
from itertools import count
from pathlib import Path

import pytest
from faults import FAULTS, failing_at, visible_files
from helpers import write

from fieldmark.common.storage import check_folder_free, clear_drafts, replacing_folder
from fieldmark.errors import UserError, plural

OLD = {"done.json": b"old", "clips/1.wav": b"old 1", "clips/2.wav": b"old 2", "gone/3.wav": b"old 3"}
NEW = {"done.json": b"new", "clips/1.wav": b"new 1", "more/4.wav": b"new 4"}
USERS = {"verdicts.csv": b"hours of work", "clips/1 copy.wav": b"mine", "clips/best/2.wav": b"mine too"}


def fill(folder, files):
    for name, content in files.items():
        write(folder / name, content.decode())


def replace_with(folder, files):
    with replacing_folder(folder, manifest="done.json") as draft:
        fill(draft, files)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_step_leaves_the_old_result_or_the_new(tmp_path, fault):
    for step in count():
        out = tmp_path / str(step) / "out"
        replace_with(out, OLD)
        fill(out, USERS | {"more": b"in the way"})
        old = OLD | USERS | {"more": b"in the way"}
        new = NEW | USERS | {"more-kept-1": b"in the way"}
        with failing_at(step, fault) as struck:
            replace_with(out, NEW)
        clear_drafts(out.parent)
        clear_drafts(out)
        found = visible_files(out)
        assert USERS.items() <= found.items()
        assert found in (old, new) or (fault == "kill" and "done.json" not in found)
        check_folder_free(out, "done.json", overwrite=True)
        assert visible_files(out) in (old, new)
        replace_with(out, NEW)
        assert visible_files(out) == new
        if not struck:
            break
    assert step > 20
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    assert not (out / "gone").exists()


def test_a_kill_while_a_killed_swap_is_undone_loses_nothing(tmp_path):
    for first in count():
        replace_with(out := tmp_path / str(first), OLD)
        fill(out, USERS)
        with failing_at(first, "kill") as struck:
            replace_with(out, NEW)
        for second in range(0, 60, 3):
            with failing_at(second, "kill"):
                check_folder_free(out, "done.json", overwrite=True)
        assert visible_files(out) in (OLD | USERS, NEW | USERS)
        if not struck:
            break


def test_edited_files_and_files_with_names_like_ours_are_kept(capsys):
    replace_with(out := Path("out"), OLD)
    fill(out, {"clips/1.wav": b"edited", "clips/2.wav": b"edited too", "clips/9.wav": b"mine"})
    replace_with(out, NEW)
    kept = {"clips/1-kept-1.wav": b"edited", "clips/2.wav": b"edited too", "clips/9.wav": b"mine"}
    assert visible_files(out) == NEW | kept
    assert "clips/1.wav as clips/1-kept-1.wav" in capsys.readouterr().err


def test_nothing_is_written_or_removed_through_a_link():
    fill(Path("elsewhere"), {"1.wav": b"mine", "2.wav": b"mine"})
    fill(out := Path("out"), {"done.json": b"old"})
    (out / "clips").symlink_to(Path("elsewhere").absolute())
    replace_with(out, NEW)
    assert visible_files("elsewhere") == {"1.wav": b"mine", "2.wav": b"mine"}
    assert (out / "clips-kept-1").is_symlink()


def test_a_damaged_list_of_files_costs_nothing():
    replace_with(out := Path("out"), OLD)
    fill(out, USERS | {".fieldmark-files.json": b"{"})
    replace_with(out, NEW)
    found = visible_files(out)
    assert (NEW | USERS).items() <= found.items()
    assert set(OLD.values()) <= set(found.values())


def test_a_folder_without_a_list_of_files_is_the_users():
    fill(out := Path("out"), OLD)
    replace_with(out, NEW)
    assert set(visible_files(out).values()) == {*OLD.values(), *NEW.values()}


def test_a_journal_moves_nothing_outside_its_folder():
    write("mine.txt", "mine")
    write("out/.fieldmark-swap/moves.json", json.dumps({"format_version": 1, "moves": [["taken", "../mine.txt"]]}))
    with pytest.raises(UserError, match="damaged"):
        check_folder_free(Path("out"), "done.json", overwrite=True)
    assert Path("mine.txt").exists()


def test_what_the_first_release_left_when_killed_is_shown_and_not_cleared(capsys):
    write("scan/.fieldmark-draft-abc/new/verdicts.csv", "hours of work")
    write("scan/.fieldmark-draft-def.csv", "half a table")
    clear_drafts(Path("scan"))
    assert visible_files("scan") == {"interrupted-kept-1/new/verdicts.csv": b"hours of work"}
    assert len(list(Path("scan").iterdir())) == 1
    assert "interrupted-kept-1" in capsys.readouterr().err


def test_plural():
    assert [plural(count, "file") for count in (0, 1, 1200)] == ["0 files", "1 file", "1,200 files"]
    assert [plural(count, "box", "boxes") for count in (1, 2)] == ["1 box", "2 boxes"]
