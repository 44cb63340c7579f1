"""The beta kernel against mpmath, and inside the sums that pad their rows."""

from functools import partial
from itertools import product

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from scipy.special import expit
from test_kernels import BELOW, above, differences

from panelglm._kernels import EXPECTED, OBSERVED, core

WANTED = [(), (0,), (1,), (0, 0), (1, 0), (1, 1), (0, 0, 0), (0, 0, 1)]


def beta(link):
    return ("BETA", link.upper(), None, 2, 0, True)


def derivatives(link, y, eta, log_phi, weights=None, order=OBSERVED):
    """In the order of WANTED, by rows."""
    predictors = np.array([eta, np.full(len(y), log_phi)], float)
    return np.vstack(core.family_derivatives(beta(link), y, weights, predictors, order, True))


def density(link, y, eta, log_phi):
    phi, y = mp.exp(log_phi), mp.mpf(y)
    a, b = BELOW[link](eta) * phi, above(link, eta) * phi
    return mp.loggamma(phi) - mp.loggamma(a) - mp.loggamma(b) + a * mp.log(y) + b * mp.log1p(-y)


def exact(link, y, eta, log_phi):
    rows = [(partial(density, link, own), (at, log_phi)) for own, at in zip(y, eta, strict=True)]
    return np.transpose([differences(*row, WANTED) for row in rows])


@pytest.mark.parametrize("link", BELOW)
@pytest.mark.parametrize("phi", [1e-3, 0.7, 19.9, 300, 1e9])
def test_values_and_three_derivatives(link, phi):
    y, eta = np.array(list(product([1e-12, 0.3, 1 - 1e-9], [-30, -5, -0.4, 0, 2.5, 30]))).T.copy()
    found, wanted = derivatives(link, y, eta, np.log(phi)), exact(link, y, eta, np.log(phi))
    # In the probit's tails, terms as large as eta cubed cancel in the link's third derivative.
    assert_allclose(found[:6], wanted[:6], rtol=1e-10, atol=1e-12)
    assert_allclose(found[6:], wanted[6:], rtol=1e-10, atol=1e-13 * 30**3)


@pytest.mark.parametrize("link", BELOW)
def test_nothing_cancels_at_a_high_precision(link):
    phi, eta = 1e9, np.array([-3.0, -0.5, 0.1, 1.5])
    mean = core.inverse_link(link.upper(), eta)[0]
    y = mean + np.sqrt(mean * (1 - mean) / phi)  # a standard deviation away
    # Rounding the mean by 1e-16 moves it 3e-12 standard deviations; the plain formula loses 1e-6.
    found, wanted = derivatives(link, y, eta, np.log(phi)), exact(link, y, eta, np.log(phi))
    assert_allclose(found, wanted, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("link", BELOW)
def test_far_out_is_finite_or_nan(link):
    eta = np.array([-np.inf, -1e300, -1e120, -1e3, 0, 1e3, 1e120, 1e300, np.inf])
    for log_phi in (-np.inf, -1e4, -700, 0, 200, 705, 1e4, np.inf, np.nan):
        assert not np.isinf(derivatives(link, np.full(9, 0.3), eta, log_phi)).any()
    assert np.isnan(derivatives(link, np.array([-0.1, 0, 1, 1.1]), np.zeros(4), 1.0)).all()


def test_weights_and_orders():
    y, eta = np.array([0.2, 1.0, 0.0, 0.9]), np.array([0.3, 0.0, np.nan, -1.0])
    weights = np.array([2.5, 0, 0, 1])
    found = derivatives("probit", y, eta, 1.0, weights)
    assert_array_equal(found[:, 1:3], 0.0)
    assert_allclose(found[:, ::3], derivatives("probit", y, eta, 1.0)[:, ::3] * [2.5, 1])
    assert_array_equal(derivatives("probit", y, eta, 1.0, weights, EXPECTED), found)


@pytest.mark.parametrize("family", [beta("log"), ("BETA", "LOGIT", None, 1, 0, False)], ids=str)
def test_other_forms_are_refused(family):
    with pytest.raises(ValueError, match="no kernel implements"):
        core.family_derivatives(family, np.full(1, 0.5), None, np.ones((family[3], 1)))


def test_padded_sums():
    y, starts = np.random.default_rng(0).beta(2, 3, 13), np.array([0, 1, 4, 13])
    none, entries, params = np.empty(0), [(0, -1, -1), (1, -1, -1)], np.array([-0.3, 1.6, 0.5])
    source = core.Source(beta("logit"), y, None, (), none, none, (), entries, entries[:1])
    constant, phi = np.log(y * (1 - y)).sum(), np.exp(params[1])

    def likelihood(rows, u):
        mean = expit(params[0] + params[2] * u)
        return stats.beta.pdf(rows, mean * phi, (1 - mean) * phi).prod()

    pooled = core.PooledSum(source).evaluate(params[:2])[0]
    assert_allclose(pooled - constant, np.log(likelihood(y, 0)))

    nodes, mass = np.polynomial.hermite_e.hermegauss(31)
    log_weights = np.log(mass / mass.sum()) + nodes**2 / 2
    bundles = core.Bundles(source, None, starts, np.arange(3), 3, False)
    mixed = core.GroupedSum(bundles, np.zeros((3, 1)), [(0, 0)], nodes[:, None], log_weights)
    value, gradient, information = mixed.evaluate(params)
    integrals = [
        integrate.quad(lambda u, rows=rows: likelihood(rows, u) * stats.norm.pdf(u), -9, 9)[0]
        for rows in np.split(y, starts[1:-1])
    ]
    assert_allclose(value - constant, np.log(integrals).sum())
    for j, step in enumerate(1e-5 * np.eye(3)):
        up, down = mixed.evaluate(params + step), mixed.evaluate(params - step)
        assert_allclose(gradient[j], (up[0] - down[0]) / 2e-5, rtol=1e-6)
        assert_allclose(information[j], (down[1] - up[1]) / 2e-5, rtol=1e-6)
