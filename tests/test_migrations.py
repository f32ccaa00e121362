"""Files that release 0.1.0 stored open whole, and keep their meaning.

The tests run in a copy of released/files/. Its top level and chips/ hold what the first builds of that
release wrote, whose presets used the empirical factors. later/ holds what its last build wrote.
"""

import json
from pathlib import Path

import pytest
import tomli
from internals import REMOVED_SETTINGS, preset_names, write_soc
from released import uses

import l2sim
from l2sim import Gemm, load_soc

pytestmark = pytest.mark.usefixtures("released_files")

CONVERTED = "converted to today's model"
MADE_AGAIN = "are made again"
# A line of 512 B takes 4 cycles at this chip's port, and a cycle is a nanosecond.
PLAIN_CHIP = """extends = "chips/GB10.toml"
clock = "1GHz"
line_size = 512
load_bytes_per_cycle = 128
l0a_bytes_per_cycle = 256
l0b_bytes_per_cycle = 128
mte1_overhead_cycles = 50
"""


def chip_from(text):
    Path("mine.toml").write_text(text)
    return load_soc("mine.toml")


def stored_values(name):
    table = tomli.loads(Path(name).read_text())
    values = {key: entry["value"] if isinstance(entry, dict) else entry for key, entry in table.items()}
    return {key: value for key, value in values.items() if key not in ("format", "extends")}


@pytest.mark.parametrize("name", uses.OPENED)
def test_a_stored_file_opens_and_is_left_as_it_was(name):
    path = Path(name.partition(",")[0])
    before = path.read_bytes()
    assert uses.OPENED[name]()
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["chip.toml", "board.toml", "later/board.toml", "kernel.toml"])
def test_a_file_that_needs_no_conversion_keeps_every_value(name):
    record = (l2sim.load_kernel if name == "kernel.toml" else load_soc)(name)
    assert record.replace(**stored_values(name)) == record
    assert not getattr(record, "caution", "")


def test_a_full_chip_drops_its_neutral_factors_and_keeps_the_rest():
    stored, chip = stored_values("later/full.toml"), load_soc("later/full.toml")
    kept = stored.keys() - {*REMOVED_SETTINGS, "partial_write_cost", "caution"}
    assert chip.replace(**{key: stored[key] for key in kept}) == chip
    assert f"{CONVERTED}: partial_write_cost." in chip.caution
    assert not load_soc("chips/GB10.toml").caution


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("contention_factor = 1.28", {"load_bytes_per_cycle": 100}),
        (
            "mte1_contention_factor = 2",
            {"l0a_bytes_per_cycle": 128, "l0b_bytes_per_cycle": 64, "mte1_overhead_cycles": 100},
        ),
        ("request_cycles = 3\nmiss_cycles = 0", {"l2_latency_cycles": 3, "requests_in_flight": 1}),
        (
            "request_cycles = 3\nl2_latency_cycles = 120\nmiss_cycles = 5",
            {"requests_in_flight": 40, "memory_latency": 200},
        ),
        ("shared_request_cycles = 0.5", {"l2_bandwidth": 1024e9}),
        ("least_load_cycles = 200", {"l2_latency_cycles": 200, "loads_in_flight": 8}),
        ("fractal_miss_cycles = 2\nmiss_cycles = 5", {"plain_copy_gain": 2.5}),
        ("merge_lead = 0.5\nmiss_cycles = 5", {"miss_cycles": 3}),
        (
            "misalignment_cycles = [1, 2, 6, 11]\nmiss_cycles = 0",
            {"smallest_request": 32, "l2_latency_cycles": 3, "requests_in_flight": 1},
        ),
        ("conflict_factor = 2", {"slice_bytes_per_cycle": 32}),
        ("conflict_miss_factor = 3", {"memory_channels": 6}),
        ("partial_write_cost = 2", {"burst_size": 128, "partial_write_cost": 8}),
    ],
)
def test_a_factor_becomes_its_mechanism_and_the_result_says_so(stated, expected):
    chip, factor = chip_from(PLAIN_CHIP + stated), stated.split()[0]
    converted = {key: figure for key, figure in chip.figures().items() if factor in figure.origin.source}
    assert {key: figure.value for key, figure in converted.items()} == pytest.approx(expected)
    assert {figure.origin.status for figure in converted.values()} == {"assumed"}
    notes = l2sim.simulate(Gemm(m=64, n=64, k=64), chip, kernel=l2sim.load_kernel(tile="64x64x64")).notes
    assert any(f"{CONVERTED}: {factor}." in note for note in notes)


