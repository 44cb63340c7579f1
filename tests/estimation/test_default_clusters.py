"""Errors are clustered by the unit unless others are asked for, wherever the fit is made."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg
from panelglm._batch import records


def panel(units=40, waves=12, seed=0, persistence=0.0):
    rng = np.random.default_rng(seed)
    unit, wave = np.divmod(np.arange(units * waves), waves)
    x, noise = rng.normal(size=(2, units, waves))
    for t in range(1, waves):
        x[:, t] += persistence * x[:, t - 1]
        noise[:, t] += persistence * noise[:, t - 1]
    d = pd.DataFrame({"id": unit, "t": wave, "state": unit // 2, "x": x.ravel()})
    eta = 0.3 * d.x + 0.5 * rng.normal(size=units)[unit]
    return d.assign(
        on=rng.integers(2, size=len(d)),
        g=eta + noise.ravel(),
        n=rng.poisson(np.exp(1 + eta) * rng.gamma(2, 0.5, len(d))),
        b=(eta + rng.logistic(size=len(d)) > 0) * 1,
        w=rng.uniform(1, 3, units)[unit],
    )


def clusters(fit):
    return fit._fitted.estimates.covariance.clusters


PANEL = {"panel": ("id", "t")}
BY_ID = [
    ("g ~ x + on + fe(id)", "gaussian", {}),
    ("n ~ x + on + strata(id)", "poisson", {}),
    ("n ~ x + on + fe(id)", "poisson", {"weights": "w"}),
    ("b ~ x + on + strata(id)", "binomial", PANEL),
    ("b ~ lag(x) + on", "binomial", PANEL),
    ("I(n %% 3) ~ x + on", "ordinal", PANEL),
]


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [*BY_ID, ("g ~ x + fe(t) + fe(id)", "gaussian", {}), ("g ~ x + fe(t)", "gaussian", PANEL)],
)
def test_the_default_is_clustered_by_the_unit(formula, family, options):
    fit = pg.fit(formula, panel(), family, **options)
    pd.testing.assert_frame_equal(fit.tidy(), fit.update(cluster="id").tidy())
    assert "clustered by id (40 clusters)" in str(fit.summary())
    assert not clusters(fit.update(vcov="model"))


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("b ~ x + strata(id)", "binomial", {}),
        ("b ~ x + strata(t)", "binomial", PANEL),  # the units cut across the strata
        ("n ~ x + (1 | id)", "poisson", PANEL),
        ("g ~ x + fe(on)", "gaussian", {}),
        ("g ~ x:factor(id) + fe(id)", "gaussian", {}),  # no unit has a residual score
    ],
)
def test_where_the_errors_are_the_models_own(formula, family, options):
    fit = pg.fit(formula, panel(), family, **options)
    pd.testing.assert_frame_equal(fit.tidy(), fit.update(vcov="model").tidy())


def test_only_informative_levels_qualify():
    data = panel(waves=6)
    few, enough = (data.assign(n=data.n * (data.id < k)) for k in (9, 10))
    assert clusters(pg.fit("n ~ x + strata(id)", few, "poisson")) == {}
    assert clusters(pg.fit("n ~ x + strata(id)", enough, "poisson")) == {"id": 10}


def test_a_long_panel_is_clustered_by_units_if_that_matters():
    formula = "g ~ x + fe(id) + fe(t)"
    assert clusters(pg.fit(formula, panel(30, 80, persistence=0.9))) == {"id": 30}
    assert clusters(pg.fit(formula, panel(30, 80))) == {"t": 80}
    assert clusters(pg.fit(formula, panel(30, 80), **PANEL)) == {"id": 30}
    assert clusters(pg.fit(formula, panel(8, 80), **PANEL)) == {"t": 80}


def test_a_row_without_a_unit_is_a_cluster_of_its_own():
    data = panel()
    fit = pg.fit("g ~ x", data.assign(id=data.id.where(data.index > 2)), **PANEL)
    assert (fit.nobs, clusters(fit)) == (480, {"id": 43})


def test_likelihood_methods_warn_of_default_clusters():
    small, large = (pg.fit(f"n ~ {x} + fe(id)", panel(), "poisson") for x in ("x", "x + on"))
    for call in (
        lambda: pg.anova(small, large),
        large.step,
        lambda: large.drop1("lr"),
        lambda: large.confint(method="profile"),
    ):
        with pytest.warns(pg.PanelGLMWarning, match="ignores that the standard errors are clust"):
            call()


def test_clustered_counts_need_not_be_whole():
    with warnings.catch_warnings(action="error"):
        pg.fit("exp(g) ~ x + fe(id)", panel(), "poisson")
        pg.fit("exp(g) ~ x", panel(), "poisson", vcov="HC1")


ASKED = [
    ("g ~ x + on", "gaussian", {"cluster": "t", "weights": "w"}),
    ("n ~ x + on", "negbin", {"vcov": "HC1"}),
    ("b ~ x + on", "binomial", {"weights": "w"}),
    ("b ~ x + on + strata(id)", "binomial", {"cluster": "state"}),
]


@pytest.mark.parametrize(("formula", "family", "options"), [BY_ID[1], *BY_ID[3:], *ASKED])
def test_batches_are_stacked_and_agree(formula, family, options, monkeypatch):
    parts = [panel(units, 8, seed) for seed, units in enumerate((30, 8, 12, 30))]
    data = pd.concat([part.assign(k=k) for k, part in enumerate(parts)])
    monkeypatch.delattr(records, "_fit_alone")
    table = pg.fit_many(formula, data, family, by="k", **options).tidy()
    for k, part in enumerate(parts):
        alone = pg.fit(formula, part, family, **options).tidy()
        assert_allclose(table.loc[k], alone, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        *BY_ID[:2],
        BY_ID[4],
        *ASKED[::3],
        ("g ~ x + fe(id)", "gaussian", {"cluster": ["state", "t"]}),
        ("n ~ x + fe(id)", "poisson", {"cluster": ["t", "id"]}),
        ("g ~ x + I(t == 3)", "gaussian", {"cluster": "t"}),  # one cluster identifies a term
        ("g ~ x + factor(id)", "gaussian", {"cluster": "t"}),
        ("g ~ x + (1 | id)", "gaussian", {"cluster": "state", "reml": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
def test_partitions_agree(formula, family, options):
    dask = pytest.importorskip("dask.dataframe")
    data = panel().assign(state=lambda d: (d.id % 20).map("s{}".format))
    whole = pg.fit(formula, data, family, **options)
    parted = pg.fit(formula, dask.from_pandas(data, npartitions=3), family, **options)
    assert clusters(parted) == clusters(whole)
    assert_allclose(parted.tidy(), whole.tidy(), rtol=1e-4, atol=1e-6)
