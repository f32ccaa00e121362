"""The flags of `l2sim tune --tiles`, and what it prints and writes."""

from collections import Counter
from dataclasses import dataclass
from math import log
from typing import Annotated, Any

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import parse_assignments
from l2sim.base.settings.units import counted, format_bytes
from l2sim.cli.flags import Text, flag
from l2sim.cli.output import print_table, say, say_findings
from l2sim.cli.verdict import findings, flags_line, print_times, print_verdict
from l2sim.hardware import Soc
from l2sim.readers.measurements import Measurement, write_measurements
from l2sim.search.tuning.ranking import Layout, Ranking, TileCandidate, TileRanking
from l2sim.search.tuning.tile_limits import ACC, BUFFERS, MAT, SHORT_ROWS, VEC, BufferUse
from l2sim.search.tuning.tile_space import KERNEL_AXES

_PANEL = "Tile search"
_NAMED_REJECTS = 2
_NAMED_RESTREAMS = 5


@dataclass(frozen=True)
class TileFlags:
    """The flags that ask for a search of tiles, and narrow it."""

    tiles: Annotated[
        bool,
        flag(_PANEL, None, "Search the tile, the buffers, split-K and bypass as well as the order.", "--tiles"),
    ] = False
    vary: Annotated[
        list[str] | None,
        flag(
            _PANEL,
            "KEY=VALUES",
            "Try only these values of one setting, such as tile_n=128,256. The settings are "
            f"{', '.join(KERNEL_AXES)}. You can repeat this option.",
        ),
    ] = None
    vector: Annotated[
        Text,
        flag(
            _PANEL,
            "KEY=VALUE,...",
            "Keep only the tiles whose output fits UB, for a kernel that passes C on to the vector cores in "
            "fragments. For example, buffers=3 says that three fragments are in UB at once. The keys rows, "
            "columns and dtype describe a fragment.",
        ),
    ] = None

    def arguments(self, implied: bool) -> dict[str, Any]:
        """Return the arguments for `tune_tiles`. They are refused unless --tiles is given or is `implied`."""
        given = {"vary": parse_assignments(self.vary) if self.vary else None, "vector": self.vector}
        given = {name: value for name, value in given.items() if value is not None}
        if given and not (self.tiles or implied):
            raise InputError(f"--{next(iter(given))} belongs to the tile search; add --tiles")
        return given


def print_tile_ranking(problem: str, ranking: TileRanking) -> None:
    say(f"{problem} (simulated)")
    best = ranking.recommended
    print_verdict(ranking, [best.paste_tile or f"tile {best.tile}", _other_settings(best), best.paste])
    shown = {"now": ranking.baseline} if ranking.keeps_baseline else {"use": best, "now": ranking.baseline}
    print_times(
        ranking,
        [(f"{label}: {found.tile}, {found.label}", found.result) for label, found in shown.items()],
    )
    if ranking.row_tiles:
        _print_row_tiles(ranking)
    _print_short_list(ranking)
    _print_rejected(ranking)
    loads = f"of each expert's weights: {_histogram(Counter(ranking.restreams))}" if ranking.restreams else ""
    lines = {**findings(ranking), **_describe_layout(ranking.layout, best.drains), "Loads": loads}
    lines["Tried"] = f"{len(ranking.candidates)} kernels, from among {ranking.tiles_considered:,} tiles"
    say_findings(lines | flags_line(ranking), ranking.notes)


def _other_settings(candidate: TileCandidate) -> str:
    """Say in words what the framework's own lines do not."""
    if candidate.lines and candidate.buildable:
        return ""
    kernel, settings = candidate.kernel, []
    if kernel.buffers != 2:
        settings.append(f"{counted(kernel.buffers, 'buffer')} in L1")
    if kernel.split_k != 1:
        settings.append(f"K split into {kernel.split_k} slices")
    if kernel.bypass:
        settings.append(f"{' and '.join(map(str.upper, kernel.bypass))} bypassing L2")
    return f"(with {', '.join(settings)})" if settings else ""


def _print_short_list(ranking: TileRanking) -> None:
    rows = [
        (found.name, f"{found.time_us:,.1f}", f"{1 - found.time_us / ranking.baseline.time_us:.1%}")
        for found in ranking.finalists
    ]
    print_table(("short list", "time us", "saves"), rows)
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
    print_table(("row tile first", "time us", "padded rows", "mean loads of a weight", "most"), rows)
    say()


def _histogram(experts_by_loads: Counter[int]) -> str:
    counts = sorted(experts_by_loads.items())
    parts = [(f"{loads}x" if loads else "never", experts) for loads, experts in counts[:_NAMED_RESTREAMS]]
    if rest := counts[_NAMED_RESTREAMS:]:
        parts.append((f"up to {rest[-1][0]}x", sum(experts for _, experts in rest)))
    return ", ".join(f"{loads} ({counted(experts, 'expert')})" for loads, experts in parts)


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
        print_table(("ruled out by", "tiles", "nearest to the answer (--json lists all)"), rows, left=(0, 2))
        say()


def _describe_layout(layout: Layout, drains: int) -> dict[str, str]:
    def filled(uses: tuple[BufferUse, ...]) -> str:
        return "; ".join(
            f"{BUFFERS[use.wall]} {format_bytes(use.needed_bytes)} of {format_bytes(use.limit_bytes)}"
            for use in uses
        )

    lines = {
        "Fills": filled(layout.budgets),
        "Stages": f"{filled(layout.staging)}, in steps {layout.step_depth} deep",
    }
    if drains > 1:
        lines["Cut"] = (
            f"by the compiler into {drains} sub-tiles of {layout.sub_tile[0]}x{layout.sub_tile[1]}: "
            "each loads its own operands and takes its own Fixpipe drain"
        )
    if layout.vector_fragment:
        lines["Vector"] = f"fragments of {layout.vector_fragment[0]}x{layout.vector_fragment[1]}"
        if layout.vector_us is not None:
            lines["Vector"] += f"; their pass adds {layout.vector_us:,.1f} us if nothing overlaps them"
    return lines


def write_short_list(path: str, ranking: Ranking, soc: Soc, start: str) -> None:
    """Write the finalists as cases that are still to be timed.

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
