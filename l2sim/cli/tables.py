"""What `l2sim tune` prints for many shapes: a choice for each, or dispatch tables."""

from collections.abc import Sequence
from itertools import groupby

from l2sim.cli.output import WithFlags, cell, counted, print_table, say, say_findings, say_notes
from l2sim.cli.verdict import BOARDS, short_paste
from l2sim.tuning.dispatch import RangeChoice
from l2sim.tuning.many_shapes import Dispatch, ShapeChoice, ShapeTuning
from l2sim.tuning.notes import folded
from l2sim.tuning.variants import Variant

_MARK = "*"
_MORE, _MOST_SETTINGS = "...", 1


def print_tuning(exported: Sequence[str], tuning: ShapeTuning) -> None:
    for soc in tuning.totals:
        _print_choices(tuning, soc)
    if isinstance(tuning, Dispatch):
        for soc in tuning.kernels:
            _print_tables(tuning, soc)
        _print_losses(tuning)
    say_notes(map(str, tuning.skipped), "Skipped:")
    say_notes(tuning.notes)
    for path in exported:
        say(f"Wrote {path}")


def _marked(text: str, choice: ShapeChoice | RangeChoice) -> str:
    return text if choice.buildable else f"{text} {_MARK}"


def _print_choices(tuning: ShapeTuning, soc: str) -> None:
    rows, total = [row for row in tuning.rows if row.soc == soc], tuning.totals[soc]
    one_kernel = len({row.kernel for row in rows}) == 1 and rows[0].kernel == rows[0].ranking.baseline.kernel
    say(f"{soc}, tile {rows[0].kernel.tile} (simulated)" if one_kernel else f"{soc} (simulated)")
    say()

    def cells(row: ShapeChoice) -> list[object]:
        kept = row.ranking.keeps_baseline
        line = short_paste(row.paste) if one_kernel else row.flags
        if line.count("--set") > _MOST_SETTINGS:
            line = f"{row.kernel.tile} {row.schedule} {_MORE}"
        if row.width is None and row.schedule == "n-group":
            line = "pto-isa's rule, expert by expert"
        gain = ["keep", ""] if kept else [f"{row.gain:.1%}", f"{row.ranking.confidence:.0%}"]
        shape = [row.shape.name, row.shape.gemm, f"{row.shape.count:,}"]
        return [
            *shape,
            _marked(line, row),
            row.block_dim,
            f"{row.time_us:,.1f}",
            *gain,
            cell(row.torch_matmul_us, ",.1f"),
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
    if not one_kernel and any(row.flags.count("--set") > _MOST_SETTINGS for row in rows):
        say(f"{_MORE} has more settings, which --json and --export give as flags.")
    if any(row.torch_matmul_us for row in rows):
        say("torch us: CANN's own matmul, which torch.matmul runs.")
    if not all(row.buildable for row in rows):
        say(f"{_MARK} cannot be built as it stands: see the notes.")
    leader = max(rows, key=lambda row: row.shape.count * (row.baseline_time_us - row.time_us))
    if not leader.ranking.keeps_baseline:
        say_findings({"Cause": f"{leader.shape.name} saves the most. {leader.cause}"}, ())
    if others := [(row, other) for row in rows for other in row.ranking.other_gains]:
        row, other = max(others, key=lambda pair: pair[0].shape.count * (pair[0].time_us - pair[1].time_us))
        also = WithFlags(
            f"{row.shape.name}: {other.change} would save {other.gain:.1%} of its time:", other.flags
        )
        say_findings({"Also": also}, ())
    say()


def _print_tables(dispatch: Dispatch, soc: str) -> None:
    ranges = [part for part in dispatch.ranges if part.soc == soc]
    numbers = {variant: number for number, variant in enumerate(dispatch.kernels[soc], 1)}

    def number_of(part: RangeChoice) -> int:
        return numbers[Variant.of(part.shape.gemm, part.kernel)]

    say(f"{soc} (simulated): compile {counted(len(numbers), 'kernel')}", style="bold")
    for number in numbers.values():
        part = next(part for part in ranges if number_of(part) == number)
        say(f"  {number}  {part.shape.gemm.dtype} {part.flags.partition(' --schedule')[0]}")
        if part.paste_tile:
            say(f"     {part.paste_tile}")
    say()
    rows = []
    for (name, n, k), parts in groupby(
        ranges, lambda part: (part.shape.name, part.shape.gemm.n, part.shape.gemm.k)
    ):
        for place, part in enumerate(parts):
            gain = f"{part.gain:.1%}" if part.gain else ""
            shape = "" if place else f"{name} N={n} K={k}"
            rows.append(
                (shape, part.m_min, part.m_max, number_of(part), _marked(short_paste(part.paste), part), gain)
            )
    print_table(("weights", "from M", "to M", "kernel", "order", "saves at the top"), rows, left=(0, 4))
    say()
    say_notes(
        folded([(part.shape.name, [part.why_not_buildable]) for part in ranges if not part.buildable]), _MARK
    )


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
