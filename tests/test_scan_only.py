"""The scan-only install that `make install-scan` makes, from a wheel of this checkout."""

import os
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, rows_of, tone, write_sound
from stand_ins import publisher

VENV = ROOT / ".venv-scan"
pytestmark = pytest.mark.skipif(not VENV.is_dir(), reason="there is no .venv-scan; `make install-scan` makes it")


def fieldmark(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run([VENV / "bin/fieldmark", *arguments], capture_output=True, text=True, env=environment)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_it_is_small_and_holds_every_file_of_the_package():
    assert sum(path.lstat().st_size for path in VENV.rglob("*")) < 900e6
    (installed,) = VENV.glob("lib/*/site-packages/fieldmark")
    assert not (installed.parent / "torch").exists()
    assert files_in(ROOT / "src") - files_in(installed) == set()


def test_it_takes_a_drive_to_a_survey_from_an_empty_cache(tmp_path):
    write_sound("recorders/pond/20240501_053000.wav", tone(6, 1000))
    write_sound("recorders/pond/20240502_053000.wav", tone(6, 2000))
    with publisher(tmp_path / "publisher"):
        for command in (
            "scan recorders --lat 53 --lon -7.5 --out season --format all",
            "clips season",
            "report season",
            "search season --like recorders/pond/20240501_053000.wav --out similar.csv",
        ):
            result = fieldmark(*command.split())
            assert result.returncode == 0, result.stderr
    assert [row["species_code"] for row in rows_of("season/species.csv")] == ["eurbla"]
    assert {row["common_name"] for row in rows_of("season/unlikely.csv")} == {"American Robin"}
    assert Path("season/report/index.html").is_file()


def test_it_identifies_and_evaluates_with_an_export(fused_export, ssw60):
    sources = (ssw60 / "video_ml/9.mp4", ROOT / "tests/media/turned.heic")
    for command in (("identify", *sources, "--out", "birds.csv"), ("evaluate", "--data", ssw60, "--out", "measured")):
        result = fieldmark(*command, "--model", fused_export)
        assert result.returncode == 0, result.stderr
    best = {Path(row["file"]).name: row["species_code"] for row in rows_of("birds.csv") if row["rank"] == "1"}
    assert best.keys() == {"9.mp4", "turned.heic"}
    assert best["9.mp4"] == "booming"


def test_training_there_says_what_to_install():
    result = fieldmark("demo")
    assert result.returncode
    assert 'pip install "fieldmark[train,vision]"' in result.stderr
    assert "Traceback" not in result.stderr
