"""`l2sim recipe`"""

from typing import Annotated

import l2sim
from l2sim.cli.flags import Json, ProblemFlags, TargetFlags, flag
from l2sim.cli.output import print_json, print_table, say, say_notes
from l2sim.schedules.budget import LARGE_STRIP_BYTES, MAX_WIDTH
from l2sim.settings.units import format_bytes


def recipe(
    problem: ProblemFlags,
    target: TargetFlags,
    width: Annotated[
        int | None, flag("Order", "N", "Check this swizzleCountN in place of the rule's.")
    ] = None,
    json: Json = False,
) -> None:
    """Apply pto-isa's rule for blockDim and swizzleCountN, and check that its kernel would build.

    Example: l2sim recipe -m 4096 -n 16384 -k 16384 --soc 910B4
    """
    gemm = problem.gemm(target.kernel)
    found = l2sim.recipe(gemm, target.soc, kernel=target.kernel, width=width)
    if json:
        print_json(found.to_dict())
        return
    budget = found.budget
    a, b, usable = map(format_bytes, (budget.a_strip_bytes, budget.b_strip_bytes, budget.usable_bytes))
    side = "at least" if budget.b_strip_bytes >= LARGE_STRIP_BYTES else "under"
    element, tiles_n = f"{budget.element_bits / 8:g} B", budget.n // budget.tile_n
    say(f"{gemm} on {target.soc.name}, tile {target.kernel.tile}")
    say()
    say(f"swizzleCountN = {found.swizzle_count_n}, blockDim = {found.block_dim}", style="bold")
    say()
    ratio, fitting, cores = f"{budget.safety_ratio:.2f}", budget.strips_that_fit, target.soc.cores
    steps = [
        ("A strip", f"{budget.tile_m} x {budget.k} x {element}", a),
        ("B strip", f"{budget.tile_n} x {budget.k} x {element}", b),
        ("safety ratio", f"a B strip is {side} {format_bytes(LARGE_STRIP_BYTES)}", ratio),
        ("budget", f"{ratio} x {format_bytes(budget.l2_size_bytes)} of L2", usable),
        ("B strips that fit", f"floor(({usable} - {a}) / {b})", fitting),
        ("width", f"max(1, min({fitting} fit, cap {MAX_WIDTH}, {tiles_n} N tiles))", budget.width),
        ("blockDim", f"min({cores} cores, {found.tiles} tiles)", min(cores, found.tiles)),
    ]
    print_table(("the rule", "", ""), steps, left=(0, 1))
    say()
    say("Upstream's build constraints hold: divisibility, stepKa = stepKb = 4, even K panels, ranges.")
    say_notes(found.warnings, "Warning:")
