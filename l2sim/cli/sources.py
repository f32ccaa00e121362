"""The flags `--from` and `--patch`, and what they add to the screens of `tune`, `simulate` and `advise`."""

import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from l2sim.base.errors import InputError
from l2sim.cli.flags import SOC_HELP, OutputFlags, ProblemFlags, TargetFlags, Text, flag
from l2sim.cli.next_commands import Typed
from l2sim.cli.output import WithFlags, plain, say_findings
from l2sim.cli.wording import sentences
from l2sim.hardware import DEFAULT_SOC
from l2sim.problems import Kernel, load_kernel
from l2sim.schedules.families import ScheduleLike

if TYPE_CHECKING:
    from l2sim.readers.kernel_sources.source import KernelSource
    from l2sim.search.tuning.ranking import Ranking

_R = TypeVar("_R")
_Ranking = TypeVar("_Ranking", bound="Ranking")
_BRIEF_CHARACTERS = 190  # The reasons for ignoring things are shown by default if they fit in two lines.
_FOR_AN_EXAMPLE = "These lines are for the framework's example, not your source."
_PATCH_NAME = "tuned.diff"

PatchFlag = Annotated[
    Text,
    flag(
        "Output",
        "FILE.diff",
        "With --from, write the advice as a patch of your source, for `git apply` or `patch -p1`. The source "
        "itself is not changed.",
        "--patch",
    ),
]


@dataclass(frozen=True)
class SourceFlags(TargetFlags):
    """The flags for the chip and the kernel, where the kernel may come from its source."""

    soc_name: Annotated[
        Text,
        flag(
            "Chip",
            "NAME|FILE",
            f"{SOC_HELP} The default is {DEFAULT_SOC}. A source for the 950 is simulated on a 950.",
            "--soc",
        ),
    ] = None  # type: ignore[assignment]
    source: Annotated[
        Text,
        flag(
            "Kernel",
            "FILE",
            "Read the kernel from its CATLASS, pto-isa or TileLang source, without running it. This gives "
            "the tile, types, layouts, stages and order, and the sizes if the source has them. "
            "Any option that you give replaces what the source says.",
            "--from",
        ),
    ] = None

    @property
    def as_typed(self) -> "SourceFlags":
        """The flags for a next command, which need not name the usual chip."""
        return replace(self, soc_name=None) if self.soc_name == DEFAULT_SOC and self.source is None else self

    def load(
        self, problem: ProblemFlags, schedule: Text, many: bool = False, attention: Text = None
    ) -> "Inputs":
        """Return what the command works on. With `many`, the sizes come from a list of shapes or a model."""
        target = self._on(DEFAULT_SOC)
        if self.source is None:
            return Inputs(problem, target, schedule)
        for name, value in (("--kernel", self.kernel_name), ("--attention", attention)):
            if value is not None:
                raise InputError(f"--from gives the kernel of a GEMM; leave {name} out")
        from l2sim.readers.kernel_sources.source import read_kernel  # Most commands read no source.

        read = partial(
            read_kernel, self.source, schedule=schedule, kernel=target.kernel_changes, **_for_reading(problem)
        )
        if self.soc_name is None:
            target = self._on((source := read(soc=None)).soc.name)
        if self.soc_name is not None or self.settings:
            source = read(soc=target.socs[0])
        if many or ":" in (problem.m or ""):
            sizes = ("m", "n", "k", "batch", "group_rows", "group_depths") if many else ("m",)
            values = {
                key: value for key, value in source.problem.items() if key not in sizes
            } | problem.given()
        else:
            gemm = source.gemm  # This names any sizes that are missing.
            values = {key: str(gemm.m) if key == "m" else value for key, value in source.problem.items()}
        return Inputs(
            ProblemFlags(**values), self._on(target.soc_name, source.kernel), source.schedule, source
        )

    def _on(self, usual_soc: str, kernel: Kernel | None = None) -> TargetFlags:
        """Return the flags with a chip in place of none, and with any kernel that was read."""
        values: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(TargetFlags)}
        values["soc_name"] = usual_soc if self.soc_name is None else self.soc_name
        return _WrittenKernel(**values, read=kernel) if kernel else TargetFlags(**values)


@dataclass(frozen=True, kw_only=True)
class _WrittenKernel(TargetFlags):
    """The chip that the flags name, with the kernel that was read."""

    read: Kernel

    @cached_property
    def kernel(self) -> Kernel:
        return self.read


