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
from numpy.testing import assert_allclose, assert_array_equal
from panels import CDFS, CELLS, FURTHER, LINKS, TWO_PART, panel
from scipy.special import softmax

from panelglm import _kernels
from panelglm._families import get_family
from panelglm._kernels import CONVERGED, EXPECTED, GRADIENT, INVALID, OBSERVED, SIMD, builds, core
from panelglm._options import Options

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
    if not name.startswith("quasi") and name not in ("beta", *FURTHER)  # they have other files
]


@pytest.mark.parametrize(("name", "link", "mixed"), KERNELS)
def test_values_and_three_derivatives(name, link, mixed):
    family = get_family(name, link, None, mixed).with_levels(("a", "b", "c"), 0, Options())
    slots = range(family.predictor_count)
    pairs = [(a, b) for a in slots for b in range(a + 1)]
    carriers = pairs if name == "multinomial" else pairs[:1]  # of random effects
    thirds = (
        [] if name == "negbin" and link != "log" else [(*p, k) for p in carriers for k in slots]
    )
    wanted = [(), *((a,) for a in slots), *pairs, *thirds]
    for y, *at in points(name, link, family.shaped):
        found = core.family_derivatives(
            family.kernel,
            np.array([y], float),
            np.ones(1),
            np.array(at, float)[:, None],
            OBSERVED,
            True,
        )
        exact = differences(partial(density, name, link, y), at, wanted)
        found = np.concatenate([part.ravel() for part in found])[: len(exact)]
        # Terms as large as the count, or as a slope cubed, cancel in the higher derivatives.
        steepest = min(np.abs(exact[1 : 1 + family.predictor_count]).max(), 2e3)
        rounding = 1e-13 * (100 + 30 * y + steepest**3 + 1e5 * (link == "inverse"))
        assert_allclose(found, exact, rtol=1e-8, atol=rounding, err_msg=f"y = {y} at {at}")


@pytest.mark.parametrize("link", LINKS["binomial"])
def test_expected_curvature_is_the_mean_of_the_observed(link):
    family, eta = get_family("binomial", link), np.full((1, 2), -0.3 if link == "log" else 0.3)
    chance, y = float(MEANS[link](eta[0, 0])), np.array([0.0, 1.0])
    observed, expected = (
        core.family_derivatives(family.kernel, y, None, eta, order)[2][0]
        for order in (OBSERVED, EXPECTED)
    )
    assert_allclose(expected, observed @ [1 - chance, chance])


@pytest.mark.parametrize("link", MEANS)
def test_inverse_links(link):
    etas = [-30, -1, 0, 0.2, 3] if link in (*CDFS, "log") else [1e-5, 0.2, 3, 1e5]
    with mp.workdps(40):
        exact = [[float(mp.diff(MEANS[link], eta, k)) for eta in etas] for k in range(3)]
    assert_allclose(
        core.inverse_link(get_family("quasi", link).link.kernel, np.array(etas, float)),
        exact,
        rtol=1e-11,
        atol=1e-16,
    )


def test_log_factorials():
    counts = np.r_[np.arange(70.0), 0.5, 63.5, 1e3, 1e7, 1e15]
    assert_allclose(core.log_factorial(counts), [float(mp.loggamma(k + 1)) for k in counts], 1e-14)


@pytest.mark.parametrize("weighted", [False, True])
def test_log_factorials_are_summed_by_fit(weighted):
    rng, starts = np.random.default_rng(0), np.array([0, 1, 8, 8, 2101, 5003])
    counts, weights = rng.poisson(9.0, 5003) / rng.choice([1, 2], 5003), rng.random(5003)
    terms = core.log_factorial(counts) * (weights if weighted else 1.0)
    given = counts, weights if weighted else None
    expected = [own.sum() for own in np.split(terms, starts[1:-1])]
    assert_allclose(core.log_factorial_totals(*given, starts), expected, 1e-13)
    assert_allclose(core.log_factorial_totals(*given), terms.sum(), 1e-13)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4, 8, 9])
def test_class_totals_by_fit(count, weighted):
    rng, starts = np.random.default_rng(0), np.array([0, 3, 3, 700, 1501])
    codes, weights = rng.poisson(4.0, 1501) / 2, rng.random(1501) if weighted else np.ones(1501)
    parts = (np.split(own, starts[1:-1]) for own in (codes.clip(0, count - 1), weights))
    expected = [np.bincount(k.astype(int), w, count) for k, w in zip(*parts, strict=True)]
    found = core.class_totals(codes, weights if weighted else None, count, starts)
    assert_allclose(found, expected, 1e-13)


