"""The tile search's oracle: every point of a small space, simulated through the public interface."""

from itertools import product

import l2sim


def every_time(gemm, soc, vary, assumptions=("default",)):
    """For each kernel that fits and each width, its time under each assumption."""
    found = []
    for values in product(*vary.values()):
        kernel = l2sim.load_kernel(**dict(zip(vary, values, strict=True)))
        for width in range(1, -(-gemm.n // kernel.tile_n) + 1):
            schedule = f"n-group:width={width}"
            try:
                runs = [
                    l2sim.simulate(gemm, soc, schedule, kernel=kernel, assume=name) for name in assumptions
                ]
            except l2sim.InputError:
                break
            found.append({name: run.time_us for name, run in zip(assumptions, runs, strict=True)})
    return found


def shortfall(ranking, exhaustive):
    """How much more the search's answer can lose than the point that the same rule picks from them all."""
    recipe = ranking.recipe.times_us
    best = {name: min(times[name] for times in [recipe, *exhaustive]) for name in recipe}

    def worst_ratio(times):
        return max(times[name] / best[name] for name in best)

    safe = [times for times in exhaustive if all(times[name] <= 1.01 * recipe[name] for name in recipe)]
    return worst_ratio(ranking.recommended.times_us) / min(map(worst_ratio, [recipe, *safe])) - 1
