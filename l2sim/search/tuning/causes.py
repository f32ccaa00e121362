"""Says where the gain of a search comes from, or why there is none.

The baseline and the answer are run again on two ideal chips. On the first, no core waits for a line that
another core is fetching. On the second, misses cost nothing either. The time that each step removes, and the
counters of the last run, split each launch's time into parts. The parts that shrink most are the causes.

- A gain that disappears on the first ideal chip comes from less waiting.
- A gain that disappears on the second comes from fewer bytes, if the bytes read or written fall. The waiting
  for lines that are no longer fetched then counts here too. If the bytes do not fall, the gain comes from
  hiding more of memory's delay.
- A gain that remains comes from more even shares or from split-K, if the average core idles less at the
  end. If the average core is done sooner, the sentence says what became of the baseline's busiest pipe.
- If the vector cores bound the baseline and the answer gives them less work, that is the cause.

If the baseline is kept, the sentence names what bounds the time, and mentions any faster candidate that was
turned down because its gain does not hold on every board. Dispatch tables have no cause.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from l2sim.base.settings.units import format_bytes
from l2sim.hardware import DEFAULT
from l2sim.running.results import VECTOR, Result
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.goals import is_clearly_faster
from l2sim.search.tuning.headroom import FREE_MISSES
from l2sim.search.tuning.ranking import TIE
from l2sim.search.tuning.search import Search
from l2sim.workloads.workload import Tunable, Workload

_WORTH_NAMING = 0.25  # A second cause is named if it has this share of all that the causes save.
_NEARLY_ALL = 0.8  # If the named causes have less than this share, the sentence says "mainly".
_REAL_CHANGE = 0.02  # Counters that are closer than this are taken to be the same.
_PIPE_NAMES = {
    "cube": "the cube",
    "mte1": "copies from L1 to L0 (MTE1)",
    "mte2": "loads into L1 (MTE2)",
    "fixpipe": "stores from L0C (Fixpipe)",
    "vector_load": "the vector cores' loads",
    VECTOR: "the vector cores",
    "vector_store": "the vector cores' stores",
}


class Cause(NamedTuple):
    """What one difference saves, and its name with the figures that show it."""

    saved_us: float
    phrase: str


@dataclass(frozen=True)
class Breakdown:
    """One candidate's launch on the real chip, without waiting for shared lines, and with free misses."""

    case: Workload
    start: str
    real: Result
    no_wait: Result
    free: Result

    @property
    def waiting_us(self) -> float:
        return self.real.time_us - self.no_wait.time_us

    @property
    def memory_us(self) -> float:
        return self.no_wait.time_us - self.free.time_us

    @property
    def slowest_core_us(self) -> float:
        return max(core.time_us for core in self.free.cores)

    @property
    def idle_us(self) -> float:
        """Return how long the average core has nothing left to do."""
        return self.slowest_core_us - self.mean_us("time")

    @property
    def imbalance(self) -> float:
        """Return the slowest core's time over the average core's."""
        return self.slowest_core_us / self.mean_us("time")

    @property
    def overhead_us(self) -> float:
        """Return the cost of the launch, with any vector work in closed form that the cube does not hide."""
        return self.free.time_us - self.slowest_core_us

    @property
    def vector_us(self) -> float:
        return self.case.vector_work(self.start).beside_cube_us(self.case.soc)

    @property
    def slices(self) -> int:
        return self.case.plan.slices if self.case.plan else 1

    @property
    def loaded_bytes(self) -> int:
        return sum(traffic.read_bytes for name, traffic in self.real.operands.items() if name != VECTOR)

    def mean_us(self, pipe: str) -> float:
        """Return a pipe's busy time with free misses, as a mean over all of the chip's cores."""
        return float(sum(getattr(core, f"{pipe}_us") for core in self.free.cores)) / self.case.soc.cores


def cause_of(search: Search[Any], best: Workload) -> str:
    """Explain the answer of a finished search. Explaining a gain takes at most four more runs."""
    baseline = search.baseline
    assert baseline
    if best == baseline:
        return _why_no_gain(search, baseline)
    if not is_clearly_faster(search.finalists[best], search.finalists[baseline]):
        return "The recommended kernel is not clearly faster than yours, but it builds and yours does not."
    return _explain_gain(*_breakdowns(search, [baseline, best]))


