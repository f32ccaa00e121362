"""The flags of `l2sim tune --tiles`, and what it prints and writes."""

from collections import Counter
from dataclasses import dataclass, replace
from math import log
from typing import Annotated, Any

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import parse_assignments
from l2sim.base.settings.units import counted, format_bytes
from l2sim.cli.flags import Text, flag
from l2sim.cli.output import WithFlags, print_table, say, say_paragraph
from l2sim.cli.verdict import Asked, conclude, print_times, print_verdict, role_of, shared_next_step
from l2sim.hardware import Soc
from l2sim.problems import Kernel
from l2sim.readers.measurements import Measurement, write_measurements
from l2sim.search.tuning.ranking import Layout, Ranking, TileCandidate, TileRanking
from l2sim.search.tuning.tile_limits import ACC, BUFFERS, MAT, SHORT_ROWS, VEC, BufferUse
from l2sim.search.tuning.tile_space import KERNEL_AXES

_PANEL = "Tile search"
_NAMED_REJECTS = 2
_NAMED_RESTREAMS = 5
_NAMED_ALGORITHMS = 3
_CHOSEN_ALIASES = ("using DispatchPolicy", "using L1TileShape", "using L0TileShape", "using BlockScheduler")


@dataclass(frozen=True)
class TileFlags:
    """The flags that ask for a search of tiles, and narrow it."""

    tiles: Annotated[
        bool,
        flag(
            _PANEL,
            None,
            "Search the tile size too, with the buffers, split-K, stream-K and bypassing of L2. For "
            "attention, search the rows of a task, the KV step and the splits.",
            "--tiles",
        ),
    ] = False
    vary: Annotated[
        list[str] | None,
        flag(
            _PANEL,
            "KEY=VALUES",
            "Try only these values of one setting, such as tile_n=128,256. The settings are "
            f"{', '.join(KERNEL_AXES)}, or for attention tile_m, kv_step and kv_splits. You can repeat "
            "this option.",
        ),
    ] = None
    vector: Annotated[
        Text,
        flag(
            _PANEL,
            "KEY=VALUE,...",
            "Use this if the vector cores go on to process C, one piece of a tile at a time. A tile is then "
            "rejected unless its pieces fit in their buffer (UB). For example, buffers=3 says that three "
            "pieces are in UB at once. The keys rows, columns and dtype describe a piece.",
        ),
    ] = None

    def arguments(self, implied: bool) -> dict[str, Any]:
        """Return the arguments for `tune_tiles`. They are refused unless --tiles is given or is `implied`."""
        given = {"vary": parse_assignments(self.vary) if self.vary else None, "vector": self.vector}
        given = {name: value for name, value in given.items() if value is not None}
        if given and not (self.tiles or implied):
            raise InputError(f"--{next(iter(given))} belongs to the tile search; add --tiles")
        return given


def print_tile_ranking(problem: str, asked: Asked, ranking: TileRanking) -> None:
    """Print the search over a GEMM's tiles."""
    say(f"{problem} (simulated)")
    ranking = replace(ranking, recommended=_with_its_example(ranking, asked.verbose))
    best = ranking.recommended
    print_verdict(
        ranking,
        [best.paste_tile or f"tile {best.tile}", _other_settings(best, ranking.baseline.kernel), best.paste],
    )
    shown = best, ranking.baseline
    print_times(
        ranking, {f"{role_of(each, ranking)}{each.tile}, {each.label}": each.result for each in shown}
    )
    if len(ranking.algorithms) > 1:
        _print_algorithms(ranking, asked.verbose)
    if asked.verbose:
        if ranking.row_tiles:
            _print_row_tiles(ranking)
        _print_short_list(ranking)
        _print_rejected(ranking)
    tiles, kernels = counted(ranking.tiles_considered, "tile"), counted(len(ranking.candidates), "kernel")
    details = {
        **_describe_layout(ranking.layout, best.drains),
        "Experts": _describe_loads(Counter(ranking.restreams)),
        "Tried": f"The search considered {tiles}, and timed {kernels}.",
    }
    conclude(ranking, asked, shared_next_step(ranking, asked) or _next_step(ranking, asked), details)


def _with_its_example(ranking: TileRanking, verbose: bool) -> TileCandidate:
    """Return the answer, with the CATLASS example to start from if it needs another one than the user has.

    That example already has the other aliases, so only those that the search has chosen are kept.
    """
    best, baseline = ranking.recommended, ranking.baseline
    if best.algorithm == baseline.algorithm or not best.example or best.example in best.launch:
        return best
    kernel = best.instantiation
    if kernel and best.kernel.framework == "catlass" and best.example != baseline.example and not verbose:
        kernel = replace(
            kernel, lines=tuple(line for line in kernel.lines if line.startswith(_CHOSEN_ALIASES))
        )
    start = f"For {best.algorithm}, start from CATLASS's example {best.example}."
    return replace(best, launch=f"{start} {best.launch}", instantiation=kernel)


def _next_step(ranking: TileRanking, asked: Asked) -> str | WithFlags:
    if ranking.keeps_baseline:
        step = "To check the kernel for other faults, such as unaligned rows, run:"
        return WithFlags(step, asked.typed.command("advise"))
    return "Time the fastest few kernels on a board. To list them in a file, add --shortlist runs.csv."


