"""Widening weights, dequantising and SwiGLU in a user's own kernel, worked by hand."""

import pytest
from internals import GemmCase, Model

import l2sim
from l2sim import Gemm

# At 1 GHz a cycle is a nanosecond. A core's two vector cores together pass over 512 B in a cycle.
CHIP = l2sim.load_soc("910B2").replace(
    cores=2,
    clock="1GHz",
    memory_bandwidth="1000TB/s",
    l2_bandwidth=None,
    jitter=0,
    load_bytes_per_cycle=128,
    store_bytes_per_cycle=64,
    vector_pass_bytes_per_cycle=256,
    vector_step_cycles=100,
    vector_launch_us=0,
)
DIRECT = CHIP.replace(direct_vector_path=True)
W8A8 = Gemm(m=128, n=256, k=256, dtype="int8", out_dtype="fp16")
W8A16 = Gemm(m=128, n=256, k=256, dtype="w8a16")
TILE, PANEL = 128 * 256, 256 * 256  # in elements
DEQUANTISING_NS = TILE * (4 / 128 + 4 * 4 / 512 + 2 / 64) + 100
WIDENING_NS = PANEL * (1 / 128 + 3 * 2 / 512 + 2 / 64) + 100


def pass_times_ns(gemm, soc=CHIP, **settings):
    work = GemmCase.of(gemm, soc, "row-major", l2sim.load_kernel(**settings).completed()).vector_work("cold")
    return {step.name: pytest.approx(1000 * step.time_us(soc, work.missing)) for step in work.passes}


def added_ns(result, soc=CHIP):
    """Return what the vector cores add to the cube's time and to the cost of the launch."""
    plain = l2sim.simulate(Gemm(m=result.block_dim * 128, n=256, k=16), soc, engine="analytic")
    return 1000 * (result.time_us - plain.time_us) - (result.cycles - plain.cycles)


@pytest.mark.parametrize(
    ("gemm", "soc", "settings", "expected"),
    [
        (W8A8, CHIP, {}, {"dequantising C": DEQUANTISING_NS}),
        (W8A8, DIRECT, {}, {"dequantising C": TILE * 4 * 4 / 512 + 100}),
        # Three tiles on two cores leave two for the busiest.
        (W8A8.replace(m=384), CHIP, {}, {"dequantising C": 2 * DEQUANTISING_NS}),
        # The reduction has already made the copies.
        (W8A8.replace(k=512), CHIP, {"split_k": 2}, {"dequantising C": TILE * 4 * 4 / 512}),
        (W8A16, CHIP, {}, {"widening B": WIDENING_NS}),
        (W8A16, DIRECT, {}, {"widening B": PANEL * (1 / 128 + 3 * 2 / 512) + 100}),
        (W8A16.replace(m=1024), CHIP, {}, {"widening B": 4 * WIDENING_NS}),
        (W8A16.replace(m=1024), CHIP, {"resident": "b"}, {"widening B": WIDENING_NS}),
        (W8A16, CHIP, {"epilogue_passes": 2}, {"widening B": WIDENING_NS}),
        (
            W8A16.replace(dtype="w4a8"),
            CHIP,
            {},
            {
                "widening B": PANEL * (0.5 / 128 + 2 * 2 / 512 + 1 / 64) + 100,
                "dequantising C": DEQUANTISING_NS,
            },
        ),
        (
            Gemm(m=128, n=128, k=256, weights=2),
            CHIP,
            {"tile_n": 128},
            {"applying SwiGLU": 128 * 128 * (8 / 128 + 6 * 4 / 512 + 2 / 64) + 100},
        ),
        (
            W8A8.replace(dtype="fp16", out_dtype="fp32"),
            CHIP,
            {"finished_by": "vector"},
            {"storing C": TILE * (4 / 128 + 4 / 64) + 100},
        ),
    ],
)
def test_each_pass_takes_its_copies_and_its_instructions(gemm, soc, settings, expected):
    assert pass_times_ns(gemm, soc, **settings) == expected


