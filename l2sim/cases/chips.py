"""The chip as a run sees it: its usable ways, and the notes that it needs."""

from l2sim.hardware import Soc
from l2sim.schedules.budget import SAFETY_RATIO


def usable_ways(soc: Soc, safe_ratio: float = SAFETY_RATIO) -> int:
    share = {"full": 1.0, "safe": safe_ratio}.get(str(soc.l2_capacity)) or float(soc.l2_capacity)
    return max(1, int(share * soc.l2_ways + 0.5))


def notes_on(soc: Soc) -> list[str]:
    if soc.backed_by_measurements:
        return []
    return [f"No measurement backs the timing constants of {soc.name}: they are assumed."]


def analytic_limits(soc: Soc) -> tuple[str, ...]:
    """Notes on settings of the chip that the analytic engine does not model."""
    notes = []
    if soc.l2_replacement != "lru":
        notes.append(f"The analytic engine assumes LRU, although l2_replacement is {soc.l2_replacement}.")
    if soc.l2_merging == "refetch":
        notes.append(
            "The analytic engine lets cores wait for lines in flight, although l2_merging is refetch."
        )
    return tuple(notes)
