"""The records that `tune` and `tune_tiles` return."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from math import inf
from statistics import fmean
from typing import Any, TypeVar

from l2sim.base.tabular import Frame, Tabular, flattened_frame_of
from l2sim.hardware import DEFAULT
from l2sim.problems import Gemm, align, ceil_div
from l2sim.problems.kernel import sub_tile
from l2sim.running.results import Result
from l2sim.schedules.bands import NGroup
from l2sim.search.tuning.choices import Choice
from l2sim.search.tuning.tile_limits import BufferUse
from l2sim.workloads.gemm import GemmCase

TIE = 0.01  # Times that differ by less than this share are not told apart.
_WORTH_TRYING = 3
_CANDIDATE_KEYS = (
    *("schedule", "width", "model", "finalist", "flags"),
    *("paste", "paste_tile", "lines", "launch", "buildable", "why_not_buildable"),
)
_SEARCHED_SETTINGS = ("buffers", "a_buffers", "b_buffers", "l0_buffers", "split_k", "bypass", "l0_depth")
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Candidate(Choice):
    """One order that a search timed, or one tile and order.

    Attributes:
        model: How it was simulated: "analytic", or by an event engine with the "block" or the "line" cache.
            With "analytic" or "block", its time can differ a little from what `simulate` gives by default.
        times_us: Its time under each assumption that was tried for it.
        result: Its whole Result under the default assumption.
        finalist: Whether it was among the few best candidates, from which the answer was chosen.
        tile_settings: The value of each setting that `tune_tiles` searched, if the work is no GEMM. For
            attention, they are `tile_m`, `kv_step` and `kv_splits`.
    """

    model: str
    times_us: Mapping[str, float]
    result: Result = field(repr=False)
    finalist: bool
    tile_settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """A name that no other candidate of the search has."""
        return self.flags if self.tile_settings else self.schedule

    @property
    def time_us(self) -> float:
        """The time under the default assumption."""
        return self.times_us[DEFAULT]

    @property
    def tile(self) -> str | None:
        """The tile, such as "128x256x256"."""
        return self.result.tile

    @property
    def tiling(self) -> Hashable:
        """A value that is equal for candidates which have the same tile and the same `tile_settings`."""
        return self.tile, *self.tile_settings.values()

    def to_dict(self) -> dict[str, Any]:
        values = self._values(*_CANDIDATE_KEYS)
        # Experts that each keep the recipe's own width have no single one, though their order has a width.
        if self.width is None and self.schedule != NGroup.family:
            del values["width"]
        if self.tile_settings:
            values["tile_settings"] = dict(self.tile_settings)
        figures = {
            key: value for key, value in self.result.summary().items() if key not in ("engine", "cache")
        }
        return figures | values | {"times_us": dict(self.times_us)}


def first_of_each(ranked: Iterable[_T], kind_of: Callable[[_T], Hashable]) -> dict[Any, _T]:
    """Return the first entry of each kind, by its kind. A ranked list thus gives the best of each."""
    first: dict[Any, _T] = {}
    for entry in ranked:
        first.setdefault(kind_of(entry), entry)
    return first


def clearly_beats(library: Result | None, time_us: float) -> bool:
    """Return whether even the slow end of the library's range is faster than this time."""
    return library is not None and (library.high_us or inf) < time_us


def gains_over(baseline_us: Mapping[str, float], times_us: Mapping[str, float]) -> dict[str, float]:
    """Return the share of the baseline's time that is saved on each chip."""
    return {name: 1 - time / baseline_us[name] for name, time in times_us.items()}


