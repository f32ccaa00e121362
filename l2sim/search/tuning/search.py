"""The one search: a space puts finalists forward, the user's engine simulates them, and a goal picks one.

setups.py sets a search up for each of its purposes.

A search is *large* if one launch moves over MAX_EXACT_LINES lines to and from memory. Under a hashed index
the block cache then stands in for the line cache, wherever it can model the kernel. It runs the contenders,
the near ties, and the finalists under assumptions other than the default, so those times can differ a little
from what `simulate` prints. Every finalist's `time_us` is exactly `simulate`'s, and so are all the `times_us`
of the answer and of the baseline.

On the plausible boards, the analytic engine first times each finalist that is clearly faster than the
baseline. If the effort allows, the block cache then times the baseline and the best few again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, NamedTuple, Protocol

from l2sim.base.errors import InputError
from l2sim.hardware import DEFAULT
from l2sim.problems.kernel import PLAIN
from l2sim.program.sharing import why_line_cache_is_needed
from l2sim.running import Model, Runner
from l2sim.running.results import Result
from l2sim.running.runner import required
from l2sim.search.tuning.chips import Chips
from l2sim.search.tuning.goals import C, Goal, Times, is_clearly_faster, mean_us
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.workload import Workload

HOPELESS_LOSS = 0.2  # A candidate whose estimate is this far behind the best is not worth an event run.
# The line cache's own running time follows the lines that a launch moves to and from memory.
MAX_EXACT_LINES = 2**18


class Effort(NamedTuple):
    """How much work a search does.

    Attributes:
        finalists: How many candidates the user's engine simulates.
        contenders: How many the event engine runs, to pick the finalists. With none, the screen picks them.
        on_boards: How many finalists the event engine runs on every board. With none, the times on the
            boards are left to `Search.board_model`.
        spare_runs: How many runs of the event engine may be spent on the contenders, or on the boards.
        shows_all: Whether every candidate will be shown, so that even the screen must make whole Results.
        skips_failures: Whether a candidate that the chip cannot run is left out. Otherwise its InputError
            ends the search, as the baseline's always does.
    """

    finalists: int
    contenders: int = 0
    on_boards: int = 0
    spare_runs: int = 0
    shows_all: bool = False
    skips_failures: bool = False


class CandidateScore(NamedTuple):
    """A candidate's time on each chip so far, and the model that gave its time on the default chip."""

    times_us: Mapping[str, float]
    model: Model


class Space(Protocol[C]):
    """The candidates of a search, and the way to explore them."""

    def finalists(self, search: "Search[C]") -> Sequence[C]:
        """Explore by `search.times` and `search.score`, and return the candidates worth a full simulation."""