def test_a_level_is_present_by_its_last_row_alone():
    codes = np.append(np.arange(9000) % 2 * 2, 1)
    assert core.present_levels(codes, 4).tolist() == [True, True, True, False]
    assert core.present_levels(codes, 3).all()


def test_the_codes_that_python_shares():
    names = "GRADIENT OBSERVED EXPECTED CONVERGED SINGULAR INVALID STALLED"
    members = {**core.Order.__members__, **core.Status.__members__}
    for name in names.split():
        assert type(getattr(_kernels, name)) is int and getattr(_kernels, name) == members[name]
    assert (core.Bound.FREE, core.Bound.POSITIVE) == (-2, -1)


@pytest.mark.parametrize(
    "family",
    [
        ("TWEEDIE", "LOG", None, 1, 0, False),
        ("GLM", "log", "MU", 1, 0, False),
        ("GLM", "LOG", "MU_FOURTH", 1, 0, False),
        ("GLM", "LOG", None, 1, 0, False),
        ("GLM", "LOG", "MU", 2, 0, False),
        ("GLM", "LOG", "MU", 2, 0, True),
        ("NEGBIN", "LOG", "MU", 2, 0, True),
        ("NEGBIN", "LOG", None, 1, 0, False),
        ("INFLATED", "SQRT", None, 2, 0, False),
        ("HURDLE", "LOG", None, 2, 0, True),
        ("ORDINAL", "LOG", None, 3, 4, False),
        ("ORDINAL", "LOGIT", None, 3, 0, False),
        ("MULTINOMIAL", "PROBIT", None, 2, 3, False),
        ("MULTINOMIAL", "LOGIT", None, 3, 3, False),
    ],
    ids=str,
)
def test_a_family_without_a_kernel_is_refused(family):
    with pytest.raises(ValueError, match="kernel"):
        core.family_derivatives(family, np.ones(1), None, np.ones((family[3], 1)))


def test_an_unknown_link_is_refused():
    with pytest.raises(ValueError, match="not 'logit'"):
        core.inverse_link("logit", np.ones(1))


def ordinal(link, levels):
    return ("ORDINAL", link.upper(), None, 3, levels, False)


def multinomial(levels):
    return ("MULTINOMIAL", "LOGIT", None, levels - 1, levels, False)


@pytest.mark.parametrize("link", BELOW)
def test_ordinal_chances_in_both_tails(link):
    eta = np.array([[-1e3, -150, -17, -4, -0.3, 0, 0.6, 5, 17, 150, 1e3]])
    cuts = np.array([[-1.0], [0.5]])
    with mp.workdps(120):
        # mpmath cannot hold the upper tail of cloglog far out, where it is 0 to any precision.
        ends = [[min(z, 9) if link == "cloglog" else z for z in row] for row in cuts - eta]
        below = np.array([[BELOW[link](mp.mpf(z)) for z in row] for row in ends])
        exact = np.diff(below, axis=0, prepend=0, append=1).astype(float)
    found = core.level_chances(ordinal(link, 3), eta, cuts)
    assert_allclose(found, np.where(exact < 1e-80, 0, exact), rtol=1e-11)
    by_row = core.level_chances(ordinal(link, 3), eta + eta.round(), cuts + eta.round())
    assert_allclose(by_row, found, rtol=1e-11)


@pytest.mark.parametrize("link", BELOW)
def test_ordinal_chances_at_the_edges(link):
    def chances(eta, *cuts):
        family = ordinal(link, len(cuts) + 1)
        return core.level_chances(family, np.array([[eta]]), np.array(cuts)[:, None])[:, 0]

    half = float(BELOW[link](0))
    assert_allclose(chances(0, 0), [half, 1 - half])
    assert_allclose(chances(0, -np.inf, -np.inf, 0, 0, np.inf), [0, 0, half, 0, 1 - half, 0])
    assert_allclose(chances(np.inf, -1, 0, 1), [0, 0, 0, 1])
    assert_allclose(chances(-np.inf, -1, 0, 1), [1, 0, 0, 0])
    assert_allclose(chances(np.inf, -np.inf, np.inf), [0, 1, 0])
    assert chances(0.3, 1, -1)[1] == chances(0.3, np.inf, -np.inf)[1] == 0
    assert np.isnan([chances(np.nan, 0, 1), chances(0, 0, np.nan)]).all()


