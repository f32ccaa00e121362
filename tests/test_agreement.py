"""Medians, noise bands and verdicts."""

from collections import Counter

import numpy as np
import pytest
from internals import Agreement, TimedCandidate, Timing, timings_of_repeats, timings_of_rounds

import l2sim


def judged(predicted_us, timings):
    pairs = enumerate(zip(predicted_us, timings, strict=True))
    trials = (
        TimedCandidate(
            name=str(at),
            predicted_us=predicted,
            predicted_l2_read_hit_rate=0,
            timing=timing,
            is_recipe=at == 2,
        )
        for at, (predicted, timing) in pairs
    )
    return Agreement(l2sim.Gemm(m=1, n=1, k=1), "cold", tuple(trials))


def with_noise(noise, *times_us):
    return [Timing(time_us, noise) for time_us in times_us]


def test_figures_worked_by_hand():
    shape = judged([100, 110, 120, 130], with_noise(0.001, 104, 100, 125, 125.5))
    assert shape.spearman == pytest.approx(1 - 6 * 2 / (4 * 15))
    assert shape.regret == pytest.approx(0.04)
    assert shape.recipe_regret == pytest.approx(0.25)
    # The first two are swapped, and the last two were promised 8% apart but tie.
    assert shape.pairs == {"right": 4, "wrong": 2, "tied": 0}
    assert shape.measured_best == ["1"]


@pytest.mark.parametrize(
    ("predicted", "noise", "measured", "verdict"),
    [
        ([100, 100.2, 100.4], 0.002, [50.3, 50.1, 50], "confirmed"),  # a tie, as predicted
        ([100, 100.2, 100.4], 0.002, [50, 60, 70], "refuted"),  # a gap that the model missed
        ([100, 130, 160], 0.002, [50, 50, 50], "refuted"),  # a gap that is not there
        ([100, 102, 104], 0.2, [50, 51, 52], "too noisy to tell"),
        ([100, 103, 200, 300], 0.05, [107, 100, 200, 300], "too noisy to tell"),  # a loss within the noise
        ([100, 103, 200, 300], 0.005, [107, 100, 200, 300], "refuted"),
        ([100, 103, 200, 300], 0.005, [102, 100, 200, 300], "confirmed"),  # one small swap
        ([100], 0.01, [100], "not measured"),
    ],
)
def test_verdicts(predicted, noise, measured, verdict):
    assert judged(predicted, with_noise(noise, *measured)).verdict == verdict


def test_ties_are_called_ties():
    shape = judged([100, 100, 100], with_noise(0.02, 101, 100, 102))
    assert (shape.spearman, shape.measured_best) == (None, ["1", "0", "2"])
    assert shape.pairs == {"right": 0, "wrong": 0, "tied": 3}


def test_a_slow_round_and_one_outlier_move_nothing():
    true_us = np.array([10, 11, 12, 13, 14.0])
    rounds = np.outer([1, 1.5, 0.9, 1, 1.1], true_us)
    rounds[2, 0] *= 5
    timings = timings_of_rounds(rounds.tolist())
    assert [timing.time_us for timing in timings] == pytest.approx(true_us)
    assert all(timing.noise < 1e-9 < timing.drift for timing in timings)


def test_one_time_has_no_known_noise():
    assert timings_of_repeats([[5.0]]) == [Timing(5.0, None)]


@pytest.mark.parametrize("rounds", [5, 12])
def test_noise_alone_seldom_refutes_a_true_model(rounds):
    """Each band should hold the true median about 95 times in 100."""
    generator, true_us = np.random.default_rng(rounds), np.geomspace(100, 130, 10)
    verdicts, covered = Counter(), []
    for _ in range(100):
        timings = timings_of_rounds((true_us * generator.lognormal(0, 0.03, (rounds, 10))).tolist())
        covered += [
            abs(timing.time_us / true - 1) <= timing.noise
            for timing, true in zip(timings, true_us, strict=True)
        ]
        verdicts[judged(true_us, timings).verdict] += 1
    assert 0.9 <= np.mean(covered) < 1
    assert verdicts["refuted"] <= 2
    assert verdicts["confirmed"] >= 80
