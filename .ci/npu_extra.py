"""Check pip's plan for the npu extra, which comes on standard input: can these packages work together?"""

import json
import sys

from l2sim_kernels.npu_software import version_faults

chosen = {
    own["metadata"]["name"].lower().replace("-", "_"): own["metadata"]["version"]
    for own in json.load(sys.stdin)["install"]
}
needed = ("torch", "torch_npu", "triton_ascend", "pybind11")
faults = [f"{name} is left out" for name in needed if name not in chosen] + list(version_faults(chosen))
if "triton" in chosen:
    faults.append("stock triton would overwrite triton-ascend; offer pip a CPU build of torch")
print("The npu extra resolves to", {name: chosen.get(name) for name in needed})
sys.exit("; ".join(faults) or None)
