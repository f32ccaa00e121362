"""`tilelang_pruner`, which shortens the configs of `@tilelang.autotune`, in tilelang and tilelang-ascend.

The keys of a config are the parameters of the user's own function, so their names prove nothing. For example,
`block_K` is a step of the cube in one of tilelang-ascend's examples, and a whole panel on the 950. So l2sim
reads the function's source with each config's values, as `read_kernel` does.

The autotuners were read in tilelang 0.1.15, and in tilelang-ascend at 95acbd7f. Each keeps the time of the
best config alone, in ms.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from l2sim.base.errors import InputError
from l2sim.hardware import Soc, SocLike
from l2sim.problems.kernel import check_fit, overflows_l0
from l2sim.readers.kernel_sources.source import read_kernel
from l2sim.search.autotuners.pruner import (
    EVENTS,
    Pruner,
    Timed,
    Tuning,
    caller_named,
    cause_of,
    in_words,
    varied_names,
)
from l2sim.search.autotuners.shortlists import Entry
from l2sim.workloads.gemm import GemmCase

Config = Mapping[str, Any]
Configs = Sequence[Config] | Callable[..., Sequence[Config]]


def tilelang_pruner(
    configs: Configs,
    soc: SocLike,
    top_k: int = 3,
    *,
    kernel: Any = None,
    start: str | None = None,
    workers: int | None = None,
) -> Pruner:
    """Return a value for the `configs` of TileLang's autotuner, which keeps only those that are worth timing.

    For example, `@tilelang.autotune(configs=l2sim.tilelang_pruner(configs, "910B4"))`.

    It chooses as `triton_pruner` does. It reads the source of the kernel, which must be a matmul, and never
    runs it. A config that l2sim cannot judge is kept, with a warning.

    Args:
        configs: A list of dictionaries, or a function that returns one, as TileLang takes.
        soc: The chip, as in `simulate`.
        top_k: How many of the fastest configs to keep, beside those that win on some plausible board.
        kernel: The function that takes a config's keys. It is needed only if you call the pruner yourself,
            with that function's other arguments, to get a list for `AutoTuner.from_kernel`.
        start: What L2 holds at the launch, as in `simulate`. The default is cold.
        workers: As in `sweep`.

    Returns:
        A Pruner. Its `shortlists` explain what it did, and its `save_times` writes a file for `calibrate`.

    Raises:
        InputError: If an argument is invalid. Pruning itself never raises an error.
    """
    if not callable(configs):
        configs = list(configs) if isinstance(configs, list | tuple | Iterator) else []
        if not (configs and all(isinstance(config, Mapping) for config in configs)):
            raise InputError("configs must be a list of dictionaries, or a function that returns one")
    return _TileLangPruner(configs, kernel, soc, top_k, start, workers)


class _TileLangPruner(Pruner):
    _framework = "tilelang"

    def __init__(
        self, configs: Configs, kernel: Any, soc: SocLike, top_k: int, start: str | None, workers: int | None
    ) -> None:
        super().__init__(soc, top_k, start, workers)
        self._configs, self._kernel = configs, kernel

    def __call__(self, /, *args: Any, **keywords: Any) -> list[Config]:
        configs = list(self._configs(*args, **keywords) if callable(self._configs) else self._configs)
        if len(configs) < 2:
            return configs
        # The two packages pass the kernel's arguments in different forms, and each form loses something.
        caller = caller_named("__call__", "_tuner_cache") or {"args": args, "kwargs": keywords}
        return self._prune(configs, object(), lambda: self._read(configs, caller)).kept

    def _read(self, configs: list[Config], caller: Mapping[str, Any]) -> Tuning:
        autotuner = caller.get("self")
        function = _function_of(autotuner or self._kernel)
        given = inspect.signature(function).bind_partial(*caller["args"], **caller["kwargs"]).arguments
        with TemporaryDirectory() as folder:
            reader = _ConfigReader(function, given, self.soc, Path(folder))
            entries = [reader.entry(config) for config in configs]
            unread = [key for key in varied_names(configs) if not reader.sees(key, entries)]
        ignored = [
            in_words({key: each.config[key] for key in unread if key in each.config}) for each in entries
        ]
        entries = [each._replace(ignored=words) for each, words in zip(entries, ignored, strict=True)]
        tuning = Tuning(f"{function.__name__}({in_words(given)})", entries, EVENTS.start)
        if unread and any(each.case for each in entries):
            tuning.notes = [
                f"l2sim sees no effect of {' or '.join(unread)}, and leaves that to the autotuner."
            ]
        if autotuner:
            tuning.fetch_times = _best_time_from(autotuner._tuner_cache, caller["key"], configs)
        return tuning


def _function_of(kernel: Any) -> Any:
    """Return the plain function under TileLang's decorators."""
    for attribute in "jit_impl", "func", "orig_func":
        kernel = getattr(kernel, attribute, kernel)
    if not inspect.isfunction(kernel):
        raise InputError(
            "@tilelang.autotune did not call the pruner, so tilelang_pruner needs kernel=FUNCTION"
        )
    return inspect.unwrap(kernel)


def _best_time_from(results: Mapping[Any, Any], key: Any, configs: list[Config]) -> Callable[[], list[Timed]]:
    """Return a function that gives the winner's time, once the autotuner has put its kernel in `results`."""

    def fetch_times() -> list[Timed]:
        kernel = found[0] if isinstance(found := results.get(key), tuple) else found
        best = next((config for config in configs if config == getattr(kernel, "config", None)), None)
        latency_ms = getattr(kernel, "latency", None)
        return [Timed(best, latency_ms, EVENTS)] if best and latency_ms else []

    return fetch_times


