"""`Kernel`, which says how one core computes a tile, and the checks that a kernel fits a chip's buffers.

A core copies *panels* of A and B into L1. It moves shallower *steps* of them into L0A and L0B, and the cube
adds up their products in L0C. The order of the tiles is no part of a kernel: a schedule decides that.

Fixpipe can only round the sums and scale them by column. It also handles `accumulate`, and a bias or the
950's MX scales need no vector work either. All other work goes to the vector cores: widening narrow weights,
scaling by token, and SwiGLU. l2sim/workloads/fused.py times that work by default. Any other activation is
timed only if `epilogue_passes` states it. An unaligned C costs nothing extra when the vector cores store it,
so `finished_by="vector"` can be faster than Fixpipe, as in CATLASS's example 46.

Under split-K, each slice of K writes fp32 partial sums to a workspace. After a barrier, the tiles are dealt
out again and the vector cores add up the slices. This works with any tile order.

`separate`, `row_copies`, `offsets` and `epilogue_passes` need an event engine with the line cache, and
`confirm` cannot time them. A sequence cannot have `separate`. A separate pass costs one launch and its
copies, and finds in L2 whatever the GEMM left there.

Two rules here are approximate. B counts against L1 at its stored width, even if it is widened. And the way in
which `acc_wall="soft"` cuts a tile has not been compared with a compiler's output.
"""

import os
import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from math import lcm
from typing import NamedTuple

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.text import PathLike, as_path, located
from l2sim.base.settings.fields import Settings, setting
from l2sim.base.settings.presets import PresetReader, SourcedSettings, bundled, values_of
from l2sim.base.settings.units import counted, format_bytes
from l2sim.base.settings.values import (
    SWITCH,
    TEXT,
    Default,
    choice,
    described,
    either,
    integer,
    number,
    optional,
    several,
    size,
)
from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.problems.arithmetic import align, ceil_div
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.problems.gemm import EXTENT, Gemm

DEFAULT_KERNEL: str = Default("pto")
CANN = "cann"
MAX_BUFFERS = 8
MAX_L0_BUFFERS = 4
MAX_OFFSET_BYTES = 2**16
PARTIAL_SUMS, BIAS_PASS, QUANT_PASS = "partial-sums", "bias", "quantisation"
FIXPIPE, VECTOR = "fixpipe", "vector"
# These are the settings of a kernel for which `is_plain` holds.
PLAIN = {"separate": (), "row_copies": (), "offsets": (0, 0, 0), "epilogue_passes": 0}
# Each of these settings takes the place of the second for one input.
OWN_STAGES = {
    "a_buffers": "buffers",
    "b_buffers": "buffers",
    "l0a_buffers": "l0_buffers",
    "l0b_buffers": "l0_buffers",
}
# Each of these has a module of its name in l2sim/frameworks/, whose __init__.py says how to add another.
FRAMEWORKS = ("pto-isa", "pto-kernels", "catlass", "triton", "triton-diagonal", "tilelang", CANN)
_SHALLOWEST_STEP = 16

_PASS = described(
    {
        PARTIAL_SUMS: (
            "Each panel's product is added to C in memory, in 32 bits. A last pass converts C if its type "
            "is narrower."
        ),
        BIAS_PASS: "A later launch adds the bias, reading and writing all of C.",
        QUANT_PASS: "The kernel stores 32-bit sums, and a later launch converts them.",
    },
    aliases={"quant": QUANT_PASS, "quantization": QUANT_PASS},
)
_L0C_OVERFLOW = described(
    {
        "hard": "The tile is refused.",
        "soft": (
            "The tile's longer side is halved until the sums fit, as compilers such as PyPTO do. The pieces "
            "run in turn on one core."
        ),
    }
)
_FINISHER = described(
    {
        FIXPIPE: (
            "Fixpipe scales integer sums as it stores them, which it can do if there is no scale for each "
            "token."
        ),
        VECTOR: "Every tile leaves through the vector cores, even if it needs no arithmetic.",
    }
)
_AUTOMATIC_SPLIT = described(
    {
        "auto": "CATLASS's rule chooses the number of slices.",
    }
)


class Preset(NamedTuple):
    """The mark of a kernel that comes from a preset, whose framework will choose the remaining settings.

    Attributes:
        framework: The framework whose defaults apply.
        stated: The keys that the caller has changed, which those defaults leave alone.
        is_named: Whether the caller named the preset. If not, a language model may run another kernel.
    """

    framework: str | None
    stated: frozenset[str] = frozenset()
    is_named: bool = True


