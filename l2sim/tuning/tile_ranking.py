"""What `tune_tiles` returns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from l2sim.cases.gemm import GemmCase
from l2sim.tabular import Frame
from l2sim.tuning.ranking import Candidate, Ranking
from l2sim.tuning.walls import Use
from l2sim.workload.arithmetic import align, ceil_div
from l2sim.workload.fit import sub_tile
from l2sim.workload.kernel import Kernel


@dataclass(frozen=True, kw_only=True)
class TileCandidate(Candidate):
    """A kernel and a schedule. `flags`, appended to the command that named the problem, select both."""

    kernel: Kernel = field(repr=False)
    flags: str
    drains: int = 1  # of each tile: more than one if it passes a soft accumulator wall

    @property
    def name(self) -> str:
        return self.flags

    def to_dict(self) -> dict[str, Any]:
        settings = {key: getattr(self.kernel, key) for key in ("buffers", "split_k", "bypass", "l0_depth")}
        return super().to_dict() | settings | {"drains": self.drains, "flags": self.flags}


@dataclass(frozen=True)
class Step:
    """One stage of the search: how many kernels it simulated, and the best so far when it ended."""

    stage: str
    simulated: int
    time_us: float
    flags: str


@dataclass(frozen=True)
class RowTile:
    """What one height of tile does to the experts. `restreams` counts experts by loads of their weights."""

    tile: str
    time_us: float
    padded_rows: int
    restreams: Mapping[int, int]

    @classmethod
    def of(cls, case: GemmCase, time_us: float) -> "RowTile":
        rows_at_once, cube_edge = sub_tile(case.gemm, case.kernel, case.soc)[0], case.soc.cube_edge
        live = [rows for rows in case.gemm.group_rows if rows]
        padding = sum(align(rows % rows_at_once, cube_edge) - rows % rows_at_once for rows in live)
        counts = Counter(ceil_div(rows, rows_at_once) for rows in live)
        return cls(case.kernel.tile, time_us, padding, dict(sorted(counts.items())))

    @property
    def mean_restreams(self) -> float:
        return sum(times * experts for times, experts in self.restreams.items()) / sum(
            self.restreams.values()
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"mean_restreams": self.mean_restreams}


@dataclass(frozen=True)
class Layout:
    """How the recommended kernel fills one core. `staging` is derived, and never rejects a tile.

    `vector_us` is what the vector consumer's pass adds if nothing overlaps it. No other time includes it.
    """

    budgets: tuple[Use, ...]
    staging: tuple[Use, ...]
    step_depth: int
    sub_tile: tuple[int, int]
    vector_fragment: tuple[int, int] | None
    vector_us: float | None


@dataclass(frozen=True, kw_only=True)
class TileRanking(Ranking):
    """Every kernel that an event engine judged, fastest first, and the one to use.

    `recipe` is the user's kernel at the recipe's width. Of the `tiles_considered`, `rejected` hit a
    wall. For a problem in groups of rows, `restreams` says how often each expert's weights are loaded.
    """

    recommended: TileCandidate
    recipe: TileCandidate
    candidates: tuple[TileCandidate, ...] = field(repr=False)
    tiles_considered: int
    rejected: tuple[Use, ...] = field(repr=False)
    layout: Layout = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    row_tiles: tuple[RowTile, ...] = field(repr=False)
    restreams: tuple[int, ...] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        shared = {
            key: value for key, value in super().to_dict().items() if key not in ("baselines", "cliffs")
        }
        return shared | {
            "layout": asdict(self.layout),
            "steps": [asdict(step) for step in self.steps],
            "row_tiles": [row_tile.to_dict() for row_tile in self.row_tiles],
            "restreams": self.restreams,
            "tiles_considered": self.tiles_considered,
            "rejected": [use.to_dict() for use in self.rejected],
        }

    def _shown_frame(self) -> Frame:
        return self.to_frame()[["flags", "time_us", "tflops", "l2_read_hit_rate", "finalist", "recommended"]]
