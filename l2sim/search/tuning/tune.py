"""`tune`: the search over the orders of any work that has one, such as a GEMM's swizzle widths."""

from concurrent.futures import Executor
from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.notes import code_of
from l2sim.hardware import DEFAULT, DEFAULT_SOC, SocLike, chip_for
from l2sim.problems.kernel import DEFAULT_KERNEL, Kernel, KernelLike, load_kernel
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.running.results import Result
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.cautions import swizzle_warnings
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.spmd import Spmd
from l2sim.search.tuning.baseline import answer_for, baseline_of, editable_kernel, is_cann_itself
from l2sim.search.tuning.cliffs import cliff_widths
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.ranking import TIE, Candidate, OrderRanking, Ranking
from l2sim.search.tuning.report import candidate_fields, ranking_fields
from l2sim.search.tuning.search import HOPELESS_LOSS, Search, fast_model_for
from l2sim.search.tuning.setups import screening_model, search_fastest, search_orders
from l2sim.search.tuning.tilings import tune_tilings
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.kinds import case_for
from l2sim.workloads.vary import Vary
from l2sim.workloads.workload import Problem, Tunable, Workload

_MAX_EXACT_USUAL_LINES = 2**23
_ANALYTIC_MARGIN = 0.02  # An estimate that is this far outside a tie may still be a tie when it is simulated.


