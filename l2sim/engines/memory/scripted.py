"""An L2 that decides nothing, but answers from a script. It serves to time Belady's policy.

The n-th request for a rectangle gets the script's n-th outcome for that rectangle. So the script's counts
hold even where the cores now come in another order: whichever core asks first takes the miss.
"""

from typing import Any, NamedTuple

import numpy as np

from l2sim.engines.compiling import inlined, signed, unsigned
from l2sim.engines.memory.directory import Directory, new_directory
from l2sim.engines.memory.interface import WRITERS, Lookup, Request
from l2sim.engines.tally import integer_columns
from l2sim.hardware import Soc
from l2sim.problems import Ints
from l2sim.program.program import Table

# Each row is a request, and then its outcome in sectors.
SCRIPT = integer_columns(
    "address", "rows", "row_bytes", "pitch_bytes", "writer", "hits", "misses", "write_backs"
)
_RECTANGLE = integer_columns("key", "next_row", "ready_tick")
_NONE = -1
_MIXER = 0x2545F4914F6CDD1D


@inlined
def _key(request: Any, sector_shift: int) -> Any:
    """Return a hash of the request, which is the same whether or not its rows were widened to sectors."""
    last_byte = request.address + request.row_bytes - 1
    key = (request.address >> sector_shift) * _MIXER + (last_byte >> sector_shift)
    return ((key * _MIXER + request.rows) * _MIXER + request.pitch_bytes) * _MIXER + request.writer


class ScriptedL2(NamedTuple):
    """A script and how far it has been read. Only the script's author knows what is held and what is dirty.

    Attributes:
        directory: It only hears when fetches arrive.
        rectangles: The distinct rectangles in order of their keys, each with its next row of the script.
        script: The outcomes, in the same order.
        arriving: Its one element is the rectangle that was accessed last.
    """

    directory: Directory
    rectangles: Table
    script: Table
    arriving: Ints

    @property
    def written_back(self) -> Ints:
        return self.directory.written_back

    def dirty_lines(self) -> Ints:
        return np.zeros(WRITERS, np.int64)

    def resident_lines(self) -> tuple[Ints, Ints]:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)


def new_scripted_l2(soc: Soc, script: Table) -> ScriptedL2:
    keys = _key(script.view(np.recarray), soc.sector_bytes.bit_length() - 1)
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    rectangles = np.zeros(len(distinct), _RECTANGLE)
    rectangles["key"], rectangles["next_row"] = distinct, firsts
    return ScriptedL2(
        new_directory(soc, 0, 1, [], sectored=True), rectangles, script[order], np.array([_NONE])
    )


@inlined
def access_script(cache: ScriptedL2, request: Request) -> Lookup:
    pool = cache.directory.pool[0]
    if cache.arriving[0] != _NONE:
        last = cache.rectangles[cache.arriving[0]]
        last.ready_tick = max(last.ready_tick, pool.arrival_tick)
    key, low, high = _key(request, pool.count_shift), 0, len(cache.rectangles) - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if cache.rectangles[unsigned(middle)].key < key else (low, middle)
    rectangle = cache.rectangles[unsigned(low)]
    outcome = cache.script[unsigned(rectangle.next_row)]
    rectangle.next_row += 1
    cache.arriving[0], pool.arrival_tick = low, 0
    ready_tick = signed(rectangle.ready_tick) if outcome.hits else 0
    return Lookup(outcome.hits, outcome.misses, outcome.write_backs, ready_tick, 0)
