"""Work on the vector cores, timed in closed form from its traffic. It is the same in every engine."""

from typing import NamedTuple

from l2sim.hardware import Soc

_VECTOR_BYTES = 256  # what one instruction handles in a cycle, for a chip that gives no measured rate


class VectorPass(NamedTuple):
    """One sweep over a tensor, on `cores` vector cores.

    `source` is the input that it reads, "a" or "b"; or "" for what the cube has just written.
    With `turns`, it works beside the cube, on one tile in each. `reduced_rows` each reduce to one number.
    `worked_bytes` adds up what each of its vector instructions handles, where the source shows them.
    """

    name: str
    source: str
    read_bytes: int
    written_bytes: int
    cores: int
    turns: int = 0
    reduced_rows: int = 0
    own_launch: bool = False
    quantises: bool = False  # its loads, instructions and stores together run at `vector_bytes_per_cycle`
    worked_bytes: int = 0
    busiest_cycles: float | None = None  # the time on the busiest core, where it is known from the Plan

    def fetched_bytes(self, soc: Soc, missing: frozenset[str]) -> int:
        """From memory. `missing` has the inputs that L2 does not hold at the start."""
        overflows = self.read_bytes + self.written_bytes > soc.l2_size_bytes and not self.turns
        return self.read_bytes if overflows or self.source in missing else 0

    def time_us(self, soc: Soc, missing: frozenset[str]) -> float:
        if self.busiest_cycles is not None:
            l2_s = (self.read_bytes + self.written_bytes) / (soc.l2_bandwidth_bytes_per_s or float("inf"))
            return 1e6 * max(self.busiest_cycles / soc.clock_hz, l2_s)
        moved_bytes, fetched_bytes = self.read_bytes + self.written_bytes, self.fetched_bytes(soc, missing)
        copying = soc.load_bytes_per_cycle / soc.vectors_per_core
        rate = min(copying, soc.vector_bytes_per_cycle) if self.quantises else copying
        cycles = moved_bytes / rate + self.reduced_rows * soc.vector_row_cycles
        cycles += self.worked_bytes / (soc.vector_pass_bytes_per_cycle or _VECTOR_BYTES)
        # What it writes stays in L2, until L2 is full.
        evicted_bytes = min(
            self.written_bytes, max(0, fetched_bytes + self.written_bytes - soc.l2_size_bytes)
        )
        return 1e6 * max(
            cycles / self.cores / soc.clock_hz,
            moved_bytes / (soc.l2_bandwidth_bytes_per_s or float("inf")),
            (fetched_bytes + evicted_bytes) / soc.memory_bandwidth_bytes_per_s,
        )


class VectorWork(NamedTuple):
    """The passes of one operator. `missing` has the inputs that L2 does not hold at its start.

    Vector work that is in the Program adds only the start of its `cores`, and any `setup_us` of the kernel.
    """

    passes: tuple[VectorPass, ...] = ()
    missing: frozenset[str] = frozenset()
    cores: int = 0
    setup_us: float = 0

    @property
    def launches(self) -> int:
        """Beside the cube's."""
        return sum(step.own_launch for step in self.passes)

    def beside_cube_us(self, soc: Soc) -> float:
        """Return the time of the passes that take turns with the cube."""
        return sum(step.time_us(soc, self.missing) for step in self.passes if step.turns)

    def added_us(self, cube_us: float, soc: Soc) -> float:
        """To a launch whose cube cores take `cube_us`."""
        started = sum(step.cores for step in self.passes if step.own_launch)
        started += max((step.cores for step in self.passes if not step.own_launch), default=self.cores)
        total_us = self.launches * soc.launch_us + started * soc.vector_launch_us + self.setup_us
        for step in self.passes:
            time_us = step.time_us(soc, self.missing)
            # Two stages of a pipeline take as long as the slower, and one turn of the other.
            hidden_us = min(time_us, cube_us) * (1 - 1 / step.turns) if step.turns else 0
            total_us += time_us - hidden_us
            cube_us -= hidden_us  # The passes share the vector cores, so they cannot hide in the same time.
        return total_us
