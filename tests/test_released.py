"""Programs and commands written for release 0.1.0 still run. Their figures may change with the model.

released/uses.py has the programs, and released/interface.json the names that the release offered.
test_migrations.py opens the files that it stored.
"""

import json
import math
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from internals import main
from released import uses

import l2sim
import l2sim.devices

INTERFACE = json.loads((Path(uses.__file__).parent / "interface.json").read_text())

pytestmark = pytest.mark.usefixtures("released_files")


def leaves(value):
    """Return each number or text in nested dictionaries and lists."""
    if not isinstance(value, dict | list | tuple):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]


def key_paths(document, path=""):
    """Return the path to each key of a JSON document, such as `.rows[].time_us`."""
    if isinstance(document, list):
        return {found for item in document for found in key_paths(item, f"{path}[]")}
    if not isinstance(document, dict):
        return set()
    children = {f"{path}.{key}": value for key, value in document.items()}
    return set(children).union(*(key_paths(value, place) for place, value in children.items()))


def test_every_export_is_still_there():
    assert set(INTERFACE["exports"]) <= set(l2sim.__all__)


def test_the_command_is_installed():
    (script,) = entry_points(group="console_scripts", name="l2sim")
    assert script.load() is main


def test_the_errors_keep_their_base_classes():
    assert issubclass(l2sim.InputError, ValueError)
    assert issubclass(l2sim.DeviceError, RuntimeError)
    assert l2sim.devices.DeviceError is l2sim.DeviceError


@pytest.mark.slow
@pytest.mark.parametrize("name", uses.PROGRAMS)
def test_a_program_runs_and_finds_what_it_reads(name):
    found = leaves(uses.PROGRAMS[name]())
    assert found
    assert all(math.isfinite(leaf) for leaf in found if isinstance(leaf, float))


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_keeps_its_flags(command, cli):
    # An unknown flag is refused before --help is acted on, but no value is read.
    assert "Usage:" in cli.text(f"{command} {INTERFACE['flags'][command]}")


@pytest.mark.parametrize("name", INTERFACE["exit codes"])
def test_an_exit_code_is_the_same(name, cli):
    assert cli.run(uses.EXIT_CODE_COMMANDS[name])[0] == INTERFACE["exit codes"][name]


@pytest.mark.parametrize("name", INTERFACE["json keys"])
def test_json_keeps_its_keys(name, cli):
    now = key_paths(cli.json(uses.JSON_COMMANDS[name]))
    released = {f"{path}.{key}" for path, keys in INTERFACE["json keys"][name].items() for key in keys}
    assert released - now == set()


def test_exports_keep_their_columns_and_keys(cli):
    def contents():
        columns = Path("choices.csv").read_text().splitlines()[0].split(",")
        return set(columns), key_paths(json.loads(Path("choices.json").read_text()))

    released_columns, released_keys = contents()
    exports = ["choices.csv", "choices.json", "choices.py", "choices.h"]
    for name in exports:
        Path(name).unlink()
    cli.text("tune --shapes shapes.csv --soc chip.toml", *(f"--export={name}" for name in exports))
    columns, keys = contents()
    assert released_columns <= columns
    assert released_keys <= keys
