"""Offsets that vary widely within the groups, as a region's log population does among movers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

FORMULA = "y ~ x + offset(o) + fe(id) + fe(region)"


def panel(rows=1500):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.arange(rows) // 15, "region": rng.integers(40, size=rows)})
    data["x"], data["by_row"] = rng.normal(size=(2, rows))
    data["by_region"] = rng.normal(size=40)[data.region]
    return data.assign(y=rng.poisson(np.exp(1 + 0.3 * data.x)), w=rng.integers(3, size=rows))


@pytest.mark.parametrize("spread", [3, 10, 40])
@pytest.mark.parametrize(
    ("family", "options"),
    [("poisson", {}), ("quasipoisson", {"weights": "w"}), ("gaussian", {"link": "log"})],
)
def test_an_offset_that_a_factor_absorbs_moves_only_its_effects(family, options, spread):
    data = panel()
    plain, fit = (
        pg.fit(FORMULA, data.assign(o=own * data.by_region), family, **options)
        for own in (0, spread)
    )
    assert_allclose([*fit.coef, *fit.se], [*plain.coef, *plain.se], rtol=1e-5)
    new = data.assign(o=spread * data.by_region)
    assert_allclose(fit.predict(new), plain.predict(data.assign(o=0.0)), rtol=1e-4)


@pytest.mark.parametrize("spread", [3, 5])
def test_an_offset_that_fits_badly_gives_the_fit_with_dummies(spread):
    data = panel().assign(o=lambda own: spread * own.by_row)
    fit, dummies = (
        pg.fit(own, data, "poisson") for own in (FORMULA, FORMULA.replace("fe(", "factor("))
    )
    assert_allclose(fit.coef["x"], dummies.coef["x"], rtol=1e-6)


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("family", "link"), [("gamma", "log"), ("binomial", "cloglog")])
def test_a_search_that_crawls_from_a_wide_offset_ends_at_the_maximum(family, link, seed):
    data, rng = panel(3000), np.random.default_rng(seed)
    data["y"] = rng.gamma(3, np.exp(0.5 * data.x) / 3)
    data["y"] = data.y > 0.8 if family == "binomial" else data.y
    offset = rng.normal(size=200)[data.id] + rng.normal(size=40)[data.region]
    plain, fit = (
        pg.fit(FORMULA, data.assign(o=own * offset), family, link=link, bias_correction=False)
        for own in (0, 40)
    )
    assert_allclose([*fit.coef, *fit.se], [*plain.coef, *plain.se], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
@pytest.mark.parametrize("weights", [None, "sampled"])
def test_a_conditional_logit_with_many_other_levels_takes_an_offset(weights):
    data, rng = panel(), np.random.default_rng(1)
    data["y"] = 1 * (0.5 * data.x + rng.logistic(size=len(data)) > 0)
    data["sampled"] = rng.uniform(0.5, 2, len(data))
    plain, fit = (
        pg.fit(FORMULA, data.assign(o=own * data.by_region), "binomial", weights=weights)
        for own in (0, 1)
    )
    assert_allclose([*fit.coef, *fit.se], [*plain.coef, *plain.se], rtol=1e-4)


def test_a_level_that_no_group_links_to_the_rest_spends_no_degree_of_freedom():
    data = panel()
    data["region"] = np.where(data.id == 7, 5, data.region % 5)
    for seed in range(8):  # whether anything is left of its dummy is a matter of rounding
        data["o"] = np.random.default_rng(seed).normal(size=len(data))
        assert pg.fit(FORMULA, data, "poisson", vcov="model").df_resid == 1500 - 1 - 100 - 4
