"""Define `load_trace`, which reads a list of addresses as a stream for `replay`.

Accesses at a steady stride are joined into one transfer with many rows. A trace of millions of addresses thus
often becomes a short stream.

If the addresses lie too far apart to simulate, as a process's do, the empty regions between them are cut out.
That keeps each line's set under a modulo index, but not under a hashed one.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from l2sim.base.errors import InputError
from l2sim.base.files.tables import has_header, read_table
from l2sim.base.files.text import PathLike, located, read_lines
from l2sim.base.settings.values import choice, integer
from l2sim.hardware import DEFAULT_SOC, Soc, SocLike, load_soc
from l2sim.problems import align
from l2sim.program.program import MAX_LINES
from l2sim.workloads.streams import MAX_ACCESSES, Read, Write

_COLUMNS = ("tick", "core", "operand", "kind", "address", "size")
_ALIASES = {
    "addr": "address",
    "op": "kind",
    "type": "kind",
    "rw": "kind",
    "bytes": "size",
    "size_bytes": "size",
}
_KIND = choice("read", "write", aliases={"r": "read", "load": "read", "w": "write", "store": "write"})
_SIZE = integer(1, 2**30)
_ADDRESS = re.compile(r"0x[\da-f]{1,16}|0|[1-9]\d{0,19}", re.ASCII | re.IGNORECASE)
_REGION_LINES = 2**21  # No run spans more lines, and empty memory is cut out in regions of about this size.
MAX_REPLAYED_LINES = 2**32

_Access = tuple[str, str, int, int]  # These are the operand, the kind, the address and the size in bytes.


@dataclass
class _Run:
    """A series of accesses to `rows` lines, `stride` lines apart, which one transfer can make in order."""

    operand: str
    kind: str
    line: int
    rows: int = 1
    stride: int = 1


def load_trace(path: PathLike, soc: SocLike = DEFAULT_SOC) -> list[list[Read | Write]]:
    """Read a file of addresses as the streams that `replay` takes.

    Args:
        path: A table with a column `address`, such as `line_trace` writes. Or a plain list, with an address
            and an optional R or W on each line. docs/reference/files.md has the details.
        soc: The chip, as in `simulate`. Each access is widened to whole lines of its L2.

    Returns:
        A list with a single stream of Read and Write, so that the accesses keep the file's order.

    Raises:
        InputError: If the file cannot be read, has a bad address or no accesses, or exceeds the limits.
    """
    soc = load_soc(soc)
    line_bytes, runs, touched_lines = soc.line_size_bytes, list[_Run](), 0
    is_table = has_header(path, ["address"], aliases=_ALIASES)
    for operand, kind, address, size in (_table_accesses if is_table else _listed_accesses)(path):
        first, end = address // line_bytes, (address + size - 1) // line_bytes + 1
        _add_lines(runs, operand, kind, first, end)
        touched_lines += end - first
        if touched_lines > MAX_REPLAYED_LINES:
            raise InputError(
                f"{path} makes over {MAX_REPLAYED_LINES:,} accesses to lines of {line_bytes} bytes, which is "
                "the limit; check that its sizes are in bytes"
            )
        if len(runs) > MAX_ACCESSES:
            raise InputError(
                f"{path} has over {MAX_ACCESSES:,} runs of evenly spaced accesses, which is the limit"
            )
    if not runs:
        raise InputError(f"{path} has no accesses")
    kinds: dict[str, type[Read | Write]] = {"read": Read, "write": Write}
    stream = [
        kinds[run.kind](run.line * line_bytes, line_bytes, run.rows, run.stride * line_bytes, run.operand)
        for run in _without_empty_regions(runs, soc)
    ]
    return [stream]


def _add_lines(runs: list[_Run], operand: str, kind: str, line: int, end: int) -> None:
    """Add an access to each line from `line` up to `end`, in a time that does not grow with their number."""
    while line < end:
        if not (runs and _try_to_extend(runs[-1], operand, kind, line)):
            runs.append(_Run(operand, kind, line))
        run, line = runs[-1], line + 1
        if run.stride == 1:
            line = min(end, run.line + _REGION_LINES)
            run.rows = line - run.line


def _try_to_extend(run: _Run, operand: str, kind: str, line: int) -> bool:
    """Add the access to the run if it continues the run, and return whether it did."""
    stride = line - run.line if run.rows == 1 else run.stride
    is_next = stride > 0 and line == run.line + run.rows * stride and line - run.line < _REGION_LINES
    if is_next and (operand, kind) == (run.operand, run.kind):
        run.rows, run.stride = run.rows + 1, stride
        return True
    return False


def _without_empty_regions(runs: list[_Run], soc: Soc) -> list[_Run]:
    """Return the runs, moved closer together if they lie beyond the addresses that can be simulated.

    A process's addresses lie far apart, with little between them, so the empty regions are cut out.
    """
    if max(run.line for run in runs) + _REGION_LINES <= MAX_LINES:
        return runs
    # A region is a multiple of the number of sets, so that under a modulo index each line keeps its set.
    region_lines = align(_REGION_LINES, soc.l2_sets)
    # A run may reach into the region after the one in which it starts.
    used = sorted({run.line // region_lines + beyond for run in runs for beyond in (0, 1)})
    new_start = {region: place * region_lines for place, region in enumerate(used)}
    return [replace(run, line=new_start[run.line // region_lines] + run.line % region_lines) for run in runs]


def _table_accesses(path: PathLike) -> Iterator[_Access]:
    table = read_table(path, ["address"], aliases=_ALIASES, integers=["size"])
    if (others := table.other_columns(_COLUMNS)) and "kind" not in table.positions:
        raise InputError(
            f"{path} has no column kind, so every access would be a read, but {others[0]!r} may mark the "
            "writes; rename that column to kind, or add a column kind"
        )
    for row in table:
        with row.located():
            kind = _KIND.parse("kind", row.raw("kind")) if "kind" in table.positions else "read"
            size = _SIZE.parse("size", row["size"]) if "size" in table.positions else 1
            yield row.raw("operand") or "data", kind, _address_in(row.raw("address")), size


def _listed_accesses(path: PathLike) -> Iterator[_Access]:
    for number, text in enumerate(read_lines(path), 1):
        words = re.findall(r'[^\s,;"]+', text.partition("#")[0])
        if words:
            with located(f"{path}, line {number}"):
                address, *others = sorted(words, key=lambda word: not word[0].isdigit())
                if len(others) > 1 or (others and others[0][0].isdigit()):
                    raise InputError(
                        "a line must have one address, and at most an R or a W; for more columns, add a "
                        "header that has a column named address"
                    )
                yield "data", _KIND.parse("kind", others[0]) if others else "read", _address_in(address), 1


def _address_in(text: str) -> int:
    # Leading zeros suggest hexadecimal, and a spreadsheet's 1.4E+14 has lost digits.
    if not _ADDRESS.fullmatch(text):
        raise InputError(
            f"address is {text[:40]!r}; it must be plain decimal digits, or hexadecimal after 0x"
        )
    return int(text, 0)
