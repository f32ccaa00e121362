"""A Study from a caller's arguments, and to and from the plain data that results and checkpoints record."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from l2sim.cases.gemm import chip_for
from l2sim.errors import InputError
from l2sim.files.text import check_format
from l2sim.hardware.presets import SocLike
from l2sim.hardware.soc import Soc
from l2sim.readers.shape_lists import load_shapes
from l2sim.schedules.custom import Custom
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike, as_schedule, family_named, parse_schedule
from l2sim.schedules.plan import make_plan
from l2sim.schedules.schedule import Schedule
from l2sim.settings.presets import Figure, Origin
from l2sim.settings.values import SWITCH, TEXT, several
from l2sim.studies.axes import MODEL
from l2sim.studies.study import Study
from l2sim.version import __version__
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel, KernelLike, load_kernel
from l2sim.workload.named_shapes import Shape

FORMAT_VERSION = 1
_T = TypeVar("_T")


def new_study(
    shapes: Iterable[Shape],
    socs: Iterable[SocLike],
    schedules: Mapping[str, Schedule] | Iterable[ScheduleLike],
    kernels: Iterable[KernelLike],
    retune: bool | str | Sequence[str],
    spread: bool,
    l2_capacity: str | float | None,
    model: Mapping[str, object],
) -> Study:
    listed = dict(schedules) if isinstance(schedules, Mapping) else _labelled(map(_named, schedules))
    chips = (chip_for(soc, l2_capacity) for soc in socs)
    return Study(
        shapes=tuple(shapes),
        socs=_labelled((chip.name, chip) for chip in chips),
        kernels=_labelled((kernel.name, kernel) for kernel in map(load_kernel, kernels)),
        schedules=listed,
        model={key: kind.parse(key, model[key]) for key, kind in MODEL.items()},
        retune=_families(retune, next(iter(listed.values()))),
        spread=SWITCH.parse("spread", spread),
    )


def _named(given: ScheduleLike) -> tuple[str, Schedule]:
    schedule = as_schedule(given)
    return given if isinstance(given, str) else str(schedule), schedule


def _labelled(named: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """Each different record by its name, with a number after it if an earlier one has the same."""
    labelled: dict[str, _T] = {}
    for name, record in named:
        if labelled.get(name) != record:
            labelled[f"{name} #{len(labelled) + 1}" if name in labelled else name] = record
    return labelled


def _families(retune: object, schedule: Schedule) -> tuple[str, ...]:
    if isinstance(retune, bool):
        return (DEFAULT_SCHEDULE if isinstance(schedule, Custom) else schedule.family,) * retune
    names = several(TEXT).parse("retune", retune)
    return tuple("all" if name.strip() == "all" else family_named(name).family for name in names)


def record_of(study: Study) -> dict[str, Any]:
    """Every setting by value, so that it depends on no preset or file."""
    record = {
        "format": FORMAT_VERSION,
        "l2sim": __version__,
        "shapes": [
            {"name": one.name, "count": one.count, "gemm": one.gemm.to_dict()} for one in study.shapes
        ],
        "socs": [
            {
                "settings": soc.to_dict(),
                "statuses": {key: one.origin.status for key, one in soc.figures().items()},
            }
            for soc in study.socs.values()
        ],
        "kernels": [kernel.to_dict() for kernel in study.kernels.values()],
        "schedules": [_schedule_record(label, study) for label in study.schedules],
        "model": study.model,
        "retune": study.retune,
        "spread": study.spread,
    }
    return dict(as_data(record))


def as_data(value: Any) -> Any:
    """As it would come back from a file: tuples are lists."""
    return json.loads(json.dumps(value))


def _schedule_record(label: str, study: Study) -> str | dict[str, str]:
    """A function is known by the orders that it gives, so that a checkpoint notices an edit to it."""
    if not isinstance(schedule := study.schedules[label], Custom):
        return label
    digest = hashlib.sha256()
    kernel, soc = next(iter(study.kernels.values())), next(iter(study.socs.values()))
    for shape in study.shapes:
        with suppress(InputError):
            digest.update(
                np.stack(make_plan(shape.gemm, kernel, soc, schedule).items).astype("<i8").tobytes()
            )
    return {"function": schedule.label, "orders_sha256": digest.hexdigest()}


def arguments_from(record: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `new_study` that `record_of` recorded. No code is run, and no other file is read."""
    check_format(record.get("format"), FORMAT_VERSION)
    if not all(record[key] for key in ("socs", "kernels", "schedules")):
        raise InputError("socs, kernels and schedules must each list at least one")
    for schedule in record["schedules"]:
        if not isinstance(schedule, str):
            raise InputError(f"schedule is the function {schedule['function']!r}, and a file never runs code")
    shapes = (Shape(one["name"], Gemm.from_keys(one["gemm"]), one["count"]) for one in record["shapes"])
    return {
        "shapes": load_shapes(shapes),
        "socs": [_soc_from(one["settings"], one["statuses"]) for one in record["socs"]],
        "schedules": {text: parse_schedule(text) for text in record["schedules"]},
        "kernels": list(map(Kernel.from_keys, record["kernels"])),
        "retune": record["retune"],
        "spread": record["spread"],
        "l2_capacity": None,
        "model": record["model"],
    }


def _soc_from(settings: Mapping[str, Any], statuses: Mapping[str, str]) -> Soc:
    return Soc.from_figures(
        {key: Figure(value, Origin(statuses[key], "a saved sweep")) for key, value in settings.items()}
    )
