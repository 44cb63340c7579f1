"""Counts under fe() whose levels have few events."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")
ONE, TWO = "y ~ x + fe(id)", "y ~ x + fe(id) + fe(firm)"


def counts(units, waves, base, theta, firms=1, moving=1.0, slope=0.5, seed=0):
    rng, n = np.random.default_rng(seed), units * waves
    unit, wave = np.divmod(np.arange(n), waves)
    firm = rng.integers(firms, size=n)[np.cumsum((wave == 0) | (rng.random(n) < moving)) - 1]
    effects = rng.normal(0, 0.7, units)[unit] + rng.normal(0, 0.5, firms)[firm] * (firms > 1)
    x = rng.normal(0.3 * effects)
    y = rng.negative_binomial(theta, theta / (theta + np.exp(base + slope * x + effects)))
    return pd.DataFrame({"id": unit, "firm": firm, "x": x, "y": y})


def test_negbin_slopes_are_centred_where_theta_is_small():
    """At the true theta, the maximum lies 7% too high."""
    fits = [pg.fit(ONE, counts(10_000, 4, -1, 0.5, seed=seed), "negbin") for seed in range(5)]
    assert np.mean([fit.coef["x"] for fit in fits]) == pytest.approx(0.5, rel=0.03)


def test_their_search_settles_where_that_bias_exceeds_them():
    fit = pg.fit(ONE, counts(3000, 2, 0, 0.1), "negbin")
    assert fit.converged and abs(fit.coef["x"] - 0.5) < 2 * fit.se["x"]


@pytest.mark.parametrize("moving", [0.15, 1.0])
def test_theta_is_centred_under_two_factors(moving):
    """Adding up the factors' own adjustments leaves it a quarter too low."""
    fits = [pg.fit(TWO, counts(6000, 4, -1, 2, 1600, moving, seed=s), "negbin") for s in range(4)]
    assert np.mean([fit.theta for fit in fits]) == pytest.approx(2, rel=0.12)
    assert all(abs(np.log(fit.theta / 2)) < 2 * fit.theta_se / fit.theta for fit in fits)


def test_a_batch_has_the_same_estimates():
    parts = [counts(4000, 2, 0, theta).assign(k=theta) for theta in (0.2, 3)]
    fits = pg.fit_many(ONE, pd.concat(parts), "negbin", by="k")
    alone = [pg.fit(ONE, own, "negbin") for own in parts]
    found = np.column_stack([fits.tidy()[["estimate", "se"]], fits.theta])
    assert_allclose(found, [(own.coef["x"], own.se["x"], own.theta) for own in alone], 1e-5)


@pytest.fixture(scope="module")
def sparse():
    return counts(12_000, 3, -2, 50, 1200, slope=1)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negbin"])
def test_default_errors_allow_for_the_bias_of_crossed_factors(sparse, family):
    fit, asked = (pg.fit(TWO, sparse, family, cluster=own) for own in (None, "id"))
    assert fit.coef["x"] == asked.coef["x"]
    assert 2 * asked.se["x"] < fit.coef["x"] - 1 < 2 * fit.se["x"] < 0.16
    assert "few events" in str(fit.summary()) and "few events" not in str(asked.summary())


def test_so_do_those_of_margins_and_saved_fits(sparse, tmp_path):
    fit = pg.fit(TWO, sparse, "poisson")
    fit.save(tmp_path / "fit")
    assert pg.load(tmp_path / "fit").se["x"] == fit.se["x"]
    assert fit.margins().se["x"] == pytest.approx(fit.se["x"] * sparse.y.mean(), rel=0.02)


def test_the_allowance_ignores_scales_origins_and_the_order_of_rows(sparse):
    other = sparse.assign(y=sparse.y / 1000, x=sparse.x + 2e7).sample(frac=1, random_state=0)
    fits = pg.fit(TWO, sparse, "poisson"), pg.fit(TWO, other, "quasipoisson")
    assert fits[0].se["x"] == pytest.approx(fits[1].se["x"], rel=1e-4)


def test_there_is_none_with_many_events_or_without_the_correction(sparse):
    ample = counts(3000, 6, 2, 50, 600)
    for data, options in ((ample, {}), (sparse, {"bias_correction": False})):
        fit, asked = (pg.fit(TWO, data, "poisson", cluster=own, **options) for own in (None, "id"))
        assert fit.se["x"] == pytest.approx(asked.se["x"], rel=1e-9)


def test_a_theta_that_is_corrected_to_first_order_allows_for_the_rest():
    """That is 2% at six rows a unit, or three standard deviations in so large a panel."""
    rng, unit = np.random.default_rng(1), np.arange(120_000) // 6
    x = rng.normal(size=len(unit))
    means, y = np.exp(1 + x / 2 + rng.normal(0, 0.7, 20_000)[unit]), np.zeros(len(unit))
    while (zero := y == 0).any():
        y[zero] = rng.negative_binomial(2, 2 / (2 + means[zero]))
    fit = pg.fit(ONE, {"id": unit, "x": x, "y": y}, "truncated_negbin")
    assert abs(fit.theta - 2) < 2 * fit.theta_se < 0.1


