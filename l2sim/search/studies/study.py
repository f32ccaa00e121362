"""The fixed part of a study, and the simulation of one part of its workload at one point of it."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from l2sim.base.errors import InputError
from l2sim.base.settings.values import SWITCH, TEXT, several
from l2sim.frameworks.cann.operators import may_be_set
from l2sim.hardware import Soc, SocLike, chip_for, load_soc
from l2sim.hardware.soc import DEFAULT, assume, open_assumptions
from l2sim.problems import DEFAULT_KERNEL, Gemm, Kernel, KernelLike, load_kernel
from l2sim.problems.attention import Attention
from l2sim.problems.layers import Layers
from l2sim.problems.named_shapes import MAX_SHAPES, refuse_ranges
from l2sim.problems.served import ServedModel
from l2sim.readers.shape_lists import ShapesLike, load_shapes
from l2sim.running import Model, Progress, Runner
from l2sim.running.checkpoints import compact
from l2sim.running.jobs import Simulation, check_memory
from l2sim.running.results import Result, Totals, totals_of
from l2sim.schedules.bands import NGroup
from l2sim.schedules.families import (
    DEFAULT_SCHEDULE,
    TASK_FAMILIES,
    Custom,
    ScheduleLike,
    as_schedule,
    family_named,
    is_function,
)
from l2sim.schedules.schedule import Schedule
from l2sim.search.studies.axes import MODEL, target_of
from l2sim.search.tuning.task_orders import fastest_order
from l2sim.search.tuning.widths import retuned
from l2sim.workloads.attention import ORDERS_UNMEASURED, AttentionCase
from l2sim.workloads.chain import Chain, ChainCase
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.layers import BETWEEN_OPERATORS, LayersCase
from l2sim.workloads.serving import ServedRun, Setup, check_types, setup_for
from l2sim.workloads.streams import Read, StreamCase, Streams, StreamsLike, Write
from l2sim.workloads.tasks import TaskCase
from l2sim.workloads.tiled import TiledKernel
from l2sim.workloads.work import Tasks, task_case, with_kernel
from l2sim.workloads.workload import Workload, analytic_limits, cautions_on

MAX_RUNS = 1_000_000
# A simulation holds the interpreter for about a millisecond, and processes take some seconds to start.
_SIMULATIONS_FOR_PROCESSES = 4000
_SIMULATIONS_PER_RETUNING = 30
_POLICIES = ("l2_replacement", "l2_merging")

WorkloadLike = ShapesLike | Chain | StreamsLike | Tasks | Layers
PartWork = Gemm | Chain | Streams | Tasks | Layers
Point = Mapping[str, Any]
"""A value for each varied key. Whole chips, kernels and schedules go by their labels in the Study."""
_T = TypeVar("_T")


class Part(NamedTuple):
    """Work that starts afresh, and how many times it counts in the workload's total."""

    name: str
    work: PartWork
    times: int = 1

    @property
    def gemms(self) -> Sequence[Gemm]:
        return [work for work in self._launched if isinstance(work, Gemm)]

    @property
    def attention(self) -> Sequence[Attention]:
        return [work for work in self._launched if isinstance(work, Attention)]

    def with_gemms(self, gemms: Sequence[Gemm]) -> "Part":
        """Return the part with these GEMMs in place of its own, in the same order."""
        work, each = self.work, iter(gemms)
        if isinstance(work, Layers):
            work = Layers(
                (name, next(each) if isinstance(own, Gemm) else own, count)
                for name, own, count in work.operators
            )
        elif isinstance(work, Gemm | Chain):
            work = next(each) if isinstance(work, Gemm) else Chain(each)
        return self._replace(work=work)

    @property
    def _launched(self) -> Sequence[object]:
        if isinstance(self.work, Layers):
            return [operator.work for operator in self.work.operators]
        return self.work if isinstance(self.work, Chain) else [self.work]


def with_own_kernel(workload: WorkloadLike, kernel: KernelLike) -> tuple[WorkloadLike, KernelLike]:
    """Attention carries its kernel with it, and leaves the study's for GEMMs."""
    if isinstance(workload, Tasks):
        return with_kernel(workload, kernel), DEFAULT_KERNEL
    return workload, kernel


