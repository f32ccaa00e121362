"""`validate`: reading rows, predicting each from its own words, and summing up."""

import csv
from importlib.resources import files

import pytest
from internals import Measurement, Prediction, judge_pair, read_measurements, score, write_measurements

import l2sim
from l2sim import Attention, Gemm

PUBLISHED = files("l2sim_validation") / "published"


def published_row(source, line, tmp_path, **changes):
    with (PUBLISHED / f"{source}.csv").open() as file:
        row = list(csv.DictReader(file))[line - 2] | changes
    with (path := tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    return path


def written(tmp_path, text):
    (path := tmp_path / "times.csv").write_text(text)
    return path


def test_a_published_row_is_simulated_on_its_sources_board(tmp_path):
    (row,) = l2sim.validate(published_row("ptodsl_guide", 9, tmp_path)).rows
    gemm, how = Gemm(m=1152, n=8192, k=8192), {"kernel": "huawei-csl-auto", "start": "rotating"}
    on_board = l2sim.simulate(gemm, "boards/ptodsl_guide-Ascend910B2", "n-group:width=5", **how)
    assert row.predicted_us == on_board.time_us
    for path, options in (
        (published_row("ptodsl_guide", 9, tmp_path), {"calibrated": False}),
        (published_row("ptodsl_guide", 9, tmp_path), {"soc": "910B2"}),
    ):
        (row,) = l2sim.validate(path, **options).rows
        assert row.predicted_us == l2sim.simulate(gemm, "910B2", "n-group:width=5", **how).time_us


def test_the_prediction_does_not_depend_on_what_was_measured(tmp_path):
    (row,) = l2sim.validate(published_row("ptoisa_static_a3", 2, tmp_path)).rows
    blank = dict.fromkeys(["tflops", "note", "cube_ratio", "mte2_ratio", "read_from"], "")
    for time_us in ("1", ""):
        (other,) = l2sim.validate(
            published_row("ptoisa_static_a3", 2, tmp_path, **blank, time_us=time_us)
        ).rows
        assert other.predicted_us == row.predicted_us


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"schedule": "spiral"}, "schedule is 'spiral'"),
        ({"schedule_params": "cuont=5"}, "did you mean count"),
        ({"schedule_params": "k_l1_a=300"}, "multiple of tile_k_l1"),
        ({"soc": "Z80"}, "unknown soc"),
        ({"tile_m": ""}, "tile is not stated"),
        ({"tile_m": "512"}, "L0C"),
        ({"cores": "99"}, "block_dim is 99"),
        ({"m": "-4"}, "m is '-4'"),
        ({"m": ""}, "M is not stated"),
    ],
)
def test_a_row_that_cannot_be_modelled_gets_a_reason(changes, reason, tmp_path, cli):
    (row,) = cli.json("validate", published_row("ptoisa_presets", 2, tmp_path, **changes))["rows"]
    assert row["predicted_us"] is None
    assert reason in row["reason"]


def test_plain_rows_keep_their_order_and_a_bad_one_loses_nothing(tmp_path, cli):
    path = written(
        tmp_path,
        "M,N,K,swizzleCountN,time_ms,soc,remark\n256,512,512,2,0.02,910B4,a\n0,1,1,1,1,,b\n128,256,256,,,,c\n",
    )
    first, bad, untimed = cli.json("validate", path)["rows"]
    assert (
        first["predicted_us"] == l2sim.simulate(Gemm(m=256, n=512, k=512), "910B4", "n-group:width=2").time_us
    )
    assert first["error"] == pytest.approx(first["predicted_us"] / 20 - 1)
    assert "line 3: m is '0'" in bad["reason"]
    assert (untimed["soc"], untimed["error"]) == ("Ascend910B2", None)
    assert "Ascend910B2 is assumed" in cli.text("validate", path)


def test_flags_serve_where_the_file_is_silent(tmp_path, cli):
    path = written(tmp_path, "m,n,k,time_us\n512,512,512,10\n")
    flags = "--schedule row-major --start warm --tile 64x64x64 --set cores=3"
    (row,) = cli.json(f"validate {flags}", path)["rows"]
    assert row["predicted_us"] == cli.json(f"simulate -m 512 -n 512 -k 512 {flags}")["time_us"]


def predicted_us(cli, flags, path):
    return [row["predicted_us"] for row in cli.json(f"validate {flags}", path)["rows"]]


def test_settings_change_each_rows_own_chip(tmp_path, cli):
    path = written(tmp_path, "soc,m,n,k,time_us\n910B4,512,512,512,20\n950PR_9589,512,512,512,10\n")
    expected = [
        l2sim.simulate(Gemm(m=512, n=512, k=512), l2sim.load_soc(chip, launch_us=5)).time_us
        for chip in ("910B4", "950PR_9589")
    ]
    assert predicted_us(cli, "--set launch_us=5", path) == expected
    assert predicted_us(cli, "--set launch_us=5 --soc 910B4", path) == [expected[0]] * 2
    assert "did you mean launch_us" in cli.error("validate --set lanch_us=5", path)


