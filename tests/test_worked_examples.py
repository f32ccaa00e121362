"""The worked examples with which the caches and the analytic engine open, number by number."""

import pytest
from internals import TICKS_PER_CYCLE, StreamCase, Streams, ages_of, hash_below
from support import ROUND_CHIP, logs_of

import l2sim
from l2sim import Gemm, Read, Write

LINE, SECTOR = 512, 128


def lines(first, count):
    return Read(first * LINE, count * LINE)


def run(accesses, cache="line", **settings):
    """Return the memory system after one core has made these accesses, and the last one's hits and misses."""
    case = StreamCase(Streams.of([accesses]), ROUND_CHIP.replace(**settings))
    machine, [(_, transfers, _)] = logs_of(case, cache=cache)
    return machine.memory, (transfers[-1]["hits"], transfers[-1]["misses"])


def test_the_block_cache_under_a_modulo_index():
    reads = {"A": lines(0, 3), "B": lines(3, 3), "C": lines(6, 3)}
    names = {read.address: name for name, read in reads.items()}
    table = [(0, 3, "A"), (0, 3, "AB"), (3, 0, "BA"), (0, 3, "AC"), (0, 3, "CB")]
    for count, row in enumerate(table, 1):
        memory, outcome = run([reads[name] for name in "ABACB"[:count]], "block", l2_sets=2, l2_ways=4)
        entries, stack, index = memory.l2.directory.entries, "", 0
        while index := entries[index]["newer"]:
            stack += names[entries[index]["address"]]
        assert (*outcome, stack) == row


def test_the_block_cache_under_a_hashed_index():
    settings = {"l2_sets": 64, "l2_ways": 16, "l2_index": "hashed"}
    ages = ages_of(ROUND_CHIP.replace(**settings), 16)
    assert (len(ages), ages[0], ages[-1], sum(age < 1024 for age in ages)) == (32, 551, 1651, 17)
    _, (hits, misses) = run([lines(0, 64), lines(64, 960), lines(0, 64)], "block", **settings)
    assert (hits, misses) == (30, 17 * 2)


def test_the_line_cache():
    reads = {"A": lines(0, 2), "B": lines(2, 3)}
    # The last column has the bits of A's marks, if it keeps any.
    table = [
        (0, 2, [[0], [1]], None),
        (2, 0, [[0], [1]], None),
        (0, 3, [[2, 4], [1, 3]], None),
        (1, 1, [[0, 4], [1, 3]], 0b00),
        (1, 2, [[2, 4], [1, 3]], 0b01),
        (1, 1, [[0, 4], [1, 3]], 0b00),
    ]
    for count, row in enumerate(table, 1):
        memory, outcome = run([reads[name] for name in "AABABA"[:count]], l2_sets=2, l2_ways=2)
        sets = [sorted(ways["line"][ways["group"] > 0]) for ways in memory.l2.sets.ways[:4].reshape(2, 2)]
        a = memory.l2.directory.entries[1]
        assert (*outcome, sets, a["marks"][0] if a["marked"] else None) == row


def test_the_groups():
    a, b = lines(0, 4), lines(2, 4)
    for reads, stamps, last_uses in (
        ([a], [1], [1, 2, 3, 4]),
        ([a, b], [1, 3], [1, 2, 5, 6, 7, 8]),
        ([a, b, a], [9, 3], [9, 10, 11, 12, 7, 8]),
    ):
        cache = run(reads, l2_sets=1, l2_ways=8)[0].l2
        entries = cache.directory.used_entries()
        groups = cache.sets.ways["group"][: len(last_uses)]  # Line n lies in way n.
        holders = [[index for index in row if index] for row in cache.groups.table["holders"][groups]]
        assert entries["stamp"][1:].tolist() == stamps
        assert [entries["stamp"][held].max() + line for line, held in enumerate(holders)] == last_uses
    # A is entry 1, and B is entry 2.
    assert holders == [[1], [1], [2, 1], [2, 1], [2], [2]]
    assert len(set(groups)) == 3
    assert cache.groups.table["parent"][groups[2]] == groups[0]


def test_the_general_cache():
    far = next(line for line in range(64) if hash_below(~line, 2) == 1) * LINE
    first_two = Read(far, 2 * SECTOR)
    accesses = [first_two, Read(far + SECTOR, 2 * SECTOR), Write(far, SECTOR), first_two]
    table = [
        (0, 2, 2, 0b011, 0b011),
        (1, 1, 1, 0b111, 0b111),
        (1, 0, 1, 0b110, 0b111),
        (2, 0, 1, 0b111, 0b111),
    ]
    settings = {"cores": 2, "l2_partitions": 2, "l2_placement": "copy", "l2_sets": 2, "l2_ways": 1}
    crossed_before = 0
    for count, row in enumerate(table, 1):
        # The link carries a sector in a cycle.
        memory, outcome = run(accesses[:count], sector_size=SECTOR, partition_bandwidth="128GB/s", **settings)
        crossed = memory.state["link"]["busy_ticks"][0] / TICKS_PER_CYCLE
        assert (*outcome, crossed - crossed_before, *memory.l2.lines["valid"]) == row
        crossed_before = crossed


@pytest.mark.parametrize(("l2_lines", "fetched_lines"), [(4096, 3072), (2048, 5120)])
def test_the_analytic_engine(l2_lines, fetched_lines):
    chip = ROUND_CHIP.replace(cores=2, l2_size=l2_lines * LINE, l2_ways=16)
    first_wave, both = (
        l2sim.simulate(Gemm(m=m, n=512, k=1024), chip, "row-major", engine="analytic") for m in (128, 256)
    )
    a, b, c = (first_wave.operands[name] for name in "ABC")
    assert (a.read_misses, b.read_misses, c.write_misses) == (512, 2 * 1024, 2 * 128)
    assert (both.explanation.waves, both.explanation.wave_bytes) == (2, (2560 + 256) * LINE)
    assert both.explanation.operands["B"].working_set_bytes == 2816 * LINE
    assert both.memory_read_bytes == fetched_lines * LINE

    cycles = {pipe: 1000 * time_us for pipe, time_us in first_wave.explanation.bounds_us.items()}
    pipes = [cycles[pipe] for pipe in ("mte2", "mte1", "cube", "fixpipe")]
    assert pipes == pytest.approx([4 * 1536, 16 * 320, 16 * 512, 1024])
    assert (first_wave.cycles, both.cycles - first_wave.cycles) == (11_072, 9216)
