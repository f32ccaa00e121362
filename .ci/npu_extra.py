"""Check pip's plan for the npu extra, which comes on standard input: can these packages work together?"""

import json
import sys

from l2sim_kernels.npu_software import stock_triton_faults, version_faults

metadata = {
    package["metadata"]["name"].lower().replace("-", "_"): package["metadata"]
    for package in json.load(sys.stdin)["install"]
}
chosen = {name: fields["version"] for name, fields in metadata.items()}
needed = ("torch", "torch_npu", "triton_ascend", "pybind11")
faults = [f"{name} is left out" for name in needed if name not in chosen] + list(version_faults(chosen))
faults += stock_triton_faults(chosen, metadata.get("triton_ascend", {}).get("requires_dist", []))
print("The npu extra resolves to", {name: chosen.get(name) for name in needed})
sys.exit("; ".join(faults) or None)
