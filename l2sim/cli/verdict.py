"""Prints the answer of `l2sim tune` for one problem, in words that need no glossary."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from l2sim.base.settings.units import counted
from l2sim.cli.next_commands import Typed
from l2sim.cli.output import (
    RESULT_COLUMNS,
    WithFlags,
    expected_time,
    print_table,
    result_cells,
    say,
    say_conclusion,
    say_origin,
    say_paragraph,
)
from l2sim.frameworks.cann.choices import is_doubt
from l2sim.hardware import DEFAULT
from l2sim.running.results import Result
from l2sim.search.tuning.ranking import TIE, Candidate, OrderRanking, OtherGain, Ranking, first_of_each
from l2sim.search.tuning.report import BY_BLOCKS
from l2sim.search.tuning.shapes import USUAL_KERNELS

BOARDS = "plausible boards (versions of this chip that fit what has been measured)"
NO_CLEAR_GAIN = (
    f"To be advised, a change must save {TIE:.0%} or more, and must not lose on any of the {BOARDS}."
)
_NEEDS_WAITING = (
    "The gain is less than half as large if cores lose no time waiting for one another's reads from memory, "
    "which is an open question."
)


class Asked(NamedTuple):
    """What the screens of `tune` need to know about the command that was run.

    Attributes:
        typed: The options that describe the problem, the chip, the kernel and the simulation.
        verbose: Whether to print the details too.
        names_orders: Whether `--schedules` was given, which asks for the best order of each family.
        written: The files that the command wrote.
        max_kernels: The most kernels that a dispatch table may have.
        next_step: The step to suggest in place of the usual one, as for a kernel that came from its source.
    """

    typed: Typed
    verbose: bool
    names_orders: bool
    written: Sequence[str]
    max_kernels: int = USUAL_KERNELS
    next_step: str | WithFlags = ""


def print_ranking(problem: str, asked: Asked, ranking: OrderRanking) -> None:
    """Print the search over a GEMM's orders."""
    best, baseline, row_major = ranking.recommended, ranking.baseline, ranking.baselines["row-major"]
    say(f"{problem}, tile {best.tile} (simulated)")
    print_verdict(ranking, [best.paste])
    labels = {"row-major": "row by row"}
    rows = {
        role_of(found, ranking) + labels.get(found.schedule, found.label): found.result
        for found in (best, baseline)
    }
    if asked.verbose and row_major.time_us not in (best.time_us, baseline.time_us):
        rows["row by row, with no swizzle"] = row_major
    print_times(ranking, rows)
    if asked.names_orders:
        _print_best_of_each_family(ranking)
    rivals = " and ".join(candidate.label for candidate in ranking.worth_trying[1:])
    details = {"Avoid": _describe_cliff(ranking), "Try": rivals and f"On a board, also try {rivals}."}
    conclude(ranking, asked, shared_next_step(ranking, asked) or _next_step(ranking, asked.typed), details)


def print_orders(problem: str, asked: Asked, ranking: Ranking) -> None:
    """Print the search over the orders of attention, whose kernels have no line to paste."""
    best = ranking.recommended
    say(f"{problem}, tile {best.tile} (simulated)")
    say()
    if ranking.keeps_baseline:
        say(f"Keep the order that you have: {best.schedule}", style="bold")
        step = "To see how busy each part of a core is, and what each tensor reads from memory, run:"
        command = asked.typed.without("--engine").command("simulate", f"{best.flags} --verbose")
    else:
        say(f"For {ranking.gain:.1%} less time, use this order: {best.schedule}", style="bold")
        step = "To list the tasks that each core runs in this order, run:"
        of_the_simulation = "--engine", "--cache", "--start", "--l2-capacity", "--assume"
        command = asked.typed.without(*of_the_simulation).command("order", best.flags)
    say()
    shown = [best, ranking.baseline]
    if asked.verbose or asked.names_orders:
        shown += first_of_each(ranking.candidates, lambda candidate: candidate.family).values()
    print_times(ranking, {role_of(found, ranking) + found.schedule: found.result for found in shown})
    conclude(ranking, asked, WithFlags(step, command), {})


