"""Rules of the project itself: imports, packaging, and docs that keep up with the code."""

import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import ROOT, write

import fieldmark
from fieldmark import cli, schema
from fieldmark.cli import FULL_INSTALL_ONLY

HEAVY = ("torch", "librosa", "sklearn", "matplotlib", "pandas")


def test_the_package_list_has_every_folder():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT / "src").parts for path in (ROOT / "src").rglob("*.py")}
    assert set(listed) == {".".join(("fieldmark", *parts)) for parts in folders} | {"fieldmark.defaults"}


def test_main_py_hides_no_installed_package():
    write("packages/evaluate.py", "")
    script = (
        "import runpy, sys, fieldmark.cli; sys.path[:0] = [sys.argv[1], 'packages']\n"
        "fieldmark.cli.main = lambda: print(__import__('evaluate').__file__)\n"
        "runpy.run_path(sys.argv[1] + '/main.py', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", script, ROOT / "src"], capture_output=True, text=True)
    assert Path(result.stdout.strip()).parent.name == "packages"


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("cli", (*HEAVY, "numpy")),
        ("infer", HEAVY),
        ("identify", (*HEAVY, "pi_heif")),
        ("scan", (*HEAVY, "scipy", "bs4", "PIL", "pi_heif")),
    ],
)
def test_quick_paths_import_nothing_slow(module, unwanted):
    script = f"import sys, fieldmark.{module}; print(sorted(set({unwanted}) & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_another_checkout_refuses_to_run_this_ones_code():
    shutil.copytree(ROOT / "src", "other")
    result = subprocess.run([sys.executable, "other/main.py", "--help"], capture_output=True, text=True)
    assert result.returncode
    assert "its own environment" in result.stderr


def test_the_docs_name_every_field_and_command():
    configs = (ROOT / "docs/configs.md").read_text("utf-8")
    groups = (
        schema.AudioConfig,
        schema.FrontEnd,
        schema.Augment,
        schema.Scenes,
        schema.Soundscapes,
        schema.PostProcess,
        schema.AudiovisualConfig,
        schema.Sight,
        schema.DetectorConfig,
        schema.BoxAugment,
    )
    assert [each.name for group in groups for each in fields(group) if f"`{each.name}`" not in configs] == []
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    names = [each.name for each in cli.app.registered_commands]
    assert [name for name in names if f"`{name}`" not in reference.split("## Python")[0]] == []


def test_help_groups_the_commands_by_use(run):
    groups = dict(block.split(":\n", 1) for block in run("--help").split("\n\n") if ":\n" in block)
    assert "\n  bundle " in groups["Compete on Kaggle, or train a model"]
    assert groups["Survey with recorders"].startswith("  scan ")
    assert groups["Watch a feeder"].startswith("  detect ")


def test_every_link_in_the_docs_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "input/README.md", ROOT / "output/README.md"):
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_one_import_offers_the_names_in_the_docs():
    section = (ROOT / "docs/reference.md").read_text("utf-8").split("## Python")[1].split("\n## ")[0]
    rows = [line.split(" | ")[0] for line in section.splitlines() if line.startswith("| `")]
    assert sorted(set(re.findall(r"`(\w+)", " ".join(rows)))) == sorted(fieldmark.__all__)
    assert all(callable(getattr(fieldmark, name)) for name in fieldmark.__all__)


def test_evaluate_media_is_both_a_function_and_its_released_module():
    with pytest.raises(fieldmark.UserError):
        fieldmark.evaluate_media(["nothing"], "nowhere", "out")
    with pytest.raises(fieldmark.UserError):
        fieldmark.evaluate_media.evaluate_media(["nothing"], "nowhere", "out")


def test_the_scan_only_install_is_the_full_one_without_what_its_message_names():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    left_out = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in extras["train"]}
    assert left_out == set(FULL_INSTALL_ONLY)
