"""`tune_shapes`: the same search for every GEMM of a workload, on one chip or several, and its totals."""

import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from typing import Any

from l2sim.errors import InputError
from l2sim.files.text import PathLike
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike, load_soc
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running import Progress, open_runner, part_of
from l2sim.schedules.bands import NGroup
from l2sim.settings.values import as_list
from l2sim.tabular import Frame, Tabular, frame_of
from l2sim.tuning import exports
from l2sim.tuning.ranking import Ranking, TileCandidate, gains_over
from l2sim.tuning.tile_search import tune_tiles
from l2sim.tuning.widths import Schedules, tune
from l2sim.workload import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, load_kernel
from l2sim.workload.named_shapes import Shape, Skipped

_NAMED_SHAPES = 3


@dataclass(frozen=True)
class Saving:
    """Times under each assumption. The baseline is the given kernel at the recipe's width."""

    times_us: Mapping[str, float]
    baseline_times_us: Mapping[str, float]

    @property
    def time_us(self) -> float:
        return self.times_us[DEFAULT]

    @property
    def baseline_time_us(self) -> float:
        return self.baseline_times_us[DEFAULT]

    @property
    def gain(self) -> float:
        """The share of the baseline's time that is saved, under the default assumption."""
        return gains_over(self.baseline_times_us, self.times_us)[DEFAULT]

    @property
    def gain_range(self) -> tuple[float, float]:
        gains = gains_over(self.baseline_times_us, self.times_us).values()
        return min(gains), max(gains)

    def to_dict(self) -> dict[str, Any]:
        low, high = self.gain_range
        figures = {key: getattr(self, key) for key in ("time_us", "baseline_time_us", "gain")}
        return figures | {"gain_low": low, "gain_high": high}


@dataclass(frozen=True)
class ShapeChoice(Saving):
    """Times are of one launch. `flags` select the choice on a command line. `ranking` is the whole search."""

    soc: str
    shape: Shape
    kernel: Kernel
    flags: str
    schedule: str
    width: int | None
    block_dim: int
    paste: str
    baseline_schedule: str
    ranking: Ranking = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        chosen = {key: getattr(self, key) for key in ("schedule", "width", "block_dim", "paste", "flags")}
        baseline = {"baseline_schedule": self.baseline_schedule}
        return (
            {"soc": self.soc}
            | self.shape.to_dict()
            | {"tile": self.kernel.tile}
            | chosen
            | baseline
            | super().to_dict()
        )

    def _entry(self) -> dict[str, Any]:
        """As a dispatcher sees it: groups go by their number and their total size."""
        gemm, kernel = self.shape.gemm, self.kernel
        sizes = {"m": sum(gemm.group_rows) or gemm.m, "k": sum(gemm.group_depths) or gemm.k}
        # "auto" leaves the number of slices to the kernel.
        split_k = kernel.split_k if isinstance(kernel.split_k, int) else 0
        spelt_out = {"groups": len(gemm.groups.rows), "split_k": split_k, "bypass": ",".join(kernel.bypass)}
        return kernel.to_dict() | self.to_dict() | sizes | spelt_out


@dataclass(frozen=True)
class ShapeTuning(Tabular):
    """`rows` are in the list's order, chip by chip. A shape that could not be tuned is in `skipped`."""

    rows: tuple[ShapeChoice, ...] = field(repr=False)
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]

    @property
    def totals(self) -> dict[str, Saving]:
        """For each chip, with every shape counted as often as it runs."""
        socs = dict.fromkeys(row.soc for row in self.rows)
        return {soc: _total([row for row in self.rows if row.soc == soc]) for soc in socs}

    def export(self, path: PathLike) -> None:
        """Write the choices for each chip: .csv, .json, .py (a dict) or .h (a C++ header)."""
        exports.export(path, [row.to_dict() for row in self.rows], [row._entry() for row in self.rows])

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "rows": [row.to_dict() for row in self.rows],
            "totals": {soc: total.to_dict() for soc, total in self.totals.items()},
            "skipped": list(map(asdict, self.skipped)),
            "notes": self.notes,
        }

    def to_frame(self) -> Frame:
        return frame_of(row.to_dict() for row in self.rows)


