"""Every long command runs on one Runner: it resumes, runs elsewhere, and stays within memory."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import internals
import psutil
import pytest
from internals import (
    GemmCase,
    Model,
    OverAllowance,
    StreamCase,
    Streams,
    available_bytes,
    case_for,
    open_runner,
)

import l2sim
from l2sim import Gemm

GEMM = Gemm(m=512, n=2048, k=512)
CHIP = l2sim.load_soc(cores=4, l2_size="1MiB", unsettled="no-wait")
TILES = {"tile_m": [64, 128], "tile_n": [256], "tile_k": [256], "split_k": [1], "bypass": ["none"]}
SEARCHES = {
    "tune": lambda **where: l2sim.tune(GEMM, CHIP, **where),
    "tune_tiles": lambda **where: l2sim.tune_tiles(GEMM, CHIP, vary=TILES, **where),
    "tune_shapes": lambda **where: l2sim.tune_shapes([GEMM, GEMM.replace(m=128)], CHIP, **where),
    "advise": lambda **where: l2sim.advise(GEMM, CHIP, "row-major", **where),
}


@pytest.fixture
def simulated(monkeypatch):
    """The thread of each run of an event engine in this process."""
    threads, run = [], Model.run

    def recorded(model, case, progress=None):
        if not model.is_analytic:
            threads.append(threading.current_thread().name)
        return run(model, case, progress)

    monkeypatch.setattr(Model, "run", recorded)
    return threads


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_resumes_with_the_same_answer(name, tmp_path, simulated):
    search, path = SEARCHES[name], tmp_path / "saved"
    expected, runs = search(workers=1), len(simulated)

    def interrupt(done, total):
        if len(simulated) > runs + runs // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(checkpoint=path, workers=1, progress=interrupt)
    saved = len(path.read_text().splitlines()) - 1
    simulated.clear()
    assert search(checkpoint=path) == expected
    assert 0 < len(simulated) == runs - saved < runs


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_runs_on_any_executor(name, simulated):
    expected = SEARCHES[name]()
    simulated.clear()
    with ThreadPoolExecutor(3, "lent") as executor:
        assert SEARCHES[name](executor=executor) == expected
    assert {thread.partition("_")[0] for thread in simulated} == {"lent"}


@pytest.mark.parametrize("command", ["tune", "tune --tiles", "advise", "size", "sweep --vary cores=2"])
def test_each_command_takes_a_cluster(cli, command):
    assert "cluster is empty" in cli.error(f"{command} -m 256 -n 256 -k 256 --cluster", " ")


def test_a_checkpoint_never_answers_for_other_inputs(tmp_path):
    def order(step):
        return lambda rows, columns: [(m, n) for m in range(rows) for n in range(columns)][::step]

    variations = [
        {},
        {"soc": CHIP.replace(memory_bandwidth="100GB/s")},
        {"kernel": l2sim.load_kernel(buffers=1)},
        {"start": "warm"},
        {"schedules": order(1)},
        {"schedules": order(-1)},
    ]
    for change in variations:
        arguments = {"gemm": GEMM, "soc": CHIP, "schedules": "row-major"} | change
        assert l2sim.tune(**arguments, checkpoint=tmp_path / "saved") == l2sim.tune(**arguments)


def test_a_checkpoint_tells_chains_and_streams_apart(tmp_path, simulated):
    gemms = [GEMM, GEMM.replace(n=512, k=2048)]
    cases = [case_for(form(gemms), CHIP) for form in (l2sim.Chain, l2sim.Sequence, l2sim.Layers)]
    cases += [case_for(l2sim.Chain(gemms[1:]), CHIP)]
    cases += [StreamCase(Streams.of([[l2sim.Read(0, size)]]), CHIP) for size in (2**12, 2**16)]
    expected = [Model().run(case).time_us for case in cases]
    for saved in range(len(cases) + 1):
        simulated.clear()
        with open_runner(1, tmp_path / "saved") as runner:
            results = runner.require((case, Model()) for case in cases[: saved + 1])
        assert [result.time_us for result in results] == expected[: saved + 1]
        assert len(simulated) == (saved < len(cases))


def test_a_damaged_record_is_made_again(tmp_path, simulated):
    path = tmp_path / "saved"
    expected = l2sim.tune(GEMM, CHIP, checkpoint=path)
    header, first, *rest = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, json.dumps(json.loads(first) | {"outcome": {}}), "\n", *rest]))
    simulated.clear()
    assert l2sim.tune(GEMM, CHIP, checkpoint=path) == expected
    assert len(simulated) == 1


def test_a_sweep_and_a_search_refuse_each_others_checkpoint(tmp_path):
    l2sim.sweep(GEMM, {"cores": [2]}, checkpoint=tmp_path / "sweep")
    l2sim.tune(GEMM, CHIP, checkpoint=tmp_path / "tune")
    with pytest.raises(l2sim.InputError, match="of another command"):
        l2sim.tune(GEMM, CHIP, checkpoint=tmp_path / "sweep")
    with pytest.raises(l2sim.InputError, match="of another command"):
        l2sim.sweep(GEMM, {"cores": [2]}, checkpoint=tmp_path / "tune")


@dataclass(frozen=True)
class Holding:
    """A job that holds some memory for a moment, and returns how much all the jobs held then."""

    number: int
    size_bytes: int
    held: list = field(compare=False)

    def run(self, allowance_bytes, progress):
        if self.size_bytes > allowance_bytes:
            raise OverAllowance(self.size_bytes)
        self.held.append(self.size_bytes)
        time.sleep(0.01)
        together = sum(self.held)
        self.held.remove(self.size_bytes)
        return together


def test_no_more_runs_at_once_than_memory_allows(monkeypatch):
    monkeypatch.setattr(internals.runner, "available_bytes", lambda: 100)
    held, sizes = [], [10, 45, 30, 90, 150] * 6
    with open_runner(workers=8) as runner:
        together = runner.outcomes([Holding(*job, held) for job in enumerate(sizes)])
    # A job that is larger than all the memory is still tried, alone.
    assert all(total <= max(100, size) for size, total in zip(sizes, together, strict=True))


def test_simulations_declare_their_memory(monkeypatch):
    case, running, most = GemmCase.of(GEMM, CHIP, "n-group", "pto"), [], []
    needed, run = Model().memory_bytes(case), Model.run

    def counted(model, case, progress=None):
        running.append(case)
        time.sleep(0.01)
        most.append(len(running))
        running.pop()
        return run(model, case, progress)

    monkeypatch.setattr(Model, "run", counted)
    monkeypatch.setattr(internals.runner, "available_bytes", lambda: 2 * needed)
    l2sim.tune(GEMM, CHIP, workers=8)
    l2sim.sweep(GEMM, {"seed": "1:12"}, CHIP, workers=8)
    assert max(most) <= 2


@dataclass(frozen=True)
class Failing:
    endless: bool

    def run(self, allowance_bytes, progress):
        while self.endless:
            progress(0, 1)
        raise ZeroDivisionError


def test_an_error_in_one_job_stops_the_others():
    with pytest.raises(ZeroDivisionError), open_runner(workers=2) as runner:
        runner.outcomes([Failing(endless=True), Failing(endless=False)])


@dataclass(frozen=True)
class Greedy:
    """A job that proves to need more memory than it said, unless it is alone."""

    number: int

    def run(self, allowance_bytes, progress):
        if allowance_bytes < float("inf"):
            raise MemoryError
        return self.number


def test_a_job_that_runs_out_of_memory_is_tried_again_beside_fewer():
    with open_runner(workers=4) as runner:
        assert runner.outcomes([Greedy(number) for number in (1, 2, 3)]) == [1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs its limits")
def test_a_limit_on_the_processs_size_bounds_the_memory(monkeypatch):
    limit_bytes = psutil.Process().memory_info().vms + 2**28
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit_bytes, limit_bytes))
    assert available_bytes() == pytest.approx(2**28, rel=0.5)