@pytest.mark.parametrize(
    ("gemm", "soc", "settings"),
    [
        (W8A8, CHIP, {"finished_by": "fixpipe"}),
        (W8A8, CHIP, {"epilogue_passes": 4}),
        (W8A8, CHIP, {"separate": "quantisation"}),
        (W8A8, CHIP, {"separate": "partial-sums"}),
        (W8A8.replace(out_dtype="int32"), CHIP, {}),
        (W8A8.replace(out_dtype="int8"), CHIP, {}),
        (Gemm(m=128, n=256, k=256, out_dtype="int8", bias=True, accumulate=True), CHIP, {}),
        (W8A16.replace(dtype="w4a8"), CHIP.replace(vectors_per_core=0), {}),
    ],
)
def test_work_that_is_done_elsewhere_gets_no_pass(gemm, soc, settings):
    assert pass_times_ns(gemm, soc, **settings) == {}


@pytest.mark.parametrize("engine", ["event", "simpy", "analytic"])
def test_only_the_last_tile_of_a_quick_epilogue_adds_time(engine):
    result = l2sim.simulate(W8A8.replace(m=1024, k=2048), CHIP, engine=engine)
    assert added_ns(result) == pytest.approx(DEQUANTISING_NS)
    assert result.bottleneck != "vector"
    assert result.operands["vector"].read_bytes == 1024 * 256 * 4
    assert result.memory_write_bytes == 1024 * 256 * 2


def test_slow_widening_bounds_the_launch():
    gemm = W8A16.replace(m=16, k=2048)
    result = l2sim.simulate(gemm, CHIP, engine="analytic")
    # The cube's share of the last of the eight panels follows the widening.
    assert result.cycles + added_ns(result) == pytest.approx(8 * WIDENING_NS + result.cycles / 8)
    assert result.memory_read_bytes == 16 * 2048 * 2 + 256 * 2048
    totals = Model("analytic").totals(GemmCase.of(gemm, CHIP, "n-group", "pto"))
    assert totals.time_us == pytest.approx(result.time_us)
    assert totals.bottleneck == result.bottleneck == "vector"


def test_two_passes_cannot_hide_behind_the_same_multiplies():
    result = l2sim.simulate(Gemm(m=2048, n=256, k=256, dtype="w4a8"), CHIP, engine="analytic")
    widening_ns = PANEL * (0.5 / 128 + 2 * 2 / 512 + 1 / 64) + 100
    assert result.cycles + added_ns(result) >= 8 * (widening_ns + DEQUANTISING_NS)


def test_fixpipe_stores_whole_sums_to_the_workspace():
    def storing_us(soc, **settings):
        return l2sim.simulate(W8A8, soc, kernel=l2sim.load_kernel(**settings)).cores[0].fixpipe_us

    rounded_us = storing_us(CHIP, finished_by="fixpipe")
    assert storing_us(CHIP) - rounded_us == pytest.approx(TILE * 2 / 64 / 1000, rel=1e-3)
    assert storing_us(DIRECT) == rounded_us


@pytest.mark.parametrize("engine", ["event", "analytic"])
def test_the_vector_cores_spare_fixpipe_the_cost_of_unaligned_rows(engine):
    def storing_us(partial_write_cost, **settings):
        soc, kernel = DIRECT.replace(partial_write_cost=partial_write_cost), l2sim.load_kernel(**settings)
        return (
            l2sim.simulate(Gemm(m=128, n=506, k=256), soc, kernel=kernel, engine=engine).cores[0].fixpipe_us
        )

    assert storing_us(4, finished_by="vector") == storing_us(0) < storing_us(4)


def test_a_chain_pays_for_the_vector_work_of_each_link():
    soc, links = CHIP.replace(vector_launch_us=0.5), [W8A16, W8A16.replace(n=1024)]
    whole = l2sim.simulate(l2sim.Chain(links), soc, "n-group")
    assert whole.time_us == pytest.approx(sum(link.time_us for link in l2sim.simulate_chain(links, soc)))
    assert whole.time_us > 3 * WIDENING_NS / 1000 + 6 * 0.5


def test_tuning_finds_that_a_taller_tile_widens_less():
    vary = {"tile_m": [128, 256], "tile_n": [128], "tile_k": [256]}
    kernel = l2sim.load_kernel("catlass", tile="128x128x256")
    soc = CHIP.replace(vector_pass_bytes_per_cycle=32)
    ranking = l2sim.tune_tiles(W8A16.replace(m=1024), soc, kernel=kernel, vary=vary, engine="analytic")
    assert ranking.recommended.kernel.tile_m == 256
    assert ranking.gain > 0.3
