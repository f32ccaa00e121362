"""Prints the result of `l2sim tune` for many shapes: a choice for each, or dispatch tables."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby, takewhile
from math import inf
from pathlib import PurePath

from l2sim.base.settings.units import counted
from l2sim.cli.output import (
    WithFlags,
    cell,
    print_known,
    print_table,
    say,
    say_conclusion,
    say_notes,
    say_origin,
    say_paragraph,
    say_served,
)
from l2sim.cli.verdict import BOARDS, NO_CLEAR_GAIN, Asked, own_kernel_step
from l2sim.search.tuning.choices import Instantiation, TunedShape
from l2sim.search.tuning.notes import folded
from l2sim.search.tuning.ranking import TIE
from l2sim.search.tuning.tunings import Dispatch, RangeChoice, Saving, ShapeChoice, ShapeTuning

LONE_SHAPE = "gemm"  # This is the name of the shape that -m, -n and -k describe.
_MARK = "*"
_NAMED_SHAPES = 8
_LISTED_RANGES = 8  # A longer dispatch table is summarised, unless --verbose is given.
_LARGE_LOSS = 0.1  # A table that loses this much at some M may have too few kernels.
_TORCH = "torch.matmul"
_TORCH_COLUMN = f"{_TORCH} (us)"


def print_tuning(asked: Asked, searched_tiles: bool, tuning: ShapeTuning | Dispatch) -> None:
    """Print the choices for each chip, and then one conclusion for them all."""
    if tuning.served:
        say_served(tuning.served)
        say()
    for soc in tuning.kernels:
        if isinstance(tuning, Dispatch):
            _print_tables(tuning, soc, asked.verbose)
        else:
            _print_choices(tuning, soc, asked.verbose)
    say_notes(map(str, tuning.skipped), "Skipped:")
    for path in asked.written:
        say(f"Wrote {path}")
    if tuning.skipped or asked.written:
        say()
    if isinstance(tuning, Dispatch):
        _conclude_tables(tuning, asked, searched_tiles)
    else:
        _conclude_choices(tuning, asked, searched_tiles)


def _marked(text: str, choice: TunedShape) -> str:
    return text if choice.buildable else f"{text} {_MARK}"


def _first_few(names: Sequence[str], most: int = 3) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if len(names) > most else "")


def _where(choice: TunedShape) -> str:
    """Name a row of the table: a shape, or a range of M of one shape."""
    if isinstance(choice, RangeChoice):
        return _at_m(choice.shape.name, f"{choice.m_min} to {choice.m_max}")
    return choice.shape.name


def _at_m(name: str, m: object) -> str:
    """Name a shape at some M. The one shape that -m, -n and -k describe needs no name."""
    return f"M = {m}" if name == LONE_SHAPE else f"{name} at M = {m}"


def _print_torch_first(choices: Sequence[TunedShape], clear_wins: Sequence[str]) -> None:
    """Say where torch.matmul is the faster, before any advice on the user's kernel."""
    sentences = []
    if clear_wins:
        sentences.append(
            f"Use {_TORCH} for {_first_few(clear_wins, _NAMED_SHAPES)}, unless you need to fuse other "
            "work. There it is clearly faster than the best that was found for your kernel."
        )
    narrow = [
        choice
        for choice in choices
        if not (choice.use_torch_matmul or choice.kernel.chosen_by)
        and (choice.torch_matmul_us or inf) <= choice.time_us * (1 - TIE)
    ]
    if narrow:
        rows = _first_few([_where(choice) for choice in narrow])
        sentences.append(f"{_TORCH} may be faster for {rows}, though its time is uncertain.")
    if sentences:
        say_paragraph(" ".join(sentences))
        say()


def _print_kernels(tuning: ShapeTuning | Dispatch, soc: str) -> None:
    """List the kernels to compile. The first and last lines that those of one kind share are printed once."""
    numbers = tuning.instantiations
    kernels = [each for each in tuning.kernels[soc] if not each.kernel.chosen_by]
    if not kernels:
        return
    flags = {choice.instantiation: choice.flags.partition("--schedule")[0] for choice in tuning.choices}
    key = " The lines marked 'all' go in every kernel." if len(kernels) > 1 else ""
    say(f"Compile {counted(len(kernels), 'kernel')}.{key}", style="bold")
    for (origin, types), group in groupby(kernels, lambda each: (each.origin, each.types)):
        alike = list(group)
        first = _shared_start([each.lines for each in alike])
        last = _shared_start([each.lines[len(first) :][::-1] for each in alike])[::-1]
        say(f"For {types[0]} inputs and {types[1]} output, use {origin}:")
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


