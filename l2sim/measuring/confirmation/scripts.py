"""This module hands candidates to their framework's timing program: pto-isa's runner, or mstuner_catlass.

`with_program_labels` first gives each row that a program can time a cell in that program's column. The
functions that take "labelled rows" go by those cells. One script serves only one program.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from l2sim.base.errors import InputError
from l2sim.base.files.text import PathLike
from l2sim.measuring.confirmation.mstuner import Mstuner
from l2sim.measuring.confirmation.pto_isa import PtoIsaRunner
from l2sim.measuring.confirmation.timing_program import TimingProgram
from l2sim.problems import Kernel
from l2sim.readers.measurements import Measurement
from l2sim.schedules.bands import NGroup
from l2sim.workloads.gemm import GemmCase

# The key is the name of a kernel's framework.
_PROGRAMS: dict[str | None, TimingProgram] = {"pto-isa": PtoIsaRunner(), "catlass": Mstuner()}


def start_of_program(kernel: Kernel) -> str | None:
    """Return what L2 holds when this kernel's timing program runs it, or None if it has no such program."""
    program = _PROGRAMS.get(kernel.framework)
    return program.start if program else None


def with_program_labels(row: Measurement, case: GemmCase) -> Measurement:
    """Return the row with a label for its width, and one for its timing program if that can time it."""
    labels = dict(row.labels)
    if isinstance(case.schedule, NGroup) and case.schedule.zigzag and case.schedule.width:
        labels["width"] = case.schedule.width
    if (program := _PROGRAMS.get(case.kernel.framework)) and not program.why_not(case):
        labels[program.column] = program.label(case)
    return replace(row, labels=labels)


def _program_of(rows: Sequence[Measurement]) -> TimingProgram | None:
    """Return the first program that can time any of these labelled rows."""
    for program in _PROGRAMS.values():
        if any(program.column in row.labels for row in rows):
            return program
    return None


def _why_left_out(case: GemmCase) -> str:
    """Return a sentence that says why the script does not time this case."""
    if not (program := _PROGRAMS.get(case.kernel.framework)):
        return f"The kernel {case.kernel.name} has no timing program; give --kernel pto or --kernel catlass."
    return program.why_not(case) or (f"That candidate needs {program.title}, so write it to a separate file.")


def notes_on_program(rows: Sequence[Measurement], cases: Sequence[GemmCase], has_script: bool) -> list[str]:
    """Return notes on how to time these labelled rows, and on why the script leaves any out."""
    if not (program := _program_of(rows)):
        return []
    notes = [] if has_script else [program.note_without_script]
    if has_script and any(row.start != program.start for row in rows):
        notes.append(
            f"{program.title} times each launch from a {program.start} start, but this file has another "
            f"start. To match the program, write the file with --start {program.start}."
        )
    left_out = defaultdict(list)
    for row, case in zip(rows, cases, strict=True):
        if has_script and program.column not in row.labels:
            left_out[_why_left_out(case)].append(row)
    for reason, (first, *others) in left_out.items():
        more = f", and {len(others)} more for the same reason" if others else ""
        candidate = f"{first.schedule} with tile {first.kernel.tile} on {first.gemm}"
        notes.append(f"The script leaves out {candidate}{more}. {reason}")
    return notes


def script_text(
    rows: Sequence[Measurement], cases: Sequence[GemmCase], script: PathLike, candidates: PathLike
) -> str:
    """Return the script for these labelled rows. Raise InputError if no program can time any of them."""
    if not (program := _program_of(rows)):
        raise InputError(f"the script would time none of the candidates. {_why_left_out(cases[0])}")
    timed = [case for row, case in zip(rows, cases, strict=True) if program.column in row.labels]
    return program.script(timed, script, candidates)
