"""`tune_shapes`: the same search for every GEMM of a workload, on one chip or several, and its totals."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import Default, as_list, integer, optional
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.frameworks.defaults import with_defaults
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, chip_for, load_soc
from l2sim.problems import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, load_kernel
from l2sim.problems.named_shapes import Shape, ShapeList, Skipped, parse_range, skipping
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.schedules.cautions import cautions
from l2sim.schedules.families import ScheduleLike
from l2sim.search.tuning import exports
from l2sim.search.tuning.dispatch import Dispatcher, LossCheck, RangeChoice, spans_of
from l2sim.search.tuning.instantiations import Instantiation, numbered
from l2sim.search.tuning.notes import folded
from l2sim.search.tuning.ranges import Options
from l2sim.search.tuning.ranking import Ranking, gains_over
from l2sim.search.tuning.tile_search import tune_tiles
from l2sim.search.tuning.tile_space import Vary
from l2sim.search.tuning.widths import tune
from l2sim.workloads.candidates import Schedules
from l2sim.workloads.serving import DEFAULT_START, ServedRun, check_types, setup_for
from l2sim.workloads.workload import notes_on

USUAL_KERNELS = 4
MAX_KERNELS = 64
MAX_TABLES = 256
MAX_RANGE_M = 2**20


@dataclass(frozen=True)
class Saving:
    """Times under each assumption. The baseline is what the user has."""

    times_us: Mapping[str, float]
    baseline_times_us: Mapping[str, float]

    @property
    def time_us(self) -> float:
        return self.times_us[DEFAULT]

    @property
    def baseline_time_us(self) -> float:
        return self.baseline_times_us[DEFAULT]

    @property
    def gain(self) -> float:
        """The share of the baseline's time that is saved, under the default assumption."""
        return gains_over(self.baseline_times_us, self.times_us)[DEFAULT]

    @property
    def gain_range(self) -> tuple[float, float]:
        gains = gains_over(self.baseline_times_us, self.times_us).values()
        return min(gains), max(gains)

    def to_dict(self) -> dict[str, Any]:
        low, high = self.gain_range
        figures = {key: getattr(self, key) for key in ("time_us", "baseline_time_us", "gain")}
        return figures | {"gain_low": low, "gain_high": high}


@dataclass(frozen=True)
class ShapeChoice(Saving):
    """Times are of one launch. `flags` select the choice on a command line. `ranking` is the whole search."""

    soc: str
    shape: Shape
    kernel: Kernel
    flags: str
    schedule: str
    width: int | None
    block_dim: int
    paste: str
    baseline_schedule: str
    ranking: Ranking = field(repr=False)

    @property
    def why_not_buildable(self) -> str:
        return self.ranking.recommended.why_not_buildable

    @property
    def buildable(self) -> bool:
        return not self.why_not_buildable

    @property
    def label(self) -> str:
        return self.ranking.recommended.label

    @property
    def instantiation(self) -> Instantiation:
        assert self.ranking.recommended.instantiation
        return self.ranking.recommended.instantiation

    @property
    def use_torch_matmul(self) -> bool:
        return self.ranking.use_torch_matmul

    @property
    def cause(self) -> str:
        return self.ranking.cause

    @property
    def torch_matmul_us(self) -> float | None:
        return self.ranking.torch_matmul.time_us if self.ranking.torch_matmul else None

    def to_dict(self) -> dict[str, Any]:
        keys = ("schedule", "width", "block_dim", "paste", "flags", "baseline_schedule", "torch_matmul_us")
        chosen = {"tile": self.kernel.tile} | {key: getattr(self, key) for key in keys}
        verdict = {key: getattr(self.ranking, key) for key in ("confidence", "headroom")}
        building = {
            key: getattr(self.ranking.recommended, key)
            for key in ("paste_tile", "buildable", "why_not_buildable")
        }
        figures = self.shape.to_dict() | chosen | super().to_dict() | verdict | building
        return {"soc": self.soc} | figures | {"cause": self.cause, "use_torch_matmul": self.use_torch_matmul}