def _is_cann(rows: Sequence[ShapeChoice]) -> bool:
    """Return whether the user has CANN's own matmuls, so that any advice is for a copy of them."""
    return all(row.ranking.baseline.kernel.chosen_by for row in rows)


def _print_against_cann(rows: Sequence[ShapeChoice]) -> None:
    found = "Nothing that was tried is clearly faster than CANN's own choices."
    if wins := sum(not row.ranking.keeps_baseline for row in rows):
        shapes = counted(len(rows), "shape")
        found = f"For {wins} of {shapes}, a copy of CANN's kernel that you write yourself would be faster."
    say_paragraph(found)
    say()


def _print_choices(tuning: ShapeTuning, soc: str, verbose: bool) -> None:
    rows = [row for row in tuning.rows if row.soc == soc]
    numbers, first, has_cann = tuning.instantiations, rows[0], _is_cann(rows)
    keeps_kernels = not has_cann and all(row.kernel == row.ranking.baseline.kernel for row in rows)
    one_kernel = keeps_kernels and len({(row.kernel, row.instantiation.origin) for row in rows}) == 1
    if verbose:
        lists_kernels = not one_kernel or first.instantiation.has_order
    else:
        lists_kernels = not (has_cann or keeps_kernels)
    say(f"{soc}, tile {first.kernel.tile} (simulated)" if one_kernel else f"{soc} (simulated)")
    if not (lists_kernels or has_cann) and (verbose or not tuning.served):
        for origin in dict.fromkeys(row.instantiation.origin for row in rows):
            say_origin(origin)
    say()
    uses = Counter(row.shape.name for row in rows)  # A profile names all its matmuls alike.
    wins = (row.shape for row in rows if row.use_torch_matmul)
    _print_torch_first(rows, [f"{win.name} {win.gemm}" if uses[win.name] > 1 else win.name for win in wins])
    if has_cann:
        _print_against_cann(rows)
    if lists_kernels:
        _print_kernels(tuning, soc)

    def advice(row: ShapeChoice) -> str:
        line = "pto-isa's rule, expert by expert" if row.schedule == "n-group" else row.label
        if lists_kernels:
            line = _kernel_and_order(row, numbers[row.instantiation], line)
        elif has_cann and not row.kernel.chosen_by:
            line = "a copy of CANN's kernel"
        return _marked(f"{_TORCH}, or else {line}" if row.use_torch_matmul else line, row)

    def cells(row: ShapeChoice) -> dict[str, object]:
        keeps = row.ranking.keeps_baseline
        # CANN's time as the baseline includes quantising A, which is left out beside other kernels.
        torch_us = row.baseline_time_us if has_cann else row.torch_matmul_us
        return {
            "name": row.shape.name,
            "shape": "-" if tuning.served and not verbose else row.shape.gemm,
            "count": f"{row.shape.count:,}",
            "use": advice(row),
            "tile": "-" if lists_kernels or has_cann or one_kernel else row.tile,
            "cores": row.block_dim,
            "time (us)": f"{row.time_us:,.1f}",
            "gain": "none" if keeps else f"{row.gain:.1%}",
            "boards agreeing": f"{row.confidence:.0%}" if verbose and not keeps else "-",
            _TORCH_COLUMN: cell(torch_us, ",.1f"),
        }

    print_known(list(map(cells, rows)), left=("name", "shape", "use"))
    if verbose and not all(row.ranking.keeps_baseline for row in rows):
        say("A plausible board agrees if the advice is no slower on it than what you have.")
    if not all(row.buildable for row in rows):
        say(f"{_MARK} This kernel cannot be built as it is; a note says why.")
    say()
    _print_total(rows, tuning.totals[soc])


def _print_total(rows: Sequence[ShapeChoice], total: Saving) -> None:
    whose = " if your kernel runs every shape" if any(row.use_torch_matmul for row in rows) else ""
    change = (
        f"{abs(total.gain):.1%} {'less' if total.gain >= 0 else 'more'} than {total.baseline_time_us:,.1f} us"
    )
    if all(row.ranking.keeps_baseline for row in rows):
        change = "the same as"
    say(f"Total: {total.time_us:,.1f} us{whose}, which is {change} now.", style="bold")
    say()


def _name_of(choice: TunedShape, tuning: ShapeTuning | Dispatch) -> str:
    return f"{choice.shape.name} on {choice.soc}" if len(tuning.kernels) > 1 else choice.shape.name


