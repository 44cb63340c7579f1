"""Kernels with a shape that differs by row, against SciPy's densities and against differences."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from panels import CDFS
from scipy import special, stats

from panelglm._kernels import core

RNG = np.random.default_rng(0)
ROWS = 37
ETA, SHAPE, GATE = RNG.normal(size=(3, ROWS)) * [[1.0], [2.0], [1.0]]
COUNTS, SIDES = RNG.poisson(3, ROWS).astype(float), RNG.integers(-1, 2, ROWS).astype(float)
TRIALS, LEVELS = COUNTS + RNG.integers(1, 20, ROWS), RNG.integers(0, 3, ROWS)
SHARES, MU, THETA = RNG.uniform(0.05, 0.95, ROWS), np.exp(ETA), np.exp(SHAPE)
NEGBIN, SD = stats.nbinom(THETA, THETA / (THETA + MU)), np.sqrt(THETA)
P, ONES, FACTORIAL = special.expit(ETA), np.ones(ROWS), special.gammaln(COUNTS + 1)


def ordinal(link):
    cuts = np.array([-np.inf, -0.5, 0.7, np.inf])
    scale = np.exp(SHAPE / 4)
    chance = np.subtract(*(CDFS[link]((cuts[LEVELS + k] - ETA) / scale) for k in (1, 0)))
    given = [ETA, cuts[np.minimum(LEVELS + 1, 2)], cuts[np.maximum(LEVELS, 1)], SHAPE / 4]
    return ("ORDINAL", link.upper(), None), LEVELS * 1.0, given, np.log(chance)


# The kernel's codes, the response, the predictors, and the value without the caller's constant.
CASES = {
    "negbin": (("NEGBIN", "LOG", None), COUNTS, [ETA, SHAPE], NEGBIN.logpmf(COUNTS) + FACTORIAL),
    "negbin1": (
        ("NEGBIN1", "LOG", None),
        COUNTS,
        [ETA, SHAPE],
        stats.nbinom.logpmf(COUNTS, MU / THETA, 1 / (1 + THETA)) + FACTORIAL,
    ),
    "truncated": (
        ("TRUNCATED", "LOG", None),
        COUNTS + 1,
        [ETA, SHAPE],
        NEGBIN.logpmf(COUNTS + 1) - NEGBIN.logsf(0) + special.gammaln(COUNTS + 2),
    ),
    "inflated": (
        ("INFLATED", "LOG", None),
        COUNTS,
        [ETA, GATE, SHAPE],
        np.log((COUNTS == 0) * special.expit(GATE) + special.expit(-GATE) * NEGBIN.pmf(COUNTS))
        + FACTORIAL,
    ),
    "beta": (
        ("BETA", "LOGIT", None),
        SHARES,
        [ETA, SHAPE],
        stats.beta.logpdf(SHARES, P * THETA, (1 - P) * THETA) + np.log(SHARES * (1 - SHARES)),
    ),
    "betabinomial": (
        ("BETABINOMIAL", "LOGIT", None),
        COUNTS / TRIALS,
        [ETA, TRIALS, SHAPE],
        np.log(
            stats.betabinom.pmf(COUNTS, TRIALS, P * THETA, (1 - P) * THETA)
            / special.comb(TRIALS, COUNTS)
        )
        / TRIALS,
    ),
    "tobit": (
        ("TOBIT", "IDENTITY", None),
        GATE,
        [ETA, SIDES, SHAPE],
        np.where(
            SIDES == 0,
            stats.norm.logpdf(GATE, ETA, SD) + np.log(2 * np.pi) / 2,
            stats.norm.logcdf(SIDES * (ETA - GATE) / SD),
        ),
    ),
    "gamma": (
        ("GLM", "LOG", "MU_SQUARED"),
        SHARES,
        [ETA, SHAPE],
        stats.gamma.logpdf(SHARES, 1 / THETA, scale=MU * THETA) + np.log(SHARES),
    ),
    "ordinal logit": ordinal("logit"),
    "ordinal probit": ordinal("probit"),
}
every_case = pytest.mark.parametrize("case", CASES)


def derivatives(codes, y, predictors, varying=True):
    family = *codes, len(predictors), 3 * (codes[0] == "ORDINAL"), True, False, varying
    return core.family_derivatives(family, y, None, np.array(predictors, float), third=True)


@every_case
def test_values(case):
    *given, expected = CASES[case]
    assert_allclose(derivatives(*given)[0], expected, rtol=1e-9, atol=1e-10)


@every_case
def test_derivatives(case):
    codes, y, predictors, _ = CASES[case]
    _, d1, d2, d3 = derivatives(codes, y, predictors)
    free = [k for k, own in enumerate(predictors) if own is not TRIALS and own is not SIDES]
    for k in free:
        step = 1e-5 * np.eye(len(predictors))[:, [k]]
        up, down = (derivatives(codes, y, predictors + sign * step) for sign in (1, -1))
        value, slopes, bends = ((a - b) / 2e-5 for a, b in zip(up[:3], down[:3], strict=True))
        pairs = [max(j, k) * (max(j, k) + 1) // 2 + min(j, k) for j in free]
        for found, expected in [(d1[k], value), (d2[pairs], slopes[free]), (d3[k], bends[0])]:
            assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@every_case
def test_a_shared_shape_is_the_same_in_every_row(case):
    codes, y, predictors, _ = CASES[case]
    both = [derivatives(codes, y, [*predictors[:-1], 0.4 * ONES], own) for own in (True, False)]
    assert_allclose(*map(np.vstack, both), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("count", [0, 1, 7, 10**6])
@pytest.mark.parametrize("eta", [-600, -30, 0, 14])
@pytest.mark.parametrize("log_theta", [-40, -3, 25])
def test_negbin1_in_its_tails(count, eta, log_theta):
    with mpmath.workdps(80):
        size, theta = mpmath.exp(eta - log_theta), mpmath.exp(log_theta)
        expected = mpmath.loggamma(count + size) - mpmath.loggamma(size)
        expected += count * log_theta - (count + size) * mpmath.log1p(theta)
    found = derivatives(("NEGBIN1", "LOG", None), np.array([count * 1.0]), [[eta], [log_theta]])
    assert np.isfinite(np.vstack(found)).all()
    rounding = 1e-15 * (100 + count)  # terms as large as the count cancel
    assert found[0][0] == pytest.approx(float(expected), rel=1e-11, abs=rounding)
