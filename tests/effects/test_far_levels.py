"""What absorbed intercepts take from a column changes nothing, however large it is."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import panelglm as pg

SAMPLED = {"weights": "w", "weight_type": "sampling"}
BINARY = [
    ("event", "binomial", {}),
    ("event", "binomial", SAMPLED),
    ("event", "binomial", {"link": "probit"}),
]
SHAPED = [
    ("count", "negbin", {}),
    ("count", "negbin1", {}),
    ("I(count + 1)", "truncated_poisson", {}),
    ("share", "beta", {}),
    ("censored", "tobit", {}),
]


@pytest.fixture(scope="module")
def data():
    rng, (unit, wave) = np.random.default_rng(0), np.divmod(np.arange(1280), 8)
    x, noise = rng.normal(size=(2, 1280))
    eta = x / 2 + rng.normal(0, 0.5, 160)[unit] + 0.05 * wave * (unit % 3)
    columns = {"id": unit, "t": wave, "x": x, "state": unit % 3, "firm": rng.integers(9, size=1280)}
    return pd.DataFrame(columns).assign(
        w=rng.lognormal(0, 0.3, 1280),
        event=1 * (eta + rng.logistic(size=1280) > 0),
        count=rng.poisson(np.exp(eta + 1 + noise / 2)),
        share=expit(eta + noise),
        censored=(eta + noise).clip(0),
    )


@pytest.mark.parametrize("origin", [2000, 202401, 20240101])
@pytest.mark.parametrize(
    "terms", ["factor(state):day + fe(id)", "factor(firm %% 2):day + fe(id) + fe(firm)"]
)
@pytest.mark.parametrize(("y", "family", "options"), BINARY + SHAPED)
def test_trends_by_group_do_not_depend_on_the_origin(data, y, family, options, terms, origin):
    counted, dated = (
        pg.fit(f"{y} ~ x + {terms}", data.assign(day=data.t + own), family, **options)
        for own in (0, origin)
    )
    assert_allclose([dated.coef, dated.se], [counted.coef, counted.se], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("y", "family"), [("event", "binomial"), ("count", "poisson")])
def test_nor_in_strata_or_a_batch(data, y, family):
    formula, data = f"{y} ~ x + factor(state):day + strata(id)", data.assign(site=data.id % 2)
    counted, dated = (
        pg.fit_many(formula, data.assign(day=data.t + own), family, by="site").tidy()
        for own in (0, 20240101)
    )
    assert_allclose(dated[["estimate", "se"]], counted[["estimate", "se"]], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("y", "family", "options"), BINARY + SHAPED)
def test_a_columns_means_by_period_move_no_slope_or_margin(data, y, family, options):
    def results(size):
        own = data.assign(x=data.x + size * np.cos(data.t))
        fit = pg.fit(f"{y} ~ x + fe(id) + fe(t)", own, family, **options)
        return pd.concat([fit.tidy(), fit.margins()])[["estimate", "se"]]

    assert_allclose(results(300), results(0), rtol=1e-4)
