"""Which coefficients are finite, infinite or free, against linear programming."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize

import panelglm as pg
from panelglm._errors import SeparationWarning

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")


def separated_rows(x, sides):
    """With x signed, so that outward is positive."""
    edge, size = sides != 0, x.shape[1]
    count = edge.sum()
    best = optimize.linprog(
        np.repeat([0.0, -1.0], [size, count]),
        np.c_[-x[edge], np.eye(count)],
        np.zeros(count),
        np.pad(x[~edge], ((0, 0), (0, count))),
        np.zeros(len(x) - count),
        [(None, None)] * size + [(0, 1)] * count,
    )
    edge[edge] = best.x[size:] > 0.5
    return edge


def true_labels(x, sides, count):
    """Of the first columns: f for finite, + or - for infinite, and n for NaN."""
    x = x / np.abs(x).max(axis=0) * np.where(sides == 0, 1, sides)[:, None]
    lost = separated_rows(x, sides)
    flat = linalg.null_space(np.vstack([x[~lost], 0 * x[0]]), 1e-10)

    def allows(j, low, high):
        bounds = [(low, high) if k == j else (None, None) for k in range(x.shape[1])]
        rows = -x[lost], -np.ones(lost.sum()), x[~lost], np.zeros((~lost).sum())
        return optimize.linprog(0 * x[0], *rows, bounds).success

    def label(j):
        if np.abs(flat[j]).max(initial=0) < 1e-8:
            return "f"
        return "n" if allows(j, 0, 0) else "+" if allows(j, 0, None) else "-"

    return "".join(map(label, range(count)))


def labels(coef):
    return "".join(np.select([coef.isna(), coef == np.inf, coef == -np.inf], [*"n+-"], "f"))


def sample(seed, rows, count, family):
    rng, data, eta = np.random.default_rng(seed), {}, 0.0
    for j in range(count):
        kinds = rng.normal(size=rows), rng.random(rows) < 0.2, rng.integers(4, size=rows)
        x = 1.0 * kinds[rng.integers(3)]
        data[f"x{j}"], eta = x * 10.0 ** rng.integers(-2, 4), eta + (x - x.mean()) * rng.normal()
    counts, events = rng.poisson(np.exp(eta.clip(max=4) - 1.5)), eta + rng.logistic(size=rows) > 0
    y = counts if family == "poisson" else 1 * events
    levels = {"id": np.arange(rows) // 4, "t": np.arange(rows) % 4, "a": rng.integers(4, size=rows)}
    sides = 1.0 * (y == 1) * (family != "poisson") - (y == 0)
    return pd.DataFrame(data | levels | {"y": y}), list(data), sides


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit", "log"])
def test_pooled_fits(link):
    family = "poisson" if link == "log" else "binomial"
    for seed in range(12):
        data, names, sides = sample(seed, 36, 11, family)
        fit = pg.fit("y ~ " + " + ".join(names), data, family, link=link)
        assert labels(fit.coef) == true_labels(np.c_[np.ones(36), data[names]], sides, 12), seed


@pytest.mark.parametrize(
    ("family", "terms", "options"),
    [
        ("binomial", "strata(id)", {}),
        ("binomial", "fe(id)", {}),
        ("binomial", "fe(id)", {"link": "probit", "bias_correction": False}),
        ("binomial", "fe(id) + fe(a)", {"bias_correction": False}),
        ("binomial", "fe(id) + fe(a) + fe(t)", {"link": "probit", "bias_correction": False}),
        ("poisson", "fe(id) + fe(a) + fe(t)", {}),
    ],
)
def test_slopes_beside_free_intercepts(family, terms, options):
    for seed in range(12):
        data, names, sides = sample(seed, 48, 6, family)
        dummies = [pd.get_dummies(data[own]) for own in ("id", "a", "t") if f"({own})" in terms]
        x = np.hstack([data[names], *dummies])
        live = ~separated_rows(x[:, 6:] * np.where(sides == 0, 1, sides)[:, None], sides)
        if not live.any() or np.ptp([np.linalg.matrix_rank(x[live, k:]) for k in (0, 6)]) < 6:
            continue  # a column is aliased
        fit = pg.fit("y ~ " + " + ".join([*names, terms]), data, family, **options)
        assert labels(fit.coef) == true_labels(x, sides, 6), seed


def test_a_row_that_an_offset_has_put_far_out_is_still_separated():
    data = sample(0, 30, 2, "binomial")[0].assign(lone=0.0, shift=0.0)
    data.loc[0, ["y", "lone", "shift"]] = 0, 1.0, -7.0
    fit, rest = (
        pg.fit(f"y ~ x0 + x1 + offset(shift){more}", own, "binomial", link="probit")
        for more, own in ((" + lone", data), ("", data[1:]))
    )
    assert fit.coef["lone"] == -np.inf
    assert_allclose(np.r_[fit.coef[:3], fit.se[:3]], np.r_[rest.coef, rest.se], 1e-5)


def test_a_coefficient_that_only_rows_far_out_keep_finite_warns():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40), "pair": 0.0})
    data["y"] = 1 * (data.x + rng.normal(size=40) > 0)
    data.loc[:1] = [[12.0, 1.0, 1], [-12.0, 1.0, 0]]
    with pytest.warns(SeparationWarning, match="Near separation: the coefficients of pair are"):
        fit = pg.fit("y ~ x + pair", data, "binomial", link="probit")
    assert labels(fit.coef) == "fff"
