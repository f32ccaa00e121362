"""Work out the least time that a chip needs for a matmul, and spot measured times that are below it.

Such a time usually means that the row names the wrong chip or unit, or lists experts that were idle.

The floor is the longest of the arithmetic at the cube's peak, the tensors through L2, and whatever L2 cannot
hold through memory. A row that is too far below it enters no verdict, score or fit. The usual case is a
GroupedMatmul in decoding, for which `compare_profile` estimates the active experts instead.
"""

from math import inf

from l2sim.base.errors import InputError
from l2sim.hardware import Soc, load_soc
from l2sim.hardware.presets import ascend_presets
from l2sim.problems import Gemm
from l2sim.readers.measurements import Measurement
from l2sim.workloads.bounds import distinct_bytes
from l2sim.workloads.starts import History

IMPOSSIBLE = "its time is impossible"
# A board is allowed to be this much faster than its preset. Memory's ceiling is 1.3 times the rate that
# boards reach, so a smaller margin could reject a true time.
_MARGIN = 1.5


def why_impossible(row: Measurement, soc: Soc) -> str | None:
    """Return a reason that begins with IMPOSSIBLE, or None if the chip can reach the row's time."""
    if not (row.gemm and row.time_us):
        return None
    floors_us = _floors_us(row, soc)
    bottleneck = max(floors_us, key=floors_us.__getitem__)
    if row.time_us * _MARGIN >= floors_us[bottleneck]:
        return None
    if row.gemm.group_rows:
        cause = "probably some experts were idle, or the buffer was not full"
    else:
        cause = "check the chip, the shape, the type and the unit of time"
    return (
        f"{IMPOSSIBLE}, because {bottleneck} takes {soc.name} at least {floors_us[bottleneck]:,.1f} us; "
        f"{cause}"
    )


def why_impossible_anywhere(row: Measurement, cores: int | None) -> str | None:
    """Return why the time of a row whose chip is unknown is impossible, or None if some chip allows it.

    The chips tried are the default one and every preset with this many cores. If no preset has that many, all
    are tried.
    """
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
    """Return the least time of each part of the work, under the words that describe that part.

    Whatever the row's start says, L2 may have held the inputs. The exception is the weights of a model's
    experts.
    """
    assert row.gemm
    gemm, sizes = row.gemm, distinct_bytes(row.gemm)
    memory_bytes_per_s = max(soc.memory_bandwidth_bytes_per_s, soc.other_memory_bandwidth_bytes_per_s or 0)
    seconds = {
        "its arithmetic": _arithmetic_seconds(gemm, soc),
        "moving its tensors": max(
            (sum(sizes.values()) - soc.l2_size_bytes) / memory_bytes_per_s,
            sum(sizes.values()) / (soc.l2_bandwidth_bytes_per_s or inf),
        ),
    }
    if gemm.group_rows and _fetches_weights(row, soc):
        seconds[f"reading all {len(gemm.group_rows)} experts"] = sizes["B"] / memory_bytes_per_s
    return {work: 1e6 * time for work, time in seconds.items()}


def _fetches_weights(row: Measurement, soc: Soc) -> bool:
    """Return whether all of B must come from memory, because it is new to L2 or bypasses L2."""
    history = History.of(row.start)
    if "b" in history.fresh and not history.loops:
        return True
    try:
        return "b" in row.case_on(soc).plan.kernel.bypass  # type: ignore[union-attr]
    except InputError:
        return False
