"""Set conflicts under a modulo index.

If a tensor's pitch in lines and the number of sets have a common factor, the period, then a column of
lines falls in only one set out of every period. A strip that is a few such columns crowds into a few
classes of sets, so each class has reuse distances of its own.
"""

from l2sim.analytic.records import Rules
from l2sim.analytic.stack import modulo_share
from l2sim.engines.compiling import Record, inlined, signed, unsigned
from l2sim.engines.costs import Floats


@inlined
def spread(rows: Floats, row: int, strip: Record, period: int) -> None:
    """Add the strip to its classes, at the size that would fill all of L2 as it fills them."""
    if strip.width < period:
        lines = strip.lines * period / strip.width
        for column in range(strip.column, strip.column + strip.width):
            set_class = signed(unsigned(column) % unsigned(period))
            while set_class < rows.shape[1]:
                rows[unsigned(row), unsigned(set_class)] += lines
                set_class += period


@inlined
def mean_over_classes(row: Floats, strip: Record, period: int) -> float:
    total = count = 0.0
    for column in range(strip.column, strip.column + strip.width):
        set_class = signed(unsigned(column) % unsigned(period))
        while set_class < len(row):
            total, count = total + row[unsigned(set_class)], count + 1
            set_class += period
    return total / count


@inlined
def shares_by_class(level: Record, at_start: Floats, at_end: Floats, rules: Rules) -> float:
    """Overwrite `at_start` with the share of the level that misses in each class, and return its mean."""
    classes, sets = len(at_start), rules.capacity / rules.ways
    start_sum = end_sum = share_sum = 0.0
    for one in range(classes):
        start_sum, end_sum = start_sum + at_start[one], end_sum + at_end[one]
    even_start, even_end = level.at_start - start_sum / classes, level.at_end - end_sum / classes
    for one in range(classes):
        at_start[one] = modulo_share(even_start + at_start[one], even_end + at_end[one], rules.capacity, sets)
        if at_start[one]:
            share_sum += at_start[one]
    return share_sum / classes
