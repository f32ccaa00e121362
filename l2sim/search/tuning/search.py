"""The one search: a space puts finalists forward, the chosen engine settles them, and a goal picks one.

Widths, tiles, lists of shapes, retuned sweeps and advice differ only in the space, the goal and the effort.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol

from l2sim.base.errors import InputError
from l2sim.hardware import DEFAULT, Soc, open_assumptions
from l2sim.hardware.plausible import plausible_boards
from l2sim.problems.kernel import PLAIN
from l2sim.program.sharing import why_line_is_needed
from l2sim.running import Model, Runner
from l2sim.running.results import Result
from l2sim.running.runner import required
from l2sim.search.tuning.goals import C, Goal, Times, is_clearly_faster, mean_us
from l2sim.search.tuning.ranking import gains_over
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.workload import analytic_limits

HOPELESS_LOSS = 0.2
_SCREENED = (DEFAULT, "safe-capacity")  # the assumptions that move a cliff
MAX_EXACT_LINES = 2**18  # that a launch moves to and from memory. The line cache's time follows those.


class Effort(NamedTuple):
    finalists: int
    contenders: int = 0  # from which the event engine picks the finalists
    on_boards: int = 0  # finalists that it runs on every board; the analytic engine stands in if none
    spare_runs: int = 0  # of the event engine, which may be spent on the contenders and the boards
    reported: bool = False  # every candidate will be shown, so even the screen makes whole Results


class Chips(NamedTuple):
    """The chips of a search, by name. None of them changes a Plan."""

    by_name: Mapping[str, Soc]
    boards: Sequence[str] = (DEFAULT,)  # the plausible ones, over which the goal chooses
    guides: Sequence[str] = (DEFAULT,)  # few that stand for the boards while the search explores
    assumptions: Sequence[str] = (DEFAULT,)  # under which times are reported

    @classmethod
    def only(cls, soc: Soc) -> "Chips":
        return cls({DEFAULT: soc})

    @classmethod
    def plausible(cls, soc: Soc) -> "Chips":
        assumed = open_assumptions(soc)
        boards = {f"board {place}": board for place, board in enumerate(plausible_boards(soc)[1:], 1)}
        capacities = {board.l2_capacity for board in (soc, *boards.values())}
        guides = [name for name in _SCREENED if name in assumed and assumed[name].l2_capacity in capacities]
        return cls(assumed | boards, [DEFAULT, *boards], guides, list(assumed))

    @property
    def screened(self) -> list[str]:
        """The assumptions that move a cliff, whether or not a plausible board has them."""
        return [name for name in self.assumptions if name in _SCREENED]


class CandidateScore(NamedTuple):
    """A candidate's times by assumption, and the model that gave the one on the default chip."""

    times_us: Mapping[str, float]
    model: Model


class Space(Protocol[C]):
    def finalists(self, search: "Search[C]") -> Sequence[C]:
        """Explore, by `search.times` and `search.score`, and name the candidates that deserve settling."""


