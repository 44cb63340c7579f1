"""The coefficients as users see them: NaN if aliased, infinite if separated."""

from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from panelglm._design import Floats
from panelglm._models.estimate import Estimates
from panelglm._results.distributions import chi_squared_tail, critical_value, f_tail, two_sided_tail
from panelglm._results.state import State


@lru_cache(maxsize=256)
def _index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names, dtype=object)


def term_index(names: tuple[str, ...]) -> pd.Index:
    """A view, so that renaming one fit's index leaves the others alone."""
    return _index(names).view()


def coefficients(estimates: Estimates) -> Floats:
    values = estimates.parameters[: len(estimates.names)].copy()
    if estimates.direction is not None:
        direction = estimates.direction[: len(values)]
        values = np.where(direction == 0, values, np.copysign(np.inf, direction))
    if estimates.aliased is not None:
        values[estimates.aliased] = np.nan
    return values


def covariance(estimates: Estimates) -> Floats:
    count = len(estimates.names)
    matrix = estimates.covariance[:count, :count].copy()
    if estimates.aliased is not None or estimates.direction is not None:
        lost = ~np.isfinite(coefficients(estimates))
        matrix[lost] = matrix[:, lost] = np.nan
    return matrix


def standard_errors(estimates: Estimates) -> Floats:
    return np.sqrt(covariance(estimates).diagonal())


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


def wald_tail(state: State, statistic: ArrayLike, df: ArrayLike) -> Floats:
    """Chi-squared; but F where a sandwich has t intervals, so that tests and intervals agree."""
    if state.robust is None or np.isinf(state.degrees_of_freedom):
        return chi_squared_tail(statistic, df)
    return f_tail(np.divide(statistic, np.maximum(df, 1)), df, state.degrees_of_freedom)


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


def wald_table(state: State, level: float = 0.95) -> pd.DataFrame:
    estimate, se = coefficients(state.estimates), standard_errors(state.estimates)
    columns = wald_columns(estimate, se, state.degrees_of_freedom, level)
    return pd.DataFrame(columns, term_index(state.estimates.names).rename("term"))
