"""A launch that finds L2 full of another kernel's dirty lines."""

import pytest
from support import ROUND_CHIP

import l2sim
from l2sim import Gemm, Read

LINE, MIB = 512, 2**20
# Memory moves a line in 8 cycles, and a core in 4, so memory sets the pace.
CHIP = ROUND_CHIP.replace(l2_size="1MiB", l2_ways=16, memory_bandwidth="64GB/s", l2_index="modulo")
GEMM = Gemm(m=256, n=512, k=1024)


def read(lines, start, chip=CHIP, engine="event", bypass=False):
    return l2sim.replay([[Read(0, lines * LINE, bypass=bypass)]], chip, engine=engine, start=start)


@pytest.mark.parametrize("engine", ["event", "simpy"])
@pytest.mark.parametrize("policy", ["fetch", "around"])
@pytest.mark.parametrize(
    ("lines", "write_backs"), [(100, 100), (2048, 2048), (3000, 2048)], ids=["part", "all", "beyond"]
)
def test_each_miss_pushes_out_a_dirty_line_until_none_is_left(lines, write_backs, policy, engine):
    chip = CHIP.replace(l2_write_policy=policy)
    cold, dirty = (read(lines, start, chip, engine) for start in ("cold", "dirty"))
    assert (cold.cycles, dirty.cycles) == (8 * lines, 8 * (lines + write_backs))
    assert (dirty.memory_read_bytes, dirty.memory_write_bytes) == (lines * LINE, 0)


def test_a_hashed_l2_is_full_too():
    assert read(500, "dirty", CHIP.replace(l2_index="hashed")).cycles == 8 * 1000


def test_a_read_that_bypasses_l2_pushes_nothing_out():
    assert read(100, "dirty", bypass=True).cycles == 8 * 100


@pytest.mark.parametrize(
    "how", [{}, {"cache": "block"}, {"kernel": l2sim.load_kernel(offsets=(32, 0, 64))}], ids=str
)
def test_a_gemm_takes_longer_but_is_charged_only_its_own_bytes(how):
    chip = CHIP.replace(l2_size="4MiB")
    cold, dirty = (l2sim.simulate(GEMM, chip, start=start, **how) for start in ("cold", "dirty"))
    assert dirty.operands == cold.operands
    assert dirty.cache == how.get("cache", "line")
    assert dirty.cycles > 1.5 * cold.cycles


def test_each_link_of_a_chain_meets_the_dirty_lines_that_are_left():
    gemms, chip = [GEMM, Gemm(m=256, n=256, k=512)], CHIP.replace(l2_size="4MiB")
    cold, dirty = (l2sim.simulate_chain(gemms, chip, start=start) for start in ("cold", "dirty"))
    assert [link.operands for link in dirty] == [link.operands for link in cold]
    assert all(slow.cycles > fast.cycles for slow, fast in zip(dirty, cold, strict=True))


def test_the_dirty_lines_must_have_addresses():
    streams = [[Read(2**32 * LINE - MIB // 2, LINE)]]
    with pytest.raises(l2sim.InputError, match="start is dirty"):
        l2sim.replay(streams, CHIP, start="dirty")


def test_the_command_takes_a_dirty_start(cli):
    cold, dirty = (
        cli.json(f"simulate -m 128 -n 8192 -k 8192 --start {start}") for start in ("cold", "dirty")
    )
    assert dirty["time_us"] > 1.2 * cold["time_us"]
