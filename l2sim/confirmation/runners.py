"""Candidates as a framework's own timing program takes them: pto-isa's runner, or mstuner_catlass."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

from l2sim.cases.gemm import GemmCase
from l2sim.confirmation import time_pto_isa
from l2sim.errors import InputError
from l2sim.files.text import PathLike, as_path
from l2sim.readers.measurements import Measurement
from l2sim.schedules.bands import MGroup, NGroup, RowMajor
from l2sim.workload import DEFAULT_KERNEL, load_kernel

_CATLASS = "catlass"


def with_runner_labels(row: Measurement, case: GemmCase) -> Measurement:
    """With the width, and what names this candidate to its framework's runner, if that builds it."""
    gemm, kernel, labels = case.gemm, case.kernel, dict(row.labels)
    if (band := _band(case)) is None:
        return row
    width, along_n = band
    if isinstance(case.schedule, NGroup):
        labels["width"] = width
    if kernel.framework == _CATLASS and not case.build_faults():
        l0_tile = f"{kernel.tile_m}x{kernel.tile_n}x{kernel.step_depth}"
        labels["mstuner"] = f"{kernel.tile}_{l0_tile}_swizzle{width}x{along_n:d}"
    elif not _why_pto_isa_cannot(case):
        chip = case.soc.name.removesuffix(" (calibrated)")
        words = ["run.py", "--case", f"m{gemm.m}_n{gemm.n}_k{gemm.k}", "--soc", chip, "--benchmark"]
        labels["pto_isa"] = shlex.join([*words, "--swizzle-count-n", str(width)])
    return replace(row, labels=labels)


def _band(case: GemmCase) -> tuple[int, bool] | None:
    """The width of a zigzag order, and whether it counts columns."""
    schedule = NGroup(case.grid.tiles_n) if isinstance(case.schedule, RowMajor) else case.schedule
    if isinstance(schedule, NGroup | MGroup) and schedule.zigzag and schedule.width:
        return schedule.width, isinstance(schedule, NGroup)
    return None


def _why_pto_isa_cannot(case: GemmCase) -> str:
    if case.kernel != load_kernel(DEFAULT_KERNEL):
        return "pto-isa's runner has no flags for the tile or the kernel's other settings."
    return case.framework.why_not(case.build_faults())


def runner_notes(rows: Sequence[Measurement], has_script: bool) -> list[str]:
    notes = []
    named = [row for row in rows if row.labels.keys() & {"pto_isa", "mstuner"}]
    if any("pto_isa" in row.labels for row in rows):
        if not has_script:
            notes.append(
                "Each --case in the pto_isa column needs an entry of that name and shape in run.py's "
                "CASE_PRESETS. --script FILE.py writes a script that sees to that, and fills in the times."
            )
        if any(row.start != "rotating" for row in rows):
            notes.append(
                "pto-isa's runner rotates its inputs. To time with it, write the file with --start rotating."
            )
    elif named and not has_script:
        notes.append("--script FILE.py writes these candidates as a search space for mstuner_catlass.")
    if has_script and len(named) < len(rows):
        notes.append(f"The script leaves out {len(rows) - len(named)} of the rows, which would not build.")
    return notes


def script_text(
    rows: Sequence[Measurement], cases: Sequence[GemmCase], script: PathLike, candidates: PathLike
) -> str:
    if any("pto_isa" in row.labels for row in rows):
        source = (files(__package__) / "time_pto_isa.py").read_text("utf-8")
        beside = os.path.relpath(as_path(candidates), as_path(script).parent)
        return source.replace(f'"{time_pto_isa.CANDIDATES}"', ascii(beside), 1)
    if swept := [case for row, case in zip(rows, cases, strict=True) if "mstuner" in row.labels]:
        return _search_space(swept)
    first = cases[0]
    reason = first.framework.why_not(first.build_faults()) or _why_pto_isa_cannot(first)
    raise InputError(f"script needs a candidate that pto-isa's runner or CATLASS builds. {reason}")


def _search_space(cases: Sequence[GemmCase]) -> str:
    tiles, swizzles, commands = [], [], []
    for case in cases:
        gemm, kernel = case.gemm, case.kernel
        tiles.append(tuple((kernel.tile_m, kernel.tile_n, k) for k in (kernel.tile_k, kernel.step_depth)))
        swizzles.append(f"Gemm::Block::{case.code().order}")
        sizes, name = f"--m={gemm.m} --n={gemm.n} --k={gemm.k}", f"m{gemm.m}_n{gemm.n}_k{gemm.k}"
        commands.append(f"mstuner_catlass {sizes} --output={name}.csv && l2sim confirm --times {name}.csv")
    lines = [
        "# A search space for CATLASS's tuner, which builds each pair of L1 and L0 tiles with each swizzle.",
        "# Put these lists in place of those of your operator, build it again, and run:",
        *(f"#   {command}" for command in dict.fromkeys(commands)),
        "# The results do not name the chip, so give l2sim --soc too.",
    ]
    lists: dict[str, Sequence[object]] = {"tile_shapes": tiles, "block_swizzle_descriptions": swizzles}
    for name, items in lists.items():
        lines += [f"{name} = [", *(f"    {item!r}," for item in dict.fromkeys(items)), "]"]
    return "\n".join(lines) + "\n"
