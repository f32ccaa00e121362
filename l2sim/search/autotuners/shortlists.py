"""Decides which of an autotuner's configs are worth timing on a board, whatever kind of work they are.

Every config is simulated on the chip as it is given, and the best `top_k` are kept. Those that come near the
best are then simulated on each plausible board, and the winner on each board is kept too.

Configs with exactly equal times, such as two that differ only in `num_warps`, take one place and are kept or
dropped together. A config is never dropped only because it loses to one with other options that l2sim ignores.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.settings.units import counted
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.hardware import DEFAULT
from l2sim.search.tuning.search import HOPELESS_LOSS, Search
from l2sim.workloads.workload import Tunable

# l2sim counts only a kernel's largest block against UB. The compiler also needs room for the other operands
# and for second buffers, so it is assumed that only a block within this share of UB is sure to fit.
_SAFE_UB_SHARE = 1 / 8
_SHOWN = ("label", "kept", "time_us", "measured_us", "reason")


class Entry(NamedTuple):
    """One config, as a framework's module has read it.

    Attributes:
        config: The framework's own object.
        label: The config in words.
        case: Its work on the chip, or None if l2sim cannot follow it or it cannot run.
        fault: Why it certainly cannot run.
        doubt: Why l2sim cannot judge it.
        ignored: Its options that may change the time on a board, but not in l2sim.
        ub_share: The share of UB that it is known to need.
    """

    config: Any
    label: str
    case: Tunable | None = None
    fault: str = ""
    doubt: str = ""
    ignored: str = ""
    ub_share: float = 0


@dataclass(frozen=True)
class ConfigVerdict:
    """What a pruner did with one config.

    Attributes:
        config: The `triton.Config`, or TileLang's dictionary.
        label: The config in words.
        kept: Whether the autotuner was given this config.
        reason: Why it was kept or dropped.
        time_us: Its simulated time, or None if it was not judged or cannot run.
        measured_us: The time that the autotuner then measured, or None if there is none.
    """

    config: Any = field(repr=False)
    label: str
    kept: bool
    reason: str
    time_us: float | None = None
    measured_us: float | None = None


@dataclass(frozen=True)
class Shortlist(Tabular):
    """What a pruner did with the configs of one launch. Print it to see why each was kept or dropped.

    Attributes:
        problem: The kernel's name and its arguments.
        soc: The chip's name.
        verdicts: A verdict on each config, in the autotuner's order.
        notes: What you should know before trusting the verdicts.
    """

    problem: str
    soc: str
    verdicts: tuple[ConfigVerdict, ...] = field(repr=False)
    notes: tuple[str, ...] = ()

    @property
    def kept(self) -> list[Any]:
        """The configs that the autotuner was given."""
        return [verdict.config for verdict in self.verdicts if verdict.kept]

    def to_frame(self) -> Frame:
        """Return a row for each config."""
        return frame_of({key: getattr(verdict, key) for key in _SHOWN} for verdict in self.verdicts)

    def __str__(self) -> str:
        count, width = len(self.verdicts), max((len(verdict.label) for verdict in self.verdicts), default=0)
        lines = [
            f"{self.problem} on {self.soc}: l2sim kept {len(self.kept):,} of {counted(count, 'config')}.",
            f"{'':7}  {'config':{width}}  simulated (us)  reason",
        ]
        for verdict in sorted(self.verdicts, key=lambda each: (not each.kept, not each.time_us, each.time_us)):
            time = f"{verdict.time_us:,.1f}" if verdict.time_us else "-"
            outcome = "kept" if verdict.kept else "dropped"
            lines.append(f"{outcome:7}  {verdict.label:{width}}  {time:>14}  {verdict.reason}")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])


def shortlist(search: Search[Tunable], entries: Sequence[Entry]) -> tuple[list[ConfigVerdict], str]:
    """Return a verdict on each entry, and a warning if some could not be judged. At least one is kept."""
    simulated = search.times([each.case for each in entries if _is_ranked(each)], [DEFAULT], search.model)
    times_us = {case: times[DEFAULT] for case, times in simulated.items()}
    entries = [_with_failure(search, each) if each.case not in times_us else each for each in entries]
    if all(each.fault for each in entries):
        warning = f"it finds that none can run. For example, {entries[0].label}: {entries[0].fault}"
        return [_kept(each, f"No config seems able to run: {each.fault}") for each in entries], warning

    ranked = [each for each in entries if _is_ranked(each)]
    reasons = _reasons_to_keep(search, ranked, times_us) if ranked else {}

    def verdict_on(entry: Entry) -> ConfigVerdict:
        if entry.fault:
            return ConfigVerdict(entry.config, entry.label, False, f"It cannot run: {entry.fault}")
        if entry.doubt or not entry.case:
            return _kept(entry, f"l2sim cannot judge it: {entry.doubt}")
        time_us = times_us[entry.case]
        loses = f"It takes {time_us / min(reasons) - 1:.1%} longer than the best, and wins on no board."
        return ConfigVerdict(entry.config, entry.label, time_us in reasons, reasons.get(time_us, loses), time_us)

    doubted = [each for each in entries if each.doubt]
    warning = f"it cannot judge {len(doubted):,} of them. For example, " if doubted else ""
    return list(map(verdict_on, entries)), warning and f"{warning}{doubted[0].label}: {doubted[0].doubt}"


def _is_ranked(entry: Entry) -> bool:
    return not (entry.fault or entry.doubt)


def _kept(entry: Entry, reason: str) -> ConfigVerdict:
    return ConfigVerdict(entry.config, entry.label, True, reason)


def _with_failure(search: Search[Tunable], entry: Entry) -> Entry:
    """Return the entry, with the reason why its simulation failed as its doubt."""
    try:
        if entry.case and _is_ranked(entry):
            search.results([(entry.case, DEFAULT)], search.model)
    except InputError as error:
        return entry._replace(doubt=str(error))
    return entry


def _reasons_to_keep(
    search: Search[Tunable], ranked: Sequence[Entry], times_us: dict[Any, float]
) -> dict[float, str]:
    """Return why to keep each config that is kept. A config is known here by its time on the default chip."""
    best = sorted(set(times_us.values()))[: search.effort.finalists]
    reasons = {time_us: f"It takes place {place}." for place, time_us in enumerate(best, 1)}
    boards = counted(len(search.chips.boards), "plausible board")
    for time_us, wins in _wins(search, times_us, times_us).items():
        reasons[time_us] = f"{reasons.get(time_us, '')} It wins on {wins} of the {boards}.".lstrip()

    for ignored in dict.fromkeys(each.ignored for each in ranked):
        for time_us in _wins(search, [each.case for each in ranked if each.ignored == ignored], times_us):
            options = f"with {ignored}, which" if ignored else "without the options that"
            reasons.setdefault(time_us, f"It wins on some board among the configs {options} l2sim ignores.")

    def risk(entry: Entry) -> float:
        return max(entry.ub_share, _SAFE_UB_SHARE)

    safest = min(ranked, key=lambda each: (risk(each), times_us[each.case]))
    if all(risk(each) > risk(safest) for each in ranked if times_us[each.case] in reasons):
        reasons[times_us[safest.case]] = "It needs less of UB, which the faster configs may overflow."
    return reasons


def _wins(search: Search[Tunable], cases: Iterable[Any], times_us: dict[Any, float]) -> dict[float, int]:
    """Return the number of boards on which each case wins, by its time on the default chip.

    A case is not run on a board if it would be hopeless there even after the greatest speed-up that the board
    gave to any other case.
    """
    in_order = sorted(set(cases), key=times_us.__getitem__)
    wins: dict[float, int] = defaultdict(int)
    for board in search.chips.boards:
        count, wanted = 0, 1
        while wanted > count:
            found = search.times(in_order[:wanted], [board], search.model)
            on_board_us = {case: times[board] for case, times in found.items()}
            best_us = min(on_board_us.values())
            least_ratio = min(time_us / times_us[case] for case, time_us in on_board_us.items())
            limit_us = best_us * (1 + HOPELESS_LOSS) / least_ratio
            count, wanted = wanted, sum(times_us[case] <= limit_us for case in in_order)
        for time_us in {times_us[case] for case in on_board_us if on_board_us[case] == best_us}:
            wins[time_us] += 1
    return wins
