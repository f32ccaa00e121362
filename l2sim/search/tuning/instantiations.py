"""The distinct kernels that must be compiled to serve a list of choices."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from l2sim.problems import Gemm, Kernel
from l2sim.workloads.gemm import GemmCase


def types_of(gemm: Gemm) -> tuple[str, ...]:
    return gemm.dtype, gemm.output_dtype, gemm.a_layout, gemm.b_layout


@dataclass(frozen=True)
class Instantiation:
    """One compiled kernel. `lines` define it in its framework's syntax, and `origin` names where they go.

    `types` are those of the inputs and the output, and then the layouts of A and B. `has_order` says that the
    order is compiled in. A kernel of the user's own has no lines, so only its settings tell it from another.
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
    """Number the distinct ones from 1: chip by chip, then by their types, and the shortest tile first.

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
