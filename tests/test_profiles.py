"""Profiler files: what is read from them, and what is said of it."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from internals import ProfiledKernel, StoredTensor, infer_gemm, is_profile, miss_verdict, read_profile
from support import ROUND_CHIP, SAMPLES

import l2sim
from l2sim import Gemm, InputError

MSPROF = SAMPLES / "msprof"
needs_samples = pytest.mark.skipif(not MSPROF.is_dir(), reason="no real profiles here")


def launch(inputs="512,256;768,256", output="512,768", operator="MatMulV3", **cells):
    return {
        "Op Name": f"aclnnMatmul_Common_{operator}",
        "OP Type": operator,
        "Task Type": "AI_CORE",
        "Task Start Time(us)": "1700000000000000.125\t",
        "Task Duration(us)": 20,
        "Block Dim": 24,
        "Input Shapes": f'"{inputs}"' if inputs else "N/A",
        "Input Data Types": "FLOAT16;FLOAT16;FLOAT",
        "Input Formats": "ND;ND;ND",
        "Output Shapes": f'"{output}"' if inputs else "N/A",
        "Output Data Types": "FLOAT16",
        "Output Formats": "ND",
        "aicore_time(us)": 10,
        "aic_total_cycles": 10 * 1800 * 24,
        "aic_mac_ratio": 0.4,
        "aic_mte2_ratio": 0.9,
    } | {key.replace("__", " "): value for key, value in cells.items()}


def own_launch(name="my_kernel", **cells):
    return launch(None, operator=name, Op__Name=name, **cells)


def summary(folder, *rows, name="op_summary_1.csv"):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), restval="N/A")
        writer.writeheader()
        writer.writerows(rows)
    return folder / name


def op_folder(folder, suffix="", cube_us=20):
    files = {
        "OpBasicInfo": "Op Name,Op Type,Task Duration(us),Block Dim,Current Freq,\nmine,mix,100.0,2,1800,\n",
        "PipeUtilization": "block_id,sub_block_id,aic_time(us),aic_cube_time(us),aic_cube_ratio,"
        "aic_mte2_time(us),\n"
        f"0,cube0,90,{cube_us},0.2,80,\n0,vector0,NA,NA,NA,NA,\n1,cube0,70,{cube_us},0.2,40,\n",
        "L2Cache": "block_id,sub_block_id,aic_write_cache_miss_allocate,aic_r0_read_cache_hit,"
        "aic_r0_read_cache_miss_allocate,aic_r1_read_cache_hit,aic_r1_read_cache_miss_allocate,\n"
        "0,cube0,999,400,50,400,50,\n0,vector0,NA,NA,NA,NA,NA,\n1,cube0,999,0,50,0,50,\n",
    }
    folder.mkdir(parents=True, exist_ok=True)
    for group, text in files.items():
        (folder / f"{group}{suffix}.csv").write_text(text)
    return folder


_INT8 = {"Input__Data__Types": "INT8;INT8;UINT64", "Output__Data__Types": "DT_BF16"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (launch("64,32;32,48", "64,48"), Gemm(m=64, n=48, k=32, b_layout="kn")),
        (launch("64,32;48,32", "64,48"), Gemm(m=64, n=48, k=32)),
        (launch("32,64;32,48", "64,48"), Gemm(m=64, n=48, k=32, a_layout="km", b_layout="kn")),
        (launch("64,32;48,32;48", "64,48"), Gemm(m=64, n=48, k=32, bias=True)),
        (launch("3,64,32;3,48,32", "3,64,48", "BatchMatMulV2"), Gemm(m=64, n=48, k=32, batch=3)),
        (launch("3,64,32;48,32", "3,64,48", "BatchMatMul"), Gemm(m=192, n=48, k=32)),
        (launch("64,3,32;3,48,32", "64,3,48", "TransposeBatchMatMul"), Gemm(m=64, n=48, k=32, batch=3)),
        (
            launch("2048,1150;72,80,16,16", "2048,1275", Input__Formats="ND;FRACTAL_NZ"),
            Gemm(m=2048, n=1275, k=1150, b_layout="nz"),
        ),
        (
            launch(
                "64,96;2,6,16,32;48", "64,48", "QuantBatchMatmulV3", Input__Formats="ND;FRACTAL_NZ", **_INT8
            ),
            Gemm(m=64, n=48, k=96, b_layout="nz", dtype="int8", out_dtype="bf16"),
        ),
        (
            launch("10,32;4,32,48;;;4", "10,48", "GroupedMatmul"),
            Gemm(group_rows=(3, 3, 2, 2), alignment=1, n=48, k=32, b_layout="kn"),
        ),
        (
            launch("10,32;10,48", "2,32,48", "GroupedMatmul"),
            Gemm(m=32, n=48, group_depths=(5, 5), alignment=1, a_layout="km", b_layout="kn"),
        ),
        (
            launch(Input__Data__Types="FLOAT;FLOAT", Output__Data__Types="FLOAT", HF32__Eligible="YES"),
            Gemm(m=512, n=768, k=256, dtype="hf32"),
        ),
    ],
)
def test_shapes_and_transposes_are_recovered(tmp_path, row, expected):
    (kernel,) = read_profile(summary(tmp_path, row)).launches
    assert (kernel.gemm, kernel.vendor, kernel.notes if expected.is_plain else ()) == (expected, True, ())


@given(*[st.integers(1, 4)] * 3, st.booleans(), st.booleans())
def test_a_guessed_orientation_is_always_admitted(m, n, k, a_turned, b_turned):
    shapes = ((k, m) if a_turned else (m, k), (n, k) if b_turned else (k, n), (m, n))
    gemm, notes = infer_gemm(*(StoredTensor(shape, "FLOAT16") for shape in shapes))
    assert (gemm.m, gemm.n, gemm.k) == (m, n, k)
    assert bool(notes) == (k in (m, n))
    assert notes or (gemm.a_layout == "km", gemm.b_layout == "nk") == (a_turned, b_turned)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (launch(**{"aicore_time(us)": 7000}), "counters are corrupt"),
        (launch(aic_mac_ratio=294), "aic_mac_ratio is '294'"),
        (launch(**{"Task Duration(us)": "N/A"}), "the duration is 'N/A'"),
        (launch("64,32;48,33", "64,48"), "do not agree on M, N and K"),
        (launch("2,64,32;3,48,32", "3,64,48"), "do not agree on the batch"),
        (launch(Input__Data__Types="FLOAT16;INT8"), "mixed input types"),
        (launch(operator="MatmulAllReduce"), "fuses a matmul"),
        (own_launch("matmul_kernel", aic_total_cycles=0, aiv_total_cycles=5), "vector cores alone"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_are_kept(tmp_path, bad, cause):
    profile = read_profile(summary(tmp_path, launch(), bad, bad, launch()))
    (skipped,) = profile.skipped
    assert (len(profile.launches), skipped.name) == (2, bad["Op Name"])
    assert all(part in skipped.reason for part in ("op_summary_1.csv, line 3", cause, "1 more"))


def test_a_matmul_is_known_by_its_operator_and_not_by_its_name(tmp_path):
    names = [
        "aclnnMm_MatMulCommon_MemSet",
        "aclnnMatmul_MulAiCore_Mul",
        "aclnnMm_Common_MatMulV2",
        "MatMul91",
    ]
    path = summary(tmp_path, *({"Name": name, "Type": "N/A", "Duration(us)": 5} for name in names))
    profile = read_profile(path)
    assert [(kernel.name, kernel.vendor) for kernel in profile.launches] == [
        (name, True) for name in names[2:]
    ]
    assert profile.other_kernels == 2


def test_msprof_op_sums_over_the_cube_cores_in_the_counters_units(tmp_path):
    (kernel,) = read_profile(op_folder(tmp_path)).launches
    assert (kernel.time_us, kernel.block_dim, kernel.clock_hz, kernel.cold) == (100, 2, 1.8e9, True)
    assert (kernel.l2_read_hit_rate, kernel.memory_read_bytes) == (800 / 1000, 200 * 128)
    assert kernel.pipe_ratios == {"cube": 40 / 160, "mte2": 120 / 160}
    assert read_profile(tmp_path / "L2Cache.csv").launches == (kernel,)


def test_a_950_counts_victims_as_misses(tmp_path):
    counters = {"aic_read_local_l2_hit": 6, "aic_read_local_l2_miss": 1, "aic_read_local_l2_victim": 3}
    (kernel,) = read_profile(summary(tmp_path, launch(**counters))).launches
    assert (kernel.l2_read_hit_rate, kernel.memory_read_bytes) == (0.6, None)


def test_folders_are_searched_and_no_launch_counts_twice(tmp_path):
    for index in range(2):
        op_folder(tmp_path / "op" / "mine" / str(index), suffix=f"_2026{index}")
        summary(tmp_path / "run" / "PROF_1", launch(), name=f"op_summary_slice_{index}_2026.csv")
    assert [len(read_profile(tmp_path / name).launches) for name in ("op", "run")] == [2, 2]
    summary(tmp_path / "run" / "ASCEND_PROFILER_OUTPUT", launch(), launch(), name="kernel_details.csv")
    assert len(read_profile(tmp_path / "run").launches) == 2


def test_refusals(cli, tmp_path):
    assert "holds no op_summary" in cli.error("profile", tmp_path)
    assert not is_profile(tmp_path)
    assert "cannot read" in cli.error("profile", tmp_path / "absent.csv")
    assert "vector cores alone" in cli.error("profile", op_folder(tmp_path / "gemv", cube_us=0))
    assert "no matmul among its 1" in cli.error("profile", summary(tmp_path, launch(operator="Conv2D")))
    assert "no kernel with 'x'" in cli.error("profile --name x", summary(tmp_path, launch()))


def test_the_users_kernel_takes_its_shape_and_schedule_from_flags(cli, tmp_path):
    times = ({"Task Duration(us)": time} for time in (30, 31, 90))
    path = summary(tmp_path, launch(), *(own_launch(Block__Dim=4, **time) for time in times))
    flags = "-m 1024 -n 1024 -k 512 --schedule m-group:width=2"
    users, vendor = cli.json(f"profile {flags}", path)["rows"]
    expected = cli.json(f"simulate {flags} --set kernel.block_dim=4")
    assert (users["launches"], users["measured_us"], users["approximate"]) == (3, 31, False)
    assert (users["predicted_us"], users["error"]) == (expected["time_us"], expected["time_us"] / 31 - 1)
    assert users["predicted"]["pipe_ratios"] == expected["pipe_ratios"]
    assert (vendor["m"], vendor["approximate"]) == (512, True)
    assert vendor["predicted"]["schedule"].startswith("matmulv3")

    shapeless = cli.json("profile", path)["rows"][-1]
    assert (shapeless["predicted_us"], "-m, -n and -k" in shapeless["reason"]) == (None, True)
    assert all(part in cli.text("profile -v", path) for part in ("approx.", "not recorded", "several shapes"))
    assert len(l2sim.compare_profile(path).to_frame()) == 2


def test_the_wrong_chip_is_pointed_out(tmp_path):
    path = summary(tmp_path, launch())
    assert not any("The profile shows" in note for note in l2sim.compare_profile(path, "910B2").notes)
    assert "Ascend910B2" in l2sim.compare_profile(path, "910B4").notes[0]


@pytest.mark.parametrize(
    ("blocks", "clock_mhz", "chip"),
    [
        (24, 1800, "Ascend910B2"),
        (24, 1850, "Ascend910B1"),
        (20, 1650, "Ascend910B4-1"),
        (4, 1650, "Ascend910B4-1"),
        (20, 0, "Ascend910B2"),  # Without a clock, idle cores explain these blocks as well.
    ],
)
def test_the_chip_is_inferred_and_named(cli, tmp_path, blocks, clock_mhz, chip):
    path = summary(tmp_path, launch(Block__Dim=blocks, aic_total_cycles=10 * clock_mhz * blocks))
    assert f"{chip} is assumed" in " ".join(cli.text("profile", path).split())
    named = cli.json(f"profile --soc {chip}", path)
    assert (cli.json("profile", path)["rows"], named["chip_note"]) == (named["rows"], None)
    assert l2sim.validate(path).rows[0].soc == chip
    assert l2sim.calibrate(path).soc.name == chip  # One row of CANN's gives no trusted fit.


def test_settings_change_the_inferred_chip_and_canns_matmuls(cli, tmp_path):
    path = summary(tmp_path, launch(Block__Dim=20, aic_total_cycles=10 * 1650 * 20))
    flags = f"--set launch_us={l2sim.load_soc('910B4-1').launch_us + 5} --set kernel.setup_us=2"
    for command in ("profile", "validate"):
        (usual,), (changed,) = (cli.json(f"{command} {more}", path)["rows"] for more in ("", flags))
        assert changed["predicted_us"] == pytest.approx(usual["predicted_us"] + 7)


def test_matmuls_are_ranked_by_what_they_could_save_in_a_step(tmp_path):
    """Each reads 64 MiB of weights. The first has the most time, but the second wastes more of its own."""
    soc = l2sim.load_soc()
    ideal_us = 2**26 / soc.memory_bandwidth_bytes_per_s * 1e6 + soc.launch_cost_us(24)

    def timed(n, step, excess_us):
        cells = {"Step Id": step, "Task Duration(us)": ideal_us + excess_us}
        return launch(f"16,{2**25 // n};{n},{2**25 // n}", f"16,{n}", **cells)

    launches = [timed(*row) for step in (1, 2) for row in [(4096, step, 2)] * 3 + [(8192, step, 10)]]
    found = l2sim.compare_profile(summary(tmp_path, *launches, own_launch()))
    assert (found.steps, [row.gemm and row.gemm.n for row in found.rows]) == (2, [8192, 4096, None])
    assert [row.saving_us for row in found.rows] == [pytest.approx(10), pytest.approx(6), None]


@pytest.mark.parametrize(("factor", "bound"), [(1.1, True), (2.5, None), (0.6, None)])
@pytest.mark.parametrize("counters", [{}, {"aic_read_local_l2_hit": 1, "aic_read_local_l2_miss": 9}])
def test_a_prediction_that_is_far_off_gives_no_verdict(tmp_path, factor, bound, counters):
    time_us = l2sim.simulate(Gemm(m=16, n=8192, k=4096), kernel="cann", start="cold-weights").time_us
    timed = launch("16,4096;8192,4096", "16,8192", **{"Task Duration(us)": factor * time_us}, **counters)
    (row,) = l2sim.compare_profile(summary(tmp_path, timed)).rows
    assert (row.miss_bound, "too far" in row.evidence) == (bound, bound is None)


def test_a_profile_gives_measurements(tmp_path):
    gemm = Gemm(m=256, n=256, k=256)
    (kernel,) = l2sim.validate(op_folder(tmp_path), gemm=gemm, schedule="spmd", start="warm").rows
    assert (kernel.gemm, kernel.schedule, kernel.start, kernel.time_us, kernel.l2_read_hit_rate) == (
        gemm,
        "spmd:rounds=1",
        "warm",  # under --replay-mode=application, msprof op leaves L2 as it is
        100,
        0.8,
    )
    assert l2sim.validate(tmp_path, gemm=gemm).rows[0].start == "cold"
    with pytest.raises(InputError, match="records no shape"):
        l2sim.validate(tmp_path)


@pytest.mark.parametrize(
    ("fetched_bytes", "ratios", "bound"),
    [
        (400e3, {"cube": 0.4, "mte2": 0.95}, True),
        (40e3, {"cube": 0.4, "mte2": 0.95}, False),
        (400e3, {"cube": 0.9, "mte2": 0.95}, False),
        (None, {"cube": 0.4, "mte2": 0.95}, None),
    ],
)
def test_counters_decide_where_they_can(fetched_bytes, ratios, bound):
    # In the microsecond, this chip's memory could deliver 512,000 bytes.
    measured = ProfiledKernel(name="mine", time_us=1, memory_read_bytes=fetched_bytes, pipe_ratios=ratios)
    assert miss_verdict(measured, ROUND_CHIP, None, None)[0] is bound


@pytest.mark.parametrize(("l2_size", "bound"), [("1MiB", True), ("64MiB", False)])
def test_without_counters_the_simulation_decides(tmp_path, l2_size, bound):
    gemm, soc = (
        Gemm(m=4096, n=4096, k=1024),
        ROUND_CHIP.replace(cores=4, l2_size=l2_size, memory_bandwidth="64GB/s"),
    )
    time_us = l2sim.simulate(gemm, soc, "row-major").time_us
    path = summary(tmp_path, own_launch(**{"Task Duration(us)": time_us}))
    (row,) = l2sim.compare_profile(path, soc, "row-major", gemm=gemm).rows
    assert (row.miss_bound, "l2sim tune" in row.evidence) == (bound, bound)


@needs_samples
@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("01_graph_2023", 13),
        ("02_torch_level1_2025", 9),
        ("02_torch_level1_2025/l2_cache.csv", "has no times or shapes"),
        ("03_torch_level0_2025", 9),
        ("04_torch_cann83", 110),
        ("05_no_shapes_cann90/op_summary_torch.csv", 30),
        ("05_no_shapes_cann90/op_summary_custom.csv", "vector cores alone"),
        ("06_vllm_moe_2026", 4),
        ("07_torch_level0_nz_2026", 4),
        ("08_msprof_op_cann852", 1),
        ("08_msprof_op_cann852/op_summary_001.csv", 1),
        ("09_msprof_op_gemv_2025", "vector cores alone"),
    ],
)
def test_real_profiles_are_read_or_refused_with_the_cause(cli, sample, expected):
    if isinstance(expected, str):
        assert expected in cli.error("profile", MSPROF / sample)
        return
    rows = cli.json("profile --engine analytic -m 256 -n 256 -k 256", MSPROF / sample)["rows"]
    assert sum(row["launches"] for row in rows if row["predicted_us"]) == expected


@needs_samples
def test_a_real_hit_rate():
    (kernel,) = read_profile(MSPROF / "08_msprof_op_cann852").launches
    assert kernel.l2_read_hit_rate == pytest.approx(0.9272, abs=5e-5)
