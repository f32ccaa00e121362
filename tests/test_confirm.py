"""These tests run `confirm` on a pretend device whose times are known, and on files of times."""

import csv
import subprocess
import sys
from importlib.resources import files
from itertools import count, groupby
from types import SimpleNamespace

import numpy as np
import pytest
from internals import Simulation, harness, most_disputed, read_measurements
from support import ROUND_CHIP, assert_counts_runs

import l2sim
from l2sim import devices

CHIP = ROUND_CHIP.replace(name="pretend", cores=2, l2_size="768KiB", memory_bandwidth="16GB/s")
KERNEL = l2sim.load_kernel(tile="64x64x256")
GEMM = l2sim.Gemm(m=1536, n=2048, k=512)
WIDTHS = [f"n-group:width={width}" for width in (1, 2, 4, 8, 32)]
SHAPE = "-m 1536 -n 2048 -k 512"
SMALL_CHIP = "--soc 910B2 --set cores=2 --set l2_size=768KiB --set memory_bandwidth=16GB/s --tile 64x64x256"


@pytest.fixture
def board(monkeypatch):
    """Install a device named "pretend", and return the state through which a test controls it.

    A launch reports `board.time(the simulator's time)`, and a check reports `board.error`. Both are recorded
    in `board.log`. The harness's clock moves only during a launch, by `board.launch_seconds`. By default that
    is long enough for one launch to warm the device up.
    """
    state = SimpleNamespace(time=lambda true_us: true_us, error=0.0, log=[], launch_seconds=1, now_seconds=0)

    class Bench(l2sim.Bench):
        def prepare(self, plan):
            return l2sim.simulate(plan.gemm, CHIP, plan.schedule, kernel=plan.kernel)

        def error(self, launch):
            state.log.append(("check", launch.schedule))
            return state.error

        def time_us(self, launch):
            state.log.append(("time", launch.schedule))
            state.now_seconds += state.launch_seconds
            return state.time(launch.time_us)

    class Pretend(l2sim.Device):
        def __init__(self, threads):
            super().__init__(threads)
            self.name, self.versions = "=Pretend $1$", {"driver": "7.1"}

        def soc(self, given):
            return given or CHIP

        def kernel(self, dtype):
            return KERNEL

        def check(self, gemm, kernel):
            if kernel.split_k != 1:
                raise l2sim.InputError("split_k must be 1")

        def load(self, gemm, start, seed):
            return Bench()

    point = SimpleNamespace(name="pretend", load=lambda: Pretend)
    monkeypatch.setattr(devices, "entry_points", lambda group: [point])
    monkeypatch.setattr(harness, "time", SimpleNamespace(monotonic=lambda: state.now_seconds))
    return state


def run(**options):
    return l2sim.confirm(GEMM, **{"device": "pretend", "schedules": WIDTHS, "rounds": 5} | options)


def edit(path, change):
    """Rewrite a CSV file, replacing each row with the list of rows that `change(row)` returns."""
    with open(path, newline="") as file:
        rows = [new for row in csv.DictReader(file) for new in change(row)]
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def test_a_device_that_follows_the_model_confirms_it(board):
    result = run()
    assert (result.verdict, result.regret) == ("confirmed", 0)
    assert result.spearman == pytest.approx(1)
    (recipe,) = (row for row in result.candidates if row.is_recipe)
    assert recipe.schedule == l2sim.simulate(GEMM, CHIP, kernel=KERNEL).schedule
    assert result.recipe_regret == pytest.approx(recipe.measured_us / result.candidates[0].measured_us - 1)
    assert result.recipe_regret > 0
    assert len(result.to_frame()) == 6


def test_a_device_that_does_the_opposite_refutes_it(board):
    board.time = lambda true_us: 1e6 / true_us
    result = run()
    assert result.verdict == "refuted"
    assert result.spearman == pytest.approx(-1)


def test_heavy_noise_is_called_noise(board):
    noise = np.random.default_rng(0)
    board.time = lambda true_us: true_us * noise.lognormal(0, 1.5)
    assert run().verdict == "too noisy to tell"


