"""What `tune` and `tune_tiles` return."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from math import inf
from statistics import fmean
from typing import Any, TypeVar

from l2sim.base.tabular import Frame, Tabular, flattened_frame_of
from l2sim.hardware import DEFAULT
from l2sim.problems import Gemm, Kernel, align, ceil_div
from l2sim.problems.kernel import sub_tile
from l2sim.running.results import Result
from l2sim.schedules.bands import NGroup
from l2sim.schedules.schedule import width_of
from l2sim.search.tuning.instantiations import Instantiation
from l2sim.search.tuning.tiles import Use
from l2sim.workloads.gemm import GemmCase

TIE = 0.01  # times closer than this are not told apart
_WORTH_TRYING = 3
_CANDIDATE_KEYS = (
    *("schedule", "width", "model", "finalist", "flags"),
    *("paste", "paste_tile", "lines", "launch", "buildable", "why_not_buildable"),
)
_T = TypeVar("_T")
_C = TypeVar("_C", bound="Candidate")


@dataclass(frozen=True)
class Candidate:
    """One schedule. `model` ("analytic", "block" or "line") gave `result` and its default time.

    `flags`, appended to the command that named the problem, select it. `paste` and `paste_tile` select it
    in the kernel's framework, unless `why_not_buildable` says that nothing can. `lines` are its whole
    instantiation there, `label` is its order in short, and `launch` says how to start it.
    """

    schedule: str
    width: int | None
    paste: str
    model: str
    times_us: Mapping[str, float]
    result: Result = field(repr=False)
    finalist: bool
    flags: str
    kernel: Kernel = field(repr=False)
    paste_tile: str = field(repr=False)
    why_not_buildable: str = field(repr=False)
    instantiation: Instantiation | None = field(default=None, repr=False)
    label: str = field(default="", repr=False)
    launch: str = field(default="", repr=False)

    @classmethod
    def of(
        cls: type[_C],
        case: GemmCase,
        times_us: Mapping[str, float],
        result: Result,
        finalist: bool,
        flags: str,
        **more: Any,
    ) -> _C:
        """`result` is under the default assumption. `more` are a subclass's fields."""
        code = case.code()
        return cls(
            schedule=str(case.schedule),
            width=width_of(case.schedule),
            paste=code.order,
            model=result.cache or result.engine,
            times_us=times_us,
            result=result,
            finalist=finalist,
            flags=flags,
            kernel=case.kernel,
            paste_tile=code.tile,
            instantiation=Instantiation.of(case, code.lines),
            label=code.label,
            launch=case.framework.launch(case.grid, case.schedule, result.block_dim),
            why_not_buildable=case.framework.why_not(case.build_faults()),
            **more,
        )

    @property
    def lines(self) -> tuple[str, ...]:
        return self.instantiation.lines if self.instantiation else ()

    @property
    def buildable(self) -> bool:
        return not self.why_not_buildable

    @property
    def name(self) -> str:
        """A name that no other candidate of the search has."""
        return self.schedule

    @property
    def time_us(self) -> float:
        """Under the default assumption."""
        return self.times_us[DEFAULT]

    @property
    def tile(self) -> str | None:
        return self.result.tile

    def to_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in _CANDIDATE_KEYS}
        # Experts that each keep the recipe's own width have no single one, though their order has a width.
        if self.width is None and self.schedule != NGroup.family:
            del own["width"]
        figures = {
            key: value for key, value in self.result.summary().items() if key not in ("engine", "cache")
        }
        return figures | own | {"times_us": dict(self.times_us)}


def first_of_each(ranked: Iterable[_T], kind_of: Callable[[_T], Hashable]) -> dict[Any, _T]:
    """The best of each kind, by kind, and still in order."""
    first: dict[Any, _T] = {}
    for entry in ranked:
        first.setdefault(kind_of(entry), entry)
    return first


def clearly_beats(library: Result | None, time_us: float) -> bool:
    """Return whether even the slow end of the library's range is faster than this time."""
    return library is not None and (library.high_us or inf) < time_us


def gains_over(baseline_us: Mapping[str, float], times_us: Mapping[str, float]) -> dict[str, float]:
    """The share of the baseline's time that is saved, under each assumption."""
    return {name: 1 - time / baseline_us[name] for name, time in times_us.items()}


