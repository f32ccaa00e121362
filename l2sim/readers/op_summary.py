"""msprof's op_summary_*.csv and torch_npu's kernel_details.csv: one row for each launch."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from l2sim.errors import InputError
from l2sim.files.tables import Row, read_table
from l2sim.readers.launches import (
    DURATION_US,
    READ_COLUMNS,
    VECTOR_ONLY,
    Launch,
    number_in,
    reads_in,
    text_in,
)
from l2sim.readers.operands import Recovered, Tensor, recover
from l2sim.settings.values import integer, number, several
from l2sim.workload.named_shapes import Skipped

HEADER = ("name", "type", "duration_us")
ALIASES = {
    "op_name": "name",
    "op_type": "type",
    "task_type": "accelerator_core",
    "task_duration_us": "duration_us",
    "block_num": "block_dim",
}

_RATIOS = {
    "cube": "aic_mac_ratio",
    "mte1": "aic_mte1_ratio",
    "mte2": "aic_mte2_ratio",
    "fixpipe": "aic_fixpipe_ratio",
}
_ARITHMETIC_RATIOS = ("aic_mac_fp16_ratio", "aic_mac_int8_ratio")
_DECIMALS = ("duration_us", "aicore_time_us", *_RATIOS.values(), *_ARITHMETIC_RATIOS)
_INTEGERS = ("block_dim", "aic_total_cycles", "aiv_total_cycles", *READ_COLUMNS)
_TENSOR_COLUMNS = [
    f"{side}_{part}" for side in ("input", "output") for part in ("shapes", "data_types", "formats")
]

_VENDOR = re.compile(r"(?:(?:quant|transpose)?batch|grouped)?matmul(?:v\d)?")
_FUSED = re.compile("allreduce|reducescatter|allgather|alltoall|swiglu|routing|weightquant")
_DIMENSIONS = several(integer(0, 2**40))
_RATIO = number(0, 1.05)
_CORE_TIME_SLACK = 1.5  # the two clocks differ a little; a corrupt counter is out by hundreds of times


def read_op_summary(path: Path, wanted: str) -> Iterator[Launch | Skipped | None]:
    """A Launch for each matmul, and None for each other kernel. `wanted`, if given, picks by name instead."""
    for row in read_table(path, HEADER, aliases=ALIASES, decimals=_DECIMALS, integers=_INTEGERS):
        name, operator = row.raw("name"), _operator(row)
        if not (wanted.lower() in name.lower() if wanted else _may_be_matmul(row, operator)):
            yield None
            continue
        try:
            with row.located():
                yield _launch(row, operator)
        except InputError as error:
            yield Skipped(name, str(error))


def _operator(row: Row) -> str:
    """Level 0 leaves the column empty. An aclnn name then ends with it; a graph's adds a number to it."""
    name = row.raw("name")
    from_name = name.rpartition("_")[2] if name.startswith("aclnn") else name.rpartition("/")[2]
    return (text_in(row, "type") or re.sub(r"(?<![vV\d])[-_]?(op)?\d+$", "", from_name[-200:])).lower()


def _may_be_matmul(row: Row, operator: str) -> bool:
    """By its operator; or, as with a directly launched kernel, by using the cube with no shapes recorded."""
    if "matmul" in operator or "gemm" in operator:
        return True
    on_cube = text_in(row, "accelerator_core").upper() in ("AI_CORE", "MIX_AIC") or _counted(row, "aic")
    is_direct = not row.raw("name").startswith("aclnn") and operator == row.raw("name").lower()
    return on_cube and is_direct and not text_in(row, "input_shapes")


def _counted(row: Row, core: str) -> bool:
    return bool(text_in(row, f"{core}_total_cycles").strip("0.,"))


