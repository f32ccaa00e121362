"""What the speed benchmarks share: their GEMMs, a stopwatch, and pycachesim on the same lines."""

import time
from collections.abc import Callable

import cachesim
import numpy as np

import l2sim
from l2sim.engines.machine import Machine
from l2sim.engines.memory.policies import hash_below
from l2sim.engines.tally import Log
from l2sim.program.program import READ
from l2sim.workloads.gemm import GemmCase

LARGE_GEMM = l2sim.Gemm(m=4096, n=16384, k=16384)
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


def side_by_side(works: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The least seconds that each gives. They take turns, so that a busy spell of the host slows them all."""
    seconds = [{name: work() for name, work in works.items()} for _ in range(rounds)]
    return {name: min(own[name] for own in seconds) for name in works}


def _moved_to_their_sets(addresses: np.ndarray, soc: l2sim.Soc) -> np.ndarray:
    """pycachesim has only a modulo index, so each line moves to an address that has its hashed set."""
    if soc.l2_index == "modulo":
        return addresses
    lines = (addresses // soc.line_size_bytes).astype(np.uint64)
    return (lines * soc.l2_sets + hash_below(lines, soc.l2_sets)) * soc.line_size_bytes


def pycachesim_seconds(case: GemmCase) -> float:
    """The CPU time inside `load(list)`, given every line in the order in which the event engine serves them.

    A store allocates as a load does, so it is replayed as one. The counts must agree with the line cache's.
    """
    soc, (program,) = case.soc, case.launches("cold").measured
    (phase,), log = program.phases, Log.with_room(program.transfer_count)
    Machine(soc, [program], "event", "line", case.ways).run_phase(phase, log)
    transfers, hits = phase.transfers[log.transfers["transfer"]], log.transfers["hits"]
    transfers["offset"] += phase.bases[log.transfers["item"], transfers["operand"]]
    memory, cache = (
        cachesim.MainMemory(),
        cachesim.Cache("L2", soc.l2_sets, case.ways, soc.line_size_bytes, "LRU"),
    )
    memory.load_to(cache)
    memory.store_from(cache)
    simulator, seconds = cachesim.CacheSimulator(cache, memory), 0.0
    assert (transfers["row_bytes"] == soc.line_size_bytes).all(), "each row must be one line"
    for first in range(0, len(transfers), _TRANSFERS_PER_CALL):
        some = transfers[first : first + _TRANSFERS_PER_CALL]
        starts = zip(some["offset"], some["rows"], some["pitch_bytes"], strict=True)
        addresses = np.concatenate([address + pitch * np.arange(rows) for address, rows, pitch in starts])
        addresses = _moved_to_their_sets(addresses, soc).tolist()
        began = time.process_time()
        simulator.load(addresses)
        seconds += time.process_time() - began
    assert cache.stats()["HIT_count"] == hits.sum() == hits[transfers["kind"] == READ].sum()
    return seconds
