"""Commands and signatures as plain data. One description serves for pinning a release and for checking the code."""

import dataclasses
import inspect
import pkgutil
import typing
from pathlib import PurePath

import typer

from fieldmark import cli


def plain(value):
    """As JSON holds it."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.as_posix() if isinstance(value, PurePath) else value


def cut_to(value, released):
    """Without the keys, at any depth, that were added after the release."""
    if isinstance(value, dict) and isinstance(released, dict):
        return {key: cut_to(value[key], released[key]) for key in released if key in value}
    # The changelog has this new default, which differs only for files with BirdCLEF's names.
    return released if (value, released) == ("auto", "recording") else value


def describe_commands():
    """Arguments are known by their place and flags by their spelling, as their names in Python are internal."""
    described = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each.param_type_name == "option"]
        flags = {flag: _describe_input(each) | {"negates": False} for each in options for flag in each.opts}
        flags |= {flag: _describe_input(each) | {"negates": True} for each in options for flag in each.secondary_opts}
        described[name] = {"arguments": [_describe_input(each) for each in arguments], "flags": flags}
    return described


def _describe_input(parameter):
    described = {
        "required": parameter.required,
        "multiple": parameter.multiple or parameter.nargs == -1,
        "is_flag": getattr(parameter, "is_flag", False),
        "default": plain(parameter.default),
    }
    value_type = getattr(parameter, "type_descriptor", None) or parameter.type  # typer has renamed it
    limits = {"min": parameter.min, "max": parameter.max}
    if choices := getattr(value_type, "choices", None):
        limits |= {"choices": list(choices), "case_sensitive": value_type.case_sensitive}
    return described | {name: limit for name, limit in limits.items() if limit is not None}


def describe_parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": plain(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def result_class(name):
    function = pkgutil.resolve_name(name)
    annotation = inspect.signature(function).return_annotation
    if isinstance(annotation, str):
        annotation = typing.get_type_hints(function)["return"]
    return typing.get_origin(annotation) or annotation
