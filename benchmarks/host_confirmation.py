"""Find whether the predicted ranking of tile orders holds on this machine's CPU.

Each run is `l2sim confirm --device cpu --threads N` on three shapes. It is taken once, and kept whatever it
shows. --store saves the runs in validation/runs/.
"""

import shutil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import ROOT, parser_for, report
from l2sim_kernels.host_system import last_level_cache

import l2sim
from l2sim.base.settings.units import format_bytes

FOLDER = ROOT / "validation" / "runs"
RUNS = {1: "host-1-thread.csv", 2: "host-2-threads.csv"}
HEADERS = (
    *("Threads", "Verdict", "Slowest order / fastest", "Noise", "Rank correlation"),
    *("Time lost to the best order", "Pairs in the right order", "Usable cache"),
)
# A small run borrows a stored fit of the host, since making one takes many timings.
SMALL = {
    "shapes": l2sim.Gemm(m=16, n=24, k=4096, dtype="fp32"),
    "schedules": ["n-group:width=2", "n-group:width=6", "m-group:width=3"],
    "soc": FOLDER / "host-1-thread.soc.toml",
    "rounds": 5,
}


def span(values, form):
    """Return the least and the greatest of the values, or one value if those print alike."""
    values = sorted(value for value in values if value is not None)
    return " to ".join(dict.fromkeys(format(value, form) for value in values[:1] + values[-1:]))


def cells(threads, result):
    shapes = result.shapes
    times_us = [[row.measured_us for row in shape.candidates] for shape in shapes]
    right, wrong = (sum(shape.pairs[word] for shape in shapes) for word in ("right", "wrong"))
    return (
        threads,
        result.verdict,
        span((max(times) / min(times) for times in times_us), ".2f"),
        span((median(row.noise for row in shape.candidates) for shape in shapes), ".1%"),
        span((shape.spearman for shape in shapes), ".2f"),
        span((shape.regret for shape in shapes), ".1%"),
        f"{right} of {right + wrong}",
        f"{format_bytes(result.soc.l2_size_bytes)} of {format_bytes(last_level_cache().size_bytes)}",
    )


def main(argv=None):
    options, rows = parser_for(__doc__).parse_args(argv), []
    most_threads, settings = (1, SMALL) if options.small else (len(last_level_cache().cpus), {})
    with TemporaryDirectory() as scratch:
        for threads, name in list(RUNS.items())[:most_threads]:
            result = l2sim.confirm(device="cpu", threads=threads, save=Path(scratch, name), **settings)
            share = min(shape.core_share for shape in result.shapes)
            print(f"{result.device_name}: the run had the cores to itself {share:.0%} of the time.")
            rows.append(cells(threads, result))
        for path in Path(scratch).glob("host-*") if options.store else ():
            shutil.copyfile(path, FOLDER / path.name)
    report(options, "host_confirmation", "host_confirmation.py", HEADERS, rows, timed=True)


if __name__ == "__main__":
    main()