def print_tilings(problem: str, asked: Asked, ranking: Ranking) -> None:
    """Print the search over the tiles of work that is no GEMM, such as attention."""
    best, baseline = ranking.recommended, ranking.baseline
    say(f"{problem} (simulated)")
    say()
    now, before = _searched_settings(best), _searched_settings(baseline)
    if ranking.keeps_baseline:
        say(f"Keep what you have: {_in_words(now)}", style="bold")
    else:
        changes = {key: value for key, value in now.items() if value != before[key]}
        say(f"For {ranking.gain:.1%} less time, use {_in_words(changes)}", style="bold")
    say()
    shown = {found.name: found for found in (best, baseline, *(ranking.finalists if asked.verbose else ()))}
    rows = (
        (
            role_of(found, ranking).rstrip(": "),
            *_searched_settings(found).values(),
            *result_cells(found.result)[:2],
        )
        for found in shown.values()
    )
    print_table(("", *now, *RESULT_COLUMNS[:2]), rows, left=range(len(now) + 1))
    say()
    # A setting that was typed with --set would override the answer's --tile.
    searched = tuple(f"kernel.{key}=" for key in best.tile_settings)
    options = asked.typed.without("--engine").options
    typed = Typed(tuple(option for option in options if not option[-1].startswith(searched)))
    command = typed.command("simulate", f"{best.flags} --cache {best.model}")
    if not asked.verbose:  # The command names the model of L2, so `simulate` gives the same time.
        ranking = replace(ranking, notes=tuple(note for note in ranking.notes if note != BY_BLOCKS))
    tiles = counted(len({found.tiling for found in ranking.candidates}), "tile")
    tried = f"The search timed {counted(len(ranking.candidates), 'candidate')}, with {tiles}."
    conclude(ranking, asked, WithFlags("To simulate this answer alone, run:", command), {"Tried": tried})


def _searched_settings(candidate: Candidate) -> dict[str, object]:
    has_order = "--schedule" in candidate.flags
    return {**candidate.tile_settings, **({"order": candidate.schedule} if has_order else {})}


def _in_words(settings: Mapping[str, object]) -> str:
    """Return the settings as in "tile_m = 64 and the order ranges"."""
    *others, last = (
        f"the order {value}" if key == "order" else f"{key} = {value}" for key, value in settings.items()
    )
    return f"{', '.join(others)} and {last}" if others else last


def role_of(candidate: Candidate, ranking: Ranking) -> str:
    """Return the word that goes before a candidate's name in a table of times."""
    if candidate is ranking.recommended and not ranking.keeps_baseline:
        return "advised: "
    roles = {ranking.recommended.name: "advised: ", ranking.baseline.name: "current: "}
    return roles.get(candidate.name, "")


def print_verdict(ranking: Ranking, choice: Sequence[str]) -> None:
    """Print what to write, with each line on its own so that it can be copied.

    `choice` names what was searched. For a change, the framework's lines that differ take its place.
    """
    best, baseline = ranking.recommended, ranking.baseline
    say_origin(ranking.origin)
    say()
    if _torch_is_faster(ranking):
        say_paragraph(_against_torch(ranking))
        say()
    lines = list(choice)
    if ranking.keeps_baseline:
        is_plain = baseline.schedule == "row-major"
        verdict = f"keep what you have{', which goes row by row' if is_plain else ''}:"
    else:
        verdict = f"write this, for {abs(ranking.gain):.1%} {'less' if ranking.gain >= 0 else 'more'} time:"
        if baseline.why_not_buildable and best.buildable:
            verdict = f"what you have would not build, so {verdict}"
        if best.instantiation and best.instantiation.has_order:
            lines = [line for line in best.lines if line not in baseline.lines] or lines
    if ranking.use_torch_matmul:
        verdict = f"if you need your own kernel, {verdict}"
    say(verdict[0].upper() + verdict[1:], "bold")
    for line in dict.fromkeys(filter(None, lines)):
        say(f"    {line}", style="bold")
    say_paragraph(best.launch + ("" if best.buildable else " It cannot be built as it is; a note says why."))
    say()


