"""A launch that was captured from a user's own kernel, by `from_triton` or by any other recorder."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, Protocol

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import write_text
from l2sim.base.files.text import PathLike
from l2sim.base.notes import Note
from l2sim.base.settings.units import format_bytes
from l2sim.base.settings.values import Kind, integer
from l2sim.base.tabular import Frame, frame_of
from l2sim.frameworks.triton import MAX_PROGRAMS, MODELLED_OPTIONS, usual_buffers
from l2sim.hardware import Soc
from l2sim.problems import KernelLike
from l2sim.problems.vector_work import VectorWork
from l2sim.program.capture import CUBE, KINDS, NO_SHAPE, UNITS, VECTORS, Buffers, Recording
from l2sim.program.capture_files import recording_as_data
from l2sim.program.capture_layout import Layout, layout_of
from l2sim.program.capture_lowering import WORKSPACE, CaptureLowering
from l2sim.schedules.bands import RowMajor
from l2sim.schedules.families import ScheduleLike
from l2sim.schedules.plan import Plan
from l2sim.schedules.tasks import TaskGrid, plan_of_tasks
from l2sim.workloads.placement import Launch
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.vary import Vary, parse_vary
from l2sim.workloads.workload import Description, Tilings

MAX_CONFIGS = 512
_BYTES_PER_ROW, _BYTES_PER_PROGRAM = 400, 500
_GROUP = re.compile(r"GROUP_?(SIZE_?)?[MN]|.*SWIZZLE.*", re.IGNORECASE)
_USUAL_GROUPS = (1, 2, 4, 8, 16, 32)
_UNMEASURED = (
    "No Ascend measurement tests a captured kernel. Its copies come from the kernel itself, but its time "
    "rests on l2sim's model of the compiler, so trust the traffic more than the time."
)


def _constant(value: object) -> object:
    """Return a constant's value. Text such as "64" or "false" comes from a range or a list that was typed."""
    if isinstance(value, str) and re.fullmatch(r"-?\d+|true|false", value.lower()):
        return json.loads(value.lower())
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | str):
        raise ValueError
    return value


CONSTANT = Kind("a number, true, false or text", _constant)


class Source(Protocol):
    """What a Capture was made from."""

    @property
    def configs(self) -> list[dict[str, Any]]:
        """The constants of each config of the kernel's autotuner, if it has one."""

    def capture(self, changes: Mapping[str, Any]) -> "Capture":
        """Capture the launch again, with these constants changed."""


@dataclass(frozen=True, init=False)
class Capture:
    """What every program of one launch reads, computes and writes. `from_triton` and `load_capture` make one.

    `simulate`, `sweep`, `tune` and `plot` take it in the place of a Gemm. It holds nothing of any chip.

    Attributes:
        name: The kernel's name.
        grid: The number of programs along each axis.
        constants: The kernel's `tl.constexpr` arguments and its options for the compiler.
        notes: What you should know about the way in which it was captured.
    """

    name: str
    grid: tuple[int, ...]
    constants: Mapping[str, Any] = field(hash=False)
    notes: tuple[str, ...] = field(repr=False, compare=False)
    _digest: str = field(repr=False)

    def __init__(
        self,
        name: str,
        recording: Recording,
        constants: Mapping[str, Any],
        notes: Sequence[str] = (),
        source: Source | None = None,
    ) -> None:
        fields = {"name": name, "grid": recording.grid, "constants": dict(constants), "notes": tuple(notes)}
        vars(self).update(
            fields,
            _digest=recording.digest,
            _recording=recording,
            _source=source,
            _variants={},
            _first_constants=constants,
        )

    def replace(self, **constants: object) -> "Capture":
        """Return the capture of the same launch with other constants, as in `replace(BLOCK_M=64)`.

        Raises InputError if the kernel cannot be captured with them, or if this capture came from a file.
        """
        changes = {name: value for name, value in constants.items() if self.constants.get(name, ...) != value}
        if not changes:
            return self
        variants: dict[str, Capture | InputError] = vars(self)["_variants"]
        if (key := repr(sorted(changes.items()))) not in variants:
            try:
                variants[key] = _source_of(self).capture(changes)
                vars(variants[key])["_first_constants"] = vars(self)["_first_constants"]
            except InputError as error:
                variants[key] = InputError(str(error))
        if isinstance(found := variants[key], InputError):
            raise InputError(str(found))
        return found

    def copies(self, program: int) -> Frame:
        """Return a row for each rectangle of bytes that one program reads or writes.

        Programs are numbered in the order that they start, in which the grid's last axis changes fastest.
        """
        recording = _recording_of(self)
        program = integer(0, prod(self.grid) - 1).parse("program", program)
        return frame_of(
            {
                "tensor": recording.tensors[tensor].name,
                "kind": KINDS[kind],
                "unit": UNITS[recording.steps["unit"][step]],
            }
            | dict(zip(("offset", "rows", "row_bytes", "pitch_bytes"), rectangle, strict=True))
            for step, tensor, kind, *rectangle in recording.copies_of(program).tolist()
        )

    def save(self, path: PathLike) -> None:
        """Write the capture as JSON, which `load_capture` reads without Triton."""
        head = {"name": self.name, "constants": self.constants, "notes": self.notes}
        write_text(
            path, json.dumps(recording_as_data(_recording_of(self), head), separators=(",", ":")) + "\n"
        )

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "grid": self.grid, "constants": self.constants, "sha256": self._digest}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the kernel and its tensors behind. A sweep makes its variants before it sends any away."""
        return vars(self) | {"_source": None}

    def __str__(self) -> str:
        sizes = " x ".join(f"{size:,}" for size in np.trim_zeros(np.array(self.grid) - 1, "b") + 1) or "1"
        return f"{self.name}, {sizes} program{'s' * (prod(self.grid) > 1)}"


def _recording_of(capture: Capture) -> Recording:
    return vars(capture)["_recording"]  # type: ignore[no-any-return]


def _source_of(capture: Capture) -> Source:
    if (source := vars(capture)["_source"]) is None:
        raise InputError(
            f"this capture of {capture.name} was saved without its kernel, so its constants cannot change; "
            "call from_triton again"
        )
    return source  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _OnFixedCores(RowMajor):
    """Each program is given its core in advance, so that a persistent program's tiles stay together."""

    family = "as launched"


