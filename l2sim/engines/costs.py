"""What each step of a Program costs on a Soc when nothing else is in its way. All engines use these."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from l2sim.hardware.soc import MAX_CORES, Soc
from l2sim.program.program import COMPUTE, READ, TRANSFER, Phase, Table
from l2sim.workload import ceil_div

TICKS_PER_CYCLE = 64
MAX_TICKS = (2**63 - 1) >> MAX_CORES.bit_length()  # an event holds its tick, core and pipe in 64 bits
_ALIGNMENTS_BYTES = (256, 128, 32, 1)

Floats = NDArray[np.float64]


def _extended(dtype: np.dtype[Any], kind: str, *more: str) -> np.dtype[Any]:
    kept = [(name, dtype[name]) for name in dtype.names or ()]
    return np.dtype([*kept, *((name, kind) for name in more)], align=True)


# A transfer takes `hit_ticks` if every line hits, and `ticks_per_miss` more for each line that is fetched.
# A load that n cores make at once takes at least n times `ticks_per_sharer`, even if it hits.
_COSTED_TRANSFER = _extended(TRANSFER, "f8", "hit_ticks", "ticks_per_miss", "ticks_per_sharer")
_COSTED_COMPUTE = _extended(COMPUTE, "i8", "mte1_ticks", "cube_ticks", "bubble_ticks")


class Costs(NamedTuple):
    """A phase's tables with their costs as further columns. Those of a compute are for one step."""

    transfers: Table
    computes: Table
    store_overlap: float  # the share of a store during which the next tile may already multiply


def memory_ticks_per_line(soc: Soc) -> float:
    return soc.line_size_bytes / soc.memory_bytes_per_cycle * TICKS_PER_CYCLE


def link_ticks_per_line(soc: Soc) -> float:
    """Between partitions."""
    rate = soc.partition_bandwidth_bytes_per_s
    return soc.line_size_bytes * soc.clock_hz / rate * TICKS_PER_CYCLE if rate else 0.0


def far_share(soc: Soc) -> float:
    """Of the lines, those whose home is not a given core's partition."""
    return 1 - 1 / soc.l2_partitions


def us_per_tick(soc: Soc) -> float:
    return 1e6 / (soc.clock_hz * TICKS_PER_CYCLE)


def costs_of(phase: Phase, soc: Soc) -> Costs:
    store_overlap = float(soc.unit_flag_overlap) if phase.pipeline.unit_flag else 0.0
    return Costs(_costed_transfers(phase, soc), _costed_computes(phase, soc), store_overlap)


def _costed_transfers(phase: Phase, soc: Soc) -> Table:
    transfers, line = _widened(phase.transfers, _COSTED_TRANSFER), soc.line_size_bytes
    rows, row_bytes, pitch = transfers["rows"], transfers["row_bytes"], transfers["pitch_bytes"]
    size_bytes, reads = rows * row_bytes, transfers["kind"] == READ
    strided = (rows > 1) & (pitch != row_bytes) & ~transfers["fractal"]
    requests = np.where(strided, rows * ceil_div(row_bytes, line), ceil_div(size_bytes, line))

    rate = soc.load_bytes_per_cycle / (soc.contention_factor if phase.loads_contend else 1)
    streaming = np.maximum(size_bytes / rate, requests * soc.request_cycles)
    conflicts = strided & (pitch % max(soc.conflict_pitch_bytes, 1) == 0) & (soc.conflict_pitch_bytes > 0)
    # Rows longer than a line lie end to end with their neighbours', so their length sets their starts too.
    starts = np.gcd(pitch, np.where(row_bytes > line, row_bytes, line))
    alignments = [~strided | (starts % line == 0), *(starts % size == 0 for size in _ALIGNMENTS_BYTES)]
    misalignment = requests * np.select(alignments, [0.0, *soc.misalignment_cycles])
    row_by_row = (transfers["pitch_elements"] > soc.max_pitch_elements) * rows * soc.row_copy_cycles
    least = strided * np.maximum(soc.least_load_cycles, row_by_row)

    load = np.maximum(streaming * np.where(conflicts, soc.conflict_factor, 1.0) + misalignment, least)
    per_miss = np.where(transfers["fractal"], soc.fractal_miss_cycles, soc.miss_cycles)
    per_miss = per_miss * np.where(conflicts, soc.conflict_miss_factor, 1.0)
    transfers["hit_ticks"] = np.where(reads, load, size_bytes / soc.store_bytes_per_cycle) * TICKS_PER_CYCLE
    transfers["ticks_per_miss"] = per_miss * TICKS_PER_CYCLE
    transfers["ticks_per_sharer"] = requests * reads * soc.shared_request_cycles * TICKS_PER_CYCLE
    return transfers


def _costed_computes(phase: Phase, soc: Soc) -> Table:
    computes = _widened(phase.computes, _COSTED_COMPUTE)
    works, steps = computes["steps"] > 0, np.maximum(computes["steps"], 1)
    staging = computes["a_bytes"] / soc.l0a_bytes_per_cycle + computes["b_bytes"] / soc.l0b_bytes_per_cycle
    contention = soc.mte1_contention_factor if phase.loads_contend else 1
    mte1_cycles = (staging / steps + soc.mte1_overhead_cycles) * contention
    cube_cycles = computes["macs"] / phase.macs_per_cycle / steps + soc.cube_overhead_cycles
    # No step is instant, so that serving a request never makes another one in the same tick.
    computes["mte1_ticks"] = np.maximum(1, np.rint(mte1_cycles * works * TICKS_PER_CYCLE))
    computes["cube_ticks"] = np.maximum(1, np.rint(cube_cycles * works * TICKS_PER_CYCLE))
    computes["steps"], computes["bubble_ticks"] = steps, round(phase.sync_cycles * TICKS_PER_CYCLE)
    return computes


def _widened(table: Table, dtype: np.dtype[Any]) -> Table:
    wider = np.zeros(len(table), dtype)
    wider[list(table.dtype.names or ())] = table
    return wider
