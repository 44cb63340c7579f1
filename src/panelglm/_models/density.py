"""The parts of a log-likelihood that hold no coefficient, which the kernels leave out."""

import math

import numpy as np

from panelglm._design import Floats
from panelglm._families import Family
from panelglm._kernels import core
from panelglm._models.outcome import Outcome

LOG_2PI = math.log(2 * math.pi)


def row_constants(family: Family, outcome: Outcome) -> Floats | None:
    """What each row adds to the kernel's value, weight included; None for nothing."""
    y, weights = outcome.y, outcome.weights
    if family.variance == "mu":
        terms = core.log_factorial(y)
        np.negative(terms, out=terms)
    elif outcome.trials is not None:
        n = outcome.trials
        terms = core.log_factorial(n) - core.log_factorial(n * y) - core.log_factorial(n - n * y)
        terms /= np.where(n > 0, n, 1.0)
    elif family.name == "gamma":
        terms = -np.log(y)
    elif family.name == "inverse_gaussian":
        terms = -1.5 * np.log(y) - 0.5 * LOG_2PI
    elif family.name == "gaussian" and weights is not None:
        return 0.5 * np.log(np.where(weights > 0, weights / (2 * math.pi), 1.0))
    else:
        return None
    return terms if weights is None else terms * weights


def constant(family: Family, outcome: Outcome) -> float:
    if family.quasi:
        return math.nan
    if family.name == "gaussian" and outcome.weights is None:
        return -0.5 * LOG_2PI * outcome.nobs
    terms = row_constants(family, outcome)
    return 0.0 if terms is None else float(terms.sum())


def with_dispersion(family: Family, value: float, outcome: Outcome) -> float:
    """R's log-likelihood of a GLM, less its constant: the dispersion is the mean deviance."""
    count = outcome.nobs if family.variance == "constant" else outcome.total_weight
    if value >= 0:
        return math.inf
    shape = count / (-2 * value)
    if family.variance == "mu^2":
        return count * (shape * math.log(shape) - shape - math.lgamma(shape) - 0.5)
    return 0.5 * count * (math.log(shape) - 1)


def saturated_rows(family: Family, outcome: Outcome, log_shape: float = 0.0) -> Floats:
    """The kernel's value in each row, at the predictors that fit that row best."""
    y = outcome.y
    if family.categorical or family.variance in ("constant", "mu^2", "mu^3"):
        return np.zeros(len(y))
    if family.binary:
        mean = np.clip(y, 1e-300, 1 - 2.0**-53)[None]
        return core.family_derivatives(
            family._replace(link="identity").kernel, y, outcome.weights, mean
        )[0]
    counts, index = np.unique(y, return_inverse=True)
    eta = np.full((family.slots, len(counts)), log_shape)
    eta[0] = np.log(np.maximum(counts, 1e-100))
    family = family._replace(link="log")
    if family.two_part:
        eta[1] = np.where((counts > 0) == (family.kind == "hurdle"), 50.0, -50.0)
    if family.kind == "hurdle":  # truncation moves the best mean below the count
        for _ in range(25):
            _, d1, d2, _ = core.family_derivatives(family.kernel, counts, None, eta)
            eta[0] += np.clip(d1[0] / np.maximum(np.abs(d2[0]), 1e-300), -1, 1) * (counts > 0)
    rows = core.family_derivatives(family.kernel, counts, None, eta)[0][index]
    return rows if outcome.weights is None else rows * outcome.weights
