"""What release 0.1.0 offered is still there, and its answers and stored files give the same figures.

Later releases may add exports, optional arguments, attributes, keys and flags. released/uses.py has
the calls, and released/record.py made the record.

Presets are refitted between releases, so the answers are held to on that release's own, in released/models/.
"""

import csv
import json
import math
import re
import runpy
import shutil
from functools import reduce
from pathlib import Path

import pytest
import tomli
from released import uses
from released.record import HERE, key_paths, parameters, plain, records_in

import l2sim
from l2sim.hardware import presets as chips
from l2sim.settings import presets
from l2sim.validation import devices
from l2sim.workload import kernel as kernels

INTERFACE, ANSWERS, OPENED = (
    json.loads((HERE / f"{name}.json").read_text()) for name in ("interface", "answers", "opened")
)


@pytest.fixture(autouse=True)
def _among_the_stored_files(monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(HERE / "files", tmp_path / "files"))
    monkeypatch.syspath_prepend(HERE / "plugin")


def forget_the_presets():
    for cached in (presets.bundled, presets._citations, chips._bundled_figures, kernels._preset_figures):
        cached.cache_clear()


@pytest.fixture
def released_presets(monkeypatch, tmp_path):
    """Worker processes need no patch: they are sent chips and kernels by value."""
    models = shutil.copytree(HERE / "models", tmp_path / "models")
    (models / "kernels/cann.toml").write_text(presets.bundled("kernels")["cann"])
    monkeypatch.setattr(presets, "files", lambda package: models)
    forget_the_presets()
    yield
    forget_the_presets()


on_released_presets = pytest.mark.usefixtures("released_presets")


def differences(released, now, path=""):
    """Where `now` lacks or changes something of `released`. Keys that it adds do not count."""
    if isinstance(released, dict) and isinstance(now, dict):
        for key, value in released.items():
            yield from (
                differences(value, now[key], f"{path}.{key}") if key in now else [f"{path}.{key} is gone"]
            )
    elif isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        for index, value in enumerate(released):
            yield from differences(value, now[index], f"{path}[{index}]")
    elif isinstance(released, float) and isinstance(now, float) and not path.endswith(".cycles"):
        if not math.isclose(released, now, rel_tol=1e-9, abs_tol=1e-12):
            yield f"{path} was {released!r}, and is {now!r}"
    elif released != now:
        yield f"{path} was {released!r}, and is {now!r}"


def assert_unchanged(released, now):
    assert "\n".join(differences(released, plain(now))) == ""


# These defaults have become None, the order of the kernel's framework. For the default kernel it is n-group.
FRAMEWORKS_OWN = {"tune": "schedules", "tune_tiles": "schedules", "advise": "schedule"}
# Here `start` has become None, which is still cold except for CANN's own rows in a profile.
FILES_OWN_START = ("validate", "calibrate", "compare_profile")


def assert_callable_as_before(released, function, name):
    now = parameters(function)
    if argument := FRAMEWORKS_OWN.get(name):
        listed = now["positional or keyword"]
        listed[listed.index(f"{argument}=None")] = f"{argument}='n-group'"
    if name in FILES_OWN_START:
        listed = now["keyword-only"]
        listed[listed.index("start=None")] = "start='cold'"
    for kind, old in released.items():
        if kind.startswith("positional"):
            assert now.get(kind, [])[: len(old)] == old, name
        else:
            # Keywords have no order, and one that was required may have gained a default.
            accepted = {*now.get(kind, []), *(parameter.partition("=")[0] for parameter in now.get(kind, []))}
            assert set(old) <= accepted, name
    for kind, new in now.items():
        required = {parameter for parameter in new if "=" not in parameter}
        assert kind.startswith("variadic") or required <= set(released.get(kind, [])), name


@pytest.mark.parametrize("name", INTERFACE["exports"])
def test_an_export_takes_the_same_arguments(name):
    first, *rest = name.split(".")
    assert first == "devices" or name in l2sim.__all__
    export = reduce(getattr, rest, devices if first == "devices" else getattr(l2sim, first))
    if (released := INTERFACE["exports"][name]) is not None:
        assert_callable_as_before(released, export, name)


def test_the_errors_keep_their_base_classes():
    assert issubclass(l2sim.InputError, ValueError)
    assert issubclass(l2sim.DeviceError, RuntimeError)
    assert devices.DeviceError is l2sim.DeviceError


def first_record(value):
    """Itself, or its first item if it is a plain list, tuple or mapping."""
    found = records_in(value)
    assert found, f"{value!r} holds no record"
    return found[0]


