"""Posteriors of nested intercepts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from panels import Cell, panel
from scipy import special

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")


def test_the_posterior_of_nested_intercepts_and_their_effects():
    data = panel(Cell("binomial", "logit", "nested"), [3, 5] * 10, seed=4, sd=1.0)
    data["top"] = 4 - data.top  # so that the groups are renumbered
    priors = dict.fromkeys(["(Intercept)", "sd(id)", "sd(top)"], "normal(0, 1)")
    formula = "y ~ (1 | id) + (1 | top)"
    post = pg.sample(
        formula, data, "binomial", priors=priors, seed=1, chains=1, tune=200, draws=600
    )

    # Importance sampling from the prior, with each unit's own effect summed over a grid.
    rng, axis, count = np.random.default_rng(0), np.linspace(-4, 4, 17), 30_000
    level, inner, outer = rng.normal(size=count), *np.abs(rng.normal(size=(2, count)))
    tops, logs = outer * rng.normal(size=(5, count)), np.zeros(count)
    units = []
    for _, unit in data.groupby("id"):
        eta = level + tops[unit.top.iloc[0]] + inner * axis[:, None]
        mass = special.expit(eta) ** unit.y.sum() * special.expit(-eta) ** (1 - unit.y).sum()
        mass *= np.exp(-(axis**2) / 2)[:, None]
        logs += np.log(mass.sum(axis=0))
        units.append(inner * (axis @ mass) / mass.sum(axis=0))
    weights, effects = special.softmax(logs), post.ranef()
    expected = np.array([level, inner, outer]) @ weights
    assert_allclose(post.draws[list(priors)].mean(), expected, atol=0.1)
    assert_allclose(effects["top"].iloc[:, 0], tops @ weights, atol=0.12)
    assert_allclose(effects["id"].iloc[:, 0], np.array(units) @ weights, atol=0.12)
    assert "quadrature" in str(post.summary()) + repr(post)


def test_a_flat_prior_needs_enough_groups_of_its_own_factor():
    data = panel(Cell("poisson", "log", "nested"), [5] * 4, seed=1).assign(top=lambda d: d.id // 2)
    priors = {"(Intercept)": "flat", "sd(top)": "flat"}
    with pytest.raises(pg.PanelGLMError, match=r"flat prior on 'sd\(top\)'"):
        pg.sample("y ~ (1 | id) + (1 | top)", data, "poisson", priors=priors)