def _other_settings(candidate: TileCandidate, usual: Kernel) -> str:
    """Say in words what the framework's own lines do not."""
    if candidate.lines and candidate.buildable:
        return ""
    kernel, settings = candidate.kernel, []
    if kernel.l1_stages != (2, 2):
        settings.append(f"{kernel.l1_buffering} in L1")
    if min(kernel.l0_stages) > 2:
        settings.append(f"{min(kernel.l0_stages)} buffers in L0, for steps that are {kernel.step_depth} deep")
    if kernel.accumulators != usual.accumulators:
        settings.append(counted(kernel.accumulators, "accumulator"))
    if kernel.split_k != 1:
        settings.append(f"K split into {kernel.split_k} slices")
    if kernel.bypass:
        settings.append(f"{' and '.join(map(str.upper, kernel.bypass))} bypassing L2")
    return f"(with {', '.join(settings)})" if settings else ""


def _print_algorithms(ranking: TileRanking, verbose: bool) -> None:
    """Print the time of the best kernel that was found for each algorithm."""
    found = ranking.algorithms
    if not verbose:
        *others, last = (f"{each.algorithm} ({each.time_us:,.1f})" for each in found[:_NAMED_ALGORITHMS])
        say_paragraph(f"The best times of each algorithm, in us: {', '.join(others)} and {last}.")
        return
    rows = [(each.algorithm, f"{each.time_us:,.1f}", each.tile, each.example or "none") for each in found]
    print_table(("the best of each algorithm", "time (us)", "tile", "CATLASS's example"), rows, left=(0, 3))
    say()


def _print_short_list(ranking: TileRanking) -> None:
    rows = [
        (found.name, f"{found.time_us:,.1f}", f"{1 - found.time_us / ranking.baseline.time_us:.1%}")
        for found in ranking.finalists
    ]
    print_table(("the fastest kernels, as flags", "time (us)", "gain"), rows)
    say()


def _print_row_tiles(ranking: TileRanking) -> None:
    rows = [
        (
            row.tile,
            f"{row.time_us:,.1f}",
            f"{row.padded_rows:,}",
            f"{row.mean_restreams:.2f}",
            max(row.restreams),
        )
        for row in ranking.row_tiles
    ]
    headers = "tile of each height", "time (us)", "padded rows", "mean loads of a weight", "most loads"
    print_table(headers, rows)
    say()


def _describe_loads(experts_by_loads: Counter[int]) -> str:
    counts = sorted(experts_by_loads.items())
    words = {0: "never", 1: "once", 2: "twice"}
    parts = [(words.get(loads, f"{loads} times"), experts) for loads, experts in counts[:_NAMED_RESTREAMS]]
    if rest := counts[_NAMED_RESTREAMS:]:
        parts.append((f"up to {rest[-1][0]} times", sum(experts for _, experts in rest)))
    listed = ", ".join(f"{loads} ({counted(experts, 'expert')})" for loads, experts in parts)
    return listed and f"This is how often each expert's weights are loaded: {listed}."


def _print_rejected(ranking: TileRanking) -> None:
    """Print how many tiles each buffer ruled out, with those that are most like the recommended tile."""

    def distance(use: BufferUse) -> float:
        pairs = zip(use.tile.split("x"), ranking.recommended.kernel.tile.split("x"), strict=True)
        return sum(abs(log(int(side) / int(recommended))) for side, recommended in pairs)

    rows: list[tuple[object, ...]] = []
    for limit in (ACC, MAT, VEC, SHORT_ROWS):
        hit = sorted((use for use in ranking.rejected if use.wall == limit), key=distance)
        for place, use in enumerate(hit[:_NAMED_REJECTS]):
            rows.append(
                (
                    *(("", "") if place else (BUFFERS.get(limit, "short rows"), f"{len(hit):,}")),
                    f"{use.tile} {use.message}",
                )
            )
    if rows:
        print_table(("ruled out by", "tiles", "examples (--json lists them all)"), rows, left=(0, 2))
        say()


def _describe_layout(layout: Layout, drains: int) -> dict[str, str]:
    def filled(uses: tuple[BufferUse, ...]) -> str:
        *others, last = (
            f"{format_bytes(use.needed_bytes)} of the {format_bytes(use.limit_bytes)} in {BUFFERS[use.wall]}"
            for use in uses
        )
        return f"{', '.join(others)} and {last}" if others else last

    lines = {
        "Buffers": f"The tile uses {filled(layout.budgets)}. The cube works in steps that are "
        f"{layout.step_depth} deep, and that use {filled(layout.staging)}."
    }
    if drains > 1:
        rows, columns = layout.sub_tile
        lines["Sub-tiles"] = (
            f"The compiler cuts the tile into {drains} sub-tiles of {rows}x{columns}. Each loads its "
            "operands and stores its output separately."
        )
    if layout.vector_fragment:
        rows, columns = layout.vector_fragment
        lines["Vector"] = f"The vector cores read C in fragments of {rows}x{columns}."
        if layout.vector_us is not None:
            lines["Vector"] += f" That adds {layout.vector_us:,.1f} us if it overlaps no other work."
    return lines


def write_short_list(path: str, ranking: Ranking, soc: Soc, start: str) -> None:
    """Write the fastest few candidates as cases that are still to be timed.

    A chip that is no preset is saved beside them.
    """
    roles = {ranking.recommended.name: "recommended", ranking.baseline.name: "recipe"}
    rows = [
        Measurement(
            work=ranking.gemm,
            kernel=candidate.kernel,
            schedule=candidate.schedule,
            start=start,
            labels={
                "role": roles.get(candidate.name, "finalist"),
                "predicted_us": round(candidate.time_us, 3),
            },
        )
        for candidate in ranking.finalists
        if not candidate.kernel.chosen_by  # `confirm` times torch.matmul beside the candidates.
    ]
    write_measurements(path, rows, soc)
