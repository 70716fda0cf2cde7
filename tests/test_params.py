import re

import pytest
from helpers import write

from fieldmark.project import load_paths, write_user_files


@pytest.mark.parametrize(
    ("text", "unused"),
    [
        ("DATA_DIR = 'a'\nAUDIO_DIR: str = DATA_DIR + '/b'", ["AUDIO_DIR", "DATA_DIR"]),
        ("if True:\n    data_path = 'a'", ["data_path"]),
        ("from pathlib import Path\nDRIVE = 'e'\nROOT = Path(DRIVE)\nDATA_PATH = ROOT / 'a'\n_note = 1", []),
        ("KAGGLE = False\nif KAGGLE:\n    DATA_PATH = 'a'", []),
        ("TOP = 'e'\ndef under(name):\n    full = TOP + name\n    return full\nDATA_PATH = under('a')", []),
        ("SITES = ['a']\nAUDIO_PATH = [site for site in SITES]\nNUM_WORKERS = 4", ["NUM_WORKERS"]),
        ("PLACE = 'a'\nPATHS = {}\nPATHS['data'] = PLACE\nDATA_PATH = PATHS['data']", []),
    ],
)
def test_names_that_do_nothing_are_named_and_helpers_are_not(text, unused, capsys):
    write("params.py", text, "utf-8-sig")
    load_paths()
    assert re.findall(r"sets (\w+)", capsys.readouterr().err) == unused


@pytest.mark.parametrize(("typed", "meant"), [("DATA_DIR", "DATA_PATH"), ("output_folder", "OUTPUT_PATH")])
def test_the_right_name_is_suggested(typed, meant, capsys):
    write("params.py", f"{typed} = 'a'")
    load_paths()
    assert f"Did you mean '{meant}'?" in capsys.readouterr().err


def test_the_shipped_file_gives_no_warning(capsys):
    write_user_files()
    load_paths()
    assert not capsys.readouterr().err
