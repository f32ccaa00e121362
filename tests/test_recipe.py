"""pto-isa's recipe: its arithmetic, the constraints that it names, and its warnings."""

import pytest

import l2sim
from l2sim import Gemm, InputError, load_kernel, recipe


def test_the_arithmetic():
    found = recipe(Gemm(m=4096, n=16384, k=32768), "910B4")
    assert (found.budget.a_strip_bytes, found.budget.b_strip_bytes) == (8 << 20, 16 << 20)
    assert (found.safety_ratio, found.swizzle_count_n, found.block_dim, found.warnings) == (0.7, 3, 20, ())


def test_the_rule_is_not_monotonic_in_k():
    before, after = (recipe(Gemm(m=4096, n=16384, k=k)) for k in (65024, 65536))
    assert (before.swizzle_count_n, before.safety_ratio, before.warnings) == (3, 0.7, ())
    assert (after.swizzle_count_n, after.safety_ratio) == (4, 0.9)
    assert "65,535 elements" in after.warnings[0]


def test_block_dim_is_limited_by_the_tiles():
    assert recipe(Gemm(m=256, n=768, k=2048)).block_dim == 6


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"m": 1000}, {}, "M = 1000 must be divisible"),
        ({"n": 1000}, {}, "N = 1000 must be divisible"),
        ({"k": 1000}, {}, "K = 1000 must be divisible"),
        ({"k": 768}, {}, "even number of panels of 256, but it is 3 panels"),
        ({"batch": 2}, {}, "without batches"),
        (
            {},
            {"kernel": load_kernel(tile_k=128, l0_depth=64)},
            "stepKa and stepKb must both be 4, not 2 and 2",
        ),
        ({}, {"kernel": "huawei-csl"}, "not 8 and 4"),
        ({"m": 128}, {"kernel": load_kernel(block_dim=5)}, "blockDim = 5 must be from 1 to 4"),
        ({}, {"width": 5}, "swizzleCountN = 5 must be from 1 to the number of N tiles, 4"),
        ({}, {"width": 0}, "swizzleCountN = 0"),
    ],
)
def test_upstreams_constraints_are_named(sizes, options, message):
    with pytest.raises(InputError, match=message):
        recipe(Gemm(**{"m": 1024, "n": 1024, "k": 1024} | sizes), **options)


@pytest.mark.parametrize(
    ("sizes", "l2_size", "message"),
    [
        ({"m": 896, "n": 1024}, "192MiB", "With 28 tiles for 24 cores"),
        ({"n": 256}, "192MiB", "only one N tile"),
        ({"k": 16384}, "6MiB", "larger than L2"),
        ({"k": 512}, "192MiB", "too short to fill the pipeline"),
    ],
)
def test_warnings(sizes, l2_size, message):
    gemm = Gemm(**{"m": 8192, "n": 8192, "k": 4096} | sizes)
    (warning,) = recipe(gemm, l2sim.load_soc(l2_size=l2_size)).warnings
    assert message in warning
