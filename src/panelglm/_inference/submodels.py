"""Tests and choices that refit the model with other terms, on the same rows."""

import dataclasses
import math
from collections.abc import Iterator
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats, Matrix
from panelglm._errors import ConvergenceWarning, ModelError, PanelGLMWarning, warn
from panelglm._families import choose
from panelglm._formula import FixedTerm, fixed_terms, keep_terms
from panelglm._inference.terms import Term, terms, with_terms
from panelglm._models.estimate import listed
from panelglm._models.layout import NO_TERMS, threshold_structure
from panelglm._results.coefficients import coefficients, quadratic_form, wald_tail
from panelglm._results.distributions import chi_squared_tail, f_tail
from panelglm._results.null import height, is_glm, likelihood_objection, quietly, value_scale
from panelglm._results.state import State, fit_state, solve_state


class Test(NamedTuple):
    df: int
    statistic: float  # chi-squared; for a likelihood ratio, before any dispersion divides it
    converged: bool
    singular: bool = False  # the covariance of its coefficients


def refit(state: State, design: Design) -> State:
    data, model, _ = state.rows()
    with quietly():
        return solve_state(
            type(model)(model.family, design, model.outcome, model.options), state.recipe, data
        )


def _keeping(state: State, kept: list[Term]) -> State:
    design = state.rows().model.design
    matrices = {
        part: with_terms(matrix, [term.key for term in kept if term.part == part])
        for part in ("main", "zero", "nominal")
        if (matrix := getattr(design, part)) is not None
    }
    return refit(state, dataclasses.replace(design, **matrices))  # type: ignore[arg-type]


def _by_wald(state: State, test: str | None) -> bool:
    objection = likelihood_objection(state)
    if test is not None and choose("test", test, ("lr", "wald")) == "lr" and objection:
        raise ModelError(f'A likelihood ratio is not valid {objection}; use test="wald".')
    return test == "wald" or bool(objection)


def _all_terms(state: State, purpose: str) -> list[Term]:
    found = terms(state, state.rows(purpose).model.design)
    if not found:
        raise ModelError(f"{purpose} tests terms, and the model has none; add one.")
    return found


def _ratio(small: State, large: State) -> Test:
    low, high = (height(fit.rows().solution, fit.estimates) for fit in (small, large))
    df = large.estimates.count - small.estimates.count
    converged = small.estimates.converged and large.estimates.converged
    return Test(df, max(2 * (high - low), 0.0), converged)


def _wald(state: State, term: Term, contrasts: Floats | None = None) -> Test:
    """That the term's coefficients are zero, or that these contrasts of each column's are."""
    values = coefficients(state.estimates)
    positions = term.positions[~np.isnan(values[term.positions]).any(axis=1)]
    if not len(positions):
        return Test(0, math.nan, True)
    flat = positions.ravel()
    values, covariance = values[flat], state.estimates.covariance[np.ix_(flat, flat)]
    if contrasts is not None:
        matrix = np.kron(np.eye(len(positions)), contrasts)
        with np.errstate(invalid="ignore"):
            values, covariance = matrix @ values, matrix @ covariance @ matrix.T
    statistic = quadratic_form(values, covariance)
    singular = bool(math.isnan(statistic) and np.isfinite(values).all())
    return Test(len(values), statistic, state.estimates.converged, singular)


def _table(state: State, tests: dict[str, Test], by_wald: bool) -> pd.DataFrame:
    df = np.array([test.df for test in tests.values()])
    raw = np.array([test.statistic if test.df else math.nan for test in tests.values()])
    linear, columns = state.family.linear and is_glm(state), {"df": df}
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = raw if by_wald else raw / value_scale(state)
        if linear and not by_wald:
            columns |= {"sum_sq": np.where(df > 0, raw, 0.0), "mean_sq": raw / df}
        if linear:
            statistic = statistic / df
            p_value = f_tail(statistic, df, state.degrees_of_freedom)
        else:
            p_value = (
                wald_tail(state, statistic, df) if by_wald else chi_squared_tail(statistic, df)
            )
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
                "no more clusters than a term has coefficients; test fewer with wald()."
            )
        )
    return table


