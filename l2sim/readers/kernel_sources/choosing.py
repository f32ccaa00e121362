"""Finds the kernels in a source, and chooses the one that would run the user's problem."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from l2sim.base.errors import InputError
from l2sim.frameworks.upstream import A2, A5
from l2sim.hardware import Soc
from l2sim.problems.dtypes import plain_name
from l2sim.readers.kernel_sources import catlass, cpp, pto_builder, pto_constants, pto_isa, python, tilelang
from l2sim.readers.kernel_sources.reading import Candidate, Reading
from l2sim.readers.kernel_sources.values import Files, Spot

_CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".c", ".cce", ".asc", ".h", ".hpp", ".hh", ".inl")
_MAX_MACROS_TRIED = 16
# The compiler defines these for the cube cores of each family, and CATLASS's build defines the first.
_MACROS = {
    A2: {"CATLASS_ARCH": 2201, "__NPU_ARCH__": 2201, "__CCE_AICORE__": 220, "__DAV_C220_CUBE__": 1},
    A5: {"CATLASS_ARCH": 3510, "__NPU_ARCH__": 3510, "__CCE_AICORE__": 310, "__DAV_C310__": 1},
}
_NO_MATMUL = {
    "C++": (
        "it gives no BlockMmad to a CATLASS kernel, and reaches no TMATMUL of pto-isa's. If another file "
        "has the kernel's tile, name that file"
    ),
    "Python": "it has no T.Kernel that calls T.gemm, T.gemm_v0 or T.mma, and no pto.cube_section",
}


class Chooser:
    """Reads one source for one chip and problem. `given` has the settings of the Gemm that the user gave."""

    def __init__(self, files: Files, path: str, soc: Soc, given: Mapping[str, Any]) -> None:
        self._files, self._path, self._soc, self._given = files, path, soc, given
        suffix = os.path.splitext(path)[1].lower()
        files.text_of(path)
        if suffix != ".py" and suffix not in _CPP_SUFFIXES:
            raise InputError(f"a kernel's source must end in .py, or in {', '.join(_CPP_SUFFIXES)}")
        self._language = "Python" if suffix == ".py" else "C++"
        self._undefined: list[str] = []
        self._unparsed: Spot | None = None

    def readings(self, tries_macros: bool) -> tuple[Reading, Reading]:
        """Return the kernel with the sizes that the source has, and the kernel with those that were given.

        With `tries_macros`, also find the macros that would change the kernel if the build defined them.
        """
        own = self._choose({}, {})
        overrides = dict(self._overrides(own))
        reading = self._choose(overrides, {}) if overrides else own
        if reading.size_fault:
            raise InputError(reading.size_fault)
        if self._unparsed:
            reading.ignored["syntax"] = (
                f"The C++ at {self._unparsed} could not be parsed, and was passed over."
            )
        tested = [name for name in self._undefined if tries_macros and not name.startswith("__")]
        if names := [
            name for name in tested[:_MAX_MACROS_TRIED] if not self._is_same_with(name, reading, overrides)
        ]:
            reading.ignored["macros"] = (
                f"A build that sets {' or '.join(names)} has another kernel. The source is read as it stands."
            )
        return own, reading

    def _is_same_with(self, macro: str, reading: Reading, overrides: Mapping[Spot, int]) -> bool:
        """Return whether defining the macro changes nothing. Defining a header's guard only hides it."""
        try:
            return _essence(self._choose(overrides, {macro: 1})) == _essence(reading)
        except InputError as error:
            return "no matmul was found" in str(error) or "has no value" in str(error)

    def _overrides(self, reading: Reading) -> Iterator[tuple[Spot, int]]:
        """Yield the place at which each given size takes effect: the earliest that sets nothing else."""
        for axis, size in reading.sizes.items():
            value = self._given.get(axis)
            if value is None or value == size.value or not size.trail:
                continue
            others = [each for key, each in reading.sizes.items() if key != axis]
            taken = {
                step.spot
                for each in (*others, *(knob.number for knob in reading.knobs))
                for step in each.trail
            }
            spots = [step.spot for step in size.trail if step.spot not in taken]
            yield (spots[-1] if spots else size.trail[0].spot), value

    def _choose(self, overrides: Mapping[Spot, int], macros: Mapping[str, int]) -> Reading:
        readings, errors = [], []
        for candidate in self._candidates(overrides, macros):
            try:
                readings.append(candidate())
            except InputError as error:
                errors.append(error)
        if not readings:
            raise errors[0] if errors else InputError(f"no matmul was found: {_NO_MATMUL[self._language]}")
        best = max(map(self._likeness, readings))
        chosen, *others = (each for each in readings if self._likeness(each) == best)
        if rivals := [each for each in others if _essence(each) != _essence(chosen)]:
            count = len({repr(_essence(each)) for each in rivals}) + 1
            guard = next((each for each in chosen.guards if each not in rivals[0].guards), None)
            guard = guard or next(iter(chosen.guards[-1:]), None)
            choice = (
                f"chooses among {count} kernels at run time, by {guard}" if guard else f"has {count} kernels"
            )
            chosen.ignored["other kernels"] = f"The source {choice}. The first is read."
        for other in (each for each in readings if _essence(each) != _essence(chosen)):
            is_other_type = other.problem["dtype"] != chosen.problem["dtype"]
            for spot in (step.spot for knob in other.knobs for step in knob.number.trail):
                chosen.shared[spot] = chosen.shared.get(spot, False) or (
                    is_other_type and other.spot != chosen.spot
                )
        if errors:
            chosen.ignored["unread kernel"] = f"The source has another kernel, but {errors[0]}."
        return chosen

    def _likeness(self, reading: Reading) -> tuple[int, bool]:
        """Return how many of the given settings the kernel has, and whether it suits the chip."""
        has = reading.problem | {axis: size.value for axis, size in reading.sizes.items()}
        matches = sum(plain_name(value) == str(has.get(key)).lower() for key, value in self._given.items())
        return matches, reading.family in (None, self._soc.family)

    def _candidates(self, overrides: Mapping[Spot, int], macros: Mapping[str, int]) -> list[Candidate]:
        try:
            return (
                self._in_python(overrides) if self._language == "Python" else self._in_cpp(overrides, macros)
            )
        except (RecursionError, MemoryError):
            raise InputError("it is nested too deeply to be followed") from None

    def _in_python(self, overrides: Mapping[Spot, int]) -> list[Candidate]:
        def kernels_in(source: python.Follower) -> list[Candidate]:
            return tilelang.kernels_in(source) + pto_builder.kernels_in(source)

        source = python.Follower(self._files, self._path, overrides)
        source.follow(kernels_in)
        if not kernels_in(source) and b"triton" in self._files.text_of(self._path):
            raise InputError("it is a Triton kernel; capture it in Python with l2sim.from_triton")
        names = [*(call.keywords for call in source.calls), *(scope.names for scope in source.scopes)]
        return kernels_in(source) or pto_constants.kernels_in(names)

    def _in_cpp(self, overrides: Mapping[Spot, int], macros: Mapping[str, int]) -> list[Candidate]:
        for family in sorted(_MACROS, key=lambda each: each != self._soc.family):
            unit, undefined = cpp.preprocessed(
                self._files, self._path, {"__DAV_CUBE__": 1, **_MACROS[family], **macros}
            )
            source = cpp.Follower(unit, self._run_time_values(), overrides)
            source.follow()
            error = unit.first_gap()
            if not unit.is_balanced:
                raise InputError("its braces do not match, so it is cut short or is not C++")
            if not macros:
                self._undefined, self._unparsed = undefined, error
            if found := catlass.kernels_in(source) + pto_isa.kernels_in(source):
                return found
        if error:
            raise InputError(f"no matmul was found, and the C++ cannot be parsed at {error}")
        if b"TMATMUL" in (unit.root.text or b""):
            return []
        constants = [event for event in source.events if event.kind == cpp.CONSTANT]
        return pto_constants.kernels_in(
            {event.name: event.value for event in constants if event.entry in (entry, "")}
            for entry in dict.fromkeys(event.entry for event in constants)
        )

    def _run_time_values(self) -> dict[str, int]:
        """Return what the host's variables would hold, under their names in CATLASS's examples."""
        given, values = self._given, {"GetCoreNumAic": self._soc.cores}
        groups = given.get("group_rows") or given.get("group_depths") or ()
        sizes = {"m": sum(given.get("group_rows", ())), "k": sum(given.get("group_depths", ()))}
        for axis in "mnk":
            if size := given.get(axis) or sizes.get(axis):
                values |= {axis: size, axis.upper(): size}
        return values | dict.fromkeys(
            ("problemCount", "groupCount", "batchCount"), len(groups) or given.get("batch", 1)
        )


def _essence(reading: Reading) -> tuple[object, ...]:
    """Return all that decides the time of a kernel."""
    sizes = {axis: size.value for axis, size in reading.sizes.items()}
    return (
        reading.problem,
        sizes,
        reading.settings,
        str(reading.schedule),
        sorted(reading.ignored.keys() & {"padding", "order", "L1 residency"}),
    )
