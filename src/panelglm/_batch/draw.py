"""Random responses from a model with known parameters."""

import math

import numpy as np
from numpy.random import Generator

from panelglm._design import Design, Floats, Grouping, Ints
from panelglm._errors import DataError, ModelError
from panelglm._families import Family
from panelglm._kernels import core
from panelglm._models.groups import arrange
from panelglm._results.means import Predictors, mean_outcome
from panelglm._results.state import State

MOST_TRIES = 200_000  # at a stratum's totals


def check_distribution(family: Family, lagged_response: bool) -> None:
    if family.quasi:
        raise ModelError(
            f"{family.name} gives a mean and a variance but no distribution to draw from; "
            "use binomial, poisson, negbin or gamma."
        )
    if lagged_response:
        raise ModelError(
            "With a lagged response among the predictors, each draw would change the design; "
            "simulate period by period with predict(), and fit the results with fit_many()."
        )


def with_new_effects(
    at: Predictors, design: Design, roots: list[Floats], rng: Generator
) -> Predictors:
    """Add normal effects of covariance root root' for each random term."""
    eta = at.eta.copy()
    for term, root in zip(design.random, roots, strict=True):
        effects = (root @ rng.standard_normal((len(root), term.group.count)))[:, term.group.codes]
        if len(eta) > 1:  # a multinomial's intercepts
            eta += effects
        else:
            columns = [1.0] * term.matrix.intercept + list(term.matrix.columns)
            eta += sum(effect * column for effect, column in zip(effects, columns, strict=True))
    return at._replace(eta=eta)


def _levels(chances: Floats, rng: Generator) -> Ints:
    """From chances of levels by rows."""
    cumulative = chances.cumsum(axis=0)
    return (rng.random(chances.shape[1]) * cumulative[-1] >= cumulative[:-1]).sum(axis=0)


def _counts(mean: Floats, theta: float, positive: bool, rng: Generator) -> Floats:
    """The events of a unit of time, at a rate that is gamma if theta is finite.

    A positive count is a first event, drawn given that there is one, and those that follow it.
    """
    mixed, first = theta < 1e12, np.zeros(1)
    mean = np.maximum(mean, 1e-100)
    if positive:
        hazard = theta * np.log1p(mean / theta) if mixed else mean
        passed = -np.log1p(rng.random(len(mean)) * np.expm1(-hazard))
        first = np.minimum((theta * np.expm1(passed / theta) if mixed else passed) / mean, 1.0)
    if mixed:
        mean = rng.gamma(theta + positive, 1 / (theta / mean + first))
    return rng.poisson(mean * (1 - first)).astype(float) + positive


def draw(
    state: State, at: Predictors, weights: Floats | None, dispersion: float | None, rng: Generator
) -> Floats:
    """Numbers, level codes, or successes in `weights` trials."""
    family = state.family
    if family.categorical:
        return _levels(mean_outcome(state, at), rng).astype(float)
    mean = core.inverse_link(family.kernel[1], at.eta[0])[0]
    top = 1.0 if family.binary else 1e15 if family.variance == "mu" else 1e100
    if not ((mean >= (-top if family.variance == "constant" else 0)) & (mean <= top)).all():
        raise DataError(
            f"The coefficients give means from {mean.min():.3g} to {mean.max():.3g}, outside the "
            f"range of a {family.name} response; change them, or the link."
        )
    if family.binary:
        if weights is None:
            return (rng.random(len(mean)) < mean).astype(float)
        if np.abs(weights - weights.round()).max() > 1e-6:
            raise DataError("Binomial trials must be whole numbers to be simulated; round them.")
        return rng.binomial(weights.round().astype(np.int64), mean).astype(float)
    if family.variance == "mu":
        theta = math.exp(min(at.log_shape, 700)) if family.has_theta else math.inf
        counts = _counts(mean, theta, family.kind == "hurdle", rng)
        if at.second is None:
            return counts
        event = rng.random(len(mean)) < core.inverse_link("LOGIT", at.second)[0]
        return counts * (event == (family.kind == "hurdle"))
    assert dispersion is not None
    # A row of weight zero is drawn as though it had weight one.
    spread = dispersion if weights is None else dispersion / np.where(weights > 0, weights, 1.0)
    if family.variance == "constant":
        return mean + np.sqrt(spread) * rng.standard_normal(len(mean))
    mean, spread = np.maximum(mean, 1e-300), np.maximum(spread, 1e-300)
    if family.variance == "mu^2":
        return np.maximum(rng.gamma(1 / spread, mean * spread), 1e-300)
    return rng.wald(mean, 1 / spread)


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
            y[rows] = drawn = _levels(self.chances[:, rows], rng)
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
