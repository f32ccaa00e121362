"""Time l2sim's candidates with pto-isa's runner, and fill in their file for `l2sim confirm --times`.

    python THIS_SCRIPT PTO_ISA_CHECKOUT

Take this script and the CSV of candidates to the board. Use the Python in which pto-isa's
kernels/python/gemm/run.py works; l2sim is not needed. The script edits no file of pto-isa's. It saves each
time as it comes, so if it is stopped, the same command finishes the work.
"""

from __future__ import annotations

import argparse
import csv
import fcntl
import importlib
import io
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import IO, Any

CANDIDATES = "candidates.csv"  # This path is relative to the script's folder.
RUNNER = "kernels/python/gemm/run.py"
AS_THE_RUNNER = "--as-the-runner"  # The script passes this to the copy of itself that times one row.
ROUNDS = 5  # l2sim gives no verdict on fewer.
STEPS_PER_PANEL = 4  # pto-isa builds no other value of stepKa and stepKb.
NEEDED_COLUMNS = ("m", "n", "k", "tile", "time_us", "pto_isa")
ADDED_COLUMNS = ("noise", "rounds", "each_round_us")
BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet may have saved the file in another encoding. Its bytes are then written back unchanged.
TEXT_FILE: dict[str, Any] = {"newline": "", "encoding": "utf-8", "errors": "surrogateescape"}

Row = dict[str, str]


