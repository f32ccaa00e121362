"""Presents a Plan as lists that people and other programs can read. `l2sim.order` returns these."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.hardware import Soc
from l2sim.program.lowering import lower
from l2sim.program.passes import split_off_passes
from l2sim.program.program import Phase
from l2sim.program.tensors import OPERANDS, SIDES, WORKSPACE, C
from l2sim.schedules.aswt import Aswt
from l2sim.schedules.k_splits import KSplit
from l2sim.schedules.plan import Items, Plan, sub_tiled

MAX_LISTED_ACCESSES = 2**21


@dataclass(frozen=True)
class TileOrder(Tabular):
    """The tiles that each core computes, in order. Only a simulation can say how the cores interleave."""

    _plan: Plan
    _soc: Soc

    @property
    def schedule(self) -> str:
        """The order, with every parameter spelt out."""
        return str(self._plan.schedule)

    @property
    def columns(self) -> list[str]:
        """The names of the numbers in each entry of `cores`."""
        columns = ["group", "m", "n"]
        if isinstance(self._plan.schedule, Aswt):
            columns += ["row_begin", "row_end", "col_begin", "col_end"]
        if (
            self._plan.gemm.group_depths
            or self._plan.kernel.split_k != 1
            or isinstance(self._plan.schedule, KSplit)
        ):
            columns += ["k_begin", "k_end"]
        return columns

    @property
    def cores(self) -> list[list[list[int]]]:
        """For each core, the list of its items. Each item is a list of the numbers that `columns` names.

        Under split-K, the column `group` also counts the slices, and is slice * groups + group.
        """
        plan, items = self._plan, self._plan.items
        items = items._replace(group=items.k_slice * len(plan.gemm.groups.rows) + items.group)
        entries = np.stack([getattr(items, column) for column in self.columns], axis=1)
        return [entries[items.core == core].tolist() for core in range(plan.cores)]

    @property
    def notes(self) -> list[str]:
        """Sentences on what the launch does that the listing does not show."""
        kernel = self._plan.kernel
        unlisted = {
            "Split-K's reduction follows these tiles, and is not listed.": self._plan.slices > 1,
            "Any adding or converting of partial sums by the vector cores is not listed.": self._plan.cuts_k,
            "Any pass over C that kernel.separate adds after these tiles is not listed.": kernel.separate,
            "kernel.offsets moves the tensors in memory, which changes nothing here.": any(kernel.offsets),
            "Each load under kernel.row_copies is listed whole, not row by row.": kernel.row_copies,
        }
        return [note for note, applies in unlisted.items() if applies]

    def accesses(self) -> list[list[list[Any]]]:
        """Return each core's loads and stores, each as `[tensor, row_begin, row_end, col_begin, col_end]`.

        A is M x K and B is K x N here, however they are stored. `notes` says what is not listed. Raises
        InputError if there are more than 2,097,152.
        """
        plan, _ = split_off_passes(sub_tiled(self._plan, self._soc))
        phase = lower(plan, self._soc).phases[0]
        if phase.transfer_count > MAX_LISTED_ACCESSES:
            raise InputError(
                f"there are {phase.transfer_count:,} accesses; at most {MAX_LISTED_ACCESSES:,} are listed"
            )
        return [_accesses_of(plan.items, phase, core) for core in range(plan.cores)]

    def to_dict(self) -> dict[str, Any]:
        return {"schedule": self.schedule, "cores": self.cores}

    def to_frame(self) -> Frame:
        """Return one row for each item, with its `core` and its `turn` on that core."""
        return frame_of(
            {"core": core, "turn": turn, **dict(zip(self.columns, entry, strict=True))}
            for core, entries in enumerate(self.cores)
            for turn, entry in enumerate(entries)
        )


@dataclass(frozen=True)
class TaskOrder(TileOrder):
    """The tasks of attention, or the items of a TiledKernel, that each core runs.

    `work` describes the work in words, and `axes` says what the columns `m` and `n` count.
    """

    work: str
    axes: tuple[str, str]
    _notes: tuple[str, ...]

    @property
    def columns(self) -> list[str]:
        return ["group", "m", "n"]

    @property
    def notes(self) -> list[str]:
        queued = ["Each task goes to the first free core. The list assumes that all take equally long."]
        return [*self._notes, *(queued if self._plan.queued else [])]

    def accesses(self) -> list[list[list[Any]]]:
        raise InputError("accesses are listed only for a GEMM; a trace of the simulation has every transfer")


def _accesses_of(items: Items, phase: Phase, core: int) -> list[list[Any]]:
    """Return one core's accesses. Under `preload`, a store is listed after the next item's first panels."""
    listed: list[list[Any]] = []
    deferred: list[list[Any]] = []
    for item in phase.items_of(core):
        shape = phase.shapes[phase.items[item]["shape_index"]]
        loads = phase.transfers[phase.loads_of(item)]
        entries = [_entry(items, item, load) for load in loads]
        k_offsets = loads["k_offset"][shape["lead_loads"] :]
        first_panel = shape["lead_loads"] + (k_offsets == k_offsets[0]).sum()
        store = [_entry(items, item, phase.transfers[shape["store"]])]
        listed += entries[:first_panel] + deferred + entries[first_panel:]
        if phase.pipeline.preload:
            deferred = store
        else:
            listed += store
    return listed + deferred


def _entry(items: Items, item: int, transfer: Any) -> list[Any]:
    """Return a transfer as its tensor's name and its ranges of rows and columns, in elements."""
    operand = int(transfer["operand"])
    rows = [items.row_begin[item], items.row_end[item]]
    columns = [items.col_begin[item], items.col_end[item]]
    k_begin = items.k_begin[item] + transfer["k_offset"]
    depth = [k_begin, k_begin + transfer["k_depth"]]
    if operand in SIDES["a"]:
        columns = depth
    elif operand not in (C, WORKSPACE):
        rows = depth if operand in SIDES["b"] else [0, 1]
    return [OPERANDS[operand], *map(int, rows + columns)]
