"""A study's inputs as the plain data that its results and checkpoints record, and those results in files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.files.documents import parse_json, read_json
from l2sim.base.files.outputs import check_writable, replacing, write_table, write_text
from l2sim.base.files.text import PathLike, as_path, reading, suffix_of
from l2sim.base.settings.presets import Figure, Origin
from l2sim.base.settings.values import TEXT
from l2sim.hardware import Soc
from l2sim.problems import Gemm
from l2sim.problems.attention import Attention
from l2sim.problems.kernel import Kernel, Preset
from l2sim.problems.layers import Layers
from l2sim.problems.named_shapes import COUNT
from l2sim.problems.state import StateUpdate
from l2sim.running.checkpoints import VERSIONS, read_checkpoint
from l2sim.schedules.families import Custom, parse_schedule
from l2sim.schedules.plan import make_plan
from l2sim.search.studies.study import Part, PartWork, Study
from l2sim.workloads.chain import Chain
from l2sim.workloads.serving import ServedRun
from l2sim.workloads.streams import Read, Streams, Write
from l2sim.workloads.tiled import TiledKernel

MAX_RECORDED_ACCESSES = 2**16
_SUFFIXES = (".csv", ".json", ".parquet")
_PARQUET_KEY = "l2sim"

Rows = Sequence[Mapping[str, Any]]


def record_of(study: Study) -> dict[str, Any]:
    """Every setting by value, so that it depends on no preset or file."""
    record = {
        **VERSIONS,
        "shapes": [
            {"name": part.name, "count": part.times, **_work_record(part.work)} for part in study.parts
        ],
        "socs": [_soc_record(soc) for soc in study.socs.values()],
        "kernels": [kernel.to_dict() for kernel in study.kernels.values()],
        "schedules": [_schedule_record(label, study) for label in study.schedules],
        "model": study.model,
        "retune": study.retune,
        "spread": study.spread,
        "defaults": _left_out(study),
    }
    return dict(as_data(record | ({"served": asdict(study.served)} if study.served else {})))


def _left_out(study: Study) -> dict[str, Any]:
    """Record what the caller left to the kernel's framework, which may choose anew at each point."""
    presets = [kernel.preset for kernel in study.kernels.values()]
    return {
        "presets": [preset and [preset.framework, sorted(preset.stated)] for preset in presets],
        "layouts": [[gemm.open_layouts for gemm in part.gemms] for part in study.parts],
        "schedule": study.own_order,
        "families": study.own_orders,
    }


def _reopened(study: Study, left_out: Mapping[str, Any]) -> Study:
    """Leave to the framework again whatever `_left_out` recorded."""
    kernels = {
        label: replace(kernel, preset=preset and Preset(preset[0], frozenset(preset[1])))
        for (label, kernel), preset in zip(study.kernels.items(), left_out["presets"], strict=True)
    }
    parts = []
    for part, layouts in zip(study.parts, left_out["layouts"], strict=True):
        gemms = [
            gemm.replace(**{key: getattr(Gemm, key) for key in keys})
            for gemm, keys in zip(part.gemms, layouts, strict=True)
        ]
        parts.append(part.with_gemms(gemms))
    study = replace(study, own_order=bool(left_out["schedule"]), own_orders=bool(left_out["families"]))
    return replace(study, parts=tuple(parts), kernels=kernels)


def as_data(value: Any) -> Any:
    """As it would come back from a file: tuples are lists."""
    return json.loads(json.dumps(value))


def _work_record(work: PartWork) -> dict[str, Any]:
    if isinstance(work, Attention | Layers | StateUpdate | TiledKernel):
        return {type(work).__name__.lower(): work.to_dict()}
    if isinstance(work, Gemm):
        return {"gemm": work.to_dict()}
    if isinstance(work, Chain):
        return {"chain": [gemm.to_dict() for gemm in work]}
    if len(work.transfers) > MAX_RECORDED_ACCESSES:
        return {"streams_sha256": work.digest}
    return {
        "streams": [[[type(step).__name__, *astuple(step)] for step in steps] for steps in work.accesses()]
    }


def _work_from(record: Mapping[str, Any]) -> PartWork:
    if "tiledkernel" in record:
        raise InputError("a TiledKernel is a function, and a file never runs code; call sweep again")
    if "attention" in record:
        return Attention.from_keys(record["attention"])
    if "stateupdate" in record:
        return StateUpdate.from_keys(record["stateupdate"])
    if "layers" in record:
        return Layers.from_dict(record["layers"])
    if "streams_sha256" in record:
        raise InputError(
            f"streams of over {MAX_RECORDED_ACCESSES:,} accesses are not recorded; call sweep again"
        )
    if "streams" in record:
        kinds: dict[str, type[Read | Write]] = {"Read": Read, "Write": Write}
        return Streams.of([kinds[kind](*values) for kind, *values in steps] for steps in record["streams"])
    return (
        Chain(map(Gemm.from_keys, record["chain"])) if "chain" in record else Gemm.from_keys(record["gemm"])
    )


