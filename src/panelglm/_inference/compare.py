"""Tests between fits: likelihood ratios and Hausman's."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from panelglm._errors import ConvergenceWarning, ModelError, PanelGLMWarning, warn
from panelglm._families import Family, choose
from panelglm._inference.hypotheses import single_test
from panelglm._inference.intervals import baselines
from panelglm._models.estimate import listed, make_model
from panelglm._results.coefficients import quadratic_form
from panelglm._results.distributions import chi_squared_tail, f_tail
from panelglm._results.null import is_glm, quietly
from panelglm._results.results import Results
from panelglm._results.state import State, solve_state

# The families that each one has on its boundary.
LIMITS = {
    "negbin": ("poisson",),
    "zip": ("poisson",),
    "zinb": ("poisson", "negbin", "zip"),
    "hurdle_negbin": ("hurdle_poisson",),
}


def anova(*fits: Results) -> pd.DataFrame:
    """Test each of several nested fits against the one before.

    The test is the likelihood ratio, or F where the dispersion is estimated and there is no random
    term. If the smaller model has a parameter on the larger one's boundary (Poisson in negbin,
    pooled in a random intercept), the p-value is the mean of those on `df` and `df` - 1 degrees of
    freedom, which halves it for one parameter. Fits that cannot be nested get their criteria and no
    test; that the terms of one lie within the other's is for the caller to ensure.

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
    _check_fits("pg.anova()", fits)
    for a, b in pairwise(fit._state for fit in fits):
        _check_likelihoods(a, b)
    fits, note = _on_one_approximation(fits)
    largest = max(fits, key=lambda fit: fit._state.estimates.count)._state
    by_f = all(is_glm(fit._state) and fit._state.family.dispersed for fit in fits)
    tests = [(math.nan,) * 3, *(_test(a, b, largest if by_f else None) for a, b in pairwise(fits))]
    table = pd.DataFrame(
        [
            (fit._state.estimates.count, fit.loglik, fit.aic, fit.bic, *test)
            for fit, test in zip(fits, tests, strict=True)
        ],
        columns=["parameters", "loglik", "aic", "bic", "statistic", "df", "p_value"],
    )
    table.attrs.update(test="F" if by_f else "lr", formulas=[fit.formula for fit in fits])
    if note:
        table.attrs["note"] = note
        warn(PanelGLMWarning(note))
    return table


def _check_fits(name: str, fits: tuple[Results, ...]) -> None:
    for fit in fits:
        if not isinstance(fit, Results):
            raise ModelError(f"{name} takes fits, each as an argument; not {type(fit).__name__}.")
        if fit._state.covariance_note is not None:
            raise ModelError(
                f"{name} is not valid when the covariance is {fit._state.covariance_note}; use "
                "wald() or drop1() on the larger model."
            )
    for a, b in pairwise(fit._state for fit in fits):
        _check_rows(name, a, b)
    if not all(fit.converged for fit in fits):
        warn(ConvergenceWarning(f"A fit did not converge, so {name} may be wrong."))


def _check_rows(name: str, a: State, b: State) -> None:
    used, other = a.sample.used, b.sample.used
    if a.estimates.nobs != b.estimates.nobs or (len(used) == len(other) and (used != other).any()):
        raise ModelError(
            f"{name} needs fits to the same rows, but these use different rows "
            f"({a.estimates.nobs:,} and {b.estimates.nobs:,}); drop the incomplete rows first."
        )
    same = a.target.name == b.target.name and a.options.weights == b.options.weights
    if a.live is not None and b.live is not None:
        same = np.array_equal(_outcomes(a), _outcomes(b))
    if not same:
        raise ModelError(
            f"{name} needs fits to the same rows, response and weights, but these differ "
            f"({a.target.name} and {b.target.name}); fit both to one data set."
        )


def _outcomes(state: State) -> np.ndarray:
    """The responses and their weights."""
    model = state.rows().model
    assert model.design.response is not None
    values, weights = model.design.response.values, model.outcome.weights
    return np.array([values, np.ones(len(values)) if weights is None else weights])


def _effects(state: State, kind: str) -> set[str]:
    return set(state.sample.groups) if state.estimates.kind == kind else set()


def _check_likelihoods(a: State, b: State) -> None:
    if _effects(a, "conditional") != _effects(b, "conditional"):
        raise ModelError(
            "A conditional likelihood cannot be compared with an unconditional one, or with one on "
            "other strata, by AIC or likelihood ratio; use pg.hausman(), or test within() against "
            "between() with wald()."
        )
    if _effects(a, "absorbed") != _effects(b, "absorbed") and not (
        a.family.linear and b.family.linear
    ):
        raise ModelError(
            "Outside linear models, fits that absorb different factors with fe() have no valid "
            "likelihood ratio; use pg.hausman(), or a random intercept."
        )
    if a.options.bias_correction or b.options.bias_correction:
        raise ModelError("Bias-corrected estimates maximise no likelihood; use wald() or drop1().")
    if a.options.reml != b.options.reml or (
        a.options.reml and set(a.estimates.names) != set(b.estimates.names)
    ):
        raise ModelError(
            "REML fits compare only with REML fits that have the same fixed terms; "
            "fit them all with reml=False."
        )
    if a.family.dispersed != b.family.dispersed or (
        (a.family.quasi or b.family.quasi) and not _same_family(a.family, b.family)
    ):
        raise ModelError(
            f"The likelihoods of {a.family.name} and {b.family.name} fits are not on one scale "
            "(one is a density, or a quasi-likelihood); compare fits of one family."
        )