def _launch(row: Row, operator: str) -> Launch:
    is_vector = text_in(row, "accelerator_core").upper() == "AI_VECTOR_CORE"
    if is_vector or (_counted(row, "aiv") and not _counted(row, "aic")):
        raise InputError(VECTOR_ONLY)
    if _FUSED.search(operator):
        raise InputError("it fuses a matmul with other work, which l2sim does not model")
    time_us = DURATION_US.parse("the duration", row["duration_us"])
    core_us, block_dim = number_in(row, "aicore_time_us"), number_in(row, "block_dim")
    if core_us and core_us > _CORE_TIME_SLACK * time_us:
        raise InputError(
            f"its counters are corrupt: aicore_time is {core_us:g} us in a task of {time_us:g} us"
        )
    vendor = bool(_VENDOR.fullmatch(operator))
    recovered = _recover_row(row, operator, vendor)
    cycles = number_in(row, "aic_total_cycles")
    return Launch(
        name=row.raw("name"),
        where=row.where,
        time_us=time_us,
        vendor=vendor,
        gemm=recovered.gemm if recovered else None,
        block_dim=int(block_dim) if block_dim else None,
        clock_hz=cycles / (core_us * block_dim) * 1e6 if cycles and core_us and block_dim else None,
        pipe_ratios=_pipe_ratios(row),
        reads=reads_in([row]),
        notes=recovered.notes if recovered else (),
    )


def _pipe_ratios(row: Row) -> dict[str, float]:
    found = {pipe: number_in(row, column, _RATIO) for pipe, column in _RATIOS.items()}
    if found["cube"] is None:
        found["cube"] = sum(number_in(row, column, _RATIO) or 0 for column in _ARITHMETIC_RATIOS)
    return {pipe: ratio for pipe, ratio in found.items() if ratio is not None} if any(found.values()) else {}


def _recover_row(row: Row, operator: str, vendor: bool) -> Recovered | None:
    if not text_in(row, "input_shapes"):
        return None
    cells = tuple(text_in(row, column) for column in _TENSOR_COLUMNS)
    try:
        return _recover(cells, operator, text_in(row, "hf32_eligible").upper() == "YES")
    except InputError:
        if vendor:
            raise
        return None  # A custom kernel may take its tensors in any order, and list meaningless types.


@lru_cache(maxsize=1024)
def _recover(cells: tuple[str, ...], operator: str, hf32: bool) -> Recovered:
    inputs, outputs = _tensors(*cells[:3]), _tensors(*cells[3:])
    if len(inputs) < 2 or not outputs[0].shape:
        raise InputError(f"inputs {cells[0]!r} and outputs {cells[3]!r} are not those of a matmul")
    a, b, c = inputs[0], inputs[1], outputs[0]
    if operator.startswith("transposebatch"):
        a, c = (_batch_first(one, b.batch) for one in (a, c))
    gemm, notes = recover(a, b, c, grouped="grouped" in operator)
    # Quantised operators take a scale and an offset before their bias.
    bias_at = 4 if operator.startswith("quant") else 2
    has_bias = len(inputs) > bias_at and inputs[bias_at].shape[-1:] == (gemm.n,)
    dtype = "hf32" if hf32 and gemm.dtype == "fp32" else gemm.dtype
    return Recovered(gemm.replace(bias=has_bias, dtype=dtype), notes)


def _tensors(shapes: str, types: str, formats: str) -> list[Tensor]:
    dimensions = shapes.split(";")
    padding = [""] * len(dimensions)
    return [
        Tensor(_DIMENSIONS.parse("a shape", shape), dtype, "NZ" in layout.upper())
        for shape, dtype, layout in zip(
            dimensions, types.split(";") + padding, formats.split(";") + padding, strict=False
        )
    ]


def _batch_first(tensor: Tensor, batch: int) -> Tensor:
    """TransposeBatchMatMul may keep the batch in the middle."""
    if len(tensor.shape) != 3 or tensor.shape[0] == batch:
        return tensor
    rows, middle, columns = tensor.shape
    return Tensor((middle, rows, columns), tensor.dtype)
