"""Comparisons of fits."""

from collections.abc import Sequence

import pandas as pd

from panelglm._errors import ModelError
from panelglm._fit import Fit
from panelglm._inference import compare
from panelglm._inference.hausman import hausman as hausman_test
from panelglm._results.fitted import Fitted


def _opened(name: str, *fits: Fit) -> list[Fitted]:
    for fit in fits:
        if not isinstance(fit, Fit):
            raise ModelError(f"{name} takes fits, each as an argument; not {type(fit).__name__}.")
    return [fit._fitted for fit in fits]


def anova(*fits: Fit) -> pd.DataFrame:
    """Test each of several nested fits against the one before.

    The test is the likelihood ratio, or F where the dispersion is estimated and there is no random
    term. If the smaller model has a parameter on the larger one's boundary (Poisson in negbin,
    pooled in a random intercept), the p-value is the mean of those on `df` and `df` - 1 degrees of
    freedom, which halves it for one parameter. Fits that do not nest, in their families, columns,
    offsets or groups, get their criteria and no test. So does Poisson against a zip whose zero part
    has slopes.

    Returns
    -------
    DataFrame
        A row a fit: parameters, loglik, aic, bic, statistic, df and p_value.

    Examples
    --------
    >>> import panelglm as pg
    >>> pooled = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
    >>> pg.anova(pooled, pooled.update(". ~ . + (1 | nr)"))["parameters"].tolist()
    [2, 3]
    """
    if len(fits) < 2:
        raise ModelError("pg.anova() compares two or more fits; for one, use fit.anova().")
    return compare.anova(_opened("pg.anova()", *fits))


def hausman(
    consistent: Fit, efficient: Fit, *, slopes: str | Sequence[str] | None = None
) -> pd.Series:
    """Hausman's test that two fits estimate the same slopes: statistic, df and p_value.

    It covers the finite slopes that both have, but for period dummies and other terms whose mean
    is the same in every unit; ``attrs["slopes"]`` lists them. Both covariances take the efficient
    fit's residual variance. It raises if their difference is not positive definite, since the
    statistic then has no distribution.

    Parameters
    ----------
    slopes : str or list of str, optional
        Compare exactly these coefficients.

    Examples
    --------
    >>> import panelglm as pg
    >>> males = pg.dataset("males")
    >>> within = pg.fit("union ~ wage + married + strata(nr)", males, "binomial")
    >>> random = pg.fit("union ~ wage + married + (1 | nr)", males, "binomial")
    >>> int(pg.hausman(within, random).df)
    2
    """
    return hausman_test(_opened("pg.hausman()", consistent, efficient), slopes)