class Written(NamedTuple):
    """The mark of a kernel that was read from its source.

    Attributes:
        file: The source's name.
        waived: The rules of the framework's usual kernel that this one builds without, as keys of `Faults`.
    """

    file: str
    waived: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Kernel(Settings):
    """How one core computes a tile of a GEMM: the tile's size, the buffers and the pipeline.

    Get one from `load_kernel`, and vary it with `replace`, as in
    `load_kernel("catlass").replace(tile="128x128x256")`. A Kernel never changes.

    docs/reference/settings.md describes each setting.

    Attributes:
        preset: A mark that the kernel's framework may still choose some settings for the problem and the
            chip. It is None for a kernel from a file, and once those settings are chosen.
        written: A mark that the kernel was read from its source, by `read_kernel`.

    Raises:
        InputError: A setting is missing or out of range.
    """

    name: str = setting(TEXT, "The kernel's name in reports.", "custom")
    framework: str | None = setting(
        optional(choice(*FRAMEWORKS, aliases={"pto": "pto-isa"})),
        "The framework that the kernel is written in, which limits what `tune` may choose. A kernel from "
        "a file also takes its default order and layouts from it.",
        None,
    )
    chosen_by: str | None = setting(
        optional(choice(CANN)),
        "With `cann`, CANN's own rules choose the tile, the order and most other settings for each problem.",
        None,
    )
    tile_m: int = setting(EXTENT, "The rows of a tile of C. `--tile 128x256x256` sets this and the next two.")
    tile_n: int = setting(EXTENT, "The columns of a tile of C.")
    tile_k: int = setting(EXTENT, "The depth along K of a panel, which is what one load brings into L1.")
    a_depth_ratio: int = setting(
        integer(1, 64), "The panels of A are this many times as deep as `tile_k`.", 1
    )
    b_depth_ratio: int = setting(
        integer(1, 64), "The panels of B are this many times as deep as `tile_k`.", 1
    )
    l0_depth: int = setting(
        EXTENT,
        "The depth along K that the cube multiplies in one step. A step is never deeper than `tile_k`.",
        64,
    )
    buffers: int = setting(
        integer(1, MAX_BUFFERS), "The number of panels of each input that L1 holds. 2 is double buffering.", 2
    )
    a_buffers: int | None = setting(
        optional(integer(1, MAX_BUFFERS)), "The number of panels of A that L1 holds, if not `buffers`.", None
    )
    b_buffers: int | None = setting(
        optional(integer(1, MAX_BUFFERS)), "The number of panels of B that L1 holds, if not `buffers`.", None
    )
    l0_buffers: int = setting(
        integer(1, MAX_L0_BUFFERS),
        "The number of steps that L0A and L0B hold. If `buffers` is 1, only one is used.",
        2,
    )
    l0a_buffers: int | None = setting(
        optional(integer(1, MAX_L0_BUFFERS)),
        "The number of steps that L0A holds, if not `l0_buffers`. A step needs room in both L0A and L0B, so "
        "the smaller of their two numbers sets the time.",
        None,
    )
    l0b_buffers: int | None = setting(
        optional(integer(1, MAX_L0_BUFFERS)), "The number of steps that L0B holds, if not `l0_buffers`.", None
    )
    accumulators: int = setting(
        integer(1, 2),
        "The number of tiles that L0C holds. With 2, storing one tile overlaps multiplying the next.",
        1,
    )
    acc_wall: str = setting(_L0C_OVERFLOW, "What happens to a tile whose sums do not fit L0C.", "hard")
    resident: str | None = setting(
        optional(choice("a", "b")),
        "The input that stays in L1, for all of K, while a core's successive tiles share it.",
        None,
    )
    bypass: tuple[str, ...] = setting(
        several(choice("a", "b", "c")), "The operands that are loaded or stored without being kept in L2.", ()
    )
    split_k: int | str = setting(
        either(integer(1, 1024), _AUTOMATIC_SPLIT),
        "The number of slices into which K is cut. Each slice writes fp32 partial sums, which the vector "
        "cores then add up.",
        1,
    )
    shuffle_k: bool = setting(
        SWITCH,
        "Whether each core starts at a different panel along K and wraps round, as in CATLASS's ShuffleK.",
        False,
    )
    preload: bool = setting(
        SWITCH, "Whether a core loads the next tile's first panel before it stores the current tile.", False
    )
    unit_flag: bool = setting(
        SWITCH, "Whether storing a tile overlaps the multiplies around it, as with Ascend's unit flag.", False
    )
    unrounded_stores: bool = setting(
        SWITCH,
        "Whether a store takes as long as storing the 32-bit sums would. This is implied if the sums "
        "reach the vector cores through L2.",
        False,
    )
    quantises_a: bool = setting(
        SWITCH,
        "Whether CANN's integer matmul with a floating-point output first quantises A, as a W8A8 layer does.",
        False,
    )
    setup_us: float = setting(
        number(0, 1e6),
        "The time that the kernel takes before its first load, on top of the chip's launch time.",
        0,
    )
    sync_cycles: float = setting(
        number(0, 1e6), "The time for which the cube is idle after each step along K.", 0
    )
    block_dim: int | None = setting(
        optional(integer(1, MAX_CORES)),
        "The number of cores to launch (blockDim). With none, all cores are available.",
        None,
    )
    separate: tuple[str, ...] = setting(
        several(_PASS),
        "The work that takes an extra pass through memory because the kernel does not fuse it.",
        (),
    )
    row_copies: tuple[str, ...] = setting(
        several(choice("a", "b")),
        "The inputs that are copied one row at a time, at the chip's `row_copy_cycles` for each row.",
        (),
    )
    offsets: tuple[int, ...] = setting(
        several(size(0, MAX_OFFSET_BYTES)),
        "The bytes by which A, B and C each start past an aligned address, such as `0,64,0`.",
        (0, 0, 0),
    )
    epilogue_passes: int = setting(
        integer(0, 1000),
        "The number of simple vector instructions that a fused epilogue applies to each sum. This "
        "replaces the default dequantising or SwiGLU.",
        0,
    )
    finished_by: str | None = setting(
        optional(_FINISHER),
        "Which unit turns the sums into C. With none, the vector cores do so only where Fixpipe cannot.",
        None,
    )
    preset: Preset | None = field(default=None, compare=False, repr=False)
    written: Written | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_offsets()

    def _check_offsets(self) -> None:
        if len(self.offsets) != 3:
            raise InputError(f"offsets is {self.offsets}; it must have three items, for A, B and C")

    @property
    def is_plain(self) -> bool:
        """Whether it has no separate pass, row copy, offset or epilogue. Those need the line cache."""
        return not (self.separate or self.row_copies or any(self.offsets) or self.epilogue_passes)

    def offset_of(self, operand: str) -> int:
        """Return the bytes by which "a", "b" or "c" starts past an aligned address."""
        return self.offsets["abc".index(operand)]

    @property
    def tile(self) -> str:
        """The tile and the depth of a panel, such as "128x256x256"."""
        return f"{self.tile_m}x{self.tile_n}x{self.tile_k}"

    @property
    def a_depth(self) -> int:
        return self.tile_k * self.a_depth_ratio

    @property
    def b_depth(self) -> int:
        return self.tile_k * self.b_depth_ratio

    @property
    def l1_stages(self) -> tuple[int, int]:
        """The numbers of panels of A and of B that L1 holds."""
        return self.a_buffers or self.buffers, self.b_buffers or self.buffers

    @property
    def l0_stages(self) -> tuple[int, int]:
        """The numbers of steps that L0A and L0B hold."""
        both = self.l0_buffers if max(self.l1_stages) > 1 else 1
        return self.l0a_buffers or both, self.l0b_buffers or both

    @property
    def l1_buffering(self) -> str:
        """The stages of L1 in words, such as "2 buffers" or "1 buffer for A and 2 for B"."""
        a_stages, b_stages = self.l1_stages
        buffers = counted(a_stages, "buffer")
        return buffers if a_stages == b_stages else f"{buffers} for A and {b_stages} for B"

    @property
    def round_depth(self) -> int:
        """The least depth along K that is a whole number of panels of both A and B."""
        return lcm(self.a_depth, self.b_depth)

    @property
    def step_depth(self) -> int:
        """The depth along K of one step of the cube."""
        return min(self.l0_depth, self.tile_k)

    def replace(self, **changes: object) -> "Kernel":
        """Return a copy with these settings changed.

        `tile="128x256x256"` sets `tile_m`, `tile_n` and `tile_k` together, and `tile="128x256"` the first
        two.
        """
        if (tile := changes.pop("tile", None)) is not None:
            sides = tile if isinstance(tile, tuple | list) else re.split("[x*,\u00d7]", str(tile).lower())
            if len(sides) not in (2, 3):
                raise InputError(f"tile is {tile!r}; it must be MxNxK, such as 128x256x256")
            changes = dict(zip(("tile_m", "tile_n", "tile_k"), sides, strict=False)) | changes
        # A search makes thousands of copies, so only what changes is checked again.
        other = copy(self)
        for key, value in changes.items():
            spec = self.lookup(key)
            other._derive(spec.attribute, spec.kind.parse(spec.key, value))
            if preset := other.preset:
                other._derive("preset", preset._replace(stated=preset.stated | {spec.key}))
        other._check_offsets()
        return other

    def is_stated(self, key: str) -> bool:
        """Return whether this setting is fixed, so that no framework's default replaces it."""
        return self.preset is None or key in self.preset.stated

    def completed(self, defaults: Mapping[str, object] | None = None) -> "Kernel":
        """Return a copy in which every setting is fixed. `defaults` gives those that were not stated."""
        unstated = {key: value for key, value in (defaults or {}).items() if not self.is_stated(key)}
        other = self.replace(**unstated)
        other._derive("preset", None)
        return other


