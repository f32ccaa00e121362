"""Time l2sim's candidates with pto-isa's runner, and fill in their file for `l2sim confirm --times`.

    python THIS_SCRIPT PTO_ISA_CHECKOUT

It needs only Python, and changes nothing of pto-isa's. Rows that have a time already are left as they are.
"""

from __future__ import annotations

import argparse
import ast
import copy
import csv
import os
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

CANDIDATES = "candidates.csv"  # from this script's folder
RUNNER = "kernels/python/gemm/run.py"
PRESETS = "CASE_PRESETS"
AS_THE_RUNNER = "--as-the-runner"
KNOWN_SIZES = ((5632, 1536, 6144), (512, 1536, 2048))  # presets whose M, N and K all differ
NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"


def resized(preset: Any, sizes: list[int]) -> Any:
    """A copy with these sizes, whether it is a mapping, a sequence or a record. None if it hides its own."""
    is_sequence = isinstance(preset, (tuple, list))
    fields = dict(enumerate(preset) if is_sequence else getattr(preset, "__dict__", preset))
    values, names = list(fields.values()), [str(key).lower() for key in getattr(preset, "_fields", fields)]
    known = next((own for own in KNOWN_SIZES if all(values.count(size) == 1 for size in own)), ())
    places = [*map(names.index, "mnk")] if set("mnk") <= set(names) else [*map(values.index, known)]
    if not places:
        return None
    fields.update({list(fields)[place]: sizes[axis] for axis, place in enumerate(places)})
    if is_sequence:
        return getattr(preset, "_make", type(preset))(fields.values())
    own = copy.copy(preset)
    getattr(own, "__dict__", own).update(fields)
    return own


def be_the_runner(shape: str, runner: str, *flags: str) -> None:
    """Run it with one more preset, since it has no flags for sizes."""

    def add_case(presets: dict[str, Any]) -> None:
        sizes = list(map(int, shape.split("x")))
        case = next(filter(None, (resized(preset, sizes) for preset in presets.values())), None)
        if case is None:
            sys.exit(f"cannot find M, N and K in any entry of {PRESETS}")
        presets[flags[flags.index("--case") + 1]] = case

    tree = ast.parse(Path(runner).read_bytes(), runner)
    for place, statement in enumerate(tree.body):
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        if any(getattr(target, "id", "") == PRESETS for target in targets):
            tree.body[place + 1 : place + 1] = ast.parse(f"_add_case({PRESETS})").body
            break
    else:
        sys.exit(f"{runner} does not define {PRESETS}")
    sys.argv, sys.path[0] = [runner, *flags], os.path.dirname(runner)
    module = sys.modules["__main__"] = type(sys)("__main__")
    vars(module).update(__file__=runner, _add_case=add_case)
    exec(compile(tree, runner, "exec", dont_inherit=True), vars(module))


def time_in(output: str, flops: int) -> float:
    """In microseconds. The runner times torch.matmul too, and its TFLOPS have more digits than its time."""
    ours = re.sub(r"(torch|baseline|reference).*", "", output.lower())

    def figures(unit: str) -> set[float]:
        named = re.findall(rf"(?<![a-z]){unit}\)? *[=:] *{NUMBER}", ours)
        return set(map(float, named or re.findall(rf"{NUMBER} *{unit}\b", ours))) - {0}

    times_us = {1e3 * time for time in figures("ms")} or figures("us")
    from_rates_us = {flops / rate / 1e6 for rate in figures("tflop/?s")}
    if len(times_us) > 1 or len(from_rates_us) > 1 or not times_us | from_rates_us:
        raise ValueError("its output does not have just one time")
    time_us = min(from_rates_us or times_us)
    if any(abs(printed - time_us) > 0.5 + 0.02 * time_us for printed in times_us):
        raise ValueError("its time and its TFLOPS are not those of this shape")
    return time_us


def time_row(row: dict[str, str], runner: Path) -> float:
    m, n, k = (int(row[side]) for side in "mnk")
    command = [sys.executable, os.path.abspath(__file__), AS_THE_RUNNER, f"{m}x{n}x{k}", str(runner)]
    command += shlex.split(row["pto_isa"])[1:]
    run = subprocess.run(command, cwd=runner.parent, capture_output=True, text=True, errors="replace")
    try:
        if run.returncode:
            raise ValueError(f"it ended with status {run.returncode}")
        return time_in(run.stdout, 2 * m * n * k)
    except ValueError as error:
        raise ValueError(f"{error}. It printed:\n{(run.stdout + run.stderr)[-2000:]}") from None


def save(path: Path, rows: list[dict[str, str]]) -> None:
    scratch = path.with_name(f".{path.name}.new")
    with scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({**rows[0], "noise": ""}))
        writer.writeheader()
        writer.writerows(rows)
    scratch.replace(path)


def fill_in(path: Path, runner: Path, rounds: int) -> int:
    """Each round takes the rows in a new order, so that drift favours none. Returns how many failed."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if not (rows and {"m", "n", "k", "time_us", "pto_isa"} <= rows[0].keys()):
        sys.exit(f"{path} is not as `l2sim confirm --write-candidates` wrote it")
    wanted = [place for place, row in enumerate(rows) if row["pto_isa"] and not row["time_us"]]
    taken_us: dict[int, list[float]] = {place: [] for place in wanted}
    for turn in range(rounds):
        for place in random.Random(turn).sample(list(taken_us), len(taken_us)):
            row, times_us = rows[place], taken_us[place]
            try:
                times_us.append(time_row(row, runner))
            except ValueError as error:
                print(f"No time from {row['pto_isa']}: {error}", file=sys.stderr)
                del taken_us[place]
                continue
            row["time_us"] = f"{median(times_us):.3f}"
            row["noise"] = f"{(max(times_us) - min(times_us)) / 2 / median(times_us):.4f}" if turn else ""
            save(path, rows)
            print(f"Round {turn + 1}: {times_us[-1]:.1f} us from {row['pto_isa']}", flush=True)
    return len(wanted) - len(taken_us)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pto_isa", nargs="?", default=".", type=Path, help="its checkout, or its run.py")
    parser.add_argument("--candidates", default=Path(__file__).parent / CANDIDATES, type=Path)
    parser.add_argument("--rounds", default=3, type=int, choices=range(1, 100), metavar="N")
    given = parser.parse_args()
    places = (given.pto_isa, given.pto_isa / RUNNER, given.pto_isa / "run.py")
    runner = next((place.resolve() for place in places if place.is_file()), None)
    if runner is None:
        parser.error(f"{given.pto_isa} has no {RUNNER}; give pto-isa's checkout")
    if not given.candidates.is_file():
        parser.error(f"there is no {given.candidates}; copy it too, or give --candidates")
    failed = fill_in(given.candidates, runner, given.rounds)
    print(f"Now run: l2sim confirm --times {shlex.quote(str(given.candidates))}")
    sys.exit(f"The runner failed on {failed} of the rows." if failed else 0)


if __name__ == "__main__":
    be_the_runner(*sys.argv[2:]) if sys.argv[1:2] == [AS_THE_RUNNER] else main()