class LoadedWork(NamedTuple):
    """`notes` say what was assumed or left out to get the parts. `served` is None unless it is a model."""

    parts: list[Part]
    notes: Sequence[str] = ()
    served: ServedModel | None = None

    def setup(
        self,
        socs: Iterable[SocLike],
        schedule: ScheduleLike | None,
        kernel: KernelLike,
        start: str,
        retune: bool | str | Sequence[str],
        axes: Mapping[str, Sequence[Any]],
    ) -> Setup:
        """Return the kernel and the start of a study that varies `axes`. Only a model has its own."""
        if self.served is None:
            return Setup(kernel, start)
        chips, varied = list(map(load_soc, socs)), {target_of(key)[:2]: axes[key] for key in axes}
        # Where the types or the cube's rates vary, some points may run although these chips would not.
        if not any(key == ("gemm", "dtype") or key[1].startswith("macs_") for key in varied):
            gemms = [gemm for part in self.parts for gemm in part.gemms]
            for group in [chips] if ("whole", "soc") in varied else [[chip] for chip in chips]:
                check_types(self.served, gemms, group)
        chooses = (
            schedule is not None
            or any(family not in TASK_FAMILIES for family in _families(retune, NGroup()))
            or any(_is_a_choice(*key, value) for key, values in varied.items() for value in values)
        )
        kernel, start, served = setup_for(self.served, chips, kernel, start, chooses)
        assert served
        if ("whole", "kernel") in varied:
            served = replace(served, kernel=None, kernel_in_words="As varied below.")
        if ("model", "start") in varied:
            served = replace(served, start=None)
        if ("gemm", "dtype") in varied:
            served = replace(served, quantisation="each of the varied types")
        return Setup(kernel, start, served)


def _is_a_choice(owner: str, setting: str, value: object) -> bool:
    """Return whether this value of an axis sets something that CANN would choose for itself."""
    return "schedule" in (owner, setting) or (owner == "kernel" and not may_be_set(setting, value))


def load_workload(workload: WorkloadLike) -> LoadedWork:
    given: Any = list(islice(workload, MAX_SHAPES + 1)) if isinstance(workload, Iterator) else workload
    if isinstance(given, Layers):
        return LoadedWork([Part(str(given), given)], given.notes, given.served)
    if isinstance(given, Tasks):
        return LoadedWork([Part(str(given), given)])
    if isinstance(given, Chain):
        if not given or not all(isinstance(gemm, Gemm) for gemm in given):
            raise InputError("a Chain must hold at least one Gemm, and nothing else")
        return LoadedWork([Part(f"a chain of {len(given)} GEMMs", given)])
    if isinstance(given, list | tuple) and any(map(_is_stream, given)):
        return LoadedWork([Part(f"streams on {len(given)} cores", Streams.of(given))])
    shapes = load_shapes(given)
    refuse_ranges(shapes)
    parts = [Part(shape.name, shape.gemm, shape.count) for shape in shapes]
    return LoadedWork(parts, [*shapes.notes, *map(str, shapes.skipped)], shapes.served)


def _is_stream(entry: object) -> bool:
    listed = isinstance(entry, list | tuple) and any(isinstance(first, Read | Write) for first in entry[:1])
    return listed or isinstance(entry, Iterator)


