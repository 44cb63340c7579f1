"""What absorbed intercepts take from a column changes nothing, however large it is."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import panelglm as pg

# These have no tie to fit. One is a curve in the columns as given, so an origin would move it.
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
        w=rng.lognormal(0, 0.3, 1280)[unit] * np.exp(0.3 * x),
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


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize(("y", "family"), [("event", "binomial"), ("count", "poisson")])
def test_a_groups_trend_beside_separation_and_an_aliased_column(data, y, family):
    data = data.assign(never=1 * (data.x > 1.5), treated=1 * (data.state == 0))
    data[y] *= 1 - data.never
    formula = f"{y} ~ x + never + treated + treated:day + fe(id) + fe(t) + fe(firm)"
    counted, dated = (data.assign(day=data.t + own) for own in (0, 20240101))
    expected, fit = (pg.fit(formula, own, family) for own in (counted, dated))
    assert fit.coef["never"] == -np.inf
    assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-5)
    assert_allclose(fit.predict(dated), expected.predict(), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("y", "family", "options"), SHAPED)
def test_a_columns_means_by_unit_do_not_stall_a_correction(data, y, family, options):
    near, far = (
        pg.fit(f"{y} ~ I(x + {size} * cos(id)) + fe(id)", data, family) for size in (0, 100_000)
    )
    assert_allclose([far.coef, far.se], [near.coef, near.se], rtol=1e-4)


def test_a_probit_with_some_long_units_does_not_depend_on_a_columns_origin(data):
    data = data.assign(id=data.id.clip(lower=19))
    near, far = (
        pg.fit("event ~ x + fe(id)", data.assign(x=data.x + own), "binomial", link="probit")
        for own in (0, 2000)
    )
    assert "total of each" in far.method
    assert_allclose([far.coef, far.se], [near.coef, near.se], rtol=1e-4)


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize(
    "terms",
    [
        "C(state, sum) * day + fe(id)",
        "C(state, helmert) * day + fe(id) + fe(t)",
        "state * day + fe(id)",
        "cos(id):day + fe(id) + fe(t)",
        "cos(id):day + I(x > 1.5) + fe(id)",
        "factor(state):day + factor(firm %% 2):day + fe(id) + fe(firm)",
    ],
)
@pytest.mark.parametrize(("y", "family", "options"), [*BINARY, SHAPED[0]])
def test_a_units_number_times_a_date_is_identified(data, y, family, options, terms):
    data = data.assign(**{y: data[y] * (data.x <= 1.5)}) if "I(" in terms else data
    counted, dated = (
        pg.fit(f"{y} ~ x + {terms}", data.assign(day=data.t + own), family, **options)
        for own in (0, 20240101)
    )
    assert_allclose([dated.coef, dated.se], [counted.coef, counted.se], rtol=1e-3, atol=1e-5)
