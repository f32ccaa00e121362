"""Problems that the compilers of both vendors are given."""

from l2sim_kernels.table import table_of
from l2sim_kernels.triton_gemm import constants

import l2sim
from l2sim.workloads.gemm import GemmCase

FULL_SIZE = {
    "upstream": l2sim.Gemm(m=4096, n=16384, k=16384),
    "b-as-kn": l2sim.Gemm(m=4096, n=4096, k=4096, b_layout="kn", dtype="bf16"),
    "ragged": l2sim.Gemm(m=1000, n=1304, k=904),
    "batched": l2sim.Gemm(m=512, n=1024, k=1024, batch=3, out_dtype="fp32"),
    "m-grouped": l2sim.Gemm(group_rows=(300, 0, 1200), n=2048, k=2048),
    "k-grouped": l2sim.Gemm(m=1024, n=1024, group_depths=(512, 0, 1200), a_layout="km", b_layout="kn"),
    "fp32": l2sim.Gemm(m=2048, n=2048, k=2048, dtype="fp32"),
}


def compile_arguments(gemm, kernel, soc, on_ascend):
    """The types of the run-time arguments, and the values of the others."""
    table = table_of(GemmCase.of(gemm.completed(), l2sim.load_soc(soc), "n-group", kernel).plan)
    types = {"a": gemm.dtype, "b": gemm.dtype, "c": gemm.output_dtype, "starts": "i32", "items": "i32"}
    return {name: f"*{kind}" for name, kind in types.items()}, constants(gemm, kernel, table, on_ascend)
