"""The host as a Soc: cores that load through one shared cache, and do nothing else that takes time.

The multiply is the same for every order, so it is counted in the rate of a hit.
"""

from collections.abc import Sequence
from math import exp, log

import numpy as np

from l2sim import Soc, simulate
from l2sim.devices import Figure, GemmCase, Origin, with_figures

MIB = 2**20
# The kernel reads whole rows of a panel, so lines this long behave as 64 B ones do, at 1/256 of the cost.
LINE_BYTES = 16 * 1024
MIN_CAPACITY_BYTES = 2 * MIB
_WAYS = 16
_CLOCK_HZ = 1e9
_FREE = 1e9
_SEARCH_FACTOR = 4  # either side of the first estimate
_SEARCH_PRECISION = 0.04

_ASSUMED: dict[str, dict[str, object]] = {
    "a cycle stands for a nanosecond": {"clock": _CLOCK_HZ},
    "one row of a panel stands for its 64 B lines": {"line_size": LINE_BYTES},
    "pages lie at random in physical memory, and the cache's edge is soft": {
        "l2_ways": _WAYS,
        "l2_index": "hashed",
        "l2_replacement": "random",
        "l2_write_policy": "allocate",
        "l2_merging": "wait",
        "l2_bypass": False,
        "unsettled": (),
    },
    "until the fit": {
        "l2_size": MIN_CAPACITY_BYTES,
        "load_bytes_per_cycle": 30,
        "miss_cycles": LINE_BYTES / 12,
        "memory_bandwidth": "10TB/s",
    },
    "no limit and no cost on a host": {
        **dict.fromkeys(("l1_size", "l0a_size", "l0b_size", "l0c_size", "ub_size"), 2**30),
        **dict.fromkeys(("l0a_bytes_per_cycle", "l0b_bytes_per_cycle", "store_bytes_per_cycle"), _FREE),
        "cube_edge": 1,
        **dict.fromkeys(("launch_us", "cube_overhead_cycles", "mte1_overhead_cycles"), 0),
        **dict.fromkeys(("row_copy_cycles", "conflict_pitch", "unit_flag_overlap"), 0),
        "macs_fp32": 2**30,
        "max_pitch_elements": 2**62,
    },
    "threads do not keep in step": {"jitter": 0.05},
}


def host_soc(name: str, threads: int, capacity_bytes: int) -> Soc:
    """With a first estimate of the usable cache, and no timing constant fitted yet."""
    figures = {
        key: Figure(value, Origin("assumed", source))
        for source, values in _ASSUMED.items()
        for key, value in values.items()
    }
    system = Origin("documented", "the operating system")
    soc = Soc.from_figures(figures | {"name": Figure(name, system), "cores": Figure(threads, system)})
    return with_figures(soc, "assumed", "a first estimate, from a scan", l2_size=capacity_bytes)


def fit_host(soc: Soc, timed: Sequence[tuple[GemmCase, float]], reported_bytes: int) -> Soc:
    """Fit three quantities: the usable capacity, and a thread's bandwidth on hits and on misses."""
    from scipy.optimize import minimize_scalar, nnls

    def times_us(chip: Soc) -> list[float]:
        return [simulate(case.gemm, chip, case.schedule, kernel=case.kernel).time_us for case, _ in timed]

    measured_us = np.array([time_us for _, time_us in timed])
    hits_us = np.array(times_us(soc.replace(miss_cycles=0)))
    fits = []

    def misfit(log_capacity: float) -> float:
        """At one capacity, time is linear in the costs of a hit and of a miss."""
        capacity_bytes = round(exp(log_capacity) / (_WAYS * LINE_BYTES)) * _WAYS * LINE_BYTES
        misses_us = times_us(soc.replace(l2_size=capacity_bytes)) - hits_us
        scales, residual = nnls(np.stack([hits_us, misses_us], 1) / measured_us[:, None], np.ones(len(timed)))
        fits.append((residual, capacity_bytes, *np.maximum(scales, 0.01).tolist()))
        return float(residual)

    # Private caches may add to the shared one, so a little more than the reported size is allowed.
    low = soc.l2_size_bytes / _SEARCH_FACTOR
    high = min(soc.l2_size_bytes * _SEARCH_FACTOR, 1.25 * max(reported_bytes, soc.l2_size_bytes))
    minimize_scalar(misfit, bounds=(log(low), log(high)), options={"xatol": _SEARCH_PRECISION})
    _, capacity_bytes, hit_scale, miss_scale = min(fits)
    hit_rate, miss_cycles = soc.load_bytes_per_cycle / hit_scale, soc.miss_cycles * miss_scale
    missing_bytes_per_s = LINE_BYTES / (LINE_BYTES / hit_rate + miss_cycles) * _CLOCK_HZ
    shapes = "; ".join(dict.fromkeys(str(case.plan.gemm) for case, _ in timed))
    return with_figures(
        soc,
        "fitted",
        f"l2sim confirm, on {shapes}",
        l2_size=capacity_bytes,
        load_bytes_per_cycle=hit_rate,
        miss_cycles=miss_cycles,
        memory_bandwidth=soc.cores * missing_bytes_per_s,
    )