def test_a_run_on_a_busy_machine_cannot_refute(board, monkeypatch):
    monkeypatch.setattr(l2sim.Bench, "core_share", 0.4)
    assert run().verdict == "confirmed"
    board.time = lambda true_us: 1e6 / true_us
    result = run()
    assert result.verdict == "too noisy to tell"
    assert any("only 40% of the time" in note for note in result.notes)


def test_every_candidate_is_checked_first_and_then_timed_in_shuffled_rounds(board):
    run(rounds=7)
    assert [what for what, _ in board.log[:6]] == ["check"] * 6
    timed = [schedule for _, schedule in board.log[7:]]  # One launch warms the device up first.
    rounds = [tuple(timed[at : at + 6]) for at in range(0, len(timed), 6)]
    assert len(rounds) == 7
    assert {frozenset(order) for order in rounds} == {frozenset(schedule for _, schedule in board.log[:6])}
    assert len(set(rounds)) > 3


def test_nothing_is_simulated_while_the_device_is_timed(board, monkeypatch, tmp_path):
    simulate = Simulation.run

    def logged(job, *arguments):
        board.log.append(("simulate", job.model.engine))
        result = simulate(job, *arguments)
        board.log.append(("simulate", job.model.engine))
        return result

    monkeypatch.setattr(Simulation, "run", logged)
    options = {"device": "pretend", "rounds": 5, "workers": 2, "checkpoint": tmp_path / "runs.checkpoint"}
    shapes = [GEMM.replace(m=128, n=256), GEMM.replace(m=192, n=256)]
    first = l2sim.confirm(shapes, **options)
    steps = [what for what, _ in groupby(what for what, _ in board.log)]
    assert steps[:5] == ["simulate", "check", "time", "check", "time"]
    assert steps[5:] in ([], ["simulate"])

    board.log.clear()
    assert l2sim.confirm(shapes, **options).to_dict() == first.to_dict()
    assert ("simulate", "event") not in board.log
    assert "time" in dict(board.log)


@pytest.mark.parametrize("setting", ["separate=partial-sums", "row_copies=a", "offsets=0,32,0"])
def test_a_kernel_that_no_device_has_is_refused_but_can_be_timed_by_hand(setting, board, cli, tmp_path):
    flags = f"-m 128 -n 256 -k 512 --schedule row-major --set kernel.{setting}"
    assert "no device kernel has" in cli.error(f"confirm --device pretend {flags}")
    assert board.log == []
    cli.text(f"confirm {flags} --write-candidates", tmp_path / "mine.csv")
    kernel = l2sim.load_kernel(**dict([setting.split("=")]))
    assert {row.kernel for row in read_measurements(tmp_path / "mine.csv")} == {kernel}
    assert "no device kernel has" in cli.error("confirm --device pretend --cases", tmp_path / "mine.csv")


def test_a_device_is_fitted_to_the_times_of_its_own_calibration_cases(board, monkeypatch):
    def fitted(device, soc, timed):
        board.timed = timed
        return soc.replace(launch_us=7)

    other = GEMM.replace(m=128)
    monkeypatch.setattr(l2sim.Device, "calibration", lambda device, kernel: [(other, WIDTHS[:2])])
    monkeypatch.setattr(l2sim.Device, "fitted", fitted)
    assert run().soc.launch_us == 7
    assert [(case.plan.gemm, case.soc, str(case.plan.schedule)) for case, _ in board.timed] == [
        (other, CHIP, schedule) for schedule in WIDTHS[:2]
    ]
    true_us = [l2sim.simulate(other, CHIP, schedule, kernel=KERNEL).time_us for schedule in WIDTHS[:2]]
    assert [time_us for _, time_us in board.timed] == pytest.approx(true_us, abs=1e-3)


@pytest.mark.parametrize(("launch_seconds", "rounds"), [(0.01, 21), (0.06, 11), (10, 5)])
def test_a_device_gets_the_rounds_that_fit_in_the_time_but_at_least_five(launch_seconds, rounds, board):
    board.launch_seconds, heard = launch_seconds, []
    assert run(rounds=None, progress=lambda *counts: heard.append(counts)).candidates[0].rounds == rounds
    assert_counts_runs(heard)


