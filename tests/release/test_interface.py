"""Every command line and call that a release accepted is still accepted, and means the same.

Optional flags, arguments and parameters may be added, and required ones may become optional.
"""

import inspect
import json
import math
import pkgutil
from pathlib import Path

import pytest
from release_interface import cut_to, describe_commands, describe_parameters, result_class

RELEASES = {
    path.stem[-7:]: json.loads(path.read_text("utf-8"))
    for path in sorted(Path(__file__).parent.glob("interface_*.json"))
}
TRAIN_FLAGS = RELEASES["88ccbb6"]["commands"]["train"]["flags"]
# A scan remembers these, so their default is None: as before, which for a new scan is the released default.
REMEMBERED = ("--overlap", "overlap_s", "--merge", "merge")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def each_pinned(part):
    cases = {
        f"{release}-{name}": (name, each) for release in RELEASES for name, each in RELEASES[release][part].items()
    }
    return pytest.mark.parametrize(("name", "released"), cases.values(), ids=cases.keys())


@pytest.fixture(scope="module")
def commands():
    return describe_commands()


def check_input(name, now, released):
    assert now["is_flag"] == released["is_flag"], name
    assert now.get("negates") == released.get("negates"), name
    assert now["multiple"] or not released["multiple"], name
    if not released["required"]:
        assert not now["required"], name
        assert now["default"] == released["default"] or (name in REMEMBERED and now["default"] is None), name
    assert now.get("min", -math.inf) <= released.get("min", -math.inf), name
    assert now.get("max", math.inf) >= released.get("max", math.inf), name
    if "choices" in now:
        assert "choices" in released, name
        assert set(now["choices"]) >= set(released["choices"]), name
        assert released["case_sensitive"] or not now["case_sensitive"], name


def check_parameters(now, released):
    by_name = {each["name"]: each for each in now}
    for place, pinned in enumerate(released):
        name = pinned["name"]
        assert name in by_name
        parameter = by_name.pop(name)
        if pinned["kind"] == "KEYWORD_ONLY":
            assert parameter["kind"] in BY_NAME, name
        else:
            assert (now.index(parameter), parameter["kind"]) == (place, pinned["kind"]), name
        if "default" in pinned:
            assert "default" in parameter, name
            remembered = name in REMEMBERED and parameter["default"] is None
            assert remembered or cut_to(parameter["default"], pinned["default"]) == pinned["default"], name
    assert [name for name, each in by_name.items() if "default" not in each and "VAR" not in each["kind"]] == []


@each_pinned("commands")
def test_a_released_command_takes_its_arguments_and_flags(name, released, commands):
    now = commands[name]
    assert len(now["arguments"]) >= len(released["arguments"])
    for place, argument in enumerate(released["arguments"]):
        check_input(f"argument {place + 1}", now["arguments"][place], argument)
    for flag, pinned in released["flags"].items():
        assert flag in now["flags"]
        check_input(flag, now["flags"][flag], pinned)
    assert not any(each["required"] for each in now["arguments"][len(released["arguments"]) :])
    assert [flag for flag, each in now["flags"].items() if each["required"] and flag not in released["flags"]] == []


@pytest.mark.parametrize("flag", TRAIN_FLAGS)
def test_train_may_be_left_out_before_any_of_its_flags(flag, run):
    given = [flag] if TRAIN_FLAGS[flag]["is_flag"] else [flag, "value"]
    assert run(*given, "-h") == run("train", "--help")


@each_pinned("signatures")
def test_a_released_name_takes_its_parameters(name, released):
    check_parameters(describe_parameters(pkgutil.resolve_name(name)), released)


@each_pinned("results")
def test_a_result_has_its_released_attributes(name, released):
    result = result_class(name)
    fields = {field for base in result.__mro__ for field in inspect.get_annotations(base)}
    for attribute, parameters in released.items():
        assert attribute in fields or hasattr(result, attribute)
        if parameters:
            check_parameters(describe_parameters(getattr(result, attribute)), parameters)


def test_a_mistake_raises_the_released_error():
    with pytest.raises(pkgutil.resolve_name("fieldmark.errors.UserError"), match="no_such_config"):
        pkgutil.resolve_name("fieldmark.project.load_config")("no_such_config")
