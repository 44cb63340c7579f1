"""Wald's statistic in place of a likelihood ratio, for estimates that maximise no likelihood."""

import math

import numpy as np

from panelglm._results.coefficients import coefficients, wald_statistic
from panelglm._results.distributions import wald_tail
from panelglm._results.fitted import Fitted


def extra_terms_test(small: Fitted, large: Fitted) -> tuple[float, int, float]:
    """That the coefficients which only `large` has are zero: the statistic, its df and p-value.

    They are NaN unless those are all that it adds.
    """
    own, others = (
        {n for n, b in zip(fit.parameters.names, coefficients(fit), strict=True) if not np.isnan(b)}
        for fit in (large, small)
    )
    extra = [name in own - others for name in large.parameters.names]
    df = int(large.estimates.parameter_count - small.estimates.parameter_count)
    if not 0 < sum(extra) == df:
        return math.nan, df, math.nan
    contrasts = np.eye(len(extra))[extra]
    statistic = wald_statistic(large, contrasts)
    return statistic, df, float(wald_tail(statistic, large.reference, contrasts))
