"""`tune_shapes`: the same search for every GEMM of a list, on one chip or several."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import Default, as_list, integer, optional
from l2sim.frameworks.defaults import with_defaults
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, chip_for, load_soc
from l2sim.problems import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, load_kernel
from l2sim.problems.named_shapes import Shape, ShapeList, Skipped, parse_range, skipping
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.schedules.cautions import cautions
from l2sim.schedules.families import ScheduleLike
from l2sim.search.tuning import exports
from l2sim.search.tuning.dispatch import Dispatcher, spans_of
from l2sim.search.tuning.notes import folded
from l2sim.search.tuning.ranges import Options
from l2sim.search.tuning.ranking import Ranking
from l2sim.search.tuning.tile_search import tune_tiles
from l2sim.search.tuning.tune import tune
from l2sim.search.tuning.tunings import Dispatch, LossCheck, RangeChoice, ShapeChoice, ShapeTuning
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.serving import DEFAULT_START, check_types, setup_for
from l2sim.workloads.vary import Vary
from l2sim.workloads.workload import notes_on

USUAL_KERNELS = 4
MAX_KERNELS = 64
KERNEL_COUNT = integer(1, MAX_KERNELS)
MAX_TABLES = 256
MAX_RANGE_M = 2**20


def _as_stored(shape: Shape, kernel: Kernel, soc: Soc) -> Shape:
    """Return the shape in the layouts that it will run in. Running it reports a pitch that is too short."""
    with suppress(InputError):
        return replace(shape, gemm=with_defaults(shape.gemm, kernel, soc)[0])
    return shape


def tune_shapes(
    shapes: ShapesLike,
    soc: SocLike | Sequence[SocLike] = DEFAULT_SOC,
    schedules: Schedules = None,
    *,
    m: str | None = None,
    max_kernels: int | str | None = None,
    tokens: int | str | Sequence[int] | None = None,
    requests: int | None = None,
    tensor_parallel: int | None = None,
    expert_parallel: int | None = None,
    quantisation: str | None = None,
    sampled_rows: int | None = None,
    routing: PathLike | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    start: str = DEFAULT_START,
    tiles: bool = False,
    export: PathLike | Sequence[PathLike] = (),
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ShapeTuning | Dispatch:
    """Tune every GEMM of a list or of a model, for each chip. A shape that fails is named and skipped.

    With a range of M such as "1:8192", in `m`, in `tokens` or in the list itself, the result is dispatch
    tables.

    Args:
        shapes: Anything that `load_shapes` takes, or what it returns.
        soc: A chip, or a list of chips with different names.
        schedules: The orders to try, as in `tune`.
        m: A range of M for every shape, as "LOW:HIGH".
        max_kernels: The most kernels that the tables of one chip may use. Giving it asks for tables and for
            `tiles`. The default is 4.
        tokens, requests, tensor_parallel, expert_parallel, quantisation, sampled_rows, routing: How a model
            is served, as in `load_shapes`.
        kernel: The kernel that you have. A model's default is "cann", or "catlass" if the call asks for
            tiles, tables, schedules or an export, which only a kernel of your own can follow.
        start: What L2 holds at the start, as in `simulate`. A model's default is "cold-weights".
        tiles: Whether each shape goes through `tune_tiles` in place of `tune`.
        export: A file, or several, to which the choices are written: .csv, .json, .py or .h.
        checkpoint, cluster, executor, workers, progress: Where the runs are made, as in `tune`.
        **options: Any other arguments of `tune`, or of `tune_tiles`.

    Returns:
        A ShapeTuning, with `rows` and `totals`. For a range of M it is a Dispatch, with `ranges` and
            `mean_loss`. Both have `export`, `skipped` and `notes`.

    Raises:
        InputError: An argument is invalid, an export cannot be written, or no shape could be tuned.
    """
    paths = as_list(export)
    for path in paths:
        exports.check_export(path)
    listed = load_shapes(
        shapes,
        tokens=tokens,
        requests=requests,
        tensor_parallel=tensor_parallel,
        expert_parallel=expert_parallel,
        quantisation=quantisation,
        sampled_rows=sampled_rows,
        routing=routing,
    )
    if m is not None:
        listed = _with_rows(listed, *parse_range("m", m))
    chips, most = _chips(soc), optional(KERNEL_COUNT).parse("max_kernels", max_kernels)
    tables = bool(most) or any(shape.is_range for shape in listed)
    for chip in chips:
        check_types(listed.served, (shape.gemm for shape in listed), [chip])
    names_orders = schedules is not None or options.get("schedule") is not None
    setup = setup_for(listed.served, chips, kernel, start, tables or tiles or names_orders or bool(paths))
    options |= {"schedules": schedules, "kernel": load_kernel(setup.kernel), "start": setup.start}
    with open_runner(workers, checkpoint, cluster, executor, progress, processes=tables) as runner:
        if tables:
            options["tiles"] = tiles or bool(most)
            tuning: ShapeTuning | Dispatch = _dispatch(
                runner, listed, chips, most or USUAL_KERNELS, **options
            )
        else:
            tuning = _each_alone(runner, listed, chips, tune_tiles if tiles else tune, options)
    if setup.served:
        is_another_kernel = options["kernel"].name != load_kernel(kernel).name
        flags = f"--kernel {setup.served.kernel} " if is_another_kernel else ""
        flags += f"--start {setup.start} " if isinstance(start, Default) else ""
        tuning = tuning.for_model(setup.served, flags)
    for path in paths:
        tuning.export(path)
    return tuning


def _with_rows(listed: ShapeList, low: int, high: int) -> ShapeList:
    """Give every shape this range of M. A model's head gets it too, as if each token were a request."""
    tokens = (low if low == high else f"{low}:{high}",)
    served = listed.served and replace(listed.served, tokens=tokens, requests=high, sampled_rows=None)
    return replace(listed, shapes=tuple(shape.between(low, high) for shape in listed), served=served)


