"""The Triton kernel through NVIDIA's compiler. No GPU is needed."""

import pytest
import triton
from l2sim_kernels.cuda import Cuda, compiler_options, kernel_within
from l2sim_kernels.triton_gemm import table_gemm
from problems import FULL_SIZE, compile_arguments
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import l2sim

H100_SHARED_BYTES, GB10_SHARED_BYTES = 232_448, 101_376  # the most that one block may ask for


def compiled(gemm, soc, architecture, shared_bytes):
    kernel = kernel_within(shared_bytes)
    signature, constants = compile_arguments(gemm, kernel, soc, on_ascend=False)
    # A launch marks torch's allocations as aligned in the same way.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    source = ASTSource(table_gemm, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), compiler_options(kernel))


@pytest.mark.parametrize("name", [name for name, gemm in FULL_SIZE.items() if gemm.dtype in Cuda.dtypes])
def test_it_compiles_to_a_pipelined_cubin_for_sm_90(name):
    binary = compiled(FULL_SIZE[name], "H100", 90, H100_SHARED_BYTES)
    assert binary.asm["cubin"].startswith(b"\x7fELF")
    assert "wgmma" in binary.asm["ptx"]
    assert "cp.async" in binary.asm["ptx"]
    # The model has one program on each multiprocessor, so two must not fit.
    assert H100_SHARED_BYTES / 2 < binary.metadata.shared <= H100_SHARED_BYTES


def test_a_smaller_tile_fits_gb10():
    binary = compiled(l2sim.Gemm(m=4096, n=4096, k=4096), "GB10", 121, GB10_SHARED_BYTES)
    assert GB10_SHARED_BYTES / 2 < binary.metadata.shared <= GB10_SHARED_BYTES
