"""Edits the numbers of a source so that it becomes another kernel, and writes the edits as a unified diff.

A number may be written in several places: `Swizzle<WIDTH>`, after `WIDTH = 3`, has it in two. The edit goes
to the last of them that sets nothing else. The edited source is then read again, and must be the kernel that
was asked for.
"""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable, replacing
from l2sim.base.files.text import PathLike, keeping
from l2sim.frameworks.catlass.example import Example
from l2sim.frameworks.defaults import framework_of
from l2sim.frameworks.framework import as_bands
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import sub_tile
from l2sim.readers.kernel_sources.reading import Knob, Reading
from l2sim.readers.kernel_sources.values import Files, Number, Spot, Step
from l2sim.schedules.bands import MGroup, NGroup
from l2sim.schedules.k_splits import KSplit
from l2sim.schedules.schedule import Grid, Schedule

_MUST_BE_READ = ("order", "L0 tile")  # A patch may not add either of these to what is ignored.
_STAGES = ("a_buffers", "b_buffers", "l0a_buffers", "l0b_buffers")
# If the advice differs from a source in one of these settings, holding this axis of the search prevents that.
_AXES = {**dict.fromkeys(_STAGES, "buffers"), "l0_depth": "tile_k", "split_k": "split_k"}


class Setup(NamedTuple):
    """A problem, with the kernel, the order and the chip that run it. `ignored` is as in a Reading."""

    gemm: Gemm
    kernel: Kernel
    schedule: Schedule
    soc: Soc
    ignored: Collection[str] = ()

    @property
    def grid(self) -> Grid:
        return Grid.largest(self.gemm, self.kernel, self.soc)

    @property
    def order(self) -> Schedule:
        """The order with every parameter spelt out, in the form that a swizzle has."""
        return as_bands(self.grid, self.schedule.resolve(self.grid))

    def settings(self) -> dict[str, Any]:
        """Return what makes this kernel what it is, in a form in which equal kernels have equal values."""
        kernel = self.kernel
        settings = kernel.to_dict() | dict(zip(_STAGES, (*kernel.l1_stages, *kernel.l0_stages), strict=True))
        settings |= dict(zip(("l0_m", "l0_n"), sub_tile(self.gemm, kernel, self.soc), strict=True))
        settings |= {"l0_depth": kernel.step_depth, "block_dim": kernel.block_dim or self.soc.cores}
        redundant = ("name", "buffers", "l0_buffers", "acc_wall")
        return {"order": str(self.order)} | {key: settings[key] for key in settings if key not in redundant}

    def targets(self) -> dict[str, Any]:
        """Return the value that each kind of Knob has in this kernel."""
        kernel, order = self.kernel, self.order
        values = self.settings() | (order.to_dict() if order.family != "custom" else {})
        values |= dict.fromkeys(("buffers", "stages"), max(kernel.l1_stages))
        values |= {"singleCoreM": values.get("core_m"), "singleCoreN": values.get("core_n")}
        for operand, depth in (("a", kernel.a_depth), ("b", kernel.b_depth)):
            values |= {f"{operand}_depth": depth, f"{operand}_steps": depth // kernel.step_depth}
        if isinstance(order, NGroup | MGroup):
            is_plain = order == NGroup(self.grid.tiles_n)
            values |= {"direction": int(isinstance(order, NGroup)), "swizzle": int(not is_plain)}
        return values


@dataclass(frozen=True)
class Patch:
    """The edits that turn a source into another kernel.

    Attributes:
        diff: A unified diff, in the source's own encoding. It is empty if there is nothing to change.
        folder: The folder in which `git apply` or `patch -p1` applies it.
        changes: Each edit in words, such as "line 12 of matmul.cpp: 3 becomes 4".
        lines: The new text of each line that changes.
        notes: What to check after applying it.
    """

    diff: bytes = b""
    folder: str = "."
    changes: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    _sources: tuple[str, ...] = field(default=(), repr=False)

    def save(self, path: PathLike) -> None:
        """Write the diff. Raises InputError if the path is a source, or another file of the user's."""
        with keeping(*self._sources):
            check_writable(path)
            with replacing(path) as scratch:
                scratch.write_bytes(self.diff)


def patch_for(
    files: Files, reading: Reading, current: Setup, wanted: Setup, read_again: Callable[[Files], Setup]
) -> Patch:
    """Return the patch that turns `current`, which is the kernel of `reading`, into `wanted`."""

    def differences(edits: Mapping[Spot, str]) -> dict[str, tuple[Any, Any]]:
        found = read_again(files.edited(edits)) if edits else current
        has, needs = found.settings(), wanted.settings()
        for key in _MUST_BE_READ:
            if key in found.ignored and key not in current.ignored:
                has[key], needs[key] = "one that l2sim cannot read", needs.get(key, "the L1 tile")
        if "l0_depth" not in reading.settings:
            del needs["l0_depth"]
        return {key: (has[key], value) for key, value in needs.items() if has[key] != value}

    if not differences({}):
        return Patch()
    editor = _Editor(reading, current.targets(), wanted.targets())
    edits = editor.edits()
    if left := differences(edits):
        raise _needs_another_kernel(left, current, wanted)
    # An expression such as `L1TileShape::M` or `K_L1 // 4` may follow the other edits by itself.
    for spot in [spot for spot in edits if files.at(spot) and not files.at(spot).isalnum()]:
        fewer = {key: text for key, text in edits.items() if key != spot}
        try:
            edits = edits if differences(fewer) else fewer
        except InputError:
            continue
    notes = list(dict.fromkeys(note for spot, note in editor.notes.items() if spot in edits))
    if reading.caution and (reading.framework != "catlass" or wanted.kernel.tile != current.kernel.tile):
        notes.append(reading.caution)
    changes = [
        f"{spot}: {files.at(spot)} becomes {text}"
        if files.at(spot)
        else f"{spot} gains `{text.strip(', ').strip()}`"
        for spot, text in sorted(edits.items())
    ]
    edited = files.edited(edits)
    lines = (
        line[1:].strip()
        for path, text in files.texts.items()
        for line in difflib.unified_diff(
            text.decode().splitlines(), edited.texts[path].decode().splitlines(), n=0
        )
        if line.startswith("+") and not line.startswith("+++ ")
    )
    return Patch(*_diff(files, edited), tuple(changes), tuple(lines), tuple(notes), tuple(files.texts))


def _needs_another_kernel(
    differences: Mapping[str, tuple[Any, Any]], current: Setup, wanted: Setup
) -> InputError:
    key, (has, needs) = next(iter(differences.items()))
    framework = framework_of(wanted.gemm, wanted.kernel, wanted.soc, wanted.schedule)
    start = framework.title
    if isinstance(framework, Example) and wanted.kernel.split_k != 1 and framework.split_k_folder:
        start = f"CATLASS's example {framework.split_k_folder}"
    elif wanted.kernel.framework == "pto-isa":
        start = "pto-isa's kernels/python/gemm"
    held = (
        f"--vary {axis}={getattr(current.kernel, axis)}"
        for name, axis in _AXES.items()
        if name in differences
    )
    flags = list(dict.fromkeys(held))
    if "order" in differences and any(isinstance(each.schedule, KSplit) for each in (current, wanted)):
        families = current.schedule.family if isinstance(current.schedule, KSplit) else "n-group,m-group"
        flags.append(f"--schedules {families} (and leaving out any --schedule)")
    elif "order" in differences:
        flags = []
    if flags:
        start += f", or keep to this kernel by adding {' '.join(flags)}"
    return InputError(
        f"the advice needs another kernel, because its {key} is {needs}, and editing the source's numbers "
        f"can only give {has}; start from {start}"
    )


class _Editor:
    """Chooses the place and the text of each edit. `notes` has what to say of an edit, under its place."""

    def __init__(self, reading: Reading, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        self._shared, self._after = reading.shared, after
        self.notes: dict[Spot, str] = {}
        self._values: list[tuple[Knob, Any]] = [
            (Knob(axis, size), size.value) for axis, size in reading.sizes.items()
        ]
        for knob in reading.knobs:
            is_changed = after.get(knob.key) not in (None, before.get(knob.key))
            self._values.append((knob, after[knob.key] if is_changed else knob.number.value))

    def edits(self) -> dict[Spot, str]:
        texts: dict[Step, str] = {}
        for knob, value in self._values:
            if value != knob.number.value and knob.number.trail:
                step = self._place(knob, value)
                if self._shared.get(step.spot):
                    raise InputError(
                        f"{knob.key} on {step.spot} also sets a kernel for another type; give each its own"
                    )
                if step.spot in self._shared:
                    self.notes[step.spot] = "The change also applies to the source's other kernels."
                for earlier in step.after:
                    texts.setdefault(earlier.trail[0], self._text(earlier.trail[0], earlier.value))
                texts[step] = self._text(step, value)
        edits: dict[Spot, str] = {}
        # Several arguments that were left out are added at one place.
        for step in sorted(texts, key=lambda each: len(each.after)):
            is_added = step.spot.start == step.spot.end
            edits[step.spot] = edits.get(step.spot, "") * is_added + texts[step]
        return edits

    def _text(self, step: Step, value: Any) -> str:
        is_cpp = not step.spot.file.lower().endswith(".py")
        return step.form.format(str(value).lower() if is_cpp else value, **self._after)

    def _place(self, knob: Knob, value: Any) -> Step:
        """Return the last place in the number's trail at which an edit changes nothing else."""
        trail = knob.number.trail
        for index, (step, source) in enumerate(pairwise(trail)):
            rival = next(
                (
                    other
                    for other, its in self._values
                    if its != value and source.spot in _spots(other.number)
                ),
                None,
            )
            allies = {spot for other, its in self._values if its == value for spot in _spots(other.number)}
            others = step.references - allies
            is_followed = not knob.is_local and (step.is_followed or index == 0)
            if rival and is_followed and (index == 0 or others - _spots(rival.number)):
                raise InputError(
                    f"{step.name} on {step.spot} sets both {knob.key} and {rival.key}, which must now "
                    "differ; give each a constant of its own"
                )
            joins_others = source.spot in self._shared and step.spot not in self._shared
            if rival or (others and not is_followed) or (joins_others and (knob.is_local or index)):
                shared = f"is also used on {min(others)}" if others else "also sets something else"
                self.notes[step.spot] = f"{step.name} {shared}, so it keeps its value."
                return step
        return trail[-1]


def _spots(number: Number) -> set[Spot]:
    return {step.spot for step in number.trail}


def _diff(before: Files, after: Files) -> tuple[bytes, str]:
    """Return the diff and the folder that it applies in: the present one, if all the files are under it."""
    changed = {
        path: os.path.realpath(path) for path in before.texts if before.texts[path] != after.texts[path]
    }
    folder = os.path.commonpath([os.path.dirname(path) for path in changed.values()])
    is_below = os.path.commonpath([folder, here := os.path.realpath(".")]) == here
    lines: list[bytes] = []
    for path, real in changed.items():
        if (encoding := before.encodings[path]).startswith(("utf-16", "utf-32")):
            raise InputError(
                f"it is in {encoding.upper()}, which git and patch cannot edit; save it as UTF-8"
            )
        name = os.fsencode(os.path.relpath(real, here if is_below else folder))
        old, new = (
            re.findall(rb"[^\n]*\n|[^\n]+", each.texts[path].decode().encode(encoding))
            for each in (before, after)
        )
        lines += _terminated(
            difflib.diff_bytes(difflib.unified_diff, old, new, _quoted(b"a/" + name), _quoted(b"b/" + name))
        )
    return b"".join(lines), "." if is_below else folder


def _terminated(lines: Iterator[bytes]) -> Iterator[bytes]:
    return (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _quoted(name: bytes) -> bytes:
    """Return a file's name as git writes it in a diff, which patch reads too."""
    escaped = re.sub(rb'[\x00-\x1f"\\]', lambda match: b"\\%03o" % match[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)
