"""Tail areas and quantiles. scipy.special is imported on first use, because it is slow to load."""

import numpy as np
from numpy.typing import ArrayLike

from panelglm._design import Floats
from panelglm._errors import ModelError


def two_sided_tail(statistic: ArrayLike, df: float = np.inf) -> Floats:
    """Of Student's t, or of the normal if df is infinite."""
    from scipy import special

    below = -np.abs(statistic)
    return 2 * (special.ndtr(below) if np.isinf(df) else special.stdtr(df, below))


def critical_value(level: float, df: float = np.inf) -> float:
    from scipy import special

    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise ModelError(f"A confidence level lies between 0 and 1, such as 0.95; not {level!r}.")
    upper = 0.5 + level / 2
    return float(special.ndtri(upper) if np.isinf(df) else special.stdtrit(df, upper))


def chi_squared_tail(statistic: ArrayLike, df: ArrayLike) -> Floats:
    from scipy import special

    return special.chdtrc(df, statistic)


def f_tail(statistic: ArrayLike, df: ArrayLike, df_resid: ArrayLike) -> Floats:
    from scipy import special

    return special.fdtrc(df, df_resid, statistic)
