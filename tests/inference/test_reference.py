"""Every test and interval of a term refers to one distribution; what has no variance is NaN."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from panels import LINKS, Cell, panel
from scipy import stats

import panelglm as pg
from panelglm._estimation.covariance import ByCoefficient
from panelglm._inference import bands


@pytest.mark.parametrize(
    ("family", "link", "effects", "options", "df"),
    [
        ("gaussian", "identity", "pooled", {}, 57),
        ("gaussian", "identity", "pooled", {"vcov": "HC3"}, 57),
        ("gamma", "log", "pooled", {}, 57),
        ("inverse_gaussian", "log", "pooled", {}, 57),
        ("quasipoisson", "log", "fe", {"vcov": "model"}, 48),
        ("poisson", "log", "pooled", {}, np.inf),
        ("poisson", "log", "pooled", {"vcov": "HC0"}, np.inf),
        ("binomial", "logit", "pooled", {"cluster": "id"}, 9),
        ("ordinal", "logit", "pooled", {"cluster": "id"}, 9),
        ("poisson", "log", "exact", {"vcov": "HC0"}, 9),
    ],
)
def test_all_methods_agree(family, link, effects, options, df, tmp_path):
    cell = Cell(family, link, effects)
    data = panel(cell, [6] * 10, seed=2)
    fit = cell.fit(data, **options)
    table = fit.tidy()
    row = table.loc["z"]
    assert table.columns[-1] == "df" and row.df == df
    assert row.p_value == pytest.approx(2 * stats.t.sf(abs(row.statistic), df))
    assert row.upper == pytest.approx(row.estimate + stats.t.isf(0.025, df) * row.se)
    assert fit.wald("z").statistic == pytest.approx(row.statistic**2)
    assert fit.wald("z").p_value == pytest.approx(row.p_value)
    assert fit.drop1("wald").p_value["z"] == pytest.approx(row.p_value)
    assert fit.anova("wald").p_value["z"] == pytest.approx(row.p_value)
    assert fit.tests().p_value["wald"] == pytest.approx(fit.wald("x = z = 0").p_value)
    assert (fit.margins().df == df).all()
    # The default interval and the default test are each other's inverse.
    limits = fit.confint(level=1 - fit.drop1().p_value["z"]).loc["z"]
    assert limits.abs().min() < 1e-4 * row.se
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(pg.load(tmp_path / "fit").tidy(), table)
    twice = pd.concat([data.assign(k=0), data.assign(k=1)])
    fits = pg.fit_many(cell.formula(), twice, family, by="k", **cell.options | options)
    pd.testing.assert_frame_equal(fits.tidy().loc[1], table, rtol=1e-3)


def test_terms_may_differ_in_their_degrees_of_freedom(tmp_path):
    cell = Cell("poisson", "log", "pooled")
    state = cell.fit(panel(cell, [6] * 10))._fitted
    fit = pg.Fit(replace(state, known={"reference": ByCoefficient(np.array([5, np.inf, 8]))}))
    assert fit.tidy().df.tolist() == [5, np.inf, 8] and " df " in fit.summary()
    joint = fit.wald("x = z = 0")
    assert joint.p_value == pytest.approx(stats.f.sf(joint.statistic / 2, 2, 8))
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(pg.load(tmp_path / "fit").tidy(), fit.tidy())


def policy(treated):
    rng = np.random.default_rng(0)
    unit, time = np.divmod(np.arange(160), 8)
    data = pd.DataFrame({"id": unit, "t": time, "x": rng.normal(size=160)})
    data["on"] = 1.0 * ((unit < treated) & (time > 3))
    data["y"] = rng.poisson(np.exp(1 + 0.3 * data.x + 0.3 * rng.normal(size=20)[unit]))
    return data.assign(off=1 - data.on, grade=data.y.clip(1, 4)).query("id + t != 3")


@pytest.mark.filterwarnings("ignore:No test", "ignore:No standard error")
@pytest.mark.parametrize("term", ["on", "off"])
@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("y ~ x + {}", "gaussian"),
        ("y ~ x + {} + fe(id)", "poisson"),
        ("y ~ x + {} + fe(id) + fe(t)", "gaussian"),
        ("y ~ x + {} + strata(id)", "poisson"),
        ("y ~ x + {} + (1 | id)", "poisson"),
        ("grade ~ x + {}", "ordinal"),
    ],
)
def test_one_treated_unit_gives_no_error(model, family, term, tmp_path):
    with pytest.warns(pg.PanelGLMWarning, match=f"{term}: only one cluster"):
        fit = pg.fit(model.format(term), policy(1), family, cluster="id")
    fit.save(tmp_path / "fit")
    for own in (fit, pg.load(tmp_path / "fit")):
        assert np.isnan(own.se[term]) and own.se["x"] > 0 and own.wald("x").p_value < 0.05
        with pytest.raises(pg.PanelGLMError, match="no variance"):
            own.wald(term)
    if "strata" not in model:
        errors = fit.margins().se.groupby(level="term").mean()
        assert np.isnan(errors[term]) and errors["x"] > 0
    assert fit.drop1().p_value.isna().tolist() == [False, True]
    baselines = fit.se.drop(["x", term])  # with `off` they describe the treated unit
    assert (baselines.isna() == (term == "off")).all()
    assert pg.fit(model.format(term), policy(2), family, cluster="id").se.notna().all()


@pytest.mark.parametrize("effects", ["", "+ fe(id)", "+ fe(id) + fe(t)"])
@pytest.mark.parametrize("treated", [1, 2, 600])
def test_a_sample_of_many_rows_hides_no_lone_cluster(effects, treated):
    rng = np.random.default_rng(treated)
    unit, time = np.divmod(rng.permutation(12_000), 10)
    data = {"id": unit, "t": time, "on": (unit < treated) & (time > 4), "y": rng.random(12_000)}
    with warnings.catch_warnings(record=True, action="always") as seen:
        fit = pg.fit(f"y ~ on {effects}", data, cluster="id")
    assert np.isnan(fit.se["onTRUE"]) == bool(seen) == (treated == 1)


def test_a_contrast_that_avoids_the_lone_cluster_keeps_its_test():
    data = policy(1).assign(arm=lambda d: np.where(d.id == 0, "a", np.where(d.id % 2, "b", "c")))
    with pytest.warns(pg.PanelGLMWarning, match="only one cluster"):
        fit = pg.fit("y ~ arm", data, cluster="id")
    assert fit.se.isna().all() and 0 < fit.wald("armb = armc").p_value < 1
    band = fit.predict({"arm": ["a", "b"]}, interval=0.95)
    assert band.estimate.notna().all() and band.lower.isna().tolist() == [True, False]


@pytest.mark.parametrize("effects", ["fe(id)", "fe(id) + fe(t)"])
def test_default_clusters_give_one_treated_unit_no_error(effects):
    with pytest.warns(pg.PanelGLMWarning, match="on: only one cluster"):
        fit = pg.fit(f"y ~ on + {effects}", policy(1))
    band = fit.predict({"id": [0, 1], "t": [5, 5], "on": [1, 0]}, interval=0.95)
    assert np.isnan(fit.se["on"]) and band.lower.isna().tolist() == [True, False]


def test_ordinal_strata_have_a_sandwich_too():
    with pytest.warns(pg.PanelGLMWarning, match="on: only one cluster"):
        fit = pg.fit("grade ~ x + on + strata(id)", policy(1), "ordinal")
    assert fit.se.isna().tolist() == [False, True]


def test_a_level_of_one_row_has_no_robust_error():
    with pytest.warns(pg.PanelGLMWarning, match="only one unit"):
        fit = pg.fit("y ~ x + I(id + t == 0)", policy(1), vcov="HC1")
    assert fit.se.isna().tolist() == [False, False, True]


CUBIC = "y ~ year + I(year^2) + I(year^3)"


def by_year(family, origin):
    data = panel(Cell(family, LINKS[family][0], "pooled"), [12] * 40)
    return data.assign(year=origin + np.arange(480) % 12)


@pytest.mark.filterwarnings("error::panelglm.PanelGLMWarning")
@pytest.mark.parametrize(
    ("family", "more", "options"),
    [
        ("gaussian", "", {}),
        ("gaussian", "", {"cluster": "id"}),
        ("gaussian", "+ factor(id)", {}),
        ("gaussian", "+ fe(id)", {}),
        ("gaussian", "+ (1 | id)", {}),
        ("poisson", "+ (1 | id)", {}),
        ("poisson", "+ fe(id)", {"vcov": "model"}),
        ("poisson", "+ gee(id)", {}),
        ("poisson", "+ strata(id)", {}),
        ("ordinal", "", {"vcov": "HC1"}),
        ("negbin", "", {}),
        ("negbin", "", {"cluster": "id", "vcov": "CR2"}),
        ("poisson", "+ gee(id)", {"cluster": "id", "vcov": "CR2"}),
    ],
)
def test_the_origin_of_a_cubic_changes_no_error(family, more, options, tmp_path):
    def results(origin):
        data = by_year(family, origin)
        fit, at = pg.fit(CUBIC + more, data, family, **options), origin + 3
        found = [fit.predict(interval=0.95)]
        found.append(fit.wald(f"year + {2 * at} * `I(year^2)` + {3 * at**2} * `I(year^3)` = 0"))
        if "strata" not in more:
            found.append(fit.margins()[["estimate", "se", "lower"]])
            found.append(fit.means("year", at={"year": [at]})[["se", "lower"]])
        if "fe(" not in more and "strata" not in more:
            fit.save(tmp_path / "cubic.pglm")
            found.append(pg.load(tmp_path / "cubic.pglm").predict(data, interval=0.95))
        return found

    for raw, centred in zip(results(2000.0), results(0.0), strict=True):
        assert np.isfinite(centred).all(axis=None)
        np.testing.assert_allclose(raw, centred, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"cluster": "id"}, {"cluster": "id", "vcov": "CR2"}])
def test_the_origin_of_a_cubic_changes_no_error_in_a_batch(options, tmp_path):
    def results(origin):
        data, powers = by_year("gaussian", origin), CUBIC[4:].split(" + ")
        responses = np.column_stack([data.y, 3 * data.y**2])
        fits = pg.fit_many(CUBIC[1:], data, responses=responses, **options)
        fits.save(tmp_path / "cubics.pglm")
        last = pg.load(tmp_path / "cubics.pglm")[1]
        return fits.wald(powers), last.wald(powers), last.predict(data, interval=0.95)

    for raw, centred in zip(results(2000.0), results(0.0), strict=True):
        assert np.isfinite(centred).all(axis=None)
        np.testing.assert_allclose(raw, centred, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
@pytest.mark.parametrize("more", ["+ (1 | id)", "+ I(2 * year) + (x | id)"])
def test_the_origin_of_a_cubic_changes_no_sequential_test(more):
    x = np.random.default_rng(0).normal(size=480)
    raw, centred = (
        pg.fit(CUBIC + more, by_year("gaussian", origin).assign(x=x)).anova()
        for origin in (2000.0, 0.0)
    )
    np.testing.assert_allclose(raw, centred, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("more", ["", "+ factor(id)"])
def test_a_variance_that_rounding_has_taken_is_nan(more):
    """As in a file that holds only the covariance on the user's scale."""
    fit = pg.fit(CUBIC + more, by_year("poisson", 2000.0), "poisson")
    estimates = fit._fitted.estimates
    plain = estimates._replace(covariance=estimates.covariance._replace(factored=None))
    with pytest.warns(pg.PanelGLMWarning, match="lost in rounding.*poly"):
        band = bands.predict(
            replace(fit._fitted, estimates=plain), None, "response", "estimated", 0.95
        )
    assert band.estimate.notna().all() and band.lower.isna().all()


