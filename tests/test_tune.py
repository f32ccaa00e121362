"""`tune` on one GEMM: which orders it times, on which engine, and where it finds the cliff."""

import internals
import pytest
from internals import FAMILIES, Model
from support import assert_counts_runs

import l2sim
from l2sim import Gemm

GEMM = Gemm(m=4096, n=8192, k=4096)
CHIP = l2sim.load_soc("910B4", l2_size="24MiB")


@pytest.fixture(scope="module")
def ranking():
    return l2sim.tune(GEMM, CHIP)


def test_every_width_is_judged_and_few_are_finalists(ranking):
    assert sorted(candidate.width for candidate in ranking.candidates) == list(range(1, 33))
    assert len(ranking.finalists) == 8
    assert ranking.recipe in ranking.finalists
    assert ranking.recipe.width == l2sim.recipe(GEMM, CHIP).swizzle_count_n
    assert [candidate.time_us for candidate in ranking.candidates] == sorted(
        candidate.time_us for candidate in ranking.candidates
    )


def test_times_are_those_of_simulate(ranking):
    best = ranking.recommended
    assert list(best.times_us) == [
        "default",
        "safe-capacity",
        "run-ahead",
        "no-wait",
        "other-memory",
    ]
    for name, time_us in best.times_us.items():
        assert l2sim.simulate(GEMM, CHIP, best.schedule, assume=name).time_us == time_us
    assert ranking.baselines["spmd"] == l2sim.simulate(GEMM, CHIP, "spmd")
    assert ranking.baselines["row-major"].time_us > 1.2 * best.time_us


@pytest.mark.slow
def test_the_block_cache_does_the_bulk_of_a_large_search_only():
    def models(found):
        return {candidate.model for candidate in found.candidates if not candidate.finalist}

    chip = CHIP.replace(l2_size="48MiB")
    ranking = l2sim.tune(GEMM, chip)
    assert models(ranking) == {"analytic", "block"}
    assert {candidate.model for candidate in ranking.finalists} == {"line"}
    other = next(found for found in ranking.finalists if found not in (ranking.recommended, ranking.recipe))
    for candidate, assume, cache in (
        (ranking.recipe, "no-wait", "line"),
        (other, "default", "line"),
        (other, "safe-capacity", "block"),
    ):
        alone = l2sim.simulate(GEMM, chip, candidate.schedule, assume=assume, cache=cache)
        assert alone.time_us == candidate.times_us[assume]
    small, unaligned = Gemm(m=1024, n=8192, k=512), Gemm(m=2048, n=8192, k=4100)
    assert "block" not in models(l2sim.tune(small, chip)) | models(l2sim.tune(unaligned, chip))
    assert "block" not in models(l2sim.tune(GEMM, chip.replace(l2_index="modulo", unsettled="none")))


def test_the_cliff_is_where_strips_stop_fitting(ranking):
    # Strips of B are 2 MiB, and a wave's strips of A and tiles of C take a few MiB more. Under a hash,
    # some sets overflow before L2 is full.
    assert 8 <= ranking.cliffs["default"] <= 12
    assert 5 <= ranking.cliffs["safe-capacity"] <= 8
    assert ranking.recommended.width < ranking.cliffs["default"]
    assert set(l2sim.tune(Gemm(m=1024, n=1024, k=1024)).cliffs.values()) == {None}


def test_threads_do_not_change_the_answer(ranking):
    heard = []
    assert l2sim.tune(GEMM, CHIP, workers=1, progress=lambda *counts: heard.append(counts)) == ranking
    assert_counts_runs(heard)


def test_frame_has_a_row_for_each_candidate(ranking):
    frame = ranking.to_frame()
    assert len(frame) == 32
    assert frame.loc[frame["recommended"], "width"].tolist() == [ranking.recommended.width]


def test_settled_assumptions_are_not_tried():
    soc = l2sim.load_soc(unsettled="no-wait,other-memory", memory_bandwidth="1TB/s")
    assert list(l2sim.tune(Gemm(m=512, n=512, k=512), soc).gains) == ["default", "no-wait"]


@pytest.mark.parametrize(
    "gemm", [Gemm(m=1500, n=2100, k=512), Gemm(group_rows=[300, 0, 1200], n=1024, k=512)]
)
def test_all_families_are_ranked_together(gemm):
    found = l2sim.tune(gemm, CHIP, "all")
    assert {candidate.schedule.partition(":")[0] for candidate in found.candidates} == set(FAMILIES) - {
        "stream-k",
        "single-core-split-k",
    }
    assert found.recommended.time_us == l2sim.simulate(gemm, CHIP, found.recommended.schedule).time_us
    pastes = {candidate.schedule: candidate.paste for candidate in found.candidates}
    assert pastes["n-group:width=2"] == "swizzleCountN = 2"
    assert pastes["m-group:width=3"] == "zigzag bands of 3 tile rows"
    assert pastes["triton:group_m=8,persistent=true"].endswith("with one program for each core")


