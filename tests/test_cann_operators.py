"""CANN's quantised, grouped and narrow-weight operators, and the 950's: expected tilings and sums by hand."""

import csv
from pathlib import Path

import pytest
from internals import GemmCase, Grid, Runs, base_kernel
from support import ROUND_CHIP

import l2sim
from l2sim import Gemm

with (Path(__file__).parent / "vectors" / "cann_quantised_tilings.csv").open() as file:
    EXPECTED = list(csv.DictReader(file))
A5 = "950PR_9589"
A_IS_READY = l2sim.load_kernel("cann", quantises_a=False)
# One cube core and two vector cores, which each copy 64 bytes a cycle and work on 200.
CHIP = ROUND_CHIP.replace(
    vector_bytes_per_cycle=16, vector_row_cycles=100, vector_launch_us=0.5, vector_pass_bytes_per_cycle=200
)
CHIP_950 = CHIP.replace(family="a5", direct_vector_path=True, l0c_size="256KiB")


def case_of(soc="910B2", kernel=A_IS_READY, **problem):
    return GemmCase.of(Gemm(**problem), l2sim.load_soc(soc), "n-group", kernel)


def wrong_figures(row):
    """Return the names of the expected figures that l2sim does not reproduce."""
    keys = ("m", "n", "k", "batch", "dtype", "out_dtype", "a_layout", "b_layout")
    given = l2sim.load_kernel("cann", quantises_a=row["token_scales"] == "1")
    plan = case_of(row["soc"], given, bias=row["bias"] == "1", **{key: row[key] for key in keys}).plan
    kernel, k = plan.kernel, plan.gemm.k
    found = {
        **{key: getattr(kernel, key) for key in ("tile_m", "tile_n", "l0_depth")},
        **plan.schedule.to_dict(),
        "k_l1_a": min(k, kernel.a_depth),
        "k_l1_b": min(k, kernel.b_depth),
        "used_cores": plan.block_dim,
    }
    return {key for key, value in found.items() if row.get(key) and int(row[key]) != value}


def rows_of(soc, tiler):
    return [row for row in EXPECTED if row["soc"] == soc and row["tiler"] == tiler]


def test_the_open_tiler_on_a2_gives_every_expected_tile_panel_block_and_direction():
    rows = rows_of("910B2", "open")
    assert len(rows) == 58
    assert [row for row in rows if wrong_figures(row)] == []


def test_the_950s_tiler_gives_the_expected_tiles_except_for_one_batch():
    rows = rows_of(A5, "open")
    assert len(rows) == 77
    assert [row["batch"] for row in rows if wrong_figures(row)] == ["14"]


def test_the_stand_in_for_the_closed_tiler_gives_most_expected_tiles():
    rows = rows_of("910B2", "closed")
    assert (sum(not wrong_figures(row) & {"tile_m", "tile_n"} for row in rows), len(rows)) == (32, 41)


@pytest.mark.parametrize(
    ("soc", "m", "n", "tile_n", "cores"),
    [
        ("910B2", 32, 5120, 256, 20),  # an even share would be 224 columns, on 23 cores
        ("910B2", 17, 5120, 256, 20),
        ("910B2", 64, 5120, 256, 20),
        ("910B2", 16, 5120, 224, 23),  # up to 16 rows, the share is always even
        ("910B2", 32, 4864, 224, 22),  # 19 tiles of 256 would occupy under 80% of the cores
        ("910B2", 32, 6400, 288, 23),  # 25 tiles of 256 would need a second wave, and 13 of 512 are too few
        ("910B2", 32, 10240, 512, 20),
        ("910B4", 32, 4096, 256, 16),  # exactly 80% of 20 cores
    ],
)
def test_17_to_64_rows_by_nz_weights_take_a_round_tile_that_occupies_most_cores(soc, m, n, tile_n, cores):
    """The figures are worked by hand from ModifyNZBase, in hicann/ops-nn at e5c3fa93."""
    plan = case_of(soc, m=m, n=n, k=8192, dtype="int8", out_dtype="fp16", b_layout="nz").plan
    assert (plan.kernel.tile_n, plan.block_dim) == (tile_n, cores)


