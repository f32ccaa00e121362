"""How the block cache loses lines under a hashed index, without following any one set.

A line leaves its set once `ways` newer lines have fallen there. A hash scatters lines at random, so that
count is Poisson, and the chance of having left rises smoothly with the lines used since. The block cache
cuts that curve into equal steps: a transfer loses one more part of its lines each time it passes an age.
"""

from math import sqrt
from statistics import NormalDist

from l2sim.hardware.soc import Soc

HASHED_AGES = 32  # so that no miss rate is more than 1.6 points from the curve


def ages_of(soc: Soc, ways: int) -> list[int]:
    """In lines used since, rising. A modulo index fills the sets evenly, so there is one: the capacity."""
    capacity = soc.l2_sets * ways
    if soc.l2_index == "modulo" or soc.l2_sets == 1:
        return [capacity]
    deviations = (NormalDist().inv_cdf((age + 0.5) / HASHED_AGES) for age in range(HASHED_AGES))
    # Wilson and Hilferty's approximation, which the analytic engine uses the other way round.
    return [round(capacity * (1 - 1 / (9 * ways) + z / (3 * sqrt(ways))) ** 3) for z in deviations]
