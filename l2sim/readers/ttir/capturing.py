"""`from_triton`, which makes a Capture of one launch of a Triton kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.notes import Note
from l2sim.base.settings.values import SWITCH, integer, optional
from l2sim.frameworks.triton import MODELLED_OPTIONS
from l2sim.problems import Ints
from l2sim.program.capture import MAX_PROGRAMS, MAX_TENSORS, CapturedTensor, Recording
from l2sim.readers.ttir.arguments import Launch, bind, configs_of
from l2sim.readers.ttir.blocks import TooManyPrograms
from l2sim.readers.ttir.compiling import compile_launch
from l2sim.readers.ttir.contents import StoresMatter
from l2sim.readers.ttir.dataflow import Dataflow
from l2sim.readers.ttir.evaluating import Evaluation, Programs, ProgramsWait
from l2sim.readers.ttir.parsing import Operation, parse
from l2sim.readers.ttir.recording import Footprints, Recorder
from l2sim.readers.ttir.steps import Tables
from l2sim.readers.ttir.units import Actions
from l2sim.schedules.schedule import positions_in_runs
from l2sim.workloads.captured import Capture

_MOST_AT_ONCE = 2**14
_WORKSPACE_SLOTS = 4  # This is the default of BiShengIR's option --set-workspace-multibuffer.
# These do not change the code that triton-ascend makes.
_IDLE_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "stream")


def from_triton(kernel: Any, grid: Any, /, *args: Any, **constants: Any) -> Capture:
    """Capture one launch of a Triton kernel, with this grid and these arguments, without running it.

    It needs stock Triton or triton-ascend, but no device. A kernel with `@triton.autotune` takes any
    constants that you leave out from its first config.

    Args:
        kernel: A function with `@triton.jit`, and perhaps with `@triton.autotune` or `@triton.heuristics`.
        grid: A tuple of up to three sizes, or a function that makes one from the kernel's arguments.
        *args: The kernel's arguments. A tensor may be an `l2sim.Tensor`, a torch tensor on any device, or a
            NumPy array. Its values are read only if an address or a branch depends on them.
        **constants: Arguments by name, and options for the compiler, such as `multibuffer=False`.

    Returns:
        The work, which `simulate`, `sweep`, `tune` and `plot` take.

    Raises:
        InputError: If Triton cannot compile the kernel, if the launch is too large, or if l2sim cannot follow
            an operation. The message then names that operation and its line of source.
    """
    if find_spec("triton") is None:
        raise InputError("from_triton needs Triton; install l2sim with its extra triton, or with npu")
    return _Source(kernel, grid, args, constants, {}).capture({})


@dataclass(frozen=True, eq=False)
class _Source:
    """The arguments of `from_triton`, with which a Capture is made again for other constants."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    keywords: Mapping[str, Any]
    changes: Mapping[str, Any]

    @property
    def configs(self) -> list[dict[str, Any]]:
        return configs_of(self.kernel)

    def capture(self, changes: Mapping[str, Any]) -> Capture:
        first_config, changes = next(iter(self.configs), {}), {**self.changes, **changes}
        launch = bind(self.kernel, self.grid, self.args, first_config | dict(self.keywords), changes)
        if prod(launch.grid) > MAX_PROGRAMS:
            raise InputError(f"the grid has {prod(launch.grid):,} programs; the limit is {MAX_PROGRAMS:,}")
        if len(launch.storages) > MAX_TENSORS:
            raise InputError(f"the kernel takes {len(launch.storages)} tensors; the limit is {MAX_TENSORS}")
        recording, notes = _record(launch)
        if ignored := [name for name in launch.options if name not in (*MODELLED_OPTIONS, *_IDLE_OPTIONS)]:
            template = "l2sim does not model the compiler's option {options}, so the time ignores it."
            notes.append(Note("ignored-options", template, options=" or ".join(ignored)))
        return Capture(
            launch.function.fn.__name__, recording, launch.constants, notes, replace(self, changes=changes)
        )


