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


def sample(levels, eventless):
    rng, rows = np.random.default_rng(1), 1200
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
