"""Tests between fits: likelihood ratios and Hausman's."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd

from panelglm._errors import ConvergenceWarning, ModelError, PanelGLMWarning, warn
from panelglm._inference.by_wald import extra_terms_test
from panelglm._inference.nesting import obstacle, removed
from panelglm._results.distributions import chi_squared_tail, f_tail
from panelglm._results.fitted import Fitted
from panelglm._results.null import (
    REFITTED,
    deviance,
    falls_back_on_wald,
    refit,
    unrestricted,
    warn_of_default,
)
from panelglm._results.penalised import are_tilted, is_penalised, needs_one_penalty, penalised_gain


def anova(fits: list[Fitted]) -> pd.DataFrame:
    check_fits("pg.anova()", fits, all(fit.effects.maximises for fit in fits))
    for a, b in pairwise(fits):
        _check_likelihoods(a, b)
    fits, note = _on_one_likelihood(fits)
    largest = max(fits, key=_size) if all(fit.family.profiled for fit in fits) else None
    by_wald = falls_back_on_wald("pg.anova()", *fits) or _lack_rows(fits)
    tests = [(math.nan,) * 3, *(_test(a, b, largest, by_wald) for a, b in pairwise(fits))]
    table = pd.DataFrame(
        [
            (_size(fit), fit.estimates.loglik, *fit.criteria, *test)
            for fit, test in zip(fits, tests, strict=True)
        ],
        columns=["parameters", "loglik", "aic", "bic", "statistic", "df", "p_value"],
    )
    test = "wald" if by_wald else "F" if largest else "lr"
    table.attrs.update(test=test, formulas=[fit.recipe.formula for fit in fits])
    if note:
        table.attrs["note"] = note
        warn(PanelGLMWarning(note))
    return table


def _lack_rows(fits: list[Fitted]) -> bool:
    """Which a ratio of adjusted likelihoods needs."""
    lacking = any(are_tilted(a, b) and not (a.held and b.held) for a, b in pairwise(fits))
    if lacking:
        warn(
            PanelGLMWarning(
                "pg.anova() goes by Wald's statistic: a ratio of adjusted likelihoods needs the "
                "rows, which these fits do not hold."
            )
        )
    return lacking


def _size(fit: Fitted) -> int:
    return int(fit.estimates.parameter_count)


def check_fits(name: str, fits: list[Fitted], by_likelihood: bool = True) -> None:
    for fit in fits:
        fit.effects.require_likelihood(name, "wald() or drop1() on the larger model, or qic")
        covariance = fit.estimates.covariance
        if (errors := covariance.describe()) and not covariance.by_default:
            raise ModelError(
                f"{name} is not valid when the covariance is {errors}; use wald() or drop1() on "
                "the larger model."
            )
    for a, b in pairwise(fits):
        _check_rows(name, a, b)
    if by_likelihood:
        warn_of_default(name, *fits)
    if not all(fit.estimates.converged for fit in fits):
        warn(ConvergenceWarning(f"A fit did not converge, so {name} may be wrong."))


def _check_rows(name: str, a: Fitted, b: Fitted) -> None:
    used, other = a.sample.used, b.sample.used
    if a.estimates.nobs != b.estimates.nobs or (len(used) == len(other) and (used != other).any()):
        raise ModelError(
            f"{name} needs fits to the same rows, but these use different rows "
            f"({a.estimates.nobs:,} and {b.estimates.nobs:,}); drop the incomplete rows first."
        )
    same = a.target.name == b.target.name and a.options.weights == b.options.weights
    if a.held is not None and b.held is not None:
        same = np.array_equal(_outcomes(a), _outcomes(b))
    if not same:
        raise ModelError(
            f"{name} needs fits to the same rows, response and weights, but these differ "
            f"({a.target.name} and {b.target.name}); fit both to one data set."
        )
    types = a.estimates.weight_type, b.estimates.weight_type
    if None not in types and types[0] != types[1]:
        raise ModelError(
            f"{name} needs weights of one meaning, but these are {types[0]} and {types[1]} "
            "weights; give both fits the same weight_type=."
        )


def _outcomes(fitted: Fitted) -> np.ndarray:
    """The responses and their weights."""
    model = fitted.model()
    assert model.design.response is not None
    values, weights = model.design.response.values, model.rows.weights
    return np.array([values, np.ones(len(values)) if weights is None else weights])


def _check_likelihoods(a: Fitted, b: Fitted) -> None:
    if (first := removed(a)) != (second := removed(b)):
        raise ModelError(min(own[1] for own in (first, second) if own))
    if is_penalised(a) != is_penalised(b) or (is_penalised(a) and not a.family.same_as(b.family)):
        raise ModelError(
            "A fit with Firth's penalty compares only with another of its family and link; give "
            'both bias_correction="firth", or neither.'
        )
    if (
        a.family.same_as(b.family)
        and a.family.has_theta
        and a.effects.corrects_bias != b.effects.corrects_bias
    ):
        raise ModelError(
            "An adjusted likelihood compares with no plain one; give both the same bias_correction."
        )
    if any(fit.options.one_step and not fit.family.has_theta for fit in (a, b)):
        raise ModelError("Bias-corrected estimates maximise no likelihood; use wald() or drop1().")
    if a.family.discrete != b.family.discrete or (
        not (a.family.has_likelihood and b.family.has_likelihood or a.family.same_as(b.family))
    ):
        raise ModelError(
            f"The likelihoods of {a.family.name} and {b.family.name} fits are not on one scale "
            "(one is a density, or a quasi-likelihood); compare fits of one family."
        )


def _on_one_likelihood(fits: list[Fitted]) -> tuple[list[Fitted], str | None]:
    """REML criteria compare only with one another, and only under the same fixed terms."""
    restricted = [fit.restricted for fit in fits]
    if not any(restricted):
        return _on_one_approximation(fits)
    if all(restricted) and all(_same_columns(a, b) for a, b in pairwise(fits)):
        return fits, None
    return list(map(unrestricted, fits)), REFITTED


def _same_columns(a: Fitted, b: Fitted) -> bool:
    """Also where two data frames give the same names to other numbers."""
    if set(a.parameters.names) != set(b.parameters.names):
        return False
    if a.held is None or b.held is None:
        return True
    first, second = (
        dict(zip(m.names, m.columns, strict=True)) for m in (a.held.design.main, b.held.design.main)
    )
    return all(np.array_equal(column, second[name]) for name, column in first.items())


def _on_one_approximation(fits: list[Fitted]) -> tuple[list[Fitted], str | None]:
    """Laplace's error would otherwise count as evidence."""
    laplace = [fit.effects.approximation(fit.family, fit.options, fit.parameters) for fit in fits]
    if not (True in laplace and False in laplace):
        return fits, None

    def by_laplace(fit: Fitted) -> Fitted:
        model = fit.model("Refitting by the Laplace approximation")
        return refit(fit, model.but(options=model.options._replace(quadrature=1)))

    refitted = [by_laplace(f) if own is False else f for f, own in zip(fits, laplace, strict=True)]
    return refitted, "One fit uses the Laplace approximation, so all are refitted by Laplace."


