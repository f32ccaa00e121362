"""This module defines what l2sim must know of a framework's timing program in order to hand it candidates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from l2sim.base.files.text import PathLike
from l2sim.frameworks.framework import as_bands
from l2sim.problems import Kernel, load_kernel
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.k_splits import KSplit
from l2sim.workloads.gemm import GemmCase

# A kernel may differ from its preset in these settings, and still be timed. A timing program can set the
# tile, and the rest only describe the kernel to the simulator, without changing its code.
_FREE_SETTINGS = ("name", "tile_m", "tile_n", "tile_k", "l0_depth", "setup_us", "sync_cycles")


class TimingProgram(ABC):
    """A program that builds one framework's GEMM kernel and times it on a board.

    Attributes:
        title: What messages call the program.
        column: The column, in the file of candidates, that names each candidate to the program.
        start: What L2 holds when the program times a launch.
        note_without_script: The note for a user who wrote the candidates, but asked for no script.
    """

    title: ClassVar[str]
    column: ClassVar[str]
    start: ClassVar[str]
    note_without_script: ClassVar[str]

    def why_not(self, case: GemmCase) -> str:
        """Say in a sentence why the program cannot time this case, or return "" if it can."""
        if faults := case.build_faults():
            return case.framework.why_not(faults)
        limit = _beyond_a_plain_gemm(case) or self.limit_broken_by(case)
        return f"{self.title} {limit}." if limit else ""

    @abstractmethod
    def limit_broken_by(self, case: GemmCase) -> str:
        """Return the limit of the program that this case breaks, or "" if it breaks none.

        The case is a plain GEMM that the framework can build. The text continues a sentence that begins with
        the program's title, as in "has no kernel with kernel.split_k=2".
        """

    @abstractmethod
    def label(self, case: GemmCase) -> str:
        """Return the cell for `column`. The program must be able to time the case."""

    @abstractmethod
    def script(self, cases: Sequence[GemmCase], path: PathLike, candidates: PathLike) -> str:
        """Return the text of the script, for cases that the program can time.

        The script will be written to `path`, and the file of candidates to `candidates`.
        """


def _beyond_a_plain_gemm(case: GemmCase) -> str:
    if not case.gemm.is_plain:
        return "cannot time a GEMM with batches or groups"
    if isinstance(case.schedule, KSplit):
        return f"has no kernel for {case.schedule.family}"
    return "cannot time a GEMM with a bias" if case.gemm.bias else ""


def settings_changed_from(preset: str, kernel: Kernel) -> str:
    """List the settings, besides the tile, in which a kernel differs from a preset: "kernel.split_k=2"."""
    usual = load_kernel(preset).to_dict()
    return ", ".join(
        f"kernel.{key}={Kernel.lookup(key).kind.show(value)}"
        for key, value in kernel.to_dict().items()
        if key not in _FREE_SETTINGS and value != usual[key]
    )


def band_of(case: GemmCase) -> tuple[int, bool]:
    """Return the width of a banded or row-major order, and whether that width counts columns of tiles."""
    schedule = as_bands(case.grid, case.plan.schedule)
    assert isinstance(schedule, NGroup | MGroup)
    assert schedule.width
    return schedule.width, isinstance(schedule, NGroup)
