"""`from_triton` as users call it. These tests need no torch, and pass under both kinds of Triton."""

import importlib
import pickle
import tracemalloc

import numpy as np
import pytest
import triton
import triton_kernels as kernels

import l2sim
from l2sim import InputError, Tensor


def matmul(m, n, k, tile=(128, 256, 256), kernel=kernels.matmul, **more):
    def grid(meta):
        return (triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)

    constants = dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), tile, strict=False))
    return l2sim.from_triton(
        kernel, grid, Tensor((m, k)), Tensor((k, n)), Tensor((m, n)), m, n, k, **constants, **more
    )


def attention(heads, length, causal=False, **options):
    tensor, grid = Tensor((heads, length, 128)), (heads, length // 128)
    return l2sim.from_triton(
        kernels.attention, grid, *[tensor] * 4, length, 0.1, 128, 128, 128, causal, **options
    )


@pytest.mark.parametrize(
    ("soc", "sizes", "tile", "group"),
    [
        ("910B2", (4096, 4096, 4096), (128, 256, 256), 1),
        ("910B2", (4096, 4096, 4096), (128, 128, 64), 8),
        ("910B2", (1000, 3000, 1100), (128, 256, 256), 4),
        ("910B2", (16, 4096, 7168), (128, 128, 256), 1),
        ("910B2", (256, 256, 256), (128, 128, 128), 1),
        ("910B4", (2048, 16384, 8192), (128, 256, 256), 2),
        ("950PR_9589", (2048, 2048, 2048), (256, 256, 128), 1),
    ],
)
def test_a_captured_matmul_agrees_with_the_built_in_one(soc, sizes, tile, group):
    result = l2sim.simulate(matmul(*sizes, tile, GROUP_M=group), soc)
    gemm = l2sim.Gemm(**dict(zip("mnk", sizes, strict=True)), b_layout="kn")
    kernel = l2sim.load_kernel("triton", tile=tile, finished_by=None)
    built_in = l2sim.simulate(gemm, soc, f"triton:group_m={group}", kernel=kernel)
    assert result.time_us == pytest.approx(built_in.time_us, rel=0.03)
    assert result.memory_read_bytes == pytest.approx(built_in.memory_read_bytes, rel=0.01)
    assert result.memory_write_bytes == pytest.approx(built_in.memory_write_bytes, rel=0.01)
    assert result.flops == gemm.flops


def test_a_captured_attention_agrees_with_a_built_in_one_that_has_the_same_pipeline():
    result = l2sim.simulate(attention(16, 2048), "910B2")
    work = l2sim.Attention(heads=16, length=2048, kernel="tilelang").replace(burst=4, slots=4, sum_bytes=4)
    built_in = l2sim.simulate(work, "910B2", "row-major")
    assert result.time_us == pytest.approx(built_in.time_us, rel=0.15)
    assert result.flops == built_in.flops
    # The scores, their softmax and the partial outputs take 4, 2 and 4 bytes for each query and key.
    trips = result.operands["(workspace)"]
    assert trips.read_bytes == trips.written_bytes == 10 * 16 * 2048 * 2048


def test_stages_overlap_less_without_multibuffering_and_the_950_needs_no_workspace():
    usual, single = (l2sim.simulate(attention(4, 1024, multibuffer=each)).time_us for each in (None, False))
    assert single > 1.3 * usual
    assert "(workspace)" not in l2sim.simulate(attention(4, 1024, causal=True), "950PR_9589").operands


def test_memory_grows_with_programs_plus_steps():
    matmul(256, 256, 256)
    tracemalloc.start()
    capture = matmul(4096, 4096, 2**13, (32, 32, 32))  # It has 16,384 programs of 256 steps each.
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 40 * 2**20
    assert len(pickle.dumps(capture)) < 2**20


def test_a_sweep_and_a_search_vary_the_constants():
    capture, soc = matmul(2048, 4096, 4096), l2sim.load_soc("910B4", l2_size="24MiB")
    rows = l2sim.sweep(capture, {"GROUP_M": "1:8:x8", "BLOCK_N": [256, 512], "l2_size": ["24MiB"]}, soc).rows
    assert rows[0]["time_us"] == l2sim.simulate(capture, soc).time_us
    assert rows[2]["time_us"] == l2sim.simulate(matmul(2048, 4096, 4096, GROUP_M=8), soc).time_us
    assert "256 KiB of L0C" in rows[1]["reason"]
    ranking = l2sim.tune(capture, soc)
    assert ranking.recommended.tile_settings["GROUP_M"] > 1
    assert ranking.recommended.time_us < 0.9 * rows[0]["time_us"]
    assert capture.replace(GROUP_M=8).replace(BLOCK_K=128) == matmul(
        2048, 4096, 4096, (128, 256, 128), GROUP_M=8
    )
    with pytest.raises(InputError, match="GROUP_M"):
        l2sim.sweep(capture, {"GROUP_MM": [1]}, soc)


def test_a_search_leaves_out_constants_that_would_do_less_work():
    capture = l2sim.from_triton(kernels.scaled, (64,), Tensor(2**16), Tensor(2**16), 2**16, BLOCK=1024)
    ranking = l2sim.tune(capture, vary={"BLOCK": [256, 1024, 2048]})
    assert {each.tile_settings["BLOCK"] for each in ranking.candidates} == {1024, 2048}
    assert "BLOCK=256, because it leaves part of an output unwritten" in ranking.notes[0]


def test_an_autotuner_gives_the_first_constants_and_those_to_search():
    configs = [triton.Config({"BLOCK_M": side, "BLOCK_N": side}) for side in (32, 128)]
    kernel = triton.heuristics({"BLOCK_K": lambda args: args["K"] // 4})(kernels.matmul)
    capture = matmul(
        1024,
        1024,
        512,
        (),
        triton.runtime.Autotuner(kernel, kernel.arg_names, configs, ["M"], None, None, do_bench=print),
    )
    assert capture.constants == {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 128, "GROUP_M": 1}
    assert l2sim.tune(capture).recommended.tile_settings["BLOCK_M"] == 128


def test_a_saved_capture_gives_the_same_result(tmp_path):
    capture = attention(2, 512, causal=True)
    capture.save(tmp_path / "capture.json")
    loaded = l2sim.load_capture(tmp_path / "capture.json")
    assert loaded == capture
    assert l2sim.simulate(loaded).to_dict() == l2sim.simulate(capture).to_dict()


def test_numpy_arrays_give_the_indices_whatever_their_strides():
    pages, lengths = np.arange(40, dtype=np.int32).reshape(5, 8), np.array([9, 0, 0, 0, 0], np.int64)
    arguments = Tensor((320, 8)), pages[:, 1:5], lengths, Tensor((5, 8), "fp32"), 8
    copies = l2sim.from_triton(kernels.paged_sum, (5,), *arguments, PAGE=8, BLOCK=8).copies(0)
    assert copies[copies.tensor == "cache"][["offset", "rows"]].to_numpy().tolist() == [[128, 8], [256, 1]]


ROW = Tensor(64)


@pytest.mark.parametrize(
    ("kernel", "grid", "arguments", "message"),
    [
        (
            kernels.routed_by_scores,
            (1,),
            (Tensor(256), Tensor(16, "int32")),
            r"tt.dot at .*triton_kernels.py, line \d+ \(best =",
        ),
        (
            kernels.appended,
            (4,),
            (ROW, ROW, np.zeros(1, np.int32), Tensor(4, "bool")),
            "the values in wanted",
        ),
        (kernels.through_a_table, (1,), (np.array([0xFFFF_8000_A000]), ROW), "in none of the tensors"),
        (kernels.chained, (3,), (ROW, *np.zeros((2, 4), np.int32), 1), "scf.while .* no earlier program"),
        (kernels.scaled, (8,), (ROW, ROW, 2**64, 8), "does not fit in 64 bits"),
        (kernels.scaled, (9,), (Tensor(72), ROW, 72, 8), "tt.store .* goes outside out"),
        (kernels.scaled, (2**20 + 1,), (ROW, ROW, 64, 8), "the limit is 1,048,576"),
        (
            kernels.scaled,
            (2**18 + 1,),
            (Tensor(2**32), Tensor(2**32), 2**32, 2**13),
            "32-bit offsets overflow",
        ),
        (kernels.matmul, (1,), (*[Tensor(2**30)] * 3, 16, 16, 2**22, 16, 16, 16), "scf.for .* limit"),
        (kernels.scaled, (8,), (ROW, ROW, 0, 8), "no program reads or writes"),
        (kernels.scaled, (8,), (ROW, ROW, 64), "missing a required argument: 'BLOCK'"),
        (kernels.scaled, (8,), (ROW, [1.0], 64, 8), "out is .*l2sim.Tensor"),
        (kernels.scaled, (8,), (ROW, ROW, 64, "8"), "Triton cannot compile scaled"),
        (kernels.scaled, 8, (ROW, ROW, 64, 8), "grid is 8"),
        (print, (8,), (), "@triton.jit"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_cause(kernel, grid, arguments, message):
    with pytest.raises(InputError, match=message):
        l2sim.from_triton(kernel, grid, *arguments)


def test_a_stray_load_is_noted_and_an_unknown_option_is_refused():
    capture = l2sim.from_triton(kernels.scaled, (9,), ROW, Tensor(72), 72, 8, num_warps=8)
    assert "reads outside x" in capture.notes[0]
    assert capture.notes[0] in l2sim.simulate(capture).notes
    with pytest.raises(InputError, match="multibuffer"):
        l2sim.from_triton(kernels.scaled, (8,), ROW, ROW, 64, 8, multibufer=False)


def test_a_dot_takes_the_whole_of_a_block_that_comes_from_two_tensors():
    capture = l2sim.from_triton(
        kernels.joined, (3,), Tensor((20, 16)), Tensor((28, 16)), Tensor((48, 16)), 20
    )
    assert l2sim.simulate(capture).flops == 3 * 2 * 16**3


def test_a_faulty_shape_or_program_is_refused():
    assert Tensor(3, strides=2).strides == (2,)
    with pytest.raises(InputError, match="shape is"):
        Tensor([[1, 2], [3]])
    with pytest.raises(InputError, match="program is"):
        l2sim.from_triton(kernels.scaled, (8,), ROW, ROW, 64, 8).copies(1.5)


def test_an_old_triton_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("triton.compiler.compiler.ASTSource.make_ir", lambda self, options: None)
    monkeypatch.setattr(importlib.import_module("triton.backends"), "backends", {})
    with pytest.raises(InputError, match="too old"):
        l2sim.from_triton(kernels.scaled, (8,), ROW, ROW, 64, 8)