def test_long_units_without_events_do_not_hide_the_bias(sparse):
    idle = sparse.assign(y=0, id=-1 - sparse.id % 50)
    fits = (pg.fit(TWO, own, "poisson") for own in (sparse, pd.concat([sparse] + [idle] * 12)))
    assert next(fits).se["x"] == pytest.approx(next(fits).se["x"], rel=1e-4)


@pytest.mark.parametrize("size", [1, 5])
def test_a_factor_that_holds_whole_units_changes_nothing(size):
    data = counts(1500, 3, -0.5, 0.4)
    fits = (pg.fit(own, data.assign(firm=data.id // size), "negbin") for own in (ONE, TWO))
    assert_allclose(*[(fit.coef["x"], fit.se["x"], fit.theta, fit.theta_se) for fit in fits], 1e-5)


@pytest.mark.parametrize(("formula", "seed"), [(ONE, 143), (TWO, 30)])
def test_slopes_stay_finite_where_theta_does_not(formula, seed):
    data = counts(30, 4, 0, 1e6, 4, seed=seed)
    fit, poisson = (pg.fit(formula, data, own) for own in ("negbin", "poisson"))
    assert fit.theta == np.inf and fit.coef["x"] == pytest.approx(poisson.coef["x"], rel=1e-6)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_level_without_events_has_a_margin_of_zero(family):
    data = counts(800, 5, 0, 50, 5)
    data["y"] = 1 * ((data.y > 0) & (data.firm != 2))
    found = pg.fit(TWO, data, family).margins(by="firm").loc["x"]
    assert found.estimate[2] == 0 and list(found.se.isna()) == list(found.index == 2)


@pytest.mark.parametrize("seed", [0, 3])
def test_likelihood_ratios_hold_for_a_column_that_goes_with_the_offset(seed):
    """Differences in `loglik` are off by several units here, and often negative."""
    data = counts(3000, 4, 0, 1, seed=seed)
    data["z"] = data.x + np.random.default_rng(9).normal(size=len(data))
    null = "y ~ offset(x / 2) + fe(id)"
    small, large = (pg.fit(null + own, data, "negbin", vcov="model") for own in ("", " + z"))
    ratios = (
        large.drop1().statistic["z"],
        large.tests().statistic["lr"],
        pg.anova(small, large).statistic[1],
        pg.scan(null, data, "negbin", ["z"], vcov="model").statistic["z"],
    )
    assert_allclose(ratios, (large.coef["z"] / large.se["z"]) ** 2, 0.1)


def test_likelihood_ratios_hold_for_a_slope_that_goes_with_the_intercepts():
    rng, unit = np.random.default_rng(0), np.arange(16_000) // 4
    effects, x = rng.normal(0, 1.2, 4000)[unit], rng.normal(size=len(unit))
    y = rng.negative_binomial(1, 1 / (1 + np.exp(effects + 0.7 * x)))
    data = {"id": unit, "x": x, "z": x * effects, "y": y}
    fit = pg.fit(ONE + " + z", data, "negbin", vcov="model")
    assert fit.drop1().statistic["z"] == pytest.approx((fit.coef["z"] / fit.se["z"]) ** 2, rel=0.1)


def test_likelihood_ratios_hold_for_a_column_that_separates_rows():
    data = counts(500, 4, 0, 1)
    data["z"] = 1.0 * ((data.y == 0) & (data.x > 1.5))
    fit = pg.fit("y ~ z + offset(x / 2) + fe(id)", data, "negbin", vcov="model")
    assert fit.drop1().p_value["z"] < 1e-6


def test_default_errors_allow_for_the_bias_of_absorbed_slopes():
    data = counts(4000, 4, -1, 1000, slope=1).assign(day=np.arange(16_000) % 4 + 20240101)
    formula = "y ~ x + fe(id[day])"
    fit, asked = (pg.fit(formula, data, "poisson", cluster=own) for own in (None, "id"))
    assert 2 * asked.se["x"] < fit.coef["x"] - 1 < 2 * fit.se["x"] < 0.2
    twice = pg.fit(formula, pd.concat([data, data]), "poisson")
    weighted = pg.fit(formula, data.assign(w=2), "poisson", weights="w")
    assert weighted.se["x"] == pytest.approx(twice.se["x"], rel=1e-5)
    frame = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=2)
    assert pg.fit(formula, frame, "poisson").se["x"] == pytest.approx(fit.se["x"], rel=1e-4)


def test_an_infinite_absorbed_slope_has_no_margin():
    """It is that of a unit whose only events are in its first row or its last."""
    data = counts(300, 5, -1, 1000).assign(t=np.arange(1500) % 5)
    margins = pg.fit("y ~ x + fe(id[t])", data, "poisson").margins().estimate
    assert np.isnan(margins["t"]) and np.isfinite(margins["x"])
    data = data[data.y.gt(0).groupby(data.id).transform("sum") > 1]
    assert np.isfinite(pg.fit("y ~ x + fe(id[t])", data, "poisson").margins().estimate).all()


def test_step_drops_an_idle_factor_of_many_levels():
    """Its clustered Wald statistic is far too large."""
    data = counts(50, 12, 1, 2).assign(g=np.random.default_rng(0).integers(40, size=600))
    assert list(pg.fit("y ~ x + factor(g) + fe(id)", data, "negbin").step().coef.index) == ["x"]
