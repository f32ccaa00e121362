"""Stream-K, split-K on one core, and the stages of each buffer: who does what, the bytes, and the search."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from internals import GemmCase, read_measurements
from support import ROUND_CHIP, assert_logs_agree, logged, small_cases
from upstream_rules import Problem, broken_rules, single_core_work, stream_k_work

import l2sim

FAMILIES = {"stream-k": stream_k_work, "single-core-split-k": single_core_work}
SMALL = l2sim.load_kernel("ascendc", tile="32x64x32", l0_depth=16)
FEW_WAVES = l2sim.Gemm(m=1280, n=1280, k=8192)  # This is 50 tiles for 24 cores.
UNALIGNED = l2sim.Gemm(m=2048, n=4096, k=4000)
_WIDTHS, _DIRECTIONS = st.sampled_from([1, 2, 3, 4, 6, 20]), st.integers(0, 1)


def _work_of(gemm, soc, schedule, kernel=SMALL):
    """Each core's items, as (m, n, k_begin, k_end)."""
    cores = l2sim.order(gemm, soc, schedule, kernel=kernel).cores
    return [[tuple(item[1:]) for item in core] for core in cores]


def test_five_tiles_on_three_cores():
    gemm, soc = l2sim.Gemm(m=160, n=64, k=128), l2sim.load_soc(cores=3)
    streamed = [
        [(m, begin // 32, end // 32) for m, _, begin, end in core]
        for core in _work_of(gemm, soc, "stream-k:width=5")
    ]
    assert streamed == [[(3, 0, 3), (0, 0, 4)], [(3, 3, 4), (4, 0, 2), (1, 0, 4)], [(4, 2, 4), (2, 0, 4)]]
    first, _, last = _work_of(gemm, soc, "single-core-split-k")
    assert [(m, begin) for m, _, begin, _ in first[:4]] == [(0, 0), (1, 0), (0, 32), (1, 32)]
    assert [(m, begin) for m, _, begin, _ in last] == [(4, 0), (4, 32), (4, 64), (4, 96)]


@pytest.mark.parametrize("family", FAMILIES)
@given(
    st.integers(1, 700), st.integers(1, 900), st.integers(1, 200), st.integers(1, 25), _WIDTHS, _DIRECTIONS
)
def test_the_work_is_shared_as_catlass_shares_it(family, m, n, k, cores, width, direction):
    gemm, schedule = l2sim.Gemm(m=m, n=n, k=k), f"{family}:width={width},direction={direction}"
    work = _work_of(gemm, ROUND_CHIP.replace(cores=cores), schedule)
    assert work == FAMILIES[family]((m, n, k), (32, 64, 32), cores, width, direction)
    visits = np.zeros((-(-m // 32), -(-n // 64), k), int)
    for row, column, begin, end in (item for core in work for item in core):
        visits[row, column, begin:end] += 1
    assert (visits == 1).all()


@st.composite
def _cases(draw):
    """One of `small_cases` with stages of its own for each buffer, and most often a schedule that cuts K."""
    case = draw(small_cases())
    stages = {key: draw(st.none() | st.integers(1, 4)) for key in ("a_buffers", "b_buffers", "l0a_buffers")}
    gemm, kernel, schedule = (
        case["gemm"],
        case["kernel"].replace(**stages, l0_buffers=draw(st.integers(1, 4))),
        case["schedule"],
    )
    if gemm.is_plain and gemm.weights == 1:
        schedule = (
            f"{draw(st.sampled_from(list(FAMILIES)))}:width={draw(_WIDTHS)},direction={draw(_DIRECTIONS)}"
        )
        kernel = kernel.replace(split_k=1, resident=None, a_depth_ratio=1, b_depth_ratio=1)
    return case | {"kernel": kernel, "schedule": schedule}


@given(_cases())
def test_the_engines_agree(case):
    try:
        event = l2sim.simulate(**case)
    except l2sim.InputError:
        assume(False)
    assert_logs_agree(
        GemmCase.of(case["gemm"], case["soc"], case["schedule"], case["kernel"]), case["start"], "line"
    )
    analytic = l2sim.simulate(**case, engine="analytic")
    for name, traffic in event.operands.items():
        other = analytic.operands[name]
        assert (other.read_bytes, other.written_bytes) == (traffic.read_bytes, traffic.written_bytes)


@given(st.integers(1, 200), st.integers(1, 300), st.integers(1, 200), st.integers(1, 7))
def test_stream_k_reads_each_part_back_once_and_stores_c_once(m, n, k, cores):
    gemm, soc = l2sim.Gemm(m=m, n=n, k=k), l2sim.load_soc(cores=cores)
    whole, streamed = (
        l2sim.simulate(gemm, soc, order, kernel=SMALL).operands for order in ("m-group", "stream-k")
    )
    for name in "ABC":
        assert (streamed[name].read_bytes, streamed[name].written_bytes) == (
            whole[name].read_bytes,
            whole[name].written_bytes,
        )
    if "workspace" in streamed:
        assert streamed["workspace"].read_bytes == streamed["workspace"].written_bytes > 0


def test_stream_k_adds_up_after_the_last_part_and_beside_the_last_tiles():
    transfers, _ = logged(FEW_WAVES, l2sim.load_soc(), "stream-k", "catlass")
    reads, writes = (
        [row for row in transfers if row["operand"] == 3 and row["kind"] == kind] for kind in (0, 1)
    )
    # Two tiles are left over. Their 64 panels go to 24 cores, and one core's run crosses between them.
    assert len(writes) == 25
    assert min(row["start_tick"] for row in reads) == max(row["end_tick"] for row in writes)
    last_load = max(row["start_tick"] for row in transfers if row["operand"] == 0)
    assert max(row["end_tick"] for row in reads) < last_load


def test_stream_k_with_no_tiles_left_over_is_the_plain_kernel():
    gemm = l2sim.Gemm(m=768, n=2048, k=1024)
    plain, streamed = (
        l2sim.simulate(gemm, schedule=order, kernel="ascendc") for order in ("m-group", "stream-k")
    )
    assert streamed.time_us == plain.time_us


@pytest.mark.parametrize(("out_dtype", "summed_in"), [("fp16", "workspace"), ("fp32", "C")])
def test_one_core_keeps_a_panel_and_adds_to_the_sums(out_dtype, summed_in):
    """One row of four tiles, with three panels each. So A is loaded once, and the sums are stored thrice."""
    gemm = l2sim.Gemm(m=32, n=256, k=96, out_dtype=out_dtype)
    found = l2sim.simulate(gemm, l2sim.load_soc(cores=1), "single-core-split-k", kernel=SMALL).operands
    assert (found["A"].read_bytes, found["B"].read_bytes) == (32 * 96 * 2, 256 * 96 * 2)
    assert found[summed_in].written_bytes == 3 * 32 * 256 * 4
    assert found[summed_in].read_bytes == (32 * 256 * 4 if summed_in == "workspace" else 0)


@pytest.mark.parametrize(("schedule", "most_error"), [("stream-k", 0.05), ("single-core-split-k", 0.15)])
@pytest.mark.parametrize("gemm", [FEW_WAVES, UNALIGNED, l2sim.Gemm(m=256, n=512, k=16384)])
def test_the_analytic_engine_comes_close(gemm, schedule, most_error):
    event, analytic = (
        l2sim.simulate(gemm, schedule=schedule, kernel="catlass", engine=engine)
        for engine in ("event", "analytic")
    )
    assert analytic.time_us == pytest.approx(event.time_us, rel=most_error)


def test_four_l0_stages_free_l1_sooner():
    """With one L1 buffer, the second panel's load waits for MTE1. Four stages let that end sooner."""
    soc = ROUND_CHIP.replace(l0a_bytes_per_cycle=4096, l0b_bytes_per_cycle=4096)
    gemm, step_cycles = l2sim.Gemm(m=64, n=128, k=512), 64 * 128 * 64 // 4096
    kernel = l2sim.load_kernel("ascendc", tile="64x128x256", l0_depth=64, buffers=1, sync_cycles=0)
    two, four = (
        l2sim.simulate(gemm, soc, kernel=kernel.replace(l0a_buffers=count, l0b_buffers=count), start="warm")
        for count in (2, 4)
    )
    # A step is staged in 6 cycles. With four stages, the last does not wait for the cube at all.
    assert two.cycles - four.cycles == (6 + 2 * step_cycles + 6) - 4 * 6


def test_each_input_counts_against_l1_with_its_own_stages():
    gemm = l2sim.Gemm(m=256, n=512, k=1024)
    assert l2sim.simulate(gemm, kernel=l2sim.load_kernel("ascendc", tile="128x256x256", a_buffers=4)).time_us
    with pytest.raises(l2sim.InputError, match=r"640 KiB of L1 .*2 buffers for A and 4 for B"):
        l2sim.simulate(gemm, kernel=l2sim.load_kernel("ascendc", tile="128x256x256", b_buffers=4))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("work", "changes", "message"),
    [
        (l2sim.Gemm(m=64, n=64, k=512, batch=2), {}, "without batches or groups"),
        (l2sim.Gemm(m=64, n=64, k=512, weights=2), {}, "fused weights"),
        (l2sim.Gemm(m=64, n=64, k=512), {"split_k": 2}, "split_k must be 1"),
        (l2sim.Gemm(m=64, n=64, k=512), {"resident": "a"}, "kernel.resident"),
        (l2sim.Gemm(m=64, n=64, k=512), {"epilogue_passes": 2}, "epilogue_passes"),
        (l2sim.Attention(heads=2, length=256, head_dim=64), None, "cannot order attention"),
    ],
)
def test_what_cannot_be_cut_is_refused(family, work, changes, message):
    options = {} if changes is None else {"kernel": SMALL.replace(**changes)}
    with pytest.raises(l2sim.InputError, match=f"schedule {family} .*{message}"):
        l2sim.simulate(work, schedule=family, **options)


def test_attention_is_not_searched_with_them():
    with pytest.raises(l2sim.InputError, match="cannot order attention"):
        l2sim.tune(l2sim.Attention(heads=2, length=256, head_dim=64), schedules="stream-k")


def test_a_candidate_keeps_its_own_kernel_through_a_file(cli, tmp_path):
    path, schedule = tmp_path / "runs.csv", "single-core-split-k"
    cli.text(
        f"confirm -m 1280 -n 1280 -k 8192 --kernel catlass --schedule {schedule} --write-candidates", path
    )
    row = read_measurements(path)[0]
    read_back = l2sim.simulate(row.gemm, row.soc, row.schedule, kernel=row.kernel)
    assert read_back.time_us == l2sim.simulate(FEW_WAVES, schedule=schedule, kernel="catlass").time_us


def test_a_table_for_a_range_of_m_is_refused(cli):
    assert "cannot use stream-k" in cli.error("tune -m 1:512 -n 512 -k 4096 --schedule stream-k")


@pytest.mark.parametrize(
    ("soc", "schedule", "changes", "example", "line"),
    [
        ("910B2", "stream-k", {}, "37_streamk_matmul", "MmadAtlasA2Streamk<true, true>"),
        ("910B2", "single-core-split-k", {}, "34_single_core", "MmadAtlasA2SingleCoreSplitk<1, 2, 2, false>"),
        ("910B2", None, {"b_buffers": 3}, "13_basic_matmul_tla", "false, 1, false, 2, 3, 2, 2>"),
        ("950PR_9599", "stream-k", {}, "66_ascend950_streamk", "StreamkMatmulTla<"),
        ("950PR_9599", None, {"l0_buffers": 4}, "43_ascend950_basic", "false, 1, false, 2, 2, 4, 4>"),
    ],
)
def test_catlass_has_an_example_for_each(soc, schedule, changes, example, line):
    case = GemmCase.of(FEW_WAVES, l2sim.load_soc(soc), schedule, l2sim.load_kernel("catlass", **changes))
    assert example in case.origin
    assert line in "".join(case.code().lines)
    assert not case.build_faults()
    assert not broken_rules("catlass", Problem(1280, 1280, 8192, is_950="950" in soc), case.code().lines)


@pytest.mark.parametrize(
    ("soc", "schedule", "kernel", "fault"),
    [
        ("910B2", "stream-k", l2sim.load_kernel("pto"), "schedule"),
        ("910B2", "stream-k", l2sim.load_kernel("catlass", a_buffers=3), "a_buffers"),
        ("910B2", "single-core-split-k", l2sim.load_kernel("catlass", unit_flag=True), "unit_flag"),
        ("950PR_9599", "single-core-split-k", l2sim.load_kernel("catlass"), "schedule"),
        ("950PR_9599", None, l2sim.load_kernel("catlass", tile_k=64, a_buffers=5, b_buffers=4), "stages"),
        ("910B2", None, l2sim.load_kernel("triton", l0_buffers=4), "l0_buffers"),
    ],
)
def test_what_would_not_build(soc, schedule, kernel, fault):
    assert set(GemmCase.of(FEW_WAVES, l2sim.load_soc(soc), schedule, kernel).build_faults()) == {fault}


@pytest.mark.parametrize(
    ("gemm", "algorithm", "example"),
    [
        (FEW_WAVES, "stream-K", "37_streamk_matmul"),
        (UNALIGNED, "split-K on one core", "34_single_core_splitk_matmul"),
        (l2sim.Gemm(m=1280, n=1280, k=512), "whole tiles", "00_basic_matmul"),
    ],
)
def test_the_search_ranks_the_algorithms_and_its_flags_give_the_answer(gemm, algorithm, example, cli):
    sizes = f"-m {gemm.m} -n {gemm.n} -k {gemm.k} --kernel catlass"
    found = cli.json(f"tune --tiles {sizes} --vary tile_m=128,256 --vary tile_n=128,256")
    best = found["recommended"]
    assert (best["algorithm"], best["example"], best["buildable"]) == (algorithm, example, True)
    assert min(found["board_gains"]) >= 0
    assert len(found["board_gains"]) > 1
    times_us = [row["time_us"] for row in found["algorithms"]]
    assert times_us == sorted(times_us)
    assert {row["algorithm"] for row in found["algorithms"]} == {
        *("whole tiles", "stream-K", "split-K on one core", "unequal L1 stages", "four L0 stages")
    }
    assert cli.json(f"simulate {sizes} {best['flags']}")["time_us"] == best["time_us"]


def test_the_screen_names_the_example_within_25_lines(cli):
    screen = cli.text("tune --tiles -m 1280 -n 1280 -k 8192 --kernel catlass --vary tile_m=128")
    assert "start from CATLASS's example 37_streamk_matmul" in screen
    assert len(screen.splitlines()) <= 25


def test_a_framework_that_lacks_them_gets_only_those_asked_for():
    vary = {"tile_m": [128], "tile_n": [256]}
    for schedules, wanted in ((None, {"whole tiles"}), ("stream-k", {"whole tiles", "stream-K"})):
        ranking = l2sim.tune_tiles(FEW_WAVES, schedules=schedules, kernel="pto", vary=vary)
        assert {candidate.algorithm for candidate in ranking.algorithms} == wanted


def test_a_kernel_that_should_not_cut_k_is_told_so(cli):
    sizes = "-m 1280 -n 1280 -k 512 --kernel catlass --schedule stream-k"
    found = cli.json(f"tune --tiles {sizes} --vary tile_m=128 --vary tile_n=256")
    best = found["recommended"]
    assert (found["baseline"]["algorithm"], best["algorithm"], best["buildable"]) == (
        "stream-K",
        "whole tiles",
        True,
    )
    assert cli.json(f"simulate {sizes} {best['flags']}")["time_us"] == best["time_us"]
