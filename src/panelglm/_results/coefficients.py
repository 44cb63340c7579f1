"""The coefficients as users see them: NaN if aliased, infinite if separated."""

from functools import lru_cache

import numpy as np
import pandas as pd

from panelglm._design import Floats
from panelglm._models.estimate import Estimates
from panelglm._results.distributions import critical_value, two_sided_tail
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


def wald_table(state: State, level: float = 0.95) -> pd.DataFrame:
    estimate, se = coefficients(state.estimates), standard_errors(state.estimates)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / se
    margin = critical_value(level, state.degrees_of_freedom) * se
    columns = {
        "estimate": estimate,
        "se": se,
        "statistic": statistic,
        "p_value": two_sided_tail(statistic, state.degrees_of_freedom),
        "lower": estimate - margin,
        "upper": estimate + margin,
    }
    return pd.DataFrame(columns, term_index(state.estimates.names).rename("term"))
