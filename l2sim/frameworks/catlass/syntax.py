"""The C++ aliases that instantiate one of CATLASS's kernels, under the names that its examples give them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from l2sim.frameworks.framework import Code
from l2sim.problems import Gemm
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.kernel import sub_tile
from l2sim.schedules.schedule import Grid

_ELEMENTS = {
    "fp16": "half",
    "bf16": "bfloat16_t",
    "fp32": "float",
    "hf32": "float",
    "int32": "int32_t",
    "int8": "int8_t",
    "int4": "AscendC::int4b_t",
    "fp8": "float8_e4m3_t",
    "mxfp8": "float8_e4m3_t",
    "mxfp4": "float4_e2m1x2_t",
}
_CAST = (
    "Gemm::Kernel::RemovePaddingNDAndCast<Gemm::Kernel::PaddingTag::NO_PADDING, "
    "ArchTag, {}, {}, layout::RowMajor>"
)
LAYOUTS = {"mk": "RowMajor", "km": "ColumnMajor", "kn": "RowMajor", "nk": "ColumnMajor", "nz": "zN"}


class Source(NamedTuple):
    """How one of CATLASS's examples spells its kernel in C++.

    Attributes:
        policy: Its DispatchPolicy, with a field such as `{unit_flag}` for each switch.
        kernel: Its kernel's class, with `{}` for the usual arguments. This is empty if the example has an
            epilogue, a prologue or scales, because the user then keeps the example's own kernel.
        more: The name and text of its other aliases that depend on the problem. The texts have fields for the
            layouts and for the type of the output.
        policy_alias: The name that it gives to the policy.
        stores_sums: Whether the cube stores 32-bit sums, whatever the type of C.
    """

    policy: str
    kernel: str = ""
    more: tuple[tuple[str, str], ...] = ()
    policy_alias: str = "DispatchPolicy"
    stores_sums: bool = False

    @property
    def is_tla(self) -> bool:
        """Whether the example uses CATLASS's TLA templates, as all those for the 950 do."""
        return "ArchTag" in self.policy


def write_aliases(source: Source, grid: Grid, architecture: str, scheduler: str, splits_k: bool) -> Code:
    """Write the aliases. With `splits_k`, they are those of the split-K kernel that has the same policy."""
    gemm, kernel = grid.gemm, grid.kernel
    stages = dict(
        zip(("l1a", "l1b", "l0a", "l0b"), map(str, kernel.l1_stages + kernel.l0_stages), strict=True)
    )
    fields = {
        **stages,
        "l0c": str(kernel.accumulators),
        # MmadPingpong's last arguments are left out where they have their defaults.
        "stages": "" if set(stages.values()) == {"2"} else f", 1, false, {', '.join(stages.values())}",
        "cast": "void"
        if _output_of(gemm) == _sums_of(gemm)
        else _CAST.format(_sums_of(gemm), _output_of(gemm)),
        "unit_flag": str(kernel.unit_flag).lower(),
        "shuffle_k": str(kernel.shuffle_k).lower(),
        "hf32": str(gemm.dtype == "hf32").lower(),
        "a_layout": f"layout::{LAYOUTS[gemm.a_layout]}",
        "b_layout": f"layout::{LAYOUTS[gemm.b_layout]}",
        "output": _output_of(gemm),
        "bias": _sums_of(gemm) if gemm.bias else "void",
    }
    shape = (
        "tla::Shape<tla::Int<{}>, tla::Int<{}>, tla::Int<{}>>" if source.is_tla else "GemmShape<{}, {}, {}>"
    )
    sides = sub_tile(gemm, kernel, grid.soc) if source.stores_sums else (kernel.tile_m, kernel.tile_n)
    tiles = {
        "L1TileShape": shape.format(kernel.tile_m, kernel.tile_n, kernel.tile_k),
        "L0TileShape": shape.format(*sides, kernel.step_depth),
    }
    if source.is_tla:
        operands = _tla_operands(source, gemm, fields)
    else:
        operands = _operands(source, gemm, fields, splits_k or source.stores_sums)
    aliases = {
        "ArchTag": f"Arch::{architecture}",
        source.policy_alias: f"Gemm::{source.policy.format_map(fields)}",
        **operands,
        **{name: text.format_map(fields) for name, text in source.more},
    }
    # The tile and the scheduler, which a search chooses, stand together. They follow the types, and come
    # before the aliases that are built from them.
    built = {
        name: aliases.pop(name)
        for name in list(aliases)
        if re.search("TileShape|BlockScheduler", aliases[name])
    }
    aliases |= tiles | {"BlockScheduler": f"Gemm::Block::{scheduler}"} | built
    aliases |= _kernel_aliases(source, gemm, splits_k)
    return Code(scheduler, " ".join(_using(tiles)), _using(aliases), scheduler.partition("<L1")[0])


