"""What the families of counts share, and the Poisson."""

import math

import numpy as np
from numpy.random import Generator

from panelglm._design import Floats, Mask
from panelglm._families.base import Boundary, Family, Predictors, not_whole
from panelglm._families.glm import GLM
from panelglm._families.links import IDENTITY, INVERSE, LOG, SQRT
from panelglm._kernels import core
from panelglm._parameters import Block, Parameters
from panelglm._rows import ByFit, Outcome, Rows


class Counts(Family):
    """Its kernel leaves out -log(y!). With `has_theta`, the Poisson rate is gamma distributed."""

    support = (0.0, math.inf)
    counts = True
    theta_ends = ("the counts follow a log series", "the counts are Poisson")
    instead_of_strata = 'fe(), or "poisson" with cluster='

    def check_range(self, rows: Rows, low: float, high: float, limit: float = 1e100) -> None:
        super().check_range(rows, low, high, 2.0**53 if self.has_likelihood else limit)

    def fractional(self, rows: Rows) -> Mask | None:
        return not_whole(rows.y) if self.has_likelihood else None

    def require_whole(self, rows: Rows) -> None:
        """Where zeros have a chance of their own, fractions have not even a working likelihood."""
        if (bad := not_whole(rows.y)).any():
            self.refuse(rows.design, "counts", bad, "values that are not whole numbers")

    def constant(self, rows: Rows) -> ByFit:
        return -core.log_factorial_totals(rows.y, rows.weights, rows.starts)

    def saturated(self, rows: Rows, log_shape: Floats | float) -> Floats:
        counts, index = rows.y, np.arange(len(rows.y))
        if not self.shape_formula:
            counts, index = np.unique(rows.y, return_inverse=True)
        predictors = np.full((self.predictor_count, len(counts)), log_shape)
        predictors[0] = np.log(np.maximum(counts, 1e-100))
        values = self.but(link=LOG).at_own_means(counts, predictors)[index]
        return values if rows.weights is None else values * rows.weights

    def at_own_means(self, counts: Floats, predictors: Floats) -> Floats:
        return self.derivatives(counts, None, predictors)[0]

    def chances(self, count: float, at: Predictors) -> Floats:
        y = np.full(at.eta.shape[1], count)
        values = self.derivatives(y, None, self.for_kernel(at, y))[0]
        return np.exp(values - core.log_factorial(y[:1]))

    def infinite_intercepts(self, low: Floats, high: Floats) -> Floats:
        return np.where(high == 0, -1.0 if self.link.unbounded else np.nan, 0.0)

    def pins_effect(self, low: Floats, high: Floats) -> Mask:
        return high > 0

    def falling_with_theta(self, found: Boundary, parameters: Parameters) -> Boundary:
        """Without zeros to hold it, the intercept follows theta down; that is not separation."""
        counts = parameters.blocks[0]
        if self.has_one_theta and found.direction[parameters.count] < 0 and counts.intercept:
            found.separated[counts.positions.start] = False
        return found

    def pearson_with_zeros_changed(self, y: Floats, at: Predictors, mean: Floats) -> Floats:
        """Whatever the chance of zero, the mean square over the mean is the plain count's."""
        rate, mean = LOG.inverse(np.minimum(at.eta, 200))[0], mean.clip(0, 1e90)
        square_over_mean = 1 + rate * (1 + (np.exp(-at.log_shape) if self.has_theta else 0))
        return np.abs(y - mean) / np.sqrt(np.maximum(mean * (square_over_mean - mean), 1e-300))

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        return self.draw_counts(at, False, rng)

    def draw_counts(self, at: Predictors, positive: bool, rng: Generator) -> Floats:
        """The events of a unit of time, at a rate that is gamma if theta is finite.

        A positive count is a first event, drawn given that there is one, and those that follow it.
        """
        theta = np.minimum(at.shape_value, 1e30) if self.has_theta else math.inf
        mixed, first = np.any(theta < 1e12), np.zeros(1)
        mean = np.maximum(self.mean_to_draw(at, 1e15), 1e-100)
        if positive:
            hazard = theta * np.log1p(mean / theta) if mixed else mean
            passed = -np.log1p(rng.random(len(mean)) * np.expm1(-hazard))
            first = np.minimum((theta * np.expm1(passed / theta) if mixed else passed) / mean, 1.0)
        if mixed:
            mean = rng.gamma(theta + positive, 1 / (theta / mean + first))
        return rng.poisson(mean * (1 - first)).astype(float) + positive

    def ratio_of(self, block: Block) -> str | None:
        return "rate" if self.link.multiplicative else self.link.ratio


class Poisson(Counts, GLM):
    """mu^y exp(-mu) / y!"""

    variance_kernel, variance_name, power, canonical = "MU", "mu", 1, LOG
    links = (LOG, IDENTITY, SQRT, INVERSE)
    conditioning = ("count", LOG)

    @property
    def matches_totals(self) -> bool:
        return self.link is LOG

    # Under precisions, y is the mean of w counts, so w y is Poisson with mean w mu.

    def fractional(self, rows: Rows) -> Mask | None:
        return super().fractional(_totals(rows) if self.precisions else rows)

    def constant(self, rows: Rows) -> ByFit:
        if not self.precisions or rows.weights is None:
            return super().constant(rows)
        totals = _totals(rows).y
        return rows.reduce(totals * np.log(rows.weights) - core.log_factorial(totals))

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        if not self.precisions or weights is None:
            return super().draw(at, weights, rng)
        return rng.poisson(np.minimum(self.mean_to_draw(at, 1e15) * weights, 1e18)) / weights

    def can_be_overdispersed(self, outcome: Outcome) -> bool:
        return self.has_likelihood


def _totals(rows: Rows) -> Rows:
    return rows if rows.weights is None else rows._replace(y=rows.y * rows.weights)
