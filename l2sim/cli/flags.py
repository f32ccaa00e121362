"""The flags that several commands share, in groups.

For example, a command with the argument `problem: ProblemFlags` accepts -m, -n, -k, --dtype and so on, and
calls `problem.gemm(...)` to get the Gemm. Each such group is a dataclass whose fields are flags, and
`with_flag_groups` makes that work with Typer.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, partial, wraps
from typing import Annotated, Any, TypeVar

from typer import Option

from l2sim.base.errors import InputError
from l2sim.base.files.code import IN_A_FILE, defined_in
from l2sim.base.files.text import as_path, keeping
from l2sim.base.settings.fields import parse_assignments, split_settings
from l2sim.cli.output import plain, print_json, progress_bar
from l2sim.hardware import DEFAULT_SOC, Soc, load_soc
from l2sim.plots.drawing import check_picture, check_plot_file, save_plot
from l2sim.problems import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, load_kernel
from l2sim.problems.attention import Attention, load_attention_kernel
from l2sim.problems.dtypes import DTYPES
from l2sim.problems.named_shapes import ShapeList
from l2sim.schedules.families import FAMILIES
from l2sim.schedules.tilelang import gemm_from_grouped_layout
from l2sim.workloads.kinds import members_of
from l2sim.workloads.serving import DEFAULT_START

# Values arrive as text, so that the library checks them and words its errors the same way for all callers.
Text = str | None
MANY_SHAPES = "Many shapes"
STARTS = "cold|warm|rotating|dirty|cold-weights|weights:N"
# These flags name a file to write. Any other flag may name an input, which must not be replaced.
_OUTPUTS = (
    *("export", "out", "shortlist", "save", "write_candidates", "script", "board", "report"),
    *("trace", "line_trace", "plot"),
)
_R = TypeVar("_R")


def flag(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    """Declare a flag that the help shows in `panel`. Without `names`, it is named after its argument."""
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


_problem = partial(flag, "Problem")
_many = partial(flag, MANY_SHAPES)

Json = Annotated[bool, flag("Output", None, "Print JSON, and nothing else, on standard output.", "--json")]
Verbose = Annotated[bool, flag("Output", None, "Print the details behind the answer too.", "--verbose", "-v")]
ScheduleFlag = Annotated[
    Text,
    flag(
        "Order",
        "NAME[:KEY=VALUE,...]",
        f"{', '.join(FAMILIES)}; FILE.py:function. For attention too: ranges, sections, sawtooth:ORDER. "
        "Default: the kernel's own.",
        "--schedule",
    ),
]


@dataclass(frozen=True)
class ProblemFlags:
    """The flags that describe one GEMM."""

    m: Annotated[Text, _problem("N", "Rows of A and C. tune also takes a range, LOW:HIGH.", "-m")] = None
    n: Annotated[Text, _problem("N", "Columns of B and C.", "-n")] = None
    k: Annotated[Text, _problem("N", "Depth of the product.", "-k")] = None
    dtype: Annotated[Text, _problem("TYPE", f"Of A and B: {', '.join(DTYPES)}. Default: fp16.")] = None
    out_dtype: Annotated[Text, _problem("TYPE", "Of C. 8 bits or fewer means quantised.")] = None
    a_layout: Annotated[Text, _problem("mk|km", "The last axis is contiguous. Default: the kernel's.")] = None
    b_layout: Annotated[Text, _problem("nk|kn|nz", "nz is the fractal format. Default: the kernel's.")] = None
    lda: Annotated[Text, _problem("N", "Row pitch of A, in elements.")] = None
    ldb: Annotated[Text, _problem("N", "Row pitch of B.")] = None
    ldc: Annotated[Text, _problem("N", "Row pitch of C.")] = None
    batch: Annotated[Text, _problem("N", "Independent problems.")] = None
    group_rows: Annotated[Text, _problem("N,N,...", "Rows of each expert, in place of -m.")] = None
    group_depths: Annotated[Text, _problem("N,N,...", "Depth of each group, in place of -k.")] = None
    grouped_layout: Annotated[
        Text, _problem("N,N,...", "TileLang's group ends, in place of -m or of -k.")
    ] = None
    alignment: Annotated[Text, _problem("N", "Groups start at multiples of this. Default: 256.")] = None
    weights: Annotated[Text, _problem("N", "B matrices fused into one C: 2 for gate and up.")] = None
    bias: Annotated[bool, _problem(None, "Add a bias.", "--bias")] = False
    accumulate: Annotated[bool, _problem(None, "Add to the existing C.", "--accumulate")] = False

    def given(self) -> dict[str, Any]:
        """Return the values of the flags that the user gave, by their names in Gemm."""
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) not in (None, False)}

    def gemm(self, kernel: Kernel) -> Gemm:
        """Return the problem. `--grouped-layout` is checked against the kernel's tile."""
        given = self.given()
        if "grouped_layout" in given:
            return gemm_from_grouped_layout(kernel=kernel, **given)
        if not given.keys() & {"m", "n", "k"}:
            raise InputError("no sizes are given; give -m, -n and -k, such as -m 4096 -n 8192 -k 8192")
        return Gemm.from_keys(given)