def _schedule_record(label: str, study: Study) -> str | dict[str, str]:
    """A function is known by the orders that it gives, so that a checkpoint notices an edit to it."""
    if not isinstance(schedule := study.schedules[label], Custom):
        return label
    digest = hashlib.sha256()
    kernel, soc = next(iter(study.kernels.values())), next(iter(study.socs.values()))
    for gemm in (gemm for part in study.parts for gemm in part.gemms):
        with suppress(InputError):
            digest.update(np.stack(make_plan(gemm, kernel, soc, schedule).items).astype("<i8").tobytes())
    return {"function": schedule.label, "orders_sha256": digest.hexdigest()}


def study_from(record: Mapping[str, Any]) -> Study:
    """The study that `record_of` recorded. No code is run, and no other file is read."""
    if not all(record[key] for key in ("shapes", "socs", "kernels", "schedules")):
        raise InputError("shapes, socs, kernels and schedules must each list at least one")
    for schedule in record["schedules"]:
        if not isinstance(schedule, str):
            raise InputError(f"schedule is the function {schedule['function']!r}, and a file never runs code")
    study = Study.of(
        parts=[
            Part(TEXT.parse("name", part["name"]), _work_from(part), COUNT.parse("count", part["count"]))
            for part in record["shapes"]
        ],
        socs=[_soc_from(soc["settings"], soc["statuses"]) for soc in record["socs"]],
        schedules={text: parse_schedule(text) for text in record["schedules"]},
        kernels=map(Kernel.from_keys, record["kernels"]),
        retune=record["retune"],
        spread=record["spread"],
        l2_capacity=None,
        model=record["model"],
        served=_served_from(record["served"]) if "served" in record else None,
    )
    return _reopened(study, record["defaults"]) if "defaults" in record else study


def _served_from(record: Mapping[str, Any]) -> ServedRun:
    served = ServedRun(**{**record, "tokens": tuple(record["tokens"])})
    served.heading()  # A damaged record fails here, and not once the sweep has been run.
    return served


def _soc_record(soc: Soc) -> dict[str, Any]:
    statuses = {key: figure.origin.status for key, figure in soc.figures().items()}
    return {"settings": soc.to_dict(), "statuses": statuses}


def _soc_from(settings: Mapping[str, Any], statuses: Mapping[str, str]) -> Soc:
    return Soc.from_figures(
        {key: Figure(value, Origin(statuses[key], "a saved sweep")) for key, value in settings.items()}
    )


def inputs_path(csv_path: PathLike) -> Path:
    """CSV has no place for them that every reader skips."""
    return Path(f"{csv_path}.inputs.json")


def check_results_file(path: PathLike) -> str:
    """Its suffix, if `save_results` can write it."""
    suffix = suffix_of("out", path, _SUFFIXES)
    if suffix == ".parquet":
        _check_pyarrow(path)
    if suffix == ".csv":
        check_writable(inputs_path(path))
    check_writable(path)
    return suffix


def _check_pyarrow(path: PathLike) -> None:
    if not find_spec("pyarrow"):
        raise InputError(f"{path} needs PyArrow; install it with: pip install 'l2sim[parquet]'")


def save_results(path: PathLike, rows: Rows, document: Mapping[str, Any]) -> None:
    suffix, inputs = check_results_file(path), {"inputs": document["inputs"]}
    if suffix == ".json":
        write_text(path, json.dumps(document) + "\n")
    elif suffix == ".csv":
        write_text(inputs_path(path), json.dumps(inputs, indent=1) + "\n")
        write_table(path, rows)
    else:
        import pyarrow
        from pyarrow import parquet

        columns = {key: _of_one_type([row.get(key) for row in rows]) for key in _keys(rows)}
        with replacing(path) as scratch:
            parquet.write_table(pyarrow.table(columns, metadata={_PARQUET_KEY: json.dumps(inputs)}), scratch)


def _keys(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _of_one_type(values: list[Any]) -> list[Any]:
    """A setting such as split_k may be a number or a word, but a Parquet column has one type."""
    has_text = any(isinstance(value, str) for value in values)
    return [value if value is None else str(value) for value in values] if has_text else values


def read_inputs(path: PathLike) -> dict[str, Any]:
    """Return the inputs that a result or a checkpoint records, in the format that it has."""
    suffix, source = Path(path).suffix.lower(), as_path(path)
    with reading(path) as file:
        if (checkpoint := read_checkpoint(file)) is not None:
            return checkpoint.header
    if suffix == ".parquet":
        _check_pyarrow(path)
        from pyarrow import parquet

        try:
            text = (parquet.read_schema(source).metadata or {}).get(_PARQUET_KEY.encode(), b"{}").decode()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        document = parse_json(text, str(path))
    else:
        document = read_json(inputs_path(path) if suffix == ".csv" else path)
    if not isinstance(document.get("inputs"), dict):
        raise InputError(f"{path} records no inputs; it must be a result or a checkpoint of a sweep")
    return dict(document["inputs"])
