"""Hit rates measured on real boards. docs/model.md credits their sources."""

import pytest

import l2sim
from l2sim import Read

SIDE, PITCH = 12288, 2 * 12288


def copy_test(slices):
    """Each core reads its own band of rows in 64 x 1024 tiles: each column slice four times over."""
    band, width = SIDE // 24, SIDE // slices
    return [
        [
            Read(row * PITCH + 2 * column, 2048, rows=64, pitch_bytes=PITCH)
            for part in range(slices)
            for _ in range(4)
            for row in range(core * band, (core + 1) * band, 64)
            for column in range(part * width, (part + 1) * width, 1024)
        ]
        for core in range(24)
    ]


@pytest.mark.parametrize(("slices", "measured"), [(1, 0.00006), (4, 0.75)])
def test_copy_of_288_mib(slices, measured):
    assert l2sim.replay(copy_test(slices), "910B1").l2_read_hit_rate == pytest.approx(measured, abs=0.005)


@pytest.mark.parametrize("kernel", ["pto", "huawei-csl-auto"])
@pytest.mark.parametrize("cache", ["line", "block"])
@pytest.mark.parametrize(("schedule", "measured"), [("row-major", 0.309), ("n-group:width=5", 0.937)])
def test_gemm_of_16384_cubed(schedule, measured, cache, kernel):
    result = l2sim.simulate(
        l2sim.Gemm(m=16384, n=16384, k=16384), "910B2", schedule, kernel=kernel, cache=cache
    )
    assert result.l2_read_hit_rate == pytest.approx(measured, abs=0.025)
