"""`triton_pruner`, which shortens the configs of `@triton.autotune` in stock Triton and in triton-ascend.

The autotuners were read in stock Triton 3.9, in triton-ascend 3.2.0, and in triton-ascend at a84b1eb5. Each
keeps only its latest times, in `configs_timings`, and takes them in one of these ways:

    by default                 [median, 20%, 80%] in ms, between events, after filling L2 with zeros
    TRITON_BENCH_METHOD=npu    the profiler's mean, with L2 warm: three times over and in us in 3.2.0,
                               but as one number in ms at a84b1eb5
    do_bench=FUNCTION          whatever that function returns, which is taken to be in ms
"""

import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import reduce
from typing import Any

import numpy as np

from l2sim.base.errors import InputError
from l2sim.base.notes import code_of
from l2sim.frameworks.triton import MODELLED_OPTIONS
from l2sim.hardware import Soc, SocLike
from l2sim.readers.ttir.arguments import Descriptor, bind, layers_of
from l2sim.readers.ttir.capturing import from_triton
from l2sim.readers.ttir.compiling import CompileError
from l2sim.search.autotuners.pruner import (
    EVENTS,
    Pruner,
    Timed,
    Timer,
    Tuning,
    caller_named,
    cause_of,
    in_words,
    varied_names,
)
from l2sim.search.autotuners.shortlists import Entry
from l2sim.workloads.captured import CapturedCase

_PROFILER, _CUSTOM = Timer("profiler", "warm"), Timer("custom", None)
# These are for GPUs, and do not change the code that triton-ascend makes.
_IDLE_OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "stream"),
    *("num_buffers_warp_spec", "num_consumer_groups", "reg_dec_producer", "reg_inc_consumer"),
)


def triton_pruner(
    kernel: Any = None,
    soc: SocLike | None = None,
    top_k: int = 3,
    *,
    start: str | None = None,
    workers: int | None = None,
) -> Pruner:
    """Return a value for `prune_configs_by`, which keeps only the configs that are worth timing.

    For example, `@triton.autotune(configs, key=["M"], prune_configs_by=l2sim.triton_pruner(soc="910B4"))`.

    It drops the configs that Triton cannot compile, that overflow a buffer, or that win on no plausible
    board. A config that l2sim cannot judge is kept, with a warning. Nothing is launched, and no tensor is
    changed. With TRITON_PRINT_AUTOTUNING=1, it prints why each config was kept or dropped.

    Args:
        kernel: The function with `@triton.jit`. If you leave it out, it is that of the calling autotuner.
        soc: The chip, as in `simulate`. You must give it.
        top_k: How many of the fastest configs to keep, beside those that win on some plausible board.
        start: What L2 holds at the launch, as in `simulate`. The default is cold, or warm if
            TRITON_BENCH_METHOD=npu makes the autotuner time warm launches.
        workers: As in `sweep`.

    Returns:
        A Pruner. Its `shortlists` explain what it did, and its `save_times` writes a file for `calibrate`.
        The autotuner has the same object as its `early_config_prune`.

    Raises:
        InputError: If an argument is invalid. Pruning itself never raises an error.
    """
    if isinstance(kernel, str | Soc):
        raise InputError("the first argument is the kernel; to leave it out, write triton_pruner(soc=...)")
    return _TritonPruner(kernel, soc, top_k, start, workers)


