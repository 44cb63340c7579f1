"""The family kernels against mpmath, far into the tails, and each SIMD build against the others."""

import json
import os
import subprocess
import sys
from functools import cache, partial
from itertools import product
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from panels import CDFS, CELLS, LINKS, TWO_PART, panel

from panelglm._families import get_family
from panelglm._kernels import EXPECTED, OBSERVED, SIMD, builds, core

BELOW = {
    "logit": lambda z: 1 / (1 + mp.exp(-z)),
    "probit": mp.ncdf,
    "cloglog": lambda z: -mp.expm1(-mp.exp(z)),
    "cauchit": lambda z: mp.atan2(1, -z) / mp.pi,
}
MEANS = BELOW | {
    "log": mp.exp,
    "identity": lambda eta: eta,
    "sqrt": lambda eta: eta**2,
    "inverse": lambda eta: 1 / eta,
    "1/mu^2": lambda eta: 1 / mp.sqrt(eta),
}


def above(link, z):
    return mp.exp(-mp.exp(z)) if link == "cloglog" else BELOW[link](-z)


def count_density(y, mean, log_theta=None):
    """As a logarithm, without the factorial of y."""
    if log_theta is None:
        return y * mp.log(mean) - mean
    theta = mp.exp(log_theta)
    rising = mp.loggamma(y + theta) - mp.loggamma(theta)
    return rising + y * mp.log(mean / (mean + theta)) - theta * mp.log1p(mean / theta)


def density(name, link, y, eta, *more):
    """What the kernel works out: the log density, less the terms that hold no parameter."""
    mean = MEANS[link](eta)
    if name == "binomial":
        return mp.log(mean if y else above(link, eta) if link in BELOW else 1 - mean)
    if name == "ordinal":
        high, low = (more[0] if y < 2 else None), (more[1] if y else None)
        if high is None or low is None:
            return mp.log(above(link, low - eta) if y else BELOW[link](high - eta))
        left = BELOW[link](high - eta) - BELOW[link](low - eta)
        return mp.log(left if eta > 0 else above(link, low - eta) - above(link, high - eta))
    if name == "multinomial":
        return (0, eta, *more)[y] - mp.log(1 + mp.exp(eta) + mp.exp(more[0]))
    if name in ("poisson", "negbin"):
        return count_density(y, mean, *more)
    if name in TWO_PART:
        gate, rest = BELOW["logit"](more[0]), BELOW["logit"](-more[0])
        own, zero = (count_density(k, mean, *more[1:]) for k in (y, 0))
        if name.startswith("hurdle"):
            return mp.log(gate / -mp.expm1(zero)) + own if y else mp.log(rest)
        return mp.log(rest) + own if y else mp.log(gate + rest * mp.exp(own))
    spread = mp.exp(more[0]) if more else 1
    if name == "gamma":
        shape, ratio = 1 / spread, y / mean
        own = shape * (mp.log(shape * ratio) - ratio) - mp.loggamma(shape)
        return own if more else own + 1
    return (
        -((y - mean) ** 2) / (2 * spread * (y * mean**2 if name != "gaussian" else 1))
        - mp.log(spread) / 2
    )


def differences(function, at, wanted):
    """Derivatives in the slots listed, with digits enough for forward differences to be exact."""

    @cache
    def along(order, steps):
        if not order:
            return function(*(start + h * steps.count(k) for k, start in enumerate(at)))
        return (along(order[1:], tuple(sorted((*steps, order[0])))) - along(order[1:], steps)) / h

    with mp.workdps(90):
        h = mp.mpf(2) ** -70
        return [float(along(order, ())) for order in wanted]


def points(name, link, shaped):
    """Responses and slots."""
    etas = [-90, -30, -6, -0.4, 1e-9, 2.5, 9, 35]
    if link not in CDFS:
        etas = [-140, -25, -2, 0.3, 16] if link == "log" else [1e-3, 0.4, 50]
    if name == "binomial":
        return product(
            [0, 1], {"log": [-30, -0.5, -1e-3], "identity": [1e-6, 0.3, 0.99]}.get(link, etas)
        )
    if name == "ordinal":
        return product([0, 1, 2], etas, [0.5], [-1.0, 0.499])
    if name == "multinomial":
        return product([0, 1, 2], [-200, -3, 0.5, 800], [-40, 1, 799])
    if name in ("gaussian", "gamma", "inverse_gaussian"):
        return product([0.02, 3.0], [eta for eta in etas if eta > -30], *[[-7, 0.3, 4]] * shaped)
    gates, thetas = [[-30, 0.4]] * (name in TWO_PART), [[-6, 0.7, 18]] * shaped
    return product([0, 1, 12, 10**7] if name == "negbin" else [0, 1, 12], etas, *gates, *thetas)


