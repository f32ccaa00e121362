"""`Reading`, which is what a framework's reader makes of one kernel in a source."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.problems.dtypes import DTYPES, OUTPUT_BITS, of_operands, plain_name
from l2sim.problems.kernel import MAX_L0_BUFFERS
from l2sim.readers.kernel_sources.values import Number, Spot
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.schedule import Schedule

_MAX_ACCUMULATORS = 2
# `plain_name` knows the other spellings.
_TYPE_NAMES = {
    "int4b": "int4",
    "int": "int32",
    "e4m3_float8": "fp8",
    "e5m2_float8": "fp8",
    "float8_e4m3": "fp8",
    "float4_e2m1x2": "mxfp4",
    "float4_e1m2x2": "mxfp4",
    "float4_e2m1fn": "mxfp4",
}


class Knob(NamedTuple):
    """A number in the source that sets something.

    Attributes:
        key: What it sets, such as "tile_m" or "width". patches.py says what a choice gives each key.
        number: The number.
        is_local: Whether it can change in just the place where the framework is given it. That is not so for
            a constant that a hand-written kernel also uses in its addresses.
    """

    key: str
    number: Number
    is_local: bool = False


@dataclass
class Reading:
    """One kernel of a source.

    Attributes:
        framework: The preset that the kernel starts from.
        title: The framework's name, with the kind of kernel.
        spot: Where the kernel is.
        family: The family of chips that it is written for, if the source says.
        guards: The conditions that select this kernel, and that are known only at run time.
        problem: The settings of the Gemm, apart from the sizes.
        sizes: M, N, K and the batch, where the source has them.
        groups: The setting of the Gemm that the kernel is given at run time: "batch", "group_rows" or
            "group_depths".
        settings: The settings of the Kernel. The framework's compiler chooses `l0_depth` if it is absent.
        schedule: The order.
        epilogue: What is done to the sums, in words.
        knobs: The numbers that a patch may change.
        ignored: For each thing that changes the time and is not simulated as written, the reason.
        shared: The places that also set one of the source's other kernels, each with whether that kernel is
            written separately and has another type.
        size_fault: Why the kernel cannot run with these sizes, if it cannot.
        caution: What to check after a patch.
    """

    framework: str
    title: str
    spot: Spot
    family: str | None = None
    guards: tuple[str, ...] = ()
    problem: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, Number] = field(default_factory=dict)
    groups: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    schedule: Schedule = field(default_factory=RowMajor)
    epilogue: str = "none"
    knobs: list[Knob] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)
    shared: dict[Spot, bool] = field(default_factory=dict)
    size_fault: str = ""
    caution: str = ""

    def take(self, key: str, number: Number, is_local: bool = False) -> int:
        """Return the number's value, and remember where a patch would change it."""
        self.knobs.append(Knob(key, number, is_local))
        return number.known(key)

    def set_types(self, names: Iterable[str], has_scales: bool = False) -> None:
        """Set the types from the source's names for those of A, B and C."""
        a, b, c = (_TYPE_NAMES.get(name, name) for name in map(plain_name, names))
        for operand, name, allowed in (("A", a, DTYPES), ("B", b, DTYPES), ("C", c, OUTPUT_BITS)):
            if name not in allowed:
                raise InputError(f"the type of {operand} is {name}, which is no type that l2sim has")
        dtype = of_operands(a, b)
        self.problem |= {"dtype": "mxfp8" if has_scales and dtype == "fp8" else dtype, "out_dtype": c}

    def set_panels(self, a_depth: int, b_depth: int) -> None:
        """Set the depths of the panels of A and B in L1."""
        depth = min(a_depth, b_depth)
        if depth < 1 or max(a_depth, b_depth) % depth:
            raise InputError(
                f"the panels are {a_depth} and {b_depth} deep; one must be a multiple of the other"
            )
        self.settings |= {
            "tile_k": depth,
            "a_depth_ratio": a_depth // depth,
            "b_depth_ratio": b_depth // depth,
        }

    def set_stages(self, l1: tuple[int, int], l0: tuple[int, int], accumulators: int) -> None:
        """Set the numbers of buffers, each for A and for B."""
        if max(l0) > MAX_L0_BUFFERS or accumulators > _MAX_ACCUMULATORS:
            self.ignored["L0 stages"] = (
                f"l2sim has at most {MAX_L0_BUFFERS} stages of L0A and L0B, and {_MAX_ACCUMULATORS} of L0C."
            )
        self.settings["accumulators"] = min(accumulators, _MAX_ACCUMULATORS)
        l0 = min(l0[0], MAX_L0_BUFFERS), min(l0[1], MAX_L0_BUFFERS)
        for both, each, counts in (("buffers", ("a", "b"), l1), ("l0_buffers", ("l0a", "l0b"), l0)):
            if counts[0] == counts[1]:
                self.settings[both] = counts[0]
            else:
                self.settings |= {f"{name}_buffers": count for name, count in zip(each, counts, strict=True)}

    def ignore_order(self, why: str) -> None:
        self.ignored["order"] = f"{why}, so row-major order is simulated. To name another, give --schedule."


Candidate = Callable[[], Reading]
"""A kernel that was found. Calling it reads the kernel, or raises InputError."""
