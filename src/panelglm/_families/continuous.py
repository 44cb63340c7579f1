"""Continuous responses, with a dispersion."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from panelglm._design import Floats
from panelglm._families.base import Family, OverRows, Predictors
from panelglm._families.glm import GLM
from panelglm._families.links import IDENTITY, INVERSE, INVERSE_SQUARE, LOG, SQRT, Link
from panelglm._kernels import core
from panelglm._rows import ByFit, Outcome, Rows

LOG_2PI = math.log(2 * math.pi)


class Continuous(GLM):
    """The kernel's value is minus half the deviance."""

    has_dispersion = True
    shape_power, shape_ratio = -1.0, "precision"

    def saturated(self, rows: Rows, log_shape: Floats | float) -> Floats:
        if not self.shape_formula:
            return np.zeros(len(rows.y))
        predictors = np.array([rows.y, log_shape])
        return self.but(link=IDENTITY).derivatives(rows.y, rows.weights, predictors)[0]

    def loglik(self, value: ByFit, outcome: Outcome, over: OverRows) -> ByFit:
        """As in R, at the dispersion that is the mean deviance."""
        if not self.profiled:
            return value
        count = self.replicates(outcome)
        if isinstance(value, float):
            return count * self.per_row(count / (-2 * value)) if value < 0 else math.inf
        return np.where(value < 0, count * self.per_row(count / (-2 * value)), math.inf)

    def per_row(self, precision: ByFit) -> ByFit:
        return 0.5 * (np.log(precision) - 1)

    def density_total(self, rows: Rows, terms: Floats) -> ByFit:
        """Of terms of each row's log-density, which a precision does not multiply."""
        return rows.reduce(terms) if self.precisions else rows.weighted_sum(terms)

    def root_precisions(self, rows: Rows) -> ByFit:
        """Their logs' total, which a normal or inverse Gaussian density has."""
        if not self.precisions or rows.weights is None:
            return 0.0
        return 0.5 * rows.reduce(np.log(rows.weights))

    def spread(self, at: Predictors, weights: Floats | None) -> Any:
        """Each row's dispersion."""
        dispersion = np.exp(at.log_shape)
        return dispersion / weights if self.precisions and weights is not None else dispersion


class Gaussian(Continuous):
    """Normal(mu, dispersion / weight)."""

    variance_kernel, variance_name, power, canonical = "CONSTANT", "constant", 0, IDENTITY
    links = (IDENTITY, LOG, INVERSE, SQRT)
    support = (-math.inf, math.inf)
    shape_power, shape_ratio = 2.0, "sd"

    @property
    def linear(self) -> bool:
        return self.link.additive and not self.shape_formula

    @property
    def in_response_units(self) -> bool:
        return self.link.additive

    @classmethod
    def mixed_links(cls) -> tuple[Link, ...]:
        return IDENTITY, LOG

    def with_shape_formula(self) -> Self:
        return super().with_shape_formula().but(free_dispersion=self.in_response_units)

    def inside_range(self, means: Floats, overall: ByFit) -> Floats:
        return means if self.link.additive else np.where(means * overall > 0, means, 0.1 * overall)

    def unit(self, outcome: Outcome) -> ByFit:
        return super().unit(outcome) if self.profiled else 1.0

    def constant(self, rows: Rows) -> ByFit:
        return self.root_precisions(rows) - 0.5 * LOG_2PI * rows.observations(None)

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        mean = self.mean_to_draw(at)
        return mean + np.sqrt(self.spread(at, weights)) * rng.standard_normal(len(mean))

    def dispersion_scale(self) -> tuple[str, float]:
        return "sd(Residual)", 0.5

    def typical_dispersion(self, outcome: Outcome, spread: float) -> float:
        return spread * math.sqrt(outcome.weight / outcome.size)


class Positive(Continuous):
    support = (0.0, math.inf)

    def check_range(self, rows: Rows, low: float, high: float, limit: float = 1e100) -> None:
        if low <= 0 and (
            self.has_likelihood or self.power == 3
        ):  # that quasi-likelihood takes zeros
            self.refuse(rows.design, "positive values", rows.y <= 0, "values of zero or less")
        super().check_range(rows, low, high)


class Gamma(Positive):
    """With variance dispersion mu^2."""

    variance_kernel, variance_name, power, canonical = "MU_SQUARED", "mu^2", 2, INVERSE
    links = (INVERSE, LOG, IDENTITY, SQRT)

    def constant(self, rows: Rows) -> ByFit:
        return -self.density_total(rows, np.log(rows.y))

    def loglik(self, value: ByFit, outcome: Outcome, over: OverRows) -> ByFit:
        if not (self.precisions and self.profiled):
            return super().loglik(value, outcome, over)
        precision = self.replicates(outcome) / np.maximum(-2 * value, 1e-100)
        return np.where(value < 0, over(self._at_own_shapes, precision), math.inf)[()]

    def _at_own_shapes(self, rows: Rows, precision: ByFit) -> ByFit:
        assert rows.weights is not None
        return rows.reduce(self.per_row(rows.weights * rows.by_row(precision)))

    def per_row(self, precision: ByFit) -> ByFit:
        log_factorial = core.log_factorial(np.atleast_1d(precision)).reshape(np.shape(precision))
        return (precision + 1) * np.log(precision) - precision - log_factorial - 0.5

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        mean = np.maximum(self.mean_to_draw(at), 1e-300)
        spread = np.maximum(self.spread(at, weights), 1e-300)
        return np.maximum(rng.gamma(1 / spread, mean * spread), 1e-300)


def _log_reciprocals(rows: Rows) -> ByFit:
    return -rows.weighted_sum(np.log(rows.y))


class InverseGaussian(Positive):
    """With variance dispersion mu^3."""

    variance_kernel, variance_name, power, canonical = "MU_CUBED", "mu^3", 3, INVERSE_SQUARE
    links = (INVERSE_SQUARE, *Gamma.links)

    def constant(self, rows: Rows) -> ByFit:
        terms = -1.5 * np.log(rows.y) - 0.5 * LOG_2PI
        return self.density_total(rows, terms) + self.root_precisions(rows)

    def mixed_pilot(self) -> tuple[Family, Callable[[Rows], ByFit]]:
        """Its likelihood is bounded as means grow, and so has false optima that gamma's lacks."""
        return Gamma(self.name, self.link, True, precisions=self.precisions), _log_reciprocals

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        mean = np.maximum(self.mean_to_draw(at), 1e-300)
        return rng.wald(mean, 1 / np.maximum(self.spread(at, weights), 1e-300))

    def typical_dispersion(self, outcome: Outcome, spread: float) -> float:
        return super().typical_dispersion(outcome, spread) / outcome.mean


LEAST_SQUARES = Gaussian("gaussian", IDENTITY)