def _record(launch: Launch) -> tuple[Recording, list[str]]:
    """Evaluate every program, and return what they do, with notes on anything doubtful."""
    text, arguments = compile_launch(launch)
    dataflow = Dataflow(parse(text))
    actions = Actions(dataflow)
    new_evaluation = partial(Evaluation, launch, arguments, dataflow, actions)
    at_once, carried_out, has_lock = _MOST_AT_ONCE, set[Operation](), False
    while True:
        try:
            return _evaluate(partial(new_evaluation, carried_out, has_lock), at_once)
        except TooManyPrograms:
            at_once = max(1, at_once // 8)
        except ProgramsWait:
            has_lock = True
        except StoresMatter as raised:
            carried_out = carried_out | raised.stores


def _batches(count: int, at_once: int) -> list[Ints]:
    return np.split(np.arange(count), range(at_once, count, at_once))


def _items(evaluation: Evaluation, at_once: int) -> tuple[Ints, Ints]:
    """Return each item's program, and its turn of the tile loop.

    Without such a loop, an item is a whole program.
    """
    launch = evaluation.launch
    counts = np.ones(prod(launch.grid), np.int64)
    for numbers in _batches(len(counts), at_once) if evaluation.tile_loop else ():
        programs = Programs(
            evaluation, numbers, None, Recorder(len(numbers), launch.storages, Footprints(), False)
        )
        programs.run()
        counts[numbers] = np.maximum(programs.tile_counts, 1)
    if counts.sum() > MAX_PROGRAMS:
        raise InputError(f"the programs loop over {counts.sum():,} tiles; the limit is {MAX_PROGRAMS:,}")
    return np.arange(len(counts)).repeat(counts), positions_in_runs(counts)


def _evaluate(new_evaluation: Callable[[], Evaluation], at_once: int) -> tuple[Recording, list[str]]:
    """Evaluate the programs in batches, and add the events of each distinct one to the tables."""
    evaluation, footprints = new_evaluation(), Footprints()
    launch, at_once = evaluation.launch, 1 if evaluation.has_lock else at_once
    multibuffer = optional(SWITCH).parse("multibuffer", launch.options.get("multibuffer"))
    slots = launch.options.get("set_workspace_multibuffer") or _WORKSPACE_SLOTS
    depth = 1 if multibuffer is False else integer(1, 64).parse("set_workspace_multibuffer", slots)
    tables = Tables(evaluation.actions.listed, footprints.listed, depth)

    def recorded(shared: Evaluation, chosen: Ints, logs_all: bool) -> Recorder:
        recorder = Recorder(len(chosen), launch.storages, footprints, logs_all)
        Programs(shared, programs[chosen], turns[chosen], recorder).run()
        return recorder

    programs, turns = _items(evaluation, at_once)
    shapes, bases = np.empty_like(programs), np.empty((len(programs), len(launch.storages)), np.int64)
    shape_of_hash, overrun = dict[int, int](), None
    for items in _batches(len(programs), at_once):
        # Programs whose stores are carried out cannot be evaluated a second time.
        recorder = recorded(evaluation, items, logs_all=bool(evaluation.carried_out))
        hashes, firsts, inverse = np.unique(recorder.hashes, return_index=True, return_inverse=True)
        if len(new := np.sort(firsts[[each not in shape_of_hash for each in hashes.tolist()]])):
            again = None if recorder.is_whole else recorded(new_evaluation(), items[new], logs_all=True)
            events = again.events_of(np.arange(len(new))) if again else recorder.events_of(new)
            shape_of_hash.update(zip(recorder.hashes[new].tolist(), map(tables.add, events), strict=True))
        shapes[items] = np.array([shape_of_hash[each] for each in hashes.tolist()])[inverse]
        bases[items], overrun = recorder.bases, overrun or recorder.overrun

    notes: list[str] = []
    if overrun:
        template = (
            "{load} reads outside {tensor}. If the kernel does not do that on a device, check the grid, the "
            "sizes and the strides."
        )
        notes.append(Note("reads-outside", template, load=str(overrun[0]), tensor=overrun[1]))
    if evaluation.has_lock:
        notes.append("The kernel takes a lock. The time assumes that no program ever waits for it.")
    tensors = tuple(
        CapturedTensor(each.name, each.size_bytes, each.element_bytes) for each in launch.storages
    )
    buffers = evaluation.actions.buffers, evaluation.actions.likely_buffers
    return Recording(
        launch.grid, tensors, programs, shapes, bases, *tables.finished(), *buffers, multibuffer
    ), notes