@pytest.mark.parametrize("name", INTERFACE["returned"])
def test_what_is_returned_keeps_its_attributes_and_methods(name):
    returned = first_record(uses.RETURNED[name]())
    # A class may be renamed, so each record is found by the way to it.
    for path, class_name in INTERFACE["returned"][name].items():
        record = returned
        for attribute in path.split(".")[1:]:
            record = first_record(getattr(record, attribute))
        released = INTERFACE["classes"][class_name]
        members = [*released["attributes"], *released["methods"]]
        assert [f"{name}{path}.{member}" for member in members if not hasattr(record, member)] == []
        for method, signature in released["methods"].items():
            assert_callable_as_before(signature, getattr(record, method), f"{name}{path}.{method}")
        if "to_frame" in released["methods"]:
            assert not record.to_frame().empty
            assert "<td>" in record._repr_html_()


@on_released_presets
@pytest.mark.parametrize("name", INTERFACE["settings"])
def test_settings_keep_their_keys_and_defaults(name):
    released, record = INTERFACE["settings"][name], uses.SETTINGS[name]()
    assert_unchanged(released, record.to_dict())
    assert record.replace(**released).to_dict() == record.to_dict()


@pytest.mark.parametrize("name", ["default chip", "default kernel"])
def test_todays_default_has_every_released_setting_and_takes_its_value(name):
    released = INTERFACE["settings"][name]
    assert uses.SETTINGS[name]().to_dict().keys() >= released.keys()
    assert_unchanged(released, uses.SETTINGS[name]().replace(**released).to_dict())


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_keeps_its_flags(command):
    # An unknown flag is refused before --help is acted on, but no value is read.
    code, _, err = uses.run(f"{command} {INTERFACE['flags'][command]}")
    assert code == 0, err


@pytest.mark.parametrize("name", INTERFACE["exit codes"])
def test_an_exit_code_is_the_same(name):
    assert uses.run(uses.ENDINGS[name])[0] == INTERFACE["exit codes"][name]


@pytest.mark.parametrize("name", INTERFACE["json keys"])
def test_json_keeps_its_keys(name):
    now = key_paths(json.loads(uses.output(f"{uses.JSON_COMMANDS[name]} --json")))
    released = INTERFACE["json keys"][name]
    assert [
        f"{path}.{key}" for path in released for key in released[path] if key not in now.get(path, [])
    ] == []


@on_released_presets
@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_is_the_same(name):
    released, now = ANSWERS[name], uses.ANSWERS[name]()
    if name == "compare_profile":
        # The release guessed the tile of CANN's row. That time has been corrected.
        assert released[1]["name"] == "aclnnMatmul_MatMulV3"
        released = [released[0], {key: released[1][key] for key in ("name", "miss_bound")}]
    assert_unchanged(released, now)


@on_released_presets
@pytest.mark.parametrize("name", OPENED)
def test_a_stored_file_opens_whole(name):
    assert_unchanged(OPENED[name], uses.OPENED[name]())


@pytest.mark.parametrize("name", ["chip.toml", "board.toml", "run.soc.toml", "kernel.toml"])
def test_a_stored_file_keeps_its_own_values_over_todays_presets(name):
    own = tomli.loads(Path(name).read_text()).keys() - {"format", "extends"}
    assert_unchanged({key: OPENED[name][key] for key in own}, uses.OPENED[name]())


@pytest.mark.parametrize("name", ["run.csv, confirmed", "run.csv, validated"])
def test_a_stored_run_has_its_whole_chip_and_needs_no_released_preset(name):
    assert_unchanged(OPENED[name], uses.OPENED[name]())


