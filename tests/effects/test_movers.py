"""The conditional logit's correction for its other factors, whose levels are linked by movers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import panelglm as pg
from panelglm._kernels import core

pytestmark = pytest.mark.usefixtures("quiet")


def covered(fits, slope):
    return sum(abs(fit.coef["x"] - slope) < 2 * fit.se["x"] for fit in fits)


def workers(people, years, firms, slope, seed=0, stay=1):
    rng, n = np.random.default_rng(seed), people * years
    unit, firm, x = np.arange(n) // years, rng.integers(firms, size=n), rng.normal(size=n)
    firm = firm[np.arange(n) // stay * stay]
    eta = slope * x + rng.normal(size=people)[unit] + rng.normal(0, 0.5, firms)[firm]
    return pd.DataFrame({"id": unit, "firm": firm, "x": x, "y": 1 * (rng.logistic(size=n) < eta)})


def two_way(data, **options):
    return pg.fit("y ~ x + fe(id) + fe(firm)", data, "binomial", **options)


def test_a_steep_conditional_logit_is_corrected_for_its_other_factor():
    fits = [two_way(workers(400, 10, 180, 4, seed)) for seed in range(20)]
    assert np.mean([fit.coef["x"] for fit in fits]) == pytest.approx(4, abs=0.2)
    assert covered(fits, 4) >= 18


def test_so_are_weighted_pairs():
    """The units' own scores show little of that bias where they seldom move."""
    weights = np.random.default_rng(0).uniform(0.7, 1.3, 8000)
    panels = (workers(1000, 8, 170, 3.6, seed, stay=7).assign(w=weights) for seed in range(8))
    fits = [two_way(own, weights="w") for own in panels]
    assert all("pairs" in fit.method for fit in fits)
    assert np.mean([fit.coef["x"] for fit in fits]) == pytest.approx(3.6, abs=0.08)


def test_and_so_with_few_levels_of_it():
    assert "bias correction" in two_way(workers(450, 6, 45, 3.5)).method
    assert "bias correction" not in two_way(workers(450, 6, 45, 0.5)).method


def test_and_where_a_column_varies_mostly_between_units():
    """Its standardised slope is large, and so is its step."""
    data = workers(400, 6, 100, 1)
    fit, other = two_way(data), two_way(data.assign(x=data.x + data.id))
    assert_allclose(other.tidy(), fit.tidy(), rtol=1e-5, atol=1e-9)


def test_it_is_refused_where_those_levels_are_too_short():
    with pytest.raises(pg.ModelError, match="nearly predict the outcome.*Pool"):
        two_way(workers(1000, 4, 250, 4.5))


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_bootstrap_intervals_leave_out_the_bias_that_copies_of_workers_bring(method):
    fit = two_way(workers(200, 6, 60, 1.5))
    boot = fit.bootstrap(99, seed=0)
    middle = boot.confint(method, 0.5).loc["x"].mean()
    assert abs(middle - fit.coef["x"]) < 0.3 * fit.se["x"] < boot.bias["x"] / 2


def few_movers(people, years, rows_a_firm, slope, base=0.0, seed=0):
    """A worker draws a new firm in 15% of the years."""
    rng, n, firms = np.random.default_rng(seed), people * years, people * years // rows_a_firm
    unit, year = np.divmod(np.arange(n), years)
    firm = rng.integers(firms, size=n)[np.cumsum((year == 0) | (rng.random(n) < 0.15)) - 1]
    x = rng.normal(size=n)
    p = expit(base + slope * x + rng.normal(size=people)[unit] + rng.normal(0, 0.5, firms)[firm])
    return pd.DataFrame({"id": unit, "firm": firm, "x": x, "p": p, "y": 1 * (rng.random(n) < p)})


