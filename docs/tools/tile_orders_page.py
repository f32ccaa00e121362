"""The generated parts of docs/reference/tile-orders.md, which come from the families of schedules."""

import inspect

import numpy as np
from settings_page import print_settings

import l2sim
from l2sim.schedules.families import FAMILIES, TASK_FAMILIES, parse_schedule
from l2sim.schedules.plan import make_plan
from l2sim.schedules.tasks import TaskGrid, task_plan

ROWS, COLUMNS, CORES = 6, 8, 4
# These settings show a family's pattern on so small a grid. Any other family is pictured with its defaults.
_PICTURED_SETTINGS = {
    "n-group": "width=3",
    "m-group": "width=2",
    "triton": "group_m=4",
    "aswt": "window=3",
    "diagonal": "threshold=4",
    "matmulv3": "block_m=3,block_n=4",
    "l2-split": "block_m=3,block_n=4",
    "cutlass": "max_swizzle=2",
    "single-core-split-k": "width=4",
    "sections": "kv_heads=2",
}
_PICTURED_BY_CORE = ("spmd", "single-core-split-k", "ranges")
# These change what happens within a tile or a task, and keep the order of another family.
_NOT_PICTURED = ("sawtooth", "stream-k")


def gemm_orders():
    soc, kernel = l2sim.load_soc(cores=CORES), l2sim.load_kernel()
    gemm = l2sim.Gemm(m=ROWS * kernel.tile_m, n=COLUMNS * kernel.tile_n, k=kernel.tile_k)
    for family in FAMILIES.values():
        _print_family(family, lambda schedule: make_plan(gemm, kernel, soc, schedule))


def attention_orders():
    # Under a causal mask, each tile of queries sees one more block of K and V than the tile before it.
    causal_costs = np.arange(1, ROWS + 1)[:, None].repeat(COLUMNS, axis=1)
    grid = TaskGrid.of(l2sim.load_soc(cores=CORES), causal_costs)
    for family in TASK_FAMILIES.values():
        _print_family(family, lambda schedule: task_plan(grid, schedule))


def _print_family(family, plan_of):
    print(f"\n### `{family.family}`\n")
    print(" ".join(inspect.getdoc(family).split()))
    if family.family not in _NOT_PICTURED:
        _print_picture(family.family, plan_of)
    if family.settings():
        print_settings(family)
    else:
        print()
    print(f"Source: {'; '.join(family.sources)}.\n")


def _print_picture(name, plan_of):
    text = f"{name}:{_PICTURED_SETTINGS[name]}" if name in _PICTURED_SETTINGS else name
    items = plan_of(parse_schedule(text)).items
    is_by_core = name in _PICTURED_BY_CORE
    grid = np.zeros((ROWS, COLUMNS), int)
    grid[items.m, items.n] = items.core if is_by_core else range(grid.size)
    print("\n```text")
    print(f"--schedule {text}{'   (here the numbers are cores)' if is_by_core else ''}\n")
    for row in grid:
        print(" ".join(f"{number:2}" for number in row))
    print("```")
