"""`sweep`: one workload at every combination of some settings."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from itertools import product
from typing import Any

from l2sim.errors import InputError
from l2sim.files.text import PathLike, located
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.presets import DEFAULT_SOC, SocLike
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike
from l2sim.simulation import Progress
from l2sim.studies.axes import target_of, values_of
from l2sim.studies.inputs import arguments_from, as_data, new_study, record_of
from l2sim.studies.running import open_runner
from l2sim.studies.saving import read_inputs
from l2sim.studies.study import Study, check_runs
from l2sim.studies.sweep_result import Sweep, notes_of, sweep_from
from l2sim.version import __version__
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike

Axes = dict[str, list[Any]]


def sweep(
    workload: ShapesLike,
    vary: Mapping[str, object],
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike = DEFAULT_SCHEDULE,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    retune: bool | str | Sequence[str] = False,
    spread: bool = False,
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Sweep:
    """Simulate a GEMM or a shape list at every combination of the values in `vary`.

    `vary` maps settings to lists, or to text such as "32MiB:192MiB:32MiB". `retune` takes the fastest
    schedule at each point: of `schedule`'s family, or of the families named. `spread` repeats each point
    under every open assumption. Finished runs go to `checkpoint`, from which the same call resumes.
    """
    axes = _axes_of(vary)
    whole = {target_of(key).setting: axes[key] for key in axes if target_of(key).owner == "whole"}
    shapes = load_shapes(workload)
    study = new_study(
        shapes,
        whole.get("soc", [soc]),
        whole.get("schedule", [schedule]),
        whole.get("kernel", [kernel]),
        retune,
        spread,
        l2_capacity,
        {"engine": engine, "cache": cache, "start": start, "assume": assume},
    )
    return _run(study, axes, checkpoint, cluster, executor, workers, progress, notes_of(study, shapes, axes))


def repeat_sweep(
    path: PathLike,
    *,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Sweep:
    """Make again the sweep that wrote this result or checkpoint, from the inputs that it records."""
    inputs = read_inputs(path)
    with located(str(path)):
        try:
            study, axes = new_study(**arguments_from(inputs)), _axes_of(dict(inputs["vary"]))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"these are not the inputs of a sweep ({type(error).__name__}: {error})"
            ) from None
    made_by = inputs.get("l2sim")
    notes = notes_of(study, None, axes)
    if made_by != __version__:
        notes.append(f"l2sim {made_by} made the original, and this is {__version__}: figures may differ.")
    return _run(study, axes, checkpoint, cluster, executor, workers, progress, notes)


def _axes_of(vary: Mapping[str, object]) -> Axes:
    if not isinstance(vary, Mapping) or not vary or not all(isinstance(key, str) for key in vary):
        raise InputError("vary must give at least one key and its values, such as l2_size=96MiB,192MiB")
    keys: dict[tuple[str, str], str] = {}
    for key in vary:
        if (earlier := keys.setdefault(target_of(key)[:2], key)) != key:
            raise InputError(f"vary has both {earlier} and {key}, which are one setting; keep one")
    return {key.strip(): values_of(key, given) for key, given in vary.items()}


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
        if study.retune and "schedule" in (owner, setting):
            raise InputError(f"vary has {key}, but retune chooses the schedule; leave one of them out")
        if owner == "whole":
            axes[key] = list(labels[setting])
    runs = math.prod(map(len, axes.values())) * len(study.shapes)
    check_runs(runs)
    inputs = record_of(study) | {"vary": as_data(list(axes.items()))}
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    with open_runner(study, inputs, checkpoint, cluster, executor, workers) as runner:
        outcomes = runner.outcomes(points, progress)
    resumed = [f"{runner.reused:,} of {runs:,} runs came from the checkpoint."] * bool(runner.reused)
    return sweep_from(study, inputs, points, outcomes, [*notes, *resumed])
