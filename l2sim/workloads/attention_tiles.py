"""The tiles that `tune_tiles` tries for attention: the rows of a task, the KV step and the splits.

`simulate` refuses only a tile that no kernel could run. A search must not advise a tile that merely might be
possible, so it budgets the buffers as real kernels do:

- L0C holds two blocks of scores, because one is stored while the next is computed.
- L1 holds a task's Q, and two panels each of K, V and P.
- Half of each UB holds two chunks of scores and two of P. A chunk has 8 whole rows of a step. On a chip with
  the direct path, the cube writes into UB, so a chunk has all the rows of that vector core.
- The other half holds a partial output and the running sum of the output.

For example, with heads of 128, the largest tile is 128x1024 on A2, and 128x128 or 64x256 on the 950. The
budgets follow CATLASS's examples 23 and 49. Some kernels, such as CATLASS's for MLA, pass a larger output
through UB in pieces. So a candidate may always need as much room as the user's own tile does.
"""

from collections.abc import Hashable, Iterator
from hashlib import sha256
from itertools import product
from math import prod
from operator import ne
from typing import Any, NamedTuple

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.settings.units import format_bytes
from l2sim.problems import align, ceil_div
from l2sim.problems.attention import AttentionKernel
from l2sim.problems.dtypes import ACCUMULATOR_BYTES
from l2sim.program.attention_layout import LARGEST_DIRECT_OUTPUT
from l2sim.program.attention_tasks import PANEL_DEPTH, AttentionTasks
from l2sim.workloads.vary import Vary, parse_vary

AXES = ("tile_m", "kv_step", "kv_splits")
MAX_TILINGS = 1000
_ROWS = (16, 32, 64, 128, 256, 512)
_STEPS = (128, 256, 512, 1024)  # CATLASS's example 23 and pto-isa's kernel cannot take a longer step.
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)
_CHUNK_ROWS = 8  # The 32-bit maxima of so many rows fill the 32 bytes to which a vector operand is aligned.
_LEAST_PART_TOKENS = 512  # CATLASS's MLA kernel makes no shorter part.
_MOST_PARTS_FOR_A_CORE = 8  # Parts that are this much shorter than a core's share balance well enough.
_FEW_BLOCKS = 2**15  # A launch of so many blocks is quick to simulate, however wasteful its tile is.


class _Budget(NamedTuple):
    """The room in one buffer for one purpose, and how much of it a tile needs."""

    needed_bytes: int
    room_bytes: int
    use: str


def tile_changes(current: AttentionTasks, vary: Vary) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the changes to the kernel that are worth trying, and why any value in `vary` is not among them.

    Of several changes that give the same launch, only the smallest is returned.
    """
    kernel = current.work.kernel
    if current.work.indexer:
        raise InputError(
            "the tiles of an indexer cannot be compared, because l2sim does not know how the time of its "
            "sorting depends on the tile; tune only its order"
        )
    asked = parse_vary(vary, AXES, lambda axis: AttentionKernel.lookup(axis).kind)
    distinct: dict[Hashable, dict[str, Any]] = {}
    fitting, faults = set[tuple[str, Any]](), dict[tuple[str, Any], str]()
    for settings in _combinations(kernel, asked):
        changes = {axis: value for axis, value in settings.items() if value != getattr(kernel, axis)}
        tasks = AttentionTasks(current.work.replace(**changes), current.soc)
        if fault := _why_unusable(tasks, current):
            for setting in settings.items():
                faults.setdefault(setting, fault)
            continue
        fitting.update(settings.items())
        if not (distinct and _is_pointless(tasks, current, changes.keys() - asked.keys())):
            distinct.setdefault(_launch_of(tasks), changes)
    if not distinct:
        raise InputError(f"vary leaves no tile to try: {next(iter(faults.values()))}")
    untried = [(axis, value) for axis in asked for value in asked[axis] if (axis, value) not in fitting]
    return list(distinct.values()), [
        f"{axis}={value} was not tried, because {faults[axis, value]}." for axis, value in untried
    ]


def _combinations(kernel: AttentionKernel, asked: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield every combination of the axes' values, starting with those that are most like the kernel's."""
    own = [getattr(kernel, axis) for axis in AXES]
    usual = _ROWS, [align(step, kernel.kv_block) for step in _STEPS], _SPLITS
    choices = [
        asked.get(axis) or list(dict.fromkeys([value, *others]))
        for axis, value, others in zip(AXES, own, usual, strict=True)
    ]
    if (count := prod(map(len, choices))) > MAX_TILINGS:
        raise InputError(f"vary makes {count:,} tiles of attention; the limit is {MAX_TILINGS:,}")
    for values in sorted(product(*choices), key=lambda values: sum(map(ne, values, own))):
        yield dict(zip(AXES, values, strict=True))


