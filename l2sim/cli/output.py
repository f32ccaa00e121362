"""Printing the commands' text, tables, JSON and progress bars.

Names can come from users' files, so nothing here interprets markup or passes on control characters.
"""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from math import ceil, isclose
from time import monotonic
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from l2sim.base.settings.units import format_bytes
from l2sim.cli.wording import UNITS
from l2sim.problems.served import ServedModel
from l2sim.running import Progress
from l2sim.running.results import OperatorResult, Result
from l2sim.running.uncertainty import UNTESTED_FACTOR

RESULT_COLUMNS = ("time (us)", "TFLOPS", "L2 hits", "memory read", "memory write", "busiest")
# These are the short names, for a table, of what can be a Result's `bottleneck`.
_PIPED_WIDTH = 110
_GAP = 2  # This many spaces separate the columns of a table.
_LABEL_WIDTH = len("Next step") + 1
_SECONDS_BEFORE_BAR = 0.5
_LONG_SECONDS = 30


def plain(text: object) -> str:
    """Return the text with its control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def _console() -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH
    )


def say(text: str = "", style: str | None = None) -> None:
    """Print one line, without wrapping it."""
    _console().print(plain(text), style=style, soft_wrap=True)


def say_origin(origin: str) -> None:
    """Say, under a heading, which kernel the results are for."""
    say(f"Kernel: {origin}")


def say_served(served: ServedModel | None) -> None:
    """Say, under a heading, which step of which model the results are for, and how it was run."""
    heading = served.heading() if served else {}
    for label, text in heading.items():
        say_labelled(f"{label}:", text, max(map(len, heading)) + 1)


def say_labelled(label: str, text: str, label_width: int = 0) -> None:
    """Print a paragraph beside its label, with its later lines indented to match the first."""
    lead = f"{label:<{label_width}} "
    # Flags and names such as safe-capacity stay whole, to be copied.
    wrapper = textwrap.TextWrapper(_console().width, lead, " " * len(lead), break_on_hyphens=False)
    print(wrapper.fill(plain(text)))


def say_paragraph(text: str) -> None:
    print(textwrap.fill(plain(text), _console().width, break_on_hyphens=False))


def say_notes(notes: Iterable[str], label: str = "Note:") -> None:
    for note in notes:
        say_labelled(label, note)


class WithFlags(NamedTuple):
    """A finding that ends in flags, which are printed unbroken on a line apart, to be copied.

    `lines` are lines of code in a framework's syntax, which are printed before the flags.
    """

    text: str
    flags: str
    lines: Sequence[str] = ()


def describe_range(result: Result) -> str:
    """Return the sentences that say between which times a board should run the work, and why."""
    return f"Expect {result.low_us:,.1f} to {result.high_us:,.1f} us on a board. {result.range_basis}"


def expected_time(result: Result, verbose: bool) -> str:
    """Return the range of the time, with its basis only if `verbose` or if no measurement backs the range."""
    if verbose or isclose(result.high_us or 0, result.time_us * UNTESTED_FACTOR):
        return describe_range(result)
    expected = f"Expect {result.low_us:,.1f} to {result.high_us:,.1f} us on a board."
    return f"{expected} About 80% of measured times fall in such a range."


def say_findings(findings: Mapping[str, str | WithFlags], notes: Iterable[str]) -> None:
    """Print each finding that is not empty beside its label, and then the notes."""
    for label, finding in (*findings.items(), *(("Note", note) for note in notes)):
        if isinstance(finding, WithFlags):
            say_labelled(label, finding.text, _LABEL_WIDTH)
            for line in filter(None, (*finding.lines, finding.flags)):
                say(f"{'':{_LABEL_WIDTH}} {line}")
        elif finding:
            say_labelled(label, finding, _LABEL_WIDTH)


def say_conclusion(
    cause: str,
    how_sure: str,
    next_step: str | WithFlags,
    notes: Iterable[str] = (),
    details: Mapping[str, str | WithFlags] | None = None,
) -> None:
    """End a command's screen with the answer's cause, how sure it is, the next step and the notes.

    Every command ends in this way, so that a user knows where to look. `details` are further labelled
    findings, which a command gives only under `--verbose`. A part that is empty is left out.
    """
    findings = {"Cause": cause, "How sure": how_sure, **(details or {}), "Next step": next_step}
    say_findings(findings, dict.fromkeys(notes))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    """Print a table. Columns in `left` hold words and may wrap; the others hold numbers.

    If the table is too wide for the terminal, the last word of each title over numbers takes a second line.
    """
    console, lines = _console(), [[Text(plain(cell)) for cell in row] for row in rows]
    columns = zip_longest(map(Text, headers), *lines, fillvalue=Text())
    is_too_wide = (
        sum(max(text.cell_len for text in column) + _GAP for column in columns) - _GAP > console.width
    )
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        words = index in left
        title = "\n".join(header.rsplit(" ", 1)) if is_too_wide and not words else header
        table.add_column(
            Text(title), justify="left" if words else "right", overflow="fold", no_wrap=not words
        )
    for line in lines:
        table.add_row(*line)
    console.print(table)


def cell(value: object, style: str = "", absent: str = "-") -> str:
    """Return the value in the format `style`, or `absent` if the value is None."""
    return absent if value is None else format(value, style)


def print_known(
    rows: Sequence[Mapping[str, object]], absent: str = "-", left: Sequence[str] = ()
) -> list[str]:
    """Print rows that map headers to cells, and return the headers that were printed.

    A column is left out if all its cells are `absent`. The first column and those in `left` hold words.
    """
    headers = [header for header in rows[0] if any(row[header] != absent for row in rows)]
    words = [0, *(place for place, header in enumerate(headers) if header in left)]
    print_table(headers, ([row[header] for header in headers] for row in rows), words)
    return headers


def print_json(result: Any, **more: Any) -> None:
    print(json.dumps((result if isinstance(result, dict) else result.to_dict()) | more, allow_nan=False))


def print_results(results: Mapping[str, Result], header: str = "") -> None:
    """Print a row for each named result. `header` is the title of the column of names."""
    print_table((header, *RESULT_COLUMNS), ((name, *result_cells(run)) for name, run in results.items()))


def result_cells(result: Result | OperatorResult) -> list[str]:
    """Return the result's cells under `RESULT_COLUMNS`."""
    return [
        f"{result.time_us:,.1f}",
        f"{result.tflops:.1f}",
        f"{result.l2_read_hit_rate:.1%}",
        format_bytes(result.memory_read_bytes),
        format_bytes(result.memory_write_bytes),
        UNITS[result.bottleneck].title,
    ]


