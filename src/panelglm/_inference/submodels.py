"""Tests and choices that refit the model with other terms, on the same rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import MAIN, NOMINAL, SHAPE, Floats, Matrix, Parts
from panelglm._errors import (
    BiasError,
    ConvergenceWarning,
    ModelError,
    PanelGLMWarning,
    choose,
    collecting_warnings,
    listed,
    warn,
)
from panelglm._formula import FixedTerm, fixed_terms, keep_terms
from panelglm._inference.by_wald import extra_terms_test
from panelglm._options import Options
from panelglm._parameters import TermBlock
from panelglm._results.coefficients import coefficients, redundant, wald_statistic
from panelglm._results.distributions import joint_tail
from panelglm._results.fitted import Fitted
from panelglm._results.null import (
    REFITTED,
    allow_likelihood,
    falls_back_on_wald,
    likelihood_objection,
    likelihood_ratio,
    refit,
    unrestricted,
    value_scale,
)
from panelglm._results.penalised import is_tilted
from panelglm._results.pipeline import fit_formula


class Test(NamedTuple):
    df: int
    statistic: float  # chi-squared; for a likelihood ratio, before any dispersion divides it
    converged: bool
    denominator: float = math.nan  # the degrees of freedom that its F distribution has
    singular: bool = False  # the covariance of its coefficients
    shrinkage: float = 1.0


def _with_parts(fitted: Fitted, parts: Parts) -> Fitted:
    model = fitted.model()
    return refit(fitted, model.but(data=model.data.derived(lambda _: parts)))


def _keeping(fitted: Fitted, kept: list[TermBlock]) -> Fitted:
    parts = {
        part: matrix.with_terms(term.key for term in kept if term.part == part)
        for part, matrix in fitted.model().design.parts.items()
    }
    return _with_parts(fitted, parts)


def _by_wald(fitted: Fitted, test: str | None) -> bool:
    if test is None:
        return bool(likelihood_objection(fitted))
    if choose("test", test, ("lr", "wald")) == "lr":
        if falls_back_on_wald("The test", fitted):
            return True
        allow_likelihood(fitted, "A likelihood ratio", 'test="wald"')
    return test == "wald"


def _terms(fitted: Fitted, purpose: str = "This") -> list[TermBlock]:
    found = fitted.parameters.terms(fitted.model(purpose).design)
    if not found:
        raise ModelError(f"{purpose} tests terms, and the model has none; add one.")
    return found


def _contrasts(fitted: Fitted, term: TermBlock, across: Floats | None = None) -> Floats:
    """The term's coefficients that are not aliased, or these contrasts `across` each column's."""
    positions = term.positions[~redundant(fitted)[term.positions].any(axis=1)]
    chosen = np.eye(fitted.parameters.count)[positions.ravel()]
    return chosen if across is None else np.kron(np.eye(len(positions)), across) @ chosen


def _ratio(small: Fitted, large: Fitted, fitted: Fitted, contrasts: Floats) -> Test:
    """It is referred to the distribution of these contrasts in `fitted`."""
    df = large.estimates.parameter_count - small.estimates.parameter_count
    gain = likelihood_ratio(small, large)
    converged = small.estimates.converged and large.estimates.converged and not math.isnan(gain)
    denominator = fitted.reference.joint(contrasts) if len(contrasts) else fitted.df
    return Test(df, gain, converged, denominator)


def _wald(fitted: Fitted, contrasts: Floats) -> Test:
    if not len(contrasts):
        return Test(0, math.nan, True)
    statistic, denominator = wald_statistic(fitted, contrasts), fitted.reference.joint(contrasts)
    finite = np.isfinite(coefficients(fitted)[contrasts.any(axis=0)]).all()
    singular = bool(math.isnan(statistic) and finite)
    shrinkage = fitted.reference.shrinkage(denominator, len(contrasts))
    singular |= math.isnan(denominator)
    converged = fitted.estimates.converged
    return Test(len(contrasts), statistic, converged, denominator, singular, shrinkage)


def _table(fitted: Fitted, tests: dict[str, Test], by_wald: bool) -> pd.DataFrame:
    df = np.array([test.df for test in tests.values()])
    raw = np.array([test.statistic if test.df else math.nan for test in tests.values()])
    linear, columns = fitted.is_least_squares, {"df": df}
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = raw if by_wald else raw / value_scale(fitted)
        if linear and not by_wald:
            columns |= {"sum_sq": np.where(df > 0, raw, 0.0), "mean_sq": raw / df}
        shrunk = statistic * [test.shrinkage for test in tests.values()]
        p_value = joint_tail(shrunk, df, [test.denominator for test in tests.values()])
        statistic = statistic / df if linear else statistic
    table = pd.DataFrame(
        columns | {"statistic": statistic, "p_value": p_value},
        pd.Index(list(tests), dtype=object, name="term"),
    )
    table.attrs["test"] = "wald" if by_wald else "lr"
    if failed := [label for label, test in tests.items() if not test.converged]:
        table.loc[failed, ["statistic", "p_value"]] = np.nan
        warn(ConvergenceWarning(f"No test (NaN) for {listed(failed)}: a fit did not converge."))
    if singular := [label for label, test in tests.items() if test.singular and test.converged]:
        warn(
            PanelGLMWarning(
                f"No test (NaN) for {listed(singular)}: the covariance is singular, as it is with "
                "no more clusters than a term has coefficients, or where one cluster alone "
                "identifies one of them; test fewer with wald()."
            )
        )
    return table


def _by_maximum_likelihood(
    method: Callable[[Fitted, str], pd.DataFrame], fitted: Fitted
) -> pd.DataFrame:
    warn(PanelGLMWarning(REFITTED))
    table = method(unrestricted(fitted), "lr")
    table.attrs["note"] = REFITTED
    return table


def _in_turn(fitted: Fitted, found: list[TermBlock]) -> dict[str, Test]:
    """Each term given those before it, at the whole model's variances, as lmer's anova has it.

    With U'U the information and U upper triangular, row j of U is the contrast that coefficient j
    adds to those before it. U is also the inverse of the covariance's upper triangular root.
    """
    kept = np.flatnonzero(~np.isnan(coefficients(fitted)))
    root = fitted.estimates.covariance.lower_root(kept[::-1])[::-1, ::-1]
    added = np.zeros((fitted.parameters.count,) * 2)
    added[np.ix_(kept, kept)] = np.linalg.inv(root / root.diagonal())
    return {term.label: _wald(fitted, _contrasts(fitted, term) @ added) for term in found}


def anova(fitted: Fitted, test: str | None) -> pd.DataFrame:
    by_wald, found = _by_wald(fitted, test), _terms(fitted, "anova()")
    if fitted.restricted and not by_wald:
        return _by_maximum_likelihood(anova, fitted)
    if fitted.restricted and not fitted.estimates.covariance.is_sandwich:
        return _table(fitted, _in_turn(fitted, found), by_wald)
    tests, before = {}, None if by_wald else _keeping(fitted, [])
    for k, term in enumerate(found, 1):
        fit = fitted if k == len(found) else _keeping(fitted, found[:k])
        if before is None:
            tests[term.label] = _wald(fit, _contrasts(fit, _terms(fit)[-1]))
        else:
            tests[term.label], before = _ratio(before, fit, fitted, _contrasts(fitted, term)), fit
    table = _table(fitted, tests, by_wald)
    if "sum_sq" in table:
        df, scale = fitted.estimates.df_resid, value_scale(fitted)
        table.loc["Residuals"] = [df, scale * df, scale, np.nan, np.nan]
        table["df"] = table["df"].astype(type(df))
    return table


def _outermost(fitted: Fitted, found: list[TermBlock]) -> list[TermBlock]:
    """The terms that no interaction contains."""
    plan = fitted.recipe.plan
    variables = {
        (part, term.label): {node.label for node in term.variables}
        for part, side in plan.parts.items()
        for term in side.terms
    }
    return [
        term
        for term in found
        if not any(
            part == term.part and variables[part, term.key] < other
            for (part, _), other in variables.items()
        )
    ]


def drop1(fitted: Fitted, test: str | None) -> pd.DataFrame:
    by_wald, found = _by_wald(fitted, test), _terms(fitted, "drop1()")
    if fitted.restricted and not by_wald:
        return _by_maximum_likelihood(drop1, fitted)
    tests = {}
    for term in _outermost(fitted, found):
        contrasts = _contrasts(fitted, term)
        if by_wald:
            tests[term.label] = _wald(fitted, contrasts)
        else:
            small = _keeping(fitted, [other for other in found if other is not term])
            tests[term.label] = _ratio(small, fitted, fitted, contrasts)
    return _table(fitted, tests, by_wald)


def parallel_test(fitted: Fitted, test: str | None) -> pd.DataFrame:
    shift = np.array([block.shift for block in fitted.parameters.of(NOMINAL)])
    if not len(shift):
        raise ModelError("parallel_test() needs an ordinal model with thresholds, so no strata().")
    if len(fitted.family.levels) < 3:
        raise ModelError("With two outcome levels there is one threshold, and nothing to test.")
    by_wald, design = _by_wald(fitted, test), fitted.model("parallel_test()").design
    if not design.main.terms:
        raise ModelError("parallel_test() frees the parallel terms, and the model has none.")
    unparallel = np.linalg.svd(shift[None])[2][1:]
    tests, old = {}, design.part(NOMINAL)
    for key in design.main.terms:
        own = design.main.with_terms([key])
        span = range(len(old.names), len(old.names) + len(own.names))
        nominal = Matrix(
            old.names + own.names, old.columns + own.columns, True, old.terms | {key: span}
        )
        main = design.main.with_terms(other for other in design.main.terms if other != key)
        if key in old.terms:  # free already, and so aliased here
            tests[key] = Test(0, math.nan, True)
            continue
        scale = {part: own for part, own in design.parts.items() if part == SHAPE}
        freed = _with_parts(fitted, {MAIN: main, NOMINAL: nominal, **scale})
        *_, term = (own for own in _terms(freed) if own.part == NOMINAL)
        bent = _contrasts(freed, term, unparallel)
        tests[key] = _wald(freed, bent) if by_wald else _ratio(fitted, freed, freed, bent)
    return _table(fitted, tests, by_wald)


def step(fitted: Fitted, k: float) -> Fitted:
    if isinstance(k, bool) or not isinstance(k, Real) or not 0 <= k < math.inf:
        raise ModelError(f"k is the penalty a parameter, such as 2 or log(nobs); not {k!r}.")
    if not (by_wald := falls_back_on_wald("Selection", fitted)):
        allow_likelihood(fitted, "Selection by AIC", "drop1(), which is Wald")
    if not fitted.family.has_likelihood:
        raise ModelError(f"{fitted.family.name} has no likelihood, and so no AIC; use drop1().")
    data = fitted.source("step()")
    formula, two_part = fitted.recipe.formula, fitted.recipe.options.two_part
    scope = fixed_terms(formula, two_part=two_part)

    compared = fitted.options
    if fitted.restricted:
        warn(PanelGLMWarning(f"{REFITTED} The one that is chosen is fitted by REML."))
        compared = compared._replace(reml=False)

    def fit(kept: frozenset[FixedTerm], options: Options) -> Fitted:
        text = keep_terms(formula, kept, two_part=two_part)
        return fit_formula(text, data, fitted.family.name, options, fitted.sample.used)

    @cache
    def candidate(kept: frozenset[FixedTerm]) -> Fitted:
        with collecting_warnings():
            found = fit(kept, compared)
        if is_tilted(fitted):
            return found
        return replace(
            found, held=None, data=None, solution=None, known={"reference": found.reference}
        )

    def change(kept: frozenset[FixedTerm]) -> float:
        """In the criterion, from that of the current terms."""
        try:
            new, old = candidate(kept), candidate(current)
        except BiasError:  # as for lag(y) without initial(y)
            return math.inf
        if not (new.estimates.converged and old.estimates.converged):
            return -math.inf if new.estimates.converged else math.inf
        df = new.estimates.parameter_count - old.estimates.parameter_count
        if df and not by_wald and is_tilted(fitted):
            gain = likelihood_ratio(*((old, new) if df > 0 else (new, old)))
            return math.inf if math.isnan(gain) else k * df - math.copysign(gain, df)
        if not (by_wald and df):
            after, before = new.estimates.loglik, old.estimates.loglik  # infinite in exact fits
            return k * df - 2 * (0.0 if after == before else after - before)
        gain = extra_terms_test(*((old, new) if df > 0 else (new, old)))[0]
        return math.inf if math.isnan(gain) else k * df - math.copysign(gain, df)

    current, seen = frozenset(scope), set()
    while True:
        seen.add(current)  # Wald's statistics, unlike a criterion, could lead in a circle
        others = (own for own in _neighbours(current, scope) if own not in seen)
        best = min(others, key=change, default=current)
        # A term that changes nothing is aliased, and goes.
        margin = 1e-7 if len(best) < len(current) else -2e-7
        if best == current or not change(best) < margin:
            return fitted if len(current) == len(scope) else fit(current, fitted.options)
        current = best


def _neighbours(
    current: frozenset[FixedTerm], scope: tuple[FixedTerm, ...]
) -> Iterator[frozenset[FixedTerm]]:
    """With one term fewer or more, and no interaction left without its margins."""

    def within(a: FixedTerm, b: FixedTerm) -> bool:
        return a.part == b.part and a.variables < b.variables

    for term in reversed(scope):
        if term in current and not any(within(term, other) for other in current):
            yield current - {term}
        elif term not in current and all(o in current for o in scope if within(o, term)):
            yield current | {term}
