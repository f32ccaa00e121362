"""Hit rates and times measured on real boards. validation/README.md credits their sources."""

import pytest
from internals import Runner, bundled_measurements, predict, score

import l2sim
from l2sim import Read

SIDE, PITCH = 12288, 2 * 12288


def copy_test(slices):
    """Return streams in which each core reads its band of rows in 64 x 1024 tiles, each slice four times."""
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
    assert l2sim.replay(copy_test(slices), "910B1").l2_read_hit_rate == pytest.approx(measured, abs=0.015)


@pytest.mark.parametrize(("kernel", "cache"), [("pto", "block"), ("huawei-csl-auto", "line")])
@pytest.mark.parametrize(("schedule", "measured"), [("row-major", 0.309), ("n-group:width=5", 0.937)])
def test_gemm_of_16384_cubed(schedule, measured, cache, kernel):
    result = l2sim.simulate(
        l2sim.Gemm(m=16384, n=16384, k=16384), "910B2", schedule, kernel=kernel, cache=cache
    )
    assert result.l2_read_hit_rate == pytest.approx(measured, abs=0.025)


# The mean error of time that each source may not exceed. Lower these as the model improves.
CEILINGS = {
    "cannbench_gemm": 0.095,
    "cannbot_bmm_910b4": 0.095,
    "cannsamples_mxfp4_950": 0.015,
    "catlass_aswt_950": 0.045,
    "catlass_basic_910b2": 0.11,
    "catlass_ksweep_950": 0.015,
    "catlass_pairs": 0.105,
    "catlass_tuning": 0.035,
    "cplzurich_catlass_a3": 0.12,
    "cplzurich_triton_a3": 0.085,
    "devkit_basic_api": 0.025,
    "devkit_datacopy": 0.06,
    "devkit_matmul_api": 0.03,
    "load_replay_910b3": 0.1,
    "loads_910b3": 0.055,
    "matmulv3_910b3": 0.04,
    "msmodeling_a3": 0.285,
    "primitives_910b3": 0.125,
    "ptodsl_guide": 0.05,
    "ptoisa_presets": 0.01,
    "ptoisa_static_a3": 0.02,
    "ptoisa_static_a5": 0.03,
    "ptokernels_pr239_950": 0.055,
    "ptokernels_pr26": 0.03,
    "streams": 0.075,
    "tilelang_issue79": 0.095,
    "tileops_950dt": 0.025,
}


def is_slow(row):
    """Return whether the GEMM is large and its panels share lines or sectors, which slows the block cache."""
    return (
        row.gemm
        and row.gemm.flops > 5.5e11
        and (row.gemm.n % 256 or row.gemm.k % 256 or row.kernel.tile_k < 128)
    )


@pytest.mark.slow
def test_errors_on_ascend_do_not_grow():
    measurements = [row for row in bundled_measurements() if row.source in CEILINGS and row.time_us]
    measurements = [row for row in measurements if row.shape and not row.left_out]
    rows = predict([row for row in measurements if not is_slow(row)], Runner(), cache="block")
    scores = {source: score([row for row in rows if row.source == source]) for source in CEILINGS}
    assert {
        source: found.mean_error for source, found in scores.items() if found.mean_error > CEILINGS[source]
    } == {}
    gemms = score([row for row in rows if row.gemm])
    assert gemms.rows > 640
    assert gemms.order_pairs - 1 <= gemms.order_pairs_right > 20
    assert gemms.other_pairs - gemms.other_pairs_right <= 4
    assert gemms.pair_mean_error < 0.08
    assert gemms.pipe_ratio_mean_error < 0.04


def test_errors_on_the_gb10_sweep_do_not_grow():
    """Only the two quickest shapes in which the width matters are simulated."""
    shapes = ("M=4096 N=5120 K=5120", "M=8192 N=10240 K=2560")
    swept = (row for row in bundled_measurements() if row.source == "nvidia_gb10_cutlass_widths")
    found = score(predict([row for row in swept if row.shape.startswith(shapes)], Runner(), cache="block"))
    assert found.rows == 16
    assert found.mean_error < 0.07
    assert found.speed_up_mean_error < 0.15
