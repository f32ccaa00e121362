"""The one search: a space puts finalists forward, the chosen engine settles them, and a goal picks one.

Widths, tiles, lists of shapes, retuned sweeps and advice differ only in the space, the goal and the effort.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from l2sim.cases.case import analytic_limits
from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.hardware import DEFAULT, Soc
from l2sim.program.sharing import why_line_is_needed
from l2sim.results import Result
from l2sim.running import Model, Progress, Runner, part_of
from l2sim.running.runner import required
from l2sim.tuning.goals import Goal, Times, worst_losses
from l2sim.workload.kernel import PLAIN

HOPELESS_LOSS = 0.2
SCREENED = (DEFAULT, "safe-capacity")  # the assumptions that move a cliff
MAX_EXACT_LINES = 2**18  # that a launch moves to and from memory. The line cache's time follows those.
_EXPLORING_SHARE = 0.55  # of the progress bar


class Effort(NamedTuple):
    finalists: int
    contenders: int = 0  # looked at under every assumption before the finalists are picked
    spare_runs: int = 0  # of the event engine, which may be spent on the contenders
    reported: bool = False  # every candidate will be shown, so even the screen makes whole Results


class CandidateScore(NamedTuple):
    """A candidate's times by assumption, and the model that gave the one on the default chip."""

    times_us: Mapping[str, float]
    model: Model


class Space(Protocol):
    def finalists(self, search: "Search", progress: Progress | None) -> Sequence[GemmCase]:
        """Explore, by `search.times` and `search.score`, and name the candidates that deserve settling."""


class Search:
    """Candidates are cases on the default chip. `chips` has one for each assumption; none changes a Plan.

    `scores` has each candidate's latest score. With `skip_failures`, a candidate that the chip cannot run is
    left out; otherwise, and always for the baseline, its InputError ends the search.
    `quick` stands in for `model` on every chip but the default, until a candidate is to be the answer.
    """

    def __init__(
        self,
        runner: Runner,
        model: Model,
        chips: Mapping[str, Soc],
        goal: Goal,
        effort: Effort,
        baseline: GemmCase | None,
        skip_failures: bool = False,
        quick: Model | None = None,
    ) -> None:
        self.model, self.chips, self.goal, self.effort, self.baseline = model, chips, goal, effort, baseline
        self.quick, self.analytic = quick or model, replace(model, engine="analytic")
        self.scores: dict[GemmCase, CandidateScore] = {}
        self.finalists: Times = {}
        self._runner, self._skip_failures = runner, skip_failures
        self._estimates_us: dict[tuple[GemmCase, str], float | InputError] = {}
        self._originals: dict[GemmCase, GemmCase] = {}
        self._exact: set[GemmCase] = set()
        self._by_order: dict[object, GemmCase] = {}
        if baseline:
            self.original(baseline)

    def best(self, space: Space, progress: Progress | None = None) -> GemmCase | None:
        """None only if there is no baseline, and nothing in the space can run."""
        finalists = space.finalists(self, part_of(progress, 0, _EXPLORING_SHARE))
        cases = list(filter(None, [self.baseline, *finalists]))
        self.finalists = self.score(
            cases, list(self.chips), self.model, part_of(progress, _EXPLORING_SHARE, 1)
        )
        while self.finalists:
            best = self.goal.choose(self.finalists, self.baseline)
            if self.quick == self.model or self.original(best) in self._exact:
                return best
            # The answer's gains are reported, so they are the model's own. They may change the choice.
            cases = list(filter(None, [self.baseline, best]))
            self._exact.update(map(self.original, cases))
            self.finalists = {**self.finalists, **self.score(cases, list(self.chips), self.model, None)}
        return None

    def score(
        self, cases: Iterable[GemmCase], assumptions: Sequence[str], model: Model, progress: Progress | None
    ) -> Times:
        """As `times`, and they become these candidates' scores, and those of their twins."""
        times = self.times(cases, assumptions, model, progress)
        originals = {self._originals[case] for case in times if case in self._originals}
        twins = [case for case in self.scores if case not in times and self._originals.get(case) in originals]
        shared = self.times(twins, assumptions, model)
        self.scores |= {
            case: CandidateScore(times_us, model) for case, times_us in {**times, **shared}.items()
        }
        return times

    def times(
        self,
        cases: Iterable[GemmCase],
        assumptions: Sequence[str],
        model: Model,
        progress: Progress | None = None,
    ) -> Times:
        listed = list(dict.fromkeys(cases))
        if model.is_analytic and not self.effort.reported:
            found = self._estimate([(case, name) for case in listed for name in assumptions], progress)
        else:
            runs = [(case, name) for name in assumptions for case in listed]
            made = zip(runs, self._run(runs, model, progress), strict=True)
            found = {run: result.time_us if isinstance(result, Result) else result for run, result in made}
        times = {}
        for case in listed:
            own = {name: time for name in assumptions if isinstance(time := found[case, name], float)}
            if len(own) == len(assumptions):
                times[case] = own
            elif case == self.baseline or not self._skip_failures:
                raise InputError(str(next(found[case, name] for name in assumptions if name not in own)))
        return times

    def results(
        self, runs: Sequence[tuple[GemmCase, str]], model: Model, progress: Progress | None = None
    ) -> list[Result]:
        """For each pair of a candidate and an assumption. A run that was made before is not made again."""
        made = zip(runs, map(required, self._run(runs, model, progress)), strict=True)
        return [
            result if model.is_analytic or self.original(case) == case else _renamed(result, case)
            for (case, _), result in made
        ]

    def result(self, case: GemmCase) -> Result:
        """The one behind this candidate's score, under the default assumption."""
        return self.results([(case, DEFAULT)], self.scores[case].model)[0]

    def original(self, case: GemmCase) -> GemmCase:
        """The first of its twins that the search met: those that give each core the same items in turn."""
        if case not in self._originals:
            try:
                order: object = case.gemm, case.kernel, case.on(case.soc).plan.digest()
            except InputError:
                order = case  # running it will report the fault
            self._originals[case] = self._by_order.setdefault(order, case)
        return self._originals[case]

    def _run(
        self, runs: Sequence[tuple[GemmCase, str]], model: Model, progress: Progress | None
    ) -> list[Result | InputError]:
        stand_in = self._estimable if model.is_analytic else self.original

        def model_of(case: GemmCase, name: str) -> Model:
            if model != self.model or model == self.quick or self.chips[name] == self.chips[DEFAULT]:
                return model
            return model if self.original(case) in self._exact else self.quick

        return self._runner.results(
            ((stand_in(case).on(self.chips[name]), model_of(case, name)) for case, name in runs), progress
        )

    def _estimate(
        self, runs: list[tuple[GemmCase, str]], progress: Progress | None
    ) -> Mapping[tuple[GemmCase, str], float | InputError]:
        for done, (case, name) in enumerate(runs):
            if progress:
                progress(done, len(runs))
            if (case, name) not in self._estimates_us:
                try:
                    found: float | InputError = self.analytic.estimate_us(
                        self._estimable(case).on(self.chips[name])
                    )
                except InputError as error:
                    found = InputError(str(error))
                self._estimates_us[case, name] = found
        return self._estimates_us

    def _estimable(self, case: GemmCase) -> GemmCase:
        """A screen may ignore the settings that the analytic engine lacks, if an event engine settles."""
        return case if case.kernel.is_plain or self.model.is_analytic else case.with_kernel(**PLAIN)


