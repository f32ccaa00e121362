"""The generated tables of docs/reference/frameworks.md."""

from markdown_tables import print_table

import l2sim
from l2sim.base.settings.presets import bundled
from l2sim.frameworks.defaults import default_order
from l2sim.frameworks.upstream import Upstream
from l2sim.schedules.bands import NGroup
from l2sim.workloads.gemm import GemmCase

CHIPS = {"A2 and A3": "Ascend910B2", "the 950": "Ascend950PR_9599"}
SQUARE = {"m": 4096, "n": 4096, "k": 4096}
GROUPS = {"group_rows": [2048, 2048], "n": 4096, "k": 4096}

# Each problem is put to CATLASS's catalogue, with the preset that would be named for it.
PROBLEMS = {
    "A plain GEMM": ("catlass", SQUARE),
    "A plain GEMM, with `catlass-preload`": ("catlass-preload", SQUARE),
    "B stored as `nz`, with `catlass-preload`": ("catlass-preload", SQUARE | {"b_layout": "nz"}),
    "With a bias": ("catlass", SQUARE | {"bias": True}),
    "Batched": ("catlass", SQUARE | {"batch": 2}),
    "Groups of rows (experts)": ("catlass", GROUPS),
    "Groups along K": ("catlass", {"m": 4096, "n": 4096, "group_depths": [2048, 2048]}),
    "int8 to fp16 or bf16": ("catlass", SQUARE | {"dtype": "int8", "out_dtype": "fp16"}),
    "Groups of rows, int8 to fp16 or bf16": ("catlass", GROUPS | {"dtype": "int8", "out_dtype": "fp16"}),
    "`w8a16`": ("catlass", SQUARE | {"dtype": "w8a16"}),
    "`w4a8`": ("catlass", SQUARE | {"dtype": "w4a8"}),
    "int4 to bf16": ("catlass", SQUARE | {"dtype": "int4", "out_dtype": "bf16"}),
    "`mxfp8`": ("catlass", SQUARE | {"dtype": "mxfp8"}),
    "Batched `mxfp8`": ("catlass", SQUARE | {"dtype": "mxfp8", "batch": 2}),
    "`mxfp4`": ("catlass", SQUARE | {"dtype": "mxfp4"}),
}
# An example that has one of these faults is only the nearest one, and does not compute the problem.
OTHER_PROBLEM = {"dtype", "batch", "bias", "group_rows", "group_depths"}


def _case(kernel, chip, sizes=SQUARE):
    return GemmCase.of(l2sim.Gemm(**sizes), l2sim.load_soc(chip), None, kernel)


def _published_kernels():
    """Yield a label and a case for each preset that has a framework, and again if the 950 has another."""
    for name in sorted(bundled("kernels")):
        cases = {chips: _case(name, chip) for chips, chip in CHIPS.items()}
        first = next(iter(cases.values()))
        if not isinstance(first.framework, Upstream):
            continue
        if all(case.framework is first.framework for case in cases.values()):
            yield f"`{name}`", first
        else:
            yield from ((f"`{name}` on {chips}", case) for chips, case in cases.items())


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def starting_points():
    rows = []
    for label, case in _published_kernels():
        is_recipe = default_order(case.gemm, case.kernel, case.soc) == NGroup()
        order = "the recipe" if is_recipe else f"`{case.schedule.resolve(case.grid)}`"
        layout, line = f"`{case.gemm.b_layout}`", f"`{case.code().order}`"
        rows.append((label, case.framework.title, case.kernel.tile, layout, order, line))
    print_table(("`--kernel`", "Starts from", "Tile", "B", "Order", "The line that selects the order"), rows)


def what_each_takes():
    frameworks = dict.fromkeys(
        case.framework for _, case in _published_kernels() if case.kernel.framework != "catlass"
    )
    print_table(
        ("Kernel", "Input types", "Layouts of A", "Layouts of B"),
        [(each.title, *map(_listed, (each.types, each.a_layouts, each.b_layouts))) for each in frameworks],
    )


def catlass_examples():
    def example(case):
        return "none" if OTHER_PROBLEM & case.build_faults().keys() else f"`{case.framework.folder}`"

    rows = [
        (problem, *(example(_case(kernel, chip, sizes)) for chip in CHIPS.values()))
        for problem, (kernel, sizes) in PROBLEMS.items()
    ]
    split_k = (f"`{_case('catlass', chip).framework.split_k_folder}`" for chip in CHIPS.values())
    print_table(("Problem", *(f"Example on {chips}" for chips in CHIPS)), [*rows, ("Split-K", *split_k)])
