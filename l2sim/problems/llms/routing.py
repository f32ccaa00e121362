"""How many of a step's rows each of a device's experts gets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil

import numpy as np
from numpy.typing import NDArray

from l2sim.base.errors import InputError
from l2sim.base.files.tables import read_table
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import integer
from l2sim.problems import EXTENT, ceil_div
from l2sim.problems.named_shapes import even_split

_DRAWS = 15
_MAX_POOL = 10**9 - 1  # of NumPy's hypergeometric draw
_COUNT = integer(0, 10**15)
_ALIASES = dict.fromkeys(("tokens", "rows", "counts", "token_count", "num_tokens", "hits", "load"), "count")
_ALIASES |= {"expert_id": "expert", "expert_idx": "expert"}


@dataclass(frozen=True)
class Routing:
    """At random from `seed`, or evenly without one. `counts` are real ones, one for each expert."""

    seed: int | None = 0
    counts: tuple[int, ...] = ()
    note: str = ""

    def rows(self, tokens: int, per_token: int, experts: int, devices: int) -> tuple[int, ...]:
        """Those of one device's experts: the busiest device if there are counts, and else an average one."""
        visits, own = tokens * per_token, experts // devices
        total = EXTENT.parse("the number of rows of a device's experts", ceil_div(visits, devices))
        if self.seed is None:
            return even_split(total, own)
        random = np.random.default_rng(self.seed)
        if self.counts:
            expected = _expected_rows(self.counts, visits, tokens)
            busiest = max((expected[first : first + own] for first in range(0, experts, own)), key=sum)
            if tuple(expected) == self.counts:
                return tuple(map(int, busiest))
            draws = _draws_by_shares(random, busiest, tokens)
        else:
            # A token visits an expert at most once.
            pool = [min(tokens, _MAX_POOL // own)] * own
            draws = random.multivariate_hypergeometric(pool, total, _DRAWS)
        # The time follows the number of experts that are read, so a freak draw would mislead.
        return tuple(sorted(draws.tolist(), key=np.count_nonzero)[_DRAWS // 2])


def _expected_rows(counts: Sequence[int], visits: int, tokens: int) -> list[Fraction]:
    """Share out the visits in proportion to the counts.

    A token visits an expert at most once. What an expert would get beyond `tokens` rows goes to the others,
    and to those with a count of 0 only when all the rest are full.
    """
    rows = [Fraction(0)] * len(counts)
    visits_left, counts_left = Fraction(visits), sum(counts)
    for rank, expert in enumerate(sorted(range(len(counts)), key=lambda expert: -counts[expert])):
        share = Fraction(counts[expert], counts_left) if counts_left else Fraction(1, len(counts) - rank)
        rows[expert] = min(Fraction(tokens), visits_left * share)
        visits_left -= rows[expert]
        counts_left -= counts[expert]
    return rows


def _draws_by_shares(
    random: np.random.Generator, expected: Sequence[Fraction], tokens: int
) -> NDArray[np.int64]:
    """Draw the rows of a device's experts several times. A row that meets a full expert is redrawn."""
    total, shares = ceil(sum(expected)), np.array(expected, dtype=float)
    draws = np.minimum(random.multinomial(total, shares / shares.sum(), _DRAWS), tokens)
    for rows in draws:
        while missing := total - rows.sum():
            (with_room,) = np.nonzero((rows < tokens) & (shares > 0))
            rows[with_room] += random.multinomial(missing, shares[with_room] / shares[with_room].sum())
            np.minimum(rows, tokens, out=rows)
    return draws


EVEN = Routing(
    None, note="Tokens are routed evenly, which in decoding reads more experts than a real step does."
)


def load_routing(given: PathLike | None, experts: int) -> Routing:
    """From "even", "random", "random:seed=N", or a CSV of counts."""
    text = "random" if given is None else os.fspath(given) if isinstance(given, os.PathLike) else str(given)
    kind, _, parameter = text.strip().lower().partition(":")
    if (kind, parameter) == ("even", ""):
        return EVEN
    if kind == "random":
        seed = integer(0, 2**31).parse("the seed of routing", parameter.removeprefix("seed=") or 0)
        return Routing(seed, note=f"Tokens are routed at random (seed {seed}). --routing takes real counts.")
    if "." not in text and not os.path.exists(text):
        raise InputError(f"routing is {text!r}; it must be random, random:seed=N, even, or a CSV of counts")
    note = f"Tokens are routed as the counts in {text} are. The experts are those of the busiest device."
    return Routing(0, _counts_in(text, experts), note)


def _counts_in(path: str, experts: int) -> tuple[int, ...]:
    table = read_table(path, ["expert", "count"], aliases=_ALIASES, integers=["expert", "count"])
    counts: dict[int, int] = {}
    for row in table:
        with row.located():
            expert = integer(0, experts - 1).parse("expert", row["expert"])
            if expert in counts:
                raise InputError(f"expert {expert} is listed twice; give the counts of one layer")
            counts[expert] = _COUNT.parse("count", row["count"])
    if not any(counts.values()):
        raise InputError(f"{path} has no count above 0")
    return tuple(counts.get(expert, 0) for expert in range(experts))
