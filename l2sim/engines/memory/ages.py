"""How the block cache loses lines under a hashed index, without following any one set.

A line leaves its set once `ways` newer lines have fallen there. A hash scatters lines at random, so that
count has a Poisson distribution. The chance that the line has left therefore rises smoothly with its age,
which is the number of lines used since. The block cache cuts that curve into equal steps: a transfer loses
one more part of its lines at each step.
"""

from math import sqrt
from statistics import NormalDist

from l2sim.hardware.soc import Soc

HASHED_AGES = 32  # With this many steps, no miss rate is more than 1.6 points from the curve.


def ages_of(soc: Soc, ways: int) -> list[int]:
    """Return the ages at which a transfer loses a part, in lines and in rising order.

    A modulo index fills the sets evenly, so it has a single age, which is the capacity.
    """
    capacity = soc.l2_sets * ways
    if soc.l2_index == "modulo" or soc.l2_sets == 1:
        return [capacity]
    deviations = (NormalDist().inv_cdf((age + 0.5) / HASHED_AGES) for age in range(HASHED_AGES))
    # This is Wilson and Hilferty's approximation. The analytic engine uses its inverse.
    return [round(capacity * (1 - 1 / (9 * ways) + z / (3 * sqrt(ways))) ** 3) for z in deviations]