class _TritonPruner(Pruner, dict[str, Any]):
    """This is both the dictionary that Triton wants, and the one function in it."""

    _framework = "triton"
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    def __init__(
        self, kernel: Any, soc: SocLike | None, top_k: int, start: str | None, workers: int | None
    ) -> None:
        self._function = None if kernel is None else _function_of(kernel)
        super().__init__(soc, top_k, start, workers)
        self._kernel, self["early_config_prune"] = kernel, self

    def __call__(
        self, configs: Sequence[Any], named_args: Mapping[str, Any], /, **keywords: Any
    ) -> list[Any]:
        if len(configs := list(configs)) < 2:
            return configs
        autotuner = caller_named("prune_configs", "early_config_prune").get("self")
        found = self._prune(configs, autotuner, lambda: self._read(configs, autotuner, named_args, keywords))
        gc.collect()  # A capture leaves cycles that refer to the tensors, and a device's memory is scarce.
        if os.getenv("TRITON_PRINT_AUTOTUNING") == "1":
            print(found)
        # triton-ascend's own autotuner remembers nothing if it is left with one config, and would prune again
        # before every launch.
        return found.kept * (2 if len(found.kept) == 1 and hasattr(autotuner, "user_configs") else 1)

    def _read(
        self, configs: list[Any], autotuner: Any, named_args: Mapping[str, Any], keywords: dict[str, Any]
    ) -> Tuning:
        kernel = autotuner.fn if autotuner else self._kernel
        if kernel is None:
            raise InputError("no autotuner called the pruner, so triton_pruner needs its argument kernel")
        name = _function_of(kernel).__name__
        if self._function not in (None, _function_of(kernel)):
            raise InputError(f"the autotuner is tuning {name}, but triton_pruner was given another kernel")
        given = {**named_args, **{key: keywords[key] for key in keywords if key not in ("grid", "warmup")}}
        reader = _ConfigReader(kernel, keywords.get("grid"), given, self.soc)
        varied = varied_names([_settings_of(config) for config in configs])
        entries = _with_unfinished_doubted([reader.entry(config, varied) for config in configs])
        notes = (note for each in entries if each.case for note in each.case.caveats(each.case.problem))
        tuning = Tuning(f"{name}({in_words(given)})", entries, notes=list(dict.fromkeys(notes)))
        if autotuner:
            tuning.start = _timer_of(autotuner).start
            tuning.fetch_times = _times_from(autotuner, configs, _why_not_device_time(autotuner, given))
        return tuning


def _function_of(kernel: Any) -> Any:
    *_, innermost = layers_of(kernel)
    return innermost.fn


def _settings_of(config: Any) -> dict[str, Any]:
    return dict(config.all_kwargs(), **({"pre_hook": config.pre_hook} if config.pre_hook else {}))


class _ConfigReader:
    """Captures one launch with each config. Configs that make the same program share one case."""

    def __init__(self, kernel: Any, grid: Any, given: Mapping[str, Any], soc: Soc) -> None:
        self._kernel, self._grid, self._given, self._soc = kernel, grid, given, soc
        self._by_launch: dict[str, Entry] = {}

    def entry(self, config: Any, varied: Sequence[str]) -> Entry:
        """Return the config's entry. `varied` names the settings in which the configs differ."""
        settings, known = _settings_of(config), (*self._kernel.arg_names, *MODELLED_OPTIONS, *_IDLE_OPTIONS)
        shown = {name: settings[name] for name in settings if name in config.kwargs or name in varied}
        ignored = {name: value for name, value in shown.items() if name in varied and name not in known}
        try:
            found = self._read(config)
        except Exception as error:
            found = Entry(None, "", doubt=cause_of(error))
        return found._replace(config=config, label=in_words(shown), ignored=in_words(ignored))

    def _read(self, config: Any) -> Entry:
        if self._grid is None:
            raise InputError("the pruner was not given the grid")
        launch = bind(self._kernel, self._grid, (), keywords := {**self._given, **config.all_kwargs()}, {})
        if config.pre_hook and any(isinstance(each, Descriptor) for each in launch.arguments.values()):
            raise InputError("its pre_hook may change a tensor descriptor, and l2sim runs no hook")
        for name, value in launch.options.items():
            if name == "ir_override" or (value and "simt" in f"{name}{value}"):
                raise InputError(f"l2sim does not model the code that {name} asks for")
        key = repr((launch.grid, launch.arguments, [launch.options.get(name) for name in MODELLED_OPTIONS]))
        if key not in self._by_launch:
            self._by_launch[key] = self._captured(keywords)
        return self._by_launch[key]

    def _captured(self, keywords: Mapping[str, Any]) -> Entry:
        # A heuristic or the grid may read the idle options, but the front end refuses some of the others.
        passed = (*self._kernel.arg_names, *MODELLED_OPTIONS, *_IDLE_OPTIONS[:2])
        try:
            capture = from_triton(
                self._kernel, self._grid, **{k: keywords[k] for k in keywords if k in passed}
            )
        except CompileError as error:
            return Entry(None, "", fault=cause_of(error))
        except InputError as error:
            return Entry(None, "", doubt=cause_of(error))
        case = CapturedCase.of(copy(capture), self._soc, None, "")  # The copy leaves the tensors behind.
        try:
            case.check_fit()
        except InputError as error:
            return Entry(None, "", case, fault=str(error).partition("; ")[0])
        doubts = (note for note in case.on(self._soc).notes() if code_of(note) == "too-many-programs")
        return Entry(None, "", case, doubt=next(doubts, ""), risk=case.doubt_on_fit)