def _same_family(a: Family, b: Family) -> bool:
    return (a.name, a.link, a.variance) == (b.name, b.link, b.variance)


def _on_one_approximation(fits: tuple[Results, ...]) -> tuple[tuple[Results, ...], str | None]:
    """Laplace's error would otherwise count as evidence."""
    exact = ["quadrature" in fit.method for fit in fits]
    if not (any(exact) and any("Laplace" in fit.method for fit in fits)):
        return fits, None

    def by_laplace(fit: Results) -> Results:
        data, model, _ = fit._state.rows("Refitting by the Laplace approximation")
        other = make_model(model.family, model.design, model.options._replace(quadrature=1))
        with quietly():
            return Results(solve_state(other, fit._state.recipe, data))

    refitted = tuple(by_laplace(f) if again else f for f, again in zip(fits, exact, strict=True))
    return refitted, "One fit uses the Laplace approximation, so all are refitted by Laplace."


def _may_nest(small: State, large: State) -> bool:
    limit = small.family.name in LIMITS.get(large.family.name, ())
    if not (_same_family(small.family, large.family) or limit):
        return False
    if small.family.link != large.family.link:
        return False
    # A random effect is no special case of dummies, nor the reverse.
    kinds = {small.estimates.kind, large.estimates.kind}
    return kinds != {"random", "absorbed"} and (small.estimates.kind != "random" or len(kinds) == 1)


def _bounded(state: State) -> int:
    """How many parameters have the smaller model at an end of their range."""
    effects = sum(len(covariance.labels) for covariance in state.estimates.covariances)
    return effects + state.family.has_theta + (state.family.kind == "inflated")


def _test(a: Results, b: Results, largest: State | None) -> tuple[float, float, float]:
    """By F on the dispersion of `largest`, if it is given."""
    small, large = sorted((a, b), key=lambda fit: fit._state.estimates.count)
    df = large._state.estimates.count - small._state.estimates.count
    if largest is None:
        gain, size = 2 * (large.loglik - small.loglik), 1e3 + abs(small.loglik)
    else:
        gain, size = small.deviance - large.deviance, small.deviance
    if not (df and _may_nest(small._state, large._state) and gain >= -2e-6 * size):
        return math.nan, df, math.nan
    gain = max(gain, 0.0)
    if largest is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = np.float64(gain / df) / (largest.estimates.dispersion or 0.0)
        return statistic, df, float(f_tail(statistic, df, largest.estimates.df_resid))
    p_value = float(chi_squared_tail(gain, df))
    if _bounded(large._state) > _bounded(small._state):
        p_value = (p_value + (float(chi_squared_tail(gain, df - 1)) if df > 1 else 0.0)) / 2
    return gain, df, p_value


def hausman(
    consistent: Results, efficient: Results, *, slopes: str | Sequence[str] | None = None
) -> pd.Series:
    """Hausman's test that two fits estimate the same slopes: statistic, df and p_value.

    It covers the finite slopes that both have, and raises if the difference of their covariances
    is not positive definite, since the statistic then has no distribution.

    Parameters
    ----------
    slopes : str or list of str, optional
        Compare only these coefficients. Leave out terms that vary over time alone, such as year
        dummies: both fits estimate them equally well, so the difference is nearly singular.

    Examples
    --------
    >>> import panelglm as pg
    >>> males = pg.dataset("males")
    >>> within = pg.fit("union ~ wage + married + strata(nr)", males, "binomial")
    >>> random = pg.fit("union ~ wage + married + (1 | nr)", males, "binomial")
    >>> int(pg.hausman(within, random).df)
    2
    """
    fits = (consistent, efficient)
    _check_fits("pg.hausman()", fits)
    a, b = (fit._state for fit in fits)
    counts = a.family.variance == b.family.variance == "mu"
    if a.family.link != b.family.link or not (counts or _same_family(a.family, b.family)):
        raise ModelError("pg.hausman() needs fits of one family and link, so that slopes compare.")
    if a.target.base != b.target.base:
        raise ModelError("pg.hausman() needs fits with the same reference level.")
    first, second = (
        fit.coef.index[np.isfinite(fit.coef) & ~np.array(baselines(fit._state), bool)]
        for fit in fits
    )
    both = first.intersection(second, sort=False)
    if slopes is not None:
        names = list(slopes) if pd.api.types.is_list_like(slopes) else [slopes]
        both = both[both.isin([choose("A name in slopes=", name, tuple(both)) for name in names])]
    if both.empty:
        raise ModelError("The fits have no finite slope in common, so there is nothing to compare.")
    gap = (consistent.coef[both] - efficient.coef[both]).to_numpy()
    wide, narrow = (fit.vcov.loc[both, both].to_numpy() for fit in fits)
    # Shrinking the first a little keeps a difference of rounding errors from passing.
    if np.isnan(quadratic_form(gap, (1 - 1e-8) * wide - narrow)):
        tighter = both[wide.diagonal() <= narrow.diagonal()].tolist()
        cause = f" (the first fit is at least as precise for {listed(tighter)})" if tighter else ""
        advice = (
            "Check that the consistent fit comes first"
            if len(tighter) == len(both)
            else "Name the slopes of interest in slopes=, leaving out year dummies and trends"
        )
        raise ModelError(
            f"The difference of the covariances is not positive definite{cause}, so Hausman's "
            f"statistic has no distribution. {advice}; or fit a hybrid model and use "
            'wald("within(x) = between(x)"), which has no such failure.'
        )
    statistic = quadratic_form(gap, wide - narrow)
    return single_test(statistic, len(both), float(chi_squared_tail(statistic, len(both))))
