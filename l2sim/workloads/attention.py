"""Attention on one chip, in one order."""

from dataclasses import dataclass
from functools import cached_property

from l2sim.base.errors import InputError
from l2sim.frameworks.cann.attention import as_run
from l2sim.frameworks.cann.vector import VectorWork
from l2sim.problems import align
from l2sim.problems.attention import MOST_DECODED_TOKENS, Attention, AttentionKernel
from l2sim.program.attention import AttentionLowering
from l2sim.program.attention_layout import OPERANDS, K, Q, V
from l2sim.program.attention_tasks import AttentionTasks
from l2sim.program.lists import dirtying
from l2sim.program.placing import moved
from l2sim.schedules.families import parse_schedule
from l2sim.schedules.schedule import Schedule
from l2sim.schedules.tasks import TaskGrid
from l2sim.workloads.starts import History, is_loop
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.workload import Description, Launches

ORDERS_UNMEASURED = (
    "No published Ascend measurement compares two orders of attention, so what an order gains is the "
    "model's word alone."
)
_UNTIMED_CONVERSION = "a quantised KV cache. Converting it is not timed, so a board may be slower"
_FITTED_FAMILIES = ("a2", "a5")
_BYTES_PER_TASK = 700
_BYTES_PER_BLOCK = 3000  # a little over the peak that was measured


@dataclass(frozen=True)
class AttentionCase(TaskCase):
    work: Attention

    @cached_property
    def tasks(self) -> AttentionTasks:
        return AttentionTasks(as_run(self.work, self.soc), self.soc)

    @property
    def kernel(self) -> AttentionKernel:
        """The kernel that runs, which CANN may have chosen for this work and chip."""
        return self.tasks.work.kernel

    @cached_property
    def _lowering(self) -> AttentionLowering:
        return AttentionLowering(self.tasks, self.plan)

    @property
    def grid(self) -> TaskGrid:
        return self.tasks.grid

    @property
    def own_order(self) -> Schedule:
        return parse_schedule(self.kernel.order)

    @property
    def axes(self) -> tuple[str, str]:
        tiles = f"tiles of {self.tasks.listed.queries.max()} queries"
        return f"{tiles}, in parts" if self.tasks.is_split else tiles, "heads"

    @property
    def program_bytes(self) -> int:
        blocks = self._lowering.distinct_blocks
        return self.grid.tiles * _BYTES_PER_TASK + blocks * _BYTES_PER_BLOCK

    def launches(self, start: str) -> Launches:
        """Q has the part of A in a start, and K and V that of B."""
        if is_loop(start):
            raise InputError(f"start is {start}, but attention has no weights; cold-weights renews K and V")
        self.soc.check_vectors("attention")
        self.tasks.check_fit()
        program, history = self._lowering.program(), History.of(start)
        earlier = [dirtying(program, self.soc)] if start == "dirty" else []
        if history.launches:
            fresh = [operand for operand, side in ((Q, "a"), (K, "b"), (V, "b")) if side in history.fresh]
            past = align(program.end_address, self.soc.line_size_bytes)
            earlier = [moved(program, dict.fromkeys(fresh, past), self.soc)]
        return Launches(earlier, [program], [self.plan])

    def vector_work(self, start: str) -> VectorWork:
        return VectorWork(
            cores=self.plan.block_dim * self.soc.vectors_per_core, setup_us=self.kernel.setup_us
        )

    def describe(self) -> Description:
        return Description(
            operands=dict.fromkeys(OPERANDS) | self.work.distinct_bytes(),
            schedule=str(self.plan.schedule),
            tile=self.kernel.tile,
            tiles=len(self.plan),
            flops=self.work.flops,
            padded_flops=self.tasks.padded_flops,
            kind="" if self._untested else self._phase,
            dtype=self.work.dtype,
        )

    @property
    def _phase(self) -> str:
        """A few tokens on a longer context count as decoding, as in speculative decoding."""
        length = self.work.lengths.max()
        return (
            "decode" if length <= MOST_DECODED_TOKENS and length < self.work.kv_lengths.max() else "prefill"
        )

    @property
    def _untested(self) -> list[str]:
        """What this attention has that no measured one has. A window or a chunk only shortens the walk."""
        work = self.work
        is_sparse = (work.top_k or work.compression) and not work.indexer
        features = {
            "the time of an indexer": work.indexer,
            "attention over selected or compressed tokens": is_sparse,
            _UNTIMED_CONVERSION: work.is_kv_quantised,
        }
        return [feature for feature, is_there in features.items() if is_there]

    def notes(self) -> list[str]:
        notes = [ORDERS_UNMEASURED, *super().notes()]
        notes += [f"No measurement tests {feature}." for feature in self._untested]
        if self.soc.family not in _FITTED_FAMILIES:
            notes.append(f"No measurement of attention on a chip like {self.soc.name} backs this time.")
        if self.work.kernel.chosen_by and not self.work.indexer:
            notes.append(f"CANN is taken to run this call with the kernel {self.kernel.name}.")
        return notes