def test_settings_change_a_published_rows_board_and_kernel(tmp_path):
    path = published_row("ptodsl_guide", 9, tmp_path)
    launch_us = l2sim.load_soc("boards/ptodsl_guide-Ascend910B2").launch_us
    (usual,) = l2sim.validate(path).rows
    settings = {"launch_us": launch_us + 5, "kernel.setup_us": usual.kernel.setup_us + 2}
    (changed,) = l2sim.validate(path, settings=settings).rows
    assert changed.predicted_us == pytest.approx(usual.predicted_us + 7)


def test_settings_change_the_kernel_that_a_row_names_but_not_what_it_states(tmp_path, cli):
    rows = "".join(f"512,512,512,10,{cells}\n" for cells in ("catlass,", "catlass,32x64x64", "cann,"))
    path = written(tmp_path, f"m,n,k,time_us,kernel,tile\n{rows}")
    kernels = [
        l2sim.load_kernel("catlass", setup_us=3, tile="64x64x64"),
        l2sim.load_kernel("catlass", setup_us=3, tile="32x64x64"),
        l2sim.load_kernel("cann", setup_us=3),
    ]
    # A row with a tile is a full record, so its B is not in CATLASS's layout unless it says so.
    gemms = [Gemm(m=512, n=512, k=512, b_layout=layout) for layout in ("kn", "nk", "nk")]
    expected = [
        l2sim.simulate(gemm, kernel=kernel).time_us for gemm, kernel in zip(gemms, kernels, strict=True)
    ]
    assert predicted_us(cli, "--set kernel.setup_us=3 --tile 64x64x64", path) == expected
    notes = " ".join(cli.json("validate --tile 64x64x64", path)["notes"])
    assert "state their own tile" in notes
    assert "CANN chooses tile" in notes
    assert "unknown kernel setting" in cli.error("validate --set kernel.colour=red", path)


@pytest.mark.parametrize(
    ("in_file", "flags"),
    [
        ("cann", "--set kernel.setup_us=0"),
        ("pto", "--set kernel.setup_us=0 --set launch_us=5"),
        ("pto", "--tile 64x256"),
        ("", "--kernel tilelang"),
    ],
)
def test_flags_reach_a_file_of_attention(in_file, flags, tmp_path, cli):
    path = written(tmp_path, f"soc,kernel,q_heads,s_q,time_us\n910B4,{in_file},2,512,50\n")
    kernel = f"--kernel {in_file}" if in_file else ""
    expected = cli.json(f"simulate --attention heads=2,length=512 --cache block --soc 910B4 {kernel} {flags}")
    assert predicted_us(cli, flags, path) == [expected["time_us"]] != predicted_us(cli, "", path)


_TIMED = {
    "gemm": ("m,n,k", {f"16,{n},2048": Gemm(m=16, n=n, k=2048) for n in (4096, 8192)}),
    "attention": (
        "batch,q_heads,s_q,s_kv",
        {f"4,8,1,{size}": Attention(batch=4, heads=8, length=1, kv_length=size) for size in (2048, 4096)},
    ),
}


@pytest.mark.parametrize("kind", _TIMED)
@pytest.mark.parametrize("start", ["cold", "warm"])
def test_gemms_and_attention_follow_one_rule_for_the_start(kind, start, tmp_path):
    header, works = _TIMED[kind]
    rows = [f"{cells},{1.04 * l2sim.simulate(work, start=start).time_us}" for cells, work in works.items()]

    def starts(text, **options):
        return [row.start for row in l2sim.validate(written(tmp_path, text), **options).rows]

    silent = f"{header},time_us\n{rows[0]}\n{rows[1]}\n"
    assert starts(silent) == [start] * 2
    assert starts(silent, start="rotating") == ["rotating"] * 2
    # One time is no evidence, and a row's own cell comes before everything else.
    assert starts(f"{header},time_us\n{rows[0]}\n") == ["cold"]
    stated = f"{header},time_us,start\n{rows[0]},rotating\n{rows[1]},\n"
    assert starts(stated, start="warm") == ["rotating", "warm"]


@pytest.mark.usefixtures("released_files")
@pytest.mark.parametrize("name", ["times.csv", "run.csv", "candidates.csv"])
def test_the_measurements_of_the_first_release_are_still_cold(name):
    assert {row.start for row in l2sim.validate(name, "910B4").rows} == {"cold"}


def test_a_schedule_in_a_file_is_never_run(tmp_path):
    (tmp_path / "order.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    path = written(tmp_path, f"m,n,k,schedule,time_us\n128,256,256,{tmp_path / 'order.py'}:f,10\n")
    assert "unknown schedule" in l2sim.validate(path).rows[0].reason
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k,shedule,time_us\n1,1,1,row-major,1\n", "did you mean schedule"),
        ("m,n,k\n1,1,1\n", "time_us or time_ms"),
        ("m,n,k,time_us\n", "no rows"),
        ("m,n,k,time_us\n1,1,1,nan\n", "line 2: time_us is 'nan'"),
        ("format,m,n,k,time_us\n2,1,1,1,1\n", "formats up to 1"),
        ("m,n,k,schedule,width,time_us\n1,1,1,n-group:width=2,3,1\n", "must agree"),
    ],
)
def test_a_useless_file_is_refused(text, message, tmp_path, cli):
    assert message in cli.error("validate", written(tmp_path, text))