@dataclass(frozen=True)
class OtherGain:
    """A change beside the order. With it, the answer saves `gain` of the baseline's time.

    `flags` select both, and `lines` are those of the framework that differ from the answer's.
    The change itself always builds, but `buildable` is False if the answer does not.
    """

    change: str
    flags: str
    gain: float
    time_us: float
    buildable: bool
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ranking(Tabular):
    """Every candidate, fastest first, and the one to use in place of `baseline`, which it may be.

    `recipe` is the same kernel in the order that pto-isa's rule gives. `board_gains` has the share of the
    baseline's time that the answer saves on each plausible board, the best-fitting one first. No order can
    save more than `headroom` of it. `cliffs` has, for each screened assumption, the first width whose strips
    no longer stay in L2. `torch_matmul` is CANN's own matmul, if it can run the problem. `cause` is a
    sentence on where the gain comes from, or on what bounds the time if the baseline is kept. `gemm` is
    the problem in the layouts that were tuned, and `origin` names the kernel that the baseline is.
    """

    recommended: Candidate
    recipe: Candidate
    candidates: tuple[Candidate, ...] = field(repr=False)
    baselines: Mapping[str, Result] = field(repr=False)
    cliffs: Mapping[str, int | None]
    notes: tuple[str, ...]
    baseline: Candidate = None  # type: ignore[assignment]  # the recipe, unless it is given
    board_gains: tuple[float, ...] = field(default=(0.0,), repr=False)
    headroom: float = 1.0
    other_gains: tuple[OtherGain, ...] = ()
    torch_matmul: Result | None = field(default=None, repr=False)
    cause: str = ""
    gemm: Gemm | None = field(default=None, repr=False)
    origin: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "baseline", self.baseline or self.recipe)

    @property
    def finalists(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.finalist]

    @property
    def keeps_baseline(self) -> bool:
        """Whether the answer is what the user has. A copy of CANN's kernel is not, even in CANN's order."""
        answer, baseline = self.recommended, self.baseline
        return (answer.name, answer.kernel.chosen_by) == (baseline.name, baseline.kernel.chosen_by)

    @property
    def use_torch_matmul(self) -> bool:
        """Whether torch.matmul is faster than the answer by more than its own time is uncertain."""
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
        """As `gain`, under each assumption that `--assume` takes, plausible or not."""
        return gains_over(self.baseline.times_us, self.recommended.times_us)

    @property
    def gain_range(self) -> tuple[float, float]:
        return min(self.gains.values()), max(self.gains.values())

    @property
    def ties(self) -> list[Candidate]:
        """The others within 1% of the recommendation, under the default assumption."""
        others = (candidate for candidate in self.candidates if candidate.name != self.recommended.name)
        return [
            candidate for candidate in others if abs(candidate.time_us / self.recommended.time_us - 1) <= TIE
        ]

    @property
    def worth_trying(self) -> list[Candidate]:
        """For a board: the recommendation, and then the fastest of the other finalists."""
        others = [candidate for candidate in self.finalists if candidate.name != self.recommended.name]
        return [self.recommended, *others][:_WORTH_TRYING]

    def _headline(self) -> dict[str, Any]:
        best = {"recommended": self.recommended.name, "time_us": self.recommended.time_us}
        baseline = {"baseline": self.baseline.name, "baseline_time_us": self.baseline.time_us}
        return best | baseline | {key: getattr(self, key) for key in ("gain", "confidence", "headroom")}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "recommended": self.recommended.to_dict(),
            "baseline": self.baseline.to_dict(),
            **{key: getattr(self, key) for key in ("gain", "cause", "confidence", "board_gains", "headroom")},
            "other_gains": list(map(asdict, self.other_gains)),
            "torch_matmul": self.torch_matmul.summary() if self.torch_matmul else None,
            "use_torch_matmul": self.use_torch_matmul,
            **({"a_layout": self.gemm.a_layout, "b_layout": self.gemm.b_layout} if self.gemm else {}),
            "recipe": self.recipe.to_dict(),
            "baselines": {name: result.summary() for name, result in self.baselines.items()},
            "gains": self.gains,
            "gain_range": self.gain_range,
            "ties": [candidate.name for candidate in self.ties],
            "cliffs": dict(self.cliffs),
            "worth_trying": [candidate.name for candidate in self.worth_trying],
            "notes": self.notes,
            "candidates": [candidate.to_dict() for candidate in self.candidates],
        }

    def to_frame(self) -> Frame:
        """One row for each candidate, with a `times_us.NAME` column for each assumption."""
        frame = flattened_frame_of(candidate.to_dict() for candidate in self.candidates)
        return frame.assign(
            recommended=[candidate.name == self.recommended.name for candidate in self.candidates]
        )


@dataclass(frozen=True, kw_only=True)
class TileCandidate(Candidate):
    """A kernel and a schedule."""

    drains: int = 1  # of each tile: more than one if it passes a soft accumulator wall

    @property
    def name(self) -> str:
        return self.flags

    def to_dict(self) -> dict[str, Any]:
        settings = {key: getattr(self.kernel, key) for key in ("buffers", "split_k", "bypass", "l0_depth")}
        return super().to_dict() | settings | {"drains": self.drains}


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

    `headroom` is for other orders of the baseline's tile. Of the `tiles_considered`, `rejected` hit a
    wall. For a problem in groups of rows, `restreams` says how often each expert's weights are loaded.
    """

    recommended: TileCandidate
    recipe: TileCandidate
    baseline: TileCandidate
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
