"""Each kind of problem moves the bytes that it should."""

import numpy as np
import pytest
from hypothesis import given
from internals import OPERANDS
from support import ALL_TYPES, logged, small_cases

import l2sim
from l2sim import Gemm, InputError, load_kernel, simulate

MIB = 2**20
CHIP = l2sim.load_soc(**ALL_TYPES)
SMALL_TILE = load_kernel(tile="128x128x128")


@given(small_cases())
def test_the_engine_touches_the_addresses_of_the_listed_accesses(case):
    """test_vectors.py checks the listing against upstream, and this checks the engine against the listing."""
    gemm = case["gemm"].replace(dtype="fp16", out_dtype=None, weights=1, bias=False, batch=1)
    gemm = gemm.replace(b_layout=gemm.b_layout.replace("nz", "kn"), ldc=gemm.n + 3, group_depths=())
    gemm = gemm.replace(group_rows=(), lda=300 + gemm.m + gemm.k)
    kernel, soc = case["kernel"].replace(split_k=1, resident=None), case["soc"]
    schedule = "m-group" if case["schedule"].startswith(("triton", "cutlass")) else case["schedule"]
    log, _ = logged(gemm, soc, schedule, kernel)
    start = {name: min(e["address"] for e in log if OPERANDS[e["operand"]] == name) for name in "ABC"}
    transposed = {"A": gemm.a_layout == "km", "B": gemm.b_layout == "nk", "C": False}

    def in_memory(name, top, bottom, left, right):
        if transposed[name]:
            top, bottom, left, right = left, right, top, bottom
        pitch = 2 * gemm.pitch_elements(name.lower())
        return start[name] + top * pitch + 2 * left, bottom - top, 2 * (right - left), pitch

    for core, listed in enumerate(l2sim.order(gemm, soc, schedule, kernel=kernel).accesses()):
        for stores in (False, True):
            served = (e for e in log if e["core"] == core and bool(e["kind"]) == stores)
            found = [(e["address"], e["rows"], e["row_bytes"], e["pitch_bytes"]) for e in served]
            assert found == [in_memory(*entry) for entry in listed if (entry[0] == "C") == stores]


@given(small_cases())
def test_tensors_do_not_overlap_and_c_is_written_once(case):
    log, _ = logged(**case | {"start": "cold"})
    spans = {}
    for entry in log:
        end = entry["address"] + (entry["rows"] - 1) * entry["pitch_bytes"] + entry["row_bytes"]
        spans.setdefault(entry["operand"], []).extend([entry["address"], end])
    edges = np.array(sorted((min(ends), max(ends)) for ends in spans.values())).ravel()
    assert (np.diff(edges) >= 0).all()
    corners = [entry["address"] for entry in log if OPERANDS[entry["operand"]] == "C"]
    assert len(set(corners)) == len(corners)


def test_tails_are_not_counted_as_work():
    result = simulate(Gemm(m=130, n=256, k=256))
    assert (result.tiles, result.operands["A"].distinct_bytes) == (2, 66_560)
    assert result.operands["A"].read_bytes == result.operands["A"].memory_read_bytes == 66_560
    assert (result.flops, result.padded_flops) == (2 * 130 * 256 * 256, 2 * 144 * 256 * 256)
    assert "M = 130 must be divisible" in result.notes[0]


def test_an_empty_expert_is_never_read():
    gemm = Gemm(group_rows=[128, 0, 130], n=256, k=256)
    weights_bytes = 256 * 256 * 2
    assert simulate(gemm).tiles == 3
    addresses = sorted({entry["address"] for entry in logged(gemm, CHIP)[0] if entry["operand"] == 1})
    assert np.diff(addresses).tolist() == [2 * weights_bytes]


def test_a_problem_of_empty_groups_has_no_tiles_and_no_time():
    gemm = Gemm(group_rows=[0, 0], n=256, k=256)
    assert not any(l2sim.order(gemm).cores)
    with pytest.raises(InputError, match="every group is empty"):
        simulate(gemm)


def test_each_batch_entry_has_its_own_tensors():
    one, three = (simulate(Gemm(m=512, n=512, k=512, batch=batch)) for batch in (1, 3))
    assert three.memory_read_bytes == 3 * one.memory_read_bytes
    assert three.memory_write_bytes == 3 * one.memory_write_bytes


def test_k_groups_each_write_their_own_c():
    result = simulate(Gemm(m=256, n=256, group_depths=[256, 0, 512]))
    assert result.tiles == 4
    assert result.memory_write_bytes == 2 * 2**17
    assert result.memory_read_bytes == 2 * 256 * 768 * 2


@pytest.mark.parametrize("b_layout", ["nk", "kn", "nz"])
@pytest.mark.parametrize("a_layout", ["mk", "km"])
@pytest.mark.parametrize(
    ("dtype", "input_mib", "output_mib", "macs"),
    [
        ("fp32", 4, 4, 1024),
        ("bf16", 2, 2, 4096),
        ("fp8", 1, 2, 8192),
        ("int8", 1, 4, 8192),
        ("int4", 0.5, 4, 16384),
        ("mxfp8", 1 + 1 / 32, 2, 8192),
        ("mxfp4", 0.5 + 1 / 32, 2, 16384),
    ],
)
def test_a_type_has_its_bytes_and_its_rate_in_every_layout(
    dtype, input_mib, output_mib, macs, a_layout, b_layout
):
    gemm = Gemm(m=1024, n=1024, k=1024, dtype=dtype, a_layout=a_layout, b_layout=b_layout)
    result = simulate(gemm, CHIP.replace(cube_overhead_cycles=0), kernel=SMALL_TILE)
    assert (result.memory_read_bytes, result.memory_write_bytes) == (2 * input_mib * MIB, output_mib * MIB)
    assert sum(core.cube_us for core in result.cores) == pytest.approx(2**30 / macs / 1800)


