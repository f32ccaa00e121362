"""A model's operators in order on one chip, with L2 carried from each to the next."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.frameworks.cann.choices import is_choice
from l2sim.frameworks.cann.vector import VectorWork
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel, align
from l2sim.problems.attention import Attention
from l2sim.problems.layers import Layers, OperatorWork
from l2sim.program import attention_layout as attention
from l2sim.program import tensors
from l2sim.program.lists import touching
from l2sim.program.placing import among, moved
from l2sim.program.program import Program
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.plan import Plan
from l2sim.workloads import state
from l2sim.workloads.attention import AttentionCase
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.starts import COLD_WEIGHTS
from l2sim.workloads.tasks import TaskCase, with_vector_rates
from l2sim.workloads.workload import Description, Launches, cautions_on

OPERANDS = tensors.OPERANDS + attention.OPERANDS + state.OPERANDS
_BOUNDARY_BYTES = 2**16  # whole lines on any chip
BETWEEN_OPERATORS = (
    "Norms, rotations, activations, routing and communication between the operators are not timed. "
    "Each operator finds its input where the one before it wrote."
)


class Link(NamedTuple):
    name: str
    case: GemmCase | TaskCase
    times: int


@dataclass(frozen=True)
class LayersCase:
    """Operators write their outputs into two buffers in turn, as an allocator that reuses memory would."""

    links: tuple[Link, ...]

    @classmethod
    def of(cls, layers: Layers, soc: Soc, schedule: ScheduleLike | None, kernel: Kernel) -> "LayersCase":
        """`schedule` and `kernel` are for the GEMMs. Attention has its own."""
        if kernel.separate:
            raise InputError("the kernel of Layers cannot have separate passes")
        soc = with_vector_rates(soc)

        def case_of(work: OperatorWork) -> GemmCase | TaskCase:
            if isinstance(work, Gemm):
                return GemmCase.completed(work, soc, schedule, kernel)
            if isinstance(work, Attention):
                return AttentionCase(work, soc, NGroup())
            return state.StateCase(work, soc, NGroup())

        return cls(tuple(Link(name, case_of(work), count) for name, work, count in layers.operators))

    @property
    def soc(self) -> Soc:
        return self.links[0].case.soc

    @property
    def plan(self) -> None:
        return None

    @property
    def ways(self) -> int:
        return min(link.case.ways for link in self.links)

    @property
    def program_bytes(self) -> int:
        return 2 * sum(link.case.program_bytes for link in self.links)

    def on(self, soc: Soc) -> "LayersCase":
        return LayersCase(tuple(link._replace(case=link.case.on(soc)) for link in self.links))

    def identity(self) -> Any:
        return [[name, case.identity(), times] for name, case, times in self.links]

    def launches(self, start: str) -> Launches:
        """Before them runs the end of the layer before: the last of the most frequent operators.

        A launch that has no Plan is no operator. It stands for the vector cores' writing of the next B.
        """
        if start not in ("cold", COLD_WEIGHTS):
            raise InputError(
                f"start is {start}, but Layers start on what the layer before left; leave it out"
            )
        own = [self._lowered(link) for link in self.links]
        before = max(reversed(range(len(own))), key=lambda place: self.links[place].times)
        buffer_bytes = align(max(program.end_address for program in own), _BOUNDARY_BYTES)
        programs, plans, free_address = [], list[Plan | None](), 2 * buffer_bytes
        for turn, place in enumerate([before, *range(len(own))]):
            program, (inputs, output) = own[place], _activations(self.links[place].case)
            shifts = dict.fromkeys(range(len(program.operands)), free_address)
            shifts |= dict.fromkeys(inputs, turn % 2 * buffer_bytes - program.addresses[inputs[0]])
            shifts[output] = (turn + 1) % 2 * buffer_bytes - program.addresses[output]
            if turn and (copy_bytes := _copy_of_b_bytes(self.links[place].case, program)):
                begin = program.addresses[tensors.B] + free_address
                programs.append(touching(OPERANDS, tensors.B, begin, begin + copy_bytes, self.soc))
                plans.append(None)
                inputs = [*inputs, tensors.B]
            plans.append(self.links[place].case.plan)
            programs.append(among(moved(program, shifts, self.soc), OPERANDS, [*inputs, output]))
            free_address += align(program.end_address, _BOUNDARY_BYTES)
        return Launches(programs[:1], programs[1:], plans[1:])

    @staticmethod
    def _lowered(link: Link) -> Program:
        try:
            return link.case.launches("cold").measured[0]
        except InputError as error:
            raise InputError(f"{link.name}: {error}") from None

    def vector_work(self, start: str) -> VectorWork:
        """That of each operator is in its own time."""
        return VectorWork()

    def describe(self) -> Description:
        described = [(link.case.describe(), link.times) for link in self.links]
        totals: dict[str, Any] = {
            figure: sum(getattr(own, figure) * times for own, times in described)
            for figure in ("launches", "tiles", "flops", "padded_flops")
        }
        return Description(dict.fromkeys(OPERANDS), **totals, kind="step")

    def notes(self) -> list[str]:
        # What would not build, or what CANN chose, is for one shape at a time.
        cases = [link.case for link in self.links if isinstance(link.case, TaskCase) or link.case.operator]
        own = (note for case in cases for note in case.notes() if not is_choice(note))
        rewriting = (
            f"The time of {name} includes the vector cores' work on its weights: {step.name}."
            for name, case, _ in self.links
            for step in case.vector_work(COLD_WEIGHTS).passes
            if step.source == "b"
        )
        return list(dict.fromkeys([BETWEEN_OPERATORS, *rewriting, *own, *cautions_on(self.soc)]))


def _copy_of_b_bytes(case: GemmCase | TaskCase, program: Program) -> int:
    """Return the size of the copy of B that CANN's vector cores leave in L2 for the cube, or 0."""
    passes = case.operator.passes if isinstance(case, GemmCase) and case.operator else ()
    if not any(step.source == "b" for step in passes):
        return 0
    size_bytes = program.addresses[tensors.C] - program.addresses[tensors.B]
    return size_bytes if size_bytes < case.soc.l2_size_bytes else 0


def _activations(case: GemmCase | TaskCase) -> tuple[list[int], int]:
    """The operands that the operator before has made, and the one that this makes for the next."""
    if isinstance(case, GemmCase):
        return [tensors.A], tensors.C
    if not isinstance(case, AttentionCase):
        return [state.INPUT], state.OUTPUT
    # K and V come from the cache if they are paged, and in decoding.
    work = case.work
    is_prefill = work.causal or (work.lengths == work.kv_lengths).all()
    made = [attention.Q, attention.K, attention.V] if is_prefill and not work.page_size else [attention.Q]
    return made, attention.OUT
