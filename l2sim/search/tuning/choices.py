"""The record of a chosen kernel and order, and the distinct kernels that a list of choices must compile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from l2sim.frameworks.framework import Faults
from l2sim.problems import Gemm, Kernel
from l2sim.problems.named_shapes import Shape
from l2sim.schedules.schedule import width_of
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.workload import Tunable


def types_of(gemm: Gemm) -> tuple[str, ...]:
    """Return the types of the inputs and the output, and then the layouts of A and B."""
    return gemm.dtype, gemm.output_dtype, gemm.a_layout, gemm.b_layout


@dataclass(frozen=True)
class Instantiation:
    """One compiled kernel. Choices with equal instantiations need to be compiled only once.

    Attributes:
        soc: The chip's name.
        origin: The framework's kernel into which the lines go.
        types: The types of the inputs and of the output, and then the layouts of A and B.
        lines: The kernel's definition in its framework's syntax. It is empty for a kernel of your own.
        kernel: The settings.
        has_order: Whether the order is compiled in.
        has_usual_layouts: Whether A and B have the layouts that the framework's kernel has by default.
        caveat: A warning that comes with any dispatch table for this kernel.
    """

    soc: str
    origin: str
    types: tuple[str, ...]
    lines: tuple[str, ...]
    kernel: Kernel = field(compare=False)
    has_order: bool = field(compare=False)
    has_usual_layouts: bool = field(compare=False)
    caveat: str = field(compare=False)
    _settings: Kernel | None = field(repr=False)

    @classmethod
    def of(cls, case: GemmCase, lines: tuple[str, ...]) -> "Instantiation":
        framework = case.framework
        known = case.soc.name, case.origin, types_of(case.gemm), lines, case.kernel
        has_order = framework.compiles_order and framework.native(case.grid, case.schedule) is not None
        is_usual = types_of(case.gemm)[2:] == (framework.a_layouts[0], framework.b_layouts[0])
        return cls(*known, has_order, is_usual, framework.caveat, None if lines else case.kernel)

    def to_dict(self) -> dict[str, Any]:
        types = dict(zip(("dtype", "out_dtype", "a_layout", "b_layout"), self.types, strict=True))
        return {
            "soc": self.soc,
            "origin": self.origin,
            **types,
            "tile": self.kernel.tile,
            "lines": self.lines,
        }


def numbered(used: Iterable[Instantiation]) -> dict[Instantiation, int]:
    """Number the distinct kernels from 1: chip by chip, then by their types, and the shortest tile first.

    CANN's own matmuls come last on each chip, because they need no compiling.
    """
    distinct = list(dict.fromkeys(used))
    socs = list(dict.fromkeys(each.soc for each in distinct))
    distinct.sort(
        key=lambda each: (
            socs.index(each.soc),
            bool(each.kernel.chosen_by),
            each.origin,
            each.types,
            each.kernel.tile_m,
            each.kernel.tile_n,
        )
    )
    return {each: number for number, each in enumerate(distinct, 1)}


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A kernel and an order, with all that a user needs to adopt them.

    A Candidate adds its times, a ShapeChoice adds a shape, and a RangeChoice adds a range of M.

    Attributes:
        schedule: The order, as text that `simulate` takes.
        width: The order's own number, such as swizzleCountN. Some orders have none, and neither do experts
            that each keep the recipe's width.
        flags: The flags that select this choice. Append them to a `simulate` or `advise` command that names
            the problem.
        paste: The code that selects the order in the kernel's framework.
        paste_tile: The code that selects the tile there.
        why_not_buildable: Why the framework cannot build this choice. It is empty if the framework can.
        kernel: The kernel's settings. For work that is no GEMM, this is whatever describes its kernel.
        block_dim: The number of cores to launch.
        label: The order, shortened to fit a table's cell.
        launch: A sentence on how to start the kernel.
        instantiation: What must be compiled. Only a GEMM has one.
    """

    schedule: str
    width: int | None
    flags: str
    paste: str
    paste_tile: str = field(default="", repr=False)
    why_not_buildable: str = field(default="", repr=False)
    kernel: Kernel = field(repr=False)
    block_dim: int = field(repr=False)
    label: str = field(default="", repr=False)
    launch: str = field(default="", repr=False)
    instantiation: Instantiation | None = field(default=None, repr=False)

    @staticmethod
    def of(case: Tunable, flags: str, block_dim: int, faults: Faults | None = None) -> "Choice":
        """Describe a case. `faults` take the place of its own reasons for not building."""
        make = partial(
            Choice,
            schedule=str(case.schedule),
            width=width_of(case.schedule),
            flags=flags,
            block_dim=block_dim,
        )
        if not (gemm_case := case.lone_gemm):
            kernel: Any = getattr(case.problem, "kernel", case.problem)
            return make(kernel=kernel, paste=flags)
        code, framework = gemm_case.code(), gemm_case.framework
        return make(
            kernel=gemm_case.kernel,
            paste=code.order,
            paste_tile=code.tile,
            why_not_buildable=framework.why_not(faults or gemm_case.build_faults()),
            label=code.label,
            launch=framework.launch(gemm_case.grid, case.schedule, block_dim),
            instantiation=Instantiation.of(gemm_case, code.lines),
        )

    @property
    def family(self) -> str:
        """The name of the order without its parameters, such as "n-group"."""
        return self.schedule.partition(":")[0]

    @property
    def lines(self) -> tuple[str, ...]:
        """The lines that define the whole kernel, in the framework's syntax."""
        return self.instantiation.lines if self.instantiation else ()

    @property
    def buildable(self) -> bool:
        """Whether the kernel's framework can build this choice."""
        return not self.why_not_buildable

    def fields(self) -> dict[str, Any]:
        """Return the fields of a plain Choice, from which to make a record that extends it."""
        return self._values(*(each.name for each in fields(Choice)))

    def _values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class TunedShape(Choice):
    """The choice for one GEMM of a list, on one chip. Times are of one launch, under the default assumption.

    Attributes:
        soc: The chip's name.
        shape: The GEMM, with its name and the number of times that it runs.
        time_us: The time with this choice.
        baseline_time_us: The time with the kernel and the order that you have.
        confidence: The share of the plausible boards on which the choice is no slower than the baseline.
        torch_matmul_us: The time of torch.matmul, if CANN can run the problem.
        use_torch_matmul: Whether torch.matmul is clearly faster than the choice.
    """

    instantiation: Instantiation = field(repr=False)
    soc: str
    shape: Shape
    time_us: float
    baseline_time_us: float
    confidence: float
    torch_matmul_us: float | None
    use_torch_matmul: bool

    @property
    def tile(self) -> str:
        """The tile, such as "128x256x256"."""
        return self.kernel.tile

    @property
    def gain(self) -> float:
        """The share of the baseline's time that the choice saves."""
        return 1 - self.time_us / self.baseline_time_us

    def to_dict(self) -> dict[str, Any]:
        """Return the first columns of the choice's row. A subclass adds the others."""
        return {"soc": self.soc} | self.shape.to_dict()


def rows_of(choices: Sequence[TunedShape]) -> list[dict[str, Any]]:
    """Return each choice as a row for people and data tools, with the number of its kernel."""
    numbers = numbered(choice.instantiation for choice in choices)
    return [choice.to_dict() | {"kernel_index": numbers[choice.instantiation]} for choice in choices]


def kernels_of(choices: Sequence[TunedShape]) -> dict[int, Instantiation]:
    """Return the kernels that these choices need, in the order of their numbers."""
    numbers = numbered(choice.instantiation for choice in choices)
    return dict(sorted({numbers[choice.instantiation]: choice.instantiation for choice in choices}.items()))


def kernel_rows(choices: Sequence[TunedShape]) -> list[dict[str, Any]]:
    return [{"kernel_index": number, **kernel.to_dict()} for number, kernel in kernels_of(choices).items()]
