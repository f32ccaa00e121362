"""The line cache against pycachesim and against a plain reference, and both caches by hand."""

from collections import Counter

import cachesim
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import OPERANDS, READ, UPDATE, hash_below
from support import lines_of, logged, small_cases

import l2sim
from l2sim import Gemm, Read, Write

MIB = 2**20


def data_of(accesses, **changes):
    return l2sim.replay([accesses], l2sim.load_soc(**{"l2_index": "modulo"} | changes)).operands["data"]


@st.composite
def strided_traces(draw):
    """Draw a trace of a few distinct rectangles, which often repeat and often overlap."""
    unit = draw(st.sampled_from([1, 128, 512]))
    amounts = (
        st.integers(low, high // unit).map(lambda n: n * unit)
        for low, high in ((0, 40000), (1, 1500), (0, 4096))
    )
    shapes = st.builds(lambda at, size, gap, rows: (at, size, rows, size + gap), *amounts, st.integers(1, 12))
    return draw(
        st.lists(st.sampled_from(draw(st.lists(shapes, min_size=1, max_size=12))), min_size=1, max_size=60)
    )


@pytest.mark.parametrize("policy", ["lru", "fifo"])
@given(trace=strided_traces(), sets=st.integers(1, 20), ways=st.integers(1, 6))
def test_counts_equal_pycachesim(policy, trace, sets, ways):
    memory, cache = cachesim.MainMemory(), cachesim.Cache("L2", sets, ways, 512, policy.upper())
    memory.load_to(cache)
    memory.store_from(cache)
    addresses = [line * 512 for at, size, rows, pitch in trace for line in lines_of(at, rows, size, pitch)]
    cachesim.CacheSimulator(cache, memory).load(addresses)
    ours = data_of([Read(*shape) for shape in trace], l2_sets=sets, l2_ways=ways, l2_replacement=policy)
    assert (ours.read_hits, ours.read_misses) == (cache.stats()["HIT_count"], cache.stats()["MISS_count"])


class PlainCache:
    """Each set is a dict from line to the operand that dirtied it, oldest first."""

    def __init__(self, soc):
        self.soc, self.sets, self.written = soc, [{} for _ in range(soc.l2_sets)], Counter()

    def touch(self, line, writer, allocates):
        hashed = self.soc.l2_index == "hashed"
        held = self.sets[hash_below(line, len(self.sets)) if hashed else line % len(self.sets)]
        hit = line in held
        if hit:
            earlier = held.pop(line) if self.soc.l2_replacement == "lru" else held[line]
            held[line] = writer or earlier
        elif allocates:
            if len(held) == self.soc.l2_ways:
                self.written[held.pop(next(iter(held)))] += 1
            held[line] = writer
        else:
            self.written[writer] += 1
        return hit

    def flushed(self):
        return self.written + Counter(writer for held in self.sets for writer in held.values())


@settings(max_examples=3 * settings().max_examples)
@given(small_cases())
def test_line_cache_equals_a_plain_one_on_gemm_streams(case):
    """GEMMs take the shortcuts that arbitrary traces cannot."""
    soc = case["soc"].replace(
        l2_merging="wait", l2_replacement=case["soc"].l2_replacement.replace("random", "lru")
    )
    case |= {"soc": soc, "kernel": case["kernel"].replace(bypass=())}
    plain = PlainCache(soc)
    for entry in logged(**case)[0]:
        writer = None if entry["kind"] == READ else OPERANDS[entry["operand"]]
        allocates = entry["kind"] in (READ, UPDATE) or soc.l2_write_policy != "around"
        shape = (int(entry[name]) for name in ("address", "rows", "row_bytes", "pitch_bytes"))
        met = [plain.touch(line, writer, allocates) for line in lines_of(*shape, soc.line_size_bytes)]
        assert (entry["hits"], entry["misses"]) == (met.count(True), met.count(False))
    if case["start"] == "cold":
        for name, traffic in l2sim.simulate(**case).operands.items():
            assert traffic.memory_write_bytes == plain.flushed()[name] * soc.line_size_bytes


@given(trace=strided_traces(), data=st.data())
def test_dirty_lines_survive_overlapping_reads(trace, data):
    soc = l2sim.load_soc(l2_sets=5, l2_ways=4)
    accesses = [data.draw(st.sampled_from([Read, Write]))(*shape) for shape in trace]
    plain = PlainCache(soc)
    for access in accesses:
        for line in lines_of(access.address, access.rows, access.row_bytes, access.pitch_bytes):
            plain.touch(line, "data" if isinstance(access, Write) else None, allocates=True)
    assert l2sim.replay([accesses], soc).memory_write_bytes == plain.flushed()["data"] * 512


@given(small_cases())
def test_block_cache_equals_line_cache_when_nothing_is_evicted(case):
    case["soc"] = case["soc"].replace(l2_size="32MiB", l2_ways=16, l2_index="modulo", l2_replacement="lru")
    block, line = (l2sim.simulate(**case, cache=cache) for cache in ("block", "line"))
    for name in "ABC":
        assert block.operands[name].read_misses == pytest.approx(line.operands[name].read_misses, rel=0.02)
    assert block.memory_write_bytes == line.memory_write_bytes


@pytest.mark.parametrize(
    ("changes", "k", "cache"),
    [
        ({}, 512, "block"),
        ({}, 500, "line"),
        ({}, 1000 + 1024, "block"),
        ({}, 1024 + 8, "line"),
        ({"l2_index": "modulo"}, 1000 + 1024, "line"),
        ({"l2_index": "hashed"}, 512, "block"),
        ({"l2_replacement": "fifo"}, 512, "line"),
        ({"l2_partitions": 2, "sector_size": 128}, 512, "block"),
        ({"l2_partitions": 2, "l2_placement": "copy"}, 512, "line"),
    ],
)
def test_block_cache_hands_over_where_it_would_be_wrong(changes, k, cache):
    result = l2sim.simulate(Gemm(m=512, n=512, k=k), l2sim.load_soc(**changes), cache="block")
    assert result.cache == cache
    assert any("in place of the block cache" in note for note in result.notes) == (cache == "line")


def test_addresses_are_not_cut_to_32_bits():
    assert data_of([Read(0, 512), Read(2**32, 512)]).read_misses == 2


def test_an_unaligned_read_touches_two_lines():
    data = data_of([Read(256, 512)])
    assert (data.read_hits, data.read_misses, data.memory_read_bytes) == (0, 2, 1024)


def test_an_empty_way_does_not_match_address_zero():
    assert data_of([Read(0, 512)]).read_misses == 1


@pytest.mark.parametrize(("size", "sets"), [(192, 16384), (168, 14336)])
def test_geometry_is_taken_as_given(size, sets):
    assert l2sim.load_soc(l2_size=size * MIB).l2_sets == sets
    fills = [Read(at * MIB, MIB) for at in range(size)]
    assert data_of(fills * 2, l2_size=size * MIB).read_hit_rate == 0.5
    same_set = [Read(0, 512, rows=25, pitch_bytes=sets * 512)]
    assert data_of(same_set * 2, l2_size=size * MIB).read_hits == 0


@pytest.mark.parametrize(
    ("policy", "fetched", "later_hits"), [("allocate", 0, 1), ("fetch", 512, 1), ("around", 0, 0)]
)
def test_write_miss_policies(policy, fetched, later_hits):
    data = data_of([Write(0, 512)], l2_write_policy=policy)
    assert (data.write_misses, data.memory_write_bytes, data.memory_read_bytes) == (1, 512, fetched)
    assert data_of([Write(0, 512), Read(0, 512)], l2_write_policy=policy).read_hits == later_hits


def test_random_replacement_keeps_some_of_a_cyclic_scan_and_repeats():
    scan = [Read(0, 48 * 512)] * 20
    runs = [data_of(scan, l2_sets=4, l2_ways=8, l2_replacement="random", seed=seed) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]
    assert 0.2 < runs[0].read_hit_rate < 0.6
    assert data_of(scan, l2_sets=4, l2_ways=8).read_hits == 0


@pytest.mark.parametrize("cache", ["line", "block"])
def test_rows_shorter_than_a_line(cache):
    gemm = Gemm(m=16, n=256, k=256, dtype="bf16")
    log, _ = logged(gemm, l2sim.load_soc(), kernel=l2sim.load_kernel(tile="16x256x64"), cache=cache)
    b = [(e["rows"] * e["row_bytes"], e["hits"], e["misses"]) for e in log if OPERANDS[e["operand"]] == "B"]
    assert b == [(32768, 0, 256), *[(32768, 256, 0)] * 3]


@pytest.mark.parametrize(("capacity", "ways"), [("full", 24), ("safe", 17), (0.5, 12)])
def test_capacity_is_a_whole_number_of_ways(capacity, ways):
    def hits(lines):
        reads = [[Read(0, lines * 512)] * 2]
        return l2sim.replay(reads, l2sim.load_soc(l2_sets=1), l2_capacity=capacity).operands["data"].read_hits

    assert (hits(ways), hits(ways + 1)) == (ways, 0)


@pytest.mark.parametrize("l2_size", ["4MiB", "6MiB", "8MiB", "12MiB"])
def test_block_cache_loses_lines_as_a_hashed_index_does(l2_size):
    soc = l2sim.load_soc(cores=4, l2_index="hashed", l2_size=l2_size)
    gemm = Gemm(m=1024, n=2048, k=1024)
    block, line = (l2sim.simulate(gemm, soc, start="warm", cache=cache) for cache in ("block", "line"))
    assert (block.cache, line.cache) == ("block", "line")
    assert block.l2_read_hit_rate == pytest.approx(line.l2_read_hit_rate, abs=0.015)
    assert block.memory_write_bytes == pytest.approx(line.memory_write_bytes, abs=0.03 * 2 * gemm.m * gemm.n)


@pytest.mark.parametrize("b_layout", ["nk", "kn"])
@pytest.mark.parametrize("l2_size", ["6MiB", "96MiB"])
def test_block_cache_follows_lines_that_neighbours_share(l2_size, b_layout):
    soc, gemm = l2sim.load_soc(cores=4, l2_size=l2_size), Gemm(m=1024, n=2040, k=2040, b_layout=b_layout)
    block, line = (l2sim.simulate(gemm, soc, cache=cache) for cache in ("block", "line"))
    assert (block.cache, line.cache) == ("block", "line")
    assert block.memory_read_bytes == pytest.approx(line.memory_read_bytes, rel=0.03)
    assert block.operands["C"].write_misses == pytest.approx(line.operands["C"].write_misses, rel=0.03)
    assert block.time_us == pytest.approx(line.time_us, rel=0.02)


def test_block_cache_hands_over_where_pieces_of_tiles_share_lines():
    gemm = Gemm(m=512, n=2040, k=2040)
    assert l2sim.simulate(gemm, schedule="aswt:window=4,split_m=2,split_n=1", cache="block").cache == "line"
