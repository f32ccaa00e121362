"""Checks of the size, shape and alignment of the copies between memory and the cores."""

from collections.abc import Iterable

from l2sim.advice.checks import Subject, Suspicion, Verdict, named
from l2sim.cases.gemm import GemmCase
from l2sim.program.passes import OPERAND_INDEX
from l2sim.program.tensors import tensors_of
from l2sim.settings.units import KIB, format_bytes
from l2sim.tuning import tiles
from l2sim.workload.arithmetic import align
from l2sim.workload.gemm import MAX_EXTENT
from l2sim.workload.kernel import Kernel

FULL_SPEED_COPY_BYTES = 16 * KIB  # Huawei's guideline for one transfer


def small_copies(subject: Subject) -> Verdict:
    gemm, soc, major = subject.gemm, subject.soc, subject.major_inputs

    def small(kernel: Kernel) -> dict[str, int]:
        copies = tiles.copies_of(gemm, kernel, soc)
        return {name: size for name in major if (size := copies[name].size_bytes) < FULL_SPEED_COPY_BYTES}

    if not (found := small(subject.kernel)):
        return f"Loads move {_listed({name: subject.copies[name].size_bytes for name in major})} at a time."
    return Suspicion(
        f"Loads move only {_listed(found)} at a time; {format_bytes(FULL_SPEED_COPY_BYTES)} is the least "
        "that reaches full bandwidth.",
        "Load larger panels.",
        subject.nearest_tiles(lambda kernel: not small(kernel)),
    )


def _listed(sizes_bytes: dict[str, int]) -> str:
    return " and ".join(f"{format_bytes(size)} of {name.upper()}" for name, size in sizes_bytes.items())


def row_copies(subject: Subject) -> Verdict:
    case, soc = subject.case, subject.soc

    def too_long(fix: GemmCase) -> list[str]:
        copies = tiles.copies_of(fix.gemm, fix.kernel, soc).items()
        return [
            name for name, copy in copies if copy.strided and copy.pitch_elements > soc.max_pitch_elements
        ]

    looped = [name for name in "ab" if name in case.kernel.row_copies and subject.copies[name].strided]
    long = too_long(case)
    if not looped and not long:
        return "One instruction copies each panel."
    faults, remedies = [], []
    if looped:
        faults.append(f"The kernel copies {named(looped)} one row at a time.")
        remedies.append("Copy each panel with one strided instruction.")
        case = case.with_kernel(row_copies=())
    fixes = [case]
    if long:
        faults.append(
            f"The row pitch of {named(long)} passes the {soc.max_pitch_elements:,} elements that one "
            "instruction can span, so rows are copied one by one."
        )
        remedies.append("Store long matrices so that the pitch is shorter.")
        for name in long:
            fixes += [fix.with_gemm(**way) for fix in fixes for way in _other_storage(name)]
        fewest = min(len(too_long(fix)) for fix in fixes)
        fixes = [fix for fix in fixes if len(too_long(fix)) == fewest]
    priced = soc.row_copy_cycles > 0 and long != ["c"]
    blind_spot = "" if priced else "The model has no cost for the extra instructions."
    return Suspicion(" ".join(faults), " ".join(remedies), fixes, blind_spot)


def _other_storage(operand: str) -> list[dict[str, object]]:
    layouts = {"a": ("mk", "km"), "b": ("nk", "kn", "nz"), "c": ()}[operand]
    dense: dict[str, object] = {f"ld{operand}": None}
    return [dense | {f"{operand}_layout": layout} for layout in layouts] or [dense]


