"""The coefficients as users see them: NaN if aliased, infinite if separated."""

import math
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from panelglm._design import Floats
from panelglm._results.distributions import chi_squared_tail, critical_value, f_tail, two_sided_tail
from panelglm._results.fitted import Fitted


@lru_cache(maxsize=256)
def _index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names, dtype=object)


def term_index(names: tuple[str, ...]) -> pd.Index:
    """A view, so that renaming one fit's index leaves the others alone."""
    return _index(names).view()


def coefficients(fitted: Fitted) -> Floats:
    estimates = fitted.estimates
    values = estimates.values[: fitted.parameters.count].copy()
    if estimates.direction is not None:
        direction = estimates.direction[: len(values)]
        values = np.where(direction == 0, values, np.copysign(np.inf, direction))
    if estimates.aliased is not None:
        values[estimates.aliased] = np.nan
    return values


def covariance(fitted: Fitted) -> Floats:
    count, estimates = fitted.parameters.count, fitted.estimates
    matrix = estimates.covariance.matrix[:count, :count].copy()
    if estimates.aliased is not None or estimates.direction is not None:
        lost = ~np.isfinite(coefficients(fitted))
        matrix[lost] = matrix[:, lost] = np.nan
    return matrix


def standard_errors(fitted: Fitted) -> Floats:
    plain = fitted.estimates.aliased is None and fitted.estimates.direction is None
    matrix = fitted.estimates.covariance.matrix if plain else covariance(fitted)
    return np.sqrt(matrix.diagonal()[: fitted.parameters.count])


def theta(fitted: Fitted) -> tuple[float, float] | None:
    """And its standard error."""
    estimates, k = fitted.estimates, fitted.parameters.count
    if not fitted.family.has_theta:
        return None
    if estimates.direction is not None and estimates.direction[k]:
        return math.inf if estimates.direction[k] > 0 else 0.0, math.nan
    value = math.exp(estimates.values[k])
    return value, value * math.sqrt(estimates.covariance.matrix[k, k])


def quadratic_form(values: Floats, covariance: Floats) -> float:
    """Wald's statistic; NaN unless the values are finite and the covariance positive definite."""
    variances = covariance.diagonal()
    if not (np.isfinite(values).all() and np.isfinite(covariance).all() and (variances > 0).all()):
        return np.nan
    se = np.sqrt(variances)
    sizes, axes = np.linalg.eigh(covariance / se / se[:, None])
    if not sizes.min() > 1e-13 * len(sizes):
        return np.nan
    return float(((values / se @ axes) ** 2 / sizes).sum())


def wald_tail(fitted: Fitted, statistic: ArrayLike, df: ArrayLike) -> Floats:
    """Chi-squared; but F where a sandwich has t intervals, so that tests and intervals agree."""
    if not fitted.options.robust or np.isinf(fitted.df):
        return chi_squared_tail(statistic, df)
    return f_tail(np.divide(statistic, np.maximum(df, 1)), df, fitted.df)


def wald_columns(estimate: Floats, se: Floats, df: float, level: float) -> dict[str, Floats]:
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / se
    margin = critical_value(level, df) * se
    return {
        "estimate": estimate,
        "se": se,
        "statistic": statistic,
        "p_value": two_sided_tail(statistic, df),
        "lower": estimate - margin,
        "upper": estimate + margin,
    }


def wald_table(fitted: Fitted, level: float = 0.95) -> pd.DataFrame:
    estimate, se = coefficients(fitted), standard_errors(fitted)
    columns = wald_columns(estimate, se, fitted.df, level)
    return pd.DataFrame(columns, term_index(fitted.parameters.names).rename("term"))