@pytest.mark.parametrize("levels", [2, 3, 40])
def test_multinomial_chances(levels):
    eta = np.random.default_rng(0).normal(size=(levels - 1, 21)) * np.geomspace(0.1, 1e3, 21)
    exact = softmax(np.vstack([np.zeros(21), eta]), axis=0)
    found = core.level_chances(multinomial(levels), eta)
    assert_allclose(found, np.where(exact < 1e-80, 0, exact), rtol=1e-12)


def test_chances_of_no_rows_and_of_the_wrong_family():
    assert core.level_chances(multinomial(3), np.empty((2, 0))).shape == (3, 0)
    for width in (0, 1):
        found = core.level_chances(ordinal("probit", 3), np.empty((1, 0)), np.ones((2, width)))
        assert found.shape == (3, 0)
    for family in (POISSON, ordinal("logit", 2)):
        with pytest.raises(ValueError, match="level_chances needs"):
            core.level_chances(family, np.ones((1, 1)))


@pytest.mark.parametrize("n", [0, 1, 5, 16, 17, 70])
def test_inverses(n):
    x = np.random.default_rng(n).normal(size=(3, n, 2 * n + 3))
    stack = x @ x.swapaxes(1, 2)
    exact = np.linalg.inv(stack)
    assert_allclose(core.invert(np.asfortranarray(stack)), exact, atol=1e-13)
    assert_allclose(core.invert(stack[1, ::-1, ::-1]), exact[1, ::-1, ::-1], atol=1e-13)


def test_the_inverse_is_zero_in_an_aliased_direction():
    singular = np.array([[1.0, 1, 1], [1, 1, 1], [1, 1, 2]])
    assert_allclose(core.invert(singular), [[2, 0, -1], [0, 0, 0], [-1, 0, 1]])


@pytest.mark.parametrize(("m", "n"), [(0, 0), (2, 3), (11, 8), (4, 9), (30, 30)])
@pytest.mark.parametrize(("left", "middle"), list(product([(), (5,)], repeat=2)) + [((0,), ())])
def test_congruences(m, n, left, middle):
    rng = np.random.default_rng(0)
    transform, matrix = rng.normal(size=(*left, m, n)), rng.normal(size=(*middle, n, n))
    exact = np.einsum("...ij,...jk,...lk->...il", transform, matrix, transform)
    found = core.congruent(np.asfortranarray(transform), matrix)
    assert found.shape == exact.shape
    assert_allclose(found, exact, atol=1e-12)


def test_a_congruence_of_unequal_stacks_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        core.congruent(np.ones((2, 3, 3)), np.ones((4, 3, 3)))


@pytest.mark.parametrize("intercept", [False, True])
def test_unscaling_undoes_standardising(intercept):
    x = np.random.default_rng(0).normal(50, 7, size=(2, 3, 40))
    centre, scale = np.stack([core.standardise(list(own), intercept) for own in x], axis=1)
    stacked, ones = core.unscaling(centre, scale, intercept), np.ones((int(intercept), 40))
    for k in range(2):
        standard = np.vstack([ones, (x[k] - centre[k, :, None]) * scale[k, :, None]])
        assert_allclose(stacked[k].T @ np.vstack([ones, x[k]]), standard, atol=1e-13)
        assert_array_equal(core.unscaling(centre[k], scale[k], intercept), stacked[k])


POISSON = ("GLM", "LOG", "MU", 1, 0, False)
STARTS = np.array([0, 30, 41, 700, 3000, 3013])


