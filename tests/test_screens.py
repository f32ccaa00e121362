"""The screens of `tune` and `simulate`: what they show by default, what --verbose adds, and the next step."""

import csv
import re
import shlex
import sys
from pathlib import Path

import pytest

SPILLING = "-m 1024 -n 7168 -k 8192 --soc 910B4 --engine analytic"
SMALL_TILES = "--tiles -m 256 -n 2048 -k 4096 --vary tile_n=128,256 --vary tile_k=256 --engine analytic"
ATTENTION = "--attention heads=8,length=2048,causal=true"
MODEL = "--shapes qwen3-8b --tokens 4 --requests 4 --tensor-parallel 8"
# Each command has some words that only --verbose prints.
DETAILS = {
    f"tune {SPILLING} --schedule row-major": "No order can save",
    "tune -m 16 -n 4096 -k 4000 --kernel catlass --dtype int8 --engine analytic": "To give this answer",
    f"tune {SMALL_TILES}": "ruled out by",
    f"tune {ATTENTION}": "sawtooth:",
    f"tune {MODEL} --kernel catlass --engine analytic": "using MatmulKernel",
    f"simulate {SPILLING}": "compulsory reads",
    f"simulate {ATTENTION}": "cores load",
    f"simulate {MODEL} --context 512": "Padding adds",
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def part(text, label):
    """Return the paragraph beside a label at the end of a screen, as one line."""
    (paragraph,) = re.findall(rf"^{label} +(.*(?:\n +.*)*)", text, flags=re.MULTILINE)
    return " ".join(paragraph.split())


def suggested(text):
    """Return the arguments of the command that a screen suggests."""
    (line,) = re.findall(r"^ +l2sim (.*)", text, flags=re.MULTILINE)
    return shlex.split(line)


@pytest.mark.parametrize("command", DETAILS)
def test_a_screen_is_short_and_verbose_adds_the_details(cli, command):
    text, verbose = cli.text(command), cli.text(f"{command} --verbose")
    for screen in (text, verbose):
        assert re.findall(r"^(Cause|How sure|Next step) ", screen, re.MULTILINE) == [
            "Cause",
            "How sure",
            "Next step",
        ]
    assert len(text.splitlines()) <= (32 if MODEL in command else 25)
    assert "mte2" not in text
    assert DETAILS[command] not in " ".join(text.split())
    assert DETAILS[command] in " ".join(verbose.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"tune {SPILLING} --schedule row-major", "confirm --write-candidates"),
        (
            f"tune {SPILLING} --schedule row-major --b-layout nz --set kernel.framework=none --split-k 1",
            "confirm kernel.split_k=1",
        ),
        ("tune -m 256 -n 512 -k 256 --engine analytic", "tune --tiles"),
        (
            "tune -m 512 -n 1024 -k 1024 --kernel cann --set kernel.block_dim=8 --engine analytic",
            "tune catlass",
        ),
        (f"tune {SMALL_TILES}", "advise"),
        (f"tune {ATTENTION}", "simulate --verbose"),
        (f"tune {ATTENTION} --schedule row-major --start warm", "order"),
        (f"tune {MODEL} --engine analytic", "tune catlass"),
        (
            f"simulate {SPILLING} --bias --set l2_size=48MiB --set cores=16",
            "tune --bias l2_size=48MiB cores=16",
        ),
        ("simulate --group-rows 30,0,9 -n 512 -k 512 --kernel catlass --engine analytic", "advise 30,0,9"),
        ("simulate -m 256 -n 512 -k 512 --kernel cann --soc 950PR_9589", "tune catlass 950PR_9589"),
        ("simulate --attention heads=8,length=1,kv_length=512 --kv-dtype int8", "tune"),
        (f"simulate {MODEL} --context 512 --kv-dtype int8", "tune --requests"),
    ],
)
def test_the_suggested_command_keeps_the_users_flags_and_runs(cli, command, expected):
    arguments, (name, *kept) = suggested(cli.text(command)), expected.split()
    assert arguments[0] == name
    assert set(kept) <= set(arguments)
    cli.text("", *arguments)


