"""A stand-in for mstuner_catlass and its generator. Its first arguments are the options of the build.

A launch takes 200 us, plus 20 for each unit of the swizzle's offset and the number of the output's round.
"""

import re
import sys
from pathlib import Path

import search_space  # noqa: F401
import search_space_config  # noqa: F401
from library import ArchTag
from manifest import OperationRegistry

KERNELS = {
    ArchTag.A2: ("00_basic_matmul", "06_optimized_matmul_without_padding"),
    ArchTag.ASCEND_950: ("43_ascend950_basic_matmul",),
}
LAYOUTS = {"RowMajor": "row", "ColumnMajor": "column", "zN": "zN"}

options = dict(word.lstrip("-").split("=") for word in sys.argv[1:] if word != "mstuner_catlass")
arch = {"2201": ArchTag.A2, "3510": ArchTag.ASCEND_950}[options.get("DCATLASS_ARCH", "2201")]
registry, manifest = OperationRegistry, []
for register in (
    registry.register_functions[arch] | registry.register_functions_high_priority[arch]
).values():
    register(manifest)

lines, built = ["case_id,task_duration(us),device_id,operation,description,m,n,k,A,B,C"], []
for kernel in manifest:
    assert kernel.kernel_type in KERNELS[arch]
    tensors = [(each.element_type.name, each.layout.name) for each in kernel[3:6]]
    swizzle = re.fullmatch(r"Gemm::Block::GemmIdentityBlockSwizzle<(\d+), ([01])>", kernel.block_swizzle)
    parts = ["x".join(map(str, part)) for part in (*tensors, kernel.l1_tile_shape, kernel.l0_tile_shape)]
    name = f"catlass_gemm_{kernel.kernel_type}_{'_'.join(parts)}_swizzle{swizzle[1]}x{swizzle[2]}"
    if options["DCATLASS_LIBRARY_KERNELS"] not in name:
        continue
    built.append(name)
    operands = [f"{dtype}:{LAYOUTS[layout]}" for dtype, layout in tensors]
    matches = all(options.get(flag, text) == text for flag, text in zip("ABC", operands, strict=True))
    if matches and options.get("kernels", "") in name:
        time_us = 200 + 20 * int(swizzle[1]) + int(Path(options["output"]).name[0])
        cells = [len(lines), f"{time_us:.3f}", 0, "Gemm", name, *(options[side] for side in "mnk"), *operands]
        lines.append(",".join(map(str, cells)))
Path("built.log").write_text("\n".join(built))
Path(options["output"]).write_text("\n".join(lines) + "\n")