@pytest.mark.parametrize("error", [0.1, float("nan")])
def test_a_wrong_product_gets_no_time(error, board, cli):
    board.error = error
    code, out, err = cli.run(f"confirm --device pretend {SHAPE} --schedule row-major")
    assert (code, out) == (1, "")
    assert "row-major with tile 64x64x256 gave a wrong product" in err
    assert all(what == "check" for what, _ in board.log)


def test_a_failure_of_the_device_is_reported_plainly(board, cli):
    def fail(true_us):
        raise subprocess.CalledProcessError(1, "compiler", stderr=b"cbuf overflow")

    board.time = fail
    code, _, err = cli.run(f"confirm --device pretend {SHAPE} --schedule row-major")
    assert code == 1
    assert "cbuf overflow" in err


def test_an_exception_from_progress_stops_the_run_as_itself(board):
    def progress(done, total):
        if board.log:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        run(progress=progress)


def test_progress_is_reported_only_between_rounds_and_after_the_save(board, monkeypatch, tmp_path):
    # The calibration shape shares the rounds, so that a round has 6 + 2 launches on two shapes.
    other, path, rounds_heard = GEMM.replace(m=128), tmp_path / "run.csv", set()
    monkeypatch.setattr(l2sim.Device, "calibration", lambda device, kernel: [(other, WIDTHS[:2])])

    def progress(done, total):
        launches = sum(what == "time" for what, _ in board.log) - 1  # The first only warms up.
        if launches > 0:
            assert {8 * int(row.labels["rounds"]) for row in read_measurements(path)} == {launches}
            rounds_heard.add(launches // 8)

    run(save=path, progress=progress)
    assert rounds_heard == {1, 2, 3, 4, 5}


def test_a_shape_that_order_cannot_move_is_said_to_be_so(board):
    result = l2sim.confirm(GEMM.replace(n=64), device="pretend", schedules=WIDTHS)
    assert any("no ranking to test" in note for note in result.notes)
    assert not any("no ranking to test" in note for note in run().notes)


def test_a_saved_run_gives_the_same_result_again(board, tmp_path):
    noise = np.random.default_rng(0)
    board.time = lambda true_us: true_us * noise.lognormal(0, 0.02)
    result = run(save=tmp_path / "run.csv")
    assert l2sim.confirm(times=tmp_path / "run.csv").to_dict() == result.to_dict()
    assert result.versions == {"l2sim": l2sim.__version__, "driver": "7.1"}
    assert ",'=Pretend" in (tmp_path / "run.csv").read_text()
    assert l2sim.load_soc(read_measurements(tmp_path / "run.csv")[0].soc) == CHIP


def test_an_interrupted_run_keeps_its_finished_rounds(board, tmp_path):
    launches = count()

    def time(true_us):
        if next(launches) == 15:
            raise KeyboardInterrupt
        return true_us

    board.time = time
    with pytest.raises(KeyboardInterrupt):
        run(save=tmp_path / "run.csv")
    kept = l2sim.confirm(times=tmp_path / "run.csv")
    assert {row.rounds for row in kept.candidates} == {2}
    assert kept.verdict == "too noisy to tell"


@pytest.mark.parametrize(("factor", "change"), [(1.2, "slower"), (1.005, "same"), (0.8, "faster")])
def test_a_baseline_is_run_again_and_compared(factor, change, board, tmp_path):
    before = run(save=tmp_path / "base.csv")
    board.time = lambda true_us: true_us * factor
    after = l2sim.confirm(device="pretend", baseline=tmp_path / "base.csv", rounds=5)
    assert [row.baseline_us for row in after.candidates] == [row.measured_us for row in before.candidates]
    assert {row.change for row in after.candidates} == {change}
    assert after.recipe_regret == pytest.approx(before.recipe_regret, abs=1e-4)


def test_a_baseline_outlives_a_change_of_kernel(board, tmp_path, cli):
    run(save=tmp_path / "base.csv")
    result = cli.json("confirm --device pretend --tile 128x128x128 --baseline", tmp_path / "base.csv")
    assert all(row["tile"] == "128x128x128" and row["baseline_us"] for row in result["candidates"])
    assert "baseline (us)" in cli.text("confirm --device pretend --baseline", tmp_path / "base.csv")
    assert "would be lost" in cli.error(
        f"confirm --device pretend --save {tmp_path}/base.csv --baseline", tmp_path / "base.csv"
    )


def test_tiles_compete_in_a_case_list_and_what_cannot_run_is_named(board, tmp_path):
    rows = ["64x64x256,1,recipe", "128x128x128,1,", "128x128x128,2,"]
    lines = ["tile,split_k,role,m,n,k,width,time_us", *(f"{row},1536,2048,512,4," for row in rows)]
    (tmp_path / "cases.csv").write_text("\n".join(lines))
    result = l2sim.confirm(device="pretend", cases=tmp_path / "cases.csv")
    assert sorted((row.name, row.is_recipe) for row in result.candidates) == [
        ("128x128x128 n-group:width=4", False),
        ("64x64x256 n-group:width=4", True),
    ]
    assert any("Did not run" in note and "split_k" in note for note in result.notes)


def test_a_device_is_not_charged_for_an_epilogue_that_its_kernel_lacks(board, tmp_path):
    gemm, path = l2sim.Gemm(m=512, n=512, k=256), tmp_path / "run.csv"
    l2sim.confirm(gemm, device="pretend", kernel="triton", schedules=["triton:group_m=2"], save=path)
    rows = [row for row in read_measurements(path) if row.kernel.name == "triton"]
    assert {(row.kernel.tile, row.kernel.finished_by) for row in rows} == {("128x128x128", None)}


def test_functions_of_one_name_are_kept_apart_and_a_file_never_runs_them(board, tmp_path):
    orders = [
        lambda rows, columns: [(m, n) for m in range(rows) for n in range(columns)],
        lambda rows, columns: [(m, n) for n in range(columns) for m in range(rows)],
    ]
    result = run(schedules=orders, save=tmp_path / "run.csv")
    assert len({row.predicted_us for row in result.candidates}) == 3
    assert l2sim.confirm(times=tmp_path / "run.csv", schedules=orders).to_dict() == result.to_dict()
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(tmp_path / "run.csv", lambda row: [row | {"schedule": f"{tmp_path}/evil.py:f{row['time_us']}"}])
    with pytest.raises(l2sim.InputError, match="give it as a schedule too"):
        l2sim.confirm(times=tmp_path / "run.csv")
    assert not (tmp_path / "ran").exists()


def test_candidates_are_written_filled_in_and_judged(cli, tmp_path):
    path = tmp_path / "mine.csv"
    written = cli.json(f"confirm {SHAPE} {SMALL_CHIP} --write-candidates", path)
    assert (written["verdict"], written["spearman"]) == ("not measured", None)
    rows = read_measurements(path)
    assert len(rows) >= 8
    assert all(row.time_us is None for row in rows)
    assert "fill in" in cli.error("confirm --times", path)

    # A user's kernel may be much slower than the model, and still rank the same.
    times = {row["schedule"]: 3 * row["predicted_us"] for row in written["candidates"][:-1]}
    edit(path, lambda row: [row | {"time_us": times.get(row["schedule"], "")}])
    judged = cli.json("confirm --times", path)
    assert (judged["verdict"], judged["regret"], judged["device"]) == ("confirmed", 0, None)
    assert any("not judged: 1 of" in note for note in judged["notes"])
    assert "would be lost" in cli.error(f"confirm {SHAPE} --write-candidates", path)

    edit(path, lambda row: [row | {"time_us": float(row["time_us"] or 1e6) * f} for f in (0.98, 1, 1.03)])
    assert all(row["noise"] > 0 for row in cli.json("confirm --times", path)["candidates"])


@pytest.mark.parametrize("kernel", ["pto", "catlass", "triton", "tilelang", "huawei-csl"])
@pytest.mark.parametrize("runs", [None, 3])
@pytest.mark.slow
def test_a_kernel_means_what_it_does_in_tune(kernel, runs, tmp_path):
    gemm, path = l2sim.Gemm(m=1024, n=768, k=1024, dtype="int8"), tmp_path / "mine.csv"
    ranking = l2sim.tune(gemm, kernel=kernel)
    written = l2sim.confirm(gemm, kernel=kernel, runs=runs, write_candidates=path)
    (recipe,) = (row for row in written.candidates if row.is_recipe)
    assert (recipe.schedule, recipe.predicted_us) == (ranking.baseline.schedule, ranking.baseline.time_us)
    assert {row.schedule for row in written.candidates} <= {row.schedule for row in ranking.candidates}
    again = l2sim.confirm(cases=path, write_candidates=tmp_path / "again.csv")
    assert [row.predicted_us for row in again.candidates] == [row.predicted_us for row in written.candidates]


@pytest.mark.parametrize(("kernel", "recipe"), [("huawei-csl", 3), ("pto", 4)])
def test_a_kernel_given_for_a_file_of_times_has_its_own_tile_for_the_type(kernel, recipe, tmp_path):
    (path := tmp_path / "times.csv").write_text(
        "m,n,k,dtype,width,time_us\n512,1024,512,fp32,4,50\n512,1024,512,fp32,3,51"
    )
    judged = l2sim.confirm(times=path, kernel=kernel)
    assert {row.tile for row in judged.candidates} == {"128x256x128"}
    assert [row.schedule for row in judged.candidates if row.is_recipe] == [f"n-group:width={recipe}"]


def test_the_headline_is_the_worst_shape_and_never_pooled(cli, tmp_path):
    rows = [(1536, 8, 100), (1536, 32, 200), (15360, 8, 3000), (15360, 32, 2000)]
    lines = ["m,n,k,width,time_us", *(f"{m},2048,512,{width},{time}" for m, width, time in rows)]
    (tmp_path / "times.csv").write_text("\n".join(lines))
    result = cli.json(f"confirm {SMALL_CHIP} --times", tmp_path / "times.csv")
    assert [shape["verdict"] for shape in result["shapes"]] == ["confirmed", "refuted"]
    assert (result["verdict"], result["regret"]) == ("refuted", 0.5)
    assert result["spearman"] == pytest.approx(-1)


def test_the_usual_widths_include_those_that_tell_the_assumptions_apart(tmp_path):
    chip = CHIP.replace(cores=6)
    written = l2sim.confirm(GEMM, soc=chip, kernel=KERNEL, write_candidates=tmp_path / "mine.csv")
    widths = {row.schedule for row in written.candidates}
    ranking = l2sim.tune(GEMM, chip, kernel=KERNEL)
    disputed = most_disputed({candidate.schedule: candidate.times_us for candidate in ranking.candidates})
    assert disputed
    assert {*disputed, ranking.recipe.schedule, ranking.recommended.schedule} <= widths


def test_an_assumption_that_moves_every_width_alike_disputes_none():
    every = {f"small={small}": {"default": 100, "slow": 120, "small": small} for small in (100, 101, 150)}
    assert most_disputed(every) == ["small=150"]


def test_upstreams_nine_shapes_are_a_preset(cli, tmp_path):
    result = cli.json(
        "confirm --shapes upstream --dtype bf16 --schedule n-group --write-candidates", tmp_path / "a.csv"
    )
    assert len(result["shapes"]) == 9
    assert result["shapes"][5]["shape"] == "M=5632 N=1536 K=6144 bf16"


@pytest.mark.parametrize("picture", ["scatter", "schedules"])
def test_the_pictures_show_every_measured_time(picture, board):
    from matplotlib.figure import Figure

    figure = Figure()
    ax = l2sim.plot(run(), picture, ax=figure.add_subplot())
    figure.draw_without_rendering()
    assert len(ax.lines[-3 if picture == "scatter" else 0].get_xdata()) == 6
    assert r"\$1\$" in ax.get_title("left")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "exactly one of"),
        ("--device cpu --times a.csv", "exactly one of"),
        ("--device gpu", "unknown device 'gpu'"),
        ("--device cpu --rounds 4", "rounds is '4'"),
        ("--device cpu --threads 0", "threads is '0'"),
        ("--device cpu --threads 100000", "threads is"),
        ("--device cpu --seed -1", "seed is"),
        ("--device cpu --counters", "counters"),
        ("--device cpu --start hot", "start is 'hot'"),
        ("--device cpu --save no/such/folder.csv", "cannot write"),
        ("--device cpu --save a.csv --checkpoint a.csv", "is an input"),
        ("--device cpu --plot a.doc", "a.doc"),
        ("--device cpu --baseline absent.csv", "cannot read"),
        ("--device npu --threads 2", "only the cpu device"),
        ("--times a.csv --rounds 9", "only to a run on a device"),
        ("--times a.csv -m 1 -n 1 -k 1", "give only one"),
        ("--write-candidates a.csv --plot a.png", "needs measured times"),
    ],
)
def test_bad_input(flags, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in cli.error(f"confirm {flags}")


@pytest.mark.parametrize("device", ["npu", "cuda"])
@pytest.mark.parametrize("failure", ["ModuleNotFoundError('no torch')", "RuntimeError('bad backend\\nmore')"])
def test_without_a_working_torch_it_says_what_to_install(device, failure, cli, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(f"raise {failure}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    line = cli.error(f"confirm --device {device}")
    assert "torch cannot be imported" in line
    assert "pip install" in line


def test_the_recorded_host_runs_were_judged_on_shapes_that_they_were_not_fitted_to():
    runs = [path for path in (files("l2sim_validation") / "runs").iterdir() if path.name.endswith(".csv")]
    assert runs
    for path in runs:
        fitted = {row.gemm for row in read_measurements(path) if row.labels.get("role") == "calibration"}
        result = l2sim.confirm(times=path)
        assert fitted
        assert len({shape.gemm for shape in result.shapes} - fitted) == len(result.shapes) == 3
        assert all(len(shape.candidates) >= 8 for shape in result.shapes)


def test_a_schedule_that_resolves_to_a_listed_one_is_timed_once(board, tmp_path):
    recipe = l2sim.simulate(GEMM, CHIP, kernel=KERNEL).schedule
    rows = [f"1536,2048,512,64x64x256,{schedule}," for schedule in ("n-group", recipe, "row-major")]
    (tmp_path / "cases.csv").write_text("\n".join(["m,n,k,tile,schedule,time_us", *rows]))
    l2sim.confirm(device="pretend", cases=tmp_path / "cases.csv", rounds=5)
    assert [schedule for what, schedule in board.log if what == "check"] == [recipe, "row-major"]


def test_too_many_candidates_are_refused_before_any_is_timed(board):
    # These are as many as a shape may have, and the recipe makes one more.
    schedules = [f"diagonal:threshold={side}" for side in range(1, 257)]
    with pytest.raises(l2sim.InputError, match="a shape has 257 candidates"):
        run(schedules=schedules)
    assert board.log == []


def test_the_runners_line_names_the_case_and_chip_and_only_what_it_builds(tmp_path):
    def lines(gemm):
        found = l2sim.confirm(
            gemm, soc="910B4", schedules="n-group:width=2", write_candidates=tmp_path / "mine.csv"
        )
        return [row.labels.get("pto_isa") for row in read_measurements(tmp_path / "mine.csv")], found.notes

    gemm = l2sim.Gemm(m=512, n=1536, k=2048)
    (first, _), notes = lines(gemm)
    name = "m512_n1536_k2048_tile128x256x256_width2"
    assert first == f"run.py --case {name} --soc Ascend910B4 --benchmark --swizzle-count-n 2"
    assert all(any(word in note for note in notes) for word in ("CASE_PRESETS", "--start rotating"))
    for other in (gemm.replace(dtype="bf16"), l2sim.Gemm(group_rows=[256, 8192], n=1536, k=2048)):
        assert lines(other)[0] == [None, None]
