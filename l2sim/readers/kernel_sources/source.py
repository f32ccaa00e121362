"""`read_kernel`, and the `KernelSource` that it returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike, as_path, located
from l2sim.frameworks.defaults import framework_of, with_defaults
from l2sim.frameworks.framework import CHIP
from l2sim.frameworks.upstream import A2, A5
from l2sim.hardware import DEFAULT_SOC, Soc, SocLike, load_soc
from l2sim.problems import Gemm, Kernel, ceil_div, load_kernel
from l2sim.problems.kernel import Written, check_fit, sub_tile
from l2sim.readers.kernel_sources.choosing import Chooser
from l2sim.readers.kernel_sources.patches import Patch, Setup, patch_for
from l2sim.readers.kernel_sources.reading import Reading
from l2sim.readers.kernel_sources.values import Files
from l2sim.schedules.families import ScheduleLike, as_schedule, parse_schedule
from l2sim.schedules.schedule import Grid, Schedule
from l2sim.schedules.spmd import Spmd

DEFAULT_950 = "Ascend950PR_9599"
_FAMILY_NAMES = {A2: "A2 and A3", A5: "the 950"}
_GROUPED_AXES = {"group_rows": "m", "group_depths": "k"}
_STAND_IN_SIZE = (
    4096  # A size that nobody has given stands at this while the kernel's defaults are filled in.
)
# These settings of a kernel describe what no source states, so a patch is not expected to write them.
_DESCRIPTIVE = ("setup_us", "sync_cycles", "offsets", "separate", "row_copies", "epilogue_passes")


class _Advised(Protocol):
    """A kernel and an order, such as the `recommended` of a Ranking."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def schedule(self) -> str: ...


@dataclass(frozen=True)
class KernelSource:
    """A kernel as its source has it, with the caller's changes.

    Attributes:
        path: The source.
        soc: The chip.
        problem: The settings of the Gemm that the source or the caller gave.
        kernel: The kernel, for the argument `kernel` of `simulate`, `tune` and `advise`.
        schedule: The order, for their argument `schedule`.
        read: What the source says. Its keys are `file`, `framework`, `architecture` and `epilogue`, then
            `tile` and `schedule`, and the names of the settings of a Gemm and a Kernel.
        ignored: For each thing in the source that is not simulated as it is written, the reason.
    """

    path: str
    soc: Soc = field(repr=False)
    problem: Mapping[str, Any]
    kernel: Kernel = field(repr=False)
    schedule: Schedule
    read: Mapping[str, Any] = field(repr=False)
    ignored: Mapping[str, str]
    _reader: "_Reader" = field(repr=False, compare=False)

    @property
    def gemm(self) -> Gemm:
        """The problem. Raises InputError if neither the source nor the caller gave its sizes."""
        grouped = [axis for key, axis in _GROUPED_AXES.items() if key in self.problem]
        if missing := [axis for axis in "mnk" if axis not in (*self.problem, *grouped)]:
            flags = " ".join(f"-{axis} {_STAND_IN_SIZE}" for axis in missing)
            raise InputError(
                f"{self.path} does not fix {', '.join(missing).upper()}; give sizes, such as {flags}"
            )
        return Gemm.from_keys(self.problem)

    def patch(self, choice: _Advised) -> Patch:
        """Return the edits that turn the source into `choice`, such as the `recommended` of a Ranking.

        The Patch has `diff`, the bytes of a unified diff, and `changes`, its edits in words. Both are empty
        if the source already is that kernel. `save(path)` writes the diff. The source is never changed.

        Raises InputError if no change of the source's numbers gives exactly that kernel.
        """
        is_same = choice.schedule == str(self.schedule)
        wanted = Setup(
            self.gemm, choice.kernel, self.schedule if is_same else parse_schedule(choice.schedule), self.soc
        )
        with located(f"cannot patch {self.path}"):
            return self._reader.patch(wanted)

    def to_dict(self) -> dict[str, Any]:
        """Return `read` and `ignored`."""
        return {"read": dict(self.read), "ignored": dict(self.ignored)}