@dataclass(frozen=True)
class ShapeFlags:
    """The flags that describe a list of GEMMs, from a file or from a language model."""

    shapes: Annotated[
        Text,
        _many(
            "FILE|MODEL",
            "A CSV, profile, perf_cases.jsonl, config.json or checkpoint's folder; or a model, as qwen3-32b.",
        ),
    ] = None
    tokens: Annotated[
        Text,
        _many(
            "N,N,...",
            "New tokens in a model's step; or a range, as 1:4096:x2. For tune, LOW:HIGH makes a table.",
        ),
    ] = None
    requests: Annotated[
        Text, _many("N", "The requests that share those tokens. Default: 1, which is a prefill.")
    ] = None
    tensor_parallel: Annotated[Text, _many("N", "A model's devices that split each weight.")] = None
    expert_parallel: Annotated[Text, _many("N", "A model's devices that share the experts.")] = None
    quantisation: Annotated[
        Text,
        _many("SCHEME", "A model's, such as W8A8, W4A8, FP8 or none.", "--quantisation", "--quantization"),
    ] = None
    sampled_rows: Annotated[
        Text, _many("N", "The tokens that reach a model's head. Default: one for each request.")
    ] = None
    routing: Annotated[
        Text, _many("HOW", "Of tokens to experts: random (the default), random:seed=N, even, or a CSV.")
    ] = None

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def load(self, problem: ProblemFlags, spans: bool = False) -> ShapeList | None:
        """Return the shapes, or None if `--shapes` was not given. Flags such as `--dtype` change them all.

        With `spans`, `--tokens 1:8192` gives shapes that each stand for that range of M, as `tune` needs for
        a dispatch table. Otherwise it gives shapes for each count in the range, as a sweep needs.
        """
        from l2sim.readers.shape_lists import load_shapes, token_counts  # Most commands need no reader.

        sizes = {key: value for key, value in vars(self).items() if key != "shapes" and value is not None}
        if self.shapes is not None:
            if self.tokens is not None and not spans:
                sizes["tokens"] = [count for count, _ in token_counts(self.tokens, spans)]
            return load_shapes(self.shapes, **sizes, **problem.given())
        for key in sizes:
            raise InputError(f"--{key.replace('_', '-')} needs a model; give --shapes, such as llama-3-70b")
        return None


@dataclass(frozen=True)
class TargetFlags:
    """The flags that describe the chip and the kernel. They are one group because `--set` changes both."""

    soc_name: Annotated[
        str, flag("Chip", "NAME|FILE", "A name from `l2sim socs`, a TOML file or a CANN ini file.", "--soc")
    ] = DEFAULT_SOC
    settings: Annotated[
        list[str] | None,
        flag("Chip", "KEY=VALUE", "Change a figure: l2_size=96MiB, kernel.buffers=1. Repeatable.", "--set"),
    ] = None
    kernel_name: Annotated[
        Text,
        flag(
            "Kernel",
            "NAME|FILE",
            "pto, catlass, triton, tilelang, cann, ...; or a TOML file. Default: pto. For attention or a "
            "model it is cann, but catlass if you set or search a model's tile or order.",
            "--kernel",
        ),
    ] = None
    tile: Annotated[Text, flag("Kernel", "MxNxK", "The output tile, and the depth of one L1 panel.")] = None
    split_k: Annotated[Text, flag("Kernel", "N|auto", "Slices of K; auto is CATLASS's rule.")] = None
    bypass: Annotated[Text, flag("Kernel", "a,b,c", "Operands that skip L2.")] = None

    @cached_property
    def soc(self) -> Soc:
        return load_soc(self.soc_name, **self._settings(of_kernel=False))

    @property
    def socs(self) -> list[Soc]:
        """The chips, for a command whose `--soc` may list several between commas."""
        names = [self.soc_name] if os.path.exists(self.soc_name) else self.soc_name.split(",")
        return [load_soc(name.strip(), **self._settings(of_kernel=False)) for name in names]

    @cached_property
    def kernel(self) -> Kernel:
        flags = {"tile": self.tile, "split_k": self.split_k, "bypass": self.bypass}
        given = {key: value for key, value in flags.items() if value is not None}
        name = DEFAULT_KERNEL if self.kernel_name is None else self.kernel_name
        return load_kernel(name, **self._settings(of_kernel=True)).replace(**given)

    @property
    def changes_kernel(self) -> bool:
        return bool(self.tile or self._settings(of_kernel=True))

    def of_attention(self, work: Attention) -> Attention:
        """Return the attention with the kernel that these flags describe."""
        if self.split_k is not None or self.bypass is not None:
            raise InputError("--split-k and --bypass are for GEMMs; for attention, see kernel.kv_splits")
        kernel = work.kernel if self.kernel_name is None else load_attention_kernel(self.kernel_name)
        return work.replace(kernel=kernel.replace(**self._settings(of_kernel=True), tile=self.tile))

    def kernel_for(self, work: object) -> KernelLike:
        """Return the `kernel` argument of the library call. Work with no GEMM carries its kernel itself."""
        return self.kernel if isinstance(work, ShapeList) or members_of(work, "gemm") else DEFAULT_KERNEL

    def _settings(self, of_kernel: bool) -> dict[str, Any]:
        """Return the settings in `--set` that belong to the kernel, or else those that belong to the chip."""
        for_chip, for_kernel = split_settings(parse_assignments(self.settings or ()))
        if not of_kernel and (policy := re.fullmatch(IN_A_FILE, for_chip.get("l2_replacement", ""))):
            for_chip["l2_replacement"] = defined_in(policy[1], policy[2] or "", "class")
        return for_kernel if of_kernel else for_chip


