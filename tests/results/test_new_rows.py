"""Predictions for groups and strata that a fit knows, and for those that it does not."""

import numpy as np
import pandas as pd
import pytest
from panels import Cell, panel

import panelglm as pg


def strata_fit(family):
    cell = Cell(family, "log" if family == "poisson" else "logit", "strata")
    data = panel(cell, [3, 5, 6] * 12).sample(frac=1, random_state=0)
    return data, cell.fit(data)


@pytest.mark.parametrize("family", ["binomial", "poisson", "multinomial"])
def test_a_known_stratum_does_not_need_its_response(family, tmp_path):
    data, fit = strata_fit(family)
    fit.save(tmp_path / "fit.pglm")
    gaps = data.assign(y=data.y.where(data.t > 1))
    for new in (data, data.drop(columns="y"), data.assign(y=data.y.to_numpy()[::-1]), gaps):
        for own in (fit, pg.load(tmp_path / "fit.pglm")):
            np.testing.assert_allclose(own.predict(new), fit.predict(), atol=1e-9)
    bands = fit.predict(gaps, interval=0.9), fit.predict(interval=0.9)
    np.testing.assert_allclose(*bands, atol=1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson", "multinomial"])
def test_part_of_a_stratum_takes_the_intercepts_that_fit_its_totals(family):
    data, fit = strata_fit(family)
    parts = pd.concat([fit.predict(rows.drop(columns="y")) for _, rows in data.groupby("t")])
    observed = pd.get_dummies(data.y) if family == "multinomial" else data.y
    np.testing.assert_allclose(
        *(own.groupby(data.id).sum() for own in (parts, observed)), atol=1e-7
    )


def test_new_strata_beside_known_ones_share_their_own_totals():
    data, fit = strata_fit("poisson")
    new = data.assign(id=data.id.where(data.id > 3, data.id + 100), y=2 * data.y)
    np.testing.assert_allclose(fit.predict(new), fit.predict() * (1 + (data.id <= 3)))


def test_a_choice_set_shares_its_one_choice_among_the_alternatives_that_are_left():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 3))
    chosen = (x + rng.gumbel(size=x.shape)).argmax(axis=1)[:, None] == np.arange(3)
    data = pd.DataFrame({"id": np.arange(240) // 3, "x": x.ravel(), "y": chosen.ravel()})
    fit = pg.fit("y ~ x + strata(id)", data, "binomial")
    odds = np.exp(fit.coef["x"] * x[0, :2])
    np.testing.assert_allclose(fit.predict(data[:2]), odds / odds.sum())


@pytest.mark.parametrize("effects", ["(1 | id)", "strata(id)"])
def test_ids_that_match_none_draw_a_warning(effects):
    data = strata_fit("poisson")[0]
    fit = pg.fit(f"y ~ x + {effects}", data.assign(id=data.id.map("{:03d}".format)), "poisson")
    with pytest.warns(pg.PanelGLMWarning, match="No 'id' in newdata .* '000'"):
        fit.predict(data)


@pytest.mark.parametrize("effects", ["zero", "average"])
def test_a_missing_id_is_no_obstacle_to_a_population_prediction(effects):
    fit = pg.fit("y ~ x + (1 | id)", strata_fit("poisson")[0])
    found = fit.predict({"x": [1.0, 1.0], "id": [np.nan, 900]}, effects=effects)
    assert found.tolist() == pytest.approx([fit.coef.sum()] * 2)
