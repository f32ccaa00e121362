"""Decides which of an autotuner's configs are worth timing on a board, whatever kind of work they are.

Every config is simulated on the chip as it is given, and the best `top_k` are kept. Those that come near the
best are then simulated on each plausible board, and the winner on each board is kept too.

Configs with exactly equal times, such as two that differ only in `num_warps`, take one place and are kept or
dropped together. A config is never dropped only because it loses to one that may fail, or to one that
differs in an option that l2sim ignores.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.settings.units import counted
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.hardware import DEFAULT
from l2sim.search.tuning.search import HOPELESS_LOSS, Search
from l2sim.workloads.workload import Tunable

_SHOWN = ("label", "kept", "time_us", "measured_us", "reason")


class Entry(NamedTuple):
    """One config, as a framework's module has read it.

    Attributes:
        config: The framework's own object.
        label: The config in words.
        case: Its work on the chip, which is a Tunable, or None if it could not be read.
        fault: Why it certainly cannot run.
        doubt: Why l2sim cannot judge it.
        ignored: Its options that may change the time on a board, but not in l2sim.
        risk: Why it may not compile, or may give a wrong output.
    """

    config: Any
    label: str
    case: Any = None
    fault: str = ""
    doubt: str = ""
    ignored: str = ""
    risk: str = ""

    @property
    def is_ranked(self) -> bool:
        return not (self.fault or self.doubt)

    def verdict(self, kept: bool, reason: str, time_us: float | None = None) -> "ConfigVerdict":
        return ConfigVerdict(self.config, self.label, kept, f"{reason.rstrip('.')}.", time_us)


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
        for verdict in sorted(
            self.verdicts, key=lambda each: (not each.kept, not each.time_us, each.time_us)
        ):
            time = f"{verdict.time_us:,.1f}" if verdict.time_us else "-"
            outcome = "kept" if verdict.kept else "dropped"
            lines.append(f"{outcome:7}  {verdict.label:{width}}  {time:>14}  {verdict.reason}")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])


def shortlist(search: Search[Tunable], entries: Sequence[Entry]) -> tuple[list[ConfigVerdict], str]:
    """Return a verdict on each entry, and a warning if some could not be judged. At least one is kept."""
    if all(each.fault for each in entries):
        warning = f"it finds that none can run. For example, {entries[0].label}: {entries[0].fault}"
        return [each.verdict(True, f"No config seems able to run: {each.fault}") for each in entries], warning

    simulated = search.times([each.case for each in entries if each.is_ranked], [DEFAULT], search.model)
    times_us = {case: times[DEFAULT] for case, times in simulated.items()}
    entries = [each if each.case in times_us else _with_failure(search, each) for each in entries]
    reasons = _reasons_to_keep(search, [each for each in entries if each.is_ranked], times_us)

    def verdict_on(entry: Entry) -> ConfigVerdict:
        if entry.fault:
            return entry.verdict(False, f"It cannot run: {entry.fault}")
        if entry.doubt:
            return entry.verdict(True, f"l2sim cannot judge it: {entry.doubt}")
        time_us = times_us[entry.case]
        loses = f"It takes {time_us / min(reasons) - 1:,.1%} longer than the best, and wins on no board."
        risk = f" It may fail, because {entry.risk}." if entry.risk and time_us in reasons else ""
        return entry.verdict(time_us in reasons, reasons.get(time_us, loses) + risk, time_us)

    verdicts = list(map(verdict_on, entries))
    if not (doubted := [each for each in entries if each.doubt]):
        return verdicts, ""
    example = f"{doubted[0].label}: {doubted[0].doubt}"
    return verdicts, f"it cannot judge {len(doubted):,} of those. For example, {example}"


def _with_failure(search: Search[Tunable], entry: Entry) -> Entry:
    """Return the entry, with the reason why its simulation failed as its doubt."""
    try:
        if entry.is_ranked:
            search.results([(entry.case, DEFAULT)], search.model)
    except InputError as error:
        return entry._replace(doubt=str(error))
    return entry


def _reasons_to_keep(
    search: Search[Tunable], ranked: Sequence[Entry], times_us: Mapping[Tunable, float]
) -> dict[float, str]:
    """Return why to keep each config that is kept. A config is known here by its time on the default chip."""
    reasons: dict[float, str] = {}
    boards = counted(len(search.chips.boards), "plausible board")
    safe = [each for each in ranked if not each.risk]
    wins_among = cache(partial(_wins, search, times_us))
    for rivals, among in (ranked, ""), (safe, "Among the configs that should work, "):
        best = sorted({times_us[each.case] for each in rivals})[: search.effort.finalists]
        wins = wins_among(tuple(each.case for each in rivals))
        for time_us in (*best, *wins):
            claims = [f"is ranked {best.index(time_us) + 1}"] if time_us in best else []
            claims += [f"wins on {wins[time_us]} of the {boards}"] if time_us in wins else []
            reasons.setdefault(time_us, f"{among}{'it' if among else 'It'} {' and '.join(claims)}.")

    for rivals in ranked, safe:
        for ignored in dict.fromkeys(each.ignored for each in rivals):
            options = f"with {ignored}, which" if ignored else "without the options that"
            for time_us in wins_among(tuple(each.case for each in rivals if each.ignored == ignored)):
                reasons.setdefault(time_us, f"It wins among the configs {options} l2sim ignores.")
    return reasons


def _wins(
    search: Search[Tunable], times_us: Mapping[Tunable, float], rivals: Sequence[Tunable]
) -> Counter[float]:
    """Return the number of boards on which each rival wins, by its time on the default chip.

    A case is not run on a board if it would be hopeless there even after the greatest speed-up that the board
    gave to any other case.
    """
    in_order = sorted(dict.fromkeys(rivals), key=times_us.__getitem__)
    wins = Counter[float]()
    for board in search.chips.boards:
        count, wanted = 0, min(len(in_order), search.effort.finalists)
        on_board_us: dict[Tunable, float] = {}
        while wanted > count:
            found = search.times(in_order[:wanted], [board], search.model)
            on_board_us = {case: times[board] for case, times in found.items()}
            best_us = min(on_board_us.values())
            least_ratio = min(time_us / times_us[case] for case, time_us in on_board_us.items())
            limit_us = best_us * (1 + HOPELESS_LOSS) / least_ratio
            count, wanted = wanted, sum(times_us[case] <= limit_us for case in in_order)
        wins.update({times_us[case] for case in on_board_us if on_board_us[case] == best_us})
    return wins