def anova(state: State, test: str | None) -> pd.DataFrame:
    by_wald, found = _by_wald(state, test), _all_terms(state, "anova()")
    tests, before = {}, None if by_wald else _keeping(state, [])
    for k, term in enumerate(found, 1):
        fit = state if k == len(found) else _keeping(state, found[:k])
        if before is None:
            tests[term.label] = _wald(fit, terms(fit, fit.rows().model.design)[-1])
        else:
            tests[term.label], before = _ratio(before, fit), fit
    table = _table(state, tests, by_wald)
    if "sum_sq" in table:
        df, scale = state.estimates.df_resid, value_scale(state)
        table.loc["Residuals"] = [df, scale * df, scale, np.nan, np.nan]
        table["df"] = table["df"].astype(int)
    return table


def _outermost(state: State, found: list[Term]) -> list[Term]:
    """The terms that no interaction contains."""
    plan = state.recipe.plan
    variables = {
        (part, term.label): {node.label for node in term.variables}
        for part in ("main", "zero", "nominal")
        for term in getattr(getattr(plan, part), "terms", ())
    }
    return [
        term
        for term in found
        if not any(
            part == term.part and variables[part, term.key] < other
            for (part, _), other in variables.items()
        )
    ]


def drop1(state: State, test: str | None) -> pd.DataFrame:
    by_wald, found = _by_wald(state, test), _all_terms(state, "drop1()")
    tests = {
        term.label: _wald(state, term)
        if by_wald
        else _ratio(_keeping(state, [other for other in found if other is not term]), state)
        for term in _outermost(state, found)
    }
    return _table(state, tests, by_wald)


def parallel_test(state: State, test: str | None) -> pd.DataFrame:
    if state.family.kind != "ordinal" or state.estimates.kind == "conditional":
        raise ModelError("parallel_test() needs an ordinal model with thresholds, so no strata().")
    if state.family.levels < 3:
        raise ModelError("With two outcome levels there is one threshold, and nothing to test.")
    by_wald, design = _by_wald(state, test), state.rows("parallel_test()").model.design
    if not design.main.terms:
        raise ModelError("parallel_test() frees the parallel terms, and the model has none.")
    assert state.target.levels is not None
    shift = threshold_structure(state.options.thresholds, state.target.levels)[2]
    unparallel = np.linalg.svd(shift[None])[2][1:]
    tests, old = {}, design.nominal or NO_TERMS
    for key in design.main.terms:
        own = with_terms(design.main, [key])
        span = range(len(old.names), len(old.names) + len(own.names))
        nominal = Matrix(
            old.names + own.names, old.columns + own.columns, True, old.terms | {key: span}
        )
        main = with_terms(design.main, [other for other in design.main.terms if other != key])
        if key in old.terms:  # free already, and so aliased here
            tests[key] = Test(0, math.nan, True)
            continue
        freed = refit(state, dataclasses.replace(design, main=main, nominal=nominal))
        term = terms(freed, freed.rows().model.design)[-1]
        tests[key] = _wald(freed, term, unparallel) if by_wald else _ratio(state, freed)
    return _table(state, tests, by_wald)


def step(state: State, k: float) -> State:
    if isinstance(k, bool) or not isinstance(k, Real) or not 0 <= k < math.inf:
        raise ModelError(f"k is the penalty a parameter, such as 2 or log(nobs); not {k!r}.")
    if objection := likelihood_objection(state):
        raise ModelError(f"Selection by AIC is not valid {objection}; use drop1(), which is Wald.")
    if state.family.quasi:
        raise ModelError(f"{state.family.name} has no likelihood, and so no AIC; use drop1().")
    data, formula, two_part = state.rows("step()").data, state.recipe.formula, state.family.two_part
    scope = fixed_terms(formula, two_part=two_part)

    def fit(kept: frozenset[FixedTerm]) -> State:
        text = keep_terms(formula, kept, two_part=two_part)
        return fit_state(text, data, state.family.name, state.options, state.sample.used)

    known: dict[frozenset[FixedTerm], float] = {}

    def criterion(kept: frozenset[FixedTerm]) -> float:
        if kept not in known:
            with quietly():
                found = fit(kept).estimates
            known[kept] = k * found.count - 2 * found.loglik if found.converged else math.inf
        return known[kept]

    current = frozenset(scope)
    while True:
        best = min(_neighbours(current, scope), key=criterion, default=current)
        # A term that changes nothing is aliased, and goes.
        margin = 1e-7 if len(best) < len(current) else -2e-7
        if best == current or not criterion(best) < criterion(current) + margin:
            return state if len(current) == len(scope) else fit(current)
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
