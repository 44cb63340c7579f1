"""Tail areas and quantiles. scipy.special is imported on first use, because it is slow to load."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._estimation.covariance import Reference


def two_sided_tail(statistic: ArrayLike, df: ArrayLike = np.inf) -> Floats:
    """Of Student's t, or of the normal where df is infinite."""
    from scipy import special

    below, normal = -np.abs(statistic), np.isinf(df)
    if normal.all():
        return 2 * special.ndtr(below)
    return 2 * np.where(normal, special.ndtr(below), special.stdtr(df, below))


def critical_value(level: float, df: ArrayLike = np.inf) -> Any:
    """A number, or an array like df."""
    from scipy import special

    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise ModelError(f"A confidence level lies between 0 and 1, such as 0.95; not {level!r}.")
    upper = 0.5 + level / 2
    if np.ndim(df) == 0:
        return float(special.ndtri(upper) if np.isinf(df) else special.stdtrit(df, upper))
    distinct, places = np.unique(df, return_inverse=True)  # each quantile is a search

    def quantile(df: Floats) -> Floats:
        return np.where(np.isinf(df), special.ndtri(upper), special.stdtrit(df, upper))

    if len(distinct) < 1000:
        return quantile(distinct)[places].reshape(np.shape(df))
    # Its log is so smooth in 1 / df that a short series has all the digits that the search finds.
    series = np.polynomial.Chebyshev.interpolate(lambda x: np.log(quantile(1 / x)), 24, (0, 1))
    values = np.exp(series(1 / np.maximum(distinct, 1)))
    values[distinct < 1] = quantile(distinct[distinct < 1])
    return values[places].reshape(np.shape(df))


def chi_squared_tail(statistic: ArrayLike, df: ArrayLike) -> Floats:
    from scipy import special

    return special.chdtrc(df, statistic)


def f_tail(statistic: ArrayLike, df: ArrayLike, df_resid: ArrayLike) -> Floats:
    from scipy import special

    return special.fdtrc(df, df_resid, statistic)


def joint_tail(statistic: ArrayLike, df: ArrayLike, denominator: ArrayLike) -> Floats:
    """Of a statistic in chi-squared form: by F, or by chi-squared where `denominator` is inf."""
    by_f = f_tail(np.divide(statistic, np.maximum(df, 1)), df, denominator)
    return np.where(np.isinf(denominator), chi_squared_tail(statistic, df), by_f)


def wald_tail(statistic: ArrayLike, reference: Reference, contrasts: Floats) -> Floats:
    """Of the test that these independent contrasts are all zero."""
    df, count = reference.joint(contrasts), len(contrasts)
    return joint_tail(np.multiply(statistic, reference.shrinkage(df, count)), count, df)