def _may_nest(small: Fitted, large: Fitted) -> bool:
    within = large.family.same_as(small.family) or large.family.has_on_boundary(small.family)
    # Absorbed intercepts are coefficients like any others, whose columns decide.
    as_columns = small.effects.independent_rows and large.effects.independent_rows
    return within and (as_columns or large.effects.contains(small.effects))


def _bounded(fit: Fitted) -> int:
    """How many parameters have the smaller model at an end of their range."""
    effects = sum(len(own.labels) for own in fit.parameters.covariances)
    return effects + fit.family.bounded_parameters


def _test(
    a: Fitted, b: Fitted, largest: Fitted | None, by_wald: bool
) -> tuple[float, float, float]:
    """By F on the dispersion of `largest`, if it is given."""
    small, large = sorted((a, b), key=_size)
    df, low = _size(large) - _size(small), small.estimates.loglik
    if largest is None:
        gain, size = 2 * (large.estimates.loglik - low), 1e3 + abs(low)
    else:
        gain, size = deviance(small) - deviance(large), deviance(small)
    if not (df and _may_nest(small, large)):
        return math.nan, df, math.nan
    if why := obstacle(small, large):
        pair = f"{small.recipe.formula!r} against {large.recipe.formula!r}"
        warn(PanelGLMWarning(f"No test (NaN) of {pair}: {why}."))
    if by_wald and not why:
        return extra_terms_test(small, large)
    if not why and needs_one_penalty(small, large):
        gain = penalised_gain(small, large)
    if why or not gain >= -2e-6 * size:
        return math.nan, df, math.nan
    gain = max(gain, 0.0)
    if largest is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = np.float64(gain / df) / (largest.estimates.dispersion or 0.0)
        return statistic, df, float(f_tail(statistic, df, largest.estimates.df_resid))
    p_value = float(chi_squared_tail(gain, df))
    if _bounded(large) > _bounded(small):
        p_value = (p_value + (float(chi_squared_tail(gain, df - 1)) if df > 1 else 0.0)) / 2
    return gain, df, p_value
