"""Streams and chains go through a study as a GEMM does."""

import json
from dataclasses import asdict

import internals
import pytest

import l2sim
from l2sim import Chain, Gemm, Read, Write

CHIP = l2sim.load_soc(cores=4)
UP, DOWN = Gemm(m=512, n=2048, k=512), Gemm(m=512, n=512, k=2048)
SIZES = ["1MiB", "16MiB"]


def streams():
    """Two cores read 2 MiB twice, and a third writes."""
    twice = [Read(block * 2**16, 2**16, operand="x") for block in [*range(32)] * 2]
    return [twice, twice[::-1], [Write(2**30, 512, rows=4, pitch_bytes=1024, operand="y")]]


def test_streams_are_swept_as_replay_runs_them(tmp_path):
    swept = l2sim.sweep(streams(), {"l2_size": SIZES}, CHIP)
    replays = [l2sim.replay(streams(), CHIP.replace(l2_size=size)) for size in SIZES]
    for key in ("time_us", "l2_read_hit_rate", "memory_read_bytes", "memory_write_bytes"):
        assert [row[key] for row in swept.rows] == [getattr(result, key) for result in replays]
    assert swept.rows[0]["memory_read_bytes"] > swept.rows[1]["memory_read_bytes"] == 2**21
    assert l2sim.sweep(map(iter, streams()), {"l2_size": SIZES}, CHIP) == swept
    swept.save(tmp_path / "streams.json")
    assert l2sim.repeat_sweep(tmp_path / "streams.json") == swept


def test_warm_streams_find_their_own_lines():
    cold, warm, rotating = l2sim.sweep(streams(), {"start": "cold,warm,rotating"}, CHIP).rows
    assert (cold["memory_read_bytes"], warm["memory_read_bytes"]) == (2**21, 0)
    assert rotating["memory_read_bytes"] == cold["memory_read_bytes"]


def test_long_streams_resume_but_are_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(internals.streams, "MAX_RECORDED_ACCESSES", 10)
    path = tmp_path / "saved"
    l2sim.sweep(streams(), {"l2_size": SIZES}, CHIP, checkpoint=path)
    assert "2 of 2 runs" in l2sim.sweep(streams(), {"l2_size": SIZES}, CHIP, checkpoint=path).notes[-1]
    with pytest.raises(l2sim.InputError, match="differs in shapes"):
        l2sim.sweep(streams()[::-1], {"l2_size": SIZES}, CHIP, checkpoint=path)
    with pytest.raises(l2sim.InputError, match="are not recorded"):
        l2sim.repeat_sweep(path)


@pytest.mark.parametrize("start", ["cold", "rotating"])
def test_a_chain_is_swept_as_the_sum_of_its_links(tmp_path, start):
    swept = l2sim.sweep(Chain([UP, DOWN]), {"l2_size": SIZES}, CHIP, start=start)
    for row, size in zip(swept.rows, SIZES, strict=True):
        links = l2sim.simulate_chain([UP, DOWN], CHIP.replace(l2_size=size), start=start)
        assert row["time_us"] == pytest.approx(sum(link.time_us for link in links))
        assert row["memory_read_bytes"] == sum(link.memory_read_bytes for link in links)
    apart = l2sim.sweep([UP, DOWN], {"l2_size": SIZES}, CHIP, start=start)
    assert apart.rows[1]["memory_read_bytes"] - swept.rows[1]["memory_read_bytes"] == 512 * 2048 * 2
    swept.save(tmp_path / "chain.csv")
    assert l2sim.repeat_sweep(tmp_path / "chain.csv") == swept


def test_chains_and_streams_can_be_sized():
    assert l2sim.size(streams(), CHIP, l2_sizes="1MiB,4MiB,8MiB", within=0).smallest_l2.l2_size == 2**22
    sizing = l2sim.size(Chain([UP, DOWN]), CHIP, l2_sizes=SIZES, find="l2,upgrade")
    assert sizing.l2_trials[-1].passes
    assert "macs_fp16" in {upgrade.resource for upgrade in sizing.upgrades}


@pytest.mark.parametrize(
    ("workload", "arguments", "words"),
    [
        (streams(), {"vary": {"tile_m": [64]}}, "has no kernel to vary"),
        (streams(), {"vary": {"schedule": ["spmd"]}}, "has no schedule to vary"),
        (streams(), {"vary": {"cores": [2]}}, "limits are 2 streams"),
        (streams(), {"engine": "analytic"}, "only single GEMMs"),
        (Chain([UP, DOWN]), {"engine": "analytic"}, "only single GEMMs"),
        (Chain([UP, UP]), {}, "is not the input of GEMM 2"),
        (Chain([UP, DOWN]), {"kernel": l2sim.load_kernel(separate="bias")}, "cannot have separate"),
    ],
)
def test_what_a_case_lacks_is_refused(workload, arguments, words):
    with pytest.raises(l2sim.InputError, match=words):
        l2sim.sweep(workload, **{"vary": {"cores": [4]}} | arguments)


@pytest.mark.parametrize("gemms", [[], [UP, "down"]])
def test_a_chain_holds_only_gemms(gemms):
    with pytest.raises(l2sim.InputError, match="at least one Gemm"):
        Chain(gemms)


def test_the_fields_of_a_replay_are_json_data():
    result = l2sim.replay([[l2sim.Read(0, 4096)]])
    assert json.loads(json.dumps(asdict(result)))["time_us"] == result.time_us
