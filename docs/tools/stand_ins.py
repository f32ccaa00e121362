"""Stand-ins for what the manual's reader may have and CI lacks: a board, a cluster and a model's files.

Each command of the manual runs as it is written, except that a stand-in takes the place of such a thing. The
stand-ins' times are made up, so no page shows the output of a command that uses one.
"""

import os
import shutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

TESTS = Path(__file__).parents[2] / "tests"
CLUSTER = "tcp://head:8786"
# A command that names one of these finds a copy of the fixture there, unless its page has written the file.
FIXTURES = {
    "~/pto-isa": TESTS / "stand_ins/pto-isa",
    "./my-checkpoint": TESTS / "cases/served_models/int8-cache",
    "times.csv": Path(__file__).with_name("times.csv"),
    "op_summary_1.csv": Path(__file__).with_name("op_summary_1.csv"),
}


@contextmanager
def reader_with_a_board():
    """Work in an empty folder, on a machine that seems to have a device and CANN's file for a 910B4."""
    before = Path.cwd()
    with TemporaryDirectory() as home:
        (chips := Path(home, "cann/aarch64-linux/data/platform_config")).mkdir(parents=True)
        (chips / "Ascend910B4.ini").write_text("[SoCInfo]\ncube_core_cnt=20\n")
        (folder := Path(home, "work")).mkdir()
        variables = {"ASCEND_HOME_PATH": str(Path(home, "cann")), "MPLBACKEND": "agg"}
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(sys, "path", [str(TESTS / "released/plugin"), *sys.path]),
        ):
            os.chdir(folder)
            try:
                yield
            finally:
                os.chdir(before)


@contextmanager
def with_stand_ins(words):
    """Yield a command's words, with a stand-in for each device, cluster or file of the reader's."""
    with ExitStack() as stack:
        yield [_stand_in(word, stack) for word in words]


def _stand_in(word, stack):
    if word == "npu":
        return "stand-in"
    if word == CLUSTER:
        from distributed import LocalCluster

        cluster = LocalCluster(host="127.0.0.1", n_workers=1, threads_per_worker=1, dashboard_address=None)
        return stack.enter_context(cluster).scheduler_address
    if fixture := FIXTURES.get(word):
        word = word.removeprefix("~/")
        if not os.path.exists(word):
            (shutil.copytree if fixture.is_dir() else shutil.copy)(fixture, word)
    return word