def check_runs(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(
            f"this makes {runs:,} runs, counting each shape at each point; the limit is {MAX_RUNS:,}"
        )


@dataclass(frozen=True)
class Study:
    """A point that names no chip, kernel or schedule has the first. `retune` lists the families to search.

    With `own_order`, the caller named no schedule, so each GEMM has its kernel's. With `own_orders`,
    the caller named no families either, so each GEMM is retuned over the orders that its kernel can build.
    """

    parts: tuple[Part, ...]
    socs: Mapping[str, Soc]
    kernels: Mapping[str, Kernel]
    schedules: Mapping[str, Schedule]
    model: Mapping[str, str]
    retune: tuple[str, ...]
    spread: bool
    own_order: bool = False
    own_orders: bool = False
    served: ServedRun | None = None

    @classmethod
    def of(
        cls,
        parts: Iterable[Part],
        socs: Iterable[SocLike],
        schedules: Mapping[str, Schedule] | Iterable[ScheduleLike | None],
        kernels: Iterable[KernelLike],
        retune: bool | str | Sequence[str],
        spread: bool,
        l2_capacity: str | float | None,
        model: Mapping[str, object],
        served: ServedRun | None = None,
    ) -> "Study":
        """From a caller's arguments."""
        own_order = schedules == [None]
        listed = dict(schedules) if isinstance(schedules, Mapping) else _labelled(map(_named, schedules))
        chips = (chip_for(soc, l2_capacity) for soc in socs)
        study = cls(
            parts=tuple(parts),
            socs=_labelled((chip.name, chip) for chip in chips),
            kernels=_labelled((kernel.name, kernel) for kernel in map(load_kernel, kernels)),
            schedules=listed,
            model={key: kind.parse(key, model[key]) for key, kind in MODEL.items()},
            retune=_families(retune, next(iter(listed.values()))),
            spread=SWITCH.parse("spread", spread),
            own_order=own_order,
            own_orders=own_order and retune is True,
            served=served,
        )
        return replace(study, retune=()) if study.has_streams else study

    @property
    def has_streams(self) -> bool:
        """Streams have no problem, kernel or schedule."""
        return isinstance(self.parts[0].work, Streams)

    def check_key(self, key: str) -> None:
        """Refuse to vary what the workload does not have."""
        (owner, setting, _), part = target_of(key), self.parts[0]
        if self.retune and "schedule" in (owner, setting):
            raise InputError(f"vary has {key}, but retune chooses the schedule; leave one of them out")
        if self.has_streams and {owner, setting} & {"gemm", "kernel", "schedule"}:
            raise InputError(f"vary has {key}, but streams have no problem, kernel or schedule")
        if isinstance(part.work, TiledKernel) and {owner, setting} & {"gemm", "kernel"}:
            raise InputError(f"vary has {key}, but a TiledKernel is its own problem and kernel")
        if owner == "attention" and not part.attention:
            raise InputError(f"vary has {key}, but the workload has no attention")

    def suits_processes(self, points: int) -> bool:
        """Whether so many points would hold the interpreter for longer than processes take to start."""
        chips = len(open_assumptions(next(iter(self.socs.values())))) if self.spread else 1
        each = _SIMULATIONS_PER_RETUNING if self.retune else 1
        return points * len(self.parts) * chips * each >= _SIMULATIONS_FOR_PROCESSES

    def totals(self, runner: Runner, points: Sequence[Point]) -> list[list[Totals]]:
        """For each point, those of each part."""
        parts = range(len(self.parts))
        runs = [_StudyRun(compact([point, part]), self, point, part) for point in points for part in parts]
        # In a shuffled order, the runs so far show how long the others will take.
        order = random.Random(0).sample(range(len(runs)), len(runs))
        outcomes = dict(zip(order, runner.outcomes([runs[at] for at in order]), strict=True))
        made = (_as_totals(outcomes[at]) for at in range(len(runs)))
        return [list(islice(made, len(parts))) for _ in points]

    def summed(self, of_parts: Sequence[Totals]) -> Totals:
        """Every launch of every part, one after another. The bottleneck is the one that holds for longest."""
        if len(of_parts) == self.parts[0].times == 1:
            return of_parts[0]
        limits: defaultdict[str, float] = defaultdict(float)
        for part, totals in zip(self.parts, of_parts, strict=True):
            if totals.reason:
                return Totals({}, reason=f"{part.name}: {totals.reason}")
            limits[totals.bottleneck] += part.times * totals.time_us

        def weighted(values: Iterable[Any]) -> Any:
            return sum(part.times * value for part, value in zip(self.parts, values, strict=True))

        counters = ("flops", "read_hits", "read_misses", "memory_read_bytes", "memory_write_bytes")
        schedules = {totals.schedule for totals in of_parts}
        return Totals(
            {name: weighted(totals.times_us[name] for totals in of_parts) for name in of_parts[0].times_us},
            **{counter: weighted(getattr(totals, counter) for totals in of_parts) for counter in counters},
            bottleneck=max(limits, key=limits.__getitem__),
            schedule=schedules.pop() if len(schedules) == 1 else "",
        )

    def notes(self, axes: Mapping[str, Sequence[Any]]) -> list[str]:
        """On its chips, given the values of the varied keys."""
        chips = list(self.socs.values())
        notes = [note for chip in chips for note in cautions_on(chip)]
        if self.parts[0].attention:
            notes.append(ORDERS_UNMEASURED)
        if isinstance(self.parts[0].work, Layers):
            notes.append(BETWEEN_OPERATORS)
        varied = {target_of(key).setting: values for key, values in axes.items()}
        if "analytic" in varied.get("engine", [self.model["engine"]]):
            # Without these, a policy that the analytic engine ignores would seem to make no difference.
            chips += [chips[0].replace(**{key: value}) for key in _POLICIES for value in varied.get(key, ())]
            notes += [note for chip in chips for note in analytic_limits(chip)]
        return list(dict.fromkeys(notes))

    def case_at(self, point: Point, part: int) -> tuple[Workload, Model]:
        changes: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in point.items():
            owner, setting, _ = target_of(key)
            changes[owner][setting] = value

        # All of a record's changes are made at once, so that whatever follows from them is made anew.
        def changed(owner: str, record: Any) -> Any:
            return record.replace(**changes[owner]) if changes.get(owner) else record

        def chosen(owner: str, records: Mapping[str, Any]) -> Any:
            return changed(owner, records[changes["whole"].get(owner) or next(iter(records))])

        work, how = self.parts[part].work, {**self.model, **changes["model"]}
        soc, model = assume(chosen("soc", self.socs), how.pop("assume")), Model(**how)
        schedule = None if self.own_order else chosen("schedule", self.schedules)

        # A schedule's setting, such as `width`, changes the kernel's own order if that order has it.
        def ordered(case: GemmCase) -> GemmCase:
            if not (self.own_order and changes["schedule"]):
                return case
            has_settings = changes["schedule"].keys() <= case.schedule.settings().keys()
            return case.with_schedule(
                changed("schedule", case.schedule) if has_settings else chosen("schedule", self.schedules)
            )

        if isinstance(work, Attention):
            work = work.replace(**changes["gemm"] | changes["kernel"] | changes["attention"])
        if isinstance(work, Tasks):
            return task_case(work, soc, chosen("schedule", self.schedules), DEFAULT_KERNEL), model
        kernel = chosen("kernel", self.kernels)
        if isinstance(work, Layers):
            layers = LayersCase.of(work.changed(changes["gemm"], changes["attention"]), soc, schedule, kernel)
            return LayersCase(
                tuple(
                    link._replace(case=ordered(link.case)) if isinstance(link.case, GemmCase) else link
                    for link in layers.links
                )
            ), model
        gemms = [changed("gemm", gemm) for gemm in self.parts[part].gemms]
        links = [ordered(GemmCase.completed(gemm, soc, schedule, kernel)) for gemm in gemms]
        if isinstance(work, Streams):
            return StreamCase(work, soc), model
        return ChainCase(tuple(links)) if isinstance(work, Chain) else links[0], model

    def evaluate(self, point: Point, part: int, allowance_bytes: float, progress: Progress | None) -> Totals:
        (case, model), totals = self.case_at(point, part), {}
        check_memory(case, model, allowance_bytes)
        for name, chip in (open_assumptions(case.soc) if self.spread else {DEFAULT: case.soc}).items():
            totals[name] = self._totals(case.on(chip), model)
        return totals[DEFAULT]._replace(times_us={name: each.time_us for name, each in totals.items()})

    def _totals(self, case: Workload, model: Model) -> Totals:
        is_model = isinstance(case, LayersCase)  # whose GEMMs cannot take attention's families

        def fastest(own: GemmCase | TaskCase) -> tuple[Any, Result]:
            if isinstance(own, GemmCase):
                families = [name for name in self.retune if name not in TASK_FAMILIES or not is_model]
                return retuned(own, None if self.own_orders else families or [DEFAULT_SCHEDULE], model)
            return fastest_order(own, self.retune, model)

        if self.retune and isinstance(case, GemmCase | TaskCase):
            return totals_of(fastest(case)[1])
        # Each link gets the schedule that is fastest for it alone.
        if self.retune and isinstance(case, ChainCase):
            case = ChainCase(tuple(fastest(link)[0] for link in case.links))
        if self.retune and isinstance(case, LayersCase):
            links = (
                link._replace(case=fastest(link.case)[0])
                if isinstance(link.case, GemmCase | AttentionCase)
                else link
                for link in case.links
            )
            case = LayersCase(tuple(links))
        return model.totals(case)


@dataclass(frozen=True)
class _StudyRun:
    """A Runner's job. One Runner serves one study, so the point and the part are enough to name it."""

    key: str
    study: Study = field(compare=False)
    point: Point = field(compare=False)
    part: int = field(compare=False)

    def run(self, allowance_bytes: float, progress: Progress | None) -> Totals:
        return self.study.evaluate(self.point, self.part, allowance_bytes, progress)

    def inputs(self) -> Any:
        # A user's function may have been edited to give another order at this point alone.
        if any(map(is_function, self.study.schedules.values())):
            with suppress(InputError):
                return Simulation(*self.study.case_at(self.point, self.part)).inputs()
        return self.key


def _as_totals(outcome: Totals | InputError) -> Totals:
    return Totals({}, reason=str(outcome)) if isinstance(outcome, InputError) else outcome


def _named(given: ScheduleLike | None) -> tuple[str, Schedule]:
    given = DEFAULT_SCHEDULE if given is None else given
    schedule = as_schedule(given)
    return given if isinstance(given, str) else str(schedule), schedule


def _labelled(named: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """Each different record by its name, with a number after it if an earlier one has the same."""
    labelled: dict[str, _T] = {}
    for name, record in named:
        if labelled.get(name) != record:
            labelled[f"{name} #{len(labelled) + 1}" if name in labelled else name] = record
    return labelled


def _families(retune: object, schedule: Schedule) -> tuple[str, ...]:
    if retune is True:
        return (DEFAULT_SCHEDULE if isinstance(schedule, Custom) else schedule.family,)
    names = () if retune is False else several(TEXT).parse("retune", retune)
    return tuple("all" if name.strip() == "all" else family_named(name).family for name in names)
