"""Beside a level without events, dates such as 20240101 give what days from zero give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")

MODELS = [
    ("count ~ {}", "poisson"),
    ("event ~ {}", "binomial"),
    ("count ~ {}", "negbin"),
    ("count ~ {} + (1 | id)", "poisson"),
    ("count ~ {} + fe(id)", "poisson"),
    ("event ~ {} + fe(id)", "binomial"),
]


def sample(levels, eventless, rows=1200):
    rng = np.random.default_rng(1)
    b, x, unit = rng.integers(levels, size=rows), rng.normal(size=rows), np.arange(rows) // 6
    eta = 0.3 * (x + np.sin(b) + rng.normal(size=rows)[unit])
    return pd.DataFrame(
        {
            "count": rng.poisson(np.exp(1 + eta)) * (b != eventless),
            "event": 1 * (eta + rng.logistic(size=rows) > 0) * (b != eventless),
            "b": pd.Categorical(b),
            "region": pd.Categorical(b // 3),
            "day": 1.0 * rng.integers(9, size=rows),
            "x": x,
            "id": unit,
        }
    )


@pytest.mark.parametrize(("formula", "family"), MODELS)
@pytest.mark.parametrize(
    ("terms", "levels", "eventless"),
    [
        ("b + day", 6, 0),
        ("region + C(b, sum) * day", 12, 7),
        ("region + b * day", 6, 0),
        ("x + C(b, poly) * day", 6, 0),
        ("x + b / day", 12, 9),
        ("x + b / day", 36, 0),
    ],
)
def test_dates_predict_as_days_do(formula, family, terms, levels, eventless):
    days = sample(levels, eventless)
    dates = days.assign(day=days.day + 20240101)
    plain, dated = (pg.fit(formula.format(terms), own, family) for own in (days, dates))
    assert dated.converged and dated.df_resid == plain.df_resid
    assert_allclose(dated.loglik, plain.loglik, rtol=0, atol=1e-6)
    assert list(np.isfinite(dated.coef)) == list(np.isfinite(plain.coef))
    assert_allclose(dated.predict(dates.head(200)), plain.predict(days.head(200)), rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "family", "origin"),
    [
        ("count ~ x + region + {} * day + fe(id)", "poisson", 0),
        ("count ~ x + region + {} * day + fe(id)", "poisson", 20240101),
        ("event ~ x + {} + fe(id)", "binomial", 0),
        ("event ~ x + {} * day + fe(id)", "binomial", 20240101),
        ("event ~ x + region + {} * day + fe(id)", "binomial", 20240101),
        ("count ~ x + region + {} * day", "hurdle_poisson", 20240101),
        ("count ~ x + {} * day", "hurdle_poisson", 20240101),
    ],
)
def test_many_polynomial_contrasts_predict_as_dummies_do(formula, family, origin):
    """Those of high degree give the first level weights of every size, down to 1e-11."""
    days = sample(36, 0, 3240)
    dates = days.assign(day=days.day + origin)
    plain = pg.fit(formula.format("b"), days, family)
    fit = pg.fit(formula.format("C(b, poly)"), dates, family)
    assert fit.converged and fit.df_resid == plain.df_resid
    assert_allclose(fit.loglik, plain.loglik, rtol=0, atol=1e-6)
    assert_allclose(fit.predict(dates.head(200)), plain.predict(days.head(200)), rtol=1e-4)


def test_a_hurdles_zeros_do_not_scale_the_dates_of_its_counts():
    days = sample(6, 0)
    dates = days.assign(day=days.day + 20240101)
    fits = [pg.fit("count ~ x + b / day", own, "hurdle_poisson") for own in (days, dates)]
    plain, dated = (fit.tidy().filter(like="count_", axis=0) for fit in fits)
    assert list(dated.estimate.isna()) == list(plain.estimate.isna())
    slopes = plain.filter(like="day", axis=0).index
    assert_allclose(*(own.loc[slopes, ["estimate", "se"]] for own in (dated, plain)), rtol=1e-5)


@pytest.mark.parametrize("levels", [24, 32, 36])
def test_polynomial_contrasts_show_the_levels_that_a_hurdles_counts_lack(levels):
    data = sample(levels, 0, 3000)
    data.loc[data.b == 2, "count"] = 0
    plain, fit = (pg.fit(f"count ~ x + {b}", data, "hurdle_poisson") for b in ("b", "C(b, poly)"))
    assert fit.df_resid == plain.df_resid
    assert_allclose(fit.predict(data), plain.predict(data), rtol=1e-5)


def test_polynomial_contrasts_that_must_be_written_out_are_refused_if_they_hide_the_rank():
    data = sample(36, 0, 3000).assign(near=lambda own: own.x + 1e-5 * own.day)
    data.loc[data.b == 2, "count"] = 0
    with pytest.raises(pg.ModelError, match="Use treatment contrasts"):
        pg.fit("count ~ x + near + C(b, poly)", data, "hurdle_poisson")