@dataclass(frozen=True)
class OtherGain:
    """A change beside the order, such as padded rows, that would make the answer faster still.

    Attributes:
        change: The change in words.
        flags: The flags that select the answer with this change.
        gain: The share of the baseline's time that the answer and this change save together.
        time_us: The time of the answer with this change.
        buildable: Whether the framework can build it. The change itself always builds, so this is False only
            if the answer does not.
        lines: The framework's lines that differ from the answer's.
    """

    change: str
    flags: str
    gain: float
    time_us: float
    buildable: bool
    lines: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Ranking(Tabular):
    """The outcome of a search: every candidate, and the one to use.

    `tune` returns an OrderRanking, and for a GEMM `tune_tiles` returns a TileRanking. Each adds attributes to
    these.

    Attributes:
        recommended: The candidate to use. It is the baseline unless something clearly beats that.
        baseline: The kernel and the order that you have.
        recipe: The same kernel in the order that pto-isa's rule gives.
        candidates: Every candidate that was simulated, fastest first.
        board_gains: The share of the baseline's time that the answer saves on each plausible board. The board
            that fits best comes first.
        headroom: The largest share of the baseline's time that any order of its tile could save. It is a
            ceiling, and is seldom reached.
        cause: A sentence on where the gain comes from, or on what bounds the time if the baseline is kept.
        notes: What you should know before trusting the answer.
        other_gains: For a GEMM, changes beside the order that would each save at least 5% more, the best
            first.
        torch_matmul: The Result of CANN's own matmul, or None if CANN cannot run the problem.
        gemm: The GEMM, in the layouts that were tuned. It is None for other work.
        origin: For a GEMM, the name of the baseline's kernel.
    """

    recommended: Candidate
    baseline: Candidate
    recipe: Candidate
    candidates: tuple[Candidate, ...] = field(repr=False)
    board_gains: tuple[float, ...] = field(repr=False)
    headroom: float
    cause: str
    notes: tuple[str, ...]
    other_gains: tuple[OtherGain, ...] = ()
    torch_matmul: Result | None = field(default=None, repr=False)
    gemm: Gemm | None = field(default=None, repr=False)
    origin: str = field(default="", repr=False)

    @property
    def finalists(self) -> list[Candidate]:
        """The few best candidates, from which the answer was chosen."""
        return [candidate for candidate in self.candidates if candidate.finalist]

    @property
    def keeps_baseline(self) -> bool:
        """Whether the answer is to keep what you have. A copy of CANN's kernel counts as a change."""
        answer, baseline = self.recommended, self.baseline
        is_copy = self.gemm is not None and answer.kernel.chosen_by != baseline.kernel.chosen_by
        return answer.name == baseline.name and not is_copy

    @property
    def use_torch_matmul(self) -> bool:
        """Whether even the slow end of torch.matmul's range is faster than the answer."""
        return (
            clearly_beats(self.torch_matmul, self.recommended.time_us)
            and not self.recommended.kernel.chosen_by
        )

    @property
    def gain(self) -> float:
        """The share of the baseline's time that the recommendation saves on the best-fitting board."""
        return self.gains[DEFAULT]

    @property
    def confidence(self) -> float:
        """The share of the plausible boards on which the recommendation is no slower than the baseline."""
        return fmean(gain >= 0 for gain in self.board_gains)

    @property
    def gains(self) -> dict[str, float]:
        """The recommendation's gain under each assumption.

        This includes assumptions that the measurements speak against, so a gain can be negative although
        `confidence` is 1.
        """
        return gains_over(self.baseline.times_us, self.recommended.times_us)

    @property
    def gain_range(self) -> tuple[float, float]:
        """The least and the greatest of `gains`."""
        return min(self.gains.values()), max(self.gains.values())

    @property
    def ties(self) -> list[Candidate]:
        """The other candidates that are within 1% of the recommendation, under the default assumption."""
        others = (candidate for candidate in self.candidates if candidate.name != self.recommended.name)
        return [
            candidate for candidate in others if abs(candidate.time_us / self.recommended.time_us - 1) <= TIE
        ]

    @property
    def worth_trying(self) -> list[Candidate]:
        """The few to time on a board: the recommendation, and then the fastest of the other finalists."""
        others = [candidate for candidate in self.finalists if candidate.name != self.recommended.name]
        return [self.recommended, *others][:_WORTH_TRYING]

    def _headline(self) -> dict[str, Any]:
        best = {"recommended": self.recommended.name, "time_us": self.recommended.time_us}
        baseline = {"baseline": self.baseline.name, "baseline_time_us": self.baseline.time_us}
        return best | baseline | {key: getattr(self, key) for key in ("gain", "confidence", "headroom")}

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "recommended": self.recommended.to_dict(),
            "baseline": self.baseline.to_dict(),
            **{key: getattr(self, key) for key in ("gain", "cause", "confidence", "board_gains", "headroom")},
            "other_gains": list(map(asdict, self.other_gains)),
            "torch_matmul": self.torch_matmul.summary() if self.torch_matmul else None,
            "use_torch_matmul": self.use_torch_matmul,
            **({"a_layout": self.gemm.a_layout, "b_layout": self.gemm.b_layout} if self.gemm else {}),
            "recipe": self.recipe.to_dict(),
            "gains": self.gains,
            "gain_range": self.gain_range,
            "ties": [candidate.name for candidate in self.ties],
            "worth_trying": [candidate.name for candidate in self.worth_trying],
            "notes": self.notes,
            "candidates": [candidate.to_dict() for candidate in self.candidates],
        }

    def to_frame(self) -> Frame:
        """Return one row for each candidate, with a `times_us.NAME` column for each assumption."""
        frame = flattened_frame_of(candidate.to_dict() for candidate in self.candidates)
        return frame.assign(
            recommended=[candidate.name == self.recommended.name for candidate in self.candidates]
        )


@dataclass(frozen=True, kw_only=True)
class OrderRanking(Ranking):
    """The Ranking that `tune` returns, in which only the order differs between the candidates.

    Attributes:
        baselines: The results of "row-major" order and of the static "spmd" split, for comparison.
        cliffs: For a GEMM, the first width whose strips no longer stay in L2, or None if no width overflows.
            "default" is for the chip as described, and "safe-capacity" for a kernel that can use only part of
            L2.
    """

    baselines: Mapping[str, Result] = field(repr=False)
    cliffs: Mapping[str, int | None]

    def to_dict(self) -> dict[str, Any]:
        baselines = {name: result.summary() for name, result in self.baselines.items()}
        return super().to_dict() | {"baselines": baselines, "cliffs": dict(self.cliffs)}