def print_times(ranking: Ranking, rows: Mapping[str, Result]) -> None:
    """Print these results and torch.matmul's. The busiest unit is left out, since `simulate` explains it."""
    if ranking.torch_matmul and ranking.baseline.label != "torch.matmul":
        rows = {**rows, "torch.matmul": ranking.torch_matmul}
    print_table(("", *RESULT_COLUMNS[:-1]), ((name, *result_cells(run)[:-1]) for name, run in rows.items()))
    say()


def conclude(ranking: Ranking, asked: Asked, next_step: str | WithFlags, details: Mapping[str, str]) -> None:
    """End the screen of one search. `details` are what this kind of search adds under `--verbose`."""
    best = ranking.recommended
    room = f"No order can save more than {ranking.headroom:.1%} of your current time"
    if best.kernel != ranking.baseline.kernel or best.tiling != ranking.baseline.tiling:
        room += ", with the tile that you have"
    also = _describe_other_gain(ranking, asked.typed)
    verbose = {
        "Headroom": f"{room}.",
        "Also": "" if also == next_step else also,
        "Torch": "" if _torch_is_faster(ranking) else _against_torch(ranking),
        **details,
        "Flags": WithFlags("To give this answer to another command, add:", best.flags),
    }
    doubts = filter(is_doubt, ranking.torch_matmul.notes if ranking.torch_matmul else ())
    how_sure = f"{_spread_of_gain(ranking)} {expected_time(best.result, asked.verbose)}".lstrip()
    say_conclusion(
        ranking.cause, how_sure, next_step, (*ranking.notes, *doubts), verbose if asked.verbose else None
    )


def _spread_of_gain(ranking: Ranking) -> str:
    gains = ranking.board_gains
    if ranking.keeps_baseline:
        return NO_CLEAR_GAIN
    if not ranking.baseline.buildable and ranking.gain < TIE:
        fault = ranking.baseline.why_not_buildable
        return "" if any(fault in note for note in ranking.notes) else fault
    if len(gains) == 1:
        return (
            "The gain was checked on only one version of the chip, because none of its settings is in doubt."
        )
    spread = f"The gain is {min(gains):.1%} to {max(gains):.1%} on the {len(gains)} {BOARDS}."
    needs_waiting = max(min(gains), ranking.gains.get("no-wait", 1)) < ranking.gain / 2
    return f"{spread} {_NEEDS_WAITING}" if needs_waiting else spread


def shared_next_step(ranking: Ranking, asked: Asked) -> str | WithFlags:
    """Return the next step if it is the same after a search of orders and one of tiles, or else ""."""
    if asked.next_step:
        return asked.next_step
    if asked.written:
        return WithFlags(
            f"Time the kernels in {asked.written[0]} on a board, and fill in the column time_us. Then run:",
            shlex.join(["l2sim", "confirm", "--times", asked.written[0]]),
        )
    if ranking.baseline.kernel.chosen_by:
        return own_kernel_step(asked.typed)
    other, library = _best_other_gain(ranking), ranking.torch_matmul
    if other and library and ranking.use_torch_matmul and library.time_us < other.time_us:
        return ""
    return _describe_other_gain(ranking, asked.typed)


def own_kernel_step(typed: Typed) -> WithFlags:
    """Return the next step for a user who has tuned CANN's own matmul, which takes no choices."""
    return WithFlags(
        "To tune a kernel of your own, name it with --kernel (catlass, triton, tilelang or pto):",
        typed.without_kernel().command("tune", "--kernel catlass"),
    )


