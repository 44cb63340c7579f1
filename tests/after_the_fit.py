"""What every model should satisfy after the fit, by differences of its own predictions."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose

import panelglm as pg


def moved(fit, step):
    """With other parameters."""
    fitted = fit._fitted
    estimates = fitted.estimates._replace(values=fitted.estimates.values + step)
    return pg.Fit(replace(fitted, estimates=estimates))


def assert_margins_follow_predictions(fit, data):
    """The average slope in x, and its standard error by the delta method."""
    effects = {"effects": "average"} if fit.re_cov else {}

    def slope(own):
        up, down = (own.predict(data.assign(x=data.x + h), **effects) for h in (1e-3, -1e-3))
        return np.atleast_1d((up - down).mean() / 2e-3)

    covariance = fit._fitted.estimates.covariance.matrix
    errors = np.sqrt(covariance.diagonal())
    jacobian = (
        np.array(
            [(slope(moved(fit, s)) - slope(moved(fit, -s))) / 2e-3 for s in np.diag(1e-3 * errors)]
        ).T
        / errors
    )
    found = fit.margins(terms="x")
    assert_allclose(found["estimate"], slope(fit), rtol=1e-4)
    assert_allclose(found["se"], np.sqrt(np.diag(jacobian @ covariance @ jacobian.T)), 1e-3)


def assert_survives_saving(fit, data, path):
    fit.save(path / "fit.pglm")
    loaded = pg.load(path / "fit.pglm")
    assert str(loaded.summary()) == str(fit.summary())
    assert_allclose(loaded.predict(data, interval=0.9), fit.predict(data, interval=0.9))


def assert_posterior_is_near(fit, posterior):
    draws = posterior.draws[fit.coef.index]
    assert ((draws.mean() - fit.coef) / fit.se).abs().max() < 0.6
    assert_allclose(draws.std(), fit.se, rtol=0.3)
