"""This module writes candidates as commands for pto-isa's runner, kernels/python/gemm/run.py.

The script that runs those commands on the board is a copy of `time_pto_isa.py`.

The runner builds only plain fp16 GEMMs of whole tiles, on A2 and A3 chips. It has no flags for the shape or
the tile, so the script adds each candidate to its CASE_PRESETS in memory. Each candidate is built once, in a
folder under the runner's case_builds. Every launch has its own tensors, so the start is "rotating".
"""

import os
import shlex
from collections.abc import Sequence
from importlib.resources import files

from l2sim.base.files.text import PathLike, as_path
from l2sim.base.settings.units import format_bytes
from l2sim.hardware import Soc
from l2sim.hardware.presets import ascend_presets
from l2sim.measuring.confirmation.timing_program import TimingProgram, band_of, settings_changed_from
from l2sim.workloads.bounds import distinct_bytes
from l2sim.workloads.gemm import GemmCase

# The runner gives each launch tensors of its own, and allocates them all at once.
_USUAL_LAUNCHES = 25
_LAUNCHES_PER_WARM_UP = 5
_FEWEST_LAUNCHES = 2
# pto-isa's largest preset takes 19 GiB, and the smallest A2 card has 32 GiB.
_TENSOR_BUDGET_BYTES = 20 * 2**30


class PtoIsaRunner(TimingProgram):
    title = "pto-isa's runner"
    column = "pto_isa"
    start = "rotating"
    note_without_script = (
        "To time these rows with pto-isa's run.py, add --script FILE.py. You then get a script that runs "
        "each row and fills in its time, so you need not edit run.py's CASE_PRESETS. The rows then use "
        "--start rotating, which means new input tensors for each launch, as in run.py."
    )

    def limit_broken_by(self, case: GemmCase) -> str:
        if not cann_name(case.soc):
            return f"launches all of a chip's cores, and no A2 or A3 chip has {case.soc.cores}"
        if changed := settings_changed_from("pto", case.kernel):
            return f"has no setting for {changed}"
        if _launches_that_fit(case) < _FEWEST_LAUNCHES:
            return f"would need over {format_bytes(_TENSOR_BUDGET_BYTES)} for two sets of these tensors"
        return ""

    def label(self, case: GemmCase) -> str:
        gemm, (width, _) = case.gemm, band_of(case)
        # The runner keeps one build for each name, so a name that two candidates shared would be rebuilt.
        name = f"m{gemm.m}_n{gemm.n}_k{gemm.k}_tile{case.kernel.tile}_width{width}"
        words = ["run.py", "--case", name, "--soc", cann_name(case.soc), "--benchmark"]
        if (launches := _launches_that_fit(case)) < _USUAL_LAUNCHES:
            warm_up = max(1, launches // _LAUNCHES_PER_WARM_UP)
            words += ["--warmup", str(warm_up), "--repeats", str(launches - warm_up)]
        # The runner overwrites any width in a preset, so only this flag sets it.
        return shlex.join([*words, "--swizzle-count-n", str(width)])

    def script(self, cases: Sequence[GemmCase], path: PathLike, candidates: PathLike) -> str:
        source = (files(__package__) / "time_pto_isa.py").read_text("utf-8")
        relative_path = os.path.relpath(as_path(candidates), as_path(path).parent)
        return source.replace('"candidates.csv"', ascii(relative_path), 1)


def _launches_that_fit(case: GemmCase) -> int:
    """Return how many launches can each have their own tensors within the budget of device memory."""
    return _TENSOR_BUDGET_BYTES // sum(distinct_bytes(case.gemm).values())


def cann_name(soc: Soc) -> str:
    """Return CANN's name for a chip, or "" if no A2 or A3 chip has its number of cores.

    A board file may have any name, so this takes a preset with as many cores: the one that the board's name
    mentions, or else the one that shares most of its settings. A near miss does no harm. Once the runner is
    given a width, it reads only the number of cores from CANN's file for that name.
    """
    settings = soc.to_dict()

    def likeness(preset: Soc) -> tuple[bool, int]:
        shared = sum(value == settings[key] for key, value in preset.to_dict().items())
        return preset.name in soc.name.split(), shared

    presets = [chip for chip in ascend_presets() if (chip.family, chip.cores) == ("a2", soc.cores)]
    return max(presets, key=likeness).name if presets else ""