KernelLike = Kernel | PathLike


def is_given(kernel: KernelLike) -> bool:
    """Return whether the caller chose this kernel, as opposed to leaving the argument out."""
    return not isinstance(kernel, Default)


def load_kernel(kernel: KernelLike = DEFAULT_KERNEL, /, **changes: object) -> Kernel:
    """Return a kernel, with any settings changed, as in `load_kernel("catlass", split_k=2)`.

    Args:
        kernel: The name of a preset, such as "pto", "catlass", "triton", "tilelang" or "cann"; the path of a
            TOML file; or a Kernel.
        **changes: Settings to change, as in `Kernel.replace`.

    Returns:
        The Kernel. For a framework's preset, the settings that you did not change may still be chosen anew
            for each problem and chip, as that framework would choose them.

    Raises:
        InputError: The name or a setting is unknown, the file cannot be used, or a value is out of range.
    """
    if not isinstance(kernel, Kernel):
        if not isinstance(kernel, str | os.PathLike):
            raise InputError(f"kernel is {kernel!r}; it must be a name, a path or a Kernel")
        figures, is_preset = _figures(os.fspath(kernel)), not _is_file(os.fspath(kernel))
        is_named = is_given(kernel)
        with located(str(kernel)):
            kernel = Kernel.from_keys(values_of(figures))
        if is_preset and not kernel.chosen_by:
            kernel = replace(kernel, preset=Preset(kernel.framework, is_named=is_named))
    return kernel.replace(**changes) if changes else kernel


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def _figures(name: str) -> SourcedSettings:
    if _is_file(name):
        return _READER.read_file(as_path(name))
    preset = name.lower().replace("_", "-")
    if preset not in bundled("kernels"):
        raise unknown("kernel", name, [*bundled("kernels"), "FILE.toml"])
    return _preset_figures(preset)


