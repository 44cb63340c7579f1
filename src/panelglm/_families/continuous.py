"""Continuous responses, with a dispersion."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from panelglm._design import Floats
from panelglm._families.base import Family, Predictors
from panelglm._families.glm import GLM
from panelglm._families.links import IDENTITY, INVERSE, INVERSE_SQUARE, LOG, SQRT, Link
from panelglm._kernels import core
from panelglm._rows import ByFit, Outcome, Rows

LOG_2PI = math.log(2 * math.pi)


class Continuous(GLM):
    """The kernel's value is minus half the deviance."""

    has_dispersion = True

    def saturated(self, rows: Rows, log_shape: float) -> Floats:
        return np.zeros(len(rows.y))

    def loglik(self, value: ByFit, outcome: Outcome) -> ByFit:
        """As in R, at the dispersion that is the mean deviance."""
        if not self.profiled:
            return value
        count = self.replicates(outcome)
        if isinstance(value, float):
            return count * self.per_row(count / (-2 * value)) if value < 0 else math.inf
        return np.where(value < 0, count * self.per_row(count / (-2 * value)), math.inf)

    def per_row(self, precision: ByFit) -> ByFit:
        return 0.5 * (np.log(precision) - 1)

    def spread(self, at: Predictors, weights: Floats | None) -> Any:
        """Each row's dispersion. A row of weight zero is drawn as though it had weight one."""
        dispersion = math.exp(at.log_shape)
        return dispersion if weights is None else dispersion / np.where(weights > 0, weights, 1.0)


class Gaussian(Continuous):
    """Normal(mu, dispersion / weight)."""

    variance_kernel, variance_name, power, canonical = "CONSTANT", "constant", 0, IDENTITY
    links = (IDENTITY, LOG, INVERSE, SQRT)
    support = (-math.inf, math.inf)

    @property
    def linear(self) -> bool:
        return self.link.additive

    @classmethod
    def mixed_links(cls) -> tuple[Link, ...]:
        return IDENTITY, LOG

    def inside_range(self, means: Floats, overall: ByFit) -> Floats:
        return means if self.linear else np.where(means * overall > 0, means, 0.1 * overall)

    def unit(self, outcome: Outcome) -> ByFit:
        return 1.0 if self.free_dispersion else super().unit(outcome)

    def replicates(self, outcome: Outcome) -> ByFit:
        return outcome.nobs

    def constant(self, rows: Rows) -> ByFit:
        if rows.weights is None:
            return -0.5 * LOG_2PI * (len(rows.y) if rows.starts is None else np.diff(rows.starts))
        precisions = np.where(rows.weights > 0, rows.weights / (2 * math.pi), 1.0)
        return 0.5 * rows.reduce(np.log(precisions))

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        mean = self.mean_to_draw(at)
        return mean + np.sqrt(self.spread(at, weights)) * rng.standard_normal(len(mean))

    def dispersion_scale(self) -> tuple[str, float]:
        return "sd(Residual)", 0.5

    def typical_dispersion(self, outcome: Outcome, spread: float) -> float:
        return spread * math.sqrt(outcome.weight / outcome.nobs)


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
        return _log_reciprocals(rows)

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
        return rows.weighted_sum(-1.5 * np.log(rows.y) - 0.5 * LOG_2PI)

    def mixed_pilot(self) -> tuple[Family, Callable[[Rows], ByFit]]:
        """Its likelihood is bounded as means grow, and so has false optima that gamma's lacks."""
        return Gamma(self.name, self.link, True), _log_reciprocals

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        mean = np.maximum(self.mean_to_draw(at), 1e-300)
        return rng.wald(mean, 1 / np.maximum(self.spread(at, weights), 1e-300))

    def typical_dispersion(self, outcome: Outcome, spread: float) -> float:
        return 1 / outcome.mean


LEAST_SQUARES = Gaussian("gaussian", IDENTITY)
