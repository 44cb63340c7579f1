"""What is particular to the beta family. The grid's tests cover the rest."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from panels import Cell, panel
from scipy import optimize, special, stats

import panelglm as pg

POOLED = Cell("beta", "logit", "pooled")


@pytest.mark.parametrize("precision", [0.5, 12, 3000])
def test_it_maximises_scipys_density(precision):
    rng = np.random.default_rng(1)
    x = rng.normal(size=300)
    mean = special.expit(0.2 + 0.3 * x)
    y = rng.beta(mean * precision, (1 - mean) * precision).clip(1e-12, 1 - 1e-12)

    def loss(at):
        mean, theta = special.expit(at[0] + at[1] * x), np.exp(at[2])
        return -stats.beta.logpdf(y, mean * theta, (1 - mean) * theta).sum()

    best = optimize.minimize(loss, [0.2, 0.3, np.log(precision)], method="Nelder-Mead", tol=1e-10)
    fit = pg.fit("y ~ x", {"x": x, "y": y}, "beta")
    assert_allclose([*fit.coef, np.log(fit.theta)], best.x, atol=1e-6)
    assert fit.loglik == pytest.approx(-best.fun) and fit.deviance == -2 * fit.loglik


@pytest.mark.parametrize("share", [0, 1, -0.2, 35])
def test_a_share_at_or_beyond_an_end_is_refused(share):
    data = pd.DataFrame({"x": [1, 2, 3, 4], "turnout": [0.2, 0.5, share, 0.4]})
    with pytest.raises(pg.PanelGLMError, match="quasibinomial.*'turnout'.*first at row 2"):
        pg.fit("turnout ~ x", data, "beta")


def test_draws_have_the_fitted_mean_and_variance():
    fit = POOLED.fit(panel(POOLED, [5] * 20))
    mean, draws = fit.predict().to_numpy(), np.asarray(fit.simulate(2000, seed=0))
    standard = (draws - mean[:, None]) / np.sqrt(mean * (1 - mean) / (1 + fit.theta))[:, None]
    assert_allclose([standard.mean(), standard.var()], [0, 1], atol=0.01)


def test_its_intervals_cover():
    design = {"id": np.arange(300) // 5, "x": np.cos(np.arange(300))}
    truth = {"coef": [0.2, 0.4], "theta": 8, "re_cov": {"id": 0.3}}
    found = pg.power("y ~ x + (1 | id)", design, "beta", **truth, reps=300, seed=0)
    assert found.table.coverage.between(0.91, 0.99).all()


def test_a_saved_fit_keeps_its_precision(tmp_path):
    data = panel(POOLED, [5] * 20)
    fit = Cell("beta", "probit", "exact").fit(data)
    fit.save(tmp_path / "fit.pgf")
    loaded = pg.load(tmp_path / "fit.pgf")
    assert loaded.theta == fit.theta and str(loaded.summary()) == str(fit.summary())
    assert_allclose(loaded.predict(data), fit.predict(data))
