"""The tile search's oracle: every point of a small space, simulated through the public interface."""

from contextlib import suppress
from itertools import product

import l2sim

FREE = l2sim.load_kernel(framework="none", tile="128x256x256")


def every_time(gemm, soc, vary):
    """Return the time of each kernel that fits, at each width."""
    found = []
    for values in product(*vary.values()):
        kernel = FREE.replace(**dict(zip(vary, values, strict=True)))
        with suppress(l2sim.InputError):
            for width in range(1, -(-gemm.n // kernel.tile_n) + 1):
                found.append(l2sim.simulate(gemm, soc, f"n-group:width={width}", kernel=kernel).time_us)
    return found


def shortfall(ranking, exhaustive):
    """Return how much slower the fastest kernel that the search found is than the fastest of them all."""
    return ranking.candidates[0].time_us / min(exhaustive) - 1
