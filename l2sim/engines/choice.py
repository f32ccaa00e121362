"""When the block cache cannot stand in for the line cache."""

from l2sim.hardware.soc import Soc
from l2sim.program.program import Program

_NEGLIGIBLE_SHARE = 0.005


def why_line_is_needed(program: Program, soc: Soc) -> str:
    """The reason, or nothing if the block cache will do."""
    if soc.l2_index != "modulo":
        return "that has no sets to hash"
    if soc.l2_replacement != "lru":
        return "that has only LRU"
    total_bytes = sharing_bytes = 0.0
    for phase in program.phases:
        transfers = phase.transfers
        size_bytes = transfers["rows"] * transfers["row_bytes"] * ~transfers["bypass"]
        total_bytes += phase.total(size_bytes)
        sharing_bytes += phase.total(size_bytes * ~transfers["exclusive"])
    if sharing_bytes > _NEGLIGIBLE_SHARE * total_bytes:
        return "different transfers share lines"
    return ""
