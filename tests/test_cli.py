"""The command line's contract: JSON keys, exit codes and one-line errors."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import internals
import pytest
from internals import COMMANDS, output

import l2sim

SIZES = "-m 1024 -n 2048 -k 1024"


def test_tune_json(cli):
    found = cli.json(f"tune {SIZES}")
    for candidate in (found["recommended"], found["recipe"], *found["candidates"]):
        assert candidate["schedule"] == f"n-group:width={candidate['width']}"
        assert (candidate["tile"], candidate["time_us"]) == ("128x256x256", candidate["times_us"]["default"])
    again = cli.json(f"simulate {SIZES} --schedule", found["recommended"]["schedule"])
    assert again["time_us"] == found["recommended"]["time_us"]


def test_tune_over_all_families_prints_no_other_frameworks_lines(cli):
    text = cli.text(f"tune {SIZES} --schedules all")
    assert "zigzag bands of" in text
    assert "GemmIdentityBlockSwizzle" not in text


def test_simulate_json_is_the_librarys_result(cli):
    flags = "--dtype int8 --b-layout kn --bias --soc 910B4 --set l2_size=3MiB"
    flags += " --set kernel.buffers=1 --tile 128x128x256"
    found = cli.json(f"simulate {SIZES} {flags} --kernel catlass --bypass c --start warm --l2-capacity 0.5")
    result = l2sim.simulate(
        l2sim.Gemm(m=1024, n=2048, k=1024, dtype="int8", b_layout="kn", bias=True),
        l2sim.load_soc("910B4", l2_size="3MiB"),
        kernel=l2sim.load_kernel("catlass", buffers=1, tile="128x128x256", bypass="c"),
        start="warm",
        l2_capacity=0.5,
    )
    for key in (
        "time_us",
        "tflops",
        "tiles",
        "l2_read_hit_rate",
        "memory_read_bytes",
        "memory_write_bytes",
        "bottleneck",
    ):
        assert found[key] == getattr(result, key)


def test_simulate_for_people(cli):
    text = cli.text(f"simulate {SIZES} --per-core")
    assert "(simulated)" in text
    assert text.partition("\n\nCause")[0].splitlines()[-1].split()[0] == "23"


def test_recipe(cli):
    found = cli.json(f"recipe {SIZES}")
    assert (found["swizzle_count_n"], found["block_dim"], found["safety_ratio"]) == (5, 24, 0.7)
    assert "0.70 x 192 MiB" in cli.text(f"recipe {SIZES} --verbose")


def test_order_takes_any_tile_and_lists_idle_cores(cli):
    assert cli.json("order -m 2048 -n 1024 --tile 1024x1024 --set cores=3")["cores"] == [
        [[0, 0, 0]],
        [[0, 1, 0]],
        [],
    ]
    assert "core 0: A[0:128,0:256] B[0:256,0:256] C[0:128,0:256]" in cli.text(
        "order -m 128 -n 256 --accesses"
    )


def test_groups_as_sizes_or_as_tilelangs_layout(cli):
    command = "order -n 256 --schedule tilelang"
    assert cli.json(f"{command} --group-rows 300,0,100") == cli.json(
        f"{command} --grouped-layout 300,512,612"
    )


def test_socs_shows_sources(cli):
    assert "Ascend950DT_9591" in cli.text("socs")
    assert "hicann/runtime" in cli.text("socs 910B2 --verbose")
    ways = cli.json("socs 910B2")["figures"]["l2_ways"]
    assert (ways["value"], ways["status"]) == (24, "documented")


def test_users_text_is_not_markup(cli):
    assert "[red]x\\x1b[2J" in cli.text("socs 910B2 --set", "name=[red]x\x1b[2J")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("simulate -m 0 -n 8 -k 8", "m is '0'; it must be a whole number from 1"),
        ("simulate -m -5 -n 8 -k 8", "m is '-5'"),
        ("tune -m 8 -n abc -k 8", "n is 'abc'"),
        ("tune -m 8 -k 8", "no value for n"),
        (f"tune {SIZES} --soc Ascend901B2", "did you mean Ascend910B2"),
        (f"tune {SIZES} --tile 128x256x1024", "needs 1.5 MiB of L1"),
        (f"simulate {SIZES} --tile 256x256x64", "needs 256 KiB of L0C"),
        (f"simulate {SIZES} --tile 128", "MxNxK"),
        (f"simulate {SIZES} --dtype fp8", "which Ascend910B2 lacks"),
        (f"simulate {SIZES} --set coers=3", "did you mean cores"),
        (f"simulate {SIZES} --set kernel.bufers=3", "did you mean buffers"),
        (f"simulate {SIZES} --set l2_size=96Mi", "with a unit such as MiB"),
        (f"simulate {SIZES} --split-k 5", "at most the number of K panels, 4"),
        (f"simulate {SIZES} --l2-capacity 70", "a number from 0.001 to 1"),
        (f"simulate {SIZES} --engine fast", "one of"),
        (f"simulate {SIZES} --soc 950PR_9599 --assume other-memory", "only one memory bandwidth"),
        (f"simulate {SIZES} --soc 910A --bypass a", "cannot bypass"),
        (f"simulate {SIZES} --soc missing.toml", "cannot read missing.toml"),
        ("simulate -m 16000000 -n 16000000 -k 8", "the limit is"),
        ("tune", "give -m, -n and -k"),
        ("tuen", "No such command 'tuen'"),
        (f"tune {SIZES} --json --nope", "(see `l2sim tune --help`)"),
        (f"tune {SIZES} --workers many", "--workers"),
        (f"tune {SIZES} --soc", "--soc"),
        ("calibrate", "Missing argument"),
        ("socs 910B2 --soc 910B4", "given twice"),
        ("socs --soc=", "unknown soc ''"),
        (f"order {SIZES} --plot=", "must end in"),
        ("recipe -m 1000 -n 1024 -k 1024", "would not build"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, command, message):
    assert message in cli.error(command)


def test_notes_do_not_wrap_inside_a_flag(capsys):
    output.say_notes(["--assume safe-capacity " * 40])
    assert not any(line.endswith("-") for line in capsys.readouterr().out.splitlines())


def test_no_arguments_lists_the_commands(cli):
    assert "calibrate" in cli.text("")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(cli, command):
    assert f"Example: l2sim {command}" in cli.text(f"{command} --help")


@pytest.mark.parametrize("command", ["socs 910B2", f"recipe {SIZES} --json", "order -m 65536 -n 65536"])
def test_a_closed_pipe_ends_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with os.fdopen(writer, "w") as closed:
        run = [sys.executable, "-m", "l2sim", *command.split()]
        assert subprocess.run(run, stdout=closed, stderr=subprocess.PIPE, env=environment).stderr == b""


def test_ctrl_c_exits_130_in_silence(cli, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(l2sim, "simulate", interrupted)
    assert cli.run(f"simulate {SIZES}") == (130, "", "")


@pytest.mark.parametrize(("total", "told"), [(20, ""), (100, "Roughly 2 min to go. Hurry.\n")])
def test_a_long_wait_is_announced_once(capsys, monkeypatch, total, told):
    now = [0]
    monkeypatch.setattr(output, "monotonic", lambda: now[0])
    with output.progress_bar("Working", "Hurry.") as progress:
        for done in range(total):
            now[0] = 60 + done  # a minute of compiling, then a step a second
            progress(done, total)
    assert tuple(capsys.readouterr()) == ("", told)


def test_no_time_is_named_for_work_whose_total_grows(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr(output, "monotonic", lambda: now[0])
    with output.progress_bar("Working") as progress:
        for done in range(100):
            now[0] = done
            progress(done, 1000 + done // 10)
    assert tuple(capsys.readouterr()) == ("", "This is taking a while: 30 simulations are done so far.\n")


def test_a_long_simulation_names_the_quick_engine(cli, monkeypatch):
    monkeypatch.setattr(output, "_LONG_SECONDS", -1)
    code, out, err = cli.run(f"simulate {SIZES} --json")
    assert (code, out[0]) == (0, "{")
    assert "add --engine analytic" in err


def test_size_says_when_its_answer_barely_passes(cli):
    command = f"size {SIZES} --engine analytic --l2-sizes 192MiB --workers 1 --within"
    assert "only just passes" in cli.text(command, "0.5%")
    assert "only just passes" not in cli.text(command, "5%")


def test_scores_explain_their_columns_and_drop_empty_ones(cli, tmp_path):
    (tmp_path / "times.csv").write_text("m,n,k,time_us\n512,512,512,20\n")
    text = cli.text("validate --verbose", tmp_path / "times.csv")
    assert "is the mean error of a plain roofline" in " ".join(text.split())
    assert "pairs" not in text


def test_validate_alone_scores_the_installed_measurements(cli, monkeypatch):
    """Every source is read, but only one is simulated. test_published.py holds the errors of others."""
    monkeypatch.setattr(internals.published, "is_slow", lambda row: row.source != "catlass_pairs")
    rows = cli.json("validate")["rows"]
    assert len({row["source"] for row in rows}) > 20
    assert {row["source"] for row in rows if row["predicted_us"]} == {"catlass_pairs"}
    text = " ".join(cli.text("validate --verbose").split())
    assert "these errors flatter the model" in text
    assert "it takes minutes to simulate" in text


def test_calibrate_says_when_the_preset_predicts_better(cli, tmp_path):
    def screen(*slowdowns):
        gemms = [l2sim.Gemm(m=512, n=512, k=k) for k in (1024, 2048)]
        rows = [
            f"512,512,{gemm.k},{l2sim.simulate(gemm).time_us * slowdown}"
            for gemm, slowdown in zip(gemms, slowdowns, strict=True)
        ]
        (tmp_path / "times.csv").write_text("\n".join(["m,n,k,time_us", *rows]))
        return cli.text("calibrate", tmp_path / "times.csv", "-o", tmp_path / "board.toml")

    assert "keep the preset" in screen(1.2, 0.8)
    assert "Use it with --soc" in screen(1.2, 1.2)


@pytest.mark.parametrize("command", ["--help", f"recipe {SIZES}", "socs"])
def test_quick_commands_import_nothing_heavy(command):
    run = [sys.executable, "-X", "importtime", "-m", "l2sim", *command.split()]
    imports = subprocess.run(run, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "l2sim.cli.main" in imported
    assert not imported & {"numba", "pandas", "matplotlib", "scipy"}


def test_a_simulation_loads_neither_other_commands_nor_the_compiler():
    code = f"import sys; from l2sim.cli.main import main\ntry: main({f'simulate {SIZES}'.split()})\n"
    run = [sys.executable, "-c", code + "finally: print(*sys.modules)"]
    subprocess.run(run, capture_output=True, check=True)  # this one may have to compile
    imported = set(subprocess.run(run, capture_output=True, text=True, check=True).stdout.split())
    assert "l2sim.engines.event" in imported
    assert not imported & {
        "l2sim.search.tuning",
        "l2sim.measuring.validation",
        "l2sim.search.studies",
        "l2sim.readers",
        "l2sim.problems.llms",
        "scipy.linalg",
    }


def test_type_checkers_see_the_names_that_are_exported():
    source = Path(l2sim.__file__).read_text(encoding="utf-8")
    declared = re.findall(r"^    from (\S+) import (\w+) as", source, re.MULTILINE)
    assert sorted(name for _, name in declared) == l2sim.__all__
    assert set(l2sim.__all__) <= set(dir(l2sim))
    assert all(getattr(l2sim, name) is getattr(import_module(module), name) for module, name in declared)
