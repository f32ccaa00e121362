"""Prints the answer of `l2sim tune` for one problem, in words that need no glossary."""

from collections.abc import Sequence

from l2sim.cli.output import (
    RESULT_COLUMNS,
    WithFlags,
    describe_range,
    print_table,
    result_cells,
    say,
    say_findings,
    say_origin,
    say_paragraph,
)
from l2sim.frameworks.cann.choices import is_doubt
from l2sim.hardware import DEFAULT
from l2sim.running.results import Result
from l2sim.search.tuning.ranking import TIE, OrderRanking, Ranking, first_of_each

BOARDS = "plausible boards (versions of this chip that fit what has been measured)"
_NEEDS_WAITING = "It is large only if waiting for shared lines is costly, which published times leave open."


def print_ranking(problem: str, name_families: bool, ranking: OrderRanking) -> None:
    """Print the search over a GEMM's orders. `name_families` adds the fastest order of each family."""
    best, baseline = ranking.recommended, ranking.baseline
    say(f"{problem}, tile {best.tile} (simulated)")
    print_verdict(ranking, [best.paste])
    rows = [] if ranking.keeps_baseline else [(f"use: {best.label}", best.result)]
    rows += [
        (f"now: {baseline.label}", baseline.result),
        ("row by row", ranking.baselines["row-major"]),
    ]
    print_times(ranking, rows)
    if name_families:
        _print_best_of_each_family(ranking)
    rivals = "; ".join(candidate.label for candidate in ranking.worth_trying[1:])
    lines = findings(ranking) | {
        "Avoid": _describe_cliff(ranking),
        "Try": f"Also worth timing on a board: {rivals}." if rivals else "",
    }
    say_findings(lines | flags_line(ranking), ranking.notes)


def print_orders(problem: str, ranking: Ranking) -> None:
    """Print the search over the orders of attention, whose kernels have no line to paste."""
    best, baseline = ranking.recommended, ranking.baseline
    say(f"{problem}, tile {best.tile} (simulated)")
    say()
    verdict = "Keep what you have" if ranking.keeps_baseline else f"For {ranking.gain:.1%} less time, use"
    say(f"{verdict}: {best.schedule}", style="bold")
    say()
    fastest = first_of_each(ranking.candidates, lambda candidate: candidate.family)
    roles = {best.name: "use: ", baseline.name: "now: "}
    shown = {
        roles.get(candidate.name, "") + candidate.schedule: candidate.result
        for candidate in (best, baseline, *fastest.values())
    }
    print_times(ranking, list(shown.items()))
    flags = WithFlags("To give this answer to simulate:", best.flags)
    say_findings(findings(ranking) | {"Flags": flags}, ranking.notes)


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
        verdict = "keep what you have:"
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
    say_paragraph(best.launch + ("" if best.buildable else " It cannot be built as it stands: see the note."))
    say()


def print_times(ranking: Ranking, rows: Sequence[tuple[str, Result]]) -> None:
    """Print these results and torch.matmul's, but not the limiting pipe, which `simulate` explains."""
    if ranking.torch_matmul and ranking.baseline.label != "torch.matmul":
        rows = [*rows, ("torch.matmul", ranking.torch_matmul)]
    print_table(("", *RESULT_COLUMNS[:-1]), ((label, *result_cells(result)[:-1]) for label, result in rows))
    say()


def findings(ranking: Ranking) -> dict[str, str | WithFlags]:
    """Say where the gain comes from, how sure it is, how much room is left, and what would gain more."""
    gains, boards = ranking.board_gains, len(ranking.board_gains)
    if ranking.keeps_baseline:
        why = {"Why": f"Nothing else is {TIE:.0%} faster, and also no slower on all the {BOARDS}."}
    elif not ranking.baseline.buildable and ranking.gain < TIE:
        why = {"Why": ranking.baseline.why_not_buildable}
    elif boards > 1:
        spread = f"{min(gains):.1%} to {max(gains):.1%} on the {boards} {BOARDS}."
        needs_waiting = max(min(gains), ranking.gains.get("no-wait", 1)) < ranking.gain / 2
        why = {"Gain": f"{spread} {_NEEDS_WAITING}" if needs_waiting else spread}
    else:
        why = {"Gain": "Only this one version of the chip was tried, since all its figures are given."}
    room = f"No order can save more than {ranking.headroom:.1%} of your time now"
    if ranking.recommended.kernel != ranking.baseline.kernel:
        room += ", with the tile that you have"
    return {
        "Cause": ranking.cause,
        **why,
        "Range": describe_range(ranking.recommended.result),
        "Room": f"{room}.",
        "Also": _describe_other_gain(ranking),
        "Torch": "" if _torch_is_faster(ranking) else _against_torch(ranking),
    }


def _torch_is_faster(ranking: Ranking) -> bool:
    library = ranking.torch_matmul
    is_other = not ranking.baseline.kernel.chosen_by
    return bool(library and is_other and library.time_us <= ranking.recommended.time_us * (1 - TIE))


def _against_torch(ranking: Ranking) -> str:
    library, time_us = ranking.torch_matmul, ranking.recommended.time_us
    if not library or ranking.baseline.kernel.chosen_by:
        return ""
    times = f"{library.time_us:,.1f} us, against {time_us:,.1f} us for your kernel's best"
    saving = 1 - time_us / library.time_us
    side = f"{abs(saving):.1%} {'less' if saving > 0 else 'more'} time than torch.matmul"
    if ranking.use_torch_matmul:
        sentence = f"Use torch.matmul, unless you need to fuse other work: {times}."
    elif _torch_is_faster(ranking):
        sentence = f"torch.matmul may be faster, though its time is uncertain: {times}."
    elif time_us < (library.low_us or 0):
        sentence = f"Your kernel takes {side}, so it looks worth having."
    else:
        sentence = f"Your kernel takes {side}, which is too close to call."
    return " ".join([sentence, *filter(is_doubt, library.notes)])


def flags_line(ranking: Ranking) -> dict[str, str | WithFlags]:
    return {"Flags": WithFlags("To give this answer to simulate or advise:", ranking.recommended.flags)}


def _describe_other_gain(ranking: Ranking) -> str | WithFlags:
    if not ranking.other_gains:
        return ""
    other = max(ranking.other_gains, key=lambda other: other.gain)
    return WithFlags(
        f"{other.change} would save {other.gain:.1%} of your time now:", other.flags, other.lines
    )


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
    print_table(("fastest of each family", "time us", "to paste", "builds"), rows, left=(0, 2, 3))
    say()


def _describe_cliff(ranking: OrderRanking) -> str:
    width = ranking.cliffs.get(DEFAULT)
    bands = (found for found in ranking.candidates if found.schedule.startswith(("n-group", "triton")))
    first = min(
        (found for found in bands if found.width == width), key=lambda found: found.schedule, default=None
    )
    return f"From {first.label} up, what is read again no longer stays in L2." if width and first else ""
