"""Sandwiches against their definitions, and what follows from having one."""

import numpy as np
import pandas as pd
import pytest
from panels import Cell, panel
from scipy import stats

import panelglm as pg

pytestmark = pytest.mark.filterwarnings(
    "ignore:With an intercept for each level", "ignore:No standard error.*factor"
)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    unit, time = np.repeat(np.arange(40), 6), np.tile(np.arange(6), 40)
    x, z = rng.normal(size=(2, 240))
    eta = 0.5 * x + rng.normal(size=40)[unit]
    return pd.DataFrame(
        {
            "id": unit,
            "t": time,
            "top": unit // 2,
            "x": x,
            "z": z,
            "w": rng.integers(1, 4, 40)[unit],
            "y": eta + rng.normal(size=240) * np.exp(z / 2),
            "count": rng.poisson(np.exp(1 + eta / 2)),
            "b": (eta + rng.logistic(size=240) > 0).astype(int),
            "o": np.digitize(eta + rng.logistic(size=240), [-1, 0, 1]),
        }
    ).sample(frac=1, random_state=0)


def clustered(scores, labels):
    sums = pd.DataFrame(scores).groupby(np.asarray(labels)).sum().to_numpy()
    return sums.T @ sums * len(sums) / (len(sums) - 1)


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_heteroskedastic_poisson(data, kind):
    fit = pg.fit("count ~ x + z", data, "poisson", weights="w", vcov=kind)
    x, mu, w = np.c_[np.ones(240), data.x, data.z], fit.predict().to_numpy(), data.w.to_numpy()
    bread = np.linalg.inv(x.T * (w * mu) @ x)
    leverage = w * mu * np.diag(x @ bread @ x.T)
    factor = {"HC0": 1, "HC1": 240 / 237, "HC2": 1 / (1 - leverage), "HC3": (1 - leverage) ** -2}
    squares = (w * (data["count"].to_numpy() - mu)) ** 2 * factor[kind]
    np.testing.assert_allclose(fit.vcov, bread @ (x.T * squares @ x) @ bread, rtol=1e-5)


def test_two_way_linear_with_t_on_the_fewer_clusters(data):
    fit = pg.fit("y ~ x + z", data, cluster=["top", "t"])
    x = np.c_[np.ones(240), data.x, data.z]
    scores, bread = x * fit.residuals().to_numpy()[:, None], np.linalg.inv(x.T @ x)
    meat = sum(
        sign * clustered(scores, labels)
        for sign, labels in [(1, data.top), (1, data.t), (-1, data.top * 6 + data.t)]
    )
    np.testing.assert_allclose(fit.vcov, bread @ meat @ bread * 239 / 237)
    row = fit.tidy().loc["x"]
    assert row.p_value == pytest.approx(2 * stats.t.sf(abs(row.statistic), 5))
    assert fit.confint().loc["x", "upper"] == pytest.approx(
        row.estimate + stats.t.isf(0.025, 5) * row.se
    )
    assert fit.wald("x").p_value == pytest.approx(row.p_value)
    assert fit.drop1().loc["x", "p_value"] == pytest.approx(row.p_value)
    assert fit.margins().loc["x", "p_value"] == pytest.approx(row.p_value)
    assert list(fit.tests().index) == ["wald"]


@pytest.mark.parametrize("options", [{"vcov": "HC1"}, {"cluster": "t"}, {"cluster": "top"}])
@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_absorbed_is_the_dummy_model(data, family, options):
    absorbed = pg.fit("count ~ x + fe(id)", data, family, bias_correction=False, **options)
    dummies = pg.fit("count ~ x + factor(id)", data, family, **options)
    assert absorbed.se["x"] == pytest.approx(dummies.se["x"], rel=1e-5)


def test_nested_levels_are_not_counted(data):
    absorbed = pg.fit("y ~ x + fe(id) + fe(t)", data, cluster="top")
    dummies = pg.fit("y ~ x + factor(id) + factor(t)", data, cluster="top")
    assert (absorbed.se["x"] / dummies.se["x"]) ** 2 == pytest.approx((240 - 46) / (240 - 7))


def test_conditional_poisson_has_the_absorbed_sandwich(data):
    a, b = (
        pg.fit(f"count ~ x + z + {term}(id)", data, "poisson", cluster="top")
        for term in ("strata", "fe")
    )
    np.testing.assert_allclose(a.vcov, b.vcov, rtol=1e-5)


def test_ordinal_strata_differ_by_the_small_sample_factor(data):
    fit = pg.fit("o ~ x + strata(id)", data, "ordinal")
    varying = (data.groupby("id").o.nunique() > 1).sum()
    assert varying < 40 and fit.tidy().df["x"] == varying - 1
    np.testing.assert_allclose(fit.update(cluster="id").vcov, fit.vcov * varying / (varying - 1))


