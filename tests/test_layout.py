"""Rules of the project itself: imports, packaging, and docs that keep up with the code."""

import ast
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from graphlib import TopologicalSorter
from importlib import import_module

import pytest
from helpers import ROOT

from fieldmark import cli, schema

MODULES = {path.stem: path for path in (ROOT / "src").glob("*.py") if path.stem != "__init__"}
HEAVY = ("torch", "librosa", "sklearn", "matplotlib")


def floors():
    """Each module's floor, lowest first, from the table in docs/architecture.md."""
    rows = re.findall(r"^\| \w+ \| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)
    return {name: floor for floor, row in enumerate(reversed(rows)) for name in re.findall(r"`(\w+)`", row)}


def imports_of(path):
    nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if getattr(node, "level", 0)]
    return {node.module or alias.name for node in nodes for alias in node.names}


def test_imports_only_go_down():
    graph, floor = {name: imports_of(path) for name, path in MODULES.items()}, floors()
    assert floor.keys() == MODULES.keys()
    assert [(name, other) for name in graph for other in graph[name] if floor[other] > floor[name]] == []
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_no_module_hides_a_standard_one():
    assert not MODULES.keys() & sys.stdlib_module_names


@pytest.mark.parametrize(
    ("module", "unwanted"), [("cli", (*HEAVY, "numpy")), ("ensemble", HEAVY), ("scan", (*HEAVY, "scipy", "bs4"))]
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
        schema.PostProcess,
        schema.AudiovisualConfig,
        schema.Sight,
        schema.DetectorConfig,
        schema.BoxAugment,
    )
    assert [each.name for group in groups for each in fields(group) if f"`{each.name}`" not in configs] == []
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    names = [each.name for each in cli.app.registered_commands]
    assert [name for name in names if f"| `{name}" not in reference] == []


def test_every_public_name_in_the_docs_exists():
    listed = re.findall(r"`(fieldmark\.\w+)\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"))
    assert listed
    assert [(module, name) for module, name in listed if not hasattr(import_module(module), name)] == []