class Search(Generic[C]):
    """Times candidates, which are cases on the default chip, and chooses among them.

    Two orders are *equivalent* if they give each core the same items in turn, as row-major order and a band
    as wide as the grid do. An event engine runs only the first of them that the search meets.

    Attributes:
        model: The engine and cache that simulate the finalists.
        analytic_model: The analytic engine, with the same start.
        board_model: The model that says how much each plausible board moves a time.
        baseline: What the user has, if that is one of the choices.
        scores: The latest score of each candidate.
        finalists: The times of the finalists on the default chip, once `best` has run.
        on_boards: The times of the baseline and its rivals on every board, once `best` has run.
        notes: What the user should know about the way in which the search was made.
    """

    def __init__(
        self, runner: Runner, model: Model, baseline: C | None, chips: Chips, goal: Goal, effort: Effort
    ) -> None:
        self.runner, self.baseline = runner, baseline
        self.chips, self.goal, self.effort = chips, goal, effort
        self.model, self.analytic_model = model, replace(model, engine="analytic")
        self.board_model = model if baseline and not baseline.lone_gemm else self.analytic_model
        self.scores: dict[C, CandidateScore] = {}
        self.finalists: Times[C] = {}
        self.on_boards: Times[C] = {}
        self.notes: list[str] = []
        self._first_baseline = baseline
        self._estimates_us: dict[tuple[C, str], float | InputError] = {}
        self._representatives: dict[C, C] = {}
        self._by_order: dict[object, C] = {}
        self._exact: set[C] = set()
        if baseline:
            self.representative(baseline)

    @cached_property
    def fast_model(self) -> Model:
        """The model that stands in for `model` on every chip but the default, and for the contenders."""
        return fast_model_for(self._first_baseline, self.model) if self._first_baseline else self.model

    # ---- The stages ----

    def best(self, space: Space[C]) -> C | None:
        """Run the search and return its answer, or None if there is no baseline and no candidate can run."""
        cases = filter(None, [self.baseline, *space.finalists(self)])
        self.finalists = self.score(cases, [DEFAULT], self.model)
        self.on_boards = self._compare_on_boards()
        return self.goal.choose(self.on_boards, self.baseline) if self.finalists else None

    def _compare_on_boards(self) -> Times[C]:
        """Return the times on every board of the baseline, and of the finalists that might replace it."""
        baseline, finalists, boards = self.baseline, self.finalists, self.chips.boards
        if baseline is None or len(boards) == 1:
            return finalists
        rivals = [case for case in finalists if is_clearly_faster(finalists[case], finalists[baseline])]
        if not rivals:
            return {baseline: finalists[baseline]}
        estimates = self.across_boards({case: finalists[case] for case in (baseline, *rivals)})
        if self.model.is_analytic or self.effort.spare_runs < len(boards) or not self.effort.on_boards:
            return estimates
        leaders = self.goal.shortlist(estimates, baseline, self.effort.on_boards)
        event_model = fast_model_for(baseline, replace(self.model, engine="event"), exact_lines=0)
        return self.across_boards({case: finalists[case] for case in leaders}, event_model)

    def across_boards(self, simulated: Times[C], model: Model | None = None) -> Times[C]:
        """Carry times on the default chip over to every board.

        For example, if `model` finds a case 3% slower on some board, its simulated time rises by 3% there.
        """
        estimates = self.times(simulated, self.chips.boards, model or self.board_model)
        return {
            case: {
                board: simulated[case][DEFAULT] * (time_us / times_us[DEFAULT])
                for board, time_us in times_us.items()
            }
            for case, times_us in estimates.items()
        }

    def measure_against(self, baseline: C, best: C) -> None:
        """Make `baseline` the case over which the finished search reports the gains of `best`."""
        self.baseline = baseline
        self.finalists = {**self.finalists, **self.score([baseline], [DEFAULT], self.model)}
        self.on_boards = self.across_boards({case: self.finalists[case] for case in (baseline, best)})

    def score_under_assumptions(self, exact: Sequence[C], others: Iterable[C] = ()) -> None:
        """Score these cases under every assumption. `fast_model` may stand in only for the `others`."""
        self._exact.update(map(self.representative, exact))
        self.score([*others, *exact], self.chips.assumptions, self.model)

    # ---- Timing candidates. No run is made twice. ----

    def score(self, cases: Iterable[C], chip_names: Sequence[str], model: Model) -> Times[C]:
        """Return `times`, and record them as the scores of these cases and of any equivalent candidates."""
        times, known = self.times(cases, chip_names, model), self._representatives
        timed = {known[case] for case in times if case in known}
        equivalents = [case for case in self.scores if case not in times and known.get(case) in timed]
        for case, times_us in {**times, **self.times(equivalents, chip_names, model)}.items():
            earlier_us = self.scores[case].times_us if case in self.scores else {}
            self.scores[case] = CandidateScore({**earlier_us, **times_us}, model)
        return times

    def times(
        self, cases: Iterable[C], chip_names: Sequence[str], model: Model, skip_failures: bool = False
    ) -> Times[C]:
        """Return the time of each case on each of these chips."""
        listed = list(dict.fromkeys(cases))
        will_be_shown = self.effort.shows_all and set(chip_names) <= set(self.chips.assumptions)
        if model.is_analytic and not will_be_shown:
            found = self._estimate([(case, name) for case in listed for name in chip_names])
        else:
            runs = [(case, name) for name in chip_names for case in listed]
            made = zip(runs, self._run(runs, model), strict=True)
            found = {run: result.time_us if isinstance(result, Result) else result for run, result in made}
        times = {}
        for case in listed:
            outcomes = {name: found[case, name] for name in chip_names}
            may_fail = case != self.baseline and (skip_failures or self.effort.skips_failures)
            if not (may_fail and any(isinstance(outcome, InputError) for outcome in outcomes.values())):
                times[case] = {name: required(outcome) for name, outcome in outcomes.items()}
        return times

    def estimates_us(self, cases: Iterable[C], skip_failures: bool = False) -> dict[C, float]:
        """Return each case's time on the default chip, by the analytic engine."""
        times = self.times(cases, [DEFAULT], self.analytic_model, skip_failures)
        return {case: times_us[DEFAULT] for case, times_us in times.items()}

    def results(self, runs: Sequence[tuple[C, str]], model: Model) -> list[Result]:
        """Return the whole Result for each pair of a case and a chip's name."""
        made = zip(runs, map(required, self._run(runs, model)), strict=True)
        return [
            result if model.is_analytic or self.representative(case) == case else _relabelled(result, case)
            for (case, _), result in made
        ]

    def result(self, case: C) -> Result:
        """Return the Result behind this candidate's score on the default chip."""
        return self.results([(case, DEFAULT)], self.scores[case].model)[0]

    def representative(self, case: C) -> C:
        """Return the first case that the search met whose order is equivalent to this one's."""
        if case not in self._representatives:
            try:
                order = case.order_key()
            except InputError:
                order = case  # Running the case will report the fault.
            self._representatives[case] = self._by_order.setdefault(order, case)
        return self._representatives[case]

    def _run(self, runs: Sequence[tuple[C, str]], model: Model) -> list[Result | InputError]:
        chips, stand_in = self.chips.by_name, self._estimable if model.is_analytic else self.representative

        def model_of(case: C, name: str) -> Model:
            if model != self.model or chips[name] == chips[DEFAULT] or model == self.fast_model:
                return model
            return model if self.representative(case) in self._exact else self.fast_model

        return self.runner.results(
            ((stand_in(case).on(chips[name]), model_of(case, name)) for case, name in runs)
        )

    def _estimate(self, runs: list[tuple[C, str]]) -> Mapping[tuple[C, str], float | InputError]:
        """Find the analytic time alone of each run, which is quicker than making its Result."""
        for case, name in self.runner.counted(runs):
            if (case, name) not in self._estimates_us:
                try:
                    on_chip = self._estimable(case).on(self.chips.by_name[name])
                    self._estimates_us[case, name] = self.analytic_model.estimate_us(on_chip)
                except InputError as error:
                    self._estimates_us[case, name] = InputError(str(error))
        return self._estimates_us

    def _estimable(self, case: C) -> Workload:
        """Drop the settings that the analytic engine lacks, if an event engine has the last word."""
        gemm_case = case.lone_gemm
        if gemm_case and not (gemm_case.kernel.is_plain or self.model.is_analytic):
            return gemm_case.with_kernel(**PLAIN)
        return case