KERNELS = [
    (name, link, mixed)
    for name, links in LINKS.items()
    for link in links
    for mixed in (
        [False, True]
        if link == "log" and name in ("gaussian", "gamma", "inverse_gaussian")
        else [False]
    )
    if not name.startswith("quasi")
]


@pytest.mark.parametrize(("name", "link", "mixed"), KERNELS)
def test_values_and_three_derivatives(name, link, mixed):
    family = get_family(name, link, None, mixed)._replace(levels=3)
    slots = range(family.slots)
    pairs = [(a, b) for a in slots for b in range(a + 1)]
    carriers = pairs if name == "multinomial" else pairs[:1]  # of random effects
    thirds = (
        [] if name == "negbin" and link != "log" else [(*p, k) for p in carriers for k in slots]
    )
    wanted = [(), *((a,) for a in slots), *pairs, *thirds]
    for y, *at in points(name, link, family.shaped):
        found = core.family_derivatives(
            family, np.array([y], float), np.ones(1), np.array(at, float)[:, None], OBSERVED, True
        )
        exact = differences(partial(density, name, link, y), at, wanted)
        found = np.concatenate([part.ravel() for part in found])[: len(exact)]
        # Terms as large as the count, or as a slope cubed, cancel in the higher derivatives.
        steepest = min(np.abs(exact[1 : 1 + family.slots]).max(), 2e3)
        rounding = 1e-13 * (100 + 30 * y + steepest**3 + 1e5 * (link == "inverse"))
        assert_allclose(found, exact, rtol=1e-8, atol=rounding, err_msg=f"y = {y} at {at}")


@pytest.mark.parametrize("link", LINKS["binomial"])
def test_expected_curvature_is_the_mean_of_the_observed(link):
    family, eta = get_family("binomial", link), np.full((1, 2), -0.3 if link == "log" else 0.3)
    chance, y = float(MEANS[link](eta[0, 0])), np.array([0.0, 1.0])
    observed, expected = (
        core.family_derivatives(family, y, None, eta, order)[2][0] for order in (OBSERVED, EXPECTED)
    )
    assert_allclose(expected, observed @ [1 - chance, chance])


@pytest.mark.parametrize("link", MEANS)
def test_inverse_links(link):
    etas = [-30, -1, 0, 0.2, 3] if link in (*CDFS, "log") else [1e-5, 0.2, 3, 1e5]
    with mp.workdps(40):
        exact = [[float(mp.diff(MEANS[link], eta, k)) for eta in etas] for k in range(3)]
    assert_allclose(core.inverse_link(link, np.array(etas, float)), exact, rtol=1e-11, atol=1e-16)


def test_log_factorials():
    counts = np.r_[np.arange(70.0), 0.5, 63.5, 1e3, 1e7, 1e15]
    assert_allclose(core.log_factorial(counts), [float(mp.loggamma(k + 1)) for k in counts], 1e-14)


def results_of_this_build():
    results = {}
    for cell in CELLS:
        if cell.link in (LINKS[cell.family][0], "probit", "cloglog") and not cell.fragile:
            fit = cell.fit(panel(cell, [1, 2, 3, *[7, 9] * 6, 131], seed=1, sd=0.6))
            results[str(cell)] = [*fit.coef, *fit.se, fit.deviance]
    return results


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize("build", [build for build in builds() if build != SIMD])
def test_every_build_gives_the_same_fits(build):
    script = (
        "import json, test_kernels as k; print(json.dumps([k.SIMD, k.results_of_this_build()]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        env=os.environ | {"PANELGLM_SIMD": build},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    used, theirs = json.loads(done.stdout)
    assert used == build
    for cell, ours in results_of_this_build().items():
        assert_allclose(theirs[cell], ours, rtol=1e-4, atol=1e-5, err_msg=cell)


def test_an_unknown_build_is_refused():
    done = subprocess.run(
        [sys.executable, "-c", "import panelglm"],
        env=os.environ | {"PANELGLM_SIMD": "mmx"},
        capture_output=True,
        text=True,
    )
    assert done.returncode and "this processor runs baseline" in done.stderr