@dataclass(frozen=True, kw_only=True)
class TileCandidate(Candidate):
    """One kernel and order that a search of tiles timed.

    Attributes:
        drains: The number of stores for each tile. It is above 1 if the compiler cuts up a tile that
            overflows L0C.
        algorithm: "whole tiles", "split-K", "stream-K", "split-K on one core", "unequal L1 stages", "four L0
            stages" or "torch.matmul".
        example: The folder of the CATLASS example that has this algorithm for this problem and chip, such as
            "37_streamk_matmul". It is empty if there is none.
    """

    drains: int
    algorithm: str
    example: str

    @property
    def name(self) -> str:
        """The candidate's flags, which no other candidate of the search has."""
        return self.flags

    def to_dict(self) -> dict[str, Any]:
        settings = {key: getattr(self.kernel, key) for key in _SEARCHED_SETTINGS}
        return super().to_dict() | settings | self._values("drains", "algorithm", "example")


@dataclass(frozen=True)
class Step:
    """One stage of a search of tiles.

    Attributes:
        stage: What the stage tried.
        simulated: How many new kernels it simulated.
        time_us: The best time so far when it ended.
        flags: The flags that select the best kernel so far.
    """

    stage: str
    simulated: int
    time_us: float
    flags: str


@dataclass(frozen=True)
class RowTile:
    """What one height of tile does to the experts of a grouped GEMM.

    Attributes:
        tile: The tile, as M x N x K.
        time_us: The time with this tile.
        padded_rows: The rows of padding that the cube computes, over all the experts.
        restreams: The number of experts whose weights are loaded so many times. For example, {2: 5} means
            that five experts each load theirs twice.
    """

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
        """How often an expert's weights are loaded, on average over the experts that have rows."""
        total_loads = sum(loads * experts for loads, experts in self.restreams.items())
        return total_loads / sum(self.restreams.values())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"mean_restreams": self.mean_restreams}


@dataclass(frozen=True)
class Layout:
    """How the recommended kernel fills one core.

    Attributes:
        budgets: How full the buffers are that limit the tile.
        staging: How full L0A and L0B are. They never rule a tile out, because the cube's step is made shallow
            enough for them.
        step_depth: The depth of one step of the cube.
        sub_tile: The rows and columns that are computed at once.
        vector_fragment: The rows and columns that the vector consumer reads at once, if there is one.
        vector_us: What that consumer's pass adds if nothing overlaps it. No other time includes this.
    """

    budgets: tuple[BufferUse, ...]
    staging: tuple[BufferUse, ...]
    step_depth: int
    sub_tile: tuple[int, int]
    vector_fragment: tuple[int, int] | None
    vector_us: float | None


@dataclass(frozen=True, kw_only=True)
class TileRanking(Ranking):
    """The Ranking that `tune_tiles` returns for a GEMM.

    Attributes:
        candidates: Every kernel that an event engine simulated, fastest first.
        tiles_considered: How many tiles there were to choose from.
        rejected: The tiles that overflow a buffer, or that were dropped for loading short rows.
        layout: How the answer fills one core.
        steps: The stages of the search, each with the best kernel so far.
        row_tiles: For a grouped GEMM with `group_rows`, what each height of tile does.
        restreams: For a grouped GEMM with `group_rows`, how often the answer loads each expert's weights.
    """

    recommended: TileCandidate
    recipe: TileCandidate
    baseline: TileCandidate
    candidates: tuple[TileCandidate, ...] = field(repr=False)
    tiles_considered: int
    rejected: tuple[BufferUse, ...] = field(repr=False)
    layout: Layout = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    row_tiles: tuple[RowTile, ...] = field(repr=False)
    restreams: tuple[int, ...] = field(repr=False)

    @property
    def algorithms(self) -> list[TileCandidate]:
        """The fastest candidate of each algorithm that was tried, fastest first.

        The recommended candidate stands for its own algorithm.
        """
        best = first_of_each([self.recommended, *self.candidates], lambda candidate: candidate.algorithm)
        return sorted(best.values(), key=lambda candidate: candidate.time_us)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "algorithms": [candidate.to_dict() for candidate in self.algorithms],
            "layout": asdict(self.layout),
            "steps": [asdict(step) for step in self.steps],
            "row_tiles": [row_tile.to_dict() for row_tile in self.row_tiles],
            "restreams": self.restreams,
            "tiles_considered": self.tiles_considered,
            "rejected": [use.to_dict() for use in self.rejected],
        }

    def _shown_frame(self) -> Frame:
        return self.to_frame()[["flags", "time_us", "tflops", "l2_read_hit_rate", "finalist", "recommended"]]
