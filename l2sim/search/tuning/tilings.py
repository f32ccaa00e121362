"""`tune_tiles` for work that lists its own other tiles, such as attention.

Such work has no analytic engine, so an event engine screens every candidate. Every tile in every order would
take too long, so the search takes turns:

1. It screens all the tiles in the baseline's order.
2. It screens all the orders of the best few tiles, and of the baseline's tile.
3. If the best candidate so far has a new order, it screens all the tiles in that order, and returns to 2.

The finalists then go through the same stages as those of any other search.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from l2sim.base.errors import InputError
from l2sim.base.notes import code_of
from l2sim.hardware import DEFAULT
from l2sim.running import Model, Runner
from l2sim.search.tuning.goals import Times, TimesByChip, best_first
from l2sim.search.tuning.ranking import Candidate, Ranking, first_of_each
from l2sim.search.tuning.report import candidate_fields, ranking_fields
from l2sim.search.tuning.search import Search
from l2sim.search.tuning.setups import set_up_for_tilings
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.vary import Vary
from l2sim.workloads.workload import Tunable

_LEADERS = 3  # So many of the best tiles are screened in every order.
_MAX_TURNS = 3


def tune_tilings(
    runner: Runner, model: Model, case: Tunable, wanted: Schedules, vary: Vary | None, vector: str | None
) -> Ranking:
    """Search the tiles and the order of `case` together. The last three arguments are `tune_tiles`'s."""
    if vector is not None:
        raise InputError("vector describes code that reads the output of a GEMM; leave it out for other work")
    baseline = case.spelt_out()
    tilings = baseline.tilings({} if vary is None else vary)
    baseline.candidates(wanted)  # This refuses a bad `schedules` before any search.
    search = set_up_for_tilings(runner, model, baseline)
    best = search.best(TilesAndOrders(tilings.cases, wanted)) or baseline

    def candidate_of(case: Tunable) -> Candidate:
        fields = candidate_fields(search, case, case.flags(with_tile=True))
        return Candidate(**fields, tile_settings=case.tile_settings)

    fields = ranking_fields(search, best, baseline.recipe(), list(search.scores), candidate_of, None, ())
    replaced = set(filter(None, map(code_of, tilings.notes)))
    notes = (note for note in fields.pop("notes") if code_of(note) not in replaced)
    return Ranking(**fields, notes=(*tilings.notes, *notes))


@dataclass(frozen=True)
class TilesAndOrders:
    """The Space of such a search. `tiled` has the work with each tile, in the baseline's order."""

    tiled: Sequence[Tunable]
    wanted: Schedules

    def finalists(self, search: Search[Tunable]) -> Sequence[Tunable]:
        baseline, goal = search.baseline, search.goal
        assert baseline
        times: dict[Tunable, TimesByChip] = {}

        def screen(cases: Iterable[Tunable]) -> None:
            times.update(search.score(cases, [DEFAULT], search.model))

        screen(self.tiled)
        if not times:  # No tile can run, so this raises the first one's InputError.
            search.results([(self.tiled[0], DEFAULT)], search.model)
        orders, kept = [baseline.schedule], [baseline] if baseline in self.tiled else []
        for _ in range(_MAX_TURNS):
            leaders = [*_best_of_each_tile(times)[:_LEADERS], *kept]
            screen(case for leader in leaders for case in leader.candidates(self.wanted))
            if (order := best_first(times, None)[0].schedule) in orders:
                break
            orders.append(order)
            screen(case.with_schedule(order) for case in self.tiled)
        leaders = _best_of_each_tile(times)[:_LEADERS]
        screen([baseline, *(case for leader in leaders for case in leader.refinements(self.wanted))])

        # If the best tile loses on some board, the finalists offer other tiles, and a new order alone.
        varied = [baseline, goal.choose(times, baseline), *_best_of_each_tile(times)]
        reordered = {case: times[case] for case in times if case.tile_settings == baseline.tile_settings}
        listed = goal.shortlist({case: times[case] for case in varied}, baseline, search.effort.finalists)
        return [*listed, goal.choose(reordered, baseline)]


def _best_of_each_tile(times: Times[Tunable]) -> list[Tunable]:
    """Return the fastest case with each tile, with the fastest of all first."""
    return list(first_of_each(best_first(times, None), lambda case: case.tile_flags).values())