def _why_unusable(tasks: AttentionTasks, current: AttentionTasks) -> str:
    """Return why a search may not advise this kernel, as a clause, or "" if it may."""
    kernel = tasks.work.kernel
    is_new_split = kernel.kv_splits not in (1, "auto", "balanced", current.work.kernel.kv_splits)
    if is_new_split and tasks.work.lengths.max() > kernel.tile_m:
        return f"a number of splits applies only if each request has at most {kernel.tile_m} new tokens"
    for budget, own in zip(_budgets(tasks), _budgets(current), strict=True):
        if budget.needed_bytes > max(budget.room_bytes, own.needed_bytes):
            needed, room = format_bytes(budget.needed_bytes), format_bytes(budget.room_bytes)
            return f"tile {kernel.tile} needs {needed} of {budget.use}, and has {room} for that"
    try:
        tasks.check_fit()
        _ = tasks.listed
    except InputError as error:
        return str(error)
    return ""


def _budgets(tasks: AttentionTasks) -> list[_Budget]:
    work, kernel, soc = tasks.work, tasks.work.kernel, tasks.soc
    rows, cube_rows, tokens = tasks.block_size
    panels = tokens * (min(work.head_dim, PANEL_DEPTH) + min(work.output_dim, PANEL_DEPTH) + cube_rows)
    vector_rows = chunk_rows = ceil_div(kernel.tile_m, soc.vectors_per_core)
    if not soc.direct_vector_path:
        most_rows = int(work.lengths.max()) * max(work.group, kernel.decode_heads)
        chunk_rows = min(_CHUNK_ROWS, vector_rows, ceil_div(most_rows, soc.vectors_per_core))
    chunks_bytes = 2 * chunk_rows * kernel.kv_step * (ACCUMULATOR_BYTES + work.element_bytes)
    outputs_bytes = 2 * vector_rows * work.output_dim * ACCUMULATOR_BYTES
    scores_bytes = 2 * cube_rows * tokens * ACCUMULATOR_BYTES
    inputs_bytes = (rows * work.head_dim + 2 * panels) * work.element_bytes
    return [
        _Budget(scores_bytes, soc.l0c_size_bytes, "L0C for two blocks of scores"),
        _Budget(inputs_bytes, soc.l1_size_bytes, "L1 for Q, K, V and P"),
        _Budget(chunks_bytes, soc.ub_size_bytes // 2, "UB for the softmax"),
        _Budget(outputs_bytes, soc.ub_size_bytes // 2, "UB for the output"),
    ]


def _is_pointless(tasks: AttentionTasks, current: AttentionTasks, unasked: set[str]) -> bool:
    """Return whether to skip a kernel for its rows or its splits. Only `unasked` changes are a reason."""
    splits, listed = tasks.work.kernel.kv_splits, tasks.listed
    if "kv_splits" in unasked and splits != 1:
        walks = np.add.reduceat(listed.tokens, np.flatnonzero(listed.part == 0))
        least_tokens = max(_LEAST_PART_TOKENS, walks.sum() / tasks.soc.cores / _MOST_PARTS_FOR_A_CORE)
        if walks.max() < least_tokens * splits:
            return True
    # Halving the rows of a long prefill doubles the loads of K and V, and the time to simulate them.
    most_blocks = max(_FEW_BLOCKS, 2 * _blocks(current))
    return "tile_m" in unasked and _blocks(tasks) > most_blocks


def _blocks(tasks: AttentionTasks) -> int:
    return int(ceil_div(tasks.listed.tokens, tasks.work.kernel.kv_block).sum())


def _launch_of(tasks: AttentionTasks) -> Hashable:
    """Return a key that is equal for kernels which do the same, as all heights of tile may in decoding."""
    kernel, listed = tasks.work.kernel, tasks.listed
    step = min(kernel.kv_step, align(int(listed.tokens.max()), kernel.kv_block))
    is_output_large = kernel.tile_m * tasks.work.output_dim > LARGEST_DIRECT_OUTPUT
    height_matters = kernel.whole_tiles or (is_output_large and tasks.soc.direct_vector_path)
    return step, kernel.tile_m * height_matters, sha256(np.stack(listed).tobytes()).digest()