def test_a_decoding_w8a8_layer_shares_nz_weights_in_multiples_of_256_columns(cli):
    result = cli.json(
        "simulate -m 32 -n 5120 -k 8192 --dtype int8 --out-dtype fp16 --b-layout nz --kernel cann"
    )
    assert (result["tile"], result["block_dim"]) == ("32x256x256", 20)


def test_each_core_takes_a_run_and_the_longer_runs_move_on_in_the_next_block():
    grid = Grid(Gemm(m=512, n=512, k=64), l2sim.load_kernel("ascendc"), CHIP.replace(cores=3), 512)
    order = Runs(block_m=2, block_n=2, by_columns=True).order(grid)
    assert order.m.tolist() == [0, 1, 0, 1, 2, 3, 2, 3]
    assert order.n.tolist() == [0, 0, 1, 1, 0, 0, 1, 1]
    assert order.core.tolist() == [0, 0, 1, 2, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("changes", "quantises_a", "vector_cores"),
    [
        ({"out_dtype": "fp16"}, False, []),
        ({"out_dtype": "fp16"}, True, [24]),
        ({"out_dtype": "bf16"}, False, [24]),
        ({"out_dtype": "bf16", "m": 8192}, True, [48]),
        ({"out_dtype": "fp16", "m": None, "group_rows": [1024]}, False, [24]),
        ({"out_dtype": "fp16", "soc": A5}, False, []),
        ({"out_dtype": "bf16", "soc": A5}, False, [64]),
    ],
)
def test_which_vector_cores_dequantise(changes, quantises_a, vector_cores):
    problem = {"m": 1024, "n": 4096, "k": 1024, "dtype": "int8", "b_layout": "nz"} | changes
    case = case_of(kernel=l2sim.load_kernel("cann", quantises_a=quantises_a), **problem)
    assert [step.cores for step in case.operator.passes if step.name == "dequantising C"] == vector_cores
    assert case.plan.kernel.unit_flag == (not vector_cores)


def test_a_scale_for_each_token_can_be_stated_for_an_a_that_is_ready():
    problem = {"m": 1024, "n": 1024, "k": 1024, "dtype": "int8", "out_dtype": "fp16"}
    case = case_of(kernel=A_IS_READY.replace(finished_by="vector"), **problem)
    assert [step.name for step in case.operator.passes] == ["dequantising C"]
    copies = [base_kernel(case.gemm, case.soc, given) for given in (case.kernel, A_IS_READY)]
    assert [copy.finished_by for copy in copies] == ["vector", "fixpipe"]


def test_the_950_dequantises_without_reading_l2():
    result = l2sim.simulate(
        Gemm(m=16, n=64, k=1024, dtype="int8", out_dtype="bf16"), CHIP_950, kernel=A_IS_READY
    )
    dequantising_us = 16 * 64 * (2 / 64 + 4 / 200) / 2 / 1000
    assert result.time_us == pytest.approx(result.cycles / 1000 + dequantising_us + 2 * 0.5)
    assert result.operands["vector"].read_bytes == 0


def test_decoding_with_kn_weights_reads_them_once():
    result = l2sim.simulate(
        Gemm(m=1, n=7168, k=7168, dtype="int8", b_layout="kn"), kernel="cann", cache="block"
    )
    assert result.operands["B"].memory_read_bytes == 7168 * 7168


def test_splitting_a_by_hand():
    result = l2sim.simulate(Gemm(m=4, n=256, k=1024, dtype="w8a16"), CHIP, kernel="cann")
    # Each of two vector cores reads two rows of fp16, reduces each twice, and writes four rows of int8.
    splitting_us = (2 * 1024 * (2 + 2) / 16 + 4 * 100) / 1000
    # Each then copies two sums and one result for half of C, with eight instructions on each element.
    combining_us = 4 * 256 / 2 * ((4 + 4 + 2) / 64 + 8 * 4 / 200) / 1000
    assert result.time_us == pytest.approx(result.cycles / 1000 + splitting_us + combining_us + 2 * 0.5)
    assert (result.operands["A"].read_bytes, result.operands["A"].memory_read_bytes) == (8 * 1024, 0)
    assert result.operands["B"].memory_read_bytes == 256 * 1024


