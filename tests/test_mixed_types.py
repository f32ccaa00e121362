"""Weights that are narrower than the activations: their bytes, the cube's rate, and their room in L1."""

import pytest
from support import ROUND_CHIP

import l2sim
from l2sim import Gemm

MIXES = [("w8a16", 2, 1, "fp16"), ("w4a16", 2, 0.5, "fp16"), ("w4a8", 1, 0.5, "int8")]


@pytest.mark.parametrize("engine", ["event", "analytic"])
@pytest.mark.parametrize("layout", ["nk", "kn", "nz"])
@pytest.mark.parametrize(("dtype", "a_bytes", "b_bytes", "plain"), MIXES)
def test_each_operand_has_its_own_bytes(dtype, a_bytes, b_bytes, plain, layout, engine):
    result = l2sim.simulate(Gemm(m=128, n=1024, k=2048, dtype=dtype, b_layout=layout), engine=engine)
    assert result.operands["A"].distinct_bytes == 128 * 2048 * a_bytes
    assert result.operands["B"].read_bytes == 1024 * 2048 * b_bytes
    assert result.operands["B"].memory_read_bytes == pytest.approx(1024 * 2048 * b_bytes, rel=0.01)
    assert any("widening B" in note for note in result.notes)


@pytest.mark.parametrize(("dtype", "a_bytes", "b_bytes", "plain"), MIXES)
def test_the_cube_runs_at_the_activations_rate(dtype, a_bytes, b_bytes, plain):
    soc = ROUND_CHIP.replace(macs_fp16=64, macs_int8=128, macs_int4=4096, vectors_per_core=0)
    mixed, alike = (l2sim.simulate(Gemm(m=128, n=256, k=1024, dtype=name), soc) for name in (dtype, plain))
    assert mixed.time_us == pytest.approx(alike.time_us, rel=0.01)


def test_narrow_weights_speed_up_decoding_on_slow_memory_and_get_deeper_panels():
    soc = l2sim.load_soc("910B2").replace(memory_bandwidth="400GB/s")
    found = {
        dtype: l2sim.tune(Gemm(m=16, n=12288, k=4096, dtype=dtype), soc, engine="analytic").recommended
        for dtype in ("fp16", "W8A16")
    }
    assert found["W8A16"].time_us / found["fp16"].time_us == pytest.approx(0.55, abs=0.06)
    assert found["W8A16"].kernel.b_depth_ratio == 2


def test_l1_holds_the_weights_as_they_are_stored():
    kernel = l2sim.load_kernel(tile="128x256x512")
    l2sim.simulate(Gemm(m=128, n=256, k=512, dtype="w8a16"), kernel=kernel)
    with pytest.raises(l2sim.InputError, match="768 KiB of L1"):
        l2sim.simulate(Gemm(m=128, n=256, k=512), kernel=kernel)
