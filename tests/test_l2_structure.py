"""Sectors, partitions, tree pseudo-LRU and SRRIP, each by hand in both event engines."""

from functools import partial

import pytest
from hypothesis import given, settings
from internals import hash_below
from support import ROUND_CHIP, small_cases

import l2sim
from l2sim import InputError, Read, Write

LINE = 512
# NEAR has four lines whose home is partition 0, and FAR has four whose home is partition 1.
NEAR, FAR = ([n * LINE for n in range(64) if hash_below(~n, 2) == home][:4] for home in (0, 1))
TWO = {"cores": 2, "l2_partitions": 2}
COPIES = TWO | {"l2_placement": "copy"}


@pytest.fixture(params=["event", "simpy"])
def run(request):
    return lambda *streams, **changes: l2sim.replay(
        streams, ROUND_CHIP.replace(**changes), engine=request.param
    )


def evicted(run, letters, **changes):
    """Read the lines with these letters through one set, and return those that it no longer holds."""

    def hits(letters):
        reads = [Read(ord(letter) * LINE, LINE) for letter in letters]
        return run(reads, l2_sets=1, **changes).operands["data"].read_hits

    return "".join(letter for letter in sorted(set(letters)) if hits(letters + letter) == hits(letters))


def test_plru_follows_its_tree(run):
    """The hit on a turns the root to (c d), where d was used last. Three ways are (a (b c))."""
    plru = partial(evicted, run, l2_replacement="plru")
    assert (plru("abcdae", l2_ways=4), evicted(run, "abcdae", l2_ways=4)) == ("c", "b")
    assert plru("abcdaef", l2_ways=4) == "bc"
    assert plru("abcabd", l2_ways=3) == "a"
    assert plru("abcade", l2_ways=3) == "ab"


def test_srrip_keeps_a_line_that_hit_through_a_short_scan(run):
    """In two ways, a's prediction is 0 after its hit, and each of c, d and e adds one."""
    srrip = partial(evicted, run, l2_replacement="srrip", l2_ways=2)
    assert [srrip(letters) for letters in ("abc", "aabcd", "aabcde")] == ["a", "bc", "abc"]


def test_only_the_sectors_touched_are_fetched(run):
    """Sectors 0 and 1 miss; then 1 hits and 2 misses; then sector 0 hits, and misses in the next line."""
    data = run([Read(100, 100), Read(128, 256), Read(0, 8, 2, LINE)], sector_size=128).operands["data"]
    assert (data.read_hits, data.read_misses, data.memory_read_bytes) == (2, 4, 512)


def test_memory_carries_only_the_sectors_fetched(run):
    short_rows, slow = [Read(0, 128, 8, LINE)], {"memory_bandwidth": "1GB/s"}
    assert (run(short_rows, sector_size=128, **slow).cycles, run(short_rows, **slow).cycles) == (1024, 4096)


def test_a_sector_takes_a_whole_way(run):
    three_lines = [Read(0, 128, 3, LINE)] * 2
    rates = [run(three_lines, sector_size=128, l2_sets=1, l2_ways=ways).l2_read_hit_rate for ways in (2, 3)]
    assert rates == [0, 0.5]


@pytest.mark.parametrize("later", [[], [Read(LINE, LINE, operand="other")]], ids=["left", "evicted"])
def test_only_dirty_sectors_are_written_back(run, later):
    accesses = [Write(0, 256), Read(0, LINE), *later]
    data = run(accesses, sector_size=128, l2_sets=1, l2_ways=1).operands["data"]
    assert (data.read_hits, data.memory_read_bytes, data.memory_write_bytes) == (2, 256, 256)


def test_a_hit_does_not_wait_for_another_sector(run):
    """Core 0 fetches sector 0 until cycle 128, and 1 until 256. Core 1 reads sector 0 twice."""
    first, second = Read(0, 128), Read(128, 128)
    result = run([first, second], [first, first], cores=2, sector_size=128, memory_bandwidth="1GB/s")
    assert [core.time_us for core in result.cores] == pytest.approx([0.256, 0.129])


@settings(max_examples=40)
@given(small_cases())
def test_the_general_cache_counts_as_the_line_cache_does(case):
    """With two ways, a tree is LRU. One core keeps the order of the reads whatever their timing."""
    soc = case.pop("soc").replace(cores=1, l2_sets=32, l2_ways=2, l2_merging="no-wait", sector_size=32)
    general, fast = (
        l2sim.simulate(**case, soc=soc.replace(l2_replacement=policy)) for policy in ("plru", "lru")
    )
    assert general.operands == fast.operands


