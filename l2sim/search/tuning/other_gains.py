"""Tries simple changes beside a GEMM's order: padding, another layout, a deeper tile, bypass and split-K."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from l2sim.hardware import DEFAULT
from l2sim.problems import Kernel, align
from l2sim.problems.gemm import LAYOUT_WORDS, MAX_EXTENT
from l2sim.problems.kernel import staged
from l2sim.schedules.plan import count_tiles
from l2sim.search.tuning.flags import flags_of
from l2sim.search.tuning.ranking import OtherGain, first_of_each
from l2sim.search.tuning.search import Search
from l2sim.search.tuning.tile_limits import copies_of, extents, fits
from l2sim.workloads.gemm import GemmCase

_WORTH_MENTIONING = 0.05  # A change must save this share of the answer's time.
_PROMISING = 0.03  # A change is simulated only if the analytic engine says that it saves this share.
_MOST_SIMULATED = 3


def padded(case: GemmCase, operands: Sequence[str]) -> GemmCase:
    """Return the case with these operands' pitches raised to the next whole line that has no conflicts."""
    soc, copies, pitches = case.soc, copies_of(case.gemm, case.kernel, case.soc), {}
    for name in operands:
        pitch_bytes = align(copies[name].pitch_bytes, soc.line_size_bytes)
        if name != "c" and soc.conflict_pitch_bytes and pitch_bytes % soc.conflict_pitch_bytes == 0:
            pitch_bytes += soc.line_size_bytes
        if pitch_bytes != copies[name].pitch_bytes:
            pitches[f"ld{name}"] = min(MAX_EXTENT, pitch_bytes * 8 // case.gemm.bits_of(name))
    return case.with_gemm(**pitches)


def other_storage(operand: str) -> list[dict[str, object]]:
    """Return the settings of a Gemm that store this operand densely, once for each layout."""
    layouts = {"a": ("mk", "km"), "b": ("nk", "kn", "nz"), "c": ()}[operand]
    dense: dict[str, object] = {f"ld{operand}": None}
    return [dense | {f"{operand}_layout": layout} for layout in layouts] or [dense]


def other_gains(search: Search[GemmCase], best: GemmCase, given: Kernel) -> list[OtherGain]:
    """Return the changes to `best` that each save much more, the best first. Flags are relative to `given`.

    A change that would need another kernel is left out.
    """
    assert search.baseline
    changes = {
        case: (kind, words)
        for kind, words, case in ([] if best.operator else _changes(best))
        if case != best and not case.faults_beyond(best)
    }
    estimates_us = search.estimates_us([best, *changes], skip_failures=True)
    limit_us = estimates_us.pop(best) * (1 - _PROMISING)
    ranked = sorted(estimates_us, key=estimates_us.__getitem__)
    best_of_kind = first_of_each(ranked, lambda case: changes[case][0]).values()
    promising = [case for case in best_of_kind if estimates_us[case] <= limit_us][:_MOST_SIMULATED]

    times = search.times(promising, [DEFAULT], search.model, skip_failures=True)
    best_us, baseline_us = (search.finalists[case][DEFAULT] for case in (best, search.baseline))
    gains = [
        OtherGain(
            change=changes[case][1],
            flags=flags_of(case, given, best.gemm),
            gain=1 - times_us[DEFAULT] / baseline_us,
            time_us=times_us[DEFAULT],
            buildable=not case.build_faults(),
            lines=tuple(line for line in case.code().lines if line not in best.code().lines),
        )
        for case, times_us in times.items()
        if times_us[DEFAULT] <= best_us * (1 - _WORTH_MENTIONING)
    ]
    return sorted(gains, key=lambda other: other.time_us)


def _changes(case: GemmCase) -> Iterator[tuple[str, str, GemmCase]]:
    """Yield each change as its kind, the words that describe it, and the changed case."""
    gemm, kernel, soc = case.gemm, case.kernel, case.soc
    strided = [name for name, copy in copies_of(gemm, kernel, soc).items() if copy.strided]
    yield "pitch", "Padding the rows", padded(case, strided)
    for name in "ab":
        for way in other_storage(name):
            if (layout := way[f"{name}_layout"]) != getattr(gemm, f"{name}_layout"):
                change = f"Storing {name.upper()} {LAYOUT_WORDS[str(layout)]}"
                yield f"layout of {name}", change, case.with_gemm(**way)
    rows = min(kernel.tile_m, align(extents(gemm)[0], soc.cube_edge))
    for columns in (kernel.tile_n, align(kernel.tile_n // 2 or 1, soc.cube_edge)):
        deeper = case.framework.with_steps(kernel.replace(tile=(rows, columns, 2 * kernel.tile_k)))
        if kernel.tile_k < extents(gemm)[1] and fits(gemm, deeper, soc):
            yield "tile", "A deeper tile", replace(case, kernel=staged(gemm, deeper, soc))
    for name in "abc" if soc.l2_bypass else "":
        skipping = sorted({*kernel.bypass, name})
        yield "bypass", f"Letting {name.upper()} bypass L2", case.with_kernel(bypass=skipping)
    # CATLASS can build split-K, but only as another kernel, so its faults alone would not rule that out.
    if (
        kernel.split_k == 1
        and "split_k" not in case.framework.limits
        and count_tiles(gemm, kernel) < soc.cores
    ):
        yield "split", "Splitting K over the idle cores", case.with_kernel(split_k="auto")
