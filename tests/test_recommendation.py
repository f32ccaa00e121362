"""The rule of `tune`, what it reports beside its answer, and that `advise` agrees."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import (
    ClearWin,
    GemmCase,
    NGroup,
    list_schedules,
    order_floor_us,
    plausible_boards,
    sizes_around,
    steadiest,
)
from support import ROUND_CHIP, small_cases

import l2sim
from l2sim import Gemm

BASELINE = GemmCase.of(Gemm(m=4096, n=8192, k=4096), l2sim.load_soc(), "n-group:width=5", "pto")
BOARDS = ("default", "b", "c", "d", "e")
GEMM, SIZES = Gemm(m=1024, n=4096, k=2048), "-m 1024 -n 4096 -k 2048"


def times_of(by_width):
    return {
        BASELINE.with_schedule(NGroup(width)): dict(zip(BOARDS, times_us, strict=True))
        for width, times_us in by_width.items()
    }


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        pytest.param({3: [99.1, 90, 90, 90, 90]}, 5, id="under 1% on the best board"),
        pytest.param({3: [99, 99, 99, 99, 101]}, 5, id="slower on one board of five"),
        pytest.param({3: [90, 90, 90, 101, 101]}, 5, id="slower on two"),
        pytest.param({3: [95, 95, 95, 95, 140]}, 5, id="slower on average"),
        pytest.param({3: [95] * 5, 9: [93, 99, 99, 99, 99]}, 3, id="the mean decides"),
        pytest.param({3: [95] * 5, 9: [93] * 5}, 9, id="clearly the fastest"),
        pytest.param({9: [95] * 5, 3: [95.8] * 5}, 3, id="a tie goes to the narrowest"),
        pytest.param({9: [98.5] * 5, 3: [99.2] * 5}, 9, id="but only among those that win"),
    ],
)
def test_the_rule(others, expected):
    assert ClearWin().choose(times_of({5: [100] * 5} | others), BASELINE).schedule.width == expected


@given(st.lists(st.lists(st.floats(95, 103), min_size=5, max_size=5), min_size=5, max_size=9))
def test_a_change_is_always_a_clear_win(rows):
    times = times_of(dict(enumerate(rows, 1)))
    answer = ClearWin().choose(times, BASELINE)
    if answer != BASELINE:
        assert times[answer]["default"] <= 0.99 * times[BASELINE]["default"]
        assert sum(times[answer][board] > times[BASELINE][board] for board in BOARDS) <= 1


@pytest.mark.parametrize(
    ("sizes", "rows_of_tiles"),
    [
        *(({"m": m}, [25, 27, 29, 32, 35, 38, 41]) for m in (2900, 3968, 4224, 5700)),
        ({"m": 7}, [1]),
        ({"m": 2**16}, []),
        ({"m": None, "group_rows": [4096, 100]}, []),
    ],
)
def test_an_octave_of_m_has_one_list_of_sizes_around(sizes, rows_of_tiles):
    assert sizes_around(BASELINE.with_gemm(**sizes)) == [128 * rows for rows in rows_of_tiles]


def test_neighbours_that_tie_get_one_answer():
    # The narrowest width that ties is another at each: 9, 3 and 1.
    gemms = [Gemm(m=m, n=8192, k=3584, dtype="int8", b_layout="nz") for m in (3968, 4096, 4224)]
    rankings = [l2sim.tune(gemm, l2sim.load_soc("910B3", l2_merging="wait")) for gemm in gemms]
    assert not any(ranking.keeps_baseline for ranking in rankings)
    assert len({ranking.recommended.width for ranking in rankings}) == 1


@pytest.mark.parametrize(("capacities", "expected"), [(["full"], 14), (["full", "safe"], 6)])
def test_the_safe_capacity_steers_a_tie_away_from_the_cliff(capacities, expected):
    baseline = GemmCase.of(Gemm(m=4096, n=16384, k=16384), l2sim.load_soc(), "n-group:width=1", "pto")
    times = {baseline.with_schedule(NGroup(width)): {"default": 90} for width in (6, 14)}
    goal = ClearWin(steadiest(baseline, [baseline.soc.replace(l2_capacity=share) for share in capacities]))
    assert goal.choose({baseline: {"default": 100}, **times}, baseline).schedule.width == expected


def test_a_pitch_that_suits_no_larger_m_leaves_a_tie_to_the_narrowest():
    baseline = BASELINE.with_gemm(a_layout="km", lda=4096)
    times = {baseline.with_schedule(NGroup(width)): {"default": 90} for width in (9, 2)}
    goal = ClearWin(steadiest(baseline, [baseline.soc]))
    assert goal.choose({baseline: {"default": 100}, **times}, baseline).schedule.width == 2


def test_the_confidence_is_that_of_simulating_each_plausible_board():
    ranking = l2sim.tune(GEMM, "910B4", schedule="n-group:width=1")
    assert (ranking.baseline.width, ranking.recipe.width) == (1, 5)
    gains = [
        1 - l2sim.simulate(GEMM, board, ranking.recommended.schedule).time_us / baseline.time_us
        for board in plausible_boards(l2sim.load_soc("910B4"))
        for baseline in [l2sim.simulate(GEMM, board, "n-group:width=1")]
    ]
    assert ranking.gain == gains[0] >= 0.01
    assert ranking.board_gains == pytest.approx(gains, abs=0.005)
    assert ranking.confidence == sum(gain >= 0 for gain in gains) / 17


def test_the_screen_says_when_most_of_a_gain_rests_on_waiting(cli):
    for baseline, rests_on_waiting in (("", True), ("--schedule row-major", False)):
        text = " ".join(cli.text(f"tune -m 1024 -n 7168 -k 8192 --soc 910B4 {baseline}").split())
        assert "Write this" in text
        assert ("which is an open question" in text) == rests_on_waiting


def test_a_gain_that_needs_waiting_to_be_costly_is_not_recommended():
    gemm, options = (
        Gemm(m=2048, n=4096, k=4096),
        {"schedules": ["n-group:width=16"], "schedule": "n-group:width=6"},
    )
    if_cores_wait = l2sim.tune(gemm, l2sim.load_soc(l2_merging="wait"), **options)
    assert if_cores_wait.gain > 0.01
    assert if_cores_wait.gains["no-wait"] < 0
    assert l2sim.tune(gemm, **options).keeps_baseline


def test_only_an_assumption_that_some_plausible_board_has_can_veto():
    gemm, settings = Gemm(m=2048, n=4096, k=4096), {"l2_size": "48MiB", "l2_merging": "wait"}
    others = ["n-group:width=16"]
    refuted = l2sim.tune(gemm, l2sim.load_soc("910B2", **settings), others, schedule="n-group:width=6")
    assert refuted.recommended.width == 16
    assert refuted.gains["safe-capacity"] < 0
    unknown = l2sim.load_soc("910B2", family="", **settings)
    assert l2sim.tune(gemm, unknown, others, schedule="n-group:width=6").keeps_baseline


@pytest.mark.parametrize(
    "flags",
    [SIZES, "-m 1024 -n 8192 -k 8192 --kernel triton --soc 910B4", f"{SIZES} --kernel catlass --dtype int8"],
)
@pytest.mark.slow
def test_advise_says_what_tune_says(cli, flags):
    def order_finding(more=""):
        advice = cli.json(f"advise {flags} {more}")
        return next((found for found in advice["findings"] if found["check"] == "l2-order"), None), advice

    tuned = cli.json(f"tune {flags}")
    best = tuned["recommended"]
    finding, advice = order_finding()
    assert advice["baseline"]["time_us"] == tuned["baseline"]["time_us"]
    assert (finding["flags"], finding["gain"]) == (f"--schedule {best['schedule']}", tuned["gain"])
    assert order_finding(best["flags"])[0] is None
    assert cli.json(f"tune {flags} {best['flags']}")["gain"] == 0


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("-m 1024 -n 2048 -k 16384 --set kernel.framework=none", "--lda 16640 --ldb 16640"),
        ("-m 1024 -n 2048 -k 2050 --kernel ascendc", "--lda 2304 --ldb 2304"),
        ("-m 1024 -n 2048 -k 2048 --tile 128x256x64", "--tile 128x256x128"),
        ("-m 16 -n 6144 -k 4096 --dtype int8 --kernel catlass", "--b-layout n"),
        ("-m 16 -n 512 -k 8192 --set kernel.framework=none", "--split-k auto"),
    ],
)
def test_another_gain_comes_with_flags_that_give_it(cli, flags, change):
    found = cli.json(f"tune {flags}")
    assert any(change in other["flags"] for other in found["other_gains"])
    for other in found["other_gains"]:
        time_us = cli.json(f"simulate {flags}", *shlex.split(other["flags"]))["time_us"]
        assert other["gain"] == 1 - time_us / found["baseline"]["time_us"]
        assert time_us <= 0.95 * found["recommended"]["time_us"]


def test_the_screen_is_short_and_has_no_unexplained_term(cli):
    text = cli.text(command := "tune -m 1024 -n 4096 -k 16384 --schedule n-group:width=1")
    assert len(text.splitlines()) <= 26
    for part in (
        "Write this, for",
        "    swizzleCountN = ",
        "on the 17 plausible boards (",
        "us on a board",
    ):
        assert part in text
    assert "No order can save" in cli.text(f"{command} --verbose")
    # Another layout would gain too, but pto-isa's kernel has only one.
    assert "--b-layout" not in text
    assert " --b-layout nz --schedule" in cli.text(f"{command} --set kernel.framework=none")
    for term in ("recipe", "mte2", "SPMD", "cliff", "assumption", "strip", "finalist"):
        assert term.lower() not in text.lower()
    kept = cli.text("tune -m 128 -n 1024 -k 1024")
    assert "Keep what you have:\n    swizzleCountN = 4\nLaunch it on 4 cores" in kept


def test_the_floor_by_hand():
    soc = ROUND_CHIP.replace(cores=2, memory_bandwidth="1GB/s")
    case = GemmCase.of(Gemm(m=256, n=512, k=256), soc, "n-group", "pto")
    assert order_floor_us(case, "cold") == pytest.approx(soc.launch_us + (256 + 512) * 256 * 2 / 1e3)
    all_hits = l2sim.simulate(case.gemm, soc, start="warm")
    assert order_floor_us(case, "warm") == pytest.approx(all_hits.time_us, rel=0.02)


@pytest.mark.parametrize(
    ("gemm", "soc"),
    [
        (GEMM, "910B2"),
        (Gemm(m=640, n=1280, k=2048), "910B2"),
        (Gemm(m=900, n=2000, k=1000), "950PR_9599"),
        (Gemm(group_rows=[300, 0, 17, 900], n=1024, k=1024), "910B4"),
    ],
)
def test_no_order_of_any_family_passes_the_headroom(gemm, soc):
    case = GemmCase.of(gemm, l2sim.load_soc(soc), "n-group", "pto")
    floor_us, ranking = order_floor_us(case, "cold"), l2sim.tune(gemm, soc)
    for name in ["aswt", *list(list_schedules("all", case.grid))[::3]]:
        assert floor_us <= l2sim.simulate(gemm, soc, name, cache="block").time_us
    assert ranking.gain <= ranking.headroom == pytest.approx(1 - floor_us / ranking.baseline.time_us)


@settings(max_examples=40)
@given(small_cases())
def test_the_floor_is_never_far_above_a_simulated_time(case):
    own = GemmCase.of(case["gemm"], case["soc"], "row-major", case["kernel"])
    assert order_floor_us(own, case["start"]) <= 1.1 * l2sim.simulate(**case).time_us


@pytest.mark.xfail(strict=True, reason="The analytic floor is a few cycles too high for one tiny panel.")
def test_the_floor_holds_for_a_gemm_of_one_element():
    gemm, kernel = Gemm(m=1, n=1, k=1), l2sim.load_kernel(tile="32x64x32", buffers=1, l0_buffers=1)
    soc = ROUND_CHIP.replace(line_size=64, l2_size=64, l2_ways=1)
    case = GemmCase.of(gemm, soc, "row-major", kernel)
    assert order_floor_us(case, "cold") <= 1.1 * l2sim.simulate(gemm, soc, kernel=kernel).time_us
