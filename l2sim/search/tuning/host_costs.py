"""Roughly how long the stages of a search over orders take, so that its progress bar runs evenly.

The unit is the analytic engine's time for one tile. benchmarks/forecasts.py checks the fitted constants.
"""

from typing import NamedTuple

from l2sim.problems import Gemm, Kernel, ceil_div
from l2sim.schedules.plan import count_tiles

MAX_SETTLED_COST = 2**22  # in panels, of a launch whose finalists the event engine runs
_PER_ORDER, _PER_SEARCH, _PER_PANEL, _PER_KIB_OF_B = 5000, 10**6, 40, 2
_ANALYTIC_RUNS = 90
_BOARDS_SHARE = 0.15
_LINE_BITS = 512 * 8
# Of the runs after the screen: those that only explain the answer. Unaligned rows put them on the line cache.
_REPORTING_SHARE, _UNALIGNED_REPORTING_SHARE, _UNALIGNED_FACTOR = 0.58, 0.78, 5


class HostCosts(NamedTuple):
    screening: float
    settling: float
    reporting: float

    @property
    def searching_share(self) -> float:
        return (self.screening + self.settling) / sum(self)

    @property
    def milestones(self) -> tuple[float, float]:
        """As in an Effort. The plausible boards take the last of the settling."""
        explored = self.screening / (self.screening + self.settling)
        return explored, 1 - (1 - explored) * _BOARDS_SHARE


def host_costs(gemm: Gemm, kernel: Kernel, is_analytic: bool, orders: int = 0) -> HostCosts:
    """Without a number of `orders`, there is one for each width."""
    tiles = count_tiles(gemm, kernel)
    panels, share = tiles * ceil_div(gemm.k, kernel.tile_k), _REPORTING_SHARE
    if is_analytic or 2 * panels >= MAX_SETTLED_COST:
        runs = _ANALYTIC_RUNS * (tiles + _PER_ORDER)
    else:
        b_kib = gemm.n * int(gemm.groups.depth[gemm.groups.rows > 0].sum()) * gemm.b_bits // 8192
        runs = _PER_SEARCH + _PER_PANEL * panels + _PER_KIB_OF_B * b_kib
        if gemm.pitch_elements("a") * gemm.input_bits % _LINE_BITS:
            runs, share = runs * _UNALIGNED_FACTOR, _UNALIGNED_REPORTING_SHARE
    screening = (orders or ceil_div(gemm.n, kernel.tile_n)) * (tiles + _PER_ORDER)
    return HostCosts(screening, runs * (1 - share), runs * share)
