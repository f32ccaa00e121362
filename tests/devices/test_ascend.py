"""The Triton kernel through Huawei's compiler, as far as it goes without CANN: to the final HIVM IR.

`triton.compile` would stop for want of CANN, so its stages are driven here. They are private to
triton-ascend, whose version .ci/devices pins.
"""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ascendnpuir
import pytest
import triton.language as tl
from l2sim_kernels import triton_gemm
from l2sim_kernels.npu import KERNEL_NAME, Npu, compiler_options, kernel_for
from l2sim_kernels.triton_gemm import table_gemm
from problems import FULL_SIZE, compile_arguments
from triton._C.libtriton import ir
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"


def lowered(gemm, kernel, folder, chip="Ascend910B2"):
    target = GPUTarget("npu", chip, 0)
    backend, stages, context = make_backend(target), {}, ir.context()
    options = backend.parse_options(compiler_options(kernel))
    assert compiler_options(kernel).items() <= vars(options).items()
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    signature, constants = compile_arguments(gemm, kernel, chip, on_ascend=True)
    # A launch marks torch's allocations as aligned in the same way.
    aligned = type(backend.get_attrs_descriptor([], [])).from_hints(dict.fromkeys(range(len(signature)), 16))
    source = ASTSource(table_gemm, signature, constants, aligned)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = dict(vars(options), hash="test", target=target)
    linalg = stages["ttadapter"](stages["ttir"](module, metadata), metadata)
    (folder / "kernel.mlir").write_text(re.sub(r', mix_mode = "\w+"', "", linalg))
    flags = [
        f"--target={chip}",
        f"--enable-auto-multi-buffer={options.multibuffer}",
        f"--enable-auto-bind-sub-block={options.enable_auto_bind_sub_block}",
        *(f"--enable-{stage}-compile=true" for stage in ("hfusion", "hivm", "triton-kernel")),
        f"--save-temps={folder}",
    ]
    # It exits with 1 even when all is well, because its last stage comes only with CANN.
    run = subprocess.run([COMPILER, "kernel.mlir", *flags, "-o", "k"], cwd=folder, capture_output=True)
    final = folder / "module.hivm.opt.mlir"
    assert final.exists(), run.stderr.decode()
    return final.read_text()


def l1_buffers(hivm):
    return len(re.findall(r"pointer_cast.*<cbuf>", hivm))


@pytest.mark.parametrize("name", FULL_SIZE)
def test_it_lowers_for_the_cube_alone_with_both_operands_double_buffered(name, tmp_path):
    gemm = FULL_SIZE[name]
    hivm = lowered(gemm, kernel_for(gemm.dtype), tmp_path)
    assert "module_core_type<AIC>" in hivm
    assert "<ub>" not in hivm
    assert l1_buffers(hivm) == 4
    # One K step is two loads and a multiply, as the simulator has it.
    assert re.findall(r"call @(nd2nz|mma_tile|fixpipe|\w+)", hivm) == [
        "nd2nz",
        "nd2nz",
        "mma_tile",
        "fixpipe",
    ]
    assert f"@{KERNEL_NAME}(" in hivm


def test_one_buffer_reaches_the_compiler(tmp_path):
    kernel = kernel_for("fp16").replace(buffers=1)
    assert l1_buffers(lowered(FULL_SIZE["upstream"], kernel, tmp_path)) == 2


def test_it_lowers_for_atlas_a3(tmp_path):
    assert l1_buffers(lowered(FULL_SIZE["upstream"], kernel_for("fp16"), tmp_path, "Ascend910_9382")) == 4


def test_the_device_knows_this_triton_by_its_back_end():
    assert Npu.triton_backend in backends


def test_the_hint_is_found_where_later_releases_keep_it(monkeypatch):
    hint = tl.compile_hint
    assert triton_gemm.find_hint() is hint
    monkeypatch.delattr(tl, "compile_hint")
    assert triton_gemm.find_hint() is not hint
    monkeypatch.setitem(
        sys.modules, "triton.language.extra.cann.extension", SimpleNamespace(compile_hint=hint)
    )
    assert triton_gemm.find_hint() is hint
