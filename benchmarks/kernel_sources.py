"""Read the matmuls in checkouts of CATLASS, pto-isa and tilelang-ascend, simulate each, and patch its order.

    python benchmarks/kernel_sources.py ~/catlass ~/pto-isa ~/tilelang-ascend

A checkout is recognised by its files. The sources are chosen by their paths alone, with the patterns below. A
source works if it is read and simulated without a change. Its order is then changed, and the patch is applied
to a copy with both `git apply` and `patch -p1`. Nothing in a checkout is written or run.
"""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from harness import ROOT, parser_for, print_columns, report

import l2sim

# Each framework has a folder that marks its checkout, the patterns of its sources, and a test of their paths.
CHECKOUTS = {
    "CATLASS": ("include/catlass", ["examples/[0-9]*/*.cpp"], r"examples/\d+_[^/]*(matmul|gemm)"),
    "pto-isa": (
        "include/pto",
        ["kernels/**/*.cpp", "kernels/**/*.py", "demos/baseline/**/*.cpp", "demos/torch_jit/**/*.cpp"],
        r"/[^/]*(gemm|matmul)[^/]*(?<!comm)_(kernel|custom|builder)\.|/gemm_kernel\.",
    ),
    "tilelang-ascend": ("examples/gemm", ["examples/**/*.py"], r"/(?!test_)[^/]*(gemm|matmul)[^/]*$"),
}
SIZES = {"m": 1024, "n": 2048, "k": 512}
# CATLASS's small matmul refuses any problem that has more tiles than cores, or more than one panel.
SMALL_SIZES = {"m": 512, "n": 1024, "k": 256}


def sources_in(checkout):
    """Return the framework of a checkout, and its matmuls."""
    for name, (mark, patterns, pattern) in CHECKOUTS.items():
        if (checkout / mark).exists():
            paths = {path for each in patterns for path in checkout.glob(each)}
            return name, sorted(
                path for path in paths if re.search(pattern, path.relative_to(checkout).as_posix())
            )
    raise SystemExit(f"{checkout} is no checkout of {' or '.join(CHECKOUTS)}")


def read(path):
    """Read a source with its own sizes, or with `SIZES` if it has none."""
    with contextlib.suppress(l2sim.InputError):
        source = l2sim.read_kernel(path)
        if source.gemm:
            return source
    return l2sim.read_kernel(path, **(SMALL_SIZES if "small" in path.name else SIZES))


def try_patch(source):
    """Give the source another width, and say whether both tools apply the patch with that result."""
    order = re.sub(r"width=\d+", "width=2", str(source.schedule)).replace("row-major", "n-group:width=2")
    try:
        patch = source.patch(SimpleNamespace(kernel=source.kernel, schedule=order))
    except l2sim.InputError:
        return "refused"
    if not patch.diff:
        return "no width"
    for command in (["git", "apply"], ["patch", "-p1"]):
        with TemporaryDirectory() as folder:
            copy = Path(folder, Path(source.path).resolve().relative_to(Path(patch.folder).resolve()))
            shutil.copytree(Path(source.path).parent, copy.parent, dirs_exist_ok=True)
            done = subprocess.run(command, input=patch.diff, cwd=folder, capture_output=True)
            if done.returncode or str(read(copy).schedule) != order:
                return f"{command[0]} FAILED"
    return "applies"


def trial(path):
    """Return whether the source works, what was read or why nothing was, what was ignored, and its patch."""
    try:
        source = read(path)
        time_us = l2sim.simulate(source.gemm, source.soc, source.schedule, kernel=source.kernel).time_us
    except l2sim.InputError as error:
        return "no", str(error).removeprefix(f"{path}: "), "", ""
    found = f"{source.gemm}, {source.kernel.tile}, {source.schedule}: {time_us:,.1f} us"
    return "yes", found, ", ".join(source.ignored), try_patch(source)


def main(arguments=None):
    parser = parser_for(__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, help="folders that hold the frameworks' sources")
    options = parser.parse_args(arguments)
    if not (options.small or options.checkouts):
        parser.error("name at least one checkout")
    cases = ROOT / "tests" / "cases" / "kernel_sources"
    groups = [(cases, "The tests' own", sorted(cases.glob("*.cpp"))[:1])] if options.small else []
    totals = []
    for folder, name, paths in groups or [(each, *sources_in(each)) for each in options.checkouts]:
        rows = [(path.relative_to(folder), *trial(path)) for path in paths]
        print_columns(
            ("Source", "Works", "Patch", "Ignored", "Reading or cause"),
            [(*r[:2], r[4], r[3], r[2]) for r in rows],
        )
        working, patched = sum(row[1] == "yes" for row in rows), sum(row[4] == "applies" for row in rows)
        totals.append((name, len(rows), f"{working} ({working / len(rows):.0%})", patched))
    headers = "Framework", "Sources", "Read and simulated", "Width patched"
    report(options, "kernel_sources", "kernel_sources.py CHECKOUT...", headers, totals)


if __name__ == "__main__":
    main()
