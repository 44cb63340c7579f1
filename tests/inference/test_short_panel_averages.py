"""Averages of a short binary panel under fe(), against the model that drew it."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import expit, ndtr

import panelglm as pg
from panelglm._effects.totals import Totals
from panelglm._families.links import LOGIT, PROBIT

pytestmark = pytest.mark.filterwarnings("error::panelglm.PanelGLMWarning")
FORMULA = "y ~ x + d + fe(id)"
INVERSES = {
    "logit": expit,
    "probit": lambda eta: ndtr(0.6 * eta),
    "cloglog": lambda eta: -np.expm1(-np.exp(0.7 * eta)),
    "cauchit": lambda eta: 0.5 + np.arctan(eta) / np.pi,
}
LAWS = {
    "normal": lambda z: z,
    "bimodal": lambda z: 2.5 * np.sign(z) + 0.3 * z,
    "skewed": lambda z: np.exp(z) - 2,
    "rare": lambda z: z - 4,
}


def short_panel(units, waves, law="normal", link="logit", periods=0.0, lost=0.0, seed=5):
    rng, (unit, wave) = np.random.default_rng(seed), np.divmod(np.arange(units * waves), waves)
    trait = rng.normal(size=units)[unit]
    x, d = rng.normal(trait / 2), 1.0 * (rng.random(len(unit)) < expit(trait))
    rest = LAWS[law](trait) - 0.5 + periods * np.linspace(-1, 1, waves)[wave]
    y = 1.0 * (rng.random(len(unit)) < INVERSES[link](x + d + rest))
    data = pd.DataFrame({"id": unit, "t": wave, "x": x, "d": d, "y": y, "rest": rest})
    return data[rng.random(len(unit)) >= lost * rng.random(units)[unit]]


def averages(fit):
    """The margins of x and d, the margin of x at 0, and the means at x = 1 and 4."""
    margins = fit.margins(terms=["x", "d"]), fit.margins(terms="x", at={"x": 0})
    return pd.concat([*margins, fit.means("x", at={"x": [1, 4]})])[["estimate", "se"]].to_numpy().T


def truths(data, link="logit"):
    def mean(x=data.x, d=data.d):
        return INVERSES[link](x + d + data.rest).mean()

    slopes = [(mean(x + 1e-4) - mean(x - 1e-4)) / 2e-4 for x in (data.x, 0)]
    return np.array([slopes[0], mean(d=1) - mean(d=0), slopes[1], mean(1), mean(4)])


@pytest.mark.parametrize("link", [LOGIT, PROBIT])
def test_the_estimates_have_little_bias_at_any_intercept(link):
    """Their expectation is a sum over the 32 outcomes of a unit."""
    offsets = link.typical_sd * np.array([-1.0, -0.5, 0.0, 0.2, 1.3])
    outcomes = np.array(list(product((0, 1), repeat=5)))
    successes = np.tile(outcomes.sum(axis=1), 300)
    totals = Totals(link, np.tile(offsets, len(successes)), np.full(len(successes), 5), successes)
    estimates = totals.estimates(totals.cells[:32], np.full(32, 0.4 * link.typical_sd))[:2]
    for intercept in link.typical_sd * np.arange(-6.0, 7.0):
        means = link.inverse(intercept + offsets)[0]
        chances = np.where(outcomes, means, 1 - means).prod(axis=1)
        wanted = link.inverse(intercept + 0.4 * link.typical_sd)[:2, 0]
        assert_allclose(estimates @ chances, wanted, atol=0.001 if link is LOGIT else 0.004)


@pytest.mark.parametrize(
    ("waves", "law", "link", "more"),
    [
        (3, "normal", "logit", {}),
        (4, "bimodal", "logit", {}),
        (4, "skewed", "logit", {"periods": 1.0}),
        (7, "rare", "logit", {"lost": 0.7}),
        (5, "bimodal", "probit", {}),
        (6, "bimodal", "cloglog", {"periods": 1.0}),
        (6, "bimodal", "cauchit", {}),
        (80, "bimodal", "logit", {"lost": 0.6}),
        (100, "skewed", "probit", {}),
    ],
)
def test_averages_are_centred_on_the_truth(waves, law, link, more):
    data = short_panel(60_000 // waves, waves, law, link, **more)
    formula = FORMULA + " + fe(t)" * ("periods" in more)
    fit = pg.fit(formula, data, "binomial", link=link)
    (estimates, errors), wanted = averages(fit), truths(data, link)
    assert (abs(estimates - wanted) < 2.6 * errors).all()
    assert (errors[:2] < [0.004, 0.007]).all()


def test_the_errors_are_as_large_as_the_spread():
    """Where the bound on the bias is small beside it. A far mean is answered, and covered."""
    panels = [short_panel(250, 4, "bimodal", seed=seed) for seed in range(60)]
    found = np.array([averages(pg.fit(FORMULA, own, "binomial")) for own in panels])
    misses, errors = found[:, 0] - [truths(own) for own in panels], found[:, 1]
    assert ((abs(misses) < 1.96 * errors).mean(axis=0) >= 0.9).all()
    assert_allclose(misses.std(axis=0)[:4], errors.mean(axis=0)[:4], rtol=0.25)


def test_the_band_widens_away_from_the_rows():
    data = short_panel(3000, 4)
    figure = pg.fit(FORMULA, data, "binomial").plot("effect", variable="x")
    x, curve = figure.axes[0].lines[0].get_data()
    pyplot.close(figure)
    assert_allclose(curve, [expit(own + data.d + data.rest).mean() for own in x], atol=0.05)
    errors = pg.fit(FORMULA, data, "binomial").means("x", at={"x": [0, 1.5, 3]}).se.to_numpy()
    assert (errors[1:] > 1.5 * errors[:-1]).all()


def test_the_treated_are_averaged_over_their_own_rows():
    data = short_panel(15_000, 4, "bimodal", periods=1.0)
    fit = pg.fit(FORMULA + " + fe(t)", data, "binomial")
    steps = expit(data.x + 1 + data.rest) - expit(data.x + data.rest)
    table = fit.margins(terms="d", by="t", where="d == 1")
    assert (
        abs(table.estimate.to_numpy() - steps[data.d == 1].groupby(data.t).mean())
        < 2.6 * table.se.to_numpy()
    ).all()
    assert fit.margins().estimate["d"] == pytest.approx(fit.contrasts("d").estimate.iloc[0])


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_the_layout_of_the_rows_does_not_matter(link):
    data = short_panel(700, 6, link=link)
    data["w"] = np.random.default_rng(1).integers(1, 3, len(data))
    written = data.loc[data.index.repeat(data.w)].sample(frac=1, random_state=0)
    counted = pg.fit(FORMULA, data, "binomial", link=link, weights="w")
    twin = pg.fit(FORMULA, written, "binomial", link=link)
    assert_allclose(averages(counted), averages(twin), rtol=1e-4)


def test_many_settings_agree_with_few():
    fit, values = pg.fit(FORMULA, short_panel(300, 6), "binomial"), np.linspace(-2, 2, 40)
    many, few = fit.means("x", at={"x": values}), fit.means("x", at={"x": values[[0, 11]]})
    pd.testing.assert_frame_equal(many.iloc[[0, 11]], few, rtol=1e-3)


def test_absorbed_slopes_allow_for_the_units_that_never_vary():
    data = short_panel(2000, 16, "bimodal")
    with pytest.warns(pg.SeparationWarning):
        fit = pg.fit("y ~ x + d + fe(id[t])", data, "binomial")
    estimates, errors = averages(fit)
    assert (abs(estimates - truths(data)) < 2.6 * errors).all()


def test_the_balanced_grid_uses_the_corrected_slopes():
    fit = pg.fit(FORMULA, short_panel(1000, 4), "binomial")
    low, high = fit.means("x", at={"x": [0, 1]}, grid="balanced", type="link").estimate
    assert high - low == pytest.approx(fit.coef["x"])
    low, high = fit.means("x", at={"x": [0, 1], "d": 0}, grid="balanced").estimate
    assert np.log(high / (1 - high) * (1 - low) / low) == pytest.approx(fit.coef["x"])


@pytest.mark.parametrize(("link", "asked"), [("logit", None), ("probit", True)])
def test_firms_that_movers_separate_leave_the_error_sound(link, asked):
    """A worker who never varies may link one of them to the rest, by rows that are certain."""
    people, years, firms, formula = 1000, 8, 400, "y ~ x + fe(id) + fe(firm)"
    unit, cdf = np.arange(people * years) // years, expit if link == "logit" else ndtr
    for rng in map(np.random.default_rng, range(3)):
        spells = np.cumsum((rng.random(len(unit)) < 0.2) | (np.diff(unit, prepend=-1) > 0))
        firm = (firms * rng.random(len(unit) + 1) ** 3).astype(int)[spells]
        x = rng.normal(size=len(unit))
        eta = x + rng.normal(size=people)[unit] + rng.normal(0, 0.5, firms)[firm]
        data = {"id": unit, "firm": firm, "x": x, "y": 1 * (rng.random(len(x)) < cdf(eta))}
        with pytest.warns(pg.PanelGLMWarning, match="together predict"):
            fit = pg.fit(formula, data, "binomial", link=link, bias_correction=asked)
        found, truth = fit.margins().loc["x"], np.mean(cdf(eta + 0.01) - cdf(eta - 0.01)) / 0.02
        assert abs(found.estimate - truth) < 3 * found.se < 0.15 * truth
