"""These tests check how `validate`, `calibrate`, `compare_profile` and `confirm` make their runs.

Each of them must resume from a checkpoint, run on an executor, and report its progress.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from internals import Model
from support import assert_counts_runs

import l2sim

TIMES = "m,n,k,width,time_us\n256,512,512,1,30\n256,512,512,2,33\n128,256,256,1,14\n"
PROFILE = "Name,Type,Duration(us),Input Shapes,Input Data Types,Output Shapes,Output Data Types\n" + (
    'mm,MatMulV3,20,"512,256;768,256",FLOAT16;FLOAT16,"512,768",FLOAT16\n'
)
COMMANDS = {
    "validate": (l2sim.validate, TIMES),
    "calibrate": (l2sim.calibrate, TIMES),
    "profile": (l2sim.compare_profile, PROFILE),
    "confirm --times": (lambda path, **options: l2sim.confirm(times=path, **options), TIMES),
}


@pytest.fixture(params=COMMANDS)
def command(request):
    return request.param


@pytest.fixture
def call(command, tmp_path):
    """Return the command's Python function, with a small input file as its first argument."""
    function, text = COMMANDS[command]
    (tmp_path / "rows.csv").write_text(text)
    return partial(function, tmp_path / "rows.csv")


@pytest.fixture
def simulated(monkeypatch):
    """Return a list to which every case is added as it is simulated."""
    cases, run = [], Model.run

    def recorded_run(model, case, *rest):
        cases.append(case)
        return run(model, case, *rest)

    monkeypatch.setattr(Model, "run", recorded_run)
    return cases


def test_a_second_run_with_the_checkpoint_simulates_nothing(command, call, simulated, cli, tmp_path):
    arguments = (*call.args, "--checkpoint", tmp_path / "runs.checkpoint")
    first = cli.json(command, *arguments)
    assert simulated
    simulated.clear()
    assert cli.json(command, *arguments) == first
    assert simulated == []


def test_an_executor_does_the_runs_and_gives_the_same_answer(call):
    class Counting(ThreadPoolExecutor):
        batches = 0

        def submit(self, *arguments):
            self.batches += 1
            return super().submit(*arguments)

    heard = []
    alone = call(workers=1, progress=lambda *counts: heard.append(counts))
    with Counting(2) as executor:
        assert call(executor=executor).to_dict() == alone.to_dict()
    assert executor.batches
    assert_counts_runs(heard)


def test_the_cluster_flag_reaches_the_runner(command, call, cli):
    assert "cluster is empty" in cli.error(command, *call.args, "--cluster", "")
