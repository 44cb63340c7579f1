"""Binary models under fe() whose columns nearly predict the outcome."""

import numpy as np
import pandas as pd
import pytest

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")


@pytest.mark.parametrize("more", ["", " + fe(t)"])
def test_a_dummy_with_both_outcomes_far_out_is_not_infinite(more):
    """Its two rows say next to nothing, but each bounds it on one side."""
    rng, (unit, wave) = np.random.default_rng(0), np.divmod(np.arange(400), 10)
    x = np.append([12.0, -12.0], rng.normal(size=398))
    y = 1 * (2 * x + rng.logistic(size=400) > 0)
    data = pd.DataFrame({"id": unit, "t": wave, "x": x, "u": 1 * (np.abs(x) == 12), "y": y})
    fit, without = (
        pg.fit(f"y ~ {own} + fe(id){more}", data, "binomial", bias_correction=False)
        for own in ("x + u", "x")
    )
    assert np.isfinite(fit.coef["u"])
    assert fit.df_resid == without.df_resid - 1
    assert fit.coef["x"] == pytest.approx(without.coef["x"], rel=1e-4)


@pytest.mark.parametrize("more", ["", " + fe(id)", " + fe(id) + fe(t)", " + strata(id)"])
@pytest.mark.parametrize("far", [9.0, 20.0])
def test_such_a_dummy_is_infinite_only_with_one_outcome(far, more):
    unit, wave = np.divmod(np.arange(400), 10)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = np.append([far, -far * rng.uniform(0.7, 1), 0, 0], rng.normal(size=396))
        y = np.append([1, 0, 1, 0], 2 * x[4:] + rng.logistic(size=396) > 0)
        data = pd.DataFrame({"id": unit, "t": wave, "x": x, "y": y})
        for rows in (1, 2):
            fit = pg.fit(f"y ~ x + u{more}", data.assign(u=1 * (data.index < rows)), "binomial")
            assert np.isfinite(fit.coef["u"]) == (rows == 2)


def steep(units, waves, slope, link="probit", seed=0):
    rng, (unit, wave) = np.random.default_rng(seed), np.divmod(np.arange(units * waves), waves)
    x, noise = rng.normal(size=len(unit)), rng.normal if link == "probit" else rng.gumbel
    y = 1 * (slope * x + rng.normal(size=units)[unit] + noise(size=len(unit)) > 0)
    return pd.DataFrame({"id": unit, "t": wave, "x": x, "y": y})


@pytest.mark.parametrize("link", ["probit", "cloglog"])
@pytest.mark.parametrize("shape", [(50, 8), (60, 10), (200, 6)])
def test_the_default_is_centred_where_the_analytic_step_overshoots(shape, link):
    """The step alone leaves a third or two of the slope, with errors that are too small."""
    fits = [
        pg.fit("y ~ x + fe(id)", steep(*shape, 3, link, seed), "binomial", link=link)
        for seed in range(12)
    ]
    slopes, errors = np.array([(own.coef["x"], own.se["x"]) for own in fits]).T
    assert np.median(slopes) == pytest.approx(3, abs=0.4)
    assert (np.abs(slopes - 3) < 2 * errors).sum() >= 10


@pytest.mark.parametrize(("shape", "slope"), [((40, 12), 2.5), ((25, 6), 1.5)])
def test_the_default_covers_where_the_step_overshoots_a_little(shape, slope):
    """The step alone covers about 80% of the time."""
    panels = (steep(*shape, slope, "cloglog", seed) for seed in range(100))
    fits = (pg.fit("y ~ x + fe(id)", own, "binomial", link="cloglog").tidy() for own in panels)
    assert sum(own.lower["x"] < slope < own.upper["x"] for own in fits) >= 91


def test_it_is_refused_where_there_are_no_totals():
    data = steep(60, 10, 3).assign(w=np.random.default_rng(0).uniform(0.9, 1.1, 600))
    with pytest.raises(pg.ModelError, match="nearly predict the outcome"):
        pg.fit("y ~ x + fe(id)", data, "binomial", link="probit", weights="w")


def test_a_batch_makes_the_same_choice():
    parts = [steep(50, 8, slope).assign(k=slope) for slope in (1, 3)]
    fits = pg.fit_many("y ~ x + fe(id)", pd.concat(parts), "binomial", link="probit", by="k")
    alone = [pg.fit("y ~ x + fe(id)", own, "binomial", link="probit").coef["x"] for own in parts]
    assert list(fits.coef["x"]) == pytest.approx(alone)
