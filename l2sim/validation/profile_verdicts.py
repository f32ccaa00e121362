"""Whether a profiled kernel is bound by L2 misses: by its counters, or failing them by simulation."""

from typing import NamedTuple

from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.validation.profile_kernels import Measured

_BUSY_CUBE = 0.8
_BUSY_MEMORY = 0.5  # of the peak bandwidth, for reads alone
_COSTLY_MISSES = 0.2  # of the time
_TRUSTED_ERROR = 0.25
_IDLE_LOADS = 0.5
_RARE_MISSES = 0.9  # hit rate
_READ_ONCE = 1.25


class Verdict(NamedTuple):
    miss_bound: bool | None
    evidence: str


def without_miss_costs(soc: Soc) -> Soc:
    return soc.replace(memory_bandwidth="10000TB/s", miss_cycles=0, fractal_miss_cycles=0)


def judge(
    measured: Measured, soc: Soc, predicted: Result | None, time_without_misses_us: float | None
) -> Verdict:
    ratios, hit_rate = measured.pipe_ratios, measured.l2_read_hit_rate
    if ratios.get("cube", 0) >= _BUSY_CUBE:
        return Verdict(False, f"measured: the cube is busy {ratios['cube']:.0%} of the time")
    if "mte2" in ratios and (busiest := max(ratios, key=ratios.__getitem__)) in ("cube", "mte1"):
        return Verdict(False, f"measured: the busiest pipe is {busiest}, not the loads")
    if ratios.get("mte2", 1) < _IDLE_LOADS:
        return Verdict(False, f"measured: the loads are busy only {ratios['mte2']:.0%} of the time")

    fetched_bytes = measured.memory_read_bytes
    if fetched_bytes is None and hit_rate is not None and predicted:
        fetched_bytes = (1 - hit_rate) * sum(one.read_bytes for one in predicted.operands.values())
    if fetched_bytes is not None:
        load = fetched_bytes / (measured.time_us * 1e-6 * soc.memory_bandwidth_bytes_per_s)
        evidence = f"measured: misses take {load:.0%} of the memory's bandwidth"
        return _verdict(load >= _BUSY_MEMORY, evidence, fetched_bytes, predicted)
    if hit_rate is not None and hit_rate >= _RARE_MISSES:
        return Verdict(False, f"measured: {hit_rate:.0%} of reads hit")

    if predicted and time_without_misses_us:
        # A launch that beat the prediction cannot have paid for all the misses predicted.
        cost = max(0, 1 - time_without_misses_us / min(predicted.time_us, measured.time_us))
        evidence = f"simulated: misses cost {cost:.0%} of the time"
        if abs(predicted.time_us / measured.time_us - 1) > _TRUSTED_ERROR:
            evidence += ", in a prediction that is far from the measured time"
        return _verdict(cost >= _COSTLY_MISSES, evidence, predicted.memory_read_bytes, predicted)
    return Verdict(None, "it takes a shape, or the L2Cache metrics, to tell")


def _verdict(bound: bool, evidence: str, fetched_bytes: float, predicted: Result | None) -> Verdict:
    inputs = [one for name, one in predicted.operands.items() if name in ("A", "B")] if predicted else []
    if not bound or not (distinct_bytes := sum(one.distinct_bytes or 0 for one in inputs)):
        return Verdict(bound, evidence)
    times = fetched_bytes / distinct_bytes
    if times <= _READ_ONCE:
        return Verdict(True, f"{evidence}; A and B are fetched only once, so no tile order avoids them")
    return Verdict(True, f"{evidence}; A and B are fetched {times:.1f} times over, so try `l2sim tune`")
