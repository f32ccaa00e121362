"""`size`: the least L2 or bandwidth that a workload needs, and the resource that it most lacks.

Unless the caller lists the values, sizes and bandwidths are tried in even steps up to the chip's own, or up
to twice that if there is a reference chip. The frontier has twice as many bandwidths, which reach twice as
far. It alone uses bisection, so only there is more bandwidth taken to be no worse.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.base.migrations import FORMAT_VERSION
from l2sim.base.settings.units import format_bandwidth, format_bytes
from l2sim.base.settings.values import Kind, choice, number, several
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.hardware import DEFAULT, DEFAULT_SOC, Soc, SocLike
from l2sim.problems import DEFAULT_KERNEL, KernelLike, load_kernel
from l2sim.running import Progress, Runner, open_runner
from l2sim.running.results import Totals
from l2sim.schedules.families import ScheduleLike
from l2sim.search.studies.axes import values_of
from l2sim.search.studies.parts import Parts
from l2sim.search.studies.records import record_of
from l2sim.search.studies.study import Point, Study, check_runs
from l2sim.workloads.serving import DEFAULT_START, ServedRun

RAISE = 0.25  # each resource is raised by this share, to compare them
QUESTIONS = ("l2", "bandwidth", "frontier", "upgrade")
_FIND = several(choice(*QUESTIONS, "all"))
_L2_STEPS, _BANDWIDTH_STEPS, _FRONTIER_L2_STEPS = 24, 20, 8
_RESOURCES = (
    *("l2_size", "memory_bandwidth", "cores", "clock", "load_bytes_per_cycle", "store_bytes_per_cycle"),
    *("l0a_bytes_per_cycle", "l0b_bytes_per_cycle"),
)


def _fraction(value: object) -> float:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(number(0, 10_000).convert(value.strip()[:-1])) / 100
    # A bare 1 or 3 is more likely a percentage that lost its sign than a doubling.
    return float(number(0, 0.999).convert(value))


_WITHIN = Kind("a percentage such as 3%, or a fraction below 1 such as 0.03", _fraction)


@dataclass(frozen=True)
class Trial:
    """One chip that `size` tried.

    Attributes:
        l2_size: The size of its L2, in bytes.
        memory_bandwidth: Its memory bandwidth, in bytes per second.
        time_us: The time of the work on this chip.
        loss: The share by which that time exceeds the reference chip's. With `spread`, it is the worst under
            any assumption.
        passes: Whether the loss is no more than `within`.
        reason: Why the work cannot run on this chip, or None if it can.
        memory_read_bytes: The bytes that the work reads from memory on this chip.
        memory_write_bytes: The bytes that it writes to memory.
    """

    l2_size: int
    memory_bandwidth: float
    time_us: float | None
    loss: float | None
    passes: bool
    reason: str | None
    memory_read_bytes: int | None = None
    memory_write_bytes: int | None = None


@dataclass(frozen=True)
class Upgrade:
    """What raising one resource of the chip by 25% would save.

    Attributes:
        resource: The chip's setting that was raised.
        value: The setting's value on the chip.
        raised_value: The value that was tried.
        time_us: The time of the work with the raised value.
        gain: The share of the chip's time that this saves.
    """

    resource: str
    value: float
    raised_value: float
    time_us: float
    gain: float


@dataclass(frozen=True)
class Sizing(Tabular):
    """The result of `size`. The answer to a question that was not asked is None or empty.

    Attributes:
        soc: The name of the chip whose resources were varied.
        reference: The name of the chip whose time must be kept.
        reference_time_us: The time of the work on the reference chip.
        within: The share of that time that may be lost.
        inputs: Every setting of the study, by value.
        notes: What you should know before trusting the answers.
        l2_trials: Each size of L2 that was tried, from the smallest.
        bandwidth_trials: Each bandwidth that was tried, from the least.
        frontier: For each size of L2, the least bandwidth that passes. If none passes, it is the greatest
            that was tried.
        upgrades: What raising each resource by 25% would save, the largest gain first.
        served: How the language model was run, if the work is one.
    """

    soc: str
    reference: str
    reference_time_us: float
    within: float
    inputs: Mapping[str, Any] = field(repr=False)
    notes: tuple[str, ...]
    l2_trials: tuple[Trial, ...] = field(default=(), repr=False)
    bandwidth_trials: tuple[Trial, ...] = field(default=(), repr=False)
    frontier: tuple[Trial, ...] = field(default=(), repr=False)
    upgrades: tuple[Upgrade, ...] = field(default=(), repr=False)
    served: ServedRun | None = field(default=None, repr=False, compare=False)

    @property
    def smallest_l2(self) -> Trial | None:
        """The smallest L2 that passes. A larger one may still fail, because it is not always faster."""
        return next((trial for trial in self.l2_trials if trial.passes), None)

    @property
    def steady_l2(self) -> Trial | None:
        """The smallest L2 from which every larger size that was tried passes too."""
        return _first_to_keep_passing(self.l2_trials)

    @property
    def least_bandwidth(self) -> Trial | None:
        """The least memory bandwidth that passes."""
        return next((trial for trial in self.bandwidth_trials if trial.passes), None)

    @property
    def steady_bandwidth(self) -> Trial | None:
        """The least bandwidth from which every greater one that was tried passes too."""
        return _first_to_keep_passing(self.bandwidth_trials)

    def _headline(self) -> dict[str, Any]:
        answers = {
            "smallest_l2": self.smallest_l2 and format_bytes(self.smallest_l2.l2_size),
            "least_bandwidth": self.least_bandwidth
            and format_bandwidth(self.least_bandwidth.memory_bandwidth),
            "best_upgrade": self.upgrades and self.upgrades[0].resource,
        }
        asked = {key: getattr(self, key) for key in ("soc", "reference", "reference_time_us", "within")}
        return asked | {key: answer for key, answer in answers.items() if answer}

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        names = ("smallest_l2", "steady_l2", "least_bandwidth", "steady_bandwidth")
        answers = {name: (trial := getattr(self, name)) and asdict(trial) for name in names}
        return {"format": FORMAT_VERSION} | answers | asdict(self)

    def to_frame(self) -> Frame:
        """Return one row for each trial and upgrade. `find` names the question that it belongs to."""
        parts: dict[str, Sequence[Trial | Upgrade]] = {
            "l2": self.l2_trials,
            "bandwidth": self.bandwidth_trials,
            "frontier": self.frontier,
            "upgrade": self.upgrades,
        }
        return frame_of({"find": name, **asdict(row)} for name, rows in parts.items() for row in rows)


def _first_to_keep_passing(trials: Sequence[Trial]) -> Trial | None:
    passing = list(takewhile(lambda trial: trial.passes, reversed(trials)))
    return passing[-1] if passing else None


def size(
    workload: object,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | None = None,
    *,
    within: float | str = "3%",
    find: str | Sequence[str] = "l2",
    reference: SocLike | None = None,
    l2_sizes: str | Sequence[int | str] | None = None,
    bandwidths: str | Sequence[float | str] | None = None,
    kernel: KernelLike = DEFAULT_KERNEL,
    retune: bool | str | Sequence[str] | None = None,
    spread: bool = False,
    engine: str = "event",
    cache: str = "line",
    start: str = DEFAULT_START,
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Sizing:
    """Find how little of a resource keeps a workload's time `within` a share of its time on `reference`.

    Args:
        workload: As in `sweep`.
        soc: The chip whose resources are varied.
        schedule: As in `simulate`.
        within: The loss of time that is allowed, such as "3%" or 0.03.
        find: "all", or some of these. "l2" is the smallest L2, and "bandwidth" the least memory bandwidth.
            "frontier" is the least bandwidth at each size of L2. "upgrade" is the resource that it pays most
            to raise.
        reference: The chip whose time must be kept. The default is `soc` itself.
        l2_sizes: The sizes to try. Each of them is tried, because a larger L2 is not always faster.
        bandwidths: The memory bandwidths to try.
        kernel: As in `simulate`.
        retune: As in `sweep`. By default the order is retuned on each chip, except for a model that runs
            CANN's kernels.
        spread: Whether a chip must pass under every open assumption.
        engine: As in `simulate`.
        cache: As in `simulate`.
        start: As in `simulate`.
        l2_capacity: As in `simulate`.
        assume: As in `simulate`.
        checkpoint: As in `sweep`.
        cluster: As in `sweep`.
        executor: As in `sweep`.
        workers: As in `sweep`.
        progress: As in `sweep`.

    Returns:
        Every chip that was tried, and the answer to each question.

    Raises:
        InputError: If an argument is wrong, or if the reference cannot run the workload.
    """
    within, asked = _WITHIN.parse("within", within), _FIND.parse("find", find)
    questions = [question for question in QUESTIONS if question in asked or "all" in asked]
    if not questions:
        raise InputError(f"find is empty; it must be all, or some of {', '.join(QUESTIONS)}")
    loaded, socs = Parts.of(workload, kernel), [soc] if reference is None else [soc, reference]
    kernel, start, served = loaded.setup(socs, schedule, start, retune or False, {})
    if retune is None:
        retune = not (served and load_kernel(kernel).chosen_by)
    model = {"engine": engine, "cache": cache, "start": start, "assume": assume}
    study = Study.of(loaded.parts, socs, [schedule], [kernel], retune, spread, l2_capacity, model, served)
    chip, reach = next(iter(study.socs.values())), len(study.socs)
    l2, bandwidth = ("l2_size", l2_sizes), ("memory_bandwidth", bandwidths)
    grids = {
        "l2": _grid(chip, *l2, _L2_STEPS, reach),
        "bandwidth": _grid(chip, *bandwidth, _BANDWIDTH_STEPS, reach),
        "frontier": _grid(chip, *l2, _FRONTIER_L2_STEPS, reach),
    }
    rates = _grid(chip, *bandwidth, 2 * _BANDWIDTH_STEPS, 2 * reach)
    check_runs(
        (len(grids["l2"]) + len(rates) + len(grids["frontier"]) * len(rates).bit_length()) * len(study.parts)
    )

    inputs = record_of(study)
    found: dict[str, Any] = {}
    processes = study.suits_processes(len(questions) * _L2_STEPS)
    with open_runner(
        workers, checkpoint, cluster, executor, progress, header=inputs, processes=processes
    ) as runner:
        comparison = _Comparison(
            study, runner, chip, {"soc": list(study.socs)[-1]} if reach > 1 else {}, within
        )
        for question in questions:
            if question == "upgrade":
                found["upgrades"] = comparison.upgrades()
            elif question == "frontier":
                found["frontier"] = comparison.frontier(grids[question], rates)
            else:
                key = "l2_size" if question == "l2" else "memory_bandwidth"
                found[f"{question}_trials"] = comparison.trials([{key: value} for value in grids[question]])
        (baseline,) = comparison.totals([comparison.reference])
    return Sizing(
        soc=chip.name,
        reference=list(study.socs)[-1],
        reference_time_us=baseline.time_us,
        within=within,
        inputs=inputs,
        notes=(*study.notes({}), *loaded.notes),
        served=served,
        **found,
    )


def _grid(chip: Soc, key: str, given: object, steps: int, reach: int) -> list[Any]:
    """Return the caller's values in rising order, or else even steps up to `reach` times the chip's own."""
    value = chip.to_dict()[key]
    even = (type(value)(value * reach * step / steps) for step in range(1, steps + 1))
    return sorted(values_of(key, even if given is None else given))


@dataclass(frozen=True)
class _Comparison:
    """Variations of `chip` against the `reference` point. One passes if it loses no more than `within`."""

    study: Study
    runner: Runner
    chip: Soc
    reference: Point
    within: float

    def totals(self, points: Sequence[Point]) -> list[Totals]:
        return list(map(self.study.summed, self.study.totals(self.runner, points)))

    def _against(self, baseline: Point, points: Sequence[Point]) -> list[tuple[Totals, float | None]]:
        """Return each point's outcome, and the most that it loses to the baseline under any assumption."""
        base, *outcomes = self.totals([baseline, *points])
        if base.reason:
            raise InputError(base.reason)

        def loss(times_us: dict[str, float]) -> float | None:
            shared = times_us.keys() & base.times_us.keys()
            return max((times_us[name] / base.times_us[name] - 1 for name in shared), default=None)

        return [(outcome, loss(outcome.times_us)) for outcome in outcomes]

    def trials(self, points: Sequence[Point]) -> tuple[Trial, ...]:
        return tuple(
            Trial(
                l2_size=point.get("l2_size", self.chip.l2_size_bytes),
                memory_bandwidth=point.get("memory_bandwidth", self.chip.memory_bandwidth_bytes_per_s),
                time_us=outcome.times_us.get(DEFAULT),
                loss=loss,
                passes=loss is not None and loss <= self.within,
                reason=outcome.reason or None,
                memory_read_bytes=None if outcome.reason else outcome.memory_read_bytes,
                memory_write_bytes=None if outcome.reason else outcome.memory_write_bytes,
            )
            for point, (outcome, loss) in zip(points, self._against(self.reference, points), strict=True)
        )

    def frontier(self, sizes: list[int], rates: list[float]) -> tuple[Trial, ...]:
        """Find by bisection the least bandwidth that passes at each size.

        If none passes, give the greatest.
        """
        open_ranges = dict.fromkeys(sizes, range(len(rates)))
        best: dict[int, Trial] = {}
        for _ in range(len(rates).bit_length()):
            middles = {size: places[len(places) // 2] for size, places in open_ranges.items() if places}
            points = [
                {"l2_size": size, "memory_bandwidth": rates[middle]} for size, middle in middles.items()
            ]
            trials = self.trials(points)
            for (size, middle), trial in zip(middles.items(), trials, strict=True):
                places = open_ranges[size]
                open_ranges[size] = (
                    range(places.start, middle) if trial.passes else range(middle + 1, places.stop)
                )
                if trial.passes or size not in best or not best[size].passes:
                    best[size] = trial
        return tuple(best.values())

    def upgrades(self) -> tuple[Upgrade, ...]:
        """Raise each resource in turn, and return what each saves, the greatest first."""
        settings, parts = self.chip.to_dict(), range(len(self.study.parts))
        of_work = (key for part in parts for key in self.study.case_at({}, part)[0].resources())
        # A setting that the chip leaves out is unlimited, so it cannot be raised.
        raised = {key: _raised(settings[key]) for key in (*_RESOURCES, *filter(settings.get, of_work))}
        judged = self._against({}, [{key: value} for key, value in raised.items()])
        upgrades = [
            Upgrade(key, settings[key], raised[key], outcome.times_us[DEFAULT], 0 - loss)
            for key, (outcome, loss) in zip(raised, judged, strict=True)
            if loss is not None
        ]
        return tuple(sorted(upgrades, key=lambda upgrade: -upgrade.gain))


def _raised(value: float) -> float:
    return max(value + 1, round(value * (1 + RAISE))) if isinstance(value, int) else value * (1 + RAISE)
