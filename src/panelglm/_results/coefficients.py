"""The coefficients as users see them: NaN if aliased, infinite if separated."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from panelglm._design import Floats, Mask
from panelglm._results.distributions import critical_value, two_sided_tail
from panelglm._results.fitted import Fitted
from panelglm._results.series import term_index
from panelglm._rows import ByFit

# Most nonlinear functions depend a little on every coefficient. An interval still covers 92% of the
# time if a sandwich misses this share of the variance.
MISSED = 0.25


def coefficients(fitted: Fitted) -> Floats:
    estimates = fitted.estimates
    values = estimates.values[: fitted.parameters.count].copy()
    if estimates.direction is not None:
        direction = estimates.direction[: len(values)]
        values = np.where(direction == 0, values, np.copysign(np.inf, direction))
    if estimates.aliased is not None:
        values[estimates.aliased] = np.nan
    return values


def redundant(fitted: Fitted) -> Mask:
    """The coefficients that count for no degree of freedom. Those that separation frees do."""
    aliased, direction = fitted.estimates.aliased, fitted.estimates.direction
    if aliased is None:
        return np.zeros(fitted.parameters.count, bool)
    return aliased if direction is None else aliased & (direction[: len(aliased)] == 0)


def covariance(fitted: Fitted) -> Floats:
    count, estimates = fitted.parameters.count, fitted.estimates
    matrix = estimates.covariance.matrix[:count, :count].copy()
    if not _all_known(fitted):
        lost, unknown = ~np.isfinite(coefficients(fitted)), estimates.covariance.unknown
        lost |= unknown is not None and unknown[:count].any(axis=1)
        lost |= matrix.diagonal() < 0
        matrix[lost] = matrix[:, lost] = np.nan
    return matrix


def _all_known(fitted: Fitted) -> bool:
    own = fitted.estimates
    if len(own.covariance.clusters) > 1:  # which may leave a variance negative
        return False
    return own.aliased is None and own.direction is None and own.covariance.unknown is None


def standard_errors(fitted: Fitted) -> Floats:
    matrix = fitted.estimates.covariance.matrix if _all_known(fitted) else covariance(fitted)
    return np.sqrt(matrix.diagonal()[: fitted.parameters.count])


def term_df(fitted: Fitted) -> Floats:
    """Of each coefficient's t distribution."""
    return fitted.reference.each(np.eye(fitted.parameters.count))


def dispersion(fitted: Fitted) -> float | None:
    own, family = fitted.estimates.dispersion, fitted.family
    fixed = 1.0 if family.has_deviance and not family.has_theta else None
    return fixed if own is None else float(own)


def theta(fitted: Fitted) -> tuple[float, float] | None:
    """And its standard error."""
    estimates, k = fitted.estimates, fitted.parameters.count
    if not fitted.family.has_one_theta:
        return None
    if estimates.direction is not None and estimates.direction[k]:
        return math.inf if estimates.direction[k] > 0 else 0.0, math.nan
    value, unknown = math.exp(estimates.values[k]), estimates.covariance.unknown
    variance = estimates.covariance.matrix[k, k]
    if variance < 0 or (unknown is not None and unknown[k].any()):
        return value, math.nan
    return value, value * math.sqrt(variance)


def random_covariances(fitted: Fitted) -> dict[str, pd.DataFrame]:
    cells = fitted.parameters.variances(fitted.estimates.values)
    return {
        own.group: pd.DataFrame(own.matrix(cells), list(own.labels), list(own.labels))
        for own in fitted.parameters.covariances
    }


def quadratic_form(values: Floats, covariance: Floats) -> ByFit:
    """Wald's statistic; NaN unless the values are finite and the covariance positive definite."""
    with np.errstate(all="ignore"):
        se = np.sqrt(covariance.diagonal(0, -2, -1))
        scaled, correlation = values / se, covariance / se[..., None] / se[..., None, :]
        sound: Any = np.isfinite(scaled).all(-1) & np.isfinite(correlation).all((-2, -1))
        sizes, axes = np.linalg.eigh(np.where(sound[..., None, None], correlation, 0.0))
        statistic = (np.einsum("...i,...ij->...j", scaled, axes) ** 2 / sizes).sum(-1)
    return np.where(sound & (sizes.min(-1) > 1e-13 * sizes.shape[-1]), statistic, np.nan)[()]


def wald_statistic(fitted: Fitted, contrasts: Floats) -> float:
    """That these contrasts of the coefficients are zero; NaN if one has no value or variance."""
    used, own = contrasts.any(axis=0), fitted.estimates.covariance
    values = coefficients(fitted)[used]
    if not np.isfinite(values).all() or own.lacks(contrasts).any():
        return np.nan
    if own.factored is not None:
        return quadratic_form(*own.uncancelled(contrasts, contrasts[:, used] @ values))
    weights, matrix = (
        contrasts[:, used],
        own.matrix[np.ix_(np.flatnonzero(used), np.flatnonzero(used))],
    )
    return quadratic_form(weights @ values, weights @ matrix @ weights.T)


def contrast_columns(
    fitted: Fitted, estimate: Floats, gradients: Floats, level: float, se: Floats | None = None
) -> dict[str, Floats]:
    """Those of `tidy`, for smooth functions with a row of derivatives in the parameters each."""
    own = fitted.estimates.covariance
    with np.errstate(invalid="ignore"):
        se = np.sqrt(own.variances(gradients).clip(0)) if se is None else se
        se = np.where(own.lacks(gradients, MISSED), np.nan, se)
        df = fitted.reference.each(gradients[:, : fitted.parameters.count])
    return wald_columns(estimate, se, df, level)


def wald_columns(estimate: Floats, se: Floats, df: ArrayLike, level: float) -> dict[str, Floats]:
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
        "df": np.full(np.shape(estimate), df, float),
    }


def wald_table(fitted: Fitted, level: float = 0.95) -> pd.DataFrame:
    estimate, se = coefficients(fitted), standard_errors(fitted)
    columns = wald_columns(estimate, se, term_df(fitted), level)
    return pd.DataFrame(columns, term_index(fitted.parameters.names).rename("term"))
