"""Binary models under fe() whose columns nearly predict the outcome."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import panelglm as pg
from panelglm._effects.by_totals import ByTotals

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


def uneven(*given, **more):
    """Weights that vary within the units leave a panel without totals."""
    data = steep(*given, **more)
    return data.assign(w=np.random.default_rng(0).uniform(0.9, 1.1, len(data)))


def probit(data, formula="y ~ x + fe(id)", family="binomial", **options):
    return pg.fit(formula, data, family, link="probit", **options)


def covered(fits, slope):
    return sum(abs(fit.coef["x"] - slope) < 2 * fit.se["x"] for fit in fits)


def test_without_totals_the_corrected_score_covers():
    """The step alone covers about 80% of the time."""
    panels = [uneven(150, 16, 2.8, seed=seed) for seed in range(60)]
    fits = [probit(own, weights="w") for own in panels]
    assert all("corrected scores" in fit.method for fit in fits)
    assert covered(fits, 2.8) >= 56
    assert covered((probit(own, weights="w", bias_correction=True) for own in panels), 2.8) < 53


def test_so_does_a_logit_with_absorbed_slopes():
    """Its step lies two standard errors too low."""
    unit, wave = np.divmod(np.arange(3000), 15)
    fits = []
    for rng in map(np.random.default_rng, range(20)):
        x = rng.normal(size=3000)
        y = 1 * (3 * x + rng.normal(size=200)[unit] + rng.logistic(size=3000) > 0)
        data = {"id": unit, "t": wave, "x": x, "y": y}
        fits.append(pg.fit("y ~ x + fe(id[t])", data, "binomial"))
    assert np.mean([fit.coef["x"] for fit in fits]) == pytest.approx(3, abs=0.1)
    assert covered(fits, 3) >= 18


def test_the_root_is_centred_where_units_hardly_vary():
    """With all their bias of first order it lies 4% too low."""
    unit, wave = np.divmod(np.arange(1050), 21)
    slopes = []
    for rng in map(np.random.default_rng, range(60)):
        x = rng.exponential(size=1050) - 1
        y = 1 * (4.7 * x + 2 * rng.normal(size=50)[unit] + rng.logistic(size=1050) > 0)
        data = {"id": unit, "t": wave, "x": x, "y": y}
        with suppress(pg.ModelError):
            slopes.append(pg.fit("y ~ x + fe(id[t])", data, "binomial").coef["x"])
    assert len(slopes) >= 57 and np.mean(slopes) == pytest.approx(4.7, rel=0.025)


def test_so_do_shares():
    """Pearson's dispersion is too small here, and with it the step."""
    panels = (steep(300, 10, 2, seed=seed) for seed in range(40))
    noise, fits = np.random.default_rng(99).normal, []
    for data in panels:
        eta = 2 * data.x.to_numpy() + noise(size=300)[data.id]
        shares = (eta + noise(size=(3, 3000)) > 0).mean(axis=0)
        fits.append(probit(data.assign(y=shares), family="quasibinomial"))
    assert covered(fits, 2) >= 37


@pytest.mark.parametrize("slope", [0, 0.02, 0.8])
def test_gentle_slopes_keep_the_step(slope):
    for data in (uneven(60, 12, slope, seed=seed) for seed in range(10)):
        one, two = (probit(data, weights="w", bias_correction=own) for own in (None, True))
        assert one.tidy().equals(two.tidy())


def test_it_is_refused_where_the_root_overshoots_too():
    with pytest.raises(pg.ModelError, match="nearly predict the outcome"):
        probit(uneven(60, 10, 4), weights="w")


@pytest.mark.parametrize("family", ["binomial", "quasibinomial"])
def test_the_root_ignores_the_scale_of_weights_and_follows_an_offset(family):
    data, options = uneven(100, 15, 2.5), {"weights": "w", "weight_type": "sampling"}
    fit = probit(data, **options)
    other = probit(data.assign(w=50 * data.w), "y ~ x + offset(x) + fe(id)", family, **options)
    assert other.coef["x"] + 1 == pytest.approx(fit.coef["x"], rel=1e-3)
    assert other.se["x"] == pytest.approx(fit.se["x"], rel=1e-2)


def test_batches_dask_and_saved_fits_have_the_same_root(tmp_path):
    parts = [uneven(100, 15, slope).assign(k=k) for k, slope in enumerate((0.5, 2.5))]
    alone, given = [probit(own, weights="w") for own in parts], {"link": "probit", "weights": "w"}
    fits = pg.fit_many("y ~ x + fe(id)", pd.concat(parts), "binomial", by="k", **given)
    assert_allclose(fits.tidy(), pd.concat([fit.tidy() for fit in alone]), rtol=1e-4, atol=1e-9)
    alone[1].save(tmp_path / "fit")
    assert str(pg.load(tmp_path / "fit").summary()) == str(alone[1].summary())
    frame = pytest.importorskip("dask.dataframe").from_pandas(parts[1], npartitions=2)
    assert_allclose(probit(frame, weights="w").tidy(), alone[1].tidy(), rtol=1e-4, atol=1e-9)


def test_a_batch_makes_the_same_choice():
    parts = [steep(50, 8, slope).assign(k=slope) for slope in (1, 3)]
    fits = pg.fit_many("y ~ x + fe(id)", pd.concat(parts), "binomial", link="probit", by="k")
    alone = [pg.fit("y ~ x + fe(id)", own, "binomial", link="probit").coef["x"] for own in parts]
    assert list(fits.coef["x"]) == pytest.approx(alone)


@pytest.mark.parametrize("firms", [1, 150])
@pytest.mark.parametrize(("people", "widest"), [(3000, 0.015), (6000, 0.06)])
def test_margins_hold_where_steep_slopes_make_units_unlike(people, widest, firms):
    """Units that share their estimates leave a bias of 3%. Fewer units need not share them."""
    rng, n = np.random.default_rng(0), 10 * people
    unit, firm, x = np.arange(n) // 10, rng.integers(firms, size=n), rng.normal(size=n)
    chances = expit(3 * x + rng.normal(size=people)[unit] + rng.normal(0, 0.5, firms)[firm])
    data = {"id": unit, "firm": firm, "x": x, "y": 1 * (rng.random(n) < chances)}
    fit = pg.fit("y ~ x + fe(id)" + " + fe(firm)" * (firms > 1), data, "binomial")
    found, truth = fit.margins().loc["x"], 3 * np.mean(chances * (1 - chances))
    assert found.lower < truth < found.upper and found.se < widest * truth


def test_so_do_slopes_by_the_totals():
    """Their bias is 3%, which is over twice their standard deviation."""
    assert covered((probit(steep(10_000, 6, 2, seed=seed)) for seed in range(5)), 2) == 5


def test_a_step_by_totals_that_overflows_is_refused(monkeypatch):
    """As it can where a cloglog row lies far on the wrong side."""
    monkeypatch.setattr(ByTotals, "slopes_step", lambda *_: (np.array([np.nan]),))
    data = steep(200, 6, 1, "cloglog").assign(o=lambda own: own.t / 10)
    with pytest.raises(pg.ModelError, match="did not settle"):
        pg.fit("y ~ x + offset(o) + fe(id)", data, "binomial", link="cloglog")