class Search(Generic[C]):
    """Candidates are cases on the default chip.

    `scores` has each candidate's latest score. With `skip_failures`, a candidate that the chip cannot run is
    left out; otherwise, and always for the baseline, its InputError ends the search.
    `quick` stands in for `model` on every chip but the default, except where `report` is exact.
    `rough` takes the place of the analytic engine on the boards.
    """

    def __init__(
        self,
        runner: Runner,
        model: Model,
        chips: Chips,
        goal: Goal,
        effort: Effort,
        baseline: C | None,
        skip_failures: bool = False,
        quick: Model | None = None,
        rough: Model | None = None,
    ) -> None:
        self.model, self.chips, self.goal, self.effort, self.baseline = model, chips, goal, effort, baseline
        self.quick, self.analytic = quick or model, replace(model, engine="analytic")
        self._rough = rough or self.analytic
        self.scores: dict[C, CandidateScore] = {}
        self.finalists: Times[C] = {}
        self.on_boards: Times[C] = {}
        self.runner, self._skip_failures = runner, skip_failures
        self._estimates_us: dict[tuple[C, str], float | InputError] = {}
        self._originals: dict[C, C] = {}
        self._exact: set[C] = set()
        self._by_order: dict[object, C] = {}
        if baseline:
            self.original(baseline)

    def best(self, space: Space[C]) -> C | None:
        """None only if there is no baseline, and nothing in the space can run."""
        finalists = space.finalists(self)
        cases = list(filter(None, [self.baseline, *finalists]))
        self.finalists = self.score(cases, [DEFAULT], self.model)
        self.on_boards = self._contest()
        return self.goal.choose(self.on_boards, self.baseline) if self.finalists else None

    def _contest(self) -> Times[C]:
        """The baseline and those that might replace it, on every board. No other finalist needs them."""
        baseline, settled, boards = self.baseline, self.finalists, self.chips.boards
        if baseline is None or len(boards) == 1:
            return settled
        rivals = [case for case in settled if is_clearly_faster(settled[case], settled[baseline])]
        if not rivals:
            return {baseline: settled[baseline]}
        estimates = self.across_boards({case: settled[case] for case in (baseline, *rivals)}, self._rough)
        if self.model.is_analytic or self.effort.spare_runs < len(boards) or not self.effort.on_boards:
            return estimates
        assert isinstance(baseline, GemmCase)  # other work has no engine but this one
        leaders = self.goal.shortlist(estimates, baseline, self.effort.on_boards)
        model = quick_model(baseline, replace(self.model, engine="event"), exact_lines=0)
        return self.across_boards({case: settled[case] for case in leaders}, model)

    def across_boards(self, settled: Times[C], model: Model) -> Times[C]:
        """These times on the default chip, moved by as much as each board moves `model`'s."""
        rough = self.times(settled, self.chips.boards, model)
        return {
            case: {board: settled[case][DEFAULT] * (time / own[DEFAULT]) for board, time in own.items()}
            for case, own in rough.items()
        }

    def board_gains(self, best: C) -> tuple[float, ...]:
        """The share of the baseline's time that the answer saves on each board."""
        if self.baseline is None or best == self.baseline:
            return (0.0,) * len(self.chips.boards)
        return tuple(gains_over(self.on_boards[self.baseline], self.on_boards[best]).values())

    def measure_against(self, baseline: C, best: C) -> None:
        """Make `baseline` the case that the finished search reports its gains over."""
        self.baseline = baseline
        self.finalists = {**self.finalists, **self.score([baseline], [DEFAULT], self.model)}
        self.on_boards = self.across_boards(
            {case: self.finalists[case] for case in (baseline, best)}, self._rough
        )

    def report(self, exact: Sequence[C]) -> None:
        """Score the finalists and `exact` under every assumption, the latter by `model` throughout."""
        self._exact.update(map(self.original, exact))
        self.score([*self.finalists, *exact], self.chips.assumptions, self.model)

    def score(self, cases: Iterable[C], assumptions: Sequence[str], model: Model) -> Times[C]:
        """As `times`, and they become these candidates' scores, and those of their twins."""
        times = self.times(cases, assumptions, model)
        originals = {self._originals[case] for case in times if case in self._originals}
        twins = [case for case in self.scores if case not in times and self._originals.get(case) in originals]
        shared = self.times(twins, assumptions, model)
        for case, times_us in {**times, **shared}.items():
            earlier_us = self.scores[case].times_us if case in self.scores else {}
            self.scores[case] = CandidateScore({**earlier_us, **times_us}, model)
        return times

    def times(
        self, cases: Iterable[C], assumptions: Sequence[str], model: Model, skip_failures: bool = False
    ) -> Times[C]:
        listed = list(dict.fromkeys(cases))
        if model.is_analytic and not (
            self.effort.reported and set(assumptions) <= set(self.chips.assumptions)
        ):
            found = self._estimate([(case, name) for case in listed for name in assumptions])
        else:
            runs = [(case, name) for name in assumptions for case in listed]
            made = zip(runs, self._run(runs, model), strict=True)
            found = {run: result.time_us if isinstance(result, Result) else result for run, result in made}
        times = {}
        for case in listed:
            own = {name: time for name in assumptions if isinstance(time := found[case, name], float)}
            if len(own) == len(assumptions):
                times[case] = own
            elif case == self.baseline or not (skip_failures or self._skip_failures):
                raise InputError(str(next(found[case, name] for name in assumptions if name not in own)))
        return times

    def results(self, runs: Sequence[tuple[C, str]], model: Model) -> list[Result]:
        """For each pair of a candidate and an assumption. A run that was made before is not made again."""
        made = zip(runs, map(required, self._run(runs, model)), strict=True)
        return [
            result if model.is_analytic or self.original(case) == case else _renamed(result, case)
            for (case, _), result in made
        ]

    def result(self, case: C) -> Result:
        """The one behind this candidate's score, under the default assumption."""
        return self.results([(case, DEFAULT)], self.scores[case].model)[0]

    def original(self, case: C) -> C:
        """The first of its twins that the search met: those that give each core the same items in turn."""
        if case not in self._originals:
            try:
                order = case.order_key()
            except InputError:
                order = case  # running it will report the fault
            self._originals[case] = self._by_order.setdefault(order, case)
        return self._originals[case]

    def _run(self, runs: Sequence[tuple[C, str]], model: Model) -> list[Result | InputError]:
        chips, stand_in = self.chips.by_name, self._estimable if model.is_analytic else self.original

        def model_of(case: C, name: str) -> Model:
            if model != self.model or model == self.quick or chips[name] == chips[DEFAULT]:
                return model
            return model if self.original(case) in self._exact else self.quick

        return self.runner.results(
            ((stand_in(case).on(chips[name]), model_of(case, name)) for case, name in runs)
        )

    def _estimate(self, runs: list[tuple[C, str]]) -> Mapping[tuple[C, str], float | InputError]:
        for case, name in self.runner.counted(runs):
            if (case, name) not in self._estimates_us:
                try:
                    found: float | InputError = self.analytic.estimate_us(
                        self._estimable(case).on(self.chips.by_name[name])
                    )
                except InputError as error:
                    found = InputError(str(error))
                self._estimates_us[case, name] = found
        return self._estimates_us

    def _estimable(self, case: C) -> GemmCase | TaskCase:
        """A screen may ignore the settings that the analytic engine lacks, if an event engine settles."""
        if isinstance(case, GemmCase) and not (case.kernel.is_plain or self.model.is_analytic):
            return case.with_kernel(**PLAIN)
        return case