def read_kernel(
    path: PathLike,
    soc: SocLike | None = None,
    *,
    schedule: ScheduleLike | None = None,
    kernel: Mapping[str, object] | None = None,
    **problem: Any,
) -> KernelSource:
    """Read a matmul from its source in CATLASS, pto-isa or TileLang. The source is parsed and never run.

    For example, with `source = read_kernel("matmul.cpp", m=1024, n=7168, k=8192)`, tune it with
    `tune(source.gemm, source.soc, kernel=source.kernel, schedule=source.schedule)`, and pass the Ranking's
    `recommended` to `source.patch`.

    Args:
        path: A C++ or Python file. Headers that it includes from its own folder are read too.
        soc: The chip, as in `simulate`. The default is Ascend910B2, or Ascend950PR_9599 if the source is
            written for the 950.
        schedule: An order to use in place of the source's.
        kernel: Settings of the kernel to use in place of the source's, such as {"tile": "128x128x256"}.
        **problem: Arguments of `Gemm`, which replace what the source says. The sizes also decide any branch
            of the source that depends on them.

    Returns:
        A KernelSource, with `gemm`, `kernel`, `schedule` and `soc`, and with what was `read` and `ignored`.

    Raises:
        InputError: The file cannot be read, has no matmul, or has one that l2sim cannot model, or a value
            that decides the kernel is known only at run time.
    """
    given = {
        key: Gemm.lookup(key).kind.parse(key, value) for key, value in problem.items() if value is not None
    }
    reader = _Reader(os.fspath(as_path(path)), load_soc(soc or DEFAULT_SOC), given, dict(kernel or {}))
    reader.files.text_of(reader.path)
    with located(os.fspath(path)):
        if soc is None and reader.readings(reader.files)[1].family == A5:
            reader = replace(reader, soc=load_soc(DEFAULT_950))
        own, reading = reader.readings(reader.files, tries_macros=True)
        setup = reader.setup(own, reading, reader.changes)
    read, ignored = _described(reader.path, reading, own), dict(reading.ignored)
    if schedule is not None:
        ignored.pop("order", None)
    order = setup.schedule if schedule is None else as_schedule(schedule)
    settings = _problem_of(reading, given)
    used = settings | setup.kernel.to_dict() | {"tile": setup.kernel.tile, "schedule": str(order)}
    stated = {*given, *reader.changes, *(["schedule"] if schedule is not None else [])}
    for key in (key for key in read if key in stated and used.get(key) != read[key]):
        ignored[key] = "You gave another value, which is used instead."
    return KernelSource(os.fspath(path), reader.soc, settings, setup.kernel, order, read, ignored, reader)


