"""The three compiled L2s behind one pair of functions. Only the one in use is compiled."""

from collections.abc import Callable

from l2sim.engines.compiling import inlined_by_type
from l2sim.engines.memory.ages import ages_of
from l2sim.engines.memory.block_cache import BlockCache, access_block, new_block_cache
from l2sim.engines.memory.directory import new_directory
from l2sim.engines.memory.general_cache import GeneralCache, access_sectors, new_general_cache
from l2sim.engines.memory.interface import GENERAL, Lookup
from l2sim.engines.memory.line_cache import LineCache, access_lines, new_line_cache
from l2sim.hardware import Soc

CompiledL2 = BlockCache | LineCache | GeneralCache

_ACCESS: dict[type, Callable[..., Lookup]] = {
    BlockCache: access_block,
    LineCache: access_lines,
    GeneralCache: access_sectors,
}
access = inlined_by_type(_ACCESS)


def new_l2(soc: Soc, cache: str, ways: int, typical_lines: int) -> CompiledL2:
    """`typical_lines`, of a transfer, sizes the hash table."""
    if cache == GENERAL:
        return new_general_cache(soc, ways)
    if cache == "block":
        ages = ages_of(soc, ways)
        return new_block_cache(new_directory(ages[-1], soc.line_size_bytes, typical_lines), ages)
    return new_line_cache(new_directory(soc.l2_sets * ways, soc.line_size_bytes, typical_lines), soc, ways)
