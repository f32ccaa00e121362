"""One way to run a problem, the flags that turn one such way into another, and running many at once."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.soc import Soc
from l2sim.results import Result
from l2sim.running.model import Model
from l2sim.running.progress import Progress
from l2sim.running.runner import WORKERS
from l2sim.schedules.schedule import Schedule
from l2sim.settings.fields import Settings
from l2sim.tuning.habits import Habits
from l2sim.tuning.parallel import run_all
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import Kernel

ANALYTIC = "analytic"
_TILE_KEYS = ("tile_m", "tile_n", "tile_k")
_KERNEL_FLAGS = ("split_k", "bypass")


@dataclass(frozen=True)
class Setup:
    gemm: Gemm
    kernel: Kernel
    schedule: Schedule
    habits: Habits = field(default_factory=Habits)

    def case(self, soc: Soc) -> GemmCase:
        return GemmCase.of(self.gemm, soc, self.schedule, self.kernel)

    def with_gemm(self, **changes: object) -> "Setup":
        return replace(self, gemm=self.gemm.replace(**changes))

    def with_kernel(self, **changes: object) -> "Setup":
        return replace(self, kernel=self.kernel.replace(**changes))

    def with_habits(self, **changes: object) -> "Setup":
        return replace(self, habits=self.habits.replace(**changes))

    def with_schedule(self, schedule: Schedule) -> "Setup":
        return replace(self, schedule=schedule)

    def flags_from(self, base: "Setup") -> str:
        """What to append to a command line that gives `base`, to make it give this."""
        words = _long_flags(_changes(base.gemm, self.gemm)) + kernel_flags(base.kernel, self.kernel)
        words += ["--schedule", str(self.schedule)] * (self.schedule != base.schedule)
        # A separate bias implies a bias, which must outlast the pass.
        words += ["--bias"] * (self.gemm.bias and self.habits.separate != base.habits.separate)
        return shlex.join(words + _long_flags(_changes(base.habits, self.habits)))


def kernel_flags(base: Kernel, kernel: Kernel) -> list[str]:
    changes = _changes(base, kernel)
    words = ["--tile", kernel.tile] * (kernel.tile != base.tile)
    words += _long_flags({key: changes[key] for key in _KERNEL_FLAGS if key in changes})
    for key, value in changes.items():
        words += ["--set", f"kernel.{key}={value}"] * (key not in _TILE_KEYS + _KERNEL_FLAGS)
    return words


def _changes(before: Settings, after: Settings) -> dict[str, str]:
    old = before.to_dict()
    return {key: _as_typed(value) for key, value in after.to_dict().items() if value != old[key]}


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return str(value).lower()


def _long_flags(changes: Mapping[str, str]) -> list[str]:
    return [word for key, value in changes.items() for word in (f"--{key.replace('_', '-')}", value)]


@dataclass(frozen=True)
class Runner:
    """Simulates setups on the chip of each assumption, and remembers every result."""

    chips: Mapping[str, Soc]
    engine: str
    cache: str
    start: str
    workers: int | None
    _known: dict[tuple[Setup, str, str], Result | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        WORKERS.parse("workers", self.workers)  # even if nothing is ever run in parallel

    @property
    def soc(self) -> Soc:
        return self.chips[DEFAULT]

    def run(
        self,
        setups: Iterable[Setup],
        assumptions: Sequence[str] = (DEFAULT,),
        engine: str | None = None,
        progress: Progress | None = None,
    ) -> dict[Setup, dict[str, Result]]:
        """The results by assumption. A setup that the chip cannot run is left out."""
        setups, engine = list(dict.fromkeys(setups)), engine or self.engine
        keys = [(setup, name, engine) for setup in setups for name in assumptions]
        new = [key for key in keys if key not in self._known]
        jobs = [partial(self._try, *key) for key in new]
        # The analytic engine holds the GIL, so threads would only slow it.
        workers = 1 if engine == ANALYTIC else self.workers
        self._known.update(zip(new, run_all(jobs, workers, progress), strict=True))
        if progress:
            progress(1, 1)
        found = {
            setup: {name: result for name in assumptions if (result := self._known[setup, name, engine])}
            for setup in setups
        }
        return {setup: results for setup, results in found.items() if len(results) == len(assumptions)}

    def result(self, setup: Setup, progress: Progress | None = None) -> Result:
        """Under the default assumption. Raises InputError if the chip cannot run the setup."""
        key = setup, DEFAULT, self.engine
        self._known[key] = result = self._known.get(key) or self._simulate(*key, progress)
        return result

    def _try(self, setup: Setup, assumption: str, engine: str, progress: Progress) -> Result | None:
        try:
            return self._simulate(setup, assumption, engine, progress)
        except InputError:
            return None

    def _simulate(self, setup: Setup, assumption: str, engine: str, progress: Progress | None) -> Result:
        case = setup.with_kernel(**setup.habits.to_dict()).case(self.chips[assumption])
        return Model(engine, self.cache, self.start).run(case, progress)