def test_linear_mixed_sandwich_includes_the_variances(data):
    fit = pg.fit("y ~ x + (1 | id)", data, cluster="id", reml=False)
    ordered = data.sort_values(["id", "t"])
    x, y = (ordered[name].to_numpy().reshape(40, 6) for name in "xy")

    def units(p):
        return stats.multivariate_normal(cov=p[2] + p[3] * np.eye(6)).logpdf(y - p[0] - p[1] * x)

    def slopes(f, p):
        return np.array([(f(p + h) - f(p - h)) / 2e-4 for h in 1e-4 * np.eye(4)]).T

    best = np.r_[fit.coef, fit.re_cov["id"].iloc[0, 0], fit.dispersion]
    bread = np.linalg.inv(slopes(lambda p: slopes(units, p).sum(axis=0), best))
    wanted = bread @ clustered(slopes(units, best), range(40)) @ bread
    np.testing.assert_allclose(fit.vcov, wanted[:2, :2], rtol=1e-4)


def test_rows_of_weight_zero_are_absent(data):
    weighted = data.assign(w=(data.top > 2) * 1.0)
    a = pg.fit("y ~ x", weighted, cluster="top", weights="w")
    b = pg.fit("y ~ x", data[data.top > 2], cluster="top")
    pd.testing.assert_frame_equal(a.tidy(), b.tidy())


def test_aliased_and_separated_columns_leave_the_rest(data):
    hard = data.assign(twice=2 * data.x, s=((data.b == 1) & (data.t == 0)).astype(int))
    with pytest.warns(pg.PanelGLMWarning):
        fit = pg.fit("b ~ x + twice + s", hard, "binomial", cluster="id")
    rest = pg.fit("b ~ x", hard[hard.s == 0], "binomial", cluster="id")
    assert fit.se[["twice", "s"]].isna().all()
    np.testing.assert_allclose(fit.se[:2], rest.se, rtol=1e-5)


def test_negative_two_way_variance_is_unknown():
    board = pd.DataFrame([(a, b, (-1) ** (a + b)) for a in range(4) for b in range(4)])
    with pytest.warns(pg.PanelGLMWarning, match="negative"):
        fit = pg.fit("y ~ 1", board.set_axis(list("aby"), axis=1), cluster=["a", "b"])
    assert fit.tidy()[["se", "p_value", "lower"]].isna().all(axis=None)


@pytest.mark.filterwarnings("ignore:.*negative variance")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_two_way_errors_depend_on_no_origin_or_unit(family):
    """The intercept's variance is negative at some origins, and must not touch the others."""
    lost, options = 0, {"cluster": ["a", "b"]}
    for seed in range(20):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(rng.normal(size=(120, 2)), columns=["x", "z"])
        data = data.assign(a=data.index % 3, b=data.index % 8, y=rng.poisson(np.exp(data.x / 3)))
        found = []
        for own in (data, data.assign(z=data.z + 1), data.assign(z=100 * data.z - 70)):
            fit = pg.fit("y ~ x + z", own, family, **options)
            scanned = pg.scan("y ~ z", own, family, ["x"], test="wald", **options).se["x"]
            np.testing.assert_allclose(scanned, fit.se["x"], rtol=1e-5)
            lower = fit.predict(own[:5], interval=0.9).lower
            found.append([fit.se["x"], fit.margins().se.iloc[0], *lower])
            lost += fit.se.isna().tolist() == [True, False, False]
        np.testing.assert_allclose(found[1:], [found[0]] * 2, rtol=1e-5)
    assert lost


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("b ~ x", {"cluster": "one"}, "Too few clusters"),
        ("b ~ x + z", {"cluster": "two"}, "Too few clusters"),
        ("b ~ factor(t)", {"cluster": "t"}, "fit each cluster"),
        ("b ~ x", {"cluster": []}, "one to three"),
        ("b ~ x", {"cluster": ["id", "id"]}, "one to three"),
        ("b ~ x", {"cluster": ["id", "t", "top", "x"]}, "one to three"),
        ("b ~ x", {"cluster": "id", "vcov": "HC1"}, "leave out vcov"),
        ("b ~ x", {"vcov": "HC9"}, "must be one of"),
        ("b ~ x + strata(id)", {"vcov": "HC3"}, "pooled GLM"),
        ("b ~ x + strata(id)", {"cluster": "t"}, "within one cluster"),
        ("b ~ x + (1 | top)", {"cluster": "id"}, "within one cluster"),
        ("b ~ x + (1 | id) + (1 | t)", {"cluster": "id"}, "crossed"),
    ],
)
def test_refusals(data, formula, options, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit(formula, data.assign(one=1, two=data.id % 2), "binomial", **options)


def test_leverage_one_is_refused(data):
    with pytest.raises(pg.PanelGLMError, match="leverage 1"):
        pg.fit("y ~ x + I(id + t == 0)", data, vcov="HC3")


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ x + z", "gaussian", {"vcov": "HC1"}),
        ("b ~ x + z", "binomial", {"cluster": "id"}),
        ("o ~ x + z + strata(id)", "ordinal", {}),
    ],
)
def test_likelihood_methods_are_refused(data, formula, family, options):
    fit = pg.fit(formula, data, family, **options)
    pd.testing.assert_frame_equal(fit.confint(), fit.tidy()[["lower", "upper"]])
    assert fit.anova().loc["z", "statistic"] == pytest.approx(fit.wald("z").statistic)
    for call in (
        lambda: fit.confint(method="profile"),
        lambda: fit.drop1(test="lr"),
        lambda: fit.step(),
        lambda: pg.anova(fit.update(". ~ . - z"), fit),
        lambda: pg.hausman(fit, fit),
    ):
        with pytest.raises(pg.PanelGLMError, match="not valid"):
            call()