@dataclass(frozen=True)
class _Reader:
    """Turns a source, or an edited copy of it, into a kernel for one chip and problem."""

    path: str
    soc: Soc
    given: Mapping[str, Any]
    changes: Mapping[str, object]
    files: Files = field(default_factory=Files)

    def readings(self, files: Files, tries_macros: bool = False) -> tuple[Reading, Reading]:
        return Chooser(files, self.path, self.soc, self.given).readings(tries_macros)

    def setup(self, own: Reading, reading: Reading, changes: Mapping[str, object]) -> Setup:
        """Return what to simulate. `own` is the reading with the source's own sizes."""
        gemm, soc = _gemm_of(_problem_of(reading, self.given)), self.soc
        self._fit_to_chip(own, reading)
        preset = load_kernel(reading.framework, **reading.settings)
        kernel = (
            with_defaults(gemm, preset, soc)[1] if "l0_depth" not in reading.settings else preset.completed()
        )
        if kernel.split_k == "auto" and reading.family == A5:
            # On the 950, CATLASS's split-K kernel has a rule of its own.
            slices = soc.cores // Grid.largest(gemm, kernel, soc).tiles or 2
            kernel = kernel.replace(split_k=min(slices, ceil_div(gemm.k, kernel.tile_k)))
        l0_sides = [knob.number.value for knob in reading.knobs if knob.key in ("l0_m", "l0_n")]
        if l0_sides == list(sub_tile(gemm, kernel, soc)):
            reading.ignored.pop("L0 tile", None)
        written = Written(os.path.basename(self.path), self._waived(own, reading, kernel))
        kernel = replace(kernel, written=written).replace(**changes)
        if "architecture" in reading.ignored:
            with located(f"it is written for {_FAMILY_NAMES[str(reading.family)]}"):
                check_fit(gemm, kernel, soc)
        return Setup(gemm, kernel, reading.schedule, soc, reading.ignored)

    def _fit_to_chip(self, own: Reading, reading: Reading) -> None:
        """Drop what the source fixes for another chip or another size, and say so."""
        soc, cores = self.soc, reading.settings.get("block_dim")
        if reading.family not in (None, soc.family):
            reading.ignored["architecture"] = (
                f"It is written for {_FAMILY_NAMES[str(reading.family)]}, and is simulated as if it had been "
                f"ported to {soc.name} with the same tile and order."
            )
        if lacks_cores := isinstance(cores, int) and cores > soc.cores:
            del reading.settings["block_dim"]
            reading.ignored["block_dim"] = f"It launches {cores} cores, and {soc.name} has {soc.cores}."
        is_resized = any(own.sizes.get(axis) != reading.sizes.get(axis) for axis in "mn")
        if isinstance(reading.schedule, Spmd) and (lacks_cores or is_resized):
            reading.schedule = Spmd(inner=reading.schedule.inner)
            reading.ignored["singleCoreM and singleCoreN"] = (
                "They are for other sizes or cores, so C is split as evenly as possible."
            )
        if reading.groups and not self.given.keys() & {"batch", *_GROUPED_AXES}:
            what = "The batch is" if reading.groups == "batch" else "The groups are"
            flag = reading.groups.replace("_", "-")
            reading.ignored[reading.groups] = f"{what} set at run time, so one is simulated. Give --{flag}."

    def _waived(self, own: Reading, reading: Reading, kernel: Kernel) -> frozenset[str]:
        """Return the rules of the framework's usual kernel that this one breaks, and builds without.

        CATLASS's rules on sizes are those of its library, so they bind every kernel.
        """
        gemm = _gemm_of(_problem_of(reading, self.given))
        sizes = {axis: size.value for axis, size in own.sizes.items() if size.value and gemm.is_plain}
        grid = Grid.largest(gemm.replace(**sizes, lda=None, ldb=None, ldc=None), kernel, self.soc)
        framework = framework_of(gemm, kernel, self.soc, reading.schedule)
        faults = framework.faults(grid, reading.schedule).keys()
        binding = framework.size_faults(grid).keys() if kernel.framework == "catlass" else ()
        return frozenset({*faults, CHIP}.difference(binding))

    def patch(self, wanted: Setup) -> Patch:
        descriptive = {key: value for key, value in self.changes.items() if key in _DESCRIPTIVE}

        def read_again(files: Files) -> Setup:
            return self.setup(*self.readings(files), descriptive)

        own, reading = self.readings(self.files)
        current = self.setup(own, reading, descriptive)
        if "architecture" in reading.ignored:
            raise InputError(
                f"it is written for {_FAMILY_NAMES[str(reading.family)]}, and not for {self.soc.name}"
            )
        has = Gemm.from_keys({"m": 1, "n": 1, "k": 1} | reading.problem)
        for key in ("dtype", "output_dtype", "a_layout", "b_layout", "weights"):
            if getattr(has, key) != getattr(wanted.gemm, key):
                raise InputError(
                    f"its {key} is {getattr(has, key)}, and the advice is for {getattr(wanted.gemm, key)}; "
                    "a patch changes only the order, the tile and the stages"
                )
        if not (wanted.gemm.is_plain or reading.groups or "batch" in reading.sizes):
            raise InputError(
                "it multiplies one pair of matrices, and the advice is for a batch or for groups"
            )
        patch = patch_for(self.files, reading, current, wanted, read_again)
        if patch.diff and own.sizes != reading.sizes:
            is_retiled = wanted.kernel.tile != current.kernel.tile
            note = f"The source keeps its own sizes{', which the new tile may not divide' * is_retiled}."
            return replace(patch, notes=(*patch.notes, note))
        return patch


def _problem_of(reading: Reading, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the Gemm: the source's, and in their place any that were given."""
    problem = {axis: size.value for axis, size in reading.sizes.items() if size.value} | reading.problem
    if given.get("dtype", problem["dtype"]) != problem["dtype"]:
        del problem["out_dtype"]
    for key, axis in _GROUPED_AXES.items():
        if key in given:
            problem = {name: value for name, value in problem.items() if name not in (axis, "batch")}
    problem |= given
    grouped = _GROUPED_AXES.get(reading.groups)
    if grouped in problem and not problem.keys() & {"batch", *_GROUPED_AXES}:
        problem[reading.groups] = (problem.pop(grouped),)
    return problem


def _gemm_of(problem: Mapping[str, Any]) -> Gemm:
    grouped = [axis for key, axis in _GROUPED_AXES.items() if key in problem]
    if missing := {axis: _STAND_IN_SIZE for axis in "mnk" if axis not in (*problem, *grouped)}:
        problem = {key: value for key, value in problem.items() if not key.startswith("ld")}
    return Gemm.from_keys({**missing, **problem})


def _described(path: str, reading: Reading, own: Reading) -> dict[str, Any]:
    settings = {
        key: value for key, value in reading.settings.items() if not (key.endswith("_ratio") and value == 1)
    }
    if "l0_depth" in settings:
        settings["l0_depth"] = min(settings["l0_depth"], settings["tile_k"])
    tile = "x".join(str(settings.pop(f"tile_{axis}")) for axis in "mnk")
    return {
        "file": path,
        "framework": reading.title,
        **({"architecture": _FAMILY_NAMES[reading.family]} if reading.family else {}),
        **{axis: size.value for axis, size in own.sizes.items() if size.value},
        **reading.problem,
        "tile": tile,
        **settings,
        **({} if "order" in reading.ignored else {"schedule": str(reading.schedule)}),
        "epilogue": reading.epilogue,
    }