def _conclude_choices(tuning: ShapeTuning, asked: Asked, searched_tiles: bool) -> None:
    rows = tuning.rows
    changed = [row for row in rows if not row.ranking.keeps_baseline]
    if changed:
        leader = max(changed, key=lambda row: row.shape.count * (row.baseline_time_us - row.time_us))
        cause = f"The shape that saves the most time is {_name_of(leader, tuning)}. {leader.cause}"
        gains = [gain for row in changed for gain in row.ranking.board_gains]
        spread = f"The advised changes gain {min(gains):.1%} to {max(gains):.1%} on the {BOARDS}."
    else:
        leader = max(rows, key=lambda row: row.shape.count * row.time_us)
        cause = f"The shape that takes the most time is {_name_of(leader, tuning)}. {leader.cause}"
        spread = NO_CLEAR_GAIN
    results = [row.ranking.recommended.result for row in rows]
    low = min((result.low_us or 0) / result.time_us for result in results)
    high = max((result.high_us or 0) / result.time_us for result in results)
    how_sure = f"{spread} On a board, expect each time to be {low:.2f} to {high:.2f} times the prediction."

    also, is_larger = _other_gain(tuning)
    step: str | WithFlags
    if _is_cann(rows):
        step = own_kernel_step(asked.typed)
    elif is_larger:
        step = also
    elif changed:
        step = _export_step(asked, "choices", rows[0].soc)
    elif searched_tiles:
        step = f"To look for other faults, give `l2sim advise` a shape's sizes, such as {leader.shape.gemm}."
    else:
        step = "Only the orders were searched. To search the tiles as well, add --tiles."
    details = {"Also": also} if asked.verbose and also != step else None
    say_conclusion(cause, how_sure, step, tuning.notes if asked.verbose else _main_notes(tuning), details)


def _other_gain(tuning: ShapeTuning) -> tuple[str | WithFlags, bool]:
    """Describe the best change beside the order, and say whether it saves more than any row's advice does."""
    others = [(row, other) for row in tuning.rows for other in row.ranking.other_gains]
    if not others:
        return "", False
    row, other = max(others, key=lambda pair: pair[0].shape.count * (pair[0].time_us - pair[1].time_us))
    text = f"{other.change} would save {other.gain:.1%} of the time of {_name_of(row, tuning)}."
    flags = row.flags.removesuffix(row.ranking.recommended.flags) + other.flags
    if other.lines:
        also = WithFlags(f"{text} Write this:", "", other.lines)
    else:
        also = WithFlags(
            f"{text} To check that, give `l2sim simulate` its sizes ({row.shape.gemm}) and:", flags
        )
    advised_us = max(each.shape.count * (each.baseline_time_us - each.time_us) for each in tuning.rows)
    return also, row.shape.count * (row.time_us - other.time_us) > advised_us


def _main_notes(tuning: ShapeTuning) -> Sequence[str]:
    """Return the notes, with one line in place of those on single shapes if there are several.

    A note on why a kernel cannot be built is always kept.
    """
    notes_of = [
        (_name_of(row, tuning), [note for note in row.ranking.notes if note != row.why_not_buildable])
        for row in tuning.rows
    ]
    remarks, names = folded(notes_of), tuple(name for name, _ in notes_of)
    minor = [note for note in tuning.notes if note in remarks and note.startswith(names)]
    if len(minor) < 2:
        return tuning.notes
    kept = [note for note in tuning.notes if note not in minor]
    return [*kept, f"Add --verbose to see {len(minor)} notes on single shapes."]


def _export_step(asked: Asked, what: str, soc: str) -> str:
    """Say how to get the choices into a program. `what` is the word for them, and `soc` names a chip."""
    if not asked.written:
        return (
            f"To write the {what} as a C++ header, add --export {what}.h. It can also be .py, .json or .csv."
        )
    calls = {".h": "l2sim::Choose", ".hpp": "l2sim::Choose", ".py": "choose()"}
    for path in asked.written:
        if call := calls.get(PurePath(path).suffix.lower()):
            return (
                f"In your host code, call {call} from {path} with the chip name {soc!r}. "
                "Then check the times on a board."
            )
    return f"Check the times in {asked.written[0]} on a board."