@dataclass(frozen=True)
class ShapeTuning(Tabular):
    """`rows` are in the list's order, chip by chip. A shape that could not be tuned is in `skipped`.

    `served` says how a model was run, and is None for any other list.
    """

    rows: tuple[ShapeChoice, ...] = field(repr=False)
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]
    served: ServedRun | None = field(default=None, repr=False)

    @property
    def totals(self) -> dict[str, Saving]:
        """For each chip, with every shape counted as often as it runs."""
        socs = dict.fromkeys(row.soc for row in self.rows)
        return {soc: _total([row for row in self.rows if row.soc == soc]) for soc in socs}

    @property
    def choices(self) -> Sequence[ShapeChoice | RangeChoice]:
        return self.rows

    @property
    def instantiations(self) -> dict[Instantiation, int]:
        """The kernels to compile, each with its `kernel_index`."""
        return numbered(choice.instantiation for choice in self.choices)

    @property
    def kernels(self) -> dict[str, list[Instantiation]]:
        """The kernels to compile for each chip."""
        return {soc: list(kernels) for soc, kernels in groupby(self.instantiations, lambda each: each.soc)}

    def export(self, path: PathLike) -> None:
        """Write the choices for each chip: .csv, .json, .py (a module) or .h (a C++ header)."""
        exports.export(path, _entries(self.choices))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "rows": [entry.row for entry in _entries(self.rows)],
            "kernels": exports.kernel_records(_entries(self.choices)),
            "totals": {soc: total.to_dict() for soc, total in self.totals.items()},
            "skipped": list(map(asdict, self.skipped)),
            "notes": self.notes,
            "served": self.served and asdict(self.served),
        }

    def to_frame(self) -> Frame:
        return frame_of(entry.row for entry in _entries(self.choices))


@dataclass(frozen=True, kw_only=True)
class Dispatch(ShapeTuning):
    """Dispatch tables, with `ranges` in place of `rows`. `checks` compare them with tuning each M alone."""

    ranges: tuple[RangeChoice, ...] = field(repr=False)
    checks: tuple[LossCheck, ...] = field(repr=False)

    @property
    def mean_loss(self) -> float:
        return fmean(check.loss for check in self.checks)

    @property
    def worst_loss(self) -> float:
        return max(check.loss for check in self.checks)

    @property
    def baseline_loss(self) -> float:
        """The mean loss of what the user has, at the same values of M."""
        return fmean(check.baseline_loss for check in self.checks)

    @property
    def choices(self) -> Sequence[RangeChoice]:
        return self.ranges

    def _headline(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("mean_loss", "worst_loss", "baseline_loss")}

    def to_dict(self) -> dict[str, Any]:
        checks = [asdict(check) | {"loss": check.loss} for check in self.checks]
        ranges = [entry.row for entry in _entries(self.ranges)]
        return super().to_dict() | {"ranges": ranges} | self._headline() | {"checks": checks}


def _entries(choices: Sequence[ShapeChoice | RangeChoice]) -> list[exports.Entry]:
    numbers = numbered(choice.instantiation for choice in choices)
    return [
        exports.Entry(
            choice.to_dict() | {"kernel_index": numbers[choice.instantiation]},
            choice.shape,
            choice.kernel,
            choice.instantiation,
        )
        for choice in choices
    ]


def _as_stored(shape: Shape, kernel: Kernel, soc: Soc) -> Shape:
    """Return the shape in the layouts that it will run in. Running it reports a pitch that is too short."""
    with suppress(InputError):
        return replace(shape, gemm=with_defaults(shape.gemm, kernel, soc)[0])
    return shape


def _total(rows: Sequence[ShapeChoice]) -> Saving:
    names = rows[0].times_us
    return Saving(
        {name: sum(row.shape.count * row.times_us[name] for row in rows) for name in names},
        {name: sum(row.shape.count * row.baseline_times_us[name] for row in rows) for name in names},
    )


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
) -> ShapeTuning:
    """Tune every shape that `load_shapes` finds, for each chip. One that fails is named, and the rest go on.

    Each shape goes through `tune`, or with `tiles` through `tune_tiles`. `options` are that function's.
    With a range such as "1:8192", in `tokens`, in a list, or in `m` for every shape, the result is dispatch
    tables. Those use at most `max_kernels` kernels on each chip; giving it asks for tables and for `tiles`.
    The choices are written to each file in `export`.

    A model's default start is "cold-weights". Its default kernel is "cann", or "catlass" if the call asks
    for tiles, tables, schedules or an export, which only a kernel of your own can follow.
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
    chips, most = _chips(soc), optional(integer(1, MAX_KERNELS)).parse("max_kernels", max_kernels)
    tables = bool(most) or any(shape.is_range for shape in listed)
    for chip in chips:
        check_types(listed.served, (shape.gemm for shape in listed), [chip])
    names_orders = schedules is not None or options.get("schedule") is not None
    setup = setup_for(listed.served, chips, kernel, start, tables or tiles or names_orders or bool(paths))
    options |= {"schedules": schedules, "kernel": load_kernel(setup.kernel), "start": setup.start}
    with open_runner(workers, checkpoint, cluster, executor, progress, processes=tables) as runner:
        if tables:
            options["tiles"] = tiles or bool(most)
            tuning: ShapeTuning = _dispatch(runner, listed, chips, most or USUAL_KERNELS, **options)
        else:
            tuning = _each_alone(runner, listed, chips, tune_tiles if tiles else tune, options)
    if setup.served:
        is_another_kernel = options["kernel"].name != load_kernel(kernel).name
        flags = f"--kernel {setup.served.kernel} " if is_another_kernel else ""
        flags += f"--start {setup.start} " if isinstance(start, Default) else ""
        tuning = _with_flags(replace(tuning, served=setup.served), flags)
    for path in paths:
        tuning.export(path)
    return tuning


def _with_rows(listed: ShapeList, low: int, high: int) -> ShapeList:
    """Give every shape this range of M. A model's head gets it too, as if each token were a request."""
    tokens = (low if low == high else f"{low}:{high}",)
    served = listed.served and replace(listed.served, tokens=tokens, requests=high, sampled_rows=None)
    return replace(listed, shapes=tuple(shape.between(low, high) for shape in listed), served=served)


