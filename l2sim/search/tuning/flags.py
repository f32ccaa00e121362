"""Writes the command-line flags that turn one case into another."""

import shlex
from collections.abc import Mapping

from l2sim.base.settings.fields import Settings
from l2sim.frameworks.defaults import with_defaults
from l2sim.problems import Gemm
from l2sim.problems.kernel import PLAIN, Kernel
from l2sim.schedules.schedule import Schedule
from l2sim.workloads.gemm import GemmCase

_TILE_KEYS = ("tile_m", "tile_n", "tile_k")
_KERNEL_FLAGS = ("tile", "split_k", "bypass")


def flags_between(base: GemmCase, case: GemmCase) -> str:
    """Return what to append to an `advise` command to make it give `case`. `base` has the kernel as typed."""
    changes = _kernel_changes(base.kernel, case)
    words = _long_flags(_changes(base.gemm, case.gemm)) + _kernel_flags(changes)
    if case.schedule != base.schedule:
        words += ["--schedule", str(case.schedule)]
    # A separate bias implies a bias, which must outlast the pass.
    if case.gemm.bias and case.kernel.separate != base.kernel.separate:
        words.append("--bias")
    return shlex.join(words + _long_flags({key: changes[key] for key in PLAIN if key in changes}))


def flags_of(case: GemmCase, given: Kernel, gemm: Gemm | None = None, with_tile: bool = False) -> str:
    """Return what selects this case, on a command line that has the kernel `given` and the problem `gemm`.

    The tile is named if it differs, or `with_tile`.
    """
    of_gemm = _changes(gemm or case.gemm, case.gemm)
    of_kernel = _kernel_changes(given, case, with_tile and not case.kernel.chosen_by)
    # Preloading selects another of CATLASS's examples, which has another layout by default.
    if "preload" in of_kernel:
        of_gemm["b_layout"] = str(case.gemm.b_layout)
    words = _long_flags(of_gemm) + _kernel_flags(of_kernel)
    return f"{shlex.join(words)} {schedule_flags(case.schedule)}".lstrip()


def schedule_flags(schedule: Schedule) -> str:
    return shlex.join(["--schedule", str(schedule)])


def _kernel_changes(given: Kernel, case: GemmCase, with_tile: bool = False) -> dict[str, str]:
    """Return the settings to state. They are added in turn, since one can move the defaults of others."""
    changes = {"tile": case.kernel.tile} if with_tile else {}

    def completed() -> Kernel:
        return with_defaults(case.gemm, given.replace(**changes), case.soc, case.schedule)[1]

    while differing := _changes(completed(), case.kernel):
        changes |= {"tile": case.kernel.tile} if differing.keys() & _TILE_KEYS else differing
    return changes


def _kernel_flags(changes: Mapping[str, str]) -> list[str]:
    words = _long_flags({key: changes[key] for key in _KERNEL_FLAGS if key in changes})
    for key, value in changes.items():
        if key not in (*_KERNEL_FLAGS, *PLAIN):
            words += ["--set", f"kernel.{key}={value}"]
    return words


def _changes(before: Settings, after: Settings) -> dict[str, str]:
    old = before.to_dict()
    return {key: _as_typed(value) for key, value in after.to_dict().items() if value != old[key]}


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return str(value).lower()


def _long_flags(changes: Mapping[str, str]) -> list[str]:
    return [word for key, value in changes.items() for word in (f"--{key.replace('_', '-')}", value)]
