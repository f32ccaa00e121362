"""These tests check the host's kernel and model, and the table that drives every device kernel.

None of them depends on how fast the machine is.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from l2sim_kernels import host
from l2sim_kernels.host_model import fit_host, host_soc
from l2sim_kernels.host_system import SharedCache, last_level_cache
from l2sim_kernels.table import COLUMNS, SPOILT, table_of
from support import SCHEDULES

import l2sim
from l2sim.devices import GemmCase

MIB = 2**20
TWO_THREADS = min(2, len(last_level_cache().cpus))


@pytest.fixture
def small_host(monkeypatch):
    """Give the host so small a usable cache that a whole run is quick, and skip flushing it."""
    monkeypatch.setattr(host.Host, "_usable_bytes", MIB)
    monkeypatch.setattr(host.Host, "flush", lambda self: None)


def plan_for(gemm, schedule, cores, **kernel):
    device = host.Host()
    return GemmCase.of(
        gemm, host_soc("host", cores, MIB), schedule, device.kernel("fp32").replace(**kernel)
    ).plan


@st.composite
def problems(draw):
    side, groups = st.integers(1, 11), st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(any)
    sizes = draw(
        st.fixed_dictionaries({"m": side, "k": st.integers(1, 90), "batch": st.integers(1, 2)})
        | st.fixed_dictionaries({"group_rows": groups, "k": st.integers(1, 90)})
        | st.fixed_dictionaries({"m": side, "group_depths": groups})
    )
    return l2sim.Gemm(
        n=draw(side), dtype="fp32", alignment=192, ldc=draw(st.sampled_from([None, 13])), **sizes
    )


@pytest.mark.slow
@settings(max_examples=60)
@given(
    problems(), st.one_of(*SCHEDULES.values()), st.sampled_from(["2x2x16", "3x4x32", "1x1x7"]), st.booleans()
)
def test_the_host_kernel_multiplies(gemm, schedule, tile, shuffle_k):
    bench = host.Host(TWO_THREADS).load(gemm, "cold", 0)
    plan = plan_for(gemm, schedule, TWO_THREADS, tile=tile, shuffle_k=shuffle_k)
    assert bench.error(bench.prepare(plan)) < 1e-4
    if gemm.is_plain:
        (a,), (b,) = bench._inputs
        np.testing.assert_allclose(bench._c[0, :, : gemm.n], a @ b.T, atol=1e-4)
        assert (bench._c[0, :, gemm.n :] == SPOILT).all()


def test_the_check_sees_a_tile_that_was_never_written():
    gemm = l2sim.Gemm(m=4, n=4, k=8, dtype="fp32")
    bench = host.Host().load(gemm, "cold", 0)
    assert bench.error(bench.prepare(plan_for(gemm, "row-major", 1))) < 1e-5
    assert bench.error(bench.prepare(plan_for(gemm.replace(m=2), "row-major", 1))) > 1


def test_a_table_worked_by_hand():
    gemm = l2sim.Gemm(m=3, n=4, k=40, dtype="fp32")
    table = table_of(plan_for(gemm, "row-major", 3, tile="2x2x16", shuffle_k=True))
    assert COLUMNS == (
        "group",
        "row_begin",
        "row_end",
        "col_begin",
        "col_end",
        "k_begin",
        "k_end",
        "first_panel",
    )
    assert table.starts.tolist() == [0, 2, 3, 4]
    assert table.items.tolist() == [
        [0, 0, 2, 0, 2, 0, 40, 0],
        [0, 2, 3, 2, 4, 0, 40, 0],
        [0, 0, 2, 2, 4, 0, 40, 1],
        [0, 2, 3, 0, 2, 0, 40, 2],
    ]
    assert [table.alignment(axis) for axis in ("row", "col", "k")] == [1, 2, 8]
    assert table_of(plan_for(gemm, "triton", 3)).programs == 4


def test_the_fit_finds_a_known_host(small_host):
    device = host.Host()
    first = host_soc("host", 1, 4 * MIB)
    true = first.replace(l2_size=3 * MIB, load_bytes_per_cycle=50, miss_cycles=900)
    device._usable_bytes, kernel = 4 * MIB, device.kernel("fp32")
    gemm, schedules = device.calibration(kernel)[0]
    timed = [
        (GemmCase.of(gemm, first, name, kernel), l2sim.simulate(gemm, true, name, kernel=kernel).time_us)
        for name in schedules
    ]
    fitted = fit_host(first, timed, reported_bytes=32 * MIB)
    for name in ("l2_size_bytes", "load_bytes_per_cycle", "miss_cycles"):
        assert getattr(fitted, name) == pytest.approx(getattr(true, name), rel=0.1)
    assert fitted.origins["l2_size"].status == "fitted"


def test_a_whole_run_with_no_flag(small_host, cli, tmp_path):
    affinity = getattr(os, "sched_getaffinity", lambda _: None)
    before = affinity(0)
    result = cli.json(
        f"confirm --device cpu --rounds 5 --threads {TWO_THREADS} --save", tmp_path / "host.csv"
    )
    assert affinity(0) == before
    assert (result["device"], len(result["shapes"])) == ("cpu", 3)
    assert len(result["candidates"]) >= 3 * 8
    assert all(row["predicted_us"] > 0 < row["measured_us"] for row in result["candidates"])
    assert "nothing about an Ascend chip" in result["notes"][0]
    assert cli.json("confirm --times", tmp_path / "host.csv") == result
    validated = cli.json("validate", tmp_path / "host.csv")["rows"]
    assert {row["predicted_us"] for row in result["candidates"]} < {row["predicted_us"] for row in validated}
    assert l2sim.load_soc(tmp_path / "host.soc.toml").cores == TWO_THREADS


def test_a_device_refuses_a_dirty_start(small_host):
    with pytest.raises(l2sim.InputError, match="no device can set up"):
        l2sim.confirm(
            l2sim.Gemm(m=64, n=64, k=64, dtype="fp32"), device="cpu", schedules="row-major", start="dirty"
        )


def test_a_shape_is_never_both_fitted_and_judged(small_host):
    device = host.Host()
    (first, _), (second, _) = device.calibration(device.kernel("fp32"))
    result = l2sim.confirm(first, device="cpu", schedules="row-major", rounds=5, start="rotating")
    assert result.soc.origins["l2_size"].source.endswith(f"on {second}")


@pytest.mark.parametrize(("edge_mib", "sized_for_mib"), [(36, 32), (3, 16)])
def test_the_scan_finds_where_the_cost_rises_but_never_too_little(edge_mib, sized_for_mib, monkeypatch):
    def time_us(team, jobs):
        size_bytes = jobs[0].args[0].nbytes
        return size_bytes * (1 if size_bytes < edge_mib * MIB else 3)

    monkeypatch.setattr(host.Team, "time_us", time_us)
    monkeypatch.setattr(host, "last_level_cache", lambda: SharedCache(32 * MIB, [0]))
    assert host.Host()._usable_bytes == sized_for_mib * MIB


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-m 8 -n 8 -k 64 --dtype fp16", "dtype is fp16; the cpu kernel takes fp32"),
        ("-m 8 -n 8 -k 64 --b-layout kn", "b_layout is kn"),
        ("-m 8 -n 8 -k 64 --bias", "bias is true"),
        ("--set kernel.split_k=2", "kernel.split_k is 2"),
        ("--tile 128x256x256", "longer side is 256"),
        ("-m 4096 -n 4096 -k 4096", "too large"),
        ("-m 200 -n 2 -k 64 --lda 8000000", "operands"),
        ("-m 400 -n 2 -k 64 --lda 8000000", "A has 3,200,000,000 elements"),
    ],
)
def test_what_the_host_cannot_run_is_refused(flags, message, small_host, cli):
    assert message in cli.error(f"confirm --device cpu {flags}")


def test_the_devices_use_only_what_any_author_of_one_may():
    sources = "".join(path.read_text() for path in Path(host.__file__).parent.glob("*.py"))
    assert set(re.findall(r"(?:from|import) (l2sim\b\S*)", sources)) == {"l2sim", "l2sim.devices"}
    assert (l2sim.Device, l2sim.Bench) == (host.Host.__base__, host.HostBench.__base__)


def test_the_cache_is_read_from_the_system(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 9}, raising=False)
    assert last_level_cache(tmp_path) == (32 * MIB, [0, 1, 2, 9])
    facts = {
        "cpu0/cache/index2": {"level": "2", "size": "512K", "shared_cpu_list": "0-1"},
        "cpu0/cache/index3": {"level": "3", "size": "98304K", "shared_cpu_list": "0-2,3"},
        **{f"cpu{cpu}/topology": {"thread_siblings_list": "0-1" if cpu < 2 else "2-3"} for cpu in range(3)},
    }
    for folder, values in facts.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, value in values.items():
            (tmp_path / folder / name).write_text(f"{value}\n")
    assert last_level_cache(tmp_path) == (96 * MIB, [0, 2, 1])