def _with_flags(tuning: ShapeTuning, flags: str) -> ShapeTuning:
    """Put these before each choice's flags, which are for one GEMM, and so lack a model's defaults."""
    if isinstance(tuning, Dispatch):
        return replace(
            tuning, ranges=tuple(replace(part, flags=flags + part.flags) for part in tuning.ranges)
        )
    return replace(tuning, rows=tuple(replace(row, flags=flags + row.flags) for row in tuning.rows))


def _each_alone(
    runner: Runner,
    listed: ShapeList,
    chips: list[Soc],
    search: Callable[..., Ranking],
    options: Mapping[str, Any],
) -> ShapeTuning:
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
            rows.append(_choice(ranking, shape, chip))
    if not rows:
        raise InputError(f"no shape could be tuned. {failed[0]}")
    notes = _folded([(row.soc, row.shape.name, row.ranking.notes) for row in rows])
    notes += exports.shared_key_notes(_entries(rows))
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
    if kernel.chosen_by:
        raise InputError(
            "kernel is cann, which has its own tile for each M; a dispatch table is for your own"
        )
    _check_size(spans_of(listed).values())
    ranges, checks, failed, notes = list[RangeChoice](), list[LossCheck](), list[Skipped](), []
    for chip in chips:
        soc, shapes = chip_for(chip, l2_capacity, assume), []
        options = Options(soc, Model(**how), kernel, schedule, schedules, tiles, vary, vector)
        for shape in (_as_stored(shape, kernel, soc) for shape in listed):
            with skipping(shape.name, failed):
                for m in shape.m_range:
                    options.baseline(shape, m)  # fails if the chip cannot run it
                notes.append((soc.name, shape.name, cautions(shape.gemm, soc) + notes_on(soc)))
                shapes.append(shape)
        if shapes:
            own_ranges, own_checks = Dispatcher(runner, options, shapes, max_kernels).run()
            ranges += own_ranges
            checks += own_checks
    if not ranges:
        raise InputError(f"no shape could be tuned. {failed[0]}")
    caveats = dict.fromkeys(filter(None, (part.instantiation.caveat for part in ranges)))
    return Dispatch(
        rows=(),
        skipped=(*listed.skipped, *dict.fromkeys(failed)),
        notes=(*listed.notes, *caveats, *_folded(notes), *exports.shared_key_notes(_entries(ranges))),
        ranges=tuple(ranges),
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
    """From the notes of each chip and shape."""
    name_chips = len({soc for soc, _, _ in notes_of}) > 1
    return folded([(f"{name} on {soc}" if name_chips else name, own) for soc, name, own in notes_of])


def _choice(ranking: Ranking, shape: Shape, soc: Soc) -> ShapeChoice:
    best, baseline = ranking.recommended, ranking.baseline
    return ShapeChoice(
        times_us=best.times_us,
        baseline_times_us=baseline.times_us,
        soc=soc.name,
        shape=shape,
        kernel=best.kernel,
        flags=best.flags,
        schedule=best.schedule,
        width=best.width,
        block_dim=best.result.block_dim,
        paste=best.paste,
        baseline_schedule=baseline.schedule,
        ranking=ranking,
    )
