"""What l2sim knows of each kernel framework: the kernel that users start from, what builds, and its syntax.

Each framework has one module or folder here, which names the commit that it was read from. That published
source is called upstream. `framework.py` lists the questions that a framework answers, and `upstream.py`
has the checks that published kernels share. `defaults.py` finds a kernel's framework, and fills in what the
user left out.

Adding a framework
------------------
1. Write a module that is named after it, with `_` for `-`, and that has a function `framework_for`. This is
   `my_dsl.py`, for a kernel that walks zigzag bands::

       class _MyDsl(Swizzled):
           title = "MyDSL's matmul"
           b_layouts = ("kn",)

           def size_faults(self, grid: Grid) -> Faults:
               return super().size_faults(grid) | ragged_edges(grid, m=grid.kernel.tile_m)

           def write_code(self, grid: Grid, schedule: Schedule) -> Code:
               return Code(f"swizzle({width_of(schedule)}, {direction_of(schedule)})")

       def framework_for(gemm: Gemm, kernel: Kernel, soc: Soc) -> Framework:
           return _MY_DSL

       _MY_DSL = _MyDsl()

   The attributes of `Upstream` declare the chips, types, layouts and pipeline that the kernel has.
   For another order, derive from `Upstream` and return that order from `default`. `tune` then searches its
   family. If the kernel has several families, also list them in `orders` and accept them in `native`.

2. Add "my-dsl" to `FRAMEWORKS` in l2sim/problems/kernel.py, which lists what `kernel.framework` may be.

3. Add its kernel as a preset, models/kernels/my-dsl.toml::

       extends = "ascendc"
       status = "assumed"
       source = "MyDSL's tutorial"
       framework = "my-dsl"

`--kernel my-dsl` then works in every command. To check its answers, state its rules a second time in
tests/upstream_rules.py, from the framework's own source, and give them a branch in `broken_rules` there.
"""
