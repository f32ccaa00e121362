"""`--shapes`: many GEMMs in place of one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from l2sim.cli.flags import ModelFlags, ProblemFlags, RunFlags, TargetFlags, Text, flag
from l2sim.cli.output import print_json, print_table, say, say_notes
from l2sim.errors import InputError
from l2sim.readers.shape_lists import load_shapes
from l2sim.schedules.bands import NGroup
from l2sim.tuning.exports import check_export
from l2sim.tuning.many_shapes import tune_shapes
from l2sim.tuning.shape_choices import ShapeChoice, ShapeTuning
from l2sim.workload.named_shapes import ShapeList

_PANEL = "Many shapes"


@dataclass(frozen=True)
class ShapeFlags:
    shapes: Annotated[
        Text,
        flag(
            _PANEL,
            "FILE|MODEL",
            "A CSV, a profile, a perf_cases.jsonl, a config.json, or a model such as llama-3-70b.",
        ),
    ] = None
    tokens: Annotated[Text, flag(_PANEL, "N,N,...", "For a model: tokens in a step.")] = None
    tensor_parallel: Annotated[Text, flag(_PANEL, "N", "For a model: devices that split each weight.")] = None
    expert_parallel: Annotated[Text, flag(_PANEL, "N", "For a model: devices that share the experts.")] = None

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def load(self, problem: ProblemFlags) -> ShapeList | None:
        """None without `--shapes`. Flags such as `--dtype` change every shape."""
        sizes = {key: value for key, value in vars(self).items() if key != "shapes" and value is not None}
        if self.shapes is not None:
            return load_shapes(self.shapes, **sizes, **problem.given())
        for key in sizes:
            raise InputError(f"--{key.replace('_', '-')} needs a model; give --shapes, such as llama-3-70b")
        return None


ExportFiles = Annotated[
    list[str] | None,
    flag(_PANEL, "FILE", "Write the choices as .csv, .json, .py or a C++ .h. Repeatable.", "--export"),
]


def tune_many(
    many: ShapeFlags,
    problem: ProblemFlags,
    target: TargetFlags,
    model: ModelFlags,
    run: RunFlags,
    *,
    export: Sequence[str] | None = None,
    json: bool = False,
    **options: Any,
) -> None:
    """`l2sim tune --shapes`. Here `--soc` may list several chips. `options` go to `tune_shapes`."""
    shapes = many.load(problem)
    assert shapes is not None
    for path in export or ():
        check_export(path)
    names = [target.soc_name] if os.path.exists(target.soc_name) else target.soc_name.split(",")
    socs = [replace(target, soc_name=name.strip()).soc for name in names]
    with run.watched("Tuning", model.quicker) as running:
        tuning = tune_shapes(shapes, socs, kernel=target.kernel, **running, **model.arguments(), **options)
    for path in export or ():
        tuning.export(path)
    if json:
        print_json(tuning.to_dict())
        return
    for soc in tuning.totals:
        _print_choices(tuning, soc)
    say_notes(map(str, tuning.skipped), "Skipped:")
    say_notes(tuning.notes)
    for path in export or ():
        say(f"Wrote {path}")


def _print_choices(tuning: ShapeTuning, soc: str) -> None:
    rows, total = [row for row in tuning.rows if row.soc == soc], tuning.totals[soc]
    widths_only = all(row.flags == f"--schedule {NGroup(row.width)}" for row in rows)
    say(f"{soc}, tile {rows[0].kernel.tile} (simulated)" if widths_only else f"{soc} (simulated)")
    say()

    def cells(row: ShapeChoice) -> list[object]:
        widths = [width or "by group" for width in (row.ranking.recipe.width, row.width)]
        choice = widths if widths_only else [row.flags]
        times = [f"{row.time_us:,.1f}", f"{row.gain:.1%}"]
        return [row.shape.name, row.shape.gemm, f"{row.shape.count:,}", *choice, row.block_dim, *times]

    choice = ("recipe", "use") if widths_only else ("use",)
    headers = ("name", "shape", "count", *choice, "blockDim", "time us", "gain")
    print_table(headers, map(cells, rows), left=(0, 1) if widths_only else (0, 1, 3))
    say()
    if widths_only:
        say("The recipe and use columns are values of swizzleCountN.")
    low, high = total.gain_range
    say(
        f"Total: {total.time_us:,.1f} us, against the recipe's {total.baseline_time_us:,.1f} us", style="bold"
    )
    say(f"Gain: {total.gain:.1%}; from {low:.1%} to {high:.1%}, depending on the assumption")
    say()
