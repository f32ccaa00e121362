"""What each step of a Program costs on a Soc when nothing else is in its way. All engines use these."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program.program import COMPUTE, READ, TRANSFER, Phase, Table
from l2sim.workload.arithmetic import ceil_div

TICKS_PER_CYCLE = 64
MAX_TICKS = (2**63 - 1) >> MAX_CORES.bit_length()  # an event holds its tick, core and pipe in 64 bits
_ALIGNMENTS_BYTES = (256, 128, 32, 1)

Floats = NDArray[np.float64]


def _extended(dtype: np.dtype[Any], *columns: tuple[str, str]) -> np.dtype[Any]:
    return np.dtype([*((name, dtype[name]) for name in dtype.names or ()), *columns], align=True)


_COSTED_TRANSFER = _extended(
    TRANSFER, ("hit_ticks", "f8"), ("ticks_per_miss", "f8"), ("ticks_per_sharer", "f8")
)
_COSTED_COMPUTE = _extended(COMPUTE, ("mte1_ticks", "i8"), ("cube_ticks", "i8"), ("bubble_ticks", "i8"))


class Costs(NamedTuple):
    """A phase's tables with their costs as further columns. Those of a compute are for one step."""

    transfers: Table
    computes: Table
    store_overlap: float  # the share of a store during which the next tile may already multiply


def memory_ticks_per_line(soc: Soc) -> float:
    return soc.line_size_bytes / soc.memory_bytes_per_cycle * TICKS_PER_CYCLE


def transfer_cycles(transfers: Table, soc: Soc, loads_contend: bool) -> tuple[Floats, Floats]:
    """For each transfer: its cycles if every line hits, and the cycles that each fetched line adds."""
    rows, row_bytes, pitch = transfers["rows"], transfers["row_bytes"], transfers["pitch_bytes"]
    size_bytes, strided, requests = rows * row_bytes, _is_strided(transfers), _requests(transfers, soc)
    line = soc.line_size_bytes

    rate = soc.load_bytes_per_cycle / (soc.contention_factor if loads_contend else 1)
    streaming = np.maximum(size_bytes / rate, requests * soc.request_cycles)
    conflicts = strided & (pitch % max(soc.conflict_pitch_bytes, 1) == 0) & (soc.conflict_pitch_bytes > 0)
    # Rows longer than a line lie end to end with their neighbours', so their length sets their starts too.
    starts = np.gcd(pitch, np.where(row_bytes > line, row_bytes, line))
    alignments = [~strided | (starts % line == 0), *(starts % size == 0 for size in _ALIGNMENTS_BYTES)]
    misalignment = requests * np.select(alignments, [0.0, *soc.misalignment_cycles])
    row_by_row = (transfers["pitch_elements"] > soc.max_pitch_elements) * rows * soc.row_copy_cycles
    least = strided * np.maximum(soc.least_load_cycles, row_by_row)

    load = np.maximum(streaming * np.where(conflicts, soc.conflict_factor, 1.0) + misalignment, least)
    hit = np.where(transfers["kind"] == READ, load, size_bytes / soc.store_bytes_per_cycle)
    per_miss = np.where(transfers["fractal"], soc.fractal_miss_cycles, soc.miss_cycles)
    return hit, per_miss * np.where(conflicts, soc.conflict_miss_factor, 1.0)


def sharer_cycles(transfers: Table, soc: Soc) -> Floats:
    """A load that n cores make at once takes at least n times this, even if it hits."""
    cycles: Floats = _requests(transfers, soc) * (transfers["kind"] == READ) * soc.shared_request_cycles
    return cycles


def _is_strided(transfers: Table) -> Table:
    apart = (transfers["rows"] > 1) & (transfers["pitch_bytes"] != transfers["row_bytes"])
    strided: Table = apart & ~transfers["fractal"]
    return strided


def _requests(transfers: Table, soc: Soc) -> Table:
    rows, row_bytes, line = transfers["rows"], transfers["row_bytes"], soc.line_size_bytes
    by_row, as_one_run = rows * ceil_div(row_bytes, line), ceil_div(rows * row_bytes, line)
    requests: Table = np.where(_is_strided(transfers), by_row, as_one_run)
    return requests


def step_cycles(computes: Table, soc: Soc, macs_per_cycle: int, loads_contend: bool) -> tuple[Floats, Floats]:
    """For each compute: the cycles of one of its steps on MTE1, and on the cube."""
    steps = np.maximum(computes["steps"], 1)
    staging = computes["a_bytes"] / soc.l0a_bytes_per_cycle + computes["b_bytes"] / soc.l0b_bytes_per_cycle
    multiplying = computes["macs"] / macs_per_cycle
    mte1 = (staging / steps + soc.mte1_overhead_cycles) * (soc.mte1_contention_factor if loads_contend else 1)
    return mte1, multiplying / steps + soc.cube_overhead_cycles


def costs_of(phase: Phase, soc: Soc) -> Costs:
    transfers = _widened(phase.transfers, _COSTED_TRANSFER)
    hit, per_miss = transfer_cycles(phase.transfers, soc, phase.loads_contend)
    transfers["hit_ticks"], transfers["ticks_per_miss"] = hit * TICKS_PER_CYCLE, per_miss * TICKS_PER_CYCLE
    transfers["ticks_per_sharer"] = sharer_cycles(phase.transfers, soc) * TICKS_PER_CYCLE
    computes = _widened(phase.computes, _COSTED_COMPUTE)
    mte1, cube = step_cycles(phase.computes, soc, phase.macs_per_cycle, phase.loads_contend)
    # No step is instant, so that serving a request never makes another one in the same tick.
    works = computes["steps"] > 0
    computes["mte1_ticks"] = np.maximum(1, np.rint(mte1 * works * TICKS_PER_CYCLE))
    computes["cube_ticks"] = np.maximum(1, np.rint(cube * works * TICKS_PER_CYCLE))
    computes["bubble_ticks"] = round(phase.sync_cycles * TICKS_PER_CYCLE)
    computes["steps"] += ~works
    return Costs(transfers, computes, float(soc.unit_flag_overlap) if phase.pipeline.unit_flag else 0.0)


def _widened(table: Table, dtype: np.dtype[Any]) -> Table:
    wider = np.zeros(len(table), dtype)
    for name in table.dtype.names or ():
        wider[name] = table[name]
    return wider