def _total(rows: Sequence[ShapeChoice]) -> Saving:
    names = rows[0].times_us
    return Saving(
        {name: sum(row.shape.count * row.times_us[name] for row in rows) for name in names},
        {name: sum(row.shape.count * row.baseline_times_us[name] for row in rows) for name in names},
    )


def tune_shapes(
    shapes: ShapesLike,
    soc: SocLike | Sequence[SocLike] = DEFAULT_SOC,
    schedules: Schedules | None = None,
    *,
    tokens: int | Sequence[int] | None = None,
    tensor_parallel: int | None = None,
    expert_parallel: int | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    tiles: bool = False,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ShapeTuning:
    """Tune every shape that `load_shapes` finds, for each chip. One that fails is named, and the rest go on.

    Each shape goes through `tune`, or with `tiles` through `tune_tiles`. `options` are that function's.
    """
    listed = load_shapes(
        shapes, tokens=tokens, tensor_parallel=tensor_parallel, expert_parallel=expert_parallel
    )
    chips, kernel = _chips(soc), load_kernel(kernel)
    search: Callable[..., Ranking] = tune_tiles if tiles else tune
    options |= {"schedules": NGroup.family if schedules is None else schedules, "kernel": kernel}
    searches = [(chip, gemm) for gemm in dict.fromkeys(shape.gemm for shape in listed) for chip in chips]
    rankings: dict[tuple[str, Gemm], Ranking | str] = {}
    with open_runner(workers, checkpoint, cluster, executor) as runner:
        for done, (chip, gemm) in enumerate(searches):
            stage = part_of(progress, done / len(searches), (done + 1) / len(searches))
            try:
                rankings[chip.name, gemm] = search(gemm, chip, executor=runner, progress=stage, **options)
            except InputError as error:
                rankings[chip.name, gemm] = str(error)
    if progress:
        progress(1, 1)

    rows, failed = [], []
    for chip in chips:
        for shape in listed:
            if isinstance(ranking := rankings[chip.name, shape.gemm], str):
                failed.append(Skipped(shape.name, ranking))
            else:
                rows.append(_choice(ranking, shape, chip, kernel))
    if not rows:
        raise InputError(f"no shape could be tuned. {failed[0]}")
    skipped = (*listed.skipped, *dict.fromkeys(failed))
    return ShapeTuning(tuple(rows), skipped, (*listed.notes, *_folded_notes(rows, len(chips) > 1)))


def _chips(socs: SocLike | Sequence[SocLike]) -> list[Soc]:
    chips = [load_soc(soc) for soc in as_list(socs)]
    if not chips:
        raise InputError("soc is empty; it must name at least one chip")
    name, count = Counter(chip.name for chip in chips).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} of the chips are named {name}; each needs a name of its own")
    return chips


def _folded_notes(rows: list[ShapeChoice], name_chips: bool) -> list[str]:
    """Each of the searches' notes once, with the shapes that it concerns, unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for row in rows:
        for note in row.ranking.notes:
            concerned.setdefault(note, []).append(
                f"{row.shape.name} on {row.soc}" if name_chips else row.shape.name
            )
    notes = []
    for note, names in concerned.items():
        more = f" and {len(names) - _NAMED_SHAPES} more" if len(names) > _NAMED_SHAPES else ""
        notes.append(note if len(names) == len(rows) else f"{', '.join(names[:_NAMED_SHAPES])}{more}: {note}")
    return notes


def _choice(ranking: Ranking, shape: Shape, soc: Soc, kernel: Kernel) -> ShapeChoice:
    best, recipe = ranking.recommended, ranking.recipe
    return ShapeChoice(
        times_us=best.times_us,
        baseline_times_us=recipe.times_us,
        soc=soc.name,
        shape=shape,
        kernel=best.kernel if isinstance(best, TileCandidate) else kernel,
        flags=best.flags if isinstance(best, TileCandidate) else shlex.join(["--schedule", best.schedule]),
        schedule=best.schedule,
        width=best.width,
        block_dim=best.result.block_dim,
        paste=best.paste,
        baseline_schedule=recipe.schedule,
        ranking=ranking,
    )
