"""What every check of `advise` is given, and what it returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from l2sim.cases.gemm import GemmCase
from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.tuning.tiles import Copy, copies_of, retiled
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel

_MINOR_SHARE = 0.1


@dataclass(frozen=True)
class Subject:
    """The kernel under examination, with its simulated result."""

    case: GemmCase
    result: Result
    simulate: Callable[[GemmCase], Result]

    @property
    def gemm(self) -> Gemm:
        return self.case.gemm

    @property
    def kernel(self) -> Kernel:
        return self.case.kernel

    @property
    def soc(self) -> Soc:
        return self.case.soc

    @cached_property
    def copies(self) -> dict[str, Copy]:
        return copies_of(self.gemm, self.kernel, self.soc)

    def distinct_bytes(self, operand: str) -> int:
        return self.result.operands[operand.upper()].distinct_bytes or 0

    def times_loaded(self, operand: str) -> float:
        """How often, on average, the cores load each byte of "a" or "b"."""
        return self.result.operands[operand.upper()].read_bytes / self.distinct_bytes(operand)

    @cached_property
    def major_inputs(self) -> list[str]:
        """Those with a real share of the loads. The few rows of A in a decoding step have none."""
        loaded = {name: self.result.operands[name.upper()].read_bytes for name in "ab"}
        return [name for name, size in loaded.items() if size >= _MINOR_SHARE * sum(loaded.values())]

    def with_kernels(self, kernels: Iterable[Kernel]) -> list[GemmCase]:
        return [replace(self.case, kernel=kernel) for kernel in kernels]

    def nearest_tiles(self, cured: Callable[[Kernel], bool], **changes: object) -> list[GemmCase]:
        """Tiles that cure a fault and fit once `changes` are made, with as few sides changed as can be.

        A fix that moved further would be credited with gains that have nothing to do with the fault.
        """
        kernel = self.kernel.replace(**changes)

        def sides_changed(other: Kernel) -> tuple[int, bool]:
            output = (other.tile_m != kernel.tile_m) + (other.tile_n != kernel.tile_n)
            return output, other.tile_k != kernel.tile_k

        cures = list(filter(cured, retiled(self.gemm, kernel, self.soc)))
        fewest = min(map(sides_changed, cures), default=None)
        return self.with_kernels(cure for cure in cures if sides_changed(cure) == fewest)


class Suspicion(NamedTuple):
    """A fault, and ways to mend it. `blind_spot` says what the model leaves out of its price, if anything."""

    fault: str
    remedy: str
    fixes: Sequence[GemmCase]
    blind_spot: str = ""


Verdict = Suspicion | str
"""A fault, or why the kernel is sound."""
Check = Callable[[Subject], Verdict]


def named(operands: Iterable[str]) -> str:
    return " and ".join(operand.upper() for operand in operands)