@pytest.mark.parametrize(
    ("name", "released_us"),
    [
        ("chips/Ascend910B4.toml", [16.9, 110.4, 39.0]),
        ("chips/Ascend950PR_9589.toml", [13.4, 52.9, 23.0]),
        ("chips/Ascend910A.toml", [24.3, 106.6, 34.6]),
        ("later/full.toml", [16.2, 83.7, 27.7]),
        ("Ascend910A", [24.3, 106.6, 34.6]),
    ],
)
def test_a_converted_chip_stays_near_the_times_that_the_release_predicted(name, released_us):
    runs = [((512, 1024, 1024), "cold"), ((2048, 2048, 2048), "cold"), ((1024, 3072, 1024), "warm")]
    times_us = [l2sim.simulate(Gemm(m=m, n=n, k=k), name, start=start).time_us for (m, n, k), start in runs]
    assert times_us == pytest.approx(released_us, rel=0.08)


@pytest.mark.slow
def test_validate_and_calibrate_say_that_their_chip_was_converted():
    for result in (l2sim.validate("run.csv"), l2sim.calibrate("times.csv", "later/full.toml", workers=1)):
        assert sum(CONVERTED in note for note in result.notes) == 1


def test_a_factor_is_converted_once_whichever_file_of_a_chain_states_it():
    Path("parent.toml").write_text(PLAIN_CHIP + 'contention_factor = 2\ncaution = "A draft."')
    assert chip_from('extends = "parent.toml"\nContention-Factor = 4').load_bytes_per_cycle == 32
    chip = chip_from('extends = "parent.toml"\nload_bytes_per_cycle = 100')
    assert chip.load_bytes_per_cycle == 50
    assert chip.caution.startswith("A draft. These settings")


def test_a_neutral_factor_still_switches_off_the_inherited_mechanism_in_silence():
    chip = chip_from('extends = "910B2"\nconflict_factor = 1\nconflict_miss_factor = 1\nmemory_channels = 4')
    assert (chip.slice_bytes_per_cycle, chip.memory_channels, chip.caution) == (None, 4, "")


def test_a_converted_chip_is_written_in_todays_format_and_is_not_converted_again():
    for name in ("run.soc.toml", "later/full.toml"):
        write_soc("saved.toml", load_soc(name))
        assert load_soc("saved.toml") == load_soc(name)


def test_no_preset_is_converted():
    assert [name for name in preset_names() if CONVERTED in load_soc(name).caution] == []


def test_launch_us_was_the_whole_cost_of_a_launch():
    per_core_us = load_soc("910B4").core_launch_us
    assert per_core_us > 0
    assert load_soc("later/board.toml").launch_cost_us(20) == 7.793
    assert chip_from('extends = "910B4"\nlaunch_us = 4').launch_cost_us(20) == 4
    assert chip_from('extends = "910B4"\nlaunch_us = 4\ncore_launch_us = 0.5').launch_cost_us(20) == 14
    assert chip_from('format = 2\nextends = "910B4"\nlaunch_us = 4').core_launch_us == per_core_us
    assert load_soc("chip.toml").core_launch_us == per_core_us


def test_a_removed_setting_is_refused_with_its_replacement(cli):
    words = "contention_factor was removed in l2sim 0.2.0; set load_bytes_per_cycle instead"
    Path("new.toml").write_text('format = 2\nextends = "910B2"\ncontention_factor = 1.2')
    assert words in cli.error("socs 910B2 --set contention_factor=1.2")
    assert words in cli.error("sweep -m 8 -n 8 -k 8 --vary soc.contention-factor=1,2")
    assert f"new.toml, line 3: {words}" in cli.error("socs new.toml")
    with pytest.raises(l2sim.InputError, match=words):
        load_soc(contention_factor=1.2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('extends = "910B2"\nmerge_lead = 7', "line 2: merge_lead is 7; it must be a number from 0 to 1"),
        ("contention_factor = 2\npartial_write_cost = 2", "no value for cores"),
    ],
)
def test_a_bad_old_chip_is_refused_with_its_cause(text, words):
    with pytest.raises(l2sim.InputError, match=words):
        chip_from(text)


@pytest.mark.parametrize("name", [*uses.SWEEP_RESULTS, "later/sweep.json"])
def test_a_stored_sweep_repeats_near_its_times_without_its_chip_file(name):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    released = json.loads(Path(name).with_suffix(".json").read_text())["rows"]
    for needless in (uses.CHIP, "kernel.toml"):
        Path(needless).unlink()
    sweep = l2sim.repeat_sweep(name, workers=1)
    for row, old in zip(sweep.rows, released, strict=True):
        assert (row["l2_size"], row["kernel.buffers"]) == (old["l2_size"], old["kernel.buffers"])
        # This kernel stores half lines, for which the last build charged too much.
        assert 0.6 < row["time_us"] / old["time_us"] < 1.2
    assert any(CONVERTED in note for note in sweep.notes)
    assert any("0.1.0 made the original" in note for note in sweep.notes)