class _ConfigReader:
    """Reads the kernel with each config.

    It writes a source that has only the kernel's function, at its own lines. The variables that the function
    sees come after it, with their present values, and then one call.
    """

    def __init__(self, function: Any, given: Mapping[str, Any], soc: Soc, folder: Path) -> None:
        self._function, self._given, self._soc = function, given, soc
        self._path = folder / f"{Path(function.__code__.co_filename).stem}.py"
        lines, first_line = inspect.getsourcelines(function)
        definition = _Definition(textwrap.dedent("".join(lines)))
        self._head = "\n" * (first_line - 1) + definition.with_sizes(given)
        self._head += "".join(_variables_of(function, definition.names, {function.__name__}))

    def entry(self, config: Config) -> Entry:
        entry = Entry(config, in_words(config))
        try:
            case, ignored = self._case(config)
        except Exception as error:
            return entry._replace(doubt=cause_of(error).removeprefix(f"{self._path}: "))
        if ignored:
            return entry._replace(case=case, doubt=re.split(r", so |\. ", next(iter(ignored.values())))[0])
        try:
            check_fit(case.gemm, case.kernel, case.soc)
        except InputError as error:
            return entry._replace(case=case, fault=str(error).partition("; ")[0])
        return entry._replace(case=case, risk=_risk_of(case))

    def sees(self, key: str, entries: Sequence[Entry]) -> bool:
        """Return whether another of the configs' values for this key changes what is simulated."""
        first = next((each for each in entries if each.case), entries[0])
        others = {repr(each.config[key]): each.config[key] for each in entries if key in each.config}
        return any(self.entry({**first.config, key: value}).case != first.case for value in others.values())

    def _case(self, config: Config) -> tuple[GemmCase, Mapping[str, str]]:
        """Return the kernel with this config, and whatever in it is not simulated as it is written."""
        parameters = inspect.signature(self._function).parameters
        values = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        values |= {name: value for name, value in {**config, **self._given}.items() if name in parameters}
        arguments = ", ".join(f"{name}={_written(value)}" for name, value in values.items())
        self._path.write_text(f"{self._head}{self._function.__name__}({arguments})\n", encoding="utf-8")
        source = read_kernel(self._path, self._soc)
        return GemmCase.of(source.gemm, self._soc, source.schedule, source.kernel), source.ignored


def _risk_of(case: GemmCase) -> str:
    """Return why the kernel may not compile, or may fail the autotuner's check of its output."""
    gemm, kernel = case.gemm, case.kernel
    if overflows_l0(gemm, kernel, case.soc):
        return "its steps seem to overflow L0A or L0B"
    is_ragged = gemm.m % kernel.tile_m or gemm.n % kernel.tile_n or gemm.k % kernel.tile_k
    return "its tile does not divide the sizes" if is_ragged else ""


class _Definition:
    """The source of one function, with blank lines in the place of its decorators."""

    def __init__(self, text: str) -> None:
        node = ast.parse(text).body[0]
        self._text = "\n" * (node.lineno - 1) + "".join(text.splitlines(keepends=True)[node.lineno - 1 :])
        self._nodes = list(ast.walk(ast.parse(self._text)))
        self.names = sorted({each.id for each in self._nodes if isinstance(each, ast.Name)})

    def with_sizes(self, given: Mapping[str, Any]) -> str:
        """Return the source, in which `M, N = T.const("M, N")` takes its sizes from the given tensors."""
        sizes, text = dict[str, object](), self._text
        for node in self._nodes:
            match node:
                case ast.AnnAssign(
                    ast.Name(tensor), ast.Call(args=[shape, *_]) | ast.Subscript(slice=ast.Tuple([shape, *_]))
                ):
                    names = map(ast.unparse, getattr(shape, "elts", ()))
                    sizes |= dict(zip(names, getattr(given.get(tensor), "shape", ()), strict=False))
        for node in self._nodes:
            match node:
                case ast.Assign([target], ast.Call(ast.Attribute(attr="const" | "dynamic")) as call):
                    names = map(ast.unparse, getattr(target, "elts", [target]))
                    values = ", ".join(_written(sizes.get(name, ...)) for name in names)
                    old = ast.get_source_segment(self._text, call) or ""
                    text = text.replace(old, f"({values}" + "\n" * old.count("\n") + ")")
        return f"{text}\n"


def _variables_of(function: Any, names: Sequence[str], done: set[str]) -> Iterator[str]:
    """Yield a statement that defines each name as the function sees it, such as a size or a macro."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    visible = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    for name in (name for name in names if name in visible and name not in done):
        done.add(name)
        value = visible[name]
        helper = getattr(value, "orig_func", value)
        if isinstance(value, ModuleType):
            yield f"import {value.__name__} as {name}\n"
        elif (
            inspect.isfunction(helper)
            and helper.__module__ == function.__module__
            and helper.__name__ == name
        ):
            definition = _Definition(textwrap.dedent(inspect.getsource(helper)))
            yield definition.with_sizes({})
            yield from _variables_of(helper, definition.names, done)
        elif not callable(value) or _written(value) != "...":
            yield f"{name} = {_written(value)}\n"


def _written(value: Any) -> str:
    """Return a value as source. One that the reader has no use for, or cannot know, is an ellipsis."""
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"({''.join(f'{_written(each)}, ' for each in value)})"
    if isinstance(value, dict) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
        items = (value if isinstance(value, dict) else vars(value)).items()
        return f"{{{', '.join(f'{_written(key)}: {_written(each)}' for key, each in items)}}}"
    if type(value).__name__ == "dtype" or isinstance(value, str):
        return repr(str(value).removeprefix("torch."))
    return repr(int(value)) if type(value).__module__ == "numpy" and hasattr(value, "bit_count") else "..."
