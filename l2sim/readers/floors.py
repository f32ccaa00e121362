"""The least time that a chip needs for a matmul, and measured times that it could not have reached."""

from math import inf

from l2sim.base.errors import InputError
from l2sim.hardware import Soc, load_soc
from l2sim.hardware.presets import ascend_presets
from l2sim.problems import Gemm
from l2sim.readers.measurements import Measurement
from l2sim.workloads.bounds import distinct_bytes
from l2sim.workloads.starts import History

IMPOSSIBLE = "its time is impossible"
_MARGIN = 1.5  # over the preset's rates: memory's ceiling is 1.3 times the rate that boards reach


def why_impossible(row: Measurement, soc: Soc) -> str | None:
    """A reason that begins with IMPOSSIBLE; or None, if the chip could have run the row in its time."""
    if not (row.gemm and row.time_us):
        return None
    floors_us = _floors_us(row, soc)
    work = max(floors_us, key=floors_us.__getitem__)
    if row.time_us * _MARGIN >= floors_us[work]:
        return None
    if row.gemm.group_rows:
        cause = "some experts were idle, or the buffer was not full"
    else:
        cause = "check the chip, the shape, the type and the unit of time"
    return f"{IMPOSSIBLE}, as {work} takes {soc.name} at least {floors_us[work]:,.1f} us; {cause}"


def why_impossible_anywhere(row: Measurement, cores: int | None) -> str | None:
    """For a row whose chip is not named: on the default, and on every preset with so many cores."""
    if not (reason := why_impossible(row, load_soc())):
        return None
    chips = ascend_presets()
    alike = [chip for chip in chips if chip.cores == cores]
    return reason if all(why_impossible(row, chip) for chip in alike or chips) else None


def roofline_us(gemm: Gemm, soc: Soc, memory_read_bytes: int) -> float:
    """Return the time of an ideal kernel that must read so many bytes from memory, its launch included."""
    sizes = distinct_bytes(gemm)
    memory_bytes = memory_read_bytes + max(sizes["C"] - soc.l2_size_bytes, 0)
    seconds = max(
        _arithmetic_seconds(gemm, soc),
        memory_bytes / soc.memory_bandwidth_bytes_per_s,
        sum(sizes.values()) / (soc.l2_bandwidth_bytes_per_s or inf),
    )
    return 1e6 * seconds + soc.launch_cost_us(soc.cores)


def _arithmetic_seconds(gemm: Gemm, soc: Soc) -> float:
    macs_per_s: float = (getattr(soc, f"macs_{gemm.cube_dtype}") or inf) * soc.cores * soc.clock_hz
    return gemm.flops / 2 / macs_per_s


def _floors_us(row: Measurement, soc: Soc) -> dict[str, float]:
    """Whatever the start says, L2 may have held the inputs; but not a model's experts."""
    assert row.gemm
    gemm, sizes = row.gemm, distinct_bytes(row.gemm)
    memory = max(soc.memory_bandwidth_bytes_per_s, soc.other_memory_bandwidth_bytes_per_s or 0)
    seconds = {
        "its arithmetic": _arithmetic_seconds(gemm, soc),
        "moving its tensors": max(
            (sum(sizes.values()) - soc.l2_size_bytes) / memory,
            sum(sizes.values()) / (soc.l2_bandwidth_bytes_per_s or inf),
        ),
    }
    if gemm.group_rows and _fetches_weights(row, soc):
        seconds[f"reading all {len(gemm.group_rows)} experts"] = sizes["B"] / memory
    return {work: 1e6 * time for work, time in seconds.items()}


def _fetches_weights(row: Measurement, soc: Soc) -> bool:
    history = History.of(row.start)
    if "b" in history.fresh and not history.loops:
        return True
    try:
        return "b" in row.case_on(soc).plan.kernel.bypass  # type: ignore[union-attr]
    except InputError:
        return False
