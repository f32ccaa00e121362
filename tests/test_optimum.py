"""Belady's policy against every choice of victims, and the bound against Belady's on any order."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROUND_CHIP, SCHEDULES, counts_of, simulated, small_cases

import l2sim
from l2sim import Gemm, Read

MIB = 2**20


def fewest_misses(lines, ways):
    @cache
    def onward(place, held):
        if place == len(lines):
            return 0
        if lines[place] in held:
            return onward(place + 1, held)
        left = [held] if len(held) < ways else [held - {victim} for victim in held]
        return 1 + min(onward(place + 1, kept | {lines[place]}) for kept in left)

    return onward(0, frozenset())


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(1, 2), st.integers(1, 4))
def test_no_choice_of_victims_misses_less(lines, sets, ways):
    chip = ROUND_CHIP.replace(l2_sets=sets, l2_ways=ways, l2_replacement="belady")
    result = l2sim.replay([[Read(512 * line, 512) for line in lines]], chip)
    by_set = ([line for line in lines if line % sets == index] for index in range(sets))
    assert result.operands["data"].read_misses == sum(fewest_misses(trace, ways) for trace in by_set)


@settings(settings.get_profile("brief"))
@given(small_cases())
def test_belady_serves_every_access_and_misses_no_more_than_lru(case):
    soc, case["start"] = case["soc"].replace(l2_merging="wait", l2_write_policy="allocate"), "cold"
    lru, best = (simulated(case | {"soc": soc.replace(l2_replacement=name)}) for name in ("lru", "belady"))
    assert sum(counts_of(best)) == sum(counts_of(lru))
    assert counts_of(best)[1] <= counts_of(lru)[1]
    assert best.memory_read_bytes >= best.traffic_bound_bytes


def test_both_engines_time_the_optimum_alike():
    chip = l2sim.load_soc(cores=3, l2_sets=64, l2_ways=24, l2_replacement="belady")
    gemm = Gemm(m=512, n=1280, k=1024)
    fast, plain = (l2sim.simulate(gemm, chip, engine=engine, start="warm") for engine in ("event", "simpy"))
    assert (fast.time_us, fast.operands) == (plain.time_us, plain.operands)
    assert fast.time_us < l2sim.simulate(gemm, chip.replace(l2_replacement="lru"), start="warm").time_us


def test_belady_is_refused_where_it_is_no_optimum_or_too_long(cli):
    line = "simulate --set l2_replacement=belady"
    assert "l2_placement=home" in cli.error(f"{line} --soc H100 --tile 128x128x64 -m 256 -n 256 -k 256")
    assert "at most" in cli.error(f"{line} -m 32768 -n 32768 -k 32768")


def test_the_bound_by_hand():
    gemm = Gemm(m=1024, n=2048, k=512)
    assert l2sim.simulate(gemm, engine="analytic").traffic_bound_bytes == 3 * MIB
    assert l2sim.simulate(gemm, engine="analytic", start="warm").traffic_bound_bytes == 0
    # With 1 MiB held and 1 fetched, 1024 rows meet 1024 columns. One more tile of 128 x 256 is under way.
    tight = ROUND_CHIP.replace(l2_sets=256, l2_ways=8)
    stretches = -(-(8192 * 8192 + 32768) // (1024 * 1024 + 32768))
    found = l2sim.simulate(Gemm(m=8192, n=8192, k=512), tight, engine="analytic").traffic_bound_bytes
    assert found == stretches * MIB


@given(small_cases())
def test_no_run_reads_less_than_the_bound(case):
    result = simulated(case)
    assert result.memory_read_bytes >= result.traffic_bound_bytes


@pytest.mark.slow
@settings(settings.get_profile("brief"))
@given(SCHEDULES["n-group"] | SCHEDULES["l2-split"], st.integers(1, 4), st.sampled_from([None, "a"]))
def test_the_bound_is_far_above_first_reads_and_still_below_the_optimum(schedule, cores, resident):
    chip = ROUND_CHIP.replace(cores=cores, l2_sets=1, l2_ways=512, l1_size="128KiB", l2_replacement="belady")
    kernel = l2sim.load_kernel(tile="32x32x256", l0_depth=64, buffers=1, resident=resident)
    best = simulated({"gemm": Gemm(m=2048, n=2048, k=256), "soc": chip}, schedule=schedule, kernel=kernel)
    assert best.memory_read_bytes >= best.traffic_bound_bytes >= (2 if resident else 4) * MIB


def test_attentions_bound_is_its_inputs():
    result = l2sim.simulate(l2sim.Attention(heads=4, kv_heads=2, length=1024, head_dim=128))
    assert result.memory_read_bytes == result.traffic_bound_bytes == (4 + 2 + 2) * 1024 * 128 * 2


def test_the_pictures_show_the_figures():
    result = l2sim.simulate(Gemm(m=1536, n=1280, k=1024), l2sim.load_soc(cores=3, l2_sets=64, l2_ways=24))
    bars = l2sim.plot(result, "optimum")
    lru_mib, best_mib = np.sum([[bar.get_width() for bar in row] for row in bars.containers], axis=0)
    assert lru_mib * MIB == result.memory_read_bytes > best_mib * MIB
    assert bars.lines[0].get_xdata()[0] * MIB == result.traffic_bound_bytes
    steps = l2sim.plot(result, "reuse")
    assert steps.patches[0].get_data().values.sum() == pytest.approx(80)  # A is read by five columns of tiles