def test_the_block_cache_hands_over_if_rows_take_only_some_sectors():
    gemm, kernel = l2sim.Gemm(m=256, n=256, k=256), l2sim.load_kernel(tile="128x256x64")
    whole, sectored = (
        l2sim.simulate(gemm, ROUND_CHIP.replace(sector_size=size), kernel=kernel, cache="block")
        for size in (None, 128)
    )
    assert (whole.cache, sectored.cache) == ("block", "line")
    assert (whole.operands["A"].read_hit_rate, sectored.operands["A"].read_hit_rate) == (0.75, 0)


def test_without_copies_half_of_all_reads_cross_the_link(run):
    twice = [Read(0, 8 * LINE)] * 2
    result = run(twice, **TWO, partition_bandwidth="1GB/s")
    assert (result.cycles, result.l2_read_hit_rate) == (2 * 4 * LINE, 0.5)
    assert run(twice, **TWO).cycles == 2 * 32


@pytest.mark.parametrize(
    ("accesses", "cycles"),
    [
        ([Read(NEAR[0], LINE)] * 2, 4 + 4),
        ([Read(FAR[0], LINE)] * 2, LINE + 4),
        ([Write(NEAR[0], LINE)] * 2, 8 + 8),
        ([Write(FAR[0], LINE)] * 2, LINE + LINE),
    ],
)
def test_with_copies_a_far_line_crosses_on_its_first_read_and_every_write(run, accesses, cycles):
    assert run(accesses, **COPIES, partition_bandwidth="1GB/s").cycles == cycles


def test_a_copy_comes_from_the_home_and_not_from_memory(run):
    data = run([Read(FAR[0], LINE)], [Read(FAR[0], LINE)], **COPIES).operands["data"]
    assert (data.read_hits, data.memory_read_bytes) == (1, LINE)


def test_copies_take_room(run):
    """Four lines fit in 2 x 2 ways, but not with copies: two near and two far ones then share two ways."""
    scan = [Read(at, LINE) for at in (*NEAR[:2], *FAR[:2])] * 2
    data = run(scan, **COPIES, l2_sets=2, l2_ways=2).operands["data"]
    assert (data.read_hits, data.read_misses) == (2, 6)  # The far lines are still at their home.


def test_a_write_leaves_no_stale_copy(run):
    """Core 0's second read comes after core 1's write, so it crosses again."""
    read, slow = Read(FAR[0], LINE), COPIES | {"partition_bandwidth": "1GB/s"}
    kept, dropped = (run([read, read], [kind(FAR[0], LINE)], **slow) for kind in (Read, Write))
    assert (kept.cycles, dropped.cycles) == (LINE + 4, 2 * LINE)
    assert (dropped.memory_read_bytes, dropped.memory_write_bytes) == (LINE, LINE)


@pytest.mark.parametrize(
    ("changes", "tile", "figure"),
    [
        ({"l2_placement": "copy"}, "128x128x256", "memory_read_bytes"),
        ({"partition_bandwidth": "100GB/s"}, "128x128x256", "time_us"),
        ({"partition_bandwidth": "10GB/s", "l2_placement": "copy"}, "128x128x256", "time_us"),
        ({"sector_size": 128, "l2_size": "1MiB", "cores": 2}, "128x64x256", "memory_read_bytes"),
    ],
)
def test_the_analytic_engine_follows(changes, tile, figure):
    gemm, kernel = l2sim.Gemm(m=1024, n=1536, k=2048, b_layout="kn"), l2sim.load_kernel(tile=tile)
    soc = ROUND_CHIP.replace(
        **{"cores": 8, "l2_partitions": 2, "l2_size": "8MiB", "l2_index": "hashed"} | changes
    )
    plain = soc.replace(l2_partitions=1, sector_size=None)
    event, analytic, without = (
        getattr(l2sim.simulate(gemm, chip, "row-major", kernel=kernel, engine=engine), figure)
        for chip, engine in ((soc, "event"), (soc, "analytic"), (plain, "analytic"))
    )
    assert analytic == pytest.approx(event, rel=0.25)
    assert without != pytest.approx(event, rel=0.4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sector_size": 1024}, "sector_size is 1024"),
        ({"sector_size": 96}, "power of two"),
        ({"sector_size": 16, "line_size": 1024}, "1 to 32 sectors"),
        ({"l2_partitions": 2}, "the chip has 1 core and"),
        (TWO | {"l2_sets": 1}, "the chip has 2 cores and 1 set"),
    ],
)
def test_impossible_geometry_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        ROUND_CHIP.replace(**changes)
