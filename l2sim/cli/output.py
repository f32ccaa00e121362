"""Printing. Nothing here reads markup or control characters in users' text."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from l2sim.base.settings.units import format_bytes
from l2sim.problems.served import ServedModel
from l2sim.running import Progress
from l2sim.running.results import OperatorResult, Result

RESULT_COLUMNS = ("time us", "TFLOPS", "L2 hits", "mem read", "mem write", "limit")
_PIPED_WIDTH = 110
_LABEL_WIDTH = 6
_QUIET_SECONDS = 0.5
_PACING_SECONDS = 3
_LONG_SECONDS = 45
TELLING_SHARE = 0.2
_DRIFT = 1.6  # by this factor, a forecast is made again


def plain(text: object) -> str:
    """The text with its control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def _console() -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH
    )


def say(text: str = "", style: str | None = None) -> None:
    _console().print(plain(text), style=style, soft_wrap=True)


def say_origin(origin: str) -> None:
    """Say, under a heading, which kernel the figures are for."""
    say(f"Kernel: {origin}")


def say_served(served: ServedModel | None) -> None:
    """Say, under a heading, which step of which model the figures are for, and how it was run."""
    heading = served.heading() if served else {}
    for label, text in heading.items():
        say_labelled(f"{label}:", text, max(map(len, heading)) + 1)


def say_labelled(label: str, text: str, label_width: int = 0) -> None:
    """A paragraph that hangs beside its label."""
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
    """A finding that ends in flags. They get a line of their own, unbroken, so that they can be copied."""

    text: str
    flags: str
    lines: Sequence[str] = ()  # a framework's own, which come before the flags


def describe_range(result: Result) -> str:
    """Say between which times a board should run the work, and on what evidence."""
    return f"Expect {result.low_us:,.1f} to {result.high_us:,.1f} us on a board. {result.range_basis}"


def say_findings(findings: Mapping[str, str | WithFlags], notes: Iterable[str]) -> None:
    """Paragraphs beside their short labels, less the empty ones, and then the notes."""
    for label, finding in (*findings.items(), *(("Note", note) for note in notes)):
        if isinstance(finding, WithFlags):
            say_labelled(label, finding.text, _LABEL_WIDTH)
            for line in filter(None, (*finding.lines, finding.flags)):
                say(f"{'':{_LABEL_WIDTH}} {line}")
        elif finding:
            say_labelled(label, finding, _LABEL_WIDTH)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    """Print a table. Columns in `left` hold words and may wrap; the others hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        words = index in left
        table.add_column(
            Text(header), justify="left" if words else "right", overflow="fold", no_wrap=not words
        )
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    _console().print(table)


def cell(value: object, style: str = "", absent: str = "-") -> str:
    """The value in this format, or `absent` in place of None."""
    return absent if value is None else format(value, style)


def print_known(rows: Sequence[Mapping[str, object]], absent: str = "-") -> list[str]:
    """Print rows of cells by header, less the columns that are `absent` throughout. Returns the headers."""
    headers = [header for header in rows[0] if any(row[header] != absent for row in rows)]
    print_table(headers, ([row[header] for header in headers] for row in rows))
    return headers


def print_json(result: Any) -> None:
    print(json.dumps(result if isinstance(result, dict) else result.to_dict(), allow_nan=False))


def print_results(results: Mapping[str, Result], header: str = "") -> None:
    print_table((header, *RESULT_COLUMNS), ((name, *result_cells(run)) for name, run in results.items()))


def result_cells(result: Result | OperatorResult) -> list[str]:
    return [
        f"{result.time_us:,.1f}",
        f"{result.tflops:.1f}",
        f"{result.l2_read_hit_rate:.1%}",
        format_bytes(result.memory_read_bytes),
        format_bytes(result.memory_write_bytes),
        result.bottleneck,
    ]


@dataclass
class Forecast:
    """What to tell someone who waits. `quicker` says how to get an answer sooner, and is said once.

    Without it no time is named: a fit, say, does not know how many steps it needs.
    """

    quicker: str | None
    told_end_seconds: float | None = None
    has_spoken: bool = False

    def news(self, seconds: float, share: float) -> str:
        """After so long, with this share of the work done; usually "". The first stages mislead."""
        if self.quicker is not None and share >= TELLING_SHARE and seconds > _PACING_SECONDS:
            left = seconds * (1 - share) / share
            promised = (self.told_end_seconds or 0) - seconds
            if left < _LONG_SECONDS or left / _DRIFT < promised < left * _DRIFT:
                return ""
            self.told_end_seconds = seconds + left
            return self._with_advice(f"Roughly {round(left / 60):,} min to go.")
        if seconds > _LONG_SECONDS / 2 and share < TELLING_SHARE and not self.has_spoken:
            return self._with_advice(f"This will take a while: {share:.1%} is done after {seconds:.0f} s.")
        return ""

    def _with_advice(self, text: str) -> str:
        is_first, self.has_spoken = not self.has_spoken, True
        return f"{text} {self.quicker}" if is_first and self.quicker else text


@contextmanager
def progress_bar(description: str, quicker: str | None = None) -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal, once the work has proved long enough to need one.

    The news of a `Forecast` is printed there, terminal or not.
    """
    from rich import progress

    console = Console(stderr=True, markup=False, highlight=False)
    columns = (*progress.Progress.get_default_columns()[:-1], progress.TimeElapsedColumn())
    bar = progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, get_time=monotonic
    )
    began, forecast = monotonic(), Forecast(quicker)
    bar.add_task(description, start=False)  # it starts at the first report, which leaves compilation out
    (task,) = bar.tasks

    def update(done: int, total: int) -> None:
        bar.start_task(task.id)
        bar.update(task.id, completed=done, total=total)
        if console.is_terminal and monotonic() - began > _QUIET_SECONDS and not bar.live.is_started:
            bar.start()
        if news := forecast.news(task.elapsed or 0, done / total):
            console.print(news, soft_wrap=True)

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