@pytest.mark.parametrize("term", ["strata(id)", "fe(id)", "(1 | id)"])
def test_lagged_response_warns(data, term):
    with pytest.warns(pg.PanelGLMWarning, match="lagged response.*biased"):
        pg.fit(
            f"count ~ lag(count) + {term}",
            data,
            "poisson",
            panel=("id", "t"),
            bias_correction=False,
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("formula", ["count ~ lag(count)", "count ~ lag(x) + fe(id)"])
def test_other_lags_are_quiet(data, formula):
    assert pg.fit(formula, data, "poisson", panel=("id", "t")).nobs == 200


def test_a_term_with_more_coefficients_than_clusters_has_no_test(data):
    fit = pg.fit("y ~ x + factor(id %% 13)", data, cluster="t")
    assert (fit.se > 0).all()
    assert "F-statistic: none" in str(fit.summary())
    with pytest.warns(pg.PanelGLMWarning, match="factor.*singular"):
        assert fit.drop1()["p_value"].isna().tolist() == [False, True]


def test_more_terms_than_clusters(data):
    x = np.random.default_rng(0).normal(size=(240, 12))
    frame = pd.DataFrame(x).add_prefix("x").assign(y=data.y.to_numpy(), g=np.arange(240) % 10)
    with pytest.warns(pg.PanelGLMWarning, match="only 10 informative clusters"):
        fit = pg.fit("y ~ . - g", frame, cluster="g")
    x = np.c_[np.ones(240), x]
    influence = np.linalg.pinv(x).T * fit.residuals().to_numpy()[:, None]
    np.testing.assert_allclose(fit.vcov, clustered(influence, frame.g) * 239 / 227, atol=1e-12)


@pytest.mark.parametrize("run", [1, 2, 5, 19, 300])
def test_clusters_are_summed_in_runs_of_any_length(run):
    rng, rows = np.random.default_rng(run), 4001
    x = np.column_stack([np.ones(rows), rng.normal(size=(rows, 9))])
    y, codes = rng.poisson(np.exp(x[:, 1] / 2)), np.arange(rows) // run % 12
    data = {f"x{j}": x[:, j] for j in range(1, 10)} | {"y": y, "id": codes}
    fit = pg.fit("y ~ . - id", data, "poisson", cluster="id")
    mean = np.exp(x @ fit.coef.to_numpy())
    sums = (codes == np.arange(12)[:, None]) @ (x * (y - mean)[:, None])
    moves = sums @ np.linalg.inv(x.T * mean @ x)
    np.testing.assert_allclose(fit.se, np.sqrt(12 / 11 * (moves**2).sum(axis=0)), 1e-4)


def test_a_single_treated_unit_has_no_error_at_adjusted_estimates():
    cell = Cell("beta", "logit", "fe")
    data = panel(cell, [8] * 30).assign(on=lambda d: 1.0 * ((d.id == 4) & (d.t > 2)))
    with pytest.warns(pg.PanelGLMWarning, match="only one cluster"):
        fit = pg.fit("y ~ x + on + fe(id)", data, "beta")
    assert fit.se.isna().to_dict() == {"x": False, "on": True}
    with pytest.warns(pg.PanelGLMWarning, match="only one cluster"):
        both = pd.concat([data.assign(copy=0), data.assign(copy=1)])
        fits = pg.fit_many("y ~ x + on + fe(id)", both, "beta", by="copy")
    np.testing.assert_allclose(fits.se, [fit.se] * 2, rtol=1e-4)


def test_a_single_treated_unit_beside_an_empty_ordinal_scale():
    cell = Cell("ordinal", "logit", "pooled")
    data = panel(cell, [8] * 30).assign(on=lambda d: 1.0 * (d.id == 4))
    with pytest.warns(pg.PanelGLMWarning):
        table = cell.fit(data, "x + on", dispformula="~ z", cluster="id").anova()
    assert table.p_value.isna().tolist() == [False, True, False]