@pytest.mark.parametrize(("years", "rows", "slope", "base"), [(3, 40, 2, -2), (8, 27, 4.2, -3)])
def test_large_panels_of_few_movers_are_centred(years, rows, slope, base):
    """A correction of first order leaves the gentler one 5% too low."""
    panels = (few_movers(60_000 // years, years, rows, slope, base, seed) for seed in range(10))
    fits = list(map(two_way, panels))
    assert np.mean([fit.coef["x"] for fit in fits]) == pytest.approx(slope, rel=0.02)
    assert covered(fits, slope) >= 9


def test_small_steep_ones_are_answered_and_cover():
    fits = [two_way(few_movers(330, 4, 33, 3.8, -3, seed)) for seed in range(100)]
    assert covered(fits, 3.8) >= 90


def test_no_slope_at_all_is_not_taken_for_a_steep_one():
    fits = [two_way(workers(150, 4, 40, 0, seed)) for seed in range(40)]
    assert covered(fits, 0) >= 36
    assert np.median([fit.se["x"] for fit in fits]) < 1.3 * np.std([fit.coef["x"] for fit in fits])


def test_the_order_of_rows_does_not_matter():
    data = few_movers(1000, 6, 25, 2)
    assert_allclose(two_way(data.sample(frac=1, random_state=0)).tidy(), two_way(data).tidy(), 1e-5)


def test_margins_make_up_for_the_firms_that_are_separated():
    """Most are here, and their rows say nothing of a change: without them it is 6% too low."""
    data = few_movers(20_000, 4, 15, 1)
    fit, truth = two_way(data), np.mean(data.p * (1 - data.p))
    found = fit.margins().loc["x"]
    assert found.estimate == pytest.approx(truth, rel=0.035)
    assert found.lower < truth < found.upper
    low, high = fit.means("x", at={"x": [-0.5, 0.5]}).estimate
    others = np.log(data.p / (1 - data.p)) - data.x
    assert high - low == pytest.approx(
        np.mean(expit(others + 0.5) - expit(others - 0.5)), rel=0.035
    )


def test_and_do_so_in_the_rows_of_movers():
    """One stretch for all rows leaves the stayers' 7% too high, and the movers' 14% too low."""
    data = few_movers(20_000, 4, 15, 1)
    data["moves"] = data.groupby("id").firm.transform("nunique") > 1
    found, truth = two_way(data).margins(by="moves"), (data.p * (1 - data.p)).groupby(data.moves)
    assert_allclose(found.estimate, truth.mean(), rtol=0.07)


@pytest.mark.parametrize("seed", range(3))
def test_a_column_that_separates_rows_gives_the_fit_without_them(seed):
    """Some firms are then linked to the rest by those rows alone."""
    data = few_movers(800, 5, 18, 1.5, seed=seed)
    data["closed"] = np.random.default_rng(seed).random(len(data)) < 0.3
    data["y"] *= ~data.closed
    fit, absorbed = (
        pg.fit(f"y ~ x + {term} + fe(id) + fe(firm)", data, "binomial")
        for term in ("closed", "fe(closed)")
    )
    without = two_way(data[~data.closed])
    assert_allclose([fit.coef["x"], fit.se["x"]], [without.coef["x"], without.se["x"]], rtol=1e-3)
    assert_allclose(fit.predict()[~data.closed], without.predict(), atol=1e-3)
    assert_allclose(fit.predict()[data.closed], 0, atol=1e-6)
    found, expected = (own.margins().loc["x"] for own in (fit, absorbed))
    assert found.estimate == pytest.approx(expected.estimate, abs=0.4 * expected.se)
    assert found.se == pytest.approx(expected.se, rel=0.15)


def test_and_those_rows_still_bound_its_profile():
    data = workers(200, 6, 5, 1)
    data["sure"] = data.y * (data.index % 20 == 0)
    absorbed, dummies = (
        pg.fit(f"y ~ x + sure + fe(id) + {term}(firm)", data, "binomial").confint(method="profile")
        for term in ("fe", "factor")
    )
    assert_allclose(absorbed, dummies.loc[absorbed.index], rtol=1e-3)


@pytest.mark.parametrize("shuffled", [False, True])
def test_each_row_has_the_share_of_its_unit_in_other_levels(shuffled):
    rng = np.random.default_rng(0)
    units, codes, values = rng.integers(30, size=200), rng.integers(4, size=200), rng.random(200)
    units = units if shuffled else np.sort(units)
    values[units == 3], codes[units == 5] = 0.0, 2
    found = core.shares_elsewhere(values, codes, 4, *core.sort_by_group(units, 30))
    same = units[:, None] == units
    expected = (same & (codes[:, None] != codes)) @ values / (same @ values).clip(1e-300)
    assert_allclose(found, expected, atol=1e-14)
    assert not found[units == 5].any()