def _print_tables(dispatch: Dispatch, soc: str, verbose: bool) -> None:
    ranges, numbers = [part for part in dispatch.ranges if part.soc == soc], dispatch.instantiations
    by_weights = [
        (f"{name} N={n} K={k}", list(parts))
        for (name, n, k), parts in groupby(
            ranges, lambda part: (part.shape.name, part.shape.gemm.n, part.shape.gemm.k)
        )
    ]
    say(f"Dispatch table for {soc} (simulated)")
    say()
    _print_torch_first(ranges, [win for _, parts in by_weights if (win := _torch_wins(parts))])
    _print_kernels(dispatch, soc)

    def cells(weights: str, part: RangeChoice) -> tuple[object, ...]:
        use = _marked(_kernel_and_order(part, numbers[part.instantiation], part.label), part)
        times = f"{part.time_us:,.1f}", _gain_cell(part.gain), cell(part.torch_matmul_us, ",.1f")
        return weights, part.m_min, part.m_max, use, *times

    def summary(weights: str, parts: Sequence[RangeChoice]) -> tuple[object, ...]:
        used = ", ".join(map(str, sorted({numbers[part.instantiation] for part in parts})))
        mark = "" if all(part.buildable for part in parts) else f" {_MARK}"
        gain = _gain_cell(max(part.gain for part in parts))
        return weights, parts[0].m_min, parts[-1].m_max, used + mark, len(parts), gain

    if verbose or len(ranges) <= _LISTED_RANGES:
        headers: Sequence[str] = "use", "time (us)", "gain", _TORCH_COLUMN
        rows = [
            cells("" if place else weights, part)
            for weights, parts in by_weights
            for place, part in enumerate(parts)
        ]
        key = "Each row's figures are for its largest M. The gain, if any, is over your current kernel."
    else:
        headers = "kernels", "ranges of M", "largest gain"
        rows = [summary(*group) for group in by_weights]
        key = f"Add --verbose to list all {len(ranges):,} ranges."
    print_table(("weights", "from M", "to M", *headers), rows, left=(0, 3))
    say(key)
    say_notes(
        folded([(part.shape.name, [part.why_not_buildable]) for part in ranges if not part.buildable]), _MARK
    )
    say()


def _gain_cell(gain: float) -> str:
    return f"{gain:.1%}" if gain else "-"


def _torch_wins(parts: Sequence[RangeChoice]) -> str:
    """Name the values of M at which torch.matmul clearly wins. It was compared at the ends of each range."""
    ends = [(m, m in part.torch_wins_at) for part in parts for m in dict.fromkeys(part.shape.m_range)]
    runs = [[m for m, _ in run] for wins, run in groupby(ends, lambda end: end[1]) if wins]
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return _at_m(parts[0].shape.name, ", ".join(spans)) if spans else ""


def _conclude_tables(dispatch: Dispatch, asked: Asked, searched_tiles: bool) -> None:
    leader = max(dispatch.ranges, key=lambda part: part.gain)
    if leader.gain < TIE:
        cause = "Nothing that was tried is clearly faster than your current kernel."
    else:
        where = _at_m(_name_of(leader, dispatch), leader.m_max)
        cause = (
            f"Your current kernel does not suit every M. The largest gain is {leader.gain:.1%}, for {where}."
        )
    checks = dispatch.checks
    unused, worst = sum(check.held_out for check in checks), max(checks, key=lambda check: check.loss)
    which = " with a new M" if unused == len(checks) else f" ({unused} with a new M)"
    how_sure = f"To check the table, {counted(len(checks), 'GEMM')}{which} "
    how_sure += f"{'was' if len(checks) == 1 else 'were each'} tuned in full. "
    if round(worst.loss, 3):
        how_sure += f"Compared with full tuning, the table is {dispatch.mean_loss:.1%} slower on average, "
        how_sure += f"and {worst.loss:.1%} slower at worst ({_at_m(worst.name, worst.m)})."
    else:
        how_sure += "The table is as fast as full tuning."
    if round(dispatch.baseline_loss, 3):
        how_sure += f" Your current kernel averages {dispatch.baseline_loss:.1%} slower than full tuning."
    if risky := [_where(part) for part in dispatch.ranges if part.confidence < 1]:
        how_sure += (
            f" Time these ranges on a board first: {_first_few(risky)}. There, your current kernel is faster "
            f"on some of the {BOARDS}."
        )
    step = _export_step(asked, "table", leader.soc)
    if not searched_tiles:
        step += " Only the orders were searched; to search the tiles as well, add --max-kernels 4."
    elif worst.loss > _LARGE_LOSS and max(map(len, dispatch.kernels.values())) >= asked.max_kernels:
        step += " A larger --max-kernels may make the table faster."
    say_conclusion(cause, how_sure, step, dispatch.notes)
