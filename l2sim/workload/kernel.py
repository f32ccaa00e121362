"""How one core computes a tile: sizes, buffers and hints. The order of the tiles is a schedule's."""

import os
import re
from dataclasses import dataclass
from functools import cache

from l2sim.errors import InputError, unknown
from l2sim.files.text import PathLike, as_path, located
from l2sim.hardware.soc import MAX_CORES
from l2sim.settings.fields import Settings, setting
from l2sim.settings.presets import Figures, PresetReader, bundled
from l2sim.settings.values import SWITCH, TEXT, choice, either, integer, number, optional, several, size
from l2sim.workload.gemm import EXTENT

DEFAULT_KERNEL = "pto"
MAX_BUFFERS = 8
MAX_OFFSET_BYTES = 2**16
PARTIAL_SUMS, BIAS_PASS, QUANT_PASS = "partial-sums", "bias", "quantisation"
PLAIN = {"separate": (), "row_copies": (), "offsets": (0, 0, 0)}

_PASS = choice(PARTIAL_SUMS, BIAS_PASS, QUANT_PASS, aliases={"quant": QUANT_PASS, "quantization": QUANT_PASS})


@dataclass(frozen=True, kw_only=True)
class Kernel(Settings):
    """A kernel's pipeline. Get one from `load_kernel`, and vary it with `replace`."""

    name: str = setting(TEXT, "name in reports", "custom")
    tile_m: int = setting(EXTENT, "rows of an output tile")
    tile_n: int = setting(EXTENT, "columns of an output tile")
    tile_k: int = setting(EXTENT, "depth of one L1 panel of B")
    a_depth_ratio: int = setting(integer(1, 64), "A's panels are this many times as deep as B's", 1)
    l0_depth: int = setting(EXTENT, "depth of one cube step, if the panel is no shallower", 64)
    buffers: int = setting(integer(1, MAX_BUFFERS), "L1 slots for each operand", 2)
    l0_buffers: int = setting(integer(1, 2), "L0A and L0B slots; never more than `buffers`", 2)
    accumulators: int = setting(integer(1, 2), "L0C slots; with two, a store overlaps the next tile", 1)
    acc_wall: str = setting(choice("hard", "soft"), "soft: a tile that overflows L0C is cut up", "hard")
    resident: str | None = setting(optional(choice("a", "b")), "operand whose whole strip stays in L1", None)
    bypass: tuple[str, ...] = setting(several(choice("a", "b", "c")), "operands that skip L2", ())
    split_k: int | str = setting(either(integer(1, 1024), choice("auto")), "slices of K", 1)
    shuffle_k: bool = setting(SWITCH, "core c starts at K panel c and wraps round", False)
    preload: bool = setting(SWITCH, "a store follows the next tile's first panel", False)
    unit_flag: bool = setting(SWITCH, "a store overlaps the multiplies around it", False)
    sync_cycles: float = setting(number(0, 1e6), "idle cube time after each K step", 0)
    block_dim: int | None = setting(optional(integer(1, MAX_CORES)), "cores launched, if not all", None)
    separate: tuple[str, ...] = setting(several(_PASS), "work that takes a pass through memory", ())
    row_copies: tuple[str, ...] = setting(several(choice("a", "b")), "operands copied row by row", ())
    offsets: tuple[int, ...] = setting(
        several(size(0, MAX_OFFSET_BYTES)), "bytes by which A, B and C start past a boundary", (0, 0, 0)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.offsets) != 3:
            raise InputError(f"offsets is {self.offsets}; it must have three items, for A, B and C")

    @property
    def is_plain(self) -> bool:
        """Whether it has no separate passes, row copies or offsets, which only the line cache models."""
        return not (self.separate or self.row_copies or any(self.offsets))

    def offset_of(self, operand: str) -> int:
        """In bytes, for "a", "b" or "c"."""
        return self.offsets["abc".index(operand)]

    @property
    def tile(self) -> str:
        return f"{self.tile_m}x{self.tile_n}x{self.tile_k}"

    @property
    def a_depth(self) -> int:
        return self.tile_k * self.a_depth_ratio

    @property
    def step_depth(self) -> int:
        return min(self.l0_depth, self.tile_k)

    def replace(self, **changes: object) -> "Kernel":
        """A copy with these settings changed. `tile="128x256x256"` sets three; its K may be left out."""
        tile = changes.pop("tile", None)
        if tile is None:
            return super().replace(**changes)
        sides = list(tile) if isinstance(tile, tuple | list) else re.split("[x*,\u00d7]", str(tile).lower())
        if len(sides) not in (2, 3):
            raise InputError(f"tile is {tile!r}; it must be MxNxK, such as 128x256x256")
        return super().replace(**dict(zip(("tile_m", "tile_n", "tile_k"), sides, strict=False)) | changes)


KernelLike = Kernel | PathLike


def load_kernel(kernel: KernelLike = DEFAULT_KERNEL, /, **changes: object) -> Kernel:
    """The kernel with this name ("pto"), or in this TOML file, with any settings changed."""
    if not isinstance(kernel, Kernel):
        if not isinstance(kernel, str | os.PathLike):
            raise InputError(f"kernel is {kernel!r}; it must be a name, a path or a Kernel")
        figures = _figures(os.fspath(kernel))
        with located(str(kernel)):
            kernel = Kernel.from_keys({key: figure.value for key, figure in figures.items()})
    return kernel.replace(**changes) if changes else kernel


def _figures(name: str) -> Figures:
    if name.lower().endswith(".toml"):
        return _READER.read_file(as_path(name))
    preset = name.lower().replace("_", "-")
    if preset not in bundled("kernels"):
        raise unknown("kernel", name, [*bundled("kernels"), "FILE.toml"])
    return _preset_figures(preset)


@cache
def _preset_figures(name: str) -> Figures:
    return _READER.read(bundled("kernels")[name], name)


_READER = PresetReader(Kernel, _figures)
