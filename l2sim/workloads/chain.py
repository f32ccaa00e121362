"""GEMMs in which each one's C is the next one's A, and may still be in L2."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from l2sim.base.errors import InputError
from l2sim.frameworks.cann.vector import VectorWork
from l2sim.hardware import Soc
from l2sim.problems import Gemm
from l2sim.program.lists import dirtying
from l2sim.schedules.plan import Plan
from l2sim.workloads.gemm import GemmCase, lower_in_turn
from l2sim.workloads.starts import History
from l2sim.workloads.workload import Description, Launches


class Chain(tuple[Gemm, ...]):
    """GEMMs that feed one another, as a workload for `sweep` or `size`: `Chain([up, down])`.

    A plain list of GEMMs is a list of shapes, in which each launch starts afresh.
    """


@dataclass(frozen=True)
class ChainCase:
    """The whole chain; or only the link at position `focus`, with L2 as the links before it leave it."""

    links: tuple[GemmCase, ...]
    focus: int | None = None

    def __post_init__(self) -> None:
        for position, (first, second) in enumerate(pairwise(self.links), 1):
            _check_link(position, first.gemm, second.gemm)
        if not all(link.kernel.is_plain for link in self.links):
            raise InputError(
                "the kernels of a chain cannot have separate, row_copies, offsets or an epilogue"
            )
        if any(link.kernel.chosen_by for link in self.links):
            raise InputError("a chain cannot have kernel cann; simulate each GEMM with start cold-weights")

    @property
    def soc(self) -> Soc:
        return self.links[0].soc

    @property
    def plan(self) -> Plan | None:
        return None if self.focus is None else self.links[self.focus].plan

    @property
    def measured(self) -> tuple[GemmCase, ...]:
        return self.links if self.focus is None else (self.links[self.focus],)

    @property
    def ways(self) -> int:
        return min(link.ways for link in self.links)

    @property
    def program_bytes(self) -> int:
        return sum(link.program_bytes for link in self.links)

    def on(self, soc: Soc) -> "ChainCase":
        return ChainCase(tuple(link.on(soc) for link in self.links), self.focus)

    def identity(self) -> Any:
        return [[link.identity() for link in self.links], self.focus]

    def launches(self, start: str) -> Launches:
        plans = [link.plan for link in self.links]
        earlier, programs = lower_in_turn(plans, self.soc, History.of(start))
        if start == "dirty":
            earlier = [dirtying(programs[-1], self.soc)]
        if self.focus is None:
            return Launches(earlier, programs, [*plans])
        return Launches(earlier + programs[: self.focus], [programs[self.focus]], [self.plan])

    def vector_work(self, start: str) -> VectorWork:
        works = [link.vector_work(start) for link in self.measured]
        passes = tuple(step for work in works for step in work.passes)
        return VectorWork(passes, cores=sum(work.cores for work in works))

    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for link in self.measured for note in link.notes()))

    def describe(self) -> Description:
        if self.focus is not None:
            return self.links[self.focus].describe()
        links = [link.describe() for link in self.links]
        return Description(
            operands=dict.fromkeys(links[0].operands),
            launches=len(links),
            schedule=" then ".join(str(link.schedule) for link in links),
            tiles=sum(link.tiles for link in links),
            flops=sum(link.flops for link in links),
            padded_flops=sum(link.padded_flops for link in links),
            kind=links[0].kind,
            dtype=links[0].dtype,
        )


def _check_link(position: int, first: Gemm, second: Gemm) -> None:
    """A is read at C's addresses, so the two must be the same bytes."""
    links = {
        "rows": (first.m, second.m),
        "groups": (first.group_rows, second.group_rows),
        "matrices": (len(first.group_depths) or first.batch, second.batch),
        "columns": (first.n, second.k),
        "element bits": (first.output_bits, second.input_bits),
        "layout": ("mk", second.a_layout),
        "row pitch": (first.pitch_elements("c"), second.pitch_elements("a")),
    }
    for what, (output, wanted) in links.items():
        if output != wanted:
            raise InputError(
                f"the output of GEMM {position} is not the input of GEMM {position + 1}: "
                f"they differ in {what}, {output} and {wanted}"
            )
