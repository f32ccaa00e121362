"""What the speed benchmarks share: their GEMMs, a stopwatch, and pycachesim on the same lines."""

import time
from collections.abc import Callable

import cachesim
import numpy as np

import l2sim
from l2sim.cases.gemm import GemmCase
from l2sim.program.program import READ
from l2sim.running.model import Model

README_GEMM = l2sim.Gemm(m=4096, n=16384, k=16384)
_TRANSFERS_PER_CALL = 3072  # about one wave


def best_seconds(
    work: Callable[[], object], repeats: int = 5, clock: Callable[[], float] = time.process_time
) -> float:
    times = []
    for _ in range(repeats):
        began = clock()
        work()
        times.append(clock() - began)
    return min(times)


def pycachesim_seconds(case: GemmCase) -> float:
    """The CPU time inside `load(list)`, given every line in the order in which the event engine serves them.

    A store allocates as a load does, so it is replayed as one. The counts must agree with the line cache's.
    """
    soc, (program,) = case.soc, case.launches("cold").measured
    (tally,) = Model().tallies(case, [program], log_size=program.transfer_count)
    memory, cache = (
        cachesim.MainMemory(),
        cachesim.Cache("L2", soc.l2_sets, case.ways, soc.line_size_bytes, "LRU"),
    )
    memory.load_to(cache)
    memory.store_from(cache)
    simulator, seconds = cachesim.CacheSimulator(cache, memory), 0.0
    assert (tally.log["row_bytes"] == soc.line_size_bytes).all(), "each row must be one line"
    for first in range(0, len(tally.log), _TRANSFERS_PER_CALL):
        log = tally.log[first : first + _TRANSFERS_PER_CALL]
        starts = zip(log["address"], log["rows"], log["pitch_bytes"], strict=True)
        addresses = np.concatenate(
            [address + pitch * np.arange(rows) for address, rows, pitch in starts]
        ).tolist()
        began = time.process_time()
        simulator.load(addresses)
        seconds += time.process_time() - began
    assert (
        cache.stats()["HIT_count"]
        == tally.log["hits"].sum()
        == tally.log["hits"][tally.log["kind"] == READ].sum()
    )
    return seconds
