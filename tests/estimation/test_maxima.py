"""The solver ends at the highest maximum, wherever it starts."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import panelglm as pg
from panelglm._errors import AliasWarning, SeparationWarning
from panelglm._estimation import data as data_module

pytestmark = pytest.mark.filterwarnings("error::panelglm.PanelGLMWarning")
HIGHER = -1968.1093  # pscl::zeroinfl 1.5.9 on `inflated()`; there is another maximum at -1978.25


def inflated():
    rng = np.random.default_rng(23)
    x, z = rng.normal(size=1500), rng.lognormal(0, 2, 1500)
    counts = rng.poisson(np.exp(0.3 * x + 0.2 * np.log(z) + 0.6 * rng.normal(size=1500)))
    y = counts * (rng.random(1500) < 0.7)
    return pd.DataFrame({"x": x, "z": z, "y": y, "id": np.arange(1500) // 10})


def skewed(seed, tail, rows=32_000):
    rng, unit = np.random.default_rng(seed), np.arange(rows) // 8
    x, z = rng.normal(size=rows), rng.pareto(tail, rows) + 1
    return {"x": x, "z": z, "id": unit, "y": rng.poisson(np.exp(0.3 * x + 0.2 * np.log(z)))}


@pytest.mark.parametrize("column", ["z", "I(-z)", "I(1e6 + 1e3 * z)"])
def test_zinb_finds_the_higher_of_two_maxima(column):
    fit = pg.fit(f"y ~ x + {column}", inflated(), "zinb")
    assert fit.converged and fit.loglik == pytest.approx(HIGHER, abs=1e-3)


def test_every_interface_tries_the_second_start():
    data = inflated()
    twice = pd.concat([data.assign(copy=k) for k in (0, 1)])
    x = np.column_stack([np.ones(len(data)), data.x, data.z])
    with dask.config.set(scheduler="synchronous"):
        partitioned = pg.fit("y ~ x + z", dd.from_pandas(data, npartitions=3), "zinb")
    found = [
        *pg.fit_many("y ~ x + z", twice, "zinb", by="copy").loglik,
        pg.fit_arrays(x, data.y, "zinb").loglik,
        partitioned.loglik,
    ]
    assert found == pytest.approx([HIGHER] * 4, abs=1e-3)
    assert pg.fit("y ~ x + z + (1 | id) | x + z", data, "zinb").loglik > HIGHER - 1e-3


@pytest.mark.parametrize(
    ("family", "effects"),
    [
        ("poisson", ""),
        ("negbin", ""),
        ("hurdle_poisson", ""),
        ("zip", "| x"),
        ("negbin1", ""),
        ("poisson", "+ fe(id)"),
        ("poisson", "+ strata(id)"),
        ("negbin", "+ (1 | id)"),
    ],
)
@pytest.mark.parametrize(("seed", "tail"), [(28, 1.5), (29, 1.0)])
def test_a_subsample_that_lacks_the_far_rows_loses_nothing(
    family, effects, seed, tail, monkeypatch
):
    formula, data = f"y ~ x + z {effects}", skewed(seed, tail)
    fit = pg.fit(formula, data, family, threads=1)
    monkeypatch.setattr(data_module, "MANY_ROWS", 10**9)
    plain = pg.fit(formula, data, family, threads=1)
    assert fit.converged and fit.loglik == pytest.approx(plain.loglik, abs=1e-3)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("b ~ x + z", "binomial", {}),
        ("b ~ x + z", "binomial", {"link": "probit"}),
        ("b ~ x + z", "binomial", {"link": "cauchit"}),
        ("y ~ x + z", "negbin", {}),
        ("y ~ x + z", "zinb", {}),
        ("k ~ x + z", "ordinal", {}),
        ("k ~ x + z", "multinomial", {}),
        ("y ~ x + z + fe(id)", "poisson", {}),
    ],
)
@pytest.mark.parametrize("in_order", [False, True])
def test_the_way_from_a_subsample_ends_where_plain_steps_do(
    formula, family, options, in_order, monkeypatch
):
    rng, rows = np.random.default_rng(3), 32_000
    x, z = rng.normal(size=(2, rows))
    y = rng.poisson(rng.gamma(2, np.exp(0.5 * x - 0.3 * z) / 2)) * (rng.random(rows) < 0.8)
    data = pd.DataFrame({"x": x, "z": z, "y": y, "b": y > 0, "k": y.clip(0, 3)})
    data = (data.sort_values("x") if in_order else data).assign(id=np.arange(rows) // 8)
    fit = pg.fit(formula, data, family, **options)
    monkeypatch.setattr(data_module, "MANY_ROWS", 10**9)
    plain = pg.fit(formula, data, family, **options)
    assert fit.converged and (abs(fit.coef - plain.coef) < 1e-6 * plain.se).all()
    np.testing.assert_allclose(fit.se, plain.se, rtol=1e-5)
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-7)


def test_a_negative_binomial_row_far_past_the_range_of_exp_is_still_unlikely():
    rng = np.random.default_rng(1)
    x = np.append(rng.normal(size=20_000), 1000.0)
    y = np.append(rng.negative_binomial(0.5, 1 / (1 + np.exp(x[:-1]))), 3)
    fit = pg.fit("y ~ x", {"x": x, "y": y}, "negbin")
    eta, theta = fit.predict(type="link").to_numpy(), fit.theta
    assert fit.converged and eta[-1] > 700
    log_p = -np.logaddexp(0, eta - np.log(theta))
    at_half = stats.nbinom.logpmf(y, theta, 0.5) + (y + theta) * np.log(2)  # the constant
    expected = at_half + theta * log_p + y * (log_p + eta - np.log(theta))
    assert fit.loglik == pytest.approx(expected.sum(), abs=1e-5)


def test_a_search_that_ends_in_rounding_under_separation_has_converged():
    rng, unit = np.random.default_rng(209), np.repeat(np.arange(30), 2)
    x, f = rng.normal(size=60), rng.choice(list("abc"), 60, p=[0.6, 0.3, 0.1])
    utility = x[:, None] * np.arange(4) * 0.25 + rng.normal(size=(30, 4))[unit]
    data = {"id": unit, "x": x, "f": f, "y": (utility + rng.gumbel(size=(60, 4))).argmax(axis=1)}
    with pytest.warns((SeparationWarning, AliasWarning)):
        assert pg.fit("y ~ x + f + strata(id)", data, "multinomial").converged


def test_narrow_separation_under_multinomial_strata_is_recognised():
    """The predictors pass 1,000 before the likelihood is flat."""
    rng = np.random.default_rng(23)
    unit, x = np.repeat(np.arange(20), 3), rng.normal(size=60)
    f = rng.choice(list("abc"), 60, p=[0.6, 0.3, 0.1])
    utility = x[:, None] * [0, 0.25, 0.5] + rng.normal(size=(20, 3))[unit]
    data = {"id": unit, "x": x, "f": f, "y": (utility + rng.gumbel(size=(60, 3))).argmax(axis=1)}
    with pytest.warns(SeparationWarning):
        fit = pg.fit("y ~ x + f + strata(id)", data, "multinomial")
    assert fit.converged and fit.coef["2:x"] == np.inf
    assert np.isfinite(fit.se[["1:x", "1:fb"]]).all()


@pytest.mark.parametrize(
    ("seed", "k", "loglik", "slope"), [(17, 11, -300.796, -0.827), (406, 4, -418.228, -0.012)]
)
def test_a_singular_covariance_gives_way_to_a_higher_maximum(seed, k, loglik, slope):
    """The values are glmer's. The first search ends at a correlation of 1, lower by 2 and 1.4."""
    rng, unit = np.random.default_rng(seed), np.arange(120) % 12
    data = {"b": 1.0 * (rng.random(120) < 0.06), "id": unit}
    y = rng.poisson(np.exp(1 + rng.normal(size=(12, 30))[unit] + 0.7 * rng.normal(size=(120, 30))))
    fit = pg.fit("y ~ b + (1 + b | id)", data | {"y": y[:, k]}, "poisson")
    laplace = pg.fit("y ~ b + (1 + b | id)", data | {"y": y[:, k]}, "poisson", quadrature=1)
    assert (laplace.loglik, laplace.coef["b"]) == pytest.approx((loglik, slope), abs=2e-3)
    assert fit.loglik == pytest.approx(loglik, abs=0.05)
    fits = pg.fit_many("~ b + (1 + b | id)", data, "poisson", responses=y)
    assert fits.loglik[k] == pytest.approx(fit.loglik)


def test_small_negbin_fits_reach_the_higher_maximum_alone_and_in_a_batch():
    """Each has one at the Poisson limit and one inside, and a single search can end at either."""
    rng, key = np.random.default_rng(0), np.arange(1500).repeat(8)
    data = pd.DataFrame({"k": key, "x": rng.normal(size=12000), "z": rng.normal(size=12000)})
    theta = rng.choice([0.5, 2, 10], 1500)[key]
    means = np.exp(rng.normal(1, 1, 1500)[key] + 0.7 * data.x)
    data["y"] = rng.poisson(means * rng.gamma(theta, 1 / theta))
    highest = {37: -9.537, 91: -21.991, 634: -16.549, 867: -16.375, 957: -19.135}  # by a grid
    fits = pg.fit_many("y ~ x + z", data[data.k.isin(highest)], "negbin", by="k")
    for k, value in highest.items():
        assert fits.loglik[k] == pytest.approx(value, abs=2e-3)
        assert fits[k].loglik == pytest.approx(fits.loglik[k], abs=1e-6)