def short_rows(subject: Subject) -> Verdict:
    gemm, soc = subject.gemm, subject.soc
    line = format_bytes(soc.line_size_bytes)
    if not (short := tiles.short_rows(gemm, subject.kernel, soc)):
        return f"Every load reads runs of at least a line ({line}), or one whole block."
    fixes = subject.nearest_tiles(lambda kernel: not tiles.short_rows(gemm, kernel, soc))
    # No tile that fits L0C has long rows both ways when A and B both lie across K.
    for name in short:
        if getattr(gemm, f"{name}_layout")[0] == "k":
            fixes += [subject.case.with_gemm(**way) for way in _other_storage(name)]
    return Suspicion(
        f"Loads read rows of {_listed(short)}, but a request costs as much as a whole line ({line}).",
        "Lengthen the side that lies along memory.",
        fixes,
    )


def alignment(subject: Subject) -> Verdict:
    line = subject.soc.line_size_bytes
    copies = {name: copy for name, copy in subject.copies.items() if copy.strided}
    pitches = [name for name, copy in copies.items() if copy.pitch_bytes % line]
    offsets = [name for name in OPERAND_INDEX if subject.kernel.offset_of(name) % line]
    starts = _misaligned_starts(subject, subject.kernel, set(copies) - set(pitches))
    if not (pitches or offsets or starts):
        return f"Pitches and starts are aligned to {line} B."
    faults = [f"The row pitch of {name.upper()} is {copies[name].pitch_bytes:,} B." for name in pitches]
    fixes, unseen = [subject.case], []
    if offsets:
        faults.append(f"The address of {named(offsets)} is off a boundary.")
        unseen.append("a tensor's offset costs only the extra lines that it touches")
    if starts:
        faults.append(f"The tile cuts {named(starts)} in the middle of lines.")
        fixes = subject.nearest_tiles(lambda kernel: not _misaligned_starts(subject, kernel, starts)) or fixes
    if "c" in pitches + starts:
        unseen.append("a store costs the same at any alignment")
    return Suspicion(
        " ".join(faults),
        f"Align to {line} B.",
        [_padded(subject, fix.with_kernel(offsets=(0, 0, 0)), pitches) for fix in fixes],
        f"In the model, {', and '.join(unseen)}." if unseen else "",
    )


def _misaligned_starts(subject: Subject, kernel: Kernel, operands: Iterable[str]) -> list[str]:
    """Those whose rows neither divide a line nor are whole lines, so that copies straddle lines."""
    line, tensors = subject.soc.line_size_bytes, tensors_of(subject.gemm, 1)
    copies = tiles.copies_of(subject.gemm, kernel, subject.soc)

    def is_cut(name: str) -> bool:
        tensor = tensors[OPERAND_INDEX[name]]
        return bool(copies[name].row_bytes < tensor.rectangle(0, tensor.length, 0, tensor.depth).row_bytes)

    return [
        name
        for name in sorted(operands)
        if is_cut(name) and copies[name].row_bytes % line and line % copies[name].row_bytes
    ]


def pitch_conflict(subject: Subject) -> Verdict:
    period = subject.soc.conflict_pitch_bytes
    if not period:
        return "No pitch is known to slow this chip."
    found = [
        name for name in "ab" if (copy := subject.copies[name]).strided and copy.pitch_bytes % period == 0
    ]
    if not found:
        return f"No load's pitch is a multiple of {format_bytes(period)}."
    return Suspicion(
        f"The row pitch of {named(found)} is a multiple of {format_bytes(period)}, which slows loads.",
        "Pad each row by one line.",
        [_padded(subject, subject.case, found)],
    )


def _padded(subject: Subject, case: GemmCase, operands: list[str]) -> GemmCase:
    """Each operand's pitch raised to the next whole line at which loads do not conflict."""
    soc, pitches = subject.soc, {}
    for name in operands:
        pitch_bytes = align(subject.copies[name].pitch_bytes, soc.line_size_bytes)
        if name != "c" and soc.conflict_pitch_bytes and pitch_bytes % soc.conflict_pitch_bytes == 0:
            pitch_bytes += soc.line_size_bytes
        bits = case.gemm.output_bits if name == "c" else case.gemm.input_bits
        pitches[f"ld{name}"] = min(MAX_EXTENT, pitch_bytes * 8 // bits)
    return case.with_gemm(**pitches)