def csv_rows(path):
    def value(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    with path.open(newline="") as file:
        return [{column: value(cell) for column, cell in row.items()} for row in csv.DictReader(file)]


def contents(path):
    """What a user's program would read from a file that l2sim wrote."""
    if path.suffix == ".parquet":
        return pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist()
    if path.suffix == ".py":
        choices = runpy.run_path(path)["CHOICES"]
        return {soc: {str(key): choice for key, choice in table.items()} for soc, table in choices.items()}
    return csv_rows(path) if path.suffix == ".csv" else json.loads(path.read_text())


def code_lines(header):
    return [line for line in header.read_text().splitlines() if line and not line.startswith("//")]


@on_released_presets
def test_exports_hold_what_they_held():
    for name in uses.EXPORTS:
        Path(name).unlink()
    uses.write_exports()
    for name in ("choices.csv", "choices.json", "choices.py"):
        assert_unchanged(contents(HERE / "files" / name), contents(Path(name)))
    # A choice may have gained fields at its end.
    now, then = code_lines(Path("choices.h")), code_lines(HERE / "files" / "choices.h")
    assert [line for line in then if not any(new.startswith(line.removesuffix("},")) for new in now)] == []


@pytest.mark.parametrize("name", uses.SWEEP_RESULTS)
def test_a_stored_sweep_repeats_and_is_saved_as_before(name):
    released = contents(Path(name))
    for needless in (uses.CHIP, "kernel.toml"):
        Path(needless).unlink()
    l2sim.repeat_sweep(name).save(f"again-{name}")
    if name.endswith(".json"):
        del released["inputs"]["l2sim"]  # the version
    assert_unchanged(released, contents(Path(f"again-{name}")))


@on_released_presets
@pytest.mark.parametrize("name", ["whole.checkpoint", "half.checkpoint"])
def test_a_stored_checkpoint_repeats_and_resumes_its_sweep(name):
    assert_unchanged(ANSWERS["sweep"], uses.sweep_rows(l2sim.repeat_sweep(name)))
    # The second time reads what the first added to the file.
    for _ in range(2):
        assert_unchanged(ANSWERS["sweep"], uses.sweep_rows(uses.stored_sweep(checkpoint=name)))


def double_the_saved_times(name):
    """So that a run that came from the checkpoint can be told from one that was made again."""
    lines = Path(name).read_text().splitlines(keepends=True)
    for number, line in enumerate(lines):
        if number > 0 and line.endswith("\n"):
            record = json.loads(line)
            record["outcome"][0]["default"] *= 2
            lines[number] = json.dumps(record) + "\n"
    Path(name).write_text("".join(lines))


@on_released_presets
@pytest.mark.parametrize(("name", "saved_runs"), [("whole.checkpoint", 4), ("half.checkpoint", 2)])
def test_the_runs_in_a_stored_checkpoint_are_not_made_again(name, saved_runs):
    double_the_saved_times(name)
    rows = uses.sweep_rows(uses.stored_sweep(checkpoint=name))
    ratios = [
        row["time_us"] / released["time_us"] for row, released in zip(rows, ANSWERS["sweep"], strict=True)
    ]
    assert sorted(ratios) == pytest.approx([1] * (4 - saved_runs) + [2] * saved_runs)


@pytest.mark.parametrize(("name", "saved_runs"), [("whole.checkpoint", 4), ("half.checkpoint", 2)])
def test_a_stored_checkpoint_resumes_from_its_own_inputs_whatever_the_presets(name, saved_runs):
    sweep = l2sim.repeat_sweep(name, checkpoint=name, workers=1)
    assert_unchanged(ANSWERS["sweep"], uses.sweep_rows(sweep))
    assert f"{saved_runs} of 4 runs came from the checkpoint." in sweep.notes


def test_a_presets_framework_does_not_count_against_a_checkpoint_that_lacks_it():
    l2sim.sweep(uses.SMALL, {"cores": [4]}, uses.CHIP, checkpoint="old", workers=1)
    header, *runs = Path("old").read_text().splitlines(keepends=True)
    older = re.sub(r'"framework": ?"pto-isa", ?', "", header)
    assert older != header
    Path("old").write_text("".join([older, *runs]))
    again = l2sim.sweep(uses.SMALL, {"cores": [4]}, uses.CHIP, checkpoint="old", workers=1)
    assert "1 of 1 runs came from the checkpoint." in again.notes


def test_a_stored_checkpoint_is_refused_for_a_chip_that_has_changed():
    Path(uses.CHIP).write_text(Path(uses.CHIP).read_text() + "jitter = 0.2\n")
    with pytest.raises(l2sim.InputError, match="differs in socs"):
        uses.stored_sweep(checkpoint="whole.checkpoint")


@on_released_presets
def test_a_stored_checkpoint_resumes_its_sizing():
    assert_unchanged(ANSWERS["size"], uses.sizing_answer(uses.stored_sizing(checkpoint="size.checkpoint")))
    double_the_saved_times("size.checkpoint")
    trials = uses.sizing_answer(uses.stored_sizing(checkpoint="size.checkpoint"))["l2_trials"]
    doubled_us = [2 * trial["time_us"] for trial in ANSWERS["size"]["l2_trials"]]
    assert [trial["time_us"] for trial in trials] == pytest.approx(doubled_us)