def tune(
    gemm: Problem,
    soc: SocLike = DEFAULT_SOC,
    schedules: Schedules = None,
    *,
    schedule: ScheduleLike | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    vary: Vary | None = None,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | Runner | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> OrderRanking | Ranking:
    """Find an order that clearly beats yours on the chip's plausible boards, or say to keep yours.

    Args:
        gemm: A Gemm, or other work that has one order, such as an Attention or a TiledKernel. A Capture
            decides its own order, so its constants are searched instead.
        soc: The chip: a preset's name, a file or a Soc.
        schedules: The orders to try. The default is those that the kernel's framework can build. Give "all",
            or a list of whole schedules, functions and families. A family is searched over its parameters.
        schedule: The order that you have. The default is that of the kernel's framework.
        kernel: The kernel, as in `simulate`. Its tile does not change: `tune_tiles` searches that too.
        vary: For a Capture, the values to try for each constant, as in {"BLOCK_M": [64, 128]}. The default is
            the configs of the kernel's autotuner, or else 1 to 32 for a constant such as GROUP_SIZE_M.
        engine: The engine that simulates the finalists. With "analytic", no event engine runs on a GEMM.
            Other work is always searched on an event engine.
        cache: The model of L2 for a GEMM's finalists, "line" or "block".
        start: What L2 holds at the start, as in `simulate`.
        l2_capacity: How much of L2 is usable, as in `simulate`.
        assume: The assumption about the chip that counts as the default, as in `simulate`.
        checkpoint: A file for the finished runs, from which the same call resumes.
        cluster: The address of a Dask scheduler that makes the runs.
        executor: Any `concurrent.futures.Executor` that makes the runs.
        workers: How many of the host's cores make the runs. The default is all of them.
        progress: Is called with the number of runs that are finished, and the number asked for so far.

    Returns:
        A Ranking, whose `recommended` is the order to use. Unless the work is a Capture, it also has
        `baselines` and `cliffs`.

    Raises:
        InputError: An argument is invalid, the work has no one order, or the chip cannot run it.
    """
    model, chip = Model(engine, cache, start), chip_for(soc, l2_capacity, assume)
    case = case_for(gemm, chip, schedule, kernel).tunable()
    if case.has_fixed_order and (vary or case.tile_settings):
        with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
            return tune_tilings(runner, model, case, schedules, vary, None)
    if vary is not None:
        raise InputError("vary gives the constants of a captured kernel; to vary other tiles, use tune_tiles")
    given: Kernel | None = None
    if gemm_case := case.lone_gemm:
        given, problem = load_kernel(kernel), gemm_case.gemm
        baseline: Tunable = baseline_of(problem, chip, schedule, editable_kernel(problem, chip, given))
        current = baseline_of(problem, chip, None, given) if is_cann_itself(given, schedule) else baseline
    else:
        current = baseline = case.spelt_out()
    cases = baseline.candidates(schedules)
    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        search, best = search_orders(runner, model, baseline, cases, schedules)
        return _rank(search, best, current, given)


def retuned(case: Workload, families: Schedules, model: Model, runner: Runner) -> tuple[Workload, Result]:
    """Return the case in its fastest order on its one chip, with its Result.

    A study asks for this at every point, so it does far less than `tune`.
    """
    if case.lone_gemm and case.lone_gemm.kernel.chosen_by:  # CANN's own matmul takes no other order.
        return case, model.run(case)
    search, best = search_fastest(runner, model, case.tunable().spelt_out(), families)
    return best, search.result(best)


def _rank(search: Search[Tunable], best: Tunable, current: Tunable, given: Kernel | None) -> OrderRanking:
    """Report a finished search to a user who runs `current`. `given` is the kernel, if the work is a GEMM."""
    cliffs, notes = {}, search.notes
    _simulate_near_ties(search, best)
    usual_results = _usual_results(search, best)
    if gemm_case := best.lone_gemm:
        cliffs = cliff_widths(search, screening_model(best, search.model))
        notes = [*_warnings_on(gemm_case), *notes]

    def candidate_of(case: Tunable) -> Candidate:
        flags = flags_of(case.lone_gemm, given) if case.lone_gemm and given else case.flags()
        return Candidate(**candidate_fields(search, case, flags))

    answer = answer_for(current, search, best)
    fields = ranking_fields(search, answer, best.recipe(), list(search.scores), candidate_of, given, notes)
    return OrderRanking(**fields, baselines=usual_results, cliffs=cliffs)


def _warnings_on(case: GemmCase) -> list[str]:
    """Return the reasons why no order can help. Few tiles are no reason if they leave no core idle."""
    warnings = swizzle_warnings(case.gemm, case.kernel, case.soc)
    has_idle_cores = len(case.plan) % case.soc.cores > 0
    return [warning for warning in warnings if has_idle_cores or code_of(warning) != "few-tiles"]


def _usual_results(search: Search[Tunable], best: Tunable) -> dict[str, Result]:
    """Return the results of row-major order and of the static SPMD split.

    They are only for comparison, yet under the line cache row-major order can take as long as the search.
    """
    if best.has_fixed_order:
        return {}
    cases = {str(order.family): best.with_schedule(order) for order in (RowMajor(), Spmd())}
    models = {fast_model_for(case, search.model, _MAX_EXACT_USUAL_LINES) for case in cases.values()}
    model = search.model if models == {search.model} else search.fast_model
    return dict(zip(cases, search.results([(case, DEFAULT) for case in cases.values()], model), strict=True))


def _simulate_near_ties(search: Search[Tunable], best: Tunable) -> None:
    """Simulate the orders that the analytic engine might wrongly show as tied with the answer, or faster."""
    times_us = {
        case: score.times_us[DEFAULT] for case, score in search.scores.items() if score.model.is_analytic
    }
    if search.model.is_analytic or not times_us:
        return
    estimate_us = search.estimates_us([best])[best]
    tied_us = max(search.finalists[best][DEFAULT], estimate_us) * (1 + TIE)

    def might_tie(case: Tunable) -> bool:
        behind = times_us[case] / tied_us - 1
        if behind <= _ANALYTIC_MARGIN:
            return True
        gemm_case = case.on(case.soc).lone_gemm
        return behind <= HOPELESS_LOSS and gemm_case is not None and search.model.sets_decide(gemm_case)

    # There may be too few spare runs for them all, so those that are furthest from the answer come first.
    rivals = sorted(filter(might_tie, times_us), key=lambda case: -abs(times_us[case] / estimate_us - 1))
    search.score(rivals[: search.effort.spare_runs], [DEFAULT], replace(search.fast_model, engine="event"))