def _breakdowns(search: Search[Any], cases: list[Any]) -> list[Breakdown]:
    soc, representatives = cases[0].soc, [search.representative(case) for case in cases]
    # Only a chip on which cores wait has waiting to remove. The search has often made these runs already.
    unwaiting = soc if soc.l2_merging in ("no-wait", "refetch") else soc.replace(l2_merging="no-wait")
    ideals = ((unwaiting, search.model), (soc.replace(**FREE_MISSES), search.fast_model))
    runs = [(case.on(chip), model) for chip, model in ideals for case in representatives]
    ideal = search.runner.require(runs)
    return [
        Breakdown(case.on(soc), search.model.start, search.result(case), *ideal[place :: len(cases)])
        for place, case in enumerate(cases)
    ]


def _explain_gain(old: Breakdown, new: Breakdown) -> str:
    """Name the one or two causes that save most, and account for any extra reads from memory."""
    in_misses = _causes_in_misses(old, new)
    # What else the misses save comes from sharing them out over the cores more evenly.
    spread_us = old.real.time_us - old.free.time_us - (new.real.time_us - new.free.time_us)
    spread_us -= sum(cause.saved_us for cause in in_misses)
    causes = sorted([*in_misses, *_causes_in_cores(old, new, spread_us)], reverse=True)
    saved_us = sum(max(cause.saved_us, 0) for cause in causes)
    named = [causes[0], *(cause for cause in causes[1:2] if cause.saved_us >= _WORTH_NAMING * saved_us)]
    extent = "" if sum(cause.saved_us for cause in named) >= _NEARLY_ALL * saved_us else "mainly "
    sentence = f"The gain comes {extent}from {' and from '.join(cause.phrase for cause in named)}"
    if _is_less(old.real.memory_read_bytes, new.real.memory_read_bytes):
        reads = _bytes(old.real.memory_read_bytes, new.real.memory_read_bytes)
        cost_us = new.memory_us - old.memory_us + max(new.waiting_us - old.waiting_us, 0)
        if cost_us < TIE * old.real.time_us:
            effect = "those reads overlap other work and add almost no time"
        else:
            effect = f"those extra reads cost only {cost_us:,.1f} us, against {saved_us:,.1f} us saved"
        sentence += f". The recommended kernel reads more from memory ({reads}), but {effect}"
    return f"{sentence}."


def _causes_in_misses(old: Breakdown, new: Breakdown) -> list[Cause]:
    # The slowest core's misses shrink with its share of the work. That is not a gain in the memory system.
    relief = max(0, 1 - new.imbalance / old.imbalance)
    waiting_us, memory_us = (
        old_us - new_us - max(0, min(old_us - new_us, old_us * relief))
        for old_us, new_us in ((old.waiting_us, new.waiting_us), (old.memory_us, new.memory_us))
    )
    old_bytes, new_bytes = old.real.memory_read_bytes, new.real.memory_read_bytes
    if _is_less(new_bytes, old_bytes):
        # Fewer misses leave fewer lines to wait for, so that share of the waiting is saved by the bytes.
        spared_us = max(0, min(waiting_us, old.waiting_us * (1 - new_bytes / old_bytes)))
        waiting_us, memory_us = waiting_us - spared_us, memory_us + spared_us
        memory = f"reading fewer bytes from memory ({_bytes(old_bytes, new_bytes)})"
    elif _is_less(new.real.memory_write_bytes, old.real.memory_write_bytes):
        written = _bytes(old.real.memory_write_bytes, new.real.memory_write_bytes)
        memory = f"writing fewer bytes to memory ({written})"
    else:
        memory = f"hiding more of memory's delay (misses add {_times(old.memory_us, new.memory_us)})"
    waits = _times(old.waiting_us, new.waiting_us)
    return [
        Cause(memory_us, memory),
        Cause(waiting_us, f"less waiting for lines that another core is fetching ({waits})"),
    ]


def _causes_in_cores(old: Breakdown, new: Breakdown, spread_us: float) -> list[Cause]:
    """Return the causes that remain when misses cost nothing. `spread_us` is credited to an even load."""
    if old.vector_us > old.slowest_core_us and _is_less(new.vector_us, old.vector_us):
        work = f"less work on the busiest vector cores ({_times(old.vector_us, new.vector_us)})"
        return [Cause(old.free.time_us - new.free.time_us + spread_us, work)]
    overheads = _times(old.overhead_us, new.overhead_us)
    overhead = Cause(
        old.overhead_us - new.overhead_us, f"less overhead before and after the tiles ({overheads})"
    )
    idle_us, busy_us = old.idle_us - new.idle_us + spread_us, old.mean_us("time") - new.mean_us("time")
    old_cores, new_cores = len(old.real.cores), len(new.real.cores)
    more_cores = f"{new_cores} cores have work instead of {old_cores}"
    idling = f"the average core idles for {_times(old.idle_us, new.idle_us)}"
    sharing = more_cores if new_cores > old_cores else idling
    if new.slices > old.slices and idle_us > busy_us:
        # The reduction is part of the price of split-K, so it is set against the idle time saved.
        return [overhead, Cause(idle_us + busy_us, f"splitting K into {new.slices} slices ({sharing})")]
    if new.case.plan and new.case.plan.cuts_k and idle_us > busy_us:
        return [overhead, Cause(idle_us + busy_us, f"cutting tiles along K ({sharing})")]
    return [
        overhead,
        Cause(idle_us, f"sharing the tiles more evenly among the cores ({sharing})"),
        Cause(busy_us, _less_work(old, new)),
    ]


