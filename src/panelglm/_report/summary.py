"""The printed summary of a fit."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from panelglm._errors import ModelError
from panelglm._report import facts
from panelglm._report.text import (
    STAR_LEGEND,
    Text,
    aligned,
    count,
    fixed,
    number,
    numbers,
    one_line,
    p_value,
    stars,
    wrapped,
)
from panelglm._results.distributions import f_tail
from panelglm._results.null import is_glm

if TYPE_CHECKING:
    from panelglm._report.methods import Reports

Lines = Iterator[str]
MOST_IN_REPR = 30
TEST_NAMES = {"lr": "Likelihood ratio", "wald": "Wald", "score": "Score"}


def summary(fit: "Reports") -> Text:
    table = fit.tidy()
    return _joined(
        _heading(fit),
        _residuals(fit),
        _random_effects(fit),
        _coefficients(fit, table),
        _ratios(fit, table),
        _fit_statistics(fit),
        _hybrid_tests(fit),
        _notes(fit),
    )


def brief(fit: "Reports") -> Text:
    """Only what the fit has worked out already, so that showing it is instant and cannot fail."""
    names = fit._state.estimates.names
    shown = slice(MOST_IN_REPR)
    rows = zip(names, numbers(fit.coef.iloc[shown]), numbers(fit.se.iloc[shown]), strict=False)
    lines = aligned([("", "Estimate", "Std. Error"), *rows]) if names else []
    if len(names) > MOST_IN_REPR:
        lines.append(f"... and {len(names) - MOST_IN_REPR:,} more; see summary()")
    return _joined(_heading(fit), iter(lines), _random_effects(fit), _notes(fit))


def _joined(*sections: Lines) -> Text:
    return Text("\n\n".join(filter(None, map("\n".join, sections))))


def _heading(fit: "Reports") -> Lines:
    state, sample = fit._state, fit.sample
    rows = f"{fit.nobs:,} used"
    weightless = len(sample.used) - sample.missing - fit.nobs
    for dropped, reason in ((sample.missing, "for missing values"), (weightless, "of weight zero")):
        rows += f", {dropped:,} dropped {reason}" if dropped > 0 else ""
    if state.target.events is not None:
        rows += f"; {count(state.target.events)} events"
    groups = [
        f"{name}: {total:,}"
        + (f" ({total - idle:,} informative, {idle:,} uninformative)" if idle else "")
        for name, total in sample.groups.items()
        for idle in [sample.uninformative[name]]
    ]
    entries = {
        "Model": facts.title(state),
        "Formula": fit.formula,
        "Nominal": state.options.nominal,
        "Modelled": facts.level_modelled(state),
        "Method": fit.method,
        "Weights": state.options.weights,
        "Rows": rows,
        "Groups": "; ".join(groups),
        "Std. errors": facts.covariance_name(state),
    }
    yield from aligned([(f"{key}:", value) for key, value in entries.items() if value], "<")


def _residuals(fit: "Reports") -> Lines:
    if fit._knows("_residual_quantiles") and fit._residual_quantiles:
        yield f"{residual_type(fit).capitalize()} residuals:"
        rounded = _without_noise(fit._residual_quantiles)
        yield from aligned([("Min", "1Q", "Median", "3Q", "Max"), numbers(rounded, 3)], ">")


def residual_type(fit: "Reports") -> str:
    return "pearson" if fit._state.family.two_part else "deviance"


def _without_noise(values: list[float]) -> list[float]:
    largest = max(map(abs, values))
    return [value if abs(value) > 1e-5 * largest else 0.0 for value in values]


def _random_effects(fit: "Reports") -> Lines:
    rows = []
    for group, labels, sds, correlations in facts.spreads(fit):
        for a, (label, sd) in enumerate(zip(labels, sds, strict=True)):
            below = (
                f"{correlations[a, b]:6.3f}" if (a, b) in correlations else " " * 6
                for b in range(a)
            )
            rows.append(("" if a else group, label, sd, " ".join(below).replace("nan", "NaN")))
    if not rows:
        return
    if fit._state.family.variance == "constant" and fit.dispersion is not None:
        rows.append(("Residual", "", math.sqrt(fit.dispersion), ""))
    groups, terms, spread, cells = zip(*rows, strict=True)
    header = ("Group", "Term", "Variance", "Std. Dev.", "  Corr" * any(map(str.strip, cells)))
    body = zip(groups, terms, numbers(np.square(spread)), numbers(spread), cells, strict=True)
    yield "Random effects:"
    yield from aligned([header, *body], "<<>><")


def _coefficients(fit: "Reports", table: pd.DataFrame) -> Lines:
    if table.empty:
        yield "No coefficients."
        return
    letter = "z" if math.isinf(fit._state.degrees_of_freedom) else "t"
    header = ("", "Estimate", "Std. Error", f"{letter} value", f"Pr(>|{letter}|)", "")
    body = zip(
        table.index,
        numbers(table["estimate"]),
        numbers(table["se"]),
        (fixed(value, 3) for value in table["statistic"].round(3)),
        map(p_value, table["p_value"]),
        map(stars, table["p_value"]),
        strict=True,
    )
    yield "Coefficients:"
    yield from aligned([header, *body], "<>>>><")
    yield STAR_LEGEND


def _ratios(fit: "Reports", table: pd.DataFrame) -> Lines:
    if fit._state.estimates.kind != "conditional" or table.empty:
        return
    logs = (table["estimate"], -table["estimate"], table["lower"], table["upper"])
    with np.errstate(over="ignore"):
        columns = [numbers(np.exp(values)) for values in logs]
    header = ("", "exp(coef)", "exp(-coef)", "lower .95", "upper .95")
    yield from aligned([header, *zip(table.index, *columns, strict=True)])


def _fit_statistics(fit: "Reports") -> Lines:
    state = fit._state
    glm, family = is_glm(state), state.family
    if fit.theta is not None and fit.theta_se is not None:
        error = f" (std. error {number(fit.theta_se)})" if math.isfinite(fit.theta_se) else ""
        yield f"Theta: {number(fit.theta)}{error}"
    if glm and family.linear:
        yield from _linear_statistics(fit)
    elif family.dispersed and (glm or family.variance != "constant"):
        assert fit.dispersion is not None
        yield f"Dispersion{' (Pearson)' * glm}: {number(fit.dispersion)}"
    if glm and not family.linear and fit._knows("deviance", "null_deviance", "df_null"):
        yield from aligned(
            [
                (f"{name} deviance:", fixed(value, 2), "on", f"{df:,}", "degrees of freedom")
                for name, value, df in (
                    ("Null", fit.null_deviance, fit.df_null),
                    ("Residual", fit.deviance, fit.df_resid),
                )
            ]
        )
    if not math.isnan(fit.loglik):
        criteria = f",  AIC: {fixed(fit.aic, 2)},  BIC: {fixed(fit.bic, 2)}"
        criteria *= not facts.is_composite(state)
        yield f"{facts.likelihood_name(state)}: {fixed(fit.loglik, 2)}{criteria}"
    if state.estimates.kind == "conditional" and _has_tests(fit):
        yield from _test_lines(
            {f"{TEST_NAMES[str(name)]} test:": row for name, row in fit._tests.iterrows()}
        )
    if not (glm and family.linear):
        yield f"Iterations: {fit.iterations}{'' if fit.converged else ' (not converged)'}"


def _has_tests(fit: "Reports") -> bool:
    return fit._knows("_tests") and bool(fit.coef.drop("(Intercept)", errors="ignore").count())


def _linear_statistics(fit: "Reports") -> Lines:
    assert fit.dispersion is not None
    sigma = number(math.sqrt(fit.dispersion))
    yield f"Residual standard error: {sigma} on {fit.df_resid:,} degrees of freedom"
    if fit._knows("deviance", "null_deviance", "df_null"):
        assert fit.r2 is not None and fit.adj_r2 is not None
        within = "Within " * (fit._state.estimates.kind == "absorbed")
        r = math.sqrt(max(fit.r2, 0.0))
        r_text, plain, adjusted = (fixed(round(v, 4), 4) for v in (r, fit.r2, fit.adj_r2))
        yield f"{within}R: {r_text},  {within}R-squared: {plain},  Adjusted R-squared: {adjusted}"
    if _has_tests(fit):
        wald, df_resid = fit._tests.loc["wald"], fit._state.degrees_of_freedom
        f = wald["statistic"] / wald["df"]
        if math.isnan(f):
            yield "F-statistic: none, as the covariance of the slopes is singular"
            return
        yield (
            f"F-statistic: {number(f)} on {wald['df']:,.0f} and {df_resid:,.0f} degrees of freedom,"
            f"  p-value: {p_value(float(f_tail(f, wald['df'], df_resid)))}"
        )


def _test_lines(tests: dict[str, pd.Series]) -> list[str]:
    return aligned(
        [
            (
                name,
                fixed(round(test["statistic"], 2), 2),
                f"on {test['df']:.0f} df,",
                f"p-value: {p_value(test['p_value'])}",
            )
            for name, test in tests.items()
        ],
        "<>><",
    )


def _hybrid_tests(fit: "Reports") -> Lines:
    finite = fit.coef.index[np.isfinite(fit.coef) & (fit.se > 0)]
    equations = [
        f"{name} = {partner}"
        for name in finite
        if (partner := name.replace("within(", "between(")) != name and partner in finite
    ]
    if not equations:
        return
    hypotheses: dict[str, str | list[str]] = {equation: equation for equation in equations}
    if len(equations) > 1:
        hypotheses["All at once"] = equations
    tests, refusals = {}, []
    for name, hypothesis in hypotheses.items():
        try:
            tests[name] = fit.wald(hypothesis)
        except ModelError as error:  # too few clusters, say; the rest of the summary stands
            refusals += wrapped(one_line(f"{name}: {error}"), 100)
    yield "Within against between (Wald chi-squared):"
    yield from _test_lines(tests) + refusals


def _notes(fit: "Reports") -> Lines:
    for note in fit._state.estimates.notes:
        yield from wrapped(f"Note: {one_line(note)}", 100)
