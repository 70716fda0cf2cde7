"""What the scripts that make each release's fixtures share."""

import json
import pkgutil
import tarfile
from pathlib import Path

from release_inputs import write
from release_interface import describe_commands, describe_parameters, result_class

from fieldmark import cli

HERE = Path(__file__).resolve().parent


def fieldmark(command):
    cli.app(command.split(), standalone_mode=False)


def write_archive(release, without):
    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    with tarfile.open(HERE / f"stored_{release}.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            if path.name not in without:
                archive.add(path, filter=without_owner)


def pin_interface(release, public, attributes_of_results):
    names = [f"fieldmark.{module}.{name}" for module, own in public.items() for name in own.split()]
    results = {}
    for name, attributes in attributes_of_results.items():
        methods = {each: getattr(result_class(name), each, None) for each in attributes.split()}
        results[name] = {
            each: describe_parameters(method) if callable(method) else None for each, method in methods.items()
        }
    signatures = {name: describe_parameters(pkgutil.resolve_name(name)) for name in names}
    pinned = {"commands": describe_commands(), "signatures": signatures, "results": results}
    write(HERE / f"interface_{release}.json", json.dumps(pinned, indent=1))
