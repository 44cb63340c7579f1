"""Random responses that keep each stratum's totals."""

import numpy as np
from numpy.random import Generator

from panelglm._design import Floats, Grouping
from panelglm._effects.groups import arrange
from panelglm._errors import ModelError
from panelglm._families.categorical import draw_levels

MOST_TRIES = 200_000  # at a stratum's totals


class SharedCounts:
    """Each stratum's Poisson total, dealt out among its rows."""

    def __init__(self, strata: Grouping, y: Floats, eta: Floats) -> None:
        groups = arrange(strata)
        order = np.arange(len(y)) if groups.order is None else groups.order
        totals = groups.summarise(y)[0].round().astype(np.int64)
        self.rows, self.classes = len(y), []
        for size in np.unique(groups.sizes):
            units = np.flatnonzero(groups.sizes == size)
            rows = order[groups.starts[units, None] + np.arange(size)]
            odds = np.exp(eta[rows] - eta[rows].max(axis=1, keepdims=True))
            self.classes.append((rows, totals[units], odds / odds.sum(axis=1, keepdims=True)))

    def draw(self, rng: Generator) -> Floats:
        y = np.empty(self.rows)
        for rows, totals, shares in self.classes:
            y[rows] = rng.multinomial(totals, shares)
        return y


class SharedLevels:
    """Each stratum's outcomes given how often each level occurs in it.

    Rows are drawn independently until the counts match, which is exact under any intercepts.
    Those that make the expected counts the observed ones make a match likeliest.
    """

    def __init__(self, strata: Grouping, y: Floats, eta: Floats) -> None:
        self.strata, self.y = strata, y.astype(np.intp)
        observed = np.array([self._sums(y == k) for k in range(len(eta))])
        top = np.array([arrange(strata).summarise(row)[2] for row in eta])
        chances = np.exp(np.maximum(eta - top[:, strata.codes], -300))
        for _ in range(50):
            expected = np.array([self._sums(row) for row in chances])
            chances *= (observed / np.maximum(expected, 1e-300))[:, strata.codes]
            chances /= chances.sum(axis=0)
        self.chances = chances

    def _sums(self, values: np.ndarray) -> Floats:
        return np.bincount(self.strata.codes, values, self.strata.count).astype(float)

    def draw(self, rng: Generator) -> Floats:
        y, rows, levels = np.empty(len(self.y)), np.arange(len(self.y)), len(self.chances)
        codes = self.strata.codes
        for _ in range(MOST_TRIES):
            y[rows] = drawn = draw_levels(self.chances[:, rows], rng)
            size = levels * (codes.max() + 1)
            gaps = np.bincount(levels * codes + drawn, None, size)
            gaps -= np.bincount(levels * codes + self.y[rows], None, size)
            unmatched = np.count_nonzero(gaps.reshape(-1, levels), axis=1) > 0
            again = unmatched[codes]
            rows, codes = rows[again], (unmatched.cumsum() - 1)[codes[again]]
            if not len(rows):
                return y
        raise ModelError(
            f"A stratum of {self.strata.name!r} has too many rows and levels to be simulated given "
            "its totals; use a random intercept, or bootstrap()."
        )
