"""No output replaces what cannot be made again, and a fault of the machine ends in one line."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from internals import check_writable, replacing, write_text

import l2sim

SIZES = "-m 256 -n 512 -k 256"
QUICK = "--engine analytic"
FILES = {
    "in.csv": "m,n,k\n256,512,256\n",
    "ranged.csv": "m,n,k\n1:8,512,256\n",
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


def test_a_library_call_never_replaces_an_input_or_measured_times():
    tuning = l2sim.tune_shapes("in.csv", engine="analytic")
    sweep = l2sim.sweep("in.csv", {"cores": [2]}, engine="analytic")
    for write in (tuning.export, sweep.save):
        for name in ("in.csv", "times.csv"):
            with pytest.raises(l2sim.InputError, match="would be lost"):
                write(name)


OUTPUTS = [
    *(f"tune --shapes in.csv {QUICK} --export out.{suffix}" for suffix in ("csv", "json", "py", "h")),
    *(f"tune -m 1:8 -n 512 -k 256 {QUICK} --export out.{suffix}" for suffix in ("csv", "json", "py", "h")),
    f"tune --shapes ranged.csv {QUICK} --export out.csv",
    *(f"sweep {SIZES} --vary n=256,512 {QUICK} --out out.{suffix}" for suffix in ("csv", "json", "parquet")),
    f"tune {SIZES} {QUICK} --set cores=4 --shortlist out.csv",
    "confirm -m 256 -n 1024 -k 512 --write-candidates runs.csv --script out.py",
    f"advise {SIZES} --report out.md",
    *(f"simulate {SIZES} --line-trace out.{suffix}" for suffix in ("csv", "bin")),
    *(f"simulate {SIZES} --trace out.{suffix}" for suffix in ("json", "json.gz")),
    *(f"simulate {SIZES} --plot out.{suffix}" for suffix in ("png", "svg")),
]


@pytest.mark.slow
@pytest.mark.parametrize("command", OUTPUTS)
def test_a_command_replaces_its_own_output_in_silence_but_never_a_users_file(cli, caplog, command):
    output = Path(command.split()[-1])
    output.write_text("address\n4096\n")
    assert f"{output} would be lost" in cli.error(command)
    assert output.read_text() == "address\n4096\n"
    output.unlink()
    first = cli.text(command)
    caplog.clear()
    assert (cli.run(command), caplog.text) == ((0, first, ""), "")
    edited = output.read_bytes()[:-1] + b"#"
    output.write_bytes(edited)
    assert f"{output} would be lost" in cli.error(command)
    assert output.read_bytes() == edited


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"sweep {SIZES} --vary cores=2 --out out.csv", "out.csv.inputs.json"),
        (f"tune {SIZES} --set cores=4 --shortlist out.csv", "out.soc.toml"),
    ],
)
def test_a_users_file_beside_an_output_is_found_before_the_work(cli, command, name):
    Path(name).write_text("mine")
    before = sorted(os.listdir())
    assert f"{name} would be lost" in cli.error(command)
    assert sorted(os.listdir()) == before


@pytest.mark.usefixtures("stand_in_devices")
def test_times_that_l2sim_measured_are_kept_from_later_commands(cli):
    # This saves the file again after each round, so it must be allowed to replace its own times.
    cli.text(f"confirm {SIZES} --device stand-in --rounds 5 --schedule row-major --save run.csv")
    assert "holds measured times" in cli.error(f"tune {SIZES} --shortlist run.csv")


def test_a_file_that_the_user_saves_during_the_work_is_kept():
    def write():
        with replacing("out.h") as scratch:
            scratch.write_text("l2sim's")
            Path("out.h").write_text("mine")

    with pytest.raises(l2sim.InputError, match="would be lost"):
        write()
    assert Path("out.h").read_text() == "mine"


@pytest.mark.parametrize("has_attributes", [True, False])
@pytest.mark.parametrize("size_bytes", [3, 65 * 2**20], ids=["hashed", "too large to hash"])
def test_an_edit_is_noticed_on_any_file_system_and_at_any_size(monkeypatch, has_attributes, size_bytes):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def fill(path, text):
        path.write_text(text)
        os.truncate(path, size_bytes)

    if not has_attributes:
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    for text in ("one", "two"):
        with replacing("out.h") as scratch:
            fill(scratch, text)
    assert has_attributes or Path(".out.h.l2sim").exists()
    later = Path("out.h").stat().st_mtime + 5
    fill(Path("out.h"), "six")
    os.utime("out.h", (later, later))
    with pytest.raises(l2sim.InputError, match="would be lost"):
        check_writable("out.h")


@on_linux
def test_a_link_and_a_mode_are_kept():
    Path("real.h").touch(0o600)
    Path("link.h").symlink_to("real.h")
    write_text("link.h", "new")
    assert (Path("link.h").is_symlink(), Path("real.h").read_text()) == (True, "new")
    assert Path("real.h").stat().st_mode & 0o777 == 0o600


def shell(script):
    """Run a script in bash, and return its exit status and its lines of standard error."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    script = script.replace("l2sim", f"{sys.executable} -m l2sim")
    ended = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    # Whether there is a notice about compiling depends on what earlier runs left in the cache.
    return ended.returncode, [line for line in ended.stderr.splitlines() if "compil" not in line.lower()]


@pytest.mark.slow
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


# This is what the process does when the signal comes. Two of them swallow or replace KeyboardInterrupt.
_WORKS = {
    "waiting": "time.sleep(99)",
    "deaf": "while True:\n            try: time.sleep(9)\n            except KeyboardInterrupt: pass",
    "importing": "try: time.sleep(99)\n        finally: raise ImportError",
}


@contextmanager
def writing_process(work, hangup="SIG_DFL"):
    """Yield the command's process once it has begun to write a file, and has gone on to `work`."""
    code = (
        "import signal, time; from l2sim.cli import main; from l2sim.base.files.outputs import replacing\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"signal.signal(signal.SIGHUP, signal.{hangup})\n"
        "def work(_):\n    with replacing('out.bin') as scratch:\n"
        f"        scratch.write_text('half'); print(flush=True)\n        {work}\n"
        "main._run = work; main.main()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        yield process


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("work", _WORKS)
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_a_signal_ends_the_process_in_silence_and_leaves_no_partial_file(work, name, status):
    before = sorted(os.listdir())
    with writing_process(_WORKS[work]) as process:
        assert len(os.listdir()) == len(before) + 1
        process.send_signal(getattr(signal, name))
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", status)
    assert sorted(os.listdir()) == before


@on_linux
def test_under_nohup_a_hangup_is_still_ignored():
    with writing_process("input()", hangup="SIG_IGN") as process:
        process.send_signal(signal.SIGHUP)
        process.communicate(b"\n", timeout=60)
    assert (process.returncode, Path("out.bin").read_text()) == (0, "half")
