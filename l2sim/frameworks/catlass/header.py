"""The part of an exported C++ header that defines a dispatch table's kernels as CATLASS's types."""

import re
import string
from collections.abc import Mapping

_HEADERS = (
    *("catlass", "arch/arch", "layout/layout", "gemm/gemm_type", "gemm/dispatch_policy"),
    *("gemm/block/block_mmad", "gemm/block/block_swizzle"),
)
_HEADER_SECTION = string.Template("""
// Define L2SIM_CATLASS_KERNELS before you include this file, to get the kernels as CATLASS's types.
// A kernel exists only if CATLASS_ARCH names its chips, as it does in CATLASS's own builds.
// A kernel that has no MatmulKernel takes its epilogue or prologue from the example that it names above.
#ifdef L2SIM_CATLASS_KERNELS
$includes

namespace l2sim {
namespace kernels {
using namespace Catlass;

$structs

// Calls run with the kernel whose number is a Choice's kernel_index. Returns false if there is none.
template <class Run>
bool WithKernel(std::int64_t kernel_index, Run&& run) {
    switch (kernel_index) {
$cases
    default: return false;
    }
}

}  // namespace kernels
}  // namespace l2sim
#endif
""")


def header_section(kernels: Mapping[int, tuple[str, ...]]) -> str:
    """Write numbered instantiations as C++ structs, with the headers that they need and a way to pick one."""
    source = "".join(line for lines in kernels.values() for line in lines)
    classes = dict.fromkeys(re.findall(r"MatmulKernel = Gemm::Kernel::(\w+)", source))
    # A kernel's header is named after its class: BasicMatmul is in basic_matmul.hpp.
    file_names = (re.sub("(?<=.)(?=[A-Z])", "_", name).lower() for name in classes)
    file_names = (name.replace("single_core_splitk", "single_core_slicek") for name in file_names)  # but one
    headers = [*_HEADERS, *(f"gemm/kernel/{name}" for name in file_names)]
    if "Aswt" in source:
        headers.append("gemm/block/block_scheduler_aswt")
    structs, cases = [], []
    for number, lines in kernels.items():
        is_for_950 = any("Ascend950" in line for line in lines)
        guard = f"#if CATLASS_ARCH == {3510 if is_for_950 else 2201}"
        structs += [guard, f"struct Kernel{number} {{", *(f"    {line}" for line in lines), "};", "#endif"]
        cases += [guard, f"    case {number}: run(Kernel{number}{{}}); return true;", "#endif"]
    includes = "\n".join(f'#include "catlass/{header}.hpp"' for header in headers)
    return _HEADER_SECTION.substitute(includes=includes, structs="\n".join(structs), cases="\n".join(cases))
