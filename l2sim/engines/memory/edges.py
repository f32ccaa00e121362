"""How the block cache follows lines that neighbouring transfers share, under an unaligned pitch.

Such a transfer is three blocks: the lines that straddle its left edge, those inside it, and those that
straddle its right edge. An edge is named by where it lies, so the neighbour beyond it finds the same block.
"""

from l2sim.engines.memory.interface import Request

PARTS = 3
_LEFT, _INSIDE, _RIGHT = range(PARTS)


def has_edges(request: Request, line_bytes: int) -> bool:
    unaligned = request.pitch_bytes % line_bytes != 0
    return unaligned and not request.exclusive and request.row_bytes < request.pitch_bytes


def part_of_request(request: Request, part: int, line_bytes: int) -> tuple[int, int, int]:
    """The address and the row bytes that name it, and its lines, on average over the rows."""
    rows, pitch = request.rows, request.pitch_bytes
    begin, end = request.address, request.address + request.row_bytes
    grain = pitch & -pitch
    aligned_rows = rows * grain // line_bytes
    left, right = rows - aligned_rows * (begin % grain == 0), rows - aligned_rows * (end % grain == 0)
    if part == _INSIDE:
        inside_bytes = rows * request.row_bytes - (left + right) * line_bytes // 2
        return begin, request.row_bytes, max(0, (inside_bytes + line_bytes // 2) // line_bytes)
    edge, lines = (begin, left) if part == _LEFT else (end, right)
    # The end of a row is the start of the next, so edges that are a row apart get one name.
    return edge - edge // pitch % rows * pitch, 0, lines