@pytest.mark.parametrize("away", [0.0, 9e-5, 0.05, 2.0, 30.0])
@pytest.mark.parametrize("link", ["LOG", "LOGIT", "PROBIT"])
def test_fixed_intercepts_are_maximised_out_from_any_start(link, away):
    rng, sizes = np.random.default_rng(1), np.array([3, 4, 4, 5, 6, 6, 7, 9, 9, 12, 20, 150])
    starts, count = np.append(0, sizes.cumsum()), len(sizes)
    x, weights = rng.normal(size=starts[-1]), rng.uniform(0.5, 2.0, starts[-1])
    y = (rng.poisson(2.0, len(x)) if link == "LOG" else rng.random(len(x)) < 0.4).astype(float)
    y[starts[:-1]], y[starts[:-1] + 1] = 0.0, 1.0
    family = POISSON if link == "LOG" else ("GLM", link, "BERNOULLI", 1, 0, False)
    columns = [x, *np.eye(count).repeat(sizes, axis=1)]

    def source(width, *effects):
        table = columns[:width], np.zeros(width), np.ones(width), ()
        return core.Source(family, y, weights, *table, [(0, j, -1) for j in range(width)], effects)

    dummies, params = core.PooledSum(source(count + 1)), np.append(0.3, np.zeros(count))
    for _ in range(30):
        value, gradient, information = dummies.evaluate(params)
        params[1:] += gradient[1:] / information.diagonal()[1:]
    profiled = 1 / np.linalg.inv(information)[0, 0]
    bundles = core.Bundles(source(1, (0, -1, -1)), None, starts, np.arange(count), 1, False)
    modes = params[1:] + away
    found = core.GroupedSum(bundles, modes).evaluate(params[:1])
    assert_allclose([found[0], found[1][0]], [value, gradient[0]], 1e-11)
    assert_allclose(found[2], profiled, 1e-7)
    assert_allclose(modes, params[1:], atol=1e-10)


def stacked_fits():
    """A column, and five Poisson regressions on it, of which the second is collinear."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=STARTS[-1])
    x[30:41] = 1.0
    y = rng.poisson(np.exp(0.5 * x)).astype(float)
    entries = [(0, -1, -1), (0, 0, -1)]
    source = core.Source(POISSON, y, None, [x], np.zeros(1), np.ones(1), (), entries)
    return x, core.PooledSum(source, STARTS)


@pytest.mark.parametrize("polish", [False, True])
def test_stacked_fits_equal_single_ones(polish):
    _, objective = stacked_fits()
    objective.rough = 1
    units, start = np.array([1, 1, 1e9, 1, 1]), np.zeros((5, 2))
    start[3] = np.nan
    params, (value, pivot) = start.copy(), np.full((2, 5), 7.0)
    (information, inverse), report = np.full((2, 5, 2, 2), 7.0), np.full((5, 2), -1)
    core.Newton(objective, 1.0, 3.0).maximise_each(
        0, 4, units, params, value, information, inverse, pivot, report, 1e-12, 2, polish
    )
    assert list(report[[0, 2, 3, 4], 0]) == [CONVERGED, CONVERGED, INVALID, -1]
    assert (inverse[3:] == 7).all() and (information[3:] == 7).all()
    for s in range(3):
        objective.select(s)
        alone = core.Newton(objective, units[s], 3.0).maximise(start[s], 1e-12, 2, polish)
        together = (*report[s], pivot[s], params[s], value[s], information[s], inverse[s])
        for ours, theirs in zip(together, alone, strict=True):
            assert_array_equal(ours, theirs)


@pytest.mark.parametrize("order", [GRADIENT, OBSERVED])
def test_stacked_evaluations_equal_single_ones(order):
    _, objective = stacked_fits()
    params = np.random.default_rng(1).normal(size=(5, 2))
    objective.select(2)
    before = objective.evaluate(params[2])[0]
    found = objective.evaluate_each(params, np.array([3, 0]), order)
    assert objective.evaluate(params[2])[0] == before
    assert all(part.flags.c_contiguous and np.isnan(part[[1, 2, 4]]).all() for part in found)
    for s in (0, 3):
        objective.select(s)
        for ours, theirs in zip(found, objective.evaluate(params[s], order), strict=True):
            assert_array_equal(ours[s], theirs)
    with pytest.raises(IndexError):
        objective.evaluate_each(params, np.array([5]))


def test_stacked_predictors_use_each_fits_parameters():
    x, objective = stacked_fits()
    params = np.random.default_rng(1).normal(size=(5, 2))
    intercept, slope = params.repeat(np.diff(STARTS), axis=0).T
    assert_allclose(objective.predictors(params), [intercept + slope * x], atol=1e-14)


def results_of_this_build():
    results = {}
    for cell in CELLS:
        if cell.link in (LINKS[cell.family][0], "probit", "cloglog") and not cell.fragile:
            long = [131] * (cell.effects != "gee")  # which could take a correlation past 1
            fit = cell.fit(panel(cell, [1, 2, 3, *[7, 9] * 6, *long], seed=1, sd=0.6))
            results[str(cell)] = [*fit.coef, *fit.se, fit.deviance]
    return results


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize("build", [build for build in builds() if build != SIMD])
def test_every_build_gives_the_same_fits(build):
    script = (
        "import json, kernels.test_kernels as k; "
        "print(json.dumps([k.SIMD, k.results_of_this_build()]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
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