def test_a_larger_gain_is_the_next_step_and_its_command_shows_that_gain(cli):
    command = "tune -m 16 -n 4096 -k 4000 --kernel catlass --dtype int8 --b-layout kn"
    text, other = cli.text(command), cli.json(command)["other_gains"][0]
    assert f"{other['gain']:.1%}" in part(text, "Next step")
    assert suggested(text).count("--b-layout") == 1
    assert cli.json("", *suggested(text))["time_us"] == other["time_us"]


def test_a_filled_in_shortlist_is_what_the_next_step_reads(cli):
    path = Path("my runs.csv")
    text = cli.text(f"tune {SPILLING} --schedule row-major --shortlist", path)
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    rows = [row | {"time_us": row["predicted_us"]} for row in csv.DictReader(lines)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    cli.text("", *suggested(text))


def test_the_table_of_times_has_no_row_twice(cli):
    assert cli.text(f"tune {SPILLING} --schedule row-major --verbose").count("row by row") == 1
    assert "row by row" in cli.text(f"tune {SPILLING} --verbose")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (SPILLING, "limited by loading into L1 (MTE2)"),
        (f"{SPILLING} --schedule row-major", "limited by the memory's bandwidth"),
        (f"{SPILLING} --schedule row-major", "against a lower bound of 128 MiB"),
        ("-m 2048 -n 3072 -k 4096 --set macs_fp16=1024", "limited by multiplying on the cube"),
        ("-m 16 -n 4096 -k 4096 --dtype w8a16", "limited by work on the vector cores"),
        ("-m 16 -n 16 -k 64", "fixed cost of a launch"),
        ("-m 128 -n 1024 -k 8192", "Only 4 of the 24 cores have work"),
        ("-m 512 -n 2048 -k 2048 --set kernel.buffers=1 --set kernel.l0_buffers=1", "wait for one another"),
    ],
)
def test_simulate_says_in_words_what_limits_the_time(cli, flags, words):
    assert words in part(cli.text(f"simulate {flags}"), "Cause")


def test_a_replay_speaks_of_counts_and_not_of_time(cli):
    Path("trace.csv").write_text("address\n0\n4096\n0\n")
    text = cli.text("simulate --replay trace.csv")
    assert "3 reads of L2, of which 2 miss" in part(text, "Cause")
    assert "Read the counts" in part(text, "How sure")
    cli.text("simulate --replay trace.csv", *re.findall(r"--set \w+=\w+", part(text, "Next step"))[0].split())


def test_a_long_dispatch_table_is_summarised(cli):
    command = (
        "tune -m 1:2048 -n 3072 -k 4096 --soc 910B4 --kernel catlass --start cold-weights --engine analytic"
    )
    command += " --workers 1 --checkpoint runs.jsonl"
    count = len(cli.json(command)["ranges"])
    text, verbose = cli.text(command), cli.text(f"{command} --verbose")
    assert f"list all {count} ranges" in text
    assert "using BlockScheduler" in text
    assert len(re.findall(r"\d  kernel \d", verbose)) == count


def test_notes_on_single_shapes_wait_for_verbose_unless_they_stop_a_build(cli):
    Path("shapes.csv").write_text("name,m,n,k\nup,1024,2048,2048\ndown,100,2048,256\nthin,128,256,4096\n")
    command = "tune --shapes shapes.csv --engine analytic"
    notes, text = cli.json(command)["notes"], " ".join(cli.text(command).split())
    (shown,) = [note for note in notes if note in text]
    assert "divisible by 128" in shown
    assert f"see {len(notes) - 1} notes" in text
    verbose = " ".join(cli.text(f"{command} --verbose").split())
    assert [verbose.count(note) for note in notes] == [1] * len(notes)


def test_a_narrow_terminal_cuts_no_number(cli, monkeypatch):
    command = f"simulate {MODEL} --context 512"
    numbers = re.findall(r"\d[\d,.]*", cli.text(command).partition("operator")[2].partition("Cause")[0])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    narrow = cli.text(command)
    assert set(numbers) <= set(re.findall(r"\d[\d,.]*", narrow))
