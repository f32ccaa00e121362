"""`tune_shapes`: the same search for every GEMM of a workload, on one chip or several."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from l2sim.errors import InputError
from l2sim.hardware.presets import DEFAULT_SOC, SocLike, load_soc
from l2sim.hardware.soc import Soc
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running.executors import host_cores
from l2sim.running.progress import Progress, part_of
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import ScheduleLike
from l2sim.settings.values import as_list
from l2sim.tuning.parallel import run_all
from l2sim.tuning.ranking import Ranking, best_first
from l2sim.tuning.search import tune
from l2sim.tuning.shape_choices import ShapeChoice, ShapeTuning
from l2sim.tuning.tile_ranking import TileCandidate
from l2sim.tuning.tile_search import tune_tiles
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, Kernel, KernelLike, load_kernel
from l2sim.workload.named_shapes import Shape, Skipped

THOROUGH_SHAPES = 16
_BRIEF_WIDTHS = 2
_BRIEF_NOTE = (
    f"With over {THOROUGH_SHAPES} distinct shapes, the event engine settles only the recipe's width and the "
    f"{_BRIEF_WIDTHS} that screen best. Tuning a shape alone tries more."
)
_SHAPES_PER_WORKER = 4  # with fewer, the longest search would leave the other threads idle

_Outcome = tuple[ShapeChoice, Sequence[str]] | InputError


def tune_shapes(
    shapes: ShapesLike,
    soc: SocLike | Sequence[SocLike] = DEFAULT_SOC,
    schedules: ScheduleLike | Sequence[ScheduleLike] | None = None,
    *,
    tokens: int | Sequence[int] | None = None,
    tensor_parallel: int | None = None,
    expert_parallel: int | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    tiles: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ShapeTuning:
    """Tune every shape that `load_shapes` finds, for each chip. One that fails is named, and the rest go on.

    Each shape goes through `tune`, or with `tiles` through `tune_tiles`. `options` are that function's.
    """
    listed = load_shapes(
        shapes, tokens=tokens, tensor_parallel=tensor_parallel, expert_parallel=expert_parallel
    )
    chips, kernel = _chips(soc), load_kernel(kernel)
    if schedules is not None:
        options["schedules"] = schedules
    # The largest go first, so that the threads finish together.
    distinct = sorted({shape.gemm: shape for shape in listed}.values(), key=lambda shape: -shape.gemm.flops)
    pairs = [(chip, shape) for shape in distinct for chip in chips]
    side_by_side = len(pairs) >= _SHAPES_PER_WORKER * host_cores()

    search: Callable[..., Ranking] = tune_tiles if tiles else tune
    widths_only = not tiles and as_list(schedules) in ([None], [NGroup.family])
    brief = widths_only and len(distinct) > THOROUGH_SHAPES and options.get("engine") != "analytic"
    if brief:
        search = _tune_briefly

    def job(chip: Soc, shape: Shape, progress: Progress) -> _Outcome:
        try:
            return _choose(
                search,
                shape,
                chip,
                kernel,
                workers=1 if side_by_side else workers,
                progress=progress,
                **options,
            )
        except InputError as error:
            return error

    found = run_all([partial(job, *pair) for pair in pairs], workers if side_by_side else 1, progress)
    outcomes = {(chip.name, shape.gemm): one for (chip, shape), one in zip(pairs, found, strict=True)}
    rows, failed = [], []
    named_in: dict[str, list[str]] = {}
    for chip in chips:
        for shape in listed:
            outcome = outcomes[chip.name, shape.gemm]
            if isinstance(outcome, InputError):
                failed.append(Skipped(shape.name, str(outcome)))
                continue
            rows.append(replace(outcome[0], shape=shape))
            for note in outcome[1]:
                named_in.setdefault(note, []).append(shape.name + f" on {chip.name}" * (len(chips) > 1))
    if not rows:
        raise InputError(f"no shape could be tuned. {failed[0]}")
    notes = (
        note if len(names) == len(rows) else f"{_some_of(names)}: {note}" for note, names in named_in.items()
    )
    return ShapeTuning(
        tuple(rows),
        (*listed.skipped, *dict.fromkeys(failed)),
        (*listed.notes, *notes, *[_BRIEF_NOTE] * brief),
    )


def _chips(socs: SocLike | Sequence[SocLike]) -> list[Soc]:
    chips = [load_soc(soc) for soc in as_list(socs)]
    if not chips:
        raise InputError("soc is empty; it must name at least one chip")
    name, count = Counter(chip.name for chip in chips).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} of the chips are named {name}; each needs a name of its own")
    return chips


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _tune_briefly(gemm: Gemm, soc: Soc, progress: Progress, **options: Any) -> Ranking:
    """Nearly all of a search's time goes to its finalists, so this keeps fewer."""
    options.pop("schedules", None)
    search = partial(tune, gemm, soc, **options)
    rough = search(engine="analytic", progress=part_of(progress, 0, 0.1))
    best = [one for one in best_first(rough.finalists, rough.recipe) if one.name != rough.recipe.name]
    widths = [NGroup(one.width) for one in (rough.recipe, *best[:_BRIEF_WIDTHS])]
    return search(schedules=widths, progress=part_of(progress, 0.1, 1))


def _choose(
    search: Callable[..., Ranking], shape: Shape, soc: Soc, kernel: Kernel, **options: Any
) -> _Outcome:
    ranking = search(shape.gemm, soc, kernel=kernel, **options)
    best, recipe = ranking.recommended, ranking.recipe
    choice = ShapeChoice(
        times_us=best.times_us,
        baseline_times_us=recipe.times_us,
        soc=soc.name,
        shape=shape,
        kernel=best.kernel if isinstance(best, TileCandidate) else kernel,
        flags=best.flags if isinstance(best, TileCandidate) else shlex.join(["--schedule", best.schedule]),
        schedule=best.schedule,
        width=best.width,
        block_dim=best.result.block_dim,
        paste=best.paste,
        baseline_schedule=recipe.schedule,
        ranking=ranking,
    )
    return choice, ranking.notes