@cache
def _preset_figures(name: str) -> SourcedSettings:
    return _READER.read(bundled("kernels")[name], name)


_READER = PresetReader(Kernel, _figures)


def l1_bytes(gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
    """Return the room that the panels of A and B take in L1. Bias and scale vectors are not counted."""
    a_stages, b_stages = kernel.l1_stages
    depths = {"a": kernel.a_depth * a_stages, "b": kernel.b_depth * b_stages}
    if kernel.resident:
        slices = kernel.split_k if isinstance(kernel.split_k, int) else 1
        longest = int(gemm.groups.depth.max())
        depths[kernel.resident] = min(longest, align(ceil_div(longest, slices), kernel.tile_k))
    rows, columns = align(kernel.tile_m, soc.cube_edge), align(kernel.tile_n, soc.cube_edge)
    a_bits = rows * depths["a"] * gemm.input_bits
    b_bits = columns * gemm.weights * depths["b"] * gemm.b_bits
    return (a_bits + b_bits) // 8


def l0c_bytes(gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
    """Return the room that the accumulators take in L0C."""
    return _accumulator_bytes(gemm, kernel, soc, *sub_tile(gemm, kernel, soc))


def sub_tile(gemm: Gemm, kernel: Kernel, soc: Soc) -> tuple[int, int]:
    """Return the rows and columns that the cube accumulates at once.

    These are the tile's own, unless `acc_wall` is soft. The longer side is then halved until they fit L0C.
    """
    rows, columns, edge = kernel.tile_m, kernel.tile_n, soc.cube_edge
    while (
        kernel.acc_wall == "soft"
        and max(rows, columns) > edge
        and _accumulator_bytes(gemm, kernel, soc, rows, columns) > soc.l0c_size_bytes
    ):
        if rows >= columns:
            rows = align(ceil_div(rows, 2), edge)
        else:
            columns = align(ceil_div(columns, 2), edge)
    return rows, columns


def drains_per_tile(gemm: Gemm, kernel: Kernel, soc: Soc) -> int:
    """Return the number of stores from L0C that one tile takes, which is one for each sub-tile."""
    rows, columns = sub_tile(gemm, kernel, soc)
    return ceil_div(kernel.tile_m, rows) * ceil_div(kernel.tile_n, columns)


def _accumulator_bytes(gemm: Gemm, kernel: Kernel, soc: Soc, rows: int, columns: int) -> int:
    area = align(rows, soc.cube_edge) * align(columns, soc.cube_edge)
    return area * ACCUMULATOR_BYTES * gemm.weights * kernel.accumulators


def staging_bytes(gemm: Gemm, kernel: Kernel, soc: Soc) -> tuple[int, int]:
    """Return the room that the cube's steps take in L0A and in L0B.

    These buffers limit no tile, because a step can always be made shallower.
    """
    a_bytes, b_bytes = (
        align(side, soc.cube_edge) * kernel.step_depth * slots * gemm.input_bits // 8
        for side, slots in zip(sub_tile(gemm, kernel, soc), kernel.l0_stages, strict=True)
    )
    return a_bytes, b_bytes * gemm.weights


def staged(gemm: Gemm, kernel: Kernel, soc: Soc) -> Kernel:
    """Return the kernel with its cube step halved as often as L0A and L0B need."""
    while kernel.step_depth >= 2 * _SHALLOWEST_STEP and overflows_l0(gemm, kernel, soc):
        kernel = kernel.replace(l0_depth=kernel.step_depth // 2)
    return kernel


def overflows_l0(gemm: Gemm, kernel: Kernel, soc: Soc) -> bool:
    """Return whether the staged steps overflow L0A or L0B. A chip may have neither buffer."""
    sizes = zip(staging_bytes(gemm, kernel, soc), (soc.l0a_size_bytes, soc.l0b_size_bytes), strict=True)
    return any(0 < size < needed for needed, size in sizes)


def check_fit(gemm: Gemm, kernel: Kernel, soc: Soc) -> None:
    """Raise InputError if the chip lacks the type, the buffers or a feature that the kernel needs."""
    soc.macs_per_cycle(gemm.needed_dtype)
    held = f"all of K for resident {kernel.resident.upper()}, " if kernel.resident else ""
    is_hard = kernel.acc_wall == "hard"
    soft = ", or set kernel.acc_wall=soft if your compiler cuts tiles up" if is_hard else ""
    needs = (
        ("L0C", l0c_bytes(gemm, kernel, soc), soc.l0c_size_bytes, "accumulators", f"M or N{soft}"),
        ("L1", l1_bytes(gemm, kernel, soc), soc.l1_size_bytes, held + kernel.l1_buffering, "K"),
    )
    for buffer, needed, room, use, side in needs:
        if needed > room:
            weights = f", {gemm.weights} weights" if gemm.weights > 1 else ""
            raise InputError(
                f"tile {kernel.tile} needs {format_bytes(needed)} of {buffer} ({gemm.dtype}{weights}, {use}) "
                f"but {soc.name} has {format_bytes(room)}; use a tile with a smaller {side}"
            )
    if kernel.epilogue_passes:
        soc.check_vectors("an epilogue")
        if PARTIAL_SUMS in kernel.separate:
            raise InputError(
                f"an epilogue needs whole sums, so kernel.separate cannot include {PARTIAL_SUMS}"
            )
    if kernel.bypass and not soc.l2_bypass:
        raise InputError(f"bypass is {','.join(kernel.bypass)}, but {soc.name} cannot bypass L2")
