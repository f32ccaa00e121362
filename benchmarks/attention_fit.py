"""Fit attention's five constants to published times of CANN's kernel, and cross-validate by head counts.

    python benchmarks/attention_fit.py FILE.csv

docs/attention.md names the file and has the figures. Each fold leaves out every row with one number of query
heads. Its constants come from the other rows, through the model's slopes at the fit to all of them, and the
rows left out are then simulated in full. It takes about ten minutes on two cores.
"""

import argparse
from dataclasses import replace
from statistics import fmean, median

import numpy as np

import l2sim
from l2sim.readers.attention_times import read_attention_times
from l2sim.running import open_runner
from l2sim.validation.scoring import predict

# key: first guess, step
OF_CHIP = {"vector_pass_bytes_per_cycle": (200, -15), "vector_step_cycles": (200, 80)}
OF_KERNEL = {"task_cycles": (3000, 500), "setup_us": (10, 5)}
GUESSES, STEPS = np.array([*OF_CHIP.values(), *OF_KERNEL.values()], float).T
LEAST, MOST = np.array([16, 0, 0, 0]), np.array([256, 1e4, 1e5, 100])  # 256 B is the documented peak
DECODE_HEADS = (1, 2, 4)
LONGEST_FITTED_US = 2600  # longer rows are dear to simulate, and are fitted only with a batch of one
ROUNDS = 3
_SMALL_ERROR = 0.03


def predicted(rows, values, decode_heads, runner):
    values = values.tolist()
    of_kernel = dict(zip(OF_KERNEL, values[len(OF_CHIP) :], strict=True), decode_heads=decode_heads)
    soc = l2sim.load_soc("910B2", **dict(zip(OF_CHIP, values, strict=False)))
    return predict([replace(row, attention=row.attention.replace(**of_kernel)) for row in rows], runner, soc)


def log_errors(*arguments):
    return np.log1p([row.error for row in predicted(*arguments)])


def best_move(errors, slopes, values):
    """In steps, for the least absolute error, within the bounds. A slight pull keeps it short."""
    low, high = np.sort([(LEAST - values) / STEPS, (MOST - values) / STEPS], axis=0)
    move = np.zeros(len(values))
    for _ in range(200):
        for place, slope in enumerate(slopes.T):
            left = errors + slopes @ move
            weights = 1 / np.maximum(abs(left), _SMALL_ERROR)
            change = ((weights * slope) @ left + 0.1 * move[place]) / (weights @ slope**2 + 0.1)
            move[place] = np.clip(move[place] - change, low[place], high[place])
    return move


def report(title, predictions):
    print(title)
    for phase in ("prefill", "decode"):
        errors = [row.error for row in predictions if phase in row.source]
        if sizes := list(map(abs, errors)):
            print(
                f"  {phase:8}{len(errors):4} rows: mean {fmean(sizes):.1%}, median {median(sizes):.1%}, "
                f"worst {max(errors, key=abs):+.0%}, bias {fmean(errors):+.1%}",
                flush=True,
            )


def shown(values, decode_heads):
    named = zip([*OF_CHIP, *OF_KERNEL], values, strict=True)
    return ", ".join(f"{key} = {value:.3g}" for key, value in named) + f", decode_heads = {decode_heads}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    rows, _ = read_attention_times(parser.parse_args().file, None)
    fitted = [row for row in rows if row.time_us < LONGEST_FITTED_US or row.attention.batch == 1]
    heads = np.array([row.attention.heads for row in fitted])
    with open_runner() as runner:
        values, usual = GUESSES, DECODE_HEADS[1]
        for _ in range(ROUNDS):
            at, errors = values, log_errors(fitted, values, usual, runner)
            nudged = [log_errors(fitted, at + step, usual, runner) for step in np.diag(STEPS)]
            slopes = (np.array(nudged) - errors).T
            values = at + STEPS * best_move(errors, slopes, at)
            print(f"{np.mean(abs(errors)):.2%}, then {shown(values, usual)}", flush=True)
        by_heads = {count: log_errors(fitted, at, count, runner) for count in DECODE_HEADS}

        def fit(kept):
            moves = {count: best_move(own[kept], slopes[kept], at) for count, own in by_heads.items()}
            count = min(moves, key=lambda count: abs(by_heads[count] + slopes @ moves[count])[kept].sum())
            return at + STEPS * moves[count], count

        print(f"All rows: {shown(*fit(heads > 0))}")
        for count, own in by_heads.items():
            decoding = abs(np.expm1(own))[[row.attention.length == 1 for row in fitted]]
            print(f"  with decode_heads = {count}, decoding is off by {decoding.mean():.1%}")
        left_out = []
        for count in sorted(set(heads.tolist())):
            constants = fit(heads != count)
            fold = predicted([row for row in rows if row.attention.heads == count], *constants, runner)
            report(f"Without {count} heads: {shown(*constants)}", fold)
            left_out += fold
    report("Every row, left out", left_out)
    for row in sorted(left_out, key=lambda row: -abs(row.error))[:8]:
        print(f"  {row.error:+.0%}: {row.shape}")


if __name__ == "__main__":
    main()
