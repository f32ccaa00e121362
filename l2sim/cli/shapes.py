"""`--shapes`: many GEMMs in place of one."""

from dataclasses import dataclass
from typing import Annotated

from l2sim.cli.flags import ProblemFlags, Text, flag
from l2sim.errors import InputError
from l2sim.workload.named_shapes import ShapeList
from l2sim.workload.shape_lists import load_shapes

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

    def load(self, problem: ProblemFlags) -> ShapeList | None:
        """None without `--shapes`. Flags such as `--dtype` change every shape."""
        sizes = {key: value for key, value in vars(self).items() if key != "shapes" and value is not None}
        if self.shapes is not None:
            return load_shapes(self.shapes, **sizes, **problem.given())
        for key in sizes:
            raise InputError(f"--{key.replace('_', '-')} needs a model; give --shapes, such as llama-3-70b")
        return None