def _for_reading(problem: ProblemFlags) -> dict[str, Any]:
    """Return the flags that describe one GEMM, as arguments of Gemm."""
    given = {key: value for key, value in problem.given().items() if key != "m" or ":" not in value}
    if given.pop("grouped_layout", None):
        gemm = problem.gemm(load_kernel())
        given |= {key: getattr(gemm, key) for key in ("group_rows", "group_depths") if getattr(gemm, key)}
    return given


@dataclass(frozen=True)
class Inputs:
    """What a command works on, after any source has filled in the flags that were left out."""

    problem: ProblemFlags
    target: TargetFlags
    schedule: ScheduleLike | None
    source: "KernelSource | None" = None

    def report(
        self, output: OutputFlags, result: _R, screen: Callable[[_R], None], picture: Text = None
    ) -> None:
        """Print the result, and then what was read from the source and what was ignored."""
        output.report(result, screen, picture, {"source": self.source.to_dict()} if self.source else {})
        if self.source and not output.json:
            _print_source(self.source, output.verbose)

    def patched(
        self, ranking: _Ranking, path: Text, typed: Typed, is_json: bool
    ) -> tuple[_Ranking, str | WithFlags]:
        """Write the patch if `path` is given. Return the ranking to show, and any next step for the patch.

        On a screen, the ranking shows the source's own lines in place of those of the framework's example.
        """
        if self.source is None:
            return ranking, ""
        try:
            patch = self.source.patch(best := ranking.recommended)
        except InputError as error:
            if path is not None:
                raise InputError(f"{error} (the advice is {ranking.recommended.flags})") from None
            if ranking.keeps_baseline:
                return ranking, ""
            best = ranking.recommended
            if not is_json:
                best = replace(best, launch=f"{_FOR_AN_EXAMPLE} {best.launch}")
            return replace(ranking, recommended=best), f"Make this change by hand. l2sim {error}."
        step: str | WithFlags = ""
        if patch.diff and path is not None:
            patch.save(path)
            text = sentences(*patch.notes, "Apply the patch, and time the kernel on a board:")
            step = WithFlags(text, _apply_command(path, patch.folder))
        elif patch.diff:
            command = typed.command("tune", f"--patch {_PATCH_NAME}")
            step = WithFlags("To write this change as a patch of your source, run:", command)
        elif path is not None:
            step = f"There is nothing to change in {self.source.path}, so {path} was not written."
            if is_json:
                print(f"l2sim: {plain(step)}", file=sys.stderr)
        if is_json or not best.instantiation:
            return ranking, step
        lines = replace(best.instantiation, lines=patch.lines, has_order=True)
        shown = replace(best, instantiation=lines, launch=f"Launch it on {best.block_dim} cores (blockDim).")
        if best.kernel.framework == "tilelang":  # Its example's lines have names that the source may lack.
            shown = replace(shown, paste=best.schedule, paste_tile="")
        return replace(ranking, recommended=shown), step


def _apply_command(path: str, folder: str) -> str:
    if folder == ".":
        return shlex.join(["git", "apply", f"./{path}" if path.startswith("-") else path])
    return f"patch -p1 -d {shlex.quote(folder)} < {shlex.quote(path)}"


def _print_source(source: "KernelSource", verbose: bool) -> None:
    read = {key: value for key, value in source.read.items() if key not in ("file", "framework")}
    reasons = [
        f"{', '.join(name for name, _ in group)}: {reason}"
        for reason, group in groupby(source.ignored.items(), itemgetter(1))
    ]
    if not verbose and len(sentences(*reasons)) > _BRIEF_CHARACTERS:
        reasons = [f"{', '.join(source.ignored)}. Add --verbose for the reasons."]
    found = f"{source.read['framework']} with {', '.join(_in_words(read, verbose))}."
    say_findings({"Read": sentences(found, "" if reasons else "Nothing was ignored.")}, ())
    for reason in reasons if verbose else [sentences(*reasons)]:
        say_findings({"Ignored": reason}, ())


def _in_words(read: Mapping[str, Any], verbose: bool) -> Iterator[str]:
    """Yield each thing that was read. By default, what a plain kernel has too is left out."""
    for key, value in read.items():
        is_plain = (
            not value or value == "none" or key == "architecture" or (key, value) == ("accumulators", 1)
        )
        if value is True:
            yield key
        elif verbose or not is_plain:
            text = ",".join(value) or "none" if isinstance(value, tuple) else value
            yield f"{key}={str(text).lower() if value is False else text}"