def _renamed(result: Result, case: GemmCase) -> Result:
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
    """A space that is small enough for `screen` to run every case of it."""

    cases: Sequence[GemmCase]
    screen: Model

    def finalists(self, search: Search, progress: Progress | None) -> Sequence[GemmCase]:
        screened = [name for name in search.chips if name in SCREENED]
        times = search.score(self.cases, screened, self.screen, part_of(progress, 0, 0.6))
        if search.effort.contenders:
            times = self._closer_look(search, times, screened, part_of(progress, 0.6, 1))
        return search.goal.shortlist(times, search.baseline, search.effort.finalists)

    def _closer_look(
        self, search: Search, times: Times, screened: list[str], progress: Progress | None
    ) -> Times:
        """The contenders under every assumption. The event engine runs the screened ones, if it can."""
        effort, baseline = search.effort, search.baseline
        # Of twins, only the baseline or else the first listed takes a place.
        distinct = {
            case: times[case] for case in filter(None, [baseline, *times]) if search.original(case) == case
        }
        # Those beyond a cliff are the slowest to run, and cannot be chosen.
        losses = worst_losses(times)
        limit = min(losses.values()) + HOPELESS_LOSS
        contenders = [
            case
            for place, case in enumerate(search.goal.shortlist(distinct, baseline, effort.contenders))
            if place < effort.finalists or losses[case] <= limit
        ]
        rough = search.times(contenders, list(search.chips), search.analytic)
        if self.screen.is_analytic and effort.spare_runs < len(contenders) * len(screened):
            return rough
        closer = search.score(contenders, screened, replace(search.quick, engine="event"), progress)
        return {case: {**rough[case], **closer[case]} for case in closer}