def test_padding_the_pitch_to_a_line_removes_the_cost_of_misalignment():
    ragged = Gemm(m=2048, n=2048, k=4000)
    assert simulate(ragged.replace(lda=4096, ldb=4096)).time_us < 0.7 * simulate(ragged).time_us


def test_a_bypassed_operand_never_hits_and_takes_no_room():
    gemm, soc = Gemm(m=1024, n=1024, k=1024), CHIP.replace(l2_size="3MiB", cores=1, l2_index="modulo")
    cached, bypassed = (
        simulate(gemm, soc, "n-group:width=1,zigzag=false", kernel=load_kernel(bypass=which))
        for which in ("", "b,c")
    )
    assert bypassed.operands["B"].memory_read_bytes == bypassed.operands["B"].read_bytes
    assert bypassed.operands["A"].memory_read_bytes == 2 * MIB < cached.operands["A"].memory_read_bytes
    assert bypassed.memory_write_bytes == 2 * MIB


def test_a_resident_strip_is_loaded_once_for_each_run_of_tiles():
    gemm, soc = Gemm(m=256, n=1024, k=512), CHIP.replace(cores=1)
    result = simulate(gemm, soc, "row-major", kernel=load_kernel(resident="a"))
    assert result.operands["A"].read_bytes == result.operands["A"].distinct_bytes
    assert simulate(gemm, soc, "row-major").operands["A"].read_bytes == 4 * result.operands["A"].read_bytes


def test_fused_weights_share_one_load_of_a():
    one, two = (simulate(Gemm(m=512, n=512, k=512, weights=w), kernel=SMALL_TILE) for w in (1, 2))
    assert two.operands["A"].read_bytes == one.operands["A"].read_bytes
    assert two.operands["B"].memory_read_bytes == 2 * one.operands["B"].memory_read_bytes
    assert (two.flops, two.memory_write_bytes) == (2 * one.flops, one.memory_write_bytes)


def test_bias_quantisation_and_accumulation():
    gemm = Gemm(m=512, n=1024, k=512)
    assert simulate(gemm.replace(bias=True)).operands["bias"].memory_read_bytes == 1024 * 4
    quantised = simulate(gemm.replace(out_dtype="int8"))
    assert quantised.operands["quant_scale"].memory_read_bytes == 8192
    assert quantised.memory_write_bytes == MIB / 2
    assert simulate(gemm.replace(accumulate=True)).operands["C"].memory_read_bytes == MIB
    assert simulate(gemm).operands["C"].memory_read_bytes == 0


def test_split_k_writes_and_reads_a_workspace_and_helps_a_small_output():
    gemm = Gemm(m=128, n=512, k=16384)
    split = simulate(gemm, kernel=load_kernel(split_k=8))
    workspace = split.operands["workspace"]
    assert workspace.written_bytes == workspace.read_bytes == 8 * 128 * 512 * 4
    assert workspace.read_hit_rate == 1
    assert split.operands["C"].written_bytes == 128 * 512 * 2
    assert split.block_dim == 16
    assert split.time_us < simulate(gemm).time_us / 3


def test_the_start_decides_what_is_read_and_written_back():
    gemm = Gemm(m=2048, n=2048, k=2048)
    cold, warm, rotating = (simulate(gemm, start=start) for start in ("cold", "warm", "rotating"))
    assert (warm.l2_read_hit_rate, warm.memory_write_bytes) == (1, 0)
    assert (rotating.memory_read_bytes, rotating.memory_write_bytes) == (cold.memory_read_bytes, 0)
    assert warm.time_us < cold.time_us
    assert simulate(gemm, CHIP.replace(l2_size="6MiB"), start="rotating").memory_write_bytes == 8 * MIB


@pytest.mark.parametrize("tile", ["128x256x256", "64x128x512"])
def test_a_chain_finds_its_input_in_l2(tile):
    up, down, kernel = Gemm(m=1024, n=4096, k=1024), Gemm(m=1024, n=1024, k=4096), load_kernel(tile=tile)
    first, second = l2sim.simulate_chain([up, down], kernel=kernel)
    assert first == simulate(up, kernel=kernel)
    assert second.operands["A"].memory_read_bytes == 0
    assert second.operands["B"].memory_read_bytes == 8 * MIB
    assert l2sim.simulate_chain([up, down], kernel=kernel, start="warm")[0].l2_read_hit_rate == 1
    with pytest.raises(InputError, match="differ in columns, 4096 and 1024"):
        l2sim.simulate_chain([up, up])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": 0}, "m is 0; it must be a whole number"),
        ({"n": 2.5}, "n is 2.5"),
        ({"k": float("nan")}, "k is nan"),
        ({"k": True}, "k is True"),
        ({"m": None}, "no value for m"),
        ({"group_rows": [1, 2]}, "group_rows takes its place"),
        ({"m": None, "group_rows": [3], "batch": 2}, "only one of"),
        ({"lda": 5}, "at least the row's length, 64"),
        ({"dtype": "fp64"}, "one of fp32"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(fields, message):
    with pytest.raises(InputError, match=message):
        Gemm(**{"m": 64, "n": 64, "k": 64} | fields)


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        ([], "at least one access"),
        ([l2sim.Read(0, 1)], "one list"),
        ([[3]], "nothing but"),
        ([[l2sim.Read(0, 1)]] * 25, "24 streams"),
    ],
)
def test_bad_streams_are_refused_with_their_cause(streams, message):
    with pytest.raises(InputError, match=message):
        l2sim.replay(streams)