def _each_alone(
    runner: Runner,
    listed: ShapeList,
    chips: list[Soc],
    search: Callable[..., Ranking],
    options: Mapping[str, Any],
) -> ShapeTuning:
    """Tune each shape on each chip by `search`. Equal shapes are searched once."""
    shapes = [(chip, _as_stored(shape, options["kernel"], chip)) for chip in chips for shape in listed]
    searches = list({(chip.name, shape.gemm): (chip, shape.gemm) for chip, shape in shapes}.values())
    rankings: dict[tuple[str, Gemm], Ranking | str] = {}
    for chip, gemm in searches:
        try:
            rankings[chip.name, gemm] = search(gemm, chip, executor=runner, **options)
        except InputError as error:
            rankings[chip.name, gemm] = str(error)

    rows, failed = [], []
    for chip, shape in shapes:
        if isinstance(ranking := rankings[chip.name, shape.gemm], str):
            failed.append(Skipped(shape.name, ranking))
        else:
            rows.append(ShapeChoice.from_ranking(ranking, shape, chip.name))
    if not rows:
        raise InputError(f"no shape could be tuned. {failed[0]}")
    notes = _folded([(row.soc, row.shape.name, row.ranking.notes) for row in rows])
    notes += exports.shared_key_notes(rows)
    return ShapeTuning(tuple(rows), (*listed.skipped, *dict.fromkeys(failed)), (*listed.notes, *notes))


def _dispatch(
    runner: Runner,
    listed: ShapeList,
    chips: list[Soc],
    max_kernels: int,
    *,
    kernel: Kernel,
    schedules: Schedules,
    tiles: bool,
    schedule: ScheduleLike | None = None,
    vary: Vary | None = None,
    vector: str | None = None,
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    **how: str,
) -> Dispatch:
    """Make the dispatch tables of each chip. `how` has the arguments of a Model."""
    if kernel.chosen_by:
        raise InputError(
            "kernel is cann, which chooses its own tile for each M; a dispatch table needs a kernel that "
            "you build, such as catlass"
        )
    _check_size(spans_of(listed).values())
    ranges, checks, failed, notes = list[RangeChoice](), list[LossCheck](), list[Skipped](), []
    for chip in chips:
        soc, shapes = chip_for(chip, l2_capacity, assume), []
        options = Options(soc, Model(**how), kernel, schedule, schedules, tiles, vary, vector)
        for shape in (_as_stored(shape, kernel, soc) for shape in listed):
            with skipping(shape.name, failed):
                for m in shape.m_range:
                    options.baseline(shape, m)  # This raises InputError if the chip cannot run the shape.
                notes.append((soc.name, shape.name, cautions(shape.gemm, soc) + notes_on(soc)))
                shapes.append(shape)
        if shapes:
            chip_ranges, chip_checks = Dispatcher(runner, options, shapes, max_kernels).run()
            ranges += chip_ranges
            checks += chip_checks
    if not ranges:
        raise InputError(f"no shape could be tuned. {failed[0]}")
    caveats = dict.fromkeys(filter(None, (part.instantiation.caveat for part in ranges)))
    return Dispatch(
        choices=tuple(ranges),
        skipped=(*listed.skipped, *dict.fromkeys(failed)),
        notes=(*listed.notes, *caveats, *_folded(notes), *exports.shared_key_notes(ranges)),
        checks=tuple(checks),
    )


def _check_size(spans: Iterable[Shape]) -> None:
    distinct = set(spans)
    if len(distinct) > MAX_TABLES:
        raise InputError(f"these shapes need {len(distinct):,} tables; the limit is {MAX_TABLES}")
    if (highest := max(span.m_range[1] for span in distinct)) > MAX_RANGE_M:
        raise InputError(f"M reaches {highest:,}; the limit in a dispatch table is {MAX_RANGE_M:,}")


def _chips(socs: SocLike | Sequence[SocLike]) -> list[Soc]:
    chips = [load_soc(soc) for soc in as_list(socs)]
    if not chips:
        raise InputError("soc is empty; it must name at least one chip")
    name, count = Counter(chip.name for chip in chips).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} of the chips are named {name}; each needs a name of its own")
    return chips


def _folded(notes_of: Sequence[tuple[str, str, Sequence[str]]]) -> list[str]:
    """Fold notes into a short list. Each entry has a chip's name, a shape's name and that shape's notes."""
    name_chips = len({soc for soc, _, _ in notes_of}) > 1
    return folded([(f"{name} on {soc}" if name_chips else name, notes) for soc, name, notes in notes_of])