def be_the_runner(runner_path: str, shape: str, tile: str, *flags: str) -> None:
    """Run pto-isa's runner with one more preset, since it has no flags for the shape or the tile."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(runner_path).parent))
    runner: Any = importlib.import_module(Path(runner_path).stem)
    (m, n, k), (tile_m, tile_n, tile_k) = sizes_in(shape), sizes_in(tile)
    build = {"m": m, "k": k, "n": n, "baseM": tile_m, "baseK": tile_k // STEPS_PER_PANEL, "baseN": tile_n}
    runner.CASE_PRESETS[flags[flags.index("--case") + 1]] = {
        "description": "A candidate of l2sim's.",
        "build": {**build, "stepKa": STEPS_PER_PANEL, "stepKb": STEPS_PER_PANEL},
    }
    chip_folder = folder_of_chip_files() or runner.platform_config_dir()
    runner.platform_config_dir = lambda: chip_folder
    sys.argv = [runner_path, *flags]
    sys.exit(runner.main())


def folder_of_chip_files() -> Path | None:
    """Find CANN's ini files on any host. The runner itself looks only where they lie on an ARM host."""
    roots = filter(None, map(os.getenv, ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")))
    folders = (folder for root in roots for folder in sorted(Path(root).glob("*-linux/data/platform_config")))
    return next(folders, None)


def sizes_in(text: str) -> list[int]:
    """Return the three sizes in a text such as "128x256x256", or raise ValueError."""
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", text):
        raise ValueError(f"{text!r} is not three sizes")
    return list(map(int, text.split("x")))


def shape_of(row: Row) -> str:
    return "x".join(row[side] for side in "mnk")


def time_us_in(output: str, m: int, n: int, k: int) -> float:
    """Read the kernel's mean time from the runner's output, or raise ValueError.

    The runner rounds the time to a microsecond and the rate to 0.01 TFLOPS. The finer of the two is used.
    """
    found = re.search(rf"\[{m}x{k}x{n}\] PTO ABt avg=([\d.]+) ms, ([\d.]+) TFLOPS", output)
    if not found:
        raise ValueError("the runner printed no time for this shape")
    time_us, tflops = 1e3 * float(found[1]), float(found[2])
    rate_is_finer = 100 * tflops > time_us
    return 2 * m * n * k / tflops / 1e6 if rate_is_finer else time_us


def time_row(row: Row, runner: Path) -> float:
    """Time one candidate in a process of its own, or raise ValueError with the end of what that printed."""
    command = [sys.executable, os.path.abspath(__file__), AS_THE_RUNNER, str(runner), shape_of(row)]
    command += [row["tile"], *shlex.split(row["pto_isa"])[1:]]
    run = subprocess.run(command, cwd=runner.parent, capture_output=True, text=True, errors="replace")
    try:
        if run.returncode:
            raise ValueError(f"the runner ended with status {run.returncode}")
        return time_us_in(run.stdout, *sizes_in(shape_of(row)))
    except ValueError as error:
        raise ValueError(f"{error}. It printed:\n{(run.stdout + run.stderr)[-2000:]}") from None


class CandidateFile:
    """The CSV of candidates. It stays locked against other copies of this script until the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()  # Saving replaces the file, and must not replace a link to it.
        self._locked: IO[str] = self.path.open("r+", **TEXT_FILE)
        if not (try_to_lock(self._locked) and self._is_in_place()):
            sys.exit(f"Another copy of this script is filling in {path}. Wait for it, or stop it.")
        self._text = self._locked.read()
        lines = csv.reader(io.StringIO(self._text.lstrip(BYTE_ORDER_MARK), newline=""))
        header = next(lines, [])
        if len(set(header)) < len(header) or not set(NEEDED_COLUMNS) <= set(header):
            sys.exit(f"{path} needs one column each of {', '.join(NEEDED_COLUMNS)}, as l2sim wrote it.")
        self._columns = list(dict.fromkeys([*header, *ADDED_COLUMNS]))
        try:
            self.rows = [self._checked_row(header, cells) for cells in lines if cells]
        except (ValueError, csv.Error) as error:
            sys.exit(f"{path}, line {lines.line_num}: {error}.")

    def _checked_row(self, header: list[str], cells: list[str]) -> Row:
        if len(cells) > len(header):
            raise ValueError(f"it has {len(cells)} cells, but the header has {len(header)}")
        row = dict(zip_longest(self._columns, cells, fillvalue=""))
        if row["pto_isa"]:
            # Each of these raises ValueError if its cells cannot be read.
            sizes_in(shape_of(row))
            sizes_in(row["tile"])
            round_times_us(row)
        return row

    def _is_in_place(self) -> bool:
        """Return whether the path still names the file that is locked. Saving puts a new file there."""
        return os.path.samestat(os.fstat(self._locked.fileno()), self.path.stat())

    def save(self) -> None:
        """Write the file whole or not at all. The new file is locked before it takes the old one's place."""
        self._locked.seek(0)
        if not self._is_in_place() or self._locked.read() != self._text:
            sys.exit(f"{self.path} was edited while the script ran. Run the script again to go on from it.")
        text = io.StringIO()
        text.write(BYTE_ORDER_MARK if self._text.startswith(BYTE_ORDER_MARK) else "")
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.path.parent) as folder:
            scratch = Path(folder, "partial.csv")
            new = scratch.open("w+", **TEXT_FILE)
            try_to_lock(new)
            new.write(text.getvalue())
            new.flush()
            shutil.copymode(self.path, scratch)
            scratch.replace(self.path)
        self._locked.close()
        self._locked, self._text = new, text.getvalue()


def try_to_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def round_times_us(row: Row) -> list[float]:
    """Return the times that this script has taken for a row. Emptying `time_us` discards them."""
    return list(map(float, row["each_round_us"].split())) if row["time_us"] else []


def add_time(row: Row, time_us: float) -> None:
    """Add one round's time to the row, and update the row's median, noise and number of rounds."""
    times_us = [*round_times_us(row), time_us]
    median_us, half_range_us = median(times_us), (max(times_us) - min(times_us)) / 2
    row["time_us"] = f"{median_us:.3f}"
    row["noise"] = f"{half_range_us / median_us:.4f}" if len(times_us) > 1 else ""
    row["rounds"] = str(len(times_us))
    row["each_round_us"] = " ".join(f"{each_us:.3f}" for each_us in times_us)


def fill_in(candidates: CandidateFile, runner: Path, rounds: int) -> int:
    """Time each row until it has `rounds` times, and return how many rows failed.

    Each round takes the rows in a new order, so that drift favours none. A time entered by hand is kept.
    """
    rows = [row for row in candidates.rows if row["pto_isa"] and (row["each_round_us"] or not row["time_us"])]
    failed: list[Row] = []
    for done in range(rounds):
        for row in random.Random(done).sample(rows, len(rows)):
            if len(round_times_us(row)) > done or row in failed:
                continue
            try:
                time_us = time_row(row, runner)
            except ValueError as error:
                print(f"No time from {row['pto_isa']}: {error}", file=sys.stderr)
                failed.append(row)
                continue
            add_time(row, time_us)
            candidates.save()
            print(f"Round {done + 1} of {rounds}: {time_us:.1f} us from {row['pto_isa']}", flush=True)
    return len(failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pto_isa", nargs="?", default=".", type=Path, help="pto-isa's checkout or run.py")
    parser.add_argument(
        "--candidates", default=Path(__file__).parent / CANDIDATES, type=Path, help="the CSV of candidates"
    )
    parser.add_argument(
        "--rounds", default=ROUNDS, type=int, help=f"how often to time each row (default: {ROUNDS})"
    )
    given = parser.parse_args()
    places = (given.pto_isa, given.pto_isa / RUNNER, given.pto_isa / "run.py")
    runner = next((place.resolve() for place in places if place.is_file()), None)
    if runner is None:
        sys.exit(f"{given.pto_isa} has no {RUNNER}; give pto-isa's checkout.")
    if not given.candidates.is_file():
        sys.exit(f"There is no {given.candidates}; copy it too, or give --candidates.")
    if given.rounds < 1:
        sys.exit(f"--rounds is {given.rounds}; it must be at least 1.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, this stops the runner too.
    try:
        failed = fill_in(CandidateFile(given.candidates), runner, given.rounds)
    except KeyboardInterrupt:
        sys.exit("Stopped. The times so far are saved, and the same command finishes the rounds.")
    except OSError as error:
        sys.exit(f"Cannot update {given.candidates}: {error.strerror}.")
    if failed:
        sys.exit(f"The runner failed on {failed} of the rows. The same command tries those again.")
    print(f"Now run: l2sim confirm --times {shlex.quote(str(given.candidates))}")


if __name__ == "__main__":
    if sys.argv[1:2] == [AS_THE_RUNNER]:
        be_the_runner(*sys.argv[2:])
    else:
        main()