def _relabelled(result: Result, case: C) -> Result:
    """Give the Result of an equivalent order this case's schedule and notes."""
    assert result._case is not None
    soc = result._case.soc
    on_chip, replaced_notes = case.on(soc), result._case.on(soc).notes()
    notes = (*on_chip.notes(), *(note for note in result.notes if note not in replaced_notes))
    return replace(result, schedule=str(on_chip.plan.schedule), notes=notes, _case=case.on(soc))


def fast_model_for(case: Workload, model: Model, exact_lines: int = MAX_EXACT_LINES) -> Model:
    """Return the model with the block cache in place of the line cache, where that pays and comes close.

    It pays for a GEMM that moves more than `exact_lines` lines to and from memory. It may not come close
    under a modulo index, where conflicts in the sets can decide what hits.
    """
    gemm_case, soc = case.lone_gemm, case.soc
    is_event_with_lines = model == Model(start=model.start)
    if not (is_event_with_lines and gemm_case and gemm_case.kernel.is_plain and soc.l2_index == "hashed"):
        return model
    planned = gemm_case.on(soc)
    totals = Model("analytic").totals(planned)
    if totals.memory_read_bytes + totals.memory_write_bytes <= exact_lines * soc.line_size_bytes:
        return model
    needs_lines = why_line_cache_is_needed(
        planned.launches("cold").measured[0], soc, planned.plan.whole_tiles
    )
    return model if needs_lines else replace(model, cache="block")


@dataclass(frozen=True)
class Listed(Generic[C]):
    """A space that is small enough for every case in it to be screened.

    Attributes:
        cases: The candidates.
        screening_model: The model that runs them all.
        wanted: The caller's `schedules`, which decide how the best of the cases may be refined.
        also: Cases that are finalists whatever their times.
    """

    cases: Sequence[C]
    screening_model: Model
    wanted: Schedules = None
    also: Sequence[C] = ()

    def finalists(self, search: Search[C]) -> Sequence[C]:
        def leaders(times: Times[C]) -> list[C]:
            return search.goal.shortlist(times, search.baseline, search.effort.finalists)

        times = self._screen(search, self.cases)
        if search.effort.contenders:
            times = self._contenders(search, times)
        if refined := [other for case in leaders(times) for other in case.refinements(self.wanted)]:
            times = {**times, **self._screen(search, refined)}
        return [*leaders(times), *self.also]

    def _screen(self, search: Search[C], cases: Sequence[C]) -> Times[C]:
        judged_on = search.chips.screening_chips
        # A ranking shows where the safe capacity moves the cliff, even if no plausible board has it.
        run_on = search.chips.capacity_assumptions if search.effort.shows_all else judged_on
        times = search.score(cases, run_on, self.screening_model)
        return {case: {name: times_us[name] for name in judged_on} for case, times_us in times.items()}

    def _contenders(self, search: Search[C], times: Times[C]) -> Times[C]:
        """Return the best of the screened cases, timed again by the event engine if that is affordable."""
        effort, baseline, chip_names = search.effort, search.baseline, search.chips.screening_chips
        # Of equivalent orders, only the baseline or else the first listed takes a place.
        cases = filter(None, [baseline, *times])
        distinct = {case: times[case] for case in cases if search.representative(case) == case}
        # Orders that overflow L2 are the slowest to run, and cannot be chosen.
        limit_us = min(map(mean_us, times.values())) * (1 + HOPELESS_LOSS)
        contenders = [
            case
            for place, case in enumerate(search.goal.shortlist(distinct, baseline, effort.contenders))
            if place < effort.finalists or mean_us(times[case]) <= limit_us
        ]
        if self.screening_model.is_analytic and effort.spare_runs < len(contenders) * len(chip_names):
            return {case: times[case] for case in contenders}
        return search.score(contenders, chip_names, replace(search.fast_model, engine="event"))