def test_a_sweep_over_a_removed_factor_becomes_a_sweep_over_converted_chips():
    released = json.loads(Path("later/factor-sweep.json").read_text())["rows"]
    rows = l2sim.repeat_sweep("later/factor-sweep.json", workers=1).rows
    for row, old in zip(rows, released, strict=True):
        assert row["soc"] == f"small contention_factor={old['contention_factor']}"
        assert row["launch_us"] == old["launch_us"]
        assert row["time_us"] == pytest.approx(old["time_us"], rel=0.05)


def test_an_axis_that_a_factor_scaled_keeps_its_meaning():
    document = json.loads(Path("sweep.json").read_text())
    document["inputs"]["vary"] = [["load_bytes_per_cycle", [129, 258]], ["soc", ["small"]]]
    Path("rates.json").write_text(json.dumps(document))
    chips = l2sim.repeat_sweep("rates.json", workers=1).inputs["socs"]
    assert [chip["settings"]["load_bytes_per_cycle"] for chip in chips] == pytest.approx([100, 200])


def test_damaged_old_inputs_are_refused():
    document = json.loads(Path("sweep.json").read_text())
    document["inputs"]["socs"] = [3]
    Path("damaged.json").write_text(json.dumps(document))
    with pytest.raises(l2sim.InputError, match="not the inputs of a study"):
        l2sim.repeat_sweep("damaged.json")


def tuned(**options):
    return l2sim.tune(Gemm(m=256, n=512, k=512), load_soc(uses.CHIP, cores=2), workers=1, **options)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("whole.checkpoint", uses.stored_sweep),
        ("half.checkpoint", uses.stored_sweep),
        ("size.checkpoint", uses.stored_sizing),
        ("later/whole.checkpoint", uses.stored_sweep),
        ("later/size.checkpoint", uses.stored_sizing),
        ("later/tune.checkpoint", tuned),
    ],
)
def test_an_old_checkpoint_keeps_its_lines_and_its_runs_are_made_again(name, command, whole, caplog):
    path = Path(name)
    lines = path.read_bytes().splitlines(keepends=True)
    kept = b"".join(line for line in lines[: None if whole else 2] if line.endswith(b"\n"))
    path.write_bytes(kept + b'{"run":')
    assert command(checkpoint=name) == command()
    assert caplog.text.count(MADE_AGAIN) == 1
    resumed = path.read_bytes()
    assert resumed.startswith(kept)
    # The second time, every run comes from what the first added.
    assert command(checkpoint=name) == command()
    assert caplog.text.count(MADE_AGAIN) == 1
    assert path.read_bytes() == resumed


@pytest.mark.parametrize("name", ["whole.checkpoint", "half.checkpoint", "later/whole.checkpoint"])
def test_an_old_checkpoint_resumes_from_its_own_inputs(name):
    expected = l2sim.repeat_sweep(Path(name).with_name("sweep.json"), workers=1).rows
    assert l2sim.repeat_sweep(name, checkpoint=name, workers=1).rows == expected
    again = l2sim.repeat_sweep(name, checkpoint=name, workers=1)
    assert again.rows == expected
    assert "4 of 4 runs came from the checkpoint." in again.notes


@pytest.mark.parametrize(
    ("gemm", "soc", "differs"), [(uses.GEMM, uses.CHIP, "shapes"), (uses.SMALL, "910B2", "socs")]
)
def test_an_old_checkpoint_of_another_study_is_refused_and_kept(gemm, soc, differs):
    before = Path("half.checkpoint").read_bytes()
    vary = {"l2_size": "2MiB,4MiB", "kernel.buffers": "1,2"}
    with pytest.raises(l2sim.InputError, match=f"differs in {differs};"):
        l2sim.sweep(gemm, vary, soc, kernel="kernel.toml", checkpoint="half.checkpoint")
    assert Path("half.checkpoint").read_bytes() == before


def test_another_version_with_the_same_model_keeps_the_runs():
    uses.stored_sweep(checkpoint="new")
    text = Path("new").read_text()
    Path("new").write_text(text.replace(f'"l2sim": "{l2sim.__version__}"', '"l2sim": "9.9"'))
    assert Path("new").read_text() != text
    assert "4 of 4 runs came from the checkpoint." in uses.stored_sweep(checkpoint="new").notes
