"""A sweep gives the same rows however it is run, stopped and resumed."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import internals
import pytest
from internals import Checkpoint, Study, executors, runner

import l2sim
from l2sim import repeat_sweep

GEMM = l2sim.Gemm(m=512, n=1024, k=512)
VARY = {"cores": "1:8", "l2_size": "1MiB:5MiB:1MiB"}


def sweep(vary=VARY, **options):
    return l2sim.sweep(GEMM, vary, **options)


@pytest.fixture(scope="module")
def expected():
    return sweep(workers=1)


@pytest.fixture
def made(monkeypatch):
    """The runs that this process makes."""
    runs, evaluate = [], Study.evaluate
    monkeypatch.setattr(
        Study, "evaluate", lambda self, run, *rest: runs.append(run) or evaluate(self, run, *rest)
    )
    return runs


def records(path):
    return [json.dumps(json.loads(line)["run"]) for line in path.read_text().splitlines()[1:]]


def test_an_interrupted_sweep_makes_only_what_it_had_not_saved(tmp_path, expected, made):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    path = tmp_path / "saved"
    with pytest.raises(KeyboardInterrupt):
        sweep(checkpoint=path, progress=interrupt, workers=1)
    saved = len(records(path))
    assert 0 < saved < 40
    made.clear()
    assert sweep(checkpoint=path, workers=2) == expected
    assert len(made) == 40 - saved
    assert len(records(path)) == len(set(records(path))) == 40
    assert repeat_sweep(path) == expected


@pytest.mark.parametrize(("cut", "tail"), [(1, b""), (30, b""), (30, b"\0" * 99), (30, b"\n")])
def test_a_torn_last_record_is_made_again(tmp_path, expected, made, cut, tail):
    path = tmp_path / "saved"
    sweep(checkpoint=path)
    path.write_bytes(path.read_bytes()[:-cut] + tail)
    made.clear()
    assert sweep(checkpoint=path) == expected
    assert (len(made), len(set(records(path)))) == (1, 40)


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ({"vary": {"cores": [1, 2]}}, "vary"),
        ({"soc": l2sim.load_soc(jitter=0.123)}, "socs"),
        ({"schedule": "spmd"}, "schedules"),
        ({"start": "warm"}, "model"),
        ({"retune": True}, "retune"),
    ],
)
def test_another_sweeps_checkpoint_is_refused_and_kept(tmp_path, change, differs):
    path = tmp_path / "saved"
    sweep({"cores": [1]}, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(l2sim.InputError, match=f"another study, which differs in {differs}(, defaults)?;"):
        sweep(**{"vary": {"cores": [1]}} | change, checkpoint=path)
    assert path.read_bytes() == before


def test_a_checkpoint_notices_an_edit_to_a_schedule_function(tmp_path, caplog):
    def order(step):
        return lambda rows, columns: [(m, n) for m in range(rows) for n in range(columns)][::step]

    options = {"vary": {"cores": [2]}, "checkpoint": tmp_path / "saved"}
    assert sweep(schedule=order(1), **options) == sweep(schedule=order(1), **options)
    assert sweep(schedule=order(-1), **options) == sweep(schedule=order(-1), vary=options["vary"])
    assert "an earlier version of your replacement policy or schedule function" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [("m,n,k\n", "not a checkpoint"), ('{"l2sim_checkpoint":{"format":9}}\n', "format is 9")],
)
def test_other_files_are_not_overwritten(tmp_path, text, words):
    path = tmp_path / "saved"
    path.write_text(text)
    with pytest.raises(l2sim.InputError, match=words):
        sweep(checkpoint=path)
    assert path.read_text() == text


@pytest.mark.skipif(sys.platform == "win32", reason="needs file locks")
def test_two_sweeps_cannot_share_a_checkpoint_at_once(tmp_path):
    with pytest.raises(l2sim.InputError, match="is writing to it"):
        sweep(checkpoint=tmp_path / "saved", progress=lambda *_: sweep(checkpoint=tmp_path / "saved"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_the_command_resumes_after_a_signal(cli, tmp_path, name):
    command = "sweep -m 512 -n 1024 -k 512 --vary cores=1:24 --vary seed=1:8"
    out, saved = tmp_path / "out.json", tmp_path / "out.json.checkpoint"
    slowed = (
        "import signal, time; from l2sim.search.studies.study import Study; from l2sim.cli.main import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); evaluate = Study.evaluate\n"
        "Study.evaluate = lambda *arguments: time.sleep(0.05) or evaluate(*arguments); main()"
    )
    arguments = [sys.executable, "-c", slowed, *command.split(), "--workers", "1", "--out", out]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (saved.exists() and saved.read_text().count("\n") > 3):
            time.sleep(0.02)
        process.send_signal(getattr(signal, name))
        errors = process.communicate()[1]
    assert "Traceback" not in errors
    assert ("resumes from" in errors) == (name == "SIGINT")
    assert not out.exists()
    resumed = cli.json(command, "--out", out, "--workers", 1)
    assert "came from the checkpoint" in resumed["notes"][-1]
    assert resumed["rows"] == cli.json(command, "--workers", 1)["rows"]
    assert not saved.exists()


def test_long_work_runs_in_processes(monkeypatch, expected, made):
    monkeypatch.setattr(internals.study, "_SIMULATIONS_FOR_PROCESSES", 40)
    assert sweep(workers=2) == expected
    assert not made
    assert not [child for child in multiprocessing.active_children() if "Loky" in child.name]


def test_any_executor_will_do_even_for_a_schedule_that_pickle_cannot_carry(expected):
    with ThreadPoolExecutor(3) as threads:
        assert sweep(executor=threads) == expected
        assert threads.submit(int).result() == 0
    mine = {"schedule": lambda rows, columns: [(m, n) for n in range(columns) for m in range(rows)]}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert sweep(executor=processes, **mine) == sweep(**mine)


def test_runs_that_turn_slow_are_still_saved_one_by_one(monkeypatch, tmp_path, expected):
    evaluate, steps, slow = Study.evaluate, [], []

    def slow_at_the_end(self, point, *rest):
        is_slow = point["cores"] == 8
        time.sleep(0.11 * is_slow)
        totals = evaluate(self, point, *rest)
        if is_slow:
            slow.append(totals)
        return totals

    monkeypatch.setattr(Study, "evaluate", slow_at_the_end)
    monkeypatch.setattr(runner, "_BATCH_SECONDS", 0.05)
    monkeypatch.setattr(Checkpoint, "add", _recording(Checkpoint.add, steps))
    assert sweep(workers=2, checkpoint=tmp_path / "saved") == expected
    saved_slowly = [{"totals": totals._asdict()} for totals in slow]
    assert max(sum(outcome in saved_slowly for outcome in outcomes) for outcomes in steps) == 1


def _recording(add, steps):
    def recorded(self, finished):
        finished = dict(finished)
        steps.append(list(finished.values()))
        add(self, finished.items())

    return recorded


def test_a_broken_pool_is_reported_in_one_line():
    with (
        ThreadPoolExecutor(1, initializer=lambda: 1 / 0) as broken,
        pytest.raises(l2sim.InputError, match="workers were lost"),
    ):
        sweep(executor=broken)


def test_a_worker_of_another_version_is_refused():
    with pytest.raises(l2sim.InputError, match="a worker has l2sim"):
        runner._run_elsewhere("0.0", b"", 1, None)


class Workers:
    """Stands for a Dask client whose one worker gives this answer."""

    def __init__(self, answer):
        self.answer = answer

    def run(self, function, *arguments, on_error):
        assert function.__module__.startswith("importlib")  # all that a bare worker could load
        return {"tcp://node:1": self.answer}


@pytest.mark.parametrize(("answer", "words"), [("0.0.1", "has l2sim 0.0.1"), (ImportError(), "lacks l2sim")])
def test_a_dask_worker_without_this_l2sim_is_refused_before_the_work(answer, words):
    with pytest.raises(l2sim.InputError, match=f"tcp://node:1 {words}"):
        executors._check_workers(Workers(answer), "")


def test_bad_places_to_run():
    with pytest.raises(l2sim.InputError, match="must be a concurrent"):
        sweep(executor="dask")
    with pytest.raises(l2sim.InputError, match="give one of them"):
        sweep(executor=ThreadPoolExecutor(), cluster="")
    with pytest.raises(l2sim.InputError, match="cluster is empty"):
        sweep(cluster=" ")


@pytest.mark.slow
def test_dask_gives_the_same_rows_although_a_worker_is_killed(tmp_path, expected):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=tmp_path, **options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        processes, killed_at = client.run(os.getpid), []

        def kill_a_busy_worker(done, total):
            busy = [worker for worker, tasks in client.processing().items() if tasks]
            if busy and not killed_at:
                os.kill(processes[busy[0]], getattr(signal, "SIGKILL", signal.SIGTERM))
                killed_at.append(done)

        path = tmp_path / "saved"
        assert (
            sweep(cluster=cluster.scheduler_address, checkpoint=path, progress=kill_a_busy_worker) == expected
        )
        assert killed_at[0] < 40
        assert len(records(path)) == 40
        assert sweep(executor=client.get_executor()) == expected
        with pytest.raises(l2sim.InputError, match="the workers were lost"):
            sweep(cluster=cluster.scheduler_address, progress=lambda *_: cluster.close())


def test_a_checkpoint_notices_an_edit_that_changes_the_order_at_one_point_alone(tmp_path):
    def times_us(turns_above, **running):
        def order(rows, columns):
            by_column = [(m, n) for n in range(columns) for m in range(rows)]
            return sorted(by_column) if rows > turns_above else by_column

        chip = l2sim.load_soc(cores=4, l2_size="1MiB")
        return [row["time_us"] for row in l2sim.sweep(GEMM, {"m": [512, 2048]}, chip, order, **running).rows]

    before = times_us(99, checkpoint=tmp_path / "saved")
    after = times_us(8, checkpoint=tmp_path / "saved")
    assert before != after == times_us(8)


def test_a_worker_that_lacks_a_schedules_module_says_so():
    pickled_reference = b"cl2sim_absent_orders\norder\n."
    with pytest.raises(l2sim.InputError, match="a worker lacks l2sim_absent_orders"):
        runner._run_elsewhere(l2sim.__version__, pickled_reference, 1, None)