def _operands(source: Source, gemm: Gemm, fields: Mapping[str, str], stores_sums: bool) -> dict[str, str]:
    """Return the aliases for A2's operands. CType is the sums' type if an epilogue or a reduction follows."""
    element = _ELEMENTS[gemm.cube_dtype]
    stored = _sums_of(gemm) if stores_sums or gemm.dtype == "int8" else _output_of(gemm)
    aliases = {
        "AType": f"Gemm::GemmType<{element}, {fields['a_layout']}>",
        "BType": f"Gemm::GemmType<{element}, {fields['b_layout']}>",
        # Fixpipe scales the sums of int4 to fp16, whatever the epilogue makes of them.
        "CType": f"Gemm::GemmType<{'half' if gemm.dtype == 'int4' else stored}, layout::RowMajor>",
    }
    if gemm.bias:
        aliases["BiasType"] = f"Gemm::GemmType<{fields['bias']}, layout::VectorLayout>"
    if source.kernel:
        operands = ", ".join(aliases)
        aliases["BlockMmad"] = f"Gemm::Block::BlockMmad<DispatchPolicy, L1TileShape, L0TileShape, {operands}>"
    return aliases


def _tla_operands(source: Source, gemm: Gemm, fields: Mapping[str, str]) -> dict[str, str]:
    element = _ELEMENTS[gemm.cube_dtype]
    aliases = {
        "ElementA": element,
        "LayoutTagA": fields["a_layout"],
        "ElementB": element,
        "LayoutTagB": fields["b_layout"],
        "ElementC": _sums_of(gemm) if gemm.dtype == "int8" else _output_of(gemm),
        "LayoutTagC": "layout::RowMajor",
    }
    if source.kernel:
        aliases["ElementBias"] = fields["bias"]
        aliases["TileCopy"] = f"Gemm::Tile::PackedTileCopyTla<ArchTag, {', '.join(aliases)}>"
        aliases["BlockMmad"] = (
            "Gemm::Block::BlockMmadTla<DispatchPolicy, L1TileShape, L0TileShape, "
            "ElementA, ElementB, ElementC, ElementBias, TileCopy>"
        )
    return aliases


def _kernel_aliases(source: Source, gemm: Gemm, splits_k: bool) -> dict[str, str]:
    aliases, kernel = {}, source.kernel
    if splits_k and source.is_tla:
        kernel = "MultiCoreSplitkMatmulTla<{}>"
    elif splits_k:
        kernel = "SplitkMatmul<{}, ReduceAdd>"
        arguments = (
            f"ArchTag, {_sums_of(gemm)}, {_output_of(gemm)}, 1, ArchTag::UB_SIZE / {ACCUMULATOR_BYTES}"
        )
        aliases["ReduceAdd"] = f"Gemm::Kernel::SplitkReduceAdd<{arguments}>"
    if kernel:
        aliases["MatmulKernel"] = f"Gemm::Kernel::{kernel.format('BlockMmad, void, BlockScheduler')}"
    return aliases


def _sums_of(gemm: Gemm) -> str:
    """Return the C++ type in which the cube accumulates."""
    return "int32_t" if gemm.cube_dtype.startswith("int") else "float"


def _output_of(gemm: Gemm) -> str:
    return _ELEMENTS[gemm.output_dtype]


def _using(aliases: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"using {name} = {value};" for name, value in aliases.items())