@pytest.mark.parametrize("family", ["gaussian", "gamma", "negbin"])
def test_score_statistic_grows_steadily_with_the_slope(family):
    """With the variances' observed information it had a pole near a slope of 0.9."""
    rng = np.random.default_rng(0)
    unit, x = np.repeat(np.arange(60), 8), rng.normal(size=480)
    noise = rng.normal(size=60)[unit] + rng.normal(size=480)
    options = {"reml": False} if family == "gaussian" else {"link": "log"}
    found = []
    for slope in (0.1, 0.5, 0.9, 1.5):
        y = slope * x + noise
        y = {"gaussian": y, "gamma": np.exp(y / 3), "negbin": np.floor(np.exp(y / 1.5 + 1))}[family]
        fit = pg.fit("y ~ x + (1 | id)", {"y": y, "x": x, "id": unit}, family, **options)
        found.append(fit.tests().statistic)
    table = pd.DataFrame(found)
    assert table.score.is_monotonic_increasing and (table.score < table.wald).all()
    assert table.score.iloc[0] == pytest.approx(table.lr.iloc[0], rel=0.03)


def test_score_statistic_of_a_linear_mixed_model_is_by_least_squares_at_the_null():
    data = panel(Cell("gaussian", "identity", "exact"), [3, 6] * 10, seed=2)
    null = pg.fit("y ~ 1 + (1 | id)", data, reml=False)
    between, within = null.variances().estimate ** 2
    unit = data["id"].to_numpy()
    weight = np.linalg.inv(between * np.equal.outer(unit, unit) + within * np.eye(len(data)))
    x = np.column_stack([np.ones(len(data)), data["x"], data["z"]])
    score = x.T @ weight @ (data["y"].to_numpy() - null.coef.iloc[0])
    found = pg.fit("y ~ x + z + (1 | id)", data, reml=False).tests().statistic["score"]
    assert found == pytest.approx(score @ np.linalg.solve(x.T @ weight @ x, score), rel=1e-6)
