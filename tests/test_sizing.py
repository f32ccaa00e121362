import pytest
from internals import MIB, Study, Totals
from support import ROUND_CHIP

import l2sim

GEMM = l2sim.Gemm(m=1024, n=2048, k=1024)
CHIP = ROUND_CHIP.replace(cores=4, l2_size="12MiB", memory_bandwidth="100GB/s")
COMMAND = "size -m 1024 -n 2048 -k 1024 --set l2_size=12MiB --set cores=4 --engine analytic"


def loss(**changes):
    return l2sim.simulate(GEMM, CHIP.replace(**changes)).time_us / l2sim.simulate(GEMM, CHIP).time_us - 1


def test_the_answers_pass_and_all_smaller_ones_fail():
    sizing = l2sim.size(GEMM, CHIP, within="5%", find="l2,bandwidth", retune=False)
    for key, trials, answer in (
        ("l2_size", sizing.l2_trials, sizing.smallest_l2),
        ("memory_bandwidth", sizing.bandwidth_trials, sizing.least_bandwidth),
    ):
        *smaller, last = (loss(**{key: getattr(trial, key)}) for trial in trials[: trials.index(answer) + 1])
        assert min(smaller) > 0.05 >= last == answer.loss


def test_time_need_not_fall_as_l2_grows(monkeypatch, cli):
    times_us = {1: 200.0, 2: 102.0, 3: 150.0, 4: 150.0, 5: 150.0, 6: 101.0, 12: 100.0}

    def evaluate(self, point, *rest):
        return Totals({"default": times_us[point.get("l2_size", 12 * MIB) // MIB]})

    monkeypatch.setattr(Study, "evaluate", evaluate)
    found = cli.json(COMMAND, "--l2-sizes", "12MiB,1MiB:6MiB:1MiB")
    assert (found["smallest_l2"]["l2_size"], found["steady_l2"]["l2_size"]) == (2 * MIB, 6 * MIB)
    assert "All pass from 6 MiB" in cli.text(COMMAND, "--l2-sizes", "1MiB:6MiB:1MiB")
    assert "none up to 5 MiB passes" in cli.text(COMMAND, "--l2-sizes", "3MiB,5MiB")


def test_a_fixed_schedule_asks_for_more_l2_than_a_retuned_one():
    fixed, retuned = (
        l2sim.size(GEMM, CHIP, "n-group:width=8", within="20%", retune=retune, engine="analytic").smallest_l2
        for retune in (False, True)
    )
    assert retuned.l2_size < fixed.l2_size


def test_the_frontier_is_that_of_the_whole_grid():
    sizes, rates = [MIB, 8 * MIB, 12 * MIB], "10GB/s:110GB/s:10GB/s"
    options = {"retune": False, "engine": "analytic"}
    sizing = l2sim.size(GEMM, CHIP, find="frontier", l2_sizes=sizes, bandwidths=rates, **options)
    grid = l2sim.sweep(GEMM, {"l2_size": sizes, "memory_bandwidth": rates}, CHIP, **options).to_frame()
    least = grid[grid.time_us <= 1.03 * sizing.reference_time_us].groupby("l2_size").memory_bandwidth.min()
    assert {
        trial.l2_size: trial.memory_bandwidth for trial in sizing.frontier if trial.passes
    } == least.to_dict()
    assert [trial.passes for trial in sizing.frontier] == [False, True, True]


@pytest.mark.parametrize(
    ("starved", "resource"),
    [({"memory_bandwidth": "1GB/s"}, "memory_bandwidth"), ({"macs_fp16": 16, "cores": 32}, "macs_fp16")],
)
def test_a_starved_resource_is_worth_a_fifth_of_the_time(starved, resource):
    upgrades = l2sim.size(GEMM, CHIP.replace(**starved), find="upgrade", retune=False).upgrades
    gains = {upgrade.resource: upgrade.gain for upgrade in upgrades}
    assert gains[resource] == pytest.approx(1 - 1 / 1.25, abs=0.01) == upgrades[0].gain
    assert gains["store_bytes_per_cycle"] < 0.01


def test_another_chip_as_the_reference_can_ask_for_more_than_the_chip_has():
    faster = CHIP.replace(name="faster", memory_bandwidth="150GB/s")
    sizing = l2sim.size(GEMM, CHIP, find="bandwidth", reference=faster, within=0, retune=False)
    assert (sizing.reference, sizing.least_bandwidth.memory_bandwidth) == ("faster", 150e9)


def test_with_the_spread_a_size_must_pass_under_every_assumption():
    usual, careful = (l2sim.size(GEMM, CHIP, retune=False, spread=spread) for spread in (False, True))
    extra = [b.loss - a.loss for a, b in zip(usual.l2_trials, careful.l2_trials, strict=True)]
    assert min(extra) >= 0
    assert max(extra) > 0.05


def test_the_command_answers_every_question_and_resumes(cli, tmp_path, monkeypatch):
    arguments = "--find", "all", "--no-retune", "--checkpoint", tmp_path / "saved"
    text = cli.text(COMMAND, *arguments)
    for heading in ("Smallest L2:", "Least bandwidth:", "Frontier:", "Worth most to raise"):
        assert heading in text
    monkeypatch.delattr(Study, "evaluate")
    assert cli.text(COMMAND, *arguments) == text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--within 3", "such as 3%"),
        ("--within -1%", "within is"),
        ("--within nan", "within is"),
        ("--find cores", "find is"),
        ("--l2-sizes 0", "l2_size is"),
        ("--reference 910X", "unknown soc"),
        ("--tile 512x512x512", "512x512"),
        ("--schedules all --no-retune", "--no-retune"),
        ("--plot x.png --picture frontier", "--find"),
    ],
)
def test_bad_input_is_named(cli, arguments, words):
    assert words in cli.error(f"{COMMAND} {arguments}")
