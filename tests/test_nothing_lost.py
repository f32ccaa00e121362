"""No output replaces what cannot be made again, and a fault of the machine ends in one line."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import l2sim
from l2sim.files.outputs import write_text

SIZES = "-m 256 -n 512 -k 256"
QUICK = "--engine analytic"
FILES = {
    "in.csv": "m,n,k\n256,512,256\n",
    "times.csv": "format,m,n,k,time_us\n1,256,512,256,9\n1,0,oops,1,\n",
    "kernel_details.csv": "Name,Type,Duration(us)\nmm,MatMulV3,9\n",
    "config.json": '{"model_type": "llama"}',
    "base.toml": 'extends = "910B2"\n',
    "mine.soc.toml": 'extends = "base.toml"\n',
    "order.py": "def rows(m, n):\n    return [divmod(at, n) for at in range(m * n)]\n",
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs its devices, limits and signals")


@pytest.fixture(autouse=True)
def _among_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("link.csv").symlink_to("in.csv")


@pytest.mark.parametrize(
    "command",
    [
        "tune --shapes in.csv --export in.csv",
        "tune --shapes in.csv --export ./link.csv",
        "tune --shapes in.csv --export kernel_details.csv",
        "tune --shapes config.json --tokens 1 --export config.json",
        "tune --shapes in.csv --export times.csv",
        f"tune --shapes in.csv {QUICK} --schedule order.py:rows --export order.py",
        "sweep --shapes in.csv --vary cores=2 --out in.csv",
        f"sweep {SIZES} --vary cores=2 --out a.json --checkpoint a.json",
        f"tune {SIZES} --shortlist times.csv",
        f"tune {SIZES} --soc mine.soc.toml --shortlist mine.csv",
        f"confirm {SIZES} --device cpu --save times.csv",
        f"confirm {SIZES} --write-candidates times.csv",
        f"advise {SIZES} --report times.csv",
        "calibrate times.csv --soc base.toml --output base.toml",
        "calibrate times.csv --soc mine.soc.toml --output base.toml",
    ],
)
def test_an_output_never_replaces_an_input_or_measured_times(cli, command):
    assert "would be lost" in cli.error(command)
    assert {name: Path(name).read_text() for name in FILES} == FILES


def test_nor_does_it_in_the_library():
    tuning = l2sim.tune_shapes("in.csv", engine="analytic")
    sweep = l2sim.sweep("in.csv", {"cores": [2]}, engine="analytic")
    for write in (tuning.export, sweep.save):
        for name in ("in.csv", "times.csv"):
            with pytest.raises(l2sim.InputError, match="would be lost"):
                write(name)


@pytest.mark.parametrize(
    "command",
    [
        f"tune --shapes in.csv {QUICK} --export out.csv",
        f"sweep --shapes in.csv --vary n=256,512 --vary k=256 {QUICK} --out out.csv",
        f"tune {SIZES} {QUICK} --set cores=4 --shortlist out.csv",
    ],
)
def test_a_command_may_replace_its_own_output_until_times_are_added(cli, command):
    assert cli.text(command) == cli.text(command)
    header, first, *_ = Path("out.csv").read_text().splitlines()
    Path("out.csv").write_text(f"{header},measured_us\n{first},12\n")
    assert "holds measured times" in cli.error(command)


@on_linux
def test_a_link_and_a_mode_are_kept():
    Path("real.h").touch(0o600)
    Path("link.h").symlink_to("real.h")
    write_text("link.h", "new")
    assert (Path("link.h").is_symlink(), Path("real.h").read_text()) == (True, "new")
    assert Path("real.h").stat().st_mode & 0o777 == 0o600


def shell(script):
    """The exit status and the lines on standard error."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    script = script.replace("l2sim", f"{sys.executable} -m l2sim")
    ended = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    return ended.returncode, [line for line in ended.stderr.splitlines() if "ompil" not in line]


@on_linux
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("l2sim socs >/dev/full", "cannot write to standard output: No space left"),
        ("l2sim socs 910B2 --json >/dev/full", "cannot write to standard output: No space left"),
        ("l2sim socs >&-", "standard output is closed"),
        (
            f"ulimit -f 6; l2sim sweep {SIZES} {QUICK} --vary cores=1:64 --checkpoint saved",
            "cannot write saved",
        ),
    ],
)
def test_a_full_disk_or_a_closed_terminal_ends_in_one_line(script, words):
    status, (line,) = shell(script)
    assert status in (1, 2)
    assert words in line


def test_running_out_of_memory_ends_in_one_line(cli, monkeypatch):
    monkeypatch.setattr(l2sim, "simulate", lambda *_, **__: bytearray(2**62))
    status, _, errors = cli.run(f"simulate {SIZES}")
    assert (status, errors.count("\n"), "out of memory" in errors) == (1, 1, True)


_DEAF = "while True:\n        try: time.sleep(9)\n        except KeyboardInterrupt: pass"


@on_linux
@pytest.mark.parametrize(
    "work", [_DEAF, "try: time.sleep(99)\n    finally: raise ImportError"], ids=["deaf", "importing"]
)
def test_ctrl_c_ends_the_process_in_silence_whatever_it_is_doing(work):
    code = (
        "import signal, time; from l2sim.cli import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"def work(_):\n    print(flush=True)\n    {work}\nmain._run = work; main.main()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
