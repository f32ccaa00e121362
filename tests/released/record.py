"""Record what the installed l2sim offers and answers, for test_released.py to hold later ones to.

    cd tests && python -m released.record

Run it with a release installed, never to make a failing test pass. The record is of release 0.1.0.
"""

import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from released import uses

import l2sim
from l2sim.validation import devices

HERE = Path(__file__).resolve().parent
HANDWRITTEN = ["chip.toml", "kernel.toml", "shapes.csv", "times.csv", "op_summary_1.csv"]
DEVICE_NAMES = ["Bench", "Device", "DeviceError", "device_class", "with_figures"]


def parameters(function):
    """The public parameters with their defaults, in order, by kind."""
    kinds = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if not name.startswith("_"):
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            kinds.setdefault(parameter.kind.description, []).append(name + default)
    return kinds


def public_names(record):
    # `of` builds a record from private ones, so no user can call it.
    left_out = {"of", "count", "index"} if isinstance(record, tuple) else {"of"}
    names = [name for name in dir(record) if not name.startswith("_")]
    return [name for name in names if name not in left_out or name in getattr(record, "_fields", ())]


def records_in(value):
    """The value if it is of one of l2sim's classes, or else those that it holds."""
    if type(value).__module__.startswith("l2sim"):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [found for item in value for found in records_in(item)] if isinstance(value, list | tuple) else []


def survey(record, classes, path=""):
    """The class of the record and of each that it holds, by path. Describes each of them in `classes`."""
    name = f"{type(record).__module__.rpartition('.')[2]}.{type(record).__name__}"
    members = {member: getattr(record, member) for member in public_names(record)}
    methods = {member: parameters(value) for member, value in members.items() if inspect.isroutine(value)}
    classes[name] = {
        "attributes": [member for member in members if member not in methods],
        "methods": methods,
    }
    found = {path: name}
    for member, value in members.items():
        if held := records_in(value):
            found |= survey(held[0], classes, f"{path}.{member}")
    return found


def key_paths(document, path=""):
    """Each place in a JSON document that holds an object, and the keys found there."""
    found = {}
    if isinstance(document, dict):
        found[path] = list(document)
        children = [(f"{path}.{key}", value) for key, value in document.items()]
    else:
        children = [(f"{path}[]", item) for item in document] if isinstance(document, list) else []
    for child_path, child in children:
        for place, keys in key_paths(child, child_path).items():
            found[place] = list(dict.fromkeys([*found.get(place, []), *keys]))
    return found


def plain(value):
    """The value as it would come back from a JSON file."""
    return json.loads(json.dumps(value))


def help_rows(command):
    os.environ["COLUMNS"] = "400"  # so that no description wraps
    return [
        line.strip("│ *") for line in uses.output(f"{command} --help").splitlines() if line.startswith("│")
    ]


def flags_of(command):
    """The flags as they would be typed, with X for a value."""
    flags = []
    for row in help_rows(command):
        if found := re.match(r"((?:-\S+\s+)+)(\S+)", row):
            for flag in found[1].split():
                value = "=X" if flag.startswith("--") else "X"
                flags.append(flag if found[2] == "<bool>" else flag + value)
    return " ".join(flags)


def interface():
    exports = {name: getattr(l2sim, name) for name in l2sim.__all__}
    exports |= {f"devices.{name}": getattr(devices, name) for name in DEVICE_NAMES}
    for base in (devices.Bench, devices.Device):
        methods = inspect.getmembers(base, inspect.isfunction)
        exports |= {f"devices.{base.__name__}.{name}": method for name, method in methods}
    commands = [row.split()[0] for row in help_rows("") if not row.startswith("-")]
    classes = {}
    returned = {name: survey(records_in(call())[0], classes) for name, call in uses.RETURNED.items()}
    return {
        "exports": {name: None if "Error" in name else parameters(found) for name, found in exports.items()},
        "returned": returned,
        "classes": classes,
        "settings": {name: make().to_dict() for name, make in uses.SETTINGS.items()},
        "flags": {command: flags_of(command) for command in commands},
        "exit codes": {name: uses.run(command)[0] for name, command in uses.ENDINGS.items()},
        "json keys": {
            name: key_paths(json.loads(uses.output(f"{command} --json")))
            for name, command in uses.JSON_COMMANDS.items()
        },
    }


def readable(value, depth, indent=""):
    """JSON in which each value at this depth has one line."""
    if depth == 0 or not isinstance(value, dict) or len(json.dumps(value)) < 100:
        return json.dumps(value)
    inner = indent + " "
    lines = (f"{inner}{json.dumps(key)}: {readable(item, depth - 1, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main():
    sys.path.append(str(HERE / "plugin"))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in HANDWRITTEN:
            shutil.copy(HERE / "files" / name, name)
        uses.write_files()
        shutil.copytree(scratch, HERE / "files", dirs_exist_ok=True)
        (HERE / "interface.json").write_text(readable(interface(), depth=3) + "\n")
        for name, calls in {"answers": uses.ANSWERS, "opened": uses.OPENED}.items():
            answers = {key: call() for key, call in calls.items()}
            (HERE / f"{name}.json").write_text(readable(answers, depth=1) + "\n")


if __name__ == "__main__":
    main()
