"""From repeated times to a median and its noise band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_ROUNDS = 5
_CONFIDENCE = 0.95
_SIGMAS_PER_MAD = 1.4826
_MEDIAN_INEFFICIENCY = 1.2533  # the standard error of a median, over that of a mean
_ENOUGH_TO_SEE_DRIFT = 5


class Timing(NamedTuple):
    """`noise` is half the 95% interval of the median, and `drift` the spread of whole rounds: both shares."""

    time_us: float
    noise: float | None
    drift: float = 0.0


def timings_of_rounds(rounds_us: Sequence[Sequence[float]]) -> list[Timing]:
    """For each candidate of one shape, given each round's time of each.

    Whatever slowed a whole round, such as a lower clock, is divided out before the medians are taken.
    """
    logs = np.log(rounds_us)
    drift = np.median(logs - np.median(logs, axis=0), axis=1)
    levelled = logs - drift[:, None] if logs.shape[1] >= _ENOUGH_TO_SEE_DRIFT else logs
    spread = float(2 * _SIGMAS_PER_MAD * np.median(np.abs(drift)))
    return [timing._replace(drift=spread) for timing in timings_of_repeats(np.exp(levelled).T.tolist())]


def timings_of_repeats(repeats_us: Sequence[Sequence[float]]) -> list[Timing]:
    """For each candidate of one shape, given its own times. One time alone has no known noise."""
    from scipy.special import stdtrit

    medians = [float(np.median(times)) for times in repeats_us]
    deviations = [
        # The median itself would count as a repeat with no deviation.
        np.sort(np.abs(np.log(np.array(times) / median)))[len(times) % 2 :]
        for times, median in zip(repeats_us, medians, strict=True)
    ]
    pooled = np.concatenate(deviations)
    timings = []
    for times, median, own in zip(repeats_us, medians, deviations, strict=True):
        if len(times) == 1:
            timings.append(Timing(median, None))
            continue
        # A few repeats can agree by luck, so none is taken to be steadier than the shape's usual.
        sigma = _SIGMAS_PER_MAD * max(np.median(own), np.median(pooled))
        error = _MEDIAN_INEFFICIENCY * sigma / np.sqrt(len(times))
        timings.append(Timing(median, float(stdtrit(len(times) - 1, (1 + _CONFIDENCE) / 2) * error)))
    return timings
