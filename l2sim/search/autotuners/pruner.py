"""`Pruner`, which is all that the pruners for Triton and for TileLang have in common."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike, as_path
from l2sim.base.settings.values import integer, optional
from l2sim.hardware import SocLike, load_soc
from l2sim.readers.measurements import TIME, Measurement, check_measurements_file, write_measurements
from l2sim.running import Model, open_runner
from l2sim.running.runner import WORKERS
from l2sim.search.autotuners.shortlists import ConfigVerdict, Entry, Shortlist, shortlist
from l2sim.search.tuning.setups import set_up_for_shortlist
from l2sim.workloads.starts import START

_PACKAGE = str(Path(__file__).parents[2])


class Timer(NamedTuple):
    """The way in which an autotuner times a config.

    Attributes:
        name: "events" on the stream, the "profiler", or a "custom" function of the user's.
        start: What L2 holds at each launch, or None if that is not known.
        us_per_unit: The microseconds in the unit of its times.
    """

    name: str
    start: str | None
    us_per_unit: float = 1e3


# Triton and TileLang both fill a large buffer with zeros before each launch, and time it between two events.
EVENTS = Timer("events", "dirty")


class Timed(NamedTuple):
    """A time that an autotuner took. `left_out` says why it is not the time of the kernel alone on an NPU."""

    config: Any
    time: float
    timer: Timer
    left_out: str | None = None


@dataclass
class Tuning:
    """One call of an autotuner.

    Attributes:
        problem: The kernel's name and its arguments.
        entries: The configs. After pruning, only those that were kept remain.
        start: What L2 holds when the autotuner times a launch, if that is known.
        notes: What the user should know about the configs.
        fetch_times: Returns the times that the autotuner has taken since the call, if it has taken any.
        autotuner: The object that made the call.
        verdicts: What was done with each config.
        times: The times that `fetch_times` has returned.
    """

    problem: str
    entries: list[Entry]
    start: str | None = None
    notes: Sequence[str] = ()
    fetch_times: Callable[[], Sequence[Timed]] = list
    autotuner: object = None
    verdicts: Sequence[ConfigVerdict] = ()
    times: list[Timed] = field(default_factory=list)


class Pruner:
    """Gives an autotuner only the configs that are worth timing.

    `triton_pruner` and `tilelang_pruner` make one.

    Attributes:
        soc: The chip.
        top_k: How many of the fastest configs are always kept.
    """

    _framework = ""

    def __init__(self, soc: SocLike | None, top_k: int, start: str | None, workers: int | None) -> None:
        if soc is None:
            raise InputError("soc is missing; name the chip that the kernel runs on, as in soc='910B4'")
        self.soc, self.top_k = load_soc(soc), integer(1, 10**6).parse("top_k", top_k)
        self._start, self._workers = optional(START).parse("start", start), WORKERS.parse("workers", workers)
        self._tunings: list[Tuning] = []
        self._saved: dict[str, bytes] = {}

    def __repr__(self) -> str:
        return f"Pruner(soc={self.soc.name!r}, top_k={self.top_k})"

    @property
    def shortlists(self) -> list[Shortlist]:
        """What was kept and dropped for each launch that has been tuned, from the first to the latest."""
        self._collect_times()
        return list(map(self._shortlist_of, self._tunings))

    def save_times(self, path: PathLike) -> None:
        """Write every time that the autotuner has measured to a CSV, which `validate` and `calibrate` take.

        Triton kernels are saved too, in a folder beside the file: those of times.csv are in times.captures.
        You may save to the same file again after more launches. Raises InputError if nothing has been timed,
        or if the file holds anything else, which would be lost.
        """
        self._collect_times()
        rows = [self._row(tuning, timed) for tuning in self._tunings for timed in tuning.times]
        if not rows:
            raise InputError(
                "the autotuner has timed no config, so there is nothing to save. It times none if only one "
                "is left, or if it finds its answer in its cache"
            )
        target = Path(os.path.realpath(as_path(path)))
        if not (target.is_file() and target.read_bytes() == self._saved.get(str(target))):
            check_measurements_file(path)
        write_measurements(path, rows, self.soc)
        if target.is_file():
            self._saved[str(target)] = target.read_bytes()

    def _prune(self, configs: Sequence[Any], autotuner: object, read: Callable[[], Tuning]) -> Shortlist:
        """Shortlist the configs that `read` describes. If anything goes wrong, keep them all and warn."""
        tuning = Tuning("the kernel", [Entry(config, str(config)) for config in configs])
        try:
            self._collect_times()
            for earlier in self._tunings:
                if earlier.autotuner is autotuner:  # Any later times are those of this call.
                    earlier.fetch_times = list
            tuning = read()
            with open_runner(self._workers) as runner:
                # A dirty start differs little from a cold one, and takes twice as long to simulate.
                model = Model(start=self._start or ("warm" if tuning.start == "warm" else "cold"))
                search = set_up_for_shortlist(runner, model, self.soc, self.top_k)
                tuning.verdicts, warning = shortlist(search, tuning.entries)
        except Exception as error:  # Pruning only saves time, so it must not stop the user's program.
            warning = f"it cannot judge them: {cause_of(error)}"
            reason = f"l2sim cannot judge it: {cause_of(error)}"
            tuning.verdicts = [each.verdict(True, reason) for each in tuning.entries]
        # Only the configs that will be timed are needed again, and a capture can be large.
        tuning.entries = list(compress(tuning.entries, (verdict.kept for verdict in tuning.verdicts)))
        tuning.autotuner = autotuner
        self._tunings.append(tuning)
        found = self._shortlist_of(tuning)
        if warning:
            kept = f"{len(found.kept):,} of the {len(configs):,} configs of {tuning.problem}"
            _warn(f"l2sim kept {kept}, and {warning}")
        return found

    def _collect_times(self) -> None:
        for tuning in self._tunings:
            if times := [each for each in tuning.fetch_times() if _is_time(each)]:
                tuning.times, tuning.fetch_times = times, list

    def _shortlist_of(self, tuning: Tuning) -> Shortlist:
        times_us = {id(each.config): each.time * each.timer.us_per_unit for each in tuning.times}
        verdicts = (replace(each, measured_us=times_us.get(id(each.config))) for each in tuning.verdicts)
        return Shortlist(tuning.problem, self.soc.name, tuple(verdicts), tuple(tuning.notes))

    def _row(self, tuning: Tuning, timed: Timed) -> Measurement:
        unknown = Entry(timed.config, str(timed.config), doubt="the pruner had dropped it")
        entry = next((each for each in tuning.entries if each.config is timed.config), unknown)
        start = timed.timer.start or self._start
        labels = {"problem": tuning.problem, "config": entry.label, "autotuner": self._framework}
        row = Measurement(
            work=entry.case and entry.case.problem,
            start=start or "cold",
            start_is_stated=bool(start),
            time_us=timed.time * timed.timer.us_per_unit,
            labels=labels
            | {"timer": timed.timer.name, "left_out": timed.left_out or entry.fault or entry.doubt},
        )
        gemm_case = entry.case and entry.case.lone_gemm
        return replace(row, kernel=gemm_case.kernel, schedule=str(gemm_case.schedule)) if gemm_case else row


def _is_time(timed: Timed) -> bool:
    """Return whether the config ran. An autotuner gives an infinite time to one that did not."""
    try:
        return bool(TIME.parse("time", timed.time * timed.timer.us_per_unit))
    except InputError:
        return False


def _warn(message: str) -> None:
    """Warn from the line of the autotuner that called l2sim."""
    frames = inspect.stack(0)
    level = next(place for place, frame in enumerate(frames, 1) if not frame.filename.startswith(_PACKAGE))
    del frames  # This frame is among them, and the cycle would keep the callers' tensors alive.
    warnings.warn(message, stacklevel=level)


def cause_of(error: Exception) -> str:
    """Return an error's message on one line. Triton's own messages quote source, and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")] or [""]
    text = lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"


def caller_named(function: str, attribute: str) -> dict[str, Any]:
    """Return the variables of the nearest calling method with this name whose object has this attribute.

    Neither autotuner tells its hook which kernel it is tuning, so the hook has to look. The result is empty
    if there is no such caller.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == function and hasattr(frame.f_locals.get("self"), attribute):
            return dict(frame.f_locals)
    return {}


def in_words(values: Mapping[str, Any]) -> str:
    """Return arguments as in "a=fp16[64, 32] M=64". A tensor is shown by its type and its shape."""

    def shown(value: Any) -> str:
        if hasattr(value, "block_shape"):
            return shown(value.base)
        if hasattr(value, "dtype") and getattr(value, "shape", None):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if isinstance(value, tuple):
            return f"({', '.join(map(shown, value))})"
        return str(getattr(value, "__name__", value)).partition("\n")[0]

    return " ".join(f"{name}={shown(value)}" for name, value in values.items())


def varied_names(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys on which the configs do not all agree."""
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len({repr(config.get(name, ...)) for config in configs}) > 1]
