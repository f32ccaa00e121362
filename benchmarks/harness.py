"""What every benchmark shares: the options --small and --store, and one way to print and store a table.

A stored table is a CSV file in results/. Its first lines say how it was made:

    # command: python benchmarks/sweeps.py
    # model revision: 4
    # machine: AMD EPYC, 2 cores, Python 3.11 and Numba 0.68
    Engine,Points,Seconds,CPU seconds
    analytic,"10,000",3.0,5.4

Only a table of times has the line on the machine. `stored_tables.py` prints these files into the manual.
"""

import argparse
import csv
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from l2sim.base.files.outputs import write_table
from l2sim.base.version import MODEL_REVISION

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"


def parser_for(docstring):
    """Return a parser that has --small and --store. A benchmark adds its other arguments."""
    parser = argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawTextHelpFormatter)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--small", action="store_true", help="run on a tiny input, to check that the code works"
    )
    mode.add_argument("--store", action="store_true", help="replace the results that the repository keeps")
    return parser


def pool_for(options, workers=None):
    """Return a pool of processes. A small run stays in this process, where it starts sooner."""
    return ThreadPoolExecutor(1) if options.small else ProcessPoolExecutor(workers)


def report(options, name, command, headers, rows, timed=False):
    """Print a table, and with --store save it as results/NAME.csv.

    `command` is the script with the arguments that decide the table, such as "dispatch.py catlass". Set
    `timed` if the figures depend on the machine. The manual shows the headers and the cells as they are.
    """
    rows = [[str(cell) for cell in row] for row in rows]
    print_columns(headers, rows)
    if options.store:
        about = {"command": f"python benchmarks/{command}", "model revision": MODEL_REVISION}
        write_result(name, about | ({"machine": describe_machine()} if timed else {}), headers, rows)


def print_columns(headers, rows):
    lines = [[str(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(flush=True)


def describe_machine():
    # These are imported late, because they would add to the peak memory that whole_process.py measures.
    from l2sim_kernels.host_system import processor_name

    from l2sim.running.executors import host_cores

    python, numba = "{}.{}".format(*sys.version_info), version("numba").rpartition(".")[0]
    return f"{processor_name()}, {host_cores()} cores, Python {python} and Numba {numba}"


def write_result(name, about, headers, rows):
    with (RESULTS / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        file.writelines(f"# {key}: {value}\n" for key, value in about.items())
        csv.writer(file, lineterminator="\n").writerows([headers, *rows])


def read_result(name):
    """Return what a stored table says about itself, its headers and its rows."""
    lines = (RESULTS / f"{name}.csv").read_text(encoding="utf-8").splitlines()
    about = {}
    while lines[0].startswith("# "):
        key, _, about[key] = lines.pop(0).removeprefix("# ").partition(": ")
    headers, *rows = csv.reader(lines)
    return about, headers, rows


@contextmanager
def overwriting(path):
    """Yield a scratch path, and copy that file over `path` if the block succeeds.

    l2sim's writers refuse to replace a file that they did not write on this machine, and that includes
    every file of a fresh clone. Use this only for files that git keeps.
    """
    with TemporaryDirectory() as folder:
        yield (scratch := Path(folder, path.name))
        shutil.copyfile(scratch, path)


def report_records(options, path, records):
    """With --store, save these dictionaries as a CSV file. Print them too if they are few."""
    if len(records) <= 20:
        columns = list(dict.fromkeys(key for record in records for key in record))
        print_columns(columns, ([record.get(key, "") for key in columns] for record in records))
    if options.store:
        with overwriting(path) as scratch:
            write_table(scratch, records)
