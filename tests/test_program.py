"""The worked example that opens l2sim/program/ is what `lower` really makes."""

import re

from internals import READ, lower, make_plan, parse_schedule

import l2sim
from l2sim import program


def table_under(heading):
    """Return the rows of the example's table whose heading begins with these words."""
    lines = re.search(rf"^ *{heading}.*\n((?:.+\n)+)", program.__doc__, re.MULTILINE)[1].splitlines()
    return [[int(cell) if cell.isdecimal() else cell for cell in line.split()] for line in lines]


def test_the_worked_example_has_the_true_items_transfers_and_computes():
    soc = l2sim.load_soc(cores=2)
    gemm = l2sim.Gemm(m=320, n=256, k=512)
    lowered = lower(make_plan(gemm, l2sim.load_kernel("pto"), soc, parse_schedule("row-major")), soc)
    (phase,) = lowered.phases

    items = [
        [item, core, phase.items[item]["shape_index"], *phase.bases[item] / 1024]
        for core in range(2)
        for item in phase.items_of(core)
    ]
    assert table_under("item  core") == sorted(items)

    transfers = phase.transfers_of(1)[["kind", "operand", "offset", "rows", "row_bytes", "pitch_bytes"]]
    assert table_under("kind   operand") == [
        ["load" if kind == READ else "store", lowered.operands[operand], *rectangle]
        for kind, operand, *rectangle in transfers.tolist()
    ]

    computes = phase.computes[phase.computes_of(1)][["steps", "a_bytes", "b_bytes", "macs"]]
    assert table_under("steps  a_bytes") == list(map(list, computes.tolist()))
