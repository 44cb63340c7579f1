"""Binary slopes under fe() go beyond the analytic step where its bias would show, or raise."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

FORMULA = "y ~ x + d + fe(id)"
NOISES = {
    "probit": lambda rng, n: rng.normal(size=n),
    "cloglog": lambda rng, n: rng.gumbel(size=n),
    "cauchit": lambda rng, n: rng.standard_cauchy(n),
}


def panel(units, waves=5, link="probit", seed=0):
    """The effects are bimodal, so most units seldom vary. The slopes are 1 and 0.5."""
    rng, n = np.random.default_rng(seed), units * waves
    unit, wave = np.divmod(np.arange(n), waves)
    x, d = rng.normal(size=n), 1.0 * (rng.random(n) < 0.2 + wave / (2 * waves))
    eta = x + 0.5 * d + 2 * np.sign(rng.normal(size=units))[unit]
    y = 1 * (eta + NOISES[link](rng, n) > 0)
    return pd.DataFrame({"id": unit, "t": wave, "x": x, "d": d, "y": y})


def probit(data, formula=FORMULA, **options):
    return pg.fit(formula, data, "binomial", link="probit", **options)


@pytest.mark.parametrize("more", ["", " + fe(t)"])
@pytest.mark.parametrize("link", NOISES)
def test_large_panels_are_centred_on_the_truth(link, more):
    fit = pg.fit(FORMULA + more, panel(10_000, link=link), "binomial", link=link)
    assert "the total of each id" in fit.method
    assert (abs(fit.coef - [1, 0.5]) < 2.6 * fit.se).all()


def test_the_step_alone_is_given_when_asked_for():
    fit = probit(panel(10_000), bias_correction=True)
    assert "analytic" in fit.method and abs(fit.coef["x"] - 1) > 3 * fit.se["x"]


@pytest.mark.parametrize("options", [{}, {"vcov": "model"}, {"vcov": "HC1"}])
def test_errors_are_the_spread_of_the_estimates(options):
    fits = [probit(panel(400, seed=seed), **options) for seed in range(40)]
    spread = np.std([fit.coef for fit in fits], axis=0)
    assert_allclose(np.mean([fit.se for fit in fits], axis=0), spread, rtol=0.25)


def test_order_origin_and_the_scale_of_weights_do_not_matter():
    data = panel(300).assign(w=lambda own: 1.0 + own.id % 3)
    other = data.sample(frac=1, random_state=0).assign(x=data.x + 2000, w=data.w * 50)
    one, two = (probit(own, weights="w", weight_type="sampling") for own in (data, other))
    assert_allclose(two.tidy(), one.tidy(), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("more", ["", " + fe(t)"])
def test_an_offset_in_the_columns_moves_the_slopes_and_not_their_errors(more):
    data = panel(300, 6)
    one, two = (probit(data, FORMULA + more + own) for own in ("", " + offset(x - 2 * d)"))
    assert_allclose(two.coef + [1, -2], one.coef, rtol=1e-3)
    assert_allclose(two.se, one.se, rtol=1e-3)


def test_batches_and_saved_fits_are_the_single_ones(tmp_path):
    parts = [panel(units, 6) for units in (30, 200, 300)]
    stack = pd.concat([part.assign(k=k) for k, part in enumerate(parts)])
    alone = [probit(part) for part in parts]
    fits = pg.fit_many(FORMULA, stack, "binomial", by="k", link="probit")
    assert_allclose(fits.tidy(), pd.concat([fit.tidy() for fit in alone]), rtol=1e-4, atol=1e-6)
    alone[-1].save(tmp_path / "fit")
    assert str(pg.load(tmp_path / "fit").summary()) == str(alone[-1].summary())


def test_a_step_that_would_turn_a_nearly_separated_slope_round_is_refused():
    """It would take 3.5 to -10.9. The default goes by the totals."""
    with pytest.raises(pg.ModelError, match="perfectly, or nearly"):
        probit(panel(30, 6), bias_correction=True)
    assert 0 < probit(panel(30, 6)).coef["x"] < 3.5


def test_dask_names_the_way_out():
    frame = pytest.importorskip("dask.dataframe").from_pandas(panel(300), npartitions=2)
    with pytest.raises(pg.PanelGLMError, match="Fit it in memory"):
        probit(frame)


@pytest.mark.parametrize(
    ("formula", "waves", "options"),
    [
        ("y ~ x + fe(id[odd])", 24, {}),
        ("y ~ x + fe(id) + fe(firm)", 14, {}),
        (FORMULA, 14, {"weights": "w", "weight_type": "sampling"}),
    ],
)
@pytest.mark.filterwarnings("ignore::panelglm.SeparationWarning")
def test_large_panels_without_a_better_estimator_are_refused(formula, waves, options):
    data = panel(2000, waves)
    data = data.assign(odd=data.t % 2, w=1 + data.t % 2, firm=data.index % 701)
    with pytest.raises(pg.PanelGLMError, match="so large a panel.*bias_correction=True"):
        probit(data, formula, **options)
    assert probit(data, formula, bias_correction=True, **options).converged
