"""What an engine needs of a memory system, and what a memory system needs of its L2."""

from typing import NamedTuple, Protocol

from l2sim.hardware.soc import MAX_WAYS, Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

CLEAN = 0  # otherwise a line's `writer` is the operand that dirtied it, plus one
WRITERS = 256
GENERAL = "general"  # in place of "line" and "block", where L2 must count sectors; see why_general_is_needed
JITTER_LEVELS = 2**16
HASH_FACTORS = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93
MAX_SPANNED_LINES = 2**63 // MAX_WAYS  # the line cache's clock of recency advances by each request's span


def sectors_per_count(soc: Soc, cache: str) -> int:
    """A cache that counts lines runs only if every request takes its lines whole."""
    return 1 if cache == GENERAL else soc.sectors_per_line


class Request(NamedTuple):
    """A core's access to a strided rectangle of bytes. Its lines are touched in rising order, each once."""

    core: int
    tick: int
    address: int
    rows: int
    row_bytes: int
    pitch_bytes: int
    writer: int
    allocates: bool
    exclusive: bool  # any request that touches one of its lines touches exactly the same ones


class Lookup(NamedTuple):
    """What L2 made of a Request. A GENERAL one counts sectors, here and in L2Contents; others, lines."""

    hits: int
    misses: int
    write_backs: int
    ready_tick: int  # when the last of the lines that hit arrives, or arrived
    crossing: int = 0  # between partitions that keep copies


class Service(NamedTuple):
    """What the memory system made of a transfer. It ends at least a tick after it starts."""

    end_tick: int
    hits: int  # in sectors, as are the rest
    misses: int
    fetched: int
    written: int  # to memory, with the dirty lines that it evicted
    free_tick: int  # when its pipe may start the next transfer: after its start, and by its end


class L2Contents(Protocol):
    """What anyone may read of an L2."""

    @property
    def written_back(self) -> Ints:
        """The dirty lines evicted so far, by writer."""

    def dirty_lines(self) -> Ints:
        """By writer."""

    def resident_lines(self) -> tuple[Ints, Ints]:
        """The lines held, in groups: the address at which each group begins, and its number of lines."""


class L2(L2Contents, Protocol):
    """An L2 decides what hits and what is evicted. The memory system decides how long that takes.

    Numba cannot call a method, so a compiled L2 has these two as functions.
    """

    def access(self, request: Request) -> Lookup: ...

    def arrive(self, tick: int) -> None:
        """Hear when the lines that the last access allocated come from memory, if they are fetched."""


class MemorySystem(Protocol):
    """It lasts from one phase or launch to the next. Its engine passes every transfer through `serve`."""

    @property
    def l2(self) -> L2Contents: ...

    @property
    def counts(self) -> Table:
        """COUNTS, by [core, operand]."""

    @property
    def busy_ticks(self) -> int:
        """How long memory has been busy so far."""