def _renamed(result: Result, case: GemmCase | TaskCase) -> Result:
    """A twin's result, with this case's schedule and notes."""
    assert result._case is not None
    soc = result._case.soc
    own, twins_notes = case.on(soc), result._case.on(soc).notes()
    notes = (*own.notes(), *(note for note in result.notes if note not in twins_notes))
    return replace(result, schedule=str(own.plan.schedule), notes=notes, _case=case.on(soc))


def screening_model(case: GemmCase, model: Model) -> Model:
    """The analytic engine; or the event engine, where the analytic one lacks a mechanism that matters."""
    unmodelled = not model.is_analytic and (analytic_limits(case.soc) or not case.kernel.is_plain)
    return replace(model, engine="event" if unmodelled else "analytic")


def quick_model(case: GemmCase, model: Model, exact_lines: int = MAX_EXACT_LINES) -> Model:
    """The block cache in place of the line cache, if over `exact_lines` cross memory and it will come close.

    Under a modulo index it may not, as conflicts in the sets can decide what hits.
    """
    if model != Model(start=model.start) or case.soc.l2_index != "hashed" or not case.kernel.is_plain:
        return model
    planned = case.on(case.soc)
    totals = Model("analytic").totals(planned)
    if totals.memory_read_bytes + totals.memory_write_bytes <= exact_lines * case.soc.line_size_bytes:
        return model
    shared = why_line_is_needed(planned.launches("cold").measured[0], case.soc, planned.plan.whole_tiles)
    return model if shared else replace(model, cache="block")


@dataclass(frozen=True)
class Listed:
    """A space that is small enough for `screen` to run every case of it. `also` are finalists regardless."""

    cases: Sequence[GemmCase]
    screen: Model
    also: Sequence[GemmCase] = ()

    def finalists(self, search: Search[GemmCase]) -> Sequence[GemmCase]:
        guides = search.chips.guides
        # A ranking shows where the safe capacity moves the cliff, even if no plausible board has it.
        shown = search.chips.screened if search.effort.reported else guides
        screened = search.score(self.cases, shown, self.screen)
        times: Times[GemmCase] = {
            case: {name: own[name] for name in guides} for case, own in screened.items()
        }
        if search.effort.contenders:
            times = self._closer_look(search, times)
        return [*search.goal.shortlist(times, search.baseline, search.effort.finalists), *self.also]

    def _closer_look(self, search: Search[GemmCase], times: Times[GemmCase]) -> Times[GemmCase]:
        """The contenders, by the event engine if it can be afforded."""
        effort, baseline, guides = search.effort, search.baseline, search.chips.guides
        # Of twins, only the baseline or else the first listed takes a place.
        distinct = {
            case: times[case] for case in filter(None, [baseline, *times]) if search.original(case) == case
        }
        # Those beyond a cliff are the slowest to run, and cannot be chosen.
        limit_us = min(map(mean_us, times.values())) * (1 + HOPELESS_LOSS)
        contenders = [
            case
            for place, case in enumerate(search.goal.shortlist(distinct, baseline, effort.contenders))
            if place < effort.finalists or mean_us(times[case]) <= limit_us
        ]
        if self.screen.is_analytic and effort.spare_runs < len(contenders) * len(guides):
            return {case: times[case] for case in contenders}
        return search.score(contenders, guides, replace(search.quick, engine="event"))