@dataclass(frozen=True)
class ModelFlags:
    """The flags that say how to simulate: the engine, the cache model, the start and the assumption."""

    engine: Annotated[
        str, flag("Model", "analytic|event|simpy", "Closed form, cycle level, or its slow specification.")
    ] = "event"
    cache: Annotated[str, flag("Model", "line|block", "Every line, or whole transfers.")] = "line"
    start: Annotated[
        Text, flag("Model", STARTS, "What L2 holds at the launch. Default: cold; for a model, cold-weights.")
    ] = None
    l2_capacity: Annotated[
        Text, flag("Model", "full|safe|FRACTION", "The share of L2 that the kernel gets. Default: full.")
    ] = None
    assume: Annotated[
        str,
        flag("Model", "NAME", "default, safe-capacity, hashed-index, run-ahead, no-wait or other-memory."),
    ] = "default"

    @property
    def start_or_default(self) -> str:
        return DEFAULT_START if self.start is None else self.start

    @property
    def quicker(self) -> str:
        """The advice to give if a run proves long, or "" if there is no quicker way."""
        return "" if self.engine == "analytic" else "For a quick estimate, add --engine analytic."

    @property
    def quicker_for_attention(self) -> str:
        """The same advice for attention, which the analytic engine cannot run."""
        return "" if self.cache == "block" else "For a quicker run, add --cache block."

    def arguments(self) -> dict[str, Any]:
        """Return these flags as keyword arguments of the library call."""
        return vars(self) | {"start": self.start_or_default}


@dataclass(frozen=True)
class RunFlags:
    """The flags that say where a long command's simulations run, and where they are saved."""

    checkpoint: Annotated[
        Text, flag("Running", "FILE", "Save each finished run here. The same command resumes from it.")
    ] = None
    cluster: Annotated[Text, flag("Running", "ADDRESS", "Run on the Dask scheduler at this address.")] = None
    workers: Annotated[int | None, flag("Running", "N", "Runs at once. Default: one for each core.")] = None

    @contextmanager
    def watched(self, description: str, quicker: str | None = None) -> Iterator[dict[str, Any]]:
        """Show a progress bar, and yield the keyword arguments that the library call needs for it.

        The arguments also include these flags. After Ctrl-C, this tells the user how to resume.
        """
        try:
            with progress_bar(description, quicker) as progress:
                yield vars(self) | {"progress": progress}
        except KeyboardInterrupt:
            if self.checkpoint and as_path(self.checkpoint).exists():
                resume = f"The same command resumes from {plain(self.checkpoint)}."
                print(f"l2sim: stopped. {resume}", file=sys.stderr)
            raise


@dataclass(frozen=True)
class OutputFlags:
    """The flags that ask for a picture, JSON or details. A picture's file is checked before the work."""

    plot: Annotated[Text, flag("Output", "FILE", "Draw the result in a .png, .svg or .pdf file.")] = None
    json: Json = False
    verbose: Verbose = False

    def __post_init__(self) -> None:
        check_plot_file(self.plot)

    def check_picture(self, kind: type, picture: str | None) -> None:
        """Raise InputError unless `picture` can be drawn of a result of the class `kind`."""
        if picture is not None:
            if self.plot is None:
                raise InputError(f"picture is {picture!r}, but there is no file for it; give --plot FILE too")
            check_picture(kind, picture)

    def report(self, result: _R, print_text: Callable[[_R], None], picture: str | None = None) -> None:
        """Print the result, and then draw it, so that a picture that fails loses none of the work."""
        (print_json if self.json else print_text)(result)
        if self.plot is not None:
            save_plot(result, self.plot, picture)


def picture_flag(names: str) -> Any:
    return flag("Output", "NAME", f"What --plot draws: {names}.", "--picture")


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees the fields of each dataclass argument as separate flags.

    The wrapper builds the dataclasses from those flags and passes them to the command. It also protects the
    files that the flags name as inputs, so that no output can replace one.
    """
    parameters: list[inspect.Parameter] = []
    groups = {}
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(group := parameter.annotation) and isinstance(group, type):
            groups[parameter.name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat(**values: Any) -> None:
        with keeping(*(value for name, value in values.items() if name not in _OUTPUTS)):
            built = {
                name: group(**{f.name: values.pop(f.name) for f in fields(group)})
                for name, group in groups.items()
            }
            command(**built, **values)

    flat.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
