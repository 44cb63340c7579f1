"""Counts that are seen only when they are positive."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.random import Generator

from panelglm._design import MAIN, Floats, Mask
from panelglm._families.base import Boundary, Family, OverRows, Pilot, Predictors
from panelglm._families.counts import Counts, Poisson
from panelglm._families.links import LOG
from panelglm._families.negbin import NegativeBinomial
from panelglm._parameters import Parameters
from panelglm._rows import Rows


class TruncatedPoisson(Counts):
    """f(y) / (1 - f(0)). The predictor is the log mean of the count before it is truncated."""

    likelihood_kernel = "TRUNCATED"
    links = (LOG,)
    support = (1.0, math.inf)
    rows_to_correct = 3
    instead_of_strata = "fe() or (1 | id)"

    @cached_property
    def untruncated(self) -> Counts:
        kind = NegativeBinomial if self.has_theta else Poisson
        return kind(self.name, LOG, shape_formula=self.shape_formula)

    def check_range(self, rows: Rows, low: float, high: float, limit: float = 1e100) -> None:
        if low < 1:
            needs = "counts of 1 or more (the hurdle families model the zeros too)"
            self.refuse(rows.design, needs, rows.y < 1, "smaller values")
        super().check_range(rows, low, high)

    def fractional(self, rows: Rows) -> None:
        self.require_whole(rows)

    def infinite_intercepts(self, low: Floats, high: Floats) -> Floats:
        return np.where(high == 1, -1.0, 0.0)

    def pins_effect(self, low: Floats, high: Floats) -> Mask:
        return high > 1

    def at_own_means(self, counts: Floats, predictors: Floats) -> Floats:
        return self.best_means(counts, predictors)  # truncation moves them below the counts

    def chances(self, count: float, at: Predictors) -> Floats:
        return super().chances(count, at) if count else np.zeros(at.eta.shape[1])

    def _log_zero(self, at: Predictors) -> tuple[Floats, Floats]:
        """The log of the chance of zero before truncation, and its slope."""
        zeros, counts = np.zeros(at.eta.shape[1]), self.untruncated
        predictors = counts.for_kernel(at._replace(second=None), zeros)
        values, slopes, _ = counts.derivatives(zeros, None, predictors)
        return values, slopes[0]

    def mean(self, at: Predictors) -> Floats:
        positive = -np.expm1(self._log_zero(at)[0])
        return np.where(positive > 1e-70, LOG.inverse(at.eta)[0] / np.maximum(positive, 1e-70), 1.0)

    def growth(self, at: Predictors) -> Floats:
        """The slope of the log mean."""
        values, slopes = self._log_zero(at)
        odds = np.expm1(np.clip(-values, 1e-70, 700))  # of a positive count
        return np.where(odds > 2e-70, 1 + slopes / odds, 0.0)

    def averaged_mean(self, at: Predictors) -> None:
        return None

    def is_direct(self, at: Predictors) -> bool:
        return False

    def mean_slopes(self, at: Predictors, mean: Callable[[Predictors], Floats]) -> list[Floats]:
        return [mean(at) * self.growth(at)]

    def pearson(self, y: Floats, at: Predictors, mean: Floats) -> Floats:
        return self.pearson_with_zeros_changed(y, at, mean)

    def mean_to_draw(self, at: Predictors, largest: float = 1e100) -> Floats:
        return self.untruncated.mean_to_draw(at, largest)

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        return self.draw_counts(at, True, rng)


class TruncatedNegativeBinomial(TruncatedPoisson):
    has_theta, bounded_parameters, shape_moves_mean = True, 1, True
    rows_to_correct = 5

    def has_on_boundary(self, other: Family) -> bool:
        return other.same_as(TruncatedPoisson(other.name, LOG))

    def limiting(self, at: Predictors, drift: Predictors) -> Predictors:
        """As theta falls to zero, the law is logarithmic, and depends on the rate over theta."""
        over_theta = drift.eta - np.minimum(drift.log_shape, 0.0)
        return super().limiting(at, drift._replace(eta=over_theta))

    def pilots(self, parameters: Parameters) -> tuple[Pilot, ...]:
        return (Pilot(TruncatedPoisson(self.name, LOG), MAIN),)

    def boundary(self, found: Boundary, parameters: Parameters, over: OverRows) -> Boundary:
        return super().boundary(self.falling_with_theta(found, parameters), parameters, over)
