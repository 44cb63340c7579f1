"""Slopes under fe() that are infinite or nearly so, and intercepts with several maxima."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")
FACTORS = ["fe(id)", "fe(id) + fe(t)"]


def panel(units, rows=20_000):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"id": rng.integers(units, size=rows), "t": rng.integers(30, size=rows)})
    data["x"], data["z"] = rng.normal(size=(2, rows))
    return data.assign(own=rng.normal(size=units)[data.id], noise=rng.logistic(size=rows))


@pytest.mark.parametrize("correction", [None, False])
@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize("units", [20, 4000])
@pytest.mark.parametrize(("z", "expected"), [(0, np.nan), (1, np.inf)])
def test_regressors_separate_every_row_of_many(z, expected, units, factors, correction):
    data = panel(units)
    data["y"] = 1 * (data.x + z * data.z + data.own > 0)
    fit = pg.fit(f"y ~ x + z + {factors}", data, "binomial", bias_correction=correction)
    assert_array_equal(fit.coef, [np.inf, expected])
    assert_array_equal(fit.predict(), data.y)
    assert fit.converged
    assert fit.df_resid == 0


@pytest.mark.parametrize("correction", [None, False])
@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize("units", [20, 4000])
def test_a_regressor_that_separates_half_the_units_leaves_the_fit_of_the_rest(
    units, factors, correction
):
    data = panel(units, 40_000)
    data["x"] *= data.id % 2
    data["y"] = 1 * (np.where(data.id % 2, data.x, data.z + data.noise) + data.own > 0)
    fit, rest = (
        pg.fit(f"y ~ {terms} + {factors}", rows, "binomial", bias_correction=correction)
        for terms, rows in (("x + z", data), ("z", data[data.id % 2 == 0]))
    )
    assert fit.coef["x"] == np.inf
    assert fit.df_resid == rest.df_resid
    assert_allclose([fit.coef["z"], fit.se["z"]], [rest.coef["z"], rest.se["z"]], rtol=1e-3)


def test_a_steep_finite_slope_is_found_though_most_units_are_far_out():
    data = panel(4000)
    data["y"] = 1 * (data.x + data.own + 0.02 * data.noise > 0)
    fit = pg.fit("y ~ x + fe(id)", data, "binomial", bias_correction=False, vcov="model")
    chances = expit(fit.predict(type="link"))
    residuals, weights = data.y - chances, chances * (1 - chances) + 1e-300
    within = data.x - data.id.map((data.x * weights).groupby(data.id).sum()) / data.id.map(
        weights.groupby(data.id).sum()
    )
    assert 50 < fit.coef["x"] < 500
    assert_allclose([residuals @ data.x, *residuals.groupby(data.id).sum()], 0, atol=1e-6)
    assert_allclose(fit.se["x"], (weights @ within**2) ** -0.5, rtol=1e-4)


@pytest.mark.parametrize("correction", [None, False])
def test_a_cauchit_does_not_depend_on_the_order_of_the_rows(correction):
    data = panel(300, 3000)
    data["y"] = 1 * (2 * data.x + data.own + np.tan(np.pi * (expit(data.noise) - 0.5)) > 0)
    first, *others = (
        pg.fit("y ~ x + fe(id)", rows, "binomial", link="cauchit", bias_correction=correction)
        for rows in (data.sample(frac=1, random_state=seed) for seed in range(4))
    )
    for fit in others:
        assert_allclose([*fit.coef, *fit.se], [*first.coef, *first.se], rtol=1e-6)
        assert_allclose(fit.predict().sort_index(), first.predict().sort_index(), atol=1e-6)


@pytest.mark.parametrize(
    ("absorbed", "dummies"),
    [("fe(i) + fe(j)", "factor(i) + factor(j)"), ("fe(i[j])", "factor(i) * j")],
)
@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
@pytest.mark.parametrize(("seed", "blunder"), [(1, 0), (2, 0), (17, 15)])
def test_counts_of_very_unequal_groups_as_in_trade(seed, blunder, family, absorbed, dummies):
    rng, (i, j) = np.random.default_rng(seed), np.divmod(np.arange(900), 30)
    sizes, x = 3 * rng.normal(size=(2, 30)), rng.normal(size=900)
    y = rng.poisson(np.exp(6 + sizes[0, i] + sizes[1, j] - x) * rng.exponential(size=900))
    x[::97] += blunder  # which leaves those rows' means far below their counts
    ours, theirs = (
        pg.fit(f"y ~ x + {terms}", {"i": i, "j": j, "x": x, "y": y}, family, vcov="model")
        for terms in (absorbed, dummies)
    )
    assert_allclose([ours.coef["x"], ours.se["x"]], [theirs.coef["x"], theirs.se["x"]], rtol=1e-5)


def test_a_slope_that_few_rows_barely_fix_is_not_taken_for_separation():
    rng = np.random.default_rng(36)
    rows = rng.integers(20, 300)
    data = pd.DataFrame({"x": rng.normal(size=rows)})
    data["z"] = np.exp(rng.normal(size=rows) * rng.choice([0.5, 2.5]))
    data["a"] = rng.integers(rng.integers(2, 15), size=rows)
    data["id"] = rng.integers(rows // 5, size=rows)
    data["y"] = 1 * (rng.choice([1, 4, 12]) * data.x + rng.logistic(size=rows) > 1)
    ours, theirs = (
        pg.fit(f"y ~ x + z + factor(a) + {unit}", data, "binomial", bias_correction=False)
        for unit in ("fe(id)", "factor(id)")
    )
    assert_allclose([ours.coef["x"], ours.loglik], [theirs.coef["x"], theirs.loglik], rtol=1e-3)
    assert np.isinf(ours.predict(type="link")).sum() == 11  # the units whose outcome is constant


def test_a_corrected_score_without_a_root_is_refused():
    rng, (unit, t) = np.random.default_rng(1), np.divmod(np.arange(90), 3)
    x = rng.normal(size=90)
    data = {
        "id": unit,
        "t": t,
        "x": x,
        "y": rng.negative_binomial(0.3, 0.3 / (0.3 + np.exp(x / 2))),
    }
    with pytest.raises(pg.ModelError, match=r"'id' did not settle.*bias_correction=False"):
        pg.fit("y ~ x + fe(id[t])", data, "negbin")
    assert pg.fit("y ~ x + fe(id[t])", data, "negbin", bias_correction=False).converged


def test_levels_of_next_to_no_curvature_leave_the_other_rows_their_intervals():
    data = pd.read_csv(Path(__file__).with_name("flat_levels.csv"))
    options = {"link": "probit", "weights": "w", "vcov": "model", "bias_correction": False}
    formula = "y ~ x + z + offset(o) + fe(id) + fe(t) + fe(a) + fe(b)"
    fit = pg.fit(formula, data, "binomial", **options)
    kept = data[np.isfinite(fit.predict(type="link"))]
    dummies = pg.fit(formula.replace("fe(", "factor("), kept, "binomial", **options)
    ours, theirs = (own.predict(kept, type="link", interval=0.95) for own in (fit, dummies))
    known = theirs.upper - theirs.lower < 1e3
    assert known.sum() > 20
    assert_allclose(ours[known], theirs[known], rtol=1e-2, atol=1e-2)
