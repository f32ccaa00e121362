"""How many cores read the same panels at the same time, which L2 then serves one after another."""

import numpy as np

from l2sim.program.program import CROWDED_OPERANDS
from l2sim.schedules.plan import Plan
from l2sim.workload.arithmetic import Ints


def count_sharers(plan: Plan, first_rounds: Ints | int) -> Ints:
    """[item, A or B]: the items of its wave, itself included, that read that strip from the same panel on.

    An item's wave is its place in its core's list.
    """
    items = plan.items
    by_core = np.argsort(items.core.astype(np.int16), kind="stable")
    per_core = np.bincount(items.core)
    wave = np.empty(len(plan), np.int64)
    wave[by_core] = np.arange(len(plan)) - np.repeat(np.cumsum(per_core) - per_core, per_core)
    together = _numbered(_numbered(wave, items.k_slice * plan.cores + first_rounds), items.group)
    sharers = np.empty((len(plan), CROWDED_OPERANDS), np.int64)
    for operand, begin in enumerate((items.row_begin, items.col_begin)):
        strip = _numbered(together, begin)
        sharers[:, operand] = np.bincount(strip)[strip]
    return sharers


def _numbered(major: Ints, minor: Ints) -> Ints:
    """Small numbers that are equal just where both of these are."""
    return np.unique(major * (minor.max() + 1) + minor, return_inverse=True)[1]
