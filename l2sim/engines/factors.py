"""Empirical costs of a load, which a chip may give in place of the mechanisms in costs.py."""

from typing import NamedTuple

import numpy as np

from l2sim.engines.requests import Floats, is_strided
from l2sim.hardware.soc import Soc
from l2sim.program.program import Table
from l2sim.workload import ceil_div

_ALIGNMENTS_BYTES = (256, 128, 32, 1)


class Factored(NamedTuple):
    """In cycles, but for the factor."""

    hit: Floats
    per_miss: Floats
    miss_factor: Floats
    per_sharer: Floats


def with_factors(hit_cycles: Floats, transfers: Table, soc: Soc) -> Factored:
    line = soc.line_size_bytes
    rows, row_bytes, pitch = transfers["rows"], transfers["row_bytes"], transfers["pitch_bytes"]
    strided = is_strided(transfers)
    requests = np.where(strided, rows * ceil_div(row_bytes, line), ceil_div(rows * row_bytes, line))
    conflicts = strided & (pitch % max(soc.conflict_pitch_bytes, 1) == 0) & (soc.conflict_pitch_bytes > 0)
    hit = np.maximum(hit_cycles, requests * soc.request_cycles) * np.where(
        conflicts, soc.conflict_factor, 1.0
    )
    if any(soc.misalignment_cycles):
        # Rows longer than a line lie end to end with others, so their length sets their starts too.
        starts = np.gcd(pitch, np.where(row_bytes > line, row_bytes, line))
        alignments = [~strided | (starts % line == 0), *(starts % size == 0 for size in _ALIGNMENTS_BYTES)]
        hit = hit + requests * np.select(alignments, [0.0, *soc.misalignment_cycles])
    return Factored(
        hit=np.maximum(hit, strided * soc.least_load_cycles),
        per_miss=np.where(transfers["fractal"], soc.fractal_miss_cycles, soc.miss_cycles),
        miss_factor=np.where(conflicts, soc.conflict_miss_factor, 1.0),
        per_sharer=requests * soc.shared_request_cycles,
    )
