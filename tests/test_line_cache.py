"""The line cache's shortcuts, on traces that strain them, against the plain cache that takes none."""

import os
import random

import pytest
from internals import MARKS, StreamCase, Streams
from support import assert_logs_agree

import l2sim
from l2sim import Read, Write

SEEDS = range(3000 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 40)
LINE = 128


def chip(draw, **changes):
    settings = {
        "cores": 4,
        "line_size": LINE,
        "l2_sets": draw.choice([1, 3, 8, 32]),
        "l2_ways": draw.choice([1, 4, 8, 11, 24, 40]),
        "l2_index": draw.choice(["hashed", "modulo"]),
        "l2_replacement": draw.choice(["lru", "lru", "lru", "fifo", "random"]),
        "l2_write_policy": draw.choice(["allocate", "allocate", "fetch", "around"]),
        "l2_merging": draw.choice(["wait", "no-wait", "refetch"]),
        "sector_size": draw.choice([None, 16, 32]),
        # Slow memory keeps lines in flight for long enough to be lost before they arrive.
        "memory_bandwidth": draw.choice(["1GB/s", "1TB/s"]),
    }
    return l2sim.load_soc(**settings | changes)


def assert_agree_on(draw, rectangles, soc, length=40, exclusive=False):
    kinds = draw.choice([[Read], [Read] * 6 + [Write]])
    streams = Streams.of(
        [
            [draw.choice(kinds)(*draw.choice(rectangles), operand=draw.choice("xy")) for _ in range(length)]
            for _ in range(soc.cores)
        ]
    )
    streams.transfers["exclusive"] = exclusive
    assert_logs_agree(StreamCase(streams, soc), "cold", "line")


@pytest.mark.parametrize("seed", SEEDS)
def test_panels_that_share_lines(seed):
    """Narrow panels put more holders on a line than it has room for."""
    draw = random.Random(seed)
    width, panels, rows = draw.choice([8, 32, 50, 128, 300]), draw.randint(2, 14), draw.randint(1, 20)
    pitch = width * panels + draw.choice([0, 0, 8, -width * panels % LINE])
    corners = [strip * rows * pitch + panel * width for strip in range(2) for panel in range(panels)]
    assert_agree_on(draw, [(corner, width, rows, pitch) for corner in corners], chip(draw))


@pytest.mark.parametrize("seed", SEEDS)
def test_panels_that_come_back_partly_lost(seed):
    draw = random.Random(seed)
    soc, width, rows = chip(draw), draw.choice([1, 2, 3]) * LINE, draw.randint(2, 12)
    panels = int(soc.l2_sets * soc.l2_ways * draw.uniform(0.8, 1.6) * LINE / width / rows) + 2
    rectangles = [(panel * width, width, rows, panels * width) for panel in range(panels)]
    assert_agree_on(draw, rectangles, soc, exclusive=True)


@pytest.mark.parametrize("sector_size", [None, 32])
@pytest.mark.parametrize(
    ("row_bytes", "rows", "pitch_bytes"),
    [
        (LINE, MARKS, 3 * LINE),
        (LINE, MARKS + 1, 3 * LINE),
        (3 * MARKS * LINE + 5, 1, None),
        (LINE, MARKS, 2**21 - 1),
        (LINE, MARKS // 2, 2**21 - 1),
        (LINE, MARKS // 2, 2**27 + 1),
    ],
)
@pytest.mark.slow
def test_rectangles_at_the_limits_of_the_marks(row_bytes, rows, pitch_bytes, sector_size):
    draw = random.Random(rows)
    soc = chip(
        draw, l2_sets=128, l2_ways=16, l2_index="hashed", l2_replacement="lru", sector_size=sector_size
    )
    rectangles = [(at * LINE, row_bytes, rows, pitch_bytes) for at in (0, 1, 2, 2**20)]
    assert_agree_on(draw, rectangles, soc, length=5)
