"""How the block cache follows the lines that neighbouring transfers share, under an unaligned pitch.

Such a transfer counts as three blocks: the lines that straddle its left edge, those wholly inside it, and
those that straddle its right edge. An edge's block is named by the address of the edge. So a transfer's right
edge and the left edge of its neighbour are the same block.
"""

from l2sim.engines.memory.interface import Request

PARTS = 3
_LEFT, _INSIDE, _RIGHT = range(PARTS)


def has_edges(request: Request, line_bytes: int) -> bool:
    """Return whether the request may share lines with neighbours on its left and right."""
    unaligned = request.pitch_bytes % line_bytes != 0
    return unaligned and not request.exclusive and request.row_bytes < request.pitch_bytes


def part_of_request(request: Request, part: int, line_bytes: int) -> tuple[int, int, int]:
    """Return the address and the row bytes that name one of the three blocks, and its number of lines.

    The number is a mean over where the rows may start. An edge has no row bytes.
    """
    rows, pitch = request.rows, request.pitch_bytes
    begin, end = request.address, request.address + request.row_bytes
    alignment = pitch & -pitch  # This is the largest power of two that divides the pitch.
    aligned_rows = rows * alignment // line_bytes
    left, right = rows - aligned_rows * (begin % alignment == 0), rows - aligned_rows * (end % alignment == 0)
    if part == _INSIDE:
        inside_bytes = rows * request.row_bytes - (left + right) * line_bytes // 2
        return begin, request.row_bytes, max(0, (inside_bytes + line_bytes // 2) // line_bytes)
    edge, lines = (begin, left) if part == _LEFT else (end, right)
    # The end of a row is the start of the next, so edges that are a row apart get one name.
    return edge - edge // pitch % rows * pitch, 0, lines
