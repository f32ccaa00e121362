"""Records which of its lines a rectangle in the line cache has lost, so that it need look only for those.

The marks are a bitmap with a *place* for each line. A row gets a power of two of places. If rows have three
lines, for example, each gets four places, and the second line of the third row has place 2 x 4 + 1 = 9.
"""

from l2sim.engines.compiling import Record, inlined, signed, trailing_zeros, unsigned
from l2sim.engines.memory.directory import Fields
from l2sim.program.program import Table

MARKS = 1024  # This many places are enough for any panel that fits L1 on an Ascend chip.
_WORDS = MARKS // 64
# Dividing by the pitch is done by a multiplication and a shift. That is exact while rows x pitch x pitch is
# below 2^52.
_INVERSE_SHIFT = 52
_MAX_PITCH_BYTES = 2**21

MARK_FIELDS: Fields = [("row_shift", "i8"), ("inverse_pitch", "i8"), ("marks", "u8", (_WORDS,))]


@inlined
def lay_out_places(entry: Record, line_shift: int) -> None:
    """Work out how many places each row of a new entry needs, and the inverse of its pitch."""
    mask = (1 << line_shift) - 1
    latest_start = mask if entry.pitch_bytes & mask and entry.rows > 1 else entry.address & mask
    entry.row_shift = 0
    while (latest_start + entry.row_bytes - 1) >> line_shift >> entry.row_shift:
        entry.row_shift += 1
    entry.inverse_pitch = (1 << _INVERSE_SHIFT) // entry.pitch_bytes + 1 if entry.rows > 1 else 0


@inlined
def keeps_marks(entry: Record) -> bool:
    """Return whether the bitmap can describe this rectangle.

    If it cannot, the marks mean nothing, and the rectangle must look for all its lines once it has lost any.
    """
    return count_places(entry) <= MARKS and (entry.rows == 1 or entry.pitch_bytes < _MAX_PITCH_BYTES)


@inlined
def count_places(entry: Record) -> int:
    return signed(entry.rows << entry.row_shift)


@inlined
def mark(entry: Record, line: int, line_shift: int) -> None:
    """Record that the rectangle has lost this line. A line that rows share has its place in the first one."""
    past = (line << line_shift) - entry.address - entry.row_bytes + entry.pitch_bytes
    row = max(past, 0) * entry.inverse_pitch >> _INVERSE_SHIFT
    place = (row << entry.row_shift) + line - ((entry.address + row * entry.pitch_bytes) >> line_shift)
    entry.marks[unsigned(place >> 6 & (_WORDS - 1))] |= unsigned(1) << unsigned(place & 63)


@inlined
def clear_marks(entry: Record) -> None:
    for word in range(_WORDS):
        entry.marks[word] = 0


@inlined
def list_marked(entry: Record, line_shift: int, visits: Table) -> int:
    """Put the marked lines in `visits`, in rising order, and return their number."""
    count = 0
    for word in range((count_places(entry) + 63) >> 6):
        bits = entry.marks[unsigned(word)]
        while bits:
            place = word * 64 + signed(trailing_zeros(bits))
            start = entry.address + (place >> entry.row_shift) * entry.pitch_bytes
            visits[unsigned(count)].line = (start >> line_shift) + (place & ((1 << entry.row_shift) - 1))
            bits, count = bits & (bits - unsigned(1)), count + 1
    return count
