"""Random responses that keep each stratum's totals."""

from functools import partial

import numpy as np
from numpy.random import Generator

from panelglm._design import Floats, Grouping, Ints
from panelglm._effects.groups import arrange
from panelglm._errors import ModelError
from panelglm._estimation.effects import Sampler
from panelglm._families.categorical import draw_levels

MOST_TRIES = 200_000  # at a stratum's totals


def shared_counts(strata: Grouping, y: Floats, eta: Floats) -> Sampler:
    """Each stratum's Poisson total, dealt out among its rows."""
    groups, classes = arrange(strata), []
    order = np.arange(len(y)) if groups.order is None else groups.order
    totals = groups.summarise(y)[0].round().astype(np.int64)
    for size in np.unique(groups.sizes):
        units = np.flatnonzero(groups.sizes == size)
        rows = order[groups.starts[units, None] + np.arange(size)]
        odds = np.exp(eta[rows] - eta[rows].max(axis=1, keepdims=True))
        classes.append((rows, totals[units], odds / odds.sum(axis=1, keepdims=True)))

    def draw(rng: Generator) -> Floats:
        drawn = np.empty(len(y))
        for rows, totals, shares in classes:
            drawn[rows] = rng.multinomial(totals, shares)
        return drawn

    return draw


def shared_levels(strata: Grouping, y: Floats, eta: Floats) -> Sampler:
    """Each stratum's outcomes given how often each level occurs in it.

    Rows are drawn independently until the counts match, which is exact under any intercepts.
    Those that make the expected counts the observed ones make a match likeliest.
    """
    groups, levels = arrange(strata), y.astype(np.intp)
    observed = np.array([np.bincount(strata.codes, y == k) for k in range(len(eta))])
    top = np.array([groups.summarise(row)[2] for row in eta])
    chances = np.exp(np.maximum(eta - top[:, strata.codes], -300))
    for _ in range(50):
        expected = np.array([np.bincount(strata.codes, row) for row in chances])
        chances *= (observed / np.maximum(expected, 1e-300))[:, strata.codes]
        chances /= chances.sum(axis=0)
    return partial(_draw_until_matched, strata, levels, chances)


def _draw_until_matched(strata: Grouping, seen: Ints, chances: Floats, rng: Generator) -> Floats:
    y, rows, levels, codes = np.empty(len(seen)), np.arange(len(seen)), len(chances), strata.codes
    for _ in range(MOST_TRIES):
        y[rows] = drawn = draw_levels(chances[:, rows], rng)
        size = levels * (codes.max() + 1)
        gaps = np.bincount(levels * codes + drawn, None, size)
        gaps -= np.bincount(levels * codes + seen[rows], None, size)
        unmatched = np.count_nonzero(gaps.reshape(-1, levels), axis=1) > 0
        again = unmatched[codes]
        rows, codes = rows[again], (unmatched.cumsum() - 1)[codes[again]]
        if not len(rows):
            return y
    raise ModelError(
        f"A stratum of {strata.name!r} has too many rows and levels to be simulated given its "
        "totals; use a random intercept, or bootstrap()."
    )
