"""Prints the result of `l2sim tune` for many shapes: a choice for each, or dispatch tables."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby, takewhile
from math import inf

from l2sim.base.settings.units import counted
from l2sim.cli.output import (
    WithFlags,
    cell,
    print_table,
    say,
    say_findings,
    say_notes,
    say_origin,
    say_paragraph,
    say_served,
)
from l2sim.cli.verdict import BOARDS
from l2sim.search.tuning.choices import Instantiation, TunedShape
from l2sim.search.tuning.notes import folded
from l2sim.search.tuning.ranking import TIE
from l2sim.search.tuning.tunings import Dispatch, RangeChoice, ShapeChoice, ShapeTuning

_MARK = "*"
_NAMED_SHAPES = 8
_TORCH = "torch.matmul"
_TORCH_COLUMN = f"torch us: CANN's own matmul, which {_TORCH} runs."


def print_tuning(exported: Sequence[str], tuning: ShapeTuning | Dispatch) -> None:
    if tuning.served:
        say_served(tuning.served)
        say()
    for soc in tuning.kernels:
        if isinstance(tuning, Dispatch):
            _print_tables(tuning, soc)
        else:
            _print_choices(tuning, soc)
    if isinstance(tuning, Dispatch):
        _print_losses(tuning)
    say_notes(map(str, tuning.skipped), "Skipped:")
    say_notes(tuning.notes)
    for path in exported:
        say(f"Wrote {path}")


def _marked(text: str, choice: TunedShape) -> str:
    return text if choice.buildable else f"{text} {_MARK}"


def _print_torch_first(choices: Sequence[TunedShape], clear_wins: Sequence[str]) -> None:
    """Say where torch.matmul is the faster, before any advice on the user's kernel."""
    if clear_wins:
        more = f", and {len(clear_wins) - _NAMED_SHAPES} more" if len(clear_wins) > _NAMED_SHAPES else ""
        say_paragraph(
            f"Use {_TORCH} for these, unless you need to fuse other work. It is clearly faster than the best "
            f"that was found for your kernel: {'; '.join(clear_wins[:_NAMED_SHAPES])}{more}."
        )
    narrow = [
        choice
        for choice in choices
        if not (choice.use_torch_matmul or choice.kernel.chosen_by)
        and (choice.torch_matmul_us or inf) <= choice.time_us * (1 - TIE)
    ]
    if narrow:
        rows = counted(len(narrow), "other row" if clear_wins else "row")
        say_paragraph(f"{_TORCH} looks faster in {rows} below, though not clearly so.")
    if clear_wins or narrow:
        say()


def _print_kernels(tuning: ShapeTuning | Dispatch, soc: str) -> None:
    """List the kernels to compile. The first and last lines that those of one kind share are printed once."""
    numbers = tuning.instantiations
    kernels = [each for each in tuning.kernels[soc] if not each.kernel.chosen_by]
    if not kernels:
        return
    flags = {choice.instantiation: choice.flags.partition("--schedule")[0] for choice in tuning.choices}
    say(f"Compile {counted(len(kernels), 'kernel')}.", style="bold")
    for (origin, types), group in groupby(kernels, lambda each: (each.origin, each.types)):
        alike = list(group)
        first = _shared_start([each.lines for each in alike])
        last = _shared_start([each.lines[len(first) :][::-1] for each in alike])[::-1]
        say(f"For {types[0]} to {types[1]}, from {origin}:")
        _print_lines("all", first)
        for each in alike:
            distinct = each.lines[len(first) : len(each.lines) - len(last)]
            _print_lines(str(numbers[each]), distinct or [_in_flags(each, flags[each])])
        _print_lines("all", last)
    say()