def _with_unfinished_doubted(entries: list[Entry]) -> list[Entry]:
    """Doubt the configs that write less than another. They look fast only because they skip some work."""
    cases = list(dict.fromkeys(each.case for each in entries if each.case))
    if not cases:
        return entries
    fullest = reduce(lambda most, case: case if most.writes_less_than(case) else most, cases)
    short = {case for case in cases if case.writes_less_than(fullest)}
    doubt = "it writes less of an output than another config does, so check that the grid depends on it"
    return [each._replace(doubt=doubt) if each.case in short and not each.fault else each for each in entries]


def _timer_of(autotuner: Any) -> Timer:
    """Return how the autotuner times its configs."""
    timer = vars(autotuner).get("_do_bench") or vars(autotuner).get("do_bench")
    timer = getattr(timer, "func", timer)
    module, name = getattr(timer, "__module__", ""), getattr(timer, "__name__", "")
    is_usual = timer is None or (str(module).startswith("triton.") and name in ("do_bench", "<lambda>"))
    if not is_usual or getattr(autotuner, "use_cuda_graph", False):
        return _CUSTOM
    if os.getenv("TRITON_BENCH_METHOD", "").lower() == "npu":
        if hasattr(sys.modules.get("triton.testing"), "do_bench_npu"):
            return _PROFILER._replace(us_per_unit=1)
        if not getattr(autotuner, "user_defined_do_bench", True):
            return _PROFILER
    return EVENTS


def _why_not_device_time(autotuner: Any, given: Mapping[str, Any]) -> str | None:
    """Return why none of the autotuner's times will be that of the kernel alone on an NPU, if that is so."""
    if any(type(layer).__name__ == "InterpretedFunction" for layer in layers_of(autotuner)):
        return "it ran in Triton's interpreter"
    devices = {getattr(getattr(value, "device", None), "type", "npu") for value in given.values()}
    if others := devices - {"npu"}:
        return f"its tensors were on the device {min(others)}, and not on an NPU"
    hooks = "reset_to_zero", "restore_value", "user_defined_pre_hook", "user_defined_post_hook"
    if any(getattr(autotuner, hook, None) for hook in hooks):
        return "its time includes the autotuner's hooks, such as reset_to_zero"
    return None


def _times_from(autotuner: Any, configs: Sequence[Any], left_out: str | None) -> Callable[[], list[Timed]]:
    """Return a function that gives the times which the autotuner is about to take of these configs."""
    earlier, timer = getattr(autotuner, "configs_timings", None), _timer_of(autotuner)

    def timed(config: Any, times: Any) -> Timed:
        # If only one config compiles, triton-ascend at a84b1eb5 does not start the profiler for it.
        used = EVENTS if timer == _PROFILER and np.ndim(times) else timer
        hook = "its time includes its pre_hook" if config.pre_hook else None
        return Timed(config, float(np.ravel(times)[0]), used, left_out or hook)

    def fetch_times() -> list[Timed]:
        if (latest := getattr(autotuner, "configs_timings", None)) is earlier or not latest:
            return []
        # Times from Triton's cache on disk may be of other arguments. They come with copies of the configs.
        return [timed(key, times) for key, times in latest.items() if any(key is each for each in configs)]

    return fetch_times