def test_the_screen_loses_neither_the_best_nor_a_tie(ranking):
    exact = {w: l2sim.simulate(GEMM, CHIP, f"n-group:width={w}") for w in range(1, 33)}
    best_us = ranking.recommended.time_us
    tied = {w for w, result in exact.items() if abs(result.time_us / best_us - 1) <= 0.01}
    assert {candidate.width for candidate in [ranking.recommended, *ranking.ties]} == tied
    assert ranking.candidates[0].time_us == min(result.time_us for result in exact.values())
    assert {candidate.model for candidate in ranking.candidates} == {"analytic", "block", "line"}
    for candidate in ranking.candidates:
        how = {"engine": "analytic"} if candidate.model == "analytic" else {"cache": candidate.model}
        assert candidate.result == l2sim.simulate(GEMM, CHIP, candidate.schedule, **how)
    b_mib = {w: result.operands["B"].memory_read_bytes / 2**20 for w, result in exact.items()}
    cliff, least = ranking.cliffs["default"], min(b_mib.values())
    assert b_mib[cliff - 1] < 2 * least <= b_mib[cliff]


@pytest.fixture
def event_runs(monkeypatch):
    """The chip, cache, problem, kernel and order of each run of an event engine."""
    runs, run = [], Model.run

    def recorded(model, case, progress=None):
        if not model.is_analytic:
            runs.append((case.soc, model.cache, case.gemm, case.kernel, case.plan.digest()))
        return run(model, case, progress)

    monkeypatch.setattr(Model, "run", recorded)
    return runs


def test_an_analytic_search_runs_no_event_engine(event_runs):
    found = l2sim.tune(GEMM, CHIP, engine="analytic")
    assert {candidate.model for candidate in found.candidates} == {"analytic"}
    assert found.baselines["spmd"].engine == "analytic"
    assert not event_runs


def test_one_order_under_several_names_runs_once(event_runs):
    names = ["n-group:width=8", "row-major", "m-group:width=1,zigzag=false", "n-group:width=99"]
    found = l2sim.tune(Gemm(m=1024, n=2048, k=1024), CHIP, names)
    assert len(event_runs) == len(set(event_runs))
    equivalents = [candidate for candidate in found.candidates if candidate.schedule in names]
    assert [each.result.schedule for each in equivalents] == [each.schedule for each in equivalents] == names
    assert len({(each.model, each.time_us) for each in equivalents}) == 1
    assert [each.finalist for each in equivalents] == [True, False, False, False]


def test_a_huge_search_stays_analytic_unless_it_is_narrowed(monkeypatch):
    monkeypatch.setattr(internals.setups, "MAX_ORDER_COST", 100)
    gemm = Gemm(m=1024, n=4096, k=1024)
    wide = l2sim.tune(gemm, CHIP)
    assert wide.recommended.model == "analytic"
    assert "analytic engine" in wide.notes[-1]
    assert l2sim.tune(gemm, CHIP, ["n-group:width=3", "spmd:rounds=2"]).recommended.model == "line"


def test_a_policy_that_the_analytic_engine_lacks_is_screened_by_the_event_engine():
    found = l2sim.tune(Gemm(m=512, n=8192, k=256), CHIP.replace(l2_replacement="fifo"))
    assert {candidate.model for candidate in found.candidates} == {"line"}


def test_functions_of_one_name_are_all_judged():
    def walk(by_rows):
        return lambda rows, columns: sorted(
            ((m, n) for m in range(rows) for n in range(columns)),
            key=lambda tile: tile[:: 1 if by_rows else -1],
        )

    ranking = l2sim.tune(Gemm(m=1024, n=2048, k=1024), CHIP.replace(cores=6), [walk(True), walk(False)])
    assert {"<lambda>", "<lambda> #2"} < {candidate.schedule for candidate in ranking.candidates}


@pytest.mark.parametrize("search", [l2sim.tune, l2sim.tune_tiles])
def test_a_search_too_large_for_any_engine_that_models_the_kernel_says_what_to_do(search):
    with pytest.raises(l2sim.InputError, match=r"too large for the event engine.*leave them out"):
        search(Gemm(m=65536, n=32768, k=36864), kernel=l2sim.load_kernel(row_copies="a"))
