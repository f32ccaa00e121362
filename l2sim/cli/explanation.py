"""Printing the analytic engine's account of a launch."""

from l2sim.cli.output import print_table, say
from l2sim.results import Result
from l2sim.settings.units import format_bytes

_TERMS = {
    "cube": "multiplying",
    "pipeline": "the cube idle although every load hits",
    "misses": "a core's own misses",
    "waiting": "waiting for lines that another core fetches",
    "memory": "the memory's bandwidth",
    "idle": "cores that have finished, or have no tile",
    "launch": "the fixed cost of a launch",
}


def print_explanation(result: Result) -> None:
    """Prints nothing for a result of another engine."""
    explanation = result.explanation
    if explanation is None:
        return
    say()
    say(
        f"{explanation.waves:,} wave{'s' * (explanation.waves != 1)} of tiles. The largest touches "
        f"{format_bytes(explanation.wave_bytes)}, and the kernel has "
        f"{format_bytes(explanation.usable_l2_bytes)} of L2."
    )
    say()
    traffic = (
        (name, *map(format_bytes, (reuse.compulsory_bytes, reuse.capacity_bytes, reuse.working_set_bytes)))
        for name, reuse in explanation.operands.items()
    )
    print_table(("operand", "compulsory reads", "capacity reads", "working set"), traffic)
    say()
    terms = (
        (name, f"{time_us:,.1f}", f"{time_us / result.time_us:.1%}", _TERMS[name])
        for name, time_us in explanation.terms_us.items()
    )
    print_table(("term", "time us", "share", "spent on"), terms, left=(0, 3))
    say()
    bounds = ", ".join(f"{name} {time_us:,.1f}" for name, time_us in explanation.bounds_us.items())
    say(f"Each resource alone would need, in us: {bounds}.")