def test_measurements_come_back_as_they_were_written(tmp_path):
    measurements = [
        Measurement(
            work=Gemm(group_rows=[3, 0, 5], n=4, k=8, bias=True),
            kernel=l2sim.load_kernel("catlass", tile="16x16x16", bypass="a,b", unit_flag=False),
            schedule="mine",
            labels={"device": "=1+1"},
        ),
        Measurement(
            work=Gemm(m=1, n=4, k=8),
            kernel=l2sim.load_kernel(separate="bias,quantisation", row_copies="a,b", offsets=(32, 0, 2)),
        ),
        Measurement(
            work=Gemm(m=1, n=4, k=8, dtype="int8"),
            kernel=l2sim.Kernel(tile_m=1, tile_n=2, tile_k=3),
            schedule="n-group:width=3,zigzag=false",
            soc="910B2",
            start="warm",
            time_us=3.125,
            l2_read_hit_rate=0.0,
            memory_read_bytes=12_345_678_901,
            pipe_ratios={"cube": 0.5},
        ),
    ]
    write_measurements(tmp_path / "saved.csv", measurements)
    assert read_measurements(tmp_path / "saved.csv") == measurements


def test_scores_by_hand():
    def row(setup, measured_us, predicted_us, **rest):
        return Prediction(
            work=Gemm(m=1, n=1, k=1), schedule=setup, time_us=measured_us, predicted_us=predicted_us, **rest
        )

    found = score(
        [
            row("a", 100, 110, roofline_us=50, l2_read_hit_rate=0.5, predicted_hit_rate=0.47),
            row("b", 108, 108, pipe_ratios={"cube": 0.9}, predicted_ratios={"cube": 0.8, "mte1": 0.1}),
            row("c", 200, 160),
            row("d", 400, 400, run="another"),
            row("e", 1, 900, left_out="doubtful"),
        ]
    )
    assert (found.rows, found.pairs, found.pairs_right, found.speed_ups) == (4, 3, 2, 2)
    assert (found.mean_error, found.worst_error) == pytest.approx((0.075, 0.2))
    assert found.speed_up_mean_error == pytest.approx(((1 - 160 / 110 / 2) + 0.2) / 2)
    assert (found.roofline_mean_error, found.hit_rate_worst_error) == pytest.approx((0.5, 0.03))
    assert found.pipe_ratio_mean_error == pytest.approx(0.1)


def test_pairs_of_orders_are_counted_apart():
    usual, narrow = l2sim.load_kernel(), l2sim.load_kernel(tile="64x64x64")
    runs = [(usual, "a", 100, 100), (usual, "b", 140, 120), (usual, "b", 160, 120), (narrow, "b", 200, 110)]
    found = score(
        [
            Prediction(
                work=Gemm(m=1, n=1, k=1), kernel=kernel, schedule=order, time_us=us, predicted_us=guess
            )
            for kernel, order, us, guess in runs
        ]
    )
    assert (found.order_pairs, found.order_pairs_right) == (1, 1)
    assert (found.other_pairs, found.other_pairs_right) == (2, 1)
    of_order, of_tile, of_both = 1 - 1.2 / 1.5, 1 - (110 / 120) / (200 / 150), 1 - 1.1 / 2
    assert found.order_pair_mean_error == pytest.approx(of_order)
    assert found.other_pair_mean_error == pytest.approx((of_tile + of_both) / 2)
    assert found.pair_mean_error == pytest.approx((of_order + of_tile + of_both) / 3)


def test_bytes_from_memory_are_scored(tmp_path, cli):
    """A and B are 1 MiB together, and are read once."""
    path = written(tmp_path, f"m,n,k,time_us,memory_read_bytes\n512,512,512,,{5 * 2**18}\n")
    assert cli.json("validate", path)["total"]["memory_read_mean_error"] == pytest.approx(0.2)
    assert "20.0%" in cli.text("validate", path)


@pytest.mark.parametrize(
    ("predicted_gap", "measured_gap", "noise", "tie", "outcome"),
    [
        (0.001, 0.08, 0, 0, "right"),
        (-0.001, 0.08, 0, 0, "wrong"),
        (0.001, 0.08, 0, 0.01, "wrong"),  # a gap that the model missed
        (0.001, 0.04, 0, 0.01, "tied"),
        (0.03, -0.02, 0.04, 0.01, "tied"),
    ],
)
def test_the_order_of_a_pair(predicted_gap, measured_gap, noise, tie, outcome):
    assert judge_pair(predicted_gap, measured_gap, noise, tie) == outcome


def test_the_plot_is_written(tmp_path, cli):
    cli.text("validate", written(tmp_path, "m,n,k,time_us\n512,512,512,10\n"), "--plot", tmp_path / "p.svg")
    assert "measured time (µs)" in (tmp_path / "p.svg").read_text(encoding="utf-8")