def test_widening_through_a_workspace_by_hand():
    result = l2sim.simulate(Gemm(m=128, n=256, k=1024, dtype="w8a16", b_layout="kn"), CHIP, kernel="cann")
    # There is one slab, so the cube waits for all of it.
    widening_us = 256 * 1024 / 2 * ((1 + 2) / 64 + 3 * 2 / 200) / 1000
    assert result.time_us == pytest.approx(result.cycles / 1000 + widening_us + 2 * 0.5)
    assert result.operands["vector"].memory_read_bytes == 256 * 1024
    assert (result.operands["B"].read_bytes, result.operands["B"].memory_read_bytes) == (2 * 256 * 1024, 0)


def test_widening_into_l1_by_hand():
    result = l2sim.simulate(Gemm(m=1, n=256, k=1024, dtype="w8a16", b_layout="kn"), CHIP_950, kernel="cann")
    # Widening and multiplying overlap in all but one of four panels.
    faster_us, slower_us = sorted((256 * 1024 / 2 * 3 * 2 / 200 / 1000, result.cycles / 1000))
    assert result.time_us == pytest.approx(slower_us + faster_us / 4 + 2 * 0.5)
    assert result.operands["B"].memory_read_bytes == 256 * 1024


def test_canns_matmul_pays_for_each_core_that_reads_its_tiling_and_a_users_kernel_does_not():
    gemm, slow = Gemm(m=2048, n=2048, k=256), CHIP.replace(cores=8, tiling_read_us=0.25)
    for kernel, added_us in (("cann", 8 * 0.25), ("catlass", 0)):
        free, charged = (l2sim.simulate(gemm, soc, kernel=kernel) for soc in (CHIP.replace(cores=8), slow))
        assert charged.time_us - free.time_us == pytest.approx(added_us)


def test_a_grouped_launch_starts_every_core_and_reads_its_group_list():
    soc = CHIP.replace(cores=8, launch_us=1, core_launch_us=0.25, group_list_us=3)
    result = l2sim.simulate(Gemm(group_rows=[16, 16], n=64, k=64), soc, kernel="cann")
    assert result.block_dim == 2
    assert result.time_us == pytest.approx(result.cycles / 1000 + 1 + 8 * 0.25 + 3)


def test_grouped_decoding_gives_a_core_four_tiles_in_a_row():
    items = case_of(
        group_rows=[4] * 8, n=4096, k=512, dtype="int8", out_dtype="bf16", b_layout="nz"
    ).plan.items
    assert items.core[:9].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2]
    assert items.n[:9].tolist() == list(range(9))


@pytest.mark.parametrize(
    ("problem", "tile", "slices"),
    [
        ({"m": 4096, "n": 4096, "k": 4096}, "256x256x256", 1),
        ({"m": 16, "n": 8192, "k": 2048}, "16x256x256", 1),  # one tile for each core
        ({"m": 256, "n": 1024, "k": 8192}, "256x256x256", 8),  # four tiles for 32 cores
        ({"m": 16, "n": 3072, "k": 8192}, "16x192x256", 2),  # twelve tiles become sixteen
        ({"group_rows": [256, 256], "n": 256, "k": 1024}, "256x256x192", 1),
        ({"group_rows": [256], "n": 256, "k": 256, "dtype": "fp32"}, "32x64x256", 1),
        ({"m": 8, "n": 4096, "k": 4096, "dtype": "w8a16", "b_layout": "kn"}, "16x256x256", 1),
        ({"m": 8, "n": 4096, "k": 4096, "dtype": "w8a16"}, "16x128x256", 1),
    ],
)
def test_the_950s_tilings_worked_by_hand(problem, tile, slices):
    plan = case_of(A5, **problem).plan
    assert (plan.kernel.tile, plan.slices) == (tile, slices)


@pytest.mark.parametrize("soc", ["910B2", A5])
@pytest.mark.parametrize("dtype", ["fp16", "int8", "int8 --out-dtype fp16", "w8a16"])
def test_tuning_starts_from_a_copy_of_any_of_canns_kernels(cli, soc, dtype):
    problem = f"-m 16 -n 9216 -k 512 --dtype {dtype} --soc {soc} --kernel cann --engine analytic"
    best = cli.json(f"tune {problem}")["recommended"]
    assert cli.json(f"simulate {problem} {best['flags']}")["time_us"] == best["time_us"]
