"""Printing. Nothing here reads markup or control characters in users' text."""

import json
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from l2sim.files.units import format_bytes
from l2sim.results import Result
from l2sim.simulation import Progress

RESULT_COLUMNS = ("time us", "TFLOPS", "L2 hits", "mem read", "mem write", "limit")
_PIPED_WIDTH = 110
_QUIET_SECONDS = 0.5


def plain(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _console() -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH
    )


def say(text: str = "", style: str | None = None) -> None:
    _console().print(plain(text), style=style, soft_wrap=True)


def say_labelled(label: str, text: str, label_width: int = 0) -> None:
    """A paragraph that hangs beside its label."""
    lead = f"{label:<{label_width}} "
    print(
        textwrap.fill(plain(text), _console().width, initial_indent=lead, subsequent_indent=" " * len(lead))
    )


def say_notes(notes: Iterable[str], label: str = "Note:") -> None:
    for note in notes:
        say_labelled(label, note)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    """Columns in `left` hold words and may wrap. The others hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        words = index in left
        table.add_column(
            Text(header), justify="left" if words else "right", overflow="fold", no_wrap=not words
        )
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    _console().print(table)


def print_json(data: Any) -> None:
    print(json.dumps(data, allow_nan=False))


def result_cells(result: Result) -> list[str]:
    return [
        f"{result.time_us:,.1f}",
        f"{result.tflops:.1f}",
        f"{result.l2_read_hit_rate:.1%}",
        format_bytes(result.memory_read_bytes),
        format_bytes(result.memory_write_bytes),
        result.bottleneck,
    ]


@contextmanager
def progress_bar(description: str) -> Iterator[Progress | None]:
    """A bar on standard error, if that is a terminal, once the work has proved long enough to need one."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    from rich.progress import Progress as Bar

    bar, began = Bar(console=console, transient=True, redirect_stdout=False), time.monotonic()
    task = bar.add_task(description)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if time.monotonic() - began > _QUIET_SECONDS and not bar.live.is_started:
            bar.start()

    try:
        yield update
    finally:
        bar.stop()
