"""This module describes the host to the simulator as a Soc, and fits that Soc to measured times.

The cores load through one shared cache, and do nothing else that takes time. The multiplication costs the
same in every order, so it is counted in the rate at which hits are loaded.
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
_FREE = 1e9  # At this many bytes in a cycle, a transfer takes no time to speak of.
_SEARCH_FACTOR = 4  # The fitted capacity is within this factor of the first estimate.
_SEARCH_PRECISION = 0.04

# The host's settings are grouped by the reason for them, which becomes their recorded source.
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
    """Return the host's model with a first estimate of the usable cache, and no timing constant fitted."""
    figures = {
        key: Figure(value, Origin("assumed", source))
        for source, values in _ASSUMED.items()
        for key, value in values.items()
    }
    system = Origin("documented", "the operating system")
    soc = Soc.from_figures(figures | {"name": Figure(name, system), "cores": Figure(threads, system)})
    return with_figures(soc, "assumed", "a first estimate, from a scan", l2_size=capacity_bytes)


def fit_host(soc: Soc, timed: Sequence[tuple[GemmCase, float]], reported_bytes: int) -> Soc:
    """Return the host's model, fitted to cases and their measured times in microseconds.

    Three quantities are fitted: the usable capacity, and a thread's bandwidth on hits and on misses.
    `reported_bytes` is the size of the cache according to the operating system.
    """
    from scipy.optimize import minimize_scalar, nnls

    def times_us(chip: Soc) -> list[float]:
        return [simulate(case.gemm, chip, case.schedule, kernel=case.kernel).time_us for case, _ in timed]

    measured_us = np.array([time_us for _, time_us in timed])
    all_hits_us = np.array(times_us(soc.replace(miss_cycles=0)))
    fits = []

    def misfit(log_capacity: float) -> float:
        """Fit the costs of a hit and of a miss at this capacity, record them, and return the residual.

        At a given capacity, the time is linear in those two costs, so least squares finds them.
        """
        capacity_bytes = round(exp(log_capacity) / (_WAYS * LINE_BYTES)) * _WAYS * LINE_BYTES
        added_by_misses_us = times_us(soc.replace(l2_size=capacity_bytes)) - all_hits_us
        scales, residual = nnls(
            np.stack([all_hits_us, added_by_misses_us], 1) / measured_us[:, None], np.ones(len(timed))
        )
        fits.append((residual, capacity_bytes, *np.maximum(scales, 0.01).tolist()))
        return float(residual)

    # Private caches may add to the shared one, so a little more than the reported size is allowed.
    least_bytes = soc.l2_size_bytes / _SEARCH_FACTOR
    most_bytes = min(soc.l2_size_bytes * _SEARCH_FACTOR, 1.25 * max(reported_bytes, soc.l2_size_bytes))
    minimize_scalar(misfit, bounds=(log(least_bytes), log(most_bytes)), options={"xatol": _SEARCH_PRECISION})
    _, capacity_bytes, hit_scale, miss_scale = min(fits)
    hit_bytes_per_cycle, miss_cycles = soc.load_bytes_per_cycle / hit_scale, soc.miss_cycles * miss_scale
    missing_bytes_per_s = LINE_BYTES / (LINE_BYTES / hit_bytes_per_cycle + miss_cycles) * _CLOCK_HZ
    shapes = "; ".join(dict.fromkeys(str(case.plan.gemm) for case, _ in timed))
    return with_figures(
        soc,
        "fitted",
        f"l2sim confirm, on {shapes}",
        l2_size=capacity_bytes,
        load_bytes_per_cycle=hit_bytes_per_cycle,
        miss_cycles=miss_cycles,
        memory_bandwidth=soc.cores * missing_bytes_per_s,
    )