def _less_work(old: Breakdown, new: Breakdown) -> str:
    """Say why the average core is done sooner, from what became of the baseline's busiest pipe."""
    pipe = max(old.free.pipe_ratios, key=old.mean_us)
    old_us, new_us = old.mean_us(pipe), new.mean_us(pipe)

    def explains_half(old_count: int, new_count: int) -> bool:
        return old_us * (1 - new_count / old_count) >= (old_us - new_us) / 2

    if old_us - new_us < (old.mean_us("time") - new.mean_us("time")) / 2:
        if new.slices < old.slices:
            return f"adding up fewer slices of K ({new.slices} instead of {old.slices})"
        stalls = _times(old.mean_us("time") - old_us, new.mean_us("time") - new_us)
        return f"more overlap between a core's pipes (stalls of {_PIPE_NAMES[pipe]} take {stalls})"
    if pipe == "mte2" and explains_half(old.loaded_bytes, new.loaded_bytes):
        return f"loading fewer bytes from L2 ({_bytes(old.loaded_bytes, new.loaded_bytes)})"
    if pipe == "cube" and old.real.flops and explains_half(old.real.padded_flops, new.real.padded_flops):
        old_share, new_share = (1 - run.real.flops / run.real.padded_flops for run in (old, new))
        return f"less padding ({new_share:.0%} of the cube's work instead of {old_share:.0%})"
    return f"less time on {_PIPE_NAMES[pipe]} ({_times(old_us, new_us)} for the average core)"


def _why_no_gain(search: Search[Any], baseline: Tunable) -> str:
    result = search.result(baseline)
    rival = min(search.finalists, key=lambda case: search.finalists[case][DEFAULT])
    gain = 1 - search.finalists[rival][DEFAULT] / result.time_us
    bound = _what_bounds(result, baseline)
    if gain >= TIE:
        flags = rival.flags(with_tile=rival.tile_settings != baseline.tile_settings)
        if rival.lone_gemm and baseline.lone_gemm:
            flags = flags_of(rival.lone_gemm, baseline.lone_gemm.kernel)
        return (
            f"Another candidate ({flags}) is predicted to save {gain:.1%}, but its gain does not hold on "
            f"every plausible board. {bound}."
        )
    return f"Nothing that was tried is clearly faster. {bound}."


def _what_bounds(result: Result, case: Workload) -> str:
    """Say what limits the time of this launch. The caller adds the last full stop."""
    soc, pipe = case.soc, result.bottleneck
    overhead_us = result.time_us - 1e6 * result.cycles / soc.clock_hz
    if pipe != VECTOR and overhead_us > result.time_us / 2:
        return f"Starting and ending the launch takes {overhead_us:,.1f} of the {result.time_us:,.1f} us"
    if pipe == "memory":
        bound = (
            f"The time is bound by memory, which is {result.memory_utilisation:.0%} busy. "
            f"The kernel reads {format_bytes(result.memory_read_bytes)} from memory"
        )
        least_bytes = result.traffic_bound_bytes
        is_least = least_bytes and not _is_less(least_bytes, result.memory_read_bytes)
        return f"{bound}, and no order of these tiles can read less" if is_least else bound
    verb = "is" if pipe == "cube" else "are"
    bound = f"The time is bound by {_PIPE_NAMES[pipe]}, which {verb} {result.pipe_ratios[pipe]:.0%} busy"
    if len(result.cores) < soc.cores:
        return f"{bound}, and only {len(result.cores)} of the {soc.cores} cores have work"
    if pipe != "cube":
        return f"{bound}, while the cube is {result.pipe_ratios['cube']:.0%} busy"
    return bound


def _is_less(count: float, other: float) -> bool:
    return count < other * (1 - _REAL_CHANGE)


def _bytes(old_bytes: int, new_bytes: int) -> str:
    return f"{format_bytes(new_bytes)} instead of {format_bytes(old_bytes)}"


def _times(old_us: float, new_us: float) -> str:
    """The model's jitter can put a difference of two runs just under zero, which is shown as zero."""
    return f"{max(new_us, 0):,.1f} us instead of {max(old_us, 0):,.1f} us"
