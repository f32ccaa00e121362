"""`sweep`: one workload at every combination of some settings."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.text import PathLike, located
from l2sim.base.migrations import FORMAT_VERSION, upgrade_inputs
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.base.version import __version__
from l2sim.hardware import DEFAULT, DEFAULT_SOC, SocLike
from l2sim.problems import DEFAULT_KERNEL, KernelLike
from l2sim.running import Progress, open_runner
from l2sim.running.results import Totals
from l2sim.schedules.families import ScheduleLike
from l2sim.search.studies.axes import ConstantKey, is_key, target_of, values_of
from l2sim.search.studies.parts import Part, Parts
from l2sim.search.studies.records import as_data, read_inputs, record_of, save_results, study_from
from l2sim.search.studies.study import Point, Study, check_runs
from l2sim.workloads.kinds import kind_of
from l2sim.workloads.serving import DEFAULT_START, ServedRun

Axes = dict[str, list[Any]]
Row = dict[str, Any]
_FIGURES = ("time_us", "tflops", "l2_read_hit_rate", "memory_read_bytes", "memory_write_bytes", "bottleneck")


@dataclass(frozen=True)
class Sweep(Tabular):
    """The result of `sweep`. Each row is a dictionary with the keys listed in
    docs/reference/json.md#sweep-row.

    Attributes:
        varied: The keys that were varied.
        rows: A row for the whole work at each point.
        shape_rows: A row for one launch of each shape at each point.
        inputs: Every setting of the sweep by value, from which it can be repeated.
        notes: What you should know before trusting the rows.
        served: How the language model was run, if the work is one.
    """

    varied: tuple[str, ...]
    rows: tuple[Row, ...] = field(repr=False)
    shape_rows: tuple[Row, ...] = field(repr=False)
    inputs: Mapping[str, Any] = field(repr=False)
    notes: tuple[str, ...] = field(compare=False)
    served: ServedRun | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        by_shape = {"shape_rows": self.shape_rows} if len(self.shape_rows) > len(self.rows) else {}
        head = {"format": FORMAT_VERSION, "varied": self.varied, "rows": self.rows}
        served = self.served and asdict(self.served)
        return head | by_shape | {"notes": self.notes, "served": served, "inputs": self.inputs}

    def to_frame(self, by_shape: bool = False) -> Frame:
        """Return one row for each point, or for each shape at each point."""
        return frame_of(list(self.shape_rows if by_shape else self.rows))

    def save(self, path: PathLike, by_shape: bool = False) -> None:
        """Write a .json, .parquet or .csv file. The inputs are inside it, or beside a CSV file."""
        save_results(path, self.shape_rows if by_shape else self.rows, self.to_dict())


def sweep(
    workload: object,
    vary: Mapping[str, object],
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | None = None,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    retune: bool | str | Sequence[str] = False,
    spread: bool = False,
    engine: str = "event",
    cache: str = "line",
    start: str = DEFAULT_START,
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Sweep:
    """Simulate a workload at every combination of the values in `vary`.

    For example, `sweep(gemm, {"l2_size": "32MiB:192MiB:32MiB", "cores": [20, 24]})` makes twelve runs.
    For a language model, the default start is "cold-weights" and the default kernel is "cann". The kernel is
    "catlass" instead if a tile or an order is given, varied or retuned.

    Args:
        workload: Any work that `simulate` takes, streams as for `replay`, or anything that `load_shapes`
            takes.
        vary: For each setting, a list of values or a range as text. A setting may be the chip's, the
            kernel's, the schedule's or the problem's; a constant of a captured kernel; or `soc`, `kernel` or
            `schedule`, to exchange the whole of one.
        soc: The chip from which the points differ, as in `simulate`.
        schedule: As in `simulate`.
        kernel: As in `simulate`.
        retune: True to take the fastest order of `schedule`'s family at each point, or the families to
            search.
        spread: Whether to repeat each point under every open assumption about the chip.
        engine: As in `simulate`.
        cache: As in `simulate`.
        start: As in `simulate`.
        l2_capacity: As in `simulate`.
        assume: As in `simulate`.
        checkpoint: A file that takes each finished run. The same call resumes from it.
        cluster: The address of a Dask scheduler on which to make the runs.
        executor: Any `concurrent.futures` executor on which to make them.
        workers: How many runs to make at once. The default is one for each of the host's cores.
        progress: A function that is called with the runs done and the runs asked for so far.

    Returns:
        A row for each point. A point that cannot run has a `reason` in place of its figures.

    Raises:
        InputError: If an argument is wrong, if there would be over a million runs, or if no point can run.
    """
    loaded = Parts.of(workload, kernel)
    axes = _axes_of(_with_full_keys(vary, loaded.parts[0], schedule))
    whole = {target_of(key).setting: axes[key] for key in axes if target_of(key).owner == "whole"}
    socs = whole.get("soc", [soc])
    kernel, start, served = loaded.setup(socs, schedule, start, retune, axes)
    study = Study.of(
        loaded.parts,
        socs,
        whole.get("schedule", [schedule]),
        whole.get("kernel", [kernel]),
        retune,
        spread,
        l2_capacity,
        {"engine": engine, "cache": cache, "start": start, "assume": assume},
        served,
    )
    return _run(study, axes, checkpoint, cluster, executor, workers, progress, loaded.notes)


def repeat_sweep(
    path: PathLike,
    *,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Sweep:
    """Make a sweep again, from the inputs that its result or its checkpoint records.

    Args:
        path: A file that `Sweep.save` wrote, or a sweep's checkpoint.
        checkpoint: As in `sweep`.
        cluster: As in `sweep`.
        executor: As in `sweep`.
        workers: As in `sweep`.
        progress: As in `sweep`.

    Returns:
        The sweep, by this release's model.

    Raises:
        InputError: If the file records no sweep, or one that needs a function of yours, since a file never
            runs code.
    """
    inputs = read_inputs(path)
    with located(str(path)):
        inputs = upgrade_inputs(inputs)
        try:
            study, axes = study_from(inputs), _axes_of(_checked_keys(dict(inputs["vary"])))
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"these are not the inputs of a sweep ({type(error).__name__}: {error})"
            ) from None
    made_by, notes = inputs.get("l2sim"), []
    if made_by != __version__:
        notes.append(
            f"l2sim {made_by} made the original sweep, and this is l2sim {__version__}, so the results may "
            "differ."
        )
    return _run(study, axes, checkpoint, cluster, executor, workers, progress, notes)


def _checked_keys(vary: Mapping[str, object]) -> list[tuple[str, object]]:
    """Return the keys and values of the `vary` argument, or raise InputError if it has no such form."""
    if not isinstance(vary, Mapping) or not vary or not all(isinstance(key, str) for key in vary):
        raise InputError("vary must give at least one key and its values, such as l2_size=96MiB,192MiB")
    return list(vary.items())


def _with_full_keys(
    vary: Mapping[str, object], part: Part, schedule: ScheduleLike | None
) -> list[tuple[str, object]]:
    """Put the name of the work before each bare key that is one of its settings, but would mean another's.

    For example, `window` is a setting of the order aswt. For attention it means `attention.window` instead,
    unless the sweep runs that order.
    """
    pairs = _checked_keys(vary)
    kinds = [kind_of(member).key for member in part.kind.members(part.problem)]
    owners = part.kind.owners(part.problem) - {"schedule"}
    constants = part.kind.own_settings(part.problem)
    kept = {"kernel"} if part.gemms else set()
    if "aswt" in str([schedule, vary.get("schedule")]).lower():
        kept.add("window")

    def in_full(key: str) -> str:
        if key in constants:
            return ConstantKey(key)
        if constants and key.isupper() and not is_key(key.lower()):
            raise unknown("constant", key, constants)
        owner, setting, _ = target_of(key)
        if "." in key or owner in owners or setting in kept:
            return key
        return next(filter(is_key, (f"{kind}.{setting}" for kind in kinds)), key)

    return [(in_full(key), given) for key, given in pairs]


def _axes_of(pairs: Sequence[tuple[str, object]]) -> Axes:
    """Return each key with its checked values. Raises InputError if two keys name one setting."""
    keys: dict[tuple[str, str], str] = {}
    for key, _ in pairs:
        if earlier := keys.get(setting := target_of(key)[:2]):
            raise InputError(f"vary has both {earlier} and {key}, which are one setting; keep one")
        keys[setting] = key
    # A key is stripped only if it needs it, because stripping would turn a ConstantKey into plain text.
    return {key if key == key.strip() else key.strip(): values_of(key, given) for key, given in pairs}


def _run(
    study: Study,
    axes: Axes,
    checkpoint: PathLike | None,
    cluster: str | None,
    executor: Executor | None,
    workers: int | None,
    progress: Progress | None,
    notes: Sequence[str],
) -> Sweep:
    labels = {"soc": study.socs, "kernel": study.kernels, "schedule": study.schedules}
    for key in axes:
        owner, setting, _ = target_of(key)
        study.check_key(key)
        if owner == "whole":
            axes[key] = list(labels[setting])
    runs = math.prod(map(len, axes.values())) * len(study.parts)
    check_runs(runs)
    inputs = record_of(study) | {"vary": as_data(list(axes.items()))}
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    study.prepare(axes)
    processes = study.suits_processes(len(points))
    with open_runner(
        workers, checkpoint, cluster, executor, progress, header=inputs, processes=processes
    ) as runner:
        totals = study.totals(runner, points)
    notes = [*study.notes(axes), *notes]
    if runner.reused:
        notes.append(f"{runner.reused:,} of {runs:,} runs came from the checkpoint.")

    rows, shape_rows = [], []
    for point, of_parts in zip(points, totals, strict=True):
        rows.append(_row(point, study.summed(of_parts), study.spread))
        for part, of_part in zip(study.parts, of_parts, strict=True):
            shape_rows.append(_row({**point, "shape": part.name, "count": part.times}, of_part, study.spread))
    reasons = [row["reason"] for row in rows if row["reason"]]
    if len(reasons) == len(rows):
        raise InputError(f"no point can run: {reasons[0]}")
    if reasons:
        notes.insert(
            0, f"{len(reasons):,} of {len(rows):,} points cannot run. The first fails because {reasons[0]}"
        )
    return Sweep(tuple(axes), tuple(rows), tuple(shape_rows), inputs, tuple(notes), study.served)


def _row(point: Point, totals: Totals, spread: bool) -> Row:
    figures: Row = dict.fromkeys(_FIGURES)
    times_us = totals.times_us
    if times_us:
        tflops = totals.flops / totals.time_us / 1e6
        figures = {key: tflops if key == "tflops" else getattr(totals, key) for key in _FIGURES}
    if spread:
        figures["min_time_us"] = min(times_us.values(), default=None)
        figures["max_time_us"] = max(times_us.values(), default=None)
        figures |= {f"times_us.{name}": time_us for name, time_us in times_us.items()}
    schedule = point.get("schedule", totals.schedule or None)
    return {**point, **figures, "schedule": schedule, "reason": totals.reason or None}
