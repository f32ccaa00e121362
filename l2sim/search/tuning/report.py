"""Turns a finished search into the fields of a Ranking, for any kind of work."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from l2sim.base.notes import code_of
from l2sim.hardware import DEFAULT
from l2sim.problems import Kernel
from l2sim.schedules.k_splits import KSplit
from l2sim.search.tuning.baseline import notes_on_copy
from l2sim.search.tuning.causes import cause_of
from l2sim.search.tuning.choices import Choice
from l2sim.search.tuning.goals import C
from l2sim.search.tuning.headroom import order_floor_us, task_floor_us
from l2sim.search.tuning.other_gains import other_gains
from l2sim.search.tuning.ranking import Candidate, gains_over
from l2sim.search.tuning.search import Search
from l2sim.search.tuning.torch_matmul import torch_matmul

BY_BLOCKS = (
    "These times come from the quicker model of L2 (--cache block), so `simulate` may give slightly "
    "different times."
)


def candidate_fields(search: Search[C], case: C, flags: str) -> dict[str, Any]:
    """Return the fields that every Candidate has. `flags` select the case on a command line."""
    result = search.result(case)
    return Choice.of(case, flags, result.block_dim).fields() | {
        "model": result.cache or result.engine,
        "times_us": search.scores[case].times_us,
        "result": result,
        "finalist": case in search.finalists,
    }


def ranking_fields(
    search: Search[Any],
    best: C,
    recipe: C,
    shown: Sequence[C],
    candidate_of: Callable[[C], Candidate],
    given: Kernel | None,
    notes: Sequence[str],
) -> dict[str, Any]:
    """Return the fields that every Ranking has.

    Args:
        search: A finished search that has a baseline.
        best: Its answer.
        recipe: The case in the order that pto-isa's rule gives.
        shown: The cases that the Ranking lists as its candidates.
        candidate_of: Makes the record of one case.
        given: A GEMM's kernel as the user gave it, to which flags are relative. Other work has none.
        notes: What to say after the notes of the answer's own Result.
    """
    baseline = search.baseline
    assert baseline
    if baseline.lone_gemm:
        search.score_under_assumptions([best, baseline, recipe], search.finalists)
    else:
        # Other work has no fast model, so only the two cases that give the gain get every assumption.
        search.score_under_assumptions([best, baseline])
        search.score([recipe], [DEFAULT], search.model)
    candidates = {case: candidate_of(case) for case in dict.fromkeys([*shown, recipe])}
    answer, gemm_fields = candidates[best], {}

    if given and (gemm_baseline := baseline.lone_gemm) and (gemm_best := best.lone_gemm):
        floor_us = order_floor_us(gemm_baseline, search.model.start)
        orders = [candidates[case] for case in shown if candidates[case].kernel == gemm_baseline.kernel]
        # An answer that cuts K in one way leaves the other ways as worth trying as they were for
        # the baseline.
        uncut = gemm_baseline if isinstance(best.schedule, KSplit) else gemm_best
        notes = [*notes, *notes_on_copy(given), uncut.framework.other_kernels(uncut.grid)]
        gemm_fields = {
            "other_gains": tuple(other_gains(search, gemm_best, given)),
            "gemm": gemm_baseline.gemm,
            "origin": gemm_baseline.origin,
            "torch_matmul": torch_matmul(gemm_baseline, search.model, search.runner),
        }
    else:
        floor_us = task_floor_us(baseline, search.model, search.runner)
        orders = [found for case, found in candidates.items() if case.tile_settings == baseline.tile_settings]
        notes = [*notes, BY_BLOCKS if answer.model == "block" else ""]
    # The floor comes from another engine or another chip, so a simulated order can come in just under it.
    floor_us = min(floor_us, *(order.time_us for order in orders))

    board_gains = (0.0,) * len(search.chips.boards)
    if best != baseline:
        board_gains = tuple(gains_over(search.on_boards[baseline], search.on_boards[best]).values())
    return gemm_fields | {
        "recommended": answer,
        "baseline": candidates[baseline],
        "recipe": candidates[recipe],
        "candidates": tuple(sorted((candidates[case] for case in shown), key=attrgetter("time_us"))),
        "board_gains": board_gains,
        "headroom": 1 - floor_us / candidates[baseline].time_us,
        "cause": cause_of(search, best),
        "notes": tuple(dict.fromkeys(filter(None, [*_notes_on_answer(answer), *notes]))),
    }


def _notes_on_answer(answer: Candidate) -> list[str]:
    """Return the notes of the answer's Result, with only the fuller sentence on why it would not build."""
    if not (why_not := answer.why_not_buildable):
        return list(answer.result.notes)
    return [*(note for note in answer.result.notes if code_of(note) != code_of(why_not)), why_not]
