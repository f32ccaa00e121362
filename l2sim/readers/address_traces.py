"""`load_trace`: a list of addresses, as streams for `replay`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from l2sim.base.errors import InputError
from l2sim.base.files.tables import has_header, read_table
from l2sim.base.files.text import PathLike, located, read_lines
from l2sim.base.settings.values import choice, integer
from l2sim.hardware import DEFAULT_SOC, Soc, SocLike, load_soc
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
_REGION_LINES = 2**21
MAX_REPLAYED_LINES = 2**32

Access = tuple[str, str, int, int]  # operand, kind, address and size


@dataclass
class _Run:
    """Accesses to `rows` lines that are `stride` apart, which one transfer makes in the same order."""

    operand: str
    kind: str
    line: int
    rows: int = 1
    stride: int = 1


def load_trace(path: PathLike, soc: SocLike = DEFAULT_SOC) -> list[list[Read | Write]]:
    """One stream, so that the order stays the file's. Each access takes whole lines of this chip.

    The file is a table with a column `address`, as `line_trace` writes; or has on each line an address and,
    if you wish, R or W. docs/research.md has the details.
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
    return [
        [
            kinds[run.kind](run.line * line_bytes, line_bytes, run.rows, run.stride * line_bytes, run.operand)
            for run in _within_reach(runs, soc)
        ]
    ]


def _add_lines(runs: list[_Run], operand: str, kind: str, line: int, end: int) -> None:
    """Add an access to each line from `line` up to `end`, in a time that does not grow with their number."""
    while line < end:
        if not (runs and _extends(runs[-1], operand, kind, line)):
            runs.append(_Run(operand, kind, line))
        run, line = runs[-1], line + 1
        if run.stride == 1:
            line = min(end, run.line + _REGION_LINES)
            run.rows = line - run.line


def _extends(run: _Run, operand: str, kind: str, line: int) -> bool:
    """Adds the access to the run, if it is the next of it."""
    stride = line - run.line if run.rows == 1 else run.stride
    is_next = stride > 0 and line == run.line + run.rows * stride and line - run.line < _REGION_LINES
    if is_next and (operand, kind) == (run.operand, run.kind):
        run.rows, run.stride = run.rows + 1, stride
        return True
    return False


def _within_reach(runs: list[_Run], soc: Soc) -> list[_Run]:
    """A process's addresses lie too far apart for the caches, so the empty regions are cut out."""
    if max(run.line for run in runs) + _REGION_LINES <= MAX_LINES:
        return runs
    size = _REGION_LINES + -_REGION_LINES % soc.l2_sets  # so a modulo index gives the same sets
    used = sorted({run.line // size + beyond for run in runs for beyond in (0, 1)})
    place = {region: place for place, region in enumerate(used)}
    return [replace(run, line=place[run.line // size] * size + run.line % size) for run in runs]


def _table_accesses(path: PathLike) -> Iterator[Access]:
    table = read_table(path, ["address"], aliases=_ALIASES, integers=["size"])
    if (others := table.other_columns(_COLUMNS)) and "kind" not in table.positions:
        raise InputError(
            f"{path} has no column kind, and {others[0]!r} may say what is written; rename it, or add kind"
        )
    for row in table:
        with row.located():
            kind = _KIND.parse("kind", row.raw("kind")) if "kind" in table.positions else "read"
            size = _SIZE.parse("size", row["size"]) if "size" in table.positions else 1
            yield row.raw("operand") or "data", kind, _address_in(row.raw("address")), size


def _listed_accesses(path: PathLike) -> Iterator[Access]:
    for number, text in enumerate(read_lines(path), 1):
        words = re.findall(r'[^\s,;"]+', text.partition("#")[0])
        if words:
            with located(f"{path}, line {number}"):
                address, *others = sorted(words, key=lambda word: not word[0].isdigit())
                if len(others) > 1 or (others and others[0][0].isdigit()):
                    raise InputError(
                        "give one address, and at most R or W; or a header with a column address"
                    )
                yield "data", _KIND.parse("kind", others[0]) if others else "read", _address_in(address), 1


def _address_in(text: str) -> int:
    # Leading zeros suggest hexadecimal, and a spreadsheet's 1.4E+14 has lost digits.
    if not _ADDRESS.fullmatch(text):
        raise InputError(
            f"address is {text[:40]!r}; it must be plain decimal digits, or hexadecimal after 0x"
        )
    return int(text, 0)