def _shared_start(kernels: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines with which all these kernels begin, if there are several kernels."""
    alike = takewhile(lambda lines: len(set(lines)) == 1, zip(*kernels, strict=False))
    return [lines[0] for lines in alike] if len(kernels) > 1 else []


def _print_lines(label: str, lines: Sequence[str]) -> None:
    for place, line in enumerate(lines):
        say(f"  {'' if place else label:>3}  {line}")


def _in_flags(kernel: Instantiation, flags: str) -> str:
    """Describe a kernel of the user's own by l2sim's flags, since its own syntax is not known."""
    if "--tile " in flags:
        return flags.strip()
    return f"tile {kernel.kernel.tile}" + (f", simulated by {flags.strip()}" if flags else "")


def _kernel_and_order(choice: TunedShape, number: int, order: str) -> str:
    """Name a choice in a table. An order that is compiled in is left out, as it is listed with its kernel."""
    if choice.kernel.chosen_by:
        return order
    return f"kernel {number}" if choice.instantiation.has_order else f"kernel {number}, {order}"


def _print_against_cann(rows: Sequence[ShapeChoice]) -> None:
    """Say what a kernel of the user's own could gain over CANN's, and how to tune one."""
    found = "Nothing that was tried is clearly faster than CANN's own choices."
    if wins := sum(not row.ranking.keeps_baseline for row in rows):
        shapes = counted(len(rows), "shape")
        found = f"For {wins} of {shapes}, a copy of CANN's kernel that you write yourself would be faster."
    say_paragraph(
        f"{found} To tune a kernel of your own, name it with --kernel: catlass, triton, tilelang or pto."
    )
    say()


def _print_choices(tuning: ShapeTuning, soc: str) -> None:
    rows, total = [row for row in tuning.rows if row.soc == soc], tuning.totals[soc]
    numbers, first = tuning.instantiations, rows[0]
    has_cann = all(row.ranking.baseline.kernel.chosen_by for row in rows)
    one_kernel = (
        not has_cann
        and not first.instantiation.has_order
        and first.kernel == first.ranking.baseline.kernel
        and all(
            (row.kernel, row.instantiation.origin) == (first.kernel, first.instantiation.origin)
            for row in rows
        )
    )
    say(f"{soc}, tile {first.kernel.tile} (simulated)" if one_kernel else f"{soc} (simulated)")
    if one_kernel:
        say_origin(first.instantiation.origin)
    say()
    uses = Counter(row.shape.name for row in rows)  # A profile names all its matmuls alike.
    wins = (row.shape for row in rows if row.use_torch_matmul)
    _print_torch_first(rows, [f"{win.name} {win.gemm}" if uses[win.name] > 1 else win.name for win in wins])
    if has_cann:
        _print_against_cann(rows)
    if not one_kernel:
        _print_kernels(tuning, soc)

    def cells(row: ShapeChoice) -> list[object]:
        line = "pto-isa's rule, expert by expert" if row.schedule == "n-group" else row.label
        if not one_kernel:
            line = _kernel_and_order(row, numbers[row.instantiation], line)
        line = _marked(line, row)
        gain = [f"{row.gain:.1%}", f"{row.confidence:.0%}"]
        if row.ranking.keeps_baseline:
            gain = ["" if row.use_torch_matmul else "keep", ""]
        # CANN's time as the baseline includes quantising A, which is left out beside other kernels.
        torch_us = row.baseline_time_us if has_cann else row.torch_matmul_us
        return [
            *(row.shape.name, row.shape.gemm, f"{row.shape.count:,}"),
            f"{_TORCH}, or else {line}" if row.use_torch_matmul else line,
            *(row.block_dim, f"{row.time_us:,.1f}", *gain, cell(torch_us, ",.1f")),
        ]

    print_table(
        ("name", "shape", "count", "use", "cores", "time us", "saves", "sure", "torch us"),
        map(cells, rows),
        (0, 1, 3),
    )
    say()
    times = f"{total.time_us:,.1f} us, against {total.baseline_time_us:,.1f} us now"
    say(f"Total: {times}: {total.gain:.1%} less", style="bold")
    if not all(row.ranking.keeps_baseline for row in rows):
        say(f"sure: no slower on this share of the {BOARDS}.")
    if any(row.torch_matmul_us for row in rows):
        whose = "what each row says to use" if has_cann else "your kernel"
        say_paragraph(f"{_TORCH_COLUMN} The other figures, and the total, are for {whose}.")
    if not all(row.buildable for row in rows):
        say(f"{_MARK} cannot be built as it stands: see the notes.")
    leader = max(rows, key=lambda row: row.shape.count * (row.baseline_time_us - row.time_us))
    if not leader.ranking.keeps_baseline:
        say_findings({"Cause": f"{leader.shape.name} saves the most. {leader.cause}"}, ())
    if others := [(row, other) for row in rows for other in row.ranking.other_gains]:
        row, other = max(others, key=lambda pair: pair[0].shape.count * (pair[0].time_us - pair[1].time_us))
        of_the_model = row.flags.removesuffix(row.ranking.recommended.flags)
        also = WithFlags(
            f"{row.shape.name}: {other.change} would save {other.gain:.1%} of its time:",
            "" if other.lines else of_the_model + other.flags,
            other.lines,
        )
        say_findings({"Also": also}, ())
    say()


def _print_tables(dispatch: Dispatch, soc: str) -> None:
    ranges, numbers = [part for part in dispatch.ranges if part.soc == soc], dispatch.instantiations
    by_weights = [
        (f"{name} N={n} K={k}", list(parts))
        for (name, n, k), parts in groupby(
            ranges, lambda part: (part.shape.name, part.shape.gemm.n, part.shape.gemm.k)
        )
    ]
    say(f"{soc} (simulated)")
    say()
    _print_torch_first(ranges, [win for _, parts in by_weights if (win := _torch_wins(parts))])
    _print_kernels(dispatch, soc)

    def cells(weights: str, part: RangeChoice) -> tuple[object, ...]:
        use = _marked(_kernel_and_order(part, numbers[part.instantiation], part.label), part)
        times = (
            f"{part.time_us:,.1f}",
            f"{part.gain:.1%}" if part.gain else "",
            cell(part.torch_matmul_us, ",.1f"),
        )
        return weights, part.m_min, part.m_max, use, *times

    rows = (
        cells("" if place else weights, part)
        for weights, parts in by_weights
        for place, part in enumerate(parts)
    )
    print_table(("weights", "from M", "to M", "use", "time us", "saves", "torch us"), rows, left=(0, 3))
    say()
    say_paragraph(f"The times and the gain are at the largest M of each range. {_TORCH_COLUMN}")
    say_notes(
        folded([(part.shape.name, [part.why_not_buildable]) for part in ranges if not part.buildable]), _MARK
    )


def _torch_wins(parts: Sequence[RangeChoice]) -> str:
    """Name the values of M at which torch.matmul clearly wins. It was compared at the ends of each range."""
    ends = [(m, m in part.torch_wins_at) for part in parts for m in dict.fromkeys(part.shape.m_range)]
    runs = [[m for m, _ in run] for wins, run in groupby(ends, lambda end: end[1]) if wins]
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{parts[0].shape.name} at M = {', '.join(spans)}" if spans else ""


def _print_losses(dispatch: Dispatch) -> None:
    checks = dispatch.checks
    unused, worst = sum(check.held_out for check in checks), max(checks, key=lambda check: check.loss)
    which = "that the search did not use" if unused == len(checks) else f"({unused} unused by the search)"
    say(
        f"Against tuning each M alone, this takes {dispatch.mean_loss:.1%} longer on average, "
        f"and {worst.loss:.1%} at worst ({worst.name} at M={worst.m}).",
        style="bold",
    )
    sizes = f"{counted(len(checks), 'value')} of M {which}"
    say(f"What you have takes {dispatch.baseline_loss:.1%} longer. Both are over {sizes}.")
