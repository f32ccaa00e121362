"""Judge whether L2 misses bound a profiled kernel.

The first rule that applies decides. The thresholds below are l2sim's own choice.

1. No, if the cube is busy, if the cube or MTE1 is the busiest pipe, or if the loads are often idle.
2. If L2's counters give the bytes fetched: yes if those take much of memory's bandwidth, and otherwise no.
3. No, if the measured hit rate is high.
4. Unknown, if the prediction is far from the measured time.
5. If the kernel can be simulated: yes if free misses save much of the time, and otherwise no.
6. Otherwise it is unknown.
"""

from l2sim.hardware import Soc
from l2sim.readers.profiler import ProfiledKernel
from l2sim.running.results import Result

_BUSY_CUBE = 0.8  # A cube that is busy for this share of the time is itself the limit.
_IDLE_LOADS = 0.5  # Loads that are busy for under this share of the time are not the limit.
_BUSY_MEMORY = 0.5  # Misses are the limit if their reads alone take this share of memory's peak bandwidth.
_RARE_MISSES = 0.9  # At this hit rate or above, misses are too rare to be the limit.
_COSTLY_MISSES = 0.2  # Misses are the limit if making them free saves this share of the simulated time.
_READ_ONCE = 1.25  # Operands that are fetched up to so many times over count as fetched once.
TRUSTED_ERROR = 0.25  # A simulation is evidence only if its time is this near to the measured one.

Verdict = tuple[bool | None, str]  # This holds whether misses bound a kernel, and the evidence in words.


def miss_verdict(
    measured: ProfiledKernel, soc: Soc, predicted: Result | None, time_without_misses_us: float | None
) -> Verdict:
    """Return whether L2 misses bound the kernel, or None if that is unknown, together with the evidence.

    The measured counters decide where they can. Otherwise the simulation does, if it matches the measured
    time.
    """
    ratios, hit_rate = measured.pipe_ratios, measured.l2_read_hit_rate
    if ratios.get("cube", 0) >= _BUSY_CUBE:
        return False, f"measured: the cube is busy {ratios['cube']:.0%} of the time"
    if "mte2" in ratios and (busiest := max(ratios, key=ratios.__getitem__)) in ("cube", "mte1"):
        return False, f"measured: the busiest pipe is {busiest}, not the loads"
    if ratios.get("mte2", 1) < _IDLE_LOADS:
        return False, f"measured: the loads are busy only {ratios['mte2']:.0%} of the time"

    fetched_bytes = measured.memory_read_bytes
    error = predicted.time_us / measured.time_us - 1 if predicted else 0
    is_trusted = abs(error) <= TRUSTED_ERROR
    if fetched_bytes is None and hit_rate is not None and predicted and is_trusted:
        fetched_bytes = (1 - hit_rate) * sum(traffic.read_bytes for traffic in predicted.operands.values())
    if fetched_bytes is not None:
        share_of_bandwidth = fetched_bytes / (measured.time_us * 1e-6 * soc.memory_bandwidth_bytes_per_s)
        evidence = f"measured: misses take {share_of_bandwidth:.0%} of the memory's bandwidth"
        return _verdict(share_of_bandwidth >= _BUSY_MEMORY, evidence, fetched_bytes, predicted)
    if hit_rate is not None and hit_rate >= _RARE_MISSES:
        return False, f"measured: {hit_rate:.0%} of reads hit"

    if not is_trusted:
        return None, (f"the prediction is off by {error:+.0%}, which is too far for the simulation to tell")
    if predicted and time_without_misses_us:
        # A launch that beat the prediction cannot have paid for all the misses predicted.
        share_of_time = max(0, 1 - time_without_misses_us / min(predicted.time_us, measured.time_us))
        evidence = f"simulated: misses cost {share_of_time:.0%} of the time"
        return _verdict(share_of_time >= _COSTLY_MISSES, evidence, predicted.memory_read_bytes, predicted)
    return None, ("l2sim needs the kernel's shape, or the L2Cache metrics, to tell")


def _verdict(bound: bool, evidence: str, fetched_bytes: float, predicted: Result | None) -> Verdict:
    """Return the verdict. If misses are the limit, add whether another tile order could avoid them."""
    distinct_bytes = sum(predicted.operands[name].distinct_bytes or 0 for name in "AB") if predicted else 0
    if not (bound and distinct_bytes):
        return bound, evidence
    times = fetched_bytes / distinct_bytes
    if times <= _READ_ONCE:
        return True, (f"{evidence}; A and B are fetched only once, so no tile order avoids these misses")
    return True, f"{evidence}; A and B are fetched {times:.1f} times over, so try `l2sim tune`"
