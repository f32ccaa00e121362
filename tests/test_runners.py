"""These tests run the script for pto-isa's runner, without l2sim, against a stand-in for that runner."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from internals import read_measurements, time_us_in

import l2sim

SHAPE = "-m 640 -n 1280 -k 1024 --soc 910B4"
WIDTHS = "--schedule n-group:width=1 --schedule n-group:width=3"  # The recipe adds 5.


class Board:
    """A folder that plays the part of a board.

    It holds the stand-in for pto-isa, CANN's file for a 910B4 on an x86 host, and the candidates and the
    script that l2sim writes.
    """

    def __init__(self, folder, cli):
        self.folder, self.cli = folder, cli
        self.checkout = shutil.copytree(Path(__file__).parent / "stand_ins/pto-isa", folder / "pto-isa")
        self.times, self.script = folder / "Ann's times.csv", folder / "time_it.py"
        (chips := folder / "cann/x86_64-linux/data/platform_config").mkdir(parents=True)
        (chips / "Ascend910B4.ini").write_text("[SoCInfo]\ncube_core_cnt=20\n")
        self.command = [sys.executable, "-IS", str(self.script), str(self.checkout)]

    def write(self, flags=f"{SHAPE} {WIDTHS}", *arguments):
        """Have l2sim write the candidates and the script, and return its notes as one text."""
        files = ("--write-candidates", self.times, "--script", self.script)
        return " ".join(self.cli.json(f"confirm {flags}", *arguments, *files)["notes"])

    def run(self, *arguments, **variables):
        """Run the script with these further arguments and environment variables."""
        return subprocess.run(
            [*self.command, *map(str, arguments)],
            env=os.environ | {"ASCEND_HOME_PATH": str(self.folder / "cann"), **variables},
            capture_output=True,
            text=True,
            # A shell that runs the tests in the background has them ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def error(self, *arguments, **variables):
        """Run the script, check that it fails with a single line, and return that line."""
        run = self.run(*arguments, **variables)
        (line,) = run.stderr.splitlines()
        assert run.returncode == 1
        return line

    def log(self, name):
        """Return the lines that the stand-in has logged for its "builds" or its "runs"."""
        return (self.checkout / f"kernels/python/gemm/{name}.log").read_text().splitlines()

    def rounds(self):
        """Return how many rounds each row of the candidates has had."""
        return [int(row.labels.get("rounds", 0)) for row in read_measurements(self.times)]


@pytest.fixture
def board(tmp_path, cli):
    return Board(tmp_path, cli)


def test_the_script_fills_in_the_file_and_builds_each_candidate_once(board):
    board.write()
    assert board.run().returncode == 0
    rows = read_measurements(board.times)
    assert {row.start for row in rows} == {"rotating"}
    found = {row.schedule: row.time_us for row in rows}
    assert found == pytest.approx({f"n-group:width={w}": 96 + 10.25 * w for w in (1, 3, 5)}, rel=1e-3)
    assert (len(board.log("builds")), len(board.log("runs"))) == (3, 15)
    judged = l2sim.confirm(times=board.times)
    assert judged.shapes[0].measured_best == ["n-group:width=1"]
    assert not any("column" in note or "verdict needs" in note for note in judged.notes)


def test_other_tiles_are_timed_on_the_chip_behind_a_board_file(board, tmp_path):
    (tmp_path / "lab.toml").write_text('format = 2\nextends = "910B4"\nname = "my lab"\nlaunch_us = 4\n')
    rows = ["640,1280,1024,128x128x512,128,2,", "640,1280,1024,64x256x128,32,4,"]
    (tmp_path / "cases.csv").write_text("\n".join(["m,n,k,tile,l0_depth,width,time_us", *rows]))
    board.write("--cases", tmp_path / "cases.csv", "--soc", tmp_path / "lab.toml")
    assert board.run("--rounds", 1).returncode == 0
    assert set(board.log("builds")) == {"128x128x128 width=2 cores=20", "64x256x32 width=4 cores=20"}


def test_a_shape_too_large_for_25_sets_of_tensors_gets_fewer_launches(board):
    board.write("-m 128 -n 32768 -k 32768 --soc 910B4 --schedule n-group")
    assert board.run("--rounds", 1).returncode == 0
    assert "--warmup 1 --repeats 8" in read_measurements(board.times)[0].labels["pto_isa"]


def test_a_wrong_product_gets_no_time_and_only_that_row_is_tried_again(board):
    board.write()
    first = board.run("--rounds", 2, BAD_WIDTH="3")
    assert (first.returncode, first.stderr.count("[FAIL]"), board.rounds()) == (1, 1, [2, 0, 2])
    assert board.run("--rounds", 2).stdout.count("Round") == 2
    assert board.rounds() == [2, 2, 2]


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_stopped_script_finishes_its_rounds_and_until_then_there_is_no_verdict(board, name):
    board.write()
    assert "same command" in board.error(HOOK_AT_RUN="5", HOOK=f"kill -{name} $SCRIPT_PID")
    assert sorted(board.rounds()) == [1, 1, 2]
    judged = l2sim.confirm(times=board.times)
    assert judged.verdict == "too noisy to tell"
    assert any("some have 1" in note for note in judged.notes)
    assert board.run().stdout.count("Round") == 11
    assert board.rounds() == [5, 5, 5]


def test_a_time_entered_by_hand_is_kept_and_an_emptied_one_is_taken_again(board):
    board.write()
    board.times.write_text(board.times.read_text().replace("rotating,,", "rotating,77,", 1))
    board.run("--rounds", 2)
    assert (read_measurements(board.times)[0].time_us, board.rounds()) == (77, [0, 2, 2])
    board.times.write_text(re.sub(r"rotating,126\.\d+", "rotating,", board.times.read_text()))
    board.run("--rounds", 1)
    assert board.rounds() == [0, 1, 2]


@pytest.mark.parametrize("run", ["1", "3"])
def test_a_second_copy_is_refused_in_one_line(board, tmp_path, run):
    board.write()
    second = f"{shlex.join(board.command)} 2> {shlex.quote(str(tmp_path / 'second.txt'))}"
    assert board.run("--rounds", 2, HOOK_AT_RUN=run, HOOK=second).returncode == 0
    (line,) = (tmp_path / "second.txt").read_text().splitlines()
    assert "Another copy" in line
    assert (board.rounds(), len(board.log("runs"))) == ([2, 2, 2], 6)


def test_an_edit_made_while_the_script_runs_is_not_overwritten(board):
    board.write()
    edit = f"echo 'my own line' >> {shlex.quote(str(board.times))}"
    assert "was edited" in board.error(HOOK_AT_RUN="2", HOOK=edit)
    assert board.times.read_text().endswith("my own line\n")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("-n 3\n", "-n 3,extra\n", "line 3: it has 15 cells, but the header has 14"),
        (",640,", ",many,", "line 2: 'manyx1280x1024' is not three sizes"),
        (",128x256x256,", ",,", "is not three sizes"),
        ("role,", "m,", "needs one column each"),
        (",", ";", "needs one column each"),
    ],
)
def test_a_damaged_file_is_refused_in_one_line_and_left_alone(board, old, new, cause):
    board.write()
    board.times.write_text(damaged := board.times.read_text().replace(old, new))
    assert cause in board.error()
    assert board.times.read_text() == damaged


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "gbk"])
def test_a_link_a_mode_and_a_users_own_column_are_kept(board, tmp_path, encoding):
    board.write()
    header, first, *others = board.times.read_text().splitlines()
    target = tmp_path / "elsewhere.csv"
    target.write_bytes("\r\n".join([f"{header},remark", f"{first},café", *others, "", ""]).encode(encoding))
    target.chmod(0o640)
    board.times.unlink()
    board.times.symlink_to(target)
    assert board.run("--rounds", 1).returncode == 0
    assert (board.times.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)
    assert ",café,,1,106." in target.read_bytes().decode(encoding)
    assert not list(tmp_path.glob(".*"))


def test_what_the_script_lacks_is_named(board, tmp_path):
    board.write()
    assert "copy it too" in board.error("--candidates", tmp_path / "absent.csv")
    assert "at least 1" in board.error("--rounds", 0)
    shutil.rmtree(board.checkout)
    assert "give pto-isa's checkout" in board.error()


def test_the_finer_of_the_printed_time_and_rate_is_read():
    lines = (
        "  [512x2048x1536] PTO ABt avg=0.035 ms, 91.15 TFLOPS\n"
        "  [512x2048x1536] torch_npu ABt fp16-out avg=0.020 ms, 162.74 TFLOPS\n"
        "  [16x16384x16384] PTO ABt avg=4.321 ms, 1.99 TFLOPS\n"
    )
    assert time_us_in(lines, 512, 1536, 2048) == pytest.approx(35.34, abs=0.01)
    assert time_us_in(lines, 16, 16384, 16384) == pytest.approx(4321)
    with pytest.raises(ValueError, match="no time for this shape"):
        time_us_in(lines, 512, 2048, 1536)


def test_each_candidate_that_is_left_out_has_its_reason(board):
    notes = board.write(f"{SHAPE} --schedule spmd")
    assert "leaves out spmd" in notes
    assert "it has no order spmd" in notes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-m 100", "would not build"),
        ("-m 128 --tile 128x128x128 --set kernel.l0_depth=64", "stepKa"),
        ("-m 128 --set kernel.shuffle_k=true", "cannot have shuffle_k = true"),
        ("-m 128 --set kernel.row_copies=a", "no setting for kernel.row_copies=a"),
        ("-m 128 --bias", "has no bias"),
        ("-m 128 --lda 1024", "takes no row pitch"),
        ("-m 128 --soc 950PR_9589", "is written for A2 and A3"),
        ("-m 128 --set cores=7", "no A2 or A3 chip has 7"),
        ("-m 128 --kernel triton", "has no timing program"),
    ],
)
def test_a_script_that_could_time_nothing_is_refused(cli, tmp_path, flags, cause):
    files = ("--write-candidates", tmp_path / "mine.csv", "--script", tmp_path / "mine.py")
    assert cause in cli.error(f"confirm -n 256 -k 512 {flags} --schedule n-group:width=1", *files)
    assert "write_candidates" in cli.error(f"confirm -n 256 -k 512 {flags} --device cpu", *files[2:])
    assert not list(tmp_path.iterdir())