@dataclass(frozen=True)
class _AsLaunched(_OnFixedCores):
    """The programs start in order, each on the first core that is free."""

    @property
    def queued(self) -> bool:
        return True


@dataclass(frozen=True)
class CapturedCase(TaskCase):
    """A Capture, set up to run. Its kernel decides the order, so it takes no schedule."""

    key = "capture"
    problem_type = Capture

    work: Capture

    @classmethod
    def of(
        cls, problem: Capture, soc: Soc, schedule: ScheduleLike | None, kernel: KernelLike
    ) -> "CapturedCase":
        return cls(problem, soc, _AsLaunched())

    @classmethod
    def owners(cls, problem: Capture) -> set[str]:
        return {cls.key}

    @classmethod
    def own_settings(cls, problem: Capture) -> list[str]:
        return list(dict.fromkeys([*problem.constants, *MODELLED_OPTIONS]))

    @classmethod
    def restored(cls, record: Mapping[str, Any]) -> None:
        if cls.key in record:
            raise InputError("a sweep's file does not hold the captured kernel; call sweep again")

    @classmethod
    def caveats(cls, problem: Capture, sets_order: bool = True) -> list[str]:
        return [_UNMEASURED, *problem.notes]

    @cached_property
    def _lowering(self) -> CaptureLowering:
        recording, soc = _recording_of(self.work), self.soc
        if recording.uses(VECTORS):
            soc.check_vectors(self.work.name)
        if not recording.uses(CUBE):
            recording = recording.side_by_side(soc.vectors_per_core)
        return CaptureLowering(recording, soc, min(self._wanted_buffers, 2 - self._loses_buffer))

    @property
    def _wanted_buffers(self) -> int:
        multibuffer = _recording_of(self.work).multibuffer
        return usual_buffers(self.soc) if multibuffer is None else 1 + multibuffer

    @property
    def _loses_buffer(self) -> bool:
        """Whether L1 has no room for a second buffer. The compiler then drops it, and gives no warning."""
        return self._wanted_buffers * _recording_of(self.work).buffers.l1_bytes > self.soc.l1_size_bytes

    @cached_property
    def _layout(self) -> Layout:
        return layout_of(self._lowering.recording, self.soc.cores)

    @cached_property
    def grid(self) -> TaskGrid:
        layout = self._layout
        costs = np.zeros((layout.rows.max() + 1, layout.columns.max() + 1), np.int64)
        costs[layout.rows, layout.columns] = 1
        return TaskGrid.of(self.soc, costs)

    @cached_property
    def plan(self) -> Plan:
        _, cores, rows, columns, _ = self._layout
        return plan_of_tasks(
            self.grid, self.schedule if cores is None else _OnFixedCores(), rows, columns, cores
        )

    @property
    def axes(self) -> tuple[str, str]:
        return self._layout.axes

    @property
    def program_bytes(self) -> int:
        recording = self._lowering.recording
        rows = len(recording.steps) + len(recording.copies) + 2 * len(recording.hand_overs)
        return rows * _BYTES_PER_ROW + len(recording.shapes) * _BYTES_PER_PROGRAM

    def lower(self) -> list[Launch]:
        self.check_fit()
        program = self._lowering.program(self.plan, self._layout.items)
        return [Launch.by_use(program, self.plan, self.soc, apart_from=WORKSPACE)]

    def check_fit(self) -> None:
        """Raise InputError if the blocks certainly overflow a buffer of the chip."""
        if overflow := self._overflow(_recording_of(self.work).buffers):
            raise InputError(f"{self.work.name} needs at least {overflow}; use smaller blocks")

    @property
    def doubt_on_fit(self) -> str:
        """A clause that says which buffer the blocks probably overflow, or "" if they probably fit."""
        overflow = self._overflow(_recording_of(self.work).likely_buffers)
        return overflow and f"it probably needs {overflow}"

    def _overflow(self, needs: Buffers) -> str:
        # Beside a cube, the compiler shares each block out among the vector cores.
        soc, is_shared = self.soc, _recording_of(self.work).uses(CUBE)
        rooms = (
            soc.l1_size_bytes,
            soc.l0c_size_bytes,
            soc.ub_size_bytes * (soc.vectors_per_core if is_shared else 1),
        )
        for buffer, needed_bytes, room_bytes in zip(("L1", "L0C", "UB"), needs, rooms, strict=True):
            if needed_bytes > room_bytes:
                needed, room = format_bytes(needed_bytes), format_bytes(room_bytes)
                return f"{needed} of {buffer}, where {soc.name} has {room}"
        return ""

    def writes_less_than(self, other: "CapturedCase") -> bool:
        """Return whether this launch leaves partly unwritten an output that the other one fills."""
        return _recording_of(self.work).writes_less_than(_recording_of(other.work))

    def vector_work(self, start: str) -> VectorWork:
        uses_vectors = _recording_of(self.work).uses(VECTORS)
        return VectorWork(cores=self.plan.block_dim * self.soc.vectors_per_core * uses_vectors)

    def describe(self) -> Description:
        lowering, steps = self._lowering, self._lowering.recording.steps
        padded_m, padded_n, padded_k = lowering.dots.padded_sizes
        return Description(
            operands=dict.fromkeys(lowering.operands),
            schedule=str(self.schedule),
            tiles=int((_recording_of(self.work).shapes != NO_SHAPE).sum()),
            flops=2 * lowering.recording.total(steps["m"] * steps["n"] * steps["k"]),
            padded_flops=2 * lowering.recording.total(padded_m * padded_n * padded_k),
            dtype=lowering.dots.dtype,
        )

    def notes(self) -> list[str]:
        notes = [*self.caveats(self.work), *super().notes()]
        if self.doubt_on_fit:
            notes.append(f"The kernel may not compile, because {self.doubt_on_fit}.")
        if self._loses_buffer:
            notes.append("L1 cannot hold two of the kernel's steps, so its loads do not overlap its dots.")
        if (programs := prod(self.work.grid)) > MAX_PROGRAMS:
            template = "triton-ascend launches at most {most:,} programs, and this grid has {programs:,}."
            notes.append(Note("too-many-programs", template, most=MAX_PROGRAMS, programs=programs))
        return notes

    # ---- Tuning the constants ----

    @property
    def tile_settings(self) -> Mapping[str, Any]:
        return self.work.constants

    @property
    def tile_flags(self) -> str:
        """The constants that differ from those which `from_triton` was given."""
        given = vars(self.work)["_first_constants"]
        changes = (
            f"{name}={value}" for name, value in self.work.constants.items() if given.get(name) != value
        )
        return " ".join(changes) or "as captured"

    def tilings(self, vary: Vary) -> Tilings:
        cases, reasons = [], {}
        for config in self._configs(vary):
            label = " ".join(f"{name}={value}" for name, value in config.items())
            try:
                case = replace(self, work=self.work.replace(**config))
                case.check_fit()
                if case.doubt_on_fit and not self.doubt_on_fit:
                    raise InputError(case.doubt_on_fit)
                if case.writes_less_than(self):
                    raise InputError(
                        "it leaves part of an output unwritten, so the grid may have to depend on it"
                    )
                cases.append(case)
            except InputError as error:
                reasons[label] = str(error).splitlines()[-1]
        first = next((f"{label}, because {reason}" for label, reason in reasons.items()), "")
        if not cases:
            raise InputError(f"none of the constants can run, such as {first}")
        template = "{count:,} of the {total:,} sets of constants were left out, such as {first}."
        left_out = Note(
            "constants-left-out", template, count=len(reasons), total=len(cases) + len(reasons), first=first
        )
        return Tilings(cases, [left_out] if reasons else [])

    def _configs(self, vary: Vary) -> list[dict[str, Any]]:
        """Return the constants to try: those of `vary`, or else the autotuner's, or else the usual groups."""
        names, configs = self.own_settings(self.work), _source_of(self.work).configs
        if not vary and len(configs) > 1:
            return configs
        vary = vary or {name: _USUAL_GROUPS for name in names if _GROUP.fullmatch(name)}
        if not vary:
            raise InputError(
                f"{self.work.name} decides its own order, so say which of its constants to try, as in "
                f"vary={{'BLOCK': [64, 128]}}. Its constants are {', '.join(names)}"
            )
        values = parse_vary(vary, names, lambda _: CONSTANT)
        if (count := prod(map(len, values.values()))) > MAX_CONFIGS:
            raise InputError(f"vary makes {count:,} sets of constants; the limit is {MAX_CONFIGS}")
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