@contextmanager
def progress_bar(description: str, quicker: str | None = None) -> Iterator[Progress]:
    """Show a bar on standard error, if that is a terminal, once the work has proved long enough to need one.

    After half a minute, one line says how long is left, whether or not there is a terminal. That line ends in
    `quicker`, which tells how to get an answer sooner. A search adds to its total as it goes, so once the
    total has changed, the bar and the line only count the finished runs.
    """
    from rich import progress

    console = Console(stderr=True, markup=False, highlight=False)
    columns = (*progress.Progress.get_default_columns()[:-1], progress.TimeElapsedColumn())
    bar = progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, get_time=monotonic
    )
    began, totals, has_told_user = monotonic(), set[int](), False
    bar.add_task(description, start=False)  # Starting at the first report leaves compilation out.
    (task,) = bar.tasks

    def update(done: int, total: int) -> None:
        nonlocal has_told_user
        totals.add(total)
        bar.start_task(task.id)
        if len(totals) == 1:
            bar.update(task.id, completed=done, total=total)
            seconds_left = task.time_remaining or 0
            message = (
                f"Roughly {ceil(seconds_left / 60):,} min to go." if seconds_left > _LONG_SECONDS else ""
            )
        else:
            task.total = task.finished_time = None
            task.description = f"{description}: {done:,} simulations"
            message = f"This is taking a while: {done:,} simulations are done so far."
        if console.is_terminal and monotonic() - began > _SECONDS_BEFORE_BAR and not bar.live.is_started:
            bar.start()
        if message and not has_told_user and (task.elapsed or 0) >= _LONG_SECONDS:
            console.print(f"{message} {quicker or ''}".rstrip(), soft_wrap=True)
            has_told_user = True

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