def _next_step(ranking: Ranking, typed: Typed) -> str | WithFlags:
    best, baseline = ranking.recommended, ranking.baseline
    if ranking.keeps_baseline or ranking.use_torch_matmul:
        return WithFlags(
            "Only the order was searched. To search the tile as well, run:", typed.command("tune", "--tiles")
        )
    if not (best.buildable and baseline.buildable):
        return "Deal with the note on what would not build, and then time the advised order on a board."
    # `confirm` takes split-K and bypass only as settings, and has no choice of engine.
    settings = {key: typed.value(f"--{key.replace('_', '-')}") for key in ("split_k", "bypass")}
    added = [f"--set kernel.{key}={shlex.quote(value)}" for key, value in settings.items() if value]
    added += [f"--schedule {shlex.quote(candidate.schedule)}" for candidate in (best, baseline)]
    return WithFlags(
        "Time both orders on a board. This command lists the runs in a file, for you to fill in:",
        typed.without("--split-k", "--bypass", "--engine", "--cache").command(
            "confirm", " ".join([*added, "--write-candidates runs.csv"])
        ),
    )


def _best_other_gain(ranking: Ranking) -> OtherGain | None:
    return max(ranking.other_gains, key=lambda other: other.gain, default=None)


def _describe_other_gain(ranking: Ranking, typed: Typed) -> str | WithFlags:
    """Describe the best change beside the order, with the command that simulates it."""
    if not (other := _best_other_gain(ranking)):
        return ""
    effect = (
        f"save {other.gain:.1%} of the time"
        if ranking.keeps_baseline
        else f"raise the gain to {other.gain:.1%}"
    )
    how = "To try it:" if other.lines else "To simulate that, run:"
    return WithFlags(
        f"{other.change} would {effect}. {how}", typed.command("simulate", other.flags), other.lines
    )


def _torch_is_faster(ranking: Ranking) -> bool:
    library = ranking.torch_matmul
    is_other = not ranking.baseline.kernel.chosen_by
    return bool(library and is_other and library.time_us <= ranking.recommended.time_us * (1 - TIE))


def _against_torch(ranking: Ranking) -> str:
    library, time_us = ranking.torch_matmul, ranking.recommended.time_us
    if not library or ranking.baseline.kernel.chosen_by:
        return ""
    times = f"It takes {library.time_us:,.1f} us, and your kernel at best {time_us:,.1f} us."
    saving = 1 - time_us / library.time_us
    side = f"{abs(saving):.1%} {'less' if saving > 0 else 'more'} time than torch.matmul"
    if ranking.use_torch_matmul:
        return f"Use torch.matmul, unless you need to fuse other work. {times}"
    if _torch_is_faster(ranking):
        return f"torch.matmul may be faster, though its time is uncertain. {times}"
    if time_us < (library.low_us or 0):
        return f"Your kernel takes {side}, so it looks worth having."
    return f"Your kernel takes {side}, but l2sim's error on torch.matmul can be that large."


def _print_best_of_each_family(ranking: Ranking) -> None:
    fastest = first_of_each(ranking.candidates, lambda candidate: candidate.family)
    rows = [
        (
            candidate.schedule,
            f"{candidate.time_us:,.1f}",
            candidate.paste,
            "yes" if candidate.buildable else "no",
        )
        for candidate in fastest.values()
    ]
    if len(rows) > 1:
        print_table(("fastest of each family", "time (us)", "what to write", "builds"), rows, left=(0, 2, 3))
        say()


def _describe_cliff(ranking: OrderRanking) -> str:
    width = ranking.cliffs.get(DEFAULT)
    bands = (found for found in ranking.candidates if found.schedule.startswith(("n-group", "triton")))
    first = min(
        (found for found in bands if found.width == width), key=lambda found: found.schedule, default=None
    )
    if not (width and first):
        return ""
    return (
        f"{first.label} and wider bands in that direction, because the data that their tiles share no longer "
        "stay in L2."
    )
